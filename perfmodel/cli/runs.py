"""`perfmodel runs`: the user's own measurements."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from perfmodel.cli import options, runs_import, runs_report
from perfmodel.cli.views.terminal import say, table
from perfmodel.spec import words
from perfmodel.spec.errors import BadInput, shown
from perfmodel.spec.run import GIB, Run, memory_bytes, step_seconds

app = typer.Typer(
    no_args_is_help=True,
    help="Keep your own measured runs.\n\nExample: perfmodel runs import runs.csv",
)
app.command("import")(runs_import.command)

_COLUMNS = ("id", "model", "hardware", "tokens", "micro", "outcome", "s a step", "GiB", "set aside")


@app.command("list")
def list_runs(as_json: options.Json = False) -> None:
    """Show the stored runs, and which labels the audit sets aside. JSON is one run a line.

    Example: perfmodel runs list --json
    """
    from perfmodel.runs import store
    from perfmodel.runs.files import jsonl_text
    from perfmodel.training.audit import audit

    runs = audit(store.load())
    if as_json:
        sys.stdout.write(jsonl_text(runs))
    elif runs:
        say(table(_COLUMNS, map(_cells, runs), right=(3, 4, 6)))
    else:
        print("No runs are stored. `runs import` and `collect` add some.", file=sys.stderr)


app.command("report")(runs_report.command)


@app.command("export")
def export_runs(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .jsonl, .csv or .parquet file.")],
    as_json: options.Json = False,
) -> None:
    """Write the stored runs to a file that `runs import` reads back.

    Example: perfmodel runs export runs.csv
    """
    from perfmodel.runs import store
    from perfmodel.runs.files import write_runs

    if file.resolve() == store.location().resolve():
        raise BadInput(f"{file}: this is the store itself. Name another file.")
    runs = store.load()
    if not runs and file.is_file() and file.stat().st_size:
        raise BadInput(f"{file}: no runs are stored, so this file was left as it is.")
    write_runs(runs, file)
    told = json.dumps({"exported": len(runs), "file": str(file)})
    print(told if as_json else f"Wrote {words.counted(len(runs), 'run')} to {file}.")


@app.command("remove")
def remove_runs(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="As `runs list` shows them.")],
    as_json: options.Json = False,
) -> None:
    """Delete stored runs, such as one imported with the wrong job.

    Example: perfmodel runs remove log-3f2a9c1d07be
    """
    from perfmodel.runs import store

    if unknown := set(ids) - {run.id for run in store.load()}:
        raise BadInput(
            f"No stored run has the id {shown(min(unknown))}. See `perfmodel runs list`."
        )
    removed = store.remove(ids)
    print(
        json.dumps({"removed": removed}) if as_json else f"Removed {words.counted(removed, 'run')}."
    )


def _cells(run: Run) -> tuple[str, ...]:
    job, seconds = run.job, step_seconds(run)
    memory = [f"{words.figure(size / GIB)} {kind}" for kind, size in memory_bytes(run).items()]
    return (
        run.id,
        words.model_name(job),
        words.hardware(job),
        f"{job.training.seq_len:,}",
        str(job.training.micro_batch),
        words.outcome(run.measured.outcome),
        words.figure(seconds) if seconds else "",
        ", ".join(memory),
        ", ".join(runs_import.reasons_of(run)),
    )
