"""`perfmodel diagnose`."""

import sys
from typing import Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.job_arguments import need_a_job, overrides
from perfmodel.cli.pipes import echo, print_json
from perfmodel.spec.files import opened

_COLOURS = {"normal": "green", "slow": "yellow", "unknown": "yellow"}


def command(
    files: options.Files = None,
    log: Annotated[
        str, typer.Option(metavar="FILE", help="The run's output. Default: standard input.")
    ] = "-",
    gpu: options.Gpu = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
    json: options.Json = False,
) -> None:
    """Say why a run died, or whether its speed is normal.

    Example: perfmodel diagnose my.yaml --log train.log
    """
    from perfmodel.api import diagnose
    from perfmodel.cli.views.answer_view import headline
    from perfmodel.cli.views.terminal import row, say, warn
    from perfmodel.runs.logs.ending import ends_of
    from perfmodel.spec import words

    changes = overrides(gpu, gpus, nodes, model, settings)
    files = need_a_job(files, changes)
    if log == "-":
        if sys.stdin.isatty():
            echo("Paste the message, and then press Ctrl-D.", err=True)
        text = ends_of(sys.stdin.buffer)
    else:
        with opened(log) as raw:
            text = ends_of(raw)
    found = diagnose(files, changes, text, "the log" if log == "-" else log)
    if json:
        print_json(found)
        return
    job = found.answer.job
    subject = f"{words.model_name(job)} on {words.hardware(job)}"
    say(
        headline(found.cause.replace("-", " "), _COLOURS.get(found.cause, "red"), subject),
        "",
        row("Why", found.explanation.removesuffix(" ".join(found.fixes)).strip()),
        *(row("" if place else "To fix", fix) for place, fix in enumerate(found.fixes)),
    )
    warn(words.warnings(found.answer))
