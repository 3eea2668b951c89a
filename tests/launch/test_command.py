import shlex
import subprocess
import sys

import pytest

from perfmodel.launch.command import Command
from perfmodel.launch.command_launcher import CommandLauncher
from perfmodel.launch.launcher import Refused, last_lines
from perfmodel.spec.errors import BadInput
from perfmodel.spec.revision import revise
from tests.collectors.jobs import eventually, is_alive, tiny

BASE = tiny(grad_accum=4)
TRAIN = """
import sys, time, perfmodel
with perfmodel.record("a-file-that-collect-replaces.yaml") as run:
    for _ in range(6):
        time.sleep(0.002)
        run.step(tokens=int(sys.argv[1]) * int(sys.argv[2]) * 8)
"""
# As torchrun does, it puts its rank in a session of its own.
SPAWN = """
import pathlib, subprocess, sys, time
rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path(sys.argv[1]).write_text(str(rank.pid))
time.sleep(float(sys.argv[2]))
sys.exit(1)
"""


def launcher(command):
    return CommandLauncher(Command(command, BASE))


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "train.py").write_text(source)
        return shlex.join([sys.executable, str(tmp_path / "train.py")])

    return write


def test_the_script_gets_the_job_s_fields_and_reports_through_record(script, home):
    command = Command(script(TRAIN) + " {micro_batch} {training.grad_accum}", BASE)
    assert command.fields == {"training.micro_batch", "training.grad_accum"}
    run = CommandLauncher(command).measure(revise(BASE, {"training.micro_batch": 4}), 120)
    training = run.job.training
    assert run.measured.outcome == "ok"
    assert (training.micro_batch, training.grad_accum, training.seq_len) == (4, 2, 8)  # 8 were seen
    assert run.measured.step_time_s > 0
    assert not list(home.rglob("*.parquet"))  # storing it is the loop's business


def test_values_stay_inside_their_argument_and_other_braces_stay(tmp_path):
    job = revise(BASE, {"hardware.cluster": "a b; $(touch x) {tp}"})
    command = (
        """A={gpus} run --on={cluster} \\\n '{"zero": {zero}}' {{tp}} ${HOME} {compile} {job}"""
    )
    order = Command(command, job).order(job, tmp_path, 1)
    assert order.environment == {"A": "1"}
    assert order.words == [
        *("run", "--on=a b; $(touch x) {tp}", '{"zero": 0}'),
        *("{tp}", "${HOME}", "false", str(tmp_path / "job.json")),
    ]


@pytest.mark.parametrize(
    ("places", "change", "refused"),
    [
        ("{micro_batch}", {"training.micro_batch": 4, "training.grad_accum": 4}, None),
        ("{micro_batch}", {"training.micro_batch": 4}, "training.grad_accum"),
        ("{micro_batch} {global_batch}", {"training.micro_batch": 4}, None),
        ("{micro_batch}", {"training.recompute": "full"}, "training.recompute"),
        ("{seq_len}", {"hardware.gpus": 2}, "hardware.gpus"),
        ("{gpus} {grad_accum}", {"hardware.gpus": 2}, None),
        ("{lora_rank}", {}, "training.lora_rank"),
        ("{job}", {"training.recompute": "full", "model.layers": 1}, None),
    ],
)
def test_a_job_is_refused_unless_the_command_can_say_how_it_differs(places, change, refused):
    reason = Command(f"train {places}", BASE).refusal(revise(BASE, change))
    assert (reason and reason.split()[0]) == refused


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train {micro_bacth}", "Did you mean {micro_batch}"),
        ("train 'open", "cannot be split"),
        ("  ", "names no program"),
        ("train > log", "no shell"),
        ("no-such-program-here", "not a program here"),
        ("true", "without recording a run"),
    ],
)
def test_a_command_that_cannot_work_says_why(command, words):
    with pytest.raises(BadInput, match=words):
        launcher(command).measure(BASE, 120)


@pytest.mark.parametrize(
    ("source", "outcome", "cause"),
    [
        ("raise KeyError('data')", "failed", "crash"),
        ("import os; os.kill(os.getpid(), 9)", "failed", "killed"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate')", "oom", None),
    ],
)
def test_a_script_that_dies_before_recording_is_classed_by_how(script, source, outcome, cause):
    run = launcher(script(source)).measure(BASE, 120)
    assert (run.measured.outcome, run.metadata.get("cause")) == (outcome, cause)


def test_a_failed_run_keeps_its_own_error_and_not_its_launcher_s_traceback(script):
    child = "print('10%', end='\\r'); print('20%'); raise KeyError('text')"
    source = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    lines = last_lines(launcher(script(source)).measure(BASE, 120))
    assert "20%" in lines
    assert "KeyError: 'text'" in lines
    assert not any("subprocess.py" in line for line in lines)


def test_a_job_that_the_command_cannot_express_is_not_run():
    with pytest.raises(Refused, match=r"training\.seq_len"):
        launcher("true").measure(revise(BASE, {"training.seq_len": 32}), 120)


@pytest.mark.parametrize(
    ("seconds", "timeout_s", "cause"), [(0, 120, "crash"), (600, 2, "timeout")]
)
def test_no_rank_outlives_the_run(script, tmp_path, seconds, timeout_s, cause):
    run = launcher(f"{script(SPAWN)} {tmp_path}/pid {seconds}").measure(BASE, timeout_s)
    assert run.metadata["cause"] == cause
    assert not is_alive((tmp_path / "pid").read_text())


def test_no_rank_outlives_kill_9_of_perfmodel(script, tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pid, command = tmp_path / "pid", f"{script(SPAWN)} {tmp_path}/pid 600"
    source = (
        "from tests.launch.test_command import BASE, launcher;"
        f"launcher({command!r}).measure(BASE, 600)"
    )
    with subprocess.Popen([sys.executable, "-c", source], cwd=pytestconfig.rootpath) as parent:
        assert eventually(lambda: pid.exists() and pid.read_text())
        parent.kill()
    assert eventually(lambda: not is_alive(pid.read_text()), 30)
