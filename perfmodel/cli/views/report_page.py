"""A history's report as one HTML page that loads nothing else."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from perfmodel.cli.views import report_view
from perfmodel.cli.views.report_charts import against_measured, over_time
from perfmodel.cli.views.report_view import QUANTITIES
from perfmodel.predictor.history.report import Report, Row
from perfmodel.spec.run import now
from perfmodel.spec.words import printable

_UNITS = {"speed": "seconds a step", "memory": "GiB"}


def page(report: Report, filters: Sequence[str]) -> str:
    template = files(__package__).joinpath("report_page.html").read_text(encoding="utf-8")
    summary = report_view.summary(report) if report.runs else [("Runs", "There are none to show.")]
    if filters:
        summary.insert(0, ("Only", ", ".join(filters)))
    return Template(template).substitute(
        day=now().partition("T")[0],
        summary="\n".join(f"<dt>{label}</dt><dd>{_text(text)}</dd>" for label, text in summary),
        charts="\n".join(_charts(report)),
        rows="\n".join(map(_row, report.runs)),
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _charts(report: Report) -> Iterator[str]:
    for name, noun in QUANTITIES.items():
        runs = [run for run in report.runs if name in run.errors]
        if runs:
            legend = "Runs on the dashed line were predicted exactly."
            if name == "speed" and any(run.flags for run in runs):
                legend += " Triangles are slow runs."
            chart = against_measured(runs, name, _UNITS[name])
            yield _figure(f"Predicted against measured {noun}", chart, legend)
        if dated := [run for run in runs if run.date]:
            legend = "Above the dashed line, runs took more than predicted."
            if any(run.shifted[name] for run in dated):
                legend += " Here predictions leave out the shifts, whose dates are upright lines."
            chart = over_time(dated, name, report.shifts)
            yield _figure(f"Error in {noun} over time", chart, legend)


def _figure(title: str, chart: str, legend: str) -> str:
    return f"<figure><h2>{title}</h2>{chart}<figcaption>{legend}</figcaption></figure>"


def _row(run: Row) -> str:
    """A cell is sorted by its `data-key`, where it has one."""
    cells = [f"<td>{_text(text)}</td>" for text in (run.id, report_view.note(run))]
    for name in QUANTITIES:
        keys = *run.figures(name), run.errors.get(name)
        pairs = zip(keys, report_view.figure_cells(run, name), strict=True)
        cells += [
            f'<td data-key="{key:.5g}">{text}</td>' if text else "<td></td>" for key, text in pairs
        ]
    facts = report_view.day(run), run.model, report_view.hardware(run), run.framework, run.settings
    cells += [f"<td>{_text(text)}</td>" for text in facts]
    opening = '<tr class="flagged">' if run.flags or run.wrong_verdict else "<tr>"
    return f"{opening}{''.join(cells)}</tr>"
