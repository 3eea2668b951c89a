"""From the prior's terms to the three kinds of peak memory, with learned factors on the terms."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from perfmodel.physics.memory.allocator import Slack, slack_of
from perfmodel.predictor.table import Index, Memories, Table
from perfmodel.predictor.trees import Array
from perfmodel.spec.run import GIB

KINDS = ("allocated", "reserved", "device")
ALLOCATED, RESERVED, DEVICE = range(3)
# What the trees and a calibration may scale. They give the natural logarithm of each factor.
FACTORS = ("state", "batch", "cached", "context")
TAGS = tuple(f"is_{name}" for name in FACTORS)
# A plausible error in the first two. Weights and optimizer states are counted far more surely than
# what a batch leaves behind, which depends on kernels that a job does not name.
_PLAUSIBLE = np.array([0.13, 0.3, 0.0, 0.0])
_UNCOUNTED = 0.75 * GIB  # libraries' buffers and the like, which weigh most on a small job
USUAL_EXCESS = 0.25


class Peaks(Struct, frozen=True):
    """Bytes on the fullest GPU, a row a job."""

    bytes: Array  # a column for each of KINDS
    needed: Array  # the least device memory with which the job survives
    moment: Index  # at which the allocated memory peaks
    shares: Array  # [job, kind, factor]: d log(bytes) / d log(factor)
    capped: Array  # 1 where the GPU's capacity is what limits the reserved memory


def allocator_of(memory: Memories, constants: Mapping[str, float]) -> Array:
    """Each job's `Slack`."""
    pairs = zip(memory.jobs, memory.estimates, strict=True)
    sizes = [size for job, estimate in pairs for size in slack_of(job, estimate, constants)]
    return np.array(sizes, dtype=np.float64).reshape(-1, len(Slack._fields))


def factor_rows(stack: Array) -> Array:
    """The trees' input: each job's features once for each factor, with tags that say which."""
    tags = np.tile(np.eye(len(FACTORS)), (len(stack), 1))
    return np.hstack([np.repeat(stack, len(FACTORS), axis=0), tags])


def peaks_of(memory: Memories, allocator: Array, log_factors: Array) -> Peaks:
    """Sums and maxima of positive terms only, so the result is as monotone as the prior."""
    rows = np.arange(len(allocator))
    factor = np.exp(log_factors)
    cached, stranded, context = allocator.T
    cached, context = cached * factor[:, 2], context * factor[:, 3]
    state, batch = memory.state * factor[:, :1] + memory.pool, memory.batch * factor[:, 1:2]
    moment = (state + batch).argmax(axis=1)
    terms = np.stack([state[rows, moment], batch[rows, moment], cached, context], axis=1)

    allocated = terms[:, 0] + terms[:, 1]
    needed = allocated + stranded + context
    # When the GPU is full, PyTorch frees its cached blocks and tries again.
    ceiling = np.maximum(memory.capacity, needed) - context
    reserved = np.minimum(allocated + cached, ceiling)

    counted = terms[:, None, :] * np.tri(len(FACTORS))[1:]
    return Peaks(
        np.stack([allocated, reserved, reserved + context], axis=1),
        needed,
        moment,
        counted / counted.sum(axis=2, keepdims=True),
        (allocated + cached > ceiling).astype(np.float64),
    )


def plausible_excess(table: Table, allocator: Array, log_factors: Array, peaks: Peaks) -> Array:
    """The share by which each job might allocate more, over that of a usual job."""
    worse = peaks_of(table.memory, allocator, log_factors + _PLAUSIBLE)
    most = worse.bytes[:, ALLOCATED] + _UNCOUNTED * ~table.on_cpu
    return np.asarray((most / peaks.bytes[:, ALLOCATED] - 1) / USUAL_EXCESS)
