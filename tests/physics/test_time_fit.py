"""Fitting the time prior's constants, and how it then does on sources that it has not seen."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

from perfmodel.physics.speed import DEFAULT_CONSTANTS, PRIORS, step_terms, work_of
from perfmodel.spec.resolve import resolve
from perfmodel.spec.run import speed_label
from perfmodel.training.dataset import public_runs
from perfmodel.training.fit_time import fit_time
from perfmodel.training.hold_outs import folds_of

SOURCES = 6
FOLDS = 10
FEWEST_LAYOUTS = 4
FEWEST_SWEEPS = 3  # fewer say little of a source


@pytest.fixture(scope="module")
def work():
    grid = itertools.product(("gpt2", "llama-3.2-1b"), (64, 256, 1024), (1, 8, 32), (1, 8, 32))
    names = ("model", "training.seq_len", "training.micro_batch", "hardware.gpus")
    jobs = [resolve(dict(zip(names, row, strict=True), **{"hardware.gpu": "H100"})) for row in grid]
    return np.array([work_of(job) for job in jobs])


def seconds_of(work, constants):
    return step_terms(work, constants).sum(axis=1)


def fitted(work, *by_source):
    names = [f"source {index}" for index in range(len(by_source)) for _ in work]
    return fit_time(np.vstack([work] * len(by_source)), np.concatenate(by_source), names)


def test_without_runs_the_priors_stand(work):
    assert fit_time(work[:0], np.zeros(0), []) == DEFAULT_CONSTANTS


def test_the_fit_finds_a_slower_host(work):
    truth = seconds_of(work, DEFAULT_CONSTANTS | {"call_s": 18e-6})
    constants = fitted(work, *[truth] * SOURCES)
    assert constants["call_s"] == pytest.approx(18e-6, rel=0.1)
    assert seconds_of(work, constants) == pytest.approx(truth, rel=0.08)


def test_one_cluster_with_a_slow_tail_does_not_slow_the_others(work):
    truth = seconds_of(work, DEFAULT_CONSTANTS)
    sick = truth * np.exp(np.random.default_rng(0).exponential(1.2, len(truth)))
    constants = fitted(work, *[truth] * SOURCES, sick)
    assert seconds_of(work, constants) == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize("odd", [{"call_s": 22e-6}, {"network_efficiency": 0.3}])
def test_one_source_with_a_slow_host_or_network_does_not_slow_the_others(work, odd):
    truth = seconds_of(work, DEFAULT_CONSTANTS)
    constants = fitted(work, *[truth] * SOURCES, seconds_of(work, DEFAULT_CONSTANTS | odd))
    assert seconds_of(work, constants) == pytest.approx(truth, rel=0.08)


def test_impossibly_fast_runs_cannot_push_an_efficiency_past_its_bound(work):
    constants = fitted(work, *[seconds_of(work, DEFAULT_CONSTANTS) * 0.7] * SOURCES)
    assert constants["matrix_efficiency"] > DEFAULT_CONSTANTS["matrix_efficiency"]
    assert all(constants[name] <= prior.most * (1 + 1e-9) for name, prior in PRIORS.items())


@pytest.fixture(scope="module")
def unseen(shared):
    """Each timed run, its seconds, and the prior's with its lineage left out of the fit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFMODEL_CORPUS", str(shared / "corpus"))
        runs = [run for run in public_runs() if speed_label(run) and run.job.hardware.gpu != "cpu"]
    work = np.array([work_of(run.job) for run in runs])
    measured = np.array([speed_label(run) for run in runs])
    sources = np.array([run.source for run in runs])
    predicted = np.zeros(len(runs))
    for rows in folds_of(runs, "source", FOLDS, 0):
        held = np.isin(np.arange(len(runs)), rows)
        constants = fit_time(work[~held], measured[~held], list(sources[~held]))
        predicted[held] = seconds_of(work[held], constants)
    return list(zip(runs, measured, predicted, strict=True))


def test_the_prior_alone_is_within_16_percent_on_the_median_unseen_source(unseen):
    errors = defaultdict(list)
    for run, measured, predicted in unseen:
        errors[run.source].append(abs(measured / predicted - 1))
    assert len(errors) >= 15
    assert np.median([np.median(each) for each in errors.values()]) <= 0.16


def test_the_prior_picks_a_fast_layout_among_those_of_a_sweep_that_ran(unseen):
    sweeps, reached = defaultdict(dict), defaultdict(list)
    for run, measured, predicted in unseen:
        job, training = run.job, run.job.training
        task = (training.global_batch, training.seq_len, training.method, training.precision)
        stack = (job.hardware, job.framework, training.fused_kernels)
        sweeps[run.source, job.model, task, stack][job] = (predicted, measured)
    for (source, *_), layouts in sweeps.items():
        if len(layouts) >= FEWEST_LAYOUTS:
            best = min(measured for _, measured in layouts.values())
            reached[source].append(best / min(layouts.values())[1])
    assert np.mean(reached.pop("nanotron-ultrascale")) >= 0.8
    assert np.mean([np.mean(shares) for shares in reached.values()]) >= 0.9
    swept = [np.mean(shares) for shares in reached.values() if len(shares) >= FEWEST_SWEEPS]
    assert len(swept) >= 5
    assert min(swept) >= 0.9
