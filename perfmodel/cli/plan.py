"""`perfmodel plan`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from perfmodel.cli.job_arguments import need_a_job, overrides
from perfmodel.cli.pipes import Progress, print_json
from perfmodel.spec.errors import BadInput

if TYPE_CHECKING:
    from perfmodel.cli import options


def command(
    files: options.Files = None,
    gpu: options.GpuKinds = None,
    gpus: options.GpuCounts = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
    fix: options.Fix = None,
    max: options.Max = None,
    dataset: options.Dataset = None,
    tokens: options.Tokens = None,
    price: options.Price = None,
    top: options.Top = 10,
    tight: options.Tight = False,
    write: options.Write = None,
    write_config: options.WriteConfig = None,
    plot: options.Plot = None,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> None:
    """Find the fastest layout, the cheapest card or the largest size.

    It searches micro-batch, accumulation, recomputation, ZeRO and every parallelism that the
    job's framework can run, at the same global batch.

    Example: perfmodel plan config.yaml --gpu A100-80GB,H100 --gpus 4,8,16 --tokens 1e9 --price 2.5
    """
    from perfmodel.api import planner, read_for_plan
    from perfmodel.cli import plan_files
    from perfmodel.cli.views import plan_view
    from perfmodel.cli.views.terminal import say, warn
    from perfmodel.planning.plan_request import Request

    changes = overrides(None, None, nodes, model, settings)
    files = need_a_job(files, changes)
    if any(file.lower().endswith((".jsonl", ".ndjson")) for file in files):
        raise BadInput("A .jsonl file holds many jobs, and plan takes one. Give a job file.")
    job_file = None if write is None else plan_files.job_path(write, files)
    if write_config is not None:
        from perfmodel.cli.plan_config import ConfigCopy

        copy = ConfigCopy(write_config, files, changes)
        if job_file and job_file.resolve() == copy.path.resolve():
            raise BadInput("--write and --write-config name one file. Give each its own.")
    picture = None if plot is None else plan_files.picture_path(plot, files)

    request = Request(
        gpu=gpu or None, gpus=gpus or None, tokens=tokens, price=price or None, fix=fix, largest=max
    )
    search = planner(files, changes, request, dataset, Progress())
    plan = search.plan(top or None, tight)
    if json:
        print_json(plan)
    else:
        plan_view.show(plan, verbose)
    usable = ("fits", "tight") if tight else ("fits",)
    winner = next((each for each in plan.candidates if each.verdict in usable), None)
    if write_config is not None and winner:
        paths, left = copy.write(winner, partial(read_for_plan, request=request, dataset=dataset))
        say(f"Saved your file with the changes as {' and '.join(map(str, paths))}.", err=True)
        warn([f"Your file has no key for {name}, so the copy lacks it." for name in left])
    elif write_config is not None:
        warn([f"No layout fits, so {copy.path} was not written."])
    if job_file and winner:
        plan_files.write_job(job_file, winner.job)
        say(f"Saved the first layout as {job_file}.", err=True)
    elif job_file:
        warn([f"No layout fits, so {job_file} was not written."])
    if picture:
        from perfmodel.cli.views.plan_plot import draw

        answers = [[variant.answer for variant in each.variants] for each in search.searches]
        plan_files.write_bytes("--plot", picture, draw(plan, answers, picture.suffix[1:].lower()))
        say(f"Saved the plot as {picture}.", err=True)
