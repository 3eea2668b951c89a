"""Which of a live model's weights learn, which have adapters, and which are quantised."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from perfmodel.hooks.guard import Unanswerable
from perfmodel.readers.frameworks.adapters import SAVED
from perfmodel.readers.frameworks.choices import QUANTISED_EXPERTS
from perfmodel.readers.frameworks.frozen import ENDS, FROZEN
from perfmodel.readers.frameworks.images import TOWER
from perfmodel.readers.module_names import end_named, is_in_tower
from perfmodel.spec.draft import Draft, OpenQuestion
from perfmodel.spec.families import total_layers
from perfmodel.spec.model import IMAGE_FAMILIES, Model
from perfmodel.spec.spellings import lora_targets, target_roles

DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
MOSTLY = 0.9  # of the parameters
_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)\.\d+\.")
_PROJECTOR = re.compile("projector|merger")
_MLP_ROLES = ("gate", "up", "down")


class PartlyFrozen(Unanswerable):
    """No job describes which weights learn, whichever model it names."""


class _Weights(NamedTuple):
    """A model's parameters by where they are."""

    layers: list[list[Any]]
    ends: dict[str, list[Any]]  # the embeddings and the head themselves, and not peft's copies
    tower: list[Any]
    projector: list[Any]


def count_of(module: Any, trained: bool = False) -> int:
    return _count(module.parameters(), trained)


def _count(parameters: Iterable[Any], trained: bool = False) -> int:
    # DeepSpeed's stage 3 empties each parameter, and keeps its size aside.
    return sum(getattr(p, "ds_numel", p.numel()) for p in parameters if p.requires_grad >= trained)


def _learns(parameters: Iterable[Any]) -> bool:
    return any(parameter.requires_grad for parameter in parameters)


def _mostly_learns(parameters: list[Any]) -> bool:
    return _count(parameters, trained=True) >= MOSTLY * _count(parameters)


def add_trained(draft: Draft, model: Any, core: Any, shape: Model) -> None:
    """`core` is the transformers model inside `model`."""
    weights = _by_place(core, shape)
    adapters = next((c for m in model.modules() if (c := getattr(m, "peft_config", None))), None)
    learning = [_learns(layer) for layer in weights.layers]
    frozen = learning.index(True) if any(learning) else len(learning)
    if len(learning) != total_layers(shape):  # its layers have names that we don't know
        frozen = 0
    if adapters:
        _add_adapters(draft, next(iter(adapters.values())), core, shape)
        if not (any(learning) or _learns(weights.tower)):  # loaded for inference, so far
            frozen = 0
        elif not all(learning[frozen:]):
            draft.unmodelled.append("the layers after the first adapted one are taken as adapted")
        if any(map(_learns, weights.ends.values())):
            _add_ends(draft, weights)
    else:
        _add_unfrozen(draft, core, weights, frozen)
    if frozen:
        draft.fields[FROZEN] = frozen
    if shape.vision:
        draft.fields[TOWER] = _learns(weights.tower)
        if _learns(weights.projector) and not _learns(weights.tower):
            _doubt(draft, "the trained projector is taken as frozen", {TOWER: True})
        elif _learns(weights.tower) and not (adapters or _mostly_learns(weights.tower)):
            _doubt(draft, "the partly frozen tower is taken as trained", {TOWER: False})


def _doubt(draft: Draft, what: str, might_be: dict[str, Any]) -> None:
    draft.unmodelled.append(what)
    draft.effects[what] = "none"  # the question bounds it
    draft.open_questions.append(OpenQuestion(f"Not modelled: {what}.", (might_be,)))


def _by_place(core: Any, shape: Model) -> _Weights:
    layers: dict[str, list[Any]] = {}
    weights = _Weights([], {}, [], [])
    has_tower = shape.family not in IMAGE_FAMILIES
    for name, parameter in core.named_parameters():
        if has_tower and is_in_tower(name):
            (weights.projector if _PROJECTOR.search(name) else weights.tower).append(parameter)
        elif layer := _LAYER.search(name):
            layers.setdefault(name[: layer.end()], []).append(parameter)
        elif (end := end_named(name)) and not re.search("lora_|modules_to_save|token_", name):
            weights.ends.setdefault(end, []).append(parameter)
    return weights._replace(layers=list(layers.values()))


