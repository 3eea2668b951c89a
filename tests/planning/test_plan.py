from pathlib import Path

import pytest
import yaml

import perfmodel
from perfmodel.api import read_draft
from perfmodel.layouts.space import Space
from perfmodel.spec.fields import flatten, value_of
from perfmodel.spec.layout import mesh_of
from perfmodel.spec.resolve import resolve, resolve_draft

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL, LARGE = EXAMPLES / "llama-8b.yaml", EXAMPLES / "llama-70b-megatron.yaml"
TRL = EXAMPLES / "configs" / "trl-sft.yaml"
CHAT = {
    "base_model": "Qwen/Qwen3-8B",
    "load_in_4bit": True,
    "adapter": "qlora",
    "lora_r": 32,
    "lora_target_linear": True,
    "sequence_len": 8192,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "gradient_checkpointing": True,
    "flash_attention": True,
    "optimizer": "adamw_bnb_8bit",
    "bf16": "auto",
}


def job(framework, model="llama-3.1-8b", gpus=16, **training):
    return {
        "model": model,
        "framework": framework,
        "hardware": {"gpu": "H100", "gpus": gpus},
        "training": {"seq_len": 4096, "global_batch": 64, **training},
    }


def layouts(source, **overrides):
    draft = read_draft([source], overrides)
    return [job for _, job in Space(draft, resolve_draft(draft).job).layouts()]


def speed(answer):
    return answer.throughput.tokens_per_s.value


@pytest.mark.parametrize("framework", ["transformers", "megatron", "torchtitan", "nanotron"])
def test_the_winner_is_within_a_few_percent_of_all_layouts_that_fit(framework):
    answers = perfmodel.predict_many(layouts(job(framework)))
    fastest = max(speed(answer) for answer in answers if answer.verdict == "fits")
    assert speed(perfmodel.plan(job(framework)).candidates[0]) == pytest.approx(fastest, rel=0.05)


def test_candidates_fit_keep_the_batch_and_are_what_predict_says_of_them():
    candidates = perfmodel.plan(LARGE, top=None).candidates
    assert [speed(each) for each in candidates] == sorted(map(speed, candidates), reverse=True)
    assert {each.job.training.global_batch for each in candidates} == {256}
    assert len({each.job for each in candidates}) == len(candidates) > 10
    again = perfmodel.predict_many(each.job.to_dict() for each in candidates)
    assert {answer.verdict for answer in again} == {"fits"}
    assert list(map(speed, again)) == pytest.approx(list(map(speed, candidates)))


def test_tight_layouts_are_listed_only_when_asked_for():
    found = perfmodel.plan(LARGE, top=None, tight=True).candidates
    assert {each.verdict for each in found} == {"fits", "tight"}


def test_a_framework_is_given_only_layouts_that_it_runs():
    trl = layouts(TRL, **{"hardware.gpu": "H100", "hardware.gpus": 8})
    assert {(job.parallel.tp, job.parallel.pp, job.parallel.cp) for job in trl} == {(1, 1, 1)}
    assert {job.parallel.zero for job in trl} == {0, 1, 2, 3}
    assert {job.training.recompute for job in trl} == {"none", "full"}

    megatron = layouts(job("megatron", "mixtral-8x7b", seq_len=8192))
    for axis in ("tp", "pp", "cp", "ep", "chunks"):
        assert max(getattr(job.parallel, axis) for job in megatron) > 1
    for each in megatron:
        parallel = each.parallel
        assert parallel.zero <= 1
        assert parallel.tp <= 8
        assert parallel.sp == (parallel.tp > 1)
        assert 16 % (parallel.ep * (parallel.etp or parallel.tp) * parallel.pp) == 0
        assert parallel.chunks == 1 or each.training.grad_accum % parallel.pp == 0


def test_a_plain_transformers_job_is_split_only_if_its_file_already_is():
    assert {each.parallel.dp for each in layouts(job("transformers"))} == {16}
    split = layouts(job("transformers"), **{"parallel.tp": 2, "parallel.zero": 1})
    assert {each.parallel.tp for each in split} == {1, 2, 4, 8}


def test_megatron_is_told_the_end_stages_where_layers_do_not_divide():
    found = [each.parallel for each in layouts(job("megatron", "llama-3.1-405b"))]
    assert {(p.first_stage_layers, p.last_stage_layers) for p in found if p.pp == 16} == {(7, 7)}


def test_a_precision_that_the_user_spelt_out_is_kept():
    found = layouts(job("transformers", precision="bf16-amp"))
    assert {each.training.precision for each in found} == {"bf16-amp"}


@pytest.mark.parametrize("framework", ["other", "megatron"])
def test_the_keys_written_into_a_job_file_give_the_layout(framework):
    fields = flatten(job(framework, gpus=8, recompute="full", recompute_fraction=0.5))
    fields["parallel.zero"] = 3
    for candidate in perfmodel.plan(fields, top=None).candidates:
        assert resolve(fields | candidate.own_keys) == candidate.job


