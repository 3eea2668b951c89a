"""`perfmodel runs`: the user's own measurements."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from perfmodel.cli import options, runs_report
from perfmodel.cli.job_arguments import overrides
from perfmodel.cli.views.terminal import say, table, warn
from perfmodel.runs.import_state import ImportState
from perfmodel.spec import words
from perfmodel.spec.errors import BadInput, either, nearest, shown
from perfmodel.spec.fields import flatten
from perfmodel.spec.run import GIB, Run, memory_bytes, step_seconds

app = typer.Typer(
    no_args_is_help=True,
    help="Keep your own measured runs.\n\nExample: perfmodel runs import runs.csv",
)

_COLUMNS = ("id", "model", "hardware", "tokens", "micro", "outcome", "s a step", "GiB", "set aside")


@app.command("import")
def import_runs(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="JSON lines, CSV, Parquet, a public source's files or folder, or training logs.",
        ),
    ],
    job: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="The job file or config that a log's run came from."),
    ] = None,
    mapped: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="COLUMN=FIELD",
            help="What a column holds: --map bs=micro_batch. The field `metadata` keeps it unread.",
        ),
    ] = None,
    gpu: options.Gpu = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Store runs. Those already stored are skipped, and one bad row stores nothing.

    For a table, --gpu, --gpus, --nodes, --model and --set give what its rows leave out.

    Example: perfmodel runs import train.log --job config.yaml --gpu H100 --gpus 8
    """
    from perfmodel.runs import store
    from perfmodel.runs.files import read_all
    from perfmodel.training.audit import audit

    changes = overrides(gpu, gpus, nodes, model, settings)
    state = ImportState(mapped=_pairs(mapped or []), missing=flatten(changes))
    runs = _from_logs(files, job, changes, state) if job else read_all(files, state)
    if unknown := [column for column in state.mapped if column not in state.columns]:
        close = nearest(unknown[0], state.columns)
        hint = f" Did you mean {either(map(shown, close))}?" if close else ""
        raise BadInput(f"--map: no column with a value is called {shown(unknown[0])}.{hint}")
    for name in sorted(state.missing.keys() - state.filled if not job else ()):
        state.warnings[f"The runs state their own {name}, so yours was not used."] += 1
    audited = audit(runs)
    added = store.add(runs)
    reasons = Counter(reason for run in audited for reason in _reasons(run))
    _warn(state, len(runs))
    if as_json:
        told = {"read": len(runs), "added": added, "set_aside": reasons}
        print(json.dumps(told | {"defaults": state.defaults, "warnings": state.warnings}))
        return
    kinds = words.outcomes(Counter(run.measured.outcome for run in runs))
    known = f"; {len(runs) - added:,} already stored" if added < len(runs) else ""
    say(f"Read {words.counted(len(runs), 'run')} ({kinds}). Added {added:,}{known}.")
    for reason, count in reasons.most_common():
        say(f"  Labels of {words.counted(count, 'run')} are set aside: {reason}")
    if added:
        print("`perfmodel calibrate` adapts the predictions to the stored runs.", file=sys.stderr)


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


def _pairs(mapped: list[str]) -> dict[str, str]:
    pairs = {}
    for pair in mapped:
        column, _, field = map(str.strip, pair.rpartition("="))
        if not column or not field:
            raise BadInput(f"--map {shown(pair)}: write COLUMN=FIELD, like --map bs=micro_batch.")
        pairs[column] = field
    return pairs


def _from_logs(
    logs: list[Path], job_files: list[str], changes: dict[str, object], state: ImportState
) -> list[Run]:
    from perfmodel.readers.frameworks.trainer import is_unpacked
    from perfmodel.readers.read import read
    from perfmodel.runs.logs import read_log
    from perfmodel.spec.resolve import resolve_draft

    draft = read(job_files, changes)
    resolved = resolve_draft(draft)
    questions = [question.text for question in draft.open_questions]
    state.warnings.update([*resolved.warnings, *resolved.unmodelled, *questions])
    runs = []
    for path in logs:
        run, warnings = read_log(path, resolved.job, draft.fields, is_unpacked(draft))
        runs.append(run)
        state.warnings.update(warnings)
        by_the_log = run.job.training.grad_accum != resolved.job.training.grad_accum
        state.defaults.update(
            line for line in resolved.assumptions if not (by_the_log and "grad_accum" in line)
        )
    return runs


def _warn(state: ImportState, runs: int) -> None:
    lines = [text + f" ({count:,} times)" * (count > 1) for text, count in state.warnings.items()]
    if state.defaults:
        defaults = (
            text.rstrip(".") + f" ({words.counted(count, 'run')})" * (count < runs)
            for text, count in state.defaults.items()
        )
        lines.append(f"Not stated, so these defaults were used: {'; '.join(defaults)}.")
    warn(lines)


def _reasons(run: Run) -> list[str]:
    """Each kind of reason once, without the run's own figures."""
    return list(dict.fromkeys(reason.partition(":")[0] for reason in run.set_aside.values()))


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
        ", ".join(_reasons(run)),
    )
