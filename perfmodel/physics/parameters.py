"""The weights of a model's layers and ends, on one rank and in all."""

from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from perfmodel.physics.choices import Batch, Choices, at_any_size, choices_of
from perfmodel.physics.operators.operator import weights_of
from perfmodel.physics.stacks import stacks_of
from perfmodel.physics.weights import Weights
from perfmodel.spec.answer import Parameters
from perfmodel.spec.job import Job
from perfmodel.spec.model import Model
from perfmodel.spec.resolve import complete


class Parts(NamedTuple):
    """On one tensor- and expert-parallel rank."""

    entry: Weights
    layers: tuple[Weights, ...]  # of one layer of each kind
    experts: tuple[Weights, ...]  # the part of those in routed experts
    counts: tuple[int, ...]  # of the layers of each kind
    exit: Weights


@lru_cache(maxsize=4096)
def parts_of(model: Model, choices: Choices) -> Parts:
    stacks = stacks_of(model, choices)
    lists = [layer.operators for layer in stacks.kinds]
    return Parts(
        entry=weights_of(stacks.entry),
        layers=tuple(map(weights_of, lists)),
        experts=tuple(weights_of(op for op in operators if op.routed) for operators in lists),
        counts=stacks.counts,
        exit=weights_of(stacks.exit),
    )


@lru_cache(maxsize=4096)
def unsplit(model: Model, choices: Choices) -> Choices:
    """The choices of one GPU that held the whole model, with no padding and a tied matrix once."""
    alone = {"tp": 1, "sp": 1, "ep": 1, "etp": 1, "context": None, "gathers_logits": False}
    return replace(choices, **alone, vocab_multiple=1, shares_head=model.tied_embeddings)


@lru_cache(maxsize=4096)
def whole_weights(model: Model, choices: Choices) -> Weights:
    parts = parts_of(model, unsplit(model, choices))
    whole = parts.entry.plus(parts.exit)
    for weights, count in zip(parts.layers, parts.counts, strict=True):
        whole = whole.plus(weights, count)
    if model.vision:  # text does not pass through the tower
        text = whole_weights(replace(model, vision=None), choices)
        whole = replace(whole, idle=text.idle + whole.total - text.total)
    return whole


def job_weights(job: Job) -> Weights:
    """Of the whole model, adapters included."""
    return whole_weights(job.model, choices_of(at_any_size(job), Batch()))


def parameters_of(job: Job) -> Parameters:
    return _counted(job_weights(job))


@lru_cache(maxsize=4096)
def _counted(weights: Weights) -> Parameters:
    total = round(weights.total)
    return Parameters(
        total=total, active=total - round(weights.idle), trained=round(weights.learned)
    )


@lru_cache(maxsize=4096)
def count_parameters(model: Model, objective: str = "lm") -> int:
    """A model's own parameters, a tied matrix once."""
    training = {"seq_len": 1, "objective": objective}
    job = complete(model, "transformers", {"gpu": "H100"}, training, {}, {}, [], [])
    return round(job_weights(job).total)
