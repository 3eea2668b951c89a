"""The rows of a data file, one at a time, whatever its size."""

import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import msgspec

from perfmodel.spec.files import as_text

Rows = Iterator[tuple[int, Any]]  # each after its line or place. A bad one is a `BadRow`

_PARQUET_ROWS = 256
_LONGEST_LINE = 1 << 26
_PEEK = 1 << 20
_LIST = re.compile(r'"(train|data|instances|rows)"\s*:\s*\[')


class BadRow(ValueError):
    """Its text says what is wrong."""


def rows_of(path: Path, raw: io.BufferedReader) -> Rows:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return _parquet(raw)
    if path.suffix.lower() == ".gz":
        raw = io.BufferedReader(gzip.GzipFile(fileobj=raw))  # type: ignore[arg-type,unused-ignore]
    if suffix in (".csv", ".tsv"):
        return _table(as_text(raw, newline=""), "\t,;" if suffix == ".tsv" else ",;\t")
    text = as_text(raw)
    if suffix == ".txt":
        return ((number, {"text": line}) for number, line in _lines(text))
    start = text.read(_PEEK).lstrip()
    text.seek(0)
    is_lines = suffix in (".jsonl", ".ndjson") and not start.startswith("[")
    return _json_lines(text) if is_lines or _has_lines(start) else _json(text, start)


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    lines = enumerate(iter(partial(text.readline, _LONGEST_LINE), ""), 1)
    return (each for each in lines if not each[1].isspace())


def _has_lines(start: str) -> bool:
    """Whether a `.json` file holds an object on each line, as `datasets` writes it."""
    first, _, rest = start.strip().partition("\n")
    is_one_row = not rest and not _LIST.search(first) and '{"0":' not in first
    is_object = first.startswith("{") and first.rstrip().endswith("}")
    return is_object and (is_one_row or rest.lstrip().startswith("{"))


def _json_lines(text: TextIO) -> Rows:
    decode = msgspec.json.Decoder().decode
    for number, line in _lines(text):
        try:
            yield number, decode(line)
        except (ValueError, RecursionError):
            yield number, _leniently(line)


def _leniently(line: str) -> Any:
    """Python writes NaN and lone surrogates, and reads them back."""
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

    prefix, number = "item", 0
    if not start.startswith("["):
        if not (key := _LIST.search(start)):
            raise BadRow("it holds no list of rows. Save it as JSONL, with one row on each line")
        prefix = f"{key[1]}.item"
    try:
        for number, row in enumerate(ijson.items(_Utf8(text), prefix), 1):
            yield number, row
    except (ijson.JSONError, ValueError):
        raise BadRow(f"it is not valid JSON after row {number:,}") from None


def _table(text: TextIO, delimiters: str) -> Rows:
    header = text.readline()
    if header.lower().startswith("sep="):  # Excel's
        header = text.readline()
    limit = csv.field_size_limit(_LONGEST_LINE)
    delimiter = max(delimiters, key=header.count)
    reader = csv.reader(itertools.chain([header], text), delimiter=delimiter)
    try:
        names = [name.strip() for name in next(reader, [])]
        if len(set(names)) < len(names):  # as under a title: no column may hide another
            names = [name or str(place) for place, name in enumerate(names)]
        for cells in (cells for cells in reader if any(map(str.strip, cells))):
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
        file = pq.ParquetFile(raw, buffer_size=_PEEK, pre_buffer=False)
        batches = file.iter_batches(_PARQUET_ROWS, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pa.ArrowException:
        raise BadRow("it is cut off or damaged") from None
