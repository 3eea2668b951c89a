"""A Hugging Face config.json as the fields of a Model, without transformers."""

from collections.abc import Mapping
from typing import Any

import msgspec

from perfmodel.readers.hf import shape as hf_shape
from perfmodel.readers.hf.image_models import read_image_model
from perfmodel.readers.hf.keys import FFN, HEADS, HIDDEN, LAYERS, VOCAB, ModelKeys
from perfmodel.readers.hf.quirks import QUIRKS, USUAL_KEYS
from perfmodel.readers.hf.shape import Shape
from perfmodel.readers.hf.towers import read_towers
from perfmodel.readers.hf.uneven_layers import read_layer_sizes
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.model import FAMILY_DEFAULTS, IMAGE_FAMILIES, Model
from perfmodel.spec.models import APPROXIMATIONS, architecture_fields, config_defaults

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_DUAL_ENCODERS = ("clip", "siglip", "siglip2")
_TIED = "tie_word_embeddings"
# The text model of these is tied if it says so, whatever the level above says.
_TEXT_MAY_TIE = ("llava", "qwen2_vl", "qwen2_5_vl", "glm4v")
_MOST_LAYERS = 4096
_DEFAULT_LABELS = 2
_SAME_AS = {
    "refinedweb": "falcon",
    "refinedwebmodel": "falcon",
    "kimi_k2": "deepseek_v3",
    "yi": "llama",
    "gemma3": "gemma3_text",
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), "qwen2"),
    **dict.fromkeys(("qwen2_5_omni_text", "mimo"), "qwen2"),
    "qwen3_vl_text": "qwen3",
    **dict.fromkeys(("qwen3_vl_moe_text", "qwen3_omni_moe_text"), "qwen3_moe"),
    "phi3_v": "phi3",
    **dict.fromkeys(("glm4v", "glm4v_text"), "glm4"),
    "glm4v_moe_text": "glm4_moe",
}
# Keys that betray layers other than attention and an MLP, in an architecture that we don't know.
_FOREIGN_KEYS = (
    ("state-space or recurrent layers", ("mamba", "ssm_", "state_size", "lru_", "rescale_every")),
    ("convolutions", ("conv_", "num_mel_bins", "hidden_sizes")),
    ("layers of many sizes", ("block_configs", "ffn_config", "hybrid_override_pattern")),
)
_TRACE_IT = (
    "perfmodel has formulas for Llama-, GPT-, BERT-, T5-, ViT- and Swin-like models. For another, "
    "call perfmodel.check(model, example_input) in Python, which traces it."
)


def model_fields(config: Mapping[str, Any], where: str) -> dict[str, object]:
    """The shape that `config` describes, in the form of `find_model`. `where` is for messages."""
    outer = ModelKeys(config, where)
    if outer.has("peft_type"):
        base = shown(config.get("base_model_name_or_path"))
        raise InvalidJob(f"{where}: this describes an adapter. Name its base model, {base}.")
    thinker = outer.section("thinker_config")  # of Qwen's Omni models
    outer = thinker or outer
    text = next(filter(None, map(outer.section, _TEXT_SECTIONS)), None)
    keys = text or outer
    if outer.has("logit_scale_init_value") or outer.text("model_type") in _DUAL_ENCODERS:
        raise _refusal(outer, "has two encoders")
    shape = _architecture(keys, outer)
    keys = keys.over(config_defaults(shape["architecture"] or ""))
    if usual_keys := USUAL_KEYS.get(shape["architecture"]):
        keys = keys.plus(usual_keys(keys))
    if shape["family"] in IMAGE_FAMILIES:
        read_image_model(keys, shape)
    else:
        _read_text_model(keys, shape)
    if text:
        _read_outer_tie(outer, text, shape)
    else:
        _warn_of_defaults(keys, shape)
    if thinker:
        shape["warnings"].append(APPROXIMATIONS["talker"])
    _read_classes(outer, shape)
    read_towers(outer, shape)
    _warn_of_quantisation(outer, shape)
    return _checked(shape, where)


def _architecture(keys: ModelKeys, outer: ModelKeys) -> Shape:
    """The family's and the architecture's own fields, before any size is read."""
    name = keys.text("model_type") or outer.text("model_type")
    known = architecture_fields(_SAME_AS.get(name, name))
    warnings = []
    if known is None:
        _refuse_foreign(keys)
        family = _likely_family(keys)
        known = {"architecture": name[:100] or None, "family": family}
        subject = f"The architecture {shown(name)}" if name else "A model with no model_type"
        warnings.append(f"{subject} is not known, and is modelled as a plain {family} model.")
    return {**FAMILY_DEFAULTS[str(known["family"])], **known, "warnings": warnings}


