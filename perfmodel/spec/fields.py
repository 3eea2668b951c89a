"""The job's fields by dotted name, and what each accepts. The records' annotations decide."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec import inspect as types

from perfmodel.spec import spellings
from perfmodel.spec.errors import InvalidJob, either, nearest, shown
from perfmodel.spec.job import Generation, Hardware, Job, Parallel, Training
from perfmodel.spec.model import LayerSizes, Mixer, Model, Vision
from perfmodel.spec.parsed import Repeating
from perfmodel.spec.pattern import layers_in
from perfmodel.spec.values import as_bool, as_float, as_int

SECTIONS: dict[str, type[Struct]] = {
    "model": Model,
    "hardware": Hardware,
    "training": Training,
    "parallel": Parallel,
    "generation": Generation,
}
# Records inside a section. Their fields are dotted too, as in `model.vision.layers`.
PARTS: dict[str, type[Struct]] = {"model.mixer": Mixer, "model.vision": Vision}
_MAPPINGS = SECTIONS | PARTS
_LONGEST_NAME = 1000
_Convert = Callable[[Any], Any]


class Field(Struct, frozen=True):
    section: str  # empty at the top of the job
    key: str
    type: types.Type
    convert: _Convert  # raises ValueError with the fix


def flatten(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Nested or dotted keys as dotted fields. Blank values are left out; nothing is checked."""
    flat: dict[str, Any] = {}
    _flatten_into(flat, mapping, "")
    return flat


def coerce(name: str, value: object) -> Any:
    """The value as the job holds it."""
    field = FIELDS.get(name)
    if field is None:
        raise _unknown_field(name, value)
    try:
        return field.convert(value)
    except ValueError as error:
        raise InvalidJob(f"{name} is {shown(value)}: {error}.", name) from None


def value_of(job: Job, name: str) -> Any:
    """A dotted field's value. None inside a part that the model lacks, such as a tower."""
    value: Any = job
    for key in name.split("."):
        value = None if value is None else getattr(value, key)
    return value


def _flatten_into(flat: dict[str, Any], mapping: Mapping[Any, Any], prefix: str) -> None:
    if type(mapping) is Repeating:
        raise InvalidJob(f"{prefix}{mapping.key} is given twice, with different values. Keep one.")
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if name not in FIELDS:
            name = name.strip().lower().replace("-", "_")
            if name in _MAPPINGS and isinstance(value, dict | Mapping):
                _flatten_into(flat, value, name + ".")
                continue
            if name == "$schema":
                continue
            name = _SHORT_FORMS.get(name, name)
        if value is None or (type(value) is str and not value):
            continue
        if name == "hardware.gpu" and isinstance(value, Mapping):
            described = {"gpu" if key == "name" else key: item for key, item in value.items()}
            _flatten_into(flat, {"gpu": "custom", **described}, "hardware.")
        elif name in flat and flat[name] != value:
            raise InvalidJob(f"{name} is given twice, with different values. Keep one.", name)
        else:
            flat[name] = value


def _unknown_field(name: str, value: object) -> InvalidJob:
    if name in _MAPPINGS:
        example = either(list(_MAPPINGS[name].__struct_fields__)[:3])
        return InvalidJob(f"{name} is {shown(value)}: write a mapping of keys like {example}.")
    section, _, key = name.rpartition(".")
    close = [other for other, field in FIELDS.items() if field.key == key and section not in PARTS]
    if not close and section in _MAPPINGS:
        keys = _MAPPINGS[section].__struct_fields__
        close = [f"{section}.{other}" for other in nearest(key, keys) or keys[:5]]
    close = close or nearest(name, [*SECTIONS, *FIELDS]) or [*SECTIONS, "framework"]
    return InvalidJob(f"{shown(name)} is not a field of a job. Did you mean {either(close)}?", name)


