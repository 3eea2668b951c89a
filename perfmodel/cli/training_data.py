"""The runs that `train` and `evaluate` work on."""

from collections.abc import Sequence
from pathlib import Path

import typer

from perfmodel.cli.views.terminal import warn
from perfmodel.predictor.run_table import RunTable, tabulate_runs
from perfmodel.runs.files import read_runs
from perfmodel.runs.sources import how_to_get
from perfmodel.spec.errors import BadInput, either
from perfmodel.spec.run import Run
from perfmodel.training.audit import audit
from perfmodel.training.dataset import missing_sources, public_runs


def gpu_runs(sources: Sequence[str] | None, files: Sequence[Path] | None = None) -> RunTable:
    """The public runs, of the named sources if any are named, and those in `files`."""
    runs = public_runs()
    if sources:
        present = sorted({run.source for run in runs})
        for name in set(sources) - set(present):
            raise BadInput(f"--source {name!r}: no such source is here. Try {either(present)}.")
        runs = [run for run in runs if run.source in sources]
    elif missing := missing_sources():
        warn([f"Some sources are not here. {how_to_get(missing)}"])
    runs += file_runs(files or ())
    run_table = tabulate_runs([run for run in runs if run.job.hardware.gpu != "cpu"])
    count = len({run.source for run in run_table.runs})
    typer.echo(f"{len(run_table):,} runs from {count} sources", err=True)
    return run_table


def file_runs(files: Sequence[Path]) -> list[Run]:
    return audit([run for file in files for run in read_runs(file)])
