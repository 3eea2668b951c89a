"""Linear maps: trained, frozen or quantised, split over ranks, and with their adapters."""

from collections.abc import Sequence
from typing import NamedTuple

from perfmodel.physics.choices import FP32, HALF, INDEX, Choices
from perfmodel.physics.operators import kernels
from perfmodel.physics.operators.adapter import add_adapter
from perfmodel.physics.operators.kernels import Kernel
from perfmodel.physics.operators.operator import Operator, Tensor
from perfmodel.physics.weights import Weights, matrix_weights, tensor

QUANTISE = Kernel(2.5, 0, 2)  # find the largest value, then write fp8 both ways round
QUANTISE_GRADIENT = Kernel(0, 2.5, 0)
_BLOCK_SCALING = 1.5  # times that work
_PARALLEL_LINEAR_CALLS = 8


class Matrix(NamedTuple):
    role: str  # as in `training.lora_targets`; a fused module has several, as in `q+k+v`
    inputs: float
    outputs: float
    bias: bool = False

    def is_adapted(self, choices: Choices) -> bool:
        return not choices.lora_roles.isdisjoint(self.role.split("+"))


class Packing(NamedTuple):
    """A quantised format. Each pass unpacks the matrix, and then multiplies as usual."""

    size: float  # bytes of one weight, with its scales
    moved: float = 5.0  # bytes: it is written in 16 bits, by a kernel far from the bandwidth
    calls: float = 12.0  # bitsandbytes' autograd/_functions.py
    scratch: float = 0.0  # bytes for each weight; 0: one copy in the type of the product
    casts_back: bool = False  # its result takes the type of its input (Linear4bit.forward)
    quantises_input: bool = False


PACKINGS = {
    # An 8-bit scale for 64 weights, and an fp32 scale for 256 of those (Dettmers et al. 2023).
    "nf4": Packing(0.5 + 1 / 64 + FP32 / (64 * 256), casts_back=True),
    "int8": Packing(1.0, calls=40, quantises_input=True),  # it also picks out the outliers
    # An fp16 scale and a zero point for 128 weights.
    "gptq4": Packing(0.5 + 2.5 / 128),
    "gptq8": Packing(1.0 + 3 / 128),
    # An 8-bit scale for 32 weights (OCP Microscaling), or for 16. The product unpacks them.
    "mxfp4": Packing(0.5 + 1 / 32, moved=1.0, calls=5),
    "nvfp4": Packing(0.5 + 1 / 16, moved=1.0, calls=5),
}
_NF4_WITH_FP32_SCALES = 0.5 + FP32 / 64
# torchao's NF4Tensor.get_original_weight: an 8-byte index for each weight, and three 16-bit copies,
# in plain operators that only a compiler fuses.
_UNPACKED_IN_PYTHON = {"moved": 33.0, "calls": 35.0, "scratch": float(INDEX + 3 * HALF)}


def fused(matrices: Sequence[Matrix]) -> Matrix:
    """One module in place of several that read the same input."""
    role, outputs = "+".join(m.role for m in matrices), sum(m.outputs for m in matrices)
    return matrices[0]._replace(role=role, outputs=outputs)


def output_size(choices: Choices, given: int) -> int:
    casts_back = choices.quantization and PACKINGS[choices.quantization].casts_back
    return max(given, choices.compute) if casts_back else choices.compute


def column_parallel(choices: Choices, matrices: Sequence[Matrix], given: Tensor) -> list[Operator]:
    """Linear maps that read a block's input. Each rank reads the whole width and makes a part of
    the output (Shoeybi et al. 2019)."""
    saved_share = 1 / choices.sp if choices.habits.regathers_inputs else 1
    operators: list[Operator] = []
    for matrix in matrices:
        part = matrix._replace(outputs=matrix.outputs / choices.tp)
        operator = linear(choices, part, given, follows=bool(operators), saved_share=saved_share)
        if choices.casts_weights and not choices.compiled:
            operator.stream(kernels.CAST, choices.compute * matrix.inputs)
        if saved_share < 1 and not choices.frozen:  # it is gathered again for the weights' gradient
            operator.backward += choices.linear_input * matrix.inputs
        given = Tensor(given.size, operator.saves_input)
        operator.freed = (("norms", operator.saved),)  # the norm's output, which is its input
        operators.append(operator)
    return operators


