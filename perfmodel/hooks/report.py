"""An answer in a few plain lines, for a training log."""

from perfmodel.spec import words
from perfmodel.spec.answer import Answer
from perfmodel.spec.run import GIB, Run, memory_bytes, step_seconds

_MEANINGS = {"fits": "", "tight": ": it may not fit", "oom": ": it will not fit"}
_LARGEST_TERMS = 4


def report(answer: Answer, brief: bool = False) -> str:
    """`brief` keeps the verdict and the ways out."""
    verdict = words.outcome(answer.verdict) + _MEANINGS[answer.verdict]
    capacity = words.figure(answer.memory.capacity_gib)
    lines = [
        f"perfmodel: {verdict}. {words.subject(answer)}.",
        *(f"{each.question} {words.cases(each)}" for each in answer.depends_on),
        f"Memory: {', '.join(words.memory_kinds(answer))}, of {capacity} GiB.",
    ]
    if answer.job.training.offload:
        lines.append(f"Offloading takes {words.host_memory(answer)}.")
    if not brief:
        lines += [
            f"Most of it: {', '.join(words.memory_parts(answer)[:_LARGEST_TERMS])}.",
            f"Speed: {', '.join(words.speed(answer))}. Support: {answer.support}.",
            *(f"Warning: {warning}" for warning in words.warnings(answer)),
        ]
    for suggestion in answer.suggestions:
        change, results = map(", ".join, words.way_out(suggestion))
        lines.append(f"Fits with {change} ({results}). {suggestion.note or ''}".rstrip())
    if answer.verdict == "oom" and not answer.suggestions:
        lines.append(words.NO_WAY_OUT)
    return "\n  ".join(map(words.printable, lines))


def comparison(run: Run, answer: Answer) -> list[str]:
    """What was measured, each figure beside its prediction."""
    lines, memory = [], answer.memory
    if run.measured.outcome == "oom":
        verdict = f"{words.outcome(answer.verdict)} ({words.risk(answer)})"
        return [f"Measured: out of memory. Predicted: {verdict}, {words.fullness(answer)}."]
    if seconds := step_seconds(run):
        predicted = words.ranged(answer.throughput.step_time_s, "s")
        lines.append(f"Step time: measured {words.figure(seconds)} s, predicted {predicted}.")
    for kind, size in memory_bytes(run).items():
        if kind != "unknown":
            predicted = words.ranged(getattr(memory, f"{kind}_gib"), "GiB")
            measured = words.figure(size / GIB)
            lines.append(f"Memory {kind}: measured {measured} GiB, predicted {predicted}.")
    return lines
