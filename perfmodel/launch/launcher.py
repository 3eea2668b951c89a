"""What the collect loop asks of whatever runs its jobs."""

import uuid
from typing import Protocol

from perfmodel.spec.errors import BadInput
from perfmodel.spec.job import Job
from perfmodel.spec.run import DATE, Measured, Run, now

ERROR_CHARACTERS = 2000
_LAST_LINES = 12


class Refused(BadInput):
    """The job cannot be run as it is written. Nothing was measured."""


class Unwritable(Refused):
    """The user's own file cannot say this job. That tells nothing of the other jobs."""


class Closed(Exception):
    """The launcher was closed before the run ended. Nothing was measured."""


class Launcher(Protocol):
    @property
    def slots(self) -> int:
        """How many runs may be in flight."""

    def refusal(self, job: Job) -> str | None:
        """Why the job cannot be run, naming the field. Starts nothing."""

    def measure(self, job: Job, timeout_s: float) -> Run:
        """Run the job and wait; `slots` threads may do so at once.

        A crash, a hang, a time-out and a kill give a `failed` run, with `cause` and `error` in its
        metadata. `Refused` may also come of what only the machine knows, such as a missing GPU.
        """

    def close(self) -> None:
        """End what is in flight, from any thread. `measure` then raises `Closed`."""


def failed_run(job: Job, cause: str, error: str) -> Run:
    """For a job that never got to report. `cause` is crash, timeout or killed."""
    metadata = {
        "cause": cause,
        "error": error[-ERROR_CHARACTERS:].strip(),
        **dict.fromkeys((DATE, "measured_at"), now()),
    }
    measured = Measured(outcome="failed")
    return Run(id=uuid.uuid4().hex[:16], job=job, measured=measured, metadata=metadata)


def last_lines(run: Run) -> list[str]:
    """The end of what a failed run printed."""
    return str(run.metadata.get("error", "")).splitlines()[-_LAST_LINES:]
