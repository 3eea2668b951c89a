"""A job's fields as Megatron's arguments."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise

from perfmodel.readers.config_keys import Keys, Spelling, is_on
from perfmodel.readers.frameworks.choices import GROUPED
from perfmodel.readers.frameworks.megatron_layers import HYBRID
from perfmodel.readers.frameworks.megatron_layout import (
    CHUNK_COUNTS,
    COUNTED_ENDS,
    DISPATCHER,
    DISPATCHERS,
    END_LAYERS,
    LAYERS_PER_CHUNK,
    LAYOUT,
    MODULES,
    OLD_RECOMPUTE,
    SIZES,
    argument,
    canonical,
)
from perfmodel.readers.frameworks.stages import chunk_layers
from perfmodel.readers.merge import ACCUM, CHUNKS, GLOBAL, MICRO, PP, RECOMPUTE, STAGE_LAYERS, ZERO
from perfmodel.spec.draft import Draft
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job
from perfmodel.spec.layout import mesh_of
from perfmodel.spec.settled import settled_of

_MODULE_NAMES = {
    "attention": "core_attn",
    "norms": "layernorm",
    "latent": "mla_up_proj",
    "mlp": "mlp",
    "experts": "moe",
    "shared-experts": "shared_experts",
    "activation": "moe_act",
}
_DISPATCHER_NAMES = {ours: theirs for theirs, ours in DISPATCHERS.items()}
_EVAL_BATCH, _EXPERT_OVERLAP = "eval_global_batch_size", "overlap_moe_expert_parallel_comm"
_SCHEDULES = ("step_batch_size_schedule", "rampup_batch_size")


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """`validate_args` in training/arguments.py, and core/transformer/transformer_config.py."""
    training, parallel = job.training, job.parallel
    uneven = (parallel.first_stage_layers, parallel.last_stage_layers) != (None, None)
    if uneven and parallel.chunks > 1 and _hybrid_key(draft):
        yield "the end stages' flags beside chunks in a hybrid's pattern"
    if job.model.experts and parallel.tp > 1 and not parallel.sp:
        yield "experts under tensor parallelism without sequence parallelism"
    if parallel.cp > 1 and (training.attention == "eager" or training.seq_len % (2 * parallel.cp)):
        yield "context parallelism with unfused attention, or over unequal slices"
    if any(training.seq_len > limit for limit in _numbers(draft, "max_position_embeddings")):
        yield "a length over max_position_embeddings"
    if any(size % (training.micro_batch * parallel.dp) for size in _other_batches(job, draft)):
        yield "a scheduled or an evaluation batch that the micro-batches don't divide"
    for what, is_asked, keys in _conflicts(job, draft):
        yield from (f"{what} beside {key}" for key in _written(draft, *keys.split()) if is_asked)


def _conflicts(job: Job, draft: Draft) -> Iterator[tuple[str, bool, str]]:
    """Each a setting, whether the job has it, and the arguments that rule it out."""
    parallel, full = job.parallel, job.training.recompute == "full"
    tp, pp, cp, ep, chunks = mesh_of(job)
    other_stage = parallel.zero != draft.fields.get(ZERO)
    yield (
        "another stage",
        other_stage,
        "use_megatron_fsdp use_custom_fsdp use_torch_fsdp2 deepspeed",
    )
    sharded_only = "fp8_param_gather fp4_param_gather use_precision_aware_optimizer"
    yield "no distributed optimizer", not parallel.zero, sharded_only
    yield "a pipeline or split experts", pp * ep > 1, "use_torch_fsdp2"
    other_split = (cp, ep) != tuple(draft.fields.get(f"parallel.{n}", 1) for n in ("cp", "ep"))
    yield "another cp or ep", other_split, "deepspeed hierarchical_context_parallel_sizes"
    yield "no chunks", chunks == 1, "overlap_param_gather_with_optimizer_step"
    yield "chunks on two stages", chunks > 1 and pp == 2, "no_overlap_p2p_communication"
    unsuited = full or ep == 1 or pp > chunks == 1
    yield "full recomputation, whole experts or no chunks", unsuited, _EXPERT_OVERLAP
    yield "sequence parallelism or no tp", parallel.sp or tp == 1, "distribute_saved_activations"
    whole_steps = _value(draft, "cuda_graph_impl") == "full_iteration"
    yield "full recomputation", full and not whole_steps, "cuda_graph_impl enable_cuda_graph"


def _other_batches(job: Job, draft: Draft) -> list[int]:
    """The global batches that the job passes through, or is evaluated at."""
    sizes = [] if _written(draft, "eval_micro_batch_size") else _numbers(draft, _EVAL_BATCH)
    if job.training.global_batch == draft.fields.get(GLOBAL):
        steps = re.findall(r":(\d{1,9})", str(_value(draft, _SCHEDULES[0])))
        sizes += [*map(int, steps), *_numbers(draft, _SCHEDULES[1])[:2]]
    return sizes


def launch_note(job: Job, after: Job) -> str | None:
    splits = job.parallel.tp * job.parallel.cp == 1 < after.parallel.tp * after.parallel.cp
    if splits and after.parallel.zero < 2 and gpu_of(after.hardware).architecture != "blackwell":
        return "Launch it with CUDA_DEVICE_MAX_CONNECTIONS=1."
    return None


def _value(draft: Draft, key: str) -> object:
    return draft.written.get(argument(draft, key))


def _numbers(draft: Draft, key: str) -> list[int]:
    return [int(number) for number in re.findall(r"\b\d{1,12}\b", str(_value(draft, key)))]


def _written(draft: Draft, *keys: str) -> list[str]:
    return [key for key in keys if is_on(_value(draft, key))]


def _hybrid_key(draft: Draft) -> str | None:
    return next(iter(_written(draft, *HYBRID)), None)


def _arguments(draft: Draft, keys: Keys) -> Keys:
    return {argument(draft, key): value for key, value in keys.items()}


def _field(name: str, field: str) -> Spelling:
    section, _, key = field.partition(".")
    return lambda job, draft: {argument(draft, name): getattr(getattr(job, section), key)}


def _recompute_keys(job: Job, draft: Draft) -> Keys:
    training, parallel = job.training, job.parallel
    full, some = training.recompute == "full", training.recompute_fraction < 1
    layers = training.recompute_fraction * job.model.layers / parallel.pp / parallel.chunks
    keys = {
        "recompute_granularity": None if training.recompute == "none" else training.recompute,
        "recompute_method": ("block" if some else "uniform") if full else None,
        "recompute_num_layers": (max(round(layers), 1) if some else 1) if full else None,
        "recompute_modules": [_MODULE_NAMES[name] for name in training.recompute_modules] or None,
    }
    # The older flags would overrule the granularity, so they go, and it is written out.
    old = _written(draft, *OLD_RECOMPUTE)
    if not full:
        old += _written(draft, "checkpoint_activations", "distribute_saved_activations")
    return _arguments(draft, keys | dict.fromkeys(old))


def _stage_keys(job: Job, draft: Draft) -> Keys:
    parallel, counts = job.parallel, chunk_layers(job)
    ends = (parallel.first_stage_layers, parallel.last_stage_layers)
    keys: Keys = {SIZES["pp"]: parallel.pp, **dict(zip(END_LAYERS, ends, strict=True))}
    if key := _hybrid_key(draft):
        main, slash, rest = str(draft.written[argument(draft, key)]).partition("/")
        letters = main.strip("'\" ").replace("|", "")
        if parallel.stage_layers or parallel.chunks > 1:
            cuts = pairwise(accumulate(counts, initial=0))
            letters = "|".join(letters[start:end] for start, end in cuts)
        return _arguments(draft, keys | {key: letters + slash + rest})
    keys |= dict.fromkeys((LAYOUT, *COUNTED_ENDS, LAYERS_PER_CHUNK, CHUNK_COUNTS[0]))
    origin = draft.origins.get(STAGE_LAYERS)
    by_layers = CHUNKS in draft.fields and CHUNKS not in draft.origins
    as_read = origin and canonical(origin.key) in COUNTED_ENDS
    ends_counted = sum(argument(draft, key) in draft.written for key in COUNTED_ENDS)
    divides = (job.model.layers + ends_counted) % len(counts) == 0
    if as_read and divides and parallel.stage_layers == draft.fields[STAGE_LAYERS]:
        keys |= {key: draft.written.get(argument(draft, key)) for key in COUNTED_ENDS}
    elif parallel.stage_layers:
        layers = "|".join(f"t*{count}" * (count > 0) for count in counts)
        return _arguments(draft, keys | {LAYOUT: f"E{layers}{'m' * job.model.mtp_layers}L"})
    if parallel.chunks > 1 and by_layers and ends == (None, None):
        keys[LAYERS_PER_CHUNK] = max(counts)
    elif parallel.chunks > 1:
        keys[CHUNK_COUNTS[0]] = parallel.chunks
    return _arguments(draft, keys)


def _attention_keys(job: Job, draft: Draft) -> Keys:
    eager, origin = job.training.attention == "eager", draft.origins.get("training.attention")
    if origin and canonical(origin.key) != "attention_backend":
        return {argument(draft, "use_flash_attn"): not eager}
    return {argument(draft, "attention_backend"): "unfused" if eager else "flash"}


def _accumulation_keys(job: Job, draft: Draft) -> Keys:
    written = GLOBAL in draft.fields or job.training.grad_accum > 1
    keys: Keys = {"global_batch_size": job.training.global_batch if written else None}
    if job.training.global_batch != draft.fields.get(GLOBAL):  # a schedule would overrule it
        keys |= dict.fromkeys(_written(draft, *_SCHEDULES))
    return _arguments(draft, keys)


def _sequence_keys(job: Job, draft: Draft) -> Keys:
    """Megatron overlaps the tensor-parallel traffic only with sequence parallelism."""
    parallel = job.parallel
    gone = [] if parallel.sp and parallel.tp > 1 else _written(draft, "tp_comm_overlap")
    return _arguments(draft, {"sequence_parallel": parallel.sp, **dict.fromkeys(gone)})


def _optimizer_keys(job: Job, draft: Draft) -> Keys:
    """Only the distributed optimizer gathers parameters."""
    sharded = job.parallel.zero > 0
    gathers = ("overlap_param_gather", "overlap_param_gather_with_optimizer_step")
    gone = [] if sharded else _written(draft, *gathers)
    return _arguments(draft, {"use_distributed_optimizer": sharded, **dict.fromkeys(gone)})


def _length_keys(job: Job, draft: Draft) -> Keys:
    """Megatron refuses both names at once."""
    key = (_written(draft, "encoder_seq_length") or ["seq_length"])[0]
    return {argument(draft, key): job.training.seq_len}


LAYOUT_SPELLINGS: dict[str, Spelling] = {
    **{f"parallel.{field}": _field(key, f"parallel.{field}") for field, key in SIZES.items()},
    **dict.fromkeys((PP, CHUNKS, STAGE_LAYERS), _stage_keys),
    **dict.fromkeys((RECOMPUTE, "training.recompute_fraction", MODULES), _recompute_keys),
    "parallel.sp": _sequence_keys,
    "parallel.etp": _field("expert_tensor_parallel_size", "parallel.etp"),
    ZERO: _optimizer_keys,
    GROUPED: _field("moe_grouped_gemm", GROUPED),
    DISPATCHER: lambda job, draft: {
        argument(draft, "moe_token_dispatcher_type"): _DISPATCHER_NAMES[settled_of(job).dispatcher]
    },
}
SPELLINGS: dict[str, Spelling] = {
    **LAYOUT_SPELLINGS,
    MICRO: _field("micro_batch_size", MICRO),
    ACCUM: _accumulation_keys,
    "training.seq_len": _length_keys,
    "training.attention": _attention_keys,
    "training.dense_mask": lambda job, draft: {
        argument(draft, "no_create_attention_mask_in_dataloader"): not job.training.dense_mask
    },
}
