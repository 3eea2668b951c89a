"""What comes before an image model's first layer, and between Swin's stages."""

from msgspec.structs import replace

from perfmodel.physics.blocks.embeddings import after_embedding
from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators.elementwise import norm, norm_output
from perfmodel.physics.operators.linear import Matrix, linear
from perfmodel.physics.operators.operator import Operator, Tensor
from perfmodel.spec.model import MERGED_PATCHES, Model, image_tokens

CHANNELS = 3


def operators(model: Model, choices: Choices) -> list[Operator]:
    pixels, hidden = CHANNELS * model.patch_size**2, model.hidden
    convolves = replace(choices, quantization=None, narrow=0.0, caches_narrow=False)
    projection = linear(convolves, Matrix("", pixels, hidden, True), Tensor(FP32, is_saved=True))
    projection.saved += FP32 * pixels  # the images
    tables = (image_tokens(model) + 1) * hidden if choices.structure.class_token else 0
    found = [projection, *after_embedding(model, choices, tables, hidden)]
    if choices.structure.staged:
        if choices.frozen:  # the output is wider than any later stage's, and is held
            found[-1].saved += choices.widened(choices.stream) * hidden / choices.sp
        for stage in range(1, len(model.depths)):
            found += _merging(model, choices, stage)
    return found


def _merging(model: Model, choices: Choices, stage: int) -> list[Operator]:
    """A norm and a linear map make one patch of twice the width out of 2 x 2."""
    merged = MERGED_PATCHES * model.hidden * 2 ** (stage - 1)
    found = [
        norm(model, choices, merged, choices.stream, merged),
        linear(choices, Matrix("up", merged, merged / 2), norm_output(model, choices)),
    ]
    for operator in found:
        operator.scale(MERGED_PATCHES**-stage)
        if choices.input_gradients:  # a whole stage is one checkpoint
            operator.saved = operator.for_input = 0.0
    return found
