"""What `collect` shows: a line a run, and the result."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from perfmodel.cli.collect_setup import Request, Setup
from perfmodel.cli.views.terminal import say, table
from perfmodel.collect.choose import Pick
from perfmodel.collect.claims import keys_of
from perfmodel.collect.loop import Loop, Step
from perfmodel.launch.launcher import last_lines
from perfmodel.predictor.calibration.fit import Report
from perfmodel.readers.write_back import keys_to_write
from perfmodel.spec import words
from perfmodel.spec.edits import edits
from perfmodel.spec.job import tokens_per_step
from perfmodel.spec.run import GIB, MemoryKind, Run, memory_bytes, speed_label, step_seconds
from perfmodel.spec.words import counted, figure

_ENDINGS = {
    "time": "--max-minutes left no time for more.",
    "candidates": "No other job is worth a run: each has been measured, or would surely fail.",
}
_PAIR = 15  # columns of `predicted / measured`
# What `record` sees for itself, and so may differ from what a script was asked for.
_SEEN = ("hardware", "seq_len")


class Progress:
    """Each prediction is the one from before its run, with the earlier runs taken in."""

    def __init__(self, setup: Setup, budget: int, spent: int) -> None:
        self._describe, self._budget = words.describer(setup.pool.table.jobs), budget
        self._widths = len(f"{budget}/{budget}"), _PAIR, _PAIR
        jobs = counted(int(setup.pool.offered.sum()), "job")
        text = f"Choosing {counted(budget, 'run')} among {jobs} on {hardware_of(setup)}."
        say(f"{text} Going on from the {spent} stored before." if spent else text, err=True)
        self._line("", "s a step", "GiB", "(predicted / measured)")

    def show(self, step: Step) -> None:
        pick, run = step.pick, step.run
        outcome, sizes = run.measured.outcome, memory_bytes(run)
        kind: MemoryKind = next(iter(sizes), "allocated")
        size = sizes[kind] / GIB if sizes and outcome == "ok" else None
        guess = pick.bytes.get(kind, pick.bytes["reserved"]) / GIB
        word = {"ok": "-", "oom": "OOM", "failed": "failed"}[outcome]
        text = self._describe(pick.job)
        asked = words.facts(pick.job, _SEEN)
        if other := [fact for fact in words.facts(run.job, _SEEN) if fact not in asked]:
            text += f" (really {', '.join(other)})"
        if outcome == "oom":
            text += f" (risk was {words.chance(pick.oom_probability)})"
        if run.measured.shared_gpu:
            text += " (another process used the GPU)"
        seconds = _pair(pick.step_s, step_seconds(run) if outcome == "ok" else None, word)
        self._line(f"{step.number}/{self._budget}", seconds, _pair(guess, size, word), text)
        if outcome == "failed" and (lines := last_lines(run)):
            say(*(f"    | {line}" for line in lines), err=True)

    def _line(self, *cells: str) -> None:
        say(table(None, [cells], right=range(3), least_widths=self._widths), err=True)


def show_picks(picks: Sequence[Pick], setup: Setup) -> None:
    describe, rows = words.describer(setup.pool.table.jobs), []
    for pick in picks:
        size, risk = figure(pick.bytes["allocated"] / GIB), words.chance(pick.oom_probability)
        rows.append((figure(pick.step_s), size, risk, describe(pick.job)))
    say(table(("s a step", "GiB", "OOM", "(predicted)"), rows, right=range(3)), err=True)


def predicted(pick: Pick) -> dict[str, float]:
    sizes = {f"{kind}_gib": size / GIB for kind, size in pick.bytes.items()}
    return {"step_time_s": pick.step_s, **sizes, "oom_probability": pick.oom_probability}


def summary_of(
    request: Request,
    setup: Setup,
    loop: Loop,
    steps: Sequence[Step],
    own: Sequence[Run],
    known: Sequence[Run],
    reports: Sequence[Report],
) -> dict[str, Any]:
    """The JSON. `own` are the collection's runs, those from before an interruption too."""
    summary = {
        "goal": request.goal,
        "budget": request.budget,
        "ending": loop.ending,
        "hardware": sorted({run.job.hardware.gpu for run in own}) or _kinds(setup),
        "notes": setup.notes,
        "outcomes": dict(Counter(run.measured.outcome for run in own)),
        "runs": [
            {
                "id": step.run.id,
                "job": step.run.job,
                "predicted": predicted(step.pick),
                "measured": step.run.measured,
            }
            for step in steps
        ],
        "scopes": reports,
    }
    if request.goal == "fastest":
        summary["best"] = fastest_of(known, setup)
    return summary


