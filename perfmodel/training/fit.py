"""Fit a bundle: constants and trees on all runs; shrinkage, intervals and the edge out of fold."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.physics.speed import step_terms
from perfmodel.predictor.boosting import MemoryLabels, fit_memory, fit_speed, source_weights
from perfmodel.predictor.bundle import QUANTITIES, Bundle, Fitted
from perfmodel.predictor.coverage import LEVELS, PARTS, Coverage, Nearness, trust
from perfmodel.predictor.features import CHOICES, FEATURES
from perfmodel.predictor.forecast import (
    covered_features,
    forecast,
    interval_level,
    memory_correction,
    speed_correction,
    speed_rows,
)
from perfmodel.predictor.forest import Forest, group_of
from perfmodel.predictor.peaks import peaks_of
from perfmodel.predictor.run_table import RunTable
from perfmodel.predictor.table import Index, rows_by
from perfmodel.predictor.trees import Array, Trees
from perfmodel.spec.errors import BadInput
from perfmodel.training.edge import fit_edge
from perfmodel.training.fit_allocator import fit_allocator
from perfmodel.training.fit_time import fit_time
from perfmodel.training.hold_outs import HOLD_OUTS, folds_of
from perfmodel.training.intervals import HALF_A_SOURCE, UNKNOWN, Unseen, fit_noise
from perfmodel.training.settings import Settings

# Inside a fit: (folds, how many of them are used). Only sources are too few to skip any.
_INNER_FOLDS = {"config": (5, 2), "model": (4, 2), "source": (5, 5)}
# The rates to choose from, by part of the distance. Trust always falls with other software, and may
# survive another model. What was learnt of memory may hold on another GPU; of speed it does not.
_DECAYS = {
    quantity: np.array(list(itertools.product((2.0, 4.0, 8.0), hardware, (0.0, 0.3, 0.8, 1.5))))
    for quantity, hardware in (("memory", (0.5, 1.5, 4.0)), ("speed", (4.0, 8.0)))
}
_CLIPPED = 0.25  # a log error past this is simply wrong, and must not steer the shrinkage
_FEWEST_OF_A_FAMILY = 10
_UNNAMED_RUNS = 20  # of each source
_HARM = 2.0  # added to the weight of an error that the prior alone would not have made
# Before any fold has said how far to trust the trees.
_NO_DECAY = dict.fromkeys(QUANTITIES, (0.0,) * len(PARTS))


class HeldOutFold(Struct, frozen=True):
    """Held-out runs, and what a model fitted without them says of each, before shrinking."""

    hold_out: str
    run_table: RunTable
    model: Bundle
    seconds: Array  # by the prior
    allocator: Array  # on the rank that was measured
    correction: dict[str, Array]
    nearness: dict[str, Nearness]

    def residuals(self, quantity: str, decay: Array | None) -> Array:
        """log(measured / predicted), a row a run and a column a kind. `None`: the prior alone."""
        share = 0.0 if decay is None else trust(self.nearness[quantity].distances, decay)[:, None]
        correction = self.correction[quantity] * share
        if quantity == "speed":
            return np.log(self.run_table.seconds / self.seconds)[:, None] - correction
        peaks = peaks_of(self.run_table.measured_rank.memory, self.allocator, correction)
        return np.log(self.run_table.bytes / peaks.bytes)


def fit(run_table: RunTable, settings: Settings) -> Bundle:
    """Everything in the bundle comes from `run_table`, so a fold that calls this leaks nothing."""
    return fit_and_score(run_table, settings)[0]


def fit_and_score(run_table: RunTable, settings: Settings) -> tuple[Bundle, dict[str, Any]]:
    """The bundle, and the median log errors on its own folds, which chose its shrinkage."""
    run_table = run_table.take(~run_table.table.on_cpu)
    if not (run_table.has_speed.any() or run_table.has_memory.any()):
        raise BadInput("No GPU run has a speed or a memory figure, so there is nothing to fit.")
    whole = fit_models(run_table, settings)
    folds = list(held_out_folds(run_table, settings, whole))
    decay = {quantity: best_decay(folds, quantity)[0] for quantity in QUANTITIES}
    rates = {quantity: tuple(each.tolist()) for quantity, each in decay.items()}
    fitted = replace(whole.fitted, decay=rates)
    held_out = [(fold.model, fold.run_table) for fold in folds if fold.hold_out == "source"]
    unseen = [_unseen(model, runs, fitted) for model, runs in held_out]
    unnamed = [_unseen(m, _some(runs, settings.seed).unnamed(), fitted) for m, runs in held_out]
    noise = {quantity: fit_noise(unseen, unnamed, quantity) for quantity in QUANTITIES}
    fitted = replace(fitted, widenings={name: factors for name, (_, factors) in noise.items()})
    edge, oom_trees = fit_edge([_unseen(*pair, fitted) for pair in held_out], settings.seed)
    intervals = {name: each for name, (each, _) in noise.items()}
    fitted = replace(fitted, intervals=intervals, edge=edge)
    errors = {f"{name} error": _errors(folds, name, decay[name]) for name in QUANTITIES}
    return Bundle(fitted, whole.forests, oom_trees), errors


def fit_models(run_table: RunTable, settings: Settings, constants: Fitted | None = None) -> Bundle:
    """The prior's constants, unless they are given, and the trees on top of them."""
    speed_runs, memory_runs = (
        run_table.take(run_table.has_speed),
        run_table.take(run_table.has_memory),
    )
    if constants:
        time, allocator = constants.time_constants, constants.allocator_constants
    else:
        sources = [run.source for run in speed_runs.runs]
        time = fit_time(speed_runs.table.work, speed_runs.seconds, sources)
        allocator = fit_allocator(run_table.runs)
    speed = {
        group: _speed_trees(speed_runs.take(rows), time, settings)
        for group, rows in _groups(speed_runs, by_cluster=True).items()
    }
    memory = {
        group: _memory_trees(memory_runs.take(rows), allocator, settings)
        for group, rows in _groups(memory_runs, by_cluster=False).items()
    }
    forests = {"speed": Forest(speed), "memory": Forest(memory)}
    fitted = Fitted(
        time_constants=time,
        allocator_constants=allocator,
        decay=_NO_DECAY,
        intervals=dict.fromkeys(QUANTITIES, (UNKNOWN,) * len(LEVELS)),
        cells={
            quantity: _cells(covered_features(quantity, forests[quantity], runs.table))
            for quantity, runs in (("memory", memory_runs), ("speed", speed_runs))
        },
    )
    return Bundle(fitted, forests, Trees())


