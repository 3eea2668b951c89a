"""ms-swift. Its defaults are held to its own parser in test_oracles.py."""

import json

import pytest

import perfmodel
from perfmodel.layouts.space import Space
from perfmodel.readers.launch_commands import launch_command
from perfmodel.readers.own_files import OwnFiles
from perfmodel.readers.read import load_all, read
from perfmodel.readers.trial_keys import trial_keys
from perfmodel.readers.write_back import keys_to_write
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.resolve import resolve_draft

JOB = "--model Qwen/Qwen2.5-7B --dataset a.jsonl --max_length 2048 --output_dir out"
SFT, MEGATRON = f"swift sft {JOB}", f"NPROC_PER_NODE=4 megatron sft {JOB}"
FOUR = f"NPROC_PER_NODE=4 {SFT}"
QLORA = f"{SFT} --quant_method bnb --quant_bits 4"
GRPO = f"NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo {JOB} --per_device_train_batch_size 2"
VLLM = f"{GRPO} --use_vllm true --vllm_mode colocate"
VISION = "swift sft --model Qwen/Qwen2.5-VL-7B-Instruct --dataset a.jsonl --max_length 4096"
H100 = {"hardware.gpu": "H100"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SFT, {"method": "lora", "lora_rank": 8, "recompute": "full", "grad_accum": 16}),
        (f"{SFT} --train_type full", {"method": "full", "precision": "bf16-pure"}),
        (QLORA, {"quantization": "nf4"}),
        (f"{QLORA} --bnb_4bit_use_double_quant false", {"double_quantization": False}),
        (f"conda run -n swift {QLORA}", {"method": "qlora"}),
        (f"{SFT} --model gpt2 --max_length 64 --use_liger_kernel true", {"loss": "standard"}),
        (f"{SFT} --quant_bits 4", {"method": "lora"}),
        (f"{SFT} --tuner_backend unsloth", {"framework": "unsloth"}),
        (SFT + """ --gradient_checkpointing_kwargs '{"use_reentrant": false}'""", {"dp": 1}),
        (f"{SFT} --val_dataset b.jsonl", {"eval_batch": 1}),
        (f"{SFT} --eval_strategy steps", {"eval_batch": None}),
        (f"{SFT} --packing true --packing_length 8192", {"seq_len": 8192}),
        (f"{SFT} --use_liger_kernel true --enable_dft_loss true", {"loss": "standard"}),
        (f"NNODES=2 {FOUR} --deepspeed zero3_offload", {"gpus": 8, "zero": 3, "grad_accum": 2}),
        (f"{FOUR} --fsdp fsdp2", {"engine": "fsdp2", "zero": 3}),
        (FOUR + """ --deepspeed '{"zero_optimization": {"stage": 1}}'""", {"zero": 1}),
        (f"{FOUR} --sequence_parallel_size 4 --max_length 4095", {"cp": 4, "seq_len": 4096}),
        (f"CUDA_VISIBLE_DEVICES=0,1 {SFT}", {"pp": 2, "dp": 1, "schedule": "sequential"}),
        (f"CUDA_VISIBLE_DEVICES=0,1,2,3 NPROC_PER_NODE=2 {SFT}", {"pp": 2, "dp": 2}),
        (f"torchrun --nproc_per_node 2 swift/cli/sft.py {JOB}", {"dp": 2, "method": "lora"}),
        (f"srun --job-name swift {SFT}\nswift infer {JOB} --stream true", {"method": "lora"}),
        (f"swift rlhf {JOB}", {"objective": "dpo", "reference_free": None}),
        (f"swift rlhf --rlhf_type simpo {JOB}", {"objective": "dpo", "reference_free": True}),
        (GRPO, {"prompt_len": 2048, "completion_len": 512, "grad_accum": 1}),
        (f"{VLLM} --sleep_level 2", {"memory_fraction": 0.9, "sleep": True}),
        (f"{VLLM} --vllm_max_model_len 2048", {"seq_len": 2048, "completion_len": 512}),
        (f"{GRPO} --use_vllm true --vllm_server_host 127.0.0.1", {"colocated": False}),
        (f"MAX_PIXELS=1003520 {VISION}", {"image_tokens": 1280, "train_vision": False}),
        (f"IMAGE_MAX_TOKEN_NUM=256 {VISION} --freeze_vit false", {"train_vision": True}),
        (VISION + """ --model_kwargs '{"max_pixels": 200704}'""", {"image_tokens": 256}),
        (MEGATRON, {"method": "full", "recompute": "selective", "zero": 1, "global_batch": 16}),
        (f"{MEGATRON} --recompute_granularity none", {"recompute": "none"}),
        (f"{MEGATRON} --adapters out/checkpoint-5", {"method": "lora"}),
        (
            f"{MEGATRON} --train_type lora --target_modules linear_qkv",
            {"lora_targets": ["q", "k", "v"]},
        ),
    ],
)
def test_a_command_is_read_with_ms_swifts_meanings(saved, understood, text, expected):
    draft = understood(saved(text, "train.sh"), **expected)
    assert not draft.unmodelled


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (f"swift infer {JOB}", "a.sh", "`swift infer`, which trains nothing"),
        ("megatron export --to_hf true", "a.sh", "`megatron export`, which trains nothing"),
        ("model: qwen2.5-7b\ninfer_backend: vllm", "a.yaml", "`swift infer`"),
        (f"swift rlhf --rlhf_type ppo {JOB}", "a.sh", "PPO"),
        (f"swift rlhf --rlhf_type gkd {JOB}", "a.sh", "distillation"),
        (f"{SFT} --lora_rank many", "a.sh", "a.sh: lora_rank is 'many'"),
        (f"{SFT} --tuner_type $1$(cat kind)", "a.sh", "tuner_type"),
        (f"python own.py {JOB} --per_device_train_batch_size 1", "a.sh", "name no model"),
    ],
)
def test_what_is_no_job_of_its_own_is_named(saved, text, name, message):
    with pytest.raises(InvalidJob, match=message):
        resolve_draft(read([saved(text, name)], H100))


