"""`perfmodel calibrate`."""

import math
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.dates import date_given
from perfmodel.cli.pipes import print_json
from perfmodel.cli.views.terminal import say, table, warn
from perfmodel.spec.errors import BadInput
from perfmodel.spec.run import Run, date_of
from perfmodel.spec.words import counted

if TYPE_CHECKING:
    from perfmodel.predictor.calibration.fit import Change, Report


def command(
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write it here, to share by PERFMODEL_CALIBRATION."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="Use only runs from this date on, such as 2026-11-01."),
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Go back to the calibration before this one.")
    ] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Use no calibration.")] = False,
    json: options.Json = False,
) -> None:
    """Adapt the model to your stored runs. Later predictions use the result.

    Each GPU, cluster and framework is calibrated apart, and only where that lowers the error on
    runs that were left out of the fit. A cluster without runs uses those that name no cluster.

    Example: perfmodel calibrate --export team.json
    """
    from perfmodel.predictor.calibration import calibration_file

    if undo + reset + bool(export) > 1:
        raise BadInput("Give only one of --export, --undo and --reset.")
    if since is not None and (undo or reset):
        raise BadInput("--since chooses the runs to calibrate on: drop --undo and --reset.")
    start = date_given("--since", since)
    if undo or reset:
        changed = calibration_file.undo() if undo else calibration_file.remove()
        in_use = calibration_file.own_path().is_file()
        if json:
            print_json({"changed": changed, "calibrated": in_use})
        elif not changed:
            say("There is no calibration of yours to take back.")
        else:
            say(f"Predictions now use {'the earlier' if in_use else 'no'} calibration.")
        return
    reports = recalibrate(export, start)
    if json:
        print_json({"installed": _any_kept(reports), "scopes": reports})
    else:
        show_reports(reports)
    if os.environ.get(calibration_file.SHARED):
        warn([f"{calibration_file.SHARED} is set, so predictions use that file, not yours."])


def recalibrate(export: Path | None = None, since: datetime | None = None) -> list["Report"]:
    """Fit a calibration to the store, and install it if any part of it helps."""
    from perfmodel.predictor.calibration import calibration_file
    from perfmodel.predictor.calibration.fit import by_scope, calibrate
    from perfmodel.predictor.predictor import default_bundle
    from perfmodel.runs import store
    from perfmodel.spec.home import write_whole
    from perfmodel.training.audit import audit
    from perfmodel.training.track import track_calibration

    stored = audit(_from(since, store.load()))
    runs = [run for members in by_scope(stored).values() for run in members]
    if not runs:
        raise BadInput(
            "There are no runs to calibrate on. Measure some with `perfmodel collect`, or bring "
            "yours with `perfmodel runs import FILE`."
        )
    bundle = default_bundle()
    calibration, reports = calibrate(bundle, stored)
    content = calibration_file.encode(calibration, bundle, runs)
    if calibration.locals:
        calibration_file.install(content)
    elif calibration_file.remove():
        warn(["Your earlier calibration is no longer used. `calibrate --undo` brings it back."])
    if export:
        try:
            write_whole(export, content)
        except OSError as error:
            raise BadInput(f"--export {export}: {error.strerror}. Choose another path.") from None
    facts = {"bundle": bundle.id, "calibration": calibration.id, "since": since}
    problem = track_calibration(facts, reports, content)
    warn([problem] if problem else [])
    return reports


def show_reports(reports: Sequence["Report"]) -> None:
    for report in reports:
        runs = counted(report.runs, "run")
        if report.runs < report.runs_given:
            runs = f"{report.runs:,} of {report.runs_given:,} runs were used (no failed run)"
        say(f"{report.name}: {runs}")
        changes = {"speed error": report.speed, "memory error": report.memory}
        if report.edge and (report.edge.before or report.edge.after):
            changes["wrong verdicts"] = report.edge
        if rows := [(name, *_cells(change)) for name, change in changes.items() if change]:
            say(table(("", "before", "after", ""), rows, right=(1, 2)))
        for what, change in (("Steps take", report.speed), ("Memory is", report.memory)):
            for drift in change.drifts if change else ():
                size = (
                    f"{abs(math.expm1(drift.change)):.0%} {'more' if drift.change > 0 else 'less'}"
                )
                say(f"{what} {size} since {drift.since:%Y-%m-%d}. Answers follow the later runs.")
        if report.settled:
            say(f"The runs show that {'; '.join(report.settled.values())}.")
    say("Errors are medians, of jobs that were left out of the fit in turn.")
    if _any_kept(reports):
        say("Calibration installed. `perfmodel calibrate --undo` takes it back.")
    else:
        say("Nothing was installed: these runs do not improve the predictions.")


def _from(since: datetime | None, runs: list[Run]) -> list[Run]:
    if since is None:
        return runs
    dates = [date_of(run) for run in runs]
    if undated := dates.count(None):
        warn([f"--since leaves out {counted(undated, 'run')} with no `date` in ISO 8601."])
    recent = [run for run, date in zip(runs, dates, strict=True) if date and date >= since]
    if runs and not recent:
        raise BadInput(f"--since: no run is dated {since:%Y-%m-%d} or later. Give an earlier date.")
    return recent


def _cells(change: "Change") -> tuple[str, str, str]:
    if change.runs == 1 or not change.tested:
        what = "run" if change.runs == 1 else "job"
        return f"{change.before:.1%}", "", f"one {what} is too few to test the result"
    note = "with LightGBM trees" if change.trees else ""
    if change.after > change.before:
        note = "too few runs to tell" if change.kept else "worse, so not used"
    return f"{change.before:.1%}", f"{change.after:.1%}", note


def _any_kept(reports: Sequence["Report"]) -> bool:
    return any(report.kept for report in reports)
