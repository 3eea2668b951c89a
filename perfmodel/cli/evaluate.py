"""`perfmodel evaluate`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.pipes import print_json
from perfmodel.spec.errors import BadInput, either


def command(
    runs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Score the model in use on these runs instead."),
    ] = None,
    hold_outs: Annotated[
        list[str] | None,
        typer.Option("--hold-out", metavar="WHAT", help="config, model or source. Default: each."),
    ] = None,
    sources: options.Sources = None,
    page: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a Markdown page, with its pictures beside it."),
    ] = None,
    seed: options.Seed = 0,
    tune: Annotated[
        int, typer.Option(min=0, metavar="N", help="Try N settings inside every fold.")
    ] = 0,
    json: options.Json = False,
) -> None:
    """Score on held-out public runs, or on a file of your own.

    Example: perfmodel evaluate --runs my-runs.jsonl
    """
    import numpy as np

    from perfmodel.cli.training_data import file_runs, gpu_runs
    from perfmodel.cli.views import scores_view
    from perfmodel.cli.views.terminal import warn
    from perfmodel.collect.replay import replayed
    from perfmodel.predictor.predictor import default_predictor
    from perfmodel.predictor.run_table import tabulate_runs
    from perfmodel.training import tune as tuning
    from perfmodel.training.dataset import data_hash
    from perfmodel.training.evaluation import tables
    from perfmodel.training.evaluation.holdout import cross_validate, predict_rows
    from perfmodel.training.evaluation.scores import score
    from perfmodel.training.hold_outs import HOLD_OUTS
    from perfmodel.training.settings import Settings
    from perfmodel.training.track import track

    if unknown := set(hold_outs or ()) - set(HOLD_OUTS):
        raise BadInput(f"--hold-out is {unknown.pop()!r}: write {either(HOLD_OUTS)}.")
    facts: dict[str, object]
    if runs:
        if hold_outs or sources or tune:
            raise BadInput(
                "--runs scores the model as it is: drop --hold-out, --source and --tune."
            )
        predictor, run_table = default_predictor(), tabulate_runs(file_runs(runs))
        predictions = {"nothing": predict_rows(predictor, run_table, np.arange(len(run_table)))}
        calibration = predictor.calibration
        facts = {"bundle": predictor.bundle.id, "calibration": calibration and calibration.id}
        warn([*predictor.notices, *tables.seen_before(predictor, run_table)])
    else:
        run_table, settings = gpu_runs(sources), Settings(seed=seed)
        predictions = cross_validate(
            run_table,
            settings,
            [name for name in HOLD_OUTS if name in (hold_outs or HOLD_OUTS)],
            partial(tuning.tune, trials=tune) if tune else None,
            lambda done, total: typer.echo(f"\rfold {done} of {total}", err=True, nl=done == total),
            replayed,
        )
        if not predictions:
            raise BadInput("These runs form a single group: name more sources with --source.")
        facts = {"seed": seed, "tune": tune, **tuning.parameters_of(settings)}
    scores = {name: score(run_table, each) for name, each in predictions.items()}
    facts["data_hash"] = data_hash(run_table.runs)
    if json:
        print_json({**facts, "held_out": scores})
    else:
        scores_view.show(scores)
    if page:
        from perfmodel.training.evaluation.page import write_page

        write_page(page, run_table, predictions, scores)
    problem = track("evaluate", facts, tables.metrics(scores))
    warn([problem] if problem else [])