def held_out_folds(run_table: RunTable, settings: Settings, whole: Bundle) -> Iterator[HeldOutFold]:
    for hold_out in HOLD_OUTS:
        count, used = _INNER_FOLDS[hold_out]
        for rows in folds_of(run_table.runs, hold_out, count, settings.seed)[:used]:
            # A few dozen constants hardly notice a fifth of each source's runs.
            constants = None if hold_out == "source" else whole.fitted
            model = fit_models(run_table.without(rows), settings, constants)
            yield _predict_fold(model, hold_out, run_table.take(rows))


def best_decay(folds: list[HeldOutFold], quantity: str) -> tuple[Array, float]:
    """How fast trust in the trees should fall with distance, and the cost that then remains.

    The cost is the mean error over sources and hold-outs. What the trees add to a source's error
    counts several times, so that they are used only where they are known to help.
    """
    decays = _DECAYS[quantity]
    if not folds:
        return decays[-1], _CLIPPED
    alone = np.concatenate([fold.residuals(quantity, None) for fold in folds])
    rows, kinds = np.nonzero(np.isfinite(alone))
    if not len(rows):
        return decays[-1], _CLIPPED
    keys = np.unique(np.array(_keys(folds)), axis=0, return_inverse=True)[1].ravel()[rows]
    counts = np.bincount(keys)

    def errors(residuals: Array) -> Array:
        clipped = np.minimum(np.abs(residuals[rows, kinds]), _CLIPPED)
        return np.asarray(np.bincount(keys, clipped) / np.maximum(counts, 1))

    prior, costs = errors(alone), []
    for decay in decays:
        full = errors(np.concatenate([fold.residuals(quantity, decay) for fold in folds]))
        cost = full + _HARM * np.maximum(full - prior, 0)
        costs.append(float(np.average(cost, weights=counts / (counts + HALF_A_SOURCE))))
    best = len(costs) - 1 - int(np.argmin(costs[::-1]))  # a tie goes to less trust
    return decays[best], costs[best]


