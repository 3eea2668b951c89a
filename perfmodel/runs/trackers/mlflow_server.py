"""The runs of an experiment, from the MLflow store that the user names."""

import logging
import os
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import unquote

from perfmodel.runs.column_names import MEMORIES, SPEEDS, meaning_of
from perfmodel.runs.trackers.tracked import Tracked
from perfmodel.spec.errors import BadInput, either, nearest, shown

PREFIX = "mlflow:"
_URI = "MLFLOW_TRACKING_URI"
_LOCAL = re.compile(r"(sqlite:///|file:(//)?|(?=[./~]))(?P<path>[^?]+).*")


def experiment_runs(name: str) -> list[Tracked]:
    """Oldest first. `name` may be the experiment's id."""
    uri = os.environ.get(_URI)
    if not uri:
        raise BadInput(f"set {_URI} to the server or the database, like sqlite:///mlflow.db")
    local = _LOCAL.fullmatch(unquote(uri))
    if local and not Path(local["path"]).expanduser().exists():  # MLflow would make one
        raise BadInput(f"{_URI} names {local['path']}, and there is no such file. Check the path")
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # old histories are in mlruns/
    try:
        client = quiet_mlflow().MlflowClient(uri)
        return [_tracked(client, run) for run in _runs(client, name)]
    except ImportError as error:
        raise BadInput(f"{error}. MLflow comes with perfmodel's `train` extra") from None
    except BadInput:
        raise
    except Exception as error:  # each kind of store has its own
        reason = str(error).partition("\n")[0][:300].rstrip(".")
        raise BadInput(f"MLflow cannot read it ({reason}). Check {_URI}") from None


def quiet_mlflow() -> Any:
    """The module, with no telemetry, no chatter and no minutes of retries."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read at import
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow


def _runs(client: Any, name: str) -> Iterator[Any]:
    experiment = client.get_experiment_by_name(name)
    if experiment is None and not name.isdecimal():
        close = nearest(name, [other.name for other in client.search_experiments()])
        hint = f"Did you mean {either(map(shown, close))}" if close else f"Check it, and {_URI}"
        raise BadInput(f"no experiment has this name. {hint}{'?' * bool(close)}")
    ids, token = [experiment.experiment_id if experiment else name], None
    while True:
        page = client.search_runs(ids, order_by=["start_time ASC"], page_token=token)
        yield from page
        if not (token := page.token):
            return


def _tracked(client: Any, run: Any) -> Tracked:
    info, data = run.info, run.data
    metrics = {key: _summary(client, run, key) for key in data.metrics}
    kinds = {"params": data.params, "metrics": metrics, "tags": data.tags}
    return Tracked(
        tracker="mlflow",
        id=info.run_id,
        name=info.run_name or "",
        date=datetime.fromtimestamp(info.start_time / 1000, timezone.utc).isoformat(),
        user=data.tags.get("mlflow.user") or info.user_id or "",
        status=info.status,
        cells={
            f"{kind}.{key}": str(value)
            for kind, values in kinds.items()
            for key, value in values.items()
        },
    )


def _summary(client: Any, run: Any, key: str) -> float:
    """The highest of a memory, the median of a speed after warm-up, and the last of the rest."""
    meaning = meaning_of(key)
    field = meaning.field if meaning else None
    if key != "eval_runtime" and field not in (*MEMORIES, *SPEEDS):
        return float(run.data.metrics[key])
    history = client.get_metric_history(run.info.run_id, key)
    values: list[float] = [metric.value for metric in sorted(history, key=lambda at: at.step)]
    if field in SPEEDS:
        return median(values[1:] or values)
    return max(values) if field else sum(values)
