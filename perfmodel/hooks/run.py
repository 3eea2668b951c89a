"""`perfmodel run`: check an unchanged training command, watch it, and store what it measured."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from perfmodel.api import answer_draft, check_draft, read_draft, read_with_data
from perfmodel.hooks.check import NOT_CHECKED, WillNotFit, check_mode
from perfmodel.hooks.guard import Unanswerable, harmless, say
from perfmodel.hooks.keep import Keeper
from perfmodel.hooks.placement import GPU
from perfmodel.hooks.record import NOT_RECORDED
from perfmodel.hooks.report import report
from perfmodel.hooks.request import Request
from perfmodel.hooks.sightings import Launch, TapFolder, run_of
from perfmodel.launch.passthrough import Passthrough
from perfmodel.machine.gpus import installed_gpus
from perfmodel.probe.gauges import OOM_MESSAGE
from perfmodel.readers.frameworks.trainer import is_unpacked
from perfmodel.runs.files import read_runs
from perfmodel.runs.logs import read_log, steps_in
from perfmodel.spec import words
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import flatten
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.run import DATE, Outcome, Run, now

_LOOK_S, _LOOK_AT_LOG_S = 0.2, 1.0
_WIND_UP_S = 60  # for the ranks' `finally` blocks, once they are told to stop
_LEAVING_S = 10  # for their last `atexit` handlers
_LAST_CHARACTERS = 1 << 16  # torchrun's own summary follows the rank's error


def check_before(request: Request, may_stop: bool) -> bool:
    """Whether the files could be judged. Raises `WillNotFit`."""
    mode = check_mode()
    if mode == "off":
        return True
    with harmless(NOT_CHECKED, but=(WillNotFit,)), suppress(InvalidJob):
        answer = check_draft(read_with_data(request.files, request.settings))
        if may_stop and mode == "stop" and answer.verdict == "oom":
            raise WillNotFit(answer)
        say(report(answer))
        return True
    return False


def run_command(command: Sequence[str], request: Request, steps: int | None, checked: bool) -> int:
    """The command's exit status, or 0 once `steps` are measured. No fault of ours ends it."""
    with ExitStack() as stack:
        watcher, environment = None, dict(os.environ)
        with harmless(NOT_RECORDED):
            folder = stack.enter_context(closing(TapFolder(steps)))
            watcher = _Watcher(folder, request, steps, checked)
            environment |= folder.environment()
        with (
            Passthrough(command, environment, adopt=bool(steps)) as process,
            harmless(NOT_RECORDED),
        ):
            if watcher:
                watcher.follow(process)
        status = 0 if watcher and watcher.has_stopped else process.status() or 0
        with harmless(NOT_RECORDED):
            if watcher:
                watcher.store(process, status)
    return status


class _Watcher:
    def __init__(self, folder: TapFolder, request: Request, steps: int | None, checked: bool):
        self.has_stopped = False
        self._folder, self._request, self._steps, self._checked = folder, request, steps, checked
        self._keeper, self._gpus = Keeper(), installed_gpus()
        self._log_seen_at = time.monotonic()

    def follow(self, process: Passthrough) -> None:
        """Until there is nothing left to do but wait."""
        while (self._steps or not self._checked) and process.status(_LOOK_S) is None:
            launches = self._folder.launches()
            stepping = [launch for launch in launches if launch.sightings[0].report.steps]
            if stepping and not self._checked:
                self._check(stepping[0])
            if self._steps and self._are_measured(stepping, process, self._steps):
                self._stop(process, stepping)
                return

    def store(self, process: Passthrough, status: int) -> None:
        output, launches = process.output(), self._folder.launches()
        death: Outcome | None = None
        if status and not process.was_signalled:
            death = "oom" if OOM_MESSAGE.search(output[-_LAST_CHARACTERS:]) else "failed"
        own = read_runs(self._folder.own_runs) if self._folder.own_runs.exists() else []
        for run in own:
            self._keeper.keep(run)
        if own:
            return
        told = [launch for launch in launches if death or _has_a_label(launch)]
        for launch in told:
            with harmless(NOT_RECORDED):
                self._store_launch(launch, death if launch is told[-1] else None)
        if told:
            return
        if steps_in(output) > 1 or (death == "oom" and self._request.files):
            self._keeper.keep(self._logged_run(output))
        elif launches:
            raise Unanswerable("fewer than two optimizer steps were seen")
        else:
            say("perfmodel: no training step was seen, so nothing was stored.")

    def _store_launch(self, launch: Launch, death: Outcome | None) -> None:
        try:
            run = run_of(launch, self._request, self._gpus, death)
        except Unanswerable:
            if timed := launch.sightings[0].report.timed:
                mean = sum(seconds for seconds, _ in timed) / len(timed)
                say(f"perfmodel: measured {words.step_time(mean)}.")
            raise
        # Where each node has a `run` of its own, that of the first rank stores for all.
        if launch.has_first_rank or run.measured.outcome == "oom":
            self._keeper.keep(run)

    def _check(self, launch: Launch) -> None:
        """Too late to save anything, so it stops nothing."""
        self._checked = True
        with harmless(NOT_CHECKED), suppress(Unanswerable, InvalidJob):  # `store` tells of these
            if launch.has_first_rank:
                job = run_of(launch, self._request, self._gpus).job
                say(report(answer_draft(Draft(fields=flatten(job.to_dict())))))

    def _are_measured(self, stepping: list[Launch], process: Passthrough, steps: int) -> bool:
        if stepping:
            return any(all(each.is_waiting for each in launch.sightings) for launch in stepping)
        if time.monotonic() - self._log_seen_at < _LOOK_AT_LOG_S:
            return False
        self._log_seen_at = time.monotonic()
        return steps_in(process.output()) >= steps

    def _stop(self, process: Passthrough, launches: list[Launch]) -> None:
        self.has_stopped = True
        sightings = [each for launch in launches for each in launch.sightings]
        ranks = [each.pid for each in sightings if each.host == socket.gethostname()]
        process.hold_scripts(ranks)
        self._folder.stop_ranks()
        if launches:
            _wait(lambda: self._have_ended() or not process.is_running(), _WIND_UP_S)
            _wait(lambda: not process.is_running(ranks or None), _LEAVING_S)
        process.end()

    def _have_ended(self) -> bool:
        sightings = [each for launch in self._folder.launches() for each in launch.sightings]
        return all(each.has_ended for each in sightings if each.is_waiting)

    def _logged_run(self, output: str) -> Run:
        """Where the tap saw nothing, as in a container, the job's word for the hardware stands."""
        path = self._folder.path / "output.log"
        path.write_text(output)
        request = self._request
        if not request.files:
            run, _ = read_log(path, None, ())
        else:
            draft = read_draft(request.files, request.settings, site_gpu=False)
            draft.fields.setdefault(GPU, "cpu")
            run, _ = read_log(path, resolve_draft(draft).job, draft.fields, is_unpacked(draft))
        run.metadata.pop("log", None)
        run.metadata.setdefault(DATE, now())
        return run


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_LOOK_S / 4)


def _has_a_label(launch: Launch) -> bool:
    reports = [each.report for each in launch.sightings]
    return bool(reports[0].timed) or any(each.outcome != "ok" for each in reports)
