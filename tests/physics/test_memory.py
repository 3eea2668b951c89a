"""The memory prior against figures that can be worked out by hand, and each field's effect."""

import pytest

from perfmodel.physics.memory import estimate_memory, fullest_moment, peak_bytes
from perfmodel.physics.parameters import count_parameters
from perfmodel.spec.resolve import resolve

GIB = 1 << 30
BASE = {
    "model": "llama-3.1-8b",
    "hardware.gpu": "H100",
    "hardware.gpus": 8,
    "training.seq_len": 8192,
}
WEIGHTS = count_parameters(resolve(BASE).model)
LOGITS = 8192 * 128256
HIDDEN_STATE = 8192 * 4096 * 2

SHORT = {"training.seq_len": 16}
LORA = {"training.method": "lora"}
CHECKPOINTED = {"training.recompute": "full"}
DPO = LORA | {"training.objective": "dpo"}
MEGATRON = {"framework": "megatron"}
TITAN = {"framework": "torchtitan"}
COMPILED = {"training.compile": True}
PIPELINE = MEGATRON | {"parallel.pp": 4, "training.grad_accum": 16}
FSDP = {"parallel.engine": "fsdp2"}
ZERO_2 = {"parallel.zero": 2}
ZERO_3 = {"parallel.zero": 3}
MIXTRAL = {"model": "mixtral-8x7b"}
IMAGES = {"training.seq_len": None, "training.micro_batch": 64}


def estimate(*changes, rank="fullest"):
    fields = dict(BASE)
    for change in changes:
        fields |= change
    return estimate_memory(resolve(fields), rank)


def terms(*changes):
    moment = fullest_moment(estimate(*changes))
    return moment.state | moment.batch


@pytest.mark.parametrize(
    ("fields", "bytes_a_weight"),
    [
        # Weights, gradients, DDP's buckets, two moments, and foreach's roots.
        ({"training.precision": "bf16-amp"}, 4 + 4 + 4 + 8 + 4),
        ({"training.precision": "bf16-pure", "hardware.gpus": 1}, 2 + 2 + 4 + 2),
        (FSDP | {"training.optimizer_impl": "fused", "hardware.gpus": 2}, 16 / 2),
        (MEGATRON, 18),
        (MEGATRON | {"parallel.zero": 1}, 6 + 12 / 8),
        (ZERO_2, 2 + (12 + 4 + 4) / 8),
    ],
)
def test_a_short_batch_needs_the_bytes_a_weight_of_its_engine(fields, bytes_a_weight):
    assert peak_bytes(estimate(SHORT, fields)) / WEIGHTS == pytest.approx(bytes_a_weight, rel=0.12)


@pytest.mark.parametrize(
    ("fields", "bytes_a_logit"),
    [
        ({}, 12),
        ({"framework": "torchtune"}, 2 + 4 + 4 / 8),
        ({"framework": "litgpt"}, 4 + 2 + 4),
        ({"training.compile": True}, 4),
    ],
)
def test_the_loss_holds_the_copies_of_the_logits_that_its_framework_makes(fields, bytes_a_logit):
    moments = estimate(LORA, CHECKPOINTED, fields).moments
    assert max(moment.batch.get("logits", 0) for moment in moments) == bytes_a_logit * LOGITS


def test_a_gpt_layer_saves_what_korthikanti_et_al_count():
    shape = {"family": "gpt", "hidden": 1024, "heads": 16, "ffn": 4096, "vocab": 50304}
    fields = MEGATRON | {"training.seq_len": 1024, "training.attention": "eager"}

    def saved(layers):
        moments = estimate(fields, {"model": shape | {"layers": layers}}).moments
        return max(moment.batch.get("activations", 0) for moment in moments)

    assert saved(5) - saved(4) == pytest.approx(1024 * (34 * 1024 + 5 * 16 * 1024), rel=0.01)


def test_stage_3_keeps_a_billion_weights_gathered():
    assert terms(ZERO_3)["gathered weights"] == 2 * 1e9


def test_the_peak_moves_from_the_optimizer_to_the_loss_as_the_batch_grows():
    assert fullest_moment(estimate(SHORT)).phase == "optimizer"
    assert fullest_moment(estimate({"training.micro_batch": 4})).phase == "loss"


