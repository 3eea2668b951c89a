"""The encoders of a multimodal model: a vision tower that we can model, or weights to count."""

from collections.abc import Callable
from typing import Any

from perfmodel.readers.hf.keys import ModelKeys
from perfmodel.readers.hf.shape import ACTIVATIONS, MLP_RATIO, Shape
from perfmodel.spec.models import APPROXIMATIONS

Tower = dict[str, Any]  # the fields of Vision

_CHANNELS = 3
_ATTENTION_MATRICES = 4
_GATED_TOWERS = ("qwen2_5_", "gemma4", "glm4v")
# Older files leave out whatever CLIP and SigLIP have by default.
_TOWER_DEFAULTS = {"hidden_size": 768, "num_hidden_layers": 12, "patch_size": 16, "image_size": 224}
_SIGLIP = {**_TOWER_DEFAULTS, "num_attention_heads": 12, "intermediate_size": 3072}
_QWEN = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2}


def read_towers(outer: ModelKeys, shape: Shape) -> None:
    unmodelled = [outer.section("audio_config")]
    tower = outer.section("vision_config")
    read = _READERS.get(outer.text("model_type"))
    if tower and read and (vision := read(outer, tower)):
        shape["vision"] = vision
        if tower.text("model_type").startswith("siglip") and tower.flag(
            "vision_use_head", default=True
        ):
            # A pooling head of a layer's size, whose output nothing reads.
            width = vision["hidden"]
            shape["extra_parameters"] = width * (_ATTENTION_MATRICES * width + 2 * vision["ffn"])
    else:
        unmodelled.append(tower)
    if counts := [_parameters(outer, each, shape["hidden"]) for each in unmodelled if each]:
        shape["extra_parameters"] = shape.get("extra_parameters", 0) + sum(counts)
        shape["warnings"].append(APPROXIMATIONS["towers"])


def _sizes(tower: ModelKeys, activation: str) -> Tower:
    hidden = tower.needed("embed_dim", "hidden_size")
    name = tower.text("hidden_act") or activation
    ffn = tower.size("intermediate_size") or tower.number("mlp_ratio", default=MLP_RATIO) * hidden
    return {
        "layers": tower.needed("depth", "num_hidden_layers"),
        "hidden": hidden,
        "heads": tower.needed("num_heads", "num_attention_heads"),
        "ffn": int(ffn),
        "patch_size": tower.side("patch_size", 1),
        "activation": "quick-gelu" if name == "quick_gelu" else ACTIVATIONS.get(name, "gelu"),
    }


