"""A vision tower in the keys of a transformers config. support.json says which towers these are."""

from types import SimpleNamespace

from perfmodel_collectors.batch import IMAGE_ID
from perfmodel_collectors.hf_config import Keys, spread
from perfmodel_collectors.order import Job, Refused

# By the architecture of the language model: that of the whole.
WITH_TOWER = {
    "qwen2": "qwen2_5_vl",
    "qwen3": "qwen3_vl",
    "qwen3_5_text": "qwen3_5",
    "gemma3_text": "gemma3",
}
TOWER_MODULES = {"visual", "vision_tower", "multi_modal_projector"}
_SPATIAL_SHARE = 3 / 16  # of a head's width: the rotary frequencies of an image's rows, or columns


def whole_keys(job: Job, text: Keys) -> Keys:
    """`text` are the keys of the language model."""
    model, vision = job.model, SimpleNamespace(**job.model.vision)
    whole = {"text_config": text, "tie_word_embeddings": model.tied_embeddings}
    if model.architecture == "gemma3_text":
        return whole | _siglip(job, vision)
    tower = {
        "depth": vision.layers,
        "hidden_size": vision.hidden,
        "num_heads": vision.heads,
        "intermediate_size": vision.ffn,
        "patch_size": vision.patch_size,
        "out_hidden_size": model.hidden,
    }
    if model.architecture == "qwen2":
        spatial = int(model.head_dim * _SPATIAL_SHARE)
        sections = [model.head_dim // 2 - 2 * spatial, spatial, spatial]
        rope = {"rope_type": "default", "mrope_section": sections}
        whole["text_config"] = {**text, "rope_parameters": rope}
        is_full = spread(model.vision.get("full_attention_layers", 0), vision.layers)
        tower["fullatt_block_indexes"] = [index for index, flag in enumerate(is_full) if flag]
        tower["window_size"] = int(vision.window**0.5) * vision.patch_size
    else:
        tower["num_position_embeddings"] = vision.positions
    if model.architecture == "qwen3":
        projectors = model.vision.get("projectors", 1)
        tapped = [index * vision.layers // projectors for index in range(1, projectors)]
        tower["deepstack_visual_indexes"] = tapped
    return {**whole, "vision_config": tower, "image_token_id": IMAGE_ID}


def _siglip(job: Job, vision: SimpleNamespace) -> Keys:
    tokens = (vision.image_size // vision.patch_size) ** 2 // vision.merge
    if job.training.images and job.training.image_tokens != tokens:
        raise Refused(
            f"training.image_tokens is {job.training.image_tokens}, but this tower makes {tokens}."
        )
    tower = {
        "num_hidden_layers": vision.layers,
        "hidden_size": vision.hidden,
        "num_attention_heads": vision.heads,
        "intermediate_size": vision.ffn,
        "patch_size": vision.patch_size,
        "image_size": vision.image_size,
        "vision_use_head": False,
    }
    return {"vision_config": tower, "mm_tokens_per_image": tokens, "image_token_index": IMAGE_ID}
