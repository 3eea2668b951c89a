import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given

import perfmodel
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import FIELDS, flatten
from perfmodel.spec.resolve import resolve, resolve_fields
from perfmodel.spec.revision import revise
from perfmodel.spec.schema import job_schema
from tests.jobs import jobs

ROOT = Path(__file__).parents[2]
BASE = {
    "model": "llama-3.1-8b",
    "hardware.gpu": "H100",
    "hardware.gpus": 8,
    "training.seq_len": 4096,
}


def job(**fields):
    return resolve(BASE | {name.replace("__", "."): value for name, value in fields.items()})


@pytest.mark.parametrize("written", [4096, 4096.0, "4096", " 4,096 ", "4k", "4K", "4_096", "4 096"])
def test_a_length_reads_as_meant(written):
    assert job(training__seq_len=written).training.seq_len == 4096


@pytest.mark.parametrize(
    ("field", "written", "meant"),
    [
        ("training.recompute", True, "full"),
        ("training.recompute", "Yes", "full"),
        ("training.recompute", False, "none"),
        ("training.compile", "YES", True),
        ("training.precision", "BF16_Pure", "bf16-pure"),
        ("training.optimizer", "AdamW_8bit", "adamw-8bit"),
        ("training.attention", "flash_attention_2", "flash"),
        ("training.offload", "params, Optimizer", ("optimizer", "params")),
        ("training.offload", "none", ()),
        ("training.lora_targets", ["v_proj", "q_proj"], ("q", "v")),
        ("training.lora_targets", ["c_attn"], ("q", "k", "v")),
        ("hardware.memory_gib", "79,5", 79.5),
        ("hardware.memory_gib", "40GB", 40.0),
    ],
)
def test_other_spellings_read_as_meant(field, written, meant):
    section, key = field.split(".")
    assert getattr(getattr(resolve(BASE | {field: written}), section), key) == meant


@pytest.mark.parametrize(
    ("fields", "precision", "engine"),
    [
        ({}, "bf16-amp", "ddp"),
        ({"hardware.gpu": "V100-32GB"}, "fp16-amp", "ddp"),
        ({"training.method": "lora"}, "bf16-pure", "ddp"),
        ({"training.load_dtype": "bf16"}, "bf16-pure", "ddp"),
        ({"training.load_dtype": "bf16", "parallel.engine": "fsdp1"}, "bf16-amp", "fsdp1"),
        ({"parallel.zero": 2}, "bf16-master", "deepspeed"),
        ({"parallel.zero": 3, "training.precision": "bf16-amp"}, "bf16-amp", "fsdp1"),
        ({"framework": "torchtitan"}, "bf16-amp", "fsdp2"),
        ({"framework": "torchtune"}, "bf16-pure", "fsdp2"),
        ({"framework": "Megatron-LM", "training.precision": "fp16"}, "fp16-master", "megatron"),
    ],
)
def test_plain_16_bit_and_the_engine_follow_the_stack(fields, precision, engine):
    resolved = resolve(BASE | fields)
    assert (resolved.training.precision, resolved.parallel.engine) == (precision, engine)


def test_defaults_are_listed_and_given_values_are_not():
    assumptions = resolve_fields(flatten(BASE | {"training.micro_batch": 2})).assumptions
    assert {"training.optimizer: adamw", "parallel.zero: 0", "hardware.nodes: 1"} <= {*assumptions}
    assert not [line for line in assumptions if "micro_batch" in line]


def test_an_unknown_framework_is_other_with_a_warning():
    resolved = resolve_fields(flatten(BASE | {"framework": "jax"}))
    assert resolved.job.framework == "other"
    assert "'jax'" in resolved.warnings[0]


def test_a_gpu_can_be_described():
    card = {"name": "Z1", "memory_gib": 64, "tflops": 300, "bandwidth_gbs": 2000}
    assert perfmodel.predict(BASE | {"hardware.gpu": card}).memory.capacity_gib == 64


def test_uneven_stages_and_few_micro_batches_are_valid():
    parallel = job(hardware__gpus=6, parallel__pp=3).parallel
    assert (parallel.dp, parallel.pp) == (2, 3)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"parallel.tp": 3}, "parallel.tp is 3, but the model's 32 heads .* Try 1, 2, 4 or 8"),
        ({"parallel.pp": 3}, "parallel.pp is 3.* Try 1, 2, 4 or 8"),
        ({"parallel.dp": 3}, "parallel.dp is 3.* Write 8"),
        ({"parallel.ep": 2}, "no experts"),
        ({"hardware.nodes": 3}, "hardware.nodes is 3"),
        ({"training.global_batch": 12}, "Try 8 or 16"),
        ({"training.global_batch": 16, "training.grad_accum": 4}, "Leave out"),
        ({"training.micro_batch": 0}, "training.micro_batch is 0: write a number from 1"),
        ({"training.micro_batch": -2}, "from 1"),
        ({"training.micro_batch": 1.5}, "whole number"),
        ({"training.micro_batch": True}, "write a number"),
        ({"training.seq_len": 10**400}, "a huge number"),
        ({"hardware.memory_gib": float("nan")}, "finite"),
        ({"training.seq_length": 1}, "Did you mean training.seq_len"),
        ({"micro_batch": 1}, "Did you mean training.micro_batch"),
        ({"training.optimizer": "lion"}, "write adafactor, adamw, "),
        ({"hardware.gpu": "H1000"}, "H100"),
        ({"model": "lama-3.1-8b"}, "Did you mean llama-3.1-8b"),
        ({"training.seq_len": None}, "training.seq_len is missing"),
        ({"parallel": 3}, "write a mapping"),
        ({"version": 2}, "Upgrade"),
    ],
)
def test_a_bad_job_is_refused_with_the_field_and_the_fix(fields, words):
    with pytest.raises(InvalidJob, match=words):
        resolve(BASE | fields)


