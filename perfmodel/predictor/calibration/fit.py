"""Fit a calibration to a user's runs, and keep only the parts that help on runs left out."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.predictor.bundle import QUANTITIES, Bundle
from perfmodel.predictor.calibration.corrections import (
    PRIORS,
    Calibration,
    Scope,
    ScopeCalibration,
    scope_of,
)
from perfmodel.predictor.calibration.drift import Drift, change_since, drifts_in
from perfmodel.predictor.calibration.scope_fit import PROCESS_RUNS, ScopeFitter
from perfmodel.predictor.mixture import TAIL
from perfmodel.predictor.open_choices import OPEN_CHOICES, left_open
from perfmodel.predictor.run_table import RunTable, tabulate_runs
from perfmodel.predictor.table import Mask, rows_by
from perfmodel.predictor.trees import Array
from perfmodel.spec.job import Job
from perfmodel.spec.run import Run, date_of

_LEAVE_ONE_OUT_UP_TO = 20  # jobs; more are left out a fifth at a time
FOLDS = 5
# Runs that were chosen to differ vouch badly for each other, so a correction that fails its test
# gets another at half its size.
_STRENGTHS = (1.0, 0.5)
_FEW_JOBS, _LEEWAY = 10, 0.05  # a test on fewer can show only that the error grew by more than this
_UNNOTICED = 0.003  # on any number, it may grow by this much: the narrower intervals are worth it
_ENOUGH_FOR_QUANTILES = 60  # held-out jobs, whose own errors then set the intervals
_CLIPPED = 0.5  # a larger log error is an accident
_BEFORE_A_DRIFT = 1 / 3  # the weight of a run
_SURE = 0.1  # the chance of the other case below which a choice counts as settled

_Step = Callable[[ScopeCalibration, str, Mask], ScopeCalibration]


class Change(Struct, frozen=True):
    """The median error of runs that were left out of the fit, as a fraction."""

    runs: int
    before: float
    after: float
    kept: bool
    trees: bool = False  # they did better than the process alone
    tested: bool = True  # false where all the runs are of one job
    drifts: list[Drift] = []


class Report(Struct, frozen=True, kw_only=True):
    gpu: str
    cluster: str | None
    framework: str
    runs: int  # that were used
    runs_given: int
    speed: Change | None
    memory: Change | None
    edge: Change | None  # the share of outcomes on the wrong side of the capacity
    kept: bool  # any part of it
    settled: dict[str, str]  # what the runs show of fields that their jobs leave open

    @property
    def name(self) -> str:
        return f"{self.gpu}, {self.framework}" + (f", cluster {self.cluster}" * bool(self.cluster))


class _Trial(Struct, frozen=True):
    """A calibration on all the runs, and its twins without each fold."""

    locals: list[ScopeCalibration]
    residuals: dict[str, Array]  # of each run, by the twin that had not seen it


def calibrate(bundle: Bundle, runs: Sequence[Run]) -> tuple[Calibration, list[Report]]:
    locals_, reports = [], []
    given = Counter(scope_of(run.job) for run in runs)
    for scope, members in by_scope(runs).items():
        local, changes = _calibrate_scope(bundle, tabulate_runs(members))
        if is_kept := bool(local.bounds) or any(change.kept for change in changes.values()):
            locals_.append(local)
        reports.append(
            Report(
                gpu=scope[0],
                cluster=scope[1],
                framework=scope[2],
                runs=len(members),
                runs_given=given[scope],
                speed=changes.get("speed"),
                memory=changes.get("memory"),
                edge=changes.get("edge"),
                kept=is_kept,
                settled=_settled(local, members) if is_kept else {},
            )
        )
    return Calibration(locals_), reports


def fit_unchecked(bundle: Bundle, run_table: RunTable) -> Calibration:
    """As `calibrate`, without its tests or trees: quick enough to repeat after every run."""
    locals_ = []
    for members in rows_by(scope_of(run.job) for run in run_table.runs).values():
        fitter = ScopeFitter(bundle, run_table.take(members))
        local = fitter.with_cases(fitter.everything)
        for name in PRIORS:
            local = fitter.with_process(local, name, fitter.everything)
        locals_.append(fitter.with_bounds(local))
    return Calibration(locals_)


def by_scope(runs: Sequence[Run]) -> dict[Scope, list[Run]]:
    """The runs that a calibration uses, in an order that owes nothing to the one given."""
    scopes: dict[Scope, list[Run]] = {}
    for run in sorted(runs, key=shuffled):
        if run.measured.outcome != "failed":
            scopes.setdefault(scope_of(run.job), []).append(run)
    return dict(sorted(scopes.items(), key=lambda item: str(item[0])))


def errors_of(
    bundle: Bundle, run_table: RunTable, calibration: Calibration | None
) -> dict[str, Array]:
    """Each run's error by quantity, NaN where it has no label."""
    locals_ = list(calibration.locals.values()) if calibration else []
    residuals = ScopeFitter(bundle, run_table).residuals(locals_)
    return {name: _errors(name, values) for name, values in residuals.items()}


def shuffled(run: Run) -> tuple[int, bytes]:
    content = msgspec.json.encode([run.job, run.measured, date_of(run)])
    return zlib.crc32(content), content


