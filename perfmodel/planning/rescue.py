"""Layouts for a card on which none fits as the job stands: with savings that cost only time."""

from collections.abc import Sequence

from perfmodel.layouts.space import AXES, Change
from perfmodel.planning.layout_search import search_layouts
from perfmodel.planning.memory_savers import FRACTION, OFFLOAD, savings_of, vllm_shares
from perfmodel.planning.suggest import host_suffices
from perfmodel.planning.variants import Variant, VariantPredictor


def fits(variant: Variant) -> bool:
    return variant.answer.verdict == "fits" and _has_host(variant)


def rescued(variant_predictor: VariantPredictor, tried: Sequence[Variant]) -> list[Variant]:
    """The layouts with the mildest savings that make one fit, or else all that were tried."""
    space = variant_predictor.space
    savings = savings_of(space, [variant.change for variant in tried])
    on_gpu = [each for each in savings if OFFLOAD not in each]
    shares = [each for each in vllm_shares(space.job) if space.offers(FRACTION, each[FRACTION])]
    leanest = on_gpu[-1] if on_gpu else {}
    savings[len(on_gpu) : len(on_gpu)] = [leanest | share for share in shares]
    found: list[Variant] = []
    for saving in savings:
        usable = list(filter(_has_host, search_layouts(variant_predictor, saving=saving)))
        if any(map(fits, usable)):
            return _eased(variant_predictor, usable, saving)
        found += usable
    return found


def _has_host(variant: Variant) -> bool:
    """The job's own offloading is its owner's to judge."""
    return OFFLOAD not in variant.change or host_suffices(variant.answer)


def _eased(
    variant_predictor: VariantPredictor, variants: list[Variant], saving: Change
) -> list[Variant]:
    """Each that fits, without those of the savings that it can do without."""
    places = [place for place, variant in enumerate(variants) if fits(variant)]
    for name in (name for name in reversed(saving) if name not in AXES):
        changes = [_without(variants[place].change, name) for place in places]
        for place, milder in zip(places, variant_predictor.variants(changes), strict=True):
            if milder and fits(milder):
                variants[place] = milder
    return variants


def _without(change: Change, name: str) -> Change:
    """Where states are offloaded, it is the activations that may come back."""
    rest = {key: value for key, value in change.items() if key != name}
    states = (
        tuple(kind for kind in change[name] if kind != "activations") if name == OFFLOAD else ()
    )
    return rest | {OFFLOAD: states} if states else rest
