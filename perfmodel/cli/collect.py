"""`perfmodel collect`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.job_arguments import overrides
from perfmodel.spec.errors import BadInput, shown

_GOALS = ("accuracy", "fastest")
_MOST_RUNS = 10_000
_ORDERS = "perfmodel-jobs.jsonl"


def _text(flag: str, metavar: str, help: str) -> typer.models.OptionInfo:
    info: typer.models.OptionInfo = typer.Option(flag, metavar=metavar, help=help)
    return info


def command(
    files: options.Files = None,
    budget: Annotated[int, _text("--budget", "N", "How many runs to measure.")] = 20,
    goal: Annotated[
        str, _text("--goal", "GOAL", "accuracy: cut the error. fastest: find FILE's best layout.")
    ] = "accuracy",
    max_minutes: Annotated[
        float | None, _text("--max-minutes", "M", "Stop after this long, budget or not.")
    ] = None,
    script: Annotated[
        str | None,
        _text("--command", "TEXT", 'Measure your own stack: "axolotl train {config}".'),
    ] = None,
    replay: Annotated[
        Path | None, _text("--replay", "RUNS", "Treat a file of runs as the cluster.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only write the chosen jobs, to run elsewhere.")
    ] = False,
    out: Annotated[
        Path | None, _text("--out", "FILE", f"Where --dry-run writes. Default: {_ORDERS}.")
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs to Slurm.")] = False,
    partition: Annotated[str | None, _text("--partition", "NAME", "Slurm's partition.")] = None,
    account: Annotated[str | None, _text("--account", "NAME", "Slurm's account.")] = None,
    in_flight: Annotated[
        int | None, _text("--in-flight", "N", "Slurm runs at once. Default: 4.")
    ] = None,
    sbatch: Annotated[
        list[str] | None, _text("--sbatch", "OPTION=VALUE", "Any option of sbatch: qos=debug.")
    ] = None,
    setup: Annotated[
        list[str] | None, _text("--setup", "LINE", "A shell line that a Slurm job runs first.")
    ] = None,
    python: Annotated[
        str | None, _text("--python", "PATH", "The Python that has torch. Default: this one.")
    ] = None,
    gpu: options.Gpu = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
    seed: Annotated[int, _text("--seed", "N", "Another seed gives other choices.")] = 0,
    json: options.Json = False,
) -> None:
    """Measure the short runs that teach most, and recalibrate.

    The runs are variations of FILE's job, or without one, of common jobs that suit this machine.
    Each is stored as it ends. If it is interrupted, the same command goes on.

    In --command, {config} is a copy of FILE with a variation written in, which saves, resumes and
    reports nothing. A job field such as {micro_batch} is filled in too.

    Example: perfmodel collect my.yaml --budget 5 --command "axolotl train {config}"
    """
    from perfmodel.cli import collect_run
    from perfmodel.cli.collect_setup import Request, Slurm

    files, goal = list(files or ()), goal.strip().lower()
    if dry_run and out is None and files and files[-1].lower().endswith(".jsonl"):
        out = Path(files.pop())  # `--dry-run jobs.jsonl`
    _check_limits(goal, budget, max_minutes, seed)
    of_slurm = (partition, account, in_flight, sbatch or None, setup or None)
    slurm = slurm or any(value is not None for value in of_slurm)
    _check_one({"--replay": replay, "--slurm": slurm})
    _check_one({"--command": script is not None, "--replay": replay, "--dry-run": dry_run})
    _check_one(
        {"--command": script is not None and not slurm, "--replay": replay, "--python": python}
    )
    if out and not dry_run:
        raise BadInput("--out names the file of --dry-run. Add --dry-run, or leave --out out.")
    request = Request(
        files=files,
        changes=overrides(gpu, gpus, nodes, model, settings),
        goal=goal,
        budget=budget,
        seconds=60 * max_minutes if max_minutes else math.inf,
        seed=seed,
        script=script,
        python=python,
        slurm=Slurm(partition, account, in_flight, sbatch or [], setup or []) if slurm else None,
        json=json,
    )
    if replay:
        collect_run.replay(request, replay)
    elif dry_run:
        collect_run.write_jobs(request, out or Path(_ORDERS))
    else:
        collect_run.measure(request)


def _check_limits(goal: str, budget: int, max_minutes: float | None, seed: int) -> None:
    if goal not in _GOALS:
        raise BadInput(f"--goal is {shown(goal)}. Use accuracy or fastest.")
    if not 1 <= budget <= _MOST_RUNS:
        raise BadInput(f"--budget is {shown(budget)}. Give from 1 to {_MOST_RUNS:,} runs.")
    if max_minutes is not None and not max_minutes > 0:
        raise BadInput(f"--max-minutes is {max_minutes:g}. Give a time above 0.")
    if seed < 0:
        raise BadInput(f"--seed is {shown(seed)}. Give 0 or more.")


def _check_one(flags: Mapping[str, object]) -> None:
    given = [flag for flag, value in flags.items() if value]
    if len(given) > 1:
        raise BadInput(f"{given[0]} and {given[1]} don't go together. Give one of them.")
