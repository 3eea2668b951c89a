"""What makes two rows the same run."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import msgspec

from perfmodel.spec.run import Run
from perfmodel.spec.site import FROM_SITE

_SORTED = msgspec.json.Encoder(order="sorted")
_ID_DIGITS = 12


def digest(*parts: object) -> str:
    """A hash of records. Fields at their defaults are left out, so a new field changes nothing."""
    return hashlib.sha256(_SORTED.encode(parts)).hexdigest()


def run_key(run: Run) -> str:
    """A site's defaults don't count, so a file imported before they were set is still known."""
    job, taken = run.job, run.metadata.get(FROM_SITE)
    if isinstance(taken, list):
        unset = {key: None for key in job.hardware.__struct_fields__ if key in taken}
        job = msgspec.structs.replace(job, hardware=msgspec.structs.replace(job.hardware, **unset))
    return digest(run.id, job, run.measured)


def with_ids(runs: Iterable[Run]) -> list[Run]:
    """The runs of one file, each that lacks an id given one that follows from its content.

    Reading the file again gives the same ids, and equal rows within it stay apart as repeats.
    """
    seen: Counter[str] = Counter()
    named = []
    for run in runs:
        if not run.id:
            stem = f"{run.source}-{digest(run.job, run.measured, run.metadata)[:_ID_DIGITS]}"
            seen[stem] += 1
            run = msgspec.structs.replace(
                run, id=stem if seen[stem] == 1 else f"{stem}-{seen[stem]}"
            )
        named.append(run)
    return named
