"""PyTorch's peak counters, shared with a script that reads and resets them too.

There is one set for each device. Many trainers reset it whenever they log, so a recording is told
before each reset. A recording resets it too, to leave out loading and evaluation. The peaks that
this wipes out are kept, and the script reads them until it next resets the counters itself.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

# Every spelling ends in one of the two in torch._C, however early the script imported it. The
# others are for libraries that put functions of their own in PyTorch's place.
_READERS = {
    "torch._C": "_cuda_memoryStats _accelerator_getDeviceStats",
    "torch.cuda": "memory_stats max_memory_allocated max_memory_reserved",
}
_RESETS = {
    "torch._C": "_cuda_resetPeakMemoryStats _accelerator_resetPeakStats",
    "torch.cuda": "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached",
    "torch.cuda.memory": "reset_peak_memory_stats",
    "torch.accelerator": "reset_peak_memory_stats",
}
_thread = threading.local()

Listener = Callable[[], None]


class _Wrapper:
    """Calls that perfmodel makes, and those that one of these makes of another, pass through."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.kept: dict[int, Any] = {}  # of a reader: what it gave before our reset, by device
        self.listeners: list[Listener] = []  # of a reset

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Reader(_Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reading = self.function(*args, **kwargs)
        if self.kept and not getattr(_thread, "is_inside", False):
            with suppress(Exception):
                return _higher(reading, self.kept[_device(*args, *kwargs.values())])
        return reading


class _Reset(_Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_inside", False):
            return self.function(*args, **kwargs)
        with _inside():
            for listener in self.listeners:
                listener()
            result = self.function(*args, **kwargs)
        with suppress(Exception):
            device = _device(*args, *kwargs.values())
            for reader in _wrappers(_READERS):
                reader.kept.pop(device, None)
            _unwrap_if_idle()
        return result


def listen(listener: Listener) -> None:
    """Have `listener`, which must not raise, called before each reset that the script makes."""
    for table, kind in ((_READERS, _Reader), (_RESETS, _Reset)):
        for owner, name, function in _functions(table):
            if not isinstance(function, _Wrapper):
                setattr(owner, name, kind(function))
    for reset in _wrappers(_RESETS):
        reset.listeners.append(listener)


def stop_listening(listener: Listener) -> None:
    for reset in _wrappers(_RESETS):
        reset.listeners = [other for other in reset.listeners if other != listener]
    with _inside(), suppress(Exception):
        for reader in _wrappers(_READERS):
            for device, kept in list(reader.kept.items()):
                if _higher(now := reader(device), kept) == now:  # training has outgrown it
                    del reader.kept[device]
    _unwrap_if_idle()


def read(device: int) -> tuple[int, int]:
    """The peaks of allocated and of reserved bytes since the last reset, whoever made it."""
    cuda = sys.modules["torch.cuda"]
    with _inside():
        return cuda.max_memory_allocated(device), cuda.max_memory_reserved(device)


def reset_unnoticed(device: int) -> None:
    """Only while listening. Other recordings read their peaks first."""
    with _inside():
        for listener in {each for reset in _wrappers(_RESETS) for each in reset.listeners}:
            listener()
        for reader in _wrappers(_READERS):
            with suppress(Exception):  # then the script cannot use it either
                now = reader(device)
                reader.kept[device] = _higher(now, reader.kept.get(device, now))
        sys.modules["torch.cuda"].reset_peak_memory_stats(device)


@contextmanager
def _inside() -> Iterator[None]:
    before, _thread.is_inside = getattr(_thread, "is_inside", False), True
    try:
        yield
    finally:
        _thread.is_inside = before


def _higher(reading: Any, kept: Any, name: str = "peak") -> Any:
    """A reading with the kept peaks in it. It is one peak, or a table that has some."""
    if isinstance(reading, dict):
        items = ((key, _higher(item, kept.get(key, item), key)) for key, item in reading.items())
        return type(reading)(items)
    return max(reading, kept) if str(name).rpartition(".")[2] == "peak" else reading


def _device(device: Any = None) -> int:
    torch = sys.modules["torch"]
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None:
        return int(torch.cuda.current_device()) if torch.cuda.device_count() > 1 else 0
    return index


def _functions(table: dict[str, str]) -> Iterator[tuple[Any, str, Any]]:
    for module, names in table.items():
        for name in names.split():
            if function := getattr(sys.modules.get(module), name, None):
                yield sys.modules[module], name, function


def _wrappers(table: dict[str, str]) -> list[_Wrapper]:
    return [function for _, _, function in _functions(table) if isinstance(function, _Wrapper)]


def _unwrap_if_idle() -> None:
    if any(each.kept or each.listeners for each in (*_wrappers(_READERS), *_wrappers(_RESETS))):
        return
    for owner, name, function in (*_functions(_READERS), *_functions(_RESETS)):
        if isinstance(function, _Wrapper):
            setattr(owner, name, function.function)
