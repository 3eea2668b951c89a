"""Fits the allocator's constants to measured runs.

Each constant is its prior times a factor, whose logarithm is shrunk to 0. Sources count alike,
but for those with only a few rows.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit, huber

from perfmodel.physics.memory import allocator, estimate_memory, peak_bytes
from perfmodel.physics.memory.allocator import CACHED, CONTEXT, DEFAULT_CONSTANTS, STRANDED
from perfmodel.physics.memory.pipeline import Which
from perfmodel.physics.speed import Prior
from perfmodel.predictor.trees import Array
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job
from perfmodel.spec.run import GIB, Run, memory_labels
from perfmodel.training.fit_constants import Constants, deviance, fit_constants

PRIOR_SPREAD = 0.5  # of the logarithm of a factor
# Better known than the rest: the driver's and NCCL's sizes, and that a pool holds its own blocks.
NARROWER = {"context": 0.2, "communicator": 0.2, "side_streams": 0.05}
NOISE = 0.03  # relative error of a sound label; larger errors count linearly
FULL_SOURCE = 10  # labels with which a source has half its weight
SOURCE_EVIDENCE = 5.0  # independent labels that a whole source is worth
NEARLY_FULL = 0.95  # of the GPU: from here on, the allocator has had to give its cache back
EDGE = 0.25  # outcomes further than this from the GPU's capacity say nothing about stranding
EDGE_WIDTH = 0.02  # of the logistic curve from "fits" to "out of memory"
WRONG_OUTCOMES = 0.02  # jobs that are described wrongly, or fail for another reason


class Drivers(NamedTuple):
    """What multiplies each constant, for one job."""

    allocated: float
    capacity: float
    cached: tuple[float, ...]
    context: tuple[float, ...]
    stranded: tuple[float, ...]


@lru_cache(maxsize=1 << 15)
def drivers_of(job: Job, rank: Which) -> Drivers:
    estimate = estimate_memory(job, rank)
    churn = max(estimate.churn, key=sum)
    return Drivers(
        peak_bytes(estimate),
        gpu_of(job.hardware).memory_gib * GIB,
        allocator.cache_drivers(job, churn),
        allocator.context_drivers(job),
        allocator.stranded_drivers(job, churn),
    )


def fit_allocator(runs: Sequence[Run]) -> Constants:
    """From the runs that used PyTorch's allocator on a GPU."""
    on_gpus = [r for r in runs if r.job.hardware.gpu != "cpu" and allocator.waste_share(r.job)]
    constants = DEFAULT_CONSTANTS | _fit_cache(on_gpus)
    return constants | _fit_stranded(on_gpus, constants)


def _priors(names: Iterable[str]) -> dict[str, Prior]:
    return {
        name: Prior(DEFAULT_CONSTANTS[name], NARROWER.get(name, PRIOR_SPREAD)) for name in names
    }


def _weights(sources: list[str]) -> Array:
    counts = Counter(sources)
    return np.array([SOURCE_EVIDENCE / (counts[source] + FULL_SOURCE) for source in sources])


def _fit_cache(runs: Sequence[Run]) -> Constants:
    """From the reserved and the device memory, under a Huber loss."""
    rows, sources = [], []
    for run in runs:
        labels = memory_labels(run)
        for kind, label in labels.items():
            if kind not in ("reserved", "device"):
                continue
            job = drivers_of(run.job, run.measured.rank)
            if label < NEARLY_FULL * job.capacity:
                context = job.context if kind == "device" else (0.0, 0.0)
                rows.append((label, labels.get("allocated", job.allocated), *job.cached, *context))
                sources.append(run.source)
    if not rows:
        return {}
    table, weights = np.array(rows), _weights(sources)
    measured, allocated, drivers = table[:, 0], table[:, 1], table[:, 2:]

    def residuals(constants: Constants) -> Array:
        errors = np.log((allocated + drivers @ list(constants.values())) / measured)
        return deviance(-weights * huber(1.0, errors / NOISE), errors)

    return fit_constants(_priors([*CACHED, *CONTEXT]), residuals)


def _fit_stranded(runs: Sequence[Run], constants: Constants) -> Constants:
    """From which jobs near the capacity ran out of memory.

    A source with no OOM is left out: its jobs were chosen because they fit.
    """
    judged = [run for run in runs if "outcome" not in run.set_aside]
    with_ooms = {run.source for run in judged if run.measured.outcome == "oom"}
    rows, sources = [], []
    for run in judged:
        if run.source not in with_ooms or run.measured.outcome == "failed":
            continue
        job = drivers_of(run.job, "fullest")
        context = sum(constants[name] * n for name, n in zip(CONTEXT, job.context, strict=True))
        shares = [size / job.capacity for size in (job.allocated + context, *job.stranded)]
        if abs(shares[0] - 1) < EDGE:
            rows.append((1.0 if run.measured.outcome == "oom" else -1.0, *shares))
            sources.append(run.source)
    if not rows:
        return {}
    table, weights = np.array(rows), _weights(sources)
    side, unstranded, drivers = table[:, 0], table[:, 1], table[:, 2:]

    def residuals(stranded: Constants) -> Array:
        needed = unstranded + drivers @ list(stranded.values())
        agrees = expit(side * (needed - 1) / EDGE_WIDTH)
        return deviance(weights * np.log((WRONG_OUTCOMES + agrees) / (WRONG_OUTCOMES + 1)))

    return fit_constants(_priors(STRANDED), residuals)
