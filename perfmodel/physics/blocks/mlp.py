"""A feed-forward network, gated or not."""

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.elementwise import activation, dropout, norm_output
from perfmodel.physics.operators.linear import (
    Matrix,
    column_parallel,
    fused,
    output_size,
    row_parallel,
)
from perfmodel.physics.operators.operator import Operator, Tensor, as_module
from perfmodel.spec.model import Model


def operators(model: Model, choices: Choices) -> list[Operator]:
    found = feed_forward(model, choices, model.ffn, norm_output(model, choices))
    return as_module(found, "mlp", choices.compute * model.hidden / choices.sp)


def feed_forward(
    model: Model, choices: Choices, ffn: int, given: Tensor, place: str = ""
) -> list[Operator]:
    """An adapter's role may name the `place` in a mixture, as in `shared.up`."""
    *roles, last = (
        f"{role}+{place}.{role}" for role in ("gate", "up", "down")[not model.gated_mlp :]
    )
    ups = [Matrix(role, model.hidden, ffn, model.mlp_bias) for role in roles]
    found = column_parallel(choices, [fused(ups)] if model.fused_gate_up else ups, given)
    for operator in found:
        operator.leads = True
    width = ffn / choices.tp
    nonlinear, output = activation(model, choices, width, output_size(choices, given.size))
    found.append(nonlinear)
    inner = choices.structure.inner_dropout
    if inner and model.dropout:
        found += dropout(model, choices, width, output.size)
        output = Tensor(output.size)
    down = row_parallel(choices, Matrix(last, ffn, model.hidden, model.mlp_bias), output)
    if inner and choices.weight > output.size:  # T5 casts to the last matrix's type first
        down.forward += choices.weight * width
    return [*found, down]
