"""Errors, coverage and verdict rates of a set of predictions. All are fractions."""

import numpy as np
from msgspec import Struct
from sklearn.metrics import confusion_matrix

from perfmodel.predictor import outlook
from perfmodel.predictor.run_table import FAILED, OK, OOM, UNUSABLE, RunTable
from perfmodel.predictor.table import Index, Mask
from perfmodel.predictor.trees import Array
from perfmodel.training.evaluation.holdout import Predictions

NEAR_CAPACITY = 0.25


class SourceScore(Struct, frozen=True):
    labels: int
    error: dict[str, float]  # the median absolute error, by model
    coverage: float  # of the 90% intervals
    width: float  # the median of (high - low) / value
    under: float  # the 90th percentile of 1 - predicted / measured
    high_over_low: float  # the median, of the intervals


class Score(Struct, frozen=True):
    """Of one quantity. `error` is the median over the sources; `coverage` is their mean."""

    error: dict[str, float]
    coverage: float
    width: float
    under: float
    high_over_low: float
    worst: str
    better_than_prior: int  # sources
    sources: dict[str, SourceScore]


class Share(Struct, frozen=True):
    count: int
    of: int

    def __str__(self) -> str:
        return f"{self.count / self.of:.1%} ({self.count} of {self.of})" if self.of else "no runs"


class Verdicts(Struct, frozen=True):
    fits_of_ooms: Share
    oom_of_successes: Share
    tight_of_all: Share
    fits_of_failures: Share
    brier: float | None  # the mean squared error of the risk, over successes and OOMs


class Scores(Struct, frozen=True):
    speed: Score | None
    memory: Score | None
    verdicts: Verdicts
    verdicts_near_capacity: Verdicts
    verdicts_by_source: dict[str, Verdicts]


def score(run_table: RunTable, predictions: Predictions) -> Scores:
    sources, outcome = sources_of(run_table, predictions), run_table.outcome[predictions.rows]
    ratio = ratios(run_table, predictions)

    def verdicts(among: Mask | slice) -> Verdicts:
        return _verdicts(outcome[among], predictions.verdict[among], predictions.probability[among])

    return Scores(
        # The interval is of time, and the ratio of throughput.
        _score(ratio["speed"], -predictions.speed_interval[:, None, ::-1], sources),
        _score(ratio["memory"], predictions.memory_interval, sources),
        verdicts(slice(None)),
        verdicts(np.abs(np.exp(predictions.margin) - 1) <= NEAR_CAPACITY),
        {name: verdicts(sources == name) for name in sorted(set(sources.tolist()))},
    )


def sources_of(run_table: RunTable, predictions: Predictions) -> Array:
    return np.array([run_table.runs[row].source for row in predictions.rows])


def ratios(run_table: RunTable, predictions: Predictions) -> dict[str, dict[str, Array]]:
    """Predicted over measured, by quantity and model: a row a run, and a column a kind of label."""
    seconds, sizes = run_table.seconds[predictions.rows], run_table.bytes[predictions.rows]
    return {
        "speed": {name: (seconds / own)[:, None] for name, own in predictions.seconds.items()},
        "memory": {name: own / sizes for name, own in predictions.bytes.items()},
    }


def _score(ratio: dict[str, Array], interval: Array, sources: Array) -> Score | None:
    rows, kinds = np.nonzero(np.isfinite(ratio["full"]))
    if not len(rows):
        return None
    by_source = {}
    for name in sorted(set(sources[rows].tolist())):
        own = sources[rows] == name
        at = rows[own], kinds[own]
        full, (low, high) = ratio["full"][at], np.exp(interval[at]).T
        by_source[name] = SourceScore(
            int(own.sum()),
            {model: float(np.median(np.abs(values[at] - 1))) for model, values in ratio.items()},
            float(np.mean((low <= 1 / full) & (1 / full <= high))),
            float(np.median(high - low)),
            float(np.quantile(1 - full, 0.9)),
            float(np.median(high / low)),
        )
    each = list(by_source.values())
    return Score(
        {model: float(np.median([one.error[model] for one in each])) for model in ratio},
        float(np.mean([one.coverage for one in each])),
        float(np.median([one.width for one in each])),
        float(np.median([one.under for one in each])),
        float(np.median([one.high_over_low for one in each])),
        max(by_source, key=lambda name: by_source[name].error["full"]),
        sum(one.error["full"] < one.error["prior"] for one in each),
        by_source,
    )


def _verdicts(outcome: Index, verdict: Index, risk: Array) -> Verdicts:
    counts = np.zeros((UNUSABLE, len(outlook.VERDICTS)), dtype=np.intp)  # outcomes by verdicts
    if (outcome != UNUSABLE).any():
        counts = confusion_matrix(outcome, verdict, labels=[OK, OOM, FAILED])

    def share(said: int, among: Index) -> Share:
        return Share(int(among[said]), int(among.sum()))

    known = np.isin(outcome, (OK, OOM))
    return Verdicts(
        share(outlook.FITS, counts[OOM]),
        share(outlook.OOM, counts[OK]),
        share(outlook.TIGHT, counts.sum(axis=0)),
        share(outlook.FITS, counts[FAILED]),
        float(np.mean((risk - (outcome == OOM))[known] ** 2)) if known.any() else None,
    )
