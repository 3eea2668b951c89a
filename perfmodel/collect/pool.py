"""The jobs that a collection chooses among, and those whose predictions it is for."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.predictor.table import Mask, Table, tabulate
from perfmodel.predictor.trees import Array
from perfmodel.runs.identity import digest
from perfmodel.spec.job import Job

_KEY_DIGITS = 16
_OWN_SHARE = 0.5  # of all the weight, for the user's job itself


class Pool(Struct, frozen=True):
    """A row a job."""

    table: Table
    keys: list[str]
    offered: Mask  # those that may be run
    weight: Array  # how much each one's error matters


def key_of(job: Job) -> str:
    """The same for two jobs that differ only in what no measurement depends on."""
    model, hardware = replace(job.model, name=None), replace(job.hardware, host_memory_gib=None)
    return digest(replace(job, model=model, hardware=hardware))[:_KEY_DIGITS]


def pool_of(jobs: Sequence[Job], own: Job | None = None) -> Pool:
    """`own` is the user's job, whose error matters most even if it is too large to be run."""
    distinct = {key_of(job): job for job in jobs}
    offered = len(distinct)
    if own:
        distinct.setdefault(key_of(own), own)
    keys = list(distinct)
    weight = np.ones(len(keys))
    if own:
        weight[keys.index(key_of(own))] += offered * _OWN_SHARE / (1 - _OWN_SHARE)
    return Pool(tabulate(list(distinct.values())), keys, np.arange(len(keys)) < offered, weight)
