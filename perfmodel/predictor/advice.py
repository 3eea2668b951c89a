"""What an answer asks of its reader: the open choices that decide it, and what would narrow it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from perfmodel.predictor.forecast import MARGIN, SECONDS, Forecast
from perfmodel.predictor.open_choices import OPEN_CHOICES, left_open, with_values
from perfmodel.predictor.outlook import DECIDES, PLAUSIBLE, Outlook
from perfmodel.predictor.peaks import ALLOCATED
from perfmodel.predictor.questions import Answerer, case_of
from perfmodel.predictor.trees import Array
from perfmodel.spec import words
from perfmodel.spec.answer import Answer, Dependency
from perfmodel.spec.draft import Resolved

_MOST_QUESTIONS = 4
_WIDE = np.log([1.4, 2.0])  # high over low, of memory and of the step time
_MAIN_PART = 0.25  # of an interval's width: a choice that shifts as much is worth settling first
_MEASURE = "Measure five runs of your own stack: `perfmodel collect FILE --budget 5`."
_MEASURE_NEARER = "Measure runs nearer to this job: `perfmodel collect FILE --budget 5`."
_SETTLE = [
    f"Set {choice.field}: "
    + ", or ".join(f"{words.value(value)} if {meaning}" for value, meaning in choice.cases.items())
    + "."
    for choice in OPEN_CHOICES
]


def with_dependencies(
    answers: list[Answer], resolved: Sequence[Resolved], result: Forecast, answers_of: Answerer
) -> list[Answer]:
    """Each case is predicted as a job of its own, so it is what setting the field would give."""
    sizes = _sizes(result, MARGIN)
    asked: list[tuple[int, int, list[Any]]] = []  # a row, a choice, and its values
    for row in np.flatnonzero((sizes >= DECIDES).any(axis=1)).tolist():
        if answers[row].verdict == "tight":
            found = sorted(left_open(resolved[row].job), key=lambda each: -sizes[row, each.place])
            for each in found[:_MOST_QUESTIONS]:
                if sizes[row, each.place] >= DECIDES:
                    flipped = result.table.cases.flipped[row, each.place]
                    asked.append((row, each.place, [each.value(flipped), each.value(not flipped)]))
    if not asked:
        return answers
    variants = [
        replace(resolved[row], job=with_values(resolved[row].job, {place: value}))
        for row, place, values in asked
        for value in values
    ]
    others, answers = iter(answers_of(variants)), list(answers)
    for row, place, values in asked:
        choice = OPEN_CHOICES[place]
        cases = [case_of(next(others), value, choice.cases[value]) for value in values]
        if any(case.verdict != "tight" for case in cases):
            decides = Dependency(field=choice.field, question=choice.question, cases=cases)
            answers[row] = replace(answers[row], depends_on=[*answers[row].depends_on, decides])
    return answers


def to_narrow(result: Forecast, seen: Outlook, calibrated: Sequence[object]) -> list[str | None]:
    """A line for each job whose memory or speed interval is wide."""
    widths = np.column_stack(
        [np.diff(seen.memory_interval[:, ALLOCATED]), np.diff(seen.speed_interval)]
    )
    is_wide = widths > _WIDE
    sizes = np.stack([_sizes(result, ALLOCATED), _sizes(result, SECONDS)], axis=2)
    parts = (sizes * (is_wide / np.maximum(widths, _WIDE))[:, None, :]).max(axis=2)
    rows = zip(is_wide.tolist(), parts.max(axis=1), parts.argmax(axis=1), calibrated, strict=True)
    lines: list[str | None] = []
    for wide, part, place, has_runs in rows:
        if part >= _MAIN_PART:
            lines.append(_SETTLE[place])
        else:
            lines.append((_MEASURE_NEARER if has_runs else _MEASURE) if any(wide) else None)
    return lines


def _sizes(result: Forecast, quantity: int) -> Array:
    """Of the shifts of the open choices that are still plausible."""
    own = slice(len(OPEN_CHOICES))
    return np.abs(result.shifts[:, own, quantity]) * (result.chances[:, own] >= PLAUSIBLE)
