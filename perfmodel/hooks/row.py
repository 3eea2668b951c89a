"""The ranks' reports of one run, as one labelled row."""

import math
import statistics
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from perfmodel.hooks.device import Seat
from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.placement import GPU, MEMORY, NOTICEABLE_BYTES, cpu_fields, world_fields
from perfmodel.hooks.request import MICRO, SEQ_LEN, Request, draft_of, image_fields
from perfmodel.machine.gpus import card_fields
from perfmodel.physics.generation import round_size
from perfmodel.probe.batch_images import SeenImages
from perfmodel.probe.batches import BatchSize
from perfmodel.probe.meter import Report
from perfmodel.probe.world import World
from perfmodel.readers.frameworks.choices import MIXER_KERNELS
from perfmodel.readers.frameworks.images import IMAGES, TOKENS, are_guessed
from perfmodel.readers.frameworks.trainer import is_unpacked
from perfmodel.readers.merge import ACCUM, COMPLETION, GLOBAL, GPUS, NODES
from perfmodel.readers.model_choice import model_of
from perfmodel.runs.exchange import as_it_ran
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import FIELDS
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.job import Job, tokens_per_step
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.revision import revise
from perfmodel.spec.run import DATE, GIB, Label, Measured, Outcome, Run, now
from perfmodel.spec.site import read_site

_KEPT_TIMES = 50
_ALIKE = 0.9  # the least share of the largest batch at which another counts as the same
_SHARED = 4 * NOTICEABLE_BYTES
LABELS: tuple[Label, ...] = ("speed", "memory", "outcome")


class Rank(Struct, frozen=True):
    """What one rank saw, and the GPU that it had."""

    report: Report
    seat: Seat | None


def row_of(request: Request, world: World, ranks: Sequence[Rank]) -> Run:
    """The first rank is the one that writes."""
    reports, seats = [rank.report for rank in ranks], [rank.seat for rank in ranks if rank.seat]
    own = reports[0]
    if own.on_another_accelerator:
        raise Unanswerable("only CUDA, ROCm and CPU runs can be measured")
    hardware, images = _hardware(request, world, own, ranks[0].seat), _fullest_images(reports)
    draft = draft_of(request, hardware)
    vision = (model := model_of(draft)) and model.vision
    if vision and images:  # replaced below, once the lengths are known
        draft = draft_of(request, hardware | {IMAGES: min(images.fullest.number, 1), TOKENS: 1})
    if draft.fields[GPU] == "cpu":  # installed or not, they run on a GPU alone
        draft.fields.pop(MIXER_KERNELS, None)
    _measure_room(draft, world, seats)
    draft.fields |= read_site().defaults(draft.fields)
    seen = own.most_batch_tokens is not None or own.most_step_tokens is not None
    if seen and COMPLETION not in draft.fields:
        draft.fields.setdefault(SEQ_LEN, 1 << 20)  # replaced below by what was seen
    if own.widest and draft.fields.get("training.objective") != "dpo":
        draft.fields.setdefault(MICRO, own.widest.rows)
    if own.batches and GLOBAL not in draft.fields:
        draft.fields.setdefault(ACCUM, own.batches)
    if own.evaluation_excluded:
        draft.fields.pop("training.eval_batch", None)
    resolved = resolve_draft(draft)
    job = resolved.job
    outcomes = {report.outcome for report in reports}
    outcome: Outcome = "oom" if "oom" in outcomes else "failed" if "failed" in outcomes else "ok"

    longest, mean = _lengths(job, reports, outcome)
    measured = Measured(
        outcome=outcome,
        max_seq_len=longest,
        mean_seq_len=mean,
        shared_gpu=any(seat.taken_bytes > _SHARED for seat in seats),
    )
    job = as_it_ran(job, measured)
    if vision and images:
        fields = image_fields(images.fullest, vision, _rows_in_batch(job), job.training.seq_len)
        job = revise(job, {TOKENS: None, **fields})
    if outcome == "ok":
        measured = msgspec.structs.replace(measured, **_speed(job, own), **_memory(reports, world))
    assumed = [line.partition(":")[0] for line in resolved.assumptions]
    if own.most_batch_tokens is None and (not seen or job.training.grad_accum > 1):
        assumed += [SEQ_LEN] * (job.model.family not in IMAGE_FAMILIES)
    metadata = {
        **dict.fromkeys((DATE, "recorded"), now()),
        "steps": own.steps,
        "ranks_heard": len(reports),
        "versions": own.versions,
        "error": next((r.error for r in reports if r.outcome == outcome), None),
    }
    return Run(
        id=f"record-{uuid.uuid4().hex[:12]}",
        job=job,
        measured=measured,
        assumed=tuple(name for name in assumed if name in FIELDS),
        set_aside=_set_aside(draft, job, measured, reports, world),
        metadata={key: value for key, value in metadata.items() if value is not None},
    )


