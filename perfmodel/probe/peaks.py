"""The peak memory of a rank's training steps, without that of loading or of an evaluation."""

import sys
from dataclasses import dataclass

from . import counters
from .cuda import used_devices


@dataclass
class _Device:
    """Bytes on one GPU."""

    allocated: int = 0
    reserved: int = 0
    paused: int = 0  # allocated during the pause under way
    old_cache: int = 0  # reserved when training last began

    def note(self, allocated: int, reserved: int) -> None:
        if reserved > self.old_cache:
            self.reserved = max(self.reserved, reserved)
        elif allocated > self.allocated and reserved > self.reserved:
            self.reserved = 0  # the fullest step ran in a cache that something else had grown
        self.allocated = max(self.allocated, allocated)


class Peaks:
    """From the first `resume` until `stop`. A step's size is the tokens of its largest batch."""

    def __init__(self) -> None:
        self.training = False
        self._devices: dict[int, _Device] = {}
        self._listening = False
        self._failed = False
        self._largest_measured = -1.0
        self._largest_unmeasured = -1.0

    def resume(self) -> None:
        self._listen()
        for index in used_devices():
            counters.reset_unnoticed(index)
            device = self._devices.setdefault(index, _Device())
            device.paused, device.old_cache = 0, counters.read(index)[1]
        self.training = True

    def pause(self) -> None:
        self._read()
        self.training = False

    def end_step(self, size: float, is_first: bool) -> None:
        if is_first:  # torch may have been imported, and a GPU first used, inside the block
            self._listen()
            self._devices = {index: _Device() for index in used_devices()} | self._devices
        self._read()
        # Unless a batch was seen, nothing parts a pause from the step that follows it.
        measured = all(device.paused <= device.allocated for device in self._devices.values())
        if not self.training:
            self.resume()
        if not measured:
            self._largest_unmeasured = max(self._largest_unmeasured, size)
        elif not is_first:  # which runs before the optimizer has any state
            self._largest_measured = max(self._largest_measured, size)

    def stop(self) -> None:
        if self._listening:
            counters.stop_listening(self._read)

    def of_fullest_device(self) -> tuple[int, int]:
        """The peaks of allocated and of reserved bytes. Each is 0 if it is not known."""
        if self._failed or self._largest_measured < max(self._largest_unmeasured, 0):
            return 0, 0
        fullest = max(self._devices.values(), key=lambda each: each.allocated, default=_Device())
        return fullest.allocated, fullest.reserved

    def _listen(self) -> None:
        if not self._listening and "torch" in sys.modules:
            self._listening = True
            counters.listen(self._read)

    def _read(self) -> None:
        try:
            for index in list(self._devices) or used_devices():
                device = self._devices.setdefault(index, _Device())
                allocated, reserved = counters.read(index)
                if self.training:
                    device.note(allocated, reserved)
                else:
                    device.paused = max(device.paused, allocated)
        except Exception:  # this may be inside the script's own call, which must go on
            self._failed = True
