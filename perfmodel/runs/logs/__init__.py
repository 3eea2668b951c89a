"""A run from a training log and the job that wrote it."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.frameworks.trainer import is_unpacked
from perfmodel.readers.merge import GLOBAL
from perfmodel.readers.printed import log_text, plain_log, printed_sources
from perfmodel.readers.read import read
from perfmodel.runs.identity import digest
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.logs import megatron, nanotron, torchtitan, trainer
from perfmodel.runs.logs.agreement import agreed, batch_fields, printed_fields
from perfmodel.runs.logs.circumstances import circumstances
from perfmodel.runs.logs.figures import figures_of, run_of
from perfmodel.runs.logs.reading import Reading
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import BadInput
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.run import Run

_READERS = (megatron.read, nanotron.read, torchtitan.read, trainer.read)
_OOM = re.compile(r"(?:CUDA|HIP)(?: error:)? out of memory|torch\.(?:cuda\.)?OutOfMemoryError")
_CRASH = re.compile(r"Traceback \(most recent call last\)|ChildFailedError")


class NothingTimed(BadInput):
    """The log has neither an error nor a step that can be timed."""


def read_log(
    path: Path,
    job: Job | None = None,
    given: Collection[str] = (),
    unpacked: bool = False,
    overrides: Mapping[str, object] | None = None,
) -> tuple[Run, list[str]]:
    """The run, and warnings. `given` are the job fields that the user's files state.

    If they state no accumulation, it is the log's. With `unpacked`, the job's length is only a
    limit on what the data holds. Without a job, it is the config that the log prints, with
    `overrides`: no log names its GPU.
    """
    text = log_text(path)
    if job is None:
        draft = _own_draft(text, path, overrides or {})
        job, given, unpacked = resolve_draft(draft).job, draft.fields, is_unpacked(draft)
    return run_in(text, path, job, given, unpacked)


def import_log(path: Path, state: ImportState) -> Run:
    """As `read_log`, with the job and the flags of an import, which is told what was assumed."""
    text = log_text(path)
    draft = state.job or _own_draft(text, path, state.missing)
    resolved = resolve_draft(draft)
    run, warnings = run_in(text, path, resolved.job, draft.fields, is_unpacked(draft))
    by_the_log = [warning.partition(" ")[0] + ":" for warning in warnings]
    questions = [question.text for question in draft.open_questions]
    state.warnings.update([*resolved.warnings, *resolved.unmodelled, *questions, *warnings])
    state.defaults.update(
        line for line in resolved.assumptions if not line.startswith(tuple(by_the_log))
    )
    state.filled.update(state.missing)
    return run


def steps_in(text: str) -> int:
    """How many optimizer steps the text, which may end anywhere, has timed so far."""
    reading = _reading(plain_log(text))
    return reading.steps if reading else 0


def is_of_training(text: str) -> bool:
    return bool(_reading(text) or _OOM.search(text))


def _reading(text: str) -> Reading | None:
    return next(filter(None, (read(text) for read in _READERS)), None)


def _own_draft(text: str, path: Path, overrides: Mapping[str, object]) -> Draft:
    sources = printed_sources(text, path)
    if not sources:
        raise BadInput(f"{path}: this log doesn't print its config. Add --job with its job file.")
    return read(sources, overrides)


def run_in(
    text: str, path: Path, job: Job, given: Collection[str], unpacked: bool
) -> tuple[Run, list[str]]:
    warnings: list[str] = []
    reading, printed = _reading(text), printed_sources(text, path)
    try:
        # The config wins over lines like it: DeepSpeed prints a world_size of its own.
        stated = (reading.stated if reading else {}) | (printed_fields(printed) if printed else {})
        if reading and GLOBAL in reading.stated:  # while it ramps up, it is not yet the config's
            stated[GLOBAL] = reading.stated[GLOBAL]
        job = agreed(job, stated, given, warnings)
        if reading and GLOBAL not in stated:
            job = agreed(job, batch_fields(reading, job), given, warnings)
        if reading and job.framework != reading.framework:
            warnings.append(
                f"this is a log of {reading.framework}, but the job's framework is {job.framework}."
            )
        figures = _figures(text, reading, job, unpacked, warnings)
        run = run_of(figures, reading, job, {*given, *stated}, unpacked)
    except ValueError as error:
        kind = NothingTimed if isinstance(error, NothingTimed) else BadInput
        raise kind(f"{path}: {str(error).rstrip('.')}.") from None
    metadata = {"log": path.name, **circumstances(text)}
    return replace(run, id=f"log-{digest(text)[:12]}", metadata=metadata), warnings


def _figures(
    text: str, reading: Reading | None, job: Job, unpacked: bool, warnings: list[str]
) -> dict[str, Any]:
    ending = text[reading.end if reading else 0 :]  # an error that training got past ended nothing
    if _OOM.search(ending):
        return {"outcome": "oom"}
    if figures := figures_of(reading, job, unpacked, warnings) if reading else {}:
        return {"outcome": "ok", **figures}
    if _CRASH.search(ending):
        return {"outcome": "failed"}
    if reading is None:
        raise NothingTimed(
            "no training step and no error is in this log. Give the output of Megatron-LM, "
            "nanotron, torchtitan or the Hugging Face Trainer, from the rank that prints the steps"
        )
    raise NothingTimed("the log ends before a step after warm-up was timed. Give a longer one")
