"""Dates from which runs became faster, slower or larger, as after an upgrade.

Binary segmentation: the runs are split at the date where Mann and Whitney's rank statistic of
their errors is largest, if that is beyond chance, and each part is then searched again.
"""

from collections.abc import Sequence
from datetime import datetime

import numpy as np
from msgspec import Struct

from perfmodel.predictor.table import Index
from perfmodel.predictor.trees import Array

# In standard deviations. By chance, the best of n splits seldom gets this far past sqrt(2 ln n).
_BEYOND_CHANCE, _SIGNIFICANT = 0.5, 3.7
FEWEST_RUNS = 5
LEAST_CHANGE = 0.04


class Drift(Struct, frozen=True):
    since: datetime  # the first run after it
    change: float  # the log factor on what is measured


def drifts_in(dates: Sequence[datetime | None], errors: Array, searches: int = 1) -> list[Drift]:
    """Oldest first. `errors` come from a fit that knew no dates, and are NaN without a label.

    Where this is one of several `searches`, chance gets further, and so must a drift.
    """
    dated = sorted(
        (date, error)
        for date, error in zip(dates, errors.tolist(), strict=True)
        if date and np.isfinite(error)
    )
    moments = np.array([date.timestamp() for date, _ in dated])
    values = np.array([error for _, error in dated])
    starts = _starts(moments, values, np.arange(len(dated)), searches)
    if not starts:
        return []
    changes = np.diff([np.median(part) for part in np.split(values, starts)]).tolist()
    return [Drift(dated[start][0], change) for start, change in zip(starts, changes, strict=True)]


def change_since(dates: Sequence[datetime | None], drifts: Sequence[Drift]) -> Array:
    """For each run, the log factor of all later drifts. An undated run counts as the oldest."""
    later = [sum(d.change for d in drifts if date is None or date < d.since) for date in dates]
    return np.array(later, dtype=np.float64)


def _starts(moments: Array, values: Array, rows: Index, searches: int) -> list[int]:
    count = len(rows)
    if count < 2 * FEWEST_RUNS:
        return []
    ordered = np.sort(values[rows])
    ranks = (ordered.searchsorted(values[rows]) + ordered.searchsorted(values[rows], "right")) / 2
    before = np.arange(1, count)
    spread = np.sqrt(before * (count - before) * (count + 1) / 12)
    scores = np.abs(np.cumsum(ranks - count / 2)[:-1]) / spread
    scores *= (np.diff(moments[rows]) > 0) & (np.minimum(before, count - before) >= FEWEST_RUNS)
    earlier, later = np.split(rows, [scores.argmax() + 1])
    change = np.median(values[later]) - np.median(values[earlier])
    needed = min(np.sqrt(2 * np.log(count)) + _BEYOND_CHANCE, _SIGNIFICANT)
    if scores.max() < np.hypot(needed, np.sqrt(2 * np.log(searches))) or abs(change) < LEAST_CHANGE:
        return []
    first, last = (_starts(moments, values, part, searches) for part in (earlier, later))
    return [*first, int(later[0]), *last]
