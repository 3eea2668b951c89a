"""The files that `plan` writes. Their names are checked before the search."""

import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perfmodel.spec.errors import BadInput, either
from perfmodel.spec.home import write_whole
from perfmodel.spec.job import Job

_JOB_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


def job_path(name: str, inputs: Sequence[str]) -> Path:
    return checked("--write", name, _JOB_SUFFIXES, inputs)


def picture_path(name: str, inputs: Sequence[str]) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise BadInput("--plot needs matplotlib. Run: pip install 'perfmodel[plot]'")
    return checked("--plot", name, _PICTURE_SUFFIXES, inputs)


def write_job(path: Path, job: Job) -> None:
    plain, suffix = job.to_dict(), path.suffix.lower()
    if suffix == ".json":
        text = json.dumps(plain, indent=2) + "\n"
    elif suffix == ".toml":
        import tomlkit

        text = tomlkit.dumps(_without_nulls(plain))
    else:
        import yaml

        text = yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)
    write_bytes("--write", path, text.encode())


def write_bytes(flag: str, path: Path, content: bytes) -> None:
    try:
        write_whole(path.resolve(), content)
    except OSError as error:
        raise BadInput(f"{flag} {path}: it cannot be written ({error.strerror}).") from None


def checked(flag: str, name: str, suffixes: Sequence[str], inputs: Sequence[str]) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.suffix.lower() not in suffixes:
        raise BadInput(f"{flag} {name}: end the name in {either(suffixes) or 'no suffix'}.")
    try:
        if not path.parent.is_dir():
            raise BadInput(f"{flag} {name}: there is no folder {path.parent}. Make it first.")
        if path.exists() and not path.is_file():
            raise BadInput(f"{flag} {name}: that is not a file. Choose another name.")
        if path.exists() and any(Path(each).exists() and path.samefile(each) for each in inputs):
            raise BadInput(f"{flag} {name}: that would overwrite your config. Choose another name.")
    except OSError as error:
        raise BadInput(f"{flag} {name}: it cannot be written ({error.strerror}).") from None
    return path


def _without_nulls(value: Any) -> Any:
    """TOML has no null, and a job file reads a missing key as one."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value
