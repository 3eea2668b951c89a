"""How long all of the training takes, and what it costs."""

from msgspec.structs import replace

from perfmodel.spec.amount import Amount
from perfmodel.spec.answer import Answer, Duration, Range
from perfmodel.spec.words import speed_of

_HOUR_S = 3600
# Tokens that are estimated from bytes: a large vocabulary gives fewer, another language more.
_ESTIMATED = (0.75, 1.6)


def with_duration(answer: Answer, amount: Amount) -> Answer:
    step = answer.throughput.step_time_s
    found = amount.of(answer.job, speed_of(answer).value * step.value)
    if found is None:
        return answer
    steps, tokens = found
    follows_lengths = amount.sets_mean or (amount.packs and not (amount.steps or amount.samples))
    is_estimated = amount.lengths and not amount.lengths.is_counted
    is_guessed = is_estimated and follows_lengths and not amount.tokens
    fewer, more = _ESTIMATED if is_guessed else (1.0, 1.0)
    updates = steps * amount.updates_a_step(answer.job)
    hours = _times(Range(step.value, step.low * fewer, step.high * more), updates / _HOUR_S)
    cost = _times(hours, amount.price * answer.job.hardware.gpus) if amount.price else None
    return replace(answer, duration=Duration(steps=steps, tokens=tokens, hours=hours, cost=cost))


def _times(size: Range, factor: float) -> Range:
    return Range(size.value * factor, size.low * factor, size.high * factor)
