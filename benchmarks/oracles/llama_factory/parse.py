"""What LLaMA-Factory makes of a config, without loading a model."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, PropertyMock, patch

from llamafactory.hparams import parser
from llamafactory.model.model_utils.liger_kernel import apply_liger_kernel
from llamafactory.v1.config.arg_parser import get_args
from omegaconf import OmegaConf
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

UNREAD = {"dataset": "identity", "output_dir": "out"}
ATTENTION = {"fa2": "flash", "fa3": "flash", "disabled": "eager", "sdpa": "sdpa", "auto": "sdpa"}
OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_8bit": "adamw-8bit",
    "adamw_bnb_8bit": "adamw-8bit",
    "adamw_torch_4bit": "adamw-4bit",
    "paged_adamw_32bit": "paged-adamw",
    "paged_adamw_8bit": "paged-adamw-8bit",
}


def resolve(files: list[str], job: dict[str, Any]) -> dict[str, Any]:
    written = OmegaConf.to_container(OmegaConf.load(files[0]))
    values = _v1(written) if "model" in written else _v0(written, job)
    return {name: value for name, value in values.items() if value is not None}


def _v0(written: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    deepspeed = written.pop("deepspeed", None)  # the Trainer would import DeepSpeed and start it
    if isinstance(deepspeed, str) and Path(deepspeed).exists():
        deepspeed = json.loads(Path(deepspeed).read_text())
    stage = deepspeed["zero_optimization"]["stage"] if isinstance(deepspeed, dict) else None
    launched = PropertyMock(return_value=ParallelMode.DISTRIBUTED)
    if job["hardware"]["gpus"] == 1:
        launched.return_value = ParallelMode.NOT_PARALLEL
    with (
        patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
        patch.object(TrainingArguments, "parallel_mode", launched),
        patch.object(parser, "is_torch_bf16_gpu_available", return_value=True),
        patch.object(parser, "is_deepspeed_zero3_enabled", return_value=stage == 3),
        patch.object(parser, "check_version"),
    ):
        model, data, training, tuning, _ = parser.get_train_args(UNREAD | written)
    adapted, own_kernels = tuning.finetuning_type in ("lora", "oft"), not model.use_unsloth
    checkpoints = training.gradient_checkpointing or not model.disable_gradient_checkpointing
    bits = {4: "nf4", 8: "int8"}.get(model.quantization_bit)
    values = {
        "training.seq_len": {"any": [data.cutoff_len, data.cutoff_len + data.packing]},
        "training.micro_batch": training.per_device_train_batch_size,
        "training.grad_accum": training.gradient_accumulation_steps,
        "training.objective": "lm" if tuning.stage in ("pt", "sft") else "dpo",
        "training.method": ("qlora" if bits else {"any": ["lora", "qlora"]}) if adapted else "full",
        "training.lora_rank": tuning.lora_rank if adapted else None,
        "training.optimizer": "muon" if tuning.use_muon else OPTIMIZERS.get(training.optim.value),
        "training.double_quantization": model.double_quantization if bits == "nf4" else None,
        "training.compile": training.torch_compile,
        "parallel.zero": stage,
    }
    if own_kernels:
        values |= {
            "training.recompute": "full" if checkpoints else "none",
            "training.attention": ATTENTION[model.flash_attn],
            "training.loss": _loss(model, tuning.stage, job),
        }
    return values


def _loss(model: Any, stage: str, job: dict[str, Any]) -> str:
    """Runs its choice of Liger's patch for the job's model, with Liger itself left out."""
    kind, liger = job["model"].get("architecture", "llama"), MagicMock()
    if job["model"].get("vision"):
        kind = {"qwen3": "qwen3_vl", "qwen3_moe": "qwen3_vl_moe"}.get(kind, kind)
    config = SimpleNamespace(model_type=kind.removesuffix("_text"))
    with patch.dict(sys.modules, {"liger_kernel": liger, "liger_kernel.transformers": liger}):
        apply_liger_kernel(config, model, is_trainable=True, require_logits=False)
    return "chunked" if liger.mock_calls and stage in ("pt", "sft") else "standard"


def _v1(written: dict[str, Any]) -> dict[str, Any]:
    model, _, training, _ = get_args(written)
    peft, layout = model.peft_config or {}, training.dist_config or {}
    adapted = peft.get("name") == "lora"
    return {
        "training.seq_len": training.cutoff_len,
        "training.micro_batch": training.micro_batch_size,
        "training.global_batch": training.global_batch_size,
        "training.recompute": "full" if training.enable_activation_checkpointing else "none",
        "training.method": ("qlora" if model.quant_config else "lora") if adapted else "full",
        "training.lora_rank": peft.get("r"),
        "parallel.engine": layout.get("name", "ddp"),
        "parallel.cp": layout.get("cp_size", 1),
    }
