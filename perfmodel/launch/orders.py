"""What goes to the worker, and what comes back."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from perfmodel.launch.launcher import Refused
from perfmodel.launch.support import support_table, table_refusal
from perfmodel.spec.errors import BadInput, InvalidJob
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.home import write_whole
from perfmodel.spec.job import Job
from perfmodel.spec.run import Measured, Run
from perfmodel.spec.settled import settled_of

ORDER_VERSION = 1


def order_of(job: Job) -> dict[str, Any]:
    """The job, with what its framework does where it is silent. The same job has the same id."""
    if reason := table_refusal(job):
        raise Refused(reason)
    settled, plain = settled_of(job), job.to_dict()
    return {
        "version": ORDER_VERSION,
        "id": hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:12],
        "job": plain,
        "settled": {
            name: getattr(settled, name.partition(".")[2]) for name in support_table()["settled"]
        },
    }


def write_orders(
    jobs: Iterable[Job], path: Path, metadata: Iterable[Mapping[str, Any]] = ()
) -> None:
    """A file that the worker runs by itself. Each job's `metadata` is copied into its run.

    A job that is given twice is measured twice.
    """
    notes, repeats, lines = iter(metadata), dict[str, int](), []
    for job in jobs:
        order = order_of(job)
        count = repeats[order["id"]] = repeats.get(order["id"], 0) + 1
        if count > 1:
            order["id"] += f".{count}"
        if note := next(notes, None):
            order["metadata"] = note
        lines.append(json.dumps(order, separators=(",", ":")) + "\n")
    try:
        write_whole(path, "".join(lines).encode())
    except OSError as error:
        raise BadInput(f"{path}: cannot be written ({error.strerror}). Choose another.") from None


def worker_command(path: Path) -> str:
    """What to type on the machine that has the orders and a copy of the worker's folder."""
    return shlex.join(["python", "perfmodel_collectors", path.name, "--out", "runs.jsonl"])


def run_from_reply(job: Job, reply: Mapping[str, Any]) -> Run:
    """The worker's reply as a run, labelled with the GPU and the capacity that it really had."""
    if "refused" in reply:
        raise Refused(reply["refused"])
    rest = dict(reply["run"])
    seen = rest.pop("job")["hardware"]
    try:
        gpu = find_gpu(seen["gpu"])[0].name
    except InvalidJob:  # the user's word stands, and the driver's is in the metadata
        gpu = job.hardware.gpu
    hardware = msgspec.structs.replace(job.hardware, gpu=gpu, memory_gib=seen.get("memory_gib"))
    return Run(
        id=rest.pop("id"),
        job=msgspec.structs.replace(job, hardware=hardware),
        measured=msgspec.convert(rest.pop("measured"), Measured),
        metadata=rest,
    )
