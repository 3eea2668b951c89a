"""What is written back must be accepted, and heeded, by the framework's own source."""

import pytest

import perfmodel
from perfmodel.layouts.space import Space
from perfmodel.readers.read import read
from perfmodel.readers.write_back import can_run, keys_to_write, launch_note
from perfmodel.spec.files import load_document
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.revision import revise

LORA, QLORA = {"training.method": "lora"}, {"training.method": "qlora"}
CHUNKED, FULL = {"training.loss": "chunked"}, {"training.recompute": "full"}
ACTIVATIONS = {"training.offload": ("activations",)}
ON_THE_HOST = {"training.offload": ("optimizer", "params"), "parallel.zero": 3}
TP, CP = {"parallel.tp": 2}, {"parallel.cp": 2}
ZERO = [{"parallel.zero": stage} for stage in range(4)]
MICRO, ACCUM, LENGTH = "training.micro_batch", "training.grad_accum", "training.seq_len"

AXOLOTL = {"base_model": "llama-3.2-1b", "sequence_len": 4096, "micro_batch_size": 2}
FSDP2 = AXOLOTL | {"fsdp_version": 2, "fsdp_config": {"reshard_after_forward": True}}
LIGER = {"plugins": ["axolotl.integrations.liger.LigerPlugin"]}
FACTORY = {
    "model_name_or_path": "qwen3-4b",
    "stage": "sft",
    "finetuning_type": "full",
    "bf16": True,
}
TRL = {"model_name_or_path": "qwen3-4b", "max_length": 2048, "dtype": "bfloat16"}
SCRIPT = {"model_name_or_path": "qwen3-4b", "block_size": 512, "per_device_train_batch_size": 1}
LITGPT = {"checkpoint_dir": "llama-3.2-1b", "out_dir": "out"}
LITGPT |= {"train": {"max_seq_length": 512, "micro_batch_size": 1, "global_batch_size": 8}}
MEGATRON = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, "seq_length": 512}
MEGATRON |= {"vocab_size": 32000, "micro_batch_size": 1, "global_batch_size": 64, "bf16": True}
MEGATRON |= {"use_distributed_optimizer": True}
TITAN = {"model": {"name": "llama3", "flavor": "8B"}, "training": {"local_batch_size": 2}}
NANOTRON = {
    "model": {"model_config": {"is_llama_config": True, "num_hidden_layers": 8}},
    "tokens": {"sequence_length": 512, "micro_batch_size": 1, "batch_accumulation_per_replica": 4},
    "parallelism": {"dp": 4, "tp": 2, "pp": 1, "pp_engine": "1f1b", "tp_mode": "REDUCE_SCATTER"},
}


def tune(builder="llama3_1.llama3_1_8b", model=(), **more):
    return {
        "model": {"_component_": f"torchtune.models.{builder}", **dict(model)},
        "tokenizer": {"max_seq_len": 4096},
        "optimizer": {"_component_": "torch.optim.AdamW"},
        "batch_size": 2,
        "dtype": "bf16",
        **more,
    }


@pytest.fixture
def space_of(saved):
    def space(config, gpus):
        draft = read([saved(config)], {"hardware.gpu": "H100", "hardware.gpus": gpus})
        return Space(draft, resolve_draft(draft).job)

    return space


