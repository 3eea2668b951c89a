"""The rows of a data file, one at a time, whatever its size."""

import csv
import gzip
import io
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import msgspec

from perfmodel.spec.files import as_text

Rows = Iterator[tuple[int, Any]]  # each after its line or place. A bad one is a `BadRow`

_PARQUET_ROWS = 256
_LONGEST_LINE = 1 << 26
_PEEK = 1 << 20


class BadRow(ValueError):
    """Its text says what is wrong."""


def rows_of(path: Path, raw: io.BufferedReader) -> Rows:
    name = path.name.lower()
    if name.endswith(".parquet"):
        return _parquet(raw)
    if name.endswith(".gz"):
        raw = io.BufferedReader(gzip.GzipFile(fileobj=raw))  # type: ignore[arg-type,unused-ignore]
    text = as_text(raw, newline="" if ".csv" in name or ".tsv" in name else None)
    if ".txt" in name:
        return ((number, {"text": line}) for number, line in _lines(text))
    if ".csv" in name or ".tsv" in name:
        return _table(text)
    start = text.read(_PEEK)
    text.seek(0)
    is_lines = name.removesuffix(".gz").endswith((".jsonl", ".ndjson")) or _has_lines(start)
    return _json_lines(text) if is_lines and start.lstrip()[:1] != "[" else _json(text, start)


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    lines = enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1)
    return ((number, line) for number, line in lines if not line.isspace())


def _has_lines(start: str) -> bool:
    """Whether a `.json` file holds an object on each line, as `datasets` writes it."""
    first, _, rest = start.strip().partition("\n")
    return first.rstrip().endswith("}") and rest.lstrip().startswith("{")


def _json_lines(text: TextIO) -> Rows:
    decode = msgspec.json.Decoder().decode
    for number, line in _lines(text):
        try:
            yield number, decode(line)
        except (ValueError, RecursionError):
            yield number, _leniently(line)


def _leniently(line: str) -> Any:
    """Python writes NaN and lone surrogates, and reads them back."""
    import json

    try:
        return json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        return BadRow("it is not valid JSON")


class _Utf8:
    def __init__(self, text: TextIO) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode()


def _json(text: TextIO, start: str) -> Rows:
    """A list of rows, alone or under a key such as `train` or `data`."""
    import ijson

    keys = [key for key in ("train", "data", "instances", "rows") if f'"{key}"' in start[:100]]
    prefix = "item" if start.lstrip()[:1] == "[" else f"{keys[0]}.item" if keys else ""
    number = 0
    try:
        for number, row in enumerate(ijson.items(_Utf8(text), prefix, use_float=True), 1):
            yield number, row
    except ijson.JSONError:
        raise BadRow(f"it is not valid JSON after row {number:,}") from None


def _table(text: TextIO) -> Rows:
    header = text.readline()
    if header.lower().startswith("sep="):  # Excel's
        header = text.readline()
    limit = csv.field_size_limit(sys.maxsize >> 32)
    reader = csv.reader(itertools.chain([header], text), delimiter=max(",;\t", key=header.count))
    try:
        names = [name.strip() for name in next(reader, [])]
        for cells in filter(any, reader):
            if any(cells[len(names) :]):
                yield reader.line_num, BadRow("it has more cells than the header")
            else:
                yield reader.line_num, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise BadRow(f"line {reader.line_num:,}: {error}") from None
    finally:
        csv.field_size_limit(limit)


def _parquet(raw: BinaryIO) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(raw, buffer_size=_PEEK).iter_batches(_PARQUET_ROWS)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pa.ArrowException:
        raise BadRow("it is cut off or damaged") from None
