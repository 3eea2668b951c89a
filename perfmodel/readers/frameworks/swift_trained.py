"""What an ms-swift job trains: adapters, some of the weights, a vision tower."""

import re

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks import adapters, choices, images
from perfmodel.readers.frameworks.choices import METHOD, TARGETS
from perfmodel.readers.frameworks.frozen import FROZEN, settle_frozen, trains_weights
from perfmodel.readers.merge import PROMPT, SEQ_LEN
from perfmodel.readers.module_names import is_in_tower
from perfmodel.spec.draft import Draft
from perfmodel.spec.model import Model
from perfmodel.spec.spellings import lora_targets

TUNERS = ("tuner_type", "train_type")  # since 4.0, and before
MEGATRON_MODULES = {
    "linear_qkv": "q k v",
    "linear_proj": "o",
    "linear_fc1": "gate up",
    "linear_fc2": "down",
}
_LARGER_TUNERS = {
    "lora_llm": "the tower is trained whole, and is taken to have adapters",
    "llamapro": "new layers are trained whole, and are taken as LoRA",
}
_ADAPTER_KEYS = """lora_rank lora_dropout lora_dtype target_modules target_regex target_parameters
modules_to_save use_dora"""
_FREEZING = ("freeze_parameters_ratio", "freeze_parameters_regex", "freeze_parameters")
_THAWING = ("trainable_parameters", "trainable_parameters_regex")
# ms-swift passes `model_kwargs` on as environment variables.
_PIXELS = ("max_pixels", "ENV.MAX_PIXELS", "model_kwargs.max_pixels", "model_kwargs.MAX_PIXELS")
_TOKENS = (
    "ENV.IMAGE_MAX_TOKEN_NUM",
    "model_kwargs.image_max_token_num",
    "model_kwargs.IMAGE_MAX_TOKEN_NUM",
)
_TILES = ("ENV.MAX_NUM", "model_kwargs.max_num", "ENV.MAX_SLICE_NUMS")
_IMAGE_SETS = re.compile(r"ocr|coco|vqa|clevr|geoqa|multimodal|rlaif.v|video")


def read_tuner(config: ConfigKeys, quantization: str | None = None) -> None:
    tuner = config.word(*TUNERS)
    config.skip(*_FREEZING, *_THAWING, "freeze_llm", "freeze_vit", "freeze_aligner")
    if tuner == "full":
        config.take(METHOD, *TUNERS)
        config.skip(*_ADAPTER_KEYS.split())
    elif tuner or quantization:
        if "$" in tuner and METHOD not in config.given:
            raise config.bad_value(config.key(*TUNERS) or "", "", METHOD)
        choices.put_adapters(config, quantization, *TUNERS, "quant_bits")
    else:
        config.assume(METHOD, "lora", "tuner_type: lora")
    # Also for a full job, of which an override or a suggestion may make one with adapters.
    config.assume("training.lora_rank", 8, "lora_rank: 8")
    config.assume("training.lora_dropout", 0.05, "lora_dropout: 0.05")
    config.assume(TARGETS, "all-linear", "target_modules: all-linear")
    if tuner == "full":
        return
    if tuner in _LARGER_TUNERS:
        config.unmodelled(config.key(*TUNERS) or "", _LARGER_TUNERS[tuner], memory="more")
    elif tuner not in ("", "lora"):
        config.unmodelled(config.key(*TUNERS) or "", "this adapter is taken as LoRA")
    config.take("training.lora_rank", "lora_rank")
    config.take("training.lora_dropout", "lora_dropout")
    config.take("training.adapter_dtype", "lora_dtype")
    if _names_megatron_modules(config):
        roles = " ".join(MEGATRON_MODULES[name] for name in config.words("target_modules"))
        config.put(TARGETS, lora_targets(roles), "target_modules")
    else:
        adapters.read_targets(config, _targets_key(config), "target_parameters")
    adapters.read_saved_modules(config, "modules_to_save")
    config.unmodelled_if_on({"use_dora": "DoRA's extra work and memory"}, memory="more")


def _targets_key(config: ConfigKeys) -> str:
    return config.key("target_regex", "target_modules") or "target_modules"


def _names_megatron_modules(config: ConfigKeys) -> bool:
    names = {*config.words(_targets_key(config))}
    return bool(names) and names <= MEGATRON_MODULES.keys()


def settle_trained(config: ConfigKeys, draft: Draft, model: Model) -> None:
    """The three `freeze_*` switches choose among all weights, or among all linear modules."""
    whole = trains_weights(draft)
    by_switches = whole or draft.fields.get(TARGETS) == "all-linear"
    tower = config.flag("freeze_vit") is False or config.word(*TUNERS) == "lora_llm"
    if by_switches and config.flag("freeze_llm") and model.vision:
        settle_frozen(config, draft, model, "freeze_llm", set())
        tower = True  # a job trains the projector only with the tower
    elif whole:
        for key in _FREEZING:
            if config.on(key) and not all(map(is_in_tower, config.words(key))):
                config.unmodelled(key, "all layers are taken as trained", {FROZEN: model.layers})
    elif _names_megatron_modules(config):
        tower = False
    elif not by_switches:
        adapters.settle_layers(config, draft, model, _targets_key(config), "target_parameters")
        tower = adapters.adapts_tower(config, draft, model, _targets_key(config))
    if not whole:
        choices.settle_quantization(config, draft, model, "target_parameters", "experts_impl")
    _settle_images(config, draft, model, tower)


def _settle_images(config: ConfigKeys, draft: Draft, model: Model, trained: bool) -> None:
    config.skip("vit_gradient_checkpointing", *_PIXELS)
    if model.vision is None:
        return
    pixels = dict.fromkeys(_PIXELS, 1) | dict.fromkeys(_TOKENS, images.token_pixels(model.vision))
    limits = {key: size * each for key, each in pixels.items() if (size := config.number(key))}
    data = " ".join(config.words("dataset", "cached_dataset"))
    signs = [*limits, *filter(config.on, _TILES)]
    signs += ["freeze_vit"] * (config.flag("freeze_vit") is False)
    signs += ["dataset"] * bool(_IMAGE_SETS.search(data))
    signs += [key for key in ("dataset", "model") if images.is_named_for_vision(config, key)]
    if "video" in data:
        config.unmodelled("dataset", "video is taken as one image", memory="more")
    config.unmodelled_if_on({" ".join(_TILES): "an image is taken as one square"}, memory="more")
    if signs and trained and config.flag(key := "vit_gradient_checkpointing") is False:
        config.unmodelled(key, "the tower is taken to recompute as the rest does", memory="more")
    if signs and not trained and config.flag(key := "freeze_aligner") is False:
        what = "the projector is trained, and it is taken as frozen"
        config.unmodelled(key, what, {images.TOWER: True})
    limit = min(limits.items(), key=lambda item: item[1], default=None)
    stated = config.given.keys() & {PROMPT, SEQ_LEN, images.IMAGES}
    if limit and PROMPT in config.defaults and not stated:  # a guessed prompt has no room for one
        draft.fields[PROMPT] += limit[1] // images.token_pixels(model.vision)
    sign = next(iter(signs), None)
    images.settle_images(config, draft, model, sign=sign, trained=trained, limit=limit)