def _number(kind: types.IntType | types.FloatType, unit: str) -> _Convert:
    whole = isinstance(kind, types.IntType)
    low = kind.ge if kind.ge is not None else kind.gt or 0
    high = kind.le if kind.le is not None else kind.lt or float("inf")
    open_ends = (kind.gt, kind.lt)
    lower = f"above {low:,}" if kind.gt is not None else f"from {low:,}"
    upper = f"to below {high:,.0f}" if kind.lt is not None else f"to {high:,.0f}"

    def convert(value: Any) -> float:
        if not (whole and type(value) is int):
            if unit and isinstance(value, str):
                value = re.sub(unit, "", value.strip().lower())
            value = as_int(value) if whole else as_float(value)
        if not low <= value <= high or value in open_ends:
            raise ValueError(f"write a number {lower} {upper}")
        return value  # type: ignore[no-any-return]

    return convert


def _choice(options: tuple[str, ...], other_words: Mapping[str, str]) -> _Convert:
    meanings = {**other_words, **{option: option for option in options}}

    def convert(value: Any) -> str:
        meaning = meanings.get(value) if type(value) is str else None
        meaning = meaning or meanings.get(spellings.spelled(value))
        if meaning is None:
            raise ValueError(f"write {either(options)}")
        return meaning

    return convert


def _text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("write a name")
    text = str(value).replace("\N{NO-BREAK SPACE}", " ").strip()  # as copied from a web page
    if not text or len(text) > _LONGEST_NAME or not text.isprintable():
        raise ValueError("write a short name on one line")
    return text


def _pattern(value: Any) -> str:
    pattern = "".join(str(value).split())
    layers_in(pattern)
    return pattern


def _layer_sizes(value: Any) -> tuple[LayerSizes, ...]:
    try:
        return msgspec.convert(value, tuple[LayerSizes, ...], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"write a list like [{{layers: [0, 1], ffn: 4096}}] ({error})") from None


_OWN_CONVERTERS: dict[str, _Convert] = {
    "training.lora_targets": spellings.lora_targets,
    "model.pattern": _pattern,
    "model.layer_sizes": _layer_sizes,
}


def _converter(name: str, kind: types.Type) -> _Convert:
    if name in _OWN_CONVERTERS:
        return _OWN_CONVERTERS[name]
    if isinstance(kind, types.UnionType):  # an optional field
        return _converter(name, kind.types[0])
    if isinstance(kind, types.IntType | types.FloatType):
        return _number(kind, r"gi?b$" if name.endswith("_gib") else "")
    if isinstance(kind, types.BoolType):
        return lambda value: value if type(value) is bool else as_bool(value)
    if isinstance(kind, types.LiteralType):
        plain = spellings.OTHER_PRECISIONS if name == "training.precision" else ()
        return _choice((*plain, *map(str, kind.values)), spellings.SPELLINGS.get(name, {}))
    if isinstance(kind, types.VarTupleType):
        item = _converter(name, kind.item_type)
        if isinstance(kind.item_type, types.LiteralType):
            return lambda value: tuple(sorted({item(word) for word in _chosen(value)}))
        return lambda value: tuple(map(item, spellings.items_in(value)))
    return _text


def _chosen(value: object) -> list[object]:
    words = spellings.items_in(value)
    return [word for word in words if spellings.spelled(word) not in ("none", "false", "no")]


def _all_fields() -> dict[str, Field]:
    fields = {
        "version": Field("", "version", types.IntType(), as_int),
        "framework": Field("", "framework", types.StrType(), _text),
    }
    for prefix, record in _MAPPINGS.items():
        described = types.type_info(record)
        assert isinstance(described, types.StructType)
        for field in described.fields:
            name = f"{prefix}.{field.name}"
            if name not in PARTS:
                section, _, key = name.partition(".")
                fields[name] = Field(section, key, field.type, _converter(name, field.type))
    return fields


FIELDS = _all_fields()
# A field by its last name. Of two with one name, the earlier has it, so new sections go last.
BARE_NAMES = {field.key: name for name, field in reversed(FIELDS.items())}
_SHORT_FORMS = {"model": "model.name"}
