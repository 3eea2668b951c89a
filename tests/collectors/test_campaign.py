import fcntl
import json
import shutil
import subprocess
import sys

import pytest
from perfmodel_collectors.order import read_order

from perfmodel.launch.orders import write_orders
from perfmodel.launch.support import worker_folder
from perfmodel.runs.files import read_runs
from tests.collectors.jobs import LLAMA, tiny

# Stands for a machine that has only torch.
BARE = """import sys
for name in ("perfmodel", "transformers", "peft", "msgspec", "numpy"):
    sys.modules[name] = None
"""


@pytest.fixture
def work(tmp_path):
    """Runs a copy of the worker's folder on orders.jsonl."""
    shutil.copytree(worker_folder(), tmp_path / "perfmodel_collectors")
    (tmp_path / "sitecustomize.py").write_text(BARE)

    def run(*more):
        command = [sys.executable, "perfmodel_collectors", "orders.jsonl", "--out", "runs.jsonl"]
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "check": False}
        return subprocess.run([*command, *more], env={"PYTHONPATH": str(tmp_path)}, **options)

    return run


def finished(tmp_path, outcome="ok"):
    """Write one order, and a run of it."""
    write_orders([tiny()], tmp_path / "orders.jsonl")
    order = json.loads((tmp_path / "orders.jsonl").read_text())
    line = json.dumps({"order": order["id"], "measured": {"outcome": outcome}}) + "\n"
    (tmp_path / "runs.jsonl").write_text(line)
    return order, line


def test_a_copied_folder_runs_the_orders_and_the_runs_come_home(work, tmp_path):
    too_big = tiny(model={**LLAMA, "vocab": 64000}, seq_len=1024, hardware={"memory_gib": 0.1})
    jobs = [tiny(), too_big, tiny(), tiny("transformers")]
    write_orders(jobs, tmp_path / "orders.jsonl", [{"part": "first"}])
    result = work()
    assert result.returncode == 2
    assert "refused: framework is transformers" in result.stderr
    runs = read_runs(tmp_path / "runs.jsonl")
    assert [run.job for run in runs] == jobs[:3]
    assert [run.measured.outcome for run in runs] == ["ok", "oom", "ok"]
    assert [run.metadata["earlier_jobs"] for run in runs] == [0, 1, 2]
    assert runs[0].metadata["part"] == "first"
    assert len({run.id for run in runs}) == 3


def test_what_is_done_is_skipped_and_a_cut_off_line_is_dropped(work, tmp_path):
    _, line = finished(tmp_path, "failed")
    (tmp_path / "runs.jsonl").write_text(line + '{"id": "cut sh')
    result = work()
    assert (result.returncode, (tmp_path / "runs.jsonl").read_text()) == (0, line)
    assert "1 of 1 jobs are done" in result.stderr
    assert "0 of 1 jobs are done" in work("--retry", "--minutes", "1e-9").stderr


def test_a_job_that_the_deadline_cuts_off_is_left_for_next_time(work, tmp_path):
    write_orders([tiny(grad_accum=100_000)], tmp_path / "orders.jsonl")
    result = work("--minutes", "0.01")
    assert (result.returncode, (tmp_path / "runs.jsonl").read_text()) == (0, "")
    assert "1 jobs left" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_orders_read_the_same_however_they_were_saved(work, tmp_path, encoding):
    order, _ = finished(tmp_path)
    text = "\n" + json.dumps([order], indent=2).replace("\n", "\r\n")
    (tmp_path / "orders.jsonl").write_bytes(text.encode(encoding))
    assert "1 of 1 jobs are done" in work().stderr


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("orders.jsonl", "", "holds no order"),
        ("orders.jsonl", '\n{"job": {"mod', "orders.jsonl:2 is cut off"),
        ("orders.jsonl", '{"model": "gpt2"}', "orders.jsonl:1: refused: model is not resolved"),
        ("runs.jsonl", "my notes\n", "runs.jsonl:1 is not a run"),
        ("runs.jsonl", "{my notes}", "runs.jsonl:1 is not a run"),
    ],
)
def test_a_bad_file_is_named_and_left_as_it_is(work, tmp_path, name, content, words):
    finished(tmp_path)
    (tmp_path / name).write_text(content)
    result = work()
    assert (result.returncode, (tmp_path / name).read_text()) == (2, content)
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_two_workers_cannot_write_one_file(work, tmp_path):
    finished(tmp_path)
    with (tmp_path / "runs.jsonl").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another worker is writing" in work().stderr


def test_the_worker_accepts_the_whole_campaign(pytestconfig):
    lines = (pytestconfig.rootpath / "data/campaign/orders.jsonl").read_text().splitlines()
    orders = [read_order(json.loads(line)) for line in lines]
    assert len({order.id for order in orders}) == len(orders) > 100
    assert [order.job.framework for order in orders[:2]] == ["pytorch", "transformers"]
    for order in orders:
        assert [each["gpu"] for each in order.metadata["predicted"]] == ["H100", "H200"]


def test_a_job_whose_package_is_missing_is_skipped_by_name(work, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE + 'sys.modules["bitsandbytes"] = None')
    job = tiny("transformers", method="qlora")
    write_orders([job], tmp_path / "orders.jsonl")
    assert 'training.method is "qlora", but bitsandbytes is not installed' in work().stderr
    assert (tmp_path / "runs.jsonl").read_text() == ""
