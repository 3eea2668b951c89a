"""Keys of TRL, the Trainer, DeepSpeed and accelerate that move memory, and by how much."""

import pytest

import perfmodel
from perfmodel.readers.read import read
from perfmodel.readers.write_back import keys_to_write
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.run import GIB

FSDP = {"model_name_or_path": "gpt2", "max_length": 64, "fsdp": "full_shard auto_wrap"}
TWO = {"hardware.gpus": 2}
H100 = {"hardware.gpu": "H100"}


@pytest.fixture
def answer(files):
    def predict(*names, gpus=1, **overrides):
        changes = {name.replace("__", "."): value for name, value in overrides.items()}
        paths = [files / name for name in names]
        return perfmodel.predict(*paths, gpu="B200", gpus=gpus, overrides=changes)

    return predict


@pytest.mark.parametrize(
    ("file", "term", "bytes_each"),
    [
        ("ds-ratio.json", "optimizer state", 8 / 2 * 0.7),
        ("ds-ratio.json", "master weights", 4 / 2 * 0.7),
        ("ds-persistence.json", "weights", 2 + 2 / 2),
        ("ds-bf16-states.json", "optimizer state", 4 / 2),
        ("ds-bf16-states.json", "master weights", 2 / 2),
        ("accelerate-fsdp-nowrap.yaml", "gathered weights", 2),
    ],
)
def test_bytes_of_a_parameter_on_two_gpus(answer, file, term, bytes_each):
    found = answer("trl-full-8b.yaml", file, gpus=2)
    expected = found.parameters.total * bytes_each / GIB
    assert found.memory.breakdown_gib[term] == pytest.approx(expected, rel=0.03)


def test_a_persistence_threshold_spares_larger_tensors(answer):
    files = ("trl-full-8b.yaml", "ds-persistence.json")
    found = answer(*files, gpus=2, parallel__persistence_threshold=5e6)
    keys_and_values = 32 * 2 * 4096 * 1024
    expected = (found.parameters.total + 2 * keys_and_values) / GIB
    assert found.memory.breakdown_gib["weights"] == pytest.approx(expected, rel=0.03)


def test_peft_wraps_the_layers_under_fsdp1(saved, understood):
    launcher = saved({"distributed_type": "FSDP", "num_processes": 2}, "accelerate.yaml")
    config = {"model_name_or_path": "gpt2", "max_length": 64}
    understood(saved(config), launcher, wraps_layers=False)
    understood(saved(config | {"use_peft": True}), launcher, wraps_layers=None)


def test_trl_widens_nothing_under_qlora_and_quantises_scales_only_if_asked(
    answer, saved, understood
):
    nested = answer("trl-qlora-70b.yaml").memory.allocated_gib.value
    plain = answer("trl-qlora-70b.yaml", training__double_quantization=False)
    assert nested == pytest.approx(42, abs=1)
    assert plain.memory.allocated_gib.value - nested == pytest.approx(3, abs=0.3)
    config = {"model_name_or_path": "gpt2", "use_peft": True, "load_in_4bit": True}
    understood(saved(config), double_quantization=False, upcast_frozen=True, adapter_dtype="bf16")


def test_packing_without_flash_attention_takes_a_dense_mask(answer):
    joined, rows = (
        answer("trl-packing-sdpa.yaml", **mask)
        for mask in ({}, {"training__packing_mask": "sample"})
    )
    assert joined.memory.allocated_gib.value > rows.memory.allocated_gib.value + 2
    assert joined.throughput.tokens_per_s.value < rows.throughput.tokens_per_s.value / 2


@pytest.mark.parametrize(
    ("keys", "loss"),
    [({}, "chunked"), ({"loss_type": "nll"}, "chunked"), ({"torch_dtype": "auto"}, "standard")],
)
def test_whole_logits_are_for_older_versions_of_trl(saved, understood, keys, loss):
    config = {"model_name_or_path": "gpt2", "max_length": 64, "gradient_checkpointing": True}
    draft = understood(saved(config | keys), loss=loss)
    assert len(draft.open_questions) == (loss == "chunked")


@pytest.mark.parametrize(
    ("keys", "engine", "offload"),
    [
        ({"fsdp_config": {"offload_params": True}}, "fsdp2", []),
        ({"fsdp_config": {"cpu_offload": True, "version": 1}}, "fsdp1", ["optimizer", "params"]),
        ({"fsdp": "hybrid_shard offload"}, "fsdp1", ["optimizer", "params"]),
    ],
)
def test_the_trainers_list_of_fsdp_options(saved, understood, keys, engine, offload):
    understood(saved(FSDP | keys), overrides=TWO, engine=engine, offload=offload)


def test_pefts_script_spells_the_length_its_own_way(saved, understood):
    understood(saved({"model_name_or_path": "gpt2", "max_seq_len": 96}), seq_len=96)


def test_a_scripts_pixel_limit_and_frozen_tower(saved, understood):
    config = {
        "model_name_or_path": "qwen2.5-vl-7b",
        "max_pixels": 784 * 64,
        "tune_mm_vision": False,
    }
    understood(saved(config), image_tokens=64, train_vision=False)


@pytest.mark.parametrize(
    "keys",
    [
        {"logits_to_keep": 1},
        {"dataset_packing_length": 9},
        {"accelerator_config": {"new_setting": True}},
        {"deepspeed": {"bf16": {"new_setting": True}}},
    ],
)
def test_no_harmless_pattern_swallows_a_key_that_only_begins_alike(saved, understood, keys):
    draft = understood(saved({"model_name_or_path": "gpt2", **keys}))
    assert "unknown to perfmodel" in draft.unmodelled[0]


def test_a_script_with_its_own_switch_for_adapters_decides_the_dtype(saved, understood):
    config = {"model_name_or_path": "gpt2", "packing": True, "bf16": True, "use_peft_lora": True}
    questions = understood(saved(config)).open_questions
    assert any("which dtype" in question.text for question in questions)


def test_a_ratio_keeps_the_plan_at_stage_3(files):
    paths = (files / "trl-full-8b.yaml", files / "ds-ratio.json")
    found = perfmodel.plan(*paths, gpu="B200", gpus=2).candidates
    assert {each.job.parallel.zero for each in found} == {3}


@pytest.mark.parametrize(
    ("keys", "loss"), [({"max_seq_length": 64}, "standard"), ({"max_length": 64}, "chunked")]
)
def test_liger_leaves_trls_own_loss_to_a_model_that_it_skips(saved, understood, keys, loss):
    config = saved({"model_name_or_path": "gpt2", "use_liger_kernel": True, **keys})
    assert "use_liger_kernel has no effect" in understood(config, loss=loss).warnings[0]


@pytest.mark.parametrize("key", ["lora", "lora_target_modules", "peft_type", "use_adalora"])
def test_any_key_of_adapters_leaves_the_method_open(saved, understood, key):
    draft = understood(saved({"model_name_or_path": "gpt2", key: "yes"}), method="full")
    assert any(question.text.startswith(key) for question in draft.open_questions)


def test_wrapping_is_written_into_accelerates_file(files):
    draft = read(
        [files / "trl-full-8b.yaml", launcher := files / "accelerate-fsdp-nowrap.yaml"], H100
    )
    keys = keys_to_write(draft, resolve_draft(draft).job, {"parallel.wraps_layers": True})
    assert keys == {f"{launcher}: fsdp_config.fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
