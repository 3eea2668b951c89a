"""`perfmodel train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.pipes import print_json
from perfmodel.spec.errors import BadInput

if TYPE_CHECKING:
    from perfmodel.predictor.run_table import RunTable
    from perfmodel.training.settings import Settings


def command(
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where to write it. Default: over the shipped bundle."),
    ] = None,
    seed: options.Seed = 0,
    tune: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="First try N settings. Run it again to resume."),
    ] = 0,
    runs: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Train on these runs too.")
    ] = None,
    sources: options.Sources = None,
    json: options.Json = False,
) -> None:
    """Fit a bundle to the public runs. The same runs and seed give the same bundle.

    To use one that was written with --out, name its folder in PERFMODEL_BUNDLE.

    Example: perfmodel train --tune 30 --out my-bundle
    """
    from perfmodel.cli.training_data import gpu_runs
    from perfmodel.cli.views.terminal import warn
    from perfmodel.predictor import bundle as bundles
    from perfmodel.training.fit import fit_and_score
    from perfmodel.training.provenance import about
    from perfmodel.training.settings import Settings
    from perfmodel.training.track import track
    from perfmodel.training.tune import parameters_of

    folder = out or _shipped(partial=bool(runs or sources))
    run_table = gpu_runs(sources, runs)
    settings = _tuned(run_table, Settings(seed=seed), tune) if tune else Settings(seed=seed)
    bundle, errors = fit_and_score(run_table, settings)
    bundle.about = about(run_table, settings)
    try:
        bundles.save(bundle, folder)
    except OSError as error:
        raise BadInput(f"{folder}: {error.strerror}. Choose another folder with --out.") from None
    facts = {"bundle": bundle.id, "data_hash": bundle.about["data_hash"], "seed": seed}
    with bundles.copy_of(bundle) as files:
        problem = track("train", facts | parameters_of(settings), errors, files)
    warn([problem] if problem else [])
    if json:
        print_json(facts | {"folder": str(folder), "runs": bundle.about["runs"]})
    else:
        typer.echo(f"Wrote bundle {bundle.id} to {folder}. `perfmodel evaluate` scores the method.")


def _shipped(partial: bool) -> Path:
    """The shipped bundle is replaced only by one that saw the same sources."""
    from perfmodel.predictor.bundle import shipped_folder
    from perfmodel.runs.sources import how_to_get
    from perfmodel.training.dataset import missing_sources

    if partial:
        raise BadInput("With --runs or --source, say where the bundle goes: --out FOLDER.")
    if missing := missing_sources():
        raise BadInput(
            f"The shipped bundle needs sources that are not here. {how_to_get(missing)} "
            "Or train on what is here, with --out FOLDER."
        )
    return shipped_folder()


def _tuned(run_table: "RunTable", settings: "Settings", trials: int) -> "Settings":
    from perfmodel.spec.home import home
    from perfmodel.training.dataset import data_hash
    from perfmodel.training.track import track
    from perfmodel.training.tune import parameters_of, tune

    facts = {"data_hash": data_hash(run_table.runs), "seed": settings.seed}

    def on_trial(number: int, tried: "Settings", errors: dict[str, float]) -> None:
        scores = ", ".join(f"{name} {error:.2%}" for name, error in errors.items())
        typer.echo(f"trial {number + 1}: {scores}", err=True)
        metrics = {f"{name} error on held-out runs": error for name, error in errors.items()}
        track("tune", facts | {"trial": number} | parameters_of(tried), metrics)

    return tune(run_table, settings, trials, home() / "tuning.db", on_trial)
