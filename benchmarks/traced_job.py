"""A job's training step, traced on the real transformers and peft model that it describes."""

import re
from typing import Any
from unittest import mock

import torch
import transformers
from msgspec.structs import replace
from perfmodel_collectors.hf_config import config_keys

from perfmodel.spec.families import STRUCTURES
from perfmodel.spec.job import Job
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.settled import settled_of
from perfmodel.trace import cuda
from perfmodel.trace.recipe import recipe_of
from perfmodel.trace.result import Device, Trace, Untraceable
from perfmodel.trace.step import DTYPES, quiet, trace_module

CHANNELS = 3
_FLASH = "perfmodel_traced"  # transformers looks for the flash-attn package if "flash" is in it
_TOWER = r"visual|vision_tower|multi_modal_projector"
_SAVED = {"embeddings": "embed_tokens", "head": "lm_head"}

_TARGETS = {
    "qv": ("q", "v"),
    "attention": ("q", "k", "v", "o"),
}
# The end of a module's name, by the part that it plays, over all the architectures built here.
_FUSED_QKV = "qkv_proj|c_attn|query_key_value|qkv"
_MODULES = {
    "q": f"q_proj|q_a_proj|q_b_proj|query|q|{_FUSED_QKV}",
    "k": f"k_proj|kv_a_proj_with_mqa|key|k|{_FUSED_QKV}",
    "v": f"v_proj|kv_b_proj|value|v|{_FUSED_QKV}",
    "o": r"o_proj|o|(self_)?attn\.(c_|out_)?proj|attention\.(dense|output\.dense|projection_layer)",
    "gate": "gate_proj|gate_up_proj|wi_0",
    "up": r"up_proj|gate_up_proj|c_fc|dense_h_to_4h|fc1|intermediate\.dense|wi|wi_1",
    "down": r"down_proj|mlp\.c_proj|dense_4h_to_h|fc2|\d+\.output\.dense|wo",
    "head": "lm_head|embed_out",
}


def trace_job(job: Job, device: Device = "cuda", config: Any = None, batch: Any = None) -> Trace:
    """Trace a job on one device. Raises `Untraceable` for what it would not trace faithfully."""
    if reason := refusal(job):
        raise Untraceable(f"the tracer cannot run {reason}")
    with quiet(), torch.random.fork_rng(devices=[]), torch.device("meta"):
        model = build_model(job, device, config)
        batch = batch or example_batch(job)
    with _unpacked():
        return trace_module(model, batch, recipe_of(job, device))


def _unpacked() -> Any:
    """transformers reads positions to spot packed samples, and takes fake ones to be packed."""
    name = "transformers.masking_utils.find_packed_sequence_indices"
    return mock.patch(name, return_value=None)


def refusal(job: Job) -> str | None:
    training = job.training
    refused = {
        "more than one GPU": job.hardware.gpus > 1,
        f"the precision {training.precision}": not training.precision.endswith(
            ("fp32", "amp", "pure")
        ),
        # torch's grouped matrix product takes fake tensors in bf16 only.
        "experts in any precision but bf16-pure": bool(job.model.experts)
        and training.precision != "bf16-pure",
        "dropout in the adapters of experts": bool(job.model.experts and training.lora_dropout)
        and training.lora_targets == "all-linear",
        "a loop over experts": training.grouped_experts is False,
        "a narrow token table": bool(job.model.embedding_width),
        "a quantised model": training.method == "qlora",
        "selective recomputation": training.recompute == "selective",
        "a fused or chunked loss": training.loss != "standard",
        "DPO": training.objective == "dpo",
        "fused kernels": bool(training.fused_kernels),
        "a compiled model": training.compile,
        "offloading": bool(training.offload),
    }
    return next((reason for reason, applies in refused.items() if applies), None)


def has_sdpa(job: Job) -> bool:
    return not (job.model.attention_softcap or job.model.architecture == "gpt_oss")


def config_of(job: Job) -> Any:
    """The config that the worker would build the model from."""
    architecture = job.model.architecture or STRUCTURES[job.model.family].architecture
    named = replace(job, model=replace(job.model, architecture=architecture))
    return transformers.AutoConfig.for_model(architecture, **config_keys(named))


