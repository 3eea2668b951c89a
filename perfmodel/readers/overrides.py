"""Overrides, told apart: a job's fields, and keys that count as written into the user's files."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perfmodel.readers.formats import JOB, LAUNCHERS, MODEL_CONFIG
from perfmodel.readers.source import Source, load_named
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.fields import BARE_NAMES, FIELDS, PARTS, SECTIONS, coerce, flatten

if TYPE_CHECKING:
    from perfmodel.readers.config_keys import ConfigKeys, Keys

REMOVED = "null"  # as a value, where None cannot be typed
_WORDS = {"true": True, "false": False}


def dotted(overrides: Mapping[str, object]) -> "Keys":
    """Those that are fields in any job by their dotted names, and the rest as they are."""
    fields = flatten({name: value for name, value in overrides.items() if _is_field(name)})
    return {name: value for name, value in overrides.items() if not _is_field(name)} | fields


def as_fields(overrides: Mapping[str, object]) -> "Keys":
    """For where no framework's file is read. A dotted name wins over a last name."""
    return {BARE_NAMES.get(_plain(name), name): value for name, value in dotted(overrides).items()}


def told_apart(sources: Sequence[Source], overrides: Mapping[str, object]) -> tuple["Keys", "Keys"]:
    """The fields, and the files' keys as `keys_to_write` gives them."""
    given = dotted(overrides)
    keys = {name: _typed(value) for name, value in given.items() if _may_be_key(name, sources)}
    if keys:
        main = _main_files(sources)
        sure = {name: value for name, value in keys.items() if _plain(name) not in BARE_NAMES}
        config = _tried(main, sure)
        for name in keys.keys() - sure.keys():
            if not (config and _is_the_frameworks(name, keys[name], config)):
                del keys[name]
    fields = flatten(as_fields({name: item for name, item in given.items() if name not in keys}))
    if not keys:
        return fields, {}
    others = [source for source in sources if source.format in (*LAUNCHERS, MODEL_CONFIG)]
    for each in [config, *(_tried([other], {}) for other in others if other.format in LAUNCHERS)]:
        others += _named_by(each) if each else ()
    return fields, {_placed(name, config, others, sources): value for name, value in keys.items()}


def with_keys(sources: Sequence[Source], keys: "Keys") -> list[Source]:
    """The files as they would be read, were the keys written into them."""
    main = _main_files(sources)

    def edited(source: Source, name: str) -> Source:
        own = {}
        for placed, value in keys.items():
            file, _, key = placed.rpartition(": ")
            holders = [each for each in main if _holds(each, key)] or main[:1]
            if file == name or (not file and any(source is each for each in holders)):
                own[key] = value
        named = {at: each and edited(each, at) for at, each in source.named.items()}
        if any(named[at] is not each for at, each in source.named.items()):
            source = replace(source, named=named)
        return _written(source, own) if own else source

    return [edited(source, source.name) for source in sources]


def _plain(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def _is_field(name: object) -> bool:
    return not isinstance(name, str) or any(
        _plain(name) in names for names in (FIELDS, SECTIONS, PARTS)
    )


def _may_be_key(name: str, sources: Sequence[Source]) -> bool:
    """A misspelt field is left for `resolve`, which names the nearest."""
    files = [source for source in sources if source.format != JOB]
    if _is_field(name) or not files:
        return False
    section = name.partition(".")[0]
    heads = (str(key).partition(".")[0] for source in files for key in source.data)
    return ": " in name or section not in SECTIONS or section in heads


def _typed(value: object) -> Any:
    """Text as the value that a config would hold. `no` and `none` stay words."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if value.startswith(("[", "{")):
        from perfmodel.spec.yaml_text import parse_yaml

        with suppress(ValueError, RecursionError):
            return parse_yaml(value)
    return _WORDS.get(value.lower(), value)


def _main_files(sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if source.format not in (JOB, MODEL_CONFIG, *LAUNCHERS)]


def _tried(files: Sequence[Source], keys: "Keys") -> "ConfigKeys | None":
    from perfmodel.readers.framework_files import read_as_far_as_valid

    if not files:
        return None
    plain = {key: value for key, value in keys.items() if ": " not in key}
    return read_as_far_as_valid(with_keys(files, plain) if plain else files)


def _is_the_frameworks(name: str, value: object, config: "ConfigKeys") -> bool:
    """Of a name that is a field's too. `optimizer` is the field where its value is our word."""
    key, field = config.format.canonical(name), BARE_NAMES[_plain(name)]
    if config.under(key):
        return value is None or isinstance(value, Mapping)
    if key not in config.used:
        return False
    with suppress(InvalidJob):
        if isinstance(value, str) and coerce(field, value) == value:
            tried = _tried(config.sources, {name: value})
            assert tried
            is_known = len(tried.draft.unmodelled) <= len(config.draft.unmodelled)
            return is_known and tried.draft.fields.get(field) not in (None, value)
    return True


def _named_by(config: "ConfigKeys", may_name_more: bool = True) -> Iterator[Source]:
    """The launchers' files. accelerate's may name DeepSpeed's."""
    for kind, reference, key in config.named:
        if found := load_named(reference, config.home(key)):
            yield (named := replace(found, name=reference, format=kind))
            if may_name_more and (inner := _tried([named], {})):
                yield from _named_by(inner, False)


def _placed(
    name: str, config: "ConfigKeys | None", others: Sequence[Source], sources: Sequence[Source]
) -> str:
    """A key that only a launcher's file has needs no file before it."""
    file, _, key = name.rpartition(": ")
    if file:
        files = [*others, *_main_files(sources)]
        found = [each for each in files if each.name == file]
        found += [each for each in files if Path(each.name).name == Path(file).name]
        if not found:
            raise InvalidJob(
                f"{shown(name, 200)}: {file} is not among the files that were read. Give it too, "
                "or run this in the folder from which the config names it."
            )
        return f"{found[0].name}: {key}" if found[0] in others else key
    is_mains = config and (
        config.format.canonical(key) in config.used
        or any(_holds(each, key) for each in _main_files(sources))
    )
    holder = next((each for each in others if _holds(each, key)), None if config else others[0])
    return key if is_mains or holder is None else f"{holder.name}: {key}"


def _canonical(source: Source, key: str) -> str:
    from perfmodel.readers.framework_files import MODULES, format_named

    key = format_named(source.format).canonical(key) if source.format in MODULES else key
    return key.lstrip("-").replace("-", "_")


def _holds(source: Source, key: str) -> bool:
    from perfmodel.readers.document_edits import entries

    wanted = _canonical(source, key)
    return any(_canonical(source, ".".join(at)) == wanted for at, _ in entries(source.data))


def _written(source: Source, keys: "Keys") -> Source:
    from perfmodel.readers.document_edits import put_keys

    if source.format in ("python", "unsloth"):
        from perfmodel.readers.frameworks.python_arguments import as_read

        keys = as_read(keys, source.data)
    elif source.format != "megatron":
        keys = {_plain_flag(key): value for key, value in keys.items()}
    data = copy.deepcopy({**source.data})
    put_keys(data, keys, lambda key: _canonical(source, key), source.name)
    added = tuple(key for key in keys if not _holds(source, key))
    return replace(source, data=data, added=(*source.added, *added))


def _plain_flag(key: str) -> str:
    return key.lstrip("-").replace("-", "_") if key.startswith("--") else key
