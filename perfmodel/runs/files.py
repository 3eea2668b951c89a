"""Runs to and from files. A file's format is told from what it holds, not from its name."""

import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from perfmodel.readers.model_choice import NamedModels
from perfmodel.readers.printed import log_text, printed_sources
from perfmodel.readers.source import log_at
from perfmodel.runs import flat
from perfmodel.runs.exchange import run_to_dict
from perfmodel.runs.identity import digest, with_ids
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.importers import importer_for, pco, restated
from perfmodel.runs.logs import import_log, is_of_training
from perfmodel.runs.sources import public_sources, restated_source
from perfmodel.runs.tables import Row, as_row, csv_header, json_rows, parse_json
from perfmodel.runs.trackers import exports, mlflow_server, read_tracked
from perfmodel.spec.errors import BadInput, either
from perfmodel.spec.files import (
    opened,
    read_text_as_saved,
    unreadable,
    with_plain_line_ends,
)
from perfmodel.spec.home import write_whole
from perfmodel.spec.run import Run

MAX_BYTES = 256 << 20
MAX_PARQUET_ROWS = 1_000_000  # Parquet compresses too well for its size to be the limit
EXPORT_SUFFIXES = (".jsonl", ".csv", ".parquet")

_PARQUET_MARK = b"PAR1"
_TABLE_SUFFIXES = (*EXPORT_SUFFIXES, ".ndjson", ".tsv")
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt")
_NO_LOG_SUFFIXES = (*_TABLE_SUFFIXES, ".json", ".md", ".html")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_runs(path: str | os.PathLike[str], state: ImportState | None = None) -> list[Run]:
    """The runs in a file, a folder or `mlflow:EXPERIMENT`. One bad row refuses them all."""
    state = state or ImportState()
    state.file = os.fspath(path)
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        try:
            return _read_file(Path(path), state)
        except BadInput as error:
            if not state.skip_bad:
                raise
            state.skipped.append(str(error))
            return []
    files = _files_in(Path(path), state)
    if not files:
        raise BadInput(
            f"{path}: this folder holds no public source, no training log, and no "
            f"{either(EXPORT_SUFFIXES)} file. Name the files to read."
        )
    return read_all(files, state)


def read_all(paths: Iterable[str | Path], state: ImportState | None = None) -> list[Run]:
    """The runs of several files. One that stands in two of them counts once."""
    runs = (run for path in paths for run in read_runs(path, state))
    return list({digest(run.id, run.job, run.measured): run for run in runs}.values())


