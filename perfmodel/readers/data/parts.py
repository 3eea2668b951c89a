"""The files behind the names that a config gives its data sets, and how much of each it takes."""

import glob
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.source import Source, find_named
from perfmodel.spec.amount import Part
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import read_text
from perfmodel.spec.values import as_float

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
_NOT_ROWS = re.compile(r"(dataset_(infos?|dict)|state)\.json|(readme|license)\b.*")
NOT_TRAINED = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")
_SLICE = re.compile(r"\w+\[0?:(\d{1,15})(%?)\]")  # as in train[:10%]
_SAMPLED = re.compile(r"(.+)#(\d{1,15})")  # ms-swift's
_FILE_KEYS = ("data_files", "train", "file_name", "path", "id", "source")


def parts_of(named: Any, home: Source, most_rows: float = math.inf) -> Iterator[Part]:
    """From a name, a list of them, or entries such as axolotl's."""
    if isinstance(named, Mapping):
        inner = next((named[key] for key in _FILE_KEYS if named.get(key)), "a data set")
        parts = list(parts_of(inner, home, most_rows))
        files = [path for part in parts for path in part.files]
        is_here = all(part.files for part in parts)
        name = ", ".join(part.name for part in parts)
        whole = Part(name, files * is_here, rows=positive(named.get("num_samples")))
        yield _sliced(replace(whole, most_rows=most_rows), named)
    elif isinstance(named, list):
        yield from (part for item in named for part in parts_of(item, home, most_rows))
    elif isinstance(named, str):
        name, rows = found.groups() if (found := _SAMPLED.fullmatch(named)) else (named, None)
        yield Part(name, files_of(name, home), rows=positive(rows), most_rows=most_rows)


def _sliced(part: Part, entry: Mapping[str, Any]) -> Part:
    part = replace(part, share=1 / (positive(entry.get("shards")) or 1))
    if not (found := _SLICE.fullmatch(str(entry.get("split")))):
        return part
    if found[2]:
        return replace(part, share=part.share * min(int(found[1]) / 100, 1))
    return replace(part, most_rows=min(part.most_rows, int(found[1])))


def positive(value: object) -> float | None:
    with suppress(ValueError):
        return found if 0 < (found := as_float(value)) < 1e18 else None
    return None


def files_of(name: str, home: Source | None) -> list[Path]:
    """A file, a pattern, or a folder's training split. Empty if the data is not here."""
    if path := find_named(name, home):
        return [path]
    for root in dict.fromkeys([(home and home.folder) or Path(), Path()]):
        place = root / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
        is_folder = os.path.isdir(place)  # noqa: PTH112
        pattern = f"{glob.escape(str(place))}/**/*" if is_folder else str(place)
        with suppress(ValueError, OSError):
            found = [Path(each) for each in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
            found = [each for each in found if not is_folder or _is_trained(each, place)]
            if files := [each.absolute() for each in found if _holds_rows(each)]:
                return files
    return []


def _is_trained(path: Path, folder: Path) -> bool:
    return not NOT_TRAINED.search(str(path.relative_to(folder)).lower())


def _holds_rows(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(_SUFFIXES) and not _NOT_ROWS.fullmatch(name) and path.is_file()


def in_dataset_info(names: object, folder: str, home: Source) -> list[Any]:
    """LLaMA-Factory's names stand for entries of a file in its data folder."""
    path, entries = find_named(f"{folder}/dataset_info.json", home), {}
    with suppress(InvalidJob, ValueError, TypeError):
        entries = dict(json.loads(read_text(path))) if path else {}
    found: list[Any] = []
    for name in map(str, names if isinstance(names, list) else str(names).split(",")):
        entry = entries.get(name.strip())
        if path and isinstance(entry, dict) and "file_name" in entry:
            found.append(entry | {"file_name": str(path.parent / str(entry["file_name"]))})
        else:
            found.append(name.strip())
    return found
