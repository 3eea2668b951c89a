"""Find a model by path, in the catalogue, in the local Hugging Face cache, or on the Hub."""

import os
from pathlib import Path
from typing import Any

from perfmodel.readers.hf.config import model_fields
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.files import load_document, parse_document
from perfmodel.spec.models import find_model

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_LONGEST_PATH = 4096


def look_up(name: str, folder: Path | None = None) -> dict[str, object] | None:
    """The fields of the model, as `find_model` gives them. A relative path may start at `folder`.

    None if it is nowhere, or the Hub cannot be reached.
    """
    name = name.strip()
    if path := _file_at(name, folder):
        return _from_file(path)
    return _by_name(name)


def _by_name(name: str) -> dict[str, object] | None:
    if found := find_model(name):
        return found

    from perfmodel.readers.hf.hub import cached_file, download_config, is_model_id

    if not is_model_id(name):
        return None
    if path := cached_file(name, "config.json"):
        return {"name": name, **model_fields(load_document(path), str(path))}
    if "/" not in name:  # a bare name is far more often a slip than an id
        return None
    text, where = download_config(name), f"{name}/{CONFIG}"
    if text is None:
        return None
    return {"name": name, **model_fields(parse_document(text, where, ".json"), where)}


def _file_at(name: str, folder: Path | None) -> Path | None:
    if not name or len(name) > _LONGEST_PATH:
        return None
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    for place in (path, *([folder / path] if folder else [])):
        for candidate in (place / CONFIG, place / ADAPTER_CONFIG, place):
            # os.path's test, unlike Path's, takes a name that is too long or unreadable as absent.
            if os.path.isfile(candidate) and candidate.suffix.lower() == ".json":  # noqa: PTH113
                return candidate
    return None


def _from_file(path: Path) -> dict[str, object]:
    config: dict[str, Any] = load_document(path)
    base = config.get("base_model_name_or_path")
    if "peft_type" not in config or not isinstance(base, str):
        return model_fields(config, str(path))
    if base_path := _file_at(base, path.parent):
        return model_fields(load_document(base_path), str(base_path))
    if found := _by_name(base):
        return found
    raise InvalidJob(
        f"{path}: this adapter's base model, {shown(base)}, was not found. "
        f"Give the path of its {CONFIG}."
    )
