"""Keys of axolotl, LLaMA-Factory, torchtune and litgpt whose meaning depends on the others."""

import pytest

from perfmodel.layouts.space import Space
from perfmodel.readers.read import read
from perfmodel.readers.write_back import keys_to_write
from perfmodel.spec.resolve import resolve_draft

AXOLOTL = {"base_model": "llama-3.2-1b", "sequence_len": 4096, "gradient_checkpointing": True}
LORA = AXOLOTL | {"adapter": "lora", "lora_r": 8}
LIGER = AXOLOTL | {"plugins": ["axolotl.integrations.liger.LigerPlugin"]}
LIGER |= {"liger_fused_linear_cross_entropy": True, "liger_rms_norm": True, "liger_swiglu": True}
FACTORY = {"model_name_or_path": "qwen3-4b", "stage": "sft", "bf16": True}
V1 = {"model": "qwen3-4b", "cutoff_len": 2048, "kernel_config": {"name": "liger_kernel"}}
TUNE = {"model": {"_component_": "torchtune.models.llama3_2.llama3_2_1b"}, "batch_size": 1}
TUNE |= {"tokenizer": {"max_seq_len": 4096}, "optimizer": {"_component_": "torch.optim.AdamW"}}
GRPO = LORA | {"rl": "grpo", "micro_batch_size": 4, "gradient_accumulation_steps": 2}
TRL = {"num_generations": 4, "max_completion_length": 256}
COLOCATED = GRPO | {"trl": TRL | {"use_vllm": True, "vllm_mode": "colocate"}}
LITGPT = {"checkpoint_dir": "llama-3.2-1b", "precision": "bf16-true"}
LITGPT |= {"train": {"micro_batch_size": 1, "max_seq_length": 512}}
SINGLE = {"double_quantization": False}
OFFLOADED = {"training.offload": ("activations",)}


@pytest.fixture
def written(saved):
    """The keys for a change, or None where it is not offered."""

    def keys(config, change, gpus=1):
        draft = read([saved(config)], {"hardware.gpu": "H100", "hardware.gpus": gpus})
        space = Space(draft, resolve_draft(draft).job)
        return space.variant(change) and keys_to_write(draft, space.job, space.whole(change))

    return keys


@pytest.mark.parametrize(
    ("config", "recompute"),
    [
        (LORA | {"activation_offloading": True}, "none"),
        (LORA | {"activation_offloading": "legacy"}, "none"),
        (LORA | {"gradient_checkpointing": "offload"}, "none"),
        (LORA | {"activation_offloading": "hidden_states"}, "full"),
        (AXOLOTL | {"activation_offloading": True}, "full"),
    ],
)
def test_offloading_replaces_recomputation_beside_adapters(saved, understood, config, recompute):
    understood(saved(config), recompute=recompute, offload=["activations"])


def test_the_mode_of_offloading_follows_the_method(written):
    adapt = {"training.method": "lora"}
    old = written(AXOLOTL | {"gradient_checkpointing": "offload"}, adapt)
    assert (old["activation_offloading"], old["gradient_checkpointing"]) == ("hidden_states", True)
    assert written(LORA, OFFLOADED) == {"activation_offloading": "hidden_states"}
    everything = OFFLOADED | {"training.recompute": "none"}
    assert written(LORA, everything) == {"activation_offloading": True}
    assert written(AXOLOTL, everything) is None


