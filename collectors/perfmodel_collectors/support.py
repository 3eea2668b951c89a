"""Applies support.json, which says what the worker can run. perfmodel reads the same file."""

import json
import math
from pathlib import Path
from typing import Any

SUPPORT: dict[str, Any] = json.loads(Path(__file__).with_name("support.json").read_bytes())

Fields = dict[str, Any]


def objection(fields: Fields) -> str | None:
    """Why the job cannot be run as written, naming the field."""
    for name, value in SUPPORT["fixed"].items():
        if fields[name] != value:
            return _sentence(fields, name, "the worker cannot run that. Leave it out")
    for rule in SUPPORT["rules"]:
        if not _broken(fields, rule.get("when", {})) and (name := _broken(fields, rule["need"])):
            return _sentence(fields, name, rule["why"])
    if fields["framework"] != "transformers":
        return None
    architecture = architecture_of(fields)
    if architecture not in SUPPORT["architectures"]:
        return _sentence(fields, "model.architecture", "the worker cannot build that")
    if name := _broken(fields, _needs(architecture)):
        return _sentence(fields, name, f"transformers' {architecture} cannot be built that way")
    return None


def packages_of(fields: Fields) -> dict[str, str]:
    return {
        package: f"{name} is {json.dumps(value)}"
        for name, value, package in SUPPORT["packages"]
        if fields[name] == value
    }


def architecture_of(fields: Fields) -> str:
    """The job's own, else the first of its family that has its features, else the first."""
    if fields["model.architecture"]:
        return str(fields["model.architecture"])
    table = SUPPORT["architectures"]
    family = [name for name in table if table[name]["model.family"] == [fields["model.family"]]]
    return str(next((name for name in family if not _broken(fields, _needs(name))), family[0]))


def _needs(architecture: str) -> Fields:
    own = SUPPORT["architectures"][architecture]
    return {**SUPPORT["every_architecture"], **SUPPORT["families"][own["model.family"][0]], **own}


def _broken(fields: Fields, conditions: Fields) -> str | None:
    return next((name for name, rule in conditions.items() if not _holds(fields, name, rule)), None)


def _holds(fields: Fields, name: str, condition: Any) -> bool:
    value = fields[name]
    if condition == "any" or isinstance(condition, list):
        return condition == "any" or value in condition
    ((test, operands),) = condition.items()
    if test == "not":
        return value not in operands
    if test == "within":
        return isinstance(value, str) or all(item in operands for item in value or ())
    if test == "like":
        return value is None or (
            isinstance(value, dict)
            and value.keys() <= operands.keys()
            and all(wanted in ("any", value.get(key)) for key, wanted in operands.items())
        )
    product = math.prod(fields[item] if isinstance(item, str) else item for item in operands)
    if test == "multiple_of":
        return bool(product and value % product == 0)
    return bool(value >= product if test == "at_least" else value == product)


def _sentence(fields: Fields, name: str, why: str) -> str:
    return f"{name} is {json.dumps(fields[name])}, but {why}."
