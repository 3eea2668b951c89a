"""Many jobs as arrays: everything about them that no fit changes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from perfmodel.physics.memory import MemoryEstimate, estimate_memory
from perfmodel.physics.memory.generating import VLLM
from perfmodel.physics.parameters import parameters_of
from perfmodel.physics.speed import WORK, Rates, model_flops, rates_on, work_of
from perfmodel.predictor.features import CHOICES, STACK, columns, features_of, on_reference_gpus
from perfmodel.predictor.open_choices import OPEN_CHOICES, left_open, turned, with_values
from perfmodel.predictor.trees import Array
from perfmodel.spec.answer import Parameters
from perfmodel.spec.gpus import gpu_of, reference_gpu
from perfmodel.spec.job import Job
from perfmodel.spec.run import GIB

Index = NDArray[np.intp]
Mask = NDArray[np.bool_]
_Key = TypeVar("_Key", bound=Hashable)

(_VENDOR,) = columns("vendor")


class Memories(Struct, frozen=True):
    """The memory prior, a row a job. The next three have a column for each moment."""

    jobs: Sequence[Job]
    estimates: Sequence[MemoryEstimate]
    state: Array
    batch: Array
    pool: Array  # vLLM takes what it is told to, so no factor is learned on it
    capacity: Array  # bytes

    def take(self, rows: Index) -> "Memories":
        return Memories(
            [self.jobs[row] for row in rows],
            [self.estimates[row] for row in rows],
            self.state[rows],
            self.batch[rows],
            self.pool[rows],
            self.capacity[rows],
        )


class Cases(Struct, frozen=True):
    """What the jobs leave open. The first three have a row a job and a column an open choice."""

    flipped: Mask  # the job was estimated in the case that is not its framework's habit
    chances: Array  # of that case before any run; 0 where the choice is not open
    rows: Index  # of the last two, which hold each job with one choice turned the other way
    memory: Memories
    work: Array

    def take(self, rows: Index) -> "Cases":
        own = self.flipped[rows], self.chances[rows], self.rows[rows]
        return Cases(*own, self.memory, self.work)


class Table(Struct, frozen=True):
    """A row a job."""

    jobs: Sequence[Job]
    ranks: Sequence[Any]  # whose memory is estimated
    parameters: Sequence[Parameters]
    features: Array
    memory: Memories
    work: Array
    fastest: Array  # seconds of a step at the GPUs' peak rate
    # On the `reference_gpu`. Speed is corrected from these, so that neither a faster link nor a
    # faster card with the same chip can be given a worse correction.
    reference_features: Array
    reference_rates: Array
    cases: Cases

    def __len__(self) -> int:
        return len(self.jobs)

    @property
    def stack(self) -> Array:
        return self.features[:, : len(STACK)]

    @property
    def on_cpu(self) -> Mask:
        on_cpu: Mask = self.features[:, _VENDOR] == CHOICES["vendor"].index("cpu")
        return on_cpu

    @property
    def reference_work(self) -> Array:
        return np.hstack([self.reference_rates, self.work[:, len(Rates._fields) :]])

    def take(self, rows: Index) -> "Table":
        return Table(
            [self.jobs[row] for row in rows],
            [self.ranks[row] for row in rows],
            [self.parameters[row] for row in rows],
            self.features[rows],
            self.memory.take(rows),
            self.work[rows],
            self.fastest[rows],
            self.reference_features[rows],
            self.reference_rates[rows],
            self.cases.take(rows),
        )


def tabulate(
    jobs: Sequence[Job], ranks: Sequence[Any] | None = None, flipped: Mask | None = None
) -> Table:
    """By default, on the fullest rank and with every open choice as the framework's habit."""
    ranks = ["fullest"] * len(jobs) if ranks is None else ranks
    if flipped is None:
        flipped = np.zeros((len(jobs), len(OPEN_CHOICES)), dtype=np.bool_)
    settled, work, cases = _cases(jobs, ranks, flipped)
    features = features_of(jobs)
    peak = work[:, WORK.index("peak_flops")] * work[:, WORK.index("gpus")]
    rates = [rates_on(job, reference_gpu(job.hardware)) for job in jobs]
    return Table(
        jobs,
        ranks,
        [parameters_of(job) for job in jobs],
        features,
        memories_of(settled, list(map(estimate_memory, settled, ranks))),
        work,
        np.array([model_flops(job) for job in jobs], dtype=np.float64) / peak,
        on_reference_gpus(features, jobs),
        np.array(rates, dtype=np.float64).reshape(-1, len(Rates._fields)),
        cases,
    )


def memories_of(jobs: Sequence[Job], estimates: Sequence[MemoryEstimate]) -> Memories:
    width = max((len(estimate.moments) for estimate in estimates), default=1)
    sums: list[float] = []
    for estimate in estimates:
        for moment in estimate.moments:
            pool = moment.state.get(VLLM, 0.0)
            sums += (sum(moment.state.values()) - pool, sum(moment.batch.values()), pool)
        sums += (0.0, 0.0, 0.0) * (width - len(estimate.moments))
    state, batch, pools = np.moveaxis(np.array(sums).reshape(len(jobs), width, 3), 2, 0)
    capacity = np.array([gpu_of(job.hardware).memory_gib * GIB for job in jobs], dtype=np.float64)
    return Memories(jobs, estimates, state, batch, pools, capacity)


def rows_by(keys: Iterable[_Key]) -> dict[_Key, Index]:
    """The rows of each key, with the keys in the order in which they first come."""
    members: dict[_Key, list[int]] = {}
    for row, key in enumerate(keys):
        members.setdefault(key, []).append(row)
    return {key: np.array(rows, dtype=np.intp) for key, rows in members.items()}


def distinct_rows(array: Array) -> tuple[Index, Index]:
    """Where each first comes, and each row's place among them. Far quicker than `np.unique`."""
    places: dict[bytes, int] = {}
    inverse = [places.setdefault(row.tobytes(), len(places)) for row in array]
    return np.unique(inverse, return_index=True)[1], np.array(inverse, dtype=np.intp)


def _cases(
    jobs: Sequence[Job], ranks: Sequence[Any], flipped: Mask
) -> tuple[list[Job], Array, Cases]:
    """Each job in its own case, that job's work, and its other cases."""
    chances, rows = np.zeros(flipped.shape), np.zeros(flipped.shape, dtype=np.intp)
    settled: list[Job] = []
    others: list[Job] = []
    estimates, owners, timed = [], [], {}
    for row, (job, rank, own) in enumerate(zip(jobs, ranks, flipped.tolist(), strict=True)):
        found = left_open(job)
        # Every open field is set, so that none follows another that is turned.
        values = {each.place: each.value(own[each.place]) for each in found}
        settled.append(with_values(job, values) if any(own) else job)
        for each in found:
            place = each.place
            chances[row, place], rows[row, place] = each.chance, len(others)
            other = with_values(job, turned(values, place, each.value(not own[place])))
            if OPEN_CHOICES[place].timed:
                timed[len(others)] = other
            others.append(other)
            owners.append(row)
            estimates.append(estimate_memory(other, rank))
    work = _work_of(settled)
    other_work = work[owners]
    other_work[list(timed)] = _work_of(list(timed.values()))
    memory = memories_of(others, estimates)
    return settled, work, Cases(flipped & (chances > 0), chances, rows, memory, other_work)


def _work_of(jobs: Sequence[Job]) -> Array:
    return np.array([work_of(job) for job in jobs], dtype=np.float64).reshape(-1, len(WORK))
