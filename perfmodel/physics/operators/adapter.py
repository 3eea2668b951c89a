"""LoRA's adapters (Hu et al. 2021), as peft's lora/layer.py runs them."""

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators import kernels
from perfmodel.physics.operators.kernels import Kernel
from perfmodel.physics.operators.operator import FLOPS_PER_WEIGHT, Operator, Tensor
from perfmodel.physics.weights import Weights

# The two thin products are bound by memory, not arithmetic.
ADAPTER_INPUT = Kernel(1, 5, 4)
ADAPTER_OUTPUT = Kernel(6, 4, 5)  # write, scale, add
FUSED_ADAPTER = Kernel(2, 2, 3)
_MERGE_PASSES = 4  # over the matrix: write the product, read it and the weights, write their sum


def adapter_weights(choices: Choices, inputs: float, outputs: float) -> Weights:
    rank = choices.lora_rank
    return Weights(
        adapters=rank * (inputs + outputs),
        tensors=2,
        learned_tensors=2,
        by_side=rank * rank * (inputs + outputs),
        largest=rank * max(inputs, outputs),
    )


def add_adapter(
    operator: Operator, choices: Choices, inputs: float, outputs: float, given: Tensor
) -> None:
    """peft casts the input to the adapter's type, drops out, and applies A, B and the scale."""
    weights = adapter_weights(choices, inputs, outputs)
    operator.weights = operator.weights.plus(weights)
    operator.gradients += weights.gradients(choices)
    if choices.merged:
        _merge(operator, choices, inputs, outputs, given)
    elif choices.fused_adapters:  # Unsloth's saves the input as it is, and adds in place
        operator.saved += 0.0 if given.is_saved else choices.compute * inputs
        operator.saves_input = True
        _add_work(operator, choices, inputs, outputs)
    else:
        _add_memory(operator, choices, inputs, outputs, given)
        _add_work(operator, choices, inputs, outputs)


def _merge(
    operator: Operator, choices: Choices, inputs: float, outputs: float, given: Tensor
) -> None:
    """B times A is added to a copy of the matrix, whose whole gradient is then needed."""
    size = choices.compute
    operator.casts = size * inputs * outputs
    if not given.is_saved:
        operator.saved += size * inputs
    operator.saves_input = True
    operator.backward_work.flops += FLOPS_PER_WEIGHT * inputs * outputs
    for work in (operator.forward_work, operator.backward_work):
        work.fixed_streamed += _MERGE_PASSES * size * inputs * outputs
    operator.call(ADAPTER_INPUT.calls + ADAPTER_OUTPUT.calls)


def _add_memory(
    operator: Operator, choices: Choices, inputs: float, outputs: float, given: Tensor
) -> None:
    multiplied = choices.compute if choices.autocast else choices.adapter
    cast_input = choices.adapter * inputs if given.size != choices.adapter else 0.0
    dropped_input = choices.adapter * inputs if choices.lora_dropout else 0.0
    mask = choices.mask(choices.adapter) * inputs if choices.lora_dropout else 0.0

    # A saves what it multiplies: autocast's copy, or else the last copy made, or the input itself.
    saves_input = multiplied == choices.adapter and not (cast_input or dropped_input)
    operator.saved += multiplied * choices.lora_rank + mask
    if not (saves_input and given.is_saved):
        operator.saved += multiplied * inputs
    operator.saves_input |= saves_input
    operator.for_input += mask

    unsaved = cast_input + dropped_input
    if multiplied == choices.adapter:
        unsaved -= dropped_input or cast_input
    else:
        operator.casts += multiplied * choices.lora_rank * (inputs + outputs)
    # The dropped copy is freed before B runs. B's output is live before and after the scale.
    operator.forward += max(unsaved, min(cast_input, unsaved) + 2 * multiplied * outputs)
    output_gradients = 2 if multiplied > choices.compute else 1
    operator.backward += max(output_gradients * multiplied * outputs, cast_input + dropped_input)


def _add_work(operator: Operator, choices: Choices, inputs: float, outputs: float) -> None:
    size, flops = choices.compute, FLOPS_PER_WEIGHT * choices.lora_rank * (inputs + outputs)
    operator.forward_work.flops += flops
    operator.backward_work.flops += 2 * flops
    if choices.compiled or choices.fused_adapters:
        operator.stream(FUSED_ADAPTER, size * (inputs + outputs))
        return
    operator.stream(ADAPTER_INPUT, size * inputs)
    operator.stream(ADAPTER_OUTPUT, size * outputs)
    if choices.adapter > size:  # peft casts the input up, and autocast casts it back
        operator.stream(kernels.CAST, size * inputs, 2)
    if choices.lora_dropout:
        operator.stream(kernels.DROPOUT, max(size, choices.adapter) * inputs)
