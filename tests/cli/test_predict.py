import json
import os
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

import perfmodel
from perfmodel.cli.typer_app import COMMANDS
from tests.stand_ins import nvidia_driver

TOO_BIG = "model: llama-3.1-8b\nhardware: {gpu: H100, gpus: 8}\ntraining: {seq_len: 4096, micro_batch: 2}\n"  # noqa: E501
SMALL = {"model": "gpt2", "hardware": {"gpu": "H100"}, "training": {"seq_len": 512}}


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.yaml").write_text(TOO_BIG)
    return tmp_path / "job.yaml"


def test_the_verdict_comes_first_and_all_is_on_one_screen(cli, job):
    result = cli("predict", job)
    lines = result.stdout.splitlines()
    assert result.returncode == 0
    assert lines[0].startswith("OUT OF MEMORY")
    assert {"Memory", "Speed", "Assumed", "To"} <= {line.split(" ")[0] for line in lines}
    assert len(lines) <= 32
    assert max(map(len, lines)) <= 100


def test_a_terminal_without_unicode_gets_an_answer(cli, job):
    result = cli("predict", job, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, "###" in result.stdout) == (0, True)


def test_json_has_the_contracts_fields_and_matches_python(cli, job):
    answer = json.loads(cli("predict", job, "--json").stdout)
    assert answer == perfmodel.predict(job).to_dict()
    assert set(answer) >= {
        *("schema_version", "bundle", "calibration", "job", "verdict", "oom_probability"),
        *("memory", "throughput", "support", "unchecked", "assumptions", "warnings", "suggestions"),
    }
    assert set(answer["memory"]["device_gib"]) == {"value", "low", "high"}
    assert perfmodel.predict(answer["job"]).to_dict()["memory"] == answer["memory"]


def test_flags_win_over_files(cli, job):
    flags = ["--gpu", "h200", "--gpus", 16, "--model", "gpt2", "--set", "training.seq_len=1k"]
    understood = json.loads(cli("predict", job, *flags, "--json").stdout)["job"]
    assert understood["hardware"] == {"gpu": "H200", "gpus": 16, "nodes": 2}
    assert (understood["model"]["name"], understood["training"]["seq_len"]) == ("gpt2", 1024)


def test_bad_input_is_one_message_and_exit_2(cli, job):
    job.write_text(TOO_BIG + "parallel: {tp: 3}\n")
    result = cli("predict", job)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == (
        f"{job}: parallel.tp is 3, but the model's 32 heads don't divide by 3. Try 1, 2, 4 or 8.\n"
    )


def test_a_batch_answers_in_order_past_bad_lines(cli, tmp_path):
    lengths = range(8, 608)
    lines = [json.dumps(SMALL | {"training": {"seq_len": length}}) for length in lengths]
    lines[1:1] = ["{oops", "[1]", json.dumps(SMALL | {"model": "gtp2"}), "x" * (2 << 20), ""]
    path = tmp_path / "jobs.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = cli("predict", path)
    answers = [json.loads(line) for line in result.stdout.splitlines()]
    errors = [answers.pop(1)["error"] for _ in range(4)]
    assert [error.split(": ")[0] for error in errors] == [f"{path}, line {n}" for n in range(2, 6)]
    assert [answer["job"]["training"]["seq_len"] for answer in answers] == list(lengths)
    assert result.returncode == 0


def test_predict_many_names_the_bad_job():
    with pytest.raises(perfmodel.InvalidJob, match=r"jobs\[1\].*micro_batch"):
        perfmodel.predict_many([SMALL, SMALL | {"training": {"seq_len": 8, "micro_batch": 0}}])


def test_without_a_gpu_named_this_machines_are_used(monkeypatch):
    nvidia_driver(monkeypatch, [("NVIDIA GeForce RTX 4090", 0, 24111)] * 2)
    hardware = perfmodel.predict({"model": "gpt2", "training": {"seq_len": 512}}).job.hardware
    assert (hardware.gpu, hardware.gpus) == ("RTX 4090", 2)


def test_without_any_gpu_it_asks_for_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(perfmodel.InvalidJob, match="--gpu"):
        perfmodel.predict({"model": "gpt2", "training": {"seq_len": 512}})


def test_check_refuses_oom_and_with_strict_tight(cli, job, tmp_path):
    assert cli("check", job).returncode == 1
    needs = perfmodel.predict(SMALL).memory.allocated_gib.value
    sizes = [needs * (1 + step / 20) for step in range(30)]
    capped = [SMALL | {"hardware": {"gpu": "H100", "memory_gib": size}} for size in sizes]
    tight = next(each.job for each in perfmodel.predict_many(capped) if each.verdict == "tight")
    (tmp_path / "tight.json").write_text(json.dumps(tight.to_dict()))
    assert cli("check", tmp_path / "tight.json").returncode == 0
    assert cli("check", tmp_path / "tight.json", "--strict").returncode == 1


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_an_example(cli, name):
    assert f"perfmodel {name}" in cli(name, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("check", 1),
        ("check --model gpt2", 0),
        ("predict --json", 0),
        ("predict --gpus=16", 0),  # through typer
    ],
)
def test_a_closed_pipe_changes_no_exit_status(job, words, status):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "perfmodel", *words.split(), str(job)]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, b"Error" in result.stderr) == (status, False)


def test_a_closed_output_is_no_fault_of_ours(job):
    command = ["sh", "-c", '"$0" -m perfmodel predict "$1" >&-', sys.executable, str(job)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_full_disk_is_no_fault_of_ours(job):
    script = (
        "import errno, sys; from perfmodel.cli.main import main\n"
        "def full(*_, **__): raise OSError(errno.ENOSPC, 'No space left on device')\n"
        "sys.stdout.write = full; main()"
    )
    command = [sys.executable, "-c", script, "predict", str(job)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "the disk is full" in result.stderr) == (2, True)


def test_a_batch_is_not_taken_for_one_job(tmp_path):
    (tmp_path / "jobs.jsonl").write_text(f"{json.dumps(SMALL)}\n" * 2)
    with pytest.raises(perfmodel.InvalidJob, match="a job on each line"):
        perfmodel.predict(tmp_path / "jobs.jsonl")


def test_a_job_changed_by_hand_is_checked_in_a_batch_too():
    job = perfmodel.predict(SMALL).job
    job = replace(job, training=replace(job.training, micro_batch=2))
    with pytest.raises(perfmodel.InvalidJob, match="global_batch is 1"):
        perfmodel.predict_many([job])


def test_an_object_in_place_of_a_name_is_refused_in_one_line():
    with pytest.raises(perfmodel.InvalidJob, match="is a ndarray: "):
        perfmodel.predict(SMALL | {"model": np.eye(3)})


def test_a_refusal_for_the_hosts_ram_says_so(cli, job):
    more = {"training.offload": "optimizer", "training.recompute": "full"}
    more["hardware.host_memory_gib"] = 64
    result = cli("check", job, *(word for k, v in more.items() for word in ("--set", f"{k}={v}")))
    assert (result.returncode, "each node's 64.0 GiB of RAM" in result.stdout) == (1, True)
    with pytest.raises(perfmodel.WillNotFit, match=r"each node's 64\.0 GiB of RAM"):
        perfmodel.check(job, **more)


def test_a_bad_lines_error_speaks_of_that_line(cli, tmp_path):
    (tmp_path / "jobs.jsonl").write_text('{}\n{"model": }\n')
    empty, broken = cli("predict", tmp_path / "jobs.jsonl").stdout.splitlines()
    assert "line 1: not a job: the line is empty" in empty
    assert "line 2: not a job: column 11" in broken
