"""Runs from an experiment tracker."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.merge import GPUS, SEQ_LEN
from perfmodel.readers.model_choice import NamedModels
from perfmodel.runs import flat
from perfmodel.runs.column_names import MEMORIES, OUTCOME, SPEEDS, UNFINISHED
from perfmodel.runs.columns import read_columns
from perfmodel.runs.exchange import OWN_KEYS, parse_run
from perfmodel.runs.identity import digest
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.logs.trainer import METRICS
from perfmodel.runs.measured import is_blank
from perfmodel.runs.tables import Row, each_row
from perfmodel.runs.trackers.dumps import dump_format, run_of_dump
from perfmodel.runs.trackers.tracked import Tracked
from perfmodel.spec.fields import SECTIONS
from perfmodel.spec.run import DATE, Measured, Run, as_date

TRACKER = "tracker"  # the key of a run's metadata that says which it came from

_KIND = re.compile(r"^(params|metrics|tags)\.")
_TRACKERS_OWN = re.compile(r"mlflow\.|system/|_(step|runtime|timestamp|wandb)\b")
_VERSION = re.compile(r"(?!fsdp)(\w+?)[_.]version|versions?[./](\w+)", re.IGNORECASE)
_NO_FIGURES = "no speed or memory was logged: a script that raised may count as finished too"
_STATUS = "run status"
# What a framework's settings may leave to a parameter, tag or metric of the user's own.
_BESIDE_A_DUMP = (
    *("hardware.", "model.name", SEQ_LEN, "training.method", "training.lora_rank"),
    *(OUTCOME, *SPEEDS, *MEMORIES),
)


def read_tracked(
    tracked: Sequence[tuple[Any, Tracked]], unit: str, state: ImportState, models: NamedModels
) -> list[Run]:
    """Each comes with its place, such as its line."""
    ended = {place: run for place, run in tracked if not UNFINISHED.fullmatch(run.status)}
    if going := len(tracked) - len(ended):
        state.warnings["A run that has not ended was left out."] += going
    cells = {place: _cells(run, state) for place, run in ended.items()}
    rows = {place: _row(run, cells[place], state) for place, run in ended.items()}
    header = list(dict.fromkeys(column for row in rows.values() for column in row))
    whole = [(place, Row(dict.fromkeys(header) | row)) for place, row in rows.items()]
    told = read_columns(flat.nested_rows(header, whole, unit, state), unit, state)

    def build(place: Any) -> Run:
        run, own = ended[place], runs[place]
        if kind := dump_format(cells[place]):
            built = run_of_dump(kind, cells[place], own, run.machine_gpus, state)
        else:
            built = parse_run(own, models, state)
        if built.measured == Measured(outcome="ok"):
            built = replace(built, set_aside={"outcome": _NO_FIGURES})
        metadata = built.metadata | _metadata(run, cells[place], state)
        return replace(built, id=_id(run), metadata=metadata)

    runs = dict(told)
    return each_row(((place, place) for place in runs), build, unit, state.refuse)


def _cells(run: Tracked, state: ImportState) -> dict[str, str]:
    """Those with a value, by the names that they were logged under where that is no other's."""
    cells: dict[str, str] = {}
    for column, cell in run.cells.items():
        bare = _KIND.sub("", column)
        name = column if column in state.mapped or bare in cells else bare
        if name not in state.mapped and name.lower() in OWN_KEYS:
            name = f"logged {name}"
        if not is_blank(cell) and (name in state.mapped or not _TRACKERS_OWN.match(bare)):
            cells[name] = cell
    return cells


def _row(run: Tracked, cells: dict[str, str], state: ImportState) -> dict[str, str]:
    """The cells that are read as any table's are."""
    is_dump = bool(dump_format(cells))
    row = {
        name: cell
        for name, cell in cells.items()
        if name in state.mapped
        or (_is_beside_a_dump(name, state) if is_dump else not _VERSION.fullmatch(name))
    }
    fields = {flat.field_of(name, state) for name in row}
    if not is_dump and run.machine_gpus and GPUS not in {*fields, *state.missing}:
        row["GPU Count"] = run.machine_gpus
    if OUTCOME not in fields or (run.status.lower() != "finished" and "oom" in row):
        row[_STATUS] = run.status  # a sweep that catches an OOM finishes, and logs its own outcome
    return row


def _is_beside_a_dump(name: str, state: ImportState) -> bool:
    if name == "max_length" or METRICS.fullmatch(name):
        return False
    section, dot, _ = name.partition(".")
    return bool(dot and section in SECTIONS) or flat.field_of(name, state).startswith(
        _BESIDE_A_DUMP
    )


def _metadata(run: Tracked, cells: dict[str, str], state: ImportState) -> dict[str, Any]:
    """A `date` or a `user` that was logged wins over the tracker's, as in a copied history."""
    date = as_date(cells.get(DATE)) or as_date(run.date)
    if run.date and not date:
        state.warnings["Dates that are not ISO 8601, like 2026-11-01, are only kept."] += 1
    versions = {
        (found[1] or found[2]).lower(): cell
        for name, cell in cells.items()
        if (found := _VERSION.fullmatch(name))
    }
    metadata = {
        TRACKER: run.tracker,
        "name": run.name,
        DATE: date.isoformat(timespec="seconds") if date else run.date,
        "user": cells.get("user") or run.user,
        "versions": versions,
    }
    return {key: value for key, value in metadata.items() if value}


def _id(run: Tracked) -> str:
    """Empty if only its content tells the run from others."""
    own = run.id or (run.date and digest(run.name, run.date)[:12])
    return own and f"{run.tracker}-{own}"
