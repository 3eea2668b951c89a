"""The job that a script is about to run: what it handed over, on the ranks and GPUs that it has."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from perfmodel.hooks.device import Seat
from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.placement import count_fields, place, world_fields
from perfmodel.hooks.request import Request, draft_of, is_callers
from perfmodel.probe.cuda import used_devices
from perfmodel.probe.model_sketch import is_spread
from perfmodel.probe.world import World, is_launched
from perfmodel.readers.formats import JOB, MODEL_CONFIG
from perfmodel.readers.merge import GLOBAL, GPUS, NODES
from perfmodel.spec.draft import Draft, Guess
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.frameworks import FRAMEWORKS
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.site import GPU, read_site

ZERO = "parallel.zero"
_LAYOUT = {ZERO, "parallel.engine", "parallel.tp", "parallel.pp"}
_MANY_NODES = 64
_USUAL_COUNTS = sorted({*range(1, 17), *range(24, 513, 8), *(1 << power for power in range(15))})
# `accelerate launch` shards a job whose own config says nothing of it.
_ACCELERATE = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")


def live_draft(request: Request, here: World, seats: Sequence[Seat]) -> Draft:
    """A valid draft, with its guesses. Raises `InvalidJob` only for what the caller gave."""
    visible = seats[0].visible if seats else 0

    def on(count: dict[str, Any]) -> tuple[Draft, Job]:
        draft = draft_of(request, count)  # some defaults follow the number of GPUs
        site = read_site()
        if seats or GPU in draft.fields or GPU not in site.fields:
            place(draft, here, seats)
        else:
            draft.guesses.append(Guess("No GPU was found here, so the site's is a guess."))
        site.fill(draft)
        return draft, resolve_draft(draft).job

    count, counted = _count(request, here, visible)
    try:
        draft, job = on(count)
    except InvalidJob as error:
        field = error.field or ""
        if not counted and (field in (GPUS, NODES, GLOBAL) or field.startswith("parallel.")):
            taken = count.get(GPUS, 1)
            for gpus in sorted(_USUAL_COUNTS, key=lambda gpus: abs(gpus - taken)):
                with suppress(InvalidJob):
                    return _with_other_count(on({GPUS: gpus})[0], gpus, error)
        if not is_callers(request, field):
            raise Unanswerable(str(error)) from None
        raise
    if here.size > 1 and job.hardware.gpus != here.size:
        text = f"The job names {job.hardware.gpus} GPUs, but {here.size} ranks run."
        draft.warnings.append(text)
        draft.guesses += [Guess(text, {GPUS: here.size})] * (here.size > job.hardware.gpus)
    draft.guesses += _layout_guesses(request, draft, job, visible, counted)
    return draft


def _count(request: Request, here: World, visible: int) -> tuple[dict[str, Any], bool]:
    """The fields that give the job its GPUs, and whether the caller has given them instead."""
    try:
        draft = draft_of(request)
    except InvalidJob as error:
        if error.field != GPUS or not is_launched():  # a launch script may leave them to the launch
            raise
        return world_fields(here), False
    return count_fields(draft, here, visible), GPUS in draft.fields


def _with_other_count(draft: Draft, gpus: int, error: InvalidJob) -> Draft:
    text = f"This is for {gpus} GPUs, as the layout doesn't suit those that were found: {error}"
    draft.warnings.append(text)
    draft.guesses.append(Guess("The number of GPUs is a guess. Give gpus=N."))
    return draft


def _layout_guesses(
    request: Request, draft: Draft, job: Job, visible: int, counted: bool
) -> list[Guess]:
    """The script's next line may shard the model, or start more processes."""
    gpus, said = job.hardware.gpus, draft.fields.keys() & _LAYOUT
    if job.parallel.tp * job.parallel.pp == 1 and (
        is_spread(request.model) or len(used_devices()) > gpus
    ):
        return [Guess("The model is spread over several GPUs. Say how: tp=N or pp=N.")]
    may_grow = not (counted or is_launched())
    shards = job.parallel.zero or (FRAMEWORKS[job.framework].zero if ZERO not in said else 0)
    if may_grow and shards:
        text = f"The job is sharded, and its {gpus} GPUs are a guess. Give gpus=N."
        return [Guess(text, {GPUS: gpus * _MANY_NODES, ZERO: shards})]
    most = max(gpus, visible) if may_grow else gpus
    by_its_config = set(draft.formats) - {JOB, MODEL_CONFIG} and not any(
        os.environ.get(name, "").lower() == "true" for name in _ACCELERATE
    )
    wrapped = type(request.model).__name__ == "DistributedDataParallel"
    only_described = counted and not is_launched()
    if most == 1 or only_described or said or shards or by_its_config or wrapped:
        return []
    text = f"Nothing says how the job uses its {most} GPUs, so it is not sharded. Say zero=0 to 3."
    return [Guess(text, {GPUS: most, ZERO: 3})]
