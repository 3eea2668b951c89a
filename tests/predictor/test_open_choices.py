"""What a job leaves open: the mixture, `depends_on`, and what runs make of both."""

import json

import numpy as np
import pytest

import perfmodel
from perfmodel.predictor.mixture import mixture_of
from perfmodel.predictor.open_choices import OPEN_CHOICES, left_open
from perfmodel.runs import store
from perfmodel.runs.files import jsonl_text
from perfmodel.spec.fields import coerce
from perfmodel.spec.resolve import resolve
from perfmodel.spec.revision import revise
from perfmodel.spec.run import Measured, Run

UNKNOWN_STACK = {
    "framework": "other",
    "model": "llama-3.1-8b",
    "hardware": {"gpu": "A100-80GB", "gpus": 8},
    "training": {
        "seq_len": 8192,
        "micro_batch": 6,
        "precision": "bf16-master",
        "recompute": "full",
    },
    "parallel": {"tp": 8},
}
ACCUMULATING = {
    "model": "qwen2.5-14b",
    "hardware": {"gpu": "A100-80GB", "gpus": 8},
    "training": {"seq_len": 2048, "grad_accum": 4, "precision": "bf16-amp", "recompute": "full"},
    "parallel": {"engine": "fsdp2", "zero": 3, "reduce_dtype": "fp32"},
}
SPLIT, WHOLE = "parallel.split_logits", "parallel.unsharded_accumulation"


def predict(job, **changes):
    return perfmodel.predict(job, overrides={k.replace("__", "."): v for k, v in changes.items()})


def high_over_low(interval):
    return interval.high / interval.low


def test_an_unknown_stack_may_gather_its_logits():
    answer = predict(UNKNOWN_STACK)
    assert answer.memory.allocated_gib.value < 40 < 79 < answer.memory.allocated_gib.high
    assert (answer.verdict, 0.2 < answer.oom_probability < 0.5) == ("tight", True)
    (dependency,) = answer.depends_on
    assert dependency.field == SPLIT
    assert (dependency.cases[0].value, dependency.cases[0].verdict) == (True, "fits")
    assert SPLIT in answer.to_narrow


def test_a_framework_that_settles_it_has_no_question_and_a_narrower_interval():
    known, unknown = predict(UNKNOWN_STACK, framework="megatron"), predict(UNKNOWN_STACK)
    assert (known.verdict, known.depends_on) == ("fits", [])
    assert high_over_low(known.memory.allocated_gib) < 1.4
    assert high_over_low(known.throughput.step_time_s) < high_over_low(
        unknown.throughput.step_time_s
    )


@pytest.mark.parametrize("job", [UNKNOWN_STACK, ACCUMULATING])
def test_each_case_is_what_setting_the_field_gives(job):
    (dependency,) = predict(job).to_dict()["depends_on"]
    assert len({case["verdict"] for case in dependency["cases"]}) == 2
    for case in dependency["cases"]:
        answer = perfmodel.predict(job, overrides={dependency["field"]: case["value"]})
        assert answer.verdict == case["verdict"]
        assert answer.memory.allocated_gib.value == pytest.approx(case["allocated_gib"])
        assert dependency["field"] not in [each.field for each in answer.depends_on]


def test_the_terminal_leads_with_the_question(main, tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(ACCUMULATING))
    for command in ("predict", "check"):
        done = main(command, path)
        lead = " ".join(done.stdout.partition("Memory")[0].split())
        assert (done.returncode, lead.startswith("IT DEPENDS"), "TIGHT" in lead) == (0, True, False)
        assert "GiB if gradients are sharded" in lead and f"Set {WHOLE}" in lead


def test_a_question_of_the_files_has_its_cases_too(tmp_path):
    path = tmp_path / "sft.yaml"
    path.write_text("model_name_or_path: Qwen/Qwen2.5-7B\nmax_length: 1024\nbf16: true\n")
    answer = perfmodel.predict(path, gpu="H100", gpus=8)
    cases = next(each.cases for each in answer.depends_on if each.field == "parallel.zero")
    assert [(case.value, case.verdict) for case in cases] == [(0, "oom"), (3, "fits")]
    assert answer.memory.allocated_gib.low < cases[1].allocated_gib


@pytest.mark.parametrize("name", ["b", "c", "d"])
def test_a_recipe_that_ran_with_sharded_gradients_is_not_refused(shared, main, name):
    folder = shared / "cases" / "reported-configs"
    reports = map(json.loads, (folder / "cases.jsonl").read_text().splitlines())
    report = next(each for each in reports if each["id"] == f"axolotl-gptoss-{name}")
    files = [folder / file for file in report["files"]]
    answer = json.loads(main("predict", *files, *report["flags"], "--json").stdout)
    assert (answer["verdict"], answer["depends_on"][0]["field"]) == ("tight", WHOLE)


