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
    "score_visits_per_s": Prior(10e9, 0.50),  # of one multiprocessor, when it casts them
    # How much of these two a product cannot hide behind its arithmetic.
    "roofline_sharpness": Prior(1.5, 0.25),
    "last_wave_exposed": Prior(0.70, 0.50),
    # The host.
    "call_s": Prior(10e-6, 0.30),
    "hook_call_s": Prior(10e-6, 0.50),
    "fsdp_unit_s": Prior(0.7e-3, 0.50),  # FSDP1 gathers and frees one wrapped module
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
    "network_steals": Prior(0.30, 0.70, 1.0),  # of that share, while it waits for the network
    "jitter": Prior(0.01, 0.50),  # share of a step lost for each doubling of the GPUs
    # Experts.
    "grouped_efficiency": Prior(0.85, 0.15, 1.0),  # of a dense product's rate
    "expert_spread": Prior(0.30, 0.70),  # an expert's load: the standard deviation over the mean
    "sync_exposed": Prior(0.50, 0.40, 1.0),  # of the host's work; the forward pass has half of it
    # Generation.
    "decoding_call_s": Prior(20e-6, 0.50),  # the host also schedules and samples
    "decoding_kernel_s": Prior(4e-6, 0.50),  # the shortest that a replayed kernel takes
    "decoding_sum_s": Prior(20e-6, 0.70),
    "sampling_s": Prior(30e-6, 0.70),  # the host's work for one token
    "decoding_efficiency": Prior(0.60, 0.40, 1.0),  # of the bandwidth, and of the best product
}
DEFAULT_CONSTANTS = {name: prior.value for name, prior in PRIORS.items()}

