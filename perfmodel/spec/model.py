"""The shape of a model: what memory and speed depend on, and no weights."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Family = Literal["llama", "gpt", "bert", "t5", "vit", "swin"]
Activation = Literal["silu", "gelu", "gelu-unfused", "relu", "squared-relu", "quick-gelu"]

Width = Annotated[int, Meta(ge=1, le=1 << 20)]
OptionalWidth = Annotated[int, Meta(ge=0, le=1 << 20)]
Depth = Annotated[int, Meta(ge=1, le=4096)]
OptionalDepth = Annotated[int, Meta(ge=0, le=4096)]
Probability = Annotated[float, Meta(ge=0, lt=1)]


class Mixer(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """What a hybrid model has in place of attention in some layers."""

    kind: Literal["gated-delta", "mamba1", "mamba2", "short-conv"]
    width: Width  # of all heads' values together
    heads: Depth = 1
    groups: Depth = 1  # of heads that share their keys, or Mamba's B and C
    state: OptionalWidth = 0  # for each value: the width of a key
    conv: Annotated[int, Meta(ge=1, le=64)] = 4  # tokens that the convolution spans
    chunk: Width = 64  # tokens that the scan takes at once
    rank: OptionalWidth = 0  # of Mamba 1's projection of the time step
    normed: bool = True  # Mamba 2's output passes a norm


class Vision(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """A tower that turns images into tokens for the language model. The defaults are SigLIP's."""

    layers: Depth
    hidden: Width
    heads: Depth
    ffn: Width
    patch_size: Annotated[int, Meta(ge=1, le=1024)]
    merge: Depth  # patches that make one token
    image_size: OptionalWidth = 0  # above 0: images are cut into squares of this side
    frames: Annotated[int, Meta(ge=1, le=64)] = 1  # in a patch
    positions: OptionalWidth = 0  # rows of the learned position table
    rotary: bool = False
    gated_mlp: bool = False
    activation: Activation = "gelu"
    norm: Literal["rms", "layer"] = "layer"
    norms_per_layer: Annotated[int, Meta(ge=1, le=8)] = 2
    qk_norm: bool = False
    bias: bool = True
    fused_qkv: bool = False
    layer_scale: bool = False  # each block's output is multiplied by a learned vector
    joins_images: bool = False  # a batch's patches are one sequence, unless the kernel is flash
    window: OptionalWidth = 0  # patches within which most layers attend
    full_attention_layers: OptionalDepth = 0
    # From a token's patches to the language model's width. mlp: two layers of that width. merger:
    # one as wide as the patches, then one. linear: their mean, then one layer. narrowing: a layer
    # down to one patch's width, then `mlp`.
    projector: Literal["mlp", "merger", "linear", "narrowing"] = "mlp"
    projectors: Annotated[int, Meta(ge=1, le=64)] = 1  # Qwen3-VL also projects earlier layers


