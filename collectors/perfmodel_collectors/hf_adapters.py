"""peft's adapters, over 16-bit weights or bitsandbytes' 4-bit ones (Dettmers et al. 2023)."""

import importlib
import re
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from perfmodel_collectors.experts import stacked_experts
from perfmodel_collectors.hf_towers import TOWER_MODULES
from perfmodel_collectors.lora import is_target
from perfmodel_collectors.order import Job, Refused
from perfmodel_collectors.weights import BOUND, DTYPES, compute_dtype

# How the names of a layer's linear modules end. The first match counts.
_ROLES = {
    "qkv": r"qkv_proj|c_attn|query_key_value",
    "q": r"q_proj|query|q",
    "k": r"k_proj|key|k",
    "v": r"v_proj|value|v",
    "o": r"o_proj|out_proj|o|attn\.c_proj|attention\.(output\.)?dense",
    "gate_up": r"gate_up_proj",
    "gate": r"gate_proj|wi_0|w1",
    "up": r"up_proj|c_fc|fc1|dense_h_to_4h|intermediate\.dense|wi|wi_1|w3",
    "down": r"down_proj|c_proj|fc2|dense_4h_to_h|output\.dense|wo|w2",
}
_ROUTER = r".*\.(mlp|block_sparse_moe)\.gate"


def add_adapters(model: Any, layers: list[nn.Module], job: Job) -> None:
    try:
        import peft
    except ImportError:
        raise Refused(
            f"training.method is {job.training.method}, but peft is not installed."
        ) from None
    training = job.training
    inside = {module for layer in layers for module in layer.modules()}
    config = peft.LoraConfig(
        r=training.lora_rank,
        lora_dropout=training.lora_dropout,
        target_modules=[
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and _is_adapted(job, name, module in inside)
        ],
        fan_in_fan_out=job.model.architecture == "gpt2",
        **_bare_parameters(model, job),
    )
    peft.inject_adapter_in_model(config, model)
    if training.objective == "classification":  # a new head has to be trained
        for child in model.children():
            if child is not model.base_model:
                child.requires_grad_(True)


def _is_adapted(job: Job, name: str, in_layer: bool) -> bool:
    if TOWER_MODULES.intersection(name.split(".")):
        return bool(job.training.train_vision)
    if ".linear_attn." in name or re.fullmatch(_ROUTER, name):
        return bool(job.training.lora_targets == "all-linear")
    role = next((role for role, end in _ROLES.items() if re.search(rf"\.({end})$", name)), "")
    return in_layer and is_target(job, role)


def _bare_parameters(model: nn.Module, job: Job) -> dict[str, Any]:
    """transformers 5 has no linear module for a router or for stacked experts."""
    if job.training.lora_targets != "all-linear":
        return {}
    names = [
        f"{name}.weight"
        for name, module in model.named_modules()
        if re.fullmatch(_ROUTER, name) and not isinstance(module, nn.Linear)
    ]
    stacked = stacked_experts(model)
    fused = [f"{name}.gate_up_proj" for name in stacked]
    names += [*fused, *(f"{name}.down_proj" for name in stacked)]
    # As peft does when it converts an older adapter: one of twice the rank stands for two.
    ranks = dict.fromkeys(fused, 2 * job.training.lora_rank)
    return {"target_parameters": names, "rank_pattern": ranks} if names else {}


def drop_matrices(layers: list[nn.Module]) -> None:
    """Until `quantize` makes them one at a time: all at once in 16 bits, they may not fit."""
    for layer in layers:
        for module in layer.modules():
            if isinstance(module, nn.Linear):
                module.weight = None


def quantize(model: Any, layers: list[nn.Module], job: Job, device: torch.device) -> None:
    """NF4 with double quantisation, and then the adapters."""
    bnb, dtype = importlib.import_module("bitsandbytes.nn"), compute_dtype(job)
    for name, plain in list(model.named_modules()):
        if isinstance(plain, nn.Linear) and plain.weight is None:
            sizes = plain.in_features, plain.out_features
            packed = bnb.Linear4bit(*sizes, False, dtype, quant_type="nf4", device="meta")
            weight = torch.empty(sizes[::-1], dtype=dtype, device=device).uniform_(-BOUND, BOUND)
            weight = bnb.Params4bit(weight, False, quant_type="nf4", module=packed)
            packed.weight = weight.to(device)  # which quantises it
            packed.bias = plain.bias
            model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True  # by which peft picks its layer for bitsandbytes
    add_adapters(model, layers, job)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(DTYPES.get(job.training.adapter_dtype, dtype))
