"""The accuracy page's pictures."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from sklearn.calibration import calibration_curve

from perfmodel.predictor.bundle import QUANTITIES
from perfmodel.predictor.run_table import FAILED, OK, OOM, RunTable
from perfmodel.spec.job import tokens_per_step
from perfmodel.spec.run import GIB
from perfmodel.spec.words import plottable
from perfmodel.training.evaluation.holdout import Predictions
from perfmodel.training.evaluation.scores import Scores, sources_of
from perfmodel.training.evaluation.tables import TITLES

_RISK_BINS = 10
_MOST_OFF = 2.0  # beyond the measured range, so that one stray prediction squeezes no others
_LEAST_SHOWN = 0.002  # of an error, on a logarithmic axis


def predicted_against_measured(run_table: RunTable, predictions: Predictions) -> Figure:
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    rows, sources = predictions.rows, sources_of(run_table, predictions)
    jobs = [run_table.runs[row].job for row in rows]
    tokens = np.array([tokens_per_step(job) / job.hardware.gpus for job in jobs])
    pairs = {
        "peak memory, GiB": (run_table.bytes[rows] / GIB, predictions.bytes["full"] / GIB),
        "tokens/s per GPU": (
            tokens / run_table.seconds[rows],
            tokens / predictions.seconds["full"],
        ),
    }
    # The largest sources go underneath.
    names = sorted(set(sources.tolist()), key=lambda name: -(sources == name).sum())
    handles = {}
    for axes, (unit, (measured, predicted)) in zip(
        figure.subplots(1, 2), pairs.items(), strict=True
    ):
        for index, name in enumerate(names):
            x, y = measured[sources == name].ravel(), predicted[sources == name].ravel()
            if np.isfinite(x).any():
                colour = colormaps["tab20"]((2 * index + index // 10) % 20)
                style = {"color": colour, "marker": "o^"[index // 20 % 2], "linewidths": 0}
                handles[name] = axes.scatter(x, y, s=9, alpha=0.7, **style)
        if np.isfinite(measured).any():
            ends = [0.7 * np.nanmin(measured), 1.4 * np.nanmax(measured)]
            axes.plot(ends, ends, color="black", linewidth=0.6)
            axes.set(xscale="log", yscale="log", ylim=(ends[0] / _MOST_OFF, ends[1] * _MOST_OFF))
        axes.set(xlabel=f"measured {unit}", ylabel=f"predicted {unit}")
    shown = sorted(handles)
    labels = [plottable(name) for name in shown]
    figure.legend(
        [handles[n] for n in shown], labels, loc="outside right", markerscale=2, fontsize=7
    )
    return figure


def reliability(run_table: RunTable, predictions: Predictions) -> Figure:
    """How often runs died, against the probability that was given."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    outcome, sources = run_table.outcome[predictions.rows], sources_of(run_table, predictions)
    titles = {OOM: "Sources that report OOMs", FAILED: "Sources with failures of unknown cause"}
    for axes, (death, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        among = np.isin(sources, sources[outcome == death]) & np.isin(outcome, (OK, death))
        axes.plot([0, 1], [0, 1], color="black", linewidth=0.6)
        if among.any():
            risks = predictions.probability[among]
            seen, given = calibration_curve(outcome[among] == death, risks, n_bins=_RISK_BINS)
            axes.plot(given, seen, "o-")
            bins = np.searchsorted(np.linspace(0, 1, _RISK_BINS + 1), risks)
            for x, y, runs in zip(given, seen, np.unique(bins, return_counts=True)[1], strict=True):
                axes.annotate(f"{runs}", (x, y), (4, 5), textcoords="offset points", fontsize=8)
        axes.set(title=title, xlabel="OOM probability given", xlim=(-0.04, 1.1), ylim=(-0.04, 1.1))
        axes.set_ylabel("share that ran out of memory" if death == OOM else "share that failed")
    return figure


def error_by_source(scores: Mapping[str, Scores]) -> Figure:
    figure = Figure(figsize=(11, 9), layout="constrained")
    handles = {}
    for axes, quantity in zip(figure.subplots(1, 2), QUANTITIES, strict=True):
        each = {name: score for name in scores if (score := getattr(scores[name], quantity))}
        names = sorted(
            {source for score in each.values() for source in score.sources}, reverse=True
        )
        for index, (name, score) in enumerate(each.items()):
            errors = [max(one.error["full"], _LEAST_SHOWN) for one in score.sources.values()]
            places = [names.index(source) for source in score.sources]
            handles[TITLES[name]] = axes.scatter(errors, places, marker="ox^vDs"[index], alpha=0.8)
        axes.set(title=quantity.capitalize(), xlabel="median error", xscale="log")
        axes.set_yticks(range(len(names)), [plottable(name) for name in names])
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(linewidth=0.3)
    figure.legend(handles.values(), handles, title="held out", loc="outside lower center", ncols=2)
    return figure
