"""Which of how many processes this one is, as its launcher says."""

import os
import sys
from typing import Any, NamedTuple

# The variables for rank, size, local rank and local size. Slurm's are those of a job step: a batch
# script has SLURM_NTASKS too, but is one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),  # torchrun, accelerate
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)


class World(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int | None = None  # None where the launcher doesn't say


def world() -> World:
    """From torch.distributed if the script has started it, and else from the environment."""
    launched = _from_environment()
    distributed = running_distributed()
    if distributed is None:
        return launched
    rank, size = distributed.get_rank(), distributed.get_world_size()
    if size == launched.size:
        return World(rank, size, launched.local_rank, launched.nodes)
    return World(rank, size, _number("LOCAL_RANK", rank))


def is_launched() -> bool:
    """Whether the world's size is a fact. A process that no launcher started may yet start more."""
    return bool(running_distributed()) or any(_number(size) for _, size, _, _ in _LAUNCHERS)


def running_distributed() -> Any:
    """torch.distributed, if the script has joined its ranks."""
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if joined else None


def _from_environment() -> World:
    for rank, size, local_rank, local_size in _LAUNCHERS:
        count = _number(size)
        if not count:
            continue
        per_node = _number(local_size) or _number("LOCAL_SIZE")  # the second is DeepSpeed's
        nodes = -(-count // per_node) if per_node else _number("SLURM_STEP_NUM_NODES")
        local = _number(local_rank)
        return World(_number(rank, local), count, local, nodes or None)
    return World()


def _number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default
