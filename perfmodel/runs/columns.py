"""The columns of a table that are no field's own name: each is read, asked about, or kept aside.

A row here is a run in the exchange form, and such a column is a key beside `job` and `measured`,
or an unknown key in `measured`.
"""

import difflib
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perfmodel.readers.merge import GLOBAL, GPUS, MICRO, NODES
from perfmodel.runs.column_names import (
    MEMORIES,
    OUTCOME,
    OWN_NAMES,
    SPEEDS,
    WHOLE_JOB,
    Meaning,
    Topic,
    meaning_of,
    own_field,
    spelled,
    topic_of,
)
from perfmodel.runs.exchange import OWN_KEYS, RUN_VERSION
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.measured import MEASURED_KEYS, is_blank, measurement
from perfmodel.spec.errors import BadInput, either, nearest, shown
from perfmodel.spec.fields import FIELDS, coerce, flatten
from perfmodel.spec.run import DATE, as_date
from perfmodel.spec.values import as_float

Placed = Sequence[tuple[Any, dict[str, Any]]]  # runs, each after its line

METADATA = "metadata"
_FIELDS = (*FIELDS, *(f"measured.{key}" for key in MEASURED_KEYS))
_PLAIN_BATCH = re.compile("(train_)?(batch(_?size)?|bsz?)")
_SAYS_OOM = re.compile(r"\boom\b|out[ _]?of[ _]?memory", re.IGNORECASE)
_MUST_AGREE = re.compile(r"hardware\.(gpus|nodes)|parallel\..*|.*(_batch|_accum|_gib|outcome)")
_MISSPELT = 0.85  # how like a field's name a column's must be to count as a slip
_AGREE = 0.01
_MOST_LISTED = 20


class _Row:
    """A run's fields by dotted name, and its other cells by column."""

    def __init__(self, place: str, run: dict[str, Any]) -> None:
        self.place, self.run = place, run
        self.fields: dict[str, Any] = {}
        self.problem: str | None = None  # why it is skipped
        self.by_columns: set[str] = set()  # the fields that were given under other names
        self.others = {key: cell for key, cell in run.items() if key not in OWN_KEYS}
        with suppress(ValueError, AttributeError, KeyError):  # told of when the run is parsed
            self.fields |= flatten(run["job"])
            for key, cell in run["measured"].items():
                is_known = str(key).strip().lower() in MEASURED_KEYS
                name = f"measured.{str(key).strip().lower() if is_known else key}"
                (self.fields if is_known else self.others)[name] = cell
        self.fields = {name: cell for name, cell in self.fields.items() if not is_blank(cell)}

    @property
    def ran(self) -> bool:
        return _agree(OUTCOME, self.fields.get(OUTCOME, "ok"), "ok")

    def lacks(self, topic: Topic) -> bool:
        if topic.groups[0] in (SPEEDS, MEMORIES) and not self.ran:
            return False
        return not all(self.fields.keys() & group for group in topic.groups)

    def put(self, field: str, value: Any) -> None:
        self.fields[field] = value
        part = "measured" if field.startswith("measured.") else "job"
        if isinstance(self.run.get(part), dict):
            self.run[part][field.removeprefix("measured.")] = value

    def fill(self, field: str, value: Any) -> bool:
        """Whether the field was missing. A model that has a shape needs no name."""
        has_shape = field == "model.name" and "model.hidden" in self.fields
        is_missing = field not in self.fields and not has_shape
        if is_missing:
            self.put(field, value)
        return is_missing

    def drop(self, column: str) -> None:
        if self.run.pop(column, None) is None:
            self.run["measured"].pop(column.removeprefix("measured."), None)


def meaning_for(column: str, word: str) -> Meaning | None:
    """What `--map COLUMN=WORD` says of a column. None keeps it as metadata."""
    if word.lower() == METADATA:
        return None
    field = own_field(word)
    meaning = meaning_of(word) or (Meaning(field) if field and field in _FIELDS else None)
    if meaning is None:
        close = nearest(word, [field.rpartition(".")[2] for field in _FIELDS])
        hint = f"Did you mean {either(close)}? " if close else ""
        raise BadInput(
            f"--map {shown(column)}: {shown(word)} is no field of a job or a run. {hint}"
            f"To keep the column unread, write {METADATA}."
        )
    return replace(meaning, remark=None)


