"""Predictions for runs that the model never saw: every fold fits a whole bundle of its own."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from perfmodel.physics.speed import step_terms
from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.fit import calibrate
from perfmodel.predictor.outlook import outlook
from perfmodel.predictor.peaks import peaks_of
from perfmodel.predictor.predictor import Predictor
from perfmodel.predictor.run_table import OOM, RunTable
from perfmodel.predictor.table import Index, Mask, rows_by
from perfmodel.predictor.trees import Array
from perfmodel.spec.run import Run
from perfmodel.training.evaluation.trees_alone import predict_alone
from perfmodel.training.fit import fit
from perfmodel.training.hold_outs import HOLD_OUTS, folds_of
from perfmodel.training.settings import Settings

# Further ways of holding out a source.
CHOSEN = "chosen"  # but for a few runs that `collect` chooses
CALIBRATED = "calibrated"  # but for more, drawn at random
UNNAMED = "unnamed"  # and each job's framework is given as `other`
CHOSEN_RUNS, CALIBRATION_RUNS = 5, 20
_IN_ORDER = ("source", UNNAMED, CHOSEN, CALIBRATED, "model", "config")  # from a new user on
_DRAWS = 3
_FOLDS = 5
_MOST_PROCESSES = 8

Tuner = Callable[[RunTable, Settings], Settings]
Collector = Callable[[Bundle, Sequence[Run], int, int], list[Run]]  # with a budget and a seed


class Predictions(Struct, frozen=True):
    """A row a scored run. `seconds` and `bytes` are by model: full, prior, and perhaps trees."""

    rows: Index  # of the runs that were evaluated
    seconds: dict[str, Array]
    bytes: dict[str, Array]
    speed_interval: Array
    memory_interval: Array
    margin: Array
    probability: Array
    verdict: Index
    level: Index

    def take(self, which: Mask) -> "Predictions":
        return _mapped(lambda arrays: arrays[0][which], [self])


def predict_rows(predictor: Predictor, run_table: RunTable, rows: Index) -> Predictions:
    held, bundle = run_table.take(rows), predictor.bundle
    result = measured = predictor.forecast(held.table)
    seen = on_rank = outlook(bundle, result)
    if held.measured_rank is not held.table:
        measured = predictor.forecast(held.measured_rank)
        on_rank = outlook(bundle, measured)
    prior = step_terms(held.table.work, bundle.time_constants).sum(axis=1)
    allocator = held.allocator(bundle.allocator_constants)
    return Predictions(
        rows,
        {"full": result.seconds, "prior": prior},
        {
            "full": measured.peaks.bytes,
            "prior": peaks_of(held.measured_rank.memory, allocator, 0 * result.log_factors).bytes,
        },
        seen.speed_interval,
        on_rank.memory_interval,
        result.margin,
        seen.probability,
        seen.verdict,
        result.level,
    )


def cross_validate(
    run_table: RunTable,
    settings: Settings,
    hold_outs: Sequence[str] = HOLD_OUTS,
    tuner: Tuner | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    collector: Collector | None = None,
) -> dict[str, Predictions]:
    """By hold-out. Holding out sources also gives the further ways, `CHOSEN` by the collector."""
    tasks = []
    for hold_out in hold_outs:
        count = len(run_table) if hold_out == "source" else _FOLDS
        folds = folds_of(run_table.runs, hold_out, count, settings.seed + 1)
        tasks += [(hold_out, rows) for rows in folds]
    fold = partial(_fold, run_table, settings, tuner, collector)
    parts: dict[str, list[Predictions]] = {}
    for done, result in enumerate(_in_processes(fold, tasks), 1):
        for name, predictions in result:
            parts.setdefault(name, []).append(predictions)
        progress(done, len(tasks))
    names = [name for name in _IN_ORDER if name in parts]
    return {name: _mapped(np.concatenate, parts[name]) for name in names}


def on_an_unseen_source(
    bundle: Bundle, run_table: RunTable, rows: Index, collector: Collector | None, seed: int
) -> Iterator[tuple[str, Predictions]]:
    """The further ways. A job that was given to `calibrate` is not scored, nor are its repeats."""
    runs, unnamed = run_table.runs, run_table.take(rows).unnamed()
    predictions = predict_rows(Predictor(bundle), unnamed, np.arange(len(rows)))
    yield UNNAMED, replace(predictions, rows=rows)

    has_label = run_table.has_speed | run_table.has_memory | (run_table.outcome == OOM)
    for places in rows_by(runs[row].source for row in rows).values():
        own = rows[places]
        usable = [runs[row] for row in own[has_label[own]]]
        for draw in range(_DRAWS):
            draws = {}
            if collector and len({run.job for run in usable}) >= 2 * CHOSEN_RUNS:
                draws[CHOSEN] = collector(bundle, [runs[r] for r in own], CHOSEN_RUNS, seed + draw)
            if len(usable) >= CALIBRATION_RUNS + 2 * CHOSEN_RUNS:
                drawn = np.random.default_rng([seed, draw]).permutation(len(usable))
                draws[CALIBRATED] = [usable[place] for place in drawn[:CALIBRATION_RUNS]]
            for name, given in draws.items():
                jobs = {run.job for run in given}
                if len(rest := own[[runs[row].job not in jobs for row in own]]):
                    predictor = Predictor(bundle, calibrate(bundle, given)[0])
                    yield name, predict_rows(predictor, run_table, rest)


def _in_processes(
    fold: Callable[[str, Index], list[tuple[str, Predictions]]], tasks: list[tuple[str, Index]]
) -> Iterator[list[tuple[str, Predictions]]]:
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES, len(tasks))
    # Spawned, since OpenMP does not survive a fork.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(max(processes, 1), context) as pool:
        futures = [pool.submit(fold, *task) for task in tasks]
        try:
            yield from (future.result() for future in futures)
        finally:
            pool.shutdown(cancel_futures=True)


def _fold(
    run_table: RunTable,
    settings: Settings,
    tuner: Tuner | None,
    collector: Collector | None,
    hold_out: str,
    rows: Index,
) -> list[tuple[str, Predictions]]:
    train = run_table.without(rows)
    bundle = fit(train, tuner(train, settings) if tuner else settings)
    predictions = predict_rows(Predictor(bundle), run_table, rows)
    predictions.seconds["trees"], predictions.bytes["trees"] = predict_alone(
        train, run_table.take(rows), settings.seed
    )
    results = [(hold_out, predictions)]
    if hold_out == "source":
        results += on_an_unseen_source(bundle, run_table, rows, collector, settings.seed)
    return results


def _mapped(function: Callable[[list[Any]], Any], parts: list[Predictions]) -> Predictions:
    """Each array is the function of that array of every part."""

    def each(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: function([value[key] for value in values]) for key in values[0]}
        return function(values)

    return Predictions(*(each(list(values)) for values in zip(*map(astuple, parts), strict=True)))
