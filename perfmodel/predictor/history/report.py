"""The report of a history: every run beside what the other runs would have predicted of it."""

import math
from collections.abc import Sequence
from datetime import datetime

import numpy as np
from msgspec import Struct

from perfmodel.predictor.bundle import QUANTITIES, Bundle
from perfmodel.predictor.calibration.corrections import scope_of
from perfmodel.predictor.calibration.fit import shuffled
from perfmodel.predictor.history.held_out import HeldOut, Predicted
from perfmodel.predictor.history.shifts import Shifted, later_changes, shifts_in
from perfmodel.predictor.history.slow import slow_runs
from perfmodel.predictor.peaks import KINDS
from perfmodel.predictor.run_table import tabulate_runs
from perfmodel.predictor.table import rows_by
from perfmodel.predictor.trees import Array
from perfmodel.spec import words
from perfmodel.spec.answer import Verdict
from perfmodel.spec.run import GIB, MemoryKind, Outcome, Run, date_of, memory_bytes, step_seconds

_SETTINGS = ("seq_len", "micro_batch", "grad_accum", "method", "tp", "pp", "cp", "ep", "zero")
_WRONG = {("fits", "oom"), ("oom", "ok")}


class Prediction(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    oom_probability: float
    step_time_s: float
    memory_gib: float  # of the kind that was measured, or else allocated


class Measurement(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    step_time_s: float | None
    memory_gib: float | None
    memory_kind: MemoryKind | None


class Row(Struct, frozen=True, kw_only=True):
    """`errors` and `shifted` are by quantity, as fractions: 2.0 is three times as much."""

    id: str
    date: datetime | None
    model: str
    gpu: str
    gpus: int
    cluster: str | None
    framework: str
    settings: str
    predicted: Prediction
    measured: Measurement
    errors: dict[str, float]  # measured over predicted, less 1
    shifted: dict[str, float]  # what the shifts up to its date have added to the prediction
    flags: list[str]
    wrong_verdict: bool
    set_aside: list[str]  # why the other runs' predictions do not learn from all of it

    def figures(self, quantity: str) -> tuple[float | None, float]:
        """Measured, and predicted."""
        if quantity == "speed":
            return self.measured.step_time_s, self.predicted.step_time_s
        return self.measured.memory_gib, self.predicted.memory_gib

    def log_error(self, quantity: str) -> float:
        measured, predicted = self.figures(quantity)
        return math.log((measured or math.nan) / predicted)


class Shift(Struct, frozen=True, kw_only=True):
    quantity: str
    since: datetime
    change: float  # in the step time or the memory, as a fraction
    among: dict[str, str | None]  # the GPU, cluster or framework that it is confined to
    runs: int  # since then

    def reaches(self, row: Row) -> bool:
        return all(getattr(row, name) == value for name, value in self.among.items())


class Report(Struct, frozen=True):
    runs: list[Row]  # worst first
    shifts: list[Shift]  # oldest first


def report_of(bundle: Bundle, runs: Sequence[Run]) -> Report:
    """Two rounds. The first finds the shifts and the slow runs roughly, so that the second can
    learn from runs of one level, and from no slow one."""
    if not runs:
        return Report([], [])
    history = _History(bundle, sorted(runs, key=shuffled))
    history.judge(trees=False)
    history.judge(trees=True)
    rows = [history.row(row) for row in range(len(runs))]
    return Report(sorted(rows, key=_worst_first), sorted(history.shifts(), key=lambda s: s.since))


class _History:
    def __init__(self, bundle: Bundle, runs: list[Run]) -> None:
        run_table = tabulate_runs(runs)
        self.runs, self.jobs, self.dates = runs, run_table.table.jobs, list(map(date_of, runs))
        self.scopes = [
            (rows, HeldOut(bundle, run_table.take(rows)))
            for rows in rows_by(map(scope_of, self.jobs)).values()
        ]
        self.measured = list(map(_measurement, runs))
        self.labelled = {"speed": run_table.has_speed, "memory": run_table.has_memory}
        self.predicted: dict[int, Predicted] = {}
        self.slow = np.zeros(len(runs), dtype=bool)
        self.found: dict[str, list[Shifted]] = {}
        self.later = {name: np.zeros(len(runs)) for name in QUANTITIES}
        self.errors: dict[str, Array] = {}

    def judge(self, trees: bool) -> None:
        for rows, held_out in self.scopes:
            later = {name: values[rows] for name, values in self.later.items()}
            predicted = held_out.predicted(later, ~self.slow[rows], trees)
            self.predicted.update(zip(rows.tolist(), predicted, strict=True))
        steps = [self.predicted[r].answer.throughput.step_time_s for r in range(len(self.runs))]
        highs = np.log([step.high / step.value for step in steps])
        errors = dict(zip(QUANTITIES, np.log(self._ratios()).T, strict=True))
        slow = slow_runs(self.jobs, errors["speed"] + self.later["speed"], highs)
        for name in QUANTITIES:
            labels = np.where(self.labelled[name], errors[name], np.nan)
            self.found[name] = shifts_in(self.jobs, self.dates, labels, slow)
            later_now = later_changes(self.dates, self.found[name])
            for rows, _ in self.scopes:  # the fit has the mean level of the runs that it was given
                later_now[rows] -= np.mean(later_now[rows] - self.later[name][rows])
            self.later[name], self.errors[name] = later_now, errors[name] + later_now
        self.slow = slow_runs(self.jobs, self.errors["speed"], highs)

    def row(self, row: int) -> Row:
        run, measured, answer = self.runs[row], self.measured[row], self.predicted[row].answer
        values = {
            name: value * math.exp(-self.later[name][row])
            for name, value in self._values(row).items()
        }
        errors = {name: math.expm1(self.errors[name][row]) for name in QUANTITIES}
        is_wrong = (answer.verdict, measured.outcome) in _WRONG and "outcome" not in run.set_aside
        return Row(
            id=run.id,
            date=self.dates[row],
            model=words.model_name(run.job),
            gpu=run.job.hardware.gpu,
            gpus=run.job.hardware.gpus,
            cluster=run.job.hardware.cluster,
            framework=run.job.framework,
            settings=", ".join(words.facts(run.job, _SETTINGS)),
            predicted=Prediction(
                verdict=answer.verdict,
                oom_probability=answer.oom_probability,
                step_time_s=values["speed"],
                memory_gib=values["memory"],
            ),
            measured=measured,
            errors={name: error for name, error in errors.items() if not math.isnan(error)},
            shifted={name: math.expm1(self._earlier_changes(name, row)) for name in QUANTITIES},
            flags=["slow"] if self.slow[row] else [],
            wrong_verdict=is_wrong,
            set_aside=list(dict.fromkeys(run.set_aside.values())),
        )

    def shifts(self) -> list[Shift]:
        return [
            Shift(
                quantity=name,
                since=drift.since,
                change=math.expm1(drift.change),
                among=each.among,
                runs=sum(self._is_since(drift.since, row) for row in each.rows),
            )
            for name, found in self.found.items()
            for each in found
            for drift in each.drifts
        ]

    def _is_since(self, start: datetime, row: int) -> bool:
        date = self.dates[row]
        return date is not None and date >= start

    def _earlier_changes(self, name: str, row: int) -> float:
        drifts = (d for each in self.found[name] if row in each.rows for d in each.drifts)
        return sum(drift.change for drift in drifts if self._is_since(drift.since, row))

    def _values(self, row: int) -> dict[str, float]:
        """Predicted, at the level of the fit. A figure of unknown kind counts as reserved."""
        predicted, kind = self.predicted[row], self.measured[row].memory_kind or "allocated"
        size = predicted.bytes[KINDS.index("reserved" if kind == "unknown" else kind)]
        return {"speed": predicted.answer.throughput.step_time_s.value, "memory": float(size) / GIB}

    def _ratios(self) -> Array:
        """A column a quantity. Of a run that did not end well, the figures may be of a part."""
        ratios = np.full((len(self.runs), len(QUANTITIES)), np.nan)
        for row, measured in enumerate(self.measured):
            if measured.outcome == "ok":
                seen = {"speed": measured.step_time_s, "memory": measured.memory_gib}
                values = self._values(row)
                ratios[row] = [(seen[name] or np.nan) / values[name] for name in QUANTITIES]
        return ratios


def _measurement(run: Run) -> Measurement:
    kind, size = next(iter(memory_bytes(run).items()), (None, None))
    return Measurement(
        outcome=run.measured.outcome,
        step_time_s=step_seconds(run),
        memory_gib=size and size / GIB,
        memory_kind=kind,
    )


def _worst_first(row: Row) -> tuple[bool, bool, float]:
    largest = max((abs(row.log_error(name)) for name in row.errors), default=0.0)
    return not row.flags, not row.wrong_verdict, -largest
