"""LLaMA-Factory's YAML, which adds its own keys to TrainingArguments."""

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, Format, Keys, Unmodelled
from perfmodel.readers.frameworks import accelerate, choices, liger, megatron, trainer
from perfmodel.readers.frameworks.choices import FEWER_TRAINED, LESS_STATE, METHOD
from perfmodel.readers.frameworks.llama_factory_keys import (
    OWN_LOSSES,
    REMEMBERED,
    SPELLINGS,
    UNSLOTH_SPELLINGS,
    launch_note,
    refusals,
)
from perfmodel.readers.frameworks.llama_factory_trained import read_adapters, settle_trained
from perfmodel.readers.frameworks.megatron_keys import LAYOUT_SPELLINGS
from perfmodel.readers.frameworks.megatron_layout import read_layout, settle_layout
from perfmodel.readers.merge import ACCUM, GPUS, LOSS, MICRO, PRECISION, RECOMPUTE
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft

_STAGES = {stage: stage for stage in ("pt", "sft", "rm", "ppo", "dpo", "kto")}
_NOT_TRAINING = {"export_dir", "infer_backend", "do_predict", "n_shot"}
_MEGATRON_KEYS = """use_mca use_megatron_bridge tensor_model_parallel_size
pipeline_model_parallel_size expert_model_parallel_size use_distributed_optimizer"""
_ALL_ON_THE_HOST: Keys = {
    "training.offload": ("optimizer", "params"),
    "parallel.zero": 3,
    "parallel.engine": "fsdp2",
}
_SMALLER_OPTIMIZERS = "use_galore use_apollo use_badam use_adam_mini"
_UNMODELLED: Unmodelled = {
    "more": {
        "use_dora": "DoRA's extra work and memory",
        "ref_model use_asft_loss": "a further model is held and run",
        "upcast_lmhead_output compute_accuracy": "more copies of the logits",
        OWN_LOSSES: "this loss keeps more copies of the logits",
    },
    "less": {
        "use_v1_kernels": "custom kernels",
        "shift_attn": "shifted sparse attention",
        "mixture_of_depths": "tokens skip layers",
    },
    None: {
        "use_hyper_parallel": "this parallel backend",
        "upcast_layernorm": "the norms run in fp32",
    },
}
# The settings of a method that is named as a whole where it is on, and that nothing else reads.
_SETTINGS = r"(galore|apollo|badam|oft|kt|ref_model|hyper_parallel)_\w+"
_HARMLESS = r"""template eval_dataset media_dir train_on_prompt mask_history buffer_size
mix_strategy interleave_probs ignore_pad_token_for_loss eval_on_each_dataset tool_format
default_system (enable|preserve)_thinking tokenized_path data_shared_file_system plot_loss
disable_shuffling early_stopping_steps use_swanlab adapter_name_or_path adapter_folder
create_new_adapter use_fast_tokenizer (split|init|skip)_special_tokens rope_scaling
moe_aux_loss_coef use_reentrant_gc train_from_scratch print_param_status quantization_type
pissa_(init|iter|convert) pref_(beta|ftx|bco_weight|loss) dpo_label_smoothing
kto_(chosen|rejected)_weight simpo_gamma (ld|asft|eaft)_alpha
freeze_(trainable_layers|trainable_modules|extra_modules|vision_tower|multi_modal_projector)
module_dropout ray_(run_name|storage_path|init_kwargs) resources_per_worker placement_strategy
master_(addr|port) fp8_(backend|enable_fsdp_float8_all_gather) profiler_\w+ export_hf_on_finish"""