def fastest_of(runs: Sequence[Run], setup: Setup) -> dict[str, Any] | None:
    """The pool's fastest measured job, and the change that makes it of the user's."""
    jobs = dict(zip(setup.pool.keys, setup.pool.table.jobs, strict=True))
    rates = {
        key: tokens_per_step(run.job) / seconds
        for run in runs
        if (seconds := speed_label(run))
        for key in keys_of(run) & jobs.keys()
    }
    if not rates:
        return None
    key = max(rates, key=rates.__getitem__)
    best: dict[str, Any] = {"job": jobs[key], "tokens_per_s": rates[key]}
    if setup.job and setup.draft:
        best["change"] = change = setup.changes[key]
        best["own_keys"] = keys_to_write(setup.draft, setup.job, change)
    return best


def show_summary(summary: dict[str, Any], setup: Setup, replayed: bool) -> None:
    outcomes = summary["outcomes"]
    runs = counted(sum(outcomes.values()), "run")
    split = words.outcomes(outcomes)
    where = _in_words(summary["hardware"])
    head = f"{'Replayed' if replayed else 'Measured and stored'} {runs} on {where}"
    lines = [f"{head}: {split}." if split else f"{head}."]
    if summary["ending"] in _ENDINGS:
        lines.append(_ENDINGS[summary["ending"]])
    if "best" in summary:
        lines += _best(summary["best"], summary.get("table_best"), setup)
    for name, error in summary.get("unchosen", {}).items():
        lines.append(
            f"Median {name} error on the {counted(error['runs'], 'run')} not chosen: "
            f"{error['before']:.1%} before, {error['after']:.1%} after."
        )
    if replayed and not summary["unchosen"]:
        lines += _left_out_errors(summary["scopes"])
    if replayed:
        lines.append("Your stored runs and your calibration are as they were.")
    say(*lines)


def hardware_of(setup: Setup) -> str:
    return _in_words(_kinds(setup))


def _in_words(kinds: Sequence[str]) -> str:
    return ", ".join("the CPU" if gpu == "cpu" else gpu for gpu in kinds)


def _left_out_errors(reports: Sequence[Report]) -> list[str]:
    return [
        f"Median {name} error on {report.gpu}, each run left out of the fit in turn: "
        f"{change.before:.1%} before, {change.after:.1%} after."
        for report in reports
        for name, change in (("speed", report.speed), ("memory", report.memory))
        if change and change.runs > 1
    ]


def _best(best: dict[str, Any] | None, of_table: dict[str, Any] | None, setup: Setup) -> list[str]:
    if best is None:
        return ["No layout ran to its end. `perfmodel predict` suggests changes that fit."]
    layout = words.describer(setup.pool.table.jobs)(best["job"])
    lines = [f"Fastest: {figure(best['tokens_per_s'])} tokens/s, with {layout}."]
    if best.get("own_keys"):
        lines.append(f"In your file: {', '.join(edits(best['own_keys']))}")
    elif "own_keys" in best:
        lines.append("That is your job as it stands.")
    if of_table:
        share = best["tokens_per_s"] / of_table["tokens_per_s"]
        lines.append(f"That is {share:.0%} of the best in the table.")
    return lines


def _kinds(setup: Setup) -> list[str]:
    pairs = zip(setup.pool.table.jobs, setup.pool.offered, strict=True)
    return sorted({job.hardware.gpu for job, offered in pairs if offered})


def _pair(guess: float, seen: float | None, otherwise: str) -> str:
    return f"{figure(guess)} / {otherwise if seen is None else figure(seen)}"
