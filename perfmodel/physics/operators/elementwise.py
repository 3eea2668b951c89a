"""Norms, dropout and activations."""

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators import kernels
from perfmodel.physics.operators.operator import Operator, Tensor
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model


def norm(
    model: Model, choices: Choices, width: float, size: int, scales: float | None = None
) -> Operator:
    """A norm over `width` elements of `size` bytes. It learns `scales`: by default, `hidden`."""
    scales = model.hidden if scales is None else scales
    operator = Operator(weights=tensor(scales * (1 + (model.norm == "layer")), choices.frozen))
    if model.norm == "layer" or choices.norm == "fused":
        operator.stream(kernels.NORM, size * width)
        size = choices.widened(size) if model.norm == "layer" else size
        operator.saved = size * width + 2 * FP32
        operator.forward, operator.backward = size * width, 2 * size * width
    else:
        # Written out, it saves its input in fp32, and the normalised one for the scales' gradient.
        normalised = 0 if choices.frozen else FP32 if choices.norm == "late-cast" else size
        given = size if choices.norm_keeps_input and size < FP32 else 0
        operator.saved = (FP32 + given + normalised) * width + FP32
        operator.forward = (FP32 + size) * width
        operator.backward = (5 * FP32 - normalised) * width  # five fp32 tensors in pow(2).mean()'s
        operator.stream(kernels.PYTHON_RMS_NORM, choices.compute * width)
    operator.for_input = operator.saved
    return operator


def norm_saves_input(model: Model, choices: Choices) -> bool:
    """The residual stream as it is, and not a copy in fp32."""
    if choices.stream == FP32 or choices.norm_keeps_input:
        return True
    if model.norm == "layer":
        return choices.widened(choices.stream) == choices.stream
    return choices.norm == "fused"


def norm_output(model: Model, choices: Choices) -> Tensor:
    """What a block is given."""
    return Tensor(choices.widened(choices.stream) if model.norm == "layer" else choices.weight)


def dropout(model: Model, choices: Choices, width: float, size: int) -> list[Operator]:
    """Nothing, if the model has none."""
    if not model.dropout:
        return []
    operator = Operator(
        saved=choices.mask(size) * width, forward=2 * size * width, backward=size * width
    )
    if not choices.compiled:
        operator.stream(kernels.DROPOUT, choices.compute * width)
    return [operator]


def activation(model: Model, choices: Choices, width: float, size: int) -> tuple[Operator, Tensor]:
    """An MLP's nonlinearity, and its gate."""
    operator, output = _activation_memory(model, choices, width, size)
    if model.gated_mlp:
        kernel = kernels.FUSED_GATED_ACTIVATION if choices.fused else kernels.GATED_ACTIVATION
    elif model.activation in ("gelu-unfused", "quick-gelu") and not choices.fused:
        kernel = kernels.PYTHON_GELU
    else:
        kernel = kernels.ACTIVATION
    operator.stream(kernel, choices.compute * width)
    return operator, output


def _activation_memory(
    model: Model, choices: Choices, width: float, size: int
) -> tuple[Operator, Tensor]:
    if choices.fused and model.activation != "relu":
        inputs, result = (1 + model.gated_mlp) * size * width, size * width
        # Unsloth's LoRA_MLP computes the result again, so that no adapter need save it.
        operator = Operator(saved=inputs, forward=result, backward=inputs + result)
        return operator, Tensor(size, is_saved=choices.fused_adapters and choices.frozen)
    output, own, temporaries = size, size, 2 * size
    if model.activation == "gelu-unfused":
        # NewGELUActivation saves the input of its cube, the tanh, and two factors.
        output = choices.widened(size)
        own, temporaries = 3 * output + size, 3 * output
    elif model.activation == "quick-gelu":  # x times a sigmoid
        own = 2 * size
    elif choices.clamps_gate:  # gpt-oss saves both halves before and after the clamp, and a sigmoid
        own = 5 * size
    elif model.activation == "squared-relu":
        output = choices.widened(size)
        own, temporaries = size + output * (output > size), 4 * output
    saves_output = model.activation == "relu"
    if model.gated_mlp:  # the product saves both its factors
        own, temporaries = own + size + (0 if saves_output else output), 3 * output
    operator = Operator(saved=own * width, forward=output * width, backward=temporaries * width)
    return operator, Tensor(output, saves_output and not model.gated_mlp)
