"""Several files and overrides, merged."""

import subprocess
import sys

import pytest

from perfmodel.readers.arguments import arguments_source
from perfmodel.readers.read import read
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.resolve import resolve_draft

JOB = {"model": "gpt2", "training": {"seq_len": 128, "micro_batch": 2}}
AXOLOTL = {"base_model": "gpt2", "sequence_len": 128, "micro_batch_size": 2}
SHAPE = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 3, "vocab_size": 100}
SHAPE |= {"num_attention_heads": 4, "intermediate_size": 128}


def test_a_plain_job_imports_no_framework_reader():
    code = (
        f"import sys; from perfmodel.readers.read import read; read([{JOB}]);"
        "print([name for name in sys.modules if 'readers.framework' in name])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"


def test_later_files_win_and_overrides_win_over_all(saved, understood):
    later = saved({"training": {"seq_len": 256, "micro_batch": 4}}, "later.yaml")
    overrides = {"training.micro_batch": 8}
    understood(saved(AXOLOTL), later, overrides=overrides, seq_len=256, micro_batch=8)
    understood(later, saved(AXOLOTL), seq_len=128, micro_batch=2)


def test_a_frameworks_default_gives_way_to_an_earlier_file_and_is_then_not_listed(
    saved, understood
):
    config = saved({"base_model": "gpt2"})
    assert "sequence_len: 512" in understood(config, seq_len=512).assumptions[0]
    draft = understood({"training": {"seq_len": 64}}, config, seq_len=64)
    assert "sequence_len" not in draft.assumptions[0]


def test_a_few_keys_in_a_further_file_add_to_the_framework_config(saved, understood):
    more = saved({"gradient_checkpointing": True, "micro_batch_size": 1}, "more.yaml")
    draft = understood(saved(AXOLOTL), more, recompute="full", micro_batch=1, seq_len=128)
    assert draft.origins["training.micro_batch"].file == str(more)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"hardware.gpus": 4}, {"dp": 4, "nodes": 1, "grad_accum": 2, "global_batch": 16}),
        ({"parallel.tp": 2}, {"dp": 8, "gpus": 16, "global_batch": 32}),
        ({"parallel.dp": 2}, {"gpus": 2, "nodes": 1}),
        ({"training.global_batch": 128}, {"grad_accum": 4}),
        ({"training.micro_batch": 1}, {"grad_accum": 2, "global_batch": 32}),
    ],
)
def test_an_override_does_not_clash_with_values_that_only_followed(understood, overrides, expected):
    whole = {
        "model": "gpt2",
        "hardware": {"gpus": 16, "nodes": 2},
        "parallel": {"dp": 16},
        "training": {"seq_len": 128, "micro_batch": 2, "grad_accum": 2, "global_batch": 64},
    }
    understood(whole, overrides=overrides, **expected)


def test_a_model_path_is_taken_from_beside_the_config(saved, understood):
    saved(SHAPE, "models/tiny/config.json")
    understood(saved({**AXOLOTL, "base_model": "models/tiny"}), layers=3, hidden=64)


def test_a_config_json_after_a_config_replaces_its_model(saved, understood):
    understood(saved(AXOLOTL), saved(SHAPE, "config.json"), layers=3, family="llama", seq_len=128)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"micro_batch_size": "two"}, r"config\.yaml: micro_batch_size is 'two': write a number"),
        ({"micro_batch_size": 0}, r"config\.yaml: micro_batch_size is 0: write a number from 1"),
        ({"sequence_len": {"a": 1}}, r"config\.yaml: sequence_len is a mapping"),
        ({"tensor_parallel_size": 5}, r"config\.yaml: tensor_parallel_size .* heads don't divide"),
        ({"base_model": "gpt22"}, r"config\.yaml: base_model: .*gpt2"),
        ({"load_in_4bit": True}, r"config\.yaml: load_in_4bit .* Add adapter"),
        ({"rl": "ebft"}, r"config\.yaml: rl: .*generation is not modelled"),
    ],
)
def test_an_error_names_the_users_own_file_and_key(saved, change, message):
    with pytest.raises(InvalidJob, match=message):
        resolve_draft(read([saved(AXOLOTL | change)], {"hardware.gpu": "H100"}))


def test_files_of_two_frameworks_or_of_none_are_refused(saved):
    other = saved({"finetuning_type": "lora"}, "other.yaml")
    with pytest.raises(InvalidJob, match=r"other\.yaml: .*LLaMA-Factory.*axolotl"):
        read([saved(AXOLOTL), other])
    with pytest.raises(InvalidJob, match=r"compose\.yaml: no key here, such as 'services'"):
        read([saved({"services": {"web": {}}}, "compose.yaml")])
    with pytest.raises(InvalidJob, match="never run"):
        read([saved("config = 1", "config.py")])


def test_a_key_that_no_reader_knows_counts_as_unmodelled(saved):
    keys = {"new_offload_trick": True, "gradient_checkpointng": True, "idle_trick": False}
    (note,) = read([saved({**AXOLOTL, **keys, "wandb_project": "x"})]).unmodelled
    assert "new_offload_trick" in note
    assert "gradient_checkpointng (did you mean gradient_checkpointing?)" in note
    assert "idle_trick" not in note
    assert "wandb" not in note


def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, understood):
    path = tmp_path / "config.yml"
    text = (
        "base_model: GPT2\r\nsequence_len: '1,024'\r\ngradient_checkpointing: Yes\r\nadapter: LoRA"
    )
    path.write_bytes(text.encode("utf-16"))
    understood(path, seq_len=1024, recompute="full", method="lora")


def test_training_arguments_are_read_and_the_callers_facts_close_the_questions():
    arguments = {
        "output_dir": "runs/dpo",
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 16,
        "eval_strategy": "steps",
        "optim": "adamw_bnb_8bit",
        "bf16": True,
        "fsdp": [],
        "fsdp_config": {"xla": False},
        "deepspeed": {"zero_optimization": {"stage": 2}, "train_batch_size": "auto"},
    }
    known = {"model": "gpt2", "hardware.gpu": "H100", "hardware.gpus": 2}
    assert len(read([arguments_source(arguments)], known).open_questions) == 2
    draft = read(
        [arguments_source(arguments)],
        known | {"training.seq_len": 64, "training.load_dtype": "bf16"},
    )
    job = resolve_draft(draft).job
    training = job.training
    assert (training.global_batch, training.eval_batch, training.objective) == (8, 16, "lm")
    assert (training.precision, training.recompute, job.parallel.zero) == ("bf16-master", "none", 2)
    assert not draft.open_questions
    assert not draft.unmodelled
