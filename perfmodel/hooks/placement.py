"""Completes a draft's hardware from the machine that the script runs on."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from perfmodel.hooks.device import Seat
from perfmodel.hooks.guard import Unanswerable
from perfmodel.machine.gpus import card_fields, catalogue_card
from perfmodel.machine.host import host_memory_bytes
from perfmodel.probe.world import World
from perfmodel.readers.merge import GPUS, NODES, whole_number
from perfmodel.spec.draft import Draft, Guess
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.gpus import cards_meant, find_gpu
from perfmodel.spec.run import GIB

GPU, MEMORY, HOST = "hardware.gpu", "hardware.memory_gib", "hardware.host_memory_gib"
NOTICEABLE_BYTES = GIB // 4  # of other processes' memory; a desktop takes about this much
_SPLITS = ("parallel.dp", "parallel.tp", "parallel.pp", "parallel.cp")


def count_fields(draft: Draft, world: World, visible: int) -> dict[str, Any]:
    """How many GPUs the job has, unless the draft says."""
    fields = draft.fields
    if GPUS in fields:
        return {}
    if world.size > 1:
        return world_fields(world)
    # One process is one GPU, unless it is about to start others: a sharded job must be.
    sharded = whole_number(fields, "parallel.zero") or fields.get("parallel.engine", "ddp") != "ddp"
    laid_out = any((whole_number(fields, name) or 1) > 1 for name in (*_SPLITS, NODES))
    return {GPUS: visible} if sharded and visible and not laid_out else {}


def world_fields(world: World) -> dict[str, Any]:
    """A job has no words for nodes of unlike sizes, so those are left out."""
    even = world.nodes and world.size % world.nodes == 0
    return {GPUS: world.size} | ({NODES: world.nodes} if even else {})


def place(draft: Draft, world: World, seats: Sequence[Seat]) -> None:
    """Fill in the kind of GPU and its free memory, in place. What the user states stands."""
    fields = draft.fields
    seat = min(seats, key=lambda seat: seat.room_bytes or math.inf, default=None)
    stated = _catalogue_name(fields[GPU]) if GPU in fields else None
    if stated == "cpu" or (seat is None and stated is None):
        fields |= {**cpu_fields(world), **fields}
        return
    if seat is None:
        return
    if stated not in (None, _catalogue_name(seat.gpu.name)):
        text = f"This is for the job's {stated}, but here is a {seat.gpu.name}."
        draft.warnings.append(text)
        here = catalogue_card(seat.gpu)
        if here and here in cards_meant(str(fields[GPU])) and MEMORY not in fields:
            draft.guesses.append(Guess(text, {MEMORY: here.memory_gib}))
        return
    try:
        card = card_fields(seat.gpu, seat.room_bytes)
    except InvalidJob as error:
        if stated is None:
            raise Unanswerable(str(error)) from None
        return
    if MEMORY not in fields:
        if seat.taken_bytes > NOTICEABLE_BYTES:
            draft.warnings.append(
                f"Other processes hold {seat.taken_bytes / GIB:.1f} GiB of GPU {seat.gpu.index}."
            )
        draft.guesses += _room_guess(seat, seats, stated)
    if host := host_memory_bytes():
        card[HOST] = round(host / GIB, 1)
    fields |= {**card, **fields}


def _room_guess(fullest: Seat, seats: Sequence[Seat], stated: str | None) -> list[Guess]:
    most = min(math.inf if seat.most_bytes is None else seat.most_bytes for seat in seats)
    if stated:  # the user's word for the card bounds what the driver leaves open
        most = min(most, find_gpu(stated)[0].memory_gib * GIB)
    if most <= (fullest.room_bytes or 0):
        return []
    return [Guess(fullest.caveat, None if most == math.inf else {MEMORY: most / GIB})]


def cpu_fields(world: World) -> dict[str, Any]:
    """The ranks of a node share its RAM."""
    host = host_memory_bytes()
    per_node = -(-world.size // (world.nodes or 1))
    return {GPU: "cpu"} | ({MEMORY: round(host / per_node / GIB, 2)} if host else {})


def _catalogue_name(name: object) -> str:
    with suppress(InvalidJob):
        return find_gpu(str(name))[0].name
    return str(name)
