"""What one rank saw, and the run that the ranks' reports add up to."""

import copy
import statistics
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from perfmodel_collectors.order import Order, Refused, sequences_per_sample

GIB = 1 << 30
MEMORY_KINDS = ("allocated", "reserved", "device")
# One rank's trouble makes the others crash, so the first of these that any rank saw is the cause.
_BLAME = ("refused", "oom", "killed", "crash", "hang", "timeout")


@dataclass
class Report:
    outcome: str  # ok, oom, failed or refused
    cause: str | None = None  # of a failure: crash, hang, timeout or killed
    error: str | None = None
    rank: int = 0
    step_times_s: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    steady: bool = False
    peaks: dict[str, int] = field(default_factory=dict)  # bytes, by kind of memory
    shared_gpu: bool = False
    hardware: dict[str, Any] = field(default_factory=dict)  # job fields, as they really were
    facts: dict[str, Any] = field(default_factory=dict)  # the device and the versions
    clean: bool = False  # the process may take another job


def failure(cause: str, error: str) -> Report:
    return Report(outcome="failed", cause=cause, error=error)


def run_of(order: Order, reports: list[Report]) -> dict[str, Any]:
    """A run in perfmodel's exchange form."""
    troubled = [report for report in reports if report.outcome != "ok"]
    if troubled:
        lead = min(troubled, key=lambda report: _BLAME.index(report.cause or report.outcome))
    else:
        lead = max(reports, key=lambda report: report.peaks["allocated"])
    if lead.outcome == "refused":
        raise Refused(lead.error)
    job = copy.deepcopy(order.written)
    job["hardware"].update(lead.hardware)
    ended = datetime.now(timezone.utc).isoformat(timespec="seconds")
    run = {
        **order.metadata,
        "id": f"{order.id}-{uuid.uuid4().hex[:8]}",
        "order": order.id,
        "job": job,
        "measured": {"outcome": lead.outcome},
        "backend": order.job.framework,
        **dict.fromkeys(("date", "measured_at"), ended),
        **lead.facts,
    }
    if any(report.shared_gpu for report in reports):
        run["measured"]["shared_gpu"] = True
    if troubled:
        return {**run, "error": lead.error, **({"cause": lead.cause} if lead.cause else {})}
    run["measured"].update(_figures(order, reports))
    run.update(steady=lead.steady, losses=lead.losses)
    if len(reports) > 1:
        ranks = sorted(reports, key=lambda report: report.rank)
        run["allocated_gib_by_rank"] = [report.peaks["allocated"] / GIB for report in ranks]
    return run


def _figures(order: Order, reports: list[Report]) -> dict[str, Any]:
    times = reports[0].step_times_s  # the same on every rank: each is the slowest rank's
    step, training = statistics.median(times), order.job.training
    sequences = training.global_batch * sequences_per_sample(order.job)
    figures: dict[str, Any] = {
        "step_time_s": step,
        "step_times_s": times,
        "samples_per_s": training.global_batch / step,
        "tokens_per_s": sequences * training.seq_len / step,
    }
    for kind in MEMORY_KINDS:
        if all(kind in report.peaks for report in reports):
            figures[f"{kind}_gib"] = max(report.peaks[kind] for report in reports) / GIB
    return {**figures, "memory_gib": figures["allocated_gib"], "memory_kind": "allocated"}
