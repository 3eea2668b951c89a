"""A plan as text for a terminal."""

from collections.abc import Callable, Sequence

from perfmodel.cli.views import answer_view
from perfmodel.cli.views.terminal import Block, listed, row, say, table, warn
from perfmodel.spec import words
from perfmodel.spec.answer import Answer
from perfmodel.spec.edits import edits
from perfmodel.spec.plan import Candidate, Choice, Plan
from perfmodel.spec.words import figure


def show(plan: Plan, verbose: bool) -> None:
    blocks = [_headline(plan), ""]
    if len(plan.hardware) > 1:
        blocks += [*_comparison(plan), ""]
    elif plan.candidates:
        numbers = [str(number) for number in range(1, len(plan.candidates) + 1)]
        blocks += [_table({"": numbers} | _columns(plan, plan.candidates)), ""]
    blocks += _winners(plan) if plan.fewest_gpus else _nothing_fits(plan)
    if shown := plan.candidates[:1] or [each.closest for each in plan.hardware if each.closest][:1]:
        blocks += ["", *answer_view.notes(shown[0], verbose)]
    say(*blocks)
    warn(plan.warnings)


def _layout(answer: Answer) -> str:
    return listed(words.facts(answer.job, words.LAYOUT))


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
        blocks.append(_table({"hardware": hardware} | _columns(plan, best), widths))
    pairs = zip(names, plan.hardware, strict=True)
    if misses := [(name, _miss(choice)) for name, choice in pairs if not choice.best]:
        blocks.append(table(None, misses, least_widths=widths))
    return blocks


def _miss(choice: Choice) -> str:
    if choice.closest is None:
        return "no layout: the global batch doesn't divide"
    if choice.tight:
        return f"tight at best: {words.fullness(choice.closest)} ({words.risk(choice.tight)})"
    return f"does not fit: at least {words.fullness(choice.closest)}"


def _columns(plan: Plan, candidates: Sequence[Candidate]) -> dict[str, list[str]]:
    def each(cell: Callable[[Candidate], object]) -> list[str]:
        return [str(cell(candidate)) for candidate in candidates]

    columns = {
        words.rate_unit(candidates[0]): each(lambda c: figure(words.speed_of(c).value)),
        "GiB": each(lambda c: figure(c.memory.allocated_gib.value)),
        "risk": each(_risk),
    }
    if plan.tokens:
        columns["days"] = each(lambda c: figure(c.days or 0))
    if candidates[0].cost:
        columns["cost" if plan.tokens else "cost/1e9"] = each(lambda c: figure(c.cost or 0))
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
    return columns


def _risk(answer: Answer) -> str:
    risk = words.chance(answer.oom_probability)
    return f"tight {risk}" if answer.verdict == "tight" else risk


def _table(columns: dict[str, list[str]], least_widths: Sequence[int] = ()) -> Block:
    figures = [place for place, name in enumerate(columns) if name not in ("hardware", "recompute")]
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
    if not several:
        choice, best = plan.hardware[0], plan.candidates[0]
        if choice.current and choice.current.job != best.job:
            blocks.append(row("Now", _against(choice.current, best)))
        if choice.tight and all(each.verdict == "fits" for each in plan.candidates):
            gain = _speed(choice.tight) / _speed(best) - 1
            text = f"{gain:.0%} faster ({words.risk(choice.tight)}): {_layout(choice.tight)}"
            blocks.append(row("Tight", f"{text}. --tight lists these."))
    return blocks


def _with_changes(label: str, candidate: Candidate, name_hardware: bool) -> list[Block]:
    facts = [
        *[words.hardware(candidate.job)] * name_hardware,
        words.rate_range(candidate),
        words.fullness(candidate),
        *[f"tight ({words.risk(candidate)})"] * (candidate.verdict == "tight"),
    ]
    changes = [row("", text, "  ") for text in edits(candidate.own_keys)]
    ending = ". Change:" if changes else ". Change nothing."
    return [row(label, listed(facts) + ending), *changes]


def _against(current: Answer, best: Candidate) -> str:
    if current.verdict == "oom":
        return f"{words.outcome(current.verdict)}: {words.fullness(current)}"
    gain = _speed(best) / _speed(current) - 1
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


def _speed(answer: Answer) -> float:
    return answer.throughput.tokens_per_s.value
