"""What outcomes say of the margin's error, as measurements of a Gaussian process.

An outcome is censored: the error was above, or below, what would have filled the GPU. Each in turn
is replaced by the Gaussian measurement that has the same effect on the mean and the variance
(assumed-density filtering). One that is still on the wrong side after that is taken as exact.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from perfmodel.predictor.calibration.gaussian_process import (
    Fit,
    GaussianProcess,
    Prior,
    embed,
    matern_kernel,
)
from perfmodel.predictor.trees import Array

# The shares of the error's variance that are the same for all jobs, and smooth from job to job.
_CONSTANT, _VARYING = 0.45, 0.35
_ERRATIC = 1 - _CONSTANT - _VARYING
PRIOR = Prior(np.sqrt([_CONSTANT]), np.sqrt([_VARYING]), np.zeros(1), math.sqrt(_ERRATIC), math.inf)
_EXPECTED = 2.0  # standard deviations: an outcome further on its own side teaches nothing
_SURPRISING = -5.0
_CLEAR_OF_THE_EDGE = 0.02  # the margin that an exact outcome is taken to show
_SAME = 1e-6
_EXACT = 0.02  # of the usual noise


class Bound(Struct, frozen=True):
    """Jobs of one stack, by their margins, that an outcome keeps from the opposite verdict."""

    stack: list[float]
    side: float
    margin: float
    onwards: bool  # every job further on that side, or only the job itself


def fit_edge(stack: Array, side: Array, margin: Array, spread: Array) -> GaussianProcess | None:
    """`side` is 1 for an OOM and -1 for a success. Errors are in units of each job's `spread`."""
    points = embed(stack)
    covariance = _CONSTANT + _VARYING * matern_kernel(points, points)
    mean, measurements = np.zeros(len(side)), []
    for row in range(len(side)):
        variance = covariance[row, row] + _ERRATIC
        z = side[row] * (margin[row] / spread[row] + mean[row]) / math.sqrt(variance)
        if z > _EXPECTED:
            continue
        z = max(z, _SURPRISING)
        pull = math.exp(-z * z / 2) / math.sqrt(math.pi / 2) / math.erfc(-z / math.sqrt(2))
        precision = pull * (pull + z) / variance
        step = side[row] * pull / math.sqrt(variance)
        noise = 1 / precision - covariance[row, row]
        measurements.append((row, mean[row] + step / precision, noise / _ERRATIC))
        mean = mean + step * covariance[row]
        covariance = covariance - precision * np.outer(covariance[row], covariance[row])
    for row in np.flatnonzero(side * (margin + mean * spread) < 0).tolist():
        wanted = side[row] * _CLEAR_OF_THE_EDGE - margin[row]
        measurements.append((row, wanted / spread[row], _EXACT))
    if not measurements:
        return None
    rows, errors, spreads = (np.array(column) for column in zip(*measurements, strict=True))
    loadings = [[1.0]] * len(rows)
    parts = stack[rows].tolist(), loadings, errors.tolist(), spreads.tolist()
    return GaussianProcess(PRIOR, Fit(*parts, [_CONSTANT], [_VARYING], 1.0))


def bounds_of(stack: Array, side: Array, margin: Array) -> list[Bound]:
    """For the outcomes on the wrong side. One that others contradict may be an accident."""
    bounds = []
    for row in np.flatnonzero(side * margin < 0).tolist():
        further = (stack == stack[row]).all(axis=1) & (side[row] * (margin - margin[row]) > _SAME)
        onwards = not (side[further] == -side[row]).any()
        bounds.append(Bound(stack[row].tolist(), float(side[row]), float(margin[row]), onwards))
    return bounds


def bounded(bounds: Sequence[Bound], stack: Array, margin: Array, moved: Array) -> Array:
    """The `moved` margins. What ran out of memory is never `fits`, nor what ran `oom`."""
    for bound in bounds:
        beyond = bound.side * (margin - bound.margin)
        reached = (beyond > -_SAME) & (bound.onwards | (beyond < _SAME))
        rows = np.flatnonzero(reached & (bound.side * moved < 0))
        moved[rows[(stack[rows] == bound.stack).all(axis=1)]] = 0.0
    return moved


def narrowing(process: GaussianProcess, stack: Array) -> Array:
    """The share of each job's spread that the outcomes leave."""
    return np.asarray(np.sqrt(process.variance(stack, np.ones((len(stack), 1))) + _ERRATIC))
