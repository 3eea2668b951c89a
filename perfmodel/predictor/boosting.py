"""LightGBM under our own losses, and its models of what the prior gets wrong: speed and memory."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import lightgbm
import numpy as np
from msgspec import Struct
from sklearn.utils.class_weight import compute_sample_weight

from perfmodel.predictor.features import STACK
from perfmodel.predictor.forecast import SPEED_FEATURES
from perfmodel.predictor.peaks import ALLOCATED, FACTORS, TAGS, factor_rows, peaks_of
from perfmodel.predictor.run_table import RunTable
from perfmodel.predictor.table import Memories
from perfmodel.predictor.trees import Array, Trees

Objective = Callable[[Array], tuple[Array, Array]]  # scores -> gradient, hessian

# Log errors beyond these count linearly, so that the trees aim at the median.
_SPEED_KNEE, _MEMORY_KNEE = 0.03, 0.015
# Large sources weigh more than small ones, but far less than in proportion.
_BALANCE = 0.7
_DAMPING = 0.2  # keeps a small term from being scaled hugely to explain a large one's error
# Half of a model's text, which LightGBM loads without and no prediction needs.
_STATISTICS = re.compile(r"^(tree_sizes|split_gain|leaf_(weight|count)|internal_\w+)=.*\n", re.M)


class TreeSettings(Struct, frozen=True, kw_only=True):
    rounds: int
    learning_rate: float = 0.15
    leaves: int = 15
    least_rows: int = 1  # in a leaf
    l2: float = 1.0  # in runs of the average weight
    feature_fraction: float = 0.9


SPEED_TREES = TreeSettings(rounds=150, learning_rate=0.12, leaves=24, l2=0.6)
MEMORY_TREES = TreeSettings(rounds=200, learning_rate=0.28, leaves=24, l2=0.1)


class MemoryLabels(Struct, frozen=True):
    """A row a run that has a memory figure, on the rank that was measured."""

    stack: Array
    memory: Memories
    allocator: Array
    log_factors: Array | float  # that the trees start from
    bytes: Array


def boost(
    rows: Array,
    names: Sequence[str],
    objective: Objective,
    settings: TreeSettings,
    seed: int,
    **more: Any,
) -> Trees:
    if len(rows) < 2 * settings.least_rows or not np.ptp(rows, axis=0).any():
        return Trees()
    parameters = {
        "objective": lambda scores, _: objective(scores),
        "learning_rate": settings.learning_rate,
        "num_leaves": settings.leaves,
        # LightGBM guesses a leaf's rows from its hessian, which uneven weights would mislead.
        "min_data_in_leaf": 1,
        "min_sum_hessian_in_leaf": 0.1 * settings.least_rows,
        "lambda_l2": settings.l2,
        "feature_fraction": settings.feature_fraction,
        "max_bin": 63,
        "min_data_in_bin": 1,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "verbosity": -1,
        **more,
    }
    data = lightgbm.Dataset(rows, np.zeros(len(rows)), feature_name=list(names))
    booster = lightgbm.train(parameters, data, settings.rounds, keep_training_booster=True)
    return Trees(_STATISTICS.sub("", booster.model_to_string().partition("\nfeature_imp")[0]))


def robust(errors: Array, knee: float) -> Array:
    """Each error's weight under the pseudo-Huber loss."""
    return np.asarray(1 / np.sqrt(1 + (errors / knee) ** 2))


def balanced(sources: Sequence[str], power: float) -> Array:
    """Weights of mean 1. With `power` 1 every source weighs the same, however many rows it has."""
    if not len(sources):
        return np.zeros(0)
    weights = compute_sample_weight("balanced", np.unique(sources, return_inverse=True)[1]) ** power
    return np.asarray(weights / weights.mean())


def source_weights(run_table: RunTable) -> Array:
    return balanced([run.source for run in run_table.runs], _BALANCE)


def fit_speed(
    rows: Array, target: Array, weights: Array, settings: TreeSettings = SPEED_TREES, seed: int = 0
) -> Trees:
    """Trees from `speed_rows` to the log of measured over predicted step time."""

    def objective(scores: Array) -> tuple[Array, Array]:
        hessian = weights * robust(scores - target, _SPEED_KNEE)
        return hessian * (scores - target), hessian

    # Random thresholds average into a slope between measured sizes, where the best would jump.
    return boost(rows, SPEED_FEATURES, objective, settings, seed, extra_trees=True)


def fit_memory(
    labels: MemoryLabels, weights: Array, settings: TreeSettings = MEMORY_TREES, seed: int = 0
) -> Trees:
    """Trees for further log factors on the prior's terms.

    Runs on one stack share their factors, so the trees see each stack once for each factor, with
    the gradients of its runs added up.
    """
    if not len(weights):
        return Trees()
    stacks, stack_of = np.unique(labels.stack, axis=0, return_inverse=True)
    stack_of = stack_of.ravel()
    labelled = np.isfinite(labels.bytes)
    weights = labelled * weights[:, None]
    places = (stack_of[:, None] * len(FACTORS) + np.arange(len(FACTORS))).ravel()

    def objective(scores: Array) -> tuple[Array, Array]:
        factors = labels.log_factors + scores.reshape(-1, len(FACTORS))[stack_of]
        peaks = peaks_of(labels.memory, labels.allocator, factors)
        errors = np.where(labelled, np.log(peaks.bytes / labels.bytes), 0.0)
        pull = weights * robust(errors, _MEMORY_KNEE)
        # A figure held down by the GPU's capacity cannot be raised by a larger factor.
        pull[:, ALLOCATED + 1 :] *= 1 - peaks.capped[:, None] * (errors[:, ALLOCATED + 1 :] < 0)
        gradient = np.einsum("rk,rkf->rf", pull * errors, peaks.shares)
        hessian = np.einsum("rk,rkf->rf", pull, peaks.shares * (peaks.shares + _DAMPING))
        return (
            np.bincount(places, gradient.ravel(), len(scores)).astype(np.float64),
            np.bincount(places, hessian.ravel(), len(scores)).astype(np.float64),
        )

    return boost(factor_rows(stacks), (*STACK, *TAGS), objective, settings, seed, extra_trees=True)
