"""Mamba 1 (Gu and Dao 2023), as in Jamba."""

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators import mixing
from perfmodel.physics.operators.elementwise import norm
from perfmodel.physics.operators.linear import Matrix, linear
from perfmodel.physics.operators.operator import Operator, Tensor
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model

_CALLS_A_TOKEN = 9
_FLOPS_A_STATE = 9  # discretise, decay, add and read out


def operators(model: Model, choices: Choices) -> list[Operator]:
    mixer, size = mixing.mixer_of(model), choices.compute
    width, selected = mixer.width / choices.tp, mixer.rank + 2 * mixer.state  # the step, B and C
    convolution = mixing.convolution(model, choices, width, bias=True)
    convolution.saved += size * 2 * width  # its input is a view of the whole projection
    selection = linear(
        choices, Matrix("mixer", width, selected), Tensor(size, choices.mixer_kernels)
    )
    step = linear(choices, Matrix("mixer", mixer.rank, width, bias=True), Tensor(size))
    selection.saves_input = step.saves_input = False
    return [
        *mixing.projections_in(model, choices, 2 * mixer.width),
        convolution,
        selection,
        norm(model, choices, selected, size, selected),
        step,
        _scan(model, choices, width),
        mixing.projection_out(model, choices, size),
    ]


def _scan(model: Model, choices: Choices, width: float) -> Operator:
    size, states = choices.compute, width * mixing.mixer_of(model).state  # of each token
    scan = Operator(weights=tensor(states + width, choices.frozen))
    if choices.mixer_kernels:
        # mamba_ssm's SelectiveScanFn saves its input, the time step and the ungated output. The
        # states never leave the chip.
        scan.saved, scan.forward, scan.backward = 3 * size * width, size * width, 5 * size * width
    else:
        # transformers' mamba_selective_scan saves the decay, the input's factor and the state in
        # fp32, and the state again as it is multiplied.
        step = choices.widened(size)
        scan.saved = (3 * FP32 + size * (size < FP32)) * states
        scan.saved += (2 * step + 2 * FP32 + size) * width
        scan.forward = FP32 * (states + 2 * width)
        scan.backward = 3 * FP32 * states
        mixing.add_loop(scan, 1, _CALLS_A_TOKEN, 2 * FP32 * states)
    return mixing.finish_scan(scan, choices, _FLOPS_A_STATE * states)
