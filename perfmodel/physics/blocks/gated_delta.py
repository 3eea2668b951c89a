"""Gated DeltaNet (Yang et al. 2024): the linear attention of Qwen3-Next and Qwen3.5."""

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators import mixing
from perfmodel.physics.operators.operator import FLOPS_PER_WEIGHT, Operator
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model

_CALLS_A_CHUNK = 20


def operators(model: Model, choices: Choices) -> list[Operator]:
    mixer, size, tp = mixing.mixer_of(model), choices.compute, choices.tp
    convolved = 2 * mixer.groups * mixer.state + mixer.width  # queries, keys and values
    gates = (mixer.width, mixer.heads, mixer.heads)  # of the output, the update and the decay
    widths = (
        (convolved, *gates)
        if choices.splits_mixer_input
        else (convolved + gates[0], sum(gates[1:]))
    )
    convolution = mixing.convolution(model, choices, convolved / tp, bias=False)
    convolution.saved += size * convolved / tp
    norm = mixing.gated_norm(choices, mixer.width / tp, mixer.width / mixer.heads, widened=3)
    # Written out, the last product also saves the normed values. The kernel saves the gate.
    norm.saved += (size if choices.mixer_kernels else choices.weight) * mixer.width / tp
    return [
        *mixing.projections_in(model, choices, *widths),
        convolution,
        _scan(model, choices, convolved / tp),
        norm,
        mixing.projection_out(model, choices, size),
    ]


def _scan(model: Model, choices: Choices, convolved: float) -> Operator:
    mixer, size = mixing.mixer_of(model), choices.compute
    heads, values = mixer.heads / choices.tp, mixer.width / choices.tp
    keys = heads * mixer.state  # once repeated for every head
    scores = heads * mixer.chunk  # inside a chunk
    states = values * mixer.state / mixer.chunk  # one for each chunk
    scan = Operator(weights=tensor(2 * heads, choices.frozen))
    if choices.mixer_kernels:
        # fla's ops/gated_delta_rule/chunk.py saves the normed queries and keys, the values, and the
        # inverted triangle. Its backward pass makes the states again, and their gradients.
        scan.saved = size * (convolved + 2 * keys + scores)
        scan.forward = size * (keys + 3 * values + states)
        scan.backward = size * (4 * keys + 4 * values + 2 * states)
    else:
        # transformers' torch_chunk_gated_delta_rule works in fp32.
        scan.saved = FP32 * (8 * keys + 3 * values + 5 * scores + states)
        scan.forward = FP32 * (keys + 2 * values) + size * (convolved + values)
        scan.backward = FP32 * (4 * keys + 2 * values + scores)
        if choices.autocast:  # each product saves 16-bit copies of its factors instead
            scan.saved = FP32 * (6 * keys + 2 * values + 2 * scores + states)
            scan.saved += size * (7 * keys + 2 * values + 3 * scores + 2 * states)
            scan.forward += FP32 * (2 * keys + scores)
        mixing.add_loop(scan, mixer.chunk, _CALLS_A_CHUNK, FP32 * (3 * keys + 2 * values + scores))
    within_chunks = mixer.chunk * (3 * keys + 2 * values)
    between_chunks = 3 * values * mixer.state
    return mixing.finish_scan(scan, choices, FLOPS_PER_WEIGHT * (within_chunks + between_chunks))
