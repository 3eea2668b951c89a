"""Messages between the ranks of a job, through the key-value store that joins them.

No collective is used: one would need a CUDA context, and would hang if a rank had died.
"""

import hashlib
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from perfmodel.probe.world import World, running_distributed
from perfmodel.spec.home import make_folder

_CONNECT = timedelta(seconds=20)
_POLL_S = 0.02
_CLAIM_LASTS_S = 60
_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_calls: Counter[str] = Counter()


def call_name() -> str:
    """The same on every rank for the same call, even if one rank makes other calls alone."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    _calls[place] += 1
    return f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{place}/{_calls[place]}"


class Mailbox:
    """The messages of one call. A store that is lost behaves as one in which nothing arrives."""

    def __init__(self, store: Any, name: str) -> None:
        self._store, self._prefix = store, f"perfmodel/{name}/"

    def put(self, key: str, content: bytes = b"done") -> None:
        with suppress(RuntimeError):
            self._store.set(self._prefix + key, content)

    def claim(self, key: str) -> bool:
        """True for the first rank that asks."""
        try:
            return bool(self._store.add(self._prefix + key, 1) == 1)
        except RuntimeError:
            return True

    def collect(self, keys: Sequence[str], timeout_s: float, unless: str = "") -> list[bytes]:
        """The messages that arrive in time. The wait ends early if the key `unless` is set."""
        names = [self._prefix + key for key in keys]
        deadline = time.monotonic() + timeout_s
        try:
            while not self._store.check(names) and time.monotonic() < deadline:
                if unless and self._store.check([self._prefix + unless]):
                    break
                time.sleep(_POLL_S)
            return [self._store.get(name) for name in names if self._store.check([name])]
        except RuntimeError:
            return []


def mailbox(world: World, name: str) -> Mailbox | None:
    """None for a lone process, and for ranks that nothing has joined yet."""
    if world.size == 1:
        return None
    if distributed := running_distributed():
        return Mailbox(distributed.distributed_c10d._get_default_store(), name)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun itself serves one
        from torch.distributed import TCPStore

        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with suppress(RuntimeError):
            return Mailbox(TCPStore(address, port, is_master=False, timeout=_CONNECT), name)
    return None


def claim_by_file(name: str, home: Path) -> bool:
    """`Mailbox.claim` for ranks that share no store, only a launcher and a home folder."""
    step = [os.environ.get(variable) for variable in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    launch = step if all(step) else [os.environ.get("MASTER_PORT"), os.getppid()]
    folder = home / "claims"
    make_folder(folder)
    for old in folder.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _CLAIM_LASTS_S:
                old.unlink()
    try:
        (folder / hashlib.sha256(repr([launch, name]).encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
