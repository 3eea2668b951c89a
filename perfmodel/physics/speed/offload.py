"""Copies to and from the host's memory, and the update that runs there (Ren et al. 2021).

The rates are estimates, and none is fitted: no timed run is bound by them.
"""

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators.kernels import ADD_PASSES
from perfmodel.physics.optimizers import OPTIMIZERS
from perfmodel.physics.recompute import recompute_of
from perfmodel.physics.sharding import (
    shards_of,
    share_on_host,
    updates_on_host,
    weights_on_host,
    zero_stage,
)
from perfmodel.physics.speed.held import Held
from perfmodel.physics.speed.rates import GIGA
from perfmodel.physics.speed.update import update_cost, updated_parameters
from perfmodel.spec.gpu import Gpu
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job
from perfmodel.spec.run import GIB
from perfmodel.spec.settled import settled_of

# The host's memory, as one thread, one process and all of a node's can stream through it.
_THREAD_BYTES_PER_S = 12 * GIGA
_PROCESS_BYTES_PER_S = 55 * GIGA
_NODE_BYTES_PER_S = 100 * GIGA
_LINK_SHARE = 0.7
_GPUS_PER_SWITCH = 2
_SAVED_PER_HIDDEN = 17  # tensors of the hidden size that a layer saves (Korthikanti et al. 2022)
_ACTIVATIONS_EXPOSED = 0.25  # they are copied on a stream of their own
_ROOM_FOR_STATES = 0.85  # of the GPU's memory; activations and the context take the rest


def offload_seconds(job: Job, choices: Choices, held: Held, tokens: float) -> float:
    """Of one optimizer step."""
    training, paged = job.training, OPTIMIZERS[job.training.optimizer].paged
    if not (training.offload or paged or choices.offloads_activations):
        return 0.0
    gpu = gpu_of(job.hardware)
    link, seconds = _link_rate(job, gpu), 0.0
    if updates_on_host(job):
        seconds += _optimizer_seconds(job, choices, held, link) * share_on_host(job)
    elif paged:
        seconds += _paged_bytes(job, choices, held, gpu) / link
    if weights_on_host(job):
        fetched = held.whole.gathered(choices) / (shards_of(job) if zero_stage(job) else 1)
        seconds += training.grad_accum * (choices.forward_passes + 1) * fetched / link
    if choices.offloads_activations:
        tensors = 1 + (_SAVED_PER_HIDDEN - 1) * (1 - recompute_of(job).of_streams) / choices.tp
        saved = held.layers * tensors * tokens * job.model.hidden * choices.compute
        seconds += training.grad_accum * 2 * saved / link * _ACTIVATIONS_EXPOSED
    return seconds


def _link_rate(job: Job, gpu: Gpu) -> float:
    """On PCIe, GPUs share a switch's uplink when a node holds many."""
    link = gpu.host_link_gbs * GIGA * _LINK_SHARE
    if gpu.own_host:
        return link
    share = _NODE_BYTES_PER_S * job.hardware.nodes / job.hardware.gpus
    return min(link, max(share, link / _GPUS_PER_SWITCH))


def _host_rate(job: Job, choices: Choices) -> float:
    """torchrun leaves each of several processes one thread, unless the framework asks for more."""
    per_node = job.hardware.gpus / job.hardware.nodes
    asks = job.parallel.engine in ("deepspeed", "megatron") or choices.habits.sets_host_threads
    alone = _PROCESS_BYTES_PER_S if asks or per_node == 1 else _THREAD_BYTES_PER_S
    return min(alone, _NODE_BYTES_PER_S / per_node)


def _optimizer_seconds(job: Job, choices: Choices, held: Held, link: float) -> float:
    """Gradients go down in fp32 and weights come back in 16 bits. Between micro-batches DeepSpeed
    brings the sum to the GPU and back (zero/stage3.py), and FSDP adds on the host."""
    parallel, host = job.parallel, _host_rate(job, choices)
    seconds = update_cost(job, choices)[0] / host + (FP32 + choices.compute) / link
    if parallel.zero >= 2 and not settled_of(job).unsharded_accumulation:
        summing = 1 / link + (1 / link if parallel.engine == "deepspeed" else ADD_PASSES / host)
        seconds += (job.training.grad_accum - 1) * choices.gradient * summing
    return seconds * updated_parameters(job, choices, held)


def _paged_bytes(job: Job, choices: Choices, held: Held, gpu: Gpu) -> float:
    """A state that doesn't fit beside the weights is swept in order, so every page of it faults."""
    optimizer, whole = OPTIMIZERS[job.training.optimizer], held.whole
    state = optimizer.moments * optimizer.moment_size * updated_parameters(job, choices, held)
    gradients = whole.learned * choices.gradient * (not job.training.optimizer_in_backward)
    shards, zero = shards_of(job), job.parallel.zero
    resident = whole.gathered(choices) / (shards if zero == 3 else 1)
    resident += gradients / (shards if zero >= 2 else 1)
    return state if resident + state > _ROOM_FOR_STATES * gpu.memory_gib * GIB else 0.0
