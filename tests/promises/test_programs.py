"""A program that was written against a release keeps working: names are added, and none goes."""

import json
import sys
from pathlib import Path

import pytest

import perfmodel
from tests.promises import surface

HERE = Path(__file__).parent
OFFERED = json.loads((HERE / "0e6a9ef.json").read_text())
WORDS = json.loads((HERE / "0e6a9ef-words.json").read_text())
JOB = {"model": "gpt2", "hardware": {"gpu": "H100"}, "training": {"seq_len": 512}}
NO_VALUE = [["nothing takes this"]]  # so the error shows which field a name has reached
FITTING = {"train", "evaluate"}  # slow, so tests/cli/test_train.py checks the JSON of its own runs


def quick_json_fields():
    return surface.json_fields([name for name in surface.REPORTS if name not in FITTING])


@pytest.mark.parametrize(
    ("kind", "now"),
    [("flags", surface.flags), ("json", quick_json_fields), ("python", surface.python_names)],
)
def test_every_released_name_is_still_offered(kind, now, monkeypatch):
    monkeypatch.delenv("PERFMODEL_CORPUS", raising=False)
    offered = now()
    owners = OFFERED[kind].keys() - (FITTING if kind == "json" else set())
    gone = {owner: set(OFFERED[kind][owner]) - set(offered[owner]) for owner in owners}
    assert {owner: names for owner, names in gone.items() if names} == {}


def test_a_bare_keyword_means_the_field_that_it_meant():
    def field_of(keyword):
        with pytest.raises(perfmodel.InvalidJob) as raised:
            perfmodel.check(JOB, **{keyword: NO_VALUE})
        return raised.value.field

    assert {keyword: field_of(keyword) for keyword in WORDS["keywords"]} == WORDS["keywords"]


def test_a_bare_column_means_the_field_that_it_meant(main, tmp_path):
    whole = {"model.name": "gpt2", "hardware.gpu": "H100", "training.seq_len": "8"}
    whole |= {"measured.outcome": "ok"}
    for column, field in WORDS["columns"].items():
        row = {name: cell for name, cell in whole.items() if name != field}
        row[column] = '"[""a"", [1]]"'
        (tmp_path / "runs.csv").write_text(f"{','.join(row)}\n{','.join(row.values())}\n")
        assert f": {field} is " in main("runs", "import", tmp_path / "runs.csv").stderr, column


def test_a_bare_place_in_a_command_means_the_field_that_it_meant():
    from perfmodel.launch.command import Command

    job = perfmodel.predict(JOB).job
    for place, field in WORDS["keywords"].items():
        assert Command(f"train {{{place}}}", job).fields == {field}


def test_every_word_for_a_value_means_what_it_meant():
    def job_with(field, word):
        return perfmodel.predict(JOB, overrides={field: word}).job

    for field, meanings in WORDS["spellings"].items():
        for word, meaning in meanings.items():
            assert job_with(field, word) == job_with(field, meaning), (field, word)


def test_every_model_and_gpu_of_the_catalogues_is_still_known():
    on_gpus = perfmodel.predict_many(JOB | {"hardware": {"gpu": gpu}} for gpu in WORDS["gpus"])
    assert [answer.job.hardware.gpu for answer in on_gpus] == WORDS["gpus"]
    of_models = perfmodel.predict_many(JOB | {"model": model} for model in WORDS["models"])
    assert [answer.job.model.name for answer in of_models] == WORDS["models"]


def test_the_exit_statuses_mean_what_they_meant(main, monkeypatch):
    job = ("--model", "llama-3.1-8b", "--gpu", "H100", "--set", "training.seq_len=512")
    assert main("predict", *job).returncode == 0
    assert main("check", *job).returncode == 1
    assert main("check", "missing.yaml").returncode == 2
    monkeypatch.setitem(sys.modules, "perfmodel.api", None)
    assert main("check", *job).returncode == 3


def test_the_results_of_recording_have_the_names_that_they_had():
    with perfmodel.record(JOB) as run:
        for _ in range(3):
            run.step(tokens=512)
    stored = run.stored
    assert (stored.job.model.name, stored.measured.outcome, stored.source) == ("gpt2", "ok", "user")
    for callback in (perfmodel.TrainerCallback(), perfmodel.LightningCallback()):
        assert (callback.watch.answer, callback.watch.stored) == (None, None)
