"""What a run's repeats say against it: copies, outliers, and whole reports that are off."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import median

from perfmodel.spec.run import (
    Label,
    Run,
    date_of,
    memory_bytes,
    memory_labels,
    speed_label,
    step_seconds,
)
from perfmodel.training.audit_limits import share_of_peak

Report = tuple[str, str]  # its source, and its name there
Finding = tuple[int, Label, str]  # a run's index, the label to set aside, and why

# Clean repeats agree within a few percent; the slowest few differ by a fifth.
_TOLERATED_RATIO = {"speed": 1.35, "memory": 1.25}
_FEWEST_TO_JUDGE_A_REPORT = 5
_IMPOSSIBLE_SHARE = 0.1
_LABELS: tuple[Label, ...] = ("speed", "memory")


def duplicates(runs: Sequence[Run], lineage_of: Callable[[str], str]) -> Iterator[Finding]:
    """Copies of an earlier run: real repeats never agree in time to the last digit."""
    first: dict[Hashable, Run] = {}
    for index, run in enumerate(runs):
        if (seconds := step_seconds(run)) is None:
            continue
        memory = frozenset(memory_bytes(run).items())
        key = (lineage_of(run.source), run.job, seconds, memory, _report(run)[1])
        original = first.setdefault(key, run)
        if original is not run:
            for label in (*_LABELS, "outcome"):
                yield index, label, f"duplicate: the same figures as {original.id}"


def outliers(runs: Sequence[Run]) -> Iterator[Finding]:
    """Figures far from those that most repeats of the same job agree on, on the same day: between
    days, the machine may have changed."""
    for repeats in (day for every in _repeats(runs) for day in _by_day(runs, every)):
        for label, figures in _figures(runs, repeats):
            usual = median(figures.values())
            odd = [index for index, value in figures.items() if _far(value, usual, label)]
            if len(figures) > 2 and 2 * len(odd) < len(figures):
                for index in odd:
                    what = "step time" if label == "speed" else "memory"
                    ratio = figures[index] / usual
                    yield index, label, f"outlier: {ratio:.2f} times the {what} of its repeats"


def _by_day(runs: Sequence[Run], repeats: Sequence[int]) -> list[list[int]]:
    days: dict[object, list[int]] = {}
    for index in repeats:
        date = date_of(runs[index])
        days.setdefault(date and date.date(), []).append(index)
    return list(days.values())


def contaminated(runs: Sequence[Run]) -> Iterator[Finding]:
    """Every run of a report whose machine or harness was at fault.

    A report is the runs of a source that share `metadata["report"]`.
    """
    reasons = _impossible_reports(runs) | _outvoted_reports(runs)
    for index, run in enumerate(runs):
        if reason := reasons.get(_report(run)):
            for label in (*_LABELS, "outcome"):
                yield index, label, f"contaminated: {reason}"


def _impossible_reports(runs: Sequence[Run]) -> dict[Report, str]:
    """Those with so many rates above the peak that the rest were counted wrongly too."""
    reported = [run for run in runs if "report" in run.metadata]
    sizes = Counter(map(_report, reported))
    above = Counter(_report(run) for run in reported if share_of_peak(run) > 1)
    return {
        report: f"{count} of its report's {sizes[report]} rates are above the hardware's peak"
        for report, count in above.items()
        if count >= max(_FEWEST_TO_JUDGE_A_REPORT, sizes[report] * _IMPOSSIBLE_SHARE)
    }


def _outvoted_reports(runs: Sequence[Run]) -> dict[Report, str]:
    """Those in which most jobs disagree with other reports that agree among themselves."""
    votes: dict[tuple[str, str, Label], list[bool]] = defaultdict(list)
    for repeats in _repeats(runs):
        reported = [index for index in repeats if "report" in runs[index].metadata]
        for label, figures in _figures(runs, reported):
            for index, value in figures.items():
                report = _report(runs[index])
                others = [v for other, v in figures.items() if _report(runs[other]) != report]
                agreed = [other for other in others if not _far(other, median(others), label)]
                if len(agreed) >= 2 and 2 * len(agreed) > len(others):
                    votes[(*report, label)].append(_far(value, median(agreed), label))
    return {
        (source, report): f"{sum(off)} of its report's {len(off)} {label} figures "
        "are far from the other reports'"
        for (source, report, label), off in sorted(votes.items())
        if len(off) >= _FEWEST_TO_JUDGE_A_REPORT and 2 * sum(off) > len(off)
    }


def _report(run: Run) -> Report:
    return run.source, str(run.metadata.get("report"))


def _repeats(runs: Sequence[Run]) -> list[list[int]]:
    """Indices of runs of one job on one software stack, where there are several."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        groups[run.source, run.job, str(run.metadata.get("stack"))].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _figures(runs: Sequence[Run], group: Iterable[int]) -> list[tuple[Label, dict[int, float]]]:
    """Comparable figures by run: the step time, and each kind of memory of each rank."""
    kinds: dict[tuple[Label, str], dict[int, float]] = defaultdict(dict)
    for index in group:
        run = runs[index]
        if seconds := speed_label(run):
            kinds["speed", ""][index] = seconds
        for kind, size in memory_labels(run).items():
            kinds["memory", f"{kind} {run.measured.rank}"][index] = size
    return [(label, figures) for (label, _), figures in kinds.items()]


def _far(value: float, usual: float, label: Label) -> bool:
    return max(value / usual, usual / value) > _TOLERATED_RATIO[label]
