"""What `trl METHOD --config FILE` makes of a config, and accelerate and DeepSpeed of theirs."""

import os
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
import yaml
from accelerate import FullyShardedDataParallelPlugin
from accelerate.commands import launch
from accelerate.utils import DeepSpeedPlugin
from deepspeed.runtime.config import DeepSpeedConfig
from transformers import TrainingArguments, training_args
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig
from trl import get_peft_config

training_args.is_torch_bf16_gpu_available = training_args.is_torch_tf32_available = lambda: True
TrainingArguments._setup_devices = torch.device("cpu")
TrainingArguments._n_gpu, TrainingArguments.distributed_state = 1, None

OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_bnb_8bit": "adamw-8bit",
    "adamw_8bit": "adamw-8bit",
    "adamw_torch_4bit": "adamw-4bit",
    "paged_adamw_32bit": "paged-adamw",
    "paged_adamw_8bit": "paged-adamw-8bit",
}
FSDP1_STAGES = {"FULL_SHARD": 3, "HYBRID_SHARD": 3, "SHARD_GRAD_OP": 2, "_HYBRID_SHARD_ZERO2": 2}


def resolve(files, job):
    config, *launchers = files
    method = job["training"]["objective"].replace("lm", "sft")
    parser = import_module(f"trl.scripts.{'rloo' if 'rloo' in config else method}").make_parser()
    TrainingArguments.world_size = job["hardware"]["gpus"]
    flags = [word for file in launchers if file.endswith(".json") for word in ("--deepspeed", file)]
    _, args, model, _ = parser.parse_args_and_config(["--config", config, *flags])
    found = of_arguments(args) | of_model(model)
    found |= of_generation(args) if method == "grpo" else {"training.seq_len": args.max_length}
    for file in launchers:
        if not file.endswith(".json"):
            export_launch(file)
    found |= of_engine(args, job)
    if getattr(args, "activation_offloading", False):
        found["training.offload"] = ["activations", *found["training.offload"]]
    return found


def of_arguments(args):
    half = "bf16" if args.bf16 else "fp16"
    precisions = [f"{half}-{kind}" for kind in ("amp", "master", "pure")]
    recomputes = args.activation_checkpointing or (args.fsdp_plugin_args or {}).get(
        "activation_checkpointing"
    )
    return {
        "training.micro_batch": args.per_device_train_batch_size,
        "training.grad_accum": args.gradient_accumulation_steps,
        "training.precision": {"any": precisions} if args.bf16 or args.fp16 else "fp32",
        "training.optimizer": OPTIMIZERS.get(args.optim.value, args.optim.value),
        "training.recompute": "full" if recomputes else "none",
        "training.compile": args.torch_compile,
        "training.loss": "chunked",  # each of these trainers calls add_fused_lm_head
    }


def of_model(model):
    adapters, attention = get_peft_config(model), model.attn_implementation or "sdpa"
    quantization = "nf4" if model.load_in_4bit else "int8" if model.load_in_8bit else None
    found = {
        "training.method": "full" if not adapters else "qlora" if quantization else "lora",
        "training.quantization": quantization,
        "training.attention": "flash" if "flash" in attention else attention,
        "training.load_dtype": "fp32" if model.dtype == "float32" else {"any": ["bf16", "fp16"]},
    }
    if adapters:
        found |= {"training.lora_rank": adapters.r, "training.lora_dropout": adapters.lora_dropout}
    if model.load_in_4bit:
        found["training.double_quantization"] = model.use_bnb_nested_quant
    return found


def of_generation(args):
    whole = args.steps_per_generation == args.gradient_accumulation_steps
    found = {
        "training.reference_free": args.beta == 0,
        "generation.engine": "vllm" if args.use_vllm else "transformers",
        "generation.completion_len": args.max_completion_length,
        "generation.samples_per_prompt": args.num_generations,
        "generation.reuses": args.num_iterations,
        "generation.rollout_batch": None if whole else args.generation_batch_size,
    }
    if args.use_vllm and args.vllm_mode == "colocate":
        found |= {
            "generation.colocated": True,
            "generation.sleep": args.vllm_enable_sleep_mode,
            "generation.memory_fraction": args.vllm_gpu_memory_utilization,
            "generation.tp": args.vllm_tensor_parallel_size,
            "generation.max_model_len": args.vllm_max_model_length,
        }
    return found


def export_launch(file):
    """Set the variables that `accelerate launch` would give the script."""
    parsed = launch.launch_command_parser().parse_args(["--config_file", file, "train.py"])
    with patch.object(launch, "is_bf16_available", return_value=True):
        args = launch._validate_launch_command(parsed)[0]
    if args.use_deepspeed:
        with open(file) as text:  # noqa: PTH123
            args.deepspeed_fields_from_accelerate_config = ",".join(
                yaml.safe_load(text)["deepspeed_config"]
            )
        os.environ.update(launch.prepare_deepspeed_cmd_env(args)[1])
    else:
        os.environ.update(launch.prepare_multi_gpu_env(args))


def of_engine(args, job):
    if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        return of_deepspeed(args, job)
    if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP"):
        return of_fsdp(args)
    return {"parallel.engine": "ddp", "parallel.zero": 0, "training.offload": []}


def of_fsdp(args):
    with patch("torch.cuda.is_available", return_value=True), patch("torch.cuda.current_device"):
        plugin = FullyShardedDataParallelPlugin(**(args.fsdp_plugin_args or {}))
    if plugin.fsdp_version == 2:
        stage = 3 if plugin.reshard_after_forward else 2
        offloads = type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
    else:
        stage = FSDP1_STAGES.get((plugin.sharding_strategy or plugin.reshard_after_forward).name, 0)
        offloads = plugin.cpu_offload.offload_params
    return {
        "parallel.engine": f"fsdp{plugin.fsdp_version}",
        "parallel.zero": stage,
        "parallel.wraps_layers": plugin.auto_wrap_policy is not None,
        "training.offload": ["optimizer", "params"] * offloads,
    }


def of_deepspeed(args, job):
    filled = HfTrainerDeepSpeedConfig(args.deepspeed or DeepSpeedPlugin().deepspeed_config)
    filled.trainer_config_process(args)
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=job["model"]["hidden"]))
    filled.trainer_config_finalize(args, model, 1)
    batch = {
        "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
    }
    with patch("deepspeed.comm.get_rank", int), patch("deepspeed.comm.get_world_size") as size:
        size.return_value = args.world_size
        config = DeepSpeedConfig(batch | filled.config)
    zero = config.zero_config
    places = {"optimizer": zero.offload_optimizer, "params": zero.stage == 3 and zero.offload_param}
    found = {
        "parallel.engine": "deepspeed",
        "parallel.zero": int(zero.stage),
        "training.offload": [kind for kind, at in places.items() if at and at.device != "none"],
        "training.offload_fraction": zero.offload_optimizer.ratio if zero.offload_optimizer else 1,
        "training.half_states": config.bfloat16_config.bf16_optimizer_states,
        "training.global_batch": config.train_batch_size,
    }
    if zero.stage:
        found["parallel.overlap"] = {"any": [True, None]} if zero.overlap_comm else False
    if zero.param_persistence_threshold > job["model"]["hidden"] ** 2:
        found["parallel.persistence_threshold"] = zero.param_persistence_threshold
    return found
