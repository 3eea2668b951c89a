"""`perfmodel runs report`."""

import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perfmodel.cli import options
from perfmodel.cli.dates import date_given
from perfmodel.cli.pipes import print_json
from perfmodel.cli.views.terminal import say, warn
from perfmodel.spec.errors import BadInput, either, nearest, shown
from perfmodel.spec.home import write_whole
from perfmodel.spec.words import counted

if TYPE_CHECKING:
    from perfmodel.predictor.history.report import Report, Row

# A date without a time stands for the whole of its last unit.
_UNITS = {"years": r"\d{4}", "months": r"\d{4}-\d\d", "days": r"[\d-]+"}
_NAMES_TOLD = 8


def _only(metavar: str, text: str) -> object:
    return typer.Option(metavar=metavar, help=f"Show only runs {text}.")


def command(
    since: Annotated[str | None, _only("DATE", "from this date on, such as 2026-11-01")] = None,
    until: Annotated[str | None, _only("DATE", "up to and including this date")] = None,
    cluster: Annotated[str | None, _only("NAME", "of this cluster")] = None,
    model: Annotated[str | None, _only("NAME", "of this model; part of its name will do")] = None,
    gpu: Annotated[str | None, _only("NAME", "on this kind of GPU")] = None,
    top: Annotated[
        int, typer.Option(min=0, metavar="N", help="Runs to list in the terminal; 0 lists all.")
    ] = 30,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one page with charts and every run.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show each run beside the prediction made without it, worst first.

    Runs far slower than they should be are flagged, and so are dates from which all runs changed.
    Predictions learn from the whole store, whichever runs are shown.

    Example: perfmodel runs report --since 2026-11-01 --html report.html
    """
    from perfmodel.cli.views import report_page, report_view
    from perfmodel.predictor.history.report import report_of
    from perfmodel.predictor.predictor import default_bundle
    from perfmodel.runs import store
    from perfmodel.training.audit import audit

    start, end = date_given("--since", since), _end(until)
    if start and end and start > end:
        raise BadInput(f"--since {since} is later than --until {until}. Swap them.")
    if html and html.resolve() == store.location().resolve():
        raise BadInput(f"--html {html}: this is the store itself. Name another file.")
    if not (runs := store.load()):
        say("No runs are stored. `runs import`, `run` and `collect` add some.", err=True)
    names = {"cluster": cluster, "model": model, "gpu": gpu}
    report = _chosen(report_of(default_bundle(), audit(runs)), start, end, names)
    if runs and not report.runs:
        say(f"The filters leave none of {counted(len(runs), 'stored run')}.", err=True)
    if html:
        filters = {"since": since, "until": until, **names}
        page = report_page.page(report, [f"{k} {v}" for k, v in filters.items() if v is not None])
        try:
            write_whole(html, page.encode(errors="replace"))
        except OSError as error:
            raise BadInput(f"--html {html}: {error.strerror}. Choose another path.") from None
    if as_json:
        print_json(report)
    elif report.runs:
        report_view.show(report, top)
    if html:
        say(f"Wrote {html}.", err=True)


def _end(until: str | None) -> datetime | None:
    from dateutil.relativedelta import relativedelta

    end = date_given("--until", until)
    for unit, pattern in _UNITS.items():
        if end and end.year < datetime.max.year and re.fullmatch(pattern, str(until).strip()):
            last: datetime = end + relativedelta(**{unit: 1}, microseconds=-1)
            return last
    return end


def _chosen(
    report: "Report", start: datetime | None, end: datetime | None, names: dict[str, str | None]
) -> "Report":
    def is_within(date: datetime | None) -> bool:
        return date is not None and (start or date) <= date <= (end or date)

    rows = report.runs
    for field, name in names.items():
        if name is not None and report.runs:
            meant = _meant(field, name, report.runs)
            rows = [row for row in rows if getattr(row, field) in meant]
    if start or end:
        if undated := sum(row.date is None for row in rows):
            flag = "--since" if start else "--until"
            warn([f"{flag} leaves out {counted(undated, 'run')} with no `date` in ISO 8601."])
        rows = [row for row in rows if is_within(row.date)]
    shifts = [s for s in report.shifts if is_within(s.since) and any(map(s.reaches, rows))]
    return type(report)(rows, shifts)


def _meant(field: str, name: str, rows: list["Row"]) -> list[str]:
    """The stored names that are this one, or else hold it. A Hub id's owner may be left out."""
    stored = sorted({getattr(row, field) for row in rows} - {None})
    wanted = name.lower().rpartition("/")[2] if field == "model" else name.lower()
    same = [each for each in stored if wanted in (each.lower(), each.lower().rpartition("/")[2])]
    if field == "cluster":  # `a1` is no part of `a10`
        meant = same
    else:
        meant = same or [each for each in stored if wanted in each.lower()]
    if not meant:
        close = nearest(name, stored) or stored[:_NAMES_TOLD]
        hint = f"Try {either(map(shown, close))}." if close else "No run names one."
        warn([f"--{field}: no stored run has {shown(name)}. {hint}"])
    return meant
