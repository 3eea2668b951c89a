"""What GRPO's generation adds to a rank's memory: a phase of its own, and vLLM's share of the GPU.

vLLM follows its gpu_worker.py; transformers, its `generate` with a DynamicCache.
"""

from typing import NamedTuple

from perfmodel.physics.choices import FP32
from perfmodel.physics.generation import Generator, generator_of, pool_bytes
from perfmodel.physics.memory.moments import GATHERED, RankFormulas
from perfmodel.physics.sharding import zero_stage
from perfmodel.spec.job import Generation, Job
from perfmodel.spec.run import GIB

VLLM, CACHE = "vLLM", "KV cache"
_OFFLOADED = {
    "params": ("weights", "gradients"),
    "optimizer": ("master weights", "optimizer state"),
}
_ASLEEP = 1 * GIB  # an estimate of what sleep doesn't release: CUDA graphs and libraries' buffers
_SAMPLING_COPIES = 4  # of one step's logits: as made, scaled, sorted, and their softmax


class Pool(NamedTuple):
    """vLLM's share of a GPU, and what it checks when it starts. In bytes."""

    size: float
    weights: float
    request: float  # the keys and values of the longest sequence that it allows
    beside: float  # what the trainer holds by then


class Phase(NamedTuple):
    """Bytes by term."""

    in_training: dict[str, float]  # added to every other moment
    state: dict[str, float]
    batch: dict[str, float]
    pool: Pool | None
    host: float


def generation_phase(job: Job, generation: Generation, formulas: RankFormulas) -> Phase:
    generator, state = generator_of(job, generation), dict(formulas.resting)
    moved = [term for kind in generation.offload for term in _OFFLOADED.get(kind, ())]
    host = sum(state.pop(term, 0.0) for term in moved)
    is_vllm, gathers = generation.engine == "vllm", generation.gathers_weights
    if zero_stage(job) == 3 and (not is_vllm if gathers is None else gathers):
        state[GATHERED] = generator.weights * generator.split
    if not is_vllm:
        return Phase({}, state, _by_transformers(job, generation, generator, formulas), None, host)
    if not generation.colocated:
        return Phase({}, state, {}, None, host)
    size, held = pool_bytes(job, generation), ("weights", "reference model")
    request = generator.cache_bytes(generation.max_model_len or job.training.seq_len)
    beside = sum(state.get(term, 0.0) for term in held)
    shared = state.get("weights", 0.0) * generator.choices.habits.shares_with_vllm
    pool = Pool(size, generator.weights, request, beside - shared)
    state[VLLM] = max(size - shared, 0.0)
    kept = min(_ASLEEP, state[VLLM]) if generation.sleep else state[VLLM]
    return Phase({VLLM: kept}, state, {}, pool, host)


def _by_transformers(
    job: Job, generation: Generation, generator: Generator, formulas: RankFormulas
) -> dict[str, float]:
    """A rank's completions are one batch. It is fullest as it reads the prompts, or at its end."""
    rows, prompt = generator.completions, generation.prompt_len
    logits = rows * job.model.vocab * FP32 * _SAMPLING_COPIES
    reading = max(size.at(rows * prompt, prompt) for size in formulas.evaluating)
    whole = rows * generator.cache_bytes(prompt + generation.completion_len)
    # Each layer's cache grows by concatenation, and attention may repeat its keys for every head.
    one_layer = whole / job.model.layers * job.model.heads / job.model.kv_heads
    moments = (
        {CACHE: rows * generator.cache_bytes(prompt), "working space": reading},
        {CACHE: whole, "working space": max(one_layer, logits)},
    )
    return max(moments, key=lambda terms: sum(terms.values()))
