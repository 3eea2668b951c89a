"""`runs report`, on runs that are made up from predictions."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from msgspec.structs import replace

import perfmodel
from perfmodel.runs import store
from perfmodel.spec.run import Measured, Run, as_date
from tests.histories import date_at, history


@pytest.fixture
def report(main, tmp_path, monkeypatch):
    """The JSON report of a store that holds just these runs."""
    homes = (tmp_path / f"home-{number}" for number in range(100))

    def of(runs, *flags):
        monkeypatch.setenv("PERFMODEL_HOME", str(next(homes)))
        store.add(runs)
        done = main("runs", "report", "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return of


def flagged(told):
    return {row["id"] for row in told["runs"] if "slow" in row["flags"]}


def by_id(told):
    return {row["id"]: row for row in told["runs"]}


def slower(run, factor):
    return replace(
        run, measured=replace(run.measured, step_time_s=run.measured.step_time_s * factor)
    )


def run_of(name, outcome="ok", seconds=None, date=None, model="gpt2", **hardware):
    job = {"model": model, "hardware": {"gpu": "H100"} | hardware, "training": {"seq_len": 512}}
    measured = Measured(outcome=outcome, step_time_s=seconds)
    metadata = {"date": date} if date else {}
    return Run(id=name, job=perfmodel.predict(job).job, measured=measured, metadata=metadata)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def count(self, tag, kind=None):
        return sum(name == tag and kind in (None, has.get("class")) for name, has in self.tags)


@pytest.mark.parametrize(
    ("seed", "mix", "among"),
    [
        (1, {"jobs": 500, "noise": 0.12, "shift_from": 0.5}, {}),
        (2, {"jobs": 12, "quirks": 0.15}, {}),
        (3, {"gpus": 3, "clusters": 2, "noise": 0.08}, {}),
        (4, {"clusters": 3, "shifted_cluster": "c1", "shift_from": 0.7}, {"cluster": "c1"}),
    ],
)
def test_ten_slow_runs_and_a_shift_are_found_among_500(report, seed, mix, among):
    runs, slow = history(seed=seed, **mix)
    told = report(runs[::-1])
    assert slow <= flagged(told) and len(flagged(told)) <= 15
    assert {row["id"] for row in told["runs"][: len(flagged(told))]} == flagged(told)
    (shift,) = told["shifts"]
    assert (shift["quantity"], shift["among"]) == ("speed", among)
    assert shift["change"] == pytest.approx(0.25, abs=0.06)
    assert abs(as_date(shift["since"]) - date_at(500 * mix.get("shift_from", 0.88))).days <= 7


def test_a_change_of_jobs_is_no_shift(report):
    runs, _ = history(140, jobs=7, in_turn=True, quirks=0.1, noise=0.01, slow=0, shift=1.0)
    assert report(runs)["shifts"] == []


def test_a_few_slow_runs_in_a_row_are_flagged_and_many_are_a_shift(report):
    runs, _ = history(120, jobs=30, slow=0, shift=1.0)
    told = report([*runs[:110], *(slower(run, 3) for run in runs[110:])])
    assert (flagged(told), told["shifts"]) == ({run.id for run in runs[110:]}, [])
    told = report([*runs[:80], *(slower(run, 3) for run in runs[80:])])
    assert (flagged(told), [shift["runs"] for shift in told["shifts"]]) == (set(), [40])


def test_no_run_nor_its_repeats_has_a_say_in_its_prediction(report):
    runs, _ = history(16, jobs=8, slow=0, shift=1.0)
    own = [run.id for run in runs if run.job == runs[0].job]
    before = by_id(report(runs))
    after = by_id(report([slower(run, 1.2) if run.id in own else run for run in runs]))
    moved = {name for name in before if before[name]["predicted"] != after[name]["predicted"]}
    assert moved and not moved & set(own)


def test_a_job_that_is_slow_every_time_is_flagged(report):
    runs, _ = history(100, jobs=20, slow=0, shift=1.0)
    own = {run.id for run in runs if run.job == runs[0].job}
    assert flagged(report([slower(run, 3) if run.id in own else run for run in runs])) == own


def test_undated_repeats_of_one_job_predict_each_other(report):
    runs = [run_of(f"n{k}", seconds=(0.9 if k == 4 else 0.3) + k / 1000) for k in range(9)]
    told = report(runs)
    assert (flagged(told), told["shifts"]) == ({"n4"}, [])
    assert [row["predicted"]["step_time_s"] for row in told["runs"]] == pytest.approx(
        [0.3] * 9, 0.1
    )


def test_a_shift_in_memory_is_found_too(report):
    runs, _ = history(60, jobs=20, slow=0, shift=1.0, memory=True)
    for place, run in enumerate(runs[40:], 40):
        grown = replace(run.measured, allocated_gib=run.measured.allocated_gib * 1.15)
        runs[place] = replace(run, measured=grown)
    told = report(runs)
    (shift,) = told["shifts"]
    assert (shift["quantity"], shift["change"]) == ("memory", pytest.approx(0.15, abs=0.03))
    assert np.median([abs(row["errors"]["memory"]) for row in told["runs"]]) < 0.03


def test_a_lone_run_gets_the_uncalibrated_prediction(report):
    run = run_of("only", seconds=0.05)
    (row,) = report([run])["runs"]
    expected = perfmodel.predict(run.job).throughput.step_time_s.value
    assert row["predicted"]["step_time_s"] == pytest.approx(expected)
    assert row["errors"] == {"speed": pytest.approx(0.05 / expected - 1)}


def test_ooms_and_failures_are_shown_with_their_verdict(main):
    large = run_of("large", "oom", model="llama-3.1-70b", gpu="T4")
    store.add([large, run_of("broken", "failed", gpu="L4"), run_of("surprise", "oom")])
    lines = {line.partition(" ")[0]: line for line in main("runs", "report").stdout.splitlines()}
    assert list(lines)[1] == "surprise"
    assert lines["surprise"].endswith("out of memory (verdict: fits)")
    assert lines["large"].endswith("out of memory (verdict: out of memory)")
    assert lines["broken"].endswith("failed (verdict: fits)")
    assert "1 ran out of memory though said to fit" in lines["Verdicts"]


def test_an_empty_store_gives_an_empty_report(main, tmp_path):
    done = main("runs", "report", "--json", "--html", tmp_path / "r.html")
    assert (done.returncode, json.loads(done.stdout)) == (0, {"runs": [], "shifts": []})
    assert "No runs are stored" in done.stderr
    assert "There are none to show." in Page(tmp_path / "r.html").texts


def test_filters_choose_what_is_shown_and_change_no_prediction(main):
    store.add(
        [
            run_of("a", seconds=0.05, date="2026-03-31T18:00", cluster="east"),
            run_of("b", seconds=0.30, date="2026-04-01", cluster="east", model="llama-3.2-1b"),
            run_of("c", seconds=0.09, cluster="east-2", gpu="A100-80GB"),
        ]
    )
    everything = by_id(json.loads(main("runs", "report", "--json").stdout))
    for flags, shown, warning in [
        ("--since 2026-04-01", "b", "leaves out 1 run"),
        ("--until 2026-03-31", "a", "leaves out 1 run"),
        ("--until 2026-03", "a", ""),
        ("--until 2026-03-31T12:00", "", "none of 3"),
        ("--cluster east", "ab", ""),
        ("--cluster west", "", "Try 'east'"),
        ("--model meta-llama/Llama-3.2-1B", "b", ""),
        ("--model gpt2 --gpu a100", "c", ""),
    ]:
        done = main("runs", "report", "--json", *flags.split())
        assert by_id(json.loads(done.stdout)) == {name: everything[name] for name in shown}, flags
        assert warning in done.stderr, flags


def test_bad_flags_are_refused(main, tmp_path):
    store.add([run_of("a", seconds=0.05)])
    for flags, words in [
        (("--until", "yesterday"), "like 2026-11-01"),
        (("--since", "2026-05-01", "--until", "2026-04-01"), "Swap them"),
        (("--html", store.location()), "the store itself"),
        (("--html", tmp_path), "Choose another path"),
    ]:
        done = main("runs", "report", *flags)
        assert (done.returncode, words in done.stderr) == (2, True), flags


def test_the_page_has_every_run_loads_nothing_and_keeps_text_as_text(main, tmp_path):
    runs, _ = history(60, jobs=20, slow=2, shift_from=0.5, memory=True)
    name = '<img src="x"></table>$rows & </script>'
    store.add([replace(slower(runs[0], 3), id=name), *runs[1:]])
    said = main("runs", "report", "--top", 5, "--html", tmp_path / "r.html").stdout
    page = Page(tmp_path / "r.html")
    assert "and 55 more" in said and "longer since 2026-01-1" in said
    assert {name, *(run.id for run in runs[1:])} <= set(page.texts)
    assert (page.count("svg"), page.count("path", "slow"), page.count("path", "shift")) == (4, 6, 1)
    assert not [tag for tag, has in page.tags if {"src", "href"} & set(has)]
