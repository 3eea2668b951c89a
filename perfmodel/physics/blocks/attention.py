"""Attention with one key and value for each head or group of heads (Vaswani et al. 2017)."""

from msgspec.structs import replace

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators import kernels
from perfmodel.physics.operators.attention_core import Heads, attention_core, heads_of
from perfmodel.physics.operators.elementwise import norm, norm_output
from perfmodel.physics.operators.linear import Matrix, column_parallel, fused, row_parallel
from perfmodel.physics.operators.operator import Operator, Tensor, weights_of
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model

_WINDOW_COPIES = 3  # shift, cut into windows, and undo both


def operators(model: Model, choices: Choices) -> list[Operator]:
    matrices = projections(model)
    if model.fused_qkv:
        matrices = [fused(matrices)]
    found = column_parallel(choices, matrices, norm_output(model, choices))
    return attend(model, choices, heads_of(model, choices), found)


def projections(model: Model) -> list[Matrix]:
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    widths = [("q", queries * (1 + model.attention_gate)), ("k", keys), ("v", keys)]
    own = widths[: 1 + model.kv_projections]
    return [Matrix(role, model.hidden, width, model.qkv_bias) for role, width in own]


def attend(model: Model, choices: Choices, heads: Heads, found: list[Operator]) -> list[Operator]:
    """The operators that have made queries, keys and values, and then the rest of the block."""
    size = choices.compute
    if not (model.fused_qkv or choices.fused):
        found[-1].stream(kernels.SHARED_INPUT, size * model.hidden, 2)
    for operator in found:
        operator.leads = True
    learns = weights_of(found).learned > 0
    norms = []
    if model.qk_norm:
        normed = (heads.queries, heads.keys) if model.kv_projections else (heads.queries,)
        norms += [norm(model, choices, each, size, model.head_dim) for each in normed]
    if choices.value_norm and model.kv_projections:
        norms.append(norm(model, replace(choices, frozen=True), heads.values, size, scales=0))
    for operator in norms:
        operator.leads = not learns

    arranging = Operator()
    arranging.stream(kernels.COPY, size * heads.queries, 1 if choices.fused else 2)
    if model.rotary:
        rotary = kernels.FUSED_ROTARY if choices.fused else kernels.ROTARY
        arranging.stream(rotary, size * heads.queries)
        arranging.stream(rotary, size * heads.keys)
    core, output = attention_core(model, choices, heads)
    core.cached = heads.keys + heads.values if model.kv_projections else 0.0
    copies_values = choices.fused or choices.repeats_kv
    if choices.habits.copies_qkv:
        core.saved += size * (heads.keys + heads.values + heads.output)
    elif model.fused_qkv and model.rotary and core.attended and not copies_values:
        # The values are a view, which keeps the queries and keys from before the rotation alive.
        core.saved += size * (heads.queries + heads.keys)
    if choices.structure.position_bias == "window":
        core.weights = tensor((2 * model.window - 1) ** 2 * model.heads, choices.frozen)
        arranging.stream(kernels.COPY, size * model.hidden, _WINDOW_COPIES)
    if choices.attention_sinks:
        core.weights = tensor(heads.number, choices.frozen)
    if model.attention_gate:  # the product saves the sigmoid, and the heads' output in its order
        core.saved += 2 * size * heads.output
        arranging.stream(kernels.GATED_ACTIVATION, size * heads.output)
        output = Tensor(size)
    out = Matrix("o", heads.output * choices.tp, model.hidden, model.out_bias)
    return [*found, *norms, arranging, core, row_parallel(choices, out, output)]
