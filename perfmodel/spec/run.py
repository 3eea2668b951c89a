"""A run: a job and what was measured of it."""

from datetime import datetime, timezone
from typing import Any, Literal

from msgspec import Struct, field

from perfmodel.spec.job import Job, tokens_per_step

GIB = 1 << 30
DATE = "date"  # the key of a run's metadata that says when it ran

Outcome = Literal["ok", "oom", "failed"]
MemoryKind = Literal["allocated", "reserved", "device", "unknown"]
Label = Literal["speed", "memory", "outcome"]


class Measured(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What was seen. Rates are the whole job's; whatever was not measured is `None`."""

    outcome: Outcome
    step_time_s: float | None = None
    tokens_per_s: float | None = None
    samples_per_s: float | None = None
    memory_gib: float | None = None
    memory_kind: MemoryKind | None = None
    allocated_gib: float | None = None
    reserved_gib: float | None = None
    device_gib: float | None = None
    rank: Literal["fullest", "first", "last"] = "fullest"  # whose memory this is
    step_times_s: tuple[float, ...] = ()
    mean_seq_len: float | None = None  # the lengths really seen, padding included
    max_seq_len: int | None = None
    shared_gpu: bool = False  # another process used the GPU during the run


class Run(Struct, frozen=True, kw_only=True):
    """One row of data. `job` describes what really ran, with the lengths that were seen."""

    id: str
    job: Job
    measured: Measured
    source: str = "user"
    assumed: tuple[str, ...] = ()  # dotted job fields that the source does not state
    set_aside: dict[Label, str] = field(default_factory=dict)  # labels not to use, and why
    metadata: dict[str, Any] = field(default_factory=dict)


def date_of(run: Run) -> datetime | None:
    return as_date(run.metadata.get(DATE))


def as_date(value: object) -> datetime | None:
    """None unless it is ISO 8601. A time without a zone is taken as UTC."""
    from dateutil.parser import isoparse

    try:
        date: datetime = isoparse(str(value).strip())
        return date.replace(tzinfo=date.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None


def now() -> str:
    """The date of a run that has just ended."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def step_seconds(run: Run) -> float | None:
    """The time of one optimizer step, from whichever rate was measured."""
    measured = run.measured
    if measured.step_time_s:
        return measured.step_time_s
    if measured.tokens_per_s:
        return tokens_per_step(run.job) / measured.tokens_per_s
    if measured.samples_per_s:
        return run.job.training.global_batch / measured.samples_per_s
    return None


def memory_bytes(run: Run) -> dict[MemoryKind, float]:
    """Each kind of peak memory that was measured."""
    measured = run.measured
    kinds: dict[MemoryKind, float | None] = {
        "allocated": measured.allocated_gib,
        "reserved": measured.reserved_gib,
        "device": measured.device_gib,
    }
    if measured.memory_gib:
        kinds[measured.memory_kind or "unknown"] = measured.memory_gib
    return {kind: gib * GIB for kind, gib in kinds.items() if gib}


def speed_label(run: Run) -> float | None:
    """The step time, if it may be trained on and scored."""
    usable = run.measured.outcome == "ok" and "speed" not in run.set_aside
    return step_seconds(run) if usable else None


def memory_labels(run: Run) -> dict[MemoryKind, float]:
    """The memory figures that may be trained on and scored."""
    usable = run.measured.outcome == "ok" and "memory" not in run.set_aside
    return memory_bytes(run) if usable else {}
