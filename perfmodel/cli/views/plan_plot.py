"""A plan as a picture: speed against memory, or time against cost when it compares hardware."""

import io
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from perfmodel.cli.views import plan_words
from perfmodel.planning.plan import PRICED_TOKENS
from perfmodel.planning.ranking import speed
from perfmodel.spec import words
from perfmodel.spec.answer import Answer, Range
from perfmodel.spec.fields import value_of
from perfmodel.spec.plan import Candidate, Choice, Plan

# Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = {"fits": "#009E73", "tight": "#E69F00", "oom": "#D55E00"}
_FRONTIER, _PALE = "#0072B2", "#0072B24D"
_MARKERS = {"fits": "o", "tight": "^", "oom": "x"}
_RING = {"facecolors": "none", "edgecolors": "black", "zorder": 4}
_FURTHEST = 2.0  # times the capacity: layouts beyond this would squeeze the rest
_MOST_NAMES = 24  # with more points, only those on the frontier are named
_NAME = {
    "textcoords": "offset points",
    "fontsize": 7,
    "arrowprops": {"arrowstyle": "-", "color": "grey", "lw": 0.6},
}
_HOUR_S = 3_600

_Item = TypeVar("_Item", bound=Answer)
_Point = tuple[Range, Range]


def draw(plan: Plan, tried: Sequence[Sequence[Answer]], suffix: str) -> bytes:
    """`tried` holds the answers for each of the plan's choices of hardware."""
    figure = Figure(figsize=(9, 5.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    best = [choice.best for choice in plan.hardware if choice.best]
    if plan.largest:
        title = _sizes(axes, plan.candidates, plan.largest)
    elif best and len(plan.hardware) > 1:
        priced = [each for each in best if each.cost]
        title = f", global batch {plan.global_batch:,}: the fastest layout on each choice of "
        title += _time_against_cost(axes, priced) if len(priced) > 1 else _times(axes, best)
    else:
        choice, answers = min(zip(plan.hardware, tried, strict=True), key=lambda p: _least(p[1]))
        title = _speed_against_memory(axes, choice, answers)
    if first := next((answer for answers in tried for answer in answers), None):
        title = f"{words.model_name(first.job)}{title}"
    wrapped = [part for line in title.split("\n") for part in textwrap.wrap(line, 95)]
    axes.set_title(words.plottable("\n".join(wrapped)), loc="left", fontsize=10)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=7, frameon=False, fontsize=9)
    content = io.BytesIO()
    figure.savefig(content, format=suffix)
    return content.getvalue()


def _speed_against_memory(axes: Any, choice: Choice, answers: Sequence[Answer]) -> str:
    def point(answer: Answer) -> _Point:
        return answer.memory.allocated_gib, words.speed_of(answer)

    if not answers:
        return "No layout was found"
    furthest = max(_FURTHEST, 1.2 * _least(answers))
    for verdict, marker in _MARKERS.items():
        kept = [point(a) for a in answers if a.verdict == verdict and _fullness(a) <= furthest]
        style = {"marker": marker, "color": _COLOURS[verdict], "s": 22, "alpha": 0.6}
        _scatter(axes, kept, label=words.outcome(verdict), **style)
    fitting = [answer for answer in answers if answer.verdict == "fits"]
    frontier = _frontier(fitting, lambda a: (_fullness(a), -words.speed_of(a).value))
    _bars(axes, list(map(point, frontier)))
    if choice.current and _fullness(choice.current) <= furthest:
        _scatter(axes, [point(choice.current)], marker="s", s=120, label="now", **_RING)
    axes.axvline(answers[0].memory.capacity_gib, color="black", ls="--", lw=1, label="GPU memory")
    title = f" on {words.hardware(answers[0].job)}, global batch "
    title += f"{answers[0].job.training.global_batch:,}"
    if best := choice.best:
        _scatter(axes, [point(best)], marker="*", s=260, label="fastest", **_RING)
        title += f"\nFastest: {', '.join([*plan_words.layout(best), *plan_words.savings(best)])}"
    axes.set(xlim=(0, None), xlabel="predicted peak allocated on the fullest GPU, GiB")
    axes.set(ylim=(0, None), ylabel=f"predicted {words.rate_unit(answers[0])}")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return title


def _time_against_cost(axes: Any, priced: Sequence[Candidate]) -> str:
    def point(each: Candidate) -> _Point:
        if each.duration and each.duration.cost:
            return each.duration.hours, each.duration.cost
        hours = _hours(each)
        rate = (each.cost or 0) / hours.value
        return hours, Range(hours.value * rate, hours.low * rate, hours.high * rate)

    frontier = _frontier(priced, lambda each: (point(each)[0].value, point(each)[1].value))
    others = [point(each) for each in priced if each not in frontier]
    _scatter(axes, others, color="grey", s=22, label="slower and dearer than another")
    _bars(axes, list(map(point, frontier)))
    _scatter(axes, [point(frontier[0])], marker="*", s=260, label="fastest", **_RING)
    _scatter(axes, [point(frontier[-1])], marker="D", s=130, label="cheapest", **_RING)
    for each in priced if len(priced) <= _MOST_NAMES else frontier:
        # There are no points below and left of the frontier.
        offset, side = ((-14, -16), "right") if each in frontier else ((12, 4), "left")
        name, place = words.plottable(words.hardware(each.job)), [r.value for r in point(each)]
        axes.annotate(name, place, offset, ha=side, **_NAME)
    axes.set(xscale="log", xlabel=f"predicted hours{_amount(priced[0])}")
    axes.set(yscale="log", ylabel=f"predicted cost{_amount(priced[0])}")
    axes.margins(0.12)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
    return "hardware that has a price"


def _times(axes: Any, best: Sequence[Candidate]) -> str:
    """Without prices there is only the time to compare."""
    ordered = sorted(best, key=speed)
    hours, rows = list(map(_hours, ordered)), range(len(ordered))
    style = {"color": _FRONTIER, "ecolor": _PALE, "fmt": "o", "label": "with 90% intervals"}
    axes.errorbar([each.value for each in hours], rows, xerr=_spread(hours), **style)
    axes.set_yticks(rows, [words.plottable(words.hardware(each.job)) for each in ordered], size=8)
    axes.set(xlim=(0, None), xlabel=f"predicted hours{_amount(best[0])}")
    return "hardware. --price adds the cost"


def _hours(answer: Answer) -> Range:
    rate, hours = words.speed_of(answer), PRICED_TOKENS / _HOUR_S
    usual = Range(hours / rate.value, hours / rate.high, hours / rate.low)
    return answer.duration.hours if answer.duration else usual


def _amount(answer: Answer) -> str:
    return "" if answer.duration else f" for a billion {words.rate_unit(answer).removesuffix('/s')}"


def _sizes(axes: Any, candidates: Sequence[Candidate], name: str) -> str:
    sizes = [value_of(each.job, name) * (each.verdict == "fits") for each in candidates]
    pairs = zip(candidates, plan_words.steps(candidates, name), strict=True)
    labels = [words.plottable(f"{words.hardware(each.job)}: {step}") for each, step in pairs]
    bars = axes.barh(range(len(sizes)), sizes, tick_label=labels, color=_COLOURS["fits"])
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    return f": the largest {name.rpartition('.')[2]} that fits"


def _frontier(items: Sequence[_Item], costs: Callable[[_Item], tuple[float, float]]) -> list[_Item]:
    """Those that no other beats in both costs, by the first."""
    found: list[_Item] = []
    for item in sorted(items, key=costs):
        if not found or costs(item)[1] < costs(found[-1])[1]:
            found.append(item)
    return found


def _bars(axes: Any, points: Sequence[_Point]) -> None:
    if points:
        across, up = zip(*points, strict=True)
        places = ([each.value for each in side] for side in (across, up))
        style = {"color": _FRONTIER, "ecolor": _PALE, "marker": "o", "ms": 5, "zorder": 3}
        label = "frontier, with 90% intervals"
        axes.errorbar(*places, _spread(up), _spread(across), label=label, **style)


def _spread(ranges: Sequence[Range]) -> list[list[float]]:
    return [[r.value - r.low for r in ranges], [r.high - r.value for r in ranges]]


def _scatter(axes: Any, points: Sequence[_Point], **style: object) -> None:
    if points:
        axes.scatter([x.value for x, _ in points], [y.value for _, y in points], **style)


def _least(answers: Sequence[Answer]) -> float:
    return min(map(_fullness, answers), default=float("inf"))


def _fullness(answer: Answer) -> float:
    return answer.memory.allocated_gib.value / answer.memory.capacity_gib
