"""A run from a training log and the job that wrote it."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from perfmodel.readers.merge import GLOBAL
from perfmodel.runs.exchange import as_it_ran, unstated
from perfmodel.runs.identity import digest
from perfmodel.runs.logs import megatron, nanotron, torchtitan, trainer
from perfmodel.runs.logs.reading import Reading
from perfmodel.runs.measured import in_plain_terms, measured_from
from perfmodel.spec.errors import BadInput
from perfmodel.spec.fields import value_of
from perfmodel.spec.files import as_text, opened, with_plain_line_ends
from perfmodel.spec.job import Job, tokens_per_step
from perfmodel.spec.revision import revise
from perfmodel.spec.run import Label, Run

MAX_BYTES = 256 << 20

_READERS = (megatron.read, nanotron.read, torchtitan.read, trainer.read)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OOM = re.compile(r"(?:CUDA|HIP)(?: error:)? out of memory|torch\.(?:cuda\.)?OutOfMemoryError")
_CRASH = re.compile(r"Traceback \(most recent call last\)|ChildFailedError")
_FULL_LENGTH = 0.95  # a mean length above this share of the limit is packed or padded to it
_UNPACKED = "unpacked data: the log does not give the longest batch"
_UNSEEN = "unpacked data: the log does not give the lengths of the samples"


def read_log(
    path: Path, job: Job, given: Collection[str], unpacked: bool = False
) -> tuple[Run, list[str]]:
    """The run, and warnings. `given` are the job fields that the user's files state.

    If they state no accumulation, it is the log's. With `unpacked`, the job's length is only a
    limit on what the data holds.
    """
    text = _text_of(path)
    warnings: list[str] = []
    try:
        reading = _reading(text)
        job = _agreed(job, reading, given, warnings) if reading else job
        figures = _figures(text, reading, job, warnings)
        measured = measured_from(figures, {})
        job = as_it_ran(job, measured)
    except ValueError as error:
        raise BadInput(f"{path}: {str(error).rstrip('.')}.") from None
    set_aside: dict[Label, str] = {}
    if reading and reading.memory_set_aside:
        set_aside["memory"] = reading.memory_set_aside
    if job.training.mean_seq_len and measured.outcome == "ok":
        set_aside |= {"memory": _UNPACKED, "outcome": _UNPACKED}
    elif unpacked and measured.outcome == "ok" and not (reading and reading.tokens_per_step):
        set_aside |= {"speed": _UNSEEN, "memory": _UNSEEN, "outcome": _UNSEEN}
    run = Run(
        id=f"log-{digest(text)[:12]}",
        job=job,
        measured=in_plain_terms(measured, job),
        assumed=unstated(given),
        set_aside=set_aside,
        metadata={"log": path.name},
    )
    return run, warnings


def steps_in(text: str) -> int:
    """How many optimizer steps the text, which may end anywhere, has timed so far."""
    reading = _reading(_plain(with_plain_line_ends(text)))
    return reading.steps if reading else 0


def _reading(text: str) -> Reading | None:
    return next(filter(None, (read(text) for read in _READERS)), None)


def _text_of(path: Path) -> str:
    """Logs hold colours, backspaces and the torn lines of several ranks, so little is refused."""
    with opened(path) as raw, as_text(raw, errors="replace") as stream:
        text = stream.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise BadInput(
            f"{path}: the log is over the limit of {MAX_BYTES >> 20} MiB. Its start is enough."
        )
    return _plain(text)


def _plain(text: str) -> str:
    return _COLOUR.sub("", text.replace("\N{NO-BREAK SPACE}", " ")).strip() + "\n"


def _agreed(job: Job, reading: Reading, given: Collection[str], warnings: list[str]) -> Job:
    """The job, if nothing in the log says that it is another."""
    stated = dict(reading.stated)
    batch_is_given = GLOBAL in given or "training.grad_accum" in given
    if reading.samples_per_step and GLOBAL not in stated:
        least, most = reading.samples_per_step
        # The last batch of an epoch may be short, so the mean may lie below the batch.
        if not least <= job.training.global_batch < 1.5 * most:
            stated[GLOBAL] = round((least + most) / 2)
    for name, value in stated.items():
        ours = value_of(job, name)
        if ours == value:
            continue
        if name != GLOBAL or batch_is_given or value % ours:
            raise ValueError(
                f"the log has {name} {value}, but the job has {ours}. Give the job that really "
                "ran: correct its file, or add --gpus or --set"
            )
        job = revise(job, {GLOBAL: value})
        warnings.append(f"training.grad_accum is taken as {job.training.grad_accum}, by the log.")
    if job.framework != reading.framework:
        warnings.append(
            f"this is a log of {reading.framework}, but the job's framework is {job.framework}."
        )
    return job


def _figures(text: str, reading: Reading | None, job: Job, warnings: list[str]) -> dict[str, Any]:
    ending = text[reading.end if reading else 0 :]  # an error that training got past ended nothing
    if _OOM.search(ending):
        return {"outcome": "oom"}
    figures = _speed(reading, job) if reading else {}
    if not figures and _CRASH.search(ending):
        return {"outcome": "failed"}
    if reading is None:
        raise ValueError(
            "no training step and no error is in this log. Give the output of Megatron-LM, "
            "nanotron, torchtitan or the Hugging Face Trainer, from the rank that prints the steps"
        )
    if not figures:
        raise ValueError("the log ends before a step after warm-up was timed. Give a longer one")
    if reading.framework == "transformers" and not (
        reading.tokens_per_step or job.training.mean_seq_len
    ):
        warnings.append(
            "the log counts no tokens, so every sample is taken to have "
            f"{job.training.seq_len}. Give their mean length with --set training.mean_seq_len=N."
        )
    figures |= {f"{kind}_gib": size or None for kind, size in reading.memory_gib.items()}
    if job.parallel.pp > 1 and len(reading.ranks) < 2 and reading.memory_gib:
        figures["rank"] = "last" if any(reading.ranks) else "first"
    return {"outcome": "ok", **figures}


def _speed(reading: Reading, job: Job) -> dict[str, Any]:
    if reading.tokens_per_s_per_gpu:
        return {"tokens_per_s": reading.tokens_per_s_per_gpu * job.hardware.gpus}
    batch, seconds = job.training.global_batch, reading.step_time_s
    least, most = reading.samples_per_step or (batch, batch)
    if reading.samples_per_s and least <= batch <= most:  # the same rate, with more digits
        seconds = batch / reading.samples_per_s
    if not seconds:
        return {}
    figures: dict[str, Any] = {"step_time_s": seconds}
    if reading.tokens_per_step and reading.tokens_per_step < tokens_per_step(job) * _FULL_LENGTH:
        pairs = 2 if job.training.objective == "dpo" else 1
        figures["mean_seq_len"] = round(reading.tokens_per_step / batch / pairs, 1)
    return figures
