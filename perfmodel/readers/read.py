"""The user's files and overrides, merged left to right into one draft."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.formats import COMMAND_LINE, FRAGMENT, JOB, LAUNCHERS, MODEL_CONFIG, TITLES
from perfmodel.readers.merge import merge
from perfmodel.readers.model_choice import settle_model, shape_draft
from perfmodel.readers.overrides import REMOVED, told_apart, with_keys
from perfmodel.readers.source import Source, load, log_at, python_at, refuse_log, script_at
from perfmodel.spec.draft import Draft, Origin
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.fields import FIELDS, SECTIONS, flatten
from perfmodel.spec.files import read_text

_PLAIN = (JOB, MODEL_CONFIG)  # formats that hold job fields and bring no defaults
_FLAGS = {
    "hardware.gpu": "--gpu",
    "hardware.gpus": "--gpus",
    "hardware.nodes": "--nodes",
    "model.name": "--model",
}


def read(
    sources: Sequence[str | os.PathLike[str] | Mapping[str, Any] | Source],
    overrides: Mapping[str, object] | None = None,
) -> Draft:
    """A draft of the job. `overrides`, which win, are fields or the files' own keys."""
    return _read([part for source in sources for part in load_all(source)], overrides or {})


def load_all(source: str | os.PathLike[str] | Mapping[str, Any] | Source) -> list[Source]:
    """The source; for a launch script, the configs that it launches and then its own flags.

    For a log, it is the config that it prints.
    """
    if isinstance(source, Source):
        return [source]
    if isinstance(source, str | os.PathLike) and (path := python_at(source)):
        from perfmodel.readers.scripts.python_script import python_source

        return [python_source(path.absolute(), os.fspath(source))]
    if isinstance(source, str | os.PathLike) and (path := log_at(source)):
        from perfmodel.readers.printed import log_text, printed_sources

        if printed := printed_sources(text := log_text(path), path):
            return printed
        refuse_log(text, path)
    if isinstance(source, str | os.PathLike) and (path := script_at(source)):
        from perfmodel.readers.scripts.launch_script import script_sources

        return script_sources(read_text(path), os.fspath(source), path.absolute())
    return [load(source)]


def _read(sources: Sequence[Source], overrides: Mapping[str, object]) -> Draft:
    sources = with_fragments_placed(sources)
    fields, keys = told_apart(sources, overrides)
    sources = with_keys(sources, keys) if keys else sources
    layers = [_plain_layer(source) if source.format in _PLAIN else None for source in sources]
    layers.append(_override_layer(fields))
    for name in (name for name, value in fields.items() if value == REMOVED and name in FIELDS):
        for layer in filter(None, layers):
            layer.fields.pop(name, None)
            layer.origins.pop(name, None)
    ranked = sorted(sources, key=_rank)
    draft = Draft(
        name=ranked[0].name if ranked else None,
        formats=list(dict.fromkeys(source.format for source in ranked)),
    )
    if any(layer is None for layer in layers):
        from perfmodel.readers.framework_files import merge_frameworks

        merge_frameworks(draft, sources, layers)
    else:
        for layer in filter(None, layers):
            merge(draft, layer)
        settle_model(draft, sources)
    return draft


def _rank(source: Source) -> int:
    """The main file is a framework's own, or else the first job file."""
    lesser = (JOB, MODEL_CONFIG, *LAUNCHERS)
    return lesser.index(source.format) if source.format in lesser else -1


def with_fragments_placed(sources: Sequence[Source]) -> list[Source]:
    """A file that is too short to recognise adds keys to the framework's file before it."""
    placed = []
    main = None
    for source in sources:
        if source.format == FRAGMENT and main is None and source.path:
            _refuse_if_foreign(source)
        if source.format == FRAGMENT or (source.format == "trl" and main):
            source = replace(source, format=main or JOB)
        elif _rank(source) < 0:
            main = source.format
        placed.append(source)
    return placed


def _refuse_if_foreign(source: Source) -> None:
    """A misspelt job is left for `resolve`, which names the nearest keys."""
    names = {*SECTIONS, *(field.key for field in FIELDS.values())}
    if not any(get_close_matches(str(key).lower()[:50], names, 1, 0.75) for key in source.data):
        raise InvalidJob(
            f"{source.name}: no key here, such as {shown(next(iter(source.data)))}, belongs to a "
            f"job file or to a config of {TITLES}. Write the job as a job file, starting with "
            "`model: NAME`."
        )


def _plain_layer(source: Source) -> Draft:
    if source.format == MODEL_CONFIG:
        from perfmodel.readers.hf.config import model_fields

        return shape_draft(model_fields(source.data, source.name))
    try:
        fields = flatten(source.data)
    except InvalidJob as error:
        where = f"{source.name}: " if source.path else ""
        raise InvalidJob(f"{where}{error}", error.field) from None
    if source.path is None:
        return Draft(fields=fields)
    keys = {} if isinstance(source.data.get("model"), Mapping) else {"model.name": "model"}
    origins = {name: Origin(source.name, keys.get(name, name)) for name in fields}
    return Draft(fields=fields, origins=origins)


def _override_layer(fields: Mapping[str, object]) -> Draft:
    origins = {name: Origin(COMMAND_LINE, _FLAGS.get(name, name)) for name in fields}
    return Draft(fields={**fields}, origins=origins)
