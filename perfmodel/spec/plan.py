"""The plan for a job. Its attributes are the JSON's fields."""

from typing import Any

import msgspec
from msgspec import Struct

from perfmodel.spec.answer import SCHEMA_VERSION, Answer, Suggestion


class Candidate(Answer, frozen=True, kw_only=True):
    """The answer for one layout, and how to get there from the user's files."""

    change: dict[str, Any]  # by dotted job field
    own_keys: dict[str, Any]  # the same change in the key names of the user's own file
    note: str | None = None  # what its launch needs that no key can say
    days: float | None = None  # for the tokens that were asked for
    cost: float | None = None  # of those tokens, or of a billion


class Choice(Struct, frozen=True, kw_only=True):
    """What the search found on one kind and count of GPUs."""

    gpu: str
    gpus: int
    tried: int  # layouts
    fitting: int
    current: Answer | None  # the job as written, if it can run here at the plan's global batch
    best: Candidate | None  # the fastest that fits
    tight: Candidate | None  # a faster one that may not fit; if none fits, the least risky
    closest: Answer | None  # if none fits: the one that needs the least memory, savings and all


class Plan(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    global_batch: int
    tokens: float | None
    largest: str | None = None  # the field of `--max`: then the job as it stands comes first
    candidates: list[Candidate]  # fastest first
    hardware: list[Choice]
    fewest_gpus: Candidate | None  # the fastest layout on the fewest GPUs that fit
    cheapest: Candidate | None
    # If nothing fits: the fastest layout on the least larger count that does, and ways out that
    # go beyond the layout, on the largest count that was asked for.
    more_gpus: Candidate | None
    suggestions: list[Suggestion]
    warnings: list[str]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain
