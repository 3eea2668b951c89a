"""The store's typed columns: a run's fields by dotted name, for pandas or DuckDB to query."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.json as pj
from msgspec import Struct
from msgspec import inspect as types

from perfmodel.spec.fields import FIELDS, PARTS, value_of
from perfmodel.spec.run import DATE, Measured, Run, date_of


class Column(Struct, frozen=True):
    type: pa.DataType
    cell: Callable[[Run], Any]


def as_array(cells: Iterable[Any], kind: pa.DataType) -> pa.ChunkedArray:
    """`pa.array` would import pandas, which is slow, and fails while the interpreter ends."""
    lines = msgspec.json.Encoder().encode_lines({"cell": cell} for cell in cells)
    if not lines:
        return pa.chunked_array([], kind)
    reading = pj.ReadOptions(use_threads=False, block_size=len(lines))
    parsing = pj.ParseOptions(explicit_schema=pa.schema({"cell": kind}))
    return pj.read_json(pa.BufferReader(lines), reading, parsing)["cell"]


_SCALARS = {
    types.BoolType: pa.bool_(),
    types.IntType: pa.int64(),
    types.FloatType: pa.float64(),
    types.StrType: pa.string(),
    types.LiteralType: pa.string(),
}


def _arrow_type(kind: types.Type) -> pa.DataType | None:
    if isinstance(kind, types.UnionType):
        first, *others = (each for each in kind.types if not isinstance(each, types.NoneType))
        return None if others else _arrow_type(first)
    if isinstance(kind, types.VarTupleType):
        item = _arrow_type(kind.item_type)
        return None if item is None else pa.list_(item)
    return _SCALARS.get(type(kind))


def _column(kind: types.Type, cell: Callable[[Run], Any]) -> Column:
    """A field that holds records, or values of several types, is text."""
    plain = _arrow_type(kind)
    if plain is None:
        return Column(pa.string(), lambda run: _as_text(cell(run)))
    return Column(plain, cell)


def _as_text(value: object) -> str | None:
    return value if isinstance(value, str | None) else msgspec.json.encode(value).decode()


def _job_cell(name: str, run: Run) -> Any:
    return value_of(run.job, name)


def _all_columns() -> dict[str, Column]:
    columns = {
        "id": Column(pa.string(), attrgetter("id")),
        "source": Column(pa.string(), attrgetter("source")),
        "outcome": Column(pa.string(), attrgetter("measured.outcome")),
        DATE: Column(pa.timestamp("us", "UTC"), date_of),
        "set_aside": Column(pa.list_(pa.string()), lambda run: list(run.set_aside)),
    }
    for name, field in FIELDS.items():
        if name.rpartition(".")[0] in (*PARTS, "generation"):  # which a job may lack
            columns[name] = _column(field.type, partial(_job_cell, name))
        elif name != "version":
            columns[name] = _column(field.type, attrgetter(f"job.{name}"))
    for each in msgspec.structs.fields(Measured):
        name = f"measured.{each.name}"
        columns[name] = _column(types.type_info(each.type), attrgetter(name))
    return columns


COLUMNS = _all_columns()
