"""A check that takes seconds gets deleted from the script, so an answer imports nothing heavy."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from perfmodel import predict_many
from perfmodel.predictor.calibration import calibration_file
from perfmodel.predictor.calibration.fit import calibrate
from perfmodel.predictor.predictor import default_bundle
from perfmodel.spec.run import Measured, Run

JOB = Path(__file__).parent.parent / "examples" / "llama-8b.yaml"
HEAVY = {
    *("sklearn", "scipy", "pandas", "polars", "pyarrow", "huggingface_hub", "lightgbm"),
    *("torch", "transformers", "mlflow", "optuna", "matplotlib", "pydantic", "typer"),
}
CALLS = {
    "predict": ["-m", "perfmodel", "predict", JOB],
    "check": ["-m", "perfmodel", "check", JOB, "--model", "gpt2"],
    "plan": ["-m", "perfmodel", "plan", JOB],
    "in a script": ["-c", "import perfmodel as p; p.check(model='gpt2', gpu='H100', seq_len=64)"],
}


@pytest.fixture(scope="module")
def calibration():
    """Of more jobs than are left out one at a time."""
    jobs = [
        {"model": "gpt2", "hardware": {"gpu": "H100"}, "training": {"seq_len": 16 * size}}
        for size in range(1, 51)
    ]
    runs = []
    for answer in predict_many(jobs):
        measured = Measured(outcome="ok", step_time_s=2 * answer.throughput.step_time_s.value)
        runs.append(Run(id=str(len(runs)), job=answer.job, measured=measured))
    fitted, _ = calibrate(default_bundle(), runs)
    assert fitted.locals
    return json.loads(calibration_file.encode(fitted, default_bundle(), runs))


@pytest.mark.parametrize("state", ["none", "current", "stale"])
@pytest.mark.parametrize("call", CALLS)
def test_an_answer_imports_nothing_heavy_whatever_the_calibration(calibration, call, state):
    if state != "none":
        content = calibration | ({"bundle": "another"} if state == "stale" else {})
        calibration_file.install(json.dumps(content).encode())
    command = [sys.executable, "-X", "importtime", *CALLS[call]]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("| ")[2].strip().split(".")[0] for line in report.splitlines()}
    assert ("is stale" in report) == (state == "stale")
    assert "numpy" in imported
    assert not imported & HEAVY
