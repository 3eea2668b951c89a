"""Calibration on hundreds of dated runs. They are made up from predictions, and are never data."""

import itertools
import json
import re
from datetime import date, timedelta

import mlflow
import numpy as np
import pytest

import perfmodel
from perfmodel.predictor.calibration.drift import drifts_in
from perfmodel.spec.run import as_date

MODELS = ("llama-3.2-1b", "llama-3.2-3b", "qwen2.5-1.5b")
JOBS = [
    {
        "model": model,
        "hardware": {"gpu": "H100"},
        "training": {
            "seq_len": length,
            "micro_batch": batch,
            "method": "lora",
            "recompute": "full",
        },
    }
    for model, length, batch in itertools.product(MODELS, range(512, 4097, 256), (1, 2, 3, 4))
]
FIRST_DAY, SLOWER_FROM = date(2026, 1, 1), 260


def seconds(jobs):
    return np.array([each.throughput.step_time_s.value for each in perfmodel.predict_many(jobs)])


def history(factors, count=300):
    """Oldest first, a run a day. `factors` gives a run's time over the bundle's."""
    draw = np.random.default_rng(0)
    jobs = [JOBS[place] for place in draw.integers(len(JOBS), size=count)]
    times = seconds(jobs) * draw.lognormal(0, 0.01, count)
    return [
        {
            "job": job,
            "measured": {"outcome": "ok", "step_time_s": time * factors(day, job)},
            "date": str(FIRST_DAY + timedelta(day)),
        }
        for day, (job, time) in enumerate(zip(jobs, times, strict=True))
    ]


def upgraded(day, job):
    return 1.25 if day >= SLOWER_FROM else 1.0


@pytest.fixture
def imported(main, tmp_path):
    def store(rows):
        path = tmp_path / "runs.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert main("runs", "import", path).returncode == 0

    return store


def test_answers_follow_the_latest_runs_in_any_order_of_import(
    main, imported, tmp_path, monkeypatch
):
    before, rows, after = seconds(JOBS), history(upgraded), []
    for name, order in (("oldest first", rows), ("newest first", rows[::-1])):
        monkeypatch.setenv("PERFMODEL_HOME", str(tmp_path / name))
        imported(order)
        said = main("calibrate").stdout
        after.append(seconds(JOBS))
    assert "300 runs" in said
    assert re.search(f"2[4-6]% more since {FIRST_DAY + timedelta(SLOWER_FROM)}", said)
    assert (after[0] == after[1]).all()
    assert after[0] == pytest.approx(1.25 * before, rel=0.04)


def test_trees_learn_a_step_that_the_process_cannot(main, imported, tmp_path, monkeypatch):
    def stepped(day, job):
        return (
            1.6
            if job["training"]["seq_len"] > 2048 and job["training"]["micro_batch"] == 3
            else 1.1
        )

    expected = seconds(JOBS) * [stepped(0, job) for job in JOBS]
    imported(history(stepped, 400))
    (report,) = json.loads(main("calibrate", "--json", "--export", tmp_path / "t.json").stdout)[
        "scopes"
    ]
    assert (report["runs"], report["speed"]["trees"], report["speed"]["drifts"]) == (400, True, [])
    assert np.quantile(np.abs(seconds(JOBS) / expected - 1), 0.9) < 0.04

    monkeypatch.setenv("PERFMODEL_CALIBRATION", str(tmp_path / "t.json"))
    assert np.quantile(np.abs(seconds(JOBS) / expected - 1), 0.9) < 0.04
    (tmp_path / "t.json").write_text(
        (tmp_path / "t.json").read_text().replace("leaf_value=", "leaf_value=1", 1)
    )
    with pytest.raises(ValueError, match="has changed"):
        seconds(JOBS)


def test_since_leaves_out_older_and_undated_runs(main, imported):
    rows = history(upgraded)[SLOWER_FROM - 10 : SLOWER_FROM + 6]
    imported([*rows, rows[0] | {"date": "03/04/2026"}])
    done = main("calibrate", "--since", FIRST_DAY + timedelta(SLOWER_FROM), "--json")
    assert (json.loads(done.stdout)["scopes"][0]["runs"], "leaves out 1 run" in done.stderr) == (
        6,
        True,
    )
    for since, words in (("yesterday", "like 2026-11-01"), ("2030-01-01", "no run is dated")):
        done = main("calibrate", "--since", since)
        assert (done.returncode, words in done.stderr) == (2, True)


def test_a_date_in_a_csv_column_counts(main, tmp_path):
    path = tmp_path / "runs.csv"
    rows = [
        f"gpt2,H100,512,{batch},0.{batch},2026-0{batch}-01T09:30:00+02:00\n" for batch in (1, 2, 3)
    ]
    path.write_text("model,gpu,seq_len,micro_batch,step_time_s,date\n" + "".join(rows))
    main("runs", "import", path)
    assert "2 runs" in main("calibrate", "--since", "2026-02-01").stdout


def test_noise_alone_shows_no_drift():
    dates = [as_date(FIRST_DAY + timedelta(day)) for day in range(500)]
    found = [
        drifts_in(dates, np.random.default_rng(seed).normal(0, 0.1, 500)) for seed in range(100)
    ]
    assert sum(map(bool, found)) <= 3


def test_one_freak_run_moves_its_own_job_more_than_the_others(main, imported):
    before = seconds(JOBS)
    imported([{"job": JOBS[0], "measured": {"outcome": "ok", "step_time_s": 1.5 * before[0]}}])
    main("calibrate")
    moved = seconds(JOBS) / before
    assert moved[0] > 1.35 > 1.2 > np.median(moved)


def test_a_calibration_is_recorded_under_names_that_read(main, imported, home, monkeypatch):
    monkeypatch.delenv("PERFMODEL_TRACK")
    imported(history(lambda day, job: 1.5, 12))
    (report,) = json.loads(main("calibrate", "--json").stdout)["scopes"]
    client = mlflow.MlflowClient(f"sqlite:///{home / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("perfmodel").experiment_id])
    assert run.data.metrics["H100 transformers/speed error after"] == report["speed"]["after"]
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["calibration.json"]


def test_a_nightly_jobs_slower_runs_are_a_shift_and_no_outliers(main, imported):
    (before,) = seconds(JOBS[:1])
    times = [before * (1.4 if day >= 15 else 1.0) * (1 + day % 7 / 1000) for day in range(22)]
    imported(
        {"job": JOBS[0], "measured": {"step_time_s": time}, "date": str(FIRST_DAY + timedelta(day))}
        for day, time in enumerate(times)
    )
    assert "40% more since 2026-01-16" in main("calibrate").stdout
    assert seconds(JOBS[:1]) == pytest.approx(1.4 * before, rel=0.03)


def test_an_earlier_calibration_does_not_outlive_the_runs_that_replace_it(main, imported):
    before, rows = seconds(JOBS), history(lambda day, job: 2.0 if day < 20 else 1.0, 40)
    imported(rows[:20])
    main("calibrate")
    imported(rows[20:])
    main("calibrate", "--since", FIRST_DAY + timedelta(20))
    assert seconds(JOBS) == pytest.approx(before, rel=0.03)
