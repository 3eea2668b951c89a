"""A choice of trained layers as a job holds it: the first ones are frozen, and the rest learn."""

from collections.abc import Set

from perfmodel.readers.config_keys import ConfigKeys, Keys
from perfmodel.readers.frameworks.choices import METHOD
from perfmodel.readers.module_names import End
from perfmodel.spec.draft import Draft
from perfmodel.spec.model import Model
from perfmodel.spec.spellings import spelled

FROZEN, ENDS = "training.frozen_layers", "training.train_embeddings"


def trains_weights(draft: Draft) -> bool:
    """Whether the model's own weights learn, and not adapters."""
    return spelled(draft.fields.get(METHOD, "full")) == "full"


def settle_frozen(
    config: ConfigKeys,
    draft: Draft,
    model: Model,
    key: str,
    layers: Set[int],
    in_part: bool = False,
    ends: Set[End] = frozenset(),
) -> None:
    """`layers` learn, some of them only `in_part`, and so do `ends`.

    Where a job cannot say just that, it trains more, and one that trains less is an open question.
    """
    if FROZEN in config.given:
        return
    first = min(layers, default=model.layers)
    config.settle(draft, FROZEN, first or None, key)
    if first and ends:
        config.settle(draft, ENDS, True, key)
    both_ends = len(ends) == 2 or (ends and model.tied_embeddings)
    least: Keys = {FROZEN: model.layers if in_part else model.layers - len(layers)}
    if in_part or len(layers) < model.layers - first:
        least |= {} if both_ends else {ENDS: False}
        what = f"the last {model.layers - first} layers are taken as trained throughout"
        config.unmodelled(key, what, least)
    elif not both_ends and (ends or (trains_weights(draft) and not first)):
        what = "both the embeddings and the head are taken as trained"
        config.unmodelled(key, what, {FROZEN: max(first, 1), ENDS: False})
