"""A vision tower's two ends, for each patch: the images' way in, and the tokens' way out."""

from itertools import pairwise

from msgspec.structs import replace

from perfmodel.physics.blocks.patches import CHANNELS
from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators.elementwise import activation, norm, norm_output
from perfmodel.physics.operators.linear import Matrix, linear
from perfmodel.physics.operators.operator import Operator, Tensor
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model


def operators(model: Model, choices: Choices) -> list[Operator]:
    """The first operator holds the images."""
    vision = model.vision
    assert vision, "only a model with a tower is given this block"
    own = replace(model, norm=vision.norm, activation="gelu", gated_mlp=False)
    pixels, size = CHANNELS * vision.frames * vision.patch_size**2, choices.compute
    convolves = replace(choices, quantization=None, narrow=0.0, caches_narrow=False)
    found = [
        Operator(
            weights=tensor(vision.positions * vision.hidden, choices.frozen), saved=FP32 * pixels
        ),
        linear(convolves, Matrix("", pixels, vision.hidden, vision.bias), Tensor(FP32, True)),
    ]
    merged = vision.hidden * vision.merge
    widths = {
        "mlp": (merged, model.hidden, model.hidden),
        "merger": (merged, merged, model.hidden),
        "linear": (vision.hidden, model.hidden),
        "narrowing": (merged, vision.hidden, model.hidden, model.hidden),
    }[vision.projector]
    for earlier_layer in range(vision.projectors):
        # These norm a token's patches together, and the others each patch.
        normed = merged if earlier_layer or vision.projector == "mlp" else vision.hidden
        found.append(norm(own, choices, vision.hidden, choices.stream, normed))
        given = norm_output(own, choices)
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            if index == len(widths) - 2 and index:
                found.append(activation(own, choices, inputs, size)[0].scale(1 / vision.merge))
            role = "up" if vision.projector != "linear" and choices.adapts_all else ""
            layer = linear(choices, Matrix(role, inputs, outputs, vision.bias), given)
            found.append(layer.scale(1 / vision.merge))
            given = Tensor(size)
    return found
