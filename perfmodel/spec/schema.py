"""The job file's JSON Schema, for editors. It describes the canonical spellings."""

import json
from typing import Any

from msgspec import inspect as types

from perfmodel.spec.fields import SECTIONS
from perfmodel.spec.frameworks import FRAMEWORKS
from perfmodel.spec.job import JOB_VERSION
from perfmodel.spec.spellings import OTHER_PRECISIONS

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_MORE_CHOICES = {"training.precision": OTHER_PRECISIONS, "training.recompute": (True, False)}


def job_schema() -> dict[str, Any]:
    sections = {name: _of(types.type_info(record), name) for name, record in SECTIONS.items()}
    text = {"type": "string"}
    card = {key: value for key, value in sections["hardware"]["properties"].items() if key != "gpu"}
    sections["hardware"]["properties"]["gpu"] = {"anyOf": [text, _mapping({"name": text, **card})]}
    top = {
        "$schema": text,
        "version": {"const": JOB_VERSION},
        "framework": {**text, "examples": list(FRAMEWORKS)},
        **sections,
        "model": {"anyOf": [text, sections["model"]]},
    }
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, "title": "perfmodel job", **_mapping(top)}


def _mapping(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _of(kind: types.Type, name: str = "") -> dict[str, Any]:
    if isinstance(kind, types.StructType):
        return _mapping({each.name: _of(each.type, f"{name}.{each.name}") for each in kind.fields})
    if isinstance(kind, types.UnionType):
        return {"anyOf": [_of(member) for member in kind.types]}
    if isinstance(kind, types.LiteralType):
        return {"enum": [*kind.values, *_MORE_CHOICES.get(name, ())]}
    if isinstance(kind, types.VarTupleType):
        return {"type": "array", "items": _of(kind.item_type)}
    if isinstance(kind, types.IntType | types.FloatType):
        bounds = {name: getattr(kind, key) for key, name in _BOUNDS.items()}
        number = "integer" if isinstance(kind, types.IntType) else "number"
        return {"type": number, **{name: end for name, end in bounds.items() if end is not None}}
    names = {types.BoolType: "boolean", types.NoneType: "null", types.StrType: "string"}
    return {"type": names[type(kind)]}


if __name__ == "__main__":
    print(json.dumps(job_schema(), indent=1))
