"""A history's report in words and in the terminal. The page uses the same words."""

from collections import Counter
from statistics import median

from perfmodel.cli.views.terminal import row, say, table
from perfmodel.predictor.history.report import Report, Row, Shift
from perfmodel.spec import words

QUANTITIES = {"speed": "step time", "memory": "memory"}
_HEAD = (
    *("id", "date", "model", "hardware", "s a step", "predicted", "error"),
    *("GiB", "predicted", "error", ""),
)


def show(report: Report, top: int) -> None:
    rows = report.runs[: top or None]
    has_memory = any(each.measured.memory_gib for each in rows)
    kept = [place for place in range(len(_HEAD)) if has_memory or place not in (7, 8, 9)]
    head, *cells = ([line[place] for place in kept] for line in (_HEAD, *map(_cells, rows)))
    say(table(head, cells, right=range(_HEAD.index("s a step"), len(head) - 1)))
    if more := len(report.runs) - len(rows):
        say(f"and {more:,} more: --top 0 lists them all, and so does --html FILE.")
    say("", *(row(label, text) for label, text in summary(report)))


def summary(report: Report) -> list[tuple[str, str]]:
    """Labelled sentences."""
    rows = report.runs
    ended = words.outcomes(Counter(each.measured.outcome for each in rows))
    lines = [("Runs", f"{ended}. No run took part in its own prediction.")]
    medians = [
        f"{median(errors):.1%} in {noun}"
        for name, noun in QUANTITIES.items()
        if (errors := [abs(each.errors[name]) for each in rows if name in each.errors])
    ]
    if medians:
        lines.append(("Error", f"The median is {' and '.join(medians)}."))
    slow = sum("slow" in each.flags for each in rows)
    how_many = words.counted(slow, "run") if slow else "No run"
    lines.append(("Slow", f"{how_many} took far longer than predicted."))
    if wrong := Counter(each.measured.outcome for each in rows if each.wrong_verdict):
        told = {"oom": "ran out of memory though said to fit", "ok": "ran though said not to fit"}
        lines.append(("Verdicts", ", ".join(f"{n:,} {told[k]}" for k, n in wrong.items()) + "."))
    lines += [("Shift", shift_sentence(shift)) for shift in report.shifts]
    if not report.shifts:
        is_dated = any(each.date for each in rows)
        lines.append(("Shift", "None was found." if is_dated else "Unknown: no run has a date."))
    return lines


def shift_sentence(shift: Shift) -> str:
    more, less = ("longer", "less time") if shift.quantity == "speed" else ("larger", "smaller")
    what = "Steps take" if shift.quantity == "speed" else "Peak memory is"
    among = [
        (f"cluster {value}" if value else "no named cluster") if name == "cluster" else str(value)
        for name, value in shift.among.items()
    ]
    return (
        f"{what} {abs(shift.change):.0%} {more if shift.change > 0 else less} since "
        f"{shift.since:%Y-%m-%d}{' on ' * bool(among)}{', '.join(among)} "
        f"({words.counted(shift.runs, 'run')})."
    )


def day(run: Row) -> str:
    return f"{run.date:%Y-%m-%d}" if run.date else ""


def hardware(run: Row) -> str:
    return words.gpus(run.gpus, run.gpu) + f", {run.cluster}" * bool(run.cluster)


def figure_cells(run: Row, name: str) -> tuple[str, str, str]:
    """Measured, predicted, and the error."""
    (measured, predicted), error = run.figures(name), run.errors.get(name)
    percent = "" if error is None else f"{round(100 * error):+,}%".replace("+0%", "0%")
    return words.figure(measured) if measured else "", words.figure(predicted), percent


def note(run: Row) -> str:
    notes = list(run.flags)
    if run.measured.outcome != "ok" or run.wrong_verdict:
        ended = "ran" if run.measured.outcome == "ok" else words.outcome(run.measured.outcome)
        notes.append(f"{ended} (verdict: {words.outcome(run.predicted.verdict)})")
    return ", ".join([*notes, *dict.fromkeys(why.partition(":")[0] for why in run.set_aside)])


def _cells(run: Row) -> tuple[str, ...]:
    both = (cell for name in QUANTITIES for cell in figure_cells(run, name))
    return run.id, day(run), run.model, hardware(run), *both, note(run)
