"""Where a collection keeps its runs, and how several collectors share a store.

Locks are the operating system's, so those of a collector that is killed end with it.
"""

import contextlib
import os
import platform
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from filelock import BaseFileLock, Timeout
from msgspec.structs import replace

from perfmodel.collect.pool import key_of
from perfmodel.launch.launcher import Closed, Launcher
from perfmodel.runs import store
from perfmodel.runs.identity import digest
from perfmodel.spec.home import home, lock_at, make_folder, unwritable
from perfmodel.spec.job import Job
from perfmodel.spec.run import Run

_COLLECTION, _ASKED = "collection", "collected_job"  # keys of a run's metadata
_ID_DIGITS = 12
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_POLL_S = 0.02


class Claims(Protocol):
    def runs(self) -> list[Run]:
        """All that is known, whoever measured it."""

    def own(self) -> list[Run]:
        """The runs that this collection has spent its budget on."""

    def claim(self, key: str) -> bool:
        """Reserve a job. False if someone else is running it, or has by now."""

    def settle(self, key: str, run: Run | None) -> None:
        """Keep the job's run, if there is one, and give up the claim."""


def keys_of(run: Run) -> set[str]:
    """A run may describe its job more exactly than the one that was asked for."""
    return {key_of(run.job), str(run.metadata.get(_ASKED, ""))}


class InMemoryClaims:
    """For replays, whose rows are not the user's own."""

    def __init__(self) -> None:
        self._runs: list[Run] = []

    def runs(self) -> list[Run]:
        return list(self._runs)

    own = runs

    def claim(self, key: str) -> bool:
        return True

    def settle(self, key: str, run: Run | None) -> None:
        self._runs += [run] if run else []


class StoredClaims:
    """The user's store. It goes on with an unfinished collection of the same `purpose`, if one
    was left by a collector that is gone."""

    def __init__(self, purpose: str, audit: Callable[[list[Run]], list[Run]]) -> None:
        self._audit = audit
        self._folder = home() / "collect"
        self._locks: dict[str, BaseFileLock] = {}
        with _writing(self._folder):
            make_folder(self._folder)
            for marker in sorted(self._folder.glob(f"{purpose}-*.unfinished")):
                if self._take(marker.stem) and marker.exists():
                    self._marker = marker
                    return
            self._marker = self._folder / f"{purpose}-{uuid.uuid4().hex[:_ID_DIGITS]}.unfinished"
            self._take(self._marker.stem)
            self._marker.touch()

    def runs(self) -> list[Run]:
        return self._audit(self._usable_runs())

    def own(self) -> list[Run]:
        return [run for run in store.load() if _collection(run) == self._marker.stem]

    def claim(self, key: str) -> bool:
        with _writing(self._folder):
            if not self._take(key):
                return False
        if any(key in keys_of(run) for run in self._usable_runs()):
            self._drop(key)
            return False
        return True

    def settle(self, key: str, run: Run | None) -> None:
        if run:
            marks = {_COLLECTION: self._marker.stem, _ASKED: key}
            store.add([replace(run, metadata=run.metadata | marks)])
        self._drop(key)

    def finish(self) -> None:
        """The same command will now start a new collection."""
        self._marker.unlink(missing_ok=True)
        self.close()

    def close(self) -> None:
        for name in list(self._locks):
            self._drop(name)

    def _usable_runs(self) -> list[Run]:
        """Where all of an earlier collection crashed, the set-up was at fault, not its jobs."""
        runs = store.load()
        sound = {None, self._marker.stem}
        sound |= {_collection(run) for run in runs if run.metadata.get("cause") != "crash"}
        return [run for run in runs if _collection(run) in sound]

    def _take(self, name: str) -> bool:
        lock = lock_at(self._folder / f"{name}.lock")
        if taken := _acquired(lock):
            self._locks[name] = lock
        return taken

    def _drop(self, name: str) -> None:
        if lock := self._locks.pop(name, None):
            lock.release()


def _collection(run: Run) -> str | None:
    return str(run.metadata[_COLLECTION]) if _COLLECTION in run.metadata else None


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(folder, error, "The runs stored before are safe. ") from None


class ExclusiveLauncher:
    """A launcher that waits while another collector measures on the same devices, since each
    would spoil the other's figures."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._closed = launcher, threading.Event()
        self.slots = launcher.slots
        devices = [platform.node(), *(os.environ.get(name) for name in _VISIBLE)]
        self._path = home() / "collect" / f"turn-{digest(devices)[:_ID_DIGITS]}.lock"

    def refusal(self, job: Job) -> str | None:
        return self._launcher.refusal(job)

    def measure(self, job: Job, timeout_s: float) -> Run:
        with _writing(self._path):
            lock = lock_at(self._path)
        while not _acquired(lock):
            if self._closed.wait(_POLL_S):
                raise Closed
        try:
            return self._launcher.measure(job, timeout_s)
        finally:
            lock.release()

    def close(self) -> None:
        self._closed.set()
        self._launcher.close()


def _acquired(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True
