"""A plan as text for a terminal."""

from collections.abc import Callable, Sequence

from perfmodel.cli.views import answer_view, plan_words
from perfmodel.cli.views.terminal import Block, listed, row, say, table, warn
from perfmodel.planning.ranking import speed
from perfmodel.spec import words
from perfmodel.spec.answer import Answer
from perfmodel.spec.edits import edits
from perfmodel.spec.fields import value_of
from perfmodel.spec.plan import Candidate, Choice, Plan
from perfmodel.spec.words import figure

_WORDS = ("hardware", "recompute", "with", "")  # the columns that hold no figures
_DAY_H = 24
_CONTEXT = (
    "These lengths are what memory allows. The model may be made for less: see "
    "max_position_embeddings in its config.json."
)


def show(plan: Plan, verbose: bool) -> None:
    blocks = _largest(plan, plan.largest) if plan.largest else _layouts(plan)
    if shown := plan.candidates[:1] or [each.closest for each in plan.hardware if each.closest][:1]:
        blocks += ["", *answer_view.notes(shown[0], verbose)]
    say(*blocks)
    warn(plan.warnings)


def _layouts(plan: Plan) -> list[Block]:
    blocks = [_headline(plan), ""]
    if len(plan.hardware) > 1:
        blocks += [*_comparison(plan), ""]
    elif plan.candidates:
        numbers = [str(number) for number in range(1, len(plan.candidates) + 1)]
        blocks += [_table({"#": numbers} | _columns(plan.candidates)), ""]
    return blocks + (_winners(plan) if plan.fewest_gpus else _nothing_fits(plan))


def _largest(plan: Plan, name: str) -> list[Block]:
    """A row for the job as it stands and for each further saving, then the keys of both ends."""
    found, several, bare = plan.candidates, len(plan.hardware) > 1, name.rpartition(".")[2]
    fitting = [each for each in found if each.verdict == "fits"]
    if not found:
        return [answer_view.headline("nothing fits", "red", "the layout cannot run on these GPUs")]

    def size(candidate: Candidate) -> int:
        return int(value_of(candidate.job, name))

    word, colour = ("largest", "green") if fitting else ("nothing fits", "red")
    where = "" if several else f" on {words.hardware(found[0].job)}"
    columns = {"hardware": [words.hardware(each.job) for each in found]} if several else {}
    columns[bare] = [f"{size(each):,}" if each in fitting else "none" for each in found]
    if len({plan.global_batch, *(each.job.training.global_batch for each in fitting)}) > 1:
        columns["global batch"] = [f"{each.job.training.global_batch:,}" for each in found]
    columns |= _results(found) | {"with": plan_words.steps(found, name)}
    text = f"{bare} of {words.model_name(found[0].job)}{where}"
    blocks: list[Block] = [answer_view.headline(word, colour, text), "", _table(columns), ""]
    plain = [each for each in fitting if not plan_words.savings(each, name)]
    own, most = (max(group, key=size, default=None) for group in (plain, fitting))
    if own is None:
        least = found[0]
        text = f"It fits at no {bare}. At {size(least):,} it takes {words.fullness(least)}"
        blocks.append(row("As it is", f"{text} ({words.risk(least)})."))
    else:
        blocks += _with_changes("As it is", own, several, f"{bare} {size(own):,}")
    if most is None:
        return [*blocks, row("", "No saving is enough. Without --max, plan tries other layouts.")]
    if most is not own:
        blocks += _with_changes("At most", most, several, f"{bare} {size(most):,}")
    if bare == "seq_len" and not most.job.model.positions:
        blocks.append(row("Context", _CONTEXT))
    return blocks


def _layout(answer: Answer) -> str:
    return listed(plan_words.layout(answer))


