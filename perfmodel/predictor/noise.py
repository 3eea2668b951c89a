"""What makes one job's error likelier to be large than another's.

    width = the width at its level of support x product of factor_k ^ trait_k

A trait is between 0 and 1. `perfmodel train` fits the factors to lineages that were held out.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from perfmodel.physics.speed import TIME_TERMS
from perfmodel.predictor.trees import Array
from perfmodel.spec.job import Job

UNNAMED = "unknown framework"
_OF_A_JOB = (UNNAMED, "experts", "images", "compile", "quantised", "offload", "narrow precision")
# Shares of the step, by words in the names of its terms.
_OF_A_STEP = {
    "traffic": ("traffic", "bubble", "other GPUs"),
    "host": ("host", "offload"),
    "memory-bound": ("memory-bound",),
    "generation": ("generation",),
}
_IN_STEP = np.array(
    [[any(word in term for word in words) for words in _OF_A_STEP.values()] for term in TIME_TERMS]
)
CACHED = "cached"  # the figure holds the allocator's cache: reserved and device memory do
TRAITS = {"memory": (*_OF_A_JOB, CACHED), "speed": (*_OF_A_JOB, *_OF_A_STEP)}


def job_traits(jobs: Sequence[Job]) -> Array:
    rows = [
        (
            job.framework == "other",
            job.model.experts > 0,
            job.training.images > 0,
            job.training.compile,
            job.training.quantization is not None,
            bool(job.training.offload),
            job.training.precision in ("fp8", "fp4"),
        )
        for job in jobs
    ]
    return np.array(rows, dtype=np.float64).reshape(-1, len(_OF_A_JOB))


def memory_traits(of_jobs: Array, is_cached: Array | bool) -> Array:
    return np.column_stack([of_jobs, np.broadcast_to(is_cached, len(of_jobs))])


def speed_traits(of_jobs: Array, terms: Array) -> Array:
    return np.hstack([of_jobs, terms @ _IN_STEP / terms.sum(axis=1)[:, None]])


def widening(quantity: str, traits: Array, factors: Mapping[str, float]) -> Array:
    logs = np.log([factors.get(name, 1.0) for name in TRAITS[quantity]])
    return np.asarray(np.exp(traits @ logs))
