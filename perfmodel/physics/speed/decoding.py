"""The work of GRPO's generation, on one of its GPUs and for one optimizer step.

A round reads the prompts, and then makes one token of every unfinished completion at a time. Each
such decoding step reads all the weights however few are left, so the longest completion sets the
pace (Pope et al. 2022, for the costs of a step).
"""

import math
from typing import NamedTuple

from perfmodel.physics.generation import Generator, generator_of, pool_bytes, round_size
from perfmodel.physics.operators.operator import Work
from perfmodel.physics.stacks import stacks_of
from perfmodel.spec.job import Generation, Job
from perfmodel.spec.model import Model

_MOST_AT_ONCE = 1024  # vLLM's max_num_seqs
_SERVER_FRACTION = 0.9  # of its own GPUs
_SUMS_IN_A_LAYER = 2


class Decoding(NamedTuple):
    decoding_steps: float = 0.0
    # Of one such step
    decoding_bytes: float = 0.0  # of weights
    decoding_calls: float = 0.0  # that the host makes, where no CUDA graph replays them
    decoding_kernels: float = 0.0
    decoding_sums: float = 0.0  # across tensor-parallel GPUs
    # Of all of them
    generated: float = 0.0  # tokens
    generation_flops: float = 0.0
    cache_read: float = 0.0  # bytes


NO_DECODING = Decoding()


def decoding_of(job: Job, generation: Generation) -> Decoding:
    model, training, generator = job.model, job.training, generator_of(job, generation)
    is_vllm, count = generation.engine == "vllm", generator.completions
    mean = training.mean_seq_len or training.seq_len
    share = generation.prompt_len / (generation.prompt_len + generation.completion_len)
    made = max(mean - (generation.mean_prompt_len or mean * share), 1.0)
    # The longest of n lengths that fall off exponentially. All ranks wait for it.
    longest = min(made * (1 + math.log(round_size(job, generation)) / 2), generation.completion_len)
    at_once, context = count, mean - made / 2
    if is_vllm:  # it starts another as soon as one ends, and reads a group's prompt once
        at_once = min(count, _MOST_AT_ONCE, _room(job, generation, generator, context))
        steps, tokens = max(longest, count * made / at_once), count * made
        prompts = count * (mean - made) / generation.samples_per_prompt
    else:
        steps, tokens, prompts = longest, count * longest, count * (mean - made)
    work = _forward(model, generator)
    calls = work.calls * (not (is_vllm and generation.cuda_graphs))
    rounds = training.global_batch / round_size(job, generation) / generation.reuses
    unpacked = work.dequantised / generator.split * (at_once > 1)  # one row has a kernel of its own
    return Decoding(
        decoding_steps=rounds * steps,
        decoding_bytes=generator.weights * _share_read(model, tokens / steps) + unpacked,
        decoding_calls=calls,
        decoding_kernels=work.calls,
        decoding_sums=_SUMS_IN_A_LAYER * model.layers * math.log2(generator.split),
        generated=rounds * tokens,
        generation_flops=rounds
        * (tokens + prompts)
        * (work.flops + work.narrow_flops)
        / generator.split,
        cache_read=rounds * tokens * generator.cache_bytes(context),
    )


def _room(job: Job, generation: Generation, generator: Generator, length: float) -> float:
    """The sequences that vLLM's cache holds."""
    pool = pool_bytes(job, generation)
    if not generation.colocated:
        pool *= _SERVER_FRACTION / generation.memory_fraction
    return max((pool - generator.weights) / max(generator.cache_bytes(length), 1.0), 1.0)


def _forward(model: Model, generator: Generator) -> Work:
    stacks, work = stacks_of(model, generator.choices), Work()
    for kind, layer in enumerate(stacks.kinds):
        for operator in layer.operators:
            work.add(operator.forward_work, stacks.order.count(kind))
    work.add(stacks.exit[-2].forward_work)  # the head, without the loss
    return work


def _share_read(model: Model, tokens: float) -> float:
    """Of the weights: an expert that no token is sent to is not read."""
    if not model.experts:
        return 1.0
    return float(1 - (1 - model.experts_per_token / model.experts) ** tokens)
