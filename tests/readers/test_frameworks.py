"""Each framework's defaults and traps, and the questions that its files leave open."""

from pathlib import Path

import pytest

from perfmodel.api import answer_draft
from perfmodel.readers.read import read
from perfmodel.readers.write_back import can_run
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.revision import revise

EXAMPLES = Path(__file__).parents[2] / "examples" / "configs"
AXOLOTL = {"base_model": "llama-3.2-1b", "sequence_len": 512}
FACTORY = {"model_name_or_path": "llama-3.2-1b", "template": "llama3", "bf16": True}
TRL = {"model_name_or_path": "llama-3.1-8b", "max_length": 512, "loss_type": "chunked_nll"}
TRL |= {"gradient_checkpointing": True, "per_device_train_batch_size": 1}
TITAN = {"model": {"name": "llama3", "flavor": "8B"}}
TUNE = {"model": {"_component_": "torchtune.models.llama3_2.llama3_2_1b"}}
TUNE |= {"optimizer": {"_component_": "torch.optim.AdamW"}}
LITGPT = {"checkpoint_dir": "checkpoints/google/gemma-2b", "precision": "bf16-true"}
LITGPT |= {"train": {"micro_batch_size": 2, "max_seq_length": 512}}
MEGATRON = {"num_layers": 24, "hidden_size": 1024, "num_attention_heads": 16, "seq_length": 512}
EIGHT = {"hardware.gpus": 8}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AXOLOTL, {"precision": "bf16-pure", "recompute": "none", "method": "full"}),
        (AXOLOTL | {"bf16": False}, {"precision": "fp32"}),
        (
            AXOLOTL | {"adapter": None, "lora_r": 8, "deepspeed": None},
            {"method": "full", "engine": "ddp"},
        ),
        (
            AXOLOTL | {"gradient_checkpointing": "offload"},
            {"recompute": "full", "offload": ["activations"], "engine": "ddp"},
        ),
        (AXOLOTL | {"liger_fused_linear_cross_entropy": True}, {"loss": "standard"}),
        (AXOLOTL | {"fsdp": ["shard_grad_op"]}, {"engine": "fsdp1", "zero": 2}),
        (
            AXOLOTL | {"fsdp_version": 2, "fsdp_config": {"reshard_after_forward": False}},
            {"engine": "fsdp2", "zero": 2},
        ),
        (
            AXOLOTL | {"adapter": "lora", "lora_target_modules": r"layers\.\d+\.(q|v|up)_proj"},
            {"lora_targets": ["q", "v", "up"]},
        ),
        (AXOLOTL | {"rl": "orpo"}, {"objective": "dpo", "reference_free": True}),
        (FACTORY, {"method": "lora", "lora_rank": 8, "micro_batch": 8, "seq_len": 2048}),
        (FACTORY | {"finetuning_type": "full"}, {"precision": "bf16-amp", "recompute": "full"}),
        (FACTORY | {"disable_gradient_checkpointing": True}, {"recompute": "none"}),
        (FACTORY | {"val_size": 0.1, "eval_strategy": "steps"}, {"eval_batch": 8}),
        (FACTORY | {"stage": "dpo", "enable_liger_kernel": True}, {"loss": "standard"}),
        (
            TRL | {"use_peft": True},
            {"lora_rank": 16, "lora_targets": "qv", "precision": "bf16-amp"},
        ),
        (TRL | {"bf16": False}, {"precision": "fp32"}),
        (TRL | {"eval_strategy": False}, {"eval_batch": None}),  # YAML's reading of a bare `no`
        (
            TRL | {"use_peft_lora": True, "use_4bit_quantization": True, "use_flash_attn": True},
            {"quantization": "nf4", "attention": "flash"},
        ),
        (TRL | {"lora_enable": True, "bits": 8}, {"quantization": "int8"}),
        (TRL | {"lora_enable": True, "bits": 16}, {"method": "lora"}),
        (TRL | {"torch_compile_mode": "max-autotune"}, {"compile": True}),
        (TRL | {"use_liger": True}, {"loss": "chunked", "fused_kernels": True}),
        (
            {"model_name_or_path": "gpt2", "block_size": 256},
            {"precision": "fp32", "recompute": "none", "loss": "standard", "seq_len": 256},
        ),
        (
            TITAN,
            {"micro_batch": 8, "seq_len": 2048, "recompute": "full", "recompute_fraction": 0.5},
        ),
        (
            TITAN | {"parallelism": {"data_parallel_replicate_degree": 2}},
            {"dp": 8, "shard_group": 4, "zero": 3},
        ),
        (
            TITAN
            | {
                "parallelism": {
                    "pipeline_parallel_degree": 2,
                    "pipeline_parallel_schedule": "Interleaved1F1B",
                }
            },
            {"micro_batch": 1, "grad_accum": 8, "chunks": 2, "zero": 2},
        ),
        (
            TUNE | {"loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"}},
            {"loss": "chunked", "layers": 16},
        ),
        (LITGPT, {"method": "full", "recompute": "full", "engine": "fsdp1", "global_batch": 16}),
        (
            LITGPT | {"lora_r": 4, "lora_mlp": True},
            {"lora_targets": ["q", "v", "gate", "up", "down"]},
        ),
        (
            MEGATRON | {"tokenizer_type": "GPT2BPETokenizer"},
            {"precision": "fp32", "ffn": 4096, "vocab": 50257, "tied_embeddings": True, "zero": 0},
        ),
        (
            MEGATRON | {"deepspeed": True, "num_experts": 1, "num_key_value_heads": 4},
            {"experts": None, "kv_heads": 4, "attention": "eager", "engine": "deepspeed"},
        ),
        (
            MEGATRON | {"deepspeed": True, "num_experts": 8, "use_flash_attn_v2": True},
            {"experts_per_token": 1, "dense_layers": 12, "attention": "flash"},
        ),
        (MEGATRON | {"ds_sequence_parallel_size": 2}, {"cp": 2, "cp_mode": "all-to-all"}),
        (
            MEGATRON | {"window_size": "128,0", "window_attn_skip_freq": 4},
            {"sliding_window": 128, "full_attention_layers": 6},
        ),
        (MEGATRON | {"fp8_format": "hybrid", "fp8_param_gather": True}, {"fp8_weights": True}),
        (MEGATRON | {"swiglu": True, "num_query_groups": 4}, {"ffn": 2688, "kv_heads": 16}),
        (
            MEGATRON
            | {"pipeline_model_parallel_size": 2, "num_layers_per_virtual_pipeline_stage": 4}
            | {
                "recompute_granularity": "full",
                "recompute_method": "block",
                "recompute_num_layers": 1,
            },
            {"chunks": 3, "recompute_fraction": 0.25},
        ),
    ],
)
def test_defaults_and_spellings_are_the_frameworks_own(saved, understood, config, expected):
    understood(saved(config), overrides=EIGHT, **expected)


