"""Writing `own_keys` into the user's files must give the job that was suggested."""

import json
import shutil

import pytest
import yaml

import perfmodel
from perfmodel.physics.stages import stage_layers
from perfmodel.readers.read import read
from perfmodel.readers.write_back import (
    allowed_values,
    can_run,
    companions,
    expressible,
    keys_to_write,
)
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import load_document
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.revision import revise

CHANGES = [
    {"training.micro_batch": 1},
    {"training.micro_batch": 2},
    {"training.micro_batch": 2, "training.grad_accum": 4},
    {"training.micro_batch": 4, "training.grad_accum": 1},
    {"training.seq_len": 256},
    {"training.recompute": "full"},
    {"training.recompute": "selective"},
    {"training.recompute": "none"},
    {"training.optimizer": "adamw-8bit"},
    {"training.optimizer": "adamw-4bit"},
    {"training.optimizer": "muon"},
    {"training.compile": True},
    {"training.dense_mask": False},
    {"training.recompute": "selective", "training.recompute_modules": ("mlp", "norms")},
    {"training.loss": "chunked"},
    {"training.attention": "flash"},
    {"training.method": "lora"},
    {"training.method": "qlora"},
    {"training.offload": ("activations",)},
    {"training.offload": ("optimizer",), "parallel.zero": 2},
    {"training.offload": ("optimizer", "params"), "parallel.zero": 3},
    *({"parallel.zero": zero} for zero in range(4)),
    {"parallel.tp": 4},
    {"parallel.pp": 2},
    {"parallel.pp": 2, "parallel.chunks": 2},
    {"parallel.pp": 1},
    {"parallel.pp": 4, "parallel.chunks": 1},
    {"parallel.cp": 2},
    {"parallel.dispatcher": "deepep"},
]
COMPARED = {
    "training": """seq_len micro_batch grad_accum global_batch precision optimizer recompute
        recompute_fraction method loss lora_rank lora_dropout quantization offload frozen_layers
        images image_tokens recompute_modules saved_modules dense_mask compile compile_loss""",
    "parallel": "dp tp pp cp ep zero chunks dispatcher",
}
TRL = "trl/recipes/zephyr-7b-beta/sft/config_full.yaml"
CONFIGS = [
    ("axolotl/examples/llama-3/lora-8b.yml",),
    ("axolotl/examples/llama-3/fft-8b-liger-fsdp.yaml",),
    ("axolotl/examples/mistral/mixtral/mixtral.yml",),
    ("axolotl/examples/distributed-parallel/qwen3-8b-fsdp-tp-cp.yaml",),
    ("llama-factory/examples/train_full/qwen3_full_sft.yaml",),
    ("llama-factory/examples/train_lora/qwen3_lora_dpo.yaml",),
    ("llama-factory/examples/megatron/qwen3_moe_full.yaml",),
    ("llama-factory/examples/v1/train_full/train_full_ulysses_cp.yaml",),
    (TRL,),
    (TRL, "trl/recipes/accelerate_configs/zero3.yaml"),
    (TRL, "accelerate/fsdp2.yaml"),
    (TRL, "accelerate/fsdp_config_offload.yaml"),
    (TRL, "deepspeed/zero_stage1_config.json"),
    ("torchtune/qwen3/8B_full.yaml",),
    ("torchtune/gemma2/2B_lora.yaml",),
    ("torchtitan/llama3_8b.toml",),
    ("torchtitan/2024/llama2_70b.toml",),
    ("nanotron/finemath/openwebmath.yaml",),
    ("litgpt/tinyllama.yaml",),
    ("megatron/gpt3_15b_8t_release.yaml",),
    ("megatron/deepseekv3_proxy_flex_tp1pp4emp16etp1cp1_release.yaml",),
]


def write_keys(keys, main):
    for key, value in keys.items():
        file, _, key = key.rpartition(": ")
        path = main
        if file:
            path = next(top / file for top in main.parents if (top / file).is_file())
        document = section = load_document(path)
        *parents, last = ["MODEL_ARGS", key] if key.startswith("--") else key.split(".")
        for parent in parents:
            section[parent] = section.get(parent) or {}
            section = section[parent]
        section[last] = value
        path.write_text(json.dumps(document))


def compared(job):
    return {"stage_layers": stage_layers(job)} | {
        key: getattr(getattr(job, part), key)
        for part, keys in COMPARED.items()
        for key in keys.split()
    }


