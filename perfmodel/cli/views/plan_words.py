"""A plan's candidates in words, for its tables and its plots."""

from collections.abc import Sequence

from perfmodel.spec import words
from perfmodel.spec.answer import Answer
from perfmodel.spec.plan import Candidate

_SAVINGS = {
    "training.eval_batch": "evaluation batch {}",
    "training.attention": "{} attention",
    "training.loss": "{} loss",
    "generation.logprob_batch": "log-prob batch {}",
    "generation.sleep": "vLLM asleep",
    "generation.memory_fraction": "vLLM's share {}",
    "generation.tp": "vLLM's tp {}",
    "generation.offload": "offload while generating",
    "training.offload": "offload {}",
}
_OF_A_LAYOUT = {
    "training.micro_batch": "micro-batch {}",
    "training.recompute": "recompute {}",
    "training.recompute_fraction": "recompute every layer",
    "parallel.zero": "ZeRO-{}",
}


def layout(answer: Answer) -> list[str]:
    return words.facts(answer.job, words.LAYOUT)


def savings(candidate: Candidate, largest: str | None = None) -> list[str]:
    """What it changes beside the layout; in a search for the `largest`, beside that field."""
    phrases = _OF_A_LAYOUT | _SAVINGS if largest else _SAVINGS
    return [
        phrase.format("+".join(value) if isinstance(value, list) else value)
        for name, phrase in phrases.items()
        if name != largest and (value := candidate.change.get(name))
    ]


def steps(candidates: Sequence[Candidate], largest: str) -> list[str]:
    """For each, what it adds to the savings of the one before it."""
    found = []
    before: list[str] = []
    for candidate in candidates:
        now = savings(candidate, largest)
        added = [each for each in now if each not in before]
        found.append(f"+ {', '.join(added or now)}" if now else "as it stands")
        before = now
    return found
