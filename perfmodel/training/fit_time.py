"""Fit the time prior's constants to measured steps. The model of a run is

    log measured = log predicted + z . b + noise

`b` holds three effects of the run's source, which no job describes: its level (a cluster's health,
a stack's tuning), the speed of its host, and that of its network or PCIe. `z` is how much the run
feels each. The effects are thrown away: they only keep one source from bending the constants.

Noise and effects follow Student's t, the noise at each source's own scale, so a noisy source says
less than a clean one. The fit is Gauss-Newton with reweighting: each round makes the formulas
linear in the constants' logarithms. At given weights the best `b` is a ridge regression on the
errors, so only the constants are searched for.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from perfmodel.physics.speed import DEFAULT_CONSTANTS, PRIORS, Array, step_terms
from perfmodel.predictor.table import Index, rows_by
from perfmodel.training.fit_constants import Constants, fit_constants

_ROWS_PER_SOURCE = 60
_EVIDENCE_PER_SOURCE = 8  # runs of a sweep share their errors: a source counts as so many at most
# The constants that an effect scales. The first effect, the level, scales the whole step.
_SCALED = (("call_s", "hook_call_s", "fsdp_unit_s"), ("network_efficiency", "pcie_efficiency"))
_EFFECT_SPREADS = np.array([0.12, 0.30, 0.30])
_NUDGE = 1e-4  # of a constant's logarithm
_LEAST_NOISE = 0.06
_MAD_TO_DEVIATION = 1.4826
_TAIL_DEGREES = 3
_ROUNDS = 4
_REWEIGHTINGS = 5  # in each round


class _Sources(NamedTuple):
    """Each source's runs lie together."""

    starts: Index
    counts: Index

    def sums(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts)

    def for_runs(self, values: Array) -> Array:
        return np.repeat(values, self.counts, axis=0)


class _Ridge(NamedTuple):
    """The regression of each source's effects, at fixed weights."""

    sources: _Sources
    felt: Array  # z: a row for each run
    gains: Array  # what each run's error adds to its source's effects
    run_weights: Array
    effect_weights: Array

    def split(self, errors: Array) -> tuple[Array, Array]:
        """The noise of each run, and the effects of each source."""
        effects = self.sources.sums(self.gains * errors[:, None])
        return errors - (self.felt * self.sources.for_runs(effects)).sum(axis=1), effects


def fit_time(work: Array, seconds: Array, sources: Sequence[str]) -> Constants:
    """The constants of `step_terms`, from rows of `work_of` and their measured step times."""
    constants = dict(DEFAULT_CONSTANTS)
    if not len(sources):
        return constants
    samples = [_sample(rows, seconds) for rows in rows_by(sources).values()]
    counts, rows = np.array([len(own) for own in samples]), np.concatenate(samples)
    groups = _Sources(np.cumsum(counts) - counts, counts)
    work, seconds = np.asfortranarray(work[rows]), seconds[rows]
    for _ in range(_ROUNDS):
        logs, slopes = _linearised(work, constants)
        errors = np.log(seconds) - logs
        felt = [slopes[:, np.isin(list(PRIORS), names)].sum(axis=1) for names in _SCALED]
        ridge = _reweighted(groups, np.column_stack([np.ones_like(errors), *felt]), errors)
        residuals = partial(_residuals, ridge, errors + slopes @ _logs(constants), slopes)
        constants = fit_constants(PRIORS, residuals, constants)
    return constants


def _sample(rows: Index, seconds: Array) -> Index:
    """Some of a source's rows, spread evenly from its shortest step to its longest."""
    rows = rows[np.argsort(seconds[rows], kind="stable")]
    count = min(len(rows), _ROWS_PER_SOURCE)
    return rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]


def _linearised(work: Array, constants: Constants) -> tuple[Array, Array]:
    """The log of each run's step, and its slope in the log of each constant."""
    nudged = (constants | {name: constants[name] * np.exp(_NUDGE)} for name in PRIORS)
    logs = np.log([step_terms(work, each).sum(axis=1) for each in (constants, *nudged)])
    return logs[0], (logs[1:] - logs[0]).T / _NUDGE


def _logs(constants: Constants) -> Array:
    return np.log([constants[name] for name in PRIORS])


def _residuals(ridge: _Ridge, targets: Array, slopes: Array, constants: Constants) -> Array:
    noise, effects = ridge.split(targets - slopes @ _logs(constants))
    return np.append(noise * ridge.run_weights**0.5, effects * ridge.effect_weights**0.5)


def _reweighted(sources: _Sources, felt: Array, errors: Array) -> _Ridge:
    evidence = sources.for_runs(np.minimum(_EVIDENCE_PER_SOURCE / sources.counts, 1))
    effects = np.zeros((len(sources.counts), len(_EFFECT_SPREADS)))
    effects[:, 0] = _medians(sources, errors)
    noise = errors - sources.for_runs(effects[:, 0])
    for _ in range(_REWEIGHTINGS):
        scales = np.maximum(_MAD_TO_DEVIATION * _medians(sources, abs(noise)), _LEAST_NOISE)
        run_weights = evidence * _student_weights(noise, sources.for_runs(scales))
        effect_weights = _student_weights(effects, _EFFECT_SPREADS)
        weighted = felt * run_weights[:, None]
        precision = sources.sums(weighted[:, :, None] * felt[:, None, :])
        precision += effect_weights[:, :, None] * np.eye(len(_EFFECT_SPREADS))
        covariance = sources.for_runs(np.asarray(np.linalg.inv(precision), dtype=np.float64))
        gains = (covariance * weighted[:, None, :]).sum(axis=2)
        ridge = _Ridge(sources, felt, gains, run_weights, effect_weights)
        noise, effects = ridge.split(errors)
    return ridge


def _medians(sources: _Sources, values: Array) -> Array:
    return np.array([np.median(own) for own in np.split(values, sources.starts[1:])])


def _student_weights(errors: Array, scales: Array) -> Array:
    """The precision of the normal distribution that pulls as hard as Student's t at this error."""
    return (_TAIL_DEGREES + 1) / (_TAIL_DEGREES * scales**2 + errors**2)
