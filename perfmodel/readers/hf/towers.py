"""The encoders of a multimodal model: a vision tower that we can model, or weights to count."""

from collections.abc import Callable
from typing import Any

from perfmodel.readers.hf import encoder_weights
from perfmodel.readers.hf.keys import ModelKeys
from perfmodel.readers.hf.shape import ACTIVATIONS, MLP_RATIO, Shape
from perfmodel.spec.models import APPROXIMATIONS

Tower = dict[str, Any]  # the fields of Vision

# transformers' defaults, which older files leave out.
_SIGLIP = {**encoder_weights.USUAL_TOWER, "num_attention_heads": 12, "intermediate_size": 3072}
_LARGE_VIT = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "patch_size": 14,
}
_QWEN = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2}
_SMALLEST_DOWNSAMPLING = 1 / 64


def read_towers(outer: ModelKeys, shape: Shape) -> None:
    tower = outer.section("vision_config") or outer.section("img_processor")
    read, hidden = _READERS.get(outer.text("model_type")), shape["hidden"]
    unused, unmodelled = 0, []
    if tower and read and (vision := read(outer, tower)):
        shape["vision"] = vision
        unused = encoder_weights.of_pooling_head(tower, vision["hidden"], vision["ffn"])
    elif tower:
        unmodelled.append(encoder_weights.of_vision(outer, tower, hidden))
    if audio := outer.section("audio_config"):
        unmodelled.append(encoder_weights.of_audio(audio, hidden))
    if unmodelled:
        shape["warnings"].append(APPROXIMATIONS["towers"])
    shape["extra_parameters"] = unused + sum(unmodelled) or None


def _sizes(tower: ModelKeys, activation: str) -> Tower:
    hidden = tower.needed("embed_dim", "hidden_size")
    name = tower.text("hidden_act", "hidden_activation") or activation
    ffn = tower.size("intermediate_size") or tower.number("mlp_ratio", default=MLP_RATIO) * hidden
    return {
        "layers": tower.needed("depth", "num_hidden_layers"),
        "hidden": hidden,
        "heads": tower.divisor(hidden, "the tower's width", "num_heads", "num_attention_heads"),
        "ffn": int(ffn),
        "patch_size": tower.side("patch_size", 1),
        "activation": "quick-gelu" if name == "quick_gelu" else ACTIVATIONS.get(name, "gelu"),
    }


