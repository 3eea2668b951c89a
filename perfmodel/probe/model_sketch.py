"""A live model as plain data: what it is made of, without a word on what that costs."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from .plain import plain

MOSTLY = 0.9  # of the parameters
_WRAPPERS = {  # by class name, the attribute that holds the model
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
_MIXER_PACKAGES = ("fla.ops", "mamba_ssm", "causal_conv1d")


class Weight(NamedTuple):
    name: str
    size: int
    dtype: str
    learns: bool
    is_packed: bool


class Adapters(NamedTuple):
    """peft's."""

    kind: str
    rank: int
    dropout: float
    targets: list[str]  # the modules, or bare parameters, that have one
    copied: list[str]  # `modules_to_save`


class Core(NamedTuple):
    """The transformers model inside wrappers, adapters or a LightningModule."""

    name: str
    config: dict[str, Any]
    attention: str | None
    experts_kernel: str  # `eager` where each expert is a module
    quantization: dict[str, Any] | None
    has_liger: bool
    has_hub_kernels: bool
    has_fast_path: bool | None  # what older code of a hybrid says of its own kernels
    mixer_packages: list[str]  # that have been imported


class ModelSketch(NamedTuple):
    name: str
    core: Core | None
    weights: list[Weight]  # the core's, if there is one
    adapters: Adapters | None
    recomputes: bool
    is_compiled: bool
    sharding: dict[str, Any]  # by dotted job field


def sketch_model(model: Any) -> ModelSketch:
    parts, sharding = list(model.modules()), sharding_of(model)
    kinds = {type(part).__name__ for part in parts}
    core = next((part for part in parts if is_from_transformers(part)), None)
    if core is not None and not sharding and _size(core) < MOSTLY * _size(model):
        core = None
    return ModelSketch(
        name=name_of(model),
        core=None if core is None else _core(core),
        weights=_weights(model if core is None else core),
        adapters=None if core is None else _adapters(parts, core),
        recomputes="CheckpointWrapper" in kinds or recomputes(model),
        is_compiled=any(map(_is_compiled, parts)),
        sharding=sharding,
    )


def config_of(config: Any) -> dict[str, Any]:
    names = {"name_or_path": getattr(config, "name_or_path", ""), "model_type": config.model_type}
    return {**names, **plain(config.to_dict())}


def is_module(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module)


def is_config(thing: object) -> bool:
    return hasattr(thing, "model_type") and hasattr(thing, "to_dict")


def unwrapped(module: Any) -> Any:
    while name := _WRAPPERS.get(type(module).__name__):
        module = getattr(module, name)
    return module


def name_of(module: Any) -> str:
    module = unwrapped(module)
    return str(getattr(module, "traced_name", type(module).__name__))


def recomputes(module: Any) -> bool:
    return any(vars(part).get("gradient_checkpointing") is True for part in module.modules())


def is_spread(module: Any) -> bool:
    """Whether it lies on several devices in a way that gives the job no field."""
    if not is_module(module) or sharding_of(module):
        return False
    weights = list(module.parameters())
    devices = {weight.device for weight in weights if weight.device.type == "cuda"}
    return len(devices) > 1 or any(hasattr(weight, "device_mesh") for weight in weights)


def sharding_of(model: Any) -> dict[str, Any]:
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


def is_from_transformers(part: Any) -> bool:
    return is_config(vars(part).get("config")) and hasattr(type(part), "config_class")


def _is_compiled(part: Any) -> bool:
    in_place = vars(part).get("_compiled_call_impl") is not None
    return in_place or type(part).__name__ == "OptimizedModule"


def _size(module: Any) -> int:
    return sum(weight.size for weight in _weights(module))


def _weights(module: Any) -> list[Weight]:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    return [
        Weight(
            name=name,
            # DeepSpeed's stage 3 empties each parameter, and keeps its size aside.
            size=0 if is_lazy(weight) else int(getattr(weight, "ds_numel", weight.numel())),
            dtype=str(weight.dtype),
            learns=weight.requires_grad,
            # Under FSDP, 4-bit weights are stored as floats, and only their class tells.
            is_packed=not weight.dtype.is_floating_point or type(weight).__name__ == "Params4bit",
        )
        for name, weight in module.named_parameters()
    ]


def _core(core: Any) -> Core:
    text = getattr(core.config, "text_config", None) or core.config
    in_modules = any(re.search(r"experts\.\d", name) for name, _ in core.named_modules())
    fast_path = getattr(sys.modules.get(type(core).__module__), "is_fast_path_available", None)
    kernel = getattr(text, "_experts_implementation", None)
    return Core(
        name=type(core).__name__,
        config=config_of(core.config),
        attention=getattr(core.config, "_attn_implementation", None),
        experts_kernel=kernel if kernel and not in_modules else "eager",
        quantization=_quantization(getattr(core.config, "quantization_config", None)),
        has_liger="liger_kernel" in (getattr(core.forward, "__module__", None) or ""),
        has_hub_kernels=bool(vars(core).get("_use_kernels")),
        has_fast_path=None if fast_path is None else bool(fast_path),
        mixer_packages=[name for name in _MIXER_PACKAGES if sys.modules.get(name)],
    )


def _quantization(config: Any) -> dict[str, Any] | None:
    if config is None or getattr(config, "dequantize", False):
        return None
    settings: dict[str, Any] = plain(config if isinstance(config, Mapping) else config.to_dict())
    return None if settings.get("dequantize") else settings


def _adapters(parts: list[Any], core: Any) -> Adapters | None:
    configs = next((found for part in parts if (found := getattr(part, "peft_config", None))), None)
    if not configs:
        return None
    config, modules = next(iter(configs.values())), list(core.named_modules())
    kind = type(config).__name__.removesuffix("Config")
    return Adapters(
        kind="DoRA" if kind == "Lora" and getattr(config, "use_dora", False) else kind,
        rank=getattr(config, "r", None) or 1,
        dropout=getattr(config, "lora_dropout", 0.0),
        targets=[_adapted(name, part) for name, part in modules if hasattr(part, "lora_A")],
        copied=[name for name, part in modules if "original_module" in part._modules],
    )


def _adapted(name: str, part: Any) -> str:
    """peft wraps a module once for each of its bare parameters that has an adapter."""
    name, parameter = name.replace(".base_layer", ""), vars(part).get("parameter_name", "weight")
    return name if parameter == "weight" else f"{name}.{parameter}"
