"""How few runs `collect` needs, with tables of real runs standing in for the cluster.

    python benchmarks/replay.py [--seeds 20] [--source NAME] [--plots FOLDER]

Every source is replayed with a bundle that was fitted without its lineage. A pick that failed or
ran out of memory costs a run like any other.
"""

import argparse
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import optuna
from matplotlib.figure import Figure
from unseen import predictor_without, public_run_table

from perfmodel.collect.candidates import USUAL, common_jobs, variations
from perfmodel.collect.choose import Chooser
from perfmodel.collect.pool import key_of, pool_of
from perfmodel.collect.replay import ReplayLauncher, collected, sweeps
from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.fit import calibrate, errors_of
from perfmodel.predictor.features import FEATURES, features_of
from perfmodel.predictor.forecast import forecast
from perfmodel.predictor.outlook import oom_probability
from perfmodel.predictor.predictor import default_bundle
from perfmodel.predictor.run_table import tabulate_runs
from perfmodel.spec.job import tokens_per_step
from perfmodel.spec.run import Measured, Run, memory_labels, speed_label
from perfmodel.training.dataset import lineage_of

LEAST_SOURCE, LEAST_SWEEP = 30, 40  # runs
TEST_SHARE, LARGEST_TEST = 1 / 3, 300  # of a source's jobs
COUNTS = {"chosen": (0, 1, 5, 20), "random": (0, 5, 8, 40)}
NEAR_BEST = 0.95
PATIENCE = 30  # runs after which a search is stopped, and counted as needing one more
CANDIDATES = 10_000
DERIVED = ("log2_dp", "log2_grad_accum", "log2_tokens")  # in a sweep, they follow from the rest
COLOURS = {"chosen": "C0", "first ranking": "C2", "TPE": "C1", "random": "C7"}


class Accuracy(NamedTuple):
    """Median errors on the test set, by method: a row a seed, a column for each of `COUNTS`."""

    source: str
    quantity: str
    jobs: int  # that could be chosen
    errors: dict[str, np.ndarray]

    def at(self, method: str, count: int) -> float:
        return float(self.errors[method][:, COUNTS[method].index(count)].mean())


class Search(NamedTuple):
    """The best throughput so far over the sweep's best, by method: a row a seed, a column a run."""

    source: str
    name: str
    shares: dict[str, np.ndarray]

    def needed(self, method: str) -> np.ndarray:
        return (self.shares[method] < NEAR_BEST).sum(axis=1) + 1


def replay_accuracy(bundle: Bundle, runs: Sequence[Run], seeds: int) -> list[Accuracy]:
    keys = [key_of(run.job) for run in runs]
    jobs = dict(zip(keys, (run.job for run in runs), strict=True))
    tested = set(
        random.Random(0).sample(sorted(jobs), min(int(len(jobs) * TEST_SHARE), LARGEST_TEST))
    )
    test = tabulate_runs([run for run, key in zip(runs, keys, strict=True) if key in tested])
    table = [run for run, key in zip(runs, keys, strict=True) if key not in tested]
    pool = pool_of([job for key, job in jobs.items() if key not in tested])
    labelled = {"speed": test.has_speed, "memory": test.has_memory}
    curves = {name: {method: [] for method in COUNTS} for name in labelled if labelled[name].any()}

    @cache
    def scored(ids: frozenset[str]) -> dict[str, np.ndarray]:
        return errors_of(
            bundle, test, calibrate(bundle, [run for run in table if run.id in ids])[0]
        )

    for seed in range(seeds):
        launcher = ReplayLauncher(table, seed)
        orders = {
            "chosen": list(
                collected(bundle, pool, launcher, "accuracy", COUNTS["chosen"][-1], seed)
            ),
            "random": random.Random(f"order {seed}").sample(launcher.runs, len(launcher.runs)),
        }
        for method, order in orders.items():
            errors = [scored(frozenset(run.id for run in order[:n])) for n in COUNTS[method]]
            for name, curve in curves.items():
                curve[method].append([np.nanmedian(each[name]) for each in errors])
    return [
        Accuracy(runs[0].source, name, len(pool.keys), {m: np.array(v) for m, v in curve.items()})
        for name, curve in curves.items()
    ]


def replay_fastest(bundle: Bundle, sweep: Sequence[Run], seeds: int) -> Search:
    """A seed says which of a job's repeats the table gives, and seeds TPE and the random order."""
    pool = pool_of([run.job for run in sweep])
    first = forecast(bundle, pool.table)
    # What a careful user would try: the fastest first, by the chance that it fits.
    ranking = np.argsort(first.seconds / (1 - oom_probability(bundle, first)), kind="stable")
    shares = {method: [] for method in COLOURS}
    for seed in range(seeds):
        launcher = ReplayLauncher(sweep, seed)
        runs = [launcher.measure(job, 0.0) for job in pool.table.jobs]
        orders = {
            "chosen": collected(bundle, pool, launcher, "fastest", PATIENCE, seed),
            "first ranking": (runs[row] for row in ranking),
            "TPE": by_tpe(runs, seed),
            "random": random.Random(f"{seed} {pool.keys[0]}").sample(runs, len(runs)),
        }
        for method, order in orders.items():
            shares[method].append(best_so_far(order, max(map(rate, runs))))
    job = sweep[0].job
    name = f"{job.model.layers}L×{job.model.hidden} on {job.hardware.gpus}"
    return Search(sweep[0].source, name, {method: np.array(v) for method, v in shares.items()})


