"""A stage's layers: what they keep, and the places among them where memory can be fullest."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from perfmodel.physics.choices import Choices
from perfmodel.physics.memory.costs import LayerCost, kept_beside_modules, layer_cost
from perfmodel.physics.memory.size import NOTHING, Size, largest
from perfmodel.physics.parameters import parts_of
from perfmodel.physics.recompute import Recompute
from perfmodel.physics.stacks import Layer, stacks_of
from perfmodel.physics.weights import Weights
from perfmodel.spec.model import Model


class Finished(NamedTuple):
    """Bytes of the layers that the backward pass has left behind."""

    gradients: float = 0.0
    weights: float = 0.0
    inputs: Size = NOTHING


class Place(NamedTuple):
    """One layer at work."""

    cost: LayerCost
    weights: float  # its own bytes
    before: Size  # kept by the earlier layers
    rerun_input: Size  # held beside what it saves, while it is recomputed
    working: tuple[Size, ...]  # the largest of these is live in it
    finished: Finished


class StageLayers(NamedTuple):
    places: list[Place]  # from the last layer to the first
    kept: Size  # by all of them, between the forward and the backward pass
    cached_casts: float  # autocast keeps its copies of trained weights until the forward pass ends
    finished: Finished
    buffers: float
    evaluating: tuple[Size, ...]  # the largest of these is live in a pass that saves nothing


class _Group(NamedTuple):
    """Layers of one kind, all recomputed or none."""

    cost: LayerCost
    weights: Weights
    kept: Size  # by each layer
    once: Size  # more, or less, by the first of them


_Key = tuple[int, bool]  # the kind, and whether it is recomputed


@lru_cache(maxsize=8192)
def stage_layers_of(
    model: Model,
    choices: Choices,
    order: tuple[int, ...],
    first: bool,
    recompute: Recompute,
    piles: bool,
) -> StageLayers:
    """A stage's first layers are the recomputed ones, as with Megatron's `block` method."""
    recomputed = round(len(order) * recompute.layers)
    keys = [(kind, index < recomputed) for index, kind in enumerate(order)]
    kinds, weights = stacks_of(model, choices).kinds, parts_of(model, choices).layers
    groups: dict[_Key, _Group] = {}
    frozen_input = first and not (choices.trains_ends or "embeddings" in choices.saved_modules)
    for kind, redone in dict.fromkeys(keys):
        own = recompute if redone else None
        groups[kind, redone] = _group(kinds[kind], weights[kind], own, frozen_input, piles)
        frozen_input = frozen_input and not kinds[kind].backward

    # Along a repeating pattern memory changes by equal steps, so only a group's first and last
    # layer can be its fullest.
    firsts, lasts = map(keys.index, groups), {key: index for index, key in enumerate(keys)}.values()
    places = []
    for index in sorted({*firsts, *lasts}, reverse=True):
        group = groups[keys[index]]
        rerun = keys[index][1] and recompute.part == "all" and not choices.offloads_activations
        # Only where the earlier layers' savings pay for it, so that recomputing never needs more.
        rerun = rerun and _savings(groups, keys[:index]) >= 2 * group.cost.checkpoint.token
        places.append(
            Place(
                cost=group.cost,
                weights=group.weights.gathered(choices),
                before=_kept(groups, keys[:index]),
                rerun_input=group.cost.unsaved_input if rerun else NOTHING,
                working=group.cost.rerunning if rerun else group.cost.training,
                finished=_finished(groups, keys[index + 1 :], choices),
            )
        )
    kept = _kept(groups, keys)
    casts = sum([groups[key].cost.saved.fixed * count for key, count in Counter(keys).items()])
    return StageLayers(
        places=places,
        kept=kept,
        cached_casts=kept.fixed if choices.frozen else casts,
        finished=_finished(groups, keys, choices),
        buffers=max(
            [op.buffers for kind, _ in groups for op in kinds[kind].operators], default=0.0
        ),
        evaluating=largest([size for group in groups.values() for size in group.cost.forward]),
    )


def _group(
    layer: Layer, weights: Weights, recompute: Recompute | None, frozen_input: bool, piles: bool
) -> _Group:
    cost = layer_cost(layer, piles)
    kept = cost.saved
    by_first = kept.plus(cost.unneeded_first, -1) if frozen_input else kept
    if layer.choices.structure.numeric_mask:
        by_first = by_first.plus(cost.given)
    if recompute:
        if recompute.part == "all":
            kept = cost.checkpoint
        elif recompute.part == "ops":
            kept = cost.products
        else:
            kept = kept_beside_modules(layer, kept, recompute.modules)
        # Never more than without recomputation, though a mask kept for one layer can be.
        by_first = kept.plus(cost.given).at_most(by_first)
    return _Group(cost, weights, kept, by_first.plus(kept, -1))


def _kept(groups: dict[_Key, _Group], layers: list[_Key]) -> Size:
    kept = NOTHING
    for key, count in Counter(layers).items():
        kept = kept.plus(groups[key].kept, count).plus(groups[key].once)
    return kept


def _savings(groups: dict[_Key, _Group], layers: list[_Key]) -> float:
    """Bytes a token that recomputation saves here, beyond what a first layer never kept."""
    costs = [
        (groups[key].cost, groups[key].kept, n) for key, n in Counter(layers).items() if key[1]
    ]
    return sum(n * (c.saved.token - kept.token) - c.unneeded_first.token for c, kept, n in costs)


def _finished(groups: dict[_Key, _Group], layers: list[_Key], choices: Choices) -> Finished:
    gradients, weights, inputs = Finished()
    for key, count in Counter(layers).items():
        gradients += count * groups[key].weights.gradients(choices)
        weights += count * groups[key].weights.gathered(choices)
        inputs = inputs.plus(groups[key].cost.checkpoint, count)
    return Finished(gradients, weights, inputs)
