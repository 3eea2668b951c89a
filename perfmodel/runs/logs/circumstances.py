"""When a log was written, and with which versions."""

import re
from typing import Any

from perfmodel.spec.run import DATE, as_date

# Python's logging and Megatron-LM write the first form, and nanotron's first versions the second.
_STAMP = re.compile(
    r"(?:(?P<iso>\d{4}-\d\d-\d\d)|(?P<month>\d\d)/(?P<day>\d\d)/(?P<year>\d{4})(?= \S+ \[\w+\|))"
    r"[ T](?P<time>\d\d:\d\d:\d\d)(?:[.,]\d+)?(?P<zone>Z|[+-]\d\d:?\d\d)?"
)
_VERSION = re.compile(
    r"\b(?:py)?(torch|transformers|axolotl|deepspeed|nanotron|nccl|cuda|driver)[ _]version"
    r"""["':=. ]{1,60}v?(\d[\w.+]{0,40})""",
    re.IGNORECASE,
)


def circumstances(text: str) -> dict[str, Any]:
    """A run's metadata. Its date is the last that the log shows."""
    versions = {name.lower(): number.rstrip(".") for name, number in _VERSION.findall(text)}
    found: dict[str, Any] = {"versions": versions} if versions else {}
    for iso, month, day, year, time, zone in _STAMP.findall(text)[-1:]:
        if date := as_date(f"{iso or f'{year}-{month}-{day}'}T{time}{zone}"):
            found[DATE] = date.isoformat()
    return found
