"""Conformal 90% intervals, from lineages that were held out whole.

A label's score is the width that the noise needs, on each side, for the job's interval to reach it.
A source's runs share most of their error, so the sample is the sources and not the runs. A plain
quantile of so few covers a new one too seldom. The quantile's level is therefore raised until
sources that are left out in turn are covered as often as promised.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from perfmodel.physics.speed import Prior
from perfmodel.predictor.bundle import Interval
from perfmodel.predictor.coverage import FAR
from perfmodel.predictor.forecast import SECONDS, Forecast
from perfmodel.predictor.mixture import TAIL, mixture_of
from perfmodel.predictor.noise import (
    TRAITS,
    UNNAMED,
    job_traits,
    memory_traits,
    speed_traits,
    widening,
)
from perfmodel.predictor.peaks import ALLOCATED, plausible_excess
from perfmodel.predictor.run_table import RunTable
from perfmodel.predictor.table import Index
from perfmodel.predictor.trees import Array
from perfmodel.training.fit_constants import Constants, deviance, fit_constants

HALF_A_SOURCE = 3  # labels with which a source has half the weight of a large one
UNKNOWN: Interval = (-0.7, 0.7)  # a factor of two, where there are too few residuals to say
_FEWEST_RESIDUALS, _FEWEST_SOURCES = 20, 3
_LEAST_OF_FAR = 0.9
_LEAST_UNNAMED = 1.25  # a known stack without its name is still less strange than a new one
_EVIDENCE_PER_SOURCE, _DEGREES = 4.0, 4.0
_FACTOR, _USUAL = Prior(1.2, 0.4), "usual"  # no trait is believed to narrow an interval
_SHARES = np.linspace(1 - TAIL, 0.98, 7)  # beyond these, single stray runs would set the width


class Unseen(Struct, frozen=True):
    """Runs, and their forecasts by a model that saw none of their lineage."""

    run_table: RunTable
    fullest: Forecast
    measured: Forecast  # on the rank whose memory was measured
    levels: dict[str, Index]  # whose noise each run has, by quantity


class _Labels(NamedTuple):
    scores: Array  # a column for each side
    traits: Array
    levels: Index
    sources: Array


def fit_noise(
    unseen: Sequence[Unseen], unnamed: Sequence[Unseen], quantity: str
) -> tuple[tuple[Interval, ...], dict[str, float]]:
    """The noise's interval for each level of support, and each trait's factor on it.

    `unnamed` are some of the same runs with their framework given as `other`. An unknown
    framework's factor is the least that covers those as often as the rest.
    """
    if not unseen:
        return (UNKNOWN,) * (FAR + 1), {}
    labels, others = _labels(unseen, quantity), _labels(unnamed, quantity)
    factors = _widenings(labels, quantity) | {UNNAMED: 1.0}
    scores, other_scores = (
        each.scores / widening(quantity, each.traits, factors)[:, None] for each in (labels, others)
    )
    intervals = _intervals(scores, labels.levels, labels.sources)
    if len(other_scores):
        needed = (other_scores / np.abs(intervals[FAR])).max(axis=1)
        (factor,) = _quantiles(needed, _weights(others.sources), [1 - 2 * TAIL])
        factors[UNNAMED] = max(float(factor), _LEAST_UNNAMED)
    return intervals, factors


def _widenings(labels: _Labels, quantity: str) -> dict[str, float]:
    """The likeliest, if a label's larger score follows Student's t at the job's own scale."""
    scores, weights = labels.scores.max(axis=1), _EVIDENCE_PER_SOURCE * _weights(labels.sources)

    def residuals(constants: Constants) -> Array:
        squares = (scores / widening(quantity, labels.traits, constants) / constants[_USUAL]) ** 2
        fall = (_DEGREES + 1) / 2 * np.log((_DEGREES + squares) / (_DEGREES + 1))
        return deviance(weights * (np.log(squares) / 2 - fall), squares - 1)

    priors = dict.fromkeys(TRAITS[quantity], _FACTOR) | {_USUAL: Prior(0.1, np.inf)}
    fitted = fit_constants(priors, residuals)
    return {name: max(fitted[name], 1.0) for name in TRAITS[quantity]}


def _intervals(scores: Array, levels: Index, sources: Array) -> tuple[Interval, ...]:
    """A nearer level's is never the wider, nor much the narrower: few sources are near another."""
    if len(np.unique(sources)) < _FEWEST_SOURCES or len(sources) < _FEWEST_RESIDUALS:
        return (UNKNOWN,) * (FAR + 1)
    far = np.array([_width(side, sources) for side in scores.T])
    widths = [far]
    for level in range(FAR - 1, -1, -1):
        here, own = levels <= level, widths[0]
        if len(np.unique(sources[here])) >= _FEWEST_SOURCES:
            own = np.array([_width(side, sources[here]) for side in scores[here].T])
        widths.insert(0, np.clip(own, _LEAST_OF_FAR * far, widths[0]))
    return tuple((-float(below), float(above)) for below, above in widths)


def _labels(unseen: Sequence[Unseen], quantity: str) -> _Labels:
    parts = [_labels_of(each, quantity) for each in unseen]
    return _Labels(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _labels_of(unseen: Unseen, quantity: str) -> _Labels:
    run_table, result = unseen.run_table, unseen.measured
    traits = job_traits(run_table.table.jobs)
    if quantity == "speed":
        residuals = np.log(run_table.seconds / result.seconds)[:, None]
        rows, columns = np.nonzero(np.isfinite(residuals))
        shifts = result.shifts[rows, :, SECONDS]
        traits = speed_traits(traits, result.terms)[rows]
    else:
        residuals = np.log(run_table.bytes / result.peaks.bytes)
        rows, columns = np.nonzero(np.isfinite(residuals))
        shifts = result.shifts[rows, :, columns]
        traits = memory_traits(traits[rows], columns != ALLOCATED)
    scores = mixture_of(shifts, result.chances[rows]).noise_needed(residuals[rows, columns])
    if quantity == "memory":  # its widths are shares of what a job might plausibly add
        excess = plausible_excess(result.table, result.allocator, result.log_factors, result.peaks)
        scores = np.expm1(scores) / excess[rows, None]
    sources = np.array([run.source for run in run_table.runs])
    return _Labels(scores, traits, unseen.levels[quantity][rows], sources[rows])


def _weights(sources: Array) -> Array:
    _, source_of, counts = np.unique(sources, return_inverse=True, return_counts=True)
    return np.asarray(1 / (counts + HALF_A_SOURCE)[source_of])


def _width(scores: Array, sources: Array) -> float:
    weights, (names, source_of) = _weights(sources), np.unique(sources, return_inverse=True)
    covered = np.zeros(len(_SHARES))
    for source in range(len(names)):
        own = source_of == source
        widths = _quantiles(scores[~own], weights[~own])
        covered += weights[own] @ (scores[own, None] <= widths)
    enough = min(int(np.searchsorted(covered / weights.sum(), 1 - TAIL)), len(_SHARES) - 1)
    return float(_quantiles(scores, weights)[enough])


def _quantiles(values: Array, weights: Array, shares: ArrayLike = _SHARES) -> Array:
    """For each share, the least value with that much of the weight at or below it."""
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(weights[order]) / weights.sum()
    return values[order][np.minimum(np.searchsorted(reached, shares), len(values) - 1)]
