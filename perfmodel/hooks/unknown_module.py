"""The answer for a module that the formulas don't know, from a trace of its training step."""

from typing import Any

import torch
from msgspec.structs import replace
from torch.utils._pytree import tree_map_only

from perfmodel.api import guesses_in
from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.live_weights import DTYPES
from perfmodel.hooks.placement import MEMORY
from perfmodel.hooks.request import LOAD, PRECISION
from perfmodel.predictor.questions import unless_guessed
from perfmodel.predictor.traced import stand_in_fields, traced_answer
from perfmodel.probe.batches import batch_size
from perfmodel.probe.model_sketch import name_of, recomputes, sharding_of, unwrapped
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Draft, Guess
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_draft
from perfmodel.trace.isolation import trace_apart
from perfmodel.trace.recipe import Recipe, recipe_of
from perfmodel.trace.result import Untraceable
from perfmodel.trace.step import plain_example


def answer_module(module: Any, example: Any, draft: Draft) -> Answer:
    module = unwrapped(module)
    name = name_of(module)
    weights = list(module.parameters())
    if not weights or sharding_of(module):
        raise Unanswerable(f"{name} cannot be traced: it has no parameters, or is sharded already")
    if any(map(torch.nn.parameter.is_lazy, weights)):
        raise Unanswerable(f"{name} has lazy layers: run one batch through it first")
    dtype = DTYPES.get(str(max(weights, key=lambda weight: weight.numel()).dtype), "fp32")
    if PRECISION not in draft.fields:
        draft.assumptions.append(f"no autocast: {name} computes in its weights' own {dtype}")
    given = {key: value for key, value in draft.fields.items() if not key.startswith("model.")}
    draft.fields = {
        PRECISION: dtype,
        LOAD: dtype,
        **given,
        **stand_in_fields(name, sum(weight.numel() for weight in weights)),
        "framework": "pytorch",
    }
    resolved = resolve_draft(draft)
    job = resolved.job
    if refused := _refusal(job, recomputes(module)):
        raise Unanswerable(f"a trace of {name} cannot show {refused}")
    try:
        trace = trace_apart(module, _resized(example, job.training.micro_batch), _recipe(job))
    except Untraceable as error:
        raise Unanswerable(f"{name} cannot be traced: {error}") from None

    def answer_of(job: Job) -> Answer:
        return traced_answer(replace(resolved, job=job), trace)

    # A trace shows one GPU's step, so it cannot tell what another layout would need.
    guesses = [
        guess if (guess.at_best or {}).keys() == {MEMORY} else Guess(guess.text)
        for guess in guesses_in(draft)
    ]
    return unless_guessed(answer_of(job), guesses, answer_of)


def _resized(example: Any, rows: int) -> Any:
    """The example with the job's micro-batch in place of its own first dimension."""
    size = batch_size(example)
    if size is None or size.rows == rows:
        return example

    def resize(tensor: Any) -> Any:
        shape = (rows, *tensor.shape[1:]) if tensor.shape[:1] == (size.rows,) else tensor.shape
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    return tree_map_only(torch.Tensor, resize, plain_example(example))


def _refusal(job: Job, own_recompute: bool) -> str | None:
    training, parallel = job.training, job.parallel
    refused = {
        "a model split over GPUs": parallel.dp != job.hardware.gpus or parallel.zero > 0,
        "offloading": bool(training.offload),
        "recomputation that the module doesn't do itself": training.recompute != "none"
        and not own_recompute,
        "adapters that the module doesn't hold itself": training.method != "full",
        training.precision: not training.precision.endswith(("fp32", "amp", "pure")),
    }
    return next((reason for reason, applies in refused.items() if applies), None)


def _recipe(job: Job) -> Recipe:
    recipe = recipe_of(job, "cpu" if job.hardware.gpu == "cpu" else "cuda")
    dtype, _, kind = job.training.precision.partition("-")
    return replace(recipe, weights=dtype) if kind == "pure" else recipe
