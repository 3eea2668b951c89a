"""The scores of `evaluate`, for a terminal."""

from collections.abc import Mapping

from perfmodel.cli.views.terminal import say, table
from perfmodel.predictor.bundle import QUANTITIES
from perfmodel.training.evaluation import tables
from perfmodel.training.evaluation.scores import Scores


def show(scores: Mapping[str, Scores]) -> None:
    for name, each in scores.items():
        held_out = f", holding out {tables.TITLES[name]}" if name != "nothing" else ""
        for quantity in QUANTITIES:
            if score := getattr(each, quantity):
                _show(quantity.capitalize() + held_out, tables.by_source(score, quantity))
        if name in ("source", "nothing"):
            _show(f"Verdicts{held_out}", tables.verdict_rates(each))
    if len(scores) > 1:
        for quantity in QUANTITIES:
            _show(quantity.capitalize(), tables.summary(scores, quantity))
    _show("Verdicts", tables.verdict_summary(scores))
    say("An error is the median of |predicted / measured - 1|; `covered` is by 90% intervals.")


def _show(title: str, rows: tables.Rows) -> None:
    head, *body = rows
    say(title, table(head, body, right=range(1, len(head))), "")