def row_parallel(choices: Choices, matrix: Matrix, given: Tensor) -> Operator:
    """The map that ends a block. Each rank reads its own part, and the results are added up."""
    part = matrix._replace(inputs=matrix.inputs / choices.tp)
    operator = linear(choices, part, given)
    if not operator.saves_input:  # Python holds it while the map runs
        operator.forward += given.size * part.inputs
    operator.saves_input = False
    return operator


def linear(
    choices: Choices, matrix: Matrix, given: Tensor, follows: bool = False, saved_share: float = 1
) -> Operator:
    """One linear map. `follows`: another has read the same input. A frozen map saves no input."""
    _, inputs, outputs, bias = matrix
    size, trained, count = choices.compute, not choices.frozen, inputs * outputs
    result = output_size(choices, given.size)
    operator = Operator(
        weights=matrix_weights(inputs, outputs, choices.frozen),
        forward=result * outputs,
        backward=result * outputs + max(given.size, size) * inputs * (1 + follows),
        product=size * outputs,
        saves_input=given.is_saved,
    )
    operator.multiply(inputs, outputs, size, trained=trained, narrow=choices.narrow > 0)
    if choices.habits.parallel_linears:
        operator.call(_PARALLEL_LINEAR_CALLS)
    if choices.quantization:
        _unpack(operator, choices, matrix)
    else:
        _cast(operator, choices, matrix)
    if trained:
        operator.gradients = choices.weight * count
        # Autocast casts the input anew for each map. Otherwise they share it, or its fp8 copy.
        as_it_is = given.size == choices.linear_input
        if not (given.is_saved and as_it_is) and not (follows and choices.narrow):
            operator.saved = choices.linear_input * inputs * saved_share
        operator.saves_input |= as_it_is
        add_gradient_traffic(operator, choices, count)
    if bias:
        operator.weights = operator.weights.plus(tensor(outputs, choices.frozen))
        operator.stream(kernels.BIAS, size * outputs, trained)
    if matrix.is_adapted(choices):
        add_adapter(operator, choices, inputs, outputs, Tensor(given.size, operator.saves_input))
    return operator


def add_gradient_traffic(operator: Operator, choices: Choices, count: float) -> None:
    """A new gradient is widened to its weight's type, and added to the sum."""
    if choices.casts_weights:
        operator.backward_work.fixed_streamed += count * (choices.weight + choices.compute)
    if choices.adds_gradients:
        operator.backward_work.fixed_streamed += count * kernels.ADD_PASSES * choices.gradient


def _cast(operator: Operator, choices: Choices, matrix: Matrix) -> None:
    """Autocast's copy, or Transformer Engine's narrow matrix and its transpose."""
    count, size = matrix.inputs * matrix.outputs, choices.compute
    if choices.caches_narrow:
        operator.casts = 2 * choices.narrow * count
    elif choices.casts_weights:
        operator.casts = size * count
        operator.forward_work.fixed_streamed += count * (choices.weight + size)
    if choices.narrow:
        size_scaled = size * (_BLOCK_SCALING if choices.block_scaled else 1)
        operator.stream(QUANTISE, size_scaled * matrix.inputs)
        operator.stream(QUANTISE_GRADIENT, size_scaled * matrix.outputs)


def _unpack(operator: Operator, choices: Choices, matrix: Matrix) -> None:
    packing, count = PACKINGS[choices.quantization or ""], matrix.inputs * matrix.outputs
    if choices.quantization == "nf4" and not choices.double_quantization:
        packing = packing._replace(size=_NF4_WITH_FP32_SCALES)
    if choices.unpacks_in_python:
        packing = packing._replace(**_UNPACKED_IN_PYTHON)  # type: ignore[arg-type]
    operator.weights = Weights(quantised=count, packed=count * packing.size, tensors=1)
    operator.scratch = count * (packing.scratch or choices.compute)
    if choices.merged:  # a bare parameter is unpacked as it is read, and the product saves that
        operator.casts, operator.scratch = operator.scratch, 0.0
    operator.forward_work.dequantised = operator.backward_work.dequantised = count * packing.moved
    operator.call(packing.calls)
    both = choices.compute * (matrix.inputs + matrix.outputs)
    if packing.quantises_input:
        operator.stream(kernels.CAST, both, 2)
    if choices.weight > choices.compute:  # the input comes in fp32, and the output goes back to it
        operator.stream(kernels.CAST, both)
