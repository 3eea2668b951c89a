"""A job on its way from the user's files to the predictor."""

from typing import Any, Literal

from msgspec import Struct, field

from perfmodel.spec.amount import Amount
from perfmodel.spec.job import Job

# What a setting that is not modelled can do to a job's memory. One of unknown effect has none here.
Effect = Literal["more", "less", "none"]


class Origin(Struct, frozen=True):
    """Where a field's value was written."""

    file: str
    key: str  # in that file's own spelling


class OpenQuestion(Struct, frozen=True):
    """Something that the files leave out. If an alternative flips the verdict, it is `tight`."""

    text: str
    alternatives: tuple[dict[str, Any], ...]  # each a change by dotted job field


class Guess(Struct, frozen=True):
    """What perfmodel took for the hardware or the layout. A check stops no job on one."""

    text: str
    at_best: dict[str, Any] | None = None  # the case that leaves most room; None if it has no bound


class Draft(Struct, kw_only=True):
    """What some files say of a job: unchecked, and perhaps not whole."""

    fields: dict[str, Any] = field(default_factory=dict)  # by dotted job field
    origins: dict[str, Origin] = field(default_factory=dict)
    name: str | None = None  # the main file, for messages
    formats: list[str] = field(default_factory=list)  # of the files, the main one first
    # What the main file has under those keys whose values the fields don't give back.
    written: dict[str, Any] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unmodelled: list[str] = field(default_factory=list)  # each warns and widens the intervals
    effects: dict[str, Effect] = field(default_factory=dict)  # of some of those
    unchecked: list[str] = field(default_factory=list)
    open_questions: list[OpenQuestion] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    amount: Amount = field(default_factory=Amount)


class Resolved(Struct, frozen=True):
    """A valid job, and what its answer must say about how it was understood."""

    job: Job
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    effects: tuple[tuple[str, Effect], ...] = ()
