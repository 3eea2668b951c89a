"""What a bundle says of how it was made."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np

from perfmodel.physics import speed
from perfmodel.physics.memory import allocator
from perfmodel.predictor.peaks import allocator_of
from perfmodel.predictor.run_table import RunTable
from perfmodel.training.dataset import data_hash
from perfmodel.training.settings import Settings


def about(run_table: RunTable, settings: Settings) -> dict[str, Any]:
    return {
        "data_hash": data_hash(run_table.runs),
        "runs": dict(sorted(Counter(run.source for run in run_table.runs).items())),
        "settings": msgspec.to_builtins(settings),
        "fingerprint": fingerprint(run_table),
    }


def fingerprint(run_table: RunTable) -> list[float]:
    """Numbers that move when the features or the prior of any run do.

    Compare them with a tolerance: a hash would differ between machines that round differently.
    """
    table = run_table.table
    arrays = (
        table.features,
        table.memory.state,
        table.memory.batch,
        table.memory.capacity,
        speed.step_terms(table.work, speed.DEFAULT_CONSTANTS),
        allocator_of(table.memory, allocator.DEFAULT_CONSTANTS),
    )
    return [float(np.log1p(array).sum() / len(table)) for array in arrays]