@pytest.mark.parametrize(
    ("config", "obstacle", "gpus", "change"),
    [
        (FSDP2, {"rl": "dpo"}, 8, QLORA),
        (FSDP2, {"sample_packing": True}, 8, CP | {MICRO: 2}),
        (FSDP2, LIGER | {"liger_rms_norm": True}, 8, TP),
        (FSDP2, LIGER, 8, TP | CHUNKED),
        (FSDP2, {"fp32_norms": True}, 8, ZERO[0]),
        (
            AXOLOTL | {"gradient_checkpointing": True},
            {"gradient_checkpointing": False},
            1,
            ACTIVATIONS,
        ),
        (AXOLOTL, {"bf16": False}, 1, CHUNKED),
        (AXOLOTL, {"qat": {"weight_dtype": "int4"}}, 1, QLORA),
        (AXOLOTL, {"optimizer": "muon"}, 8, ZERO[2]),
        (FACTORY, {"model_name_or_path": "Qwen/Qwen3-VL-4B-Instruct"}, 1, CHUNKED),
        (FACTORY, {"pissa_init": True, "finetuning_type": "lora"}, 8, ZERO[3]),
        (FACTORY, {"resize_vocab": True}, 1, QLORA),
        (FACTORY, {"use_galore": True}, 1, LORA),
        (FACTORY, {"use_badam": True}, 1, {"training.optimizer": "adamw-8bit"}),
        (FACTORY, {"disable_gradient_checkpointing": True}, 1, ACTIVATIONS),
        (SCRIPT, {"model_name_or_path": "gpt2"}, 1, CHUNKED),
        (SCRIPT | {"use_lora": False}, {"use_lora": None}, 1, LORA),
        (TRL, {"simpo_gamma": 0.5}, 1, ACTIVATIONS),
        (tune(), tune("llama4.llama4_maverick_17b_128e"), 8, LORA),
        (tune(), tune("qwen2_5.qwen2_5_7b_base"), 8, TP),
        (tune(context_parallel_dim=1), {"loss": {"_component_": "rlhf.loss.DPOLoss"}}, 8, CP),
        (tune(), {"enable_fp8_training": True}, 8, LORA),
        (MEGATRON, {"max_position_embeddings": 512}, 8, {LENGTH: 1024}),
        (MEGATRON, {"use_precision_aware_optimizer": True}, 8, ZERO[0]),
        (MEGATRON, {"use_megatron_fsdp": True}, 8, ZERO[1]),
        (MEGATRON, {"cuda_graph_impl": "local"}, 8, FULL),
        (MEGATRON, {"num_experts": 8}, 8, TP),
        (MEGATRON, {"attention_backend": "unfused"}, 8, CP),
        (MEGATRON, {"rampup_batch_size": "8 8 1000"}, 8, {MICRO: 2}),
        (MEGATRON, {"eval_global_batch_size": 8}, 8, {MICRO: 2}),
        (TITAN, {"training": {"batch_size": 2}}, 8, {MICRO: 1}),
        (TITAN, {"model": {"name": "deepseek_v3", "flavor": "16B"}}, 8, CP),
        (TITAN, {"parallelism": {"enable_async_tensor_parallel": True}}, 8, TP),
    ],
)
def test_a_change_is_offered_only_where_the_rest_of_the_file_allows_it(
    space_of, config, obstacle, gpus, change
):
    assert space_of(config, gpus).variant(change)
    space = space_of(config | obstacle, gpus)
    assert space.variant(change) is None
    assert not can_run(space.draft, revise(space.job, space.whole(change)))


@pytest.mark.parametrize(
    ("config", "gpus", "change"),
    [
        (tune(), 1, ON_THE_HOST),
        (LITGPT, 2, QLORA),
        (NANOTRON, 8, CP),
        (NANOTRON, 8, {"parallel.pp": 4, ACCUM: 2}),
        (AXOLOTL, 8, TP | ZERO[2]),
    ],
)
def test_what_a_framework_never_runs_is_refused(space_of, config, gpus, change):
    space = space_of(config, gpus)
    assert not can_run(space.draft, revise(space.job, change))


def test_a_rule_that_the_users_job_breaks_leaves_the_others_in_force(space_of):
    space = space_of(FSDP2 | {"context_parallel_size": 2, "rl": "dpo"}, 8)
    assert can_run(space.draft, revise(space.job, {MICRO: 1}))
    assert space.variant({MICRO: 1})
    assert space.variant(QLORA) is None


BUILDER = "model._component_"
DEEPSPEED = {"zero_optimization": {"stage": 2}, "train_batch_size": 64}
CHECKPOINTED = {"reshard_after_forward": True, "activation_checkpointing": True}
ASYNC = NANOTRON["parallelism"] | {"tp_linear_async_communication": True}


