"""Which weights a config trains, adapts and quantises, and with which optimizer and kernels."""

import time

import pytest

import perfmodel
from perfmodel.readers.read import read
from perfmodel.spec.errors import InvalidJob

AXOLOTL = {"base_model": "llama-3.1-8b", "sequence_len": 512}
LORA = AXOLOTL | {"adapter": "lora", "lora_target_linear": True}
MOE = AXOLOTL | {"base_model": "qwen3-next-80b-a3b", "adapter": "lora"}
QLORA = MOE | {"adapter": "qlora", "load_in_4bit": True}
MXFP4 = LORA | {"base_model": "openai/gpt-oss-20b", "model_quantization_config": "Mxfp4Config"}
FACTORY = {"model_name_or_path": "llama-3.1-8b", "template": "llama3", "bf16": True}
FREEZE = FACTORY | {"finetuning_type": "freeze"}
V1 = {"model": "llama-3.1-8b", "cutoff_len": 512}
TRL = {"model_name_or_path": "qwen3-30b-a3b", "max_length": 512, "use_peft": True}
TUNE = {"model": {"_component_": "torchtune.models.llama3_2.llama3_2_1b"}}
EXPERTS = ["experts.gate", "experts.up", "experts.down"]
STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def unfrozen(*patterns):
    return AXOLOTL | {"unfrozen_parameters": list(patterns)}


@pytest.mark.parametrize(
    ("name", "gpu", "least", "most"),
    [
        ("frozen.yaml", "H200", 131.4 + 3, 145),  # 16-bit weights, and one layer's states
        ("muon.yaml", "H100", 22.5, 29),  # AdamW's states alone would make 30
        ("shared-expert.yaml", "H100", 41, 47),
        ("trl-gemma-modules-to-save.yaml", "RTX 5090", 31.2, 36),
        ("lf-resize-vocab.yaml", "RTX 4090", 30.5, 36),
        ("unsloth-lf.yaml", "T4", 6, 9),
    ],
)
def test_memory_is_that_of_what_is_trained(files, name, gpu, least, most):
    answer = perfmodel.predict(files / name, gpu=gpu)
    assert least < answer.memory.allocated_gib.value < most
    assert (answer.verdict == "fits") == (name in ("muon.yaml", "unsloth-lf.yaml"))
    assert not [warning for warning in answer.warnings if "Not modelled" in warning]


@pytest.mark.parametrize(
    ("config", "frozen", "ends"),
    [
        (FREEZE, 30, None),
        (
            FREEZE | {"freeze_trainable_layers": 8, "freeze_extra_modules": "embed_tokens,lm_head"},
            24,
            True,
        ),
        (V1 | {"peft_config": {"name": "freeze", "freeze_trainable_layers": 4}}, 28, None),
        (unfrozen("model.layers.2[89].", "model.layers.3[0-1].*", "model.norm.weight"), 28, None),
        (
            unfrozen(r"^model\.layers\.(30|31)\..+", "^lm_head.weight$", "model.embed_tokens"),
            30,
            True,
        ),
        (unfrozen("model.*", "lm_head.*"), None, None),
        (LORA | {"peft_layers_to_transform": [29, 30, 31]}, 29, None),
        (LORA | {"peft_layers_to_transform": 31}, 31, None),
        (
            AXOLOTL
            | {"adapter": "lora", "lora_target_modules": r".*\.3[01]\.self_attn\.[qv]_proj"},
            30,
            None,
        ),
    ],
)
def test_a_run_of_last_layers_is_modelled(saved, understood, config, frozen, ends):
    assert understood(saved(config), frozen_layers=frozen, train_embeddings=ends).unmodelled == []


@pytest.mark.parametrize(
    ("config", "frozen", "least"),
    [
        (FREEZE | {"freeze_trainable_layers": -2}, None, 30),
        (FREEZE | {"freeze_trainable_modules": "mlp"}, 30, 32),
        (FREEZE | {"freeze_extra_modules": "lm_head"}, 30, 30),
        (FREEZE | {"use_llama_pro": True, "freeze_trainable_layers": 4}, 7, 28),
        (unfrozen("model.layers.3.*"), 3, 29),  # also layers 30 and 31
        (unfrozen("model.layers.31.mlp"), 31, 32),
        (LORA | {"peft_layers_to_transform": [8, 31]}, 8, 30),
    ],
)
def test_another_choice_is_overstated_and_named_and_its_least_is_tried(
    saved, understood, config, frozen, least
):
    draft = understood(saved(config), frozen_layers=frozen)
    assert "taken as trained" in draft.unmodelled[0]
    assert draft.open_questions[0].alternatives[0]["training.frozen_layers"] == least