def _squares(tower: ModelKeys, activation: str, class_token: bool) -> Tower:
    """A tower that takes squares of one size, and learns their positions."""
    sizes, side = _sizes(tower, activation), tower.side("image_size", 1)
    positions = (side // sizes["patch_size"]) ** 2 + class_token
    return {**sizes, "image_size": side, "positions": positions, "merge": 1}


def _qwen(tower: ModelKeys, activation: str) -> Tower:
    return {
        **_sizes(tower, activation),
        "merge": tower.needed("spatial_merge_size") ** 2,
        "frames": tower.size("temporal_patch_size", default=2),
        "rotary": True,
        "fused_qkv": True,
        "projector": "merger",
    }


def _qwen2_vl(outer: ModelKeys, tower: ModelKeys) -> Tower:
    """Its `hidden_size` is the language model's."""
    own = {key: value for key, value in tower.config.items() if key != "hidden_size"}
    return _qwen(
        ModelKeys(own, tower.where, tower.prefix, {**_QWEN, "embed_dim": 1280}), "quick_gelu"
    )


def _qwen2_5_vl(outer: ModelKeys, tower: ModelKeys) -> Tower:
    usual = {
        "intermediate_size": 3420,
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    }
    tower = tower.over({**_QWEN, **usual})
    found = _qwen(tower, "silu")
    full = [i for i in tower.sizes("fullatt_block_indexes", least=0) if i < found["layers"]]
    window = (tower.needed("window_size") // found["patch_size"]) ** 2
    windows = {"window": window, "full_attention_layers": len(full)}
    return {**found, **windows, "gated_mlp": True, "norm": "rms"}


def _qwen3_vl(outer: ModelKeys, tower: ModelKeys) -> Tower:
    usual = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    tower = tower.over({**_QWEN, **usual, "deepstack_visual_indexes": (8, 16, 24)})
    deep = outer.text("model_type").startswith("qwen3_vl")
    return {
        **_qwen(tower, "gelu"),
        "positions": tower.size("num_position_embeddings", default=2304),
        "projectors": 1 + len(tower.items("deepstack_visual_indexes")) * deep,
    }


def _gemma3(outer: ModelKeys, tower: ModelKeys) -> Tower:
    """PaliGemma's is the same, without the pooling."""
    found = _squares(tower.over(_SIGLIP), "gelu", class_token=False)
    pooled = outer.text("model_type") == "gemma3"
    tokens = (outer.size("mm_tokens_per_image") or 256) if pooled else found["positions"]
    return {**found, "merge": max(found["positions"] // tokens, 1), "projector": "linear"}


def _pixtral(outer: ModelKeys, tower: ModelKeys) -> Tower:
    usual = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    found = _sizes(tower.over({**usual, "patch_size": 16}), "gelu")
    found |= {"merge": 1, "rotary": True, "gated_mlp": True, "norm": "rms", "bias": False}
    found["joins_images"] = True
    if outer.text("model_type") == "mistral3":
        found |= {
            "merge": outer.size("spatial_merge_size", default=2) ** 2,
            "projector": "narrowing",
        }
    return found


def _llava(outer: ModelKeys, tower: ModelKeys) -> Tower | None:
    kind = tower.text("model_type") or "clip_vision_model"
    if kind == "pixtral":
        return _pixtral(outer, tower)
    if kind == "clip_vision_model":
        return _squares(tower.over({**_SIGLIP, "patch_size": 32}), "quick_gelu", class_token=True)
    if kind == "siglip_vision_model":
        return _squares(tower.over(_SIGLIP), "gelu", class_token=False)
    return None


def _internvl(outer: ModelKeys, tower: ModelKeys) -> Tower:
    usual = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    tower = tower.over({**usual, "patch_size": 14, "image_size": 448})
    return {
        **_squares(tower, "gelu", class_token=True),
        "merge": round(1 / (outer.number("downsample_ratio", default=0.5) or 1)) ** 2,
        "norm": "rms" if tower.text("norm_type") == "rms_norm" else "layer",
        "layer_scale": True,
    }


_READERS: dict[str, Callable[[ModelKeys, ModelKeys], Tower | None]] = {
    "qwen2_vl": _qwen2_vl,
    "qwen2_5_vl": _qwen2_5_vl,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3_vl),
    **dict.fromkeys(("gemma3", "paligemma"), _gemma3),
    **dict.fromkeys(("llava", "llava_next", "llava_next_video", "llava_onevision"), _llava),
    "mistral3": _pixtral,
    **dict.fromkeys(("internvl", "internvl_chat"), _internvl),
}


def _projector(outer: ModelKeys, tower: ModelKeys, width: int, hidden: int) -> int:
    """The layers between the tower and the text model."""
    if merge := tower.size("spatial_merge_size"):  # Qwen's
        merged = width * merge**2
        return (1 + len(tower.items("deepstack_visual_indexes"))) * merged * (merged + hidden)
    last = (tower.size("vision_output_dim") or width) * hidden
    if middle := tower.size("projector_input_dim"):  # Llama 4's
        return middle * (tower.size("intermediate_size") + middle) + last
    if outer.has("projector_hidden_act"):  # LLaVA's and Mistral's
        return (width + hidden) * hidden + (outer.size("spatial_merge_size") * width) ** 2
    return last


def _parameters(outer: ModelKeys, tower: ModelKeys, hidden: int) -> int:
    """The matrices of a vision or audio encoder that feeds a text model `hidden` wide."""
    tower = tower.over(_TOWER_DEFAULTS)
    width = tower.size("embed_dim", "d_model", "hidden_size")
    layers = tower.size("depth", "encoder_layers", "num_hidden_layers")
    layers += tower.size("num_global_layers")
    if tower.text("model_type").startswith("siglip"):  # its pooling head is the size of a layer
        layers += tower.flag("vision_use_head", default=True)
    ffn = tower.size("intermediate_size", "encoder_ffn_dim") or MLP_RATIO * width
    gated = (outer.text("model_type") + tower.text("model_type")).startswith(_GATED_TOWERS)
    layer = width * (_ATTENTION_MATRICES * width + (2 + gated) * ffn)

    patch = tower.side("patch_size", 1)
    inputs = _CHANNELS * patch**2 * (tower.size("temporal_patch_size") or 1)
    learned = not tower.has("rope_theta", "rope_parameters", "spatial_merge_size")
    positions = (tower.side("image_size", patch) // patch) ** 2 * learned
    positions *= 1 + tower.size("max_num_tiles") * (len(tower.items("supported_aspect_ratios")) + 1)
    positions += tower.size("num_position_embeddings") + 2 * tower.size("position_embedding_size")
    return layers * layer + (inputs + positions) * width + _projector(outer, tower, width, hidden)
