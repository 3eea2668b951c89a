"""The time of one optimizer step: a job's work, and the few constants that are fitted to runs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfmodel.physics.speed.work import PLACES, WORK

Array = NDArray[np.float64]


class Prior(NamedTuple):
    """What is believed of a constant before any run is seen."""

    value: float
    spread: float  # the standard deviation of its logarithm
    most: float = np.inf


PRIORS = {
    # Shares of the best rate. Their bounds keep every job below the GPU's peak.
    "matrix_efficiency": Prior(0.92, 0.08, 1.0),
    "hopper_sustained": Prior(0.90, 0.10, 1.0),
    "blackwell_sustained": Prior(0.85, 0.15, 1.0),
    "narrow_relief": Prior(1.0, 0.10, 1.25),  # fp8 and fp4 throttle less, or more, than 16 bits
    "attention_efficiency": Prior(0.95, 0.15, 1.3),
    "memory_efficiency": Prior(0.80, 0.20, 1.0),
    "dequantise_efficiency": Prior(0.80, 0.40),
    # How much of these two a product cannot hide behind its arithmetic.
    "roofline_sharpness": Prior(1.5, 0.25),
    "last_wave_exposed": Prior(0.70, 0.50),
    # The host.
    "call_s": Prior(10e-6, 0.30),
    "hook_call_s": Prior(10e-6, 0.50),
    "race_sharpness": Prior(6.0, 0.30),  # the higher, the better host and GPU run side by side
    "step_s": Prior(3e-3, 0.50),
    # Shares of a link's nominal bandwidth.
    "nvlink_efficiency": Prior(0.70, 0.20, 1.0),
    "network_efficiency": Prior(0.70, 0.25, 1.0),
    "pcie_efficiency": Prior(0.50, 0.40, 1.0),
    "through_host_efficiency": Prior(0.60, 0.40, 1.0),
    "pcie_crowding": Prior(0.50, 0.40),  # bandwidth falls with this power of the GPUs in a node
    "latency_scale": Prior(1.0, 0.50),
    # Overlapped traffic still takes multiprocessors and memory bandwidth from the kernels.
    "overlap_exposed": Prior(0.20, 0.50, 1.0),
    "tp_overlap_exposed": Prior(0.40, 0.40, 1.0),
    "jitter": Prior(0.01, 0.50),  # share of a step lost for each doubling of the GPUs
}
DEFAULT_CONSTANTS = {name: prior.value for name, prior in PRIORS.items()}

TIME_TERMS = (
    "matrix products",
    "attention",
    "memory-bound kernels",
    "recomputation",
    "waiting for the host",
    "optimizer",
    "data-parallel traffic",
    "tensor-parallel traffic",
    "context-parallel traffic",
    "expert traffic",
    "pipeline bubble",
    "waiting for other GPUs",
    "offloading",
)

_BACKWARD_SHARE = 2 / 3
_RACE_SHARPNESS = 4
_LAYERS, _HEAD = slice(2), 2  # among the groups of operators: the layers, run and run again
_OF_EACH_TOKEN = slice(3)  # among the groups of collectives
_TINY = 1e-30
_WORKING_SET = 4  # tensors of the hidden size that a run of element-wise kernels touches

Columns = Mapping[str, Array]
Constants = Mapping[str, float]


def _outlasts(beside: Array, busy: Array, sharpness: float = _RACE_SHARPNESS) -> Array:
    """By how much work that runs beside `busy` prolongs it: a maximum with its corner rounded,
    since the two keep pace in some layers and not in others."""
    longer = np.maximum(np.maximum(beside, busy), _TINY)
    ratio = np.minimum(beside, busy) / longer
    prolonged: Array = longer * (1 + ratio**sharpness) ** (1 / sharpness) - busy
    return prolonged


def _exposed(traffic: Array, busy: Array, overlap: Array, constants: Constants) -> Array:
    """What the step sees of traffic that may run beside `busy` seconds of kernels."""
    stolen = constants["overlap_exposed"] * traffic
    return np.where(overlap > 0, stolen + _outlasts(traffic - stolen, busy), traffic)


def _activation_bandwidth(of: Columns) -> Array:
    """A small activation is still in the cache when the next kernel reads it."""
    hits = 1 / (1 + _WORKING_SET * of["tokens"] * of["hidden_bytes"] / of["cache_size"])
    return 1 / (hits / of["cached_bandwidth"] + (1 - hits) / of["bandwidth"])


def _product_seconds(bandwidth: Array, of: Columns, constants: Constants) -> Array:
    """Arithmetic, idle multiprocessors at the end of each product, and moving the operands."""
    tokens, hopper = of["tokens"], of["throttles_like_hopper"] > 0
    blackwell = of["throttles_like_blackwell"] > 0
    sustained = np.where(hopper, constants["hopper_sustained"], 1)
    sustained = np.where(blackwell, constants["blackwell_sustained"], sustained)
    relieved = (hopper | blackwell) & (of["linear_flops"] > of["matrix_flops"])
    narrow_flops = of["linear_flops"] * np.where(relieved, constants["narrow_relief"], 1)
    flops, unaligned = of["matrix_flops"], of["unaligned_flops"] * np.sqrt(of["logits_at_once"])
    head_flops = np.where(unaligned > 0, np.minimum(flops, unaligned), flops)
    seconds = of["flops"] / np.array([flops, flops, head_flops]) + of["narrow_flops"] / narrow_flops
    seconds *= tokens / (constants["matrix_efficiency"] * sustained)
    depth = tokens * of["depth"] + of["fixed_depth"]
    seconds += depth * (of["idle_flops"] / of["linear_flops"] * constants["last_wave_exposed"])
    operands = tokens * of["operands"] / bandwidth + of["fixed_operands"] / of["bandwidth"]
    operands /= constants["memory_efficiency"]
    return seconds + _outlasts(operands, seconds, constants["roofline_sharpness"])


def _attention_seconds(of: Columns, constants: Constants) -> Array:
    flash = of["flash"] / of["flash_flops"]
    masked = np.maximum(
        of["masked"] / of["masked_flops"], of["masked_as_flash"] / of["flash_flops"]
    )
    written = of["eager"] / of["matrix_flops"] + of["math"] / of["fp32_flops"]
    own = of["product_bytes"] / of["bandwidth"]
    written = np.hypot(written, own) - own  # thin products do their sums while they wait to write
    return (flash + masked + written) * (of["tokens"] / constants["attention_efficiency"])


def _stream_seconds(bandwidth: Array, of: Columns, constants: Constants) -> Array:
    """Memory-bound kernels."""
    tokens = of["tokens"]
    uncached = of["fixed_streamed"] + tokens * of["length"] * of["streamed_by_length"]
    uncached[_LAYERS] += tokens * of["score_bytes"]
    uncached[0] += of["copied"]
    seconds = tokens * of["streamed"] / bandwidth + uncached / of["bandwidth"]
    unpacking = of["dequantised"] / (of["bandwidth"] * constants["dequantise_efficiency"])
    return seconds / constants["memory_efficiency"] + unpacking


def _traffic_seconds(of: Columns, constants: Constants) -> Array:
    """The link and the network carry a collective side by side, so the slower sets its time.
    GPUs on PCIe share switches and root ports, and slow each other."""
    crowd = np.maximum(of["gpus_per_node"] / 2, 1) ** constants["pcie_crowding"]
    pcie = constants["pcie_efficiency"] / crowd
    pcie *= np.where(of["through_host"] > 0, constants["through_host_efficiency"], 1)
    link = of["link_bandwidth"] * np.where(of["pcie"] > 0, pcie, constants["nvlink_efficiency"])
    network = of["network_bandwidth"] * constants["network_efficiency"]
    seconds = of["inside"] / link + np.maximum(of["link"] / link, of["network"] / network)
    seconds[_OF_EACH_TOKEN] *= of["tokens"]
    return seconds + of["latency"] * constants["latency_scale"]


def _host_wait(host: Array, busy: Array, of: Columns, constants: Constants) -> Array:
    """A GPU runs while the host queues the next kernel. A CPU does both in turn."""
    return np.where(of["cpu"] > 0, host, _outlasts(host, busy, constants["race_sharpness"]))


def _bubble(depth: Array, head: Array, of: Columns) -> Array:
    """Idle time of the mean stage. The slowest stage sets the pace, and the pipeline fills and
    drains around it."""
    whole = depth + head
    slowest = np.maximum(depth * of["fullest_share"], depth * of["last_share"] + head)
    uneven = of["micro_batches"] * (slowest - whole / of["stages"])
    return np.maximum(uneven + of["bubble"] * (whole - slowest), 0)


def step_terms(work: Array, constants: Constants) -> Array:
    """Seconds of one optimizer step: a row for each job, and a column for each of `TIME_TERMS`."""
    rows = np.ascontiguousarray(np.asarray(work, dtype=np.float64).reshape(-1, len(WORK)).T)
    if not rows.size:
        return np.zeros((0, len(TIME_TERMS)))
    of = {kind: rows[place] for kind, place in PLACES.items()}
    near = _activation_bandwidth(of)
    bandwidth = np.array([near, near, of["bandwidth"]])  # no cache holds the logits
    products = _product_seconds(bandwidth, of, constants)
    moving = _stream_seconds(bandwidth, of, constants)
    attention = _attention_seconds(of, constants)
    tensor, context, expert, each, last, after, sends = _traffic_seconds(of, constants)

    # One micro-batch through the whole depth of the model.
    layers, redone = products[_LAYERS] + attention + moving[_LAYERS]
    head = products[_HEAD] + moving[_HEAD]
    tensor = tensor * np.where(of["tp_overlap"] > 0, constants["tp_overlap_exposed"], 1)
    context = _exposed(context, attention[0] + attention[1], of["ring_attention"], constants)
    expert = _exposed(expert, layers, of["expert_overlap"], constants)
    depth = layers + redone + tensor + context + expert
    calls = (of["calls"] + of["length"] * of["calls_by_length"]).sum(axis=0)
    host = (
        calls * of["call_share"] * constants["call_s"] + of["hook_calls"] * constants["hook_call_s"]
    )
    # In a pipeline the head keeps only the last stage busy, and the others still wait.
    wait = _host_wait(host, depth + head * (of["stages"] == 1), of, constants)
    depth += wait

    # One step on the mean stage.
    stage, turns = (depth + head) / of["stages"], of["micro_batches"] / of["stages"]
    data = of["micro_batches"] * _exposed(each, stage, of["overlap"], constants)
    room = np.maximum(stage - each, 0) * _BACKWARD_SHARE
    data += _exposed(last, room, of["overlap"], constants) + after
    update = of["optimizer_bytes"] / of["bandwidth"] / constants["memory_efficiency"]
    update += of["optimizer_flops"] / of["matrix_flops"] / constants["matrix_efficiency"]
    update += _host_wait(of["optimizer_calls"] * constants["call_s"], update, of, constants)
    lag = of["uneven_lengths"] + constants["jitter"] * np.log2(of["gpus"])
    terms = (
        (products[0] + products[_HEAD]) * turns,
        attention[0] * turns,
        (moving[0] + moving[_HEAD]) * turns,
        redone * turns,
        wait * turns + constants["step_s"],
        update,
        data,
        tensor * turns,
        context * turns,
        expert * turns,
        _bubble(depth, head, of) + sends,
        stage * of["micro_batches"] * lag,
        of["offload_s"],
    )
    seconds: Array = np.maximum(np.stack(terms, axis=1), 0)
    return np.where(seconds > _TINY**0.5, seconds, 0.0)
