"""What a model's operators add up to in one micro-batch, on one GPU of a tensor-parallel group."""

from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.operator import Operator, Scores, Work
from perfmodel.physics.parameters import unsplit
from perfmodel.physics.recompute import Recompute
from perfmodel.physics.speed import scores as attention
from perfmodel.physics.speed.scores import ScoreWork
from perfmodel.physics.stacks import Layer, stacks_of
from perfmodel.spec.model import Model

_CHECKPOINT_CALLS = 1.5  # a recomputed operator also passes through the saved-tensor hooks


class Sent(NamedTuple):
    size: float  # bytes for each token
    calls: float


class Attending(NamedTuple):
    """One attention, and its passes in all the layers that have it."""

    scores: Scores
    forward: float
    backward: float
    again: float


class Tally(NamedTuple):
    """All passes through the whole depth of the model."""

    layers: Work
    redone: Work
    head: Work
    routed_share: float  # of the layers' FLOPs
    scores: tuple[Attending, ...]
    sent: dict[str, Sent]  # by the kind of collective


@lru_cache(maxsize=4096)
def tally_of(model: Model, choices: Choices, recompute: Recompute) -> Tally:
    stacks, forwards = stacks_of(model, choices), choices.forward_passes
    tally = Tally(Work(), Work(), Work(), 0.0, (), {})
    scores, routed = [], 0.0
    for work, operators in ((tally.layers, stacks.entry), (tally.head, stacks.exit)):
        for operator in operators:
            work.add(operator.forward_work, forwards)
            work.add(operator.backward_work)
            _add_sent(tally.sent, operator, forwards, 1, 1.0)
    for layer, count in zip(stacks.kinds, stacks.counts, strict=True):
        count *= layer.tokens > 0  # a tower that is given no image
        forward, backward = _once(layer)
        tally.layers.add(forward, count * forwards, layer.tokens)
        tally.layers.add(backward, count * layer.backward, layer.tokens)
        recomputed = count * recompute.layers * layer.backward
        if recomputed:
            tally.redone.add(_rerun(layer, recompute), recomputed, layer.tokens)
        for operator in layer.operators:
            if operator.routed:
                routed += count * forwards * layer.tokens * _flops(operator.forward_work)
                routed += count * layer.backward * layer.tokens * _flops(operator.backward_work)
            if operator.scores or operator.collectives:
                products, rest = recompute.shares(operator)
                passes = count * forwards + recomputed * rest, count * layer.backward
                _add_sent(tally.sent, operator, *passes, layer.tokens)
            if own := operator.scores:
                own = own._replace(heads=own.heads * layer.tokens, keys=own.keys * layer.keys)
                scores.append(Attending(own, count * forwards, passes[1], recomputed * products))
    share = routed / _flops(tally.layers) if routed else 0.0
    return tally._replace(routed_share=share, scores=tuple(scores))


@lru_cache(maxsize=4096)
def scores_at(
    attending: tuple[Attending, ...], length: float, document: float, cpu: bool
) -> tuple[float, ...]:
    """The `ScoreWork` of the layers, and then that of their recomputation."""
    rows = [
        attention.score_work(scores, length, document, forward, backward, cpu)
        + attention.score_work(scores, length, document, again, 0, cpu)
        for scores, forward, backward, again in attending
    ]
    return tuple(map(sum, zip(ScoreWork() * 2, *rows, strict=True)))


def useful_flops(model: Model, choices: Choices, length: float, document: float) -> float:
    """For each token. Recomputation, adapters and masked scores are left out."""
    flops, attending = _useful(model, choices)
    for scores, forward, backward, _ in attending:
        passes = forward + attention.PLAIN_BACKWARD * backward
        flops += passes * attention.useful_flops(scores, length, document)
    return flops


@lru_cache(maxsize=4096)
def _useful(model: Model, choices: Choices) -> tuple[float, tuple[Attending, ...]]:
    """A frozen matrix needs no gradient of its own, and so takes two products instead of three."""
    whole = unsplit(model, choices)
    stacks = stacks_of(model, whole)
    parts = [(stacks.entry, 1.0, True), (stacks.exit, 1.0, True)]
    for layer, count in zip(stacks.kinds, stacks.counts, strict=True):
        parts.append((layer.operators, count * layer.tokens, layer.backward))
    flops = sum(
        times * op.useful_flops * (whole.forward_passes + backward + op.is_trained * backward)
        for operators, times, backward in parts
        for op in operators
    )
    return flops, tally_of(model, whole, Recompute(0.0)).scores


def _flops(work: Work) -> float:
    return work.flops + work.narrow_flops


def _add_sent(
    sent: dict[str, Sent], operator: Operator, forwards: float, backwards: float, tokens: float
) -> None:
    for kind, size, forward, backward in operator.collectives:
        calls, before = forward * forwards + backward * backwards, sent.get(kind, Sent(0.0, 0.0))
        sent[kind] = Sent(before.size + calls * size * tokens, before.calls + calls)


@lru_cache(maxsize=4096)
def _once(layer: Layer) -> tuple[Work, Work]:
    forward, backward = Work(), Work()
    for operator in layer.operators:
        forward.add(operator.forward_work)
        backward.add(operator.backward_work)
    return forward, backward


@lru_cache(maxsize=4096)
def _rerun(layer: Layer, recompute: Recompute) -> Work:
    again, choices = Work(), layer.choices
    streamed = calls = 0.0
    for operator in layer.operators:
        products, rest = recompute.shares(operator)
        again.add(operator.forward_work, products)
        streamed += operator.forward_work.streamed * rest
        calls += operator.forward_work.calls * rest
    # A checkpoint that stops early skips a last product whose output nothing saves.
    last = next(op for op in reversed(layer.operators) if op.saved or op.product)
    if (
        choices.habits.stops_early
        and last.product
        and (choices.compiled or not last.weights.adapters)
    ):
        product = replace(last.forward_work, fixed_streamed=0.0, dequantised=0.0)
        again.add(product, -recompute.shares(last)[0])
    again.streamed, again.calls = streamed, calls * _CHECKPOINT_CALLS
    return again
