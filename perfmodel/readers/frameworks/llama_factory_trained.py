"""What a LLaMA-Factory config trains: adapters, some of the layers, a vision tower."""

import re

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks import adapters, choices, images
from perfmodel.readers.frameworks.choices import METHOD, TARGETS
from perfmodel.readers.frameworks.frozen import FROZEN, settle_frozen, trains_weights
from perfmodel.readers.merge import ENGINE, PRECISION, ZERO, whole_number
from perfmodel.readers.module_names import end_named
from perfmodel.spec.draft import Draft
from perfmodel.spec.model import Model

PIXELS = "image_max_pixels"
_METHODS = {method: method for method in ("lora", "oft", "freeze", "full")}
_DEFAULT_LAYERS = 2
_DEFAULT_PIXELS = 768 * 768
_NEW_TOKENS = ("resize_vocab", "add_tokens", "add_special_tokens", "new_special_tokens_config")
_IMAGE_KEYS = (PIXELS, "image_min_pixels", "image_do_pan_and_scan", "crop_to_patches")
# Those of data/dataset_info.json that have images, and whose names don't say so.
_IMAGE_SETS = ("pokemon_cap", "rlhf_v", "vlfeedback", "rlaif_v")


def read_adapters(config: ConfigKeys, name: object) -> None:
    config.assume("training.upcast_frozen", False)  # it never calls prepare_model_for_kbit_training
    method = config.choice(_METHODS, "finetuning_type")
    config.skip("use_llama_pro", "double_quantization", *_NEW_TOKENS)
    if method in ("full", "freeze"):
        config.put(METHOD, "full", "finetuning_type")
        config.skip("lora_rank", "lora_target", "lora_dropout")
        return
    if method == "oft":
        config.unmodelled("finetuning_type", "this adapter is taken as LoRA")
    quantization = _quantization(config, name)
    if method or quantization:
        choices.put_adapters(config, quantization, "finetuning_type", "quantization_bit")
    else:
        config.assume(METHOD, "lora", "finetuning_type: lora")
    if quantization == "nf4":
        config.take("training.double_quantization", "double_quantization")
    config.take("training.lora_rank", "lora_rank", default=8)
    config.take("training.lora_dropout", "lora_dropout")
    if not adapters.read_targets(config, "lora_target"):
        config.assume(TARGETS, "all-linear", "lora_target: all")
    adapters.read_saved_modules(config, "additional_target")
    if not config.key("additional_target"):  # then a larger vocabulary has both tables trained
        for key in filter(config.on, _NEW_TOKENS):
            config.put(adapters.SAVED, ("embeddings", "head"), key)


def is_unpacked_on_loading(name: object) -> bool:
    """It loads an MXFP4 checkpoint, such as gpt-oss, in 16 bits, and never quantises it again."""
    last = str(name).lower().rstrip("/").rpartition("/")[2]
    return bool(re.search("mxfp4|gpt-oss", last)) and not re.search("bf16|bnb", last)


def _quantization(config: ConfigKeys, name: object) -> str | None:
    quantization = choices.quantization_in(name)
    bits = config.number("quantization_bit")
    if config.word("quantization_method") not in ("", "bnb", "bitsandbytes") and bits:
        config.unmodelled("quantization_method", "taken as bitsandbytes")
    if "aqlm" in str(name).lower():
        config.unmodelled("model_name_or_path", "AQLM is taken as 4-bit GPTQ")
        return "gptq4"
    if quantization or not bits:
        return quantization
    if config.flag("use_unsloth"):
        ignored = "with use_unsloth, unless it is 4" * (bits != 4)
    else:
        ignored = "on an MXFP4 checkpoint" * is_unpacked_on_loading(name)
    if ignored:
        config.draft.warnings.append(f"quantization_bit has no effect {ignored}.")
        return None
    return "nf4" if bits <= 4 else "int8"


def settle_trained(config: ConfigKeys, draft: Draft, model: Model) -> None:
    adapted, freezes = not trains_weights(draft), config.word("finetuning_type") == "freeze"
    if config.flag(key := "freeze_language_model") and model.vision:
        settle_frozen(config, draft, model, key, set())
    elif config.flag(key) and model.extra_parameters:
        config.unmodelled(key, "the language model is taken as trained", {FROZEN: model.layers})
    elif freezes and not adapted:
        settle_freeze(config, draft, model, "finetuning_type")
    elif adapted and config.flag("use_llama_pro"):
        settle_frozen(config, draft, model, "use_llama_pro", _chosen_layers(config, model, ""))
    elif adapted:
        adapters.settle_layers(config, draft, model, "lora_target")
    if adapted:
        choices.settle_quantization(config, draft, model)
    keep_frozen_in_16_bits(draft)
    _settle_images(config, draft, model)


