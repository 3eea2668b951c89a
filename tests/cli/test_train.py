"""`train` and `evaluate` on the founding runs, which every checkout has."""

import json

import mlflow
import pytest

import perfmodel
from perfmodel.runs.sources import data_folder
from tests.promises import surface

FOUNDING = ["--source", "libai", "--source", "pco16", "--source", "pilot"]
JOB = {"model": "gpt2", "hardware": {"gpu": "H100"}, "training": {"seq_len": 512}}


@pytest.fixture(autouse=True)
def no_corpus(monkeypatch):
    monkeypatch.delenv("PERFMODEL_CORPUS", raising=False)


def released_fields_not_in(report, command):
    released = json.loads(surface.SAMPLES.with_suffix(".json").read_text())["json"][command]
    return set(released) - surface.paths_in(report)


def recorded(database):
    client = mlflow.MlflowClient(f"sqlite:///{database}")
    return client, client.search_runs([client.get_experiment_by_name("perfmodel").experiment_id])


def test_training_repeats_resumes_its_tuning_and_is_recorded(cli, home, tmp_path, monkeypatch):
    monkeypatch.delenv("PERFMODEL_TRACK")

    def train(folder, trials):
        result = cli("train", *FOUNDING, "--tune", trials, "--out", tmp_path / folder, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr.count("trial ")

    (first, tried), (second, tried_again) = train("a", 2), train("b", 2)
    assert (tried, tried_again) == (2, 0)
    assert first["bundle"] == second["bundle"]
    assert not released_fields_not_in(first, "train")

    client, runs = recorded(home / "mlflow.db")
    assert sorted(run.info.run_name for run in runs) == ["train", "train", "tune", "tune"]
    assert runs[0].data.params["data_hash"] == first["data_hash"]
    assert runs[0].data.metrics["speed error/config held out/libai"] > 0
    files = {file.path for file in client.list_artifacts(runs[0].info.run_id, "bundle")}
    assert {"bundle/bundle.json", "bundle/speed-oneflow.txt"} <= files

    monkeypatch.setenv("PERFMODEL_BUNDLE", str(tmp_path / "a"))
    assert perfmodel.predict(JOB).bundle == first["bundle"]


def test_the_shipped_bundle_is_not_replaced_by_one_that_saw_less(cli):
    result = cli("train")
    assert (result.returncode, "--out" in result.stderr) == (2, True)


def test_evaluating_scores_each_source_and_writes_the_page(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("PERFMODEL_TRACK")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'team.db'}")
    page = tmp_path / "out" / "accuracy.md"
    result = cli("evaluate", *FOUNDING, "--hold-out", "source", "--page", page, "--json")
    report = json.loads(result.stdout)
    assert not released_fields_not_in(report, "evaluate")
    scores = report["held_out"]
    error = scores["source"]["memory"]["sources"]["libai"]["error"]
    assert error["prior"] < error["trees"]
    assert set(scores["calibrated"]["speed"]["sources"]) == {"libai"}
    assert set(scores["chosen"]["speed"]["sources"]) == {"libai", "pco16"}
    named, unnamed = (scores[name]["memory"]["sources"]["libai"] for name in ("source", "unnamed"))
    assert named["labels"] == unnamed["labels"] and named["error"] != unnamed["error"]
    assert 0 < scores["source"]["verdicts"]["brier"] < 0.25
    assert f"{error['full']:.1%}" in page.read_text()
    assert len(list(page.parent.glob("accuracy-pictures/*.png"))) == 3
    (run,) = recorded(tmp_path / "team.db")[1]
    assert run.data.metrics["holding out the whole source/memory error on libai"] == error["full"]


def test_scoring_a_file_warns_when_the_bundle_has_seen_it(cli):
    result = cli("evaluate", "--runs", data_folder() / "founding" / "pco16.jsonl")
    assert "OOMs called fits" in result.stdout
    assert "trained on pco16" in result.stderr