@pytest.mark.parametrize("value", [[], [[1]], {"a": 1}, "?", -1, 0, 1e308, True, b"x", "\x1b"])
def test_no_value_in_any_field_is_a_fault_of_ours(value):
    for name in FIELDS:
        try:
            answer = perfmodel.predict(BASE | {name: value})
        except InvalidJob:
            continue
        assert answer.memory.allocated_gib.value > 0


@given(jobs())
def test_a_resolved_job_is_a_valid_job_file_for_itself(resolved):
    assert resolve(resolved.to_dict()) == resolved
    assert revise(resolved, {}) == resolved
    VALIDATOR.validate(resolved.to_dict())


def test_a_revision_keeps_the_global_batch():
    revised = revise(job(training__global_batch=64), {"parallel.tp": 2, "training.micro_batch": 2})
    assert (revised.parallel.dp, revised.training.grad_accum) == (4, 8)


def test_a_revision_derives_again_what_only_followed():
    revised = revise(job(), {"parallel.zero": 3})
    assert revised == job(parallel__zero=3)


SCHEMA = json.loads((ROOT / "perfmodel" / "job.schema.json").read_text())
VALIDATOR = jsonschema.validators.validator_for(SCHEMA)(SCHEMA)


def test_the_shipped_schema_is_current():
    assert json.loads(json.dumps(job_schema())) == SCHEMA, "run `make schema`"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"training": {"seq_length": 1}}, SCHEMA)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda p: p.name)
def test_each_example_job_is_valid_and_answered(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)
    assert perfmodel.predict(path).throughput.tokens_per_s.value > 0


def test_the_manual_names_every_field():
    page = (ROOT / "docs" / "job-file.md").read_text()
    assert [name for name in FIELDS if f"`{name.rpartition('.')[2]}`" not in page] == []


SHAPE = {"layers": 12, "hidden": 96, "heads": 3, "ffn": 384, "vocab": 1000}


@pytest.mark.parametrize("family", ["llama", "gpt", "bert", "t5", "vit", "swin"])
def test_the_common_sizes_describe_a_model_of_any_family(family):
    answer = perfmodel.predict(BASE | {"model": SHAPE | {"family": family}})
    assert (answer.job.model.family, answer.job.model.layers) == (family, 12)


@pytest.mark.parametrize(
    ("layers", "depths"), [(12, (2, 2, 6, 2)), (24, (2, 2, 18, 2)), (5, (1, 1, 2, 1)), (2, (1, 1))]
)
def test_a_swins_layers_are_spread_as_the_published_ones_are(layers, depths):
    assert job(model=SHAPE | {"family": "swin", "layers": layers}).model.depths == depths


@pytest.mark.parametrize(
    ("model", "seq_len", "pixels"),
    [
        ({"family": "vit"}, 577, 384),
        ({"family": "vit"}, 196, 224),
        ({"family": "vit", "patch_size": 14}, 257, 224),
        ({"family": "vit", "image_size": 224}, 577, 224),
        ({"family": "swin"}, 9216, 384),
        ({"family": "swin"}, 49, 224),  # a window's tokens, which no image of four stages has
    ],
)
def test_a_length_gives_the_size_of_the_images(model, seq_len, pixels):
    assert job(model=SHAPE | model, training__seq_len=seq_len).model.image_size == pixels


@pytest.mark.parametrize(
    ("framework", "offload", "zero"),
    [
        ("transformers", ["activations"], 0),
        ("transformers", ["optimizer"], 2),
        ("transformers", ["optimizer", "params"], 3),
        ("pytorch", ["optimizer"], 0),
        ("pytorch", ["params"], 3),
    ],
)
def test_offloading_brings_the_stage_that_it_needs(framework, offload, zero):
    resolved = resolve_fields(flatten(BASE | {"framework": framework, "training.offload": offload}))
    assert (resolved.job.parallel.zero, resolved.warnings) == (zero, ())


def test_a_stage_too_low_to_offload_is_warned_of():
    fields = flatten(BASE | {"training.offload": ["params"], "parallel.zero": 2})
    assert "needs stage 3" in resolve_fields(fields).warnings[0]


def test_the_tensor_sizes_to_try_divide_the_gpus_too():
    with pytest.raises(InvalidJob, match=r"Try 1, 2 or 4\."):
        job(model="gpt2", parallel__tp=8)
