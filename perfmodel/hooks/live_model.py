"""What a live model, or its config, says of the job."""

import re
import sys
from typing import Any

from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.live_weights import DTYPES, MOSTLY, add_trained, count_of
from perfmodel.readers.frameworks.choices import GROUPED, MIXER_KERNELS
from perfmodel.readers.hf.config import model_fields
from perfmodel.readers.model_choice import model_of, shape_draft
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.model import Model

_WRAPPERS = {  # by class name, the attribute that holds the model
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
# By the kind of mixer, what transformers imports with the model's code if it is installed.
_MIXER_PACKAGES = {
    "gated-delta": "fla.ops",
    "mamba1": "mamba_ssm",
    "mamba2": "mamba_ssm",
    "short-conv": "causal_conv1d",
}


def is_module(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module)


def is_config(thing: object) -> bool:
    return hasattr(thing, "model_type") and hasattr(thing, "to_dict")


def unwrapped(module: Any) -> Any:
    while name := _WRAPPERS.get(type(module).__name__):
        module = getattr(module, name)
    return module


def model_draft(model: Any) -> Draft:
    """Raises `Unanswerable` for a module that the formulas don't know."""
    if is_config(model):
        return _shape(model)
    core = _core(model)
    draft = _shape(core.config)
    draft.fields |= _weights(core) | _kernels(model, core) | _sharding(model)
    if type(core).__name__.endswith("Classification"):
        draft.fields["training.objective"] = "classification"
    if shape := model_of(draft):
        _add_experts(draft, core, shape)
        _add_mixer(draft, core, shape)
        add_trained(draft, model, core, shape)
    return draft


def name_of(module: Any) -> str:
    module = unwrapped(module)
    return str(getattr(module, "traced_name", type(module).__name__))


def recomputes(module: Any) -> bool:
    return any(vars(part).get("gradient_checkpointing") is True for part in module.modules())


def is_sharded(module: Any) -> bool:
    return bool(_sharding(module))


def is_spread(module: Any) -> bool:
    """Whether it lies on several devices in a way that gives the job no field."""
    if not is_module(module) or is_sharded(module):
        return False
    weights = list(module.parameters())
    devices = {weight.device for weight in weights if weight.device.type == "cuda"}
    return len(devices) > 1 or any(hasattr(weight, "device_mesh") for weight in weights)


def _core(module: Any) -> Any:
    """The transformers model inside wrappers, adapters or a LightningModule."""
    for part in module.modules():
        if is_config(vars(part).get("config")) and hasattr(type(part), "config_class"):
            if is_sharded(module) or count_of(part) >= MOSTLY * count_of(module):
                return part
            break
    raise Unanswerable(f"the formulas don't know a {name_of(module)}")


def _shape(config: Any) -> Draft:
    name = getattr(config, "name_or_path", "") or config.model_type
    try:
        draft = shape_draft({**model_fields(config.to_dict(), name), "name": name})
    except InvalidJob:
        raise Unanswerable(f"the formulas don't know a {config.model_type} model") from None
    draft.unmodelled += draft.warnings  # each is an approximation
    draft.warnings = []
    return draft


def _weights(core: Any) -> dict[str, Any]:
    floating = [p for p in core.parameters() if str(p.dtype) in DTYPES]
    if not floating:
        return {}
    largest = max(floating, key=lambda parameter: parameter.numel())
    return {"training.load_dtype": DTYPES[str(largest.dtype)]}


def _kernels(model: Any, core: Any) -> dict[str, Any]:
    """What is off is left unsaid: a trainer may turn it on later."""
    fields: dict[str, Any] = {}
    if attention := getattr(core.config, "_attn_implementation", None):
        fused = "flash" in attention or "flex" in attention
        fields["training.attention"] = (
            "flash" if fused else "sdpa" if attention == "sdpa" else "eager"
        )
    parts = list(model.modules())
    kinds = {type(part).__name__ for part in parts}
    if "CheckpointWrapper" in kinds or recomputes(model):
        fields["training.recompute"] = "full"
    if "OptimizedModule" in kinds:
        fields["training.compile"] = True
    if "liger_kernel" in getattr(core.forward, "__module__", ""):
        fields |= {"training.loss": "chunked", "training.fused_kernels": True}
    return fields


def _add_experts(draft: Draft, core: Any, shape: Model) -> None:
    """Before transformers 5 there was no choice, and a model's own code may still have none."""
    if not shape.experts:
        return
    config = getattr(core.config, "text_config", None) or core.config
    kernel = getattr(config, "_experts_implementation", None) or "eager"
    modules = any(re.search(r"experts\.\d", name) for name, _ in core.named_modules())
    draft.fields[GROUPED] = kernel != "eager" and not modules
    if draft.fields[GROUPED] and kernel not in ("auto", "grouped_mm"):
        draft.unmodelled.append(f"the experts' kernel ({kernel}) is taken for grouped_mm")


def _add_mixer(draft: Draft, core: Any, shape: Model) -> None:
    if not shape.mixer:
        return
    if vars(core).get("_use_kernels"):
        draft.unmodelled.append("which kernels from the Hub the mixer runs")
        return
    installed = sys.modules.get(_MIXER_PACKAGES[shape.mixer.kind]) is not None
    if shape.mixer.kind != "gated-delta":  # older code needs several packages, and says if it has
        code = sys.modules.get(type(core).__module__)
        installed = bool(getattr(code, "is_fast_path_available", installed))
    draft.fields[MIXER_KERNELS] = installed


def _sharding(model: Any) -> dict[str, Any]:
    for part in model.modules():
        kinds = {kind.__name__ for kind in type(part).__mro__}
        if "FSDPModule" in kinds:
            return {"parallel.engine": "fsdp2"}
        if "FullyShardedDataParallel" in kinds:
            strategy = part.sharding_strategy.name
            if strategy != "NO_SHARD":
                whole = strategy in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2")
                return {"parallel.engine": "fsdp1", "parallel.zero": 2 if whole else 3}
        if "DeepSpeedEngine" in kinds:
            return {
                "parallel.engine": "deepspeed",
                "parallel.zero": int(part.zero_optimization_stage()),
            }
    return {}