class _Column(Struct):
    name: str
    rows: list[_Row]  # those that have a value in it
    meaning: Meaning | None
    is_chosen: bool  # by --map
    is_read: bool = False
    question: str | None = None


def read_columns(runs: Placed, unit: str, state: ImportState) -> Placed:
    """Move what is understood to its field, in place. Raises with every question that is left.

    Returns the runs that are not skipped.
    """
    rows = [_Row(f"{unit} {line}", run) for line, run in runs]
    columns = _columns_of(rows, state)
    for column in sorted(columns, key=lambda column: not column.is_chosen):
        if column.meaning and not column.meaning.times:
            _read(column, column.meaning, state.skip_bad)
    for column in columns:
        if column.is_read and column.meaning and column.meaning.otherwise:
            for row in column.rows:
                row.fill(column.meaning.field, column.meaning.otherwise)
    for row in rows:
        state.filled.update(name for name, value in state.missing.items() if row.fill(name, value))
    # These can be read only once the counts are: GPUs from nodes, and then the rest from GPUs.
    for count in (NODES, GPUS):
        for column in columns:
            if column.meaning and column.meaning.times == count:
                _read(column, column.meaning, state.skip_bad)
    for column in columns:
        if not column.is_chosen and _is_micro_batch(column):
            column.meaning = Meaning(MICRO, remark="is taken as the batch of one GPU")
            _read(column, column.meaning, state.skip_bad)
    _report(columns, state)
    for row in rows:
        if row.problem:
            state.refuse(f"{row.place}: {row.problem}.")
    return [run for run, row in zip(runs, rows, strict=True) if not row.problem]


def _columns_of(rows: list[_Row], state: ImportState) -> list[_Column]:
    for row in rows:
        is_export = str(row.run.get("version")) == str(RUN_VERSION) and WHOLE_JOB in row.fields
        if is_export:  # its metadata is just that
            row.others = {key: cell for key, cell in row.others.items() if key in state.mapped}
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row.others):
        state.columns.add(name)
        word = state.mapped.get(name)
        meaning = meaning_for(name, word) if word else meaning_of(name.removeprefix("measured."))
        filled = [row for row in rows if not is_blank(row.others.get(name))]
        columns.append(_Column(name, filled, meaning, is_chosen=bool(word)))
    return columns


def _holds_dates(column: _Column) -> bool:
    """They stay in the metadata, where a calibration reads them."""
    return column.name == DATE and all(as_date(row.others[DATE]) for row in column.rows)


def _report(columns: list[_Column], state: ImportState) -> None:
    unread = [column for column in columns if not (column.is_read or column.is_chosen)]
    unread = [column for column in unread if not _holds_dates(column)]
    for column in unread:
        if not column.meaning:  # one that has a meaning repeats a field that is given
            column.question = next(_questions(column), None)
    if asked := [f"  {shown(each.name)} {each.question}" for each in columns if each.question]:
        start = "some columns may change what these runs mean, so nothing was read:"
        fix = (
            "Say what each holds with `runs import --map COLUMN=FIELD`, or keep it unread with "
            f"--map COLUMN={METADATA}"
        )
        raise BadInput("\n".join([start, *asked, fix]))
    for column in columns:
        if column.is_read and column.meaning and column.meaning.remark:
            state.warnings[f"The column {shown(column.name)} {column.meaning.remark}."] += 1
    if unread:
        more = f" and {len(unread) - _MOST_LISTED} more" if len(unread) > _MOST_LISTED else ""
        listed = ", ".join(column.name[:60] for column in unread[:_MOST_LISTED])
        state.warnings[f"These columns are kept as metadata, unread: {listed}{more}."] += 1


