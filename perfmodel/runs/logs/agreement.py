"""Whether a log is of the job that it was given with."""

from collections.abc import Collection, Sequence
from typing import Any

from perfmodel.readers.merge import (
    ACCUM,
    ENGINE,
    GLOBAL,
    GPUS,
    MICRO,
    PRECISION,
    RECOMPUTE,
    SEQ_LEN,
    ZERO,
)
from perfmodel.readers.model_choice import model_of
from perfmodel.readers.read import read
from perfmodel.readers.source import Source
from perfmodel.runs.logs.reading import Reading
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import value_of
from perfmodel.spec.job import Job
from perfmodel.spec.revision import revise

_SIZES = (GPUS, SEQ_LEN, MICRO, *(f"parallel.{key}" for key in ("dp", "tp", "pp", "cp", "ep")))
_SHAPE = ("layers", "hidden", "heads", "ffn", "experts")
# A job that leaves one of these out takes the log's.
_CHOICES = (GLOBAL, ACCUM, PRECISION, RECOMPUTE, ZERO, "training.method", "training.lora_rank")


def printed_fields(sources: Sequence[Source]) -> dict[str, Any]:
    """What a printed config states of the fields that tell one job from another."""
    try:
        draft = read(sources)
    except InvalidJob:  # the user's job stands in for a config that cannot be read
        return {}
    stated = {name: draft.fields[name] for name in (*_SIZES, *_CHOICES) if name in draft.origins}
    if draft.fields.get(ENGINE) == "deepspeed":  # its stage is in a file that may have changed
        stated.pop(ZERO, None)
    if model := model_of(draft):
        stated |= {f"model.{key}": getattr(model, key) for key in _SHAPE}
    return stated


def batch_fields(reading: Reading, job: Job) -> dict[str, int]:
    """The batch that the rates show, if it is not the job's."""
    if not reading.samples_per_step:
        return {}
    least, most = reading.samples_per_step
    # The last batch of an epoch may be short, so the mean may lie below the batch.
    agrees = least <= job.training.global_batch < 1.5 * most
    return {} if agrees else {GLOBAL: round((least + most) / 2)}


def agreed(job: Job, stated: dict[str, Any], given: Collection[str], warnings: list[str]) -> Job:
    """The job, if nothing that is `stated` says that it is another."""
    ours = {name: value_of(job, name) for name in stated}
    differing = {name: value for name, value in stated.items() if not _same(ours[name], value)}
    settled = {*given, *(GLOBAL, ACCUM) * (GLOBAL in given or ACCUM in given)}
    if GLOBAL in differing and differing[GLOBAL] % ours[GLOBAL]:
        settled.add(GLOBAL)
    clashes = [
        f"{name} {value}, but the job has {ours[name]}"
        for name, value in differing.items()
        if name in settled or name not in _CHOICES
    ]
    if clashes:
        raise ValueError(
            f"the log has {'; '.join(clashes)}. Give the job that really ran: correct its file, "
            "or add --gpus or --set"
        )
    job = revise(job, differing) if differing else job
    taken = dict.fromkeys(ACCUM if name == GLOBAL else name for name in differing)
    warnings += [f"{name} is taken as {value_of(job, name)}, by the log." for name in taken]
    return job


def _same(ours: object, theirs: object) -> bool:
    """A precision's suffix is the framework's way with it, which a log doesn't print."""
    return str(ours).partition("-")[0] == str(theirs).partition("-")[0]
