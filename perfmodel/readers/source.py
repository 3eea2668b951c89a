"""One of the user's files, or a mapping in its place, loaded and recognised."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from perfmodel.readers.formats import DUMPS, JOB, format_of
from perfmodel.readers.unread import refuse_unread_config
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.files import MAX_BYTES, load_document, parse_document, read_text

_SCRIPT_SUFFIXES = frozenset({".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".sub", ".args"})
_DOCUMENT_SUFFIXES = frozenset({".yaml", ".yml", ".json", ".toml"})
_PYTHON_SUFFIXES = frozenset({".py", ".ipynb"})
_LOG_SUFFIXES = frozenset({".log", ".out", ".err", ".gz"})
_OF_A_LOG = re.compile(  # outside comments
    r"^[^#\n]{0,300}?(Traceback \(most recent|[Oo]ut [Oo]f ?[Mm]emory|\w(Error|Exception): "
    r"|\d%\||\{'loss': |\biteration:? +\d+ ?/|\bstep: +\d+ +loss|NCCL (WARN|INFO)|oom.kill"
    r"|KV cache memory|exitcode *: |\bKilled\b)",
    re.MULTILINE,
)
_LARGE_DUMP = range(MAX_BYTES, 4 * MAX_BYTES)
_REPOSITORY_DEPTH = 6  # folders above a config in which its repository's root is sought


class Source(Struct, frozen=True):
    """`name` is for messages; `path` is None for a mapping."""

    name: str
    format: str
    data: Mapping[str, Any]
    path: Path | None = None
    is_script: bool = False
    named: dict[str, "Source | None"] = field(default_factory=dict)  # see `load_named`
    is_dump: bool = False  # printed by its framework, with every default
    added: tuple[str, ...] = ()  # keys that an override gave, and that the file lacks

    @property
    def folder(self) -> Path | None:
        return self.path.parent if self.path else None


def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> Source:
    if isinstance(source, Mapping):
        return _recognised("the job", source, None)
    if not isinstance(source, str | os.PathLike):
        raise InvalidJob(f"A job is a path or a mapping, not {shown(source)}.")
    name, path = os.fspath(source), _expanded(source)
    if _is_file(path / "config.json"):
        path = path / "config.json"
    if python_at(path):
        raise InvalidJob(f"{name}: Python that another file names is not read. Give it by itself.")
    return _recognised(name, _document(path), path.absolute())


def _document(path: Path) -> dict[str, Any]:
    """torchtitan's JSON lists every part of every layer, which takes more than other files may."""
    if path.suffix == ".json" and _is_file(path) and path.stat().st_size in _LARGE_DUMP:
        text = read_text(path, _LARGE_DUMP.stop)
        if '"hf_assets_path"' in text:
            return parse_document(text, str(path), path.suffix)
    return load_document(path)


def load_named(reference: str, beside: Source) -> Source | None:
    """A file that a config names, as it was when it was first asked for."""
    if reference not in beside.named:
        path = find_named(reference, beside)
        beside.named[reference] = load(path) if path else None
    return beside.named[reference]


def find_named(reference: str, beside: Source | None) -> Path | None:
    """A file that a config names.

    The frameworks take such a path from the working folder, usually the repository's root; so
    it is sought beside the config, in the working folder, and then above the config.
    """
    folder = ((beside and beside.folder) or Path()).absolute()
    wanted = _expanded(reference)
    for root in (folder, Path(), *list(folder.parents)[:_REPOSITORY_DEPTH]):
        if _is_file(root / wanted):
            return (root / wanted).absolute()
    return None


def script_at(name: str | os.PathLike[str]) -> Path | None:
    """The file of this name, if it is a launch script."""
    path = _expanded(name)
    suffix = path.suffix.lower()
    if suffix in _DOCUMENT_SUFFIXES | _PYTHON_SUFFIXES or not _is_file(path):
        return None
    is_script = suffix in _SCRIPT_SUFFIXES or re.match(r"\s*(#!|--[a-z])", read_text(path))
    return path if is_script else None


def python_at(name: str | os.PathLike[str]) -> Path | None:
    """The file of this name, if it is a Python script or a notebook."""
    path = _expanded(name)
    return path if path.suffix.lower() in _PYTHON_SUFFIXES else None


def log_at(name: str | os.PathLike[str]) -> Path | None:
    """The file of this name, if its suffix leaves open that it is a log."""
    path = _expanded(name)
    is_config = path.suffix.lower() in {*_DOCUMENT_SUFFIXES, *_SCRIPT_SUFFIXES}
    return path if not is_config and _is_file(path) else None


def refuse_log(text: str, path: Path) -> None:
    """For a file that prints no config."""
    is_script = text.startswith(("#!", "--")) and not text.startswith("---")
    if path.suffix.lower() in _LOG_SUFFIXES or (not is_script and _OF_A_LOG.search(text)):
        raise InvalidJob(
            f"{path}: this is a log or an error message, and it prints no config. To learn why the "
            f"run died, or whether its speed is normal: perfmodel diagnose CONFIG --log {path}"
        )


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises on a name that is too long)


def _recognised(name: str, data: Mapping[str, Any], path: Path | None) -> Source:
    if isinstance(data.get("job"), Mapping) and ("verdict" in data or "measured" in data):
        return Source(name, JOB, data["job"], path, is_dump=True)  # a saved answer, or a run
    kind = format_of(data)
    if not kind.startswith("swift"):  # its saved arguments hold those of a server too
        refuse_unread_config(name, data)
    is_dump = kind in DUMPS or (kind == "torchtitan" and name.endswith(".json"))
    return Source(name, kind, data, path, is_dump=is_dump)
