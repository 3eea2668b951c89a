"""The optimizer step, and the bookkeeping for sharded weights."""

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators.operator import FLOPS_PER_WEIGHT
from perfmodel.physics.optimizers import OPTIMIZERS
from perfmodel.physics.recompute import recompute_of
from perfmodel.physics.sharding import (
    among_experts,
    replicas_of,
    shards_of,
    share_on_host,
    updates_on_host,
    zero_stage,
)
from perfmodel.physics.speed.held import Held
from perfmodel.spec.job import Job

_CLIP_PASSES = 3  # take the norm, then scale
_MASTER_PASSES = 4  # 16-bit gradients to fp32, and the new weights back
_UNSCALE_PASSES = 2  # fp16: undo the loss scale, and look for overflows
_NEWTON_PRODUCTS = 2.5
_DOUBLE_NORM_PASSES = 4  # DeepSpeed takes the gradients' norm in fp64

# Copies on the GPU around a collective, as reads and writes: (of the weights that are gathered, of
# the gradients that are reduced). FSDP1 gathers in place and concatenates the gradients; FSDP2 and
# DeepSpeed copy each tensor out of the gathered buffer; DeepSpeed also buckets and divides.
_SHARD_COPIES = {"fsdp1": (0, 4), "fsdp2": (2, 3), "deepspeed": (2, 6)}

_FSDP_UNIT_COSTS = {"fsdp1": 1.0, "fsdp2": 0.5}
# Host calls for each pass.
_FSDP_TENSOR_CALLS = {"fsdp1": 2, "fsdp2": 10}  # a view and an attribute, or a DTensor
_ZERO3_TENSOR_CALLS = 35
_GRADIENT_HOOK_CALLS = 10
_COLLECTIVE_LAYER_CALLS = 8
_DTENSOR_LAYER_CALLS = 100  # without parallel linears, every operator is dispatched in Python


def updated_parameters(job: Job, choices: Choices, held: Held) -> float:
    """Parameters whose optimizer state this GPU owns."""
    if not zero_stage(job):
        return held.whole.learned
    shards = shards_of(job)
    return held.shared.learned / shards + held.experts.learned / among_experts(shards, choices)


def update_cost(job: Job, choices: Choices) -> tuple[float, float]:
    """Bytes moved for each parameter in an optimizer step, and host calls for each tensor."""
    training, impl = job.training, choices.optimizer_impl
    if updates_on_host(job) and job.parallel.engine in ("deepspeed", "megatron"):
        impl = "fused"  # they bring a CPU kernel of their own
    update = OPTIMIZERS[training.optimizer].update_with(impl)
    passes = update.passes + _CLIP_PASSES * (not training.optimizer_in_backward)
    passes += _MASTER_PASSES * choices.master_weights
    passes += _UNSCALE_PASSES * (training.precision == "fp16-amp" and choices.casts_weights)
    return passes * (FP32 if choices.master_weights else choices.stored), update.calls


def optimizer_work(job: Job, choices: Choices, held: Held) -> tuple[float, float]:
    """Bytes moved on the GPU, and host calls, in one optimizer step."""
    on_gpu = 1 - share_on_host(job)
    if not on_gpu:
        return 0.0, 0.0
    moved, calls = update_cost(job, choices)
    moved += _DOUBLE_NORM_PASSES * FP32 * (job.parallel.engine == "deepspeed")
    tensors = held.whole.learned_tensors
    if job.parallel.engine == "fsdp1" and not _wraps_adapters(job, choices):
        tensors /= shards_of(job)  # a rank's part of a flat parameter holds only a few of them
    return updated_parameters(job, choices, held) * moved * on_gpu, tensors * calls


def _wraps_adapters(job: Job, choices: Choices) -> bool:
    return (
        job.parallel.engine == "fsdp1" and choices.lora_rank > 0 and choices.habits.wraps_adapters
    )


def optimizer_flops(job: Job, choices: Choices, held: Held) -> float:
    """A Newton-Schulz step takes two products of a matrix's size, and one of its shorter side's."""
    steps, whole = OPTIMIZERS[job.training.optimizer].newton_steps, held.whole
    if not (steps and whole.learned):
        return 0.0
    share = updated_parameters(job, choices, held) / whole.learned
    return steps * _NEWTON_PRODUCTS * FLOPS_PER_WEIGHT * whole.by_side * share


def hook_calls(job: Job, choices: Choices, held: Held) -> float:
    """Host calls of a micro-batch on one stage that only gather, free, reduce or split."""
    parallel, whole, passes = (
        job.parallel,
        held.whole,
        choices.forward_passes + 1 + recompute_of(job).of_streams,
    )
    calls = 0.0
    if choices.tp > 1:
        direct = choices.habits.parallel_linears or choices.compiled
        calls = (_COLLECTIVE_LAYER_CALLS if direct else _DTENSOR_LAYER_CALLS) * held.layers * passes
    if parallel.zero < 2:
        return calls
    if parallel.engine == "deepspeed":
        gathers = _ZERO3_TENSOR_CALLS * whole.tensors * passes * (parallel.zero == 3)
        return calls + gathers + _GRADIENT_HOOK_CALLS * whole.learned_tensors
    if replicas_of(job) == 1 or choices.habits.static_graph:
        return calls
    tensor = _FSDP_TENSOR_CALLS.get(parallel.engine, 0)
    return calls + whole.tensors * tensor * (choices.forward_passes + 1)


def fsdp_units(job: Job, choices: Choices, held: Held) -> float:
    """Passes through a wrapped module in a micro-batch on one stage, weighted by their cost."""
    if job.parallel.zero < 2 or replicas_of(job) == 1 or choices.habits.static_graph:
        return 0.0
    passes = choices.forward_passes + 1
    units = held.layers * passes
    # A layer's unit is outside its checkpoint, so only the adapters' units are run again.
    if _wraps_adapters(job, choices):
        units += held.whole.learned_tensors * (passes + recompute_of(job).of_streams)
    return units * _FSDP_UNIT_COSTS.get(job.parallel.engine, 0.0)


def copied_bytes(job: Job, choices: Choices, held: Held) -> float:
    """What sharding moves on the GPU in a micro-batch on one stage."""
    parallel = job.parallel
    if parallel.zero < 2 or parallel.pp > 1 or shards_of(job) == 1:
        return 0.0
    copies, reductions = _SHARD_COPIES.get(parallel.engine, (0, 0))
    gathers = choices.forward_passes + 1 if parallel.zero == 3 else parallel.engine != "deepspeed"
    sharded = held.whole if among_experts(shards_of(job), choices) > 1 else held.shared
    reduced = sharded.learned * choices.compute
    return copies * gathers * sharded.gathered(choices) + reductions * reduced
