"""What routing costs experts beyond their FLOPs and bytes."""

import math
from typing import NamedTuple

from perfmodel.physics.choices import Choices
from perfmodel.physics.speed.compute import Tally
from perfmodel.spec.model import Model

_TILE_ROWS = 128  # a product computes whole tiles, so on average half of one is padding


class Routing(NamedTuple):
    routed_share: float = 0.0  # of the layers' FLOPs
    grouped: bool = False
    padding_tokens: float = 0.0  # the experts' padding is as much work as so many tokens a batch
    busiest_rank: float = 0.0  # its load above the mean, in standard deviations of one expert's
    # The host reads each layer's token counts, to size an all-to-all or to loop over the experts
    # (torchtitan's expert_parallel.py), and so cannot queue kernels ahead.
    syncs: bool = False


NO_ROUTING = Routing()


def routing_of(model: Model, choices: Choices, tally: Tally) -> Routing:
    """A rank's load is the mean of its experts', and the largest of n such loads lies about
    sqrt(2 ln n) standard deviations above theirs."""
    if not tally.routed_share:
        return NO_ROUTING
    ranks, held, grouped = choices.ep, model.experts / choices.ep, choices.experts == "grouped"
    rows_per_token = model.experts_per_token * choices.etp / choices.tp
    return Routing(
        routed_share=tally.routed_share,
        grouped=grouped,
        padding_tokens=0.0 if choices.cpu else held * _TILE_ROWS / 2 / rows_per_token,
        busiest_rank=math.sqrt(2 * math.log(ranks) * (1 - 1 / ranks) / held),
        syncs=ranks > 1 or not grouped or choices.loops_grouped_product,
    )
