"""A report's charts as SVG, coloured by the page that holds them."""

import math
from collections.abc import Sequence
from datetime import datetime, timezone
from html import escape

from msgspec import Struct

from perfmodel.cli.views.report_view import day, figure_cells, shift_sentence
from perfmodel.predictor.history.report import Row, Shift

_WIDTH, _HEIGHT = 420, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 408, 10, 256
_MARGIN = 0.04  # of an axis, at each end
_MOST_TICKS, _DATE_TICKS = 7, 3
_MANTISSAS = ((1, 1.2, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1, 3), (1,))
_RATIOS = (1.02, 1.05, 1.1, 1.25, 1.5, 2, 3, 5, 10, 100)
_LEAST_RATIO = 1.1
_DAY = 86_400
_CROWDED = 1000  # points, beyond which they are drawn smaller


class _Axis(Struct, frozen=True):
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]

    def at(self, value: float, first: int, last: int) -> float:
        share = _MARGIN + (1 - 2 * _MARGIN) * (value - self.low) / (self.high - self.low)
        return round(first + share * (last - first), 1)


def against_measured(runs: Sequence[Row], name: str, unit: str) -> str:
    """`runs` all have an error in this quantity."""
    pairs = [run.figures(name) for run in runs]
    points = [
        (math.log(predicted), math.log(measured or predicted)) for measured, predicted in pairs
    ]
    room = math.log(_LEAST_RATIO)
    low, high = min(map(min, points)) - room, max(map(max, points)) + room
    x, y = (
        _Axis(f"{t}, {unit}", low, high, _log_ticks(low, high)) for t in ("predicted", "measured")
    )
    return _chart(x, y, runs, name, points, _line("guide", x, y, (low, low), (high, high)))


def over_time(runs: Sequence[Row], name: str, shifts: Sequence[Shift]) -> str:
    """`runs` are all dated too. The shifts are put back into their errors, so that they show."""
    points = [
        (run.date.timestamp(), run.log_error(name) + math.log1p(run.shifted[name]))
        for run in runs
        if run.date
    ]
    moments, errors = zip(*points, strict=True)
    first, last = min(moments) - _DAY, max(moments) + _DAY
    x = _Axis("date", first, last, _date_ticks(min(moments), max(moments)))
    low, high = min(*errors, -math.log(_LEAST_RATIO)), max(*errors, math.log(_LEAST_RATIO))
    y = _Axis("measured over predicted", low, high, _ratio_ticks(low, high))
    lines = _line("guide", x, y, (first, 0), (last, 0))
    for shift in shifts:
        if shift.quantity == name and first <= (since := shift.since.timestamp()) <= last:
            lines += _line("shift", x, y, (since, low), (since, high), shift_sentence(shift))
    return _chart(x, y, runs, name, points, lines)


def _log_ticks(low: float, high: float) -> list[tuple[float, str]]:
    powers = range(math.floor(low / math.log(10)), math.ceil(high / math.log(10)) + 1)
    for mantissas in _MANTISSAS:
        values = [mantissa * 10.0**power for power in powers for mantissa in mantissas]
        ticks = [(math.log(v), f"{v:,g}") for v in values if low <= math.log(v) <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks[:: len(ticks) // (_MOST_TICKS + 1) + 1]


def _date_ticks(first: float, last: float) -> list[tuple[float, str]]:
    moments = (first + (last - first) * (k + 1 / 2) / _DATE_TICKS for k in range(_DATE_TICKS))
    midnights = {moment // _DAY * _DAY for moment in moments}
    return [(at, str(datetime.fromtimestamp(at, timezone.utc).date())) for at in sorted(midnights)]


def _ratio_ticks(low: float, high: float) -> list[tuple[float, str]]:
    """Outwards from 1, as many as have room."""
    ticks = [(0.0, "1×")]
    for ratios in (_RATIOS, [1 / ratio for ratio in _RATIOS]):
        last = 0.0
        for ratio in ratios:
            value = math.log(ratio)
            if low <= value <= high and abs(value - last) > (high - low) / (2 * _MOST_TICKS):
                ticks.append((last := value, f"{round(ratio, 2):g}×"))
    return ticks


def _place(x: _Axis, y: _Axis, point: tuple[float, float]) -> tuple[float, float]:
    return x.at(point[0], _LEFT, _RIGHT), y.at(point[1], _BOTTOM, _TOP)


def _line(
    kind: str, x: _Axis, y: _Axis, a: tuple[float, float], b: tuple[float, float], title: str = ""
) -> str:
    path = "M{} {}L{} {}".format(*_place(x, y, a), *_place(x, y, b))
    return f'<path class="{kind}" d="{path}"><title>{escape(title)}</title></path>'


def _chart(
    x: _Axis,
    y: _Axis,
    runs: Sequence[Row],
    name: str,
    points: Sequence[tuple[float, float]],
    lines: str,
) -> str:
    parts, dots, marks = [], [], []
    for value, label in x.ticks:
        at = x.at(value, _LEFT, _RIGHT)
        parts.append(f'<path class="grid" d="M{at} {_TOP}V{_BOTTOM}"/>')
        parts.append(f'<text x="{at}" y="{_BOTTOM}" dy="1.3em">{label}</text>')
    for value, label in y.ticks:
        at = y.at(value, _BOTTOM, _TOP)
        parts.append(f'<path class="grid" d="M{_LEFT} {at}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT}" y="{at}" dx="-.4em" dy=".35em">{label}</text>')
    for run, point in zip(runs, points, strict=True):
        across, down = _place(x, y, point)
        if run.flags and name == "speed":
            told = escape(f"{run.id} {day(run)} {run.model} {figure_cells(run, name)[2]}")
            triangle = f"M{across} {down}m0-5l5 9h-10z"
            marks.append(f'<path class="slow" d="{triangle}"><title>{told}</title></path>')
        else:
            dots.append(f"M{across} {down}h0")
    size = 2 if len(dots) > _CROWDED else 5
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{y.title} by {x.title}">'
        f'{"".join(parts)}<path class="dots" stroke-width="{size}" d="{"".join(dots)}"/>'
        f"{lines}{''.join(marks)}"
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT}" dy="-.4em">{x.title}</text>'
        f'<text transform="rotate(-90)" x="-{(_TOP + _BOTTOM) / 2}" dy="1em">{y.title}</text></svg>'
    )
