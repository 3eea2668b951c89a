"""GRPOConfig and RLOOConfig, as files, flags and live arguments."""

import pytest

import perfmodel
from perfmodel.readers.arguments import arguments_source
from perfmodel.spec.errors import NotModelled

BASE = {"model_name_or_path": "Qwen/Qwen2.5-7B", "num_generations": 8}
VLLM = {**BASE, "use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048}
LORA = {"use_peft": True, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (BASE, {"precision": "bf16-amp", "reference_free": True, "engine": "transformers"}),
        (BASE | {"beta": 0.04}, {"reference_free": None, "completion_len": 512}),
        (BASE | {"max_prompt_length": 100}, {"seq_len": 356, "loss": "standard"}),
        (BASE | {"ds3_gather_for_generation": False}, {"gathers_weights": False}),
        (BASE | {"generation_batch_size": 64}, {"rollout_batch": 64}),
        (BASE | {"steps_per_generation": 1}, {"rollout_batch": None}),
        (VLLM, {"colocated": True, "memory_fraction": 0.3, "gathers_weights": None}),
        (VLLM | LORA, {"gathers_weights": True, "max_model_len": 2048, "loss": "chunked"}),
        (VLLM | {"vllm_mode": "server", "vllm_tensor_parallel_size": 3}, {"colocated": False}),
    ],
)
def test_grpo_keys(saved, understood, keys, expected):
    assert not understood(saved(keys), objective="grpo", **expected).unmodelled


def test_the_command_alone_tells_rloo(saved, understood):
    script = saved("trl rloo --model_name_or_path gpt2 --dataset_name sums", "run.sh")
    understood(script, objective="grpo", samples_per_prompt=2, reference_free=None)


def test_live_arguments_state_the_round_twice(understood):
    arguments = {"num_generations": 4, "steps_per_generation": 2, "generation_batch_size": 16}
    understood(arguments_source(arguments), overrides={"model.name": "gpt2"}, rollout_batch=16)


def test_a_supervised_config_in_a_grpo_folder_stays_supervised(saved, understood):
    path = saved({"model_name_or_path": "gpt2", "max_length": 64}, "grpo/warmup.yaml")
    understood(path, objective="lm")


@pytest.mark.parametrize("key", ["num_ppo_epochs", "missing_eos_penalty", "lmbda"])
def test_other_online_methods_are_refused(saved, understood, key):
    with pytest.raises(NotModelled, match=key):
        understood(saved(BASE | {key: 1}))


def test_the_ways_out_are_in_grpo_keys_and_keep_the_round(saved):
    keys = VLLM | LORA | {"vllm_gpu_memory_utilization": 0.85, "steps_per_generation": 4}
    answer = perfmodel.predict(saved(keys), gpu="H100", gpus=2)
    assert answer.verdict == "oom"
    assert "vllm_gpu_memory_utilization" in answer.suggestions[0].own_keys
    for suggestion in answer.suggestions:
        new = {"per_device_train_batch_size": 8, **keys, **suggestion.own_keys}
        assert new["per_device_train_batch_size"] * new["steps_per_generation"] == 32


def test_a_checkpoint_among_the_rewards_is_named(saved, understood):
    assert not understood(saved(BASE | {"reward_funcs": ["mine.length"]})).unmodelled
    draft = understood(saved(BASE | {"reward_funcs": ["mine.length", "org/judge"]}))
    assert "a reward model" in draft.unmodelled[0]
