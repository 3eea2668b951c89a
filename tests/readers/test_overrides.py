"""`--set` and `overrides` take fields, their last names, and the keys of the user's own files."""

import pytest

import perfmodel
from perfmodel.cli.job_arguments import overrides
from perfmodel.layouts.space import Space
from perfmodel.readers.read import load_all, read
from perfmodel.readers.write_back import allowed_values, expressible, keys_to_write
from perfmodel.spec.edits import edits
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.resolve import resolve_draft
from tests.readers.test_write_back import CHANGES, CONFIGS, compared

OWN = ["swift.sh", "swift-megatron.sh", "megatron-mask.sh", "verl/lora.yaml", "trl-grpo-vllm.yaml"]
AXOLOTL = {"base_model": "Qwen/Qwen3-8B", "sequence_len": 512, "optimizer": "adamw_torch"}
SCRIPT = """
from trl import SFTConfig, SFTTrainer
args = SFTConfig(per_device_train_batch_size=4, max_length=2048, bf16=True)
SFTTrainer(model="Qwen/Qwen3-8B", args=args).train()
"""


def assert_printed_keys_give_their_jobs(paths):
    sources = [source for path in paths for source in load_all(path)]
    for gpus in (8, 64, 512):
        hardware = {"hardware.gpu": "H100", "hardware.gpus": gpus}
        try:
            job = resolve_draft(draft := read(sources, hardware)).job
            break
        except InvalidJob:
            continue
    space, values, tried = Space(draft, job), allowed_values(draft), 0
    for change in CHANGES:
        is_allowed = all(value in values.get(name, [value]) for name, value in change.items())
        if (
            is_allowed
            and change.keys() <= expressible(draft)
            and (promised := space.variant(change))
        ):
            keys = keys_to_write(draft, job, space.whole(change))
            keys = {
                key: keys[key]
                for key in keys
                if key not in space.whole(change).keys() - expressible(draft)
            }
            if not keys:
                continue
            typed = overrides(None, None, None, None, edits(keys))
            found = resolve_draft(read(sources, hardware | typed)).job
            assert compared(found) == compared(promised), typed
            tried += 1
    assert tried > 2


@pytest.mark.parametrize("names", CONFIGS, ids="+".join)
def test_the_keys_of_a_real_config_are_taken_as_printed(shared, names):
    assert_printed_keys_give_their_jobs([shared / "configs" / name for name in names])


@pytest.mark.parametrize("name", OWN)
def test_so_are_those_of_scripts_and_of_grpo(files, name):
    assert_printed_keys_give_their_jobs([files / name])


def test_so_are_the_arguments_of_a_python_script(saved):
    assert_printed_keys_give_their_jobs([saved(SCRIPT, "train.py")])


@pytest.mark.parametrize("name", ["llama-8b.yaml", "configs/axolotl-lora.yaml"])
def test_a_suggestion_s_keys_give_its_answer(request, name):
    path = request.config.rootpath / "examples" / name
    ways = perfmodel.predict(path, gpu="L4", gpus=1).suggestions
    assert ways
    for way in ways:
        for keys in (way.own_keys, overrides(None, None, None, None, edits(way.own_keys))):
            found = perfmodel.predict(path, gpu="L4", gpus=1, overrides=keys)
            assert (found.verdict, compared(found.job)) == ("fits", compared(way.answer.job))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"seq_len": "64", "micro-batch": 2}, {"seq_len": 64, "micro_batch": 2}),
        ({"engine": "fsdp2", "gpus": 2}, {"engine": "fsdp2"}),
        ({"optimizer": "adamw_bnb_8bit"}, {"optimizer": "adamw-8bit"}),
        ({"optimizer": "adamw-8bit"}, {"optimizer": "adamw-8bit"}),
        ({"micro_batch_size": "3", "learning_rate": "1e-5"}, {"micro_batch": 3}),
        ({"deepspeed": "ds.json", "zero_optimization.stage": "3", "gpus": 2}, {"zero": 3}),
        ({"deepspeed": "ds.json", "ds.json: zero_optimization.stage": 1, "gpus": 2}, {"zero": 1}),
    ],
)
def test_last_names_and_own_keys(understood, saved, given, expected):
    saved({"zero_optimization": {"stage": 2}}, "ds.json")
    understood(saved(AXOLOTL), overrides=given, **expected)


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("sequence_length", "nor a key of .* Did you mean sequence_len"),
        ("training.seq_length", "not a field of a job. Did you mean training.seq_len"),
        ("ds.json: zero_optimization.stage", "ds.json is not among the files"),
    ],
)
def test_any_other_key_is_refused(saved, key, said):
    with pytest.raises(InvalidJob, match=said):
        perfmodel.predict(saved(AXOLOTL), gpu="H100", overrides={key: 0})