def _calibrate_scope(
    bundle: Bundle, run_table: RunTable
) -> tuple[ScopeCalibration, dict[str, Change]]:
    """Where dates show a drift, the earlier runs are brought to today's level, and count less."""
    local, changes, residuals = _tested(ScopeFitter(bundle, run_table))
    dates = [date_of(run) for run in run_table.runs]
    drifts = {name: drifts_in(dates, residuals[name]) for name in QUANTITIES}
    if not any(drifts.values()):
        return local, changes
    speed, memory = (change_since(dates, drifts[name]) for name in ("speed", "memory"))
    levelled = replace(
        run_table,
        seconds=run_table.seconds * np.exp(speed),
        bytes=run_table.bytes * np.exp(memory)[:, None],
    )
    is_old = (speed != 0) | (memory != 0)
    recent_first = np.argsort(is_old, kind="stable")
    fitter = ScopeFitter(bundle, levelled.take(recent_first))
    fitter.weights[is_old[recent_first]] = _BEFORE_A_DRIFT
    local, changes, _ = _tested(fitter)
    return local, {name: replace(c, drifts=drifts.get(name, [])) for name, c in changes.items()}


def _tested(fitter: ScopeFitter) -> tuple[ScopeCalibration, dict[str, Change], dict[str, Array]]:
    """What does no harm to runs that it was not given, the changes, and the residuals."""
    before = fitter.residuals([])
    subsets = [fitter.everything, *_subsets(fitter.run_table)]
    held_out = [fitter.among(~given) for given in subsets[1:]]
    leeway = _LEEWAY if len(set(fitter.run_table.table.jobs)) < _FEW_JOBS else _UNNOTICED

    def tried(locals_: list[ScopeCalibration]) -> _Trial:
        residuals = {name: values.copy() for name, values in before.items()}
        for local, given, held in zip(locals_[1:], subsets[1:], held_out, strict=True):
            for name, values in held.residuals([local]).items():
                residuals[name][~given] = values
        return _Trial(locals_, residuals)

    def after(step: _Step, name: str, trial: _Trial) -> list[ScopeCalibration]:
        return [
            step(local, name, given) for local, given in zip(trial.locals, subsets, strict=True)
        ]

    kept, changes = _Trial([fitter.with_cases(given) for given in subsets], before), {}
    for name in PRIORS:
        known = np.isfinite(before[name])
        if not known.any():
            continue
        old = _error(name, before)
        fitted = after(fitter.with_process, name, kept)
        for strength in _STRENGTHS:
            trial = tried([_weakened(local, name, strength) for local in fitted])
            if is_kept := _error(name, trial.residuals) <= old + leeway * (name != "edge"):
                kept = trial
                break
        if name in QUANTITIES and known.sum() > PROCESS_RUNS:
            trees = tried(after(fitter.with_trees, name, kept))
            is_better = mean_error(trees.residuals[name]) < mean_error(kept.residuals[name])
            if is_better and _error(name, trees.residuals) <= old:
                kept, trial, is_kept = trees, trees, True
        local = kept.locals[0]
        is_kept = is_kept and (name in local.fits or name in local.trees or bool(local.flipped))
        new = _error(name, trial.residuals)
        changes[name] = Change(
            int(known.sum()), old, new, is_kept, name in local.trees, bool(held_out)
        )
    local = fitter.with_bounds(_with_noise(kept, fitter.run_table))
    return local, changes, kept.residuals


def _with_noise(trial: _Trial, run_table: RunTable) -> ScopeCalibration:
    noise = {}
    for name in QUANTITIES:
        rows = np.flatnonzero(np.isfinite(trial.residuals[name]))
        if len({run_table.runs[row].job for row in rows.tolist()}) >= _ENOUGH_FOR_QUANTILES:
            low, high = np.quantile(trial.residuals[name][rows], [TAIL, 1 - TAIL]).tolist()
            noise[name] = min(low, 0.0), max(high, 0.0)
    return replace(trial.locals[0], noise=noise)


def _errors(name: str, residuals: Array) -> Array:
    """Of the throughput, of the memory, or 1 for an outcome on the wrong side."""
    if name == "edge":
        return residuals
    return np.abs(np.expm1(residuals if name == "speed" else -residuals))


def _error(name: str, residuals: dict[str, Array]) -> float:
    errors = _errors(name, residuals[name])
    return float(np.nanmean(errors) if name == "edge" else np.nanmedian(errors))


def mean_error(residuals: Array) -> float:
    """A median would not notice a tenth of the jobs put right."""
    return float(np.nanmean(np.minimum(np.abs(residuals), _CLIPPED)))


def _subsets(run_table: RunTable) -> list[Mask]:
    """The runs that are left when each job, with its repeats, is left out in turn.

    Not `folds.grouped_folds`: an answer refits a stale calibration, and scikit-learn would take
    longer to import than all the rest.
    """
    places: dict[Job, int] = {}
    folds = np.array([places.setdefault(run.job, len(places)) for run in run_table.runs])
    if len(places) > _LEAVE_ONE_OUT_UP_TO:
        folds %= FOLDS
    return [folds != fold for fold in np.unique(folds) if len(places) > 1]


def _weakened(local: ScopeCalibration, name: str, strength: float) -> ScopeCalibration:
    """A process's factors are linear in its errors."""
    if name not in local.fits:
        return local
    fit = replace(local.fits[name], errors=[strength * error for error in local.fits[name].errors])
    return replace(local, fits=local.fits | {name: fit})


def _settled(local: ScopeCalibration, runs: Sequence[Run]) -> dict[str, str]:
    settled = {}
    for each in (each for run in runs for each in left_open(run.job)):
        choice = OPEN_CHOICES[each.place]
        if local.chances.get(choice.field, 1.0) < _SURE:
            settled[choice.field] = choice.cases[each.value(choice.field in local.flipped)]
    return dict(sorted(settled.items()))
