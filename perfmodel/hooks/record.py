"""`perfmodel.record`: store a real training run, or its OOM, as a labelled row."""

import os
import statistics
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

import msgspec

from perfmodel.hooks import gauges
from perfmodel.hooks.batch_images import ImageLog
from perfmodel.hooks.batches import BatchSize, batch_size
from perfmodel.hooks.device import own_seat, running_cuda, used_devices
from perfmodel.hooks.guard import Unanswerable, harmless, reason, say, warn
from perfmodel.hooks.peaks import Peaks
from perfmodel.hooks.ranks import Mailbox, call_name, claim_by_file, mailbox
from perfmodel.hooks.request import Request, as_it_runs, as_launched, request_of
from perfmodel.hooks.row import Report, row_of, steady
from perfmodel.machine.world import world
from perfmodel.runs.exchange import run_to_dict
from perfmodel.spec import words
from perfmodel.spec.errors import first_line
from perfmodel.spec.home import home
from perfmodel.spec.run import Outcome, Run

NOT_RECORDED = "the run was not recorded"
_WAIT_S = 30
_LIBRARIES = ("torch", "transformers", "peft", "deepspeed", "lightning")


class Recording:
    """One run on one rank. `stored` is the row, afterwards, on the rank that wrote it."""

    def __init__(self, request: Request | None) -> None:
        self.stored: Run | None = None
        self._request = request  # None once the recording is over, or has gone wrong
        self._name = f"record/{call_name()}"
        self._world = world()
        self._box: Mailbox | None = None
        self._clock = gauges.StepClock()
        self._peaks = Peaks()
        self._steps = 0
        self._batch_tokens: list[int] = []  # of the step under way
        self._most_batches = 0  # in one step
        self._passes = 0  # of the step under way
        self._widest: BatchSize | None = None  # the batch with the most rows
        self._most_batch_tokens: int | None = None
        self._most_step_tokens: float | None = None
        self._images = ImageLog()
        self._has_paused = False
        self._home = Path()
        self._lines: Path | None = None  # where `collect --command` wants the run instead

    def __enter__(self) -> "Recording":
        request, self._request = self._request, None
        with harmless(NOT_RECORDED):
            if request:
                # The script may change its folder, and a relative path would follow it.
                self._home = home().absolute()
                if lines := os.environ.get("PERFMODEL_RECORD_TO"):
                    self._lines = Path(lines).absolute()
                self._box = mailbox(self._world, self._name)
                self._peaks.resume()
                self._request = request
        return self

    def see(self, batch: Any) -> None:
        """Note a micro-batch before its forward pass, so that the row has the true lengths."""
        if self._request is None:
            return
        try:
            if not self._peaks.training:
                self._peaks.resume()
                self._clock.restart()
            self._passes += 1
            size = batch_size(batch)
            if size and size.length:
                self._batch_tokens.append(tokens := size.rows * size.length)
                self._most_batch_tokens = max(self._most_batch_tokens or 0, tokens)
            self._images.see(batch, size.rows * (size.length or 0) if size else 0)
            if size and (self._widest is None or size.rows > self._widest.rows):
                self._widest = size
        except Exception as error:
            self._give_up(error)

    def step(self, tokens: int | None = None) -> None:
        """Call after each optimizer step. `tokens` are this rank's in it, padding included."""
        if self._request is None:
            return
        try:
            if not self._steps:
                self._request = as_it_runs(self._request)
            count = sum(self._batch_tokens) or (None if tokens is None else float(tokens))
            if count is not None and not 0 <= count < float("inf"):
                raise Unanswerable(f"step() was given {count} tokens")
            if count:
                self._most_step_tokens = max(self._most_step_tokens or 0, count)
            self._peaks.end_step(max(self._batch_tokens, default=count or 0), not self._steps)
            self._batch_tokens.clear()
            self._most_batches, self._passes = max(self._most_batches, self._passes), 0
            self._steps += 1
            self._clock.tick(count or None)
        except Exception as error:
            self._give_up(error)

    def pause(self) -> None:
        """Leave out what comes before the next batch or step: an evaluation, a checkpoint."""
        if self._request and self._peaks.training:
            with harmless(NOT_RECORDED):
                self._clock.skip()
                self._peaks.pause()
                self._has_paused = True

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        request, self._request = self._request, None
        with harmless(NOT_RECORDED):
            self._peaks.stop()
            if request:
                self._finish(request, error)

    def _give_up(self, error: Exception) -> None:
        warn(f"{NOT_RECORDED}: {reason(error)}")
        self._request = None

    def _finish(self, request: Request, error: BaseException | None) -> None:
        report = self._report(error)
        if self._world.size == 1:  # the ranks may have been joined inside the block
            self._world = world()
        here = self._world
        box = self._box or mailbox(here, self._name)
        reports = [report]
        if box is None:
            if here.rank and report.outcome != "oom":
                return
            if (
                here.size > 1
                and report.outcome != "ok"
                and not claim_by_file(self._name, self._home)
            ):
                return
        elif report.outcome == "ok":
            if here.rank:
                box.put(f"report/{here.rank}", msgspec.json.encode(report))
                return
            keys = [f"report/{rank}" for rank in range(1, here.size)]
            messages = box.collect(keys, _WAIT_S, unless="writer")
            reports += [msgspec.json.decode(message, type=Report) for message in messages]
        # A rank that failed cannot wait for the others, which hang in a collective. The first
        # writes; the rest wait for it, as the launcher ends them all when one exits.
        if box and not box.claim("writer"):
            box.collect(["written"], _WAIT_S)
            return
        try:
            if report.outcome == "ok" and not report.timed:
                raise Unanswerable("no step was timed. Call step() after each, two at least")
            self.stored = self._store(row_of(request, here, reports))
        finally:
            if box:
                box.put("written")

    def _report(self, error: BaseException | None) -> Report:
        _refuse_other_accelerators()
        devices = used_devices()
        # Ctrl-C and sys.exit end a run that was going well. So does an error in a pause.
        outcome: Outcome = "ok"
        is_oom = gauges.is_out_of_memory(error, bool(devices))
        if isinstance(error, Exception) and (self._peaks.training or not self._clock.steps):
            outcome = "oom" if is_oom else "failed"
        if error is None:
            self._clock.finish()
        allocated, reserved = self._peaks.of_fullest_device()
        timed = steady(list(self._clock.steps))
        tokens = [count for _, count in timed if count]
        return Report(
            outcome=outcome,
            error=f"{type(error).__name__}: {first_line(error)}" if error else None,
            steps=self._steps,
            timed=timed,
            mean_tokens=statistics.fmean(tokens) if tokens else None,
            most_step_tokens=self._most_step_tokens,
            most_batch_tokens=self._most_batch_tokens,
            widest=self._widest,
            images=self._images.summary(),
            most_batches=self._most_batches,
            may_be_oom=outcome == "ok" and not self._most_batches and is_oom,
            allocated_bytes=allocated,
            reserved_bytes=reserved,
            evaluation_excluded=self._has_paused,
            devices=len(devices),
            gpu_name=running_cuda().get_device_name(devices[0]) if devices else None,
            seat=own_seat(self._world) if devices else None,
            versions={
                name: str(getattr(sys.modules[name], "__version__", ""))
                for name in _LIBRARIES
                if name in sys.modules
            },
        )

    def _store(self, run: Run) -> Run:
        if self._lines:
            with self._lines.open("ab") as stream:
                stream.write(msgspec.json.encode(run_to_dict(run)) + b"\n")
            return run
        from perfmodel.runs import store

        store.add([run], self._home)
        seconds = run.measured.step_time_s
        what = words.step_time(seconds) if seconds else run.measured.outcome
        reasons = "".join(f" Set aside: {why}." for why in dict.fromkeys(run.set_aside.values()))
        use = reasons or " `perfmodel calibrate` learns from it."
        say(f"perfmodel: stored this run ({words.hardware(run.job)}, {what}).{use}")
        return run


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


def _refuse_other_accelerators() -> None:
    """Their runs must not pass for the CPU's."""
    torch = sys.modules.get("torch")
    on_apple = torch and torch.backends.mps.is_available() and torch.mps.current_allocated_memory()
    on_intel = torch and hasattr(torch, "xpu") and torch.xpu.is_initialized()
    if on_apple or on_intel or sys.modules.keys() & {"torch_xla", "torch_npu", "habana_frameworks"}:
        raise Unanswerable("only CUDA, ROCm and CPU runs can be measured")
