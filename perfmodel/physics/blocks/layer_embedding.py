"""Gemma 4's token table for each layer, whose row is gated into the residual stream."""

from msgspec.structs import replace

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.elementwise import activation, norm
from perfmodel.physics.operators.linear import Matrix, linear
from perfmodel.physics.operators.operator import Operator, Tensor
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model


def operators(model: Model, choices: Choices) -> list[Operator]:
    width, size, stream = model.layer_embedding_width, choices.compute, Tensor(choices.stream)
    role = "up" if choices.adapts_all else ""
    table = Operator(weights=tensor(model.vocab * width, choices.frozen))
    table.gradients = table.weights.gradients(choices)
    gate, output = activation(replace(model, gated_mlp=True), choices, width, size)
    return [
        table,
        linear(choices, Matrix("", model.hidden, width), Tensor(size, is_saved=True)),
        norm(model, choices, width, size, scales=0),
        linear(choices, Matrix(role, model.hidden, width), stream),
        gate,
        linear(choices, Matrix(role, width, model.hidden), output),
    ]
