"""GRPO's generation: which GPUs make how many completions, and what each of them holds."""

from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from perfmodel.physics.choices import HALF, Batch, Choices, at_any_size, choices_of
from perfmodel.physics.parameters import unsplit, whole_weights
from perfmodel.physics.stacks import stacks_of
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Generation, Job
from perfmodel.spec.model import Model
from perfmodel.spec.run import GIB


class Generator(NamedTuple):
    """One copy of the model that generates, as each of its GPUs sees it."""

    choices: Choices  # of the whole model, in the type that it generates in
    split: int  # its GPUs
    completions: float  # of one round
    weights: float  # bytes
    caches: tuple[tuple[float, int], ...]  # by kind of layer: bytes for each token, and the window

    def cache_bytes(self, length: float) -> float:
        """The keys and values of one sequence."""
        return sum(size * min(length, window or length) for size, window in self.caches)


def generator_of(job: Job, generation: Generation) -> Generator:
    choices = unsplit(job.model, choices_of(at_any_size(job), Batch()))
    split, copies = 1, job.parallel.dp
    if generation.engine == "vllm":
        split = generation.tp
        copies = job.hardware.gpus // split if generation.colocated else 1
        size = choices.compute if choices.cpu else HALF
        choices = replace(
            choices, weight=size, stream=size, autocast=False, fused=True, norm="fused"
        )
    caches = _caches(job.model, choices, split, generation.engine == "vllm")
    weights = whole_weights(job.model, choices).gathered(choices) / split
    return Generator(choices, split, round_size(job, generation) / copies, weights, caches)


def round_size(job: Job, generation: Generation) -> int:
    """The completions that are generated in one go, on all GPUs."""
    return generation.rollout_batch or job.training.global_batch


def pool_bytes(job: Job, generation: Generation) -> float:
    """What vLLM takes of a GPU: its weights, activations and CUDA graphs, and the rest as cache."""
    return generation.memory_fraction * gpu_of(job.hardware).memory_gib * GIB


@lru_cache(maxsize=256)
def _caches(
    model: Model, choices: Choices, split: int, is_vllm: bool
) -> tuple[tuple[float, int], ...]:
    """No GPU holds less than one head's keys. vLLM keeps latent attention's narrow latent alone."""
    stacks, found = stacks_of(model, choices), []
    for kind, layer in enumerate(stacks.kinds):
        for operator in layer.operators:
            if operator.cached and operator.scores:
                elements = operator.cached / min(split, layer.model.kv_heads)
                if is_vllm and model.kv_lora_rank:
                    elements = model.kv_lora_rank + model.rope_head_dim
                size = stacks.order.count(kind) * elements * choices.weight
                found.append((size, operator.scores.window))
    return tuple(found)
