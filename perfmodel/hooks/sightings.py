"""The folder through which `perfmodel run` taps a command, and the runs that it then holds."""

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from perfmodel import probe
from perfmodel.hooks.command_job import other_model, seen_request
from perfmodel.hooks.device import Seat
from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.keep import RECORD_TO
from perfmodel.hooks.request import Request, draft_of
from perfmodel.hooks.row import LABELS, Rank, row_of
from perfmodel.machine.local_gpu import LocalGpu
from perfmodel.probe.meter import Report
from perfmodel.probe.sighting import SETUP, SIGHTING, STEPS, STOP, Setup, Sighting
from perfmodel.readers.merge import whole_number
from perfmodel.spec.home import home, make_folder
from perfmodel.spec.run import Outcome, Run

_Record = TypeVar("_Record", Setup, Sighting)


class Launch(Struct, frozen=True):
    """The ranks of one job that can see the folder, in order."""

    sightings: list[Sighting]
    setup: Path  # the first one's

    @property
    def has_first_rank(self) -> bool:
        return self.sightings[0].world.rank == 0


class TapFolder:
    """It lies in perfmodel's home, which a cluster's nodes share, unlike their /tmp."""

    def __init__(self, steps: int | None) -> None:
        try:
            make_folder(home())
            self.path = Path(tempfile.mkdtemp(prefix="run-", dir=home().absolute()))
        except OSError:
            self.path = Path(tempfile.mkdtemp(prefix="perfmodel-"))
        source = Path(probe.__file__).parent
        shutil.copytree(source, self.path / "_perfmodel_probe")
        shutil.copy(source / "sitecustomize.py", self.path)
        (self.path / STEPS).write_text(str(steps or ""))
        self.own_runs = self.path / "runs.jsonl"  # of a script that records itself

    def environment(self) -> dict[str, str]:
        folders = filter(None, [str(self.path), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(folders), RECORD_TO: str(self.own_runs)}

    def launches(self) -> list[Launch]:
        found: dict[str, dict[int, tuple[Sighting, Path]]] = {}
        for path in sorted(self.path.glob(f"*{SIGHTING}"), key=os.path.getmtime):
            with suppress(OSError):  # a file system may show a file that is being replaced
                sighting = _read(path, Sighting)
                found.setdefault(sighting.launch, {})[sighting.world.rank] = sighting, path
        return [
            Launch(
                [ranks[rank][0] for rank in sorted(ranks)], ranks[min(ranks)][1].with_suffix(SETUP)
            )
            for ranks in found.values()
        ]

    def stop_ranks(self) -> None:
        (self.path / STOP).touch()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def run_of(
    launch: Launch, launched: Request, gpus: Sequence[LocalGpu], death: Outcome | None = None
) -> Run:
    """`gpus` are this machine's before the command began. `death` is how the command ended, for
    ranks that could not say."""
    setup, first = _read(launch.setup, Setup), launch.sightings[0]
    told = any(each.report.outcome != "ok" for each in launch.sightings)
    reports = [_last_report(each, None if told else death) for each in launch.sightings]
    request = seen_request(launched, setup, reports[0])
    if (whole_number(draft_of(request).fields, "parallel.cp") or 1) > 1:
        reports = list(map(_without_lengths, reports))
    pairs = zip(reports, launch.sightings, strict=True)
    ranks = [Rank(report, _seat(sighting, gpus)) for report, sighting in pairs]
    run = row_of(request, first.world, ranks)
    if why := other_model(run.job, setup):
        raise Unanswerable(why)
    doubt = next(filter(None, (each.doubt for each in launch.sightings)), None)
    return replace(run, set_aside=dict.fromkeys(LABELS, doubt)) if doubt else run


def _last_report(sighting: Sighting, death: Outcome | None) -> Report:
    """A script may catch its error, or exit with a status of its own when all is done."""
    is_hit = sighting.if_it_died or not sighting.has_ended
    if death and is_hit and not sighting.is_paused:
        return (sighting.if_it_died or sighting.report)._replace(outcome=death)
    return sighting.report


def _read(path: Path, kind: type[_Record]) -> _Record:
    record: _Record = msgspec.convert(json.loads(path.read_bytes()), kind)  # json reads Infinity
    return record


def _without_lengths(report: Report) -> Report:
    """Under context parallelism a rank's batch is a part of each sample."""
    return report._replace(mean_tokens=None, most_step_tokens=None, most_batch_tokens=None)


def _seat(sighting: Sighting, gpus: Sequence[LocalGpu]) -> Seat | None:
    uuid = sighting.report.gpu_uuid
    if not uuid or sighting.host != socket.gethostname():
        return None
    gpu = next((gpu for gpu in gpus if gpu.uuid.endswith(uuid)), None)
    return Seat(gpu, len(gpus), gpu.free_bytes, gpu.free_bytes, "") if gpu else None
