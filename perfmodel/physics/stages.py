"""Which layers each pipeline stage holds."""

from functools import lru_cache
from itertools import accumulate, pairwise

from perfmodel.physics.stacks import Stacks
from perfmodel.spec.families import total_layers
from perfmodel.spec.frameworks import FRAMEWORKS
from perfmodel.spec.job import Job
from perfmodel.spec.model import Model

_ATTENTION_MATRICES, _GATED_MATRICES = 4, 3


def _even(layers: int, parts: int) -> list[int]:
    """The earlier parts take the remainder."""
    share, remainder = divmod(layers, parts) if parts else (0, 0)
    return [share + (part < remainder) for part in range(parts)]


@lru_cache(maxsize=4096)
def split_layers(
    layers: int, stages: int, first: int | None = None, last: int | None = None
) -> tuple[int, ...]:
    """Layers on each stage. They always add up to `layers`, even if `first` and `last` cannot."""
    if stages == 1:
        return (layers,)
    head = [] if first is None else [min(first, layers)]
    tail = [] if last is None else [min(last, layers - sum(head))]
    left, free = layers - sum(head) - sum(tail), stages - len(head) - len(tail)
    if not free:
        return (head[0], tail[0] + left)
    return (*head, *_even(left, free), *tail)


@lru_cache(maxsize=4096)
def _split_by_cost(model: Model, stages: int) -> tuple[int, ...]:
    """nanotron's `build_model`: a stage takes layers until it is past its share of the cost.

    The head counts towards the cost, so the last stage holds fewer layers, or none. If a large
    head leaves stages idle, the stage that holds it is still given last.
    """
    layers = total_layers(model)
    layer_cost = _ATTENTION_MATRICES * model.hidden + _GATED_MATRICES * model.ffn
    total = layers * layer_cost + model.vocab
    held = [0]
    for done in range(1, layers + 1):
        held[-1] += 1
        if done * layer_cost * stages > total * len(held):
            held.append(0)
    return (*held[:-1], *[0] * (stages - len(held)), held[-1])


def stage_layers(job: Job) -> tuple[int, ...]:
    """Layers on each pipeline rank, all its interleaved chunks together."""
    parallel = job.parallel
    if listed := parallel.stage_layers:
        return tuple(sum(listed[stage :: parallel.pp]) for stage in range(parallel.pp))
    first, last = parallel.first_stage_layers, parallel.last_stage_layers
    if FRAMEWORKS[job.framework].stages_by_cost and first is None and last is None:
        return _split_by_cost(job.model, parallel.pp)
    return split_layers(total_layers(job.model), parallel.pp, first, last)


def stage_orders(job: Job, stacks: Stacks) -> tuple[tuple[int, ...], ...]:
    """The kinds of the layers on each rank."""
    parallel = job.parallel
    if parallel.pp == 1:
        return (stacks.tower + stacks.order + stacks.predictors,)
    sizes = parallel.stage_layers
    if len(sizes) <= parallel.pp:
        sizes = _chunk_sizes(stage_layers(job), parallel.chunks)
    held = list(_deal(stacks.order, sizes, parallel.pp))
    held[0], held[-1] = stacks.tower + held[0], held[-1] + stacks.predictors
    if parallel.schedule == "dualpipe":  # each rank also runs a stage of the opposite direction
        return tuple(own + opposite for own, opposite in zip(held, reversed(held), strict=True))
    return tuple(held)


@lru_cache(maxsize=4096)
def _chunk_sizes(split: tuple[int, ...], chunks: int) -> tuple[int, ...]:
    rounds = range(min(chunks, max(split)))
    return tuple(layers // chunks + (turn < layers % chunks) for turn in rounds for layers in split)


@lru_cache(maxsize=4096)
def _deal(
    order: tuple[int, ...], sizes: tuple[int, ...], ranks: int
) -> tuple[tuple[int, ...], ...]:
    """Interleaved chunks go to the ranks in turn, as in Megatron."""
    held: list[tuple[int, ...]] = [()] * ranks
    for chunk, (start, end) in enumerate(pairwise(accumulate(sizes, initial=0))):
        held[chunk % ranks] += order[start:end]
    return tuple(held)