def test_llama_factory_keeps_frozen_layers_in_16_bits(saved):
    answer = perfmodel.predict(saved(FREEZE | {"per_device_train_batch_size": 1}), gpu="H100")
    assert answer.job.parallel.engine == "ddp"
    assert 15 + 4.8 < answer.memory.allocated_gib.value < 28  # in fp32, the weights alone are 30


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (MOE | {"lora_target_parameters": STACKED}, {"lora_targets": EXPERTS}),
        (
            MOE
            | {
                "lora_target_modules": ["q_proj"],
                "lora_target_parameters": ["down_proj", "mlp.gate.weight"],
            },
            {"lora_targets": ["q", "router", "experts.down"]},
        ),
        (
            MOE
            | {"lora_target_modules": r".*(linear_attn\.out_proj|shared_expert\.up_proj|\.gate)"},
            {"lora_targets": ["mixer", "router", "shared.up"]},
        ),
        (TRL | {"lora_target_parameters": STACKED}, {"lora_targets": EXPERTS}),
        (
            TRL | {"lora_modules_to_save": ["lm_head", "norm"]},
            {"saved_modules": ["head"], "train_embeddings": None},
        ),
        (
            FACTORY | {"additional_target": "embed_tokens", "resize_vocab": True},
            {"saved_modules": ["embeddings"]},
        ),
        (QLORA, {"quantize_experts": None}),
        (QLORA | {"quantize_moe_experts": True}, {"quantize_experts": True}),
        (QLORA | {"quantize_moe_experts": False}, {"quantize_experts": False}),
        (QLORA | {"lora_target_parameters": STACKED}, {"quantize_experts": False}),
        (MXFP4, {"quantization": "mxfp4"}),
        (MXFP4 | {"model_quantization_config_kwargs": {"dequantize": True}}, {"method": "lora"}),
        (
            FACTORY | {"model_name_or_path": "openai/gpt-oss-20b", "quantization_bit": 4},
            {"method": "lora"},
        ),
        (LORA | {"base_model": "nvidia/Qwen3-30B-A3B-NVFP4"}, {"quantization": "nvfp4"}),
        (LORA | {"base_model": "nvidia/Qwen3-8B-NVFP4"}, {"quantization": "gptq4"}),
        (MOE, {"grouped_experts": None, "mixer_kernels": True}),
        (MOE | {"experts_implementation": "eager"}, {"grouped_experts": False}),
        (
            TRL | {"model_init_kwargs": {"experts_implementation": "eager"}},
            {"grouped_experts": False},
        ),
        (FACTORY | {"model_name_or_path": "qwen3.5-9b"}, {"mixer_kernels": None}),
        (
            FACTORY | {"model_name_or_path": "qwen3.5-9b", "flash_attn": "fa2"},
            {"mixer_kernels": True},
        ),
        (AXOLOTL | {"optimizer": "ao_adamw_4bit"}, {"optimizer": "adamw-4bit"}),
        (TRL | {"optim": "adamw_torch_4bit"}, {"optimizer": "adamw-4bit"}),
        (
            TUNE | {"optimizer": {"_component_": "torchao.optim.AdamW4bit"}},
            {"optimizer": "adamw-4bit"},
        ),
        (FACTORY | {"use_muon": True, "optim": "adamw_torch"}, {"optimizer": "muon"}),
        (V1 | {"optim_config": {"name": "muon"}}, {"optimizer": "muon"}),
        (
            FACTORY | {"use_unsloth": True, "disable_gradient_checkpointing": True},
            {"framework": "unsloth", "recompute": "full", "loss": "chunked"},
        ),
        (FACTORY | {"use_unsloth": True, "stage": "dpo"}, {"loss": "standard"}),
        (FACTORY | {"use_unsloth": True, "quantization_bit": 8}, {"method": "lora"}),
        (
            FACTORY | {"use_unsloth_gc": True},
            {"framework": "transformers", "offload": ["activations"]},
        ),
    ],
)
def test_adapters_formats_and_kernels_are_read(saved, understood, config, expected):
    assert understood(saved(config), **expected).unmodelled == []


def test_axolotl_brings_no_fla_to_an_arm_host(saved, understood):
    understood(saved(MOE), overrides={"hardware.gpu": "GH200"}, mixer_kernels=None)


def test_full_training_by_override_drops_the_saved_modules_without_a_warning(saved):
    config = saved(LORA | {"lora_modules_to_save": ["lm_head"]})
    answer = perfmodel.predict(config, gpu="H200", overrides={"training.method": "full"})
    assert (answer.job.training.saved_modules, answer.warnings) == ((), [])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (unfrozen("model.layers.(3"), "unfrozen_parameters is .*close each bracket"),
        (unfrozen("model.layers.[9-1]."), "unfrozen_parameters is .*regular expression"),
        (unfrozen("(a|b|c)" * 20), "unfrozen_parameters is .*fewer alternatives"),
        (LORA | {"peft_layers_to_transform": "last"}, "peft_layers_to_transform is .*whole number"),
        (FREEZE | {"freeze_trainable_layers": "two"}, "freeze_trainable_layers is .*number"),
    ],
)
def test_a_bad_choice_of_layers_is_refused_by_its_key(saved, config, message):
    with pytest.raises(InvalidJob, match=rf"config\.yaml: {message}"):
        read([saved(config)])


def test_an_expression_that_backtracks_is_not_run(saved):
    start = time.monotonic()
    draft = read([saved(AXOLOTL | {"adapter": "lora", "lora_target_modules": "((.+)+)+x"})])
    assert "modules are unknown" in draft.unmodelled[0]
    assert time.monotonic() - start < 10