class LayerSizes(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How some layers differ from the rest of their model."""

    layers: tuple[OptionalDepth, ...]  # counted from 0
    heads: Depth | None = None
    kv_heads: Depth | None = None
    head_dim: Width | None = None
    kv_projections: Annotated[int, Meta(ge=0, le=2)] | None = None
    ffn: Width | None = None
    expert_ffn: Width | None = None
    experts_per_token: Depth | None = None


class Model(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """A transformer's shape. A field without a default here gets one from its family."""

    name: str | None = None
    architecture: str | None = None  # transformers' model_type
    family: Family
    layers: Depth  # T5: the encoder's. Swin: the sum of `depths`
    hidden: Width  # Swin: the first stage's, as are heads and ffn
    heads: Depth
    kv_heads: Depth
    head_dim: Width  # latent attention: of queries and keys, the rotary part included
    ffn: Width
    vocab: Annotated[int, Meta(ge=0, le=1 << 24)]  # 0 for images
    tied_embeddings: bool

    gated_mlp: bool
    activation: Activation  # gelu-unfused: written out in Python, as in GPT-2's gelu_new
    norm: Literal["rms", "layer"]
    rotary: bool
    positions: Annotated[int, Meta(ge=0, le=1 << 24)]  # rows of the learned position table
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    fused_qkv: bool  # one module makes queries, keys and values
    dropout: Probability
    attention_dropout: Probability
    fused_gate_up: bool = False
    qk_norm: bool = False
    norms_per_layer: Annotated[int, Meta(ge=1, le=8)] = 2
    sliding_window: Annotated[int, Meta(ge=0, le=1 << 24)] = 0
    full_attention_layers: OptionalDepth = 0  # layers that ignore the sliding window
    logit_softcap: bool = False
    attention_softcap: bool = False
    embedding_width: OptionalWidth = 0  # of a token table that is not `hidden` wide, as OPT-350M's

    experts: Annotated[int, Meta(ge=0, le=1 << 16)] = 0
    experts_per_token: OptionalDepth = 0
    expert_ffn: OptionalWidth = 0
    shared_expert_ffn: OptionalWidth = 0  # all shared experts together
    dense_layers: OptionalDepth = 0  # layers of a mixture that have a plain MLP
    dense_interleaved: bool = False  # those layers are spread evenly, and do not come first

    q_lora_rank: OptionalWidth = 0
    kv_lora_rank: OptionalWidth = 0  # above 0: latent attention
    rope_head_dim: OptionalWidth = 0
    v_head_dim: OptionalWidth = 0

    decoder_layers: OptionalDepth = 0  # T5
    image_size: OptionalWidth = 0
    patch_size: OptionalWidth = 0
    depths: tuple[Depth, ...] = ()  # Swin: layers in each stage
    window: OptionalWidth = 0  # Swin
    classes: OptionalWidth = 0  # outputs of a classification head; 0 means 2
    extra_parameters: Annotated[int, Meta(ge=0, le=10**13)] = 0  # frozen, and never run

    attention_gate: bool = False  # the queries' matrix also makes a gate for the heads' output
    # 1: the keys serve as values too. 0: both come from an earlier layer.
    kv_projections: Annotated[int, Meta(ge=0, le=2)] = 2
    expert_hidden: OptionalWidth = 0  # above 0: routed experts work at this width, not `hidden`
    mtp_layers: Annotated[int, Meta(ge=0, le=64)] = (
        0  # multi-token prediction, after the last layer
    )
    layer_embedding_width: OptionalWidth = 0  # of a token table that each layer has of its own
    pattern: str | None = None  # see `pattern.py`
    layer_sizes: tuple[LayerSizes, ...] = ()
    mixer: Mixer | None = None
    vision: Vision | None = None


_TEXT: dict[str, object] = {"dropout": 0.0, "attention_dropout": 0.0, "fused_qkv": False}
_NO_BIAS: dict[str, object] = {"qkv_bias": False, "out_bias": False, "mlp_bias": False}
_CLASSIC: dict[str, object] = {
    **_TEXT,
    "gated_mlp": False,
    "activation": "gelu",
    "norm": "layer",
    "rotary": False,
    "qkv_bias": True,
    "out_bias": True,
    "mlp_bias": True,
    "tied_embeddings": True,
}
_DROPOUT: dict[str, object] = {"dropout": 0.1, "attention_dropout": 0.1}
_IMAGES: dict[str, object] = {
    **_CLASSIC,
    "vocab": 0,
    "positions": 0,
    "tied_embeddings": False,
    "image_size": 224,
    "classes": 1000,
}

# Each family's defaults are those of the model that it is named after.
FAMILY_DEFAULTS: dict[str, dict[str, object]] = {
    "llama": {
        **_TEXT,
        **_NO_BIAS,
        "gated_mlp": True,
        "activation": "silu",
        "norm": "rms",
        "rotary": True,
        "positions": 0,
        "tied_embeddings": False,
    },
    "gpt": {**_CLASSIC, **_DROPOUT, "positions": 1024, "fused_qkv": True},
    "bert": {**_CLASSIC, **_DROPOUT, "positions": 512},
    "t5": {**_CLASSIC, **_NO_BIAS, **_DROPOUT, "activation": "relu", "norm": "rms", "positions": 0},
    "vit": {**_IMAGES, "patch_size": 16},
    "swin": {**_IMAGES, "patch_size": 4, "window": 7},
}
IMAGE_FAMILIES = frozenset({"vit", "swin"})
MERGED_PATCHES = 4  # a stage of Swin ends by merging 2 x 2 patches into one of twice the width


def image_tokens(model: Model) -> int:
    """Tokens of one image: its patches, and ViT's class token."""
    return (model.image_size // model.patch_size) ** 2 + (model.family == "vit")