def test_the_fullest_stage_is_the_first_unless_the_logits_outweigh_it():
    for fields, rank in (({}, "first"), (CHECKPOINTED | {"training.micro_batch": 4}, "last")):
        whole = peak_bytes(estimate(PIPELINE, fields))
        assert whole == peak_bytes(estimate(PIPELINE, fields, rank=rank))


def activations(*changes, rank="fullest"):
    moments = estimate(*changes, rank=rank).moments
    return max(moment.batch.get("activations", 0) for moment in moments)


def test_only_megatrons_own_schedule_frees_the_outputs_that_it_has_sent():
    def first_stage(engine):
        return activations(PIPELINE, CHECKPOINTED, {"parallel.engine": engine}, rank="first")

    assert first_stage("deepspeed") - first_stage("megatron") == 4 * HIDDEN_STATE


def test_torchs_pipeline_has_a_receive_buffer_for_every_micro_batch():
    few, many = (
        activations(PIPELINE, TITAN, {"training.grad_accum": count}, rank="first")
        for count in (16, 48)
    )
    assert many - few == 32 * HIDDEN_STATE


def test_sequence_parallelism_gathers_an_input_again_for_its_weights_gradient():
    def working(method):
        split = MEGATRON | {"parallel.tp": 8, "parallel.sp": True, "training.method": method}
        return max(moment.batch.get("working space", 0) for moment in estimate(split).moments)

    assert working("full") > 3 * HIDDEN_STATE  # it, its gradient, and the other matrix's


def test_a_compiler_does_not_keep_the_product_that_ends_a_layer():
    fields = TITAN | {"training.recompute": "selective"}
    saved = activations(fields, {"training.fused_kernels": True}) - activations(fields, COMPILED)
    assert saved == 32 * HIDDEN_STATE


def test_a_compiler_keeps_the_experts_outputs_which_fused_kernels_need_not():
    fields = TITAN | MIXTRAL
    kept = activations(fields, COMPILED) - activations(fields, {"training.fused_kernels": True})
    assert kept == 32 * 2 * 2 * HIDDEN_STATE  # of two experts, before and after they are reordered


@pytest.mark.parametrize(("attention", "is_eager"), [("flash", True), ("sdpa", False)])
def test_flash_attention_leaves_transformers_checkpoints_uncompiled(attention, is_eager):
    fields = LORA | CHECKPOINTED | {"training.attention": attention, "training.loss": "chunked"}
    assert (terms(fields, COMPILED) == terms(fields)) == is_eager


def test_a_compiled_head_pads_the_gradient_of_an_odd_vocabulary():
    fields = COMPILED | {"model": "gpt2", "training.seq_len": 1024, "training.micro_batch": 8}
    assert terms(fields)["logits"] == 3 * 2 * 8192 * 50257


