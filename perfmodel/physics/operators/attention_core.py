"""The core of attention: from queries, keys and values to the heads' output."""

from typing import Literal, NamedTuple

from perfmodel.physics.choices import BYTE, FP32, HALF, INDEX, Choices
from perfmodel.physics.operators import kernels
from perfmodel.physics.operators.kernels import Kernel
from perfmodel.physics.operators.operator import Collective, Operator, Scores, Tensor
from perfmodel.spec.model import Model

CORE_CALLS = 14  # views, transpositions and the kernel
# For each score: scale, mask, softmax and their casts, and the two products' own traffic.
SCORES = Kernel(11, 13, 10)
FUSED_SCORES = Kernel(4, 7, 10)  # Megatron's fused_softmax.py
POSITION_BIAS = Kernel(3, 3, 2)  # added, and its gradient summed over the batch


class Heads(NamedTuple):
    """One attention's shape on one rank."""

    number: float
    queries: float  # widths of one token's tensors
    keys: float
    values: float
    output: float
    key_tokens: float  # for each query
    cross: bool  # the keys are another stack's
    biased: bool  # a bias by position is added to the scores
    masked: bool  # sdpa is given a mask


def heads_of(model: Model, choices: Choices, cross: bool = False) -> Heads:
    """With more ranks than key-value heads, each head is repeated."""
    number, batch = model.heads / choices.tp, choices.batch
    shared = number if model.kv_lora_rank else min(max(model.kv_heads / choices.tp, 1), number)
    value_dim = model.v_head_dim or model.head_dim
    # transformers leaves the mask to sdpa's own causal flag when it can (masking_utils.py).
    windowed = model.sliding_window > 0 and batch.fills_window
    return Heads(
        number=number,
        queries=number * model.head_dim,
        keys=shared * model.head_dim,
        values=shared * value_dim,
        output=number * value_dim,
        key_tokens=1 / batch.target_share if cross else 1.0,
        cross=cross,
        biased=choices.structure.position_bias != "none",
        masked=choices.masks and (batch.ragged or windowed),
    )


def attention_core(model: Model, choices: Choices, heads: Heads) -> tuple[Operator, Tensor]:
    kernel, size = _kernel(model, choices, heads), choices.compute
    if kernel == "eager":
        softmax = FP32 if choices.fp32_softmax else choices.widened(size)
        if choices.fused_softmax or choices.attention_sinks:
            softmax = size
        core = _written_out(model, choices, heads, size, softmax)
    elif kernel == "math":
        size = FP32
        core = _written_out(model, choices, heads, size, size)
    else:
        core = _fused(choices, heads)
    core.call(CORE_CALLS)
    core.modules = ("attention",)
    core.scores = Scores(
        kernel=kernel,
        heads=heads.number,
        key_width=model.head_dim,
        value_width=model.v_head_dim or model.head_dim,
        keys=heads.key_tokens,
        causal=choices.structure.causal and not heads.cross,
        window=0 if heads.cross else model.sliding_window,
        size=size,
        passes=_passes(model, choices, heads),
        joined=choices.batch.joined,
    )
    _add_arguments(core, choices, heads)
    _join_samples(core, choices.batch.joined)
    core.collectives = _context_traffic(choices, heads)
    return core, Tensor(choices.compute, is_saved=core.attended > 0 and not choices.copies_heads)


def _kernel(
    model: Model, choices: Choices, heads: Heads
) -> Literal["flash", "masked", "eager", "math"]:
    """sdpa's choice of a backend follows sdp_utils_cpp.h."""
    if choices.attention == "eager":
        return "eager"
    sdpa = choices.attention == "sdpa"
    if choices.cpu:
        falls_back = bool(model.attention_dropout) or (heads.biased and not choices.frozen)
    else:
        grouped = heads.keys < heads.queries and not heads.masked
        falls_back = sdpa and choices.lacks_grouped_kernel and grouped
    if falls_back:
        return "math"
    return "masked" if heads.masked or (sdpa and heads.biased) else "flash"


