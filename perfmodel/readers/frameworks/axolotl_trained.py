"""What an axolotl config trains: adapters, some of the layers, a vision tower."""

import math

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks import adapters, choices, images
from perfmodel.readers.frameworks.choices import FEWER_TRAINED, METHOD, TARGETS
from perfmodel.readers.frameworks.frozen import ENDS, settle_frozen, trains_weights
from perfmodel.readers.module_names import Part, end_named, is_in_tower, parts_in
from perfmodel.spec.draft import Draft
from perfmodel.spec.model import Model
from perfmodel.spec.values import as_int

MODULES, PARAMETERS = "lora_target_modules", "lora_target_parameters"
UNFROZEN, LAYERS = "unfrozen_parameters", "peft_layers_to_transform"
QUANTISES_EXPERTS = "quantize_moe_experts"
PIXELS = "processor_kwargs.max_pixels"
_WHOLE_MODEL = {"model", "language_model", "text_model", "transformer"}
_ALL_LAYERS = {"layers", "h", "blocks"}


def read_adapters(config: ConfigKeys, name: object) -> None:
    config.assume("training.upcast_frozen", False)  # it casts norms and embeddings back to 16 bits
    adapter, quantization = config.word("adapter"), _quantization(config, name)
    config.skip(QUANTISES_EXPERTS, LAYERS, "peft_layers_pattern", "freeze_mm_modules", UNFROZEN)
    if not config.on("adapter"):
        config.assume(METHOD, "full")
        chosen = {"lisa_n_layers spectrum_top_fraction": "the other weights are frozen"}
        config.unmodelled_if_on(chosen, FEWER_TRAINED)
        for key in ("load_in_4bit", "load_in_8bit"):
            if config.flag(key) and METHOD not in config.given:
                message = f"{key} freezes the weights, but there is no adapter. Add adapter: qlora."
                raise config.refusal(key, message, METHOD)
        config.skip(*(key for key in config.values if key.startswith("lora_")))
        return
    if adapter not in ("lora", "qlora"):
        config.unmodelled("adapter", "this adapter is taken as LoRA")
    config.unmodelled_if_on({UNFROZEN: "which weights these patterns train"}, {ENDS: True})
    choices.put_adapters(config, quantization or ("nf4" if adapter == "qlora" else None), "adapter")
    if quantization in ("nf4", "int8"):
        config.take(choices.QUANTISED_EXPERTS, QUANTISES_EXPERTS)
    if quantization == "nf4":
        config.take("training.double_quantization", "bnb_config_kwargs.bnb_4bit_use_double_quant")
    config.take("training.lora_rank", "lora_r")
    config.take("training.lora_dropout", "lora_dropout")
    if config.flag("lora_target_linear"):
        config.skip(MODULES, PARAMETERS)
        config.put(TARGETS, "all-linear", "lora_target_linear")
    elif not adapters.read_targets(config, MODULES, PARAMETERS):
        config.assume(TARGETS, "qv", "lora_target_modules: q_proj and v_proj")
    adapters.read_saved_modules(config, "lora_modules_to_save")
    if config.flag("peft_autocast_adapter_dtype") is False:
        config.put("training.adapter_dtype", "bf16", "peft_autocast_adapter_dtype")


def _quantization(config: ConfigKeys, name: object) -> str | None:
    quantization = choices.quantization_in(name)
    for key, kind in (("gptq", "gptq4"), ("load_in_8bit", "int8"), ("load_in_4bit", "nf4")):
        if config.flag(key):
            quantization = kind
    key = "model_quantization_config"
    if config.key(key) and not config.on(f"{key}_kwargs.dequantize"):
        if config.word(key) == "mxfp4config" and config.on("adapter"):
            return "mxfp4"
        config.unmodelled(key, "the weights are taken as 16-bit")
    return quantization


