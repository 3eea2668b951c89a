"""What a layer's operators add up to: what stays saved, and the most that is live at once."""

from functools import lru_cache
from typing import NamedTuple

from perfmodel.physics.memory.size import NOTHING, Size, largest
from perfmodel.physics.operators.elementwise import norm_saves_input
from perfmodel.physics.operators.operator import Operator
from perfmodel.physics.stacks import Layer


class LayerCost(NamedTuple):
    forward: tuple[Size, ...]  # the largest of these is live in a pass that saves nothing
    training: tuple[Size, ...] = ()  # and of these in a training pass, saved tensors included
    rerunning: tuple[Size, ...] = ()  # and of these, if that pass is a recomputation
    saved: Size = NOTHING  # autocast's copies of the weights are the fixed part
    products: Size = NOTHING  # what is left when every other matrix product is kept
    checkpoint: Size = NOTHING  # the layer's input
    unsaved_input: Size = NOTHING  # the same, where the layer itself does not save it
    unneeded_first: Size = NOTHING  # what it does not save if its input has no gradient
    given: Size = NOTHING  # masks and biases that all layers of its kind are given


@lru_cache(maxsize=4096)
def layer_cost(layer: Layer, piles: bool) -> LayerCost:
    """`piles`: the weights' gradients stay as they are made."""
    model, choices, operators = layer.model, layer.choices, layer.operators
    tokens, pairs = layer.tokens, layer.tokens * layer.keys
    stream = choices.stream * model.hidden / choices.sp
    saved, forward, saving, backward = _walk(operators, stream, tokens, pairs, piles)
    given = Size(
        pair=pairs * max([op.mask for op in operators]),
        square=pairs * sum([op.given_bias for op in operators]),
    )
    if not layer.backward:
        return LayerCost(forward=tuple(size.plus(given) for size in forward))
    products = [op.product for op in operators if op.product]
    if choices.compiled:  # the last one only feeds the stream, so the compiler drops it
        products = products[:-1]
    kept = sum(products[::2]) + sum([op.attended for op in operators])
    saves_input = norm_saves_input(model, choices) and not choices.structure.post_norm
    # A recomputation starts when the last block's gradient has been split off the stream's.
    waiting = Size(token=choices.compute * model.hidden / choices.sp * tokens)
    return LayerCost(
        saved=saved,
        products=Size(token=min((stream + kept) * tokens, saved.token)),
        checkpoint=Size(token=min(stream * tokens, saved.token)),
        unsaved_input=NOTHING if saves_input else Size(token=stream * tokens),
        unneeded_first=_unneeded_first(layer),
        given=given,
        forward=forward,
        training=largest([*saving, *backward]),
        rerunning=largest([*(size.plus(waiting) for size in saving), *backward]),
    )


def kept_beside_modules(layer: Layer, saved: Size, modules: tuple[str, ...]) -> Size:
    """What stays of `saved` when these modules are recomputed."""
    freed = sum(
        max([size for module, size in op.freed if module in modules], default=0.0)
        for op in layer.operators
    )
    kept = saved.plus(Size(token=freed * layer.tokens * layer.backward), -1)
    return Size(kept.fixed, kept.token) if "attention" in modules else kept


def _walk(
    operators: list[Operator], stream: float, tokens: float, pairs: float, piles: bool
) -> tuple[Size, tuple[Size, ...], list[Size], list[Size]]:
    """Follow the live bytes through a layer: all that it saves, and what is live at each operator
    in a pass that saves nothing, in one that saves, and in the backward pass.

    `stream` is live throughout: the embeddings' output going forward, its gradient coming back.
    """
    saved = scores = bias = casts = 0.0
    piled = sum([op.gradients for op in operators]) * piles
    inference, saving, backward = [], [], []
    for op in operators:
        saved += op.saved
        scores += op.saved_scores
        bias += op.saved_bias
        casts += op.casts
        piled = max(piled - op.gradients, 0.0)
        fixed = casts + op.scratch
        # A gradient is made in the type of the cast weight, which is freed before it is widened.
        gradients = piled + max(op.gradients - op.casts, min(op.casts, op.gradients))
        live = (op.saved + op.forward + stream) * tokens
        squares = op.saved_bias * pairs
        inference.append(Size(fixed, live, (op.saved_scores + op.forward_scores) * pairs, squares))
        live = (saved + op.backward + stream) * tokens
        squares = (bias + op.backward_bias) * pairs
        backward.append(
            Size(fixed + gradients, live, (scores + op.backward_scores) * pairs, squares)
        )
        if op.forward > op.backward or op.forward_scores > op.backward_scores:
            live = (saved + op.forward + stream) * tokens
            saving.append(Size(fixed, live, (scores + op.forward_scores) * pairs, bias * pairs))
    whole = Size(casts, saved * tokens, scores * pairs, bias * pairs)
    return whole, largest(inference), saving, backward


def _unneeded_first(layer: Layer) -> Size:
    """Before the first adapter nothing has a gradient, so autograd records nothing."""
    if not layer.choices.frozen:
        return NOTHING
    leading = [op for op in layer.operators if op.leads]
    casts = sum([op.casts for op in leading]) if layer.choices.casts_weights else 0.0
    return Size(casts, sum([op.for_input for op in leading]) * layer.tokens)
