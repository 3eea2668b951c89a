"""Runs as rows of a table, with job fields and measurements as columns."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from perfmodel.readers.model_choice import NamedModels
from perfmodel.runs.column_names import Meaning, meaning_of, own_field
from perfmodel.runs.columns import Placed, meaning_for, read_columns
from perfmodel.runs.exchange import OWN_KEYS, parse_run, run_to_dict
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.measured import MEASURED_KEYS
from perfmodel.runs.tables import Row, csv_header, csv_rows, each_row, has_semicolons, parse_json
from perfmodel.spec.errors import BadInput, shown
from perfmodel.spec.fields import FIELDS, flatten
from perfmodel.spec.run import Run

Place = tuple[str, str]  # the part of a run ("" for its top), and the key in it
Rows = Sequence[tuple[Any, Row]]  # each after its line

_HELD_AS_JSON = ("job", "measured", "assumed", "set_aside", "metadata")
# Our names for a kind of loss and for whose memory it is, and everyone's for two other things.
_OTHERS_IF_NUMBERS = ("loss", "rank")
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_NUMBER = re.compile(r"[\d.,]*[1-9][\d.,e+-]*")
_GROUP_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")


def has_job_columns(columns: Iterable[str], state: ImportState) -> bool:
    return any(name == "job" or field_of(name, state) in FIELDS for name in columns)


def read_csv(text: str, state: ImportState) -> Rows:
    rows = list(csv_rows(text, state.refuse))
    for _, row in rows:
        for name, cell in row.items():
            if cell.startswith("'") and _FORMULA.match(cell):
                row[name] = cell[1:]
    if has_semicolons(text):
        figures = [
            name for name in csv_header(text) if field_of(name, state).startswith("measured.")
        ]
        _read_decimal_commas(rows, figures)
    return rows


def read_rows(
    columns: Sequence[str], rows: Rows, unit: str, state: ImportState, models: NamedModels
) -> list[Run]:
    return parse_runs(nested_rows(columns, rows, unit, state), unit, state, models)


def nested_rows(columns: Sequence[str], rows: Rows, unit: str, state: ImportState) -> Placed:
    """The rows in the exchange form."""
    places = {name: _place(name, rows, state) for name in columns if name}
    _refuse_twins(places)
    lined = ((line, (line, row)) for line, row in rows)
    return each_row(lined, lambda at: (at[0], _nested(at[1], places)), unit, state.refuse)


def parse_runs(rows: Placed, unit: str, state: ImportState, models: NamedModels) -> list[Run]:
    """Runs in the exchange form, each with its line."""
    rows = read_columns(rows, unit, state)
    return each_row(rows, lambda run: parse_run(run, models, state), unit, state.refuse)


def as_columns(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """A column for every field that some run sets. Lists and mappings are held as JSON."""
    rows = [_flat(run) for run in runs]
    used = {name for row in rows for name in row}
    job = [name for name in FIELDS if name != "version"]
    measured = [f"measured.{key}" for key in MEASURED_KEYS]
    order = ["id", "source", *job, *measured, "assumed", "set_aside", "metadata", "version"]
    always = ("id", "model.name", "measured.outcome")
    return {name: [row.get(name) for row in rows] for name in order if name in {*used, *always}}


def csv_text(runs: Sequence[Run]) -> str:
    columns = as_columns(runs)
    return "".join(map(_csv_line, [columns, *zip(*columns.values(), strict=True)]))


def _csv_line(cells: Iterable[Any]) -> str:
    """The writer quotes only the line ends that it uses itself, so it is given both."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(
        f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells
    )
    return line.getvalue().removesuffix("\r\n") + "\n"


def _flat(run: Run) -> dict[str, Any]:
    plain = run_to_dict(run)
    row = flatten(plain["job"]) | {f"measured.{k}": v for k, v in plain["measured"].items()}
    row |= {key: plain[key] for key in ("id", "source", "version")}
    notes = {"assumed": run.assumed, "set_aside": run.set_aside, "metadata": run.metadata}
    row |= {key: value for key, value in notes.items() if value}
    return {
        name: json.dumps(value) if isinstance(value, list | tuple | dict) else value
        for name, value in row.items()
    }


def field_of(column: str, state: ImportState) -> str:
    """The field that a column is likely to hold, or nothing."""
    if column in state.mapped:
        meaning = meaning_for(column, state.mapped[column])
    else:
        meaning = Meaning(field) if (field := own_field(column)) else meaning_of(column)
    return meaning.field if meaning else ""


def _place(column: str, rows: Rows, state: ImportState) -> Place:
    """A column that is no field's own name stays at the top, for `read_columns`."""
    name, field = column.strip().lower(), own_field(column)
    if name in _OTHERS_IF_NUMBERS and any(_NUMBER.fullmatch(str(row[column])) for _, row in rows):
        field = None
    if field is None or column in state.mapped:
        return "", name if name in OWN_KEYS and column not in state.mapped else column
    part, _, key = field.partition(".")
    return (part, key) if part == "measured" else ("job", field)


def _refuse_twins(places: Mapping[str, Place]) -> None:
    first: dict[Place, str] = {}
    for column, place in places.items():
        if first.setdefault(place, column) != column:
            raise BadInput(
                f"the columns {shown(first[place])} and {shown(column)} mean the same. Keep one."
            )


def _nested(row: Row, places: Mapping[str, Place]) -> dict[str, Any]:
    top: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {"": top, "job": {}, "measured": {}}
    for column, (part, key) in places.items():
        value = row[column]
        if value is None or value == "" or value != value:  # NaN is how pandas writes a blank
            continue
        holds_json = part == "job" or (not part and key in _HELD_AS_JSON)
        if holds_json and isinstance(value, str) and value.startswith(('["', "[]", "[{", '{"')):
            value = parse_json(value)
        if (part, key) == ("job", "model.name") and isinstance(value, Mapping):
            key = "model"
        parts[part][key] = value
    for part in ("job", "measured"):
        whole = top.get(part)
        top[part] = {**whole, **parts[part]} if isinstance(whole, Mapping) else parts[part]
    return top


def _read_decimal_commas(rows: list[tuple[int, Row]], columns: list[str]) -> None:
    """Spreadsheets part cells with semicolons where the comma is the decimal mark."""
    cells = [
        (line, row, name)
        for line, row in rows
        for name in columns
        if _DECIMAL_COMMA.fullmatch(row[name])
    ]
    if cells and all(_GROUP_OR_DECIMALS.fullmatch(row[name]) for _, row, name in cells):
        line, row, name = cells[0]
        raise BadInput(
            f"line {line}: {name} is {shown(row[name])}, which may mean "
            f"{row[name].replace(',', '')} or {row[name].replace(',', '.')}. Write one of those."
        )
    for _, row, name in cells:
        row[name] = row[name].replace(",", ".")