@pytest.mark.parametrize(
    ("config", "gpus", "change", "keys"),
    [
        (
            AXOLOTL | {"flex_attention": True},
            1,
            {"training.attention": "flash"},
            {"attn_implementation": "flash_attention_2", "flex_attention": None},
        ),
        (
            AXOLOTL | {"batch_size": 8},
            1,
            {MICRO: 4, ACCUM: 1},
            {"micro_batch_size": 4, "gradient_accumulation_steps": 1, "batch_size": None},
        ),
        (FSDP2, 8, CP, {"context_parallel_size": 2, "attn_implementation": "flash_attention_2"}),
        (AXOLOTL, 1, LORA, {"adapter": "lora", "lora_r": 16, "lora_alpha": 32}),
        (AXOLOTL, 1, LORA | FULL | ACTIVATIONS, {"activation_offloading": "hidden_states"}),
        (
            FSDP2 | {"fsdp_config": CHECKPOINTED, "dp_shard_size": 8},
            8,
            ZERO[0],
            dict.fromkeys(("fsdp_config", "fsdp_version", "dp_shard_size"))
            | {"gradient_checkpointing": True},
        ),
        (
            AXOLOTL | {"base_model": "qwen3-30b-a3b", "adapter": "lora", "lora_dropout": 0.05},
            1,
            QLORA,
            {"quantize_moe_experts": True, "lora_dropout": 0.0},
        ),
        (
            FACTORY | {"gradient_checkpointing": True},
            1,
            {"training.recompute": "none"},
            {"gradient_checkpointing": False, "disable_gradient_checkpointing": True},
        ),
        (
            FACTORY | {"fsdp": True, "fsdp_config": {"reshard_after_forward": True}},
            8,
            ON_THE_HOST,
            {"fsdp_config.cpu_offload": True},
        ),
        (
            TRL | {"deepspeed": DEEPSPEED},
            8,
            {MICRO: 1, ACCUM: 2},
            {"deepspeed.train_batch_size": 16},
        ),
        (
            AXOLOTL | {"fsdp_config": {"sharding_strategy": "FULL_SHARD"}},
            8,
            ZERO[2],
            {"fsdp": ["shard_grad_op", "auto_wrap"]},
        ),
        (
            TRL | {"fsdp": "hybrid_shard"},
            16,
            ZERO[2],
            {"fsdp": ["hybrid_shard_zero2", "auto_wrap"]},
        ),
        (TRL, 8, QLORA | ZERO[3], {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}),
        (TRL | {"max_prompt_length": 1024}, 1, {LENGTH: 512}, {"max_prompt_length": 256}),
        (SCRIPT | {"use_lora": False}, 1, QLORA, {"use_lora": True, "q_lora": True}),
        (
            tune("qwen3.qwen3_8b_base", optimizer_in_bwd=True),
            1,
            QLORA,
            {BUILDER: "torchtune.models.qwen3.lora_qwen3_8b_base", "model.quantize_base": True}
            | {"optimizer_in_bwd": False},
        ),
        (
            tune("llama3_2_vision.llama3_2_vision_11b", {"decoder_trainable": True}),
            1,
            LORA,
            {BUILDER: "torchtune.models.llama3_2_vision.lora_llama3_2_vision_11b"}
            | {"model.decoder_trainable": "lora"},
        ),
        (
            tune(data_parallel_shard_dim=8),
            8,
            TP,
            {"tensor_parallel_plan._component_": "torchtune.models.llama3.base_llama_tp_plan"}
            | {"data_parallel_shard_dim": 4},
        ),
        (tune(ac_mode="full"), 8, {"training.recompute": "none"}, {"ac_mode": None}),
        (LITGPT, 1, QLORA, {"quantize": "bnb.nf4-dq", "precision": "bf16-true"}),
        (LITGPT, 1, {MICRO: 2, ACCUM: 8}, {"train.global_batch_size": 16}),
        (MEGATRON, 8, {MICRO: 2, ACCUM: 8}, {"global_batch_size": 128}),
        (
            MEGATRON | {"rampup_batch_size": "8 8 1000"},
            8,
            {ACCUM: 1},
            {"global_batch_size": 8, "rampup_batch_size": None},
        ),
        (MEGATRON | {"overlap_param_gather": True}, 8, ZERO[0], {"overlap_param_gather": None}),
        (
            MEGATRON
            | {"tensor_model_parallel_size": 2, "sequence_parallel": True, "tp_comm_overlap": True},
            8,
            {"parallel.tp": 1, "parallel.tp_overlap": False},
            {"tp_comm_overlap": None},
        ),
        (
            NANOTRON | {"parallelism": ASYNC},
            8,
            {"parallel.sp": False},
            {"parallelism.tp_linear_async_communication": False},
        ),
        (
            TITAN | {"training": {"batch_size": 2, "data_parallel_degree": -1}},
            8,
            TP | {ACCUM: 1},
            {"training.tensor_parallel_degree": 2},
        ),
    ],
)
def test_a_change_comes_with_the_keys_that_it_needs(space_of, config, gpus, change, keys):
    space = space_of(config, gpus)
    assert space.variant(change)
    written = keys_to_write(space.draft, space.job, space.whole(change))
    assert {key: written.get(key, "left out") for key in keys} == keys


