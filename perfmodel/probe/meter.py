"""What one rank sees of a training run: its batches, its step times and its peaks."""

import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from .batch_images import ImageLog, SeenImages
from .batches import BatchSize, batch_size
from .cuda import running_cuda, used_devices, uses_another_accelerator, uuid_of
from .gauges import StepClock, is_out_of_memory
from .peaks import Peaks

_WARM_UP = 2  # timed steps left out, where the run has as many again
_PAUSE = 5  # a step this many times the median's length held an evaluation or a checkpoint
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "trl", "deepspeed", "lightning")
_ERROR_CHARACTERS = 300

Timed = tuple[float, float | None]  # a step's seconds and tokens


class Report(NamedTuple):
    outcome: Literal["ok", "oom", "failed"]
    error: str | None
    steps: int
    timed: list[Timed]
    mean_tokens: float | None  # of a timed step
    most_step_tokens: float | None
    most_batch_tokens: int | None  # in one micro-batch
    widest: BatchSize | None  # the micro-batch with the most rows
    images: SeenImages | None  # None where no batch with named parts was seen
    batches: int  # that most steps had
    may_be_oom: bool  # memory ran out in a pause, or in the step after it
    allocated_bytes: int  # 0 where it is not known
    reserved_bytes: int
    evaluation_excluded: bool
    devices: int  # GPUs that the process used
    gpu_name: str | None
    gpu_uuid: str | None
    on_another_accelerator: bool  # its runs must not pass for the CPU's
    versions: dict[str, str]


class Meter:
    """From its making until `stop`."""

    def __init__(self) -> None:
        self.steps = 0
        self._clock = StepClock()
        self._peaks = Peaks()
        self._open: list[BatchSize | None] = []  # the batches of the step under way
        self._steps_by_passes: Counter[int] = Counter()
        self._extremes: list[BatchSize] = []  # of finished steps: most rows, and most tokens
        self._most_step_tokens: float | None = None
        self._images = ImageLog()
        self._has_paused = False
        self._peaks.resume()

    @property
    def is_paused(self) -> bool:
        return not self._peaks.training

    @property
    def passes(self) -> int:
        return len(self._open)

    def resume(self) -> None:
        if not self._peaks.training:
            self._peaks.resume()
            self._clock.restart()

    def see(self, batch: Any) -> None:
        self.resume()
        self._open.append(size := batch_size(batch))
        self._images.see(batch, _tokens(size))

    def drop_earlier_passes(self) -> None:
        del self._open[:-1]

    def step(self, tokens: float | None = None) -> None:
        each = list(map(_tokens, self._open))
        count = sum(each) or tokens
        if count:
            self._most_step_tokens = max(self._most_step_tokens or 0, count)
        self._peaks.end_step(max(each, default=0) or count or 0, not self.steps)
        self._extremes = self._with_open_step()
        self._steps_by_passes[self.passes] += 1
        # An epoch may end in a short step, and a loss scaler that skips one joins it to the next.
        if self.passes and self.passes != self._batches():
            self._clock.skip()
        self.steps, self._open = self.steps + 1, []
        self._clock.tick(count or None)

    def pause(self) -> None:
        if self._peaks.training:
            self._clock.skip()
            self._peaks.pause()
            self._has_paused = True

    def finish(self) -> None:
        """Wait for the GPU to end the last step."""
        self._clock.finish()

    def stop(self) -> None:
        self._peaks.stop()

    def report(self, error: BaseException | None = None, counts_open_step: bool = False) -> Report:
        """A pass that no step followed is no part of a run that went well."""
        devices = used_devices()
        is_oom = is_out_of_memory(error, bool(devices))
        # Ctrl-C and sys.exit end a run that was going well. So does an error in a pause.
        died = isinstance(error, Exception) and (self._peaks.training or not self._clock.steps)
        sizes = self._with_open_step() if died or counts_open_step else self._extremes
        allocated, reserved = self._peaks.of_fullest_device()
        timed = _steady(list(self._clock.steps))
        tokens = [count for _, count in timed if count]
        said = str(error).strip().partition("\n")[0][:_ERROR_CHARACTERS]
        return Report(
            outcome="ok" if not died else "oom" if is_oom else "failed",
            error=f"{type(error).__name__}: {said}" if error else None,
            steps=self.steps,
            timed=timed,
            mean_tokens=statistics.fmean(tokens) if tokens else None,
            most_step_tokens=self._most_step_tokens,
            most_batch_tokens=max(map(_tokens, sizes), default=0) or None,
            widest=next(iter(sizes), None),
            images=self._images.summary(),
            batches=self._batches(),
            may_be_oom=not died and not self._batches() and is_oom,
            allocated_bytes=allocated,
            reserved_bytes=reserved,
            evaluation_excluded=self._has_paused,
            devices=len(devices),
            gpu_name=running_cuda().get_device_name(devices[0]) if devices else None,
            gpu_uuid=uuid_of(devices[0]) if devices else None,
            on_another_accelerator=uses_another_accelerator(),
            versions=imported_versions(),
        )

    def _with_open_step(self) -> list[BatchSize]:
        sizes = [*self._extremes, *filter(None, self._open)]
        return [max(sizes, key=lambda size: size.rows), max(sizes, key=_tokens)] if sizes else []

    def _batches(self) -> int:
        counts = self._steps_by_passes
        return max(filter(None, counts), key=lambda passes: (counts[passes], passes), default=0)


def imported_versions() -> dict[str, str]:
    """Only a library that the script has imported counts: another may merely be installed."""
    modules = {name: sys.modules.get(name) for name in _LIBRARIES}
    return {name: str(getattr(each, "__version__", "")) for name, each in modules.items() if each}


def _tokens(size: BatchSize | None) -> int:
    return size.rows * (size.length or 0) if size else 0


def _steady(timed: Sequence[Timed]) -> list[Timed]:
    warm = timed[min(_WARM_UP, len(timed) // 2) :]
    usual = statistics.median(seconds for seconds, _ in warm) if warm else 0
    return [step for step in warm if step[0] <= _PAUSE * usual]
