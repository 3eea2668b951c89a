"""Properties of the whole predictor, trees included."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from perfmodel import predict_many
from perfmodel.physics.speed import model_flops, peak_flops
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.resolve import resolve
from perfmodel.spec.revision import revise
from tests.jobs import is_lengthened_by_recomputing, is_rearranged_by_depth, jobs

ROUNDING = 1 - 1e-9
VERDICTS = ("fits", "tight", "oom")


def memories(answer):
    memory = answer.memory
    return memory.allocated_gib, memory.reserved_gib, memory.device_gib


def assert_needs_no_less(larger, smaller):
    more, less = predict_many([larger, smaller])
    for big, small in zip(memories(more), memories(less), strict=True):
        assert big.value >= small.value * ROUNDING
    # Not the risk itself: a larger job may be less sure, which draws that towards one half.
    assert VERDICTS.index(more.verdict) >= VERDICTS.index(less.verdict)


@settings(max_examples=200)
@given(jobs())
def test_more_batch_length_or_depth_never_needs_less(job):
    training = job.training
    batch = {"training.micro_batch": training.micro_batch + 1}
    assert_needs_no_less(revise(job, batch | {"training.grad_accum": training.grad_accum}), job)
    assert_needs_no_less(revise(job, {"training.seq_len": training.seq_len + 64}), job)
    if not is_rearranged_by_depth(job):
        assert_needs_no_less(revise(job, {"model.layers": job.model.layers + 1}), job)


@settings(max_examples=200)
@given(jobs())
def test_recomputation_never_needs_more(job):
    assume(not is_lengthened_by_recomputing(job))
    none, selective, full = (
        revise(job, {"training.recompute": mode}) for mode in ("none", "selective", "full")
    )
    assert_needs_no_less(none, selective)
    assert_needs_no_less(none if job.model.pattern else selective, full)


@settings(max_examples=200)
@given(jobs())
def test_an_answer_hangs_together(job):
    (answer,) = predict_many([job])
    memory, speed = answer.memory, answer.throughput
    for each in (*memories(answer), speed.tokens_per_s, speed.samples_per_s, speed.step_time_s):
        assert 0 < each.low <= each.value <= each.high
    assert memory.allocated_gib.value <= memory.reserved_gib.value <= memory.device_gib.value
    assert sum(memory.breakdown_gib.values()) == pytest.approx(memory.allocated_gib.value)
    assert sum(speed.breakdown_s.values()) == pytest.approx(speed.step_time_s.value)
    assert speed.step_time_s.low >= ROUNDING * model_flops(job) / peak_flops(job)
    assert 0 < speed.mfu <= 1
    if answer.verdict == "fits":
        assert memory.allocated_gib.high <= memory.capacity_gib
        assert answer.oom_probability <= 0.05
    if answer.verdict == "oom":
        assert answer.oom_probability >= 0.9


def assert_is_no_slower(faster, slower):
    better, worse = predict_many([faster, slower])
    assert better.throughput.step_time_s.value * ROUNDING <= worse.throughput.step_time_s.value


@settings(max_examples=200)
@given(jobs(), st.sampled_from(["link_gbs", "network_gbps", "tflops", "bandwidth_gbs"]))
def test_a_higher_rate_is_never_slower(job, rate):
    own = getattr(gpu_of(job.hardware), rate)
    slow, usual, fast = (revise(job, {f"hardware.{rate}": own * times}) for times in (0.5, 1, 4))
    assert_is_no_slower(usual, slow)
    assert_is_no_slower(fast, usual)


BETTER_CARDS = [("H200", "H100"), ("H100", "H800"), ("A100-80GB", "A100-40GB"), ("B300", "B200")]


@settings(max_examples=200)
@given(jobs(), st.sampled_from(BETTER_CARDS))
def test_a_better_card_with_the_same_chip_is_never_slower(job, cards):
    assert_is_no_slower(*(revise(job, {"hardware.gpu": card}) for card in cards))


@given(jobs())
def test_what_has_no_measured_runs_is_far(job):
    if job.model.family == "t5" or job.training.objective == "dpo":
        assert predict_many([job])[0].support == "far"


BASE = {
    "model": "mixtral-8x7b",
    "framework": "megatron",
    "hardware.gpu": "H100",
    "hardware.gpus": 64,
    "training.seq_len": 4096,
    "training.micro_batch": 2,
    "training.global_batch": 512,
    "parallel.tp": 2,
    "parallel.pp": 4,
}


@pytest.mark.parametrize(
    "change",
    [
        {"parallel.tp": 4},
        {"parallel.pp": 8},
        {"parallel.cp": 2},
        {"parallel.ep": 4},
        {"parallel.sp": True},
        {"parallel.zero": 1},
        {"parallel.chunks": 2},
        {"training.recompute": "full"},
        {"training.attention": "eager"},
        {"training.precision": "fp32"},
        {"training.precision": "fp8"},
        {"training.optimizer": "adamw-8bit"},
        {"training.method": "lora"},
        {"training.method": "qlora"},
        {"training.objective": "dpo"},
        {"training.offload": ["optimizer"]},
        {"training.optimizer": "muon"},
        {"training.optimizer": "adamw-4bit"},
        {"training.precision": "mxfp8"},
        {"training.precision": "nvfp4"},
        {"training.quantization": "mxfp4"},
        {"training.frozen_layers": 16},
        {"training.recompute_modules": ["activation"]},
        {"parallel.schedule": "dualpipe"},
        {"parallel.stage_layers": [6, 9, 9, 8]},
    ],
    ids=str,
)
def test_a_field_has_its_effect_on_memory_and_time(change):
    before, after = predict_many([BASE, resolve(BASE | change)])
    assert after.memory.allocated_gib.value != before.memory.allocated_gib.value
    assert after.throughput.step_time_s.value != before.throughput.step_time_s.value


@pytest.mark.parametrize(("host_gib", "verdict"), [(2000, "fits"), (32, "oom")])
def test_offloading_must_fit_the_host(host_gib, verdict):
    job = {
        "model": "llama-3.1-8b",
        "hardware": {"gpu": "H100", "host_memory_gib": host_gib},
        "training": {"seq_len": 512, "offload": ["optimizer", "params"], "recompute": "full"},
        "parallel": {"zero": 3},
    }
    assert predict_many([job])[0].verdict == verdict