def test_hardware_is_compared_at_one_global_batch():
    plan = perfmodel.plan(SMALL, gpu=["A100-80GB", "h100", "H100"], gpus="1-8", fix="offload")
    assert [(each.gpu, each.gpus) for each in plan.hardware] == [
        (gpu, count) for gpu in ("A100-80GB", "H100") for count in (1, 2, 4, 8)
    ]
    assert {each.job.training.global_batch for each in plan.candidates} == {16}
    fitting = [each.gpus for each in plan.hardware if each.best]
    assert 1 < plan.fewest_gpus.job.hardware.gpus == min(fitting) < 8
    assert plan.candidates[0].job.hardware.gpu == "H100"


def test_the_keys_keep_that_batch_on_fewer_gpus():
    plan = perfmodel.plan(TRL, gpu="B200", gpus=[2, 8])
    keys = yaml.safe_load(TRL.read_text()) | plan.fewest_gpus.own_keys
    assert plan.global_batch == 64
    assert keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"] * 2 == 64


def test_a_layout_that_cannot_run_on_the_new_count_is_replaced():
    assert perfmodel.plan(LARGE, gpu="B200", gpus=16).candidates[0].job.hardware.gpus == 16


def test_more_gpus_than_samples_split_the_model():
    first = perfmodel.plan(job("megatron", gpus=128)).candidates[0].job
    assert (first.hardware.gpus, first.training.global_batch) == (128, 64)


def test_a_count_that_the_batch_does_not_divide_says_what_would():
    plan = perfmodel.plan(TRL, gpu="H100", gpus=[3, 8])
    assert plan.hardware[0].tried == 0
    assert any("training.global_batch=66" in warning for warning in plan.warnings)


def test_days_and_cost_follow_from_the_speed():
    plan = perfmodel.plan(SMALL, gpu="A100-80GB,H100", tokens="2B", price="h100=30, a100-80gb=$1")
    for each in plan.candidates:
        hours = 2e9 / speed(each) / 3600
        assert each.days == pytest.approx(hours / 24)
        assert each.cost == pytest.approx(
            hours * 8 * (30 if each.job.hardware.gpu == "H100" else 1)
        )
    assert plan.cheapest.job.hardware.gpu == "A100-80GB"


def test_a_card_is_tried_with_savings_before_it_is_ruled_out():
    plan = perfmodel.plan(CHAT, gpu="RTX 4090,B200", price=[0.4, 5])
    assert plan.cheapest.job.hardware.gpu == "RTX 4090"
    assert (plan.cheapest.job.training.loss, plan.cheapest.job.training.offload) == ("chunked", ())
    assert plan.candidates[0].job.training.loss == "standard"
    assert perfmodel.predict(CHAT | plan.cheapest.own_keys, gpu="RTX 4090").verdict == "fits"
    assert not perfmodel.plan(CHAT, gpu="RTX 4090", fix="loss,offload").candidates


def test_no_more_is_offloaded_than_a_layout_needs():
    assert perfmodel.plan(SMALL, gpus=1).candidates[0].job.training.offload == ("optimizer",)


def test_all_cards_leaves_out_those_without_the_precision_and_needs_no_price_for_each():
    source = job("transformers", "gpt2", seq_len=64, global_batch=2, precision="fp8")
    plan = perfmodel.plan(source, gpu="all", gpus=[1, 2], price="H100=3,L4=9,T4=0.01")
    tried = {(each.gpu, each.gpus) for each in plan.hardware}
    assert {("H100", 1), ("H100", 2), ("B200", 2)} <= tried
    assert not {"T4", "A100-80GB"} & {gpu for gpu, _ in tried}
    assert "lack of fp8: T4" in plan.warnings[0]
    assert plan.cheapest.job.hardware.gpu == "H100"


@pytest.mark.parametrize(
    "name",
    [f"parallel.{name}" for name in ("dp", "tp", "pp", "cp", "ep", "chunks", "zero", "sp")]
    + [f"training.{name}" for name in ("micro_batch", "grad_accum", "recompute")],
)
def test_a_fixed_field_stays_while_the_others_are_searched(name):
    source = job("megatron", "qwen3-30b-a3b", 8, seq_len=8192, global_batch=8, recompute="full")
    source["parallel"] = {"tp": 2, "sp": True, "pp": 2, "chunks": 2, "ep": 2, "zero": 1}
    plan = perfmodel.plan(source, gpu="B300", fix=name, top=None)
    assert len(plan.candidates) > 1
    own = value_of(plan.hardware[0].current.job, name)
    assert {value_of(each.job, name) for each in plan.candidates} == {own}