def _add_unfrozen(draft: Draft, core: Any, weights: _Weights, frozen: int) -> None:
    rest = [parameter for layer in weights.layers[frozen:] for parameter in layer]
    if frozen and _mostly_learns(rest) and (rest or _learns(weights.tower)):
        if any(map(_learns, weights.ends.values())):
            _add_ends(draft, weights)
        return
    apart = {id(parameter) for parameter in weights.tower + weights.projector}
    if frozen or not _mostly_learns([p for p in core.parameters() if id(p) not in apart]):
        raise PartlyFrozen(f"much of this {type(core).__name__} is frozen")


def _add_ends(draft: Draft, weights: _Weights) -> None:
    draft.fields[ENDS] = True
    if not all(map(_learns, weights.ends.values())):
        _doubt(draft, "both the embeddings and the head are taken as trained", {ENDS: False})


def _add_adapters(draft: Draft, config: Any, core: Any, shape: Model) -> None:
    kind = type(config).__name__.removesuffix("Config")
    draft.fields |= {
        "training.method": "lora",
        "training.lora_rank": getattr(config, "r", None) or 1,
        "training.lora_dropout": getattr(config, "lora_dropout", 0.0),
        "training.lora_targets": _targets(draft, core, shape),
    }
    if kind != "Lora" or getattr(config, "use_dora", False):
        draft.unmodelled.append(f"{'DoRA' if kind == 'Lora' else kind} adapters are taken for LoRA")
    adapter = next((p for name, p in core.named_parameters() if "lora_" in name), None)
    if adapter is not None:
        draft.fields["training.adapter_dtype"] = DTYPES.get(str(adapter.dtype))
    copied = (name for name, part in core.named_modules() if "original_module" in part._modules)
    if saved := set(filter(None, map(end_named, copied))):
        draft.fields[SAVED] = tuple(sorted(saved))
    if quantization := _quantization(draft, getattr(core.config, "quantization_config", None)):
        draft.fields |= {
            "training.method": "qlora",
            "training.quantization": quantization,
            "training.upcast_frozen": draft.fields.get("training.load_dtype") == "fp32",
        }
        if shape.experts and quantization in ("nf4", "int8"):
            draft.fields[QUANTISED_EXPERTS] = _has_packed_experts(core)


def _targets(draft: Draft, core: Any, shape: Model) -> str | tuple[str, ...]:
    names = [_adapted(name, part) for name, part in core.named_modules() if hasattr(part, "lora_A")]
    own = [name for name in names if not (shape.vision and is_in_tower(name))] or names
    try:
        roles = target_roles(lora_targets(sorted(map(_module_word, own))))
    except ValueError:
        return "all-linear"
    dense = [role for role in _MLP_ROLES if role in roles and f"experts.{role}" not in roles]
    if shape.experts and dense:  # a job's plain MLP roles would take in every expert
        draft.unmodelled.append("adapters on a mixture's dense MLPs are left out")
        return (*(role for role in roles if role not in dense), *(f"shared.{r}" for r in dense))
    return roles


def _adapted(name: str, part: Any) -> str:
    """peft wraps a module once for each of its bare parameters that has an adapter."""
    name, parameter = name.replace(".base_layer", ""), vars(part).get("parameter_name", "weight")
    return name if parameter == "weight" else f"{name}.{parameter}"


def _module_word(name: str) -> str:
    """BERT calls three different matrices `dense`, and GPT-2 two `c_proj`."""
    if name.endswith(("attention.output.dense", "attn.c_proj")):
        return "o"
    if name.endswith("intermediate.dense"):
        return "up"
    if name.endswith(".gate"):
        return "router"
    return "down" if name.endswith(("output.dense", "mlp.c_proj", "Dense.wo")) else name


def _has_packed_experts(core: Any) -> bool:
    """Under FSDP, 4-bit weights are stored as floats, and only their class tells."""
    return any(
        not parameter.is_floating_point() or type(parameter).__name__ == "Params4bit"
        for name, parameter in core.named_parameters()
        if ".experts." in name
    )


def _quantization(draft: Draft, config: Any) -> str | None:
    if config is None:
        return None
    settings = config if isinstance(config, Mapping) else config.to_dict()
    method = str(getattr(method := settings.get("quant_method"), "value", method))
    if settings.get("dequantize") or getattr(config, "dequantize", False):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "nf4" if settings.get("load_in_4bit") else "int8"
    if method == "mxfp4":
        return "mxfp4"
    if method not in ("gptq", "awq"):
        draft.unmodelled.append(f"the weights' format ({method}) is taken for GPTQ")
    return "gptq8" if settings.get("bits") == 8 or "fp8" in method else "gptq4"