def copied(shared, names, folder):
    """The configs as JSON, with the DeepSpeed files that they may name."""
    for own in ("axolotl/deepspeed_configs", "llama-factory/examples/deepspeed"):
        shutil.copytree(
            shared / "configs" / own,
            folder / own.partition("/")[2],
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
        (folder / own.partition("/")[2]).chmod(0o755)
    paths = [folder / f"{index}.json" for index in range(len(names))]
    for name, path in zip(names, paths, strict=True):
        path.write_text(json.dumps(load_document(shared / "configs" / name)))
    return paths


def assert_round_trips(fresh_files, gpus):
    hardware = {"hardware.gpu": "H100", "hardware.gpus": gpus}
    draft = read(fresh_files(), hardware)
    job = resolve_draft(draft).job
    fields, values = expressible(draft), allowed_values(draft)
    wrong, tried = [], 0
    for change in CHANGES:
        if any(
            name not in fields or new not in values.get(name, [new]) for name, new in change.items()
        ):
            continue
        change = change | companions(draft, job, change)
        try:
            after = revise(job, change)
        except InvalidJob:
            continue
        if not can_run(draft, after):
            continue
        wanted = compared(after)
        paths = fresh_files()
        keys = keys_to_write(draft, job, change)
        write_keys(keys, paths[0])
        got = compared(resolve_draft(read(paths, hardware)).job)
        tried += 1
        if got != wanted:
            wrong.append(
                (
                    change,
                    keys,
                    {key: (wanted[key], got[key]) for key in got if got[key] != wanted[key]},
                )
            )
    assert not wrong, "\n".join(map(str, wrong))
    assert tried >= 3


@pytest.mark.parametrize("names", CONFIGS, ids=lambda names: names[-1])
def test_the_keys_written_into_the_files_give_the_changed_job(shared, tmp_path, names):
    many = names[0].startswith(("nanotron", "megatron", "torchtitan"))
    assert_round_trips(lambda: copied(shared, names, tmp_path), 64 if many else 8)


@pytest.mark.parametrize("name", ["vlm", "frozen", "muon", "shared-expert", "unsloth-lf"])
def test_images_frozen_layers_and_unsloth_survive_a_change(files, saved, name):
    text = (files / f"{name}.yaml").read_text().replace("-bnb-4bit", "")
    assert_round_trips(lambda: [saved(yaml.safe_load(text))], 1)


MEGATRON = {"num_layers": 16, "hidden_size": 1024, "num_attention_heads": 16, "seq_length": 512}
MEGATRON |= {"vocab_size": 32000, "micro_batch_size": 1, "global_batch_size": 64, "bf16": True}
LAYERS = [f"layers.{index}" for index in range(32)]
PIPED = MEGATRON | {"pipeline_model_parallel_size": 2}


@pytest.mark.parametrize(
    "config",
    [
        PIPED
        | {"pipeline_model_parallel_layout": "Et*3|(t*5|)*2t*3L", "recompute_activations": True},
        PIPED
        | {
            "num_layers": 14,
            "account_for_embedding_in_pipeline_split": True,
            "account_for_loss_in_pipeline_split": True,
        },
        MEGATRON | {"num_experts": 8, "moe_layer_recompute": True},
        MEGATRON | {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]},
        {"model": {"name": "llama3", "flavor": "8B"}, "compile": {"components": ["loss"]}}
        | {
            "parallelism": {"pipeline_parallel_degree": 2, "pipeline_parallel_layers_per_stage": 17}
        },
        {"model": {"name": "llama3", "flavor": "8B"}}
        | {
            "parallelism": {
                "pipeline_parallel_degree": 2,
                "module_fqns_per_model_part": [LAYERS[:20], LAYERS[20:]],
            }
        },
    ],
)
def test_stages_and_recomputed_modules_survive_a_change(saved, config):
    assert_round_trips(lambda: [saved(config)], 8)


CUT = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
LIGER, SWANLAB = "axolotl.integrations.liger.LigerPlugin", "axolotl.integrations.SwanLabPlugin"


def keys_for(tmp_path, document, change, gpus=1):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(document))
    draft = read([path], {"hardware.gpu": "H100", "hardware.gpus": gpus})
    return keys_to_write(draft, resolve_draft(draft).job, change)


def test_a_smaller_micro_batch_comes_with_the_accumulation_that_keeps_the_global_batch(tmp_path):
    config = {"base_model": "gpt2", "micro_batch_size": 4, "gradient_accumulation_steps": 2}
    assert keys_for(tmp_path, config, {"training.micro_batch": 1}) == {
        "micro_batch_size": 1,
        "gradient_accumulation_steps": 8,
    }


def test_a_key_keeps_the_spelling_of_the_users_version(tmp_path):
    config = {"model_name_or_path": "gpt2", "max_seq_length": 512}
    assert keys_for(tmp_path, config, {"training.seq_len": 256}) == {"max_seq_length": 256}


def test_a_job_file_gets_the_fields_that_would_otherwise_clash(tmp_path):
    job = {"model": "gpt2", "training": {"seq_len": 64, "micro_batch": 2}, "parallel": {"dp": 4}}
    assert keys_for(tmp_path, job, {"parallel.tp": 2}, gpus=4) == {
        "parallel.tp": 2,
        "parallel.dp": 2,
        "training.grad_accum": 2,
    }