def test_a_script_and_its_flags_win_over_the_config_that_it_names(saved, understood, files):
    script = f"NPROC_PER_NODE=4 swift rlhf {files}/swift-dpo.yaml --lora_rank 64"
    understood(saved(script, "run.sh"), gpus=4, lora_rank=64, objective="dpo")
    understood(files / "swift-dpo.yaml", gpus=2, lora_rank=16, grad_accum=2)


def test_args_json_gives_the_world_and_no_limit_that_nobody_set(saved, understood):
    arguments = {"model": "Qwen/Qwen2.5-7B", "model_type": "qwen2", "tuner_type": "lora"}
    arguments |= {"max_length": 32768, "model_info": "ModelInfo(max_model_len=32768, config=None)"}
    arguments |= {"global_world_size": 16, "local_world_size": 8, "vera_rank": 256, "fsdp": []}
    arguments["max_model_len"] = None
    arguments |= {
        "deepspeed": {"zero_optimization": {"stage": 2}},
        "gradient_accumulation_steps": None,
    }
    draft = understood(saved(json.dumps(arguments), "args.json"), gpus=16, nodes=2, zero=2)
    assert not draft.unmodelled
    assert "sets no limit" in draft.open_questions[0].text


def offered(path, change):
    """The keys for a change, or None if it is not offered."""
    draft = read([path], H100)
    space = Space(draft, resolve_draft(draft).job)
    return space.variant(change) and keys_to_write(draft, space.job, space.whole(change))


@pytest.mark.parametrize(
    ("text", "change", "keys"),
    [
        (FOUR, {"parallel.zero": 3}, {"deepspeed": "zero3"}),
        (
            f"{FOUR} --train_type full",
            {"training.method": "lora"},
            {"train_type": "lora", "lora_rank": 16, "lora_dropout": 0},
        ),
        (
            FOUR,
            {"training.method": "qlora"},
            {"tuner_type": "lora", "quant_method": "bnb", "quant_bits": 4},
        ),
        (FOUR, {"parallel.zero": 1, "training.offload": ("optimizer",)}, None),
        (f"CUDA_VISIBLE_DEVICES=0,1 {SFT}", {"training.loss": "chunked"}, None),
        (f"{SFT} --packing true --attn_impl flash_attn", {"training.attention": "sdpa"}, None),
        (VLLM, {"generation.sleep": True}, {"sleep_level": 1}),
        (MEGATRON, {"training.recompute": "none"}, {"recompute_granularity": "none"}),
    ],
)
def test_a_change_is_written_in_its_keys_or_not_offered(saved, text, change, keys):
    assert offered(saved(text, "train.sh"), change) == keys


def test_a_trial_leaves_the_real_run_alone(saved, tmp_path):
    text = f"{MEGATRON} --num_train_epochs 3 --report_to wandb --split_dataset_ratio 0.1"
    own = OwnFiles([load_all(saved(text, "train.sh"))], H100)
    keys = trial_keys(own.draft.formats[0], own.values(), tmp_path / "scratch")
    own.write(keys, copy := tmp_path / "copy.sh")
    assert f"--output_dir {tmp_path}/scratch" in copy.read_text()
    assert not {"out", "wandb", "--num_train_epochs", "0.1"} & {*copy.read_text().split()}


def test_its_config_is_launched_with_a_process_for_each_gpu(files):
    own = OwnFiles([load_all(files / "swift-dpo.yaml")], H100)
    command = launch_command(own, resolve_draft(own.draft).job)
    assert command == "NPROC_PER_NODE=2 swift rlhf {config}"


def test_lora_fits_where_full_training_does_not(files):
    card = {"hardware.gpu": "A100-40GB"}
    assert perfmodel.predict(files / "swift.sh", overrides=card).verdict == "fits"
    full = perfmodel.predict(files / "swift.sh", overrides=card | {"training.method": "full"})
    assert full.verdict == "oom"


def test_the_arguments_of_version_2_are_refused_by_name(saved):
    with pytest.raises(InvalidJob, match="sft_type is an argument of ms-swift 2"):
        read([saved(f"{SFT} --sft_type full", "run.sh")])
