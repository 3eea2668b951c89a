"""What is still unknown of one quantity over many jobs, as a Gaussian that runs narrow."""

from collections.abc import Callable

import numpy as np

from perfmodel.predictor.table import Index
from perfmodel.predictor.trees import Array

CovarianceFunction = Callable[[Index], Array]  # of every job with some


class Covariance:
    """`noise` is the variance of measuring each job once. Each run adds a column of low rank."""

    def __init__(self, function: CovarianceFunction, variance: Array, noise: Array) -> None:
        self.variance, self.noise = variance, noise
        self._function = function
        self._explained = np.zeros((len(variance), 0))
        self._asked: tuple[Index, Array] | None = None

    def with_rows(self, targets: Index) -> Array:
        """The covariance of every job with some."""
        if self._asked is None or self._asked[0] is not targets:
            self._asked = targets, self._function(targets)
        if not self._explained.size:
            return self._asked[1]
        return self._asked[1] - self._explained @ self._explained[targets].T

    def condition_on(self, row: int, precision: float) -> None:
        """Take in a measurement of one job."""
        column = self._function(np.array([row]))[:, 0]
        column = column - self._explained @ self._explained[row]
        explained = column * np.sqrt(max(precision, 0.0))
        self._explained = np.column_stack([self._explained, explained])
        self.variance = np.maximum(self.variance - explained**2, 0.0)

    def expect(self, row: int) -> None:
        """A run in flight: how much it will teach is known before its result is."""
        self.condition_on(row, 1 / (self.variance[row] + self.noise[row]))
