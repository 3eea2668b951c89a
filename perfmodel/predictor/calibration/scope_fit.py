"""The steps that fit one scope's calibration. Each learns from the `given` runs alone."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.corrections import (
    PRIORS,
    Calibration,
    ScopeCalibration,
    flips_of,
    margin_spread,
    memory_factors,
    memory_loadings,
    scaled_terms,
    scope_of,
    speed_loadings,
)
from perfmodel.predictor.calibration.edge import bounds_of, fit_edge
from perfmodel.predictor.calibration.gaussian_process import (
    GaussianProcess,
    fit_gaussian_process,
    prior_process,
)
from perfmodel.predictor.calibration.reweighing import Evidence, Outcomes, reweigh
from perfmodel.predictor.coverage import Coverage
from perfmodel.predictor.forecast import MARGIN, SECONDS, Forecast, Forecasts, speed_rows
from perfmodel.predictor.open_choices import OPEN_CHOICES
from perfmodel.predictor.peaks import ALLOCATED, peaks_of
from perfmodel.predictor.run_table import OK, OOM, RunTable
from perfmodel.predictor.table import Index, Mask
from perfmodel.predictor.trees import Array

PROCESS_RUNS = 150  # the first ones given: a process takes time as their cube


class ScopeFitter:
    """Runs beside the bundle's forecast of them. Only runs of one scope can be fitted to."""

    def __init__(self, bundle: Bundle, run_table: RunTable) -> None:
        self.run_table, self.everything = run_table, np.ones(len(run_table), dtype=bool)
        self.weights = np.ones(len(run_table))  # of each run, for the trees
        self._fullest = self._measured = Forecasts(bundle, run_table.table)
        if run_table.measured_rank is not run_table.table:
            self._measured = Forecasts(bundle, run_table.measured_rank)

    def among(self, rows: Mask) -> "ScopeFitter":
        return ScopeFitter(self._fullest.bundle, self.run_table.take(rows))

    def residuals(self, locals_: Sequence[ScopeCalibration]) -> dict[str, Array]:
        """log(measured / predicted), NaN without a label. For the edge, 1 on the wrong side."""
        run_table, calibration = self.run_table, Calibration(locals_)
        has_edge = any("edge" in local.fits for local in locals_)
        result = measured = calibration.applied(self._fullest, values_only=not has_edge)
        if self._measured is not self._fullest:
            measured = calibration.applied(self._measured, values_only=True)
        memory = np.log(run_table.bytes / measured.peaks.bytes)
        side = _side(run_table.outcome)
        return {
            "speed": np.log(run_table.seconds / result.seconds),
            "memory": memory[np.arange(len(run_table)), np.isfinite(memory).argmax(axis=1)],
            "edge": np.where(side == 0, np.nan, side * result.margin < 0),
        }

    def with_cases(self, given: Mask) -> ScopeCalibration:
        """The first step: the open choices, reweighed."""
        run_table, result = self.run_table, self._fullest.by_habit
        table, measured = run_table.table, self._measured.by_habit
        speed = memory = None
        if len(rows := _first(run_table.has_speed & given)):
            loadings = speed_loadings(result.terms[rows], result.learned[rows])
            speed = Evidence(
                prior_process(PRIORS["speed"], table.features[rows], loadings),
                np.log(run_table.seconds[rows] / result.seconds[rows]),
                result.shifts[rows, :, SECONDS],
            )
        rows, kinds = self._memory_labels(given)
        if len(rows):
            loadings = memory_loadings(measured.peaks.shares[rows, kinds], result.log_factors[rows])
            memory = Evidence(
                prior_process(PRIORS["memory"], table.stack[rows], loadings),
                np.log(run_table.bytes[rows, kinds] / measured.peaks.bytes[rows, kinds]),
                measured.shifts[rows, :, kinds],
            )
        side = _side(run_table.outcome)
        rows = _first((side != 0) & given)
        outcomes = Outcomes(
            side[rows],
            result.margin[rows],
            result.shifts[rows, :, MARGIN],
            table.stack[rows],
            memory_loadings(result.peaks.shares[rows, ALLOCATED], result.log_factors[rows]),
        )
        flipped, chances = reweigh(result.chances.max(axis=0), speed, memory, outcomes)
        return ScopeCalibration(
            scope=scope_of(table.jobs[0]),
            cells=Coverage.of(table.features[given]).cells.astype(int).tolist(),
            flipped=flipped,
            chances=chances,
        )

    def with_process(self, local: ScopeCalibration, name: str, given: Mask) -> ScopeCalibration:
        """Unchanged where the runs say nothing of the quantity. The edge builds on memory."""
        if name == "edge":
            edge = self._fit_edge(local, given)
            return replace(local, fits=local.fits | {name: edge.fit}) if edge else local
        fit = self._fit_speed if name == "speed" else self._fit_memory
        process, shifts = fit(local, given)
        if process is None:
            return local
        by_field = {
            choice.field: column.tolist()
            for choice, column in zip(OPEN_CHOICES, shifts.T, strict=True)
            if column.any()
        }
        return replace(local, fits=local.fits | {name: replace(process.fit, shifts=by_field)})

    def with_trees(self, local: ScopeCalibration, name: str, given: Mask) -> ScopeCalibration:
        """LightGBM on what the bundle and the process leave, from every run."""
        from perfmodel.predictor import boosting

        run_table, calibration = self.run_table, Calibration([local])
        if name == "speed":
            rows, result = (
                run_table.has_speed & given,
                calibration.applied(self._fullest, values_only=True),
            )
            inputs = speed_rows(run_table.table, self._fullest.bundle.time_constants)
            target = np.log(run_table.seconds / result.seconds)
            trees = boosting.fit_speed(inputs[rows], target[rows], self.weights[rows])
        else:
            index = np.flatnonzero(run_table.has_memory & given)
            result = calibration.applied(self._measured, values_only=True)
            labels = boosting.MemoryLabels(
                run_table.table.stack[index],
                result.table.memory.take(index),
                result.allocator[index],
                result.log_factors[index],
                run_table.bytes[index],
            )
            trees = boosting.fit_memory(labels, self.weights[index])
        return replace(local, trees=local.trees | {name: trees.text})

    def with_bounds(self, local: ScopeCalibration) -> ScopeCalibration:
        """The last step, from all the runs. No test can overrule it."""
        result = Calibration([local]).applied(self._fullest, values_only=True)
        side = _side(self.run_table.outcome)
        return replace(local, bounds=bounds_of(result.table.stack, side, result.margin))

    def _in_case(self, forecasts: Forecasts, local: ScopeCalibration) -> Forecast:
        return forecasts.with_flips(np.tile(flips_of(local), (len(self.run_table), 1)))

    def _memory_labels(self, given: Mask) -> tuple[Index, Index]:
        """Each kind of memory that a run reports is a measurement."""
        runs = _first(self.run_table.has_memory & given)
        rows, kinds = np.nonzero(np.isfinite(self.run_table.bytes[runs]))
        return runs[rows], kinds

    def _fit_speed(
        self, local: ScopeCalibration, given: Mask
    ) -> tuple[GaussianProcess | None, Array]:
        rows, first = _first(self.run_table.has_speed & given), self._in_case(self._fullest, local)
        seconds, learned = self.run_table.seconds[rows], first.learned[rows]

        def linearise(factors: Array) -> tuple[Array, Array]:
            terms = scaled_terms(first.terms[rows], learned, factors)
            loadings = speed_loadings(terms, learned)
            return loadings, np.log(seconds / terms.sum(axis=1)) + (loadings * factors).sum(axis=1)

        features = first.table.features[rows]
        process = fit_gaussian_process(PRIORS["speed"], features, linearise) if len(rows) else None
        return process, first.shifts[rows, :, SECONDS]

    def _fit_memory(
        self, local: ScopeCalibration, given: Mask
    ) -> tuple[GaussianProcess | None, Array]:
        (rows, kinds), first = self._memory_labels(given), self._in_case(self._measured, local)
        memory, learned = first.table.memory.take(rows), first.log_factors[rows]
        sizes, own = self.run_table.bytes[rows, kinds], (np.arange(len(rows)), kinds)

        def linearise(factors: Array) -> tuple[Array, Array]:
            scaled = learned + memory_factors(learned, factors)
            peaks = peaks_of(memory, first.allocator[rows], scaled)
            loadings = memory_loadings(peaks.shares[own], learned)
            return loadings, np.log(sizes / peaks.bytes[own]) + (loadings * factors).sum(axis=1)

        stack = first.table.stack[rows]
        process = fit_gaussian_process(PRIORS["memory"], stack, linearise) if len(rows) else None
        return process, first.shifts[rows, :, kinds]

    def _fit_edge(self, local: ScopeCalibration, given: Mask) -> GaussianProcess | None:
        """From the outcomes that were least expected."""
        result, side = Calibration([local]).applied(self._fullest), _side(self.run_table.outcome)
        rows = np.flatnonzero((side != 0) & given)
        rows = rows[np.argsort(side[rows] * result.margin[rows], kind="stable")[:PROCESS_RUNS]]
        stack, spread = result.table.stack[rows], margin_spread(result)[rows]
        return fit_edge(stack, side[rows], result.margin[rows], spread)


def _first(runs: Mask) -> Index:
    return np.flatnonzero(runs)[:PROCESS_RUNS]


def _side(outcome: Index) -> Array:
    return np.select([outcome == OOM, outcome == OK], [1.0, -1.0])
