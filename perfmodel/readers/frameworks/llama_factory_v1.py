"""LLaMA-Factory's v1 YAML, which has a trainer and keys of its own."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import ConfigKeys, Format, Keys
from perfmodel.readers.frameworks import adapters, choices, deepspeed, fsdp, images, liger, trainer
from perfmodel.readers.frameworks.choices import FEWER_TRAINED, METHOD, TARGETS
from perfmodel.readers.frameworks.frozen import trains_weights
from perfmodel.readers.frameworks.llama_factory_keys import keeps_frozen_layers
from perfmodel.readers.frameworks.llama_factory_trained import keep_frozen_in_16_bits, settle_freeze
from perfmodel.readers.merge import DP, GLOBAL, MICRO, PRECISION, RECOMPUTE
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

_BACKENDS = {"fsdp2": "fsdp2", "fsdpturbo": "fsdp2", "deepspeed": "deepspeed"}
_LIGER_MODELS = "qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe"
_HARMLESS = r"""trust_remote_code (custom_chat_)?template (train|eval)_dataset output_dir seed
learning_rate num_train_epochs max_steps max_grad_norm batching_workers lr_scheduler_config
resume_from_checkpoint save_(steps|epochs|ckpt_as_hf|total_limit) logging_steps sample_backend
max_new_tokens init_config dist_timeout dist_config\.(dcp_path|pin_memory)
peft_config\.(lora_alpha|use_rslora|adapter_name_or_path)
peft_config\.freeze_(trainable_layers|trainable_modules|extra_modules)
optim_config\.(lr|weight_decay|betas|eps) kernel_config\.include_kernels pref_(beta|ftx)
dpo_label_smoothing ld_alpha simpo_gamma mp_shard_size
optim_config\.(wd|momentum|nesterov|ns_steps|adamw_betas|adamw_eps) kernel_config\.chunk_size"""


def _read(config: ConfigKeys) -> None:
    if config.key("peft_config.export_dir"):
        message = "peft_config.export_dir: this config exports a model. Give a training config."
        raise config.refusal("peft_config.export_dir", message)
    config.take("model.name", "model")
    config.take("training.seq_len", "cutoff_len", default=2048)
    trainer.note_unpacked(config, "cutoff_len")
    config.take(MICRO, "micro_batch_size", default=1)
    config.take(GLOBAL, "global_batch_size")
    config.switch(PRECISION, "bf16", "fp32", "bf16", default=True)
    config.switch(RECOMPUTE, "full", "none", "enable_activation_checkpointing", default=True)
    choices.read_attention(config, "flash_attn")
    choices.read_optimizer(config, "optim_config.name")
    if config.word("model_class") not in ("", "llm"):
        config.put("training.objective", "classification", "model_class")
    elif config.key("pref_loss", "pref_beta") or "dpo" in config.word("train_dataset"):
        config.put("training.objective", "dpo", "pref_loss", "train_dataset")
        if config.word("pref_loss") in ("orpo", "simpo"):
            config.put("training.reference_free", True, "pref_loss")
        config.draft.assumptions.append("the config is taken as DPO, by its keys or its dataset")
    kernels = set(config.words("kernel_config.name")) - {"auto"}
    if "flash-linear-attention" in kernels:
        config.put(choices.MIXER_KERNELS, True, "kernel_config.name")
    if any("liger" in name for name in kernels):  # its trainers ask for the logits all the same
        config.put("training.fused_kernels", True, "kernel_config.name")
    elif kernels - {"flash-linear-attention"}:
        config.unmodelled("kernel_config.name", "custom kernels", memory="less")
    if "dynamic" in config.word("batching_strategy"):
        config.unmodelled("batching_strategy", "batches of changing size")
    _read_adapters(config)
    _read_layout(config)
    config.draft.unchecked.append(trainer.UNCHECKED)


def _read_adapters(config: ConfigKeys) -> None:
    kind = config.word("peft_config.name")
    if kind != "lora":
        config.assume(METHOD, "full")
        if kind not in ("", "freeze"):
            config.unmodelled("peft_config.name", "all weights are taken as trained", FEWER_TRAINED)
        return
    bits = config.number("quant_config.quantization_bit")
    quantised = config.on("quant_config.name") or bits
    quantization = ("int8" if bits == 8 else "nf4") if quantised else None
    choices.put_adapters(config, quantization, "peft_config.name")
    if quantization == "nf4":
        config.take("training.double_quantization", "quant_config.double_quantization")
    config.take("training.lora_rank", "peft_config.r", default=8)
    config.take("training.lora_dropout", "peft_config.lora_dropout", default=0.05)
    if not adapters.read_targets(config, "peft_config.target_modules"):
        config.assume(TARGETS, "all-linear", "peft_config.target_modules: all")
    adapters.read_saved_modules(config, "peft_config.modules_to_save")
    config.assume("training.upcast_frozen", False)


def _read_layout(config: ConfigKeys) -> None:
    engine = config.choice(_BACKENDS, "dist_config.name")
    if engine == "deepspeed":
        config.put("parallel.engine", engine, "dist_config.name")
        deepspeed.read_named(config, "dist_config.config_file")
    elif engine:
        config.put("parallel.engine", engine, "dist_config.name")
        config.switch("parallel.zero", 3, 2, "dist_config.reshard_after_forward", default=True)
        config.assume("parallel.reduce_dtype", "fp32")
        if config.flag("dist_config.offload_params"):
            config.offload("dist_config.offload_params", "optimizer", "params")
    config.take(DP, "dp_size", "dist_config.dp_size")
    config.take("parallel.ep", "dist_config.ep_size")
    if (config.take("parallel.cp", "cp_size", "dist_config.cp_size") or 1) > 1:
        ring = config.word("cp_mode", "dist_config.cp_mode") == "ring"
        config.put("parallel.cp_mode", "ring" if ring else "all-to-all", "cp_mode")
    config.skip("cp_mode")


def _finish(config: ConfigKeys, draft: Draft) -> None:
    config.remember(draft, "template dist_config.cp_size")
    if model := model_of(draft):
        if not liger.patches(model, _LIGER_MODELS):
            liger.take_back(config, draft, "kernel_config.name")
        whole, targets = trains_weights(draft), "peft_config.target_modules"
        if whole and config.word("peft_config.name") == "freeze":
            settle_freeze(config, draft, model, "peft_config.name", "peft_config.")
            keep_frozen_in_16_bits(draft)
        elif not whole:
            adapters.settle_layers(config, draft, model, targets)
        trained = whole or adapters.adapts_tower(config, draft, model, targets)
        sign = "model" if images.is_named_for_vision(config, "model", "train_dataset") else None
        images.settle_images(config, draft, model, sign=sign, trained=trained)
    fsdp.fewest_gpus_for_experts(draft)
    fsdp.settle_replicas(draft, config.number("mp_replicate_size"))


def _refusals(job: Job, draft: Draft) -> Iterator[str]:
    """v1/core/base_trainer.py, v1/trainers and v1/plugins."""
    training, parallel = job.training, job.parallel
    yield from trainer.refusals(job)
    if "activations" in training.offload:
        yield "offloading activations"
    if not keeps_frozen_layers(job, draft):
        yield "adapters on frozen layers"
    if parallel.engine == "deepspeed" != draft.fields.get("parallel.engine"):
        yield "DeepSpeed without a config file"
    if parallel.cp > 1:
        kinds = (training.objective, training.attention, parallel.engine, parallel.cp_mode)
        if kinds != ("lm", "flash", "fsdp2", "all-to-all") or job.model.mixer:
            yield "context parallelism other than Ulysses for SFT, with FlashAttention and FSDP2"


def _companions(job: Job, change: Keys) -> Keys:
    more: Keys = {}
    if change.get("parallel.zero", 0) >= 2 and job.parallel.engine == "ddp":
        more["parallel.engine"] = "fsdp2"
    if change.get("parallel.cp", 1) > job.parallel.cp:
        more |= {"training.attention": "flash", "parallel.cp_mode": "all-to-all"}
    return more


def _sharding_keys(job: Job, draft: Draft) -> Keys:
    if job.parallel.engine == "deepspeed":
        return trainer.sharding_keys(job, draft)
    if job.parallel.engine == "ddp":
        return {"dist_config": None}
    return {
        "dist_config.name": "fsdp2",
        "dist_config.reshard_after_forward": job.parallel.zero == 3,
        "dist_config.offload_params": bool(job.training.offload),
    }


def _context_keys(job: Job, draft: Draft) -> Keys:
    """After 0.9.5, `template` went and the size left `dist_config`."""
    older = draft.written.get("template") or draft.written.get("dist_config.cp_size")
    return {"dist_config.cp_size" if older else "cp_size": job.parallel.cp}


def _method_keys(job: Job, _: Draft) -> Keys:
    bits = {"nf4": 4, "int8": 8}.get(job.training.quantization or "")
    return {
        "peft_config.name": None if job.training.method == "full" else "lora",
        "quant_config.name": "bnb" if bits else None,
        "quant_config.quantization_bit": bits,
        **choices.dropout_keys(job, "peft_config.lora_dropout"),
    }


FORMAT = Format(
    title="LLaMA-Factory v1",
    framework="transformers",
    read=_read,
    finish=_finish,
    harmless=_HARMLESS,
    spellings={
        **dict.fromkeys(trainer.SHARDING_FIELDS, _sharding_keys),
        MICRO: "micro_batch_size",
        "training.grad_accum": lambda job, draft: {
            "global_batch_size": job.training.global_batch
            if job.training.grad_accum > 1 or GLOBAL in draft.fields
            else None
        },
        "training.seq_len": "cutoff_len",
        RECOMPUTE: lambda job, _: {
            "enable_activation_checkpointing": job.training.recompute != "none"
        },
        METHOD: _method_keys,
        "training.quantization": _method_keys,
        "training.lora_rank": "peft_config.r",
        "training.attention": lambda job, _: {
            "flash_attn": trainer.ATTENTION_NAMES[job.training.attention]
        },
        "parallel.cp": _context_keys,
    },
    choices=trainer.CHOICES,
    refusals=_refusals,
    companions=_companions,
)
