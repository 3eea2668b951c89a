"""The distribution of a log error: a mixture over the cases of what a job leaves open.

    error = shift(case) + noise

The choices are independent, and their effects add up in bytes or seconds. The noise is a Laplace
distribution with a scale for each side, given by the two ends of its 90% interval.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from msgspec import Struct

from perfmodel.predictor.trees import Array

TAIL = 0.05  # the share of runs beyond each end of an interval
MOVES = 0.004  # a smaller shift counts as none
_MOST_CHOICES = 6  # those that move a job most; its cases are 2 to this power
_LEAST_LEFT = 0.05  # of a job, where two choices would both take the same bytes away
_NARROWEST, _WIDEST = 1e-3, 4.0
_HALVINGS = 12


class Mixture(Struct, frozen=True):
    """A row a job, and a column a case. The first is the job as it was predicted."""

    shifts: Array
    weights: Array

    def share_below(self, errors: Array, noise: Array) -> Array:
        """The chance of an error under each job's. `noise` has a column for each end."""
        shares = noise_below(errors[:, None] - self.shifts, noise)
        return np.asarray((shares * self.weights).sum(axis=1))

    def interval(self, noise: Array) -> Array:
        """The 90% interval, which always holds the prediction itself."""
        if self.shifts.shape[1] == 1:
            return noise
        least, most = self.shifts.min(axis=1), self.shifts.max(axis=1)
        low, high = (
            _bisect(lambda errors: self.share_below(errors, noise), share, end + least, end + most)
            for share, end in zip((TAIL, 1 - TAIL), noise.T, strict=True)
        )
        return np.column_stack([np.minimum(low, 0.0), np.maximum(high, 0.0)])

    def noise_needed(self, errors: Array) -> Array:
        """How wide each side of the noise must be for the interval to reach each job's error."""
        ends = np.full(len(errors), np.log(_NARROWEST)), np.full(len(errors), np.log(_WIDEST))

        def below(log_width: Array) -> Array:
            return self.share_below(errors, np.exp(log_width)[:, None] * np.array([-1.0, 1.0]))

        low = _bisect(below, TAIL, *ends)
        high = _bisect(lambda log_width: 1 - below(log_width), TAIL, *ends)
        return np.asarray(np.exp(np.column_stack([low, high])))


def mixture_of(shifts: Array, chances: Array) -> Mixture:
    """From each choice's log shift and chance, a row a job."""
    moves = (np.abs(shifts) > MOVES) & (chances > 0)
    shifts, chances = shifts * moves, chances * moves
    count = min(int(moves.sum(axis=1).max(initial=0)), _MOST_CHOICES)
    largest = np.argsort(-np.abs(shifts) * np.sqrt(chances), axis=1, kind="stable")[:, :count]
    shifts, chances = (np.take_along_axis(each, largest, axis=1) for each in (shifts, chances))
    cases = cases_of(count)
    weights = np.where(cases, chances[:, None, :], 1 - chances[:, None, :]).prod(axis=2)
    return Mixture(combined(shifts, cases), weights)


@cache
def cases_of(count: int) -> Array:
    """A row for each way in which so many choices can go: 1 where one is flipped."""
    return np.asarray((np.arange(1 << count)[:, None] >> np.arange(count)) & 1, dtype=np.float64)


def combined(shifts: Array, cases: Array) -> Array:
    """The log shift of each job in each case."""
    return np.asarray(np.log(np.maximum(1 + np.expm1(shifts) @ cases.T, _LEAST_LEFT)))


def noise_below(errors: Array, noise: Array) -> Array:
    """The noise's distribution function. `errors` may have several columns for each job."""
    ends = np.where(errors < 0, noise[:, :1], noise[:, 1:])
    beyond = np.exp(np.log(2 * TAIL) * np.abs(errors) / np.maximum(np.abs(ends), _NARROWEST)) / 2
    return np.asarray(np.where(errors < 0, beyond, 1 - beyond))


def _bisect(rising: Callable[[Array], Array], level: float, low: Array, high: Array) -> Array:
    """For many jobs at once, which scipy cannot do in the time that a prediction has."""
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_under = rising(middle) < level
        low, high = np.where(is_under, middle, low), np.where(is_under, high, middle)
    return (low + high) / 2
