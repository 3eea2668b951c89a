"""The whole command line as typer reads it, with its help and its errors."""

import importlib
import inspect
from collections.abc import Callable

import typer

from perfmodel.cli import options

# Each is a module of this folder that has a function `command`, or a Typer `app` of subcommands.
COMMANDS = (
    "predict",
    "check",
    "plan",
    "diagnose",
    "run",
    "collect",
    "calibrate",
    "runs",
    "data",
    "train",
    "evaluate",
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"perfmodel {version('perfmodel')}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Will this training job fit in GPU memory, and how long will it take?

    Example: perfmodel predict config.yaml --gpu H100 --gpus 8
    """


def build(arguments: list[str]) -> typer.Typer:
    """The command line. Only the command that was asked for is imported, to start quickly."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [word for word in arguments[:1] if word in COMMANDS] or COMMANDS:
        module = importlib.import_module(f"perfmodel.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            context = getattr(module, "CONTEXT", None)
            app.command(name, context_settings=context)(_with_options(module.command))
    return app


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Evaluate the annotations, which may name `options` where the command has not imported it."""
    names = {"options": options}
    command.__annotations__ = inspect.get_annotations(command, locals=names, eval_str=True)
    return command
