"""The answer to a job. Its attributes are the JSON's fields."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from perfmodel.spec.job import Job

SCHEMA_VERSION = 1

Verdict = Literal["fits", "tight", "oom"]
Support = Literal["measured", "near", "far"]


class Range(Struct, frozen=True):
    """A best guess and its 90% interval."""

    value: float
    low: float
    high: float


# A field that a later release added has a default, so that an earlier answer still decodes.
_UNKNOWN = Range(0.0, 0.0, 0.0)


class Memory(Struct, frozen=True, kw_only=True):
    """Memory of the fullest GPU. `breakdown_gib` adds up to `allocated_gib.value`."""

    allocated_gib: Range
    reserved_gib: Range
    device_gib: Range
    capacity_gib: float
    breakdown_gib: dict[str, float]
    peak_phase: str
    host_gib: float


class Throughput(Struct, frozen=True, kw_only=True):
    """Speed of the whole job. `breakdown_s` adds up to `step_time_s.value`."""

    tokens_per_s: Range
    samples_per_s: Range
    step_time_s: Range
    mfu: float
    breakdown_s: dict[str, float]
    tokens_per_s_per_gpu: Range = _UNKNOWN
    tflops_per_gpu: Range = _UNKNOWN  # useful ones, as in `mfu`


class Parameters(Struct, frozen=True, kw_only=True):
    """Counts for the whole model, adapters included."""

    total: int
    active: int  # those that one token of text meets
    trained: int


class Duration(Struct, frozen=True, kw_only=True):
    """Of all the training steps, without loading, evaluating and saving."""

    steps: int
    tokens: int  # without padding, where the data is known
    hours: Range
    cost: Range | None  # given the price of a GPU-hour


class Case(Struct, frozen=True, kw_only=True):
    value: Any  # of the field
    meaning: str  # in words that can follow "if"
    verdict: Verdict
    allocated_gib: float


class Dependency(Struct, frozen=True, kw_only=True):
    """Something that the job leaves open, and that would change the verdict."""

    field: str  # to set
    question: str
    cases: list[Case]  # the one that the answer's figures are for comes first


class Suggestion(Struct, frozen=True, kw_only=True):
    """A change that makes the job fit."""

    change: dict[str, Any]  # by dotted job field
    answer: "Answer"
    own_keys: dict[str, Any]  # the same change in the key names of the user's own file
    note: str | None = None  # set when the change alters what is trained, or how it is launched


class Answer(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    bundle: str
    calibration: str | None
    job: Job
    parameters: Parameters = Parameters(total=0, active=0, trained=0)
    verdict: Verdict
    oom_probability: float
    depends_on: list[Dependency] = []
    to_narrow: str | None = None  # where the intervals are wide: what would narrow them
    memory: Memory
    throughput: Throughput
    duration: Duration | None = None  # None where the amount of training is not known
    support: Support
    unchecked: list[str]
    assumptions: list[str]
    warnings: list[str]
    suggestions: list[Suggestion]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain
