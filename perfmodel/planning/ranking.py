"""The order of a job's layouts, without those whose speed doesn't pay for their trouble."""

from collections.abc import Sequence

from perfmodel.layouts.space import splits_context
from perfmodel.spec.answer import Answer
from perfmodel.spec.job import Job
from perfmodel.spec.layout import Mesh, mesh_of

# How much faster a layout must be with one more kind of parallelism, and if it is an unusual one.
_WORTH_A_SPLIT, _WORTH_AN_ODDITY = 1.05, 1.25
_USUAL_STAGES = 16  # as many as Llama 3 405B and DeepSeek-V3 were trained with


def preference(answer: Answer) -> tuple[bool, float]:
    """Layouts that fit, fastest first; then the rest, safest first."""
    if answer.verdict == "fits":
        return False, -speed(answer)
    return True, answer.oom_probability


def speed(answer: Answer) -> float:
    """In samples, since a layout that pads more has more tokens to show for the same work."""
    return answer.throughput.samples_per_s.value


def ranked(answers: Sequence[Answer], own: Mesh | None = None) -> list[Answer]:
    """By `preference`. What the job's `own` mesh already has is no trouble to its owner."""
    usual = [each for each in answers if not _is_odd(each.job)]
    bar = _WORTH_AN_ODDITY * max(_fastest_by_splits(usual, own).values(), default=0)
    kept = [
        each
        for each in answers
        if not _is_odd(each.job) or mesh_of(each.job) == own or _clears(each, bar)
    ]
    fastest = _fastest_by_splits(kept, own)

    def is_worth_its_splits(answer: Answer) -> bool:
        splits = _added_splits(answer.job, own)
        simpler = max((rate for others, rate in fastest.items() if others < splits), default=0)
        return _clears(answer, _WORTH_A_SPLIT * simpler)

    return sorted(filter(is_worth_its_splits, kept), key=preference)


def _is_odd(job: Job) -> bool:
    """Experts are spread over the GPUs before a model is cut any other way."""
    parallel = job.parallel
    keeps_experts = job.model.experts > 0 and parallel.ep == 1 and parallel.tp * parallel.pp > 1
    needless_context = parallel.cp > 1 and not splits_context(job)
    return keeps_experts or needless_context or parallel.pp > _USUAL_STAGES


def _clears(answer: Answer, bar: float) -> bool:
    """One that runs out of memory is never offered, and stays as a record of what was tried."""
    return answer.verdict == "oom" or speed(answer) >= bar


def _fastest_by_splits(answers: Sequence[Answer], own: Mesh | None) -> dict[frozenset[str], float]:
    fitting = sorted((each for each in answers if each.verdict == "fits"), key=speed)
    return {_added_splits(each.job, own): speed(each) for each in fitting}


def _added_splits(job: Job, own: Mesh | None) -> frozenset[str]:
    used = (name for name, size in mesh_of(job)._asdict().items() if size > 1)
    return frozenset(name for name in used if own is None or getattr(own, name) == 1)
