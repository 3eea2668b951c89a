"""The standard streams as other programs read them: as text, as JSON, or not any more."""

import os
import sys
import time
from pathlib import Path
from typing import TextIO

import msgspec


def echo(text: str = "", err: bool = False) -> None:
    """Flushed, so that the two streams keep their order and a closed pipe shows at once."""
    stream = sys.stderr if err else sys.stdout
    if stream.encoding == "ascii":  # a locale that was never set, whose terminal knows UTF-8
        _write_line(stream, text.encode(errors="replace"))
    else:
        print(text, file=stream, flush=True)


def print_json(result: object) -> None:
    """In UTF-8, whatever the terminal's encoding."""
    _write_line(sys.stdout, msgspec.json.encode(result))


def drop_output() -> None:
    """Send what is left to nowhere, or Python would try again at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write_line(stream: TextIO, line: bytes) -> None:
    stream.flush()
    stream.buffer.write(line + b"\n")
    stream.buffer.flush()


class Progress:
    """Of reading a large file, on standard error: one line in a terminal, and a few in a log."""

    _QUIET_S, _LOG_S = 1.0, 10.0

    def __init__(self) -> None:
        self._due, self._has_shown = time.monotonic() + self._QUIET_S, False

    def __call__(self, path: Path, share: float) -> None:
        is_over, is_terminal = share >= 1 and self._has_shown, sys.stderr.isatty()
        if is_over or (share < 1 and time.monotonic() >= self._due):
            self._due = time.monotonic() + (self._QUIET_S if is_terminal else self._LOG_S)
            self._has_shown = not is_over
            end = "\r" if is_terminal and not is_over else "\n"
            text = f"Counting the tokens of {path.name!r}: {share:.0%}"
            print(text, end=end, file=sys.stderr, flush=True)
