"""Read the frameworks' own files and those that they name, and apply their defaults."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, Format
from perfmodel.readers.data.keys import amount_of
from perfmodel.readers.formats import LAUNCHERS
from perfmodel.readers.merge import ACCUM, ADAPTERS, GLOBAL, MICRO, OFFLOAD, PRECISION, merge
from perfmodel.readers.model_choice import settle_model
from perfmodel.readers.source import Source, load_named
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob, either, nearest, shown
from perfmodel.spec.fields import BARE_NAMES
from perfmodel.spec.spellings import spelled

# Each format's module in `frameworks`, which holds its FORMAT.
MODULES = {
    "axolotl": "axolotl",
    "llama-factory": "llama_factory",
    "llama-factory-v1": "llama_factory_v1",
    "swift": "swift",
    "swift-megatron": "swift_megatron",
    "trl": "trl",
    "trainer": "training_arguments",  # a TRL config becomes this once it shows none of TRL's keys
    "python": "python_arguments",
    "unsloth": "unsloth",
    "torchtune": "torchtune",
    "torchtitan": "torchtitan",
    "torchtitan-json": "torchtitan_dump",
    "nanotron": "nanotron",
    "litgpt": "litgpt",
    "megatron": "megatron",
    "megatron-bridge": "megatron_bridge",
    "verl": "verl",
    "deepspeed": "deepspeed",
    "accelerate": "accelerate",
}
_MOST_KEYS_SHOWN = 12
_MOST_NAMED_DEPTH = 3  # a script names a config, which names accelerate's, which names DeepSpeed's


def format_named(name: str) -> Format:
    found: Format = import_module(f"perfmodel.readers.frameworks.{MODULES[name]}").FORMAT
    return found


def merge_frameworks(draft: Draft, sources: Sequence[Source], plain: list[Draft | None]) -> None:
    """Merge all the sources into `draft`, and settle its model.

    `plain` holds the layer of each source that is a job file, and last that of the overrides.
    """
    given = {name: value for layer in plain if layer for name, value in layer.fields.items()}
    main = _main_config(sources, given)
    configs = [main] if main else []
    for source, layer in zip(sources, plain, strict=False):
        if layer is not None:
            merge(draft, layer)
            continue
        if main is None or source.format in LAUNCHERS:
            configs.append(config := _read([source], given))
            _merge_launcher(draft, config)
        else:
            merge(draft, _fields_from(config := main, source))
        configs += _follow(draft, config, source, sources, _MOST_NAMED_DEPTH)
    merge(draft, plain[-1] or Draft())

    if main is None and not any(name.startswith("model.") for name in draft.fields):
        raise InvalidJob(
            f"{draft.name}: this {configs[0].title} file names no model. Give the training config "
            "before it, or --model NAME --set training.seq_len=N.",
            "model.name",
        )
    if main:
        draft.amount = amount_of(main)
    for config in configs:
        _apply_defaults(draft, config)
    settle_model(draft, sources)
    for config in configs:
        if config.format.finish:
            config.format.finish(config, draft)
        _refuse_unknown_overrides(config)
        _name_unknown_keys(config)
        config.draft.fields, config.draft.origins = {}, {}
        merge(draft, config.draft)


def _main_config(sources: Sequence[Source], given: Mapping[str, Any]) -> ConfigKeys | None:
    own = [item for item in sources if item.format in MODULES and item.format not in LAUNCHERS]
    for other in own:
        if other.format != own[0].format:
            first, second = (format_named(item.format).title for item in (own[0], other))
            raise InvalidJob(
                f"{other.name}: this is a config of {second}, but {own[0].name} is one of "
                f"{first}. Give one job at a time."
            )
    return _read(own, given) if own else None


def read_as_far_as_valid(sources: Sequence[Source]) -> ConfigKeys:
    """To learn which keys their format reads, and which files they name."""
    config = ConfigKeys(format_named(sources[0].format), sources, {})
    with suppress(InvalidJob):
        _run_reader(config)
    return config


def _read(sources: Sequence[Source], given: Mapping[str, Any]) -> ConfigKeys:
    _run_reader(config := ConfigKeys(format_named(sources[0].format), sources, given))
    return config


def _run_reader(config: ConfigKeys) -> None:
    kind = config.format
    if kind.framework:
        config.assume("framework", kind.framework)
    if any(source.is_script for source in config.sources):
        from perfmodel.readers.scripts.launch_script import question_marks, read_launcher

        read_launcher(config)
        kind.read(config)
        question_marks(config)
    else:
        kind.read(config)


def _fields_from(config: ConfigKeys, source: Source) -> Draft:
    origins = {name: at for name, at in config.draft.origins.items() if at.file == source.name}
    return Draft(fields={name: config.draft.fields[name] for name in origins}, origins=origins)


def _merge_launcher(draft: Draft, config: ConfigKeys) -> None:
    """A launcher's file adds to the training config: it says less of precision and offloading."""
    layer = _fields_from(config, config.sources[0])
    new, old = layer.fields, draft.fields
    if PRECISION in new and spelled(old.get(PRECISION)).startswith((new[PRECISION], "fp8", "fp4")):
        deepspeed = new.get("parallel.engine") == "deepspeed"
        if not (deepspeed and spelled(old[PRECISION]).endswith(("-amp", "-pure"))):
            del new[PRECISION], layer.origins[PRECISION]
    if OFFLOAD in old and "parallel.engine" in new:
        kept = ("activations",) * ("activations" in str(old[OFFLOAD]))
        new[OFFLOAD] = (*kept, *new.get(OFFLOAD, ()))
    for name in (MICRO, ACCUM):
        if name in new and name in draft.origins and str(old[name]) != str(new[name]):
            was, now = draft.origins[name], layer.origins[name]
            draft.warnings.append(
                f"{now.file} has {now.key}: {new[name]}, which is used, but {was.file} has "
                f"{was.key}: {shown(old[name])}. Make them agree."
            )
    merge(draft, layer)
    if config.sources[0].format not in draft.formats:
        draft.formats.append(config.sources[0].format)