def _headline(plan: Plan) -> Block:
    fitting, tried = (sum(getattr(each, n) for each in plan.hardware) for n in ("fitting", "tried"))
    word, colour = ("plan", "green") if fitting else ("nothing fits", "red")
    answers = [each.best or each.closest or each.current for each in plan.hardware]
    job = next((answer.job for answer in answers if answer), None)
    text = words.model_name(job) if job else "the job"
    if len(plan.hardware) == 1:
        text += f" on {words.gpus(plan.hardware[0].gpus, plan.hardware[0].gpu)}"
    text += f" at global batch {plan.global_batch:,} ({fitting:,} of {tried:,} layouts tried fit)"
    return answer_view.headline(word, colour, text)


def _comparison(plan: Plan) -> list[Block]:
    """The fastest layout on each choice of hardware, then the choices on which none fits."""
    names = [words.gpus(choice.gpus, choice.gpu) for choice in plan.hardware]
    widths, blocks = [max(map(len, ["hardware", *names]))], []
    if best := [choice.best for choice in plan.hardware if choice.best]:
        hardware = [words.hardware(each.job) for each in best]
        winners = {"fastest": max(best, key=speed), "cheapest": plan.cheapest}
        marks = [", ".join(word for word, won in winners.items() if won == each) for each in best]
        columns = {"hardware": hardware, "": marks} | _columns(best)
        blocks.append(_table(columns, widths))
    pairs = zip(names, plan.hardware, strict=True)
    if misses := [(name, _miss(choice)) for name, choice in pairs if not choice.best]:
        blocks.append(table(None, misses, least_widths=widths))
    return blocks


def _miss(choice: Choice) -> str:
    if choice.closest is None:
        return "no layout divides the global batch"
    if choice.tight:
        text = f"tight at best: {words.fullness(choice.tight)} ({words.risk(choice.tight)})"
        savings = ", ".join(plan_words.savings(choice.tight))
        return f"{text}, with {savings}" if savings else text
    return f"does not fit: at least {words.fullness(choice.closest)}"


def _results(candidates: Sequence[Candidate]) -> dict[str, list[str]]:
    return {
        words.rate_unit(candidates[0]): [figure(words.speed_of(c).value) for c in candidates],
        "GiB": [figure(c.memory.allocated_gib.value) for c in candidates],
        "risk": list(map(_risk, candidates)),
    }


def _time_and_cost(candidates: Sequence[Candidate]) -> dict[str, list[str]]:
    """Of all the training where its amount is known, and else the cost of a billion tokens."""
    columns, name, costs = {}, "cost/1e9", [each.cost for each in candidates]
    if durations := [each.duration for each in candidates if each.duration]:
        is_long = min(each.hours.value for each in durations) >= 2 * _DAY_H
        unit, hours = ("days", _DAY_H) if is_long else ("hours", 1)
        columns[unit] = [figure(each.hours.value / hours) for each in durations]
        name, costs = "cost", [each.cost.value if each.cost else None for each in durations]
    if any(costs):
        columns[name] = [figure(cost) if cost else "-" for cost in costs]
    return columns


def _columns(candidates: Sequence[Candidate]) -> dict[str, list[str]]:
    def each(cell: Callable[[Candidate], object]) -> list[str]:
        return [str(cell(candidate)) for candidate in candidates]

    columns = _results(candidates) | _time_and_cost(candidates)
    columns |= {
        "micro": each(lambda c: c.job.training.micro_batch),
        "accum": each(lambda c: c.job.training.grad_accum),
        "recompute": each(lambda c: words.recompute(c.job)),
    }
    if any(candidate.job.hardware.gpus > 1 for candidate in candidates):
        columns["ZeRO"] = each(lambda c: c.job.parallel.zero)
        for name in words.SPLITS:
            sizes = [getattr(candidate.job.parallel, name) for candidate in candidates]
            if name == "dp" or max(sizes) > 1:
                columns[name] = list(map(str, sizes))
    if any(savings := each(lambda c: ", ".join(plan_words.savings(c)))):
        columns["with"] = savings
    return columns


def _risk(answer: Answer) -> str:
    risk = words.chance(answer.oom_probability)
    return risk if answer.verdict == "fits" else f"{answer.verdict} {risk}"


