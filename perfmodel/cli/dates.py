"""The dates that flags take."""

from datetime import datetime

from perfmodel.spec.errors import BadInput, shown
from perfmodel.spec.run import as_date


def date_given(flag: str, text: str | None) -> datetime | None:
    date = as_date(text)
    if text is not None and date is None:
        raise BadInput(f"{flag} is {shown(text)}: write a date like 2026-11-01.")
    return date
