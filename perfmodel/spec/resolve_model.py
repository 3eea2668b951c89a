"""The `model` section of a job: a catalogue name, a shape, or a name with changes."""

import math
from functools import lru_cache
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import asdict

from perfmodel.spec.errors import InvalidJob, either, shown
from perfmodel.spec.fields import coerce
from perfmodel.spec.model import FAMILY_DEFAULTS, IMAGE_FAMILIES, Mixer, Model, Vision
from perfmodel.spec.models import find_model, nearest_models
from perfmodel.spec.pattern import EXPERTS, MIXER, layers_in

Notes = tuple[str, ...]

_MLP_RATIO = 4
_GATED_MLP_MULTIPLE = 256  # Llama's MLP is 8/3 of the width, rounded up to this
_USUAL_EXPERTS_PER_TOKEN = 2
_USUAL_PATCH = 14
_MIXER_NEEDS = {
    "gated-delta": ("width", "heads", "groups", "state"),
    "mamba1": ("width", "state", "rank"),
    "mamba2": ("width", "heads", "state"),
    "short-conv": (),
}
_WIDEST = 1 << 20  # of any size in a model
_SWIN_STAGES, _SWIN_OUTER_DEPTH = 4, 2  # every published Swin has 2, 2, N and 2 layers


@lru_cache(maxsize=1024)
def resolve_model(
    given: tuple[tuple[str, Any], ...], seq_len: int, framework: str
) -> tuple[Model, Notes, Notes]:
    """The model, the assumptions made and the warnings, from checked values by key."""
    shape = _nested(given)
    assumptions: Notes = ()
    warnings: Notes = ()
    if not shape:
        raise InvalidJob(
            "model is missing. Name one (`model: llama-3.1-8b`, or --model), or give its shape.",
            "model.name",
        )
    if "name" in shape and not _is_whole(shape):
        shape, warnings = _from_catalogue(shape)
        _fill(shape, 0)  # the catalogue leaves out only what is as usual, so nothing is assumed
    else:
        # In transformers, a model that says only `gpt` is most likely GPT-2.
        gpt2 = framework == "transformers" and shape.get("family") == "gpt"
        if gpt2 and not shape.keys() & {"activation", "architecture", "name"}:
            shape["activation"] = "gelu-unfused"
            assumptions = ("model.activation: gelu-unfused",)
        assumptions += _fill(shape, seq_len)
    if "mixer" in shape:
        shape["mixer"] = _mixer(shape["mixer"], shape["hidden"])
    if "vision" in shape:
        shape["vision"], assumed = _vision(shape["vision"])
        assumptions += assumed
    model = Model(**shape)
    _check(model)
    return model, assumptions, warnings


def dotted_shape(model: Model) -> dict[str, Any]:
    """The fields that are set, as `resolve_model` is given them."""
    shape: dict[str, Any] = {}
    for key, value in asdict(model).items():
        if isinstance(value, Struct):
            shape |= {f"{key}.{inner}": item for inner, item in asdict(value).items()}
        elif value is not None:
            shape[key] = value
    return shape


