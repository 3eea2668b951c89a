"""Which run comes next. The outcomes here are made up: they steer the choice, and score nothing."""

import numpy as np
import pytest

from perfmodel import predict_many
from perfmodel.collect.choose import Chooser
from perfmodel.collect.loop import choose_ahead
from perfmodel.collect.pool import key_of, pool_of
from perfmodel.collect.pool_builder import LauncherLimits, pool_around
from perfmodel.launch.launcher import Refused
from perfmodel.launch.support import worker_refusal
from perfmodel.predictor.predictor import Predictor, default_bundle
from perfmodel.spec.resolve import resolve
from perfmodel.spec.revision import revise
from perfmodel.spec.run import Measured, Run

JOB = resolve(
    {"model": "llama-3.2-1b", "hardware": {"gpu": "L40S", "gpus": 2}, "training": {"seq_len": 1024}}
)
CPU = {"hardware.gpu": "cpu", "hardware.gpus": 1}


def around(job, hardware=()):
    return pool_around(
        Predictor(default_bundle()), LauncherLimits(worker_refusal), job, dict(hardware)
    )


@pytest.fixture(scope="module")
def pool():
    return around(JOB)[0]


def ahead(pool, goal="accuracy", runs=(), budget=10, **more):
    return choose_ahead(Chooser(default_bundle(), pool, goal), runs, budget, **more)


def ran(job, outcome="ok", seconds=None):
    return Run(id=key_of(job), job=job, measured=Measured(outcome=outcome, step_time_s=seconds))


def test_jobs_that_surely_fail_are_never_run_however_large_the_budget():
    jobs = [revise(JOB, {"training.micro_batch": n, "training.grad_accum": 1}) for n in (1, 2, 256)]
    assert [answer.verdict for answer in predict_many(jobs)] == ["fits", "fits", "oom"]
    assert {pick.job for pick in ahead(pool_of(jobs))} == set(jobs[:2])


def test_a_length_that_no_sample_reached_settles_the_other_lengths_that_they_fit_in():
    jobs = [revise(JOB, {"training.seq_len": length}) for length in (256, 512, 1024, 2048)]
    seen = revise(JOB, {"training.seq_len": 300})
    marks = {"collected_job": key_of(JOB)}
    run = Run(id="short", job=seen, measured=Measured(outcome="ok"), metadata=marks)
    assert [pick.job for pick in ahead(pool_of(jobs), runs=[run])] == jobs[:1]


def test_runs_in_flight_are_unlike_each_other_and_stored_ones_are_not_repeated(pool):
    picks = ahead(pool)
    for name in ("seq_len", "micro_batch", "recompute"):
        assert len({getattr(pick.job.training, name) for pick in picks}) > 1
    later = ahead(pool, runs=[ran(pick.job, seconds=pick.step_s) for pick in picks])
    assert len({pick.key for pick in picks + later}) == 20


def test_some_runs_look_for_the_memory_edge_and_most_stay_clear_of_it():
    pool = around(revise(JOB, {"hardware.gpu": "L4"}))[0]
    risks = np.array([pick.oom_probability for pick in ahead(pool, budget=20)])
    assert 1 <= (risks > 0.1).sum() <= 10


def test_with_little_time_the_runs_are_cheaper_and_fit_into_it(pool):
    costs = [[pick.cost_s for pick in ahead(pool, seconds=limit)] for limit in (np.inf, 20)]
    assert sum(costs[1]) <= 20
    assert np.mean(costs[1]) < np.mean(costs[0])


def layouts():
    batch = {"training.global_batch": 64, "parallel.zero": 2}
    return [revise(JOB, {**batch, "training.micro_batch": n}) for n in (1, 2, 4, 8, 16, 32)]


def test_after_an_unforeseen_oom_the_search_tries_a_smaller_batch():
    pool = pool_of(layouts())
    (first,) = ahead(pool, "fastest", budget=1)
    (second,) = ahead(pool, "fastest", [ran(first.job, "oom")], budget=1)
    assert second.job.training.micro_batch < first.job.training.micro_batch


def test_the_search_turns_from_the_kind_of_layout_that_proved_slow():
    jobs = [
        revise(job, {"framework": "pytorch", "training.recompute": recompute})
        for job in layouts()[:3]
        for recompute in ("none", "full")
    ]
    pool = pool_of(jobs)
    predicted = {pick.job: pick.step_s for pick in ahead(pool, "fastest")}

    def next_after(slowdown):
        runs = [ran(job, seconds=predicted[job] * slowdown) for job in jobs[:4:2]]
        runs += [ran(job, seconds=predicted[job]) for job in jobs[1:4:2]]
        return ahead(pool, "fastest", runs, budget=1)[0].job.training.recompute

    assert (next_after(1), next_after(2)) == ("none", "full")


def test_a_job_too_large_for_here_is_scaled_down_and_the_user_is_told():
    job = revise(JOB, {"model": "llama-3.1-8b", "parallel.tp": 2})
    pool, notes = around(job, CPU)
    assert "parallel.tp 1" in notes[0]
    assert "scaled down" in notes[-1]
    for other in pool.table.jobs:
        assert (other.hardware.gpu, other.model.name, worker_refusal(other)) == ("cpu", None, None)


def test_another_framework_s_job_is_labelled_with_the_backend_that_runs_it():
    pool, notes = around(revise(JOB, {"framework": "megatron"}))
    assert "do not calibrate megatron" in notes[0]
    offered = pool.table.take(np.flatnonzero(pool.offered)).jobs
    assert {job.framework for job in offered} == {"pytorch"}


def test_context_parallelism_is_refused_by_name():
    with pytest.raises(Refused, match=r"parallel\.cp is 2.*--command"):
        around(revise(JOB, {"parallel.cp": 2}))