def _table(columns: dict[str, list[str]], least_widths: Sequence[int] = ()) -> Block:
    figures = [place for place, name in enumerate(columns) if name not in _WORDS]
    return table(list(columns), zip(*columns.values(), strict=True), figures, least_widths)


def _winners(plan: Plan) -> list[Block]:
    """The fastest, then those that win by another measure, each as changes to the user's keys."""
    several, shown = len(plan.hardware) > 1, []
    blocks: list[Block] = []
    winners = {"Fastest": plan.candidates[0], "Fewest": plan.fewest_gpus, "Cheapest": plan.cheapest}
    if len({choice.gpus for choice in plan.hardware}) == 1:
        del winners["Fewest"]
    for label, winner in winners.items():
        if winner is None or (label == "Cheapest" and not several):
            continue
        if winner.job in shown:
            blocks.append(row(label, f"{words.hardware(winner.job)}, as above"))
        else:
            blocks += _with_changes(label, winner, several)
            shown.append(winner.job)
    if plan.cheapest and any(each.best and not each.best.cost for each in plan.hardware):
        blocks.append(row("", "Cards without a price were not compared for cost."))
    if not several:
        choice, best = plan.hardware[0], plan.candidates[0]
        if choice.current and choice.current.job != best.job:
            blocks.append(row("Now", _against(choice.current, best)))
        if choice.tight and all(each.verdict == "fits" for each in plan.candidates):
            gain = speed(choice.tight) / speed(best) - 1
            text = f"{gain:.0%} faster ({words.risk(choice.tight)}): {_layout(choice.tight)}"
            blocks.append(row("Tight", f"{text}. --tight lists these."))
    return blocks


def _with_changes(label: str, candidate: Candidate, name_hardware: bool, *lead: str) -> list[Block]:
    facts = [*lead, *[words.hardware(candidate.job)] * name_hardware]
    if (duration := candidate.duration) and not lead:
        facts.append(words.time_span(duration.hours))
        facts += [f"cost {figure(duration.cost.value)}"] if duration.cost else []
    facts += [words.rate_range(candidate), words.fullness(candidate)]
    if candidate.job.training.offload:
        facts.append(words.host_memory(candidate))
    if candidate.verdict == "tight":
        facts.append(f"tight ({words.risk(candidate)})")
    changes = [row("", text, "  ") for text in edits(candidate.own_keys)]
    ending = ". Change:" if changes else ". Change nothing."
    note = [row("", candidate.note)] if candidate.note else []
    return [row(label, listed(facts) + ending), *changes, *note]


def _against(current: Answer, best: Candidate) -> str:
    if current.verdict == "oom":
        return f"{words.outcome(current.verdict)}: {words.fullness(current)}"
    gain = speed(best) / speed(current) - 1
    against = f"the fastest gains {gain:.0%}" if gain >= 0 else f"the safe one loses {-gain:.0%}"
    return f"{current.verdict}, {words.rate(current)}: {against}"


def _nothing_fits(plan: Plan) -> list[Block]:
    blocks = []
    risky = [choice.tight for choice in plan.hardware if choice.tight]
    if risky:
        safest = min(risky, key=lambda candidate: candidate.oom_probability)
        blocks += _with_changes("May fit", safest, len(plan.hardware) > 1)
    elif len(plan.hardware) == 1 and (closest := plan.hardware[0].closest):
        blocks.append(row("Closest", f"{_miss(plan.hardware[0])}, with {_layout(closest)}"))
    if plan.more_gpus:
        blocks += _with_changes("More GPUs", plan.more_gpus, True)
        if (batch := plan.more_gpus.job.training.global_batch) != plan.global_batch:
            blocks.append(row("", f"There the global batch grows to {batch:,}."))
    if plan.suggestions:
        if len(plan.hardware) > 1:
            blocks.append(row("Or", f"on {words.hardware(plan.suggestions[0].answer.job)}:"))
        blocks += answer_view.ways_out(plan.suggestions)
    return blocks or [row("", "No layout was found.")]
