"""A record in MLflow of each training, tuning trial, evaluation and calibration."""

import importlib.util
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from perfmodel.predictor.calibration.fit import Report
from perfmodel.runs.trackers.mlflow_server import quiet_mlflow
from perfmodel.spec.home import home

EXPERIMENT = "perfmodel"


def track(
    kind: str, parameters: Mapping[str, Any], metrics: Mapping[str, Any], files: Path | None = None
) -> str | None:
    """Record one finished piece of work. MLflow groups metrics by the slashes that nesting gives.

    Returns what went wrong, if anything did: the work itself must not be lost over its record.
    """
    if os.environ.get("PERFMODEL_TRACK", "").strip().lower() == "off":
        return None
    try:
        mlflow = quiet_mlflow()
    except ImportError:
        return "Not recorded: MLflow comes with perfmodel's `train` extra."
    try:
        _record(mlflow, kind, parameters, dict(_numbers(metrics, "")), files)
    except Exception as error:
        return f"Not recorded in MLflow: {str(error).partition(chr(10))[0][:300]}"
    return None


def track_calibration(
    parameters: Mapping[str, Any], reports: Sequence[Report], content: bytes
) -> str | None:
    """As `track`, but silent without MLflow, which calibrating doesn't need."""
    if importlib.util.find_spec("mlflow") is None:
        return None
    metrics: dict[str, dict[str, float]] = {}
    for report in reports:
        own = metrics[report.name] = {"runs": report.runs}
        changes = {"speed error": report.speed, "memory error": report.memory}
        for name, change in (changes | {"wrong verdicts": report.edge}).items():
            if change:
                own |= {f"{name} before": change.before, f"{name} after": change.after}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "calibration.json").write_bytes(content)
        return track("calibrate", parameters, metrics, Path(folder))


def _record(
    mlflow: Any,
    kind: str,
    parameters: Mapping[str, Any],
    metrics: Mapping[str, float],
    files: Path | None,
) -> None:
    uri, artifacts = os.environ.get("MLFLOW_TRACKING_URI"), None
    if not uri or uri.startswith("sqlite:"):  # MLflow would put them in the working folder
        folder = home().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        uri = uri or f"sqlite:///{folder / 'mlflow.db'}"
        artifacts = (folder / "mlflow-artifacts").as_uri()
    client = mlflow.MlflowClient(uri)
    known = client.get_experiment_by_name(EXPERIMENT)
    experiment = known.experiment_id if known else client.create_experiment(EXPERIMENT, artifacts)
    run = client.create_run(experiment, run_name=kind, tags={"kind": kind}).info.run_id
    now = int(time.time() * 1000)
    client.log_batch(
        run,
        metrics=[mlflow.entities.Metric(name, value, now, 0) for name, value in metrics.items()],
        params=[mlflow.entities.Param(name, str(value)) for name, value in parameters.items()],
    )
    if files:
        client.log_artifacts(run, str(files), "bundle" if kind == "train" else None)
    client.set_terminated(run)


def _numbers(value: object, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            part = " ".join(re.findall(r"[\w-]+", str(key), flags=re.ASCII))[:80] or "unnamed"
            yield from _numbers(item, f"{name}/{part}" if name else part)
    elif isinstance(value, int | float):
        yield name, float(value)
