import math

import pytest
from perfmodel_collectors.order import read_order

from perfmodel.launch.orders import order_of
from perfmodel.launch.support import support_table
from perfmodel.physics.parameters import count_parameters, job_weights
from perfmodel.spec.models import architecture_fields
from tests.collectors.jobs import GPT, LLAMA, tiny

BACKENDS = ["pytorch", "transformers"]
# Large enough for the weights, or the activations, to be most of memory.
DEEP = {**LLAMA, "layers": 12, "hidden": 64, "ffn": 256}
LONG = {"seq_len": 128, "micro_batch": 4}


def model_of(architecture):
    fields = architecture_fields(architecture)
    shape = {**LLAMA, "layers": 2, **fields}
    if fields["family"] != "llama":
        del shape["kv_heads"]
    if fields["family"] in ("vit", "swin"):
        shape |= {"vocab": 0, "image_size": 32, "patch_size": 4, "classes": 10}
    if architecture == "swin":
        shape |= {"depths": [1, 1], "window": 4}
    if "moe" in architecture or architecture == "mixtral":
        shape |= {"experts": 4, "experts_per_token": 2, "expert_ffn": 16}
        shape |= {"shared_expert_ffn": 32} if architecture == "qwen2_moe" else {}
    return shape


def built(job):
    from perfmodel_collectors import hf_model, plain_model

    backend = hf_model if job.framework == "transformers" else plain_model
    return backend.build(read_order(order_of(job)).job)


# test_methods.py has the hybrids.
ATTENDING = [
    name for name, own in support_table()["architectures"].items() if "model.mixer" not in own
]


@pytest.mark.parametrize("architecture", ATTENDING)
def test_every_architecture_has_the_job_s_parameters_and_trains(measured, architecture):
    job = tiny("transformers", model_of(architecture), attention="eager", recompute="full")
    count = sum(parameter.numel() for parameter in built(job).parameters())
    # At this width a norm's vector is a visible share.
    assert count == pytest.approx(count_parameters(job.model, job.training.objective), rel=3e-3)
    run = measured(job)
    assert run.metadata["backend"] == "transformers"
    assert run.metadata["losses"][0] == pytest.approx(math.log(job.model.vocab or 10), rel=0.1)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "phi3", "gpt2", "gpt_neox", "opt"])
def test_the_plain_model_has_the_job_s_parameters(architecture):
    job = tiny(model=model_of(architecture))
    assert sum(each.numel() for each in built(job).parameters()) == count_parameters(job.model)


@pytest.mark.parametrize("targets", ["qv", "all-linear", ["o", "up"]], ids=str)
@pytest.mark.parametrize(
    ("framework", "architecture"),
    [("pytorch", name) for name in ("llama", "phi3", "gpt2")]
    + [
        ("transformers", name)
        for name in ("llama", "phi3", "gpt2", "gpt_neox", "opt", "bert", "t5")
    ],
)
def test_lora_trains_the_adapters_that_were_asked_for(framework, architecture, targets):
    job = tiny(
        framework, model_of(architecture), lora_rank=4, lora_targets=targets, attention="eager"
    )
    trained = sum(each.numel() for each in built(job).parameters() if each.requires_grad)
    assert trained == job_weights(job).adapters


@pytest.mark.parametrize("framework", BACKENDS)
@pytest.mark.parametrize(
    ("training", "bytes_per_parameter"),
    [
        ({"precision": "fp32"}, 16),
        ({"precision": "bf16-amp"}, 16),
        ({"precision": "fp16-amp"}, 16),
        ({"precision": "bf16-master"}, 18),
        ({"precision": "fp16-master"}, 18),
        ({"precision": "bf16-pure"}, 8),
        ({"precision": "fp16-pure"}, 8),
        ({"optimizer": "adafactor"}, 8),
        ({"optimizer_impl": "foreach"}, 20),
        ({"method": "lora", "lora_rank": 1, "recompute": "full"}, 4),
    ],
    ids=str,
)
def test_memory_is_that_of_the_precision_and_the_optimizer(
    measured, framework, training, bytes_per_parameter
):
    job = tiny(framework, DEEP, **{"seq_len": 2, "micro_batch": 1, **training})
    held = measured(job).measured.allocated_gib * 2**30 / count_parameters(job.model)
    assert bytes_per_parameter <= held < bytes_per_parameter + 1


def test_fp8_trains_as_bf16_does_but_for_rounding(measured):
    model = {**LLAMA, "hidden": 64}
    narrow, wide = (
        measured(
            tiny(model=model, precision=precision, optimizer="sgd", loss="chunked", grad_accum=1)
        ).metadata["losses"]
        for precision in ("fp8", "bf16-master")
    )
    assert narrow != wide
    assert narrow == pytest.approx(wide, rel=0.01)


@pytest.mark.parametrize(
    ("framework", "saving"),
    [
        ("transformers", {"recompute": "full"}),
        ("transformers", {"attention": "sdpa"}),
        ("pytorch", {"attention": "sdpa"}),
        ("pytorch", {"recompute": "full"}),
        ("pytorch", {"recompute": "full", "recompute_fraction": 0.5}),
        ("pytorch", {"recompute": "selective"}),
        ("pytorch", {"loss": "chunked"}),
    ],
    ids=str,
)
def test_what_saves_memory_leaves_the_loss_alone(measured, framework, saving):
    model, usual = {**LLAMA, "vocab": 1000}, {"attention": "eager", "optimizer": "sgd", **LONG}
    before = measured(tiny(framework, model, **usual))
    after = measured(tiny(framework, model, **usual | saving))
    assert after.measured.allocated_gib < 0.9 * before.measured.allocated_gib
    assert after.metadata["losses"] == pytest.approx(before.metadata["losses"], abs=1e-5)


def test_a_classifier_has_no_language_head(measured):
    model = {**GPT, "family": "bert", "classes": 3}
    run = measured(tiny("transformers", model, objective="classification", method="lora"))
    assert run.metadata["losses"][0] == pytest.approx(math.log(3), rel=0.2)
    assert {"torch", "transformers", "peft"} <= run.metadata["versions"].keys()
