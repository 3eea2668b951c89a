"""Starts a process per rank, watches them, and ends them all when one goes wrong.

This process never imports torch, so it outlives whatever a job does to its own.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from perfmodel_collectors.nodes import Meeting
from perfmodel_collectors.order import Job, Order, is_distributed, on_cpu
from perfmodel_collectors.place import Place
from perfmodel_collectors.rank import serve_orders
from perfmodel_collectors.report import Report, failure

POLL_S = 0.2
GRACE_S = 1.0  # for the rank whose trouble made another one crash to speak up
HANG_STEPS = 10  # silence for this many times the slowest step so far is a hang
HANG_FLOOR_S = 60.0  # but not before this long, or this share of a shorter time-out
HANG_SHARE = 0.2
EXIT_S = 30.0  # a killed process can take this long to give a GPU back
LOG_TAIL = 1500
_PRELOAD = {"pytorch": [], "transformers": ["transformers.models.llama.modeling_llama", "peft"]}


class Dismissed(Exception):
    """Whoever asked for the run is gone."""


@dataclass
class _Member:
    process: Any
    connection: Any
    log: Path


class RankProcesses:
    """Keeps a lone rank's process for the next job while it stays clean.

    Distributed jobs get new processes: communicators hold memory that cannot be checked.
    """

    def __init__(
        self,
        lifeline: int | None = None,
        meeting: Meeting | None = None,
    ) -> None:
        self._lifeline = [] if lifeline is None else [lifeline]  # readable when its writer is gone
        self._meeting = meeting
        self._members: list[_Member] = []
        self._kind: object = None
        self._folder = tempfile.TemporaryDirectory(prefix="perfmodel-worker-")

    def __enter__(self) -> "RankProcesses":
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss()
        self._folder.cleanup()

    def run(self, order: Order, timeout_s: float) -> list[Report]:
        """The reports of this node's ranks; after a failure, of those that had one."""
        job = order.job
        nodes = job.hardware.nodes
        if nodes > 1 and self._meeting is None:
            reason = f"hardware.nodes is {nodes}, but this is one machine. Use the Slurm launcher."
            return [Report(outcome="refused", error=reason)]
        for package, setting in order.packages.items():
            if not importlib.util.find_spec(package):
                reason = f"{setting}, but {package} is not installed."
                return [Report(outcome="refused", error=reason)]
        training = job.training
        # Liger's patches, and transformers' choice of a mixer's kernels, last for the process.
        lasting = (training.expandable_segments, training.fused_kernels, training.mixer_kernels)
        kind = (on_cpu(job), is_distributed(job), *map(bool, lasting))
        if kind != self._kind or not all(member.process.is_alive() for member in self._members):
            self._dismiss()
        if not self._members:
            self._kind = kind
            self._hire(job)
        for member in self._members:
            with contextlib.suppress(OSError):  # watching tells how it died
                member.connection.send((order, timeout_s))
        reports = self._watch(timeout_s)
        if is_distributed(job) or not (reports and reports[0].clean):
            self._dismiss()
        return reports

    def _hire(self, job: Job) -> None:
        # A fork of a process that has done the imports starts at once, but CUDA doesn't survive it.
        context: Any = multiprocessing.get_context("forkserver" if on_cpu(job) else "spawn")
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        if on_cpu(job):
            os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
            context.set_forkserver_preload(
                ["perfmodel_collectors.run_job", *_PRELOAD[job.framework]]
            )
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        store = (self._meeting.folder if self._meeting else folder) / "store"
        count = job.hardware.gpus // job.hardware.nodes
        first = self._meeting.node * count if self._meeting else 0
        for local in range(count):
            ours, theirs = context.Pipe()
            log = folder / f"{local}.log"
            place = Place(rank=first + local, local_rank=local, store=store.resolve())
            process = context.Process(target=serve_orders, args=(theirs, place, log))
            process.start()
            theirs.close()
            self._members.append(_Member(process, ours, log))

    def _watch(self, timeout_s: float) -> list[Report]:
        working = {member.connection: member for member in self._members}
        reports: list[Report] = []
        heard = time.monotonic()
        deadline, slowest_step = heard + timeout_s, 0.0
        while working:
            for ready in wait([*working, *self._lifeline], POLL_S):
                if ready in self._lifeline:
                    raise Dismissed
                message, heard = _receive(working[ready]), time.monotonic()
                if isinstance(message, float):
                    slowest_step = max(slowest_step, message)
                    continue
                del working[ready]
                reports.append(message)
                if message.outcome != "ok":
                    deadline = min(deadline, heard + GRACE_S * (message.outcome == "failed"))
            now = time.monotonic()
            explained = any(report.outcome != "ok" for report in reports)
            patience = max(min(HANG_FLOOR_S, HANG_SHARE * timeout_s), HANG_STEPS * slowest_step)
            if not working or (explained and now >= deadline):
                break
            if now >= deadline:
                return [failure("timeout", f"not done after {timeout_s:g} s")]
            if slowest_step and now - heard > patience:
                return [failure("hang", f"no rank finished a step for {patience:.0f} s")]
            if self._meeting and not explained and self._meeting.others_gave_up():
                break
        return reports

    def _dismiss(self) -> None:
        for member in self._members:
            with contextlib.suppress(OSError):
                os.killpg(member.process.pid, signal.SIGKILL)  # with any compiler that it started
            member.process.kill()
        for member in self._members:
            member.process.join(EXIT_S)
            member.connection.close()
        self._members = []


def _receive(member: _Member) -> Report | float:
    """A step's seconds or the report; of a process that died, how it did."""
    try:
        message: Report | float = member.connection.recv()
        return message
    except (EOFError, OSError):
        member.process.join(EXIT_S)
    code = member.process.exitcode
    if code == -signal.SIGKILL:
        return failure("killed", "killed by the host, as when it runs out of RAM")
    log = member.log.read_text(errors="replace")[-LOG_TAIL:] if member.log.exists() else ""
    how = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
    return failure("crash", f"{log.rstrip()}\nthe process ended ({how})".strip())
