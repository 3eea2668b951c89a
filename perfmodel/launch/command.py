"""Measures the user's own script, which reports through `perfmodel.record`."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

import msgspec

from perfmodel.launch import reaper
from perfmodel.launch.launcher import ERROR_CHARACTERS, Closed, Refused, failed_run
from perfmodel.spec.errors import BadInput, either, nearest, shown
from perfmodel.spec.fields import BARE_NAMES, FIELDS, value_of
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve
from perfmodel.spec.run import Measured, Run

JOB_FILE = "job"  # {job} stands for the path of the whole job, as JSON
# Braces around anything but a name stay as they are, so that JSON and ${VAR} can be arguments.
_PLACE = re.compile(r"\{\{([A-Za-z_][\w.]*)\}\}|(?<!\$)\{([A-Za-z_][\w.]*)\}")
_SHELL_WORDS = {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1", "&>"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_BATCH = {"training.micro_batch", "training.grad_accum", "training.global_batch"}
_OOM = re.compile(r"(CUDA|HIP)( error:)? out of memory|OutOfMemoryError: ")
LOG_BYTES = 1 << 16  # torchrun's own summary follows the rank's error


class CommandLauncher:
    """`base` is the job that the script runs when nothing is changed.

    `fields` are the job fields that the command can vary. A job that differs from `base` in any
    other is refused: the script would run something else than its label says. With
    `fixes_batch`, the script's own config states the global batch, and it derives the accumulation.
    """

    slots = 1

    def __init__(self, command: str, base: Job, fixes_batch: bool = False) -> None:
        self._words = _split(command)
        names = {match[2] for word in self._words for match in _PLACE.finditer(word) if match[2]}
        self._places = {name: _field(name) for name in names - {JOB_FILE}}
        self.fields = frozenset(FIELDS if JOB_FILE in names else self._places.values())
        self.keeps_batch = fixes_batch and not self.fields & (_BATCH - {"training.micro_batch"})
        # The batch size that the script works out by itself, given at most one of the three.
        knows_batch = self.keeps_batch or "training.global_batch" in self.fields
        self._derived = "training.grad_accum" if knows_batch else "training.global_batch"
        self._base = base
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False
        self._lock = threading.RLock()

    def refusal(self, job: Job) -> str | None:
        # dp follows from the GPUs, and any two of the batch's sizes settle the third.
        told = self.fields | {"parallel.dp"}
        if "parallel.dp" in self.fields:
            told |= {"hardware.gpus"}
        told |= _BATCH if len(told & _BATCH) > 1 else {self._derived}
        if self.fields & {"model.hidden", "model.heads"}:
            told |= {"model.head_dim"}
        if "model.name" in self.fields and job.model.name != self._base.model.name:
            told |= {name for name in FIELDS if name.startswith("model.")}
        for name in FIELDS:
            if name not in told and (value := value_of(job, name)) != value_of(self._base, name):
                return f"{name} is {_text(value)}, but the command has no {{{name}}} to say so."
        unset = [name for name in self._places.values() if value_of(job, name) is None]
        return f"{unset[0]} is not set, but the command has a place for it." if unset else None

    def arguments(self, job: Job, job_file: Path) -> list[str]:
        """A value fills its place inside one argument, whatever it holds."""

        def fill(match: re.Match[str]) -> str:
            if match[1]:
                return f"{{{match[1]}}}"
            return (
                str(job_file)
                if match[2] == JOB_FILE
                else _text(value_of(job, self._places[match[2]]))
            )

        return [_PLACE.sub(fill, word) for word in self._words]

    def measure(self, job: Job, timeout_s: float) -> Run:
        if reason := self.refusal(job):
            raise Refused(reason)
        with tempfile.TemporaryDirectory(prefix="perfmodel-") as folder:
            job_file, runs_file = Path(folder, "job.json"), Path(folder, "runs.jsonl")
            job_file.write_text(json.dumps(job.to_dict()))
            told = {"PERFMODEL_RECORD_JOB": str(job_file), "PERFMODEL_RECORD_TO": str(runs_file)}
            with Path(folder, "log").open("w+b") as stream:
                status = self._run(self.arguments(job, job_file), told, stream, timeout_s)
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - LOG_BYTES))
                log = stream.read().decode(errors="replace")
            if run := _recorded(runs_file):
                return run
        if self._closed:
            raise Closed
        return _unrecorded(job, status, log, timeout_s)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._running:
                _end(process)

    def _run(
        self, words: list[str], told: dict[str, str], log: IO[bytes], timeout_s: float
    ) -> int | None:
        """The exit status, or `None` after a time-out."""
        environment = {**os.environ, **told}
        while _ASSIGNMENT.match(words[0]):
            name, _, environment[name] = words.pop(0).partition("=")
        if not shutil.which(words[0], path=environment.get("PATH")):
            raise Refused(f"--command: {shown(words[0])} is not a program here. Check its path.")
        with self._lock:
            if self._closed:
                raise Closed
            process = subprocess.Popen(
                [sys.executable, "-I", reaper.__file__, *words],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
            self._running.add(process)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(timeout_s)
            return None
        finally:
            with self._lock:
                _end(process)
                self._running.discard(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    process.stdin.close()
    process.wait()


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(f"--command cannot be split into arguments: {str(error).lower()}.") from None
    if all(_ASSIGNMENT.match(word) for word in words) or "\0" in command:
        raise BadInput('--command names no program. Try "python train.py --batch {micro_batch}".')
    if operator := next((word for word in words if word in _SHELL_WORDS), None):
        raise BadInput(f"--command holds {operator}, but no shell runs it. Put that in a script.")
    return [os.path.expanduser(word) for word in words]  # noqa: PTH111 (a word may be no path)


def _field(place: str) -> str:
    name = "model.name" if place == "model" else place
    if name in FIELDS or name in BARE_NAMES:
        return BARE_NAMES.get(name, name)
    hints = either(f"{{{hint}}}" for hint in nearest(name.rpartition(".")[2], BARE_NAMES))
    raise BadInput(
        f"--command: {{{place[:60]}}} is not a job field. "
        + (f"Did you mean {hints}? " if hints else "")
        + "Double the braces to keep them as they are."
    )


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _recorded(path: Path) -> Run | None:
    """The last run that the script recorded, or its OOM if any block had one."""
    runs = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # cut off by a kill
            row = json.loads(line)
            own = {key: row.pop(key) for key in Run.__struct_fields__ if key in row}
            row.pop("version", None)
            own["job"] = resolve(own["job"]).to_dict()
            own["metadata"] = {**row, **own.get("metadata", {})}
            runs.append(msgspec.convert(own, Run))
    return next((run for run in runs if run.measured.outcome == "oom"), runs[-1] if runs else None)


def _unrecorded(job: Job, status: int | None, log: str, timeout_s: float) -> Run:
    if status == 0:
        raise Refused(
            "--command ended without recording a run. Put the training loop inside "
            "`with perfmodel.record(JOB) as run:`, and call run.step() after each of several steps."
        )
    if oom := _OOM.search(log):  # while loading, say, or on a rank that took the others with it
        run = failed_run(job, "crash", log[oom.start() :][:ERROR_CHARACTERS])
        del run.metadata["cause"]
        unseen = ("training.seq_len",)
        return msgspec.structs.replace(run, measured=Measured(outcome="oom"), assumed=unseen)
    if status is None:
        return failed_run(job, "timeout", f"{log}\nnot done after {timeout_s:g} s")
    killed = status == reaper.SIGNALLED + signal.SIGKILL
    return failed_run(
        job, "killed" if killed else "crash", f"{log.rstrip()} (exit status {status})"
    )
