"""Each run's answer from a calibration that has seen neither the run nor its repeats."""

import zlib
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.corrections import PRIORS, Calibration, ScopeCalibration
from perfmodel.predictor.calibration.fit import FOLDS, mean_error
from perfmodel.predictor.calibration.scope_fit import PROCESS_RUNS, ScopeFitter
from perfmodel.predictor.forecast import Forecasts
from perfmodel.predictor.run_table import FAILED, RunTable
from perfmodel.predictor.summary import summarise
from perfmodel.predictor.table import Index, Mask, rows_by
from perfmodel.predictor.trees import Array
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Resolved
from perfmodel.spec.job import Job

_TEACHERS = 2000  # runs of one scope that are learned from, as many different jobs as there are


class Predicted(Struct, frozen=True):
    answer: Answer
    bytes: Array  # by `peaks.KINDS`, on the rank that was measured


class _Fold:
    def __init__(self, bundle: Bundle, run_table: RunTable, rows: Index) -> None:
        held, self.rows = run_table.take(rows), rows
        self.fullest = self.measured = Forecasts(bundle, held.table)
        if held.measured_rank is not held.table:
            self.measured = Forecasts(bundle, held.measured_rank)

    def predicted(self, local: ScopeCalibration | None) -> list[Predicted]:
        calibration = Calibration([local] if local else [])
        result = measured = calibration.applied(self.fullest)
        if self.measured is not self.fullest:
            measured = calibration.applied(self.measured, values_only=True)
        jobs = [Resolved(job) for job in result.table.jobs]
        answers = summarise(jobs, result, self.fullest.bundle, [None] * len(jobs), ())
        return list(map(Predicted, answers, measured.peaks.bytes))

    def seconds(self, local: ScopeCalibration) -> Array:
        return Calibration([local]).applied(self.fullest, values_only=True).seconds


class HeldOut:
    """The runs of one scope, a fifth of the jobs left out at a time. If all are of one job, then a
    fifth of the runs."""

    def __init__(self, bundle: Bundle, run_table: RunTable) -> None:
        jobs = rows_by(run.job for run in run_table.runs)
        groups = [jobs[job] for job in sorted(jobs, key=_shuffled)]
        if len(groups) == 1:
            groups = list(groups[0][:, None])
        order = np.concatenate(groups)
        repeat = np.concatenate([np.arange(len(group)) for group in groups])
        fold_of = np.repeat(np.arange(len(groups)) % FOLDS, list(map(len, groups)))
        self._run_table = run_table
        self._teachers = order[np.argsort(repeat, kind="stable")[:_TEACHERS]]
        self._fitter = ScopeFitter(bundle, run_table.take(self._teachers))
        self._folds = [_Fold(bundle, run_table, order[fold_of == f]) for f in np.unique(fold_of)]

    def predicted(self, later: dict[str, Array], trusted: Mask, trees: bool) -> list[Predicted]:
        """From the `trusted` runs, brought to today's level by the log factors in `later`."""
        fitter, own = self._fitter, self._run_table
        seconds = np.where(trusted, own.seconds * np.exp(later["speed"]), np.nan)
        fitter.run_table = replace(
            fitter.run_table,
            seconds=seconds[self._teachers],
            bytes=(own.bytes * np.exp(later["memory"])[:, None])[self._teachers],
        )
        ended = fitter.run_table.outcome != FAILED
        subsets = [ended & ~np.isin(self._teachers, fold.rows) for fold in self._folds]
        locals_ = [self._fitted(given) if given.any() else None for given in subsets]
        if trees and min((fitter.run_table.has_speed & s).sum() for s in subsets) > PROCESS_RUNS:
            locals_ = [*self._with_trees([each for each in locals_ if each], subsets, seconds)]
        by_row: dict[int, Predicted] = {}
        for fold, local in zip(self._folds, locals_, strict=True):
            by_row.update(zip(fold.rows.tolist(), fold.predicted(local), strict=True))
        return [by_row[row] for row in range(len(own))]

    def _fitted(self, given: Mask) -> ScopeCalibration:
        local = self._fitter.with_cases(given)
        for name in PRIORS:
            local = self._fitter.with_process(local, name, given)
        return local

    def _with_trees(
        self, locals_: list[ScopeCalibration], subsets: Sequence[Mask], seconds: Array
    ) -> list[ScopeCalibration]:
        """If they do better than the process alone."""

        def error(tried: list[ScopeCalibration]) -> float:
            pairs = zip(self._folds, tried, strict=True)
            ratios = [seconds[fold.rows] / fold.seconds(local) for fold, local in pairs]
            return mean_error(np.log(np.concatenate(ratios)))

        pairs = zip(locals_, subsets, strict=True)
        grown = [self._fitter.with_trees(local, "speed", given) for local, given in pairs]
        return min(locals_, grown, key=error)


def _shuffled(job: Job) -> int:
    """No measurement has a say in which runs are left out together."""
    return zlib.crc32(msgspec.json.encode(job))
