"""A job's fields in verl's keys."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import Keys, Spelling
from perfmodel.readers.frameworks.megatron_layout import SIZES
from perfmodel.readers.frameworks.verl_batches import (
    LOGPROB_BATCH,
    MINI,
    logprob_keys,
    micro_batch_keys,
)
from perfmodel.readers.frameworks.verl_config import (
    ACTOR,
    FSDP,
    MEGATRON,
    MODEL,
    REF,
    ROLLOUT,
    STRATEGY,
    TRANSFORMER,
)
from perfmodel.readers.merge import (
    ACCUM,
    COMPLETION,
    END_STAGES,
    ENGINE,
    GLOBAL,
    GPUS,
    LOSS,
    MICRO,
    NODES,
    OFFLOAD,
    PP,
    PROMPT,
    RECOMPUTE,
    SEQ_LEN,
    STAGE_LAYERS,
    ZERO,
)
from perfmodel.spec.draft import Draft
from perfmodel.spec.fields import value_of
from perfmodel.spec.job import Job

PER_NODE, NODE_COUNT = "trainer.n_gpus_per_node", "trainer.nnodes"
LENGTHS = {PROMPT: "data.max_prompt_length", COMPLETION: "data.max_response_length"}
ULYSSES = (f"{ACTOR}ulysses_sequence_parallel_size", f"{FSDP}ulysses_sequence_parallel_size")
# vLLM's settings, each with its key and verl's default.
OF_VLLM = {
    "generation.sleep": (f"{ROLLOUT}free_cache_engine", True),
    "generation.memory_fraction": (f"{ROLLOUT}gpu_memory_utilization", 0.5),
    "generation.tp": (f"{ROLLOUT}tensor_model_parallel_size", 2),
}
MOVED = "generation.offload"
BETWEEN_PHASES = {"optimizer": "optimizer_offload", "params": "param_offload"}


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """`validate_config` in utils/config.py, and workers/config/actor.py."""
    training, parallel, generation = job.training, job.parallel, job.generation
    assert generation
    made = generation.rollout_batch or training.global_batch
    if training.global_batch != draft.fields.get(GLOBAL) and (
        training.global_batch % generation.samples_per_prompt or made % training.global_batch
    ):
        yield "an update that is no whole part of a round's prompts"
    is_megatron = parallel.engine == "megatron"
    if made % (parallel.dp * training.micro_batch if is_megatron else job.hardware.gpus):
        yield "a round that the GPUs don't divide"
    if parallel.cp > 1 and not generation.padding_free:
        yield "sequence parallelism without use_remove_padding"
    if "params" in training.offload and parallel.engine != "fsdp2":
        yield "offload_policy without FSDP2"
    if job.model.experts and parallel.tp > 1 and not parallel.sp:
        yield "experts under tensor parallelism without sequence parallelism"
    is_uneven = not draft.fields.keys().isdisjoint((*END_STAGES, STAGE_LAYERS))
    if parallel.pp != draft.fields.get(PP, 1) and (is_uneven or job.model.layers % parallel.pp):
        yield "a pipeline with uneven stages"


def _gpu_keys(job: Job, _: Draft) -> Keys:
    return {PER_NODE: job.hardware.gpus // job.hardware.nodes, NODE_COUNT: job.hardware.nodes}


def _update_keys(job: Job, _: Draft) -> Keys:
    assert job.generation
    return {MINI: job.training.global_batch // job.generation.samples_per_prompt}


def _between_phases(section: str, **more: str) -> Spelling:
    keys = {kind: section + key for kind, key in BETWEEN_PHASES.items()} | more
    return lambda job, _: {key: kind in value_of(job, MOVED) for kind, key in keys.items()}


def megatron_companions(_: Job, change: Keys) -> Keys:
    """Unless it is told otherwise, the reference goes to the host when the policy does."""
    moved = change.get(MOVED, ())
    return {MOVED: tuple(sorted({*moved, "reference"}))} if "params" in moved else {}


def _recompute_keys(job: Job, _: Draft) -> Keys:
    training, full = job.training, job.training.recompute == "full"
    keys = {
        "granularity": None if training.recompute == "none" else training.recompute,
        "method": "uniform" if full else None,
        "num_layers": 1 if full else None,
    }
    return {f"{TRANSFORMER}recompute_{key}": value for key, value in keys.items()}


_SHARED: dict[str, Spelling] = {
    **dict.fromkeys((GPUS, NODES), _gpu_keys),
    **{name: key for name, (key, _) in OF_VLLM.items()},
    **LENGTHS,
    SEQ_LEN: lambda job, _: {key: value_of(job, name) for name, key in LENGTHS.items()},
    MICRO: micro_batch_keys,
    ACCUM: _update_keys,
    LOGPROB_BATCH: logprob_keys,
    LOSS: lambda job, _: {f"{MODEL}use_fused_kernels": job.training.loss == "chunked"},
}
FSDP_SPELLINGS: dict[str, Spelling] = {
    **_SHARED,
    MOVED: _between_phases(FSDP),
    "parallel.cp": " ".join(ULYSSES),
    ENGINE: lambda job, _: {STRATEGY: job.parallel.engine.removesuffix("1")},
    ZERO: lambda job, _: {f"{FSDP}reshard_after_forward": job.parallel.zero == 3},
    "parallel.shard_group": lambda job, _: {f"{FSDP}fsdp_size": job.parallel.shard_group or -1},
    RECOMPUTE: lambda job, _: {
        f"{MODEL}enable_gradient_checkpointing": job.training.recompute == "full"
    },
    OFFLOAD: lambda job, _: {
        f"{FSDP}offload_policy": "params" in job.training.offload,
        f"{MODEL}enable_activation_offload": "activations" in job.training.offload,
    },
    "training.method": lambda job, _: {f"{MODEL}lora_rank": job.training.lora_rank or 0},
}
MEGATRON_SPELLINGS: dict[str, Spelling] = {
    **_SHARED,
    MOVED: _between_phases(MEGATRON, reference=f"{REF}megatron.param_offload"),
    **{f"parallel.{field}": MEGATRON + key for field, key in SIZES.items()},
    "parallel.sp": lambda job, _: {
        f"{MEGATRON}sequence_parallel": job.parallel.sp or job.parallel.tp == 1
    },
    RECOMPUTE: _recompute_keys,
}
