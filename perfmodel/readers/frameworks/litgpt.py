"""litgpt's configs for `pretrain` and `finetune`."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import ConfigKeys, Format, Keys
from perfmodel.readers.frameworks import choices, fsdp, trainer
from perfmodel.readers.frameworks.choices import METHOD, TARGETS
from perfmodel.readers.merge import (
    ACCUM,
    GLOBAL,
    GPUS,
    MICRO,
    NODES,
    PRECISION,
    SEQ_LEN,
    whole_number,
)
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

_MODEL = "model_config."
_BLOCK = _MODEL + "block_size"
_LORA = {
    "lora_query": ("q",),
    "lora_key": ("k",),
    "lora_value": ("v",),
    "lora_projection": ("o",),
    "lora_mlp": ("gate", "up", "down"),
    "lora_head": ("head",),
}
_ON_BY_DEFAULT = ("lora_query", "lora_value")
_SHAPE = {
    "layers": ("n_layer", 16),
    "hidden": ("n_embd", 4096),
    "heads": ("n_head", 32),
    "kv_heads": ("n_query_groups", None),
    "head_dim": ("head_size", None),
    "ffn": ("intermediate_size", None),
    "experts": ("n_expert", None),
    "experts_per_token": ("n_expert_per_token", None),
    "expert_ffn": ("moe_intermediate_size", None),
    "sliding_window": ("sliding_window_size", None),
    "qk_norm": ("norm_qk", None),
}
_HARMLESS = r"""out_dir initial_checkpoint_dir resume data eval log tokenizer_dir logger_name seed
access_token lora_alpha optimizer\.init_args\.(lr|weight_decay|betas|eps)
train\.((save|log)_interval|epochs|min_lr) train\.lr_warmup_(steps|fraction)
train\.max_(tokens|steps|time|norm) model_config\.(name|hf_config|scale_embeddings|norm_eps)
model_config\.(rotary_percentage|parallel_residual|gelu_approximate|lm_head_bias)
model_config\.rope_(base|condense_ratio|adjustments|indices|local_base_freq)"""


def _pretrains(config: ConfigKeys) -> bool:
    return not config.key("checkpoint_dir")


def _read(config: ConfigKeys) -> None:
    pretrains = _pretrains(config)
    if config.under(_MODEL[:-1]):
        config.skip("model_name")
        _read_shape(config)
    else:
        config.take("model.name", "checkpoint_dir", "model_name")
    if config.flag("train.tie_embeddings"):
        config.put("model.tied_embeddings", True, "train.tie_embeddings")
    if not config.take(SEQ_LEN, "train.max_seq_length", _BLOCK):
        trainer.guess_length(config, "train.max_seq_length")
    elif not pretrains:
        trainer.note_unpacked(config, "train.max_seq_length")
    config.take(MICRO, "train.micro_batch_size", default=4 if pretrains else 1)
    config.take(GLOBAL, "train.global_batch_size", default=512 if pretrains else 16)
    config.take(PRECISION, "precision", default="bf16-mixed")
    choices.read_optimizer(
        config, "optimizer.class_path" if config.under("optimizer") else "optimizer"
    )
    if pretrains:
        config.assume("training.compile", True)
    else:
        config.assume("training.optimizer_impl", "foreach")
        if config.flag(key := "optimizer.init_args.fused"):
            config.put("training.optimizer_impl", "fused", key)
        _read_adapters(config)
    nodes = config.take(NODES, "num_nodes") or 1
    nodes = whole_number(config.given, NODES) or nodes
    if config.word("devices") not in ("", "auto", "-1"):
        config.put(GPUS, (config.number("devices") or 0) * nodes, "devices")
    config.draft.unchecked.append(trainer.UNCHECKED)
    if not pretrains:
        config.draft.unchecked.append("the sample text that litgpt generates when it validates")


def _read_shape(config: ConfigKeys) -> None:
    gated = config.word(_MODEL + "mlp_class_name") not in ("", "gptneoxmlp")
    where = _MODEL + "mlp_class_name"
    config.put("model.family", "llama" if gated else "gpt", where)
    for field, (key, default) in _SHAPE.items():
        if config.take(f"model.{field}", _MODEL + key) is None:
            config.put(f"model.{field}", default, _MODEL + key)
    if not config.take("model.vocab", _MODEL + "padded_vocab_size"):
        multiple = config.number(_MODEL + "padding_multiple") or 512
        vocab = config.number(_MODEL + "vocab_size") or 50254
        config.put("model.vocab", -(-vocab // multiple) * multiple, _MODEL + "vocab_size")
    config.skip(_MODEL + "vocab_size", _MODEL + "padding_multiple")
    bias = config.flag(_MODEL + "bias") is not False
    traits = {
        "norm": "rms" if config.word(_MODEL + "norm_class_name") == "rmsnorm" else "layer",
        "qkv_bias": bias or bool(config.flag(_MODEL + "attn_bias")),
        "out_bias": bias,
        "mlp_bias": bias,
        "rotary": True,
        "fused_qkv": True,
        "tied_embeddings": False,
        "dropout": 0.0,
        "attention_dropout": 0.0,
    }
    for field, value in traits.items():
        config.put(f"model.{field}", value, where)


def _read_adapters(config: ConfigKeys) -> None:
    """The command chooses between full, LoRA and adapter tuning; the keys give it away."""
    quantize = config.word("quantize")
    lora = any(key.startswith("lora_") for key in config.values)
    if not (lora or quantize or "adapter" in config.word("out_dir")):
        config.assume(METHOD, "full", "finetune_full, as no LoRA key is set")
        return
    if not lora and "adapter" in config.word("out_dir"):
        config.unmodelled("out_dir", "LLaMA-Adapter is taken as LoRA")
    quantization = ("int8" if "int8" in quantize else "nf4") if quantize else None
    choices.put_adapters(config, quantization, "lora_r", "quantize")
    if quantize:  # utils.py: instantiate_bnb_optimizer
        config.put(choices.OPTIMIZER, "paged-adamw", "quantize")
    if quantization == "nf4":
        config.put("training.double_quantization", quantize.endswith("-dq"), "quantize")
    config.take("training.lora_rank", "lora_r", default=8)
    config.take("training.lora_dropout", "lora_dropout", default=0.05)
    roles = [
        role
        for key, own in _LORA.items()
        if (key in _ON_BY_DEFAULT if (on := config.flag(key)) is None else on)
        for role in own
    ]
    config.put(TARGETS, tuple(roles), *_LORA)


def _finish(config: ConfigKeys, draft: Draft) -> None:
    fields = draft.fields
    gpus = whole_number(fields, GPUS) or 1
    config.remember(draft, f"checkpoint_dir resume {_BLOCK}")
    if not _pretrains(config):
        fields.setdefault("training.recompute", "full" if gpus > 1 else "none")
        if gpus > 1 and fields.get(METHOD) != "full":
            fields.setdefault("parallel.engine", "fsdp2")
    else:
        fsdp.shard_inside_nodes(draft)
    at_once, whole = gpus * (whole_number(fields, MICRO) or 1), whole_number(fields, GLOBAL)
    if not whole or whole % at_once == 0 or GLOBAL in config.given:
        return
    draft.written["train.global_batch_size"] = whole
    if whole > at_once:
        fields[GLOBAL] = whole - whole % at_once
        draft.assumptions.append(f"litgpt rounds the global batch down to {fields[GLOBAL]}")
    elif GPUS in config.given and whole >= at_once // gpus:  # the file was written for fewer GPUs
        fields[GLOBAL] = at_once
        draft.warnings.append(
            f"train.global_batch_size ({whole}) is less than a micro-batch on each of {gpus} "
            f"GPUs, which litgpt refuses. Raise it to {at_once}, as this answer does."
        )


def _refusals(job: Job, draft: Draft) -> Iterator[str]:
    """pretrain.py, finetune/lora.py, and the setter of `max_seq_length` in model.py."""
    training, several = job.training, job.hardware.gpus > 1
    if "checkpoint_dir" in draft.written and not draft.written["checkpoint_dir"]:
        if training.method != "full":
            yield "adapters in pretraining"
    elif "checkpoint_dir" in draft.written and (training.recompute == "full") != several:
        yield "another recomputation than the count of GPUs brings"
    if training.seq_len > (whole_number(draft.written, _BLOCK) or training.seq_len):
        yield "a length over block_size"
    if training.method == "qlora" and several:
        yield "quantize on several GPUs"
    if training.method == "qlora" and training.precision.endswith("-amp"):
        yield "quantize with mixed precision"
    if training.method == "qlora" and "adamw" not in str(
        draft.fields.get(choices.OPTIMIZER, "adamw")
    ):
        yield "quantize with another optimizer than AdamW"


def _companions(job: Job, change: Keys) -> Keys:
    precision = change.get(PRECISION, job.training.precision)
    if change.get(METHOD) == "qlora" and precision.endswith("-amp"):
        return {PRECISION: precision.replace("-amp", "-pure")}
    return {}


def _launch_note(job: Job, after: Job) -> str | None:
    adapts = job.training.method == "full" != after.training.method
    return "Run it with litgpt finetune_lora." if adapts else None


def _method_keys(job: Job, draft: Draft) -> Keys:
    nf4 = "bnb.nf4-dq" if job.training.double_quantization else "bnb.nf4"
    quantize = {"nf4": nf4, "int8": "bnb.int8-training"}.get(job.training.quantization or "")
    keys: Keys = {"lora_r": job.training.lora_rank, "quantize": quantize}
    keys |= choices.dropout_keys(job, "lora_dropout")
    if job.training.method != "full" and draft.written.get("resume") is not None:
        keys["resume"] = None  # finetune_lora has no such argument
    return keys | {key: own[0] in choices.roles_of(job) for key, own in _LORA.items()}


def _precision_keys(job: Job, _: Draft) -> Keys:
    dtype, _dash, kind = job.training.precision.partition("-")
    return {"precision": f"{dtype.removeprefix('fp')}-{'mixed' if kind == 'amp' else 'true'}"}


FORMAT = Format(
    title="litgpt",
    framework="litgpt",
    read=_read,
    finish=_finish,
    harmless=_HARMLESS,
    spellings={
        MICRO: "train.micro_batch_size",
        ACCUM: lambda job, _: {"train.global_batch_size": job.training.global_batch},
        SEQ_LEN: "train.max_seq_length",
        PRECISION: _precision_keys,
        GPUS: lambda job, _: {
            "devices": job.hardware.gpus // job.hardware.nodes,
            "num_nodes": job.hardware.nodes,
        },
        **dict.fromkeys(
            (METHOD, "training.quantization", "training.lora_rank", TARGETS), _method_keys
        ),
    },
    choices={PRECISION: ("bf16-amp", "bf16-pure", "fp16-amp", "fp32")},
    refusals=_refusals,
    companions=_companions,
    launch_note=_launch_note,
)
