import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent
# Files with few tests that take long. Started last, they would leave the other worker idle.
SLOW = (
    "tests/notebooks/",
    "tests/training/test_unseen_runs.py",
    "tests/cli/test_train.py",
    "tests/cli/test_collect",
    "tests/cli/test_run.py",
    "tests/collectors/",
    "tests/trace/",
    "tests/hooks/",
    "tests/launch/",
    "tests/physics/test_time_fit.py",
    "tests/test_wheel.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle BLAS threads spin on the other worker's core


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has a PERFMODEL_HOME of its own."""
    folder = tmp_path / "home"
    monkeypatch.setenv("PERFMODEL_HOME", str(folder))
    monkeypatch.setenv("PERFMODEL_TRACK", "off")  # MLflow takes seconds to start a store
    for name in ("PERFMODEL_CALIBRATION", "PERFMODEL_CHECK", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and configs beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "corpus").is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture
def cli():
    """Run `perfmodel ARGS` in a process of its own."""

    def run(*args, **options):
        command = [sys.executable, "-m", "perfmodel", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run


@pytest.fixture
def main(monkeypatch, capfd):
    """As `cli`, in this process: for tests that run many commands."""
    from perfmodel.cli import main as program

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["perfmodel", *map(str, args)])
        monkeypatch.setattr(program, "gc", mock.Mock())  # its settings suit a process that ends
        capfd.readouterr()
        try:
            program.main()
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
        return subprocess.CompletedProcess(args, status, *capfd.readouterr())

    return run


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW))


def pytest_sessionfinish(session):
    """CI has everything that a test can need, so there a skip is a failure."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("PERFMODEL_NO_SKIPS") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nPERFMODEL_NO_SKIPS is set, and a test was skipped.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
