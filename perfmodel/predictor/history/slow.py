"""Runs far slower than they should be: than their prediction, or than their own repeats."""

import math
from collections.abc import Sequence

import numpy as np

from perfmodel.predictor.calibration.corrections import scope_of
from perfmodel.predictor.table import Mask, rows_by
from perfmodel.predictor.trees import Array
from perfmodel.spec.job import Job

_LEAST_SLOWDOWN = 1.5
_DEVIATIONS = 3.0
_DEVIATION_OVER_MEDIAN = 1.4826  # of a normal variable's size
_FEWEST_FOR_A_SPREAD = 20
_FEWEST_REPEATS = 3  # of two runs that differ, either may be the odd one


def slow_runs(jobs: Sequence[Job], errors: Array, highs: Array) -> Mask:
    """`errors` are log(measured / predicted) of the step time, NaN where none was measured, and
    `highs` the same of the upper end of each prediction's interval."""
    from_repeats = np.full(len(jobs), np.nan)
    timed = np.flatnonzero(np.isfinite(errors))
    for places in rows_by(jobs[row] for row in timed.tolist()).values():
        if len(rows := timed[places]) >= _FEWEST_REPEATS:
            from_repeats[rows] = errors[rows] - np.median(errors[rows])
    beyond_prediction = errors > np.maximum(_limits(jobs, errors), highs)
    return np.asarray(beyond_prediction | (from_repeats > _limits(jobs, from_repeats)))


def _limits(jobs: Sequence[Job], errors: Array) -> Array:
    """By the spread in each run's scope, or in all the runs where the scope has too few."""
    spreads = np.full(len(jobs), _spread(errors, 0.0))
    for rows in rows_by(map(scope_of, jobs)).values():
        spreads[rows] = _spread(errors[rows], spreads[rows[0]])
    return np.asarray(np.maximum(_DEVIATIONS * spreads, math.log(_LEAST_SLOWDOWN)))


def _spread(errors: Array, otherwise: float) -> float:
    sizes = np.abs(errors[np.isfinite(errors)])
    if len(sizes) < _FEWEST_FOR_A_SPREAD:
        return otherwise
    return _DEVIATION_OVER_MEDIAN * float(np.median(sizes))
