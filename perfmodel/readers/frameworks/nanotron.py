"""nanotron's YAML, which spells out the model and the whole layout."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import ConfigKeys, Format, Keys, is_on
from perfmodel.readers.frameworks import choices
from perfmodel.readers.merge import ACCUM, DP, MICRO
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

_MODEL = "model.model_config."
_ASYNC = "parallelism.tp_linear_async_communication"
# Each field's keys, and the default of LlamaConfig.
_SHAPE = {
    "layers": ("num_hidden_layers", 32),
    "hidden": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "ffn": ("intermediate_size", 11008),
    "vocab": ("vocab_size", 32000),
    "tied_embeddings": ("tie_word_embeddings", False),
    "kv_heads": ("num_key_value_heads", None),
    "qkv_bias": ("attention_bias", None),
    "sliding_window": ("sliding_window_size", None),
}
_PARALLEL = {
    "dp": "dp",
    "tp": "tp",
    "pp": "pp",
    "cp": "context_parallel_size",
    "ep": "expert_parallel_size",
}
_HARMLESS = r"""checkpoints data data_stages general logging metrics_logging profiler tokenizer
lighteval s3_upload doremi model\.(init_method|make_vocab_size_divisible_by)
tokens\.(train_steps|val_check_interval|limit_\w+) parallelism\.tp_recompute_allgather
optimizer\.(clip_grad|learning_rate_scheduler|weight_decay\w*|(optimizer_factory\.)?adam_\w+)
model\.model_config\.(\w+_token_id|initializer_range|is_\w+_config|max_position_embeddings)
model\.model_config\.(pretraining_tp|rms_norm_eps|rope_\w+|use_cache|hidden_act|z_loss_\w+)
model\.model_config\._(use_(qkv_packed|doc_masking)|fused_(rotary_emb|rms_norm))
model\.model_config\.(no_rope_layer|log_attn_probs|moe_config\.(router\w+|token_dispatcher_type))"""


def _read(config: ConfigKeys) -> None:
    _read_model(config)
    config.take("training.seq_len", "tokens.sequence_length")
    config.take(MICRO, "tokens.micro_batch_size")
    config.take(ACCUM, "tokens.batch_accumulation_per_replica")
    config.take("training.precision", "model.dtype", default="bf16")
    if config.flag("optimizer.accumulate_grad_in_fp32") is False:  # and then no fp32 copy is kept
        dtype = config.draft.fields.get("training.precision", "bf16")
        pure = dtype if dtype == "fp32" else f"{dtype}-pure"
        config.put("training.precision", pure, "optimizer.accumulate_grad_in_fp32")
    choices.read_optimizer(config, "optimizer.optimizer_factory.name")
    fused = ("optimizer.optimizer_factory.torch_adam_is_fused", "optimizer.torch_adam_is_fused")
    if config.flag(*fused) is False:
        config.put("training.optimizer_impl", "for-loop", *fused)
    config.switch("training.recompute", "full", "none", "parallelism.recompute_layer")
    if config.word("parallelism.recompute_granularity"):
        config.take("training.recompute", "parallelism.recompute_granularity")
    choices.read_attention(config, _MODEL + "_attn_implementation")

    for field, key in _PARALLEL.items():
        config.take(f"parallel.{field}", f"parallelism.{key}")
    config.take("parallel.zero", "optimizer.zero_stage")
    config.take("parallel.bucket_mb", "model.ddp_bucket_cap_mb")
    modes = {"reduce_scatter": True, "all_reduce": False}
    config.put("parallel.sp", config.choice(modes, "parallelism.tp_mode"), "parallelism.tp_mode")
    if config.flag(_ASYNC):
        config.put(
            "parallel.tp_overlap", config.draft.fields.get("parallel.tp", 1) > 1 or None, _ASYNC
        )
    if config.draft.fields.get("parallel.pp", 1) > 1 and not config.word("parallelism.pp_engine"):
        config.assume("parallel.schedule", "gpipe", "parallelism.pp_engine: afab")
    schedule = config.choice({"1f1b": "1f1b", "afab": "gpipe"}, "parallelism.pp_engine")
    config.put("parallel.schedule", schedule, "parallelism.pp_engine")
    if config.flag("parallelism.tp_recompute_allgather") is False:
        config.unmodelled(
            "parallelism.tp_recompute_allgather", "gathered activations are kept", memory="more"
        )
    for key in (f"{_MODEL}_fused_rotary_emb", f"{_MODEL}_fused_rms_norm"):
        if config.flag(key) is False:
            config.unmodelled(key, "an unfused kernel", memory="more")
    config.draft.unchecked.append("loading a checkpoint, and saving one")


def _read_model(config: ConfigKeys) -> None:
    for key in config.under(_MODEL[:-1]):
        kind = key.removeprefix(_MODEL)
        if kind.startswith("is_") and kind not in ("is_llama_config", "is_qwen2_config"):
            message = f"{key}: only Llama and Qwen2 shapes are read. Write the model as a job file."
            raise config.refusal(key, message, "model.name")
    config.put("model.family", "llama", _MODEL[:-1])
    for field, (key, default) in _SHAPE.items():
        if config.take(f"model.{field}", _MODEL + key) is None and default is not None:
            config.put(f"model.{field}", default, _MODEL + key)
            config.draft.assumptions.append(f"nanotron's default: {key}: {str(default).lower()}")
    for field in ("fused_qkv", "fused_gate_up"):
        config.put(f"model.{field}", True, _MODEL[:-1])
    moe = _MODEL + "moe_config."
    if config.under(moe[:-1]):
        config.take("model.experts", moe + "num_experts", default=8)
        config.take("model.experts_per_token", moe + "top_k", default=2)
        config.take("model.expert_ffn", moe + "moe_intermediate_size", default=1408)
        shared = moe + "shared_expert_intermediate_size"
        if config.flag(moe + "enable_shared_expert"):
            config.take("model.shared_expert_ffn", shared, default=5632)
        config.skip(shared)
        layers = config.words(moe + "layers")
        if layers and layers != ["-1"]:
            dense = config.draft.fields.get("model.layers", 0) - len(layers)
            config.put("model.dense_layers", max(dense, 0), moe + "layers")


def _finish(config: ConfigKeys, draft: Draft) -> None:
    config.remember(draft, f"parallelism.dp {_ASYNC}")
    written = config.draft.fields.get(DP)
    if written and DP not in draft.fields:
        draft.assumptions.append(
            f"parallelism.dp ({written}) gives way to the GPUs that were given"
        )


def _refusals(job: Job, _: Draft) -> Iterator[str]:
    """trainer.py and parallel/pipeline_parallel/engine.py."""
    parallel = job.parallel
    if parallel.cp > 1:
        yield "context parallelism, which only a Qwen2 shape has, and only from a checkpoint"
    if parallel.schedule != "gpipe" and job.training.grad_accum < parallel.pp - 1:
        yield "too few micro-batches for 1F1B"


def _mode_keys(job: Job, draft: Draft) -> Keys:
    """A row-parallel matrix refuses asynchronous traffic with `ALL_REDUCE`, even on one rank."""
    if job.parallel.tp == 1:
        return {}
    if job.parallel.sp:
        return {"parallelism.tp_mode": "REDUCE_SCATTER"}
    off = {_ASYNC: False} if is_on(draft.written.get(_ASYNC)) else {}
    return {"parallelism.tp_mode": "ALL_REDUCE", **off}


FORMAT = Format(
    title="nanotron",
    framework="nanotron",
    read=_read,
    finish=_finish,
    harmless=_HARMLESS,
    spellings={
        **{f"parallel.{field}": f"parallelism.{key}" for field, key in _PARALLEL.items()},
        MICRO: "tokens.micro_batch_size",
        ACCUM: "tokens.batch_accumulation_per_replica",
        "training.seq_len": "tokens.sequence_length",
        "training.recompute": lambda job, _: {
            "parallelism.recompute_layer": job.training.recompute != "none"
        },
        "parallel.zero": "optimizer.zero_stage",
        "parallel.sp": _mode_keys,
    },
    choices={"parallel.zero": (0, 1), "training.recompute": ("none", "full")},
    refusals=_refusals,
)
