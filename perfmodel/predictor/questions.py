"""What a user's files leave open: where it could flip the verdict, the verdict is `tight`."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Guess, OpenQuestion, Resolved
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.job import Job
from perfmodel.spec.revision import revise
from perfmodel.spec.settled import settled_of

Answerer = Callable[[Sequence[Resolved]], list[Answer]]

_FALLBACK = OpenQuestion(
    "The hybrid layers are taken to run PyTorch's fallback. With flash-linear-attention or "
    "mamba_ssm installed they need far less: set training.mixer_kernels to true or false.",
    ({"training.mixer_kernels": True},),
)
_UNQUANTISED_EXPERTS = OpenQuestion(
    "The experts are taken as quantised, but transformers 5 leaves them in 16 bits unless the "
    "trainer sees to it (axolotl's quantize_moe_experts): set training.quantize_experts to true or "
    "false.",
    ({"training.quantize_experts": False},),
)


def left_open(job: Job) -> list[OpenQuestion]:
    """What depends on the installed packages, and so on nothing that a job's files need say."""
    model, training = job.model, job.training
    if not (model.mixer or (model.experts and training.quantization in ("nf4", "int8"))):
        return []
    settled, questions = settled_of(job), []
    habits = settled.habits
    if model.mixer and training.mixer_kernels is None and not settled.mixer_kernels:
        questions.append(_FALLBACK)
    stacked = model.experts and habits.transformers_models and settled.grouped_experts
    unsaid = training.quantization in ("nf4", "int8") and training.quantize_experts is None
    if stacked and unsaid and not habits.fused_adapters:
        questions.append(_UNQUANTISED_EXPERTS)
    return questions


def answer_with(
    answers_of: Answerer, resolved: Resolved, questions: Sequence[OpenQuestion]
) -> Answer:
    return answers_with(answers_of, [(resolved, questions)])[0]


def answers_with(
    answers_of: Answerer, items: Sequence[tuple[Resolved, Sequence[OpenQuestion]]]
) -> list[Answer]:
    variants, texts = [], []
    for resolved, questions in items:
        asked = []
        variants.append(resolved)
        for question in questions:
            for change in question.alternatives:
                try:
                    variants.append(replace(resolved, job=revise(resolved.job, change)))
                except InvalidJob:
                    continue  # this job cannot be laid out that way
                asked.append(question.text)
        texts.append(asked)
    answers = iter(answers_of(variants))
    return [
        _weighed(next(answers), [(text, next(answers)) for text in asked], questions)
        for (_, questions), asked in zip(items, texts, strict=True)
    ]


def unless_guessed(
    answer: Answer, guesses: Sequence[Guess], answer_of: Callable[[Job], Answer]
) -> Answer:
    """An `oom` stands only if it holds with every guess at its best."""
    if answer.verdict != "oom" or not guesses:
        return answer
    risk_at_best = 0.0
    if all(guess.at_best is not None for guess in guesses):
        change = {"training.grad_accum": answer.job.training.grad_accum}
        for guess in guesses:
            change |= guess.at_best or {}
        with suppress(InvalidJob):
            best = answer_of(revise(answer.job, change))
            if best.verdict == "oom":
                return answer
            risk_at_best = best.oom_probability
    return _tight(answer, {guess.text: risk_at_best for guess in guesses})


def _weighed(
    answer: Answer, others: Sequence[tuple[str, Answer]], questions: Sequence[OpenQuestion]
) -> Answer:
    flipping = {
        text: other.oom_probability for text, other in others if other.verdict != answer.verdict
    }
    settled = [question.text for question in questions if question.text not in flipping]
    answer = replace(answer, assumptions=[*settled, *answer.assumptions])
    return _tight(answer, flipping) if flipping else answer


def _tight(answer: Answer, risks: dict[str, float]) -> Answer:
    """`risks` are those of the other cases, by the question that leads to each."""
    otherwise = sum(risks.values()) / len(risks)
    return replace(
        answer,
        verdict="tight",
        oom_probability=(answer.oom_probability + otherwise) / 2,
        warnings=[*(f"The verdict depends on this: {text}" for text in risks), *answer.warnings],
    )
