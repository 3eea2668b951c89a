import math
from pathlib import Path

import pytest

import perfmodel
from perfmodel.spec.fields import flatten

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL, LARGE = EXAMPLES / "llama-8b.yaml", EXAMPLES / "llama-70b-megatron.yaml"
LORA = {
    "model": "qwen2.5-7b",
    "hardware": {"gpu": "A100-40GB"},
    "training": {"seq_len": 512, "micro_batch": 2, "method": "lora"},
}
GRPO = {
    "model_name_or_path": "Qwen/Qwen2.5-1.5B-Instruct",
    "use_vllm": True,
    "vllm_mode": "colocate",
    "num_generations": 8,
    "max_prompt_length": 512,
    "max_completion_length": 1024,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "bf16": True,
}
VISION = {
    "model_name_or_path": "Qwen/Qwen2.5-VL-7B-Instruct",
    "image_max_pixels": 12845056,
    "freeze_vision_tower": False,
    "stage": "sft",
    "finetuning_type": "lora",
    "template": "qwen2_vl",
    "dataset": "mllm_demo",
    "cutoff_len": 2048,
    "per_device_train_batch_size": 1,
    "bf16": True,
}


@pytest.mark.parametrize("name", ["seq_len", "micro_batch"])
def test_each_candidate_fits_and_five_percent_more_does_not(name):
    field = f"training.{name}"
    candidates = perfmodel.plan(LORA, max=name).candidates
    sizes = [getattr(each.job.training, name) for each in candidates]
    assert sizes == sorted({*sizes})
    assert len(sizes) >= 3
    assert candidates[0].change.keys() <= {field, "training.global_batch"}
    for candidate, size in zip(candidates, sizes, strict=True):
        assert perfmodel.predict(LORA, overrides=candidate.own_keys).job == candidate.job
        assert candidate.verdict == "fits"
        larger = candidate.own_keys | {field: math.ceil(1.05 * size)}
        larger.pop("training.global_batch", None)
        assert perfmodel.predict_many([flatten(LORA) | larger])[0].verdict != "fits"


def test_lengths_divide_among_the_ranks_that_split_a_sample():
    split = {"parallel.tp": 4, "parallel.cp": 3, "hardware.gpus": 96, "training.seq_len": 12288}
    candidates = perfmodel.plan(LARGE, overrides=split, max="seq_len").candidates
    assert {each.job.training.seq_len % 24 for each in candidates} == {0}
    assert {(each.job.parallel.tp, each.job.parallel.cp) for each in candidates} == {(4, 3)}


def test_grpo_keeps_its_prompts_and_lengthens_the_completions():
    *_, most = candidates = perfmodel.plan(GRPO, gpu="H100", max="seq_len").candidates
    assert {each.job.generation.prompt_len for each in candidates} == {512}
    assert candidates[0].verdict == "fits"
    assert most.job.generation.completion_len == most.job.training.seq_len - 512 > 4096
    assert perfmodel.predict(GRPO | most.own_keys, gpu="H100").job.generation == most.job.generation


def test_grpo_batches_hold_whole_groups_and_a_default_that_they_rest_on_is_written_out():
    *_, most = candidates = perfmodel.plan(GRPO, gpu="H100", max="micro_batch").candidates
    assert {each.job.training.global_batch % 8 for each in candidates} == {0}
    assert candidates[0].verdict == "fits"
    assert most.own_keys["gradient_checkpointing"] is True


def test_images_that_the_length_cut_short_grow_with_it():
    own = perfmodel.plan(VISION, gpu="H100", max="seq_len").candidates[0]
    again = perfmodel.predict(VISION | {"cutoff_len": own.job.training.seq_len}, gpu="H100")
    assert own.job.training.image_tokens == again.job.training.image_tokens > 2048
    assert again.verdict == "fits"


def test_a_fixed_global_batch_bounds_the_micro_batch():
    plan = perfmodel.plan(LORA, max="micro_batch", fix="global_batch")
    assert [each.job.training.micro_batch for each in plan.candidates] == [2]
    assert "the global batch is fixed" in plan.warnings[0]


@pytest.mark.parametrize(
    ("source", "options", "length", "reason"),
    [
        (LORA, {"model": "gpt2"}, 1024, "its 1,024 learned positions"),
        (EXAMPLES / "configs/megatron-launch.sh", {"gpu": "B200"}, 8192, "max_position_embeddings"),
    ],
)
def test_a_limit_other_than_memory_is_named(source, options, length, reason):
    plan = perfmodel.plan(source, max="seq_len", **options)
    assert plan.candidates[-1].job.training.seq_len == length
    assert reason in plan.warnings[0]


def test_a_job_that_fits_at_no_size_still_comes_first():
    own, *rest = perfmodel.plan(SMALL, gpus=1, max="micro_batch").candidates
    assert (own.verdict, own.job.training.micro_batch) == ("oom", 1)
    assert {each.verdict for each in rest} == {"fits"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max": "layers"}, "Use seq_len or micro_batch"),
        ({"max": "seq_len", "fix": "seq_len"}, "Leave one out"),
        ({"max": "seq_len", "model": "vit-base"}, "an image model has none"),
    ],
)
def test_what_cannot_be_searched_is_refused(options, message):
    with pytest.raises(perfmodel.InvalidJob, match=message):
        perfmodel.plan(SMALL, **options)