def _follow(
    draft: Draft, config: ConfigKeys, source: Source, sources: Sequence[Source], depth: int
) -> list[ConfigKeys]:
    """Merge the launchers' files that `source` names, unless the user gave one of that kind."""
    followed = []
    for kind, reference, key in config.named:
        if config.home(key) is not source or any(other.format == kind for other in sources):
            continue
        found = load_named(reference, source) if depth else None
        if found is None:
            from perfmodel.readers.frameworks.deepspeed import guess_missing

            guess_missing(config, draft, kind, reference, key)
            continue
        named = replace(found, name=reference, format=kind)
        followed.append(inner := _read([named], config.given))
        _merge_launcher(draft, inner)
        followed += _follow(draft, inner, named, sources, depth - 1)
    return followed


def _apply_defaults(draft: Draft, config: ConfigKeys) -> None:
    fields = draft.fields
    method = fields.get("training.method") or config.defaults.get("training.method", [None])[0]
    used = []
    for name, (value, text) in config.defaults.items():
        batch_is_set = name in (ACCUM, GLOBAL) and (ACCUM in fields or GLOBAL in fields)
        if name in fields or batch_is_set or (name in ADAPTERS and spelled(method) == "full"):
            continue
        if name.startswith("model.") and "model.name" in fields:  # another model was given
            continue
        fields[name] = value
        if text and text not in used:
            used.append(text)
    if used:
        draft.assumptions.insert(0, f"{config.title}'s defaults: {', '.join(used)}")


def _refuse_unknown_overrides(config: ConfigKeys) -> None:
    for source in config.sources:
        for written in source.added:
            key = config.format.canonical(written)
            is_read = any(f"{used}.".startswith(f"{key}.") for used in config.used)
            if not (is_read or config.is_harmless(key)):
                close = nearest(key, {*config.used, *config.values, *BARE_NAMES} - {key})
                raise InvalidJob(
                    f"{shown(written, 100)} is not a field of a job, nor a key of {source.name} or "
                    f"one that perfmodel knows of {config.title}."
                    + f" Did you mean {either(close)}?"
                    * bool(close),
                    written,
                )


def _name_unknown_keys(config: ConfigKeys) -> None:
    """A key that no reader knows may change memory or speed, so it counts as unmodelled."""
    # A dump has hundreds of defaults that no reader knows, and none of them was asked for.
    unknown = [key for key in config.unknown_keys() if not config.home(key).is_dump]
    if not unknown:
        return
    named = []
    for key in unknown[:_MOST_KEYS_SHOWN]:
        meant = nearest(key, config.used - config.values.keys(), 1)
        alike = meant and len(set(key) ^ set(meant[0])) <= 1 and abs(len(key) - len(meant[0])) <= 1
        named.append(config.spelling(key) + (f" (did you mean {meant[0]}?)" if alike else ""))
    more = f" and {len(unknown) - len(named)} more" if len(unknown) > len(named) else ""
    config.draft.unmodelled.append(
        f"{', '.join(named)}{more} (in {config.home(unknown[0]).name}; unknown to perfmodel)"
    )
