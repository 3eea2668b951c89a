"""What a collective puts on the links inside a node, and on the network between nodes."""

import math
from typing import NamedTuple

from perfmodel.spec.gpu import Gpu
from perfmodel.spec.job import Hardware

_NODE = 8
# The model of NCCL's graph/tuning.cc: a start, and a delay for each hop of the ring or tree.
_START_S = 15e-6
_LINK_HOP_S = 1.5e-6
_NETWORK_HOP_S = 10e-6


class Traffic(NamedTuple):
    """Bytes that one GPU sends."""

    inside: float = 0.0  # over NVLink or PCIe, by collectives that stay inside a node
    link: float = 0.0  # over the same, by those that span nodes
    network: float = 0.0  # and over its network port, at the same time
    latency: float = 0.0  # seconds

    def plus(self, other: "Traffic", times: float = 1) -> "Traffic":
        return Traffic(
            self.inside + other.inside * times,
            self.link + other.link * times,
            self.network + other.network * times,
            self.latency + other.latency * times,
        )


class Fabric(NamedTuple):
    domain: float  # GPUs joined by the link
    mesh: bool

    def local(self, ranks: float, stride: float) -> float:
        """A group's members in one domain. Ranks are numbered as in Megatron: tp, cp, dp, pp."""
        return min(ranks, max(self.domain / stride, 1))

    def carry(self, link: float, sharers: float, network: float, latency: float) -> Traffic:
        """In a mesh, bytes among a few GPUs count for more, as the other wires stay idle."""
        if sharers <= 1:
            link = 0.0
        elif self.mesh:
            link /= min(sharers / _NODE, 1)
        return Traffic(0.0, link, network, latency) if network else Traffic(link, latency=latency)


NO_TRAFFIC = Traffic()


def fabric_of(gpu: Gpu, hardware: Hardware) -> Fabric:
    per_node = hardware.gpus / hardware.nodes
    domain = gpu.link_domain if gpu.link_domain > _NODE and gpu.vendor != "cpu" else per_node
    return Fabric(domain, gpu.mesh and gpu.interconnect == "nvlink")


def gather(fabric: Fabric, size: float, ranks: float, stride: float, calls: float) -> Traffic:
    """All-gathers or reduce-scatters of `size` bytes in all, on rings (Thakur et al. 2005).

    NCCL lays a ring through each member's network port, so a node's members add theirs up.
    """
    if ranks <= 1:
        return NO_TRAFFIC
    local, sent = fabric.local(ranks, stride), size * (ranks - 1) / ranks
    latency = _START_S + (ranks - 1) * _LINK_HOP_S + (ranks / local - 1) * _NETWORK_HOP_S
    return fabric.carry(sent, local, sent / local if local < ranks else 0.0, latency * calls)


def all_reduce(fabric: Fabric, size: float, ranks: float, stride: float, calls: float) -> Traffic:
    """A reduce-scatter and an all-gather; between nodes, up a tree and down again."""
    traffic = gather(fabric, 2 * size, ranks, stride, 2 * calls)
    local = fabric.local(ranks, stride)
    if ranks <= local:
        return traffic
    tree = _START_S + (local - 1) * _LINK_HOP_S + math.log2(ranks / local) * _NETWORK_HOP_S
    return traffic._replace(latency=min(traffic.latency, 2 * calls * tree))


def all_to_all(fabric: Fabric, size: float, ranks: float, stride: float, calls: float) -> Traffic:
    """Each GPU deals `size` bytes evenly over its group, through its own network port alone."""
    if ranks <= 1:
        return NO_TRAFFIC
    local = fabric.local(ranks, stride)
    latency = (_START_S + (ranks > local) * _NETWORK_HOP_S) * calls
    return fabric.carry(size * (local - 1) / ranks, local, size * (ranks - local) / ranks, latency)


def relayed(
    fabric: Fabric, to_ranks: float, to_nodes: float, ranks: float, stride: float, calls: float
) -> Traffic:
    """An all-to-all that crosses the network once for each node, and fans out inside it."""
    local = fabric.local(ranks, stride)
    latency = (_START_S + (ranks > local) * _NETWORK_HOP_S) * calls
    inside, between = to_ranks * (local - 1) / local, to_nodes * (ranks - local) / ranks
    return fabric.carry(inside, local, between, latency)


def send(fabric: Fabric, size: float, ranks: float, stride: float, calls: float) -> Traffic:
    """Each GPU of a chain to its neighbour. The chain waits for the slowest of its hops."""
    local = fabric.local(ranks, stride)
    latency = (_START_S + (ranks > local) * _NETWORK_HOP_S) * calls
    return fabric.carry(size, min(local, 2), size if local < ranks else 0.0, latency)
