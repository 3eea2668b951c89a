"""An order: a resolved job, checked against what the worker can honour."""

import hashlib
import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from perfmodel_collectors.support import SUPPORT, architecture_of, objection, packages_of

ORDER_VERSION = 1
SECTIONS = ("model", "hardware", "training", "parallel")
_KEYS = {"version", "id", "job", "settled", "metadata", "most_steps"}
MOST_STEPS = 50
_AMOUNTS = (
    "_gib",
    "_mb",
    "_len",
    "_rank",
    "_layers",
    "_group",
    "_tokens",
    "_batch",
)  # the ends of their names

# A job's fields as attributes (`job.training.seq_len`), with defaults and settled values filled in.
Job = SimpleNamespace


class Refused(Exception):
    """The order cannot be run as it is written, here or anywhere. The message names the field."""


@dataclass(frozen=True)
class Order:
    id: str
    job: Job
    written: dict[str, Any]  # the job as it came, which labels the run
    metadata: dict[str, Any]  # handed on to the run
    most_steps: int  # that are timed
    packages: dict[str, str]  # the optional ones that it needs, each with the setting that does


def read_order(document: object) -> Order:
    """From {"version", "id", "job", "settled", "metadata", "most_steps"}, or a bare resolved job.

    `settled` gives the framework's choice for fields that the job leaves open. Without it they
    are PyTorch's own defaults.
    """
    if not isinstance(document, dict):
        raise Refused("an order must be a JSON object")
    if "job" not in document:
        document = {"job": document}
    _check_version("order", document.get("version", ORDER_VERSION), ORDER_VERSION)
    if unknown := sorted(set(document) - _KEYS):
        raise Refused(f"the worker doesn't know the order's key {unknown[0]!r}")
    written, settled, metadata = (document.get(key, {}) for key in ("job", "settled", "metadata"))
    if not all(isinstance(part, dict) for part in (written, settled, metadata)):
        raise Refused("an order's job, settled and metadata must be JSON objects")
    most_steps = document.get("most_steps", MOST_STEPS)
    if not isinstance(most_steps, int) or most_steps < 1:
        raise Refused(f"most_steps is {most_steps!r}, but must be 1 or more")
    _check_version("job", written.get("version", 1), SUPPORT["job_version"])
    fields = _flatten(written)
    if unknown := sorted(set(settled) - set(SUPPORT["settled"])):
        raise Refused(f"the worker doesn't know the settled field {unknown[0]!r}")
    fields = _completed(fields)
    if reason := objection(fields):
        raise Refused(reason)
    fields.update({name: value for name, value in settled.items() if fields[name] is None})
    if fields["framework"] == "transformers":
        fields["model.architecture"] = architecture_of(fields)
    digest = hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()[:16]
    name = str(document.get("id", digest))
    return Order(name, _nested(fields), written, metadata, most_steps, packages_of(fields))


def _check_version(what: str, version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise Refused(
            f"the {what}'s version is {version!r}, and this worker reads up to {newest}. "
            "Copy the worker from the perfmodel that wrote it."
        )


def _flatten(job: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for key, value in job.items():
        if key in SECTIONS and not isinstance(value, dict):
            raise Refused(f"{key} is not resolved. `perfmodel collect --dry-run` writes orders.")
        if key in SECTIONS:
            fields.update({f"{key}.{name}": inner for name, inner in value.items()})
        else:
            fields[key] = value
    return fields


def _completed(fields: dict[str, Any]) -> dict[str, Any]:
    required, optional = SUPPORT["required"], {**SUPPORT["optional"], **SUPPORT["fixed"]}
    for name, value in fields.items():
        if name not in required and name not in optional:
            raise Refused(f"the worker doesn't know the field {name!r}")
        kind = required.get(name) or type(optional[name]).__name__
        if kind != "NoneType" and type(value).__name__ not in (kind, kind.replace("float", "int")):
            raise Refused(f"{name} is {value!r}, but must be of type {kind}")
        is_number = type(value) in (int, float)
        if name.endswith(_AMOUNTS) and kind == "NoneType" and value is not None and not is_number:
            raise Refused(f"{name} is {value!r}, but must be a number")
        if is_number and not value >= 0:
            raise Refused(f"{name} is {value!r}, but must not be below 0")
    if missing := [name for name in required if name not in fields]:
        raise Refused(f"{missing[0]} is missing. `perfmodel collect --dry-run` writes whole jobs.")
    return {**optional, **fields}


def _nested(fields: dict[str, Any]) -> Job:
    job = SimpleNamespace(**{section: SimpleNamespace() for section in SECTIONS})
    for name, value in fields.items():
        section, _, key = name.rpartition(".")
        setattr(getattr(job, section) if section else job, key, value)
    return job


def on_cpu(job: Job) -> bool:
    return bool(job.hardware.gpu == "cpu")


def sequences_per_sample(job: Job) -> int:
    return 2 if job.training.objective == "dpo" else 1


def is_distributed(job: Job) -> bool:
    return bool(job.hardware.gpus > 1 or job.parallel.zero > 0)
