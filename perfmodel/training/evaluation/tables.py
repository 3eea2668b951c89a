"""Scores as tables, for a terminal and for the accuracy page."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import astuple

from perfmodel.predictor.calibration.corrections import scope_of
from perfmodel.predictor.predictor import Predictor
from perfmodel.predictor.run_table import RunTable
from perfmodel.training.evaluation.holdout import (
    CALIBRATED,
    CALIBRATION_RUNS,
    CHOSEN,
    CHOSEN_RUNS,
    UNNAMED,
)
from perfmodel.training.evaluation.scores import (
    NEAR_CAPACITY,
    Score,
    Scores,
    Share,
    SourceScore,
    Verdicts,
)

Rows = list[list[str]]  # the first is the header

TITLES = {
    "config": "the config",
    "model": "the model",
    "source": "the whole source",
    UNNAMED: "the source, with its framework given as other",
    CHOSEN: f"the source, but for {CHOSEN_RUNS} runs that collect chose",
    CALIBRATED: f"the source, but for {CALIBRATION_RUNS} random runs",
    "nothing": "nothing",
}
_VERDICTS = ("OOMs called fits", "successes called oom", "runs called tight")
_MODELS = {"full": "error", "prior": "prior alone", "trees": "LightGBM alone"}


def summary(scores: Mapping[str, Scores], quantity: str) -> Rows:
    rows = [
        [
            "held out",
            *_MODELS.values(),
            "beats the prior on",
            "covered",
            "high / low",
            "worst source",
        ]
    ]
    for name, each in scores.items():
        score: Score | None = getattr(each, quantity)
        if score:
            worst = score.sources[score.worst].error["full"]
            rows.append(
                [
                    TITLES[name],
                    *_errors(score),
                    f"{score.better_than_prior} of {len(score.sources)}",
                    f"{score.coverage:.0%}",
                    f"{score.high_over_low:.2f}",
                    f"{score.worst}, {worst:.0%}",
                ]
            )
    return rows


def by_source(score: Score, quantity: str) -> Rows:
    memory = quantity == "memory"
    rows = [
        ["source", "labels", *_MODELS.values(), "covered", "high / low", *["under, p90"] * memory]
    ]
    every: dict[str, Score | SourceScore] = {**score.sources, "(over the sources)": score}
    for name, one in every.items():
        labels = str(one.labels) if isinstance(one, SourceScore) else ""
        spread = [f"{one.coverage:.0%}", f"{one.high_over_low:.2f}", *[f"{one.under:.1%}"] * memory]
        rows.append([name, labels, *_errors(one), *spread])
    filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
    return [[row[index] for index in filled] for row in rows]


def errors_by_hold_out(scores: Mapping[str, Scores], quantity: str) -> Rows:
    columns = {name: s.sources for name in scores if (s := getattr(scores[name], quantity))}
    rows = [["source", *(TITLES[name] for name in columns)]]
    for source in sorted({source for column in columns.values() for source in column}):
        errors = [
            column[source].error["full"] if source in column else None
            for column in columns.values()
        ]
        rows.append([source, *("" if error is None else f"{error:.1%}" for error in errors)])
    return rows


def verdict_summary(scores: Mapping[str, Scores]) -> Rows:
    rows = [
        ["held out", *_VERDICTS, f"tight, within {NEAR_CAPACITY:.0%} of capacity", "Brier score"]
    ]
    for name, each in scores.items():
        near, brier = each.verdicts_near_capacity.tight_of_all, each.verdicts.brier
        cells = [*_shares(each.verdicts), _share(near), "" if brier is None else f"{brier:.4f}"]
        rows.append([TITLES[name], *cells])
    return rows


def verdict_rates(scores: Scores) -> Rows:
    groups: dict[str, Verdicts] = {
        "all": scores.verdicts,
        f"predicted within {NEAR_CAPACITY:.0%} of capacity": scores.verdicts_near_capacity,
        **scores.verdicts_by_source,
    }
    rows = [["runs", *_VERDICTS, "failures called fits"]]
    for name, rates in groups.items():
        if rates.tight_of_all.of:
            rows.append([name, *_shares(rates), _share(rates.fits_of_failures)])
    return rows


def metrics(scores: Mapping[str, Scores]) -> dict[str, Any]:
    """The main figures, under names for a tracker."""
    named: dict[str, Any] = {}
    for name, each in scores.items():
        own = named[f"holding out {TITLES[name]}"] = {"Brier score": each.verdicts.brier}
        for quantity, score in (("memory", each.memory), ("speed", each.speed)):
            if score:
                own |= {
                    f"{quantity} error": score.error["full"],
                    f"{quantity} error of the formulas alone": score.error["prior"],
                    f"{quantity} interval coverage": score.coverage,
                    f"{quantity} interval high over low": score.high_over_low,
                }
                for source, one in score.sources.items():
                    own[f"{quantity} error on {source}"] = one.error["full"]
        for title, share in zip(_VERDICTS, astuple(each.verdicts), strict=False):
            own[f"share of {title}"] = share.count / share.of if share.of else None
    return named


def seen_before(predictor: Predictor, run_table: RunTable) -> list[str]:
    """Warnings where a score may not be out of sample."""
    warnings = []
    trained = {run.source for run in run_table.runs} & set(predictor.bundle.about.get("runs", ()))
    if trained:
        warnings.append(f"The bundle was trained on {', '.join(sorted(trained))}: that flatters.")
    calibration = predictor.calibration
    if calibration and any(scope_of(run.job) in calibration.locals for run in run_table.runs):
        warnings.append("Your calibration is in use. If it has seen these runs, that flatters.")
    return warnings


def _errors(score: Score | SourceScore) -> list[str]:
    return [f"{score.error[model]:.1%}" if model in score.error else "" for model in _MODELS]


def _shares(rates: Verdicts) -> list[str]:
    return [*map(_share, (rates.fits_of_ooms, rates.oom_of_successes, rates.tight_of_all))]


def _share(share: Share) -> str:
    return str(share) if share.of else ""
