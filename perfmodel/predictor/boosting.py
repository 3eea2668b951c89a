"""LightGBM under our own losses, and its models of what the prior gets wrong: speed and memory."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import lightgbm
import numpy as np
from msgspec import Struct
from sklearn.utils.class_weight import compute_sample_weight

from perfmodel.physics.speed import step_terms
from perfmodel.predictor.features import STACK
from perfmodel.predictor.forecast import SPEED_FEATURES, speed_rows
from perfmodel.predictor.peaks import ALLOCATED, FACTORS, TAGS, factor_rows, peaks_of
from perfmodel.predictor.run_table import RunTable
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
    run_table: RunTable, constants: dict[str, float], settings: TreeSettings, seed: int
) -> Trees:
    """Trees for log(measured / prior) of the step time. Every run must be timed."""
    target = np.log(run_table.seconds / step_terms(run_table.table.work, constants).sum(axis=1))
    weights = source_weights(run_table)

    def objective(scores: Array) -> tuple[Array, Array]:
        hessian = weights * robust(scores - target, _SPEED_KNEE)
        return hessian * (scores - target), hessian

    rows = speed_rows(run_table.table, constants)
    # Random thresholds average into a slope between measured sizes, where the best would jump.
    return boost(rows, SPEED_FEATURES, objective, settings, seed, extra_trees=True)


def fit_memory(run_table: RunTable, allocator: Array, settings: TreeSettings, seed: int) -> Trees:
    """Trees for the log factors on the prior's terms. Every run must have a memory label.

    Runs on one stack share their factors, so the trees see each stack once for each factor, with
    the gradients of its runs added up.
    """
    if not len(run_table):
        return Trees()
    stacks, stack_of = np.unique(run_table.table.stack, axis=0, return_inverse=True)
    stack_of = stack_of.ravel()
    labelled = np.isfinite(run_table.bytes)
    weights = labelled * source_weights(run_table)[:, None]
    places = (stack_of[:, None] * len(FACTORS) + np.arange(len(FACTORS))).ravel()

    def objective(scores: Array) -> tuple[Array, Array]:
        factors = scores.reshape(-1, len(FACTORS))[stack_of]
        peaks = peaks_of(run_table.measured_rank, allocator, factors)
        errors = np.where(labelled, np.log(peaks.bytes / run_table.bytes), 0.0)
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
