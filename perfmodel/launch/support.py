"""What the worker can run, from the table that it applies itself (its support.json)."""

import importlib.util
import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.job import Job
from perfmodel.spec.revision import revise

Fields = dict[str, Any]
Checks = list[tuple[str, Callable[[Any, Fields], bool]]]


@cache
def worker_folder() -> Path:
    spec = importlib.util.find_spec("perfmodel_collectors")  # finds it, and doesn't import it
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("perfmodel_collectors is missing: install perfmodel again")
    return Path(spec.origin).parent


@cache
def support_table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads((worker_folder() / "support.json").read_bytes())
    return table


def worker_refusal(job: Job) -> str | None:
    """Why the worker would refuse the job, with the optional packages that are installed here."""
    return table_refusal(job) or _missing_package(job)


def table_refusal(job: Job) -> str | None:
    """Why the worker would refuse the job on any machine."""
    table, given = support_table(), _dotted(job)
    for name, value in given.items():
        if name in table["fixed"]:  # a job's plain form leaves defaults out
            return _sentence(name, value, "the worker cannot run that. Leave it out")
        if name not in table["required"] and name not in table["optional"]:
            return f"the worker doesn't know the field {name!r}"
    fields = table["optional"] | given
    for when, need, why in _rules():
        if not _unmet(when, fields) and (unmet := _unmet(need, fields)):
            return _sentence(unmet, fields[unmet], why)
    return _unbuildable(fields) if job.framework == "transformers" else None


def stand_in(job: Job) -> Job | None:
    """The nearest job that the worker can run: the same sizes and layout, on its own stack.

    It is another job, and its run is labelled as what it is. `None` if there is no such job.
    """
    if not worker_refusal(job):
        return job
    training, parallel = job.training, job.parallel
    low = training.precision in ("fp8", "fp4")
    zero = max(parallel.zero, parallel.distributed_optimizer)
    unknown = [*support_table()["fixed"], *support_table()["not_in_stand_ins"]]
    unknown = [name for name in _dotted(job) if name in unknown]
    change: Fields = {name: None for name in unknown if not name.startswith("model.")}
    change |= dict.fromkeys(("training.fused_kernels", "training.grad_dtype", "parallel.overlap"))
    change |= dict.fromkeys(("parallel.reduce_dtype", "parallel.bucket_mb"))
    change |= {
        "parallel.zero": zero,
        "parallel.engine": "fsdp2" if zero > 1 else "ddp",
        "training.precision": "bf16-master" if low else training.precision,
        "training.optimizer": "adamw" if "adamw" in training.optimizer else training.optimizer,
        "training.method": "lora" if training.method == "qlora" else training.method,
        "training.attention": "sdpa" if training.attention == "flash" else training.attention,
        "training.loss": "standard" if training.loss == "fused" else training.loss,
    }
    backends = ["transformers", "pytorch"][:: 1 if job.framework == "transformers" else -1]
    for more in (
        {},
        {"model.architecture": None, "model.extra_parameters": None, "model.vision": None},
    ):
        for framework in backends:
            try:
                other = revise(job, change | more | {"framework": framework})
            except InvalidJob:
                continue
            if not worker_refusal(other):
                return other
    return None


def _missing_package(job: Job) -> str | None:
    fields = _dotted(job)
    for name, value, package in support_table()["packages"]:
        if fields.get(name) == value and not importlib.util.find_spec(package):
            return _sentence(name, value, f"{package} is not installed")
    return None


def _dotted(job: Job) -> Fields:
    fields = {}
    for section, content in msgspec.to_builtins(job).items():
        if isinstance(content, dict):
            fields.update({f"{section}.{key}": value for key, value in content.items()})
        else:
            fields[section] = content
    fields["training.offload"] = list(job.training.offload)
    return fields


def _unbuildable(fields: Fields) -> str | None:
    named, architectures = fields["model.architecture"], _architectures()
    if named and named not in architectures:
        return _sentence("model.architecture", named, "the worker cannot build that")
    entries = support_table()["architectures"]
    family = [name for name in entries if fields["model.family"] in entries[name]["model.family"]]
    candidates = [named] if named else family
    if any(not _unmet(architectures[name], fields) for name in candidates):
        return None
    unmet = str(_unmet(architectures[candidates[0]], fields))
    return _sentence(
        unmet, fields[unmet], f"transformers' {candidates[0]} cannot be built that way"
    )


@cache
def _rules() -> list[tuple[Checks, Checks, str]]:
    rules = support_table()["rules"]
    return [(_checks(rule.get("when", {})), _checks(rule["need"]), rule["why"]) for rule in rules]


@cache
def _architectures() -> dict[str, Checks]:
    table = support_table()
    return {
        name: _checks(table["every_architecture"] | table["families"][own["model.family"][0]] | own)
        for name, own in table["architectures"].items()
    }


def _checks(conditions: Fields) -> Checks:
    return [(name, _check(rule)) for name, rule in conditions.items() if rule != "any"]


def _check(condition: Any) -> Callable[[Any, Fields], bool]:
    if isinstance(condition, list):
        return lambda value, _: value in condition
    ((test, items),) = condition.items()

    def product(fields: Fields) -> Any:
        return math.prod(fields.get(item, item) for item in items)

    tests: dict[str, Callable[[Any, Fields], bool]] = {
        "not": lambda value, _: value not in items,
        "within": lambda value, _: isinstance(value, str) or set(value or ()) <= set(items),
        "like": lambda value, _: (
            value is None
            or (
                value.keys() <= items.keys()
                and all(wanted in ("any", value.get(key)) for key, wanted in items.items())
            )
        ),
        "product": lambda value, fields: value == product(fields),
        "multiple_of": lambda value, fields: value % product(fields) == 0,
        "at_least": lambda value, fields: value >= product(fields),
    }
    return tests[test]


def _unmet(checks: Checks, fields: Fields) -> str | None:
    for name, holds in checks:
        if not holds(fields[name], fields):
            return name
    return None


def _sentence(name: str, value: object, why: str) -> str:
    return f"{name} is {json.dumps(value)}, but {why}."