def test_axolotls_bf16_auto_is_fp16_on_a_card_without_bf16(saved, understood):
    config = saved(AXOLOTL | {"bf16": "auto", "adapter": "lora"})
    understood(config, overrides={"hardware.gpu": "T4"}, precision="fp16-pure")


def test_a_deepspeed_path_is_found_from_the_repositorys_root(saved, understood):
    saved({"zero_optimization": {"stage": 1}}, "ds/mine.json")
    config = saved(AXOLOTL | {"deepspeed": "ds/mine.json"}, "examples/llama/config.yaml")
    draft = understood(config, zero=1, precision="bf16-master")
    assert draft.origins["parallel.zero"].file == "ds/mine.json"


def test_a_missing_deepspeed_file_is_an_open_question_until_it_is_given(saved, understood):
    config = saved(AXOLOTL | {"deepspeed": "gone/zero3_offload.json"})
    (question,) = understood(config, zero=3, offload=["optimizer", "params"]).open_questions
    assert "gone/zero3_offload.json" in question.text
    given = saved({"zero_optimization": {"stage": 2}}, "ds.json")
    assert not understood(config, given, zero=2, offload=[]).open_questions


def test_an_fsdp_config_in_a_file_of_its_own_is_read(saved, understood):
    saved({"cpu_offload": True, "version": 2}, "fsdp.json")
    config = saved(TRL | {"fsdp": "full_shard", "fsdp_config": "fsdp.json"})
    understood(config, engine="fsdp2", offload=["optimizer", "params"])


def test_accelerates_no_does_not_undo_the_trainers_bf16(saved, understood):
    launcher = saved("distributed_type: MULTI_GPU\nmixed_precision: no\nnum_processes: 2", "a.yaml")
    understood(saved(TRL | {"bf16": True}), launcher, precision="bf16-amp", gpus=2)
    understood({"model": "gpt2", "training.seq_len": 64}, launcher, precision="fp32")


def test_a_launcher_that_contradicts_the_config_wins_with_a_warning(saved, understood):
    launcher = saved({"zero_optimization": {}, "gradient_accumulation_steps": 1}, "ds.json")
    draft = understood(saved(TRL | {"gradient_accumulation_steps": 4}), launcher, grad_accum=1)
    assert "Make them agree" in draft.warnings[0]


