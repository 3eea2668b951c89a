"""The user's job on each kind and count of GPUs that a plan compares, at one global batch."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from perfmodel.readers.merge import DP, GLOBAL, GPUS, whole_number
from perfmodel.spec.draft import Draft, Resolved
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job
from perfmodel.spec.layout import Mesh
from perfmodel.spec.resolve import resolve_draft

Reader = Callable[[Mapping[str, object]], Draft]  # the user's files, with these fields overridden


class Target(Struct, frozen=True):
    """`resolved` is on other GPUs than `gpus` where the layout as written cannot run on those."""

    draft: Draft
    resolved: Resolved
    gpus: int


def target(read: Reader, gpu: str | None, gpus: int | None) -> Target:
    kind = {"hardware.gpu": gpu} if gpu else {}
    draft = read({**kind, GPUS: gpus} if gpus else kind)
    count = whole_number(draft.fields, GPUS)
    try:
        resolved = resolve_draft(draft)
        return Target(draft, resolved, resolved.job.hardware.gpus)
    except InvalidJob as error:
        # A layout that the file spells out must suit the file's own count. On another count, or
        # with more GPUs than samples, finding one that does is the plan's work.
        moved = gpus and (error.field or "").startswith("parallel.")
        if not count or not (moved or error.field == GLOBAL):
            raise
        for fallback in ({}, {GPUS: _one_replica(draft)}):
            try:
                other = read({**kind, **fallback})
                return Target(other, resolve_draft(other), count)
            except InvalidJob:
                continue
        raise


def targets(read: Reader, names: Sequence[str], counts: Sequence[int]) -> tuple[list[Target], int]:
    """With the global batch that they share.

    That is the job's own. Where it would grow with the count of GPUs, it is the one on the count
    in the user's file, or else on the largest that was asked for.
    """
    kinds: list[str | None] = [*names] or [None]
    sizes: list[int | None] = [*counts] or [None]
    found = [target(read, gpu, gpus) for gpu in kinds for gpus in sizes]
    found = list({(each.resolved.job.hardware.gpu, each.gpus): each for each in found}.values())
    reference = found[-1]
    if len(counts) > 1:
        written = read({"hardware.gpu": reference.resolved.job.hardware.gpu})
        if written.fields.keys() & {GPUS, DP}:
            reference = target(read, reference.resolved.job.hardware.gpu, None)
    return found, reference.resolved.job.training.global_batch


def able_targets(places: Sequence[Target]) -> tuple[list[Target], list[str]]:
    """Those whose card can run the job at all, and a notice of the others."""
    able: list[Target] = []
    unable: dict[str, dict[str, None]] = {}
    for place in places:
        if lack := _lack(job := place.resolved.job):
            unable.setdefault(lack, {})[job.hardware.gpu] = None
        else:
            able.append(place)
    return able, [f"Left out for lack of {lack}: {', '.join(of)}." for lack, of in unable.items()]


def _lack(job: Job) -> str | None:
    gpu, training = gpu_of(job.hardware), job.training
    dtype = training.precision.partition("-")[0]
    if not {"bf16": gpu.bf16, "fp8": gpu.fp8_tflops, "fp4": gpu.fp4_tflops}.get(dtype, True):
        return dtype
    # FlashAttention-2 needs Ampere or later, as bf16 does.
    return "flash attention" if training.attention == "flash" and not gpu.bf16 else None


def _one_replica(draft: Draft) -> int:
    sizes = (whole_number(draft.fields, f"parallel.{name}") or 1 for name in Mesh._fields)
    return Mesh(*sizes).fewest_gpus
