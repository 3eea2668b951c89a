"""The GPU of this process, and how much of it is the job's to use."""

import math
import os

from msgspec import Struct

from perfmodel.machine.gpus import (
    UNBELIEVABLE,
    installed_gpus,
    local_gpus,
    most_bytes,
    possible_gpus,
)
from perfmodel.machine.local_gpu import LocalGpu
from perfmodel.probe.cuda import running_cuda, used_devices, uuid_of
from perfmodel.probe.world import World

# A container hides which process is ours. Its CUDA context is then taken to be this large.
_CONTEXT_BYTES = 500 << 20


class Seat(Struct, frozen=True):
    """`room_bytes` is what is free, and what this process holds already."""

    gpu: LocalGpu
    visible: int
    room_bytes: int | None
    most_bytes: float | None  # the room at best, where any of this is a guess; None if unbounded
    caveat: str  # why it may be more than `room_bytes`

    @property
    def taken_bytes(self) -> int:
        """By other processes."""
        return (self.gpu.total_bytes or 0) - (self.room_bytes or 0)


def own_seat(world: World, idle: bool = False) -> Seat | None:
    """With `idle`, the GPU is taken to have no other process."""
    installed = installed_gpus()
    gpus = local_gpus(installed)
    if not gpus:
        return None
    device = next(iter(used_devices()), None)
    gpu = gpus[(world.local_rank if device is None else device) % len(gpus)]
    possible = possible_gpus(installed)
    if device is not None:
        possible = _identified(device, gpu, possible)
        gpu = gpu if gpu in possible else possible[0]
    room, most = _room(gpu, device, idle)
    caveat = "The driver doesn't say how much of the GPU's memory is the job's."
    if len(possible) > 1:
        # The ranks of a node have a GPU each, so at best the nth has the nth roomiest.
        rooms = sorted((_room(other, device, idle)[1] for other in possible), reverse=True)
        most = rooms[world.local_rank % len(rooms)]
        caveat = (
            f"The job is taken to run on GPU {gpu.index} ({gpu.name}), and another has more room. "
            "Check after the model is on its GPU."
        )
    if most == math.inf:
        return Seat(gpu, len(gpus), room, None, f"{UNBELIEVABLE} Give memory_gib=N.")
    return Seat(gpu, len(gpus), room, most, caveat)


def _identified(device: int, by_number: LocalGpu, possible: list[LocalGpu]) -> list[LocalGpu]:
    """The GPUs that a device of torch's may be."""
    cuda, uuid = running_cuda(), uuid_of(device)
    if same := [gpu for gpu in possible if gpu.uuid.endswith(uuid)]:
        return same
    if len({gpu.name for gpu in possible}) == 1:
        return [by_number]
    return [gpu for gpu in possible if gpu.name == cuda.get_device_name(device)] or possible


def _room(gpu: LocalGpu, device: int | None, idle: bool) -> tuple[int | None, float]:
    """The bytes that the job can use, and the most that they may be."""
    total, free = gpu.total_bytes, gpu.free_bytes
    if idle or total is None or free is None:
        return total, most_bytes(gpu, total)
    own = gpu.processes.get(os.getpid(), 0)
    if device is not None and not own:
        reserved, sizes = running_cuda().memory_reserved(device), list(gpu.processes.values())
        if len(sizes) != 1 or sizes[0] < reserved:
            return min(free + reserved + _CONTEXT_BYTES, total), most_bytes(gpu, total)
        own = sizes[0]  # ours, under the id that the host gave it
    room = min(free + own, total)
    return room, most_bytes(gpu, room)
