import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmodel.physics.choices import Batch, choices_of
from perfmodel.physics.stacks import stacks_of
from perfmodel.physics.stages import split_layers, stage_layers, stage_orders
from perfmodel.spec.resolve import resolve


def job_of(model, framework="megatron", **parallel):
    return resolve(
        {
            "model": model,
            "framework": framework,
            "hardware": {"gpu": "H100", "gpus": parallel["pp"]},
            "training": {"seq_len": 128, "micro_batch": 1, "grad_accum": 8},
            "parallel": parallel,
        }
    )


@pytest.mark.parametrize(
    ("model", "parallel", "layers"),
    [
        ("llama-3-8b", {"pp": 4}, (8, 8, 8, 8)),
        ("llama-3-8b", {"pp": 3}, (11, 11, 10)),
        ("deepseek-v3", {"pp": 4, "last_stage_layers": 13}, (16, 16, 16, 13)),
        ("llama-3-8b", {"pp": 4, "first_stage_layers": 7, "last_stage_layers": 5}, (7, 10, 10, 5)),
        ("llama-3-8b", {"pp": 2, "chunks": 2, "stage_layers": [7, 9, 10, 6]}, (17, 15)),
        ("t5-small", {"pp": 2}, (6, 6)),
    ],
)
def test_layers_are_spread_over_the_stages(model, parallel, layers):
    assert stage_layers(job_of(model, **parallel)) == layers


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        ("llama-3.2-1b", (16,)),
        ("llama-3.2-1b", (5, 5, 5, 1)),
        ("llama-2-7b", (17, 15)),
        ("llama-3.2-1b", (3, 2, 3, 2, 3, 2, 0, 1)),
    ],
)
def test_nanotron_counts_the_head_when_it_balances_stages(model, layers):
    assert stage_layers(job_of(model, "nanotron", pp=len(layers))) == layers


def stage_kinds(job):
    """How many layers of each of two kinds every stage holds."""
    held = stage_orders(job, stacks_of(job.model, choices_of(job, Batch())))
    return tuple((layers.count(0), layers.count(1)) for layers in held)


def test_leading_dense_layers_go_to_the_first_chunks():
    assert stage_kinds(job_of("deepseek-v3", pp=2)) == ((3, 28), (0, 30))
    shape = {"name": "mixtral-8x7b", "dense_layers": 12}
    assert stage_kinds(job_of(shape, pp=2, chunks=2)) == ((8, 8), (4, 12))


def test_listed_chunks_go_to_the_ranks_in_turn():
    job = job_of("deepseek-v3", pp=2, chunks=2, stage_layers=[1, 20, 20, 20])
    assert stage_kinds(job) == ((1, 20), (2, 38))


def test_under_dualpipe_a_rank_also_holds_the_opposite_stage():
    job = job_of("deepseek-v3", pp=4, schedule="dualpipe")
    assert stage_kinds(job) == ((3, 28), (0, 30), (0, 30), (3, 28))


def test_interleaved_dense_layers_are_on_every_stage():
    assert (
        stage_kinds(job_of({"name": "llama-4-maverick", "sliding_window": 0}, pp=4))
        == ((6, 6),) * 4
    )


ENDS = st.none() | st.integers(0, 40)


@given(st.integers(1, 130), st.integers(1, 16), ENDS, ENDS)
def test_no_layer_is_lost(layers, stages, first, last):
    split = split_layers(layers, stages, first, last)
    assert (sum(split), len(split)) == (layers, stages)
    assert min(split) >= 0
