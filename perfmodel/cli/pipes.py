"""The standard streams as other programs read them: as text, as JSON, or not any more."""

import os
import sys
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