@pytest.mark.parametrize(
    ("setting", "fullness", "verdict"),
    [
        ("peft_use_dora: true", 0.72, "tight"),  # it only adds
        ("peft_use_dora: true", 1.3, "oom"),
        ("peft_use_dora: true", 0.4, "fits"),
        ("tiled_mlp: true", 0.72, "fits"),  # it only saves
        ("tiled_mlp: true", 1.3, "tight"),
        ("tiled_mlp: true", 3.7, "oom"),
        ("an_unheard_of_key: true", 3.7, "oom"),
    ],
)
def test_what_is_not_modelled_rules_out_only_what_it_could_overturn(
    tmp_path, setting, fullness, verdict
):
    config = "base_model: Qwen/Qwen2.5-32B\nadapter: lora\nlora_r: 8\nsequence_len: 512\n"
    config += "micro_batch_size: 1\ngradient_checkpointing: true\nsample_packing: true\n"
    path = tmp_path / "axolotl.yaml"
    path.write_text(config)
    size = perfmodel.predict(path, gpu="H200").memory.allocated_gib.value / fullness
    path.write_text(config + setting)
    assert (
        perfmodel.predict(path, gpu="H200", overrides={"hardware.memory_gib": size}).verdict
        == verdict
    )


def test_a_step_may_be_far_slower_but_hardly_faster():
    step = predict(ACCUMULATING).throughput.step_time_s
    assert step.high / step.value > 1.1 * step.value / step.low


def measured_as(job, truth):
    """A made-up run of the job, on a stack whose open choices go as `truth` says."""
    answer = perfmodel.predict(job, overrides=truth)
    if answer.memory.device_gib.value > answer.memory.capacity_gib:
        return Run(id=str(hash(job)), job=job, measured=Measured(outcome="oom"))
    size = answer.memory.allocated_gib.value
    return Run(id=str(hash(job)), job=job, measured=Measured(outcome="ok", allocated_gib=size))


@pytest.mark.parametrize("split", [True, False])
def test_three_small_runs_settle_what_an_offset_could_not(main, split):
    truth = {SPLIT: split}
    large = perfmodel.predict(UNKNOWN_STACK, overrides=truth)
    jobs = [
        predict(UNKNOWN_STACK, training__micro_batch=1, training__seq_len=n).job
        for n in (512, 2048, 8192)
    ]
    store.add([measured_as(job, truth) for job in jobs])
    said = main("calibrate").stdout
    assert ("the logits stay split" if split else "every rank gathers the logits") in said
    answer = predict(UNKNOWN_STACK)
    assert answer.job.parallel.split_logits is None
    assert answer.memory.allocated_gib.value == pytest.approx(
        large.memory.allocated_gib.value, rel=0.05
    )
    assert (answer.verdict == "fits", answer.depends_on) == (split, [])


def test_an_oom_alone_reweighs_the_cases(main):
    before = predict(UNKNOWN_STACK)
    store.add([Run(id="died", job=before.job, measured=Measured(outcome="oom"))])
    main("calibrate")
    after = predict(UNKNOWN_STACK)
    assert after.memory.breakdown_gib["logits"] > 5 * before.memory.breakdown_gib["logits"]
    assert after.oom_probability > 0.5 > before.oom_probability


def test_collect_first_measures_where_the_cases_disagree(main, tmp_path):
    """The logits of a rank are a small part of a job with few ranks or a short sequence."""
    changes = [
        {"parallel__tp": tp, "training__seq_len": n} for tp in (1, 8) for n in (128, 256, 4096)
    ]
    jobs = [
        predict(UNKNOWN_STACK, training__micro_batch=4, parallel__zero=1, **c).job for c in changes
    ]
    table, own = tmp_path / "runs.jsonl", tmp_path / "job.json"
    runs = [measured_as(job, {SPLIT: False}) for job in jobs]
    table.write_text(jsonl_text(runs))
    own.write_text(json.dumps(UNKNOWN_STACK))
    done = main("collect", own, "--replay", table, "--budget", 1, "--json")
    (first,) = [run["job"] for run in json.loads(done.stdout)["runs"]]
    assert (first["parallel"]["tp"], first["training"]["seq_len"]) == (8, 4096)


@pytest.mark.parametrize("choice", OPEN_CHOICES, ids=lambda choice: choice.field)
def test_every_choice_is_a_field_that_moves_some_job_that_leaves_it_open(choice):
    assert [coerce(choice.field, value) for value in choice.cases] == list(choice.cases)
    base = {"hardware.gpu": "H100", "hardware.gpus": 8, "training.seq_len": 4096}
    settings = [
        {"parallel.tp": 2, "training.precision": "bf16-master", "training.recompute": "selective"},
        {"training.compile": True, "parallel.engine": "fsdp2", "training.grad_accum": 2},
        {"training.loss": "chunked", "training.method": "qlora"},
        {"training.loss": "fused", "parallel.ep": 8},
    ]
    jobs = [
        resolve({**base, **each, "model": model, "framework": framework})
        for framework in choice.chances
        for model in ("qwen3-next-80b-a3b",)
        for each in settings
    ]
    jobs = [job for job in jobs if choice in (OPEN_CHOICES[each.place] for each in left_open(job))]
    figures = [
        {(a.memory.allocated_gib.value, a.throughput.step_time_s.value) for a in answers}
        for job in jobs
        for answers in [
            perfmodel.predict_many(revise(job, {choice.field: v}) for v in choice.cases)
        ]
    ]
    assert 2 in map(len, figures)


