"""The accuracy page: Markdown, with its pictures in a folder beside it."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import numpy as np

from perfmodel.predictor.bundle import QUANTITIES
from perfmodel.predictor.run_table import RunTable
from perfmodel.runs.sources import public_sources
from perfmodel.spec.errors import BadInput
from perfmodel.spec.home import write_whole
from perfmodel.training.dataset import data_hash
from perfmodel.training.evaluation import tables
from perfmodel.training.evaluation.holdout import Predictions
from perfmodel.training.evaluation.scores import Scores, score, sources_of

_DPI = 90
_TERMS = """\
An error is the median of |predicted / measured − 1| within a source; a headline figure is the
median of that over the sources. Each kind of memory that a run reports is one label, and speed is
throughput. *Covered* is the share of labels inside the 90% interval (over the sources, the mean),
*high / low* is the median ratio of that interval's ends, and *under, p90* is the 90th percentile of
1 − predicted / measured. *Prior alone* is the formulas without trees or calibration."""
_FOLDS = """\
Every figure is out of sample. Each fold fits its own constants, trees, shrinkage, intervals and
OOM model; configs and models are held out in five folds, and sources of one lineage together.

- *The whole source* held out stands for a new user, and with its framework given as `other`, for
  one whose stack perfmodel doesn't know.
- *5 runs that collect chose* is `collect --replay --budget 5`, three times on each source of 10
  jobs or more. *20 random runs* are drawn three times from each source of 30 runs or more.
- *The model* or *the config* held out stands for a team whose own runs trained the trees.

Jobs that were given to `calibrate` are not scored. A calibration holds for one GPU and framework,
so in a source with many GPUs, most rows are still uncalibrated after five runs.

**These are development scores.** The formulas, the importers' assumptions and the method were
written with these sources in view, and so were the trees' default settings, the open choices and
the calibration's priors. Expect a source that nobody here has seen to do worse.

Labels that an importer or the audit sets aside are not scored. That covers Megatron Bridge's
outcomes, whose tables omit recomputation and offloading. PCO16's unstated settings were chosen to
fit its memory. One of the pilot's two runs is of an engine that is not PyTorch.
[The model card](../models/MODEL_CARD.md#the-largest-errors) explains the largest errors."""
_BRIER = """\
The Brier score is the mean of (risk − outcome)² over successes and OOMs. Lower is better, and
saying `tight` doesn't lower it."""
_RESTATED = """\
The same scores for the [restated sources](data.md#the-public-sources) alone. Their rows are
model-transcribed, and they leave more unsaid than the others."""


def write_page(
    path: Path,
    run_table: RunTable,
    predictions: Mapping[str, Predictions],
    scores: Mapping[str, Scores],
) -> None:
    try:
        from perfmodel.training.evaluation import pictures
    except ImportError:
        raise BadInput(
            "--page needs Matplotlib. Install perfmodel with its `plot` extra."
        ) from None
    hardest = "source" if "source" in scores else list(scores)[-1]
    held_out = f"Held out: {tables.TITLES[hardest]}."
    figures = {
        "predicted": pictures.predicted_against_measured(run_table, predictions[hardest]),
        "reliability": pictures.reliability(run_table, predictions[hardest]),
        "sources": pictures.error_by_source(scores),
    }

    def picture(name: str, text: str) -> str:
        return f"![{text}]({quote(path.stem)}-pictures/{name}.png)"

    blocks = [
        "# Accuracy",
        f"Written by `perfmodel evaluate --page`, from {len(run_table):,} runs "
        f"(data hash `{data_hash(run_table.runs)[:12]}`).",
        *([_FOLDS] if hardest != "nothing" else []),
        _TERMS,
    ]
    for quantity in QUANTITIES:
        blocks += [f"## {quantity.capitalize()}", _table(tables.summary(scores, quantity))]
    blocks += ["## Verdicts", _table(tables.verdict_summary(scores)), _BRIER]
    blocks += _restated(run_table, predictions)
    blocks += [
        "## Predicted against measured",
        f"{held_out} Predictions far outside the measured range are not drawn.",
        picture("predicted", "Predicted against measured memory and speed"),
        "## Verdicts by source",
        f"{held_out} A failure is a run that died of an unknown cause, which may be memory.",
        _table(tables.verdict_rates(scores[hardest])),
        picture("reliability", "How often runs died, against the OOM probability given"),
        "The number beside a point counts its runs.",
        "## Each source",
        picture("sources", "The error of each source under each hold-out"),
    ]
    for quantity in QUANTITIES:
        if own := getattr(scores[hardest], quantity):
            title = f"### {quantity.capitalize()}, holding out {tables.TITLES[hardest]}"
            blocks += [title, _table(tables.by_source(own, quantity))]
        if len(scores) > 1:
            title = f"### {quantity.capitalize()} error, by what is held out"
            blocks += [title, _table(tables.errors_by_hold_out(scores, quantity))]
    try:
        for name, figure in figures.items():
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=_DPI, metadata={"Software": None})
            write_whole(path.with_name(f"{path.stem}-pictures") / f"{name}.png", image.getvalue())
        write_whole(path, ("\n\n".join(blocks) + "\n").encode())
    except OSError as error:
        raise BadInput(f"--page {path}: {error.strerror}. Choose another path.") from None


def _restated(run_table: RunTable, predictions: Mapping[str, Predictions]) -> list[str]:
    names = [source.name for source in public_sources() if source.restated]
    scores = {}
    for name, each in predictions.items():
        if (among := np.isin(sources_of(run_table, each), names)).any():
            scores[name] = score(run_table, each.take(among))
    if not scores:
        return []
    blocks = ["## The restated sources", _RESTATED]
    for quantity in QUANTITIES:
        blocks += [f"{quantity.capitalize()}:", _table(tables.summary(scores, quantity))]
    return [*blocks, _table(tables.verdict_summary(scores))]


def _table(rows: tables.Rows) -> str:
    lines = ["| " + " | ".join(map(_literal, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(rows[0]) - 1), *lines[1:]])


def _literal(cell: str) -> str:
    """A source's name is the user's text, and stays text."""
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(cell.split()))
