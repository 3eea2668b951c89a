"""Calibration on real runs: LiBai's, relabelled as a cluster that is twice as slow."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from perfmodel import predict, predict_many
from perfmodel.predictor.bundle import shipped_folder
from perfmodel.runs import store
from perfmodel.runs.files import read_runs
from perfmodel.runs.sources import data_folder
from perfmodel.spec.errors import BadInput
from perfmodel.spec.revision import revise
from perfmodel.spec.run import Measured, Run, speed_label
from perfmodel.training.audit import audit


@pytest.fixture(scope="module")
def slow():
    runs = audit(read_runs(data_folder() / "founding" / "libai.jsonl"))
    distinct = {run.job: run for run in runs if speed_label(run)}
    return [
        replace(
            run,
            job=revise(job, {"hardware.cluster": "slow"}),
            measured=Measured(outcome="ok", step_time_s=2 * speed_label(run)),
            source="user",
        )
        for job, run in distinct.items()
    ]


def error(runs):
    answers = predict_many([run.job for run in runs])
    seconds = np.array([answer.throughput.step_time_s.value for answer in answers])
    return np.median(np.abs(seconds / [run.measured.step_time_s for run in runs] - 1))


def test_it_fixes_its_own_cluster_spoils_no_other_and_can_be_undone(cli, slow):
    job = slow[1].job
    changes = [{"hardware.gpu": "L4"}, {"framework": "megatron"}]
    others = [revise(job, change) for change in changes]
    before, others_before = error(slow[1::2]), predict_many(others)
    store.add(slow[::2])

    (report,) = json.loads(cli("calibrate", "--json").stdout)["scopes"]
    assert report["speed"]["after"] < 0.1 < 0.8 < report["speed"]["before"]
    assert error(slow[1::2]) < 0.1
    assert predict(job).calibration
    assert predict_many(others) == others_before

    assert cli("calibrate", "--undo").returncode == 0
    assert error(slow[1::2]) == before


def test_a_worse_calibration_is_not_installed(cli, slow):
    answers = predict_many([run.job for run in slow[:2]])
    # Each of the two runs, left out, is pulled the wrong way by the other.
    for run, answer, factor in zip(slow, answers, (1.3, 0.77), strict=False):
        seconds = factor * answer.throughput.step_time_s.value
        store.add([replace(run, measured=Measured(outcome="ok", step_time_s=seconds))])
    assert "Nothing was installed" in cli("calibrate").stdout
    assert predict(slow[0].job).calibration is None


def test_a_job_that_ran_out_of_memory_no_longer_fits(cli):
    job = predict({"model": "gpt2", "hardware": {"gpu": "T4"}, "training": {"seq_len": 1024}}).job
    larger = [
        revise(job, {"training.micro_batch": n, "training.grad_accum": 1}) for n in range(1, 9)
    ]
    last = [answer.job for answer in predict_many(larger) if answer.verdict == "fits"][-1]
    store.add([Run(id="died", job=last, measured=Measured(outcome="oom"))])
    cli("calibrate")
    assert predict(last).verdict != "fits"
    assert predict(job).verdict == "fits"


def test_a_team_shares_one_file_which_survives_an_upgrade(cli, slow, tmp_path, monkeypatch):
    store.add(slow[::2])
    shared = tmp_path / "team.json"
    cli("calibrate", "--export", shared)
    content = shared.read_bytes()
    monkeypatch.setenv("PERFMODEL_HOME", str(tmp_path / "colleague"))
    monkeypatch.setenv("PERFMODEL_CALIBRATION", str(shared))
    assert error(slow[1::2]) < 0.1
    assert not predict(slow[1].job).warnings

    newer = shutil.copytree(shipped_folder(), tmp_path / "newer")
    manifest = json.loads((newer / "bundle.json").read_text())
    manifest["fitted"]["edge"]["scale"] *= 1.01
    (newer / "bundle.json").write_text(json.dumps(manifest))
    monkeypatch.setenv("PERFMODEL_BUNDLE", str(newer))
    assert error(slow[1::2]) < 0.1
    assert "stale" in predict(slow[1].job).warnings[0]
    assert shared.read_bytes() == content


@pytest.mark.parametrize("content", ["", "{", "[]", '{"calibration_version": 99}'])
def test_a_damaged_calibration_is_named(home, slow, monkeypatch, content):
    home.mkdir()
    (home / "calibration.json").write_text(content)
    assert "calibration.json" in predict(slow[0].job).warnings[0]
    shutil.copy(home / "calibration.json", home / "team.json")
    monkeypatch.setenv("PERFMODEL_CALIBRATION", str(home / "team.json"))
    with pytest.raises(BadInput, match=r"team\.json.*PERFMODEL_CALIBRATION"):
        predict(slow[0].job)


def test_without_runs_it_says_how_to_get_some(cli):
    result = cli("calibrate")
    assert (result.returncode, "perfmodel collect" in result.stderr) == (2, True)


def test_it_says_how_many_of_the_stored_runs_it_used(main, slow):
    failed = replace(slow[0], id="failed", measured=Measured(outcome="failed"))
    store.add([*slow[:3], failed])
    assert "3 of 4 runs were used" in main("calibrate").stdout
    (report,) = json.loads(main("calibrate", "--json").stdout)["scopes"]
    assert (report["runs"], report["runs_given"]) == (3, 4)


@pytest.mark.parametrize("flag", ["--undo", "--reset"])
def test_a_home_that_cannot_be_changed_is_bad_input(main, home, monkeypatch, flag):
    def refuse(path, *_, **__):  # root may write anywhere, so rights cannot show this
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    home.mkdir()
    (home / "calibration.json").write_text("{}")
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, refuse)
    done = main("calibrate", flag)
    assert (done.returncode, "calibration.json: cannot be written" in done.stderr) == (2, True)
    assert "Check its rights" in done.stderr
