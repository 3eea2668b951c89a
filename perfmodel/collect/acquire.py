"""What each job's run is worth, by goal. A new goal is a function here and a line in `GOALS`."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from perfmodel.collect.posterior import Posterior, QuantityPosterior
from perfmodel.predictor.table import Index, Mask
from perfmodel.predictor.trees import Array

# A relative error this small is not worth runs, however much of it they would remove.
_GOOD_ENOUGH = 0.01
# How many percent off an error are as good as one percent off the OOM risk's Brier score.
_EDGE_WORTH = 12.0
_OPTIMISM = 0.5  # standard deviations of speed that a layout is given the benefit of
_SPEED_EXPONENT = 3.0  # a layout that is 1% faster is worth a 3% lower chance of running


class Targets(Struct, frozen=True):
    """What a goal needs besides the posterior, for the jobs of one scope."""

    rows: Index  # a sample of the jobs whose predictions matter
    weights: Array  # theirs; those of all scopes add up to 1
    is_own: Mask  # of them: the user's own job
    tokens: Array  # of every job's step


class Goal(Struct, frozen=True):
    worth: Callable[[Posterior, Targets], Array]
    cost_weight: float  # how much a run's cost counts against it
    least_chance: float  # the chance of ending well below which a job is never run
    jitter: float  # how much the seed sways a job's log worth


def accuracy(posterior: Posterior, targets: Targets) -> Array:
    """How much of the targets' error a run is expected to remove: speed, memory and the edge."""
    chance = posterior.chance
    # Another job's error matters only if it runs. Of the user's own, that may be the question.
    weights = targets.weights * np.where(targets.is_own, 1.0, chance[targets.rows])
    learned = sum(
        _narrowing(each, targets.rows, weights) for each in (posterior.speed, posterior.memory)
    )
    edge = posterior.edge
    moved = edge.covariance.with_rows(targets.rows) ** 2 @ (
        targets.weights * edge.slope[targets.rows] ** 2
    )
    return np.asarray(chance * learned + _EDGE_WORTH * moved * edge.information * edge.reported)


def fastest(posterior: Posterior, targets: Targets) -> Array:
    """An upper confidence bound on the throughput, by the chance of getting it."""
    hoped = np.exp(_OPTIMISM * np.sqrt(posterior.speed.covariance.variance))
    return np.asarray(
        posterior.chance * (targets.tokens / posterior.forecast.seconds * hoped) ** _SPEED_EXPONENT
    )


def _narrowing(quantity: QuantityPosterior, rows: Index, weights: Array) -> Array:
    """The fall in the logarithm of the targets' errors."""
    covariance = quantity.covariance
    unknown = covariance.variance[rows] + covariance.noise[rows] + _GOOD_ENOUGH**2
    explained = covariance.with_rows(rows) ** 2 / (covariance.variance + covariance.noise)[:, None]
    fall = -np.log1p(-np.minimum(explained, covariance.variance[rows]) / unknown) / 2
    return np.asarray(quantity.reported * (fall @ weights))


GOALS = {
    "accuracy": Goal(accuracy, cost_weight=1.0, least_chance=0.03, jitter=0.05),
    # A slow layout is a costly run already.
    "fastest": Goal(fastest, cost_weight=0.0, least_chance=0.01, jitter=0.0),
}
