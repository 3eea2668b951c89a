"""How each family of models is built, beyond the sizes that a job gives."""

from typing import Literal

from msgspec import Struct

from perfmodel.spec.model import Family, Model


class Structure(Struct, frozen=True, kw_only=True, cache_hash=True):
    """The defaults are Llama's."""

    architecture: str  # transformers' model_type, for a model that names none
    causal: bool = True
    has_decoder: bool = False  # a second stack, which attends to the first one's output
    reads_images: bool = False
    class_token: bool = False
    staged: bool = False  # attention stays inside windows, and patches merge between stages
    post_norm: bool = False  # a branch ends with its norm, and does not start with it
    embedding_norm: bool = False
    token_types: int = 0
    # A bias on the scores: one table of distances for each stack, or one for each layer's window.
    position_bias: Literal["none", "buckets", "window"] = "none"
    numeric_mask: bool = False  # it is made in the weights' type, and so always stays saved
    inner_dropout: bool = False  # also inside the MLP, and after the last norm
    transforms_output: bool = False  # a linear map, an activation and a norm come before the head


STRUCTURES: dict[Family, Structure] = {
    "llama": Structure(architecture="llama"),
    "gpt": Structure(architecture="gpt2"),
    "bert": Structure(
        architecture="bert",
        causal=False,
        post_norm=True,
        embedding_norm=True,
        token_types=2,
        transforms_output=True,
    ),
    "t5": Structure(
        architecture="t5",
        causal=False,
        has_decoder=True,
        position_bias="buckets",
        inner_dropout=True,
    ),
    "vit": Structure(architecture="vit", causal=False, reads_images=True, class_token=True),
    "swin": Structure(
        architecture="swin",
        causal=False,
        reads_images=True,
        staged=True,
        embedding_norm=True,
        position_bias="window",
    ),
}
TOWER = Structure(
    architecture="", causal=False, numeric_mask=True
)  # of a language model that reads images


def total_layers(model: Model) -> int:
    """A decoder's included."""
    return model.layers + model.decoder_layers * STRUCTURES[model.family].has_decoder
