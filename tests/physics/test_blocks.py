"""The contract that every file in `physics/blocks/` keeps, under every kind of choice."""

import math
import pkgutil

import pytest
from msgspec.structs import asdict, replace

from perfmodel.physics import blocks
from perfmodel.physics.choices import Batch, choices_of, frozen_choices
from perfmodel.physics.operators.operator import weights_of
from perfmodel.spec.resolve import resolve

NAMES = [module.name for module in pkgutil.iter_modules(blocks.__path__)]
# A model that has the sizes of every block.
EVERYTHING = {
    **{"layers": 2, "hidden": 512, "heads": 8, "kv_heads": 4, "ffn": 1024, "vocab": 4096},
    **{"experts": 8, "shared_expert_ffn": 256, "layer_embedding_width": 64},
    **{"kv_lora_rank": 128, "q_lora_rank": 128, "rope_head_dim": 32},
    **{"image_size": 64, "patch_size": 16, "pattern": "M*"},
    "mixer": {"kind": "mamba2", "width": 1024, "heads": 16, "groups": 4, "state": 64, "rank": 32},
    "vision": {"layers": 2, "hidden": 256, "heads": 4, "merge": 4},
}
SETTINGS = [
    {},
    {"training.precision": "fp32", "training.attention": "eager"},
    {"training.method": "lora", "training.lora_dropout": 0.1},
    {"training.method": "qlora", "training.mixer_kernels": True},
    {"framework": "unsloth", "training.method": "qlora"},
    {"framework": "megatron", "training.precision": "fp8", "parallel.sp": True},
    {"framework": "torchtitan", "training.compile": True, "parallel.cp": 2, "parallel.ep": 2},
    {"hardware.gpu": "cpu", "training.grouped_experts": False},
]


def job_of(settings):
    fields = {"model": EVERYTHING, "hardware.gpu": "H100", "hardware.gpus": 4}
    return resolve({**fields, "training.seq_len": 256, **settings})


def operators(name, job, **changes):
    choices = replace(choices_of(job, Batch()), **changes)
    return blocks.block_operators(name, job.model, choices)


def numbers(operator):
    parts = (operator, operator.weights, operator.forward_work, operator.backward_work)
    values = [value for part in parts for value in asdict(part).values()]
    return [value for value in values if isinstance(value, int | float)]


every_block = pytest.mark.parametrize("name", NAMES)
every_setting = pytest.mark.parametrize("job", [*map(job_of, SETTINGS)], ids=[*map(str, SETTINGS)])


@every_block
@every_setting
def test_every_figure_is_a_size_and_no_part_exceeds_its_whole(name, job):
    found = operators(name, job)
    assert weights_of(found).total > 0
    for operator in found:
        assert all(0 <= number < math.inf for number in numbers(operator))
        parts = (operator.for_input, *(size for _, size in operator.freed))
        assert max(parts) <= operator.saved * (1 + 1e-9)
        work = operator.forward_work
        assert operator.useful_flops <= (work.flops + work.narrow_flops) * (1 + 1e-9)


@every_block
@every_setting
def test_no_choice_changes_how_many_parameters_the_model_has(name, job):
    unsplit = {"tp": 1, "sp": 1, "ep": 1, "etp": 1, "vocab_multiple": 1}
    own, plain = (weights_of(operators(name, each, **unsplit)) for each in (job, job_of({})))
    assert own.total - own.adapters == pytest.approx(plain.total)


@every_block
def test_a_frozen_block_learns_nothing_and_does_less(name):
    job = job_of({})
    frozen = replace(frozen_choices(choices_of(job, Batch())), trains_ends=False)
    idle, trained = blocks.block_operators(name, job.model, frozen), operators(name, job)
    assert weights_of(idle).learned == 0 == sum(operator.gradients for operator in idle)
    assert weights_of(trained).learned == weights_of(trained).total
    for cost in (lambda op: op.saved, lambda op: op.backward_work.flops):
        assert sum(map(cost, idle)) <= sum(map(cost, trained))


@every_block
def test_two_ranks_hold_and_compute_at_least_half_each_and_never_more(name):
    job = job_of({"framework": "megatron"})
    whole, half = operators(name, job), operators(name, job, tp=2, sp=2, etp=2)
    for cost in (lambda op: op.weights.total, lambda op: op.forward_work.flops):
        alone, split = sum(map(cost, whole)), sum(map(cost, half))
        assert alone / 2 * (1 - 1e-9) <= split <= alone
