"""Walk a space of layouts without visiting those that cannot fit."""

from collections.abc import Iterable
from typing import NamedTuple

from perfmodel.layouts.space import MICRO, ZERO, Change
from perfmodel.planning.ranking import preference
from perfmodel.planning.variants import Variant, VariantPredictor

# Of the meshes and ZeRO stages that can fit, this many are searched further: the fastest at
# their leanest. Only jobs on several nodes have more.
_BEAM = 48


class _Node(NamedTuple):
    family: Change  # a mesh and a ZeRO stage
    recomputes: list[Change]  # this one last, after those that keep more
    micro_batches: list[int]  # this one first, before the larger ones
    smallest: bool = True

    @property
    def change(self) -> Change:
        return {**self.family, **self.recomputes[-1], MICRO: self.micro_batches[0]}


def search_layouts(
    variant_predictor: VariantPredictor, beam: int = _BEAM, saving: Change | None = None
) -> list[Variant]:
    """Every layout that was tried. Each has the changes of `saving` too.

    Each mesh and stage starts at its leanest. A larger micro-batch, or less recomputation, never
    needs less memory, so neither is tried past the first that runs out.
    """
    space, recomputes = variant_predictor.space, variant_predictor.space.recomputes()
    nodes = []
    for mesh in space.meshes():
        split, sizes = space.split(mesh), space.micro_batches(mesh)
        stages = [saving[ZERO]] if saving and ZERO in saving else space.stages(mesh)
        families = ({**(saving or {}), **split, ZERO: zero} for zero in stages)
        nodes += [_Node(family, recomputes, sizes) for family in families if sizes]
    found: list[Variant] = []
    first = True
    while nodes:
        pairs = list(
            zip(nodes, variant_predictor.variants([node.change for node in nodes]), strict=True)
        )
        found += [variant for _, variant in pairs if variant]
        alive = [(node, each) for node, each in pairs if each and each.answer.verdict != "oom"]
        if first:
            alive = sorted(alive, key=lambda pair: preference(pair[1].answer))[:beam]
        # A framework may refuse one setting and run the next: no accumulation, say.
        going = [node for node, _ in alive] + [node for node, each in pairs if each is None]
        nodes, first = list(_next_to(going)), False
    return found


def _next_to(nodes: Iterable[_Node]) -> Iterable[_Node]:
    for node in nodes:
        if len(node.micro_batches) > 1:
            yield node._replace(micro_batches=node.micro_batches[1:], smallest=False)
        if node.smallest and len(node.recomputes) > 1:
            yield node._replace(recomputes=node.recomputes[:-1])