TRAINING_TERMS = (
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
TIME_TERMS = (*TRAINING_TERMS, "generation")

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


def _exposed(traffic: Array, stolen: Array, busy: Array, overlap: Array) -> Array:
    """What the step sees of traffic that may run beside `busy` seconds of kernels."""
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
    seconds: Array = of["flops"] / np.array([flops, flops, head_flops])
    seconds += of["narrow_flops"] / narrow_flops
    seconds *= tokens / (constants["matrix_efficiency"] * sustained)
    grouping = np.where(of["grouped"] > 0, constants["grouped_efficiency"], 1)
    slowdown = (1 + of["padding_tokens"] / tokens) / grouping
    seconds[_LAYERS] *= 1 + of["routed_share"] * (slowdown - 1)
    depth = tokens * of["depth"] + of["fixed_depth"]
    seconds += depth * (of["idle_flops"] / of["linear_flops"] * constants["last_wave_exposed"])
    operands = tokens * of["operands"] / bandwidth + of["fixed_operands"] / of["bandwidth"]
    operands /= constants["memory_efficiency"]
    operands[_LAYERS] *= of["operand_share"]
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
    """Memory-bound kernels. Those that cast written-out scores go an element at a
    time, so on fast memory the multiprocessors hold them back."""
    tokens, efficiency = of["tokens"], constants["memory_efficiency"]
    uncached = of["fixed_streamed"] + tokens * of["length"] * of["streamed_by_length"]
    uncached[0] += of["copied"]
    seconds: Array = tokens * of["streamed"] / bandwidth + uncached / of["bandwidth"]
    seconds /= efficiency
    seconds[_LAYERS] += tokens * np.hypot(
        of["score_bytes"] / (of["bandwidth"] * efficiency),
        of["score_visits"]
        * of["casts_scores"]
        / (of["multiprocessors"] * constants["score_visits_per_s"]),
    )
    return seconds + of["dequantised"] / (of["bandwidth"] * constants["dequantise_efficiency"])


def _traffic_seconds(of: Columns, constants: Constants) -> tuple[Array, Array]:
    """Each group of collectives, and what it takes from kernels that run beside it.

    The link and the network carry a collective side by side, so the slower sets its time. GPUs on
    PCIe share switches and root ports, and slow each other.
    """
    crowd = np.maximum(of["gpus_per_node"] / 2, 1) ** constants["pcie_crowding"]
    pcie = constants["pcie_efficiency"] / crowd
    pcie *= np.where(of["through_host"] > 0, constants["through_host_efficiency"], 1)
    link = of["link_bandwidth"] * np.where(of["pcie"] > 0, pcie, constants["nvlink_efficiency"])
    network = of["network_bandwidth"] * constants["network_efficiency"]
    copying = (of["inside"] + of["link"]) / link
    waiting = np.maximum(of["network"] / network - of["link"] / link, 0)
    copying[_OF_EACH_TOKEN] *= of["tokens"]
    waiting[_OF_EACH_TOKEN] *= of["tokens"]
    waiting += of["latency"] * constants["latency_scale"]
    stolen = constants["overlap_exposed"] * (copying + constants["network_steals"] * waiting)
    return copying + waiting, stolen


def _host_seconds(of: Columns, constants: Constants) -> Array:
    """To queue one micro-batch's kernels."""
    calls = (of["calls"] + of["length"] * of["calls_by_length"]).sum(axis=0)
    seconds: Array = calls * of["call_share"] * constants["call_s"]
    seconds += of["hook_calls"] * constants["hook_call_s"]
    return seconds + of["fsdp_units"] * constants["fsdp_unit_s"]


def _host_wait(host: Array, busy: Array, of: Columns, constants: Constants) -> Array:
    """A GPU runs while the host queues the next kernel. A CPU does both in turn."""
    return np.where(of["cpu"] > 0, host, _outlasts(host, busy, constants["race_sharpness"]))


def _waits(busy: Array, of: Columns, constants: Constants) -> tuple[Array, Array]:
    """Of a micro-batch: for the host, and for the rank with the longest samples. Those take its GPU
    longer, but not its host."""
    host, longer = _host_seconds(of, constants), busy * of["uneven_lengths"]
    waits = _host_wait(host, np.array([busy, busy + longer]), of, constants)
    usual, with_longest = waits + of["syncs"] * constants["sync_exposed"] * (host - waits)
    return usual, longer + with_longest - usual


def _bubble(depth: Array, head: Array, of: Columns) -> Array:
    """Idle time of the mean stage. The slowest stage sets the pace, and the pipeline fills and
    drains around it."""
    whole = depth + head
    slowest = np.maximum(depth * of["fullest_share"], depth * of["last_share"] + head)
    uneven = of["micro_batches"] * (slowest - whole / of["stages"])
    return np.maximum(uneven + of["bubble"] * (whole - slowest), 0)


def _generation_seconds(of: Columns, constants: Constants) -> Array:
    """A decoding step lasts as long as the slower of the GPU and the host that feeds it."""
    steps, efficiency = of["decoding_steps"], constants["decoding_efficiency"]
    read = (steps * of["decoding_bytes"] + of["cache_read"]) / of["bandwidth"]
    busy = (read + of["generation_flops"] / of["matrix_flops"]) / efficiency
    busy += steps * of["decoding_kernels"] * constants["decoding_kernel_s"]
    host = steps * of["decoding_calls"] * constants["decoding_call_s"]
    sums = steps * of["decoding_sums"] * constants["decoding_sum_s"]
    return busy + _outlasts(host, busy) + sums + of["generated"] * constants["sampling_s"]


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
    traffic, stolen = _traffic_seconds(of, constants)
    tensor, context, expert, each, last, after, sends = traffic
    _, by_context, by_expert, by_each, by_last, _, _ = stolen

    # One micro-batch through the whole depth of the model.
    layers, redone = products[_LAYERS] + attention + moving[_LAYERS]
    head = products[_HEAD] + moving[_HEAD]
    tensor = tensor * np.where(of["tp_overlap"] > 0, constants["tp_overlap_exposed"], 1)
    context = _exposed(context, by_context, attention[0] + attention[1], of["ring_attention"])
    expert = _exposed(expert, by_expert, layers, of["expert_overlap"])
    routed = of["routed_share"] * (products[0] + products[1])
    expert += routed * of["busiest_rank"] * constants["expert_spread"]  # all wait for it
    depth = layers + redone + tensor + context + expert
    # In a pipeline the head keeps only the last stage busy, and the others still wait.
    busy = depth + head * (of["stages"] == 1)
    wait, late = _waits(busy, of, constants)
    depth += wait

    # One step on the mean stage.
    stage, turns = (depth + head) / of["stages"], of["micro_batches"] / of["stages"]
    data = of["micro_batches"] * _exposed(each, by_each, stage, of["overlap"])
    room = np.maximum(stage - each, 0) * _BACKWARD_SHARE
    data += _exposed(last, by_last, room, of["overlap"]) + after
    update = of["optimizer_bytes"] / of["bandwidth"] / constants["memory_efficiency"]
    update += of["optimizer_flops"] / of["matrix_flops"] / constants["matrix_efficiency"]
    update += _host_wait(of["optimizer_calls"] * constants["call_s"], update, of, constants)
    jitter = (depth + head) * constants["jitter"] * of["doublings"]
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
        (jitter + late) * turns,
        of["offload_s"],
        _generation_seconds(of, constants),
    )
    seconds: Array = np.maximum(np.stack(terms, axis=1), 0)
    return np.where(seconds > _TINY**0.5, seconds, 0.0)
