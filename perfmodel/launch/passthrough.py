"""Runs a command as if it had been typed: its output and signals pass through, and are watched."""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import TracebackType

import psutil

from perfmodel.launch.reaper import GRACE_S, POLL_S, adopt_orphans

HEAD_BYTES, TAIL_BYTES = 8 << 20, 1 << 18  # of the output: its arguments and first steps; its end
_CHUNK = 1 << 16
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "make"})
_WITNESS_S = 0.1
_CAT = "/bin/cat"


class Passthrough:
    """The command shares our process group and standard input, so job control works as ever."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], adopt: bool) -> None:
        """With `adopt`, processes that it leaves behind stay ours, for `end` to find."""
        self.was_signalled = False
        self._head, self._tail = bytearray(), bytearray()
        self._ended = threading.Event()
        self._witness = _witness()
        self._held: list[psutil.Process] = []
        if adopt:
            adopt_orphans()
        # One channel for both streams where they go to one place, which keeps their order.
        channels = {
            each: _channel(each) for each in ((1,) if os.path.sameopenfile(1, 2) else (1, 2))
        }
        self._terminals = {own: ends[0] for own, ends in channels.items() if os.isatty(own)}
        self._resize()
        out, err = channels[1][1], channels.get(2, channels[1])[1]
        try:
            self._process = subprocess.Popen(  # a shell also starts a script that has no #! line
                ["/bin/sh", "-c", 'exec "$@"', "sh", *words]
                if _lacks_interpreter(words[0])
                else words,
                stdout=out,
                stderr=err,
                env=environment,
                close_fds=False,
            )
        finally:
            for _, writer in channels.values():
                os.close(writer)
        self._pumps = [
            threading.Thread(target=self._pump, args=(reader, own), daemon=True)
            for own, (reader, _) in channels.items()
        ]

    def __enter__(self) -> "Passthrough":
        handlers: dict[int, Callable[..., None]] = dict.fromkeys(_SIGNALS, self._forward)
        handlers[signal.SIGWINCH] = self._resize
        handlers[signal.SIGQUIT] = lambda *_: None  # from the terminal, to the whole group
        self._before = {
            number: signal.signal(number, handler)
            for number, handler in handlers.items()
            if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
        }
        for pump in self._pumps:
            pump.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._process.wait()
        self._ended.set()
        for pump in self._pumps:
            pump.join()
        for number, handler in self._before.items():
            signal.signal(number, handler)
        self._witness.communicate()

    def status(self, wait_s: float = 0.0) -> int | None:
        """None while it runs, and negative if a signal ended it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        return self._process.returncode

    def is_running(self, pids: Collection[int] | None = None) -> bool:
        """Whether any of its processes is, or any of these."""
        return any(pids is None or each.pid in pids for each in self._descendants())

    def output(self) -> str:
        """Its start and its end."""
        return bytes(self._head + self._tail).decode(errors="replace")

    def hold_scripts(self, ranks: Collection[int]) -> None:
        """Stop the shells and whatever started the ranks, so that none goes on to its next line as
        if training had finished. A killed parent could take its ranks along."""
        processes, starters = self._descendants(), set[psutil.Process]()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                starters.update(process.parents() if process.pid in ranks else ())
        for process in processes:
            with contextlib.suppress(psutil.Error):
                name = Path(process.exe()).name
                if name in _SHELLS or (process in starters and process.pid not in ranks):
                    process.suspend()
                    self._held.append(process)

    def end(self) -> None:
        """Leave no process of the command's."""
        for process in self._held:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for ending in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
            for process in self._descendants():
                with contextlib.suppress(psutil.Error):
                    ending(process)
            deadline = time.monotonic() + GRACE_S
            while self._descendants() and time.monotonic() < deadline:
                time.sleep(POLL_S)
        self._process.wait()
        orphans = [each for each in psutil.Process().children() if each.pid != self._witness.pid]
        psutil.wait_procs(orphans, 0)  # or a container's first process would keep them as zombies

    def _descendants(self) -> list[psutil.Process]:
        living = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid != self._witness.pid and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def _forward(self, number: int, _: object) -> None:
        """A signal that also ended the witness went to every process, the command included."""
        self.was_signalled = True
        try:
            self._witness.wait(_WITNESS_S)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                if self._process.returncode is None:
                    os.kill(self._process.pid, number)
        else:
            self._witness = _witness()

    def _resize(self, *_: object) -> None:
        for own, reader in self._terminals.items():
            with contextlib.suppress(OSError):
                size = fcntl.ioctl(own, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(reader, termios.TIOCSWINSZ, size)

    def _pump(self, reader: int, own: int) -> None:
        """What the command leaves in the background goes on writing through a `cat`."""
        last_reads = _CHUNK // 1024
        with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as source:
            while last_reads:
                has_ended = self._ended.is_set()
                if select.select([source], [], [], POLL_S)[0]:
                    if not (chunk := source.read(_CHUNK)):
                        return
                    self._keep(chunk)
                    _write(own, chunk)
                    last_reads -= has_ended
                elif has_ended:
                    break
            subprocess.Popen(
                [_CAT], stdin=source, stdout=own, stderr=subprocess.DEVNULL, start_new_session=True
            )

    def _keep(self, chunk: bytes) -> None:
        if len(self._head) < HEAD_BYTES:
            self._head += chunk
        else:
            self._tail += chunk
            del self._tail[:-TAIL_BYTES]


def _lacks_interpreter(program: str) -> bool:
    with contextlib.suppress(OSError), Path(shutil.which(program) or program).open("rb") as file:
        start = file.read(256)
        return b"\0" not in start and not start.startswith(b"#!")
    return False


def _channel(own: int) -> tuple[int, int]:
    """A reader and a writer. A command that would have had a terminal gets one."""
    if not os.isatty(own):
        return os.pipe()
    reader, writer = os.openpty()
    tty.setraw(writer)
    return reader, writer


def _write(own: int, chunk: bytes) -> None:
    """A reader that has gone closes the command's pipe too. A full disk only loses the text."""
    while chunk:
        try:
            chunk = chunk[os.write(own, chunk) :]
        except BlockingIOError:
            select.select([], [own], [])
        except BrokenPipeError:
            raise
        except OSError:
            return


def _witness() -> "subprocess.Popen[bytes]":
    """A process of our group that does nothing, and ends when we do."""
    nowhere = subprocess.DEVNULL
    return subprocess.Popen([_CAT], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
