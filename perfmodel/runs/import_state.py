"""One import of runs: what the user has said of the files, and what they are told in return."""

from collections import Counter
from typing import Any

from msgspec import Struct, field

from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import BadInput
from perfmodel.spec.job import Job


class ImportState(Struct, kw_only=True):
    mapped: dict[str, str] = field(default_factory=dict)  # what a column holds, from --map
    missing: dict[str, Any] = field(default_factory=dict)  # job fields, for runs that lack them
    job: Draft | None = None  # from --job: the files are its logs
    skip_bad: bool = False
    file: str = ""  # the one being read
    skipped: list[str] = field(default_factory=list)  # where each stands, and what is wrong
    filled: set[str] = field(default_factory=set)  # those of them that some run took
    columns: set[str] = field(default_factory=set)  # those met that were open to --map
    exported: set[Job] = field(default_factory=set)  # the jobs of rows that perfmodel wrote
    warnings: Counter[str] = field(default_factory=Counter)
    defaults: Counter[str] = field(default_factory=Counter)  # runs, by `field: value`

    def refuse(self, problem: str) -> None:
        """End the import over a row of the file, unless bad ones are to be skipped."""
        if not self.skip_bad:
            raise BadInput(problem) from None
        self.skipped.append(f"{self.file}: {problem}")