def test_fix_takes_the_files_own_keys_and_the_plans_global_batch():
    fixed = ["per_device_train_batch_size", "global_batch"]
    plan = perfmodel.plan(TRL, gpu="B200", gpus=[2, 4], fix=fixed)
    assert all(each.best for each in plan.hardware)
    assert not any("per_device_train_batch_size" in each.own_keys for each in plan.candidates)


def test_a_large_mixture_of_experts_gets_a_layout_that_people_launch():
    source = job("megatron", "qwen3-235b-a22b", 256, global_batch=2048)
    source["parallel"] = {"tp": 2, "sp": True, "pp": 8, "chunks": 4, "ep": 32, "zero": 1}
    plan = perfmodel.plan(source, top=None, tight=True)
    for each in plan.candidates:
        assert each.job.parallel.cp == 1 < each.job.parallel.ep
    assert plan.hardware[0].best.job.parallel.pp <= 16
    assert plan.hardware[0].current.job in [each.job for each in plan.candidates]


def test_a_split_that_gains_little_is_listed_only_for_a_job_that_has_it():
    source = job("megatron", "qwen2.5-0.5b", 2, global_batch=8)
    plain = perfmodel.plan(source, top=None).candidates
    assert {mesh_of(each.job) for each in plain} == {(1, 1, 1, 1, 1)}
    split = perfmodel.plan(source, overrides={"parallel.cp": 2}, top=None).candidates
    assert {each.job.parallel.cp for each in split} == {1, 2}


def test_a_candidate_says_what_its_launch_needs():
    source = {"model_name_or_path": "meta-llama/Llama-3.1-8B", "finetuning_type": "full"}
    source |= {"stage": "sft", "template": "llama3", "cutoff_len": 1024, "bf16": True}
    assert "FORCE_TORCHRUN" in perfmodel.plan(source, gpu="H100", gpus=1).candidates[0].note


def test_when_nothing_fits_it_finds_more_gpus_and_other_ways():
    plan = perfmodel.plan(job("transformers", "llama-3.3-70b", gpus=4))
    assert plan.candidates == []
    assert plan.hardware[0].closest.verdict == "oom"
    count = plan.more_gpus.job.hardware.gpus
    assert plan.more_gpus.verdict == "fits"
    assert not perfmodel.plan(job("transformers", "llama-3.3-70b", gpus=count // 2)).candidates
    assert plan.suggestions


def test_more_gpus_are_found_for_a_job_that_fixes_no_batch():
    small = {"model": "llama-3.3-70b", "hardware": {"gpu": "H100"}, "training": {"seq_len": 2048}}
    more = perfmodel.plan(small, fix="offload").more_gpus
    assert more.verdict == "fits"
    assert more.job.training.global_batch == more.job.hardware.gpus > 8


@pytest.mark.parametrize(
    ("gpus", "counts"),
    [("4, 8", [4, 8]), ("8-48", [8, 16, 32, 48]), ("1,024", [1024]), (["8", 4, "4"], [4, 8])],
)
def test_counts_are_read_as_meant(gpus, counts):
    plan = perfmodel.plan(job("litgpt", "gpt2", seq_len=64, global_batch=3072), gpus=gpus)
    assert [each.gpus for each in plan.hardware] == counts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": "4,many"}, "--gpus is 'many'"),
        ({"gpus": 0}, "--gpus is 0"),
        ({"gpus": ","}, "--gpus is empty"),
        ({"gpus": range(1, 200)}, "the limit is 128"),
        ({"gpu": "H100,H1000"}, "H1000"),
        ({"tokens": "-1"}, "--tokens"),
        ({"tokens": "nan"}, "--tokens"),
        ({"price": 0}, "--price"),
        ({"gpu": "H100,L4", "price": "H100=2"}, "what L4 costs"),
        ({"gpu": "H100,L4", "price": [1, 2, 3]}, "one for each"),
        ({"fix": "recompue"}, "Did you mean recompute"),
        ({"fix": "parallel.cp=1"}, "value with --set"),
        ({"top": 0}, "top is 0"),
        ({"overrides": {"parallel.tp": 3}}, "parallel.tp is 3"),
    ],
)
def test_bad_input_names_the_flag(options, message):
    with pytest.raises(perfmodel.InvalidJob, match=message):
        perfmodel.plan(SMALL, **options)


@pytest.mark.parametrize(
    ("framework", "parallel"),
    [("transformers", {"zero": 3}), ("megatron", {"chunks": 8, "sp": True, "tp": 2})],
)
def test_a_candidates_change_set_on_the_job_file_gives_its_job(framework, parallel):
    source = job(framework, "qwen2.5-0.5b", 4, global_batch=4) | {"parallel": parallel}
    candidates = perfmodel.plan(source, top=None).candidates
    assert len({each.job.parallel for each in candidates}) >= 4
    for each in candidates:
        assert resolve_draft(read_draft([source], each.change)).job == each.job
