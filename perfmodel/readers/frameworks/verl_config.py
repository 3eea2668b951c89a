"""verl's keys as Hydra composes them: the overrides, over the configs that they start from."""

import re
from pathlib import PurePath

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.source import Source, load_named

ACTOR, MODEL, ROLLOUT, REF = (
    f"actor_rollout_ref.{section}." for section in ("actor", "model", "rollout", "ref")
)
FSDP, MEGATRON = f"{ACTOR}fsdp_config.", f"{ACTOR}megatron."
TRANSFORMER = f"{MEGATRON}override_transformer_config."
STRATEGY = f"{ACTOR}strategy"

# These hold Megatron's own settings, which are read by Megatron's names.
_PASSED_ON = re.compile(
    rf"{MEGATRON}(override_(transformer|ddp)_config\.)?|{ACTOR}optim\.override_optimizer_config\."
    rf"|{ACTOR}optim\.(?=use_precision_aware)"
)
_END_STAGE = re.compile(r"num_layers_in_(first|last)_pipeline_stage")
_BUILT_IN = re.compile(r"_self_|ppo_(megatron_)?trainer")
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?(\w+\.[\w.]+)(?:, *([^{}]*))?\}")
_MOST_DEPTH = 4  # of configs that start from others, and of references to references


def canonical(key: str) -> str:
    return _END_STAGE.sub(r"decoder_\1_pipeline_num_layers", _PASSED_ON.sub("", key.lstrip("+")))


def compose(config: ConfigKeys) -> None:
    """Add the keys of the configs that this one starts from, and replace each `${other.key}`."""
    bases = _bases(config, config, config.sources[-1], _MOST_DEPTH)
    if any("megatron" in name for name in (*bases, config.word("model_engine"))):
        config.values.setdefault(STRATEGY, "megatron")
    for _ in range(_MOST_DEPTH):
        for key, value in config.values.items():
            if isinstance(value, str) and (found := _REFERENCE.fullmatch(value)):
                config.values[key] = config.values.get(canonical(found[1]), found[2] or value)
    for key, value in list(config.values.items()):
        if value in ("???", "null", "None"):
            del config.values[key]
        elif isinstance(value, str) and re.fullmatch(r"\[.*\]", value):
            config.values[key] = re.findall(r"[^\s,'\"]+", value[1:-1])
        elif isinstance(value, str):
            config.values[key] = value.strip("'\"")


def _bases(config: ConfigKeys, layer: ConfigKeys, home: Source, depth: int) -> list[str]:
    """Lay what `layer` starts from beneath `config`. Returns the names of verl's own among it."""
    key = layer.key("config_name", "defaults") or "defaults"
    named = layer.get(key) or []
    folder = re.sub(r".*[)}]/", "", str(layer.get("config_dir", "config_path") or "."))
    own = []
    for entry in reversed(named if isinstance(named, list) else [named]):
        name = str(entry).removesuffix(".yaml")
        if not isinstance(entry, str) or _BUILT_IN.fullmatch(name):
            own.append(name)
        elif depth and (found := load_named(str(PurePath(folder, f"{name}.yaml")), home)):
            base = ConfigKeys(config.format, [found], {})
            for each in base.values.keys() - config.values.keys():
                config.values[each], config.written[each] = base.values[each], base.written[each]
            own += _bases(config, base, found, depth - 1)
        else:
            config.unmodelled(key, "this config was not found, so verl's defaults are taken")
    return own
