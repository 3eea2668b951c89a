"""Runs as arrays of labels, beside their jobs' table."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.predictor.peaks import KINDS, RESERVED, allocator_of
from perfmodel.predictor.table import Index, Mask, Table, tabulate
from perfmodel.predictor.trees import Array
from perfmodel.spec.run import Run, memory_labels, speed_label

OK, OOM, FAILED, UNUSABLE = range(4)
_OUTCOMES = {"ok": OK, "oom": OOM, "failed": FAILED}


class RunTable(Struct, frozen=True):
    """A row a run, with NaN for what it does not say."""

    runs: Sequence[Run]
    table: Table
    measured_rank: Table  # the same jobs, on the rank whose memory was measured
    seconds: Array
    bytes: Array  # a column for each of KINDS
    outcome: Index

    def __len__(self) -> int:
        return len(self.runs)

    def allocator(self, constants: Mapping[str, float]) -> Array:
        """The allocator's slack on the rank whose memory was measured."""
        return allocator_of(self.measured_rank.memory, constants)

    @property
    def has_speed(self) -> Mask:
        return np.isfinite(self.seconds)

    @property
    def has_memory(self) -> Mask:
        """The runs that have a memory label."""
        return np.asarray(np.isfinite(self.bytes).any(axis=1))

    def unnamed(self) -> "RunTable":
        """The same runs, had their jobs not named a framework."""
        return tabulate_runs([replace(r, job=replace(r.job, framework="other")) for r in self.runs])

    def without(self, rows: Index) -> "RunTable":
        return self.take(np.delete(np.arange(len(self)), rows))

    def take(self, which: Index | Mask) -> "RunTable":
        rows = np.arange(len(self))[which]
        table = self.table.take(rows)
        return RunTable(
            [self.runs[row] for row in rows],
            table,
            table if self.measured_rank is self.table else self.measured_rank.take(rows),
            self.seconds[rows],
            self.bytes[rows],
            self.outcome[rows],
        )


def tabulate_runs(runs: Sequence[Run]) -> RunTable:
    jobs, ranks = [run.job for run in runs], [run.measured.rank for run in runs]
    table = tabulate(jobs)
    memory = np.full((len(runs), len(KINDS)), np.nan)
    for row, run in enumerate(runs):
        labels = memory_labels(run)
        # A figure of unknown kind is taken as the middle one of the three.
        memory[row, RESERVED] = labels.pop("unknown", np.nan)
        for kind, size in labels.items():
            memory[row, KINDS.index(kind)] = size
    outcomes = [
        UNUSABLE if "outcome" in run.set_aside else _OUTCOMES[run.measured.outcome] for run in runs
    ]
    return RunTable(
        runs,
        table,
        table if set(ranks) <= {"fullest"} else tabulate(jobs, ranks),
        np.array([speed_label(run) or np.nan for run in runs], dtype=np.float64),
        memory,
        np.array(outcomes, dtype=np.intp),
    )
