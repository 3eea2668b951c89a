"""`perfmodel data`: the public sources that bundles are trained on."""

import json
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.views.terminal import say, table
from perfmodel.spec.errors import BadInput, either, nearest, shown

if TYPE_CHECKING:
    from perfmodel.runs.sources import Source

app = typer.Typer(
    no_args_is_help=True,
    help="Get the public runs that perfmodel is trained on.\n\nExample: perfmodel data fetch",
)


@app.command()
def fetch(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="SOURCE", help="Default: every source.")
    ] = None,
    mirror: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="PERFMODEL_MIRROR",
            help="A server that has the files under OWNER/REPOSITORY/COMMIT/PATH, as GitHub does.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Download the sources at their pinned commits, and verify them.

    Example: perfmodel data fetch vtrain llm-foundry
    """
    from perfmodel.runs.fetch import GITHUB, Unreachable, fetch_file

    sources = _chosen(names or [])
    problems = []
    if os.environ.get("PERFMODEL_CORPUS"):
        print("PERFMODEL_CORPUS is set: it is checked, and nothing is fetched.", file=sys.stderr)
        problems = [
            f"{source.name}: its files in PERFMODEL_CORPUS are not the pinned ones. Replace them."
            for source in sources
            if _state(source) == "changed"
        ]
    else:
        for source in sources:
            for file in () if source.extracted else source.files:
                try:
                    if fetch_file(source, file, mirror or GITHUB):
                        print(f"fetched {source.name}/{file.name}", file=sys.stderr)
                except Unreachable:
                    raise
                except BadInput as error:
                    problems.append(str(error))
    _report(sources, as_json)
    if problems:
        more = f" ({len(problems) - 1} more failed.)" if len(problems) > 1 else ""
        raise BadInput(problems[0] + more)


@app.command("list")
def list_sources(as_json: options.Json = False) -> None:
    """Show each source, its licence and whether it is on this machine.

    Example: perfmodel data list --json
    """
    _report(_chosen([]), as_json)


def _chosen(names: list[str]) -> "list[Source]":
    from perfmodel.runs.sources import public_sources

    known = {source.name: source for source in public_sources()}
    for name in names:
        if name.lower() not in known:
            close = nearest(name, known) or known
            raise BadInput(f"{shown(name)} is not a public source. Did you mean {either(close)}?")
    return [known[name.lower()] for name in names] or list(known.values())


def _state(source: "Source") -> str:
    from perfmodel.runs.fetch import is_intact
    from perfmodel.runs.sources import corpus_folder

    paths = {file: corpus_folder() / source.name / file.name for file in source.files}
    if any(path.is_file() and not is_intact(path, file) for file, path in paths.items()):
        return "changed"
    if all(path.is_file() for path in paths.values()):
        return "here"
    return "extracted" if source.extracted else "missing"


def _report(sources: "list[Source]", as_json: bool) -> None:
    import msgspec

    from perfmodel.runs.sources import corpus_folder

    states = {source: _state(source) for source in sources}
    if as_json:
        rows = [msgspec.to_builtins(source) | {"state": state} for source, state in states.items()]
        print(json.dumps({"folder": str(corpus_folder()), "sources": rows}))
        return
    cells = [
        (
            source.name,
            state,
            "no" if source.extracted else "yes",
            source.repository,
            source.licence.split()[0],
        )
        for source, state in states.items()
    ]
    say(table(("source", "state", "fetchable", "repository", "licence"), cells), "")
    say(f"Folder: {corpus_folder()}")
    if "extracted" in states.values():
        say("An extracted source cannot be fetched. docs/data.md says why, and how to get it.")
