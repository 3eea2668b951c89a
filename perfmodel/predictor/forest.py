"""One LightGBM model for each framework.

In a single model, a split learnt on one stack lands on another's jobs wherever the two happen to
share a size or a node count. Kept apart, a framework that was never measured gets the prior alone.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from perfmodel.predictor.table import Mask, rows_by
from perfmodel.predictor.trees import Array, Trees
from perfmodel.spec.job import Job


def group_of(job: Job, by_cluster: bool) -> str:
    """A name that can stand in a file's. A named cluster's speed is its own, and no one else's."""
    cluster = job.hardware.cluster
    if not (by_cluster and cluster):
        return job.framework
    return f"{job.framework}-{hashlib.sha256(cluster.encode()).hexdigest()[:8]}"


class Forest:
    def __init__(self, groups: Mapping[str, Trees] | None = None) -> None:
        self.groups = {name: trees for name, trees in (groups or {}).items() if trees.text}

    def knows(self, jobs: Sequence[Job]) -> Mask:
        return np.array([self._group(job) in self.groups for job in jobs], dtype=np.bool_)

    def of_a_cluster(self, jobs: Sequence[Job]) -> Mask:
        """Whether each job names a cluster that has trees of its own."""
        return np.array([self._group(job) != job.framework for job in jobs], dtype=np.bool_)

    def predict(self, jobs: Sequence[Job], rows: Array) -> Array:
        """Scores of the shape of `rows` without its last axis. The first axis is the jobs'."""
        scores = np.zeros(rows.shape[:-1])
        for group, own in rows_by(map(self._group, jobs)).items():
            if trees := self.groups.get(group):
                flat = trees.predict(rows[own].reshape(-1, rows.shape[-1]))
                scores[own] = flat.reshape(len(own), *rows.shape[1:-1])
        return scores

    def _group(self, job: Job) -> str:
        group = group_of(job, by_cluster=True)
        return group if group in self.groups else job.framework
