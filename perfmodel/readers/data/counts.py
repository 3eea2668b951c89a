"""Counts that are kept until a file changes, and the tokenizer that makes them."""

import hashlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from perfmodel.readers.data.counting import Progress, count_files
from perfmodel.readers.source import Source, find_named
from perfmodel.spec.amount import Lengths
from perfmodel.spec.home import home, make_folder, write_whole

VERSION = 1
TOKENIZER = "tokenizer.json"


class _Count(Struct, frozen=True):
    version: int
    stamps: list[tuple[int, int, int]]  # of the files and of the tokenizer
    lengths: Lengths


def tokenizer_of(model: str, beside: Source | None) -> Path | None:
    """In the model's folder, or in the Hugging Face cache. It is never downloaded."""
    folder = model.removesuffix("config.json") or "."
    if path := find_named(f"{folder}/{TOKENIZER}", beside):
        return path
    from perfmodel.readers.hf import hub

    return hub.cached_file(model, TOKENIZER) if hub.is_model_id(model) else None


def lengths_of(
    paths: list[Path],
    columns: frozenset[str],
    prompt_only: bool,
    tokenizer: Path | None,
    progress: Progress,
) -> Lengths:
    """A count that cannot be kept, or that another version kept, is made again."""
    statuses = [each.stat() for each in (*paths, tokenizer) if each]
    stamps = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
    asked = repr([*map(str, paths), sorted(columns), prompt_only, str(tokenizer)])
    kept = home() / "counts" / f"{hashlib.sha256(asked.encode()).hexdigest()[:24]}.json"
    with suppress(OSError, ValueError):
        count = msgspec.json.decode(kept.read_bytes(), type=_Count)
        if (count.version, count.stamps) == (VERSION, stamps):
            return count.lengths
    loaded = tokenizer and _loaded(tokenizer, stamps[-1])
    lengths = count_files(paths, columns, prompt_only, loaded, progress)
    with suppress(OSError):
        make_folder(kept.parent)
        write_whole(kept, msgspec.json.encode(_Count(VERSION, stamps, lengths)), shared=True)
    return lengths


@lru_cache(maxsize=1)
def _loaded(path: Path, stamp: object) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception:  # it raises no narrower kind. The lengths are then estimated
        return None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
