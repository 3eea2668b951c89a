"""What must hold of runs that the model was not trained on."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from perfmodel import predict_many
from perfmodel.predictor.predictor import Predictor
from perfmodel.predictor.run_table import tabulate_runs
from perfmodel.spec.draft import Resolved
from perfmodel.spec.run import GIB, memory_bytes
from perfmodel.training.dataset import lineage_of, public_runs
from perfmodel.training.evaluation.holdout import cross_validate
from perfmodel.training.fit import fit
from perfmodel.training.hold_outs import folds_of
from perfmodel.training.settings import Settings

UNSEEN = ("pco16", "pilot", "prime-rl", "ibm-finetuning-sample")


@pytest.fixture(scope="module")
def public(shared):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFMODEL_CORPUS", str(shared / "corpus"))
        return tabulate_runs(public_runs())


@pytest.fixture(scope="module")
def unseen(public):
    """Answers by source, from one bundle that saw none of those lineages."""
    held = {lineage_of(source) for source in UNSEEN}
    kept = np.array([lineage_of(run.source) not in held for run in public.runs])
    predictor = Predictor(fit(public.take(kept), Settings()))

    def answers(source, **change):
        runs = [run for run in public.runs if run.source == source]
        jobs = [Resolved(replace(run.job, **change)) for run in runs]
        return list(zip(runs, predictor.answers(jobs), strict=True))

    return answers


def wrong(pairs):
    """Of (outcome, answer) pairs, those whose verdict says the opposite."""
    opposite = {"oom": "fits", "ok": "oom"}
    return [answer.job for outcome, answer in pairs if answer.verdict == opposite[outcome]]


@pytest.mark.parametrize("change", [{}, {"framework": "other"}], ids=["named", "unnamed"])
@pytest.mark.parametrize("source", ["pco16", "prime-rl", "ibm-finetuning-sample"])
def test_at_most_one_verdict_in_a_hundred_is_wrong(unseen, source, change):
    for outcome in ("ok", "oom"):
        pairs = [
            (outcome, a) for run, a in unseen(source, **change) if run.measured.outcome == outcome
        ]
        assert len(wrong(pairs)) <= len(pairs) // 100 and pairs


def test_an_uncompiled_loss_is_within_the_interval_of_a_job_that_does_not_say(unseen):
    pairs = [
        (memory_bytes(run)["reserved"] / GIB, answer.memory.reserved_gib)
        for run, answer in unseen("prime-rl")
        if run.job.training.loss == "standard" and run.measured.outcome == "ok"
    ]
    assert max(measured / ours.value for measured, ours in pairs) > 2
    assert all(ours.low < measured < ours.high for measured, ours in pairs)


def test_the_pilots_memory_is_within_5_percent(unseen):
    ((run, answer),) = [pair for pair in unseen("pilot") if pair[0].job.framework != "other"]
    measured = memory_bytes(run)["allocated"] / GIB
    assert answer.memory.allocated_gib.value == pytest.approx(measured, rel=0.05)


def test_no_verdict_on_users_bug_reports_is_wrong(shared):
    lines = (shared / "cases" / "reports.jsonl").read_text().splitlines()
    reports = [json.loads(line) for line in lines]
    answers = predict_many(report["job"] for report in reports)
    assert wrong(zip((each["measured"]["outcome"] for each in reports), answers, strict=True)) == []


def test_twins_and_lineages_are_held_out_together(public):
    runs = public.runs

    def fold_by(key, hold_out, count):
        folds = folds_of(runs, hold_out, count, 0)
        assert sorted(np.concatenate(folds)) == list(range(len(runs)))
        pairs = {(key(runs[row]), fold) for fold, rows in enumerate(folds) for row in rows}
        assert len(pairs) == len(dict(pairs)), "a group is in two folds"
        return dict(pairs)

    fold_by(lambda run: run.job, "config", 5)
    fold_by(lambda run: run.job.model, "model", 5)
    fold = fold_by(lambda run: run.source, "source", 99)
    assert fold["fms-acceleration"] == fold["ibm-finetuning-sample"] != fold["vtrain"]
    assert fold["pilot"] == fold["microllm-mi300x"]


def test_a_held_out_sources_labels_do_not_reach_its_predictions(public):
    few = public.take(np.array([run.source in ("libai", "pco16") for run in public.runs]))
    is_pco = np.array([run.source == "pco16" for run in few.runs])
    spoilt = replace(few, seconds=np.where(is_pco, 3, 1) * few.seconds)
    honest, other = (
        cross_validate(each, Settings(), ["source"])["source"] for each in (few, spoilt)
    )
    same = honest.seconds["full"] == other.seconds["full"]
    assert same[is_pco[honest.rows]].all()
    assert not same[~is_pco[honest.rows]].any()