def test_trls_missing_sharding_makes_the_verdict_tight_and_is_named(saved):
    hardware = {"hardware": {"gpu": "H100", "gpus": 8}}
    answer = answer_draft(read([saved(TRL), hardware]))
    assert answer.verdict == "tight"
    assert "accelerate" in " ".join(answer.warnings)
    plain = saved({"distributed_type": "MULTI_GPU"}, "ddp.yaml")
    assert answer_draft(read([saved(TRL), plain, hardware])).verdict == "oom"


def test_a_config_named_for_fsdp_that_shards_nothing_leaves_its_sharding_open(saved):
    (question,) = read([saved(FACTORY, "sft_fsdp2.yaml")], EIGHT).open_questions
    assert "accelerate" in question.text
    assert not read([saved(FACTORY, "sft.yaml")], EIGHT).open_questions


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("acme/OpenHermes-2.5-Mistral-7B", "mistral-7b-v0.1"),
        ("runs/llama-3-1-8b-math-ep1/checkpoint-500", "llama-3.1-8b"),
        ("acme/Qwen3-30B-A3B-support-v2", "qwen3-30b-a3b"),
    ],
)
def test_a_fine_tune_that_is_not_found_is_taken_by_its_name_and_said_to_be(saved, name, base):
    draft = read([saved(AXOLOTL | {"base_model": name})])
    assert draft.fields["model.name"] == base
    assert f"fine-tune of {base}" in draft.unmodelled[0]


@pytest.mark.parametrize(
    "name", ["acme/llama-3-8b-pro", "acme/cogito-qwen-14B", "acme/Llama-3.1-8B-to-4B", "a/novel-7b"]
)
def test_a_name_that_hints_at_another_shape_is_not_guessed_at(saved, understood, name):
    with pytest.raises(InvalidJob, match=r"base_model: .*config\.json"):
        understood(saved(AXOLOTL | {"base_model": name}))


def test_litgpts_batch_for_one_gpu_is_raised_for_eight_with_a_warning(saved, understood):
    config = saved(LITGPT | {"train": LITGPT["train"] | {"global_batch_size": 6}})
    assert "Raise it to 16" in understood(config, overrides=EIGHT, global_batch=16).warnings[0]


def test_a_layout_too_large_for_the_gpus_says_how_many_it_needs(saved, understood):
    layout = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 4}
    config = saved(MEGATRON | layout | {"num_experts": 8, "expert_model_parallel_size": 4})
    with pytest.raises(InvalidJob, match="needs 16 GPUs"):
        understood(config, overrides=EIGHT)
    understood(config, overrides={"hardware.gpus": 16}, ep=4)


def test_only_trl_can_offload_activations(saved):
    plain = {"model_name_or_path": "gpt2", "block_size": 256}
    for config, runs in ((TRL, True), (plain, False)):
        draft = read([saved(config)], {"hardware.gpu": "H100"})
        job = revise(resolve_draft(draft).job, {"training.offload": ["activations"]})
        assert can_run(draft, job) == runs


def test_megatrons_vocabulary_is_an_open_question_until_it_is_given(saved, understood):
    (question,) = understood(saved(MEGATRON)).open_questions
    assert "vocabulary" in question.text
    assert not understood(saved(MEGATRON), overrides={"model.vocab": 500}, vocab=500).open_questions
    draft = understood(saved(MEGATRON), overrides={"model": "llama-2-7b"}, layers=32, dropout=0)
    assert not draft.open_questions


def test_unpacked_data_is_said_to_be_sized_by_its_longest_batch(saved):
    assert "longest batch" in " ".join(read([saved(AXOLOTL)]).assumptions)
    assert "longest" not in " ".join(read([saved(AXOLOTL | {"sample_packing": True})]).assumptions)
    (question,) = read([saved(TRL | {"max_length": None})]).open_questions
    assert "longest sample" in question.text


@pytest.mark.parametrize("pattern", ["__import__('os').getpid()", "[1]*9999*9999", "9**9**9"])
def test_an_expression_is_never_executed(saved, pattern):
    with pytest.raises(InvalidJob, match="moe_layer_freq"):
        read([saved(MEGATRON | {"num_experts": 4, "moe_layer_freq": pattern})])


@pytest.mark.parametrize(
    ("names", "gpu", "verdict"),
    [
        ("axolotl-lora.yaml", "RTX 4090", "oom"),
        ("axolotl-lora.yaml", "A100-80GB", "fits"),
        ("trl-sft.yaml accelerate-zero3.yaml", "A100-80GB", "fits"),
        ("megatron-launch.sh", "H100", "fits"),
    ],
)
def test_the_example_configs_give_the_answers_that_they_stand_for(names, gpu, verdict):
    draft = read([EXAMPLES / name for name in names.split()], {"hardware.gpu": gpu})
    assert not draft.unmodelled
    assert answer_draft(draft).verdict == verdict
