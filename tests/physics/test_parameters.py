"""Counts are held to transformers' own in readers/test_hf_config_against_transformers.py."""

import pytest

from perfmodel.physics.choices import Batch, choices_of
from perfmodel.physics.parameters import job_weights
from perfmodel.physics.stacks import stacks_of
from perfmodel.spec.resolve import resolve


def job_of(name, **training):
    training = {"seq_len": 128, "micro_batch": 1, **training}
    return resolve({"model": name, "hardware": {"gpu": "H100"}, "training": training})


def layers_of(name):
    job = job_of(name)
    stacks = stacks_of(job.model, choices_of(job, Batch()))
    return [stacks.kinds[kind] for kind in stacks.order]


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [("mixtral-8x7b", 46.7, 12.9), ("qwen3-235b-a22b", 235, 22), ("deepseek-v3", 671, 37)],
)
def test_mixtures_have_their_published_sizes(name, total, active):
    weights = job_weights(job_of(name))
    assert weights.total == pytest.approx(total * 1e9, rel=0.001)
    assert weights.total - weights.idle == pytest.approx(active * 1e9, rel=0.02)


def test_text_does_not_meet_a_vision_tower():
    weights = job_weights(job_of("gemma-3-4b"))
    assert weights.total == pytest.approx(4.30e9, rel=0.002)
    assert weights.total - weights.idle == pytest.approx(3.88e9, rel=0.002)


def test_layers_come_in_order():
    assert [each.blocks[-1] for each in layers_of("deepseek-v3")] == ["mlp"] * 3 + ["experts"] * 58
    assert [len(each.blocks) for each in layers_of("t5-small")] == [2] * 6 + [3] * 6
    widths = [each.model.hidden for each in layers_of("swin-tiny")]
    assert widths == [96] * 2 + [192] * 2 + [384] * 6 + [768] * 2
    assert [each.model.sliding_window for each in layers_of("gemma-2-2b")] == [4096, 0] * 13


def test_adapters_on_the_mlp_cover_every_expert():
    job = job_of("mixtral-8x7b", lora_rank=4, lora_targets=["up"], grouped_experts=False)
    assert job_weights(job).adapters == 32 * 8 * 4 * (4096 + 14336)
