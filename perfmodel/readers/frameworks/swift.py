"""ms-swift's `sft`, `pt` and `rlhf`, which add their own arguments to TrainingArguments."""

from perfmodel.readers.config_keys import ConfigKeys, Format, Unmodelled
from perfmodel.readers.frameworks import (
    accelerate,
    choices,
    fsdp,
    liger,
    swift_common,
    swift_grpo,
    swift_keys,
    trainer,
)
from perfmodel.readers.frameworks.choices import (
    FEWER_TRAINED,
    LESS_STATE,
    METHOD,
    QUANTIZATION,
    TARGETS,
)
from perfmodel.readers.frameworks.swift_common import OBJECTIVE
from perfmodel.readers.frameworks.swift_keys import PRESETS
from perfmodel.readers.frameworks.swift_trained import read_tuner, settle_trained
from perfmodel.readers.merge import (
    ACCUM,
    ENGINE,
    GLOBAL,
    GPUS,
    LOSS,
    MICRO,
    NODES,
    PP,
    PRECISION,
    RECOMPUTE,
    ZERO,
    whole_number,
)
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft

_LOAD, _EVAL, _CP = "training.load_dtype", "training.eval_batch", "parallel.cp"
_OPTIMIZERS = {"muon": "muon", "muonclip": "muon"}
_UNMODELLED: Unmodelled = {
    "more": {
        "zero_hpz_partition_size": "each node keeps a second partition of the weights",
        "eval_use_evalscope": "evaluation generates text",
    },
    "none": {"max_memory": "the layers are taken as spread evenly"},
}
_HARMLESS = r"""acc_strategy eval_(metric|dataset|dataset_args|limit|generation_config) device_map
extra_eval_args early_stop_interval resume_only_model router_aux_loss_coef use_flash_ckpt
lorap_lr_ratio init_weights use_swift_lora bnb_4bit_(quant_type|quant_storage)
bnb_4bit_compute_dtype hqq_axis use_logits_to_keep lisa_step_interval fsdp\._\w+
(galore|lora_ga|adalora|boft|vera|reft|fourier|llamapro)_\w+ adapter_(act|length)"""


def _read(config: ConfigKeys) -> None:
    swift_common.read_job(config, "model")
    unsloth = config.word("tuner_backend") == "unsloth"
    read_tuner(config, quantization := _quantization(config, unsloth))
    config.skip(double := "bnb_4bit_use_double_quant")
    if quantization == "nf4":
        config.take("training.double_quantization", double)
    config.assume("training.upcast_frozen", False)  # it never calls prepare_model_for_kbit_training
    if unsloth:
        config.put("framework", "unsloth", "tuner_backend")
        config.skip("gradient_checkpointing")
    else:
        config.switch(RECOMPUTE, "full", "none", "gradient_checkpointing", default=True)
    _read_trainer(config)
    _read_precision(config)
    choices.read_attention(config, "attn_impl")
    choices.read_experts(config, "experts_impl")
    if (config.number("sequence_parallel_size") or 1) > 1:
        config.take(_CP, "sequence_parallel_size")
    config.take("parallel.tp", "deepspeed_autotp_size")
    _read_optimizer(config)
    _read_loss(config)
    config.unmodelled_by_effect(_UNMODELLED)


def _quantization(config: ConfigKeys, unsloth: bool) -> str | None:
    method, bits = config.word("quant_method"), config.word("quant_bits")
    if named := choices.quantization_in(config.get("model")):
        return named
    if not (method or (unsloth and bits)):
        config.draft.warnings += ["quant_bits has no effect without quant_method."] * bool(bits)
        return None
    is_small = bits in ("1", "2", "3", "4")
    if method.startswith(("gptq", "awq")):
        return "gptq8" if bits == "8" else "gptq4"
    if method not in ("", "bnb"):
        config.unmodelled("quant_method", f"taken as bitsandbytes in {4 if is_small else 8} bits")
    return "nf4" if is_small else "int8"


def _read_trainer(config: ConfigKeys) -> None:
    """`deepspeed` may name a preset, and `fsdp` names a preset or a file: never the options."""
    if (name := str(config.values.get(key := "deepspeed"))) in PRESETS:
        stage, offload = PRESETS[name]
        for field, value in {ENGINE: key, ZERO: stage, **swift_keys.preset_fields(stage)}.items():
            config.put(field, value, key)
        if offload:
            config.offload(key, *offload)
        del config.values[key]
    if config.word("fsdp") == "fsdp2":
        for field, value in {ENGINE: "fsdp2", ZERO: 3, RECOMPUTE: "full"}.items():
            config.put(field, value, "fsdp")
        del config.values["fsdp"]
    elif config.word("fsdp").endswith(".json") and not config.include("fsdp"):
        config.unmodelled("fsdp", "this file was not found, and is taken as full sharding")
    trainer.read_trainer(config)
    if config.on("fsdp"):
        fsdp.read_fsdp(config, version=2)
        if config.flag(key := "fsdp_config.activation_cpu_offload"):
            config.offload(key, "activations")
    config.take(MICRO, "per_device_train_batch_size", default=1)
    config.defaults.pop(ACCUM, None)  # it depends on the GPUs
    if swift_common.evaluates(config):
        config.take(_EVAL, "per_device_eval_batch_size", default=1)
    else:
        for kept in (config.defaults, config.draft.fields, config.draft.origins):
            kept.pop(_EVAL, None)