def test_a_framework_is_offered_only_what_it_can_run():
    trl = read([{"model_name_or_path": "gpt2", "max_length": 64}])
    megatron = read([{"model": "gpt2", "framework": "megatron"}])
    assert "parallel.pp" not in expressible(trl)
    assert "selective" not in allowed_values(trl)["training.recompute"]
    assert "parallel.pp" in expressible(megatron)
    assert "training.method" not in expressible(megatron)
    assert allowed_values(megatron)["parallel.zero"] == (0, 1)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ({}, {"plugins": [CUT]}),
        ({"plugins": [SWANLAB]}, {"plugins": [SWANLAB, CUT]}),
        ({"plugins": [CUT], "cut_cross_entropy": False}, {"cut_cross_entropy": True}),
        ({"chunked_cross_entropy": True}, {"chunked_cross_entropy": False, "plugins": [CUT]}),
        (
            {"plugins": [LIGER], "liger_cross_entropy": True},
            {"liger_cross_entropy": False, "liger_fused_linear_cross_entropy": True},
        ),
    ],
)
def test_axolotls_chunked_loss_keeps_the_plugins_and_is_the_only_loss(tmp_path, config, keys):
    config = {"base_model": "gpt2", "sequence_len": 512, **config}
    assert keys_for(tmp_path, config, {"training.loss": "chunked"}) == keys


def test_axolotls_evaluation_batch_does_not_grow_with_the_micro_batch(tmp_path):
    config = {"base_model": "gpt2", "gradient_accumulation_steps": 4, "val_set_size": 0.1}
    assert keys_for(tmp_path, config, {"training.micro_batch": 4}) == {
        "micro_batch_size": 4,
        "eval_batch_size": 1,
        "gradient_accumulation_steps": 1,
    }


@pytest.mark.parametrize(("written", "used"), [(16, 32), (104, 96)])
def test_litgpt_gets_the_global_batch_that_was_answered(tmp_path, written, used):
    train = {"global_batch_size": written, "micro_batch_size": 4, "max_seq_length": 512}
    config = {"model_name": "pythia-160m", "out_dir": "out", "train": train}
    assert keys_for(tmp_path, config, {"training.micro_batch": 1}, gpus=8) == {
        "train.micro_batch_size": 1,
        "train.global_batch_size": used,
    }


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_new_deepspeed_config_needs_the_memory_that_was_promised(tmp_path, zero):
    config = {"model_name_or_path": "qwen2.5-7b", "max_length": 512, "bf16": True}
    keys = keys_for(tmp_path, config, {"parallel.zero": zero}, gpus=8)
    before, after = (
        perfmodel.predict(each, gpu="H100", gpus=8) for each in (config, config | keys)
    )
    promised = perfmodel.predict(revise(before.job, {"parallel.zero": zero}))
    assert after.memory.allocated_gib.value == pytest.approx(
        promised.memory.allocated_gib.value, rel=1e-3
    )


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"parallel.pp": 4}, "M-M*M-M*/*-"),
        ({"parallel.chunks": 2}, "M-|M*|M-|M*/*-"),
        ({"parallel.stage_layers": (5, 3)}, "M-M*M|-M*/*-"),
    ],
)
def test_a_hybrids_stages_are_written_into_its_pattern(tmp_path, change, pattern):
    config = PIPED | {"hybrid_layer_pattern": "M-M|*M-M*/*-"}
    if "parallel.chunks" in change:
        change |= {"parallel.stage_layers": None}
    assert keys_for(tmp_path, config, change, gpus=8)["hybrid_layer_pattern"] == pattern


def test_axolotl_is_told_to_quantise_the_experts_that_were_predicted_so(tmp_path):
    config = {"base_model": "qwen3-30b-a3b", "adapter": "lora", "lora_target_linear": True}
    keys = keys_for(tmp_path, config, {"training.method": "qlora"})
    assert (keys["quantize_moe_experts"], keys["lora_target_linear"]) == (True, False)
    assert {"q_proj", "up_proj"} < set(keys["lora_target_modules"])


def test_unsloth_is_offered_none_of_what_it_decides_itself(files):
    own, plain = (
        read([files / "unsloth-lf.yaml"]),
        read([{"model": "gpt2", "framework": "unsloth"}]),
    )
    for draft in (own, plain):
        assert {"training.micro_batch", "training.method"} < expressible(draft)
        assert expressible(draft).isdisjoint({"training.recompute", "parallel.zero", "parallel.tp"})


def test_a_suggestion_for_unsloth_is_written_in_llama_factorys_keys(files, saved):
    config = load_document(files / "unsloth-lf.yaml") | {"per_device_train_batch_size": 64}
    keys = perfmodel.predict(saved(config), gpu="T4").suggestions[0].own_keys
    assert keys.keys() == {"per_device_train_batch_size", "gradient_accumulation_steps"}
    assert perfmodel.predict(saved(config | keys), gpu="T4").verdict == "fits"
