"""What axolotl makes of a config, without loading a model."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import yaml

# ruff: noqa: E402
# They need a GPU or report usage, and no setting passes through them.
LEFT_OUT = """axolotl.monkeypatch.trainer.utils axolotl.core.builders.causal
axolotl.core.builders.rl axolotl.utils.callbacks axolotl.utils.callbacks.profiler
axolotl.utils.callbacks.models axolotl.utils.samplers axolotl.utils.samplers.utils
axolotl.core.trainers.base axolotl.core.trainers.grpo.trainer fastcore fastcore.parallel posthog
ring_flash_attn"""
sys.modules |= {name: MagicMock(__spec__=MagicMock()) for name in LEFT_OUT.split()}

from axolotl.core.builders.base import TrainerBuilderBase
from axolotl.core.trainers.grpo import GRPOStrategy
from axolotl.integrations.base import PluginManager
from axolotl.utils import config as configs
from axolotl.utils.dict import DictDefault
from transformers import LlamaConfig

UNREAD = {"datasets": [{"path": "data.jsonl", "type": "alpaca"}], "learning_rate": 1e-5}
CAPABILITIES = {"bf16": True, "fp8": True, "tf32": True, "compute_capability": "sm_90"}
OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_8bit": "adamw-8bit",
    "adamw_bnb_8bit": "adamw-8bit",
    "adamw_torch_8bit": "adamw-8bit",
    "adamw_torch_4bit": "adamw-4bit",
    "paged_adamw_32bit": "paged-adamw",
    "paged_adamw_8bit": "paged-adamw-8bit",
    "adafactor": "adafactor",
    "muon": "muon",
}


def resolve(files: list[str], job: dict[str, Any]) -> dict[str, Any]:
    written = yaml.safe_load(Path(files[0]).read_text())
    cfg = DictDefault(written if "learning_rate" in written else UNREAD | written)
    os.environ["WORLD_SIZE"] = str(gpus := job["hardware"]["gpus"])
    PluginManager.get_instance().plugins.clear()
    configs.prepare_plugins(cfg)
    with (
        patch.object(configs, "load_model_config", return_value=LlamaConfig()),
        patch.object(configs, "is_torch_bf16_gpu_available", return_value=True),
        patch("axolotl.utils.schemas.config.is_fp8_available", return_value=True),
    ):
        machine = CAPABILITIES | {"n_gpu": gpus}
        cfg = configs.validate_config(cfg, machine, {"torch_version": "2.13.0"})
        configs.normalize_config(cfg)
    values = {
        "training.micro_batch": cfg.micro_batch_size,
        "training.grad_accum": cfg.gradient_accumulation_steps,
        "training.compile": bool(cfg.torch_compile),
        "training.optimizer": OPTIMIZERS.get(getattr(cfg.optimizer, "value", cfg.optimizer)),
        "parallel.tp": cfg.tensor_parallel_size or 1,
        "parallel.cp": cfg.context_parallel_size or 1,
        **_adapters(cfg),
        **_kernels(cfg),
        **_sharding(cfg),
        **(_generation(cfg) if cfg.rl in ("grpo", "gdpo") else {}),
    }
    values.setdefault("training.seq_len", cfg.sequence_len)
    return {name: value for name, value in values.items() if value is not None}


def _adapters(cfg: DictDefault) -> dict[str, Any]:
    if not cfg.adapter:
        return {"training.method": "full"}
    quantization = "nf4" if cfg.load_in_4bit else "int8" if cfg.load_in_8bit else None
    return {
        "training.method": "qlora" if quantization else {"any": ["lora", "qlora"]},  # by its name
        "training.quantization": quantization,
        "training.lora_rank": cfg.lora_r,
        "training.lora_dropout": cfg.lora_dropout or 0.0,
    }


def _kernels(cfg: DictDefault) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    TrainerBuilderBase._configure_gradient_checkpointing(SimpleNamespace(cfg=cfg), arguments)
    wrapped = cfg.activation_offloading and not cfg.adapter  # loaders/model.py
    wrapped = wrapped or (cfg.fsdp_config or {}).get("activation_checkpointing")
    name = cfg.attn_implementation or "sdpa"
    chunked = cfg.cut_cross_entropy or cfg.liger_fused_linear_cross_entropy
    if cfg.rl:
        chunked = cfg.dpo_use_liger_kernel or cfg.trl.use_liger_loss
    return {
        "training.recompute": "full"
        if arguments.get("gradient_checkpointing") or wrapped
        else "none",
        "training.attention": "flash" if "flash" in name else name if name == "eager" else "sdpa",
        "training.loss": "chunked" if chunked else {"any": ["standard", "fused"]},
    }


def _sharding(cfg: DictDefault) -> dict[str, Any]:
    offload = ["activations"] * bool(cfg.activation_offloading)
    if isinstance(cfg.deepspeed, str):  # a file that is not in the working folder
        return {"parallel.engine": "deepspeed"}
    if cfg.deepspeed:
        zero = cfg.deepspeed["zero_optimization"]
        for kind, key in (("optimizer", "offload_optimizer"), ("params", "offload_param")):
            offload += [kind] * ((zero.get(key) or {}).get("device") == "cpu")
        engine = {"parallel.engine": "deepspeed", "parallel.zero": zero["stage"]}
    elif cfg.fsdp_config or cfg.fsdp:
        offload += ["optimizer", "params"] * bool((cfg.fsdp_config or {}).get("offload_params"))
        engine = {"parallel.engine": f"fsdp{cfg.fsdp_version or 1}"}
    else:
        engine = {"parallel.zero": 0}
    return engine | {"training.offload": offload}


def _generation(cfg: DictDefault) -> dict[str, Any]:
    passed = GRPOStrategy.set_training_args_kwargs(cfg)
    colocated = passed.get("vllm_mode") == "colocate"
    return {
        "training.objective": "grpo",
        "training.seq_len": None,
        "training.reference_free": not (cfg.trl.beta or cfg.rl_beta),
        "generation.engine": "vllm" if passed.get("use_vllm") else "transformers",
        "generation.colocated": colocated if passed.get("use_vllm") else None,
        "generation.sleep": bool(passed["vllm_enable_sleep_mode"]) if colocated else None,
        "generation.memory_fraction": passed.get("vllm_gpu_memory_utilization"),
        "generation.tp": passed.get("vllm_tensor_parallel_size"),
        "generation.completion_len": passed["max_completion_length"],
        "generation.samples_per_prompt": passed.get("num_generations"),
    }
