"""The tables that MLflow and Weights & Biases export."""

from collections.abc import Collection

from perfmodel.runs.tables import Row
from perfmodel.runs.trackers.tracked import Tracked

# Each table's tracker, the columns that mark it, and what its own columns hold. None is dropped.
_TABLES: tuple[tuple[str, set[str], dict[str, str | None]], ...] = (
    (  # "Download CSV" in MLflow's pages
        "mlflow",
        {"Run ID", "Start Time"},
        {"Run ID": "id", "Name": "name", "Start Time": "date", "User": "user", "Status": "status"}
        | dict.fromkeys(("Duration", "Source Type", "Source Name")),
    ),
    (  # `mlflow experiments csv`, and `mlflow.search_runs`
        "mlflow",
        {"run_id", "experiment_id"},
        {"run_id": "id", "start_time": "date", "status": "status"}
        | {"tags.mlflow.runName": "name", "tags.mlflow.user": "user"}
        | dict.fromkeys(("experiment_id", "artifact_uri", "end_time")),
    ),
    (  # W&B's table of runs, which has only the columns that were in view
        "wandb",
        {"Name", "Created", "Runtime", "Sweep", "_wandb"},
        {"ID": "id", "Name": "name", "Created": "date", "User": "user", "State": "status"}
        | {"GPU Count": "machine_gpus"}
        | dict.fromkeys(("Runtime", "Updated", "End Time", "_wandb")),
    ),
)


def is_export(header: Collection[str]) -> bool:
    return any(len(marks.intersection(header)) > 1 for _, marks, _ in _TABLES)


def tracked_in(row: Row) -> Tracked:
    tracker, _, own = next(table for table in _TABLES if len(table[1] & row.keys()) > 1)
    facts = {key: row[column] for column, key in own.items() if key and column in row}
    cells = {column: cell for column, cell in row.items() if column and column not in own}
    return Tracked(tracker=tracker, cells=cells, **facts)