def build_model(job: Job, device: Device, config: Any = None) -> Any:
    """The job's model, with its adapters and its recomputation, on torch's default device."""
    training = job.training
    compute, _, kind = training.precision.partition("-")
    attention: str = training.attention
    if attention == "flash":
        transformers.AttentionInterface.register(_FLASH, _flash_attention)
        attention = _FLASH if device == "cuda" else "sdpa"
    elif attention == "sdpa" and not has_sdpa(job):
        attention = "eager"
    model = auto_class(job).from_config(
        config or config_of(job),
        dtype=DTYPES[compute if kind == "pure" else "fp32"],
        attn_implementation=attention,
    )
    if job.model.family == "t5" and not job.model.tied_embeddings and hasattr(model, "lm_head"):
        # transformers ties T5's head until it meets a checkpoint that has its own.
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    if training.recompute == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        layers = [
            m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)
        ]
        for layer in layers[round(len(layers) * training.recompute_fraction) :]:
            layer.gradient_checkpointing = False
    if training.method == "lora":
        model = _with_adapters(model, job)
    for name, parameter in model.named_parameters():
        if _is_frozen(name, job):
            parameter.requires_grad_(False)
    return _without_frozen_adapters(model) if training.method == "lora" else model


def _is_frozen(name: str, job: Job) -> bool:
    training = job.training
    if re.search(_TOWER, name):
        return not training.train_vision
    layer = re.search(r"\.(?:layers|h)\.(\d+)\.", name)
    if layer:
        return int(layer[1]) < training.frozen_layers
    return training.frozen_layers > 0 and not training.train_embeddings


def _without_frozen_adapters(model: Any) -> Any:
    from peft.tuners.lora import LoraLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer) and not any(p.requires_grad for p in module.parameters()):
            model.set_submodule(name, module.base_layer)
    return model


def example_batch(job: Job) -> dict[str, Any]:
    model, training = job.model, job.training
    samples = training.micro_batch
    classes = torch.zeros(samples, dtype=torch.long)
    if model.family in IMAGE_FAMILIES:
        pixels = torch.zeros(samples, CHANNELS, model.image_size, model.image_size)
        return {"pixel_values": pixels, "labels": classes}
    batch = {"input_ids": torch.zeros(samples, training.seq_len, dtype=torch.long)}
    if training.mean_seq_len and samples > 1:  # samples of unequal length need a padding mask
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if training.objective == "classification":
        return {**batch, "labels": classes}
    length = training.target_len if model.family == "t5" else None
    return {**batch, "labels": torch.zeros(samples, length or training.seq_len, dtype=torch.long)}


def auto_class(job: Job) -> Any:
    if job.model.vision:
        return transformers.AutoModelForImageTextToText
    if job.model.family in IMAGE_FAMILIES:
        return transformers.AutoModelForImageClassification
    if job.training.objective == "classification":
        return transformers.AutoModelForSequenceClassification
    if job.model.family == "bert":
        return transformers.AutoModelForMaskedLM
    if job.model.family == "t5":
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _with_adapters(model: Any, job: Job) -> Any:
    import peft

    training = job.training
    targets, modules = training.lora_targets or "qv", "all-linear"
    if targets != "all-linear":  # which peft reads itself, and extends to experts and routers
        parts = _TARGETS[targets] if isinstance(targets, str) else targets
        modules = rf"(.*\.)?({'|'.join(_MODULES[part] for part in parts)})"
    config = peft.LoraConfig(
        r=training.lora_rank,
        lora_dropout=training.lora_dropout,
        target_modules=modules,
        modules_to_save=[_SAVED[name] for name in training.saved_modules],
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    in_fp32 = settled_of(job).adapter_dtype == "fp32"
    adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=in_fp32)
    if training.train_embeddings:
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            if module is not None:
                module.requires_grad_()
    return adapted


def _flash_attention(
    module: Any, query: Any, key: Any, value: Any, *_: Any, dropout: float = 0.0, **options: Any
) -> tuple[Any, None]:
    """flash-attn's saved tensors: it needs no mask, and takes 16 bits only."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
    causal = getattr(module, "is_causal", False)
    output = cuda.flash_attention(query.to(dtype), key.to(dtype), value.to(dtype), dropout, causal)
    return output.transpose(1, 2), None
