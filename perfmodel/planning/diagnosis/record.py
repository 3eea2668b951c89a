"""A diagnosis. Its attributes are the JSON's fields."""

from typing import Any, Literal

from msgspec import Struct, field

from perfmodel.spec.answer import SCHEMA_VERSION, Answer

Cause = Literal[
    "too-large",
    "other-process",
    "fragmentation",
    "loading",
    "evaluation",
    "host-memory",
    "generation",
    "slow",
    "normal",
    "unknown",
]


class Diagnosis(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    cause: Cause
    explanation: str  # with the fixes at its end
    fixes: list[str] = field(default_factory=list)
    measured: dict[str, Any]  # what the log gives
    answer: Answer


def diagnosis(
    cause: Cause, said: list[str], fixes: list[str], measured: dict[str, Any], answer: Answer
) -> Diagnosis:
    known = {name: value for name, value in measured.items() if value is not None}
    text = " ".join([*said, *fixes])
    return Diagnosis(cause=cause, explanation=text, fixes=fixes, measured=known, answer=answer)