def _squares(tower: ModelKeys, activation: str, class_token: bool) -> Tower:
    """A tower that takes squares of one size, and learns their positions."""
    sizes, side = _sizes(tower, activation), tower.side("image_size", 1)
    if side < sizes["patch_size"]:
        raise tower.bad("image_size", side, f"at least the patch_size, {sizes['patch_size']}")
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
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    }
    tower = tower.over({**_QWEN, **usual})
    found = _qwen(tower, "silu")
    full = [i for i in tower.sizes("fullatt_block_indexes", least=0) if i < found["layers"]]
    window = (tower.needed("window_size") // found["patch_size"]) ** 2
    windows = {"window": window, "full_attention_layers": len(full)}
    fused = "omni" not in outer.text("model_type")
    return {**found, **windows, "gated_mlp": True, "norm": "rms", "fused_qkv": fused}


def _qwen3_vl(outer: ModelKeys, tower: ModelKeys) -> Tower:
    usual = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    tower = tower.over({**_QWEN, **usual, "deepstack_visual_indexes": (8, 16, 24)})
    deep = not outer.text("model_type").startswith("qwen3_5")
    earlier = tower.items("deepstack_visual_indexes") if deep else ()
    return {
        **_qwen(tower, "gelu"),
        "positions": tower.size("num_position_embeddings", default=2304),
        "projectors": 1 + len(earlier),
    }


def _gemma3(outer: ModelKeys, tower: ModelKeys) -> Tower:
    """PaliGemma's is the same, without the pooling."""
    found = _squares(tower.over(_SIGLIP), "gelu", class_token=False)
    pooled = outer.text("model_type") == "gemma3"
    tokens = (outer.size("mm_tokens_per_image") or 256) if pooled else found["positions"]
    return {**found, "merge": max(found["positions"] // tokens, 1), "projector": "linear"}


def _pixtral(outer: ModelKeys, tower: ModelKeys) -> Tower:
    found = _sizes(tower.over({**_LARGE_VIT, "patch_size": 16}), "gelu")
    found |= {"merge": 1, "rotary": True, "gated_mlp": True, "norm": "rms", "bias": False}
    found["joins_images"] = True
    if outer.text("model_type") == "mistral3":
        found |= {
            "merge": outer.size("spatial_merge_size", default=2) ** 2,
            "projector": "narrowing",
        }
    return found


def _llava(outer: ModelKeys, tower: ModelKeys) -> Tower | None:
    if encoder_weights.feature_layers(outer) > 1:
        return None
    kind = tower.text("model_type") or "clip_vision_model"
    if kind == "pixtral":
        return _pixtral(outer, tower)
    if kind == "clip_vision_model":
        return _squares(tower.over({**_SIGLIP, "patch_size": 32}), "quick_gelu", class_token=True)
    if kind == "siglip_vision_model":
        return _squares(tower.over(_SIGLIP), "gelu", class_token=False)
    return None


def _internvl(outer: ModelKeys, tower: ModelKeys) -> Tower:
    ratio = outer.number("downsample_ratio", default=0.5)
    if not _SMALLEST_DOWNSAMPLING <= ratio <= 1:
        raise outer.bad("downsample_ratio", ratio, "a fraction such as 0.5")
    return {
        **_squares(tower.over({**_LARGE_VIT, "image_size": 448}), "gelu", class_token=True),
        "merge": round(1 / ratio) ** 2,
        "norm": "rms" if tower.text("norm_type") == "rms_norm" else "layer",
        "fused_qkv": outer.text("model_type") == "internvl_chat",
        "layer_scale": True,
    }


def _phi3_v(outer: ModelKeys, processor: ModelKeys) -> Tower | None:
    """The file only names its tower. The checkpoint's code holds CLIP's sizes, and joins 2 x 2."""
    if processor.text("model_name") != "openai/clip-vit-large-patch14-336":
        return None
    clip = ModelKeys({**_LARGE_VIT, "image_size": 336}, outer.where)
    return {**_squares(clip, "quick_gelu", class_token=True), "merge": 4}


def _lfm2_vl(outer: ModelKeys, tower: ModelKeys) -> Tower | None:
    """Its projector has a width of its own, and is an `mlp` only where that is the model's."""
    text = outer.section("text_config")
    if not text or outer.size("projector_hidden_size", default=2560) != text.size("hidden_size"):
        return None
    return {
        **_sizes(tower.over(_SIGLIP), "gelu"),
        "image_size": outer.size("tile_size", default=512),
        "positions": tower.size("num_patches", default=256),
        "merge": outer.size("downsample_factor", default=2) ** 2,
    }


def _gemma4(outer: ModelKeys, tower: ModelKeys) -> Tower:
    """It learns a table of positions for each of the two axes, and rotates as well."""
    return {
        **_sizes(tower.over({**_SIGLIP, "num_hidden_layers": 16}), "gelu"),
        "merge": tower.size("pooling_kernel_size", default=3) ** 2,
        "positions": 2 * tower.size("position_embedding_size", default=10240),
        "rotary": True,
        "gated_mlp": True,
        "norm": "rms",
        "norms_per_layer": 4,
        "qk_norm": True,
        "bias": False,
        "projector": "linear",
    }


_READERS: dict[str, Callable[[ModelKeys, ModelKeys], Tower | None]] = {
    "qwen2_vl": _qwen2_vl,
    **dict.fromkeys(("qwen2_5_vl", "qwen2_5_omni_thinker"), _qwen2_5_vl),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_omni_moe_thinker"), _qwen3_vl),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen3_vl),
    **dict.fromkeys(("gemma3", "paligemma"), _gemma3),
    "gemma4": _gemma4,
    **dict.fromkeys(("llava", "llava_next", "llava_next_video", "llava_onevision"), _llava),
    "mistral3": _pixtral,
    **dict.fromkeys(("internvl", "internvl_chat"), _internvl),
    "phi3_v": _phi3_v,
    **dict.fromkeys(("lfm2_vl", "lfm2-vl"), _lfm2_vl),
}
