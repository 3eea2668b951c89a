"""A table of real runs standing in for the cluster."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from perfmodel.collect.choose import Chooser
from perfmodel.collect.claims import InMemoryClaims
from perfmodel.collect.loop import Loop
from perfmodel.collect.pool import Pool, key_of, pool_of
from perfmodel.launch.launcher import Refused
from perfmodel.layouts.space import MICRO, RECOMPUTE, ZERO, Change
from perfmodel.predictor.bundle import Bundle
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import value_of
from perfmodel.spec.job import Job
from perfmodel.spec.layout import Mesh
from perfmodel.spec.revision import revise
from perfmodel.spec.run import Run

_LAYOUT = (
    *(f"parallel.{name}" for name in (*Mesh._fields, "sp")),
    *(ZERO, RECOMPUTE, "training.recompute_fraction", MICRO),
)


class ReplayLauncher:
    """Measuring a job gives one of its rows; `seed` says which of several."""

    slots = 1

    def __init__(self, runs: Sequence[Run], seed: int = 0) -> None:
        shuffled = random.Random(seed).sample(runs, len(runs))
        # A row that the audit set aside is given only where the job has no better one.
        shuffled.sort(key=lambda run: -len(run.set_aside))
        self._runs = {key_of(run.job): run for run in shuffled}

    @property
    def runs(self) -> list[Run]:
        """What it would give for each of its jobs."""
        return list(self._runs.values())

    def refusal(self, job: Job) -> str | None:
        return None if key_of(job) in self._runs else "the table has no run of this job."

    def measure(self, job: Job, timeout_s: float) -> Run:
        if reason := self.refusal(job):
            raise Refused(reason)
        return self._runs[key_of(job)]

    def close(self) -> None:
        """Nothing is ever in flight."""


def collected(
    bundle: Bundle, pool: Pool, launcher: ReplayLauncher, goal: str, budget: int, seed: int
) -> Iterator[Run]:
    """The runs that `collect --replay` chooses from a table, in order."""
    loop = Loop(Chooser(bundle, pool, goal, seed), launcher, InMemoryClaims(), budget)
    return (step.run for step in loop.steps())


def replayed(bundle: Bundle, runs: Sequence[Run], budget: int, seed: int) -> list[Run]:
    """For accuracy, from the whole table."""
    launcher = ReplayLauncher(runs, seed)
    pool = pool_of([run.job for run in launcher.runs])
    return list(collected(bundle, pool, launcher, "accuracy", budget, seed))


def sweeps(runs: Sequence[Run], any_batch: bool = False) -> list[list[Run]]:
    """The runs by what a change of layout leaves as it is, those with most jobs first."""
    groups: dict[object, list[Run]] = {}
    for run in runs:
        job, training = run.job, run.job.training
        model, hardware = replace(job.model, name=None), replace(job.hardware, host_memory_gib=None)
        batch = None if any_batch else training.global_batch
        groups.setdefault((model, hardware, training.seq_len, batch), []).append(run)
    return sorted(groups.values(), key=lambda group: -len({run.job for run in group}))


def layouts_in(runs: Sequence[Run], job: Job) -> list[Run]:
    """The runs of this job in any layout. A table may know the model's finer traits better."""

    def outline(job: Job) -> object:
        model, hardware, training = job.model, job.hardware, job.training
        return (
            (model.family, model.layers, model.hidden, model.experts),
            (hardware.gpu, hardware.gpus),
            (training.seq_len, training.global_batch, training.method),
        )

    return [run for run in runs if outline(run.job) == outline(job)]


def layout_change(job: Job, other: Job) -> Change:
    """What gives the job the layout of another."""
    values = {name: value_of(other, name) for name in _LAYOUT}
    return {name: value for name, value in values.items() if value != value_of(job, name)}


def matching(runs: Sequence[Run], fields: Mapping[str, Any]) -> list[Run]:
    """The runs whose jobs already have these values. Raises InvalidJob if no job could."""
    found, errors = [], []
    for run in runs:
        try:
            if key_of(revise(run.job, fields)) == key_of(revise(run.job, {})):
                found.append(run)
        except InvalidJob as error:
            errors.append(error)
    if len(errors) == len(runs):
        raise errors[0]
    return found
