"""The catalogue of models, found by name or by Hugging Face id."""

import json
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import chain, combinations
from typing import Any

from perfmodel.spec.catalogue import rows_of
from perfmodel.spec.errors import nearest

_SIZES = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
_LONGEST_NAME = 200

# Words of a name that leave the shape alone: how it was tuned, and how its weights are stored.
_SAME_SHAPE = re.compile(
    r"(?<![^-])(meta|nvidia|ai21|instruct|chat|it|pt|pretrained|hf|thinking|think|deduped|sft|dpo"
    r"|unsloth|bnb|[248]-?bit|gptq|awq|aqlm|1x16|dynamic|(quantized\.)?w[48]a(8|16)"
    r"|nf4|int[48]|fp8|fp16|bf16|fp32|mxfp4|nvfp4|dequantized|linearized)(?![^-])"
)
_BASE = re.compile(r"[-_ ]base(?![^-_ ])", re.IGNORECASE)
_LOOSE_DASH = re.compile(r"(?<!\d)-|-(?!\d)")
_LOST_POINT = re.compile(r"(?<=\d)[-_](?=\d)")
_MOST_POINTS = 4
_HUB_CACHE = re.compile(r"models--(?:[^/]+--)?([^/]+)(?:/snapshots/\w+)?$")
_MODELSCOPE_POINT = "___"  # in the names of its cache's folders

# What the formulas leave out of some models, by the word that the catalogue uses for it.
APPROXIMATIONS = {
    "towers": "An image or audio encoder's weights are counted, but not the work that it does.",
    "talker": "Only the thinker is modelled. If the talker is loaded, it takes more memory.",
    "uneven-stacks": "The encoder and the decoder differ in size, and are taken as the larger.",
    "deberta": "DeBERTa's attention keeps more scores than BERT's, which it is modelled as.",
}


def _value(text: str) -> object:
    if (text[0].isalpha() or text[0] in "(*") and text not in ("true", "false"):
        return text
    value = json.loads(text)
    return tuple(value) if isinstance(value, list) else value


def _traits(cell: str) -> dict[str, object]:
    """From `key=value` pairs. `@name` stands for the pairs of a row of `parts.csv`."""
    traits: dict[str, Any] = {}
    pairs = re.sub(r"@(\S+)", lambda name: _parts()[name[1]], cell).split()
    for name, text in (pair.split("=") for pair in pairs):
        part, _, key = name.rpartition(".")
        (traits.setdefault(part, {}) if part else traits)[key] = _value(text)
    return traits


@cache
def _parts() -> dict[str, str]:
    return {row["name"]: row["traits"] for row in rows_of("parts.csv")}


@cache
def _architectures() -> dict[str, dict[str, str]]:
    return {row["architecture"]: row for row in rows_of("architectures.csv")}


def architecture_fields(architecture: str) -> dict[str, object] | None:
    """What every model of one of transformers' `model_type`s has, beyond its family's defaults."""
    row = _architectures().get(architecture)
    if row is None:
        return None
    return {"architecture": architecture, "family": row["family"], **_traits(row["traits"])}


def config_defaults(architecture: str) -> dict[str, object]:
    """What transformers takes for the keys that a config.json of this `model_type` leaves out."""
    return _traits(_architectures().get(architecture, {}).get("config_defaults", ""))


def architecture_code(architecture: str) -> list[str]:
    """How transformers' code for this `model_type` differs from Llama's. `physics.choices` says
    what each word means."""
    return _architectures().get(architecture, {}).get("code", "").split()


def architecture_names() -> list[str]:
    return list(_architectures())


@cache
def _rows() -> list[dict[str, str]]:
    return rows_of("models.csv")


def _plain(name: str) -> str:
    return _SAME_SHAPE.sub("", re.sub(r"[\s_]+", "-", name.lower()))


def _key(name: str) -> str:
    """One spelling for all of a name's.

    Letters run together and numbers stay apart: `TinyLlama` is `tiny-llama`, while
    `llama-3.1-8b`, `llama-3-1.8b` and `llama-31-8b` all differ.
    """
    return _LOOSE_DASH.sub("", re.sub(r"-+", "-", _plain(name)))


@cache
def _index() -> dict[str, dict[str, str]]:
    return {_key(name): row for row in _rows() for name in (row["name"], *row["aliases"].split())}


def _readings(name: str) -> Iterator[str]:
    """The name as it stands, then with decimal points put back (`qwen2_5_7b`, `Qwen-1_8B`).

    `base` is a size in `t5-base`, so it is dropped only from a name that is unknown with it.
    """
    for text in (name, _BASE.sub("", name)):
        yield text
        points = [match.start() for match in _LOST_POINT.finditer(text)]
        for chosen in chain(combinations(points, 1), combinations(points[:_MOST_POINTS], 2)):
            yield "".join("." if at in chosen else letter for at, letter in enumerate(text))


@lru_cache(maxsize=1024)
def _find(name: str) -> dict[str, object] | None:
    path = _HUB_CACHE.sub(r"\1", name.strip().rstrip("/"))
    last = path.rpartition("/")[2].replace(_MODELSCOPE_POINT, ".")
    rows = (_index().get(_key(reading)) for reading in _readings(last))
    row = next(filter(None, rows), None)
    if row is None:
        return None
    warnings = tuple(APPROXIMATIONS[word] for word in row["approximations"].split())
    return {
        "name": row["name"],
        **(architecture_fields(row["architecture"]) or {}),
        **{size: int(row[size]) for size in _SIZES},
        "tied_embeddings": row["tied_embeddings"] == "true",
        **_traits(row["traits"]),
        **({"warnings": warnings} if warnings else {}),
    }


def find_model(name: str) -> dict[str, object] | None:
    """The fields of `Model` for a name, a Hub id or a checkpoint's folder named after one.

    Fields left out are the family's defaults. `warnings`, if there, lists approximations.
    """
    fields = _find(name) if len(name) <= _LONGEST_NAME else None
    if fields is None:
        return None
    return {key: dict(value) if type(value) is dict else value for key, value in fields.items()}


def model_names() -> list[str]:
    return [row["name"] for row in _rows()]


def nearest_models(name: str) -> list[str]:
    """Catalogue names to offer for one that is unknown."""
    last = name.strip().rstrip("/").rpartition("/")[2][:_LONGEST_NAME]
    return nearest(_plain(last).strip("-"), model_names())
