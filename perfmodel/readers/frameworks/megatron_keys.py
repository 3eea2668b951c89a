"""A job's fields as Megatron's arguments."""

from itertools import accumulate, pairwise

from perfmodel.readers.config_keys import Keys, Spelling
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
from perfmodel.spec.job import Job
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


def runs(job: Job, draft: Draft) -> bool:
    """A hybrid's chunks are written into its pattern, which rules out the end stages' flags."""
    parallel = job.parallel
    uneven = (parallel.first_stage_layers, parallel.last_stage_layers) != (None, None)
    return not (uneven and parallel.chunks > 1 and _hybrid_key(draft))


def _hybrid_key(draft: Draft) -> str | None:
    return next((key for key in HYBRID if argument(draft, key) in draft.written), None)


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
    old = [key for key in OLD_RECOMPUTE if argument(draft, key) in draft.written]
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
    return {argument(draft, "global_batch_size"): job.training.global_batch if written else None}


LAYOUT_SPELLINGS: dict[str, Spelling] = {
    **{f"parallel.{field}": _field(key, f"parallel.{field}") for field, key in SIZES.items()},
    **dict.fromkeys((PP, CHUNKS, STAGE_LAYERS), _stage_keys),
    **dict.fromkeys((RECOMPUTE, "training.recompute_fraction", MODULES), _recompute_keys),
    "parallel.sp": _field("sequence_parallel", "parallel.sp"),
    "parallel.etp": _field("expert_tensor_parallel_size", "parallel.etp"),
    ZERO: lambda job, draft: {argument(draft, "use_distributed_optimizer"): job.parallel.zero > 0},
    GROUPED: _field("moe_grouped_gemm", GROUPED),
    DISPATCHER: lambda job, draft: {
        argument(draft, "moe_token_dispatcher_type"): _DISPATCHER_NAMES[settled_of(job).dispatcher]
    },
}
SPELLINGS: dict[str, Spelling] = {
    **LAYOUT_SPELLINGS,
    MICRO: _field("micro_batch_size", MICRO),
    ACCUM: _accumulation_keys,
    "training.seq_len": _field("seq_length", "training.seq_len"),
    "training.attention": _attention_keys,
    "training.dense_mask": lambda job, draft: {
        argument(draft, "no_create_attention_mask_in_dataloader"): not job.training.dense_mask
    },
}
