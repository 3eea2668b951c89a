"""How tokens get to the ranks of their experts, and back (Megatron's token_dispatcher.py)."""

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.operator import Collective, Operator
from perfmodel.spec.model import Model

# DeepEP's queues (csrc/config.hpp), at its default of 20 multiprocessors.
_CHANNELS = 10
_NODE = 8
_LINK_QUEUE, _NETWORK_QUEUE = 512, 128  # tokens


def dispatch(model: Model, choices: Choices) -> Operator:
    ranks, row = choices.ep, choices.compute * model.hidden
    if ranks == 1:
        return Operator()
    own = row / choices.tp  # a rank sends only its part of the sequence
    copies = model.experts_per_token
    if choices.dispatcher == "all-gather":  # every rank gets every token, and picks its own
        everyone = own * ranks * choices.etp
        sent = Collective("gather-tokens", everyone, 2, 2)
        return Operator(forward=everyone, backward=2 * everyone, collectives=(sent,))
    if choices.dispatcher == "all-to-all":  # a copy for each expert (Lepikhin et al. 2020)
        both = 2 * own * copies  # sent and received
        sent = Collective("dispatch", own * copies, 2, 2)
        return Operator(forward=both, backward=both, collectives=(sent,))
    # DeepEP sends one copy to each node that needs the token, and there one to each such rank.
    nodes = max(ranks // _NODE, 1)
    to_ranks, to_nodes = (count * (1 - (1 - 1 / count) ** copies) for count in (ranks, nodes))
    queues = min(ranks, _NODE) * _LINK_QUEUE + 2 * nodes * _NETWORK_QUEUE * (nodes > 1)
    return Operator(
        forward=own * (to_ranks + copies),
        backward=own * (to_ranks + copies),
        buffers=_CHANNELS * queues * row,
        collectives=(
            Collective("to-ranks", own * to_ranks, 2, 2),
            Collective("to-nodes", own * to_nodes, 2, 2),
        ),
    )