def _hardware(request: Request, world: World, own: Report, seat: Seat | None) -> dict[str, Any]:
    """What really ran the job, whatever the job says."""
    fields = world_fields(world) if world.size > 1 else {GPUS: max(own.devices, 1), NODES: 1}
    if world.size == 1 and own.devices > 1:
        stated = draft_of(request).fields
        if stated.get("parallel.schedule") != "sequential":
            raise Unanswerable(
                f"this one process used {own.devices} GPUs. If its layers are spread over them, "
                "give the job parallel.pp and parallel.schedule: sequential"
            )
    if own.gpu_name is None:
        return fields | {GPU: "cpu"}
    try:
        card = card_fields(seat.gpu) if seat else {GPU: find_gpu(own.gpu_name)[0].name}
    except InvalidJob:
        if "hardware.tflops" not in draft_of(request).fields:
            raise
        return fields  # the job describes a GPU that the catalogue lacks
    return fields | card


def _measure_room(draft: Draft, world: World, seats: Sequence[Seat]) -> None:
    """An OOM beside another process says nothing of the whole card."""
    if draft.fields[GPU] == "cpu":
        draft.fields = {**cpu_fields(world), **draft.fields}
    rooms = [seat.room_bytes for seat in seats if seat.taken_bytes > _SHARED]
    if rooms:
        draft.fields[MEMORY] = round(min(room or 0 for room in rooms) / GIB, 3)


def _fullest_images(reports: Sequence[Report]) -> SeenImages | None:
    seen = [report.images for report in reports if report.images]
    return max(seen, key=lambda images: (images.fullest.size, images.its_tokens), default=None)


def _image_doubts(draft: Draft, reports: Sequence[Report]) -> dict[Label, str]:
    """A job has the same images in every sample: those of the batch that had most."""
    images = _fullest_images(reports)
    if images is None:
        if draft.fields.keys() & {IMAGES, TOKENS} and not are_guessed(draft):
            return {}
        why = "the model takes images, and no batch was seen: call see(batch), or give images=0"
        return dict.fromkeys(LABELS, why)
    seen = [report.images for report in reports if report.images]
    if not all(each.fullest.exact for each in seen):
        return dict.fromkeys(LABELS, "a batch had video, or images whose shapes hide their sizes")
    if images.its_tokens < _ALIKE * max(report.most_batch_tokens or 0 for report in reports):
        return dict.fromkeys(LABELS, "the longest batch was not the one with most pixels")
    if statistics.fmean(each.mean_size for each in seen) < _ALIKE * images.fullest.size:
        return {"speed": "the images varied in size or number"}
    return {}


def _generation_doubts(job: Job) -> dict[Label, str]:
    generation, reasons = job.generation, dict[Label, str]()
    if generation and generation.engine == "vllm" and generation.colocated and generation.sleep:
        reasons["memory"] = "PyTorch counts vLLM's share while it is released"
    if generation and round_size(job, generation) * generation.reuses > job.training.global_batch:
        reasons["speed"] = "only some steps generate, so a few don't show their mean"
    return reasons


def _rows_in_batch(job: Job) -> int:
    return job.training.micro_batch * (2 if job.training.objective == "dpo" else 1)


def _is_a_batch_of(job: Job, size: BatchSize) -> bool:
    """One row may hold all the samples, and some scripts put the length first."""
    return size.rows == 1 or bool({*size} & {job.training.micro_batch, _rows_in_batch(job)})


