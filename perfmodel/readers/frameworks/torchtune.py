"""torchtune's recipe configs."""

import re

from perfmodel.readers.config_keys import ConfigKeys, Format, Unmodelled
from perfmodel.readers.frameworks import choices, fsdp, images, torchtune_keys, trainer
from perfmodel.readers.frameworks.choices import METHOD, TARGETS
from perfmodel.readers.frameworks.frozen import FROZEN, settle_frozen
from perfmodel.readers.frameworks.torchtune_keys import BUILDER, LENGTHS, LOSS_CLASS
from perfmodel.readers.merge import ACCUM, DP, GPUS, MICRO, RECOMPUTE, SEQ_LEN, whole_number
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft, Effect
from perfmodel.spec.model import Model
from perfmodel.spec.models import find_model
from perfmodel.spec.spellings import lora_targets

_CHUNKS = 8
_SHAPE = {
    "layers": "num_layers",
    "hidden": "embed_dim",
    "heads": "num_heads",
    "kv_heads": "num_kv_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_dim",
    "vocab": "vocab_size",
    "tied_embeddings": "tie_word_embeddings",
}
_UNMODELLED: Unmodelled = {
    "more": {
        "teacher_model": "a teacher model is held and run too",
        "quantizer": "fake quantization adds work and memory",
        "model.use_dora": "DoRA's extra work and memory",
    },
    "less": {
        "early_exit_loss layer_dropout": "early exits and dropped layers",
    },
}
_HARMLESS = r"""output_dir tokenizer (ref_|teacher_)?checkpointer datasets? dataset_val seed shuffle
epochs max_steps_per_epoch lr_scheduler metric_logger log_(every_n_steps|level|peak_memory_stats)
profiler resume_from_checkpoint save_(adapter_weights_only|every_n_steps) clip_grad_norm low_cpu_ram
collate_fn tensor_parallel_plan custom_sharded_layers kd_(loss|ratio)
optimizer\.(lr|weight_decay|betas|eps) loss\.(beta|gamma|label_smoothing|ignore_index)
model\.(lora_alpha|max_seq_len|norm_eps|rope_base) model\.image_size dataloader base_model_path
enable_async_checkpointing cudnn_deterministic_mode name compile\.(optimizer_step|scale_grads)
fp8_recipe_name use_distributed_state_dict memory_efficient_fsdp_wrap"""


def _read(config: ConfigKeys) -> None:
    for key in ("ppo_epochs", "grpo_samples", "reward_functions", "policy_model"):
        if config.on(key):
            trainer.refuse_generation(config, key, "PPO or GRPO")
    if not config.key("optimizer._component_") and not config.key("gradient_accumulation_steps"):
        message = "there is no optimizer: this config trains nothing. Give a fine-tuning config."
        raise config.refusal("optimizer", message)
    _follow_references(config)
    _read_model(config)
    if not config.take(SEQ_LEN, *LENGTHS):
        trainer.guess_length(config, LENGTHS[0])
    elif not config.flag("dataset.packed"):
        trainer.note_unpacked(config, LENGTHS[0])
    micro = config.take(MICRO, "batch_size")
    config.take(ACCUM, "gradient_accumulation_steps", default=1)
    if config.on("run_val_every_n_steps") and not config.take(
        "training.eval_batch", "batch_size_val"
    ):
        config.assume("training.eval_batch", micro)
    config.skip("batch_size_val")
    config.take("training.precision", "dtype")
    if config.flag("enable_fp8_training"):
        config.put("training.precision", "fp8", "enable_fp8_training")
    if config.word("device") == "cpu":
        config.put("hardware.gpu", "cpu", "device")
    _read_compile(config)
    _read_optimizer(config)
    _read_loss(config)
    _read_recomputation(config)
    _read_layout(config)
    config.unmodelled_by_effect(_UNMODELLED)
    config.draft.unchecked.append(trainer.UNCHECKED)


def _follow_references(config: ConfigKeys) -> None:
    """OmegaConf's `${key}` stands for another key's value."""
    for key, value in config.values.items():
        found = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
        if found and found[1] in config.values:
            config.values[key] = config.values[found[1]]
            config.used.add(found[1])