@pytest.mark.parametrize(
    ("config", "model", "loss", "fused"),
    [
        (FACTORY | {"enable_liger_kernel": True}, "qwen3-4b", "chunked", True),
        (FACTORY | {"enable_liger_kernel": True}, "qwen3-vl-4b", "standard", False),
        (FACTORY | {"enable_liger_kernel": True}, "gpt2", "standard", False),
        (LIGER, "qwen3-vl-4b", "chunked", True),
        (LIGER, "gpt2", "chunked", False),
        (V1, "qwen3-4b", "standard", True),
        (V1, "llama-3.2-1b", "standard", False),
    ],
)
def test_liger_counts_only_for_a_model_that_it_patches(
    saved, understood, config, model, loss, fused
):
    given = {"model.name": model, "training.seq_len": 1024}
    draft = understood(saved(config), overrides=given, loss=loss, fused_kernels=fused)
    assert any("has no effect" in warning for warning in draft.warnings) != fused


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (AXOLOTL, "use_eaft", True),
        (AXOLOTL, "dpo_generate_during_eval", True),
        (AXOLOTL, "bnb_config_kwargs", {"llm_int8_skip_modules": ["mlp"]}),
        (AXOLOTL, "liger_next_kernel", True),
        (FACTORY, "use_dft_loss", True),
        (FACTORY, "upcast_layernorm", True),
        (FACTORY, "video_maxlen", 256),
        (FACTORY, "pref_next_setting", True),
        (TUNE, "loss", {"_component_": "x.LinearCrossEntropyLoss", "num_output_chunks": 1}),
    ],
)
def test_a_setting_that_may_matter_is_named(saved, understood, config, key, value):
    assert not understood(saved(config)).unmodelled
    assert key in " ".join(understood(saved(config | {key: value})).unmodelled)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (FACTORY | {"quantization_bit": 4, "double_quantization": False}, SINGLE),
        (LITGPT | {"quantize": "bnb.nf4"}, SINGLE | {"optimizer": "paged-adamw"}),
        (LITGPT | {"quantize": "bnb.nf4-dq"}, {"double_quantization": None}),
        (FACTORY | {"neat_packing": True}, {"packing_mask": "sample"}),
        (AXOLOTL | {"sample_packing": True}, {"packing_mask": None}),
        (AXOLOTL | {"sample_packing": True, "sdpa_varlen": False}, {"packing_mask": "sample"}),
        (AXOLOTL | {"use_ray": True, "ray_num_workers": 4}, {"gpus": 4}),
    ],
)
def test_a_setting_reaches_its_field(saved, understood, config, expected):
    assert not understood(saved(config), **expected).unmodelled


def test_the_processors_limit_sizes_an_image(saved, understood):
    config = LORA | {"base_model": "qwen2.5-vl-7b", "processor_type": "AutoProcessor"}
    understood(saved(config | {"processor_kwargs": {"max_pixels": 784 * 300}}), image_tokens=300)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GRPO | {"trl": TRL}, {"engine": "transformers", "completion_len": 256}),
        (GRPO | {"rl": "gdpo", "trl": TRL | {"use_vllm": True}}, {"colocated": False}),
        (COLOCATED, {"colocated": True, "memory_fraction": 0.9, "sleep": False}),
        (COLOCATED | {"vllm": {"gpu_memory_utilization": 0.4}}, {"memory_fraction": 0.4}),
    ],
)
def test_axolotls_grpo_has_its_own_defaults(saved, config, expected):
    draft = read([saved(config)], {"hardware.gpu": "H100"})
    job = resolve_draft(draft).job
    assert {name: getattr(job.generation, name) for name in expected} == expected
    assert (job.training.objective, job.training.reference_free) == ("grpo", True)
    assert not draft.unmodelled


def test_grpos_ways_out_are_in_axolotls_keys(written):
    change = {"generation.sleep": True, "generation.memory_fraction": 0.5}
    assert written(COLOCATED, change | {"training.loss": "chunked"}) == {
        "trl.vllm_enable_sleep_mode": True,
        "vllm.gpu_memory_utilization": 0.5,
        "trl.use_liger_loss": True,
    }


def test_a_change_is_written_for_the_release_that_the_file_is_for(written):
    plain = TUNE | {"loss": {"_component_": "torch.nn.CrossEntropyLoss"}}
    assert "CEWithChunked" in written(plain, {"training.loss": "chunked"})["loss._component_"]
    assert written(plain, {"parallel.cp": 2}, gpus=8) is None
    sharded = V1 | {"dist_config": {"name": "fsdp2"}, "global_batch_size": 8}
    assert "cp_size" in written(sharded, {"parallel.cp": 2}, gpus=8)
    assert "dist_config.cp_size" in written(sharded | {"template": "qwen3"}, {"parallel.cp": 2}, 8)


def test_a_key_that_the_next_command_lacks_goes(written):
    assert written(LITGPT | {"resume": False}, {"training.method": "lora"})["resume"] is None