def by_tpe(runs: Sequence[Run], seed: int) -> Iterator[Run]:
    """Each setting is an ordered choice. A proposal that is not in the table, or was run before,
    costs nothing: the nearest layout that is left is run, and TPE is told of that one."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    levels = {
        name: np.unique(column, return_inverse=True)[1]
        for name, column in zip(FEATURES, features_of([run.job for run in runs]).T, strict=True)
        if np.ptp(column) and name not in DERIVED
    }
    space = {
        name: optuna.distributions.IntDistribution(0, int(v.max())) for name, v in levels.items()
    }
    points = np.column_stack(list(levels.values()))
    sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    penalty = np.random.default_rng(seed).random(len(runs)) / 100  # breaks ties
    for _ in runs:
        trial = study.ask(space)
        study.tell(trial, state=optuna.trial.TrialState.FAIL)  # which TPE leaves out
        row = int(
            (np.abs(points - [trial.params[name] for name in space]).sum(axis=1) + penalty).argmin()
        )
        penalty[row] = np.inf
        params = dict(zip(space, points[row].tolist(), strict=True))
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=space, value=rate(runs[row]))
        )
        yield runs[row]


def rate(run: Run) -> float:
    seconds = speed_label(run)
    return tokens_per_step(run.job) / seconds if seconds else 0.0


def best_so_far(order: Iterable[Run], best: float) -> np.ndarray:
    """A search is stopped once it is near the best."""
    shares = np.zeros(PATIENCE)
    for index, run in enumerate(islice(order, PATIENCE)):
        shares[index:] = max(shares[index], rate(run) / best)
        if shares[index] >= NEAR_BEST:
            break
    return shares


def large_sweeps(runs: Sequence[Run]) -> list[list[Run]]:
    return [each for each in sweeps(runs) if len(each) >= LEAST_SWEEP and any(map(rate, each))]


def seconds_to_choose(bundle: Bundle) -> dict[str, float]:
    """The slowest of 20 choices among `CANDIDATES` jobs, recalibration included. The timing needs
    some measurement to learn from, so each is made up from its prediction."""
    jobs = variations(
        common_jobs({"hardware.gpu": "H100", "hardware.gpus": 8}), USUAL, 3 * CANDIDATES
    )
    pool, slowest = pool_of(jobs[:CANDIDATES]), {}
    assert len(pool.keys) == CANDIDATES
    for goal in ("accuracy", "fastest"):
        chooser, runs, times = Chooser(bundle, pool, goal), [], []
        for number in range(20):
            start = time.perf_counter()
            chooser.learn(runs)
            pick = chooser.choose({run.id for run in runs})
            times.append(time.perf_counter() - start)
            seconds, size = pick.step_s * (1.1 + number / 100), pick.bytes["allocated"] / 2**30
            measured = Measured(outcome="ok", step_time_s=seconds, allocated_gib=size)
            runs.append(Run(id=pick.key, job=pick.job, measured=measured))
        slowest[goal] = max(times)
    return slowest


def accuracy_table(results: Sequence[Accuracy]) -> str:
    points = (("chosen", 1), ("chosen", 5), ("random", 8), ("chosen", 20), ("random", 40))
    heads = " | ".join(f"{count} {method}" for method, count in points)
    lines = [
        f"| source | jobs to choose from | error of | no runs | {heads} |",
        "|---|--:|---|--:|" + "--:|" * len(points),
    ]
    for each in results:
        errors = " | ".join(f"{each.at(*point):.1%}" for point in (("chosen", 0), *points))
        lines.append(f"| {each.source} | {each.jobs} | {each.quantity} | {errors} |")
    lines.append("")
    for chosen, drawn in ((5, 8), (20, 40)):
        choices = [each for each in results if each.jobs > chosen]  # else all are run
        ratios = np.array(
            [each.at("chosen", chosen) / each.at("random", drawn) for each in choices]
        )
        if choices:
            lines.append(
                f"- {chosen} chosen runs are as good as {drawn} random ones in "
                f"{(ratios <= 1).sum()} of {len(ratios)} rows with a choice. "
                f"The median ratio of their errors is {np.median(ratios):.2f}."
            )
    harm = max(results, key=lambda each: each.at("chosen", 1) - each.at("chosen", 0))
    points_lost = 100 * (harm.at("chosen", 1) - harm.at("chosen", 0))
    lines.append(f"- One run does most harm to {harm.source}: {points_lost:.1f} points.")
    return "\n".join(lines)


def fastest_table(results: Sequence[Search]) -> str:
    lines = [
        f"| method | median runs to {NEAR_BEST:.0%} of the best | mean | there within 5 runs | "
        f"not within {PATIENCE} |",
        "|---|--:|--:|--:|--:|",
    ]
    for method in COLOURS:
        needed = np.concatenate([each.needed(method) for each in results])
        lines.append(
            f"| {method} | {np.median(needed):g} | {needed.mean():.1f} | "
            f"{(needed <= 5).mean():.0%} | {(needed > PATIENCE).mean():.0%} |"
        )
    ours, theirs = (
        np.array([np.median(each.needed(method)) for each in results])
        for method in ("chosen", "first ranking")
    )
    lines += [
        "",
        f"Of {len(results)} sweeps, learning needs fewer runs than the first ranking on "
        f"{(ours < theirs).sum()}, and more on {(ours > theirs).sum()}.",
    ]
    return "\n".join(lines)


def accuracy_figure(results: Sequence[Accuracy]) -> Figure:
    columns = min(len(results), 4)
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(3 * columns, 2.4 * rows + 0.5), layout="constrained")
    for index, each in enumerate(results, 1):
        axes = figure.add_subplot(rows, columns, index)
        for method, errors in each.errors.items():
            counts, colour = COUNTS[method], COLOURS[method]
            axes.plot(counts, 100 * errors.mean(axis=0), "o-", color=colour, label=method, ms=3)
            quartiles = np.percentile(100 * errors, (25, 75), axis=0)
            axes.fill_between(counts, *quartiles, color=colour, alpha=0.2, linewidth=0)
        axes.axhline(100 * each.at("random", 40), color="black", linewidth=0.6, linestyle=":")
        axes.set_title(f"{each.source}: {each.quantity}", fontsize=10)
        axes.set_ylim(bottom=0)
    figure.axes[0].legend()
    figure.supxlabel("runs (dotted: what 40 random runs give; bands: the middle half of the seeds)")
    figure.supylabel("median error, %")
    return figure


def fastest_figure(results: Sequence[Search]) -> Figure:
    figure = Figure(figsize=(11, max(3.5, 0.2 * len(results) + 1)), layout="constrained")
    curves, each_sweep = figure.subplots(1, 2)
    counts = np.arange(1, PATIENCE + 1)
    results = sorted(results, key=lambda each: -np.median(each.needed("chosen")))
    for (method, colour), marker in zip(COLOURS.items(), "o|x.", strict=True):
        needed = np.array([each.needed(method) for each in results])
        found = 100 * (needed.reshape(-1, 1) <= counts).mean(axis=0)
        curves.step(counts, found, where="post", color=colour, label=method)
        each_sweep.plot(np.median(needed, axis=1), range(len(results)), marker, color=colour)
    curves.set(xlabel="runs", ylabel=f"searches at {NEAR_BEST:.0%} of the best, %", ylim=(0, 102))
    curves.legend()
    names = [f"{each.source.partition('-')[0]} {each.name}" for each in results]
    each_sweep.set_yticks(range(len(results)), names, fontsize=8)
    each_sweep.set_xlabel(f"median runs needed ({PATIENCE + 1}: not found)")
    return figure


def _unseen(replay: Callable[..., object], runs: Sequence[Run], seeds: int) -> object:
    return replay(predictor_without(runs[0].source).bundle, runs, seeds)


def _fit_without(source: str) -> None:
    predictor_without(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--source", action="append", help="only this one; may be repeated")
    parser.add_argument("--goal", choices=("accuracy", "fastest"), help="only this one")
    parser.add_argument("--plots", type=Path, help="draw the curves into this folder")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    asked = parser.parse_args()
    by_source: dict[str, list[Run]] = {}
    for run in public_run_table().runs:
        if not asked.source or run.source in asked.source:
            by_source.setdefault(run.source, []).append(run)
    tables = [
        runs
        for runs in by_source.values()
        if len(runs) >= LEAST_SOURCE and any(speed_label(run) or memory_labels(run) for run in runs)
    ] * (asked.goal != "fastest")
    layouts = [each for runs in by_source.values() for each in large_sweeps(runs)]
    layouts *= asked.goal != "accuracy"
    sources = {lineage_of(runs[0].source): runs[0].source for runs in tables + layouts}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(asked.processes, context) as workers:
        list(workers.map(_fit_without, sources.values()))
        errors, searches = (
            [workers.submit(_unseen, replay, runs, asked.seeds) for runs in groups]
            for replay, groups in ((replay_accuracy, tables), (replay_fastest, layouts))
        )
        errors = [each for future in errors for each in future.result()]
        searches = [future.result() for future in searches]
    for name, results, table, draw in (
        ("accuracy", errors, accuracy_table, accuracy_figure),
        ("fastest", searches, fastest_table, fastest_figure),
    ):
        if results:
            print(f"--goal {name}, {asked.seeds} seeds\n\n{table(results)}\n")
            if asked.plots:
                asked.plots.mkdir(parents=True, exist_ok=True)
                draw(results).savefig(asked.plots / f"replay-{name}.png", dpi=90)
    for goal, seconds in seconds_to_choose(default_bundle()).items():
        print(f"The slowest choice among {CANDIDATES:,} jobs, for {goal}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