def write_runs(runs: Sequence[Run], path: Path) -> None:
    """Save the runs in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    if suffix not in EXPORT_SUFFIXES:
        raise BadInput(
            f"{path}: the name must end in {either(EXPORT_SUFFIXES)}, to say the format."
        )
    if suffix == ".parquet":
        import polars as pl

        buffer = io.BytesIO()
        pl.DataFrame(flat.as_columns(runs), strict=False).write_parquet(buffer)
        content = buffer.getvalue()
    else:
        content = (flat.csv_text(runs) if suffix == ".csv" else jsonl_text(runs)).encode()
    try:
        write_whole(path, content)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written ({error.strerror}). Choose another.") from None


def jsonl_text(runs: Iterable[Run]) -> str:
    return "".join(json.dumps(run_to_dict(run)) + "\n" for run in runs)


def _files_in(folder: Path, state: ImportState) -> list[Path]:
    public = [
        path
        for source in public_sources()
        for file in source.files
        for path in (folder / file.name, folder / source.name / file.name)
        if path.is_file() and (path.parent.resolve().name == source.name)
    ]
    try:
        inside = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise unreadable(folder, error) from None
    if public:
        return public
    tables = [] if state.job else [path for path in inside if path.is_file() and _holds_runs(path)]
    logs = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() not in _LOG_SUFFIXES or is_hidden or not path.is_file():
            continue
        text = log_text(path)
        if printed_sources(text, path) or (not tables and is_of_training(text)):
            logs.append(path)
        elif path not in tables:
            state.warnings[f"{path} was passed over: it shows no run with its config."] += 1
    return tables + logs


def _holds_runs(path: Path) -> bool:
    if path.suffix.lower() in (".txt", ".md", ".html", ".json"):
        return path.name != "SOURCE.json" and bool(importer_for(log_text(path)))
    return path.suffix.lower() in _TABLE_SUFFIXES


def _read_file(path: Path, state: ImportState) -> list[Run]:
    if state.file.startswith(mlflow_server.PREFIX):
        return _from_mlflow(state)
    if state.job or _is_log(path):
        return [import_log(path, state)]
    skipped = len(state.skipped)
    content = _parquet_bytes(path)
    text = "" if content else read_text_as_saved(path, MAX_BYTES)
    models = NamedModels(path)
    try:
        if content:
            runs = _from_parquet(content, str(path), state, models)
        elif source := restated_source(path):
            return with_ids(restated.read(source, with_plain_line_ends(text), state))
        else:
            runs = _from_text(text, state, models)
    except ValueError as error:
        message = str(error).rstrip(".").removeprefix(f"{path}: ")
        raise BadInput(f"{path}: {message}.") from None
    if not runs and len(state.skipped) == skipped:
        raise BadInput(f"{path}: there are no runs in this file. Check that it is the right one.")
    return with_ids(runs)


def _is_log(path: Path) -> bool:
    if path.suffix.lower() in _NO_LOG_SUFFIXES or not log_at(path):
        return False
    text = log_text(path)
    return not importer_for(text) and bool(printed_sources(text, path))


def _from_mlflow(state: ImportState) -> list[Run]:
    if state.job:
        raise BadInput("--job is for logs. Give what a tracker lacks with --gpu, --model or --set.")
    try:
        found = mlflow_server.experiment_runs(state.file.removeprefix(mlflow_server.PREFIX))
        if not found:
            raise BadInput("this experiment has no runs. Check that it is the right one")
        return read_tracked([(run.id, run) for run in found], "run", state, NamedModels())
    except ValueError as error:
        raise BadInput(f"{state.file}: {str(error).rstrip('.')}.".replace("?.", "?")) from None


def _from_text(as_saved: str, state: ImportState, models: NamedModels) -> list[Run]:
    text = with_plain_line_ends(as_saved)
    if not text.strip():
        return []
    is_json = bool(_JSON_START.match(text))
    ours = '"measured"' in text and '"job"' in text if is_json else "measured." in text[:8192]
    if not ours and (importer := importer_for(text)):
        if importer.leaves_out:
            state.warnings[f"{importer.source}: not imported: {importer.leaves_out}."] += 1
        return importer.read(text)
    if is_json:
        return _from_json(text, state, models)
    header = csv_header(text)
    if exports.is_export(header):
        tracked = [(line, exports.tracked_in(row)) for line, row in flat.read_csv(as_saved, state)]
        return read_tracked(tracked, "line", state, models)
    if flat.has_job_columns(header, state):
        return flat.read_rows(header, flat.read_csv(as_saved, state), "line", state, models)
    raise ValueError(
        "this is no format of runs that perfmodel knows. Give JSON lines with `job` and "
        "`measured`, or CSV or Parquet with job fields as columns. For a training log that doesn't "
        "print its config, add --job with its job file"
    )


def _from_json(text: str, state: ImportState, models: NamedModels) -> list[Run]:
    first_line = text.lstrip().partition("\n")[0].rstrip()
    if first_line.startswith("{") and first_line != "{":
        return flat.parse_runs(list(json_rows(text, refuse=state.refuse)), "line", state, models)
    document = parse_json(text)  # one run, or a list of them, spread over many lines
    items = document if isinstance(document, list) else [document]
    rows = (as_row(item if isinstance(item, dict) else {}, 1) for item in items)
    return flat.parse_runs(list(enumerate(rows, 1)), "run", state, models)


def _parquet_bytes(path: Path) -> bytes:
    """The file's content if it is Parquet, else nothing."""
    if not os.path.isfile(path):  # noqa: PTH113 (a pipe can be read only once)
        return b""
    with opened(path) as raw:
        if raw.read(len(_PARQUET_MARK)) != _PARQUET_MARK:
            return b""
        content = _PARQUET_MARK + raw.read(MAX_BYTES)
    if len(content) > MAX_BYTES:
        raise BadInput(f"{path}: the file is over the limit of {MAX_BYTES >> 20} MiB. Split it.")
    return content


def _from_parquet(content: bytes, name: str, state: ImportState, models: NamedModels) -> list[Run]:
    import polars as pl

    from perfmodel.runs import store

    try:
        table = pl.read_parquet(io.BytesIO(content), n_rows=MAX_PARQUET_ROWS + 1)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise ValueError("this Parquet file is cut off or damaged. Get it again") from None
    if len(table) > MAX_PARQUET_ROWS:
        raise ValueError(f"there are more rows than the limit of {MAX_PARQUET_ROWS:,}. Split it")
    if store.is_store(table):
        return store.read(Path(name))  # again, as polars verifies no checksum
    rows = list(enumerate(map(Row, table.iter_rows(named=True)), 1))
    if set(pco.MARKS) <= set(table.columns):
        return pco.runs_of(rows, "row")
    return flat.read_rows(table.columns, rows, "row", state, models)
