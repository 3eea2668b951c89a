"""`perfmodel run` around commands without torch: their output, signals, status and log lines."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from perfmodel.runs import store
from tests.stand_ins import nvml

RUN = [sys.executable, "-m", "perfmodel", "run"]
COUNTS_SIGNALS = """
import signal, sys, time
got = []
signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(1)
sys.exit(40 + len(got))
"""
MEGATRON = """
import itertools, time
for step in itertools.count(1):
    print(f" iteration {step}/ 900 | consumed samples: 8 | elapsed time per iteration (ms): 2500.0"
          " | learning rate: 1e-4 | global batch size:     8 |", flush=True)
    time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    nvml(monkeypatch, [])
    monkeypatch.chdir(tmp_path)


def job_file(model):
    job = {"model": model, "framework": "megatron", "hardware": {"gpu": "H100"}}
    Path("job.json").write_text(json.dumps(job | {"training": {"seq_len": 512, "micro_batch": 8}}))
    return "job.json"


def started(script, **options):
    command = [*RUN, "--", sys.executable, "-c", script]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    assert process.stdout.readline() == b"ready\n"
    return process


def test_input_output_flags_and_status_pass_through_and_the_user_s_sitecustomize_runs(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = 1")
    monkeypatch.setenv("PYTHONPATH", f"site:{os.environ.get('PYTHONPATH', '')}")
    script = "import sys, sitecustomize as s; sys.stdout.buffer.write(sys.stdin.buffer.read()); "
    script += "print(sys.argv[1:], s.MINE, file=sys.stderr); sys.exit(7)"
    sent = b"\xff\r\x1b[1m" * 50_000
    command = [*RUN, sys.executable, "-c", script, "--steps", "-h"]
    done = subprocess.run(command, input=sent, capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (7, sent)
    assert done.stderr.startswith(b"['--steps', '-h'] 1\nperfmodel: no training step was seen")


def test_a_terminal_stays_a_terminal():
    reader, writer = pty.openpty()
    script = "import sys; print(sys.stdout.isatty(), sys.stderr.isatty())"
    subprocess.run([*RUN, sys.executable, "-c", script], stdout=writer, check=True)
    assert os.read(reader, 100) == b"True False\r\n"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(send):
    with started(COUNTS_SIGNALS, start_new_session=True) as process:
        send(process.pid, signal.SIGUSR1)
        assert process.wait(60) == 41


def test_it_dies_of_the_signal_that_the_command_died_of():
    with started("import time; print('ready', flush=True); time.sleep(60)") as process:
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


def test_where_no_hook_sees_a_step_the_log_s_lines_count(cli):
    done = cli("run", "--job", job_file("gpt2"), "--steps", 4, sys.executable, "-c", MEGATRON)
    (run,) = store.load()
    assert (done.returncode, run.measured.step_time_s) == (0, 2.5)
    assert "Step time: measured 2.50 s, predicted" in done.stderr


def test_a_job_that_will_not_fit_is_not_started_unless_the_user_insists(cli, monkeypatch):
    command = "run", "--job", job_file("llama-3.1-70b"), "--", "touch", "started"
    done = cli(*command)
    assert (done.returncode, Path("started").exists()) == (1, False)
    assert "PERFMODEL_CHECK=warn" in done.stderr
    monkeypatch.setenv("PERFMODEL_CHECK", "warn")
    assert (cli(*command).returncode, Path("started").exists()) == (0, True)


def test_a_config_that_a_script_of_the_user_s_may_change_stops_nothing(cli):
    Path("train.py").write_text("print('trained')")
    done = cli("run", "--", sys.executable, "train.py", f"--config={job_file('llama-3.1-70b')}")
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert "it will not fit" in done.stderr


def test_a_home_that_cannot_be_made_does_not_keep_the_command_from_running(cli, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("PERFMODEL_HOME", "file/home")
    assert cli("run", "echo", "trained").stdout == "trained\n"


def test_what_a_script_without_a_first_line_leaves_in_the_background_goes_on_writing(cli):
    Path("launch").write_text("(sleep 2; echo late; echo later) &")
    Path("launch").chmod(0o755)
    assert cli("run", "./launch").stdout == "late\nlater\n"
