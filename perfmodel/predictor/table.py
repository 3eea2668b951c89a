"""Many jobs as arrays: everything about them that no fit changes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from perfmodel.physics.memory import MemoryEstimate, estimate_memory
from perfmodel.physics.parameters import parameters_of
from perfmodel.physics.speed import WORK, Rates, model_flops, rates_on, work_of
from perfmodel.predictor.features import CHOICES, STACK, columns, features_of, on_reference_gpus
from perfmodel.predictor.trees import Array
from perfmodel.spec.answer import Parameters
from perfmodel.spec.gpus import gpu_of, reference_gpu
from perfmodel.spec.job import Job
from perfmodel.spec.run import GIB

Index = NDArray[np.intp]
Mask = NDArray[np.bool_]
_Key = TypeVar("_Key", bound=Hashable)

(_VENDOR,) = columns("vendor")


class Table(Struct, frozen=True):
    """A row a job. `state` and `batch` have a column for each moment of the step."""

    jobs: Sequence[Job]
    estimates: Sequence[MemoryEstimate]
    parameters: Sequence[Parameters]
    features: Array
    state: Array
    batch: Array
    capacity: Array  # bytes
    work: Array
    fastest: Array  # seconds of a step at the GPUs' peak rate
    # On the `reference_gpu`. Speed is corrected from these, so that neither a faster link nor a
    # faster card with the same chip can be given a worse correction.
    reference_features: Array
    reference_rates: Array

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
            [self.estimates[row] for row in rows],
            [self.parameters[row] for row in rows],
            self.features[rows],
            self.state[rows],
            self.batch[rows],
            self.capacity[rows],
            self.work[rows],
            self.fastest[rows],
            self.reference_features[rows],
            self.reference_rates[rows],
        )


def tabulate(jobs: Sequence[Job], ranks: Sequence[Any] | None = None) -> Table:
    """`ranks` says whose memory to estimate, where it is not the fullest rank's."""
    if ranks is None:
        estimates = [estimate_memory(job) for job in jobs]
    else:
        estimates = [estimate_memory(job, rank) for job, rank in zip(jobs, ranks, strict=True)]
    width = max((len(estimate.moments) for estimate in estimates), default=1)
    sums: list[float] = []
    for estimate in estimates:
        for moment in estimate.moments:
            sums += (sum(moment.state.values()), sum(moment.batch.values()))
        sums += (0.0, 0.0) * (width - len(estimate.moments))
    both = np.array(sums, dtype=np.float64).reshape(len(jobs), width, 2)
    features = features_of(jobs)
    work = np.array([work_of(job) for job in jobs], dtype=np.float64).reshape(-1, len(WORK))
    peak = work[:, WORK.index("peak_flops")] * work[:, WORK.index("gpus")]
    rates = [rates_on(job, reference_gpu(job.hardware)) for job in jobs]
    return Table(
        jobs,
        estimates,
        [parameters_of(job) for job in jobs],
        features,
        both[:, :, 0],
        both[:, :, 1],
        np.array([gpu_of(job.hardware).memory_gib * GIB for job in jobs], dtype=np.float64),
        work,
        np.array([model_flops(job) for job in jobs], dtype=np.float64) / peak,
        on_reference_gpus(features, jobs),
        np.array(rates, dtype=np.float64).reshape(-1, len(Rates._fields)),
    )


def rows_by(keys: Iterable[_Key]) -> dict[_Key, Index]:
    """The rows of each key, with the keys in the order in which they first come."""
    members: dict[_Key, list[int]] = {}
    for row, key in enumerate(keys):
        members.setdefault(key, []).append(row)
    return {key: np.array(rows, dtype=np.intp) for key, rows in members.items()}
