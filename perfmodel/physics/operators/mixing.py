"""What the stand-ins for attention share: projections, a convolution and a gated norm."""

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators import kernels
from perfmodel.physics.operators.elementwise import norm_output
from perfmodel.physics.operators.kernels import Kernel
from perfmodel.physics.operators.linear import Matrix, column_parallel, row_parallel
from perfmodel.physics.operators.operator import Collective, Operator, Tensor
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Mixer, Model

CONVOLUTION = Kernel(6, 10, 6)  # with its padding, transpositions and activation
FUSED_CONVOLUTION = Kernel(2, 3, 5)
FALLBACK = Kernel(2, 4, 60)  # over each tensor that a scan makes in plain operators
SCAN = Kernel(1, 2, 30)  # over each that its kernels read or write


def mixer_of(model: Model) -> Mixer:
    assert model.mixer, "resolving a job gives a mixer to every pattern that needs one"
    return model.mixer


def projections_in(model: Model, choices: Choices, *widths: float) -> list[Operator]:
    matrices = [Matrix("mixer", model.hidden, width) for width in widths]
    found = column_parallel(choices, matrices, norm_output(model, choices))
    for operator in found:
        operator.leads = True
    if choices.context:  # a scan needs its whole sequence, so the ranks deal it out by head
        size = choices.compute * (sum(widths) + mixer_of(model).width) / choices.tp
        found[-1].collectives = (Collective("all-to-all", size / 2, 2, 2),)
    return found


def projection_out(model: Model, choices: Choices, size: int) -> Operator:
    return row_parallel(choices, Matrix("mixer", mixer_of(model).width, model.hidden), Tensor(size))


def convolution(model: Model, choices: Choices, width: float, bias: bool) -> Operator:
    """One filter for each channel, and then SiLU. Its input is left to the caller."""
    size = choices.compute * width
    operator = Operator(
        weights=tensor(width * (mixer_of(model).conv + bias), choices.frozen),
        saved=0.0 if choices.mixer_kernels else size,  # SiLU's input, which the kernel recomputes
        forward=size,
        backward=2 * size,
    )
    operator.stream(FUSED_CONVOLUTION if choices.mixer_kernels else CONVOLUTION, size)
    return operator


def gated_norm(choices: Choices, width: float, scales: float, widened: int) -> Operator:
    """A norm times SiLU of a gate. Written out, it saves `widened` tensors in fp32."""
    size = choices.compute * width
    operator = Operator(weights=tensor(scales, choices.frozen))
    if choices.mixer_kernels or choices.compiled:
        operator.saved, operator.forward, operator.backward = size, size, 3 * size
        operator.stream(kernels.FUSED_GATED_ACTIVATION, size)
        return operator
    operator.saved = widened * FP32 * width + (0.0 if choices.frozen else size)
    operator.forward, operator.backward = 2 * FP32 * width, 3 * FP32 * width
    operator.stream(kernels.PYTHON_RMS_NORM, size)
    operator.stream(kernels.GATED_ACTIVATION, FP32 * width)
    return operator


def finish_scan(scan: Operator, choices: Choices, flops: float) -> Operator:
    """Give a scan whose memory is set the work that goes with it."""
    scan.useful_flops, scan.is_trained = flops, True  # both factors of each product have gradients
    scan.forward_work.flops += flops
    scan.backward_work.flops += (2 + choices.mixer_kernels) * flops  # the kernels recompute
    if choices.mixer_kernels:
        scan.stream(SCAN, scan.saved + scan.backward)
    else:
        scan.stream(FALLBACK, scan.saved + scan.forward)
    return scan


def add_loop(scan: Operator, tokens: int, calls: float, sliced: float) -> None:
    """A Python loop over the sequence, `tokens` at a time. The gradient of each slice is written
    into zeros as large as the whole, which has `sliced` bytes a token, and added to the others'."""
    scan.forward_work.calls_by_length += calls / tokens
    scan.backward_work.calls_by_length += calls / tokens
    scan.backward_work.streamed_by_length += (1 + kernels.ADD_PASSES) * sliced / tokens
