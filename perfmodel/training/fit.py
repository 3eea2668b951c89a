"""Fit a bundle: constants and trees on all runs; shrinkage, intervals and the edge out of fold."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.physics.speed import step_terms
from perfmodel.predictor.boosting import fit_memory, fit_speed
from perfmodel.predictor.bundle import QUANTITIES, Bundle, Fitted, Interval
from perfmodel.predictor.coverage import LEVELS, PARTS, Coverage, Nearness, trust
from perfmodel.predictor.features import FEATURES
from perfmodel.predictor.forecast import (
    covered_features,
    interval_level,
    memory_correction,
    speed_correction,
)
from perfmodel.predictor.forest import Forest, group_of
from perfmodel.predictor.peaks import allocator_of, memory_error_scale_of, peaks_of
from perfmodel.predictor.run_table import RunTable
from perfmodel.predictor.table import Index, rows_by
from perfmodel.predictor.trees import Array, Trees
from perfmodel.spec.errors import BadInput
from perfmodel.training.edge import fit_edge
from perfmodel.training.fit_allocator import fit_allocator
from perfmodel.training.fit_time import fit_time
from perfmodel.training.hold_outs import HOLD_OUTS, folds_of
from perfmodel.training.intervals import HALF_A_SOURCE, UNKNOWN, intervals_of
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
_HARM = 2.0  # added to the weight of an error that the prior alone would not have made
# Before any fold has said how far to trust the trees.
_NO_DECAY = dict.fromkeys(QUANTITIES, (0.0,) * len(PARTS))


class HeldOutFold(Struct, frozen=True):
    """Held-out runs, and what a model fitted without them says of each, before shrinking."""

    hold_out: str
    run_table: RunTable
    seconds: Array  # by the prior
    allocator: Array  # on the rank that was measured
    fullest_allocator: Array
    correction: dict[str, Array]
    nearness: dict[str, Nearness]
    level: dict[str, Index]  # of the interval

    def residuals(self, quantity: str, decay: Array | None) -> Array:
        """log(measured / predicted), a row a run and a column a kind. `None`: the prior alone."""
        share = 0.0 if decay is None else trust(self.nearness[quantity].distances, decay)[:, None]
        correction = self.correction[quantity] * share
        if quantity == "speed":
            return np.log(self.run_table.seconds / self.seconds)[:, None] - correction
        peaks = peaks_of(self.run_table.measured_rank, self.allocator, correction)
        return np.log(self.run_table.bytes / peaks.bytes)

    def margin(self, decay: Array) -> tuple[Array, Array]:
        """log(needed / capacity) on the fullest rank, and the scale of its likely error."""
        table, share = self.run_table.table, trust(self.nearness["memory"].distances, decay)
        inputs = table, self.fullest_allocator, self.correction["memory"] * share[:, None]
        peaks = peaks_of(*inputs)
        return np.log(peaks.needed / table.capacity), memory_error_scale_of(*inputs, peaks)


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
    unseen = [fold for fold in folds if fold.hold_out == "source"]
    margins = [fold.margin(decay["memory"]) for fold in unseen]
    edge, oom_trees = fit_edge(
        np.concatenate([margin / scale for margin, scale in margins] or [np.zeros(0)]),
        np.concatenate([fold.run_table.outcome for fold in unseen] or [np.zeros(0, np.intp)]),
        [run.source for fold in unseen for run in fold.run_table.runs],
        settings.seed,
    )
    fitted = replace(
        whole.fitted,
        decay={quantity: tuple(rates.tolist()) for quantity, rates in decay.items()},
        intervals={quantity: _intervals(folds, quantity, decay[quantity]) for quantity in decay},
        edge=edge,
    )
    errors = {quantity: _errors(folds, quantity, decay[quantity]) for quantity in QUANTITIES}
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
    slack = memory_runs.allocator(allocator)
    speed = {
        group: fit_speed(speed_runs.take(rows), time, settings.speed, settings.seed)
        for group, rows in _groups(speed_runs, by_cluster=True).items()
    }
    memory = {
        group: fit_memory(memory_runs.take(rows), slack[rows], settings.memory, settings.seed)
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


def _cells(features: Array) -> list[list[int]]:
    """The measured kinds of job. A handful of runs does not make a family of models known."""
    _, family, counts = np.unique(
        features[:, FEATURES.index("family")], return_inverse=True, return_counts=True
    )
    cells: list[list[int]] = (
        Coverage.of(features[counts[family] >= _FEWEST_OF_A_FAMILY]).cells.astype(int).tolist()
    )
    return cells


def _groups(run_table: RunTable, by_cluster: bool) -> dict[str, Index]:
    groups = rows_by(group_of(job, by_cluster) for job in run_table.table.jobs)
    return {name: groups[name] for name in sorted(groups)}


def _predict_fold(model: Bundle, hold_out: str, held: RunTable) -> HeldOutFold:
    table, forests = held.table, model.forests
    terms = step_terms(table.work, model.fitted.time_constants)
    nearness = {
        name: model.coverage[name].nearness(covered_features(name, forests[name], table))
        for name in QUANTITIES
    }
    return HeldOutFold(
        hold_out,
        held,
        terms.sum(axis=1),
        held.allocator(model.fitted.allocator_constants),
        allocator_of(table, model.fitted.allocator_constants),
        {
            "speed": speed_correction(forests["speed"], table, model.fitted.time_constants)[
                :, None
            ],
            "memory": memory_correction(forests["memory"], table),
        },
        nearness,
        {name: interval_level(nearness[name], forests[name], table) for name in QUANTITIES},
    )


def _keys(folds: list[HeldOutFold]) -> list[tuple[str, str]]:
    return [(fold.hold_out, run.source) for fold in folds for run in fold.run_table.runs]


def _errors(folds: list[HeldOutFold], quantity: str, decay: Array) -> dict[str, dict[str, float]]:
    """By hold-out and source."""
    pooled: dict[str, dict[str, list[float]]] = {}
    for fold in folds:
        residuals = fold.residuals(quantity, decay)
        for row, kind in zip(*np.nonzero(np.isfinite(residuals)), strict=True):
            sources = pooled.setdefault(fold.hold_out, {})
            sources.setdefault(fold.run_table.runs[row].source, []).append(residuals[row, kind])
    return {
        hold_out: {name: float(np.median(np.abs(errors))) for name, errors in sources.items()}
        for hold_out, sources in pooled.items()
    }


def _intervals(folds: list[HeldOutFold], quantity: str, decay: Array) -> tuple[Interval, ...]:
    if not folds:
        return (UNKNOWN,) * len(LEVELS)
    residuals = np.concatenate([fold.residuals(quantity, decay) for fold in folds])
    if quantity == "memory":
        residuals /= np.concatenate([fold.margin(decay)[1] for fold in folds])[:, None]
    rows, kinds = np.nonzero(np.isfinite(residuals))
    levels = np.concatenate([fold.level[quantity] for fold in folds])
    sources = np.array([source for _, source in _keys(folds)])
    return intervals_of(residuals[rows, kinds], levels[rows], sources[rows])