def _fused(choices: Choices, heads: Heads) -> Operator:
    """These kernels save queries, keys, values, the output and a log-sum (Dao et al. 2022)."""
    size = choices.compute
    if choices.attention == "flash" and not choices.cpu:
        size = min(size, HALF)
    repeated = (heads.queries + heads.output) * heads.key_tokens
    keys_values = (heads.keys + heads.values) * heads.key_tokens
    # With a mask, transformers repeats grouped keys and values (sdpa_attention_forward).
    if heads.masked or choices.repeats_kv:
        keys_values = repeated
    tensors = size * (heads.queries + keys_values + heads.output)
    core = Operator(
        saved=tensors + FP32 * heads.number, backward=tensors, attended=size * heads.output
    )
    if not choices.cpu:  # CUDA sums the queries' gradient in fp32, and each group's keys afterwards
        core.backward += FP32 * heads.queries + size * repeated * (keys_values < repeated)
    if choices.context == "all-to-all":  # the output is saved by heads, and by tokens
        core.saved += size * heads.output
    if not heads.biased:
        # Each layer turns a boolean mask into numbers. One of numbers is cast by autocast.
        copies_mask = not choices.structure.numeric_mask or choices.weight > size
        core.saved_scores = size * (heads.masked and copies_mask)
        return core
    bias = size * heads.number * heads.key_tokens
    if heads.masked:
        core.saved_scores = bias
    elif heads.key_tokens == 1:  # cross-attention's layers share one bias, of zeros
        core.saved_bias = bias
    if not choices.frozen:  # the bias's gradient is made for every sample, and then summed
        core.backward_scores = core.backward_bias = bias
    return core


def _written_out(model: Model, choices: Choices, heads: Heads, size: int, softmax: int) -> Operator:
    """Two matrix products and a softmax (Korthikanti et al. 2022, section 4.1)."""
    scores = softmax
    if model.attention_dropout:
        scores += choices.mask(size) + size
    elif softmax != size:
        scores += size
    # The softmax's backward holds its output and two gradients, and on CUDA their product.
    backward = max(softmax * (3 if choices.cpu else 4) - scores, size)
    if model.attention_softcap:
        scores += size
    pairs = heads.number * heads.key_tokens
    core = Operator(
        saved=size * (heads.queries + (heads.queries + heads.output) * heads.key_tokens),
        forward=size * heads.output,
        backward=size * heads.output,
        saved_scores=scores * pairs,
        forward_scores=size * pairs * (3 if choices.attention_sinks else 1),
        backward_scores=backward * pairs,
    )
    # transformers returns the weights after dropout, in the fp32 that autocast gave the softmax.
    if model.attention_dropout and softmax > size and not choices.fp32_softmax:
        core.returned_scores = FP32 * pairs
    core.call(SCORES.calls)
    return core


def _passes(model: Model, choices: Choices, heads: Heads) -> Kernel:
    steps = [FUSED_SCORES if choices.fused_softmax else SCORES]
    if model.attention_dropout:
        steps.append(kernels.DROPOUT)
    if heads.biased:
        steps.append(POSITION_BIAS)
    if model.attention_softcap and not choices.fused_softmax:
        steps.append(kernels.SOFTCAP)
    return Kernel(*map(sum, zip(*steps, strict=True)))


def _add_arguments(core: Operator, choices: Choices, heads: Heads) -> None:
    """The mask or the biases that the model makes once, for all its layers."""
    if choices.structure.position_bias == "buckets":
        core.given_bias = choices.weight * heads.number * heads.key_tokens
        if not (choices.frozen or heads.cross):
            core.given_bias += INDEX
    elif (
        choices.attention == "eager"
        and choices.structure.causal
        and (choices.fp32_softmax or choices.attention_sinks)
    ):
        core.mask = choices.weight
    elif heads.masked:
        core.mask = choices.weight if choices.structure.numeric_mask else BYTE


def _join_samples(core: Operator, samples: int) -> None:
    """In a row of several samples, each query has a score and a mask for all of their keys."""
    core.saved_scores *= samples
    core.forward_scores *= samples
    core.backward_scores *= samples
    core.returned_scores *= samples
    core.mask *= samples


def _context_traffic(choices: Choices, heads: Heads) -> tuple[Collective, ...]:
    """Keys and values go round a ring, and come round again with their gradients (Liu et al. 2023).
    Or queries, keys and values are dealt by head, and the output back (DeepSpeed-Ulysses)."""
    size = choices.compute
    if choices.context == "ring":
        return (Collective("ring", size * (heads.keys + heads.values), 1, 2),)
    if choices.context == "all-to-all":
        width = heads.queries + heads.keys + heads.values + heads.output
        return (Collective("all-to-all", size * width / 2, 2, 2),)
    return ()
