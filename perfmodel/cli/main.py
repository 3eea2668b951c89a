"""The `perfmodel` command: finds the subcommand, and turns errors into exit codes."""

import errno
import gc
import importlib
import io
import os
import sys

from perfmodel.cli.pipes import drop_output
from perfmodel.cli.shortcut import plain_arguments
from perfmodel.spec.errors import BadInput

BAD_INPUT = 2
OWN_FAULT = 3
INTERRUPTED, CUT_OFF = 130, 141  # as a shell reports SIGINT and SIGPIPE
_ONLY_REPORT = (
    "predict",
    "check",
    "plan",
    "diagnose",
    "runs",
)  # the others may have work left to do
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)
_RARELY = 200_000  # new objects between two searches for cycles: more than one answer makes


def _run(words: list[str]) -> None:
    arguments = plain_arguments(words) if os.name != "nt" else None  # there typer expands globs
    if arguments is None:
        from perfmodel.cli.typer_app import build

        try:
            build(words)(prog_name="perfmodel")
        except SystemExit as stop:
            if isinstance(stop.__context__, BrokenPipeError):  # typer exits with a refusal's 1
                raise stop.__context__ from None
            raise
        return
    try:
        importlib.import_module(f"perfmodel.cli.{words[0]}").command(**arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def main() -> None:
    gc.set_threshold(_RARELY)
    # The arrays are small, and starting BLAS's threads takes longer than a prediction.
    if sys.argv[1:2] not in (["collect"], ["run"]):  # whose children must not inherit this
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller, who wants only the exit status
            setattr(sys, name, io.TextIOWrapper(io.FileIO(os.devnull, "w")))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        _run(sys.argv[1:])
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_INPUT)
    except BrokenPipeError:  # the reader has seen enough
        drop_output()
        sys.exit(0 if sys.argv[1] in _ONLY_REPORT else CUT_OFF)
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            drop_output()
            print("The output cannot be written: the disk is full.", file=sys.stderr)
            sys.exit(BAD_INPUT)
        if isinstance(error, OSError) and error.errno in _NOT_ALLOWED and error.filename:
            print(
                f"{error.filename}: {error.strerror}. Check the path and its rights.",
                file=sys.stderr,
            )
            sys.exit(BAD_INPUT)
        if os.environ.get("PERFMODEL_DEBUG"):
            import traceback

            traceback.print_exc()
        print(
            f"perfmodel failed: {type(error).__name__}: {error}\n"
            "Set PERFMODEL_DEBUG=1 to see where.",
            file=sys.stderr,
        )
        sys.exit(OWN_FAULT)
    finally:
        gc.freeze()  # or the interpreter would search every module for cycles on its way out
