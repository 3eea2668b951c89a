"""Mamba 2 (Dao and Gu 2024), as in Nemotron-H, Falcon-H1, Bamba and Granite 4."""

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators import mixing
from perfmodel.physics.operators.operator import FLOPS_PER_WEIGHT, Operator
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model


def operators(model: Model, choices: Choices) -> list[Operator]:
    mixer, size, tp = mixing.mixer_of(model), choices.compute, choices.tp
    convolved = mixer.width + 2 * mixer.groups * mixer.state  # x, B and C
    projected = mixer.width + convolved + mixer.heads  # with the gate and the time step
    convolution = mixing.convolution(model, choices, convolved / tp, bias=True)
    convolution.saved += size * projected / tp  # its input is a view of the whole
    width = mixer.width / tp
    gate = mixing.gated_norm(choices, width, width * mixer.normed, widened=4 if mixer.normed else 1)
    return [
        *mixing.projections_in(model, choices, projected),
        convolution,
        _scan(model, choices, convolved / tp),
        gate,
        mixing.projection_out(model, choices, choices.weight),
    ]


def _scan(model: Model, choices: Choices, convolved: float) -> Operator:
    mixer, size = mixing.mixer_of(model), choices.compute
    heads, values = mixer.heads / choices.tp, mixer.width / choices.tp
    keys = heads * mixer.state  # B or C, once repeated for every head
    scores = heads * mixer.chunk  # inside a chunk
    states = values * mixer.state / mixer.chunk  # one for each chunk
    scan = Operator(weights=tensor(3 * heads, choices.frozen))
    if choices.mixer_kernels:
        # mamba_ssm's MambaSplitConv1dScanCombinedFn saves only its input and the ungated output.
        # Its backward pass runs the convolution again, and makes the states and their gradients.
        scan.forward = size * convolved + FP32 * states
        scan.backward = size * (3 * convolved + 3 * values) + 2 * FP32 * states
    else:
        # transformers' mamba2_chunk_scan works in fp32, and every einsum copies its two factors.
        factor = size if choices.autocast else FP32
        scan.saved = FP32 * (values + keys + scores)
        scan.saved += factor * (4 * keys + 2 * scores + 3 * values + 2 * states)
        scan.saved += 0.0 if choices.frozen else FP32 * values  # for the gradient of D
        scan.forward = FP32 * (2 * keys + 5 * values + 2 * states) + size * convolved
        scan.backward = FP32 * (2 * scores + keys + 2 * values)
        if choices.autocast:
            scan.forward += FP32 * scores
    grouped_scores = mixer.groups / choices.tp * mixer.state * mixer.chunk
    flops = FLOPS_PER_WEIGHT * (grouped_scores + values * (mixer.chunk + 2 * mixer.state))
    return mixing.finish_scan(scan, choices, flops)
