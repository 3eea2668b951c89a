"""The OOM model: a logistic curve in the memory margin, bent by monotone trees."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from perfmodel.physics.speed import Prior
from perfmodel.predictor.boosting import TreeSettings, balanced, boost
from perfmodel.predictor.bundle import Edge
from perfmodel.predictor.outlook import edge_logit, scaled_margins
from perfmodel.predictor.run_table import FAILED, OK, OOM, UNUSABLE
from perfmodel.predictor.table import Index, Mask
from perfmodel.predictor.trees import Array, Trees
from perfmodel.training.fit_constants import Constants, deviance, fit_constants
from perfmodel.training.intervals import Unseen

_SURELY_FITS = -0.5  # a failure at a margin below this has another cause than memory
_MISLABELLED = 0.02  # outcomes that no margin explains, such as those of misdescribed jobs
# The curve: needed / capacity at its middle, and its width in the margin.
_PRIORS = {"fullness": Prior(1.0, 0.02), "scale": Prior(Edge().scale, 0.3)}
_BALANCE = 0.5
_TREES = TreeSettings(
    rounds=20, learning_rate=0.1, leaves=4, least_rows=20, l2=10.0, feature_fraction=1.0
)


def fit_edge(unseen: Sequence[Unseen], seed: int) -> tuple[Edge, Trees]:
    """A run's chance of dying is the mean of those of its cases."""
    runs = [
        (run.source, outcome)
        for each in unseen
        for run, outcome in zip(each.run_table.runs, each.run_table.outcome, strict=True)
    ]
    # A source that reports only its successes says nothing of where the edge is.
    telling = {source for source, outcome in runs if outcome in (OOM, FAILED)}
    used = [source in telling and outcome != UNUSABLE for source, outcome in runs]
    if not any(used):
        return Edge(), Trees()
    names, outcome = (np.array(column)[used] for column in zip(*runs, strict=True))
    run_of, margin, share = _cases(unseen, np.array(used))
    died = outcome != OK
    weights = balanced(names.tolist(), _BALANCE)
    floor = _background(np.asarray(np.bincount(run_of, share * margin), float), outcome, names)
    reach = 1 - _MISLABELLED - floor

    def chance_of_dying(logit: Array) -> tuple[Array, Array]:
        """Of each run, and its slope in each case's logit."""
        oom = expit(logit)
        slope = reach[run_of] * share * oom * (1 - oom)
        return floor + reach * np.bincount(run_of, share * oom), slope

    def residuals(constants: Constants) -> Array:
        chance, _ = chance_of_dying(edge_logit(_edge_at(constants), margin))
        return deviance(weights * np.log(np.where(died, chance, 1 - chance)))

    edge = _edge_at(fit_constants(_PRIORS, residuals))
    start = edge_logit(edge, margin)

    def objective(scores: Array) -> tuple[Array, Array]:
        chance, slope = chance_of_dying(start + scores)
        precision = (weights / (chance * (1 - chance)))[run_of] * slope
        return precision * (chance - died)[run_of], precision * np.bincount(run_of, slope)[run_of]

    trees = boost(margin[:, None], ["margin"], objective, _TREES, seed, monotone_constraints=[1])
    return edge, trees


def _cases(unseen: Sequence[Unseen], used: Mask) -> tuple[Index, Array, Array]:
    """A row for each case of a used run: that run's place among them, its margin and its weight."""
    parts, first = [], 0
    for each in unseen:
        cases = scaled_margins(each.fullest)
        rows, columns = np.nonzero(cases.weights)
        parts.append((first + rows, cases.shifts[rows, columns], cases.weights[rows, columns]))
        first += len(cases.weights)
    runs, margin, share = (np.concatenate(column) for column in zip(*parts, strict=True))
    return (np.cumsum(used) - 1)[runs][used[runs]], margin[used[runs]], share[used[runs]]


def _edge_at(constants: Constants) -> Edge:
    return Edge(float(np.log(constants["fullness"])), constants["scale"])


def _background(margin: Array, outcome: Index, names: Array) -> Array:
    """The share of each source's runs that die whatever their size: `failed` is OOM, or that."""
    floor = np.full(len(margin), _MISLABELLED)
    for name in np.unique(names):
        small = (names == name) & (margin < _SURELY_FITS)
        rate = (outcome[small] == FAILED).sum() / (small.sum() + 2)
        floor[names == name] = np.clip(rate, _MISLABELLED, 0.5)
    return floor
