"""`perfmodel runs import`."""

import json
import sys
from collections import Counter
from typing import Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.job_arguments import overrides
from perfmodel.cli.views.terminal import say, warn
from perfmodel.readers.overrides import as_fields
from perfmodel.runs.import_state import ImportState
from perfmodel.spec import words
from perfmodel.spec.errors import BadInput, either, nearest, shown
from perfmodel.spec.run import Run


def command(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE",
            help="JSON lines, CSV (MLflow's and W&B's too), Parquet, training logs, a folder of "
            "them, or mlflow:EXPERIMENT.",
        ),
    ],
    job: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="The job file or config of logs that don't print their own."
        ),
    ] = None,
    mapped: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="COLUMN=FIELD",
            help="What a column holds: --map bs=micro_batch. The field `metadata` keeps it unread.",
        ),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Store the good rows and logs, and list the rest.")
    ] = False,
    gpu: options.Gpu = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Store runs from tables, logs or a tracker.

    Those already stored are skipped, and one bad row stores nothing. --gpu, --gpus, --nodes,
    --model and --set give what a table's or a tracker's rows leave out.

    Example: perfmodel runs import train.log --job config.yaml --gpu H100 --gpus 8
    """
    from perfmodel.readers.read import read
    from perfmodel.runs import store
    from perfmodel.runs.files import read_all
    from perfmodel.runs.site_history import with_site_defaults
    from perfmodel.training.audit import audit

    changes = overrides(gpu, gpus, nodes, model, settings)
    state = ImportState(mapped=_pairs(mapped or []), missing=as_fields(changes), skip_bad=skip_bad)
    state.job = read(job, changes) if job else None
    runs = read_all(files, state)
    if state.skipped and not runs:
        raise BadInput("\n".join([*state.skipped, "No run could be read, so none was stored."]))
    if unknown := [column for column in state.mapped if column not in state.columns]:
        close = nearest(unknown[0], state.columns)
        hint = f" Did you mean {either(map(shown, close))}?" if close else ""
        raise BadInput(f"--map: no column with a value is called {shown(unknown[0])}.{hint}")
    for name in sorted(state.missing.keys() - state.filled):
        state.warnings[f"The runs state their own {name}, so yours was not used."] += 1
    runs = with_site_defaults(runs, state)
    audited = audit(runs)
    added = store.add(_new(runs, store.load(), state))
    reasons = Counter(reason for run in audited for reason in reasons_of(run))
    _warn(state, len(runs))
    if as_json:
        told = {"read": len(runs), "added": added, "set_aside": reasons, "skipped": state.skipped}
        print(json.dumps(told | {"defaults": state.defaults, "warnings": state.warnings}))
        return
    kinds = words.outcomes(Counter(run.measured.outcome for run in runs))
    known = f"; {len(runs) - added:,} already stored" if added < len(runs) else ""
    say(f"Read {words.counted(len(runs), 'run')} ({kinds}). Added {added:,}{known}.")
    for reason, count in reasons.most_common():
        say(f"  Labels of {words.counted(count, 'run')} are set aside: {reason}")
    if state.skipped:
        say(f"Skipped {len(state.skipped):,}:")
    for problem in state.skipped:
        say(f"  {problem}")
    if added:
        print("`perfmodel calibrate` adapts the predictions to the stored runs.", file=sys.stderr)


def reasons_of(run: Run) -> list[str]:
    """Each kind of reason once, without the run's own figures."""
    return list(dict.fromkeys(reason.partition(":")[0] for reason in run.set_aside.values()))


def _pairs(mapped: list[str]) -> dict[str, str]:
    pairs = {}
    for pair in mapped:
        column, _, field = map(str.strip, pair.rpartition("="))
        if not column or not field:
            raise BadInput(f"--map {shown(pair)}: write COLUMN=FIELD, like --map bs=micro_batch.")
        pairs[column] = field
    return pairs


def _new(runs: list[Run], stored: list[Run], state: ImportState) -> list[Run]:
    """A tracker's run is known by its id: an export has only the last of each metric."""
    from perfmodel.runs.trackers import TRACKER

    jobs = {run.id: run.job for run in stored if TRACKER in run.metadata}
    for run in runs:
        if jobs.get(run.id, run.job) != run.job:
            state.warnings["A run is stored with another job. `runs remove` it first."] += 1
    return [run for run in runs if run.id not in jobs]


def _warn(state: ImportState, runs: int) -> None:
    lines = [text + f" ({count:,} times)" * (count > 1) for text, count in state.warnings.items()]
    if state.defaults:
        defaults = (
            text.rstrip(".") + f" ({words.counted(count, 'run')})" * (count < runs)
            for text, count in state.defaults.items()
        )
        lines.append(f"Not stated, so these defaults were used: {'; '.join(defaults)}.")
    warn(lines)
