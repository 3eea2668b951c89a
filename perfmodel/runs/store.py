"""The user's runs: one Parquet file, replaced whole under a lock.

A run is held as JSON text, which is never written again, and the typed columns are made from that.
So a job's new fields need no migration, and an older perfmodel loses none of them.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import pyarrow as pa

from perfmodel.runs import sealed_parquet
from perfmodel.runs.exchange import plain_data
from perfmodel.runs.identity import run_key
from perfmodel.runs.store_columns import COLUMNS, as_array
from perfmodel.spec.errors import BadInput
from perfmodel.spec.home import home, lock_at, unreadable, unwritable, write_whole
from perfmodel.spec.job import JOB_VERSION
from perfmodel.spec.run import Run

if TYPE_CHECKING:
    import polars as pl

STORE_VERSION = 2  # the first had no typed columns and no checksums

_VERSION, _KEY, _RUN = "store_version", "key", "run"
_FIRST_COLUMNS = [_VERSION, _KEY, "id", "source", "outcome", _RUN]  # all that version 1 had
_DECODER = msgspec.json.Decoder(Run)


def location(folder: Path | None = None) -> Path:
    """The store in a home `folder`, by default the user's."""
    return (folder or home()) / "runs" / "runs.parquet"


def add(runs: Iterable[Run], folder: Path | None = None) -> int:
    """Store the runs that are new, all or none, and say how many they were.

    A run is known by its id, job and measurements together: a repeat differs in one of them.
    """
    texts = {run_key(run): text for run, text in map(_as_stored, runs)}
    if not texts:
        return 0
    path = location(folder)

    def with_new(stored: pa.Table) -> pa.Table:
        known = set(stored[_KEY].to_pylist())
        new = _table({key: text for key, text in texts.items() if key not in known})
        return pa.concat_tables([stored, _up_to_date(new, path)], promote_options="default")

    return _change(path, with_new)


def remove(ids: Iterable[str]) -> int:
    """Delete the runs that have these ids, and say how many they were."""
    unwanted = set(ids)

    def without(stored: pa.Table) -> pa.Table:
        kept = [name not in unwanted for name in stored["id"].to_pylist()]
        return stored.filter(as_array(kept, pa.bool_()))

    return -_change(location(), without)


def load() -> list[Run]:
    """Every stored run, oldest first."""
    return read(location())


def read(path: Path) -> list[Run]:
    """The runs of any store, such as a copy of another's."""
    return _runs(_read(path, _FIRST_COLUMNS)[_RUN].to_pylist(), path)


def is_store(table: "pl.DataFrame") -> bool:
    return {_VERSION, _RUN} <= set(table.columns)


def _change(path: Path, changed: Callable[[pa.Table], pa.Table]) -> int:
    """Add or drop rows while no other process does, and say by how many the store grew."""
    try:
        with lock_at(path.with_suffix(".lock")):
            before = _up_to_date(_read(path), path)
            after = changed(before)
            if len(after) != len(before):
                _write(path, after)
    except OSError as error:
        raise unwritable(path, error, "The runs stored before are safe. ") from None
    return len(after) - len(before)


def _as_stored(run: Run) -> tuple[Run, str]:
    text = msgspec.json.encode(msgspec.structs.replace(run, metadata=plain_data(run.metadata)))
    try:
        return _DECODER.decode(text), text.decode()
    except msgspec.DecodeError as error:  # one row that can't be read back would spoil the store
        raise BadInput(f"run {run.id} cannot be stored: {error}.") from None


def _runs(texts: list[str], path: Path) -> list[Run]:
    try:
        runs = [_DECODER.decode(text) for text in texts]
    except msgspec.DecodeError as error:
        raise BadInput(
            f"{path}: a run cannot be read ({error}). If a newer perfmodel stored it, upgrade."
        ) from None
    if any(run.job.version > JOB_VERSION for run in runs):
        raise BadInput(f"{path}: a newer perfmodel stored some of these runs. Upgrade perfmodel.")
    return runs


def _table(texts: dict[str, str]) -> pa.Table:
    """Of runs as JSON, by their keys."""
    return pa.table(
        {
            _VERSION: as_array([STORE_VERSION] * len(texts), pa.int32()),
            _KEY: as_array(texts, pa.string()),
            _RUN: as_array(texts.values(), pa.string()),
        }
    )


def _up_to_date(table: pa.Table, path: Path) -> pa.Table:
    """With every typed column. Those that only a later perfmodel knows stay as they are."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    lacking = {
        name: column
        for name, column in COLUMNS.items()
        if name not in columns or columns[name].type != column.type
    }
    runs = _runs(table[_RUN].to_pylist(), path) if lacking else []
    for name, column in lacking.items():
        columns[name] = as_array(map(column.cell, runs), column.type)
    return pa.table(columns)


def _read(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return _table({})
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        table = sealed_parquet.decode(content, columns)
        version = max(table[_VERSION].to_pylist(), default=STORE_VERSION)
        if version == STORE_VERSION and sealed_parquet.is_sealed(content):
            return table
        if version <= STORE_VERSION:
            return _from_version_1(table)
    except (ValueError, KeyError, TypeError, msgspec.DecodeError):
        raise BadInput(
            f"{path}: the store of runs is damaged, or another program has changed it. It was left "
            "as it is. Restore it from a copy, or move it away to start an empty one."
        ) from None
    raise BadInput(
        f"{path}: this store has version {version}, and this perfmodel reads version "
        f"{STORE_VERSION}. Upgrade perfmodel."
    )


def _from_version_1(table: pa.Table) -> pa.Table:
    """Raises ValueError unless each run agrees with its key and its other columns."""
    texts = {}
    for row in table.select(_FIRST_COLUMNS).to_pylist():
        run = _DECODER.decode(row[_RUN])
        if [*row.values()][:-1] != [1, run_key(run), run.id, run.source, run.measured.outcome]:
            raise ValueError("a run has changed since it was stored")
        texts[row[_KEY]] = row[_RUN]
    return _table(texts)


def _write(path: Path, table: pa.Table) -> None:
    for leftover in path.parent.glob(".partial-*"):  # of a writer that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    write_whole(path, sealed_parquet.encode(table), shared=True)
    if os.name == "posix":  # the new name outlasts a power cut only once its folder is flushed
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