def _read_model(config: ConfigKeys) -> None:
    builder = config.word(BUILDER).rpartition(".")[2]
    kind, name = re.findall(r"^(?:(q?lora)_)?(.*)", builder)[0]
    if config.key("model.embed_dim"):
        config.put("model.family", "llama", BUILDER)
        for field, key in _SHAPE.items():
            config.take(f"model.{field}", f"model.{key}")
    else:
        folder = config.get("checkpointer.checkpoint_dir")
        by_folder = not find_model(name) and isinstance(folder, str) and find_model(folder)
        config.put("model.name", folder if by_folder else name or None, BUILDER)
    if not kind:
        config.put(METHOD, "full", BUILDER)
        return
    quantised = kind == "qlora" or config.flag("model.quantize_base")
    choices.put_adapters(config, "nf4" if quantised else None, BUILDER)
    config.take("training.lora_rank", "model.lora_rank", default=8)
    config.take("training.lora_dropout", "model.lora_dropout")
    modules = config.words("model.lora_attn_modules")
    modules += ["gate", "up", "down"] * bool(config.flag("model.apply_lora_to_mlp"))
    modules += ["head"] * bool(config.flag("model.apply_lora_to_output"))
    try:
        config.put(TARGETS, lora_targets(modules) if modules else None, "model.lora_attn_modules")
    except ValueError as error:
        raise config.bad_value("model.lora_attn_modules", str(error), TARGETS) from None


def _read_compile(config: ConfigKeys) -> None:
    """One switch, or a mapping in which the model and the loss are on unless it says otherwise."""
    if config.under("compile"):
        config.put("training.compile", config.flag("compile.model") is not False, "compile.model")
        config.take("training.compile_loss", "compile.loss")
    else:
        config.take("training.compile", "compile")


def _read_optimizer(config: ConfigKeys) -> None:
    choices.read_optimizer(config, "optimizer._component_")
    fused, foreach = config.flag("optimizer.fused"), config.flag("optimizer.foreach")
    # Given `fused=False` and no `foreach`, PyTorch steps one tensor at a time.
    loop = foreach is False or (fused is False and not foreach)
    impl = "fused" if fused else "for-loop" if loop else "foreach"
    config.put("training.optimizer_impl", impl, "optimizer.fused")
    config.take("training.optimizer_in_backward", "optimizer_in_bwd")
    if "cpuoffload" in config.word("optimizer._component_"):
        config.offload("optimizer._component_", "optimizer")


def _read_loss(config: ConfigKeys) -> None:
    loss = config.word(LOSS_CLASS)
    if loss:
        config.put(
            "training.loss",
            "chunked" if re.search("linear|chunked", loss) else "standard",
            LOSS_CLASS,
        )
    if (chunks := config.number(key := "loss.num_output_chunks")) and chunks != _CHUNKS:
        effect: Effect = "more" if chunks < _CHUNKS else "less"
        config.unmodelled(key, f"the loss is taken in {_CHUNKS} chunks", memory=effect)
    if re.search("(dpo|rso|simpo|ipo)loss", loss):
        config.put("training.objective", "dpo", LOSS_CLASS)
        config.put("training.reference_free", "simpo" in loss or None, LOSS_CLASS)
    elif loss and not re.search("crossentropy|cewith", loss):
        config.unmodelled(LOSS_CLASS, "this loss is taken as cross-entropy")


def _read_recomputation(config: ConfigKeys) -> None:
    key = "enable_activation_checkpointing"
    if not config.switch(RECOMPUTE, "full", "none", key) and config.on("ac_mode"):
        config.put(RECOMPUTE, "full", "ac_mode")
        if config.word("ac_mode") == "selective":
            config.put(
                "training.recompute_fraction", 1 / (config.number("ac_option") or 1), "ac_option"
            )
    if config.flag("enable_activation_offloading"):
        config.offload("enable_activation_offloading", "activations")