def _read(config: ConfigKeys) -> None:
    stage = config.choice(_STAGES, "stage") or "sft"
    if stage == "ppo":
        trainer.refuse_generation(config, "stage", "PPO")
    if config.flag("do_train") is not True and config.values.keys() & _NOT_TRAINING:
        message = "do_train is not set: this config exports or runs a model, and trains none."
        raise config.refusal("do_train", f"{message} Give a training config.")
    name = config.take("model.name", "model_name_or_path")
    config.take("training.seq_len", "cutoff_len", default=2048)
    packing = config.flag("packing")
    if not (config.flag("neat_packing") or (stage == "pt" if packing is None else packing)):
        trainer.note_unpacked(config, "cutoff_len")
    if config.flag("neat_packing"):
        config.put("training.packing_mask", "sample", "neat_packing")
    _read_objective(config, stage)
    read_adapters(config, name)
    evaluates = bool(config.real("val_size") or config.on("eval_dataset"))
    trainer.read_trainer(config, evaluates=evaluates and config.flag("do_eval") is True)
    _read_precision(config)
    if any(map(config.on, _MEGATRON_KEYS.split())):
        config.assume("framework", "megatron")
        read_layout(config)
        choices.read_attention(config, "flash_attn")
        config.pass_over(megatron.FORMAT.harmless)
        if "fp8" in config.word("mixed_precision"):
            config.put(PRECISION, "fp8", "mixed_precision")
    elif config.flag("use_unsloth"):
        _read_unsloth(config, stage)
    else:
        config.switch(RECOMPUTE, "none", "full", "disable_gradient_checkpointing")
        if config.flag("gradient_checkpointing"):
            config.put(RECOMPUTE, "full", "gradient_checkpointing")
        choices.read_attention(config, "flash_attn")
    if config.flag("use_muon"):
        config.put(choices.OPTIMIZER, "muon", "use_muon")
    if config.flag("enable_liger_kernel") and not config.flag("use_unsloth"):
        trainer.put_liger(config, "enable_liger_kernel")
        if stage not in ("pt", "sft") or any(map(config.on, OWN_LOSSES.split())):
            config.put(LOSS, "standard", "enable_liger_kernel")  # these need the logits
    config.take(GPUS, "ray_num_workers")
    if config.flag("use_unsloth_gc"):
        config.offload("use_unsloth_gc", "activations")
    for key in filter(config.on, _SMALLER_OPTIMIZERS.split()):
        in_backward = key == "use_badam" or config.on(f"{key[4:]}_layerwise")
        least = FEWER_TRAINED if in_backward else LESS_STATE
        config.unmodelled(key, "this optimizer holds less state than AdamW", least)
    config.unmodelled_if_on({"use_kt": "the experts run on the CPU"}, _ALL_ON_THE_HOST)
    config.unmodelled_by_effect(_UNMODELLED)
    config.pass_over(_SETTINGS)
    config.draft.unchecked.append(trainer.UNCHECKED)


def _read_unsloth(config: ConfigKeys, stage: str) -> None:
    """Unsloth loads the model with its own attention and checkpointing, whatever the keys say."""
    config.put("framework", "unsloth", "use_unsloth")
    config.skip("flash_attn", "gradient_checkpointing", "disable_gradient_checkpointing")
    if stage not in ("pt", "sft"):
        config.put(LOSS, "standard", "stage")


def _read_objective(config: ConfigKeys, stage: str) -> None:
    if stage in ("pt", "sft"):
        return
    config.put("training.objective", "dpo", "stage")
    if stage == "rm" or config.word("pref_loss") in ("orpo", "simpo"):
        config.put("training.reference_free", True, "pref_loss", "stage")
    if stage != "dpo":
        config.unmodelled("stage", "this stage is taken as DPO")


def _read_precision(config: ConfigKeys) -> None:
    """The weights are loaded in 16 bits, and those that are trained are then cast to fp32."""
    if not trainer.read_half(config):
        config.assume("training.autocast", False)
        if _is_full(config):
            config.assume(PRECISION, "fp32", "bf16: false")
        else:
            config.assume(PRECISION, "bf16", "the frozen weights stay in 16 bits")
    if config.flag("pure_bf16"):
        config.put(PRECISION, "bf16", "pure_bf16")
        config.put("training.load_dtype", "bf16", "pure_bf16")
        config.put("training.adapter_dtype", None if _is_full(config) else "bf16", "pure_bf16")
    if config.flag("fp8"):
        config.put(PRECISION, "fp8", "fp8")


def _is_full(config: ConfigKeys) -> bool:
    return config.draft.fields.get(METHOD) == "full"


def _finish(config: ConfigKeys, draft: Draft) -> None:
    accelerate.finish(config, draft)
    trainer.question_sharding_by_name(config, draft)
    config.remember(draft, REMEMBERED)
    if model := model_of(draft):
        settle_trained(config, draft, model)
        if not liger.patches(model, liger.IN_LLAMA_FACTORY):
            liger.take_back(config, draft, "enable_liger_kernel")
        # Its patch for Qwen3.5 under FlashAttention refuses to run without fla.
        if "qwen3_5" in str(model.architecture) and config.word("flash_attn") == "fa2":
            config.settle(draft, choices.MIXER_KERNELS, True, "flash_attn")
    if draft.fields.get("framework") == "megatron":
        settle_layout(config, draft)


FORMAT = Format(
    title="LLaMA-Factory",
    framework="transformers",
    read=_read,
    finish=_finish,
    harmless=f"{trainer.HARMLESS} {_HARMLESS}",
    spellings=SPELLINGS,
    choices=trainer.CHOICES,
    refusals=refusals,
    launch_note=launch_note,
    backends={
        "megatron": replace(
            megatron.FORMAT,
            spellings={
                **LAYOUT_SPELLINGS,
                **{name: SPELLINGS[name] for name in (MICRO, ACCUM, "training.seq_len")},
            },
        ),
        "unsloth": Format(
            title="LLaMA-Factory",
            framework="unsloth",
            read=_read,
            spellings=UNSLOTH_SPELLINGS,
            choices={choices.QUANTIZATION: ("nf4",)},
            refusals=refusals,
        ),
    },
)
