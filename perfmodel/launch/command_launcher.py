"""Measures the user's own command on this machine, under `perfmodel run`."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from perfmodel.launch import reaper
from perfmodel.launch.command import OF_THE_NODE, Command, Order, job_file
from perfmodel.launch.command_output import log_file, recorded_run, runs_file, unrecorded_run
from perfmodel.launch.launcher import Closed, Refused
from perfmodel.spec.errors import shown
from perfmodel.spec.job import Job
from perfmodel.spec.run import Run

STEPS = 8
# With torchrun's default port.
_ALONE = {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}

Process = subprocess.Popen[bytes]


class CommandLauncher:
    slots = 1

    def __init__(self, command: Command) -> None:
        self._command = command
        self._running: set[Process] = set()
        self._closed = False
        self._lock = threading.RLock()

    def refusal(self, job: Job) -> str | None:
        return self._command.refusal(job)

    def measure(self, job: Job, timeout_s: float) -> Run:
        with tempfile.TemporaryDirectory(prefix="perfmodel-") as name:
            order = self._command.order(job, folder := Path(name), timeout_s)
            with self._lock:
                if self._closed:
                    raise Closed
                self._running.add(process := start(order, {}))
            try:
                status = finish(process, order.timeout_s)
            finally:
                with self._lock:
                    self._running.discard(process)
            run = recorded_run(folder)
            if self._closed and (run is None or run.measured.outcome == "failed"):
                raise Closed
            return run or unrecorded_run(job, folder, status)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._running:
                _end(process)


def start(order: Order, meeting: Mapping[str, str]) -> Process:
    """`meeting` holds the variables by which the nodes find each other, if there are any."""
    folder, node, words = Path(order.folder), _ALONE | dict(meeting), order.words
    for place in OF_THE_NODE:
        words = [word.replace(f"{{{place}}}", node[place.upper()]) for word in words]
    environment = {
        **os.environ,
        **meeting,
        **order.environment,
        "PERFMODEL_RECORD_JOB": str(job_file(folder)),
        "PERFMODEL_RECORD_TO": str(runs_file(folder)),
        "PERFMODEL_CHECK": "off",
        "PYTHONUNBUFFERED": "1",  # or what it printed first would follow its error
    }
    if not shutil.which(words[0], path=environment.get("PATH")):
        raise Refused(f"--command: {shown(words[0])} is not a program here. Check its path.")
    measuring = ["-m", "perfmodel", "run", "--job", str(job_file(folder)), "--steps", str(STEPS)]
    with log_file(folder, int(node["NODE_RANK"])).open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-I", reaper.__file__, sys.executable, *measuring, "--", *words],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )


def finish(process: Process, timeout_s: float) -> int | None:
    """The exit status, or `None` after a time-out. No process is left."""
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(timeout_s)
        return None
    finally:
        _end(process)


def _end(process: Process) -> None:
    assert process.stdin
    process.stdin.close()
    process.wait()