@pytest.mark.parametrize("config", [AXOLOTL, FACTORY])
def test_a_new_deepspeed_config_needs_no_file_and_still_clips_and_saves(space_of, config):
    space = space_of(config, 8)
    written = keys_to_write(space.draft, space.job, ZERO[3])["deepspeed"]
    assert written["gradient_clipping"] == "auto"
    assert written["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]


@pytest.mark.parametrize(
    ("config", "gpus", "change", "words"),
    [
        (tune(), 8, LORA, "lora_finetune_distributed"),
        (LITGPT, 1, LORA, "finetune_lora"),
        (FACTORY, 1, ON_THE_HOST, "FORCE_TORCHRUN=1"),
        (MEGATRON, 8, TP, "CUDA_DEVICE_MAX_CONNECTIONS=1"),
    ],
)
def test_what_no_key_can_say_is_noted(space_of, config, gpus, change, words):
    space = space_of(config, gpus)
    assert words in launch_note(space.draft, space.job, space.variant(change))
    assert launch_note(space.draft, space.job, space.job) is None


def suggested(path, **arguments):
    keys = [each.own_keys for each in perfmodel.predict(path, **arguments).suggestions]
    assert keys
    return keys


def test_one_device_of_torchtune_is_not_told_to_offload_with_fsdp(files, saved):
    path = files / "torchtune-14b-lora-single-device.yaml"
    assert suggested(path, gpu="RTX 4090") == [{"model.quantize_base": True}]
    offloading = saved(load_document(path) | {"fsdp_cpu_offload": True})
    assert perfmodel.predict(offloading, gpu="RTX 4090").verdict == "tight"


def test_torchtunes_lora_builder_is_in_the_module_of_the_full_one(files):
    found = suggested(files / "torchtune-llama31-full.yaml", gpu="RTX 4090")
    builders = {keys[BUILDER] for keys in found if BUILDER in keys}
    assert builders == {"torchtune.models.llama3_1.lora_llama3_1_8b"}


@pytest.mark.parametrize(
    ("name", "arguments", "key", "beside"),
    [
        ("axolotl-eager-flag.yaml", {}, "attn_implementation", {"eager_attention": None}),
        (
            "axolotl-batch-size.yaml",
            {"gpu": "RTX 4090"},
            "gradient_accumulation_steps",
            {"batch_size": None},
        ),
        (
            "axolotl-cp-sdpa.yaml",
            {"gpus": 8},
            "context_parallel_size",
            {"attn_implementation": "flash_attention_2"},
        ),
        (
            "megatron-recompute-activations.sh",
            {"gpu": "H100", "gpus": 7, "overrides": {"training.global_batch": 28}},
            "--recompute-method",
            {"--recompute-activations": None, "--recompute-granularity": "full"},
        ),
        ("litgpt-mixed.yaml", {"gpu": "RTX 4090"}, "quantize", {"precision": "bf16-true"}),
    ],
)
def test_a_suggested_key_comes_with_what_the_framework_wants_beside_it(
    files, name, arguments, key, beside
):
    found = suggested(files / name, **{"gpu": "A100-40GB"} | arguments)
    assert {beside.items() <= keys.items() for keys in found if key in keys} == {True}


@pytest.mark.parametrize(
    ("name", "arguments", "key"),
    [
        ("axolotl-fsdp2-dpo.yaml", {"gpu": "A100-40GB", "gpus": 4}, "load_in_4bit"),
        ("lf-liger-qwen3vl.yaml", {"gpu": "RTX 4090"}, "enable_liger_kernel"),
    ],
)
def test_a_key_that_would_be_refused_or_skipped_is_not_suggested(files, name, arguments, key):
    assert not any(key in keys for keys in suggested(files / name, **arguments))
