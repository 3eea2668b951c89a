"""The posterior over a pool's jobs, given the runs so far: speed, memory and the OOM edge."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from scipy.special import ndtri

from perfmodel.collect.covariance import Covariance
from perfmodel.predictor.calibration.corrections import (
    PRIORS,
    Scope,
    memory_loadings,
    scope_of,
    speed_loadings,
)
from perfmodel.predictor.calibration.fit import fit_unchecked
from perfmodel.predictor.calibration.gaussian_process import GaussianProcess, unfitted_process
from perfmodel.predictor.calibration.scope_fit import PROCESS_RUNS
from perfmodel.predictor.forecast import SECONDS, Forecast, Forecasts
from perfmodel.predictor.outlook import oom_probability
from perfmodel.predictor.peaks import ALLOCATED
from perfmodel.predictor.run_table import FAILED, OK, OOM, RunTable, tabulate_runs
from perfmodel.predictor.table import Index, Mask, Table, rows_by
from perfmodel.predictor.trees import Array
from perfmodel.spec.run import Run

_LEAST_CHANCE = 1e-9


class QuantityPosterior(Struct, frozen=True):
    covariance: Covariance  # of its logarithm
    reported: float  # the chance that a run that ends well has a figure for it


class EdgePosterior(Struct, frozen=True):
    """The error in each job's margin, of which a run shows only whether it filled the GPU."""

    covariance: Covariance
    slope: Array  # of each job's risk, in that error
    information: Array  # the precision that its outcome is expected to add
    reported: float  # the chance that a run that dies says `oom`, which alone moves the edge


class Posterior(Struct, frozen=True, kw_only=True):
    """Of the jobs of one scope."""

    forecast: Forecast
    oom_probability: Array
    speed: QuantityPosterior
    memory: QuantityPosterior
    edge: EdgePosterior

    @property
    def chance(self) -> Array:
        """That each job's run ends well."""
        return 1 - self.oom_probability

    def expect(self, row: int) -> None:
        """Count on a run that is in flight."""
        self.speed.covariance.expect(row)
        self.memory.covariance.expect(row)
        self.edge.covariance.condition_on(row, self.edge.information[row])


def scopes_of(table: Table) -> dict[Scope, Index]:
    """Calibrations are kept apart by scope, so each has a posterior of its own."""
    return rows_by(map(scope_of, table.jobs))


def posterior_of(forecasts: Forecasts, runs: Sequence[Run]) -> Posterior:
    """The jobs and the runs are of one scope."""
    bundle, table = forecasts.bundle, forecasts.table
    run_table = tabulate_runs(runs[-PROCESS_RUNS:])
    calibration = fit_unchecked(bundle, run_table.take(run_table.outcome != FAILED))
    processes = calibration.processes.get(scope_of(table.jobs[0]), {})
    result = calibration.applied(forecasts)
    risk = oom_probability(bundle, result)
    kind, learned = _kind(run_table), forecasts.by_habit.log_factors
    shares = memory_loadings(result.peaks.shares[:, kind], learned)
    terms = speed_loadings(result.terms, result.learned)
    speed = _covariance("speed", processes, table.features, terms, _disagreement(result, SECONDS))
    memory = _covariance("memory", processes, table.stack, shares, _disagreement(result, kind))
    return Posterior(
        forecast=result,
        oom_probability=risk,
        speed=QuantityPosterior(speed, _share(run_table.has_speed, run_table.outcome == OK)),
        memory=QuantityPosterior(memory, _share(run_table.has_memory, run_table.outcome == OK)),
        edge=_edge(processes, table, risk, run_table),
    )


def _edge(
    processes: dict[str, GaussianProcess], table: Table, risk: Array, run_table: RunTable
) -> EdgePosterior:
    """A probit link: the risk is the normal distribution function of the margin over its spread."""
    ones = np.ones((len(risk), 1))
    covariance = _covariance("edge", processes, table.stack, ones, np.zeros_like(ones))
    risk = np.clip(risk, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    variance = covariance.variance + covariance.noise
    slope = np.exp(-(ndtri(risk) ** 2) / 2) / np.sqrt(2 * np.pi * variance)
    reported = _share(run_table.outcome == OOM, np.isin(run_table.outcome, (OOM, FAILED)))
    return EdgePosterior(covariance, slope, slope**2 / (risk * (1 - risk)), reported)


def _disagreement(result: Forecast, quantity: int) -> Array:
    """The standard deviation that each open choice adds to each job, with its sign."""
    return result.shifts[:, :, quantity] * np.sqrt(result.chances * (1 - result.chances))


def _covariance(
    name: str,
    processes: dict[str, GaussianProcess],
    features: Array,
    loadings: Array,
    disagreement: Array,
) -> Covariance:
    """Jobs err together through the process, and through the choices that they leave open."""
    process = processes.get(name) or unfitted_process(PRIORS[name], features.shape[1])
    smooth = process.covariance(features, loadings)
    return Covariance(
        lambda rows: smooth(rows) + disagreement @ disagreement[rows].T,
        process.variance(features, loadings) + (disagreement**2).sum(axis=1),
        process.noise(loadings),
    )


def _kind(run_table: RunTable) -> int:
    """The kind of memory that runs here report."""
    return int(np.isfinite(run_table.bytes).sum(axis=0).argmax()) if len(run_table) else ALLOCATED


def _share(some: Mask, among: Mask) -> float:
    """1 until runs say otherwise."""
    return float((some.sum() + 0.5) / (among.sum() + 0.5))
