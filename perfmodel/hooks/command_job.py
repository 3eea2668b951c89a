"""The job of a command under `perfmodel run`: what its files say, under what was seen of it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.live_model import model_draft, weights_dtype
from perfmodel.hooks.live_trainer import describe_trainer, optimizer_fields
from perfmodel.hooks.request import LOAD, Request, as_launched
from perfmodel.physics.parameters import parameters_of
from perfmodel.probe.meter import Report
from perfmodel.probe.sighting import Setup
from perfmodel.readers.frameworks.choices import OPTIMIZER
from perfmodel.readers.merge import (
    ACCUM,
    GPUS,
    MICRO,
    PRECISION,
    RECOMPUTE,
    SEQ_LEN,
    names_a_model,
    whole_number,
)
from perfmodel.readers.read import load_all, read
from perfmodel.readers.scripts.launch_script import script_sources
from perfmodel.readers.source import Source, script_at
from perfmodel.spec.errors import BadInput, InvalidJob
from perfmodel.spec.job import Job

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
_LAUNCHERS = re.compile(
    r"torchrun|torch\.distributed\.\w+|accelerate|deepspeed|s(run|batch)|mpi(run|exec)|ssh|docker"
)
# Commands that train just what their config says, on this machine.
_TRAINERS = re.compile(r"(axolotl|llamafactory-cli|lmf) train |trl (sft|dpo|grpo|kto) |tune run ")
_METHOD, _AUTOCAST = "training.method", "training.autocast"
# What a Trainer's own arguments say better than the file that they were made from.
_FROM_ARGUMENTS = (MICRO, ACCUM, PRECISION)
_SAME_MODEL = 0.1  # the share by which a module's parameters may differ from the job's


def launched_request(
    files: Sequence[str], changes: Mapping[str, Any], words: Sequence[str]
) -> Request:
    """From `files`, or else from the command. It has no files where neither names a model."""
    if files:
        return as_launched(Request(files=list(files), settings=dict(changes)), 1)
    for sources in _sources_in(words):
        with suppress(InvalidJob):
            if names_a_model(read(sources, changes).fields):
                return as_launched(Request(files=sources, settings=dict(changes)), 1)
    return Request(settings=dict(changes))


def describes_the_launch(request: Request, words: Sequence[str], is_given: bool) -> bool:
    """Whether the job is sure enough to stop the command. A script may do anything with a config,
    and a launcher may shard a job or send it to other GPUs."""
    names = [Path(word).name for word in words]
    if not is_given:
        return bool(_TRAINERS.match(" ".join(names)))
    names_gpus = GPUS in read(request.files, request.settings).fields
    return names_gpus or not any(map(_LAUNCHERS.fullmatch, names))


def seen_request(launched: Request, setup: Setup, report: Report) -> Request:
    """What was seen wins."""
    request = replace(
        launched,
        model=setup.model,
        settings=dict(launched.settings),
        unmodelled=list(launched.unmodelled),
        versions=report.versions,
    )
    live = {}
    with suppress(Unanswerable):
        live = model_draft(setup.model).fields
    if live:
        request.settings = {
            name: value
            for name, value in request.settings.items()
            if name not in live and not name.startswith("model")
        }
        request.settings[_METHOD] = live.get(_METHOD, "full")
        if setup.model.recomputes:  # the file may know better of what
            request.settings[RECOMPUTE] = _recomputed(launched)
        else:
            request.settings[RECOMPUTE] = "none"
    elif not names_a_model(read(request.files, request.settings).fields):
        raise Unanswerable(
            f"the formulas don't know a {setup.model.name}. Describe its shape in a job file, "
            "and give that with --job"
        )
    else:
        request.settings |= setup.model.sharding
        request.settings |= {"training.compile": True} if setup.model.is_compiled else {}
    stated = read(request.files, live | request.settings).fields
    if setup.trainer:
        describe_trainer(request, setup.trainer, setup.optimizers)
        said = read([request.arguments], live).fields if request.arguments else {}
        request.settings |= {name: said[name] for name in _FROM_ARGUMENTS if name in said}
        return request
    if not (report.widest or stated.keys() >= {SEQ_LEN, MICRO}):
        raise Unanswerable("the batches are hidden in a compiled function. Give the job with --job")
    request.settings |= _batch_fields(stated, report)
    if OPTIMIZER not in stated or not setup.model.sharding:
        request.settings |= optimizer_fields(request, setup.optimizers)
    if "framework" not in stated and setup.model.core is None:
        request.settings["framework"] = "pytorch"
    # Sharded weights, and a framework with master weights of its own, hide the type it works in.
    plain = stated.get("framework", "pytorch") in ("pytorch", "transformers", "other")
    if plain and not setup.model.sharding and "fp8" not in str(stated.get(PRECISION)):
        request.settings |= _precision_fields(setup)
    return request


def other_model(job: Job, setup: Setup) -> str | None:
    """Why a module that the formulas don't know cannot be the job's model, if it cannot."""
    parallel, sketch = job.parallel, setup.model
    if sketch.core or sketch.sharding or parallel.tp * parallel.pp * parallel.ep > 1:
        return None
    if any(weight.is_packed for weight in sketch.weights) or job.training.method == "qlora":
        return None
    seen, stated = sum(weight.size for weight in sketch.weights), parameters_of(job).total
    if abs(seen / stated - 1) <= _SAME_MODEL:
        return None
    return f"the {sketch.name} that trained has {seen:,} parameters, and the job's model {stated:,}"


def _sources_in(words: Sequence[str]) -> Iterator[list[Source]]:
    """The command as a line of a launch script; then each script or config that it names."""
    with suppress(BadInput):
        yield script_sources(shlex.join(words), "the command", Path.cwd() / "command")
    for word in (word.rpartition("=")[2] for word in words):
        with suppress(BadInput, OSError):
            if word.endswith(_CONFIG_SUFFIXES) or (not word.endswith(".py") and script_at(word)):
                yield load_all(word)


def _recomputed(launched: Request) -> Any:
    stated = read(launched.files, launched.settings).fields.get(RECOMPUTE, "none")
    return "full" if stated == "none" else stated


def _batch_fields(stated: Mapping[str, Any], report: Report) -> dict[str, Any]:
    fields: dict[str, Any] = {ACCUM: report.batches} if report.batches else {}
    pairs = 2 if stated.get("training.objective") == "dpo" else 1
    # Some scripts put the length first.
    if report.widest and (whole_number(stated, MICRO) or 0) * pairs not in report.widest:
        fields[MICRO] = max(report.widest.rows // pairs, 1)
    return fields


def _precision_fields(setup: Setup) -> dict[str, Any]:
    weights, autocast = weights_dtype(setup.model) or "fp32", setup.autocast
    if weights == "fp32":
        precision = f"{autocast}-amp" if autocast else "fp32"
    else:
        precision = f"{weights}-pure"
    return {PRECISION: precision, LOAD: weights, _AUTOCAST: bool(autocast)}
