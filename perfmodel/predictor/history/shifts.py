"""Drifts in a whole history, each with the runs that it touched.

An upgrade may reach every run, or one cluster, GPU or framework. Every such group is searched, the
one whose drifts explain most is taken, and the search goes on in what they leave.
"""

import itertools
from bisect import bisect_left
from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np
from msgspec import Struct

from perfmodel.predictor.calibration.corrections import scope_of
from perfmodel.predictor.calibration.drift import (
    FEWEST_RUNS,
    LEAST_CHANGE,
    Drift,
    change_since,
    drifts_in,
)
from perfmodel.predictor.table import Index, Mask, rows_by
from perfmodel.predictor.trees import Array
from perfmodel.spec.job import Job

_SCOPE = ("gpu", "cluster", "framework")
_BURST, _BURST_SHARE = 15, 0.2  # more slow runs in a group than either may be a shift of their own
_NEARLY = 0.9  # a wider group that explains this share of what a narrower one does is preferred

Dates = Sequence[datetime | None]


class Shifted(Struct, frozen=True):
    among: dict[str, str | None]  # what the runs have in common; empty for all of them
    rows: Index
    drifts: list[Drift]


def shifts_in(jobs: Sequence[Job], dates: Dates, errors: Array, slow: Mask) -> list[Shifted]:
    """`errors` are NaN without a label."""
    errors = np.where([date is None for date in dates], np.nan, errors)
    numbers = np.zeros(len(jobs), dtype=np.intp)
    for number, rows in enumerate(rows_by(jobs).values()):
        numbers[rows] = number
    groups, found = _groups(jobs, np.isfinite(errors)), []
    searches = len(groups)

    def searched(among: dict[str, str | None], rows: Index) -> tuple[float, Shifted]:
        usable = rows[np.isfinite(errors[rows])]
        if slow[usable].sum() <= min(_BURST, _BURST_SHARE * len(usable)):
            usable = usable[~slow[usable]]
        dated = sorted((date, row) for row in usable.tolist() if (date := dates[row]))
        own, usable = [date for date, _ in dated], np.array([row for _, row in dated])
        values = errors[usable]
        starts = [bisect_left(own, drift.since) for drift in drifts_in(own, values, searches)]
        drifts = _confirmed(starts, own, values, numbers[usable])
        gain = _scatter(values) - _scatter(values + change_since(own, drifts))
        return gain, Shifted(among, rows, drifts)

    while groups:
        results = [searched(*group) for group in groups]
        if (most := max(gain for gain, _ in results)) <= 0:
            break
        place = next(place for place, (gain, _) in enumerate(results) if gain >= _NEARLY * most)
        found.append(results[place][1])
        errors = errors + later_changes(dates, found[-1:])
        del groups[place]
    return found


def later_changes(dates: Dates, found: Sequence[Shifted]) -> Array:
    """For each run, the log factor of the shifts that came after it."""
    later = np.zeros(len(dates))
    for each in found:
        later[each.rows] += change_since([dates[row] for row in each.rows], each.drifts)
    return later


def _groups(jobs: Sequence[Job], usable: Mask) -> list[tuple[dict[str, str | None], Index]]:
    """Widest first, and each set of runs once."""
    scopes, groups = list(map(scope_of, jobs)), {}
    for size in range(len(_SCOPE) + 1):
        for places in itertools.combinations((1, 0, 2), size):  # a cluster is the best name
            keys = (tuple((_SCOPE[place], scope[place]) for place in places) for scope in scopes)
            for key, rows in rows_by(keys).items():
                members = rows[usable[rows]]
                if len(members) >= 2 * FEWEST_RUNS and members.tobytes() not in groups:
                    groups[members.tobytes()] = dict(key), rows
    return list(groups.values())


def _scatter(values: Array) -> float:
    return float(np.abs(values - np.median(values)).sum())


def _sharpened(starts: list[int], dates: Sequence[datetime], values: Array) -> list[int]:
    """Ranks can miss a date by a few runs. Each moves to where its two levels fit the runs best."""
    edges = [0, *starts, len(dates)]
    for place in range(1, len(edges) - 1):
        first, edge, end = edges[place - 1 : place + 2]
        old, new = np.median(values[first:edge]), np.median(values[edge:end])
        cost = np.cumsum(np.abs(values[first:end] - old) - np.abs(values[first:end] - new))
        room = range(first + FEWEST_RUNS, end - FEWEST_RUNS + 1)
        edges[place] = min((cost[e - first - 1], e) for e in room if dates[e - 1] < dates[e])[1]
    return edges[1:-1]


def _confirmed(
    starts: list[int], dates: Sequence[datetime], values: Array, jobs: Index
) -> list[Drift]:
    """Without those that are only a change of jobs, dropped one by one from the smallest."""
    while starts := _sharpened(starts, dates, values):
        periods = list(zip(np.split(jobs, starts), np.split(values, starts), strict=True))
        changes = np.diff([np.median(part) for _, part in periods]).tolist()
        drifts = [Drift(dates[start], size) for start, size in zip(starts, changes, strict=True)]
        places = np.argsort(np.abs(changes)).tolist()
        weak = next((p for p in places if not _holds(drifts[p], *periods[p : p + 2])), None)
        if weak is None:
            return drifts
        starts = starts[:weak] + starts[weak + 1 :]
    return []


def _holds(drift: Drift, before: tuple[Index, Array], after: tuple[Index, Array]) -> bool:
    """A job's repeats share its error. So the same jobs must show half of the change, or else the
    change must be beyond chance with each job counted once."""
    if abs(drift.change) < LEAST_CHANGE:
        return False
    old, new = (
        {job: np.median(values[rows]) for job, rows in rows_by(jobs.tolist()).items()}
        for jobs, values in (before, after)
    )
    both = list(old.keys() & new.keys())
    is_paired = min(np.isin(jobs, both).sum() for jobs, _ in (before, after)) >= FEWEST_RUNS
    if is_paired and np.median([new[job] - old[job] for job in both]) / drift.change > 1 / 2:
        return True
    sides = [drift.since - timedelta(days=1)] * len(old) + [drift.since] * len(new)
    return bool(drifts_in(sides, np.array([*old.values(), *new.values()])))
