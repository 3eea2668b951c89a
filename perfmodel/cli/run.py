"""`perfmodel run`."""

import os
import shutil
import signal
import sys
import warnings
from contextlib import suppress
from typing import Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.check import REFUSED
from perfmodel.cli.job_arguments import overrides
from perfmodel.cli.pipes import echo
from perfmodel.spec.errors import BadInput, shown

# After the command's first word, every flag is the command's own.
CONTEXT = {"allow_interspersed_args": False}


def command(
    words: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Your training command.")
    ],
    job: Annotated[
        list[str] | None,
        typer.Option("--job", metavar="FILE", help="The job, where the command doesn't show it."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="End the command after N steps.")
    ] = None,
    gpu: options.Gpu = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
) -> None:
    """Check and record a training command, without changing it.

    Its output, signals and exit status pass through. At its end, the measurement is shown beside
    the prediction, and stored for `perfmodel calibrate`.

    Example: perfmodel run --steps 8 -- axolotl train my.yaml
    """
    if os.name == "nt":
        raise BadInput("perfmodel run needs Linux or macOS. Use perfmodel.record in the script.")
    from perfmodel.hooks.check import WillNotFit
    from perfmodel.hooks.command_job import describes_the_launch, launched_request
    from perfmodel.hooks.guard import say
    from perfmodel.hooks.run import check_before, run_command

    if not shutil.which(words[0]):
        hint = " Set a variable before `perfmodel`." if "=" in words[0] else " Check its path."
        raise BadInput(f"{shown(words[0])} is not a program here.{hint}")
    request = launched_request(job or [], overrides(gpu, gpus, nodes, model, settings), words)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"perfmodel: {message}")
        try:
            checked = check_before(request, describes_the_launch(request, words, bool(job)))
        except WillNotFit as refusal:
            echo(str(refusal), err=True)
            sys.exit(REFUSED)
        status = run_command(words, request, steps, checked)
    if status < 0:  # so that the caller sees the signal that the command died of
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)