def settle_trained(config: ConfigKeys, draft: Draft, model: Model) -> None:
    tower = True
    if config.on(UNFROZEN) and not config.on("adapter"):
        tower = _settle_unfrozen(config, draft, model)
    if not trains_weights(draft):
        tower = tower and _settle_adapted(config, draft, model)
    # Without a processor, axolotl's collator takes text alone.
    sign = config.key("processor_type")
    if sign and model.vision is None:
        config.unmodelled(sign, "images and audio add activations", memory="more")
    sides = _numbers(config, "image_size") * 2
    limits = [("image_size", math.prod(sides[:2]))] if sides else []
    limits += [(PIXELS, pixels) for pixels in _numbers(config, PIXELS)]
    config.skip("processor_kwargs.min_pixels")
    images.settle_images(
        config,
        draft,
        model,
        sign=sign,
        trained=tower and not config.flag("freeze_mm_modules"),
        limit=min(limits, key=lambda limit: limit[1], default=None),
    )


def _settle_adapted(config: ConfigKeys, draft: Draft, model: Model) -> bool:
    """Returns whether the tower has adapters."""
    if layers := _numbers(config, LAYERS):
        if max(layers) >= model.layers and "model.name" not in config.given:
            draft.warnings.append(f"{LAYERS} names a layer past the model's {model.layers}.")
        settle_frozen(config, draft, model, LAYERS, {*layers} & {*range(model.layers)})
    else:
        adapters.settle_layers(config, draft, model, MODULES, PARAMETERS)
    if config.flag("llama4_linearized_experts"):
        config.settle(draft, choices.GROUPED, False, "llama4_linearized_experts")
        config.settle(draft, choices.QUANTISED_EXPERTS, True, "llama4_linearized_experts")
    choices.settle_quantization(config, draft, model, PARAMETERS, "experts_implementation")
    excluded = adapters.names_in(config, key := "lora_exclude_modules")
    if not all(map(is_in_tower, excluded)):
        config.unmodelled(key, "these modules are taken as adapted")
    spared = any(map(is_in_tower, excluded))
    return not spared and adapters.adapts_tower(config, draft, model, MODULES)


def _settle_unfrozen(config: ConfigKeys, draft: Draft, model: Model) -> bool:
    """Each pattern is matched at the start of a parameter's name. Returns whether the tower is."""
    value = config.values.get(UNFROZEN)
    try:
        parts = parts_in(value if isinstance(value, list) else [value])
        own = [part for part in parts if not part.in_tower and not end_named(part.path)]
        own = [part for part in own if part.layer or {"norm", "ln_f"}.isdisjoint(part.words)]
        layers = [(part, part.layers(model.layers, _is_open_ended(part))) for part in own]
    except ValueError as error:
        raise config.bad_value(UNFROZEN, str(error)) from None
    everything = [part for part in own if not part.layer and _WHOLE_MODEL.issuperset(part.words)]
    ends = {end for part in parts if (end := end_named(part.path))}
    if everything:
        ends.add("embeddings")
    trained = {index for _, each in layers for index in each}
    whole = {index for part, each in layers if _is_whole(part) for index in each}
    settle_frozen(config, draft, model, UNFROZEN, trained, whole != trained, ends)
    return any(part.in_tower for part in parts) or any(
        {"model"}.issuperset(part.words) for part in everything
    )


def _is_whole(part: Part) -> bool:
    return (_WHOLE_MODEL | _ALL_LAYERS).issuperset(part.words)


def _is_open_ended(part: Part) -> bool:
    """A dot is only a dot here, so `layers.7.*` needs none, and takes in layers 70 to 79."""
    return part.path.endswith((f"{part.layer}", f"{part.layer}.*"))


def _numbers(config: ConfigKeys, key: str) -> list[int]:
    try:
        numbers = [as_int(word) for word in config.words(key)]
    except ValueError:
        numbers = [-1]
    if min(numbers, default=0) < 0:
        raise config.bad_value(key, "write a whole number from 0, or a list of them")
    return numbers