NEEDS_LESS = [
    (SHORT, {"training.optimizer": "adamw-8bit"}),
    (SHORT, {"training.optimizer": "paged-adamw"}),
    (SHORT, {"training.optimizer": "adafactor"}),
    (SHORT, {"training.optimizer": "sgd"}),
    (SHORT, {"training.optimizer_impl": "fused"}),
    (SHORT | {"framework": "torchtune"}, {"training.optimizer_in_backward": True}),
    ({}, CHECKPOINTED),
    (
        CHECKPOINTED | {"training.recompute_fraction": 0.5} | LORA,
        {"training.recompute_fraction": 1},
    ),
    ({"framework": "torchtitan"}, {"training.recompute": "selective"}),
    ({"framework": "torchtune"}, {"training.recompute": "selective"}),
    (MEGATRON | {"training.attention": "eager"}, {"training.recompute": "selective"}),
    ({"training.attention": "eager"}, {"training.attention": "flash"}),
    ({}, LORA),
    (LORA, {"training.lora_targets": "qv"}),
    (LORA, {"training.lora_rank": 4}),
    (LORA, {"training.adapter_dtype": "bf16"}),
    (LORA | CHECKPOINTED, {"training.method": "qlora"}),
    ({"training.quantization": "int8"} | SHORT, {"training.quantization": "gptq4"}),
    (SHORT | {"framework": "torchtune", "training.method": "qlora"}, {"training.compile": True}),
    (LORA, {"training.loss": "chunked"}),
    (LORA, {"training.loss": "fused"}),
    (LORA, {"training.compile": True}),
    (LORA, {"training.fused_kernels": True}),
    (LORA, {"training.objective": "classification"}),
    (DPO | {"training.method": "full"}, {"training.reference_free": True}),
    (LORA, {"training.offload": ["activations"]}),
    (ZERO_2, {"training.offload": ["optimizer"]}),
    (ZERO_3, {"training.offload": ["params"]}),
    (FSDP, {"training.offload": ["params"]}),
    (MEGATRON, {"training.grad_dtype": "bf16"}),
    (MEGATRON | {"training.precision": "fp8"}, {"training.fp8_weights": True}),
    (MEGATRON, {"parallel.distributed_optimizer": True}),
    (MEGATRON, {"parallel.tp": 2}),
    (MEGATRON | {"parallel.tp": 2}, {"parallel.sp": True}),
    (MEGATRON, {"parallel.cp": 2}),
    (MEGATRON, {"parallel.pp": 2}),
    (MEGATRON | MIXTRAL, {"parallel.ep": 8}),
    (MEGATRON | MIXTRAL | {"parallel.tp": 2, "parallel.etp": 1}, {"parallel.etp": 2}),
    (PIPELINE, {"parallel.first_stage_layers": 5}),
    ({"parallel.zero": 1, "training.grad_accum": 2}, ZERO_2),
    (ZERO_2, ZERO_3),
    (ZERO_2 | LORA | CHECKPOINTED | {"training.loss": "chunked"}, {"parallel.bucket_mb": 25}),
    (ZERO_2 | LORA | CHECKPOINTED | {"training.loss": "chunked"}, {"parallel.overlap": False}),
    (FSDP | {"training.grad_accum": 2}, {"parallel.unsharded_accumulation": False}),
    ({"model": "t5-base", "training.seq_len": 2048}, {"training.target_len": 128}),
    (IMAGES | {"model": "vit-base"}, CHECKPOINTED),
    (IMAGES | {"model": "swin-tiny"}, CHECKPOINTED),
]
NEEDS_MORE = [
    ({"training.method": "qlora"}, {"training.upcast_frozen": True}),
    ({}, {"training.grad_accum": 2}),
    (LORA, {"training.lora_dropout": 0.1}),
    (LORA, {"training.train_embeddings": True}),
    (LORA, DPO),
    (LORA | CHECKPOINTED, {"training.eval_batch": 8}),
    (LORA | {"training.micro_batch": 2}, {"training.mean_seq_len": 1000}),  # a padding mask
    (LORA | MIXTRAL | {"training.grouped_experts": False}, {"training.grouped_experts": True}),
    (FSDP, {"parallel.shard_group": 2}),
    (FSDP | SHORT | {"training.optimizer": "sgd"}, {"parallel.reduce_dtype": "fp32"}),
    (PIPELINE, {"parallel.chunks": 2}),
    (PIPELINE, {"parallel.schedule": "gpipe"}),
    (MEGATRON | {"parallel.cp": 2}, {"parallel.cp_mode": "all-to-all"}),
    ({"hardware.gpus": 1, "training.precision": "fp16"}, {"hardware.gpu": "T4"}),  # no flash kernel
]


@pytest.mark.parametrize(("job", "change"), NEEDS_LESS, ids=str)
def test_a_change_that_saves_memory_does(job, change):
    assert peak_bytes(estimate(job, change)) < 0.999 * peak_bytes(estimate(job))


@pytest.mark.parametrize(("job", "change"), NEEDS_MORE, ids=str)
def test_a_change_that_costs_memory_does(job, change):
    assert peak_bytes(estimate(job, change)) > 1.001 * peak_bytes(estimate(job))


def test_the_host_holds_what_a_nodes_gpus_offload():
    assert estimate(ZERO_3).host_bytes == 0
    one_node = estimate(ZERO_3, {"training.offload": ["optimizer", "params"]}).host_bytes
    assert one_node / WEIGHTS == pytest.approx(2 + 12 + 2 + 4)  # with both kinds of gradient
    fields = {"training.offload": ["optimizer", "params"], "hardware.gpus": 16}
    assert estimate(ZERO_3, fields).host_bytes == pytest.approx(one_node / 2)
    inputs = estimate(LORA, CHECKPOINTED, {"training.offload": ["activations"]}).host_bytes
    assert inputs == pytest.approx(8 * 32 * 8192 * 4096 * 2)
