"""LFM2's short convolution, between two gates."""

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators import kernels, mixing
from perfmodel.physics.operators.operator import Operator
from perfmodel.spec.model import Model


def operators(model: Model, choices: Choices) -> list[Operator]:
    mixer = mixing.mixer_of(model)
    size = choices.compute * mixer.width / choices.tp
    core = mixing.convolution(model, choices, mixer.width / choices.tp, bias=False)
    # The gates are views of the whole projection. The convolution's input and output are saved too.
    core.saved, core.backward = (3 + 2) * size, 4 * size
    core.stream(kernels.GATED_ACTIVATION, size, 2)
    return [
        *mixing.projections_in(model, choices, 3 * mixer.width),
        core,
        mixing.projection_out(model, choices, choices.compute),
    ]
