"""peft's settings, which each trainer passes on under keys of its own."""

import re

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks.choices import TARGETS
from perfmodel.readers.frameworks.frozen import settle_frozen
from perfmodel.readers.module_names import Part, end_named, is_in_tower, parts_in
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job
from perfmodel.spec.model import Model
from perfmodel.spec.spellings import items_in, lora_targets, target_roles

SAVED = "training.saved_modules"
_EVERYTHING = ("all", "all-linear", "all_linear")
_EXPRESSION = re.compile(r"[|*+(\\]")
_STACKED = ("gate_up_proj", "up_proj", "down_proj")
_MIXER_MODULES = {
    "gated-delta": "in_proj_qkvz in_proj_ba in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj",
    "mamba1": "in_proj x_proj dt_proj",
}


def names_in(config: ConfigKeys, key: str) -> list[str]:
    """The names that a key lists, or its one expression."""
    value = config.get(key)
    if isinstance(value, str) and _EXPRESSION.search(value):
        return [value]
    return [] if value is None else [str(item).strip(", ") for item in items_in(value)]


def read_targets(config: ConfigKeys, modules: str, parameters: str = "") -> bool:
    """The keys of `target_modules` and `target_parameters`. Returns whether either names any."""
    key = next((key for key in (modules, parameters) if names_in(config, key)), None)
    if key is None:
        return False
    try:
        names = [_module(part) for part in _in_language_model(_parts(config, modules))]
        names += [_parameter(part) for part in _parts(config, parameters)]
        config.put(TARGETS, "all-linear" if _names_all(config, key) else lora_targets(names), key)
    except ValueError:
        config.put(TARGETS, "all-linear", key)
        config.unmodelled(
            key, "some of these modules are unknown, so all linear ones are adapted", memory="less"
        )
    return True


def _names_all(config: ConfigKeys, key: str) -> bool:
    return any(name.lower() in _EVERYTHING for name in names_in(config, key))


def _parts(config: ConfigKeys, key: str) -> list[Part]:
    return [] if _names_all(config, key) else parts_in(names_in(config, key))


def _in_language_model(parts: list[Part]) -> list[Part]:
    return [part for part in parts if not part.in_tower] or parts


def _module(part: Part) -> str:
    """A module that is called just `gate` is a router."""
    return "router" if part.words[-1:] == ("gate",) else ".".join(part.words)


def _parameter(part: Part) -> str:
    """Only stacked experts have a parameter that is named as a module is."""
    if part.words[-1:] == ("weight",):
        return _module(part._replace(words=part.words[:-1]))
    return f"experts.{part.words[-1]}" if {*part.words[-1:]} & {*_STACKED} else _module(part)


def _known_parts(config: ConfigKeys, *keys: str) -> list[Part]:
    """Empty where `read_targets` has taken all linear modules."""
    if config.draft.fields.get(TARGETS, "all-linear") == "all-linear" or TARGETS in config.given:
        return []
    return [part for key in keys for part in _parts(config, key)]


def adapts_tower(config: ConfigKeys, draft: Draft, model: Model, modules: str) -> bool:
    parts = _known_parts(config, modules)
    if parts and model.vision:
        return any(part.reaches(model.vision) for part in parts)
    if draft.fields.get(TARGETS) == "qv" and model.vision:
        return not model.vision.fused_qkv
    return draft.fields.get(TARGETS, "all-linear") == "all-linear" or TARGETS in config.given


def settle_layers(config: ConfigKeys, draft: Draft, model: Model, *keys: str) -> None:
    """Targets may name their layers, or only the tower's modules."""
    parts = _known_parts(config, *keys)
    if not any(part.layer or part.in_tower for part in parts):
        return
    key = config.key(*keys) or ""
    try:
        each = [part.layers(model.layers) for part in parts if not part.in_tower]
    except ValueError as error:
        raise config.bad_value(key, str(error), TARGETS) from None
    settle_frozen(config, draft, model, key, set().union(*each))


def read_saved_modules(config: ConfigKeys, *keys: str) -> None:
    """peft's `modules_to_save`: it keeps each of them, and trains a copy."""
    ends = {name: end_named(name) for name in config.words(*keys)}
    config.put(SAVED, tuple(sorted(set(filter(None, ends.values())))) or None, *keys)
    small = re.compile("norm|score|classifier")
    if any(not end and (is_in_tower(name) or not small.search(name)) for name, end in ends.items()):
        config.unmodelled(config.key(*keys) or "", "these modules are trained whole", memory="more")


def module_names(job: Job) -> list[str]:
    """The adapted modules as transformers names them. Stacked experts are no modules."""
    model, names = job.model, []
    shared = "shared_experts" if "qwen" not in str(model.architecture) else "shared_expert"
    for role in target_roles(job.training.lora_targets or ()):
        place, _, matrix = role.rpartition(".")
        if role == "mixer":
            names += _MIXER_MODULES.get(model.mixer.kind, "in_proj").split() if model.mixer else []
        elif role == "router":
            names += ["mlp.gate"] * (model.experts > 0)
        elif role == "head":
            names.append("lm_head")
        elif place != "experts":
            names.append(f"{shared}.{matrix}_proj" if place else f"{matrix}_proj")
    return names


def parameter_names(job: Job) -> list[str] | None:
    roles = {*target_roles(job.training.lora_targets or ())}
    first = "gate_up_proj" if job.model.gated_mlp else "up_proj"
    wanted = {first: {"experts.gate", "experts.up"}, "down_proj": {"experts.down"}}
    return [f"experts.{name}" for name, own in wanted.items() if own & roles] or None
