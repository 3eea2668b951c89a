"""Lay one draft over another, so that the later value wins and nothing stale clashes with it."""

from collections.abc import Iterable, Mapping
from typing import Any

from perfmodel.spec.draft import Draft
from perfmodel.spec.resolve import ADAPTER_KEYS
from perfmodel.spec.values import as_int

GPUS, NODES, DP = "hardware.gpus", "hardware.nodes", "parallel.dp"
MICRO, ACCUM, GLOBAL = "training.micro_batch", "training.grad_accum", "training.global_batch"
SEQ_LEN, PRECISION, LOSS = "training.seq_len", "training.precision", "training.loss"
RECOMPUTE, OFFLOAD = "training.recompute", "training.offload"
ENGINE, ZERO = "parallel.engine", "parallel.zero"
PROMPT, COMPLETION = "generation.prompt_len", "generation.completion_len"
_SPLITS = ("parallel.tp", "parallel.pp", "parallel.cp")
_CARD = tuple(f"hardware.{name}" for name in ("memory_gib", "tflops", "bandwidth_gbs", "link_gbs"))
PP, CHUNKS, STAGE_LAYERS = "parallel.pp", "parallel.chunks", "parallel.stage_layers"
END_STAGES = ("parallel.first_stage_layers", "parallel.last_stage_layers")
_QUANTISED = tuple(
    f"training.{name}"
    for name in ("quantization", "upcast_frozen", "quantize_experts", "double_quantization")
)
ADAPTERS = tuple(f"training.{name}" for name in (*ADAPTER_KEYS, "train_embeddings"))


def merge(draft: Draft, later: Draft) -> None:
    """Change `draft` in place."""
    if draft.fields:
        nodes = _nodes_at_same_density(draft.fields, later.fields)
        for stale in list(_stale(draft.fields, later.fields)):
            draft.fields.pop(stale, None)
            draft.origins.pop(stale, None)
        if nodes:
            draft.fields[NODES] = nodes
    for name in later.fields:
        draft.origins.pop(name, None)
    draft.fields.update(later.fields)
    draft.origins.update(later.origins)
    draft.assumptions += later.assumptions
    draft.warnings += later.warnings
    draft.unmodelled += later.unmodelled
    draft.effects |= later.effects
    draft.unchecked += later.unchecked
    draft.open_questions += later.open_questions
    draft.guesses += later.guesses


def whole_number(fields: Mapping[str, Any], name: str) -> int | None:
    """A field as a positive count. A value that is none is left for `resolve` to refuse."""
    try:
        number = as_int(fields[name]) if fields.get(name) is not None else 0
    except ValueError:
        return None
    return number if number > 0 else None


def names_a_model(fields: Mapping[str, Any]) -> bool:
    """Whether these fields bring a model of their own, rather than change one."""
    return "model.name" in fields or has_shape(fields)


def has_shape(fields: Mapping[str, Any]) -> bool:
    return "model.hidden" in fields and ("model.layers" in fields or "model.depths" in fields)


def _stale(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterable[str]:
    """The old fields that only followed from values which `new` replaces."""

    def changed(*names: str) -> bool:
        return any(name in new and not _same(old.get(name), new[name]) for name in names)

    if names_a_model(new):
        yield from (name for name in old if name.startswith("model."))
    if "hardware.gpu" in old and changed("hardware.gpu"):
        yield from _CARD
    if GPUS in old and changed(GPUS):
        yield from (NODES, "parallel.shard_group")
    elif (whole_number(old, NODES) or 0) > (whole_number(new, GPUS) or float("inf")):
        yield NODES
    both = {**old, **new}
    if GPUS in both and changed(GPUS, *_SPLITS) and _ranks(both) != whole_number(both, GPUS):
        yield DP
    if DP in old and changed(DP) and _ranks(both) != whole_number(old, GPUS):
        yield from (GPUS, NODES)
    if changed(GLOBAL):
        yield ACCUM
    if changed(ACCUM) or (ACCUM in old and changed(MICRO, GPUS, DP, *_SPLITS)):
        yield GLOBAL
    if changed("training.method"):
        method = str(new["training.method"]).strip().lower()
        yield from _QUANTISED if method != "qlora" else ()
        yield from ADAPTERS if method == "full" else ()
    if changed("parallel.zero") and old.get("parallel.engine") == "ddp":
        yield "parallel.engine"
    if changed("training.recompute"):
        yield from ("training.recompute_fraction", "training.recompute_modules")
    if changed("training.seq_len"):
        yield from ("training.mean_seq_len", "training.document_len")
    if changed(PROMPT, COMPLETION) and both.keys() >= {PROMPT, COMPLETION}:
        yield SEQ_LEN
    if changed(PP):
        yield from END_STAGES
    if changed(PP, CHUNKS, *END_STAGES, "model.name", "model.layers"):
        yield STAGE_LAYERS
    if whole_number(new, PP) == 1:
        yield CHUNKS
    if whole_number(new, "parallel.tp") == 1:
        yield from ("parallel.sp", "parallel.etp", "parallel.tp_overlap")


def _same(old: object, new: object) -> bool:
    return str(old).strip().lower() == str(new).strip().lower()


def _ranks(fields: Mapping[str, Any]) -> int:
    ranks = 1
    for name in (DP, *_SPLITS):
        ranks *= whole_number(fields, name) or 1
    return ranks


def _nodes_at_same_density(old: Mapping[str, Any], new: Mapping[str, Any]) -> int | None:
    """A file that spreads its GPUs over several nodes says how many a node has: keep that."""
    gpus, nodes = whole_number(old, GPUS), whole_number(old, NODES)
    wanted = whole_number(new, GPUS)
    if not (gpus and nodes and wanted) or nodes == 1 or gpus % nodes:
        return None
    per_node = gpus // nodes
    return wanted // per_node if wanted % per_node == 0 else None