def _refusal(keys: ModelKeys, reason: str) -> InvalidJob:
    name = keys.text("model_type", "_class_name", "architecture")
    return InvalidJob(f"{keys.where}: {shown(name) if name else 'this'} {reason}. {_TRACE_IT}")


def _refuse_foreign(keys: ModelKeys) -> None:
    for what, starts in _FOREIGN_KEYS:
        if any(str(key).startswith(starts) and value for key, value in keys.config.items()):
            raise _refusal(keys, f"has {what}")


def _refuse_unread_experts(keys: ModelKeys) -> None:
    """A mixture taken for a dense model would seem many times smaller than it is."""
    for key, value in keys.config.items():
        if str(key).endswith("experts") and isinstance(value, int) and value > 1:
            raise _refusal(keys, f"describes its experts in a way that is not known ({shown(key)})")


def _likely_family(keys: ModelKeys) -> str:
    if not (keys.has(*HIDDEN) and keys.has(*HEADS) and keys.has(*LAYERS)):
        raise _refusal(keys, "has no width, heads and layers, so it is no transformer")
    if not keys.has(*VOCAB):
        if keys.has("patch_size") and keys.has("image_size"):
            return "vit"
        raise _refusal(keys, "reads neither tokens nor image patches")
    if keys.flag("is_encoder_decoder"):
        return "t5"
    if keys.has("type_vocab_size") or "MaskedLM" in _task(keys):
        return "bert"
    silu = keys.text("hidden_act", "activation_function") in ("silu", "swiglu")
    return "llama" if silu or keys.has("rms_norm_eps") else "gpt"


def _task(keys: ModelKeys) -> str:
    return " ".join(name for name in keys.items("architectures") if isinstance(name, str))


def _read_text_model(keys: ModelKeys, shape: Shape) -> None:
    hf_shape.read_sizes(keys, shape)
    if shape["layers"] > _MOST_LAYERS:  # before anything walks the layers
        raise keys.bad(keys.find(*LAYERS)[0], shape["layers"], f"at most {_MOST_LAYERS} layers")
    hf_shape.read_habits(keys, shape)
    hf_shape.read_tokens(keys, shape)
    hf_shape.read_window(keys, shape)
    hf_shape.read_experts(keys, shape)
    hf_shape.read_latent_attention(keys, shape)
    if architecture_fields(shape["architecture"] or "") is None and not shape.get("experts"):
        _refuse_unread_experts(keys)
    read_layer_sizes(keys, shape)
    if quirk := QUIRKS.get(shape["architecture"]):
        quirk(keys, shape)
    elif shape["family"] == "t5":
        shape["decoder_layers"] = keys.size("num_decoder_layers", "decoder_layers")


def _read_outer_tie(outer: ModelKeys, text: ModelKeys, shape: Shape) -> None:
    """Versions of transformers differ in which level wins, so tie only if neither objects."""
    if outer.flag(_TIED):
        shape["tied_embeddings"] = text.flag(_TIED, default=True)
    elif outer.has(_TIED) and not outer.text("model_type").startswith(_TEXT_MAY_TIE):
        shape["tied_embeddings"] = False


def _warn_of_defaults(keys: ModelKeys, shape: Shape) -> None:
    """Only a nested config leaves sizes out when saved; elsewhere the file was edited."""
    for names in (LAYERS, HIDDEN, HEADS, FFN, VOCAB):
        name, value = keys.find(*names)
        if value is not None and not keys.has(name):
            shape["warnings"].append(
                f"{keys.where} gives no {name}, so transformers' default of {value} is used."
            )


def _read_classes(keys: ModelKeys, shape: Shape) -> None:
    labels = keys.section("id2label")
    if shape["family"] in IMAGE_FAMILIES or "Classification" in _task(keys):
        classes = keys.size("num_labels") or (len(labels.config) if labels else 0)
        shape["classes"] = classes or _DEFAULT_LABELS


def _warn_of_quantisation(keys: ModelKeys, shape: Shape) -> None:
    settings = keys.section("quantization_config")
    if settings and (method := settings.text("quant_method")) in ("gptq", "awq", "bitsandbytes"):
        shape["warnings"].append(
            f"The weights are stored quantised ({method}), which counts only when "
            "training.method is qlora."
        )


def _checked(shape: Shape, where: str) -> dict[str, object]:
    warnings = tuple(shape.pop("warnings"))
    fields = {field: value for field, value in shape.items() if value is not None}
    try:
        msgspec.convert(fields, Model)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).partition(" - at `$.")
        raise InvalidJob(
            f"{where}: the model's {field.rstrip('`')} is out of range ({problem.lower()}). "
            "Check the sizes in the file."
        ) from None
    return {**fields, "warnings": warnings} if warnings else fields
