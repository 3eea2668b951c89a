from pprint import pformat

import pytest
import yaml

import perfmodel
from perfmodel.readers.own_files import OwnFiles
from perfmodel.readers.read import load_all
from perfmodel.readers.trial_keys import trial_keys
from perfmodel.readers.write_back import keys_to_write
from perfmodel.spec.errors import InvalidJob, NotModelled
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.revision import revise

H100 = {"hardware.gpu": "H100"}


@pytest.fixture
def launched(saved):
    """A GRPO command with further overrides, in which `@` stands for `actor_rollout_ref.`."""

    def save(more):
        command = (
            "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo @model.path=Qwen/Qwen3-8B"
            f" @actor.ppo_micro_batch_size_per_gpu=4 {more}"
        )
        return saved(command.replace("@", "actor_rollout_ref."), "run.sh")

    return save


def test_overrides_are_read_through_variables_and_arrays(files, understood):
    draft = understood(
        files / "verl/fsdp.sh",
        objective="grpo",
        seq_len=3072,
        global_batch=512,
        rollout_batch=2048,
        logprob_batch=32,
        precision="bf16-amp",
    )
    assert not draft.unmodelled
    assert "mean_seq_len" in draft.open_questions[0].text


def test_a_budget_of_tokens_is_as_many_samples_as_fill_it(files, understood):
    understood(files / "verl/lora.yaml", micro_batch=4, cp=2, global_batch=512, lora_rank=32)
    shorter = {"training.mean_seq_len": 1700}
    understood(files / "verl/lora.yaml", overrides=shorter, micro_batch=16)
    draft = understood(files / "verl/megatron.sh", framework="megatron", micro_batch=4, sp=True)
    assert any("taken as vLLM" in text for text in draft.assumptions)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("@actor.ppo_micro_batch_size=16 trainer.nnodes=2", {"micro_batch": 1, "gpus": 16}),
        ("@actor.fsdp_config.fsdp_size=4", {"shard_group": 4}),
        ("model_engine=megatron ++@model.lora.rank=8", {"zero": 1, "lora_rank": 8}),
        (
            "@model.lora_rank=8 @model.target_modules='[q_proj,v_proj]'",
            {"lora_targets": ["q", "v"]},
        ),
        ("@model.path=Qwen/Qwen2.5-VL-7B-Instruct", {"images": 1, "train_vision": True}),
    ],
)
def test_each_override_gives_its_fields(launched, understood, more, expected):
    assert not understood(launched(more), **expected).unmodelled


def test_a_config_that_the_command_starts_from_lies_beneath_it(launched, saved, understood):
    script = launched("--config-path=$(pwd)/conf --config-name=mine data.max_prompt_length=100")
    assert "not found" in understood(script, seq_len=612).unmodelled[0]
    lengths = {"max_prompt_length": 7, "max_response_length": 900}
    saved({"defaults": ["ppo_megatron_trainer", "_self_"], "data": lengths}, "conf/mine.yaml")
    assert not understood(script, seq_len=1000, framework="megatron").unmodelled


@pytest.mark.parametrize("more", ["algorithm.adv_estimator=gae", "critic.enable=True"])
def test_a_critic_is_refused(launched, more):
    with pytest.raises(NotModelled, match="PPO with a critic"):
        perfmodel.predict(launched(more), overrides=H100)


def test_a_count_of_gpus_that_only_the_launch_knows_is_asked_for(launched, understood):
    script = launched("trainer.n_gpus_per_node=$(nvidia-smi -L | wc -l)")
    with pytest.raises(InvalidJob, match=r"trainer\.n_gpus_per_node .*hardware\.gpus"):
        understood(script)
    understood(script, overrides={"hardware.gpus": 4}, gpus=4)


def test_the_config_in_a_log_is_read_from_among_other_workers_lines(files, saved, understood):
    config = yaml.safe_load((files / "verl/lora.yaml").read_text())
    lines = [f"\x1b[36m(TaskRunner pid=7)\x1b[0m {line}" for line in pformat(config).splitlines()]
    lines[1] += "(pid=8) torn {"
    lines.insert(3, "(WorkerDict pid=9)  'noise': {")
    understood(saved("\n".join(["Started Ray", *lines, "step:1"]), "run.log"), lora_rank=32, gpus=4)


@pytest.mark.parametrize("name", ["fsdp.sh", "megatron.sh", "lora.yaml"])
def test_a_change_and_a_trial_are_written_into_a_copy(files, tmp_path, name):
    own = OwnFiles([load_all(files / "verl" / name)], H100)
    job = resolve_draft(own.draft).job
    change = {"training.micro_batch": 2, "generation.tp": 1, "generation.memory_fraction": 0.4}
    keys = keys_to_write(own.draft, job, change) | trial_keys("verl", own.values(), tmp_path / "t")
    own.write(keys, tmp_path / name)
    copy = OwnFiles([load_all(tmp_path / name)], H100)
    assert resolve_draft(copy.draft).job == revise(job, change)
    assert "wandb" not in str(copy.values()["trainer.logger"])
    assert copy.values()["trainer.resume_mode"] == "disable"
