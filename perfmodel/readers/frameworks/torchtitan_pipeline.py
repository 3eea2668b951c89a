"""torchtitan's pipeline: its micro-batches, its schedule, and the layers of each stage."""

import re
from itertools import accumulate, pairwise

from perfmodel.readers.config_keys import ConfigKeys, Keys
from perfmodel.readers.frameworks.stages import chunk_layers
from perfmodel.readers.merge import (
    ACCUM,
    CHUNKS,
    END_STAGES,
    GLOBAL,
    MICRO,
    PP,
    STAGE_LAYERS,
    whole_number,
)
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

BATCH = ("training.local_batch_size", "training.batch_size")
LOOPED_CHUNKS = 2  # stages on each rank under a looped schedule, unless the file says otherwise
_PARTS = "parallelism.module_fqns_per_model_part"
_PER_STAGE = "parallelism.pipeline_parallel_layers_per_stage"
# The embeddings and the head each count as so many layers, and by default as one.
_ENDS = tuple(f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last"))
_V_SHAPED = "zbv|dualpipe"  # PyTorch's is DualPipeV, which holds one copy of the weights


def keys_of(name: str) -> tuple[str, ...]:
    """A setting's key in each of the sections that has had it."""
    return tuple(f"{section}.{name}" for section in ("parallelism", "training", "experimental"))


def _is_of_2024(config: ConfigKeys) -> bool:
    return any(key in config.values for key in keys_of("pipeline_parallel_degree")[1:])


def read_pipeline(config: ConfigKeys, local: int, pp: int) -> None:
    """The local batch is cut into micro-batches: by their size, or in 2024 by their count."""
    sizes, counts = (keys_of(f"pipeline_parallel_microbatch{end}") for end in ("_size", "es"))
    count = config.number(*counts) or (pp if _is_of_2024(config) else 0)
    micro = config.number(*sizes) or (local // count if count > 0 else 1)
    if micro < 1 or local % micro:
        message = f"the local batch of {local} can't be cut into equal micro-batches. Change it."
        raise config.refusal(config.key(*BATCH) or "", message, MICRO)
    config.put(MICRO, micro, *sizes, *counts)
    if GLOBAL not in config.draft.fields:
        config.put(ACCUM, local // micro, *BATCH)
    keys = keys_of("pipeline_parallel_schedule")
    schedule = config.word(*keys)
    if re.search(f"interleaved|looped|{_V_SHAPED}", schedule):
        config.put(CHUNKS, LOOPED_CHUNKS, *keys)
    if re.search("gpipe|looped", schedule):
        config.put("parallel.schedule", "gpipe", *keys)
    elif re.search(f"zero|{_V_SHAPED}", schedule):
        config.put("parallel.schedule", "zero-bubble", *keys)
    splits = ("split_points", "schedule_csv")
    named = " ".join(key for name in splits for key in keys_of(f"pipeline_parallel_{name}"))
    config.unmodelled_if_on({named: "the layers are taken as spread evenly"})


def settle_stages(config: ConfigKeys, draft: Draft, layers: int) -> None:
    """As `pipeline_llm` in distributed/pipeline_parallel.py deals the layers."""
    fields, pp = draft.fields, whole_number(draft.fields, PP) or 1
    key = config.key(_PARTS, _PER_STAGE, *_ENDS) or keys_of("pipeline_parallel_degree")[0]
    usual = 0 if _is_of_2024(config) else 1
    first, last = (usual if (count := config.number(end)) is None else count for end in _ENDS)
    draft.written |= {key: config.values.get(key) for key in (_PARTS, _PER_STAGE)}
    draft.written |= dict(zip(_ENDS, (first, last), strict=True))
    if pp == 1 or _is_of_2024(config) or config.given.keys() & {STAGE_LAYERS, *END_STAGES}:
        return
    stages, chosen = pp * (whole_number(fields, CHUNKS) or 1), config.given.keys() & {PP, CHUNKS}
    if not chosen and (per_stage := config.number(_PER_STAGE)):
        stages = max(-(-(layers + first + last) // per_stage), 1)
    share, left = divmod(layers + first + last, stages)
    counts = [share + (stage < left) for stage in range(min(stages, layers + len(_ENDS)))]
    counts[0], counts[-1] = counts[0] - first, counts[-1] - last
    if key == _PARTS and not chosen:
        counts = _listed(config)
    if len(counts) % pp or sum(counts) != layers or min(counts) < 0:
        config.unmodelled(key, f"this does not deal {layers} layers to {pp} ranks; they go evenly")
        return
    if len(counts) > pp or CHUNKS in fields:
        fields[CHUNKS] = len(counts) // pp
    schedule = config.word(*keys_of("pipeline_parallel_schedule"))
    if re.search(_V_SHAPED, schedule) and len(counts) == 2 * pp:  # down the ranks, and back up
        counts = [counts[rank] + counts[-1 - rank] for rank in range(pp)]
    if first or last or key == _PARTS:
        config.settle(draft, STAGE_LAYERS, tuple(counts), key)


def _listed(config: ConfigKeys) -> list[int]:
    parts = config.values[_PARTS]
    if not (isinstance(parts, list) and parts and all(isinstance(part, list) for part in parts)):
        raise config.bad_value(_PARTS, "write a list of module names for each stage", STAGE_LAYERS)
    return [sum(str(name).startswith("layers.") for name in part) for part in parts]


def stage_keys(job: Job, draft: Draft) -> Keys:
    parallel = job.parallel
    if parallel.pp == 1 or (
        parallel.stage_layers and parallel.chunks == draft.fields.get(CHUNKS, 1)
    ):
        return {}
    if (
        not parallel.stage_layers
    ):  # it was predicted with even stages, so the file must ask for them
        return {_PARTS: None, _PER_STAGE: None, **dict.fromkeys(_ENDS, 0)}
    if not draft.written.get(_PARTS):  # each rank gets as many layers, in any number of chunks
        return {_PER_STAGE: None}
    cuts = pairwise(accumulate(chunk_layers(job), initial=0))
    parts = [[f"layers.{index}" for index in range(start, end)] for start, end in cuts]
    return {_PARTS: [["tok_embeddings", *parts[0]], *parts[1:-1], [*parts[-1], "norm", "output"]]}