def _read_precision(config: ConfigKeys) -> None:
    """The weights stay in the dtype that they are loaded in. Under fp32, autocast is fp16's."""
    dtype = config.take(_LOAD, "torch_dtype")
    if dtype is None:
        config.assume(_LOAD, dtype := "bf16", "torch_dtype: the checkpoint's, taken as bfloat16")
    if not trainer.read_half(config):
        half = "bf16" if dtype == "bf16" else "fp16"
        is_off = dtype == "fp32" and config.flag(half) is False
        config.assume(PRECISION, "fp32" if is_off else half)


def _read_optimizer(config: ConfigKeys) -> None:
    name = config.word("optimizer")
    config.put(choices.OPTIMIZER, _OPTIMIZERS.get(name), "optimizer")
    if config.on("use_galore") or name == "galore":
        key = "use_galore" if config.on("use_galore") else "optimizer"
        config.unmodelled(key, "this optimizer holds less state than AdamW", LESS_STATE)
    elif name not in ("", "default", "lorap", "multimodal", *_OPTIMIZERS):
        config.unmodelled("optimizer", "this optimizer is taken as AdamW")
    config.unmodelled_if_on(
        {"lisa_activated_layers": "a few layers learn at a time"}, FEWER_TRAINED
    )


def _read_loss(config: ConfigKeys) -> None:
    fields = config.draft.fields
    objective = fields.get(OBJECTIVE) or config.defaults.get(OBJECTIVE, ["lm"])[0]
    needs_logits = _CP in fields or any(map(config.on, swift_keys.OWN_LOSS.split()))
    if LOSS in fields and objective != "grpo" and (objective != "lm" or needs_logits):
        config.put(LOSS, "standard", "use_liger_kernel")
    has_prompts = not config.word("launcher.swift").endswith("pt") and objective in ("lm", "dpo")
    keeps_all = _CP in fields or config.flag("use_logits_to_keep") is False
    if has_prompts and not keeps_all and fields.get(LOSS) != "chunked":
        config.ask(
            "ms-swift makes logits only for the answers' tokens, and all are taken as such. "
            "With use_liger_kernel their share doesn't matter.",
            {LOSS: "chunked"},
        )


def _settle_device_map(config: ConfigKeys, draft: Draft) -> None:
    """A process that sees several GPUs spreads the layers over them, and they take turns."""
    fields, nodes = draft.fields, whole_number(draft.fields, NODES) or 1
    by_launcher = config.word("launcher.command").startswith("swift ")
    processes = whole_number(config.values, "launcher.per_node") or int(by_launcher)
    cards = whole_number(config.values, "launcher.visible") or 0
    if not processes or cards // processes < 2 or PP in config.given:
        return
    if fields.get("generation.engine") == "vllm" or fields.get(ENGINE, "ddp") != "ddp":
        if GPUS not in config.given and not config.key("launcher.per_node"):
            draft.warnings.append(f"This job needs NPROC_PER_NODE={cards}, which is taken as set.")
        return
    if GPUS not in config.given:
        fields[GPUS] = cards * nodes
    stages = (whole_number(fields, GPUS) or 1) // nodes // processes
    if stages > 1:
        fields |= {PP: stages, "parallel.schedule": "sequential"}
        draft.assumptions.append(
            f"device_map: each process sees {stages} GPUs, which take turns (NPROC_PER_NODE)"
        )


def _settle_batches(config: ConfigKeys, draft: Draft) -> None:
    fields = draft.fields
    processes = max((whole_number(fields, GPUS) or 1) // (whole_number(fields, PP) or 1), 1)
    micro = whole_number(fields, MICRO) or 1
    if not fields.keys() & {ACCUM, GLOBAL}:
        fields[ACCUM] = swift_keys.default_accumulation(micro, processes, fields.get(OBJECTIVE))
        draft.assumptions.append(f"ms-swift's default: {swift_keys.ACCUMULATION}: {fields[ACCUM]}")
    swift_grpo.settle(config, draft, micro * processes)


def _finish(config: ConfigKeys, draft: Draft) -> None:
    accelerate.finish(config, draft)
    config.remember(draft, swift_keys.REMEMBERED)
    _settle_device_map(config, draft)
    swift_common.pad_for_splitting(draft, cp := whole_number(draft.fields, _CP) or 1)
    if model := model_of(draft):
        settle_trained(config, draft, model)
        liger.settle_trainers(config, draft, model)
        if cp > 1 and model.kv_heads % cp == 0:  # or else it adds a ring to Ulysses
            config.settle(draft, "parallel.cp_mode", "all-to-all", "sequence_parallel_size")
    _settle_batches(config, draft)


_UNSLOTHS = (MICRO, ACCUM, METHOD, QUANTIZATION, TARGETS, *swift_keys.SHARED_SPELLINGS)
FORMAT = Format(
    title="ms-swift",
    framework="transformers",
    read=_read,
    finish=_finish,
    canonical=swift_common.canonical,
    harmless=f"{trainer.HARMLESS} {swift_common.HARMLESS} {swift_grpo.HARMLESS} {_HARMLESS}",
    spellings=swift_keys.SPELLINGS,
    choices=trainer.WITHOUT_MUON,
    refusals=swift_keys.refusals,
    companions=swift_keys.companions,
    launch_note=swift_keys.launch_note,
    backends={
        "unsloth": Format(
            title="ms-swift",
            framework="unsloth",
            read=_read,
            spellings={name: swift_keys.SPELLINGS[name] for name in _UNSLOTHS},
            refusals=swift_keys.refusals,
        )
    },
)