def settle_freeze(config: ConfigKeys, draft: Draft, model: Model, key: str, at: str = "") -> None:
    """`key` asks for freeze tuning, and `at` is the prefix of its settings."""
    in_part = {"all"}.isdisjoint(config.words(f"{at}freeze_trainable_modules") or ["all"])
    ends = set(filter(None, map(end_named, config.words(f"{at}freeze_extra_modules"))))
    settle_frozen(config, draft, model, key, _chosen_layers(config, model, at), in_part, ends)


def _chosen_layers(config: ConfigKeys, model: Model, at: str) -> set[int]:
    """The last so many, or for a negative number the first. LLaMA Pro's are spread evenly."""
    key, layers = f"{at}freeze_trainable_layers", range(model.layers)
    count = config.number(key)
    if count is None:
        count = _DEFAULT_LAYERS
        config.draft.assumptions.append(f"{config.title}'s default: {key}: {count}")
    if not config.flag("use_llama_pro"):
        return set(layers[-count:] if count > 0 else layers[:-count])
    stride = max(model.layers // max(count, 1), 1)
    return set(layers[stride - 1 :: stride])


def keep_frozen_in_16_bits(draft: Draft) -> None:
    """Only the trained weights are cast to fp32, which takes the bytes of a master copy."""
    fields = draft.fields
    plain = fields.get(ENGINE, "ddp") == "ddp" and not whole_number(fields, ZERO)
    plain = plain and "training.load_dtype" not in fields
    in_part = fields.get(FROZEN if trains_weights(draft) else adapters.SAVED)
    if in_part and plain and fields.get(PRECISION) in ("bf16", "fp16"):
        fields |= {PRECISION: f"{fields[PRECISION]}-master", ENGINE: "ddp"}


def _settle_images(config: ConfigKeys, draft: Draft, model: Model) -> None:
    pixels, sets = config.number(PIXELS), config.words("dataset")
    if pixels is not None and pixels < 1:
        raise config.bad_value(PIXELS, "write a number from 1", images.TOKENS)
    trained = config.flag("freeze_vision_tower") is False
    projector = config.flag(key := "freeze_multi_modal_projector") is False
    signs = [key for key in _IMAGE_KEYS if config.on(key)] + ["freeze_vision_tower"] * trained
    signs += ["dataset"] * any(name in _IMAGE_SETS for name in sets)
    named = ("dataset", "model_name_or_path")
    signs += [key for key in named if images.is_named_for_vision(config, key)]
    has_video = any("video" in name for name in sets)
    config.skip("video_min_pixels")
    frames = [key for key in ("video_fps", "video_maxlen") if config.on(key)]
    if config.on("video_max_pixels") and not config.on(PIXELS):
        config.unmodelled("video_max_pixels", "video is taken as one image", memory="more")
        signs.append("video_max_pixels")
    elif frames:
        config.unmodelled(frames[0], "video is taken as one image", memory="more")
        signs.append(frames[0])
    elif has_video and signs:
        config.unmodelled("dataset", "video is taken as one image", memory="more")
    if model.vision is None:
        return

    if signs and projector and not trained and trains_weights(draft):
        # A job trains the projector only with the tower. Alone, it needs the whole backward pass.
        trained = draft.fields.get(FROZEN) == model.layers
        like = "the tower is taken as trained too" if trained else "it is taken as frozen"
        config.unmodelled(key, f"the projector is trained, and {like}", {images.TOWER: not trained})
    elif trained and not trains_weights(draft):
        trained = adapters.adapts_tower(config, draft, model, "lora_target")
    if model.vision.image_size:
        config.unmodelled_if_on(
            {" ".join(_IMAGE_KEYS[2:]): "an image is taken as one square"}, memory="more"
        )
    limit = (PIXELS, pixels or _DEFAULT_PIXELS)
    images.settle_images(
        config, draft, model, sign=next(iter(signs), None), trained=trained, limit=limit
    )
    if images.TOKENS in draft.origins and not model.vision.image_size:
        tokens = limit[1] // images.token_pixels(model.vision)
        if tokens > int(draft.fields[images.TOKENS]) and images.TOKENS not in config.given:
            draft.written[PIXELS] = limit[1]
