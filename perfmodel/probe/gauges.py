"""A rank's step times and its outcome, without ever making the host wait for the GPU."""

import re
import time
from collections import deque
from typing import Any

from .cuda import running_cuda, used_devices

MOST_STEPS = 1000  # the latest are kept
OOM_MESSAGE = re.compile(r"(CUDA|HIP)( error:)? out of memory|OutOfMemoryError: |_ALLOC_FAILED")


class StepClock:
    """Times steps by the GPU's own events where there is one: the host runs ahead of it."""

    def __init__(self) -> None:
        self.steps: deque[tuple[float, float | None]] = deque(maxlen=MOST_STEPS)  # seconds, tokens
        self._last: Any = None
        self._pending: deque[tuple[Any, Any, float | None]] = deque()
        self._device: int | None = None
        self._started = False

    def tick(self, tokens: float | None) -> None:
        """A step has ended. The first, and the first after `skip`, has no start to count from."""
        if not self._started:
            self._started, self._device = True, next(iter(used_devices()), None)
        if self._device is None:
            now = time.perf_counter()
            if self._last is not None:
                self.steps.append((now - self._last, tokens))
        else:
            cuda = running_cuda()
            now = cuda.Event(enable_timing=True)
            now.record(cuda.current_stream(self._device))  # `.to("cuda:1")` leaves device 0 current
            if self._last is not None:
                self._pending.append((self._last, now, tokens))
            self._read_events()
        self._last = now

    def skip(self) -> None:
        self._last = None

    def restart(self) -> None:
        """The next step counts from now."""
        if self._started:
            self.tick(None)

    def finish(self) -> None:
        if self._pending:
            self._pending[-1][1].synchronize()
            self._read_events()

    def _read_events(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end, tokens = self._pending.popleft()
            self.steps.append((start.elapsed_time(end) / 1000, tokens))


def is_out_of_memory(error: BaseException | None, on_gpu: bool) -> bool:
    """Whether the device's memory ran out. For a GPU job, the host's running out is a failure."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = str(error)
        if not on_gpu and (isinstance(error, MemoryError) or "can't allocate memory" in text):
            return True
        if type(error).__name__ == "OutOfMemoryError":
            return True
        if isinstance(error, RuntimeError) and OOM_MESSAGE.search(text):
            return True
        error = error.__cause__ or error.__context__
    return False