def _read_layout(config: ConfigKeys) -> None:
    if config.flag("fsdp_cpu_offload", "fsdp.cpu_offload"):
        config.offload(
            config.key("fsdp_cpu_offload", "fsdp.cpu_offload") or "", "optimizer", "params"
        )
        config.assume("parallel.zero", 3)
    if config.flag("fsdp_reshard_after_forward") is False:
        config.put("parallel.zero", 2, "fsdp_reshard_after_forward")
    if (config.take("parallel.tp", "tensor_parallel_dim") or 1) > 1:
        config.assume("parallel.sp", True)
        if "linear" not in (config.word(LOSS_CLASS) or "linear"):  # only that loss splits the head
            config.put("parallel.split_logits", False, LOSS_CLASS)
    config.take("parallel.cp", "context_parallel_dim")
    shards = config.number("data_parallel_shard_dim") or -1
    if shards > 0:
        replicas = config.number("data_parallel_replicate_dim") or 1
        config.put(DP, shards * replicas, "data_parallel_shard_dim")


def _settle_parts(config: ConfigKeys, draft: Draft, model: Model) -> None:
    """A multimodal builder trains its encoder and its decoder, or not."""
    vision_first = "vision" in config.word(BUILDER)  # Llama 3.2's defaults are not Llama 4's
    config.skip("model.fusion_trainable")
    trained = {}
    for part, usual in (("encoder", vision_first), ("decoder", not vision_first)):
        word = config.word(f"model.{part}_trainable")
        trained[part] = word not in ("frozen", "false") if word else usual
    key = config.key("model.decoder_trainable") or BUILDER
    if not trained["decoder"] and model.vision:
        settle_frozen(config, draft, model, key, set())
    elif not trained["decoder"]:
        config.unmodelled(key, "the frozen decoder is taken as trained", {FROZEN: model.layers})
    sets = f"{config.word('dataset._component_')} {config.values.get('dataset')}"
    sign = "dataset" if "multimodal" in sets else None
    if sign and model.vision:
        tiles = {"tokenizer.max_num_tiles": "an image is taken as one tile"}
        config.unmodelled_if_on(tiles, memory="more")
    if sign and trained["encoder"] and not model.vision:
        key = config.key("model.encoder_trainable") or BUILDER
        config.unmodelled(key, "the image encoder's training", memory="more")
    images.settle_images(config, draft, model, sign=sign, trained=trained["encoder"])


def _finish(config: ConfigKeys, draft: Draft) -> None:
    if model := model_of(draft):
        _settle_parts(config, draft, model)
        # Its grouped product takes no tensor-parallel weights (full_finetune_distributed.py).
        whole = (whole_number(draft.fields, "parallel.tp") or 1) == 1
        if model.experts and whole and not choices.is_before_hopper(draft):
            draft.fields.setdefault(choices.GROUPED, True)
    fsdp.settle_replicas(draft, config.number("data_parallel_replicate_dim"))
    config.remember(draft, torchtune_keys.REMEMBERED)
    several = (whole_number(draft.fields, GPUS) or 1) > 1
    if not several and config.flag("fsdp_cpu_offload"):
        kept = ("activations",) * bool(config.flag("enable_activation_offloading"))
        config.ask(
            "The single-device recipes ignore fsdp_cpu_offload: it counts only if a distributed "
            "one is launched on this GPU.",
            {"training.offload": kept, "parallel.zero": 0},
        )
    if several and "single_device" in config.sources[0].name:
        draft.warnings.append(
            "This config is named for a single-device recipe. On several GPUs it is taken as the "
            "distributed one, which shards with FSDP2."
        )


FORMAT = Format(
    title="torchtune",
    framework="torchtune",
    read=_read,
    finish=_finish,
    harmless=_HARMLESS,
    spellings=torchtune_keys.SPELLINGS,
    choices={**trainer.WITHOUT_MUON, "parallel.zero": (2, 3), "parallel.engine": ("fsdp2",)},
    refusals=torchtune_keys.refusals,
    companions=torchtune_keys.companions,
    launch_note=torchtune_keys.launch_note,
)
