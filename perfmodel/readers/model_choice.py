"""Turn the name of a model into its shape, when the catalogue alone cannot."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeGuard

from perfmodel.readers.formats import JOB
from perfmodel.readers.merge import has_shape
from perfmodel.readers.source import Source, find_named
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.fields import coerce, flatten
from perfmodel.spec.model import Model
from perfmodel.spec.models import find_model
from perfmodel.spec.resolve_model import resolve_model

NAME = "model.name"
_LONGEST_NAME = 200
_SIZE = re.compile(r"(\d+x|a)?\d+(\.\d+)?[bm]")
_NO_GENERATION = (["llama"], ["qwen"])  # said of every generation, not only the first
_OTHER_SHAPE = re.compile(
    r"moe|pro|pruned|sheared|draft|eagle\d?|vl|vision|omni|llava\w*|\d+x|x\d+"
)


def settle_model(draft: Draft, sources: Sequence[Source]) -> None:
    """Fill in `model.*` from a path or the Hub. A name that is nowhere is left for `resolve`."""
    name = draft.fields.get(NAME)
    if not _is_name(name) or has_shape(draft.fields):
        return
    origin = draft.origins.get(NAME)
    home = next((source for source in sources if origin and source.name == origin.file), None)
    config = _config_at(name, home) if origin or is_path(name) else None
    if config is None and find_model(name) is not None:
        return

    from perfmodel.readers.hf.model_lookup import look_up

    try:
        found = look_up(str(config or name), home.folder if home else None)
    except InvalidJob as error:
        where = f"{origin.file}: {origin.key}: " if origin else ""
        raise InvalidJob(f"{where}{error}", NAME) from None
    if found is None and home and home.format != JOB and (base := base_in_name(name)):
        found = find_model(base)
        draft.unmodelled.append(
            f"{shown(name, 100)} was not found, and by its name is taken as a fine-tune of {base}. "
            "If its shape differs, give its config.json with --model."
        )
    if found is not None:
        shape = shape_draft(found)
        own = {key: value for key, value in draft.fields.items() if key != NAME}
        draft.fields = {NAME: name, **shape.fields, **own}
        draft.unmodelled += shape.unmodelled


def is_path(name: object) -> bool:
    """Whether a model's name is a file or folder here, which wins over the catalogue."""
    return _is_name(name) and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


class NamedModels:
    """The models that the many jobs of one file name, each sought once."""

    def __init__(self, file: Path | None = None) -> None:
        self._home = Source(str(file), JOB, {}, file)
        self.path_of = lru_cache(maxsize=1024)(self._path_of)
        self._shapes: dict[str, dict[str, Any]] = {}

    def _path_of(self, name: str) -> Path | None:
        return _config_at(name, self._home) if _is_name(name) else None

    def settled(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A job's fields, with the shape of a model that is not the catalogue's."""
        name = fields.get(NAME)
        if not _is_name(name) or has_shape(fields):
            return fields
        if name not in self._shapes:
            from perfmodel.readers.hf.model_lookup import look_up

            config = self.path_of(name)
            listed = config is None and find_model(name)
            found = None if listed else look_up(str(config or name), self._home.folder)
            self._shapes[name] = shape_draft(found or {}).fields
        own = {key: value for key, value in fields.items() if key != NAME}
        return {NAME: name, **self._shapes[name], **own}


def base_in_name(name: str) -> str | None:
    """The catalogue's model that a checkpoint is named after: `acme/Hermes-Llama-3.1-8B-v2`."""
    for part in name.lower()[:_LONGEST_NAME].rstrip("/").split("/")[:-3:-1]:
        words = re.split(r"[-_ ]+", part)
        sizes = [at for at, word in enumerate(words) if _SIZE.fullmatch(word)]
        if any(map(_OTHER_SHAPE.fullmatch, words)):
            return None
        if not sizes:
            continue  # a folder such as `checkpoint-500`
        for start, end in itertools.product(range(sizes[0]), range(len(words), sizes[-1], -1)):
            if words[start : sizes[0]] in _NO_GENERATION:
                continue
            if found := find_model("-".join(words[start:end])):
                return str(found["name"])
        return None
    return None


def model_of(draft: Draft) -> Model | None:
    """The draft's model, once it is settled. One that is not valid is left for `resolve`."""
    try:
        shape = tuple(
            (name.removeprefix("model."), coerce(name, value))
            for name, value in draft.fields.items()
            if name.startswith("model.") and value is not None
        )
        return resolve_model(shape, 0, "")[0]
    except InvalidJob:
        return None


def shape_draft(shape: Mapping[str, Any]) -> Draft:
    """A draft of what `find_model` or `model_fields` gives."""
    fields = flatten({"model": {key: value for key, value in shape.items() if key != "warnings"}})
    return Draft(fields=fields, unmodelled=list(shape.get("warnings", ())))


def _is_name(name: object) -> TypeGuard[str]:
    """Anything else is left for `resolve` to refuse, and the file system never sees it."""
    return isinstance(name, str) and name.strip().isprintable()


def _config_at(name: str, home: Source | None) -> Path | None:
    return find_named(name if name.endswith(".json") else f"{name}/config.json", home)
