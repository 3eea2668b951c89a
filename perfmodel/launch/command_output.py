"""What a run of the user's command left in its folder, as a run."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import msgspec

from perfmodel.launch import reaper
from perfmodel.launch.launcher import ERROR_CHARACTERS, Refused, failed_run
from perfmodel.probe.gauges import OOM_MESSAGE
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve
from perfmodel.spec.run import Measured, Run

LOG_BYTES = 1 << 16  # torchrun's own summary follows the rank's error
# A launcher's own traceback says only that its child failed, and would hide why.
_LAUNCHERS_TRACEBACK = re.compile(
    r"^Traceback \(most recent call last\):\n(?: .*\n)+"
    r"(?:(subprocess\.CalledProcessError.*)|.*ChildFailedError.*\n=+\n(?s:.*?)\n=+$)",
    re.MULTILINE,
)
# A terminal's codes, torch's prefix to a traceback, and what `perfmodel run` says itself.
_CLUTTER = re.compile(
    r"\x1b\[[\d;]*[A-Za-z]|^\[rank\d+\]: ?|^perfmodel: no training.*", re.MULTILINE
)
_SHOWN_LINES = 6


def runs_file(folder: Path) -> Path:
    return folder / "runs.jsonl"


def log_file(folder: Path, node: int) -> Path:
    return folder / f"node-{node}.log"


def recorded_run(folder: Path, node: int = 0) -> Run | None:
    """If it failed, with the end of this node's output."""
    run = _recorded(runs_file(folder))
    if run and run.measured.outcome == "failed":
        run.metadata.setdefault("cause", "crash")
        if output := _output(folder, node):
            run.metadata["error"] = output[-ERROR_CHARACTERS:]
    return run


def unrecorded_run(job: Job, folder: Path, status: int | None, node: int = 0) -> Run:
    """`status` is that of the command on this node, and None after a time-out."""
    log = _output(folder, node)
    if status == 0:
        raise Refused(
            "--command ended without recording a run. It must train with PyTorch for several "
            "optimizer steps, or call run.step() inside `with perfmodel.record(JOB) as run:`."
            + "".join(f"\n  {line}" for line in log.splitlines()[-_SHOWN_LINES:])
        )
    if oom := OOM_MESSAGE.search(
        log
    ):  # while loading, say, or on a rank that took the others with it
        run = failed_run(job, "crash", log[oom.start() :][:ERROR_CHARACTERS])
        del run.metadata["cause"]
        unseen = ("training.seq_len",)
        return msgspec.structs.replace(run, measured=Measured(outcome="oom"), assumed=unseen)
    if status is None:
        return failed_run(job, "timeout", f"{log}\n(not done in time)")
    killed = status == reaper.SIGNALLED + signal.SIGKILL
    return failed_run(job, "killed" if killed else "crash", f"{log} (exit status {status})")


def _output(folder: Path, node: int) -> str:
    """Its end, as a terminal would show it: a progress bar only as it last stood."""
    with log_file(folder, node).open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - LOG_BYTES))
        text = _CLUTTER.sub("", stream.read().decode(errors="replace"))
    text = "\n".join(line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return "\n".join(filter(None, _LAUNCHERS_TRACEBACK.sub(r"\1", text).splitlines()))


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
