import ast
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from perfmodel_collectors.order import SECTIONS, Refused, read_order

from perfmodel.launch.orders import order_of
from perfmodel.launch.support import (
    stand_in,
    support_table,
    table_refusal,
    worker_folder,
    worker_refusal,
)
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.job import JOB_VERSION
from perfmodel.spec.models import model_names
from perfmodel.spec.resolve import resolve
from perfmodel.spec.revision import revise
from tests.collectors.jobs import tiny

REFUSED = {
    "framework": "megatron",
    "parallel.cp": 2,
    "parallel.engine": "deepspeed",
    "parallel.tp_overlap": True,
    "parallel.schedule": "zero-bubble",
    "training.precision": "fp4",
    "training.optimizer": "adamw-8bit",
    "training.objective": "dpo",
    "training.loss": "fused",
    "training.offload": ["activations"],
    "training.attention": "flash",
    "training.mean_seq_len": 8.0,
    "training.fused_kernels": True,
    "model.logit_softcap": True,
    "model.sliding_window": 4,
}
CHANGES = [
    *REFUSED.items(),
    *[("parallel.zero", stage) for stage in range(4)],
    *[(f"parallel.{name}", 2) for name in ("tp", "pp", "chunks")],
    *[("framework", "transformers"), ("parallel.engine", "fsdp2"), ("parallel.sp", True)],
    *[("training.method", "lora"), ("training.method", "qlora"), ("training.compile", True)],
    *[("training.lora_targets", ["head"]), ("training.precision", "fp8")],
    *[("training.images", 1), ("training.images", 2), ("training.mixer_kernels", True)],
    *[("training.eval_batch", 8), ("training.optimizer", "muon"), ("model.vision.merge", 1)],
    *[("training.recompute", "selective"), ("training.seq_len", 4097), ("hardware.gpu", "cpu")],
]


def workers_own_refusal(job):
    try:
        read_order(job.to_dict())
    except Refused as refusal:
        return str(refusal)
    return None


def test_the_worker_takes_every_field_of_job_and_knows_its_default():
    job, table = tiny(), support_table()
    whole, defaults = job.to_dict(), {"version": JOB_VERSION}
    for section in SECTIONS:
        record = getattr(job, section)
        whole[section] = msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(record)))
        for field in msgspec.structs.fields(record):
            if not field.required:
                defaults[f"{section}.{field.name}"] = [] if field.default == () else field.default
    # A new field of Job goes into support.json: under "fixed" until the worker honours it.
    assert table["optional"] | table["fixed"] == defaults
    assert read_order(whole).job == read_order(job.to_dict()).job
    assert table["job_version"] == JOB_VERSION


@pytest.mark.parametrize(("name", "value"), REFUSED.items())
def test_what_cannot_be_honoured_is_refused_by_name(name, value):
    job = revise(tiny(hardware={"gpus": 2}, grad_accum=2), {name: value})
    assert workers_own_refusal(job).startswith(f"{name} is ")
    assert worker_refusal(job) == workers_own_refusal(job)


@settings(max_examples=400)
@given(
    st.sampled_from(model_names()),
    st.sampled_from(["pytorch", "transformers"]),
    st.lists(st.sampled_from(CHANGES), max_size=3),
)
def test_the_launcher_refuses_what_the_worker_does_and_nothing_else(model, framework, changes):
    fields = {"model": model, "framework": framework, "hardware.gpu": "H100", "hardware.gpus": 8}
    try:
        job = resolve(
            {**fields, "training.seq_len": 256, "training.grad_accum": 2, **dict(changes)}
        )
    except InvalidJob:
        return
    assert (table_refusal(job) is None) == (workers_own_refusal(job) is None)
    if other := stand_in(job):
        assert workers_own_refusal(other) is None
        assert (other.hardware, other.model.hidden) == (job.hardware, job.model.hidden)


def test_a_megatron_job_has_a_stand_in_of_the_same_layout():
    job = tiny("megatron", parallel={"tp": 2, "pp": 2, "engine": "megatron"}, grad_accum=4)
    other = stand_in(job)
    assert (other.framework, other.parallel.tp, other.parallel.pp) == ("pytorch", 2, 2)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda order: order["job"]["training"].update(sparsity=0.5), "'training.sparsity'"),
        (lambda order: order["job"].update(data={"path": "x"}), "'data'"),
        (lambda order: order.update(priority=1), "'priority'"),
        (lambda order: order["settled"].update({"training.loss": 1}), "'training.loss'"),
        (lambda order: order.update(version=2), "order's version is 2"),
        (lambda order: order["job"].update(version=2), "job's version is 2"),
        (lambda order: order["job"].update(model="gpt2"), "model is not resolved"),
        (lambda order: order["job"]["model"].pop("ffn"), "model.ffn is missing"),
        (lambda order: order["job"]["model"].update(ffn="64"), "model.ffn is '64'"),
        (lambda order: order["job"]["hardware"].update(memory_gib="8"), "memory_gib is '8'"),
        (lambda order: order["job"]["training"].update(seq_len=-1), "seq_len is -1"),
        (lambda order: order["job"]["training"].update(micro_batch=3), "global_batch is 2"),
    ],
)
def test_a_bad_order_is_refused_by_name(spoil, words):
    order = order_of(tiny())
    spoil(order)
    with pytest.raises(Refused, match=words):
        read_order(order)


def test_the_framework_s_habits_reach_the_worker_but_not_the_label():
    job = tiny("transformers", hardware={"gpu": "H100"}, precision="bf16-pure", method="lora")
    order = read_order(order_of(job))
    assert (order.job.training.autocast, order.job.training.adapter_dtype) == (True, "fp32")
    assert order.written == job.to_dict()


def test_the_worker_imports_torch_and_the_standard_library_only():
    for path in worker_folder().glob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 10))
        names = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        names |= {
            alias.name
            for node in ast.walk(tree)
            if isinstance(node, ast.Import)
            for alias in node.names
        }
        allowed = {"torch", "perfmodel_collectors", *sys.stdlib_module_names}
        if path.name in ("hf_model.py", "hf_adapters.py", "step.py"):
            allowed |= {"transformers", "peft"}
        assert {name.partition(".")[0] for name in names} <= allowed, path.name


def test_lora_that_upcasts_nothing_is_run_as_it_is():
    """axolotl and LLaMA-Factory say so of every job."""
    assert worker_refusal(tiny(method="lora", upcast_frozen=False)) is None
    assert "upcast_frozen" in worker_refusal(tiny(method="lora", upcast_frozen=True))