def _lengths(
    job: Job, reports: Sequence[Report], outcome: Outcome
) -> tuple[int | None, float | None]:
    """The longest and the mean, as tokens over the job's samples: memory follows the tokens."""
    training = job.training
    if job.model.family in IMAGE_FAMILIES:
        return None, None
    rows = _rows_in_batch(job)
    in_step = rows * training.grad_accum
    in_batch = [r.most_batch_tokens / rows for r in reports if r.most_batch_tokens]
    most = [r.most_step_tokens for r in reports if r.most_step_tokens]
    if not in_batch and most and max(most) > in_step * training.seq_len:
        # More than a rank can hold: the script counts the tokens of the whole job.
        in_step *= job.parallel.dp
    if not in_batch and (outcome != "ok" or not most):
        return None, None  # the batch that failed was never reported, and may be the longest
    longest = math.ceil(max(in_batch or [tokens / in_step for tokens in most]))
    means = [r.mean_tokens / in_step for r in reports if r.mean_tokens]
    if outcome != "ok" or not means:
        return longest, None
    mean = max(round(statistics.fmean(means), 2), 1)
    return (longest, min(mean, longest)) if in_batch else (max(longest, math.ceil(mean)), mean)


def _speed(job: Job, own: Report) -> dict[str, Any]:
    if not own.timed:
        return {}
    times = [seconds for seconds, _ in own.timed]
    uneven = len({tokens for _, tokens in own.timed}) > 1  # then only the mean matches the tokens'
    seconds = statistics.fmean(times) if uneven else statistics.median(times)
    return {
        "step_time_s": seconds,
        "tokens_per_s": tokens_per_step(job) / seconds,
        "step_times_s": tuple(times[-_KEPT_TIMES:]),
    }


def _memory(reports: Sequence[Report], world: World) -> dict[str, Any]:
    """A rank whose peak is not known may be the fullest."""
    allocated = [report.allocated_bytes / GIB for report in reports]
    reserved = [report.reserved_bytes / GIB for report in reports]
    if not all(allocated):
        return {}
    return {
        "memory_gib": max(allocated),
        "memory_kind": "allocated",
        "allocated_gib": max(allocated),
        "reserved_gib": max(reserved) if all(reserved) else None,
        "rank": "fullest" if len(reports) == world.size else "first",
    }


def _set_aside(
    draft: Draft, job: Job, measured: Measured, reports: Sequence[Report], world: World
) -> dict[Label, str]:
    own, ran = reports[0], measured.outcome == "ok"
    if measured.outcome == "failed":
        return {"outcome": "the script raised an error that is no OOM"}
    # A key that no reader knows is most often the script's own, and changes nothing.
    if unmodelled := [line for line in draft.unmodelled if "unknown to perfmodel" not in line]:
        return dict.fromkeys(LABELS, f"not modelled: {unmodelled[0]}")
    only_a_limit = job.training.mean_seq_len or is_unpacked(draft)
    if ran and only_a_limit and own.most_batch_tokens is None and own.most_step_tokens is None:
        why = "the samples vary in length, and none was seen: call step(tokens=n) or see(batch)"
        return dict.fromkeys(LABELS, why)
    if own.widest and not _is_a_batch_of(job, own.widest):
        why = f"a batch had {own.widest.rows} rows, and micro_batch is {job.training.micro_batch}"
        return dict.fromkeys(LABELS, why)
    if own.batches not in (0, job.training.grad_accum):
        why = f"a step had {own.batches} batches, and grad_accum is {job.training.grad_accum}"
        return dict.fromkeys(LABELS, why)
    reasons = _image_doubts(draft, reports) if job.model.vision else {}
    reasons |= _generation_doubts(job) if ran else {}
    if any(report.may_be_oom for report in reports):
        reasons["outcome"] = "memory ran out in a pause, or in the step after it"
    if ran and own.devices and not measured.allocated_gib:
        reasons["memory"] = "a pause hid the peak of training: call see(batch) before each pass"
    if world.nodes and world.nodes != job.hardware.nodes:
        reasons["speed"] = "the nodes have unlike numbers of GPUs"
    if measured.shared_gpu:
        reasons["speed"] = "another process used the GPU"
    return reasons