def _speed_trees(run_table: RunTable, constants: dict[str, float], settings: Settings) -> Trees:
    target = np.log(run_table.seconds / step_terms(run_table.table.work, constants).sum(axis=1))
    rows, weights = speed_rows(run_table.table, constants), source_weights(run_table)
    return fit_speed(rows, target, weights, settings.speed, settings.seed)


def _memory_trees(run_table: RunTable, constants: dict[str, float], settings: Settings) -> Trees:
    table = run_table.measured_rank
    slack = run_table.allocator(constants)
    labels = MemoryLabels(table.stack, table.memory, slack, 0.0, run_table.bytes)
    return fit_memory(labels, source_weights(run_table), settings.memory, settings.seed)


def _some(run_table: RunTable, seed: int) -> RunTable:
    draw, sources = np.random.default_rng(seed), rows_by(run.source for run in run_table.runs)
    return run_table.take(
        np.concatenate([draw.permutation(rows)[:_UNNAMED_RUNS] for rows in sources.values()])
    )


def _unseen(model: Bundle, held: RunTable, shared: Fitted) -> Unseen:
    """`shared` has what all the folds chose together."""
    fitted = replace(model.fitted, decay=shared.decay, widenings=shared.widenings)
    model, levels = Bundle(fitted, model.forests, Trees()), {}
    fullest = measured = forecast(model, held.table)
    if held.measured_rank is not held.table:
        measured = forecast(model, held.measured_rank)
    for name, forest in model.forests.items():
        nearness = model.coverage[name].nearness(covered_features(name, forest, held.table))
        levels[name] = interval_level(nearness, forest, held.table)
    return Unseen(held, fullest, measured, levels)


def _cells(features: Array) -> list[list[int]]:
    """The measured kinds of job. A handful of runs does not make a family of models known."""
    _, family, counts = np.unique(
        features[:, FEATURES.index("family")], return_inverse=True, return_counts=True
    )
    named = features[:, FEATURES.index("framework")] != CHOICES["framework"].index("other")
    known = features[named & (counts[family] >= _FEWEST_OF_A_FAMILY)]
    cells: list[list[int]] = Coverage.of(known).cells.astype(int).tolist()
    return cells


def _groups(run_table: RunTable, by_cluster: bool) -> dict[str, Index]:
    """`other` is no one stack, so what its runs show holds for no other job that names it."""
    groups = rows_by(group_of(job, by_cluster) for job in run_table.table.jobs)
    return {name: groups[name] for name in sorted(groups) if name != "other"}


def _predict_fold(model: Bundle, hold_out: str, held: RunTable) -> HeldOutFold:
    table, forests = held.table, model.forests
    terms = step_terms(table.work, model.time_constants)
    nearness = {
        name: model.coverage[name].nearness(covered_features(name, forests[name], table))
        for name in QUANTITIES
    }
    return HeldOutFold(
        hold_out,
        held,
        model,
        terms.sum(axis=1),
        held.allocator(model.allocator_constants),
        {
            "speed": speed_correction(forests["speed"], table, model.time_constants)[:, None],
            "memory": memory_correction(forests["memory"], table),
        },
        nearness,
    )


def _keys(folds: list[HeldOutFold]) -> list[tuple[str, str]]:
    return [(fold.hold_out, run.source) for fold in folds for run in fold.run_table.runs]


def _errors(folds: list[HeldOutFold], quantity: str, decay: Array) -> dict[str, dict[str, float]]:
    """By hold-out and source."""
    pooled: dict[str, dict[str, list[float]]] = {}
    for fold in folds:
        residuals = fold.residuals(quantity, decay)
        for row, kind in zip(*np.nonzero(np.isfinite(residuals)), strict=True):
            sources = pooled.setdefault(f"{fold.hold_out} held out", {})
            sources.setdefault(fold.run_table.runs[row].source, []).append(residuals[row, kind])
    return {
        hold_out: {name: float(np.median(np.abs(errors))) for name, errors in sources.items()}
        for hold_out, sources in pooled.items()
    }
