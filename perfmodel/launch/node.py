"""Runs the user's command on a node of a Slurm job: `python -m perfmodel.launch.node ORDER`."""

import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from perfmodel.launch.command import Order
from perfmodel.launch.command_launcher import finish, start
from perfmodel.launch.launcher import Refused
from perfmodel.spec.home import write_whole

_PORTS = range(20000, 30000)  # below those that Linux hands out; jobs that share a node differ


class Ending(msgspec.Struct, frozen=True):
    """How the command ended on a node. No `status` means a time-out."""

    at: float
    node: int
    status: int | None = None
    refused: str | None = None


def endings(folder: Path) -> list[Ending]:
    """Those that went wrong first, and of them the earliest: the others only followed."""
    found = [msgspec.json.decode(path.read_bytes(), type=Ending) for path in folder.glob("end-*")]
    return sorted(found, key=lambda ending: (ending.status == 0, ending.at))


def meeting_variables(slurm: Mapping[str, str], per_node: int, program: str) -> dict[str, str]:
    """What torchrun, Lightning and LLaMA-Factory read to find the other nodes."""
    nodes, rank = slurm["SLURM_JOB_NUM_NODES"], slurm["SLURM_NODEID"]
    plain = {
        "MASTER_ADDR": slurm["SLURM_LAUNCH_NODE_IPADDR"],  # srun was started on the first node
        "MASTER_PORT": str(_PORTS[int(slurm["SLURM_JOB_ID"]) % len(_PORTS)]),
        "NNODES": nodes,
        "NODE_RANK": rank,
        "NPROC_PER_NODE": str(per_node),
    }
    variables = plain | {f"PET_{name}": value for name, value in plain.items()}
    variables["SLURM_JOB_NAME"] = "interactive"  # or Lightning takes each task for a rank
    # A bare script is itself the rank. With these, `trl` would take its own child's place.
    if per_node == 1 and nodes != "1" and Path(program).name.startswith("python"):
        variables |= {"RANK": rank, "WORLD_SIZE": nodes, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return variables


def _main(path: Path, per_node: int) -> None:
    """With no processes `per_node`, the command starts its own tasks."""
    order = msgspec.json.decode(path.read_bytes(), type=Order)
    meeting = meeting_variables(os.environ, per_node, order.words[0]) if per_node else {}
    node = int(meeting.get("NODE_RANK", 0))
    try:
        status = finish(start(order, meeting), order.timeout_s)
        ending = Ending(time.time(), node, status)
    except Refused as refusal:
        ending = Ending(time.time(), node, refused=str(refusal))
    write_whole(path.with_name(f"end-{node}"), msgspec.json.encode(ending))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
