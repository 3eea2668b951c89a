import pytest

from perfmodel.readers.read import read
from perfmodel.spec.errors import InvalidJob

CONFIGS = {
    "GPT-NeoX": "{num_layers: 2, seq_length: 8, num_attention_heads: 2, pipe_parallel_size: 1}",
    "OLMo": "{model: {d_model: 64, block_type: sequential}, max_duration: 1ep}",
    "LLM Foundry": "{model: {name: hf_causal_lm}, train_loader: {}, max_duration: 1ep}",
    "NeMo": "{trainer: {devices: 1}, exp_manager: {}, model: {micro_batch_size: 1}}",
    "NeMo AutoModel": "{model: {_target_: a.b}, step_scheduler: {local_batch_size: 1}}",
    "NeMo RL": "{defaults: base.yaml, policy: {train_micro_batch_size: 1}}",
    "MaxText": "{base_config: base.yml, hardware: gpu, per_device_batch_size: 2}",
    "prime-rl": "{model: {name: gpt2}, orchestrator: {batch_size: 8}}",
    "VeOmni": "{model: {model_path: gpt2}, train: {micro_batch_size: 1}}",
    "Lightning's CLI": "{model: {class_path: a.B}, trainer: {max_epochs: 1}}",
    "kohya's sd-scripts": "{cache_latents: true, gradient_checkpointing: true, num_processes: 1}",
    "diffusers": "{_class_name: UNet2DModel, _diffusers_version: 0.30.0}",
    "mergekit": "{base_model: gpt2, merge_method: ties}",
    "an inference server": "{model: gpt2, tensor-parallel-size: 2}",
    "an evaluation harness": "{task: sums, doc_to_text: question}",
}
COMMANDS = {
    "OpenRLHF": "deepspeed --module openrlhf.cli.train_sft --bf16 --gradient_checkpointing",
    "slime": "python train.py --actor-num-nodes 1 --num-layers 2 --micro-batch-size 1",
    "XTuner": "xtuner train mine.py --deepspeed deepspeed_zero2",
    "ColossalAI": "colossalai run train.py --model_name_or_path gpt2 --learning_rate 1e-4",
    "MaxText": "python -m MaxText.train base.yml steps=2",
    "diffusers": "accelerate launch a.py --instance_prompt dog --gradient_checkpointing",
    "an inference server": "vllm serve gpt2",
}


@pytest.mark.parametrize("title", CONFIGS)
def test_a_config_without_a_reader_is_named_and_not_taken_for_another(tmp_path, title):
    (path := tmp_path / "config.yaml").write_text(CONFIGS[title])
    with pytest.raises(InvalidJob, match=rf"config\.yaml: this is a config of {title}, "):
        read([path])


@pytest.mark.parametrize("title", COMMANDS)
def test_a_script_without_a_reader_is_named_and_not_taken_for_another(tmp_path, title):
    (path := tmp_path / "run.sh").write_text(COMMANDS[title])
    with pytest.raises(InvalidJob, match=rf"run\.sh: this script launches {title}, "):
        read([path])


def test_a_script_that_trains_may_also_serve_and_evaluate(tmp_path):
    (path := tmp_path / "run.sh").write_text(
        "trl sft --model_name_or_path gpt2 --learning_rate 1e-4 --max_length 128\n"
        "vllm serve out &\nlm_eval --model vllm --tasks gsm8k\n"
    )
    assert read([path]).fields["training.seq_len"] == 128
