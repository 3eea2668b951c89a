"""The JSON that torchtitan saves of a Python config (`debug.save_config_file`).

It holds no class names, so what a part is shows only in the fields that it has.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, Keys, Unmodelled
from perfmodel.readers.frameworks import choices, torchtitan
from perfmodel.readers.frameworks.torchtitan_keys import MODE, SPELLINGS
from perfmodel.readers.frameworks.torchtitan_pipeline import BATCH
from perfmodel.readers.frameworks.torchtitan_shape import read_shape
from perfmodel.readers.merge import ACCUM, DP, GLOBAL, LOSS, MICRO, RECOMPUTE, SEQ_LEN, ZERO
from perfmodel.spec.draft import Draft, Effect
from perfmodel.spec.job import Job

_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank"
_STEP, _CONTEXT = "training.num_tokens_per_train_step", "training.max_context_length"
_REMAT, _CHECKPOINT = "activation_remat", "activation_checkpoint"
_SAVED, _RECOMPUTED = f"{_REMAT}.save_regions", f"{_REMAT}.recompute_regions"
_SIZE = "parallelism.pipeline_parallel_microbatch_size"
_OF_SHARDING = ("_degree", "_after_forward")
_CHUNKS = 8  # of the loss, as the memory model has them
_RENAMED = {
    "parallelism.pipeline_parallel_module_fqns": "parallelism.module_fqns",
    "model_spec.model.": "model.",
}
_UNMODELLED: Unmodelled = {
    "more": {
        "optim.ema": "a running mean of the weights",
        "model.mtp_layers": "multi-token prediction",
        "model.vision_encoder": "the image encoder",
        "parallelism.fsdp_defer_gradient_reduction": "gradients stay whole",
    },
    None: {"dist_moe_runtime": "the experts' own runtime", "override.imports": "replaced parts"},
}


def _canonical(key: str) -> str:
    for theirs, ours in _RENAMED.items():
        key = key.replace(theirs, ours)
    return key


def _read(config: ConfigKeys) -> None:
    sizes = read_shape(config)
    if config.key(_TOKENS):
        _as_samples(config)
    torchtitan.read_training(config)
    config.take("parallel.sp", "parallelism.enable_sequence_parallel")
    if config.draft.fields.get("parallel.tp", 1) == 1:
        config.put("parallel.sp", False, "parallelism.enable_sequence_parallel")
    if config.key(MODE):
        torchtitan.read_recomputation(config)
    else:
        _read_recomputation(config, "experts" in sizes)
    _read_optimizer(config)
    _read_kernels(config)
    config.unmodelled_by_effect(_UNMODELLED)


def _as_samples(config: ConfigKeys) -> None:
    """Put the batches, which count tokens, under the keys that counted samples."""
    tokens = max(config.number(_TOKENS) or 1, 1)
    length = config.number(_CONTEXT) or tokens
    length = tokens if tokens % length else length
    is_piped = (config.number("parallelism.pipeline_parallel_degree") or 1) > 1
    count = (config.number("parallelism.num_pp_microbatches") or 1) if is_piped else 1
    for older, key, value in (
        ("training.seq_len", _CONTEXT, length),
        (BATCH[0], _TOKENS, tokens // length * count),
        (_SIZE, _TOKENS, tokens // length),
        ("training.global_batch_size", _STEP, (config.number(_STEP) or -1) // length),
    ):
        config.values[older], config.written[older] = value, key
    config.draft.assumptions.append(
        "attention spans a whole sample; packed documents are faster (training.document_len)"
    )


def _read_recomputation(config: ConfigKeys, has_experts: bool) -> None:
    """distributed/activation_remat.py, and activation_checkpoint.py before it."""
    saved, recomputed = config.words(_SAVED), config.words(_RECOMPUTED)
    budget = f"{_CHECKPOINT}.memory_budget"
    if not (config.under(_REMAT) or config.under(_CHECKPOINT)):
        config.put(RECOMPUTE, "none", _REMAT)
    elif saved == ["*"] and all("routed_experts" in region for region in recomputed):
        config.put(RECOMPUTE, "selective", _SAVED)
        config.put("training.recompute_modules", ("norms", "activation"), _SAVED)
        if recomputed and has_experts:
            config.unmodelled(_RECOMPUTED, "a part of the experts is recomputed", memory="less")
    elif saved or config.key(budget):
        key = _SAVED if saved else budget
        config.put(RECOMPUTE, "selective", key)
        config.unmodelled(key, "taken as selective", {RECOMPUTE: "none"}, {RECOMPUTE: "full"})
    else:
        by_operator = config.key(f"{_CHECKPOINT}.force_recompute_mm_shapes_by_fqns")
        config.put(RECOMPUTE, "selective" if by_operator else "full", _SAVED, _CHECKPOINT)


def _read_optimizer(config: ConfigKeys) -> None:
    key = config.key("optim.optimizer.optimizers", "optimizer.param_groups") or ""
    groups = str(config.values.get(key)).lower()
    if "ns_steps" in groups or "muon" in groups:
        config.put(choices.OPTIMIZER, "muon", key)
    if "'bfloat16'" in groups:
        config.unmodelled(key, "the moments are in 16 bits", memory="less")


def _read_kernels(config: ConfigKeys) -> None:
    regions = config.words(key := "model.local_compile_regions")
    config.put("training.fused_kernels", "fused_binary_activation" in regions or None, key)
    if chunks := config.number("loss.num_chunks"):
        config.put(LOSS, "chunked", "loss.num_chunks")
        config.put("training.chunk_style", "recomputed", "loss.num_chunks")
        if chunks != _CHUNKS:
            effect: Effect = "more" if chunks < _CHUNKS else "less"
            config.unmodelled("loss.num_chunks", f"taken as {_CHUNKS}", memory=effect)
    elif "loss" in regions:
        config.put(LOSS, "fused", key)
    if config.flag(key := "training.disable_cuda_graphs") is False:
        config.put("training.cuda_graphs", True, key)


def _batch_keys(job: Job, draft: Draft) -> Keys:
    training = job.training
    is_written = training.grad_accum > 1 or GLOBAL in draft.fields
    return {
        _CONTEXT: training.seq_len,
        _TOKENS: training.micro_batch * training.seq_len,
        _STEP: training.global_batch * training.seq_len if is_written else -1,
    } | ({"parallelism.num_pp_microbatches": training.grad_accum} if job.parallel.pp > 1 else {})


def _layout_keys(job: Job, draft: Draft) -> Keys:
    older = SPELLINGS[DP]
    assert callable(older)
    keys = {key: value for key, value in older(job, draft).items() if key.endswith(_OF_SHARDING)}
    return keys | _batch_keys(job, draft)


def _refusals(job: Job, draft: Draft) -> Iterator[str]:
    yield from torchtitan.FORMAT.refusals(job, draft)
    read, origins = draft.fields, draft.origins
    if job.training.recompute != read[RECOMPUTE] and (
        job.training.recompute != "full" or _SAVED not in str(origins.get(RECOMPUTE))
    ):
        yield "a policy of recomputation that is chosen by its class"
    if _TOKENS not in str(origins.get(MICRO)) and job.training.micro_batch != read[MICRO]:
        yield "a batch in tokens, which came later"


def _launch_note(job: Job, after: Job) -> str:
    changes = job.training.recompute != after.training.recompute
    return "Set these in the recipe" + ", with FullActivationRematConfig()" * changes + "."


FORMAT = replace(
    torchtitan.FORMAT,
    read=_read,
    canonical=_canonical,
    spellings={
        **dict.fromkeys((MICRO, ACCUM, SEQ_LEN), _batch_keys),
        **dict.fromkeys((DP, ZERO, "parallel.tp"), _layout_keys),
        RECOMPUTE: lambda job, _: {_SAVED: [] if job.training.recompute == "full" else ["*"]},
        "training.offload": SPELLINGS["training.offload"],
    },
    refusals=_refusals,
    launch_note=_launch_note,
)
