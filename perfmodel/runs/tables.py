"""Rows of CSV, Markdown and JSON lines, each with its line, so that a bad one can be named."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from perfmodel.spec.errors import BadInput, shown
from perfmodel.spec.parsed import MAX_DEPTH, mapping_of
from perfmodel.spec.values import as_bool, as_float, as_int

Item = TypeVar("Item")
Built = TypeVar("Built")
Refuse = Callable[[str], None]  # told what is wrong with a row. If it returns, the row is left out

_RULE = re.compile(r"[-:|\s]*-[-:|\s]*")
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_LINE = re.compile(r"([^\r\n]*)(\r\n?|\n|$)")
_DELIMITERS = ",;\t"
_MOST_TITLE_LINES = 20


class Row(dict[str, Any]):
    """Cells by column. A cell that is missing or unreadable raises a ValueError that names it."""

    def __missing__(self, column: str) -> Any:
        raise ValueError(f"{column} is missing. Add it")

    def number(self, column: str) -> float:
        return self._read(column, as_float)

    def whole(self, column: str) -> int:
        return self._read(column, as_int)

    def flag(self, column: str) -> bool:
        return self.has(column) and self._read(column, as_bool)

    def has(self, column: str) -> bool:
        return self.get(column) not in (None, "")

    def optional(self, column: str, scale: float = 1.0) -> float | None:
        return self.number(column) * scale if self.has(column) else None

    def choice(self, column: str, options: dict[str, Built]) -> Built:
        word = self[column]
        if not isinstance(word, str) or word not in options:
            raise ValueError(f"{column} is {shown(word)}: write one of {', '.join(options)}")
        return options[word]

    def _read(self, column: str, convert: Callable[[object], Built]) -> Built:
        value = self[column]
        if isinstance(value, str) and _PLAIN_NUMBER.fullmatch(value) and convert is not as_bool:
            value = float(value)  # the usual case, and several times quicker
        try:
            return convert(value)
        except ValueError as error:
            raise ValueError(f"{column} is {shown(self[column])}: {error}") from None


def _stop(problem: str) -> None:
    raise BadInput(problem) from None


def each_row(
    rows: Iterable[tuple[Any, Item]],
    build: Callable[[Item], Built | None],
    unit: str = "line",
    refuse: Refuse = _stop,
) -> list[Built]:
    """`build` of every row, less those for which it gives None."""
    built = []
    for line, row in rows:
        try:
            item = build(row)
        except (ValueError, ZeroDivisionError) as error:
            problem = "a size or a rate is 0" if isinstance(error, ZeroDivisionError) else error
            refuse(f"{unit} {line}: {str(problem).rstrip('.')}.")
            continue
        if item is not None:
            built.append(item)
    return built


def csv_header(text: str) -> list[str]:
    """The column names, if the text is CSV."""
    first = _first_line(_without_preamble(text)[1])
    try:
        return [cell.strip() for cell in next(csv.reader([first], delimiter=_delimiter(first)), [])]
    except csv.Error:
        return []


def csv_rows(text: str, refuse: Refuse = _stop) -> Iterator[tuple[int, Row]]:
    """Rows under a header line. Commas, semicolons or tabs may part the cells."""
    skipped, text = _without_preamble(text)
    header = csv_header(text)
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise BadInput(f"line {skipped + 1}: the column {shown(twice)} is there twice. Keep one.")
    delimiter = _delimiter(_first_line(text))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # metadata may be long
    lines = io.StringIO(text, newline="")  # a line end inside a quoted cell stays as it is
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        next(reader, None)
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != header:
                try:
                    yield _under(header, cells, skipped + reader.line_num)
                except BadInput as error:
                    refuse(str(error))
    except csv.Error as error:
        line = skipped + reader.line_num
        raise BadInput(f"line {line}: {error}. Correct the CSV there.") from None


def markdown_rows(text: str) -> Iterator[tuple[int, Row]]:
    """The rows of every table. The headings above a row are its cells `#`, `##` and so on."""
    headings: dict[str, str] = {}
    header: list[str] = []
    lines = text.split("\n")
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if "|" not in line:
            header = header if not line.strip() else []
            level, _, title = line.partition(" ")
            if set(level) == {"#"}:
                headings = {key: value for key, value in headings.items() if len(key) < len(level)}
                headings[level] = title.strip()
        elif "|" in following and _RULE.fullmatch(following):
            header = _cells(line)
        elif header and not _RULE.fullmatch(line) and any(cells := _cells(line)):
            row = _under(header, cells, number)[1]
            row.update(headings)
            yield number, row


def json_rows(text: str, titles: bool = False, refuse: Refuse = _stop) -> Iterator[tuple[int, Row]]:
    """An object from each line. With `titles`, lines of plain text before the first are skipped."""
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip(" \t\ufeff")  # files joined with cat keep their byte-order marks
        if not line or (titles and not line.startswith("{")):
            continue
        titles = False
        try:
            yield number, _json_row(line, number)
        except BadInput as error:
            refuse(str(error))


def _json_row(line: str, number: int) -> Row:
    try:
        value = parse_json(line)
    except ValueError as error:
        raise BadInput(f"line {number}: {error}.") from None
    if not isinstance(value, dict):
        raise BadInput(f"line {number}: this is {shown(value)}. Write one JSON object a line.")
    return as_row(value, number)


def as_row(mapping: dict[str, Any], line: int) -> Row:
    if key := getattr(mapping, "key", None):
        raise BadInput(f"line {line}: {shown(key)} is given twice. Keep one.")
    return Row(mapping)


def parse_json(text: str) -> Any:
    too_deep = f"values are nested past the limit of {MAX_DEPTH} levels. Flatten them"
    try:
        value = json.loads(text, object_pairs_hook=mapping_of)
    except RecursionError:
        raise ValueError(too_deep) from None
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        fix = "It seems to be cut off" if cut_off else "Correct the JSON there"
        place = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise ValueError(f"{error.msg} ({place}column {error.colno}). {fix}") from None
    if _deeper_than(value, MAX_DEPTH):
        raise ValueError(too_deep)
    return value


def _deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_deeper_than(item, levels - 1) for item in items)


def _under(header: list[str], cells: list[str], line: int) -> tuple[int, Row]:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        raise BadInput(
            f"line {line}: this row has {len(cells)} cells under {len(header)} columns. Check "
            "that it is whole, and quote any cell that holds the separator."
        )
    return line, Row(zip(header, cells, strict=False))


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().removeprefix("|").removesuffix("|").split("|")]


def _first_line(text: str) -> str:
    return next(_LINE.finditer(text))[1]


def _delimiter(header: str) -> str:
    return max(_DELIMITERS, key=header.count)


def _without_preamble(text: str) -> tuple[int, str]:
    """Lines skipped and the rest. A header has two names or more, unlike a title or `sep=;`."""
    for skipped, line in enumerate(itertools.islice(_LINE.finditer(text), _MOST_TITLE_LINES)):
        if sum(bool(cell.strip(' "')) for cell in line[1].split(_delimiter(line[1]))) > 1:
            return skipped, text[line.start() :]
    return 0, text


def has_semicolons(text: str) -> bool:
    return _delimiter(_first_line(_without_preamble(text)[1])) == ";"
