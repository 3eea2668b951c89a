"""The memory prior: PyTorch's peak allocated bytes, from formulas with no fitted constant."""

import math
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from perfmodel.physics.choices import Batch, at_any_size, batch_of, choices_of
from perfmodel.physics.memory.generating import Pool, generation_phase
from perfmodel.physics.memory.moments import (
    EVALUATION,
    LOG_PROBABILITIES,
    RankFormulas,
    rank_formulas,
)
from perfmodel.physics.memory.pipeline import Which, stages_to_check
from perfmodel.physics.memory.rank import rank_of
from perfmodel.physics.stacks import stacks_of
from perfmodel.spec.job import Job

ACTIVATIONS = "activations"
LOGITS = "logits"
WORKING = "working space"
DPO_SEQUENCES = 2
_RARE_SPREAD = 1.5  # of a sample's length, over the mean: three standard deviations of a half


class Moment(Struct, frozen=True, gc=False):
    """Bytes by term. `state` is shared between jobs that differ only in batch or length."""

    phase: str
    state: dict[str, float]
    batch: dict[str, float]


class Churn(NamedTuple):
    """The most that one rank allocates and frees in a step, by how the allocator meets it."""

    short_lived: float  # gradients, casts and the optimizer's temporaries
    side_streams: float  # in the pools of communication's streams, or in flat blocks of their own
    activations: float
    logits: float
    working: float
    exchanged: float  # one whole hidden state, where tensor parallelism gathers them
    spare_logits: float = 0.0  # blocks that the loss frees before its peak, and cannot use again
    recorded: float = 0.0  # of `side_streams`: not reused until another stream has caught up


class MemoryEstimate(Struct, frozen=True):
    moments: tuple[Moment, ...]
    host_bytes: float  # of one node
    churn: tuple[Churn, ...] = ()  # of each pipeline stage that can be the fullest
    pool: Pool | None = None  # of a colocated vLLM


def estimate_memory(job: Job, rank: Which = "fullest") -> MemoryEstimate:
    bare, generation = at_any_size(job), job.generation
    stages = [
        (formulas, length)
        for batch, length in _batches(job, bare).items()
        for formulas in _formulas(bare, rank, batch)
    ]
    moments: list[Moment] = []
    pools: list[Pool] = []
    churn, host = [], 0.0
    for formulas, length in stages:
        per_sample = min(length, _fullest_mean(job)) / job.parallel.cp
        per_sample *= DPO_SEQUENCES if job.training.objective == "dpo" else 1
        own, its_churn = _evaluate(job, formulas, per_sample, length)
        on_host = formulas.host.at(job.training.micro_batch * per_sample, length)
        if generation:
            phase = generation_phase(job, generation, formulas)
            own = [Moment(each.phase, each.state | phase.in_training, each.batch) for each in own]
            own.append(Moment("generation", phase.state, phase.batch))
            on_host += phase.host
            pools += filter(None, [phase.pool])
        moments += own
        churn.append(its_churn)
        host = max(host, on_host)
    on_node = -(-job.hardware.gpus // job.hardware.nodes)
    return MemoryEstimate(tuple(moments), on_node * host, tuple(churn), max(pools, default=None))


def fullest_moment(estimate: MemoryEstimate) -> Moment:
    return max(estimate.moments, key=lambda m: sum(m.state.values()) + sum(m.batch.values()))


def peak_bytes(estimate: MemoryEstimate) -> float:
    moment = fullest_moment(estimate)
    return sum(moment.state.values()) + sum(moment.batch.values())


def _fullest_mean(job: Job) -> float:
    """The tokens for each sample of the fullest micro-batch. Without padding, one sample may reach
    the limit, and the others average out."""
    training, mean = job.training, job.training.mean_seq_len
    if not (mean and job.generation and job.generation.padding_free):
        return training.seq_len
    samples = training.micro_batch
    return mean + (training.seq_len - mean) / samples + _RARE_SPREAD * mean / math.sqrt(samples)


def _evaluate(
    job: Job, formulas: RankFormulas, per_sample: float, length: int
) -> tuple[list[Moment], Churn]:
    """One rank's moments at this length."""
    training, generation, moments = job.training, job.generation, []
    trained, with_logits = training.micro_batch * per_sample, 1.0
    others = {EVALUATION: (training.eval_batch or 0) * per_sample}
    if generation:
        others[LOG_PROBABILITIES] = (generation.logprob_batch or training.micro_batch) * per_sample
        if not generation.padding_free:
            with_logits = generation.completion_len / training.seq_len
    squared = length * length
    most_saved = most_logits = most_working = space = 0.0
    last = None
    for formula in formulas.moments:
        phase, kept, working = formula.phase, formula.activations, formula.working
        tokens = others.get(phase, trained)
        batch = {}
        if kept.token > 0:
            saved = tokens * (kept.token + kept.pair * length) + kept.square * squared
            batch[ACTIVATIONS] = saved
            most_saved = saved if saved > most_saved else most_saved
        if formula.logits:
            size = batch[LOGITS] = tokens * with_logits * formula.logits
            most_logits = size if size > most_logits else most_logits
        if working:
            if working is not last:
                last = working
                space = max([each.at(tokens, length) for each in working])
                most_working = space if space > most_working else most_working
            batch[WORKING] = space
        moments.append(Moment(phase, formula.state, batch))
    return moments, Churn(
        formulas.short_lived,
        formulas.side_streams,
        most_saved,
        most_logits,
        most_working,
        formulas.exchanged * trained,
        formulas.spare_logits * trained * with_logits,
        formulas.recorded,
    )


def _batches(job: Job, bare: Job) -> dict[Batch, int]:
    """Those that can need the most, and their lengths."""
    longest = job.training.seq_len
    batch = batch_of(job, longest)
    batches = {batch: longest}
    if (batch.ragged or batch.fills_window) and choices_of(bare, batch).lacks_grouped_kernel:
        # A mask lets sdpa off its fallback, which a batch that needs none still takes.
        batches[batch._replace(ragged=False)] = longest
        if batch.fills_window:
            batches[batch._replace(ragged=False, fills_window=False)] = job.model.sliding_window - 1
    return batches


@lru_cache(maxsize=4096)
def _formulas(job: Job, which: Which, batch: Batch) -> list[RankFormulas]:
    choices = choices_of(job, batch)
    stages = stages_to_check(job, stacks_of(job.model, choices), which)
    return [rank_formulas(rank_of(job, choices, stage)) for stage in stages]