def test_the_interval_is_that_of_draws_from_the_mixture():
    draw = np.random.default_rng(0)
    shifts, chances, noise = np.array([0.7, -0.2, 0.1]), np.array([0.3, 0.5, 0.1]), [-0.1, 0.25]
    cases = np.log1p((draw.random((200_000, 3)) < chances) @ np.expm1(shifts))
    errors = cases + draw.choice(noise, len(cases)) * draw.exponential(1 / np.log(10), len(cases))
    interval = mixture_of(shifts[None], chances[None]).interval(np.array([noise]))
    assert interval[0] == pytest.approx(np.quantile(errors, [0.05, 0.95]), abs=0.005)


def test_successes_near_the_edge_narrow_tight_without_a_memory_figure(main):
    known = UNKNOWN_STACK | {"framework": "megatron", "parallel": {"tp": 2, "zero": 1}}
    jobs = [
        predict(known, training__seq_len=n, training__micro_batch=1).job
        for n in range(1024, 65536, 1024)
    ]
    before = perfmodel.predict_many(jobs)
    near = [answer.job for answer in before if 0.2 < answer.oom_probability < 0.6][-3:]
    store.add(
        [Run(id=str(n), job=job, measured=Measured(outcome="ok")) for n, job in enumerate(near)]
    )
    main("calibrate")
    fitting = [
        sum(a.verdict == "fits" for a in answers)
        for answers in (before, perfmodel.predict_many(jobs))
    ]
    assert len(near) == 3 and fitting[0] < fitting[1] < jobs.index(near[-1])


LORA = {
    "model": "llama-3.1-8b",
    "hardware": {"gpu": "A100-80GB"},
    "training": {"seq_len": 2048, "method": "lora", "recompute": "full"},
}


def lora(batch):
    return predict(LORA, training__micro_batch=batch)


def succeeded(answer, factor=1.0):
    measured = Measured(outcome="ok", allocated_gib=factor * answer.memory.allocated_gib.value)
    return Run(id=f"ok-{hash(answer.job)}", job=answer.job, measured=measured)


def test_good_runs_never_outvote_a_jobs_own_outcome(main):
    died = Run(id="died", job=lora(8).job, measured=Measured(outcome="oom"))
    store.add([*(succeeded(lora(batch)) for batch in range(1, 7)), died])
    main("calibrate")
    assert [lora(batch).verdict == "fits" for batch in (2, 8, 9)] == [True, False, False]


def test_a_job_that_ran_is_not_refused(main):
    assert lora(24).verdict == "oom"
    ran = Run(id="ran", job=lora(24).job, measured=Measured(outcome="ok"))
    store.add([*(succeeded(lora(batch)) for batch in range(1, 7)), ran])
    main("calibrate")
    assert lora(24).verdict != "oom"


def test_one_small_run_does_not_stop_a_job_that_fitted(main):
    before = lora(8)
    store.add([succeeded(lora(1), 1.35)])
    main("calibrate")
    assert (before.verdict, lora(8).verdict) == ("fits", "tight")
    assert lora(8).memory.allocated_gib.low < before.memory.allocated_gib.value


def test_two_choices_that_multiply_the_logits_are_tried_together():
    job = {"framework": "pytorch", "model": "llama-3.2-1b", "hardware": {"gpu": "RTX 4090"}}
    job["training"] = LORA["training"] | {"seq_len": 4096, "micro_batch": 4, "compile": True}
    assert (
        predict(job, training__loss_style="upcast", training__compile_loss=False).verdict == "oom"
    )
    assert predict(job).verdict == "tight"


def test_what_a_trainers_config_says_is_not_asked(tmp_path):
    path = tmp_path / "sft.yaml"
    path.write_text(
        "model_name_or_path: Qwen/Qwen2.5-7B\nmax_length: 512\noptim: adamw_torch\n"
        "fsdp: full_shard auto_wrap\ngradient_accumulation_steps: 4\n"
        "accelerator_config: {gradient_accumulation_kwargs: {sync_each_batch: true}}\n"
    )
    job = perfmodel.predict(path, gpu="H100", gpus=8).job
    assert (job.training.optimizer_impl, job.parallel.unsharded_accumulation) == ("foreach", False)