def _read(column: _Column, meaning: Meaning, skip_bad: bool) -> None:
    """A column that only repeats a field stays metadata, so that the runs keep their identity."""
    field = meaning.field
    alike = SPEEDS if field in SPEEDS else [field]
    repeats = not column.is_chosen and all(row.fields.keys() & alike for row in column.rows)
    is_a_rival = field not in SPEEDS and any(field in row.by_columns for row in column.rows)
    if repeats and not (is_a_rival or _MUST_AGREE.fullmatch(field)):
        return
    values: dict[_Row, Any] = {}
    problems: dict[_Row, str] = {}
    for row in column.rows:
        cell, stated = row.others[column.name], row.fields.get(field)
        try:
            value = _value(meaning, cell, row)
        except ValueError as error:
            if repeats and not problems:  # it is about something else
                return
            problems[row] = (
                f"looks like {field}, but {row.place} has {shown(cell)} ({error}). "
                "Correct or remove that row, if the rest are right"
            )
            continue
        if None in (value, stated) or _agree(field, stated, value):
            values[row] = value
        else:
            problems[row] = f"gives {field} {shown(value)}, but {row.place} says {shown(stated)}"
    if problems and not (skip_bad and values):
        column.question = next(iter(problems.values()))
        return
    for row, problem in problems.items():
        row.problem = f"{shown(column.name)} {problem.replace(row.place, 'this row')}"
    news = [
        (row, value)
        for row, value in values.items()
        if value is not None and (field not in row.fields or _names_the_cause(value, row))
    ]
    if repeats and not news:
        return
    for row, value in news:
        row.put(field, value)
        row.by_columns.add(field)
    for row in column.rows:
        row.drop(column.name)
    column.is_read = True


def _names_the_cause(value: Any, row: _Row) -> bool:
    return bool(value == "oom") and not _SAYS_OOM.search(str(row.fields[OUTCOME]))


def _value(meaning: Meaning, cell: Any, row: _Row) -> Any:
    value = meaning.convert(cell)
    if value is not None and meaning.times:
        if meaning.times not in row.fields:
            raise ValueError(f"that needs {meaning.times} too: add a column, or give it as a flag")
        value = as_float(value) * as_float(row.fields[meaning.times])
    if value is None or (meaning.field in (*SPEEDS, *MEMORIES) and as_float(value) == 0):
        return None  # how tables say that a run measured nothing
    return _checked(meaning.field, value)


def _checked(field: str, value: Any) -> Any:
    if field.startswith("measured."):
        return measurement(field.removeprefix("measured."), value)
    try:
        return coerce(field, value)
    except ValueError as error:
        raise ValueError(str(error).rpartition(": ")[2].rstrip(".")) from None


def _agree(field: str, first: Any, second: Any) -> bool:
    try:
        first = _checked(field, first)
    except ValueError:
        return True  # told of when the run is parsed
    if isinstance(first, float):
        return math.isclose(first, second, rel_tol=_AGREE)
    return bool(first == second) or {first, second} == {"oom", "failed"}  # one names the cause


def _is_micro_batch(column: _Column) -> bool:
    """A plain `batch_size` is one GPU's where it cannot be the whole job's."""

    def cannot_be_global(row: _Row) -> bool:
        size = as_float(row.others[column.name])
        if GLOBAL in row.fields:
            return size < as_float(row.fields[GLOBAL])
        splits = (as_float(row.fields.get(f"parallel.{key}", 1)) for key in ("tp", "pp", "cp"))
        replicas = as_float(row.fields.get(GPUS, 1)) / math.prod(splits)
        return bool(size % as_float(row.fields.get("parallel.dp", replicas)))

    is_plain = _PLAIN_BATCH.fullmatch(spelled(column.name))
    if not is_plain or any(MICRO in row.fields for row in column.rows):
        return False
    try:
        return any(map(cannot_be_global, column.rows))
    except (ValueError, ZeroDivisionError):
        return False


def _questions(column: _Column) -> Iterator[str]:
    """Why a column that was not read may matter."""
    name, rows = column.name.removeprefix("measured.").lower()[:100], column.rows
    if topic := topic_of(column.name.removeprefix("measured.")):
        if any(row.lacks(topic) for row in rows):
            yield f"may hold {topic.what}: {topic.offer}"
    elif rows:
        absent = [key for key, field in OWN_NAMES.items() if field not in rows[0].fields]
        close = difflib.get_close_matches(name, absent, n=1, cutoff=_MISSPELT)
        yield from (f"is no field. Did you mean {key}?" for key in close if key != name)
    for row in rows:
        if row.ran and _SAYS_OOM.search(str(row.others[column.name])):
            yield f"holds {shown(row.others[column.name])}, and may be the outcome"
