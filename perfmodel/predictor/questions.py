"""What a user's files leave out: where it could flip the verdict, the verdict is `tight`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from perfmodel.spec import words
from perfmodel.spec.answer import Answer, Case, Dependency, Range
from perfmodel.spec.draft import Guess, OpenQuestion, Resolved
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import value_of
from perfmodel.spec.job import Job
from perfmodel.spec.revision import revise

Answerer = Callable[[Sequence[Resolved]], list[Answer]]
_Tried = tuple[Mapping[str, Any], Answer]  # a change, and the answer with it

_KINDS = ("allocated_gib", "reserved_gib", "device_gib")


def answer_with(
    answers_of: Answerer, resolved: Resolved, questions: Sequence[OpenQuestion]
) -> Answer:
    return answers_with(answers_of, [(resolved, questions)])[0]


def answers_with(
    answers_of: Answerer, items: Sequence[tuple[Resolved, Sequence[OpenQuestion]]]
) -> list[Answer]:
    variants, plans = [], []
    for resolved, questions in items:
        variants.append(resolved)
        plan: dict[str, list[Mapping[str, Any]]] = {question.text: [] for question in questions}
        for text, alternatives in {each.text: each.alternatives for each in questions}.items():
            for change in alternatives:
                with suppress(InvalidJob):  # this job cannot be laid out that way
                    variants.append(replace(resolved, job=revise(resolved.job, change)))
                    plan[text].append(change)
        plans.append(plan)
    answers = iter(answers_of(variants))
    return [
        _weighed(
            next(answers),
            {text: [(each, next(answers)) for each in changes] for text, changes in plan.items()},
        )
        for plan in plans
    ]


def unless_guessed(
    answer: Answer, guesses: Sequence[Guess], answer_of: Callable[[Job], Answer]
) -> Answer:
    """An `oom` stands only if it holds with every guess at its best."""
    if answer.verdict != "oom" or not guesses:
        return answer
    tried: dict[str, list[_Tried]] = {guess.text: [] for guess in guesses}
    if all(guess.at_best is not None for guess in guesses):
        change = {"training.grad_accum": answer.job.training.grad_accum}
        for guess in guesses:
            change |= guess.at_best or {}
        with suppress(InvalidJob):
            best = answer_of(revise(answer.job, change))
            if best.verdict == "oom":
                return answer
            tried |= {guess.text: [(guess.at_best, best)] for guess in guesses if guess.at_best}
    return _tight(answer, tried)


def case_of(answer: Answer, value: Any, meaning: str) -> Case:
    size = answer.memory.allocated_gib.value
    return Case(value=value, meaning=meaning, verdict=answer.verdict, allocated_gib=size)


def _weighed(answer: Answer, tried: Mapping[str, Sequence[_Tried]]) -> Answer:
    if not tried:
        return answer
    flipping = {
        text: others
        for text, others in tried.items()
        if any(other.verdict != answer.verdict for _, other in others)
    }
    every = [answer, *(other for others in tried.values() for _, other in others)]
    answer = replace(
        answer,
        assumptions=[*(text for text in tried if text not in flipping), *answer.assumptions],
        memory=replace(answer.memory, **{kind: _spanning(every, kind) for kind in _KINDS}),
    )
    return _tight(answer, flipping) if flipping else answer


def _spanning(answers: Sequence[Answer], kind: str) -> Range:
    """The first answer's figure, with an interval that holds in every case."""
    ranges = [getattr(answer.memory, kind) for answer in answers]
    return Range(ranges[0].value, min(r.low for r in ranges), max(r.high for r in ranges))


def _tight(answer: Answer, tried: Mapping[str, Sequence[_Tried]]) -> Answer:
    """The cases that were tried weigh as much, together, as the one that was assumed."""
    risks = [other.oom_probability for others in tried.values() for _, other in others]
    found = [_dependency(answer, text, others) for text, others in tried.items() if others]
    return replace(
        answer,
        verdict="tight",
        oom_probability=(answer.oom_probability + fmean(risks or [0.0])) / 2,
        depends_on=[*found, *answer.depends_on],
        warnings=[*map(words.deciding, tried), *answer.warnings],
    )


def _dependency(answer: Answer, question: str, tried: Sequence[_Tried]) -> Dependency:
    """The first field of the first change is the one in question."""
    field = next(iter(tried[0][0]))
    cases = []
    for each in (answer, *(other for _, other in tried)):
        value = value_of(each.job, field)
        cases.append(case_of(each, value, f"{field} is {words.value(value)}"))
    return Dependency(field=field, question=question, cases=cases)
