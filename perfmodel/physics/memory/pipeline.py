"""Which pipeline stages can be the fullest, and how many micro-batches each holds at once."""

from functools import lru_cache
from operator import ge
from typing import Literal

from msgspec import Struct

from perfmodel.physics.stacks import Stacks
from perfmodel.physics.stages import stage_orders
from perfmodel.spec.frameworks import FRAMEWORKS
from perfmodel.spec.job import Job

Which = Literal["fullest", "first", "last"]


class Stage(Struct, frozen=True, kw_only=True, gc=False):
    order: tuple[int, ...]  # the kind of each of its layers
    counts: tuple[int, ...]  # of the layers of each kind
    first: bool
    last: bool
    in_flight: float  # micro-batches whose activations it holds
    losses_in_flight: float


def micro_batches_in_flight(job: Job, index: int) -> float:
    """Narayanan et al. 2021, section 2.2, and get_pp_rank_microbatches in Megatron."""
    parallel, micro_batches = job.parallel, job.training.grad_accum
    if parallel.schedule == "sequential" or parallel.pp == 1:
        return 1
    if parallel.schedule == "gpipe":
        return micro_batches
    if parallel.schedule == "zero-bubble":  # ZB-H1 evens the stages up (Qi et al. 2023)
        return min(parallel.pp, micro_batches)
    if parallel.schedule == "dualpipe":  # one more than the stages, over the rank's two of them
        return max(min(parallel.pp + 1, micro_batches) / 2, 1)
    later = parallel.pp - 1 - index
    if FRAMEWORKS[job.framework].static_graph:  # OneFlow's pipeline_buffer_pass.cpp
        return 2 * parallel.pp if later and micro_batches > 1 else 1
    if parallel.chunks == 1:
        return min(later + 1, micro_batches)
    warm_up = 2 * later + (parallel.chunks - 1) * parallel.pp
    return min((warm_up + 1) / parallel.chunks, micro_batches)


def hidden_states_at_edges(job: Job, stage: Stage) -> float:
    """Those that the schedule holds, beside what the layers save."""
    parallel, habits = job.parallel, FRAMEWORKS[job.framework]
    if parallel.pp == 1 or parallel.schedule == "sequential":
        return 0.0
    receiving, sending = parallel.chunks - stage.first, parallel.chunks - stage.last
    # An output stays until its gradient comes back.
    outputs = stage.in_flight * sending
    if parallel.engine == "deepspeed":  # each tensor-parallel rank keeps a part (pipe/engine.py)
        return outputs / (1 if parallel.sp else parallel.tp)
    buffers = job.training.grad_accum * (receiving + sending) * habits.buffers_micro_batches
    return buffers + (0.0 if habits.frees_stage_outputs else outputs)


def stages_to_check(job: Job, stacks: Stacks, which: Which) -> list[Stage]:
    parallel = job.parallel
    orders = stage_orders(job, stacks)
    last, both_ways = parallel.pp - 1, parallel.schedule == "dualpipe"
    losses = job.training.grad_accum if parallel.schedule == "gpipe" and last else 1
    return [
        Stage(
            order=orders[index],
            counts=counts,
            first=index == 0 or (both_ways and index == last),
            last=index == last or (both_ways and index == 0),
            in_flight=micro_batches_in_flight(job, index),
            losses_in_flight=losses,
        )
        for index, counts in _candidates(orders, len(stacks.kinds), which).items()
    ]


@lru_cache(maxsize=4096)
def _candidates(
    orders: tuple[tuple[int, ...], ...], kinds: int, which: Which
) -> dict[int, tuple[int, ...]]:
    """A middle stage matters only if it has more of some layer than every stage before it."""
    counts = [tuple(map(order.count, range(kinds))) for order in orders]
    last = len(orders) - 1
    if which != "fullest":
        return {last: counts[last]} if which == "last" else {0: counts[0]}
    found: dict[int, tuple[int, ...]] = {}
    for index, own in enumerate(counts):
        if index == last or not any(all(map(ge, seen, own)) for seen in found.values()):
            found[index] = own
    return found