def _nested(given: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    shape: dict[str, Any] = {}
    for name, value in given:
        part, _, key = name.rpartition(".")
        (shape.setdefault(part, {}) if part else shape)[key] = value
    if "pattern" in shape and "name" not in shape:
        shape.setdefault("layers", len(layers_in(shape["pattern"])))
    return shape


def _needs(part: str, given: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if not given.get(key):
            raise InvalidJob(
                f"model.{part}.{key} is missing or 0. model.{part} needs {', '.join(keys)}.",
                f"model.{part}.{key}",
            )


def _divides(field: str, size: int, whole_field: str, whole: int) -> None:
    if whole % size:
        raise InvalidJob(
            f"{field} is {size}, but {whole_field} ({whole}) doesn't divide by it. Change one.",
            field,
        )


def _mixer(given: dict[str, Any], hidden: int) -> Mixer:
    _needs("mixer", given, "kind")
    _needs("mixer", given, *_MIXER_NEEDS[given["kind"]])
    mixer = Mixer(**{"width": hidden, **given})
    _divides("model.mixer.heads", mixer.heads, "model.mixer.width", mixer.width)
    _divides("model.mixer.groups", mixer.groups, "model.mixer.heads", mixer.heads)
    return mixer


def _vision(given: dict[str, Any]) -> tuple[Vision, Notes]:
    _needs("vision", given, "layers", "hidden", "heads")
    usual = {"ffn": _MLP_RATIO * given["hidden"], "patch_size": _USUAL_PATCH, "merge": 1}
    assumed = tuple(f"model.vision.{key}: {usual[key]}" for key in usual if key not in given)
    vision = Vision(**usual | given)
    _divides("model.vision.heads", vision.heads, "model.vision.hidden", vision.hidden)
    return vision, assumed


def _is_whole(shape: dict[str, Any]) -> bool:
    sized = "hidden" in shape and "heads" in shape and ("layers" in shape or "depths" in shape)
    return sized and ("vocab" in shape or shape.get("family") in IMAGE_FAMILIES)


def _from_catalogue(changes: dict[str, Any]) -> tuple[dict[str, Any], Notes]:
    name = changes.pop("name")
    found = find_model(name)
    if found is None:
        close = nearest_models(name)
        hint = f"Did you mean {either(close)}? Or give" if close else "Give"
        raise InvalidJob(
            f"model {shown(name)} is not in the catalogue. {hint} the path of its config.json.",
            "model.name",
        )
    shape: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in found.items()
    }
    warnings = tuple(shape.pop("warnings", ()))
    if "layer_sizes" in shape:
        shape["layer_sizes"] = coerce("model.layer_sizes", shape["layer_sizes"])
    for part in changes.keys() & shape.keys() & {"mixer", "vision"}:
        changes[part] = shape[part] | changes[part]
    changes = {key: value for key, value in changes.items() if shape.get(key) != value}
    if "heads" in changes and shape.get("kv_heads") == shape["heads"]:
        del shape["kv_heads"]
    if {"heads", "hidden"} & changes.keys():
        shape.pop("head_dim", None)
    if changes:
        shape["name"] = f"{shape['name']} (changed)"
    return shape | changes, warnings


def _fill(shape: dict[str, Any], seq_len: int) -> Notes:
    """Complete the shape in place, and say what was assumed."""
    assumptions = []

    def default(key: str, value: object) -> None:
        if not shape.get(key) and shape.get(key) is not False:
            shape[key] = value
            text = "/".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
            assumptions.append(f"model.{key}: {text}")

    default("family", "llama")
    family = shape["family"]
    if shape.get("depths"):
        shape.setdefault("layers", sum(shape["depths"]))
    needed = ["layers", "hidden", "heads"]
    needed += [] if family in IMAGE_FAMILIES else ["vocab"]
    for key in needed:
        if not shape.get(key):
            raise InvalidJob(
                f"model.{key} is missing or 0. A {family} model needs {', '.join(needed)}.",
                f"model.{key}",
            )
    hidden, heads = shape["hidden"], shape["heads"]
    if "head_dim" not in shape and hidden % heads:
        raise InvalidJob(
            f"model.heads is {heads}, but model.hidden ({hidden}) doesn't divide by it. "
            "Change one, or give model.head_dim.",
            "model.heads",
        )
    default("kv_heads", heads)
    default("head_dim", hidden // heads)
    usual = FAMILY_DEFAULTS[family]
    default("tied_embeddings", usual["tied_embeddings"])
    if family == "gpt" or family == "bert":
        positions = max(cast(int, usual["positions"]), seq_len)
        shape.setdefault("positions", 0 if shape.get("rotary") else positions)
    if family == "swin":
        default("depths", _swin_depths(shape["layers"]))
        default("window", usual["window"])
    if family in IMAGE_FAMILIES:
        default("patch_size", usual["patch_size"])
        side = _patches_a_side(shape, seq_len)
        default("image_size", min(side * shape["patch_size"], _WIDEST) or usual["image_size"])
        default("classes", usual["classes"])
    for key, value in usual.items():
        shape.setdefault(key, value)
    gated = -(-8 * hidden // (3 * _GATED_MLP_MULTIPLE)) * _GATED_MLP_MULTIPLE
    default(
        "ffn", shape.get("expert_ffn") or (gated if shape["gated_mlp"] else _MLP_RATIO * hidden)
    )
    if shape.get("experts"):
        default("experts_per_token", min(_USUAL_EXPERTS_PER_TOKEN, shape["experts"]))
        default("expert_ffn", shape["ffn"])
    if family == "t5":
        default("decoder_layers", shape["layers"])
    return tuple(assumptions)


def _swin_depths(layers: int) -> tuple[int, ...]:
    outer = min(layers // _SWIN_STAGES, _SWIN_OUTER_DEPTH)
    return (outer, outer, layers - 3 * outer, outer) if outer else (1,) * layers


def _patches_a_side(shape: dict[str, Any], seq_len: int) -> int:
    """Of the square image that has about this many tokens, or 0 if the model takes none."""
    side = round(math.sqrt(seq_len))
    halvings = len(shape["depths"]) - 1 if shape["family"] == "swin" else 0
    return 0 if halvings and (side * side != seq_len or side % (1 << halvings)) else side


def _check(model: Model) -> None:
    if model.heads % model.kv_heads:
        options = [count for count in range(1, model.heads + 1) if model.heads % count == 0]
        raise InvalidJob(
            f"model.kv_heads is {model.kv_heads}, but the model's {model.heads} heads don't "
            f"divide by {model.kv_heads}. Try {either(options)}.",
            "model.kv_heads",
        )
    for part, whole in (
        ("experts_per_token", "experts"),
        ("dense_layers", "layers"),
        ("patch_size", "image_size"),
    ):
        size, limit = getattr(model, part), getattr(model, whole)
        if size > limit:
            raise InvalidJob(
                f"model.{part} is {size}, but model.{whole} is only {limit}. Change one.",
                f"model.{part}",
            )
    pattern = model.pattern or ""
    for letter, field in ((MIXER, "mixer"), (EXPERTS, "experts")):
        if letter in pattern and not getattr(model, field):
            raise InvalidJob(
                f"model.pattern has {letter} layers, but model.{field} is missing. Give it.",
                "model.pattern",
            )
    if model.mixer and MIXER not in pattern:
        raise InvalidJob(
            f"model.mixer is given, but no layer has it. Give a model.pattern with {MIXER} in it.",
            "model.pattern",
        )
    if model.depths and sum(model.depths) != model.layers:
        raise InvalidJob(
            f"model.layers is {model.layers}, but model.depths add up to {sum(model.depths)}. "
            "Leave model.layers out.",
            "model.layers",
        )
