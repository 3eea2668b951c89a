"""Which of a live model's weights learn, which have adapters, and which are quantised."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from perfmodel.hooks.guard import Unanswerable
from perfmodel.probe.model_sketch import MOSTLY, Adapters, Core, ModelSketch, Weight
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
_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)\.\d+\.")
_PROJECTOR = re.compile("projector|merger")
_MLP_ROLES = ("gate", "up", "down")


class PartlyFrozen(Unanswerable):
    """No job describes which weights learn, whichever model it names."""


class _Weights(NamedTuple):
    """A model's parameters by where they are."""

    layers: list[list[Weight]]
    ends: dict[str, list[Weight]]  # the embeddings and the head themselves, and not peft's copies
    tower: list[Weight]
    projector: list[Weight]


def _learns(weights: Iterable[Weight]) -> bool:
    return any(weight.learns for weight in weights)


def _mostly_learns(weights: list[Weight]) -> bool:
    learning = sum(weight.size for weight in weights if weight.learns)
    return learning >= MOSTLY * sum(weight.size for weight in weights)


def add_trained(draft: Draft, sketch: ModelSketch, core: Core, shape: Model) -> None:
    weights, adapters = _by_place(sketch, shape), sketch.adapters
    learning = [_learns(layer) for layer in weights.layers]
    frozen = learning.index(True) if any(learning) else len(learning)
    if len(learning) != total_layers(shape):  # its layers have names that we don't know
        frozen = 0
    if adapters:
        _add_adapters(draft, adapters, sketch, shape)
        _add_quantization(draft, core.quantization, sketch, shape)
        if not (any(learning) or _learns(weights.tower)):  # loaded for inference, so far
            frozen = 0
        elif not all(learning[frozen:]):
            draft.unmodelled.append("the layers after the first adapted one are taken as adapted")
        if any(map(_learns, weights.ends.values())):
            _add_ends(draft, weights)
    else:
        _add_unfrozen(draft, sketch, weights, frozen)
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


def _by_place(sketch: ModelSketch, shape: Model) -> _Weights:
    layers: dict[str, list[Weight]] = {}
    weights = _Weights([], {}, [], [])
    has_tower = shape.family not in IMAGE_FAMILIES
    for parameter in sketch.weights:
        name = parameter.name
        if has_tower and is_in_tower(name):
            (weights.projector if _PROJECTOR.search(name) else weights.tower).append(parameter)
        elif layer := _LAYER.search(name):
            layers.setdefault(name[: layer.end()], []).append(parameter)
        elif (end := end_named(name)) and not re.search("lora_|modules_to_save|token_", name):
            weights.ends.setdefault(end, []).append(parameter)
    return weights._replace(layers=list(layers.values()))


def _add_unfrozen(draft: Draft, sketch: ModelSketch, weights: _Weights, frozen: int) -> None:
    rest = [parameter for layer in weights.layers[frozen:] for parameter in layer]
    if frozen and _mostly_learns(rest) and (rest or _learns(weights.tower)):
        if any(map(_learns, weights.ends.values())):
            _add_ends(draft, weights)
        return
    apart = {*weights.tower, *weights.projector}
    if frozen or not _mostly_learns([weight for weight in sketch.weights if weight not in apart]):
        raise PartlyFrozen(f"much of this {(sketch.core or sketch).name} is frozen")


def _add_ends(draft: Draft, weights: _Weights) -> None:
    draft.fields[ENDS] = True
    if not all(map(_learns, weights.ends.values())):
        _doubt(draft, "both the embeddings and the head are taken as trained", {ENDS: False})


def _add_adapters(draft: Draft, adapters: Adapters, sketch: ModelSketch, shape: Model) -> None:
    draft.fields |= {
        "training.method": "lora",
        "training.lora_rank": adapters.rank,
        "training.lora_dropout": adapters.dropout,
        "training.lora_targets": _targets(draft, adapters.targets, shape),
    }
    if adapters.kind != "Lora":
        draft.unmodelled.append(f"{adapters.kind} adapters are taken for LoRA")
    if adapter := next((weight for weight in sketch.weights if "lora_" in weight.name), None):
        draft.fields["training.adapter_dtype"] = DTYPES.get(adapter.dtype)
    if saved := set(filter(None, map(end_named, adapters.copied))):
        draft.fields[SAVED] = tuple(sorted(saved))


def _targets(draft: Draft, names: list[str], shape: Model) -> str | tuple[str, ...]:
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


def _module_word(name: str) -> str:
    """BERT calls three different matrices `dense`, and GPT-2 two `c_proj`."""
    if name.endswith(("attention.output.dense", "attn.c_proj")):
        return "o"
    if name.endswith("intermediate.dense"):
        return "up"
    if name.endswith(".gate"):
        return "router"
    return "down" if name.endswith(("output.dense", "mlp.c_proj", "Dense.wo")) else name


def _add_quantization(
    draft: Draft, settings: dict[str, Any] | None, sketch: ModelSketch, shape: Model
) -> None:
    if settings is None:
        return
    quantization = _quantization(draft, settings)
    draft.fields |= {
        "training.method": "qlora",
        "training.quantization": quantization,
        "training.upcast_frozen": draft.fields.get("training.load_dtype") == "fp32",
    }
    if quantization == "nf4":
        draft.fields["training.double_quantization"] = bool(
            settings.get("bnb_4bit_use_double_quant")
        )
    if shape.experts and quantization in ("nf4", "int8"):
        experts = (weight for weight in sketch.weights if ".experts." in weight.name)
        draft.fields[QUANTISED_EXPERTS] = any(weight.is_packed for weight in experts)


def _quantization(draft: Draft, settings: dict[str, Any]) -> str:
    method = str(settings.get("quant_method"))
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "nf4" if settings.get("load_in_4bit") else "int8"
    if method == "mxfp4":
        return "mxfp4"
    if method not in ("gptq", "awq"):
        draft.unmodelled.append(f"the weights' format ({method}) is taken for GPTQ")
    return "gptq8" if settings.get("bits") == 8 or "fp8" in method else "gptq4"
