"""`perfmodel.record`: store a real training run, or its OOM, as a labelled row."""

import os
from types import TracebackType
from typing import Any

import msgspec

from perfmodel.hooks.device import own_seat
from perfmodel.hooks.guard import Unanswerable, harmless, reason, warn
from perfmodel.hooks.keep import Keeper
from perfmodel.hooks.ranks import Mailbox, call_name, claim_by_file, mailbox
from perfmodel.hooks.request import Request, as_it_runs, as_launched, request_of
from perfmodel.hooks.row import Rank, row_of
from perfmodel.probe.meter import Meter
from perfmodel.probe.world import world
from perfmodel.spec.run import Run

NOT_RECORDED = "the run was not recorded"
_WAIT_S = 30


class Recording:
    """One run on one rank. `stored` is the row, afterwards, on the rank that wrote it."""

    def __init__(self, request: Request | None) -> None:
        self.stored: Run | None = None
        self._request = request  # None once the recording is over, or has gone wrong
        self._name = f"record/{call_name()}"
        self._world = world()
        self._box: Mailbox | None = None
        self._meter: Meter
        self._keeper: Keeper

    def __enter__(self) -> "Recording":
        request, self._request = self._request, None
        with harmless(NOT_RECORDED):
            if request:
                self._keeper = Keeper()
                self._box = mailbox(self._world, self._name)
                self._meter = Meter()
                self._request = request
        return self

    def see(self, batch: Any) -> None:
        """Note a micro-batch before its forward pass, so that the row has the true lengths."""
        if self._request is None:
            return
        try:
            self._meter.see(batch)
        except Exception as error:
            self._give_up(error)

    def step(self, tokens: int | None = None) -> None:
        """Call after each optimizer step. `tokens` are this rank's in it, padding included."""
        if self._request is None:
            return
        try:
            if not self._meter.steps:
                self._request = as_it_runs(self._request)
            count = None if tokens is None else float(tokens)
            if count is not None and not 0 <= count < float("inf"):
                raise Unanswerable(f"step() was given {count} tokens")
            self._meter.step(count)
        except Exception as error:
            self._give_up(error)

    def pause(self) -> None:
        """Leave out what comes before the next batch or step: an evaluation, a checkpoint."""
        if self._request:
            with harmless(NOT_RECORDED):
                self._meter.pause()

    def resume(self) -> None:
        """End a pause before the next batch is known, as where it is first generated."""
        if self._request:
            with harmless(NOT_RECORDED):
                self._meter.resume()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        request, self._request = self._request, None
        with harmless(NOT_RECORDED):
            if request:
                self._meter.stop()
                self._finish(request, error)

    def _give_up(self, error: Exception) -> None:
        warn(f"{NOT_RECORDED}: {reason(error)}")
        self._request = None
        with harmless(NOT_RECORDED):
            self._meter.stop()

    def _finish(self, request: Request, error: BaseException | None) -> None:
        if error is None:
            self._meter.finish()
        report = self._meter.report(error)
        if self._world.size == 1:  # the ranks may have been joined inside the block
            self._world = world()
        here = self._world
        box = self._box or mailbox(here, self._name)
        ranks = [Rank(report, own_seat(here) if report.devices else None)]
        if box is None:
            if here.rank and report.outcome != "oom":
                return
            if (
                here.size > 1
                and report.outcome != "ok"
                and not claim_by_file(self._name, self._keeper.home)
            ):
                return
        elif report.outcome == "ok":
            if here.rank:
                box.put(f"report/{here.rank}", msgspec.json.encode(ranks[0]))
                return
            keys = [f"report/{rank}" for rank in range(1, here.size)]
            messages = box.collect(keys, _WAIT_S, unless="writer")
            ranks += [msgspec.json.decode(message, type=Rank) for message in messages]
        # A rank that failed cannot wait for the others, which hang in a collective. The first
        # writes; the rest wait for it, as the launcher ends them all when one exits.
        if box and not box.claim("writer"):
            box.collect(["written"], _WAIT_S)
            return
        try:
            if report.outcome == "ok" and not report.timed:
                raise Unanswerable("no step was timed. Call step() after each, two at least")
            self.stored = self._keeper.keep(row_of(request, here, ranks))
        finally:
            if box:
                box.put("written")


def record(*sources: Any, **settings: Any) -> Recording:
    """Measure the training inside a `with` block, on every rank. The job is given as to `check`.

        with perfmodel.record("config.yaml") as run:
            for batch in loader:
                ...
                run.step(tokens=batch["input_ids"].numel())

    The row names the hardware that really ran. Nothing that goes wrong here ends the training.
    """
    request = None
    with harmless(NOT_RECORDED):
        request = readable(request_of(sources, settings))
    return Recording(request)


def readable(request: Request) -> Request:
    """The job as launched, or that which `collect --command` chose. Bad files are told of now."""
    if chosen := os.environ.get("PERFMODEL_RECORD_JOB"):
        request = Request(files=[chosen])
    return as_launched(request, world().size)
