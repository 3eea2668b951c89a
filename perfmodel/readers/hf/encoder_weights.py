"""The matrices of encoders whose work is not modelled. `hidden` is the text model's width."""

from perfmodel.readers.hf.keys import ModelKeys
from perfmodel.readers.hf.shape import MLP_RATIO

# Older files leave out whatever CLIP and SigLIP have by default.
USUAL_TOWER = {"hidden_size": 768, "num_hidden_layers": 12, "patch_size": 16, "image_size": 224}
_SMOLVLM = {**USUAL_TOWER, "hidden_size": 1152, "intermediate_size": 3072, "patch_size": 32}
_SIGLIP2 = {**USUAL_TOWER, "num_patches": 256}
_DEFAULTS = {"smolvlm": _SMOLVLM, "idefics3": _SMOLVLM, "lfm2_vl": _SIGLIP2, "lfm2-vl": _SIGLIP2}

_CHANNELS = 3
_ATTENTION_MATRICES = 4
_POOLING_VECTORS = 8  # five biases, a norm's two vectors, and the query
_CONFORMER_SQUARES = 24  # Gemma 4's: 5 in attention, 8 in each of two MLPs, 3 round a convolution
_KERNEL = 3  # of the convolutions that read a spectrogram
_MEL_HALVINGS = 3  # in Qwen3-Omni's


def _layer(width: int, ffn: int, gated: bool = False) -> int:
    return width * (_ATTENTION_MATRICES * width + (2 + gated) * ffn)


def of_pooling_head(tower: ModelKeys, width: int, ffn: int) -> int:
    """SigLIP's has the size of a layer, and nothing reads its output."""
    siglip = tower.text("model_type").startswith("siglip")
    if not (siglip and tower.flag("vision_use_head", default=True)):
        return 0
    return _layer(width, ffn) + _POOLING_VECTORS * width + ffn


def feature_layers(outer: ModelKeys) -> int:
    """How many of the tower's layers LLaVA's projector reads, side by side."""
    chosen = outer.config.get("vision_feature_layer")
    return len(chosen) if isinstance(chosen, list) else 1


def of_vision(outer: ModelKeys, tower: ModelKeys, hidden: int) -> int:
    kind = outer.text("model_type")
    if kind == "gemma4_unified":
        return _of_unified_patches(tower, hidden)
    tower = tower.over(_DEFAULTS.get(kind, USUAL_TOWER))
    width = tower.size("embed_dim", "d_model", "hidden_size")
    layers = tower.size("depth", "encoder_layers", "num_hidden_layers")
    layers += tower.size("num_global_layers")
    glm = kind.startswith("glm4")  # its intermediate_size is the projector's
    ffn = tower.size("out_hidden_size" if glm else "intermediate_size") or MLP_RATIO * width
    gated = glm or tower.text("model_type").startswith(("qwen2_5_", "gemma4", "pixtral"))
    stack = layers * _layer(width, ffn, gated) + of_pooling_head(tower, width, ffn)

    patch = tower.side("patch_size", 1)
    inputs = _CHANNELS * patch**2 * (tower.size("temporal_patch_size") or 1)
    learned = glm or not tower.has("rope_theta", "rope_parameters", "spatial_merge_size")
    positions = tower.size("num_patches") or (tower.side("image_size", patch) // patch) ** 2
    positions *= learned
    positions *= 1 + tower.size("max_num_tiles") * (len(tower.items("supported_aspect_ratios")) + 1)
    positions += tower.size("num_position_embeddings") + 2 * tower.size("position_embedding_size")
    return stack + (inputs + positions) * width + _of_projector(outer, tower, width, hidden)


def _of_unified_patches(tower: ModelKeys, hidden: int) -> int:
    """Gemma 4 12B has no tower: one layer reads the pixels, and another projects them."""
    side = tower.size("patch_size", default=16) * tower.size("pooling_kernel_size", default=3)
    rows = _CHANNELS * side**2 + 2 * tower.size("mm_posemb_size", default=1120)
    return (rows + hidden) * tower.size("mm_embed_dim", default=3840)


def _of_projector(outer: ModelKeys, tower: ModelKeys, width: int, hidden: int) -> int:
    kind = outer.text("model_type")
    if kind in ("smolvlm", "idefics3"):
        return width * outer.size("scale_factor", default=2) ** 2 * hidden
    if kind.startswith("lfm2"):
        merged = width * outer.size("downsample_factor", default=2) ** 2
        return (merged + hidden) * outer.size("projector_hidden_size", default=2560)
    if kind == "muse_glimmer":
        middle = outer.size("projector_hidden_size", default=4096)
        return middle * (outer.size("out_hidden_size", default=6144) + middle + hidden)
    if merge := tower.size("spatial_merge_size"):
        merged = width * merge**2
        if kind.startswith("glm4"):  # a convolution, a layer and a gated MLP
            return hidden * (merged + hidden + 3 * tower.size("intermediate_size"))
        return (1 + len(tower.items("deepstack_visual_indexes"))) * merged * (merged + hidden)
    last = (tower.size("vision_output_dim") or width) * hidden
    if middle := tower.size("projector_input_dim"):  # Llama 4's
        return middle * (tower.size("intermediate_size") + middle) + last
    if kind.startswith("llava") or outer.has("projector_hidden_act"):
        first = (outer.size("spatial_merge_size") * width) ** 2
        return first + (feature_layers(outer) * width + hidden) * hidden
    return last


def of_audio(audio: ModelKeys, hidden: int) -> int:
    kind = audio.text("model_type")
    if kind == "gemma4_unified_audio":
        return audio.size("audio_embed_dim", default=640) * hidden
    if kind == "gemma4_audio":
        width = audio.size("hidden_size", default=1024)
        stack = audio.size("num_hidden_layers", default=12) * _CONFORMER_SQUARES * width**2
        return stack + width**2 + (width + hidden) * audio.size("output_proj_dims", default=1536)

    # The others follow Whisper's.
    audio = audio.over(USUAL_TOWER)
    width, mels = audio.size("d_model", "hidden_size"), audio.size("num_mel_bins", default=128)
    ffn = audio.size("encoder_ffn_dim", "intermediate_size") or MLP_RATIO * width
    stack = audio.size("encoder_layers", "num_hidden_layers") * _layer(width, ffn)
    if channels := audio.size("downsample_hidden_size"):  # Qwen3-Omni's
        front = 2 * (_KERNEL * channels) ** 2 + channels * (mels >> _MEL_HALVINGS) * width
        return front + stack + width * (width + hidden)
    front = _KERNEL * (mels + width) * width
    if "omni" not in kind:
        front += audio.size("max_source_positions") * width
    return front + stack + hidden * (ffn + hidden if kind == "voxtral_encoder" else width)
