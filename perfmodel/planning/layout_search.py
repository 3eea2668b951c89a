"""Walk a space of layouts without visiting those that cannot fit, and rank what is found."""

from collections.abc import Iterable
from typing import NamedTuple

from perfmodel.layouts.space import MICRO, ZERO, Change
from perfmodel.planning.variants import Variant, VariantPredictor
from perfmodel.spec.answer import Answer
from perfmodel.spec.job import Job

# Of the meshes and ZeRO stages that can fit, this many are searched further: the fastest at
# their leanest. Only jobs on several nodes have more.
_BEAM = 48
_WORTH_A_SPLIT = 1.05  # how much faster one more kind of parallelism must be


class _Node(NamedTuple):
    family: Change  # a mesh and a ZeRO stage
    recomputes: list[Change]  # this one last, after those that keep more
    micro_batches: list[int]  # this one first, before the larger ones
    smallest: bool = True

    @property
    def change(self) -> Change:
        return {**self.family, **self.recomputes[-1], MICRO: self.micro_batches[0]}


def preference(answer: Answer) -> tuple[bool, float]:
    """The key that ranks layouts: those that fit, fastest first; then the rest, safest first."""
    if answer.verdict == "fits":
        return False, -answer.throughput.samples_per_s.value
    return True, answer.oom_probability


def without_needless_splits(variants: list[Variant], own: Job) -> list[Variant]:
    """Less the layouts that fit and add a kind of parallelism for a few percent or less."""
    fastest: dict[frozenset[str], float] = {}
    for variant in variants:
        if variant.answer.verdict == "fits":
            kinds = _added_kinds(variant.answer.job, own)
            fastest[kinds] = max(
                fastest.get(kinds, 0), variant.answer.throughput.samples_per_s.value
            )

    def is_needless(answer: Answer) -> bool:
        kinds, speed = _added_kinds(answer.job, own), answer.throughput.samples_per_s.value
        simpler = (other for others, other in fastest.items() if others < kinds)
        return answer.verdict != "oom" and speed < _WORTH_A_SPLIT * max(simpler, default=0)

    return [variant for variant in variants if not is_needless(variant.answer)]


def _added_kinds(job: Job, own: Job) -> frozenset[str]:
    used = (name for name in ("tp", "pp", "cp", "ep") if getattr(job.parallel, name) > 1)
    return frozenset(name for name in used if getattr(own.parallel, name) == 1)


def search_layouts(
    variant_predictor: VariantPredictor, beam: int = _BEAM, saving: Change | None = None
) -> list[Variant]:
    """Every layout that was tried, by `preference`. Each has the changes of `saving` too.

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
    return sorted(found, key=lambda variant: preference(variant.answer))


def _next_to(nodes: Iterable[_Node]) -> Iterable[_Node]:
    for node in nodes:
        if len(node.micro_batches) > 1:
            yield node._replace(micro_batches=node.micro_batches[1:], smallest=False)
        if node.smallest and len(node.recomputes) > 1:
            yield node._replace(recomputes=node.recomputes[:-1])
