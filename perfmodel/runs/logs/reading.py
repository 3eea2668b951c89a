"""What a log says of its run, before it is laid beside the job."""

import re
from statistics import median

from msgspec import Struct, field

NUMBER = r"\d[\d,]*(?:\.\d+)?(?:[eE][+-]?\d+)?"
MIB_IN_GIB = 1024


class Reading(Struct, kw_only=True):
    framework: str
    end: int = 0  # where in the log the last sign of progress stands
    steps: int = 0  # those that have a line which can be timed
    step_time_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    tokens_per_step: float | None = (
        None  # those really seen, where they may be fewer than the job's
    )
    labels_per_s_per_gpu: float | None = None  # tokens with a loss: no prompt and no padding
    samples_per_step: tuple[float, float] | None = None  # least and most, from rounded rates
    samples_per_s: float | None = None
    memory_gib: dict[str, float] = field(default_factory=dict)  # by kind
    ranks: set[int] = field(default_factory=set)  # whose memory is in the log
    memory_set_aside: str | None = None
    stated: dict[str, int] = field(default_factory=dict)  # by dotted job field


def number(text: str) -> float:
    return float(text.replace(",", ""))


def steady(values: dict[int, float]) -> float | None:
    """The median of figures by step, less the first, which holds the warm-up."""
    later = [values[step] for step in sorted(values)[1:]]
    return median(later) or None if later else None


def stated_in(text: str, patterns: dict[str, str]) -> dict[str, int]:
    """The last value that the log gives for each job field."""
    found = {name: re.findall(pattern, text) for name, pattern in patterns.items()}
    return {name: int(values[-1].replace(",", "")) for name, values in found.items() if values}
