"""What each data-parallel engine holds beside the model states, and when."""

from collections.abc import Callable

from msgspec import Struct

from perfmodel.physics.choices import FP32
from perfmodel.physics.memory import states
from perfmodel.physics.memory.rank import Rank
from perfmodel.physics.sharding import share_on_host, syncs_by_tensor, updates_on_host
from perfmodel.spec.job import Engine
from perfmodel.spec.settled import settled_of

MIB = 1 << 20

# DeepSpeed's defaults, in elements (deepspeed/runtime/zero/config.py).
REDUCE_BUCKET = 5e8
MAX_LIVE = 1e9
SUB_GROUP = 1e9


class Holdings(Struct, kw_only=True):
    """An engine's bytes. Gradients and gathered weights change as the backward pass goes on."""

    weight_share: float = 1.0
    persistent: float = 0.0  # weights that stay gathered, beside their shards
    buffers: float = 0.0  # always there
    workspace: float = 0.0
    gradients_at_rest: float = 0.0  # between steps
    gradients_before: float = 0.0  # when a backward pass starts
    gradient_growth: float = 0.0  # the part of each fresh gradient that stays
    keeps_end_gradients: bool = False  # the head's stays whole until the pass ends
    keeps_gathered: bool = False  # a layer stays gathered from its forward pass to its backward
    kept_inputs: int = 0  # copies of a finished layer's input that stay until the pass ends
    gathered_at_loss: float = 0.0
    gathered_in_layer: float = 0.0
    gathered_at_end: float = 0.0
    buffers_in_backward: float = 0.0
    buffers_at_end: float = 0.0
    gradients_at_step: float = 0.0
    temporaries_at_step: float = 0.0
    host: float = 0.0  # gradients, and copies that offloading needs
    on_side_streams: float = 0.0  # the part of all this in other streams' pools, or in flat blocks
    recorded: float = 0.0  # and of that, what record_stream keeps from reuse for a while


def ddp(rank: Rank) -> Holdings:
    """DistributedDataParallel's buckets are a second copy of the gradients (reducer.cpp)."""
    whole, sizes, training = rank.whole, rank.sizes, rank.job.training
    gradients = states.gradient_bytes(whole, sizes) * rank.share_from(2)
    stepped = states.stepped_bytes(whole, sizes) * rank.share_from(1)
    buckets = (
        rank.replicated and rank.job.parallel.zero < 2 and rank.choices.habits.copies_to_buckets
    )
    held = Holdings(
        weight_share=rank.share_from(3),
        buffers=rank.fresh(whole) * buckets,
        gradients_before=gradients * rank.accumulates,
        gradient_growth=0.0 if rank.accumulates else gradients / max(rank.fresh(whole), 1),
        # Master weights' gradients replace the 16-bit ones, a tensor at a time.
        gradients_at_step=max(gradients, stepped + gradients * (1 - rank.share_from(1))),
        temporaries_at_step=rank.temporaries(stepped, whole.largest),
    )
    if rank.choices.habits.static_graph:  # it accumulates whole gradients in fp32, or keeps none
        held.gradients_before = held.gradients_at_step = FP32 * whole.learned * rank.accumulates
    if training.optimizer_in_backward or "optimizer" in training.offload:
        # Each gradient is used, or sent to the host, as soon as it is whole.
        held.gradients_before = held.gradient_growth = held.gradients_at_step = 0.0
        held.buffers_at_end = held.temporaries_at_step * training.optimizer_in_backward
        held.temporaries_at_step = 0.0
        held.host = gradients * ("optimizer" in training.offload)
    if "params" in training.offload:
        held.gathered_at_loss = held.gathered_at_end = rank.gathered(rank.outer)
        held.gathered_in_layer = 2 * rank.gathered(rank.layer)
    return held


def megatron(rank: Rank) -> Holdings:
    """One flat buffer holds every gradient for good (distributed/param_and_grad_buffer.py)."""
    whole, sizes, habits = rank.whole, rank.sizes, rank.choices.habits
    gradients = states.gradient_bytes(whole, sizes) * rank.share_from(2)
    stepped = states.stepped_bytes(whole, sizes) * rank.share_from(1)
    widened = stepped * (sizes.master > 0 and sizes.gradient < FP32)
    offloaded = "optimizer" in rank.job.training.offload
    gathers = rank.job.parallel.zero == 3 or "params" in rank.job.training.offload
    buckets = habits.copies_to_buckets and rank.replicated and rank.job.parallel.zero == 0
    # Where gradients are sharded, the ends and two layers hold theirs whole until they are reduced.
    unreduced = states.gradient_bytes(rank.outer.plus(rank.layer, 2), sizes) * (rank.zero >= 2)
    gathered = rank.gathered(rank.outer.plus(rank.layer, 2)) * gathers
    # Transformer Engine hands autograd a dummy gradient, and keeps one for each shape of matrix.
    shared = rank.layer.trained - rank.experts.trained
    # nanotron's all_gather_coalesced flattens its part and every other, and NCCL's gather into a
    # list takes one more flat copy.
    copied = rank.fresh(whole) * (rank.replicated and syncs_by_tensor(rank.job, rank.choices))
    temporaries = max(rank.temporaries(stepped, whole.largest), copied * (2 + rank.share))
    return Holdings(
        weight_share=rank.share_from(3),
        buffers=rank.fresh(whole) * buckets + unreduced,
        workspace=shared * rank.choices.weight * habits.accumulates_in_place,
        gradients_at_rest=gradients,
        gradients_before=gradients,
        gradient_growth=0.0 if habits.accumulates_in_place else 1.0,
        gathered_at_loss=gathered,
        gathered_in_layer=gathered,
        gradients_at_step=gradients + widened * (not offloaded),
        temporaries_at_step=0.0 if offloaded else temporaries,
        host=stepped * offloaded,
    )


def deepspeed(rank: Rank) -> Holdings:
    return (_deepspeed_3 if rank.job.parallel.zero == 3 else _deepspeed_0_to_2)(rank)


def _bucket(rank: Rank, default_elements: float) -> float:
    megabytes = rank.job.parallel.bucket_mb
    return megabytes * MIB if megabytes else default_elements * rank.choices.weight


def _master_size(rank: Rank) -> int:
    return rank.sizes.master or FP32


def _deepspeed_0_to_2(rank: Rank) -> Holdings:
    """runtime/zero/stage_1_and_2.py. The optimizer steps one flat fp32 partition."""
    whole, sizes, zero = rank.whole, rank.sizes, rank.job.parallel.zero
    settled = settled_of(rank.job)
    gradients = states.gradient_bytes(whole, sizes)
    partition = whole.learned * rank.share_from(1)
    offloaded = "optimizer" in rank.job.training.offload
    master = _master_size(rank)
    # With overlap_comm, one bucket fills while the other is reduced.
    buckets = _bucket(rank, REDUCE_BUCKET) * (1 + (zero == 2 and settled.overlap))
    held = Holdings(buffers_in_backward=buckets * (zero == 2), buffers_at_end=buckets * (zero > 0))
    if zero == 2:
        # A pass fills its own partition, which is then added to the accumulated one.
        copies = 0 if offloaded else 1 + rank.accumulates
        held.gradients_before = gradients * rank.share * max(copies - 1, 0)
        held.buffers_in_backward += gradients * rank.share * min(copies, 1)
        held.buffers_at_end = held.buffers_in_backward
    elif (settled.compute_dtype, settled.grad_dtype) == ("bf16", "fp32"):
        # bf16_optimizer.py zeroes the 16-bit gradients, which stay beside the fp32 ones.
        held.gradients_at_rest = held.gradients_before = FP32 * whole.learned + rank.fresh(whole)
    else:
        held.gradients_before = gradients * rank.accumulates
        held.gradient_growth = float(not rank.accumulates)
    if offloaded:
        held.host = master * partition + gradients * rank.share_from(1) * (1 + rank.accumulates)
        return held
    # step() flattens the partition's gradients, and widens the copy. Stage 0 keeps the originals.
    flat = gradients * rank.share_from(1)
    held.gradients_at_step = held.gradients_at_rest or master * partition + flat * (zero == 0)
    held.temporaries_at_step = max(2 * flat, rank.temporaries(master * partition, partition))
    held.on_side_streams = 2 * flat
    return held


def _deepspeed_3(rank: Rank) -> Holdings:
    """runtime/zero/stage3.py and partitioned_param_coordinator.py."""
    whole, training = rank.whole, rank.job.training
    gradients = states.gradient_bytes(whole, rank.sizes) * rank.share
    offloaded = "optimizer" in training.offload
    # The Trainer fills "auto" with the square of the hidden size (integrations/deepspeed.py).
    automatic = rank.choices.habits.sizes_buckets_to_model
    bucket = rank.job.model.hidden**2 if automatic else REDUCE_BUCKET
    # Every module's call fetches one more tensor ahead, until the live ones reach their limit.
    table = rank.stacks.entry[0].weights.total * rank.choices.weight
    threshold = rank.job.parallel.persistence_threshold
    persistent = rank.gathered(rank.in_tensors_up_to(threshold)) if threshold else 0.0
    fetched = max(rank.gathered(whole) - persistent, 0.0)
    live = min(max(MAX_LIVE * rank.choices.weight, table), fetched)
    group = min(whole.learned * rank.share, SUB_GROUP)
    flat = group * rank.choices.weight  # a group's gradients are flattened, and then widened
    master, on_host = _master_size(rank), share_on_host(rank.job)
    # Under offloading, a group that stays on the GPU keeps its master weights' gradients there.
    stepped = master * whole.learned * rank.share
    kept = stepped * (1 - on_host) if offloaded else gradients
    temporaries = max(flat, rank.temporaries(master * group, group))
    return Holdings(
        weight_share=rank.share,
        persistent=persistent,
        buffers=_bucket(rank, bucket),
        gradients_at_rest=kept,
        gradients_before=kept,
        gathered_at_loss=live,
        gathered_in_layer=max(live, rank.gathered(rank.layer)),
        gathered_at_end=rank.gathered(rank.outer) / 2,
        buffers_at_end=whole.largest * rank.choices.weight,
        gradients_at_step=kept if offloaded else gradients + master * group,
        temporaries_at_step=temporaries * (on_host < 1),
        host=gradients * offloaded + stepped * on_host,
        on_side_streams=live + flat * (not offloaded),
        recorded=live,
    )


def fsdp(rank: Rank) -> Holdings:
    """A unit for each layer, and a root for the rest (Zhao et al. 2023, sections 3.2 and 3.3)."""
    job, whole, choices = rank.job, rank.whole, rank.choices
    gradients = states.gradient_bytes(whole, rank.sizes) * rank.share_from(1)
    stepped = states.stepped_bytes(whole, rank.sizes) * rank.share_from(1)
    reduce_size = choices.reduced
    in_root = choices.habits.ends_in_root
    root = rank.gathered(rank.outer) / (1 if in_root else 2)
    layer = rank.gathered(rank.layer)
    keeps = job.parallel.zero < 3 or job.parallel.pp > 1
    offloaded = updates_on_host(job)
    sharded = 0.0 if offloaded or job.training.optimizer_in_backward else gradients
    held = Holdings(
        weight_share=rank.share_from(1),
        gradients_before=sharded * rank.accumulates,
        gradient_growth=0.0 if rank.accumulates else sharded / max(rank.fresh(whole), 1),
        keeps_end_gradients=in_root,
        keeps_gathered=keeps,
        gathered_at_loss=root + layer * (not keeps),
        # The layer at work, and the one that is fetched ahead of it.
        gathered_in_layer=root * in_root + layer * (1 if keeps else 2),
        gathered_at_end=root,
        # Gradients are copied into one flat tensor to be reduced.
        buffers_in_backward=rank.layer.learned * reduce_size,
        buffers_at_end=rank.outer.learned * reduce_size / (1 if in_root else 2),
        gradients_at_step=sharded,
        temporaries_at_step=0.0
        if offloaded
        else rank.temporaries(stepped, whole.largest * rank.share),
        host=gradients * offloaded,
    )
    fsdp2 = job.parallel.engine == "fsdp2"
    unsharded = rank.accumulates and (settled_of(job).unsharded_accumulation or job.parallel.pp > 1)
    if fsdp2:
        # Only two flat gathers are on another stream, and the weights are copied out of them
        # (foreach_all_gather). Shards that accumulate keep their pool in use at every moment.
        idle = 0.0 if rank.accumulates and not unsharded else sharded
        held.on_side_streams = idle + max(root, layer) + layer
    else:
        flattened = held.buffers_in_backward + held.buffers_at_end
        gathered = rank.gathered(whole) if keeps else root + 2 * layer
        held.on_side_streams = held.recorded = sharded + flattened + gathered
    if not job.parallel.wraps_layers:
        _as_one_unit(held, rank)
    elif not fsdp2 and choices.frozen:
        # To reshard a frozen unit, FSDP1 hooks its inputs, and holds the hooks until the pass ends
        # (_register_post_backward_reshard_only_hook). Each input keeps its gradient too.
        held.kept_inputs = 2
    if unsharded:
        # Under no_sync, FSDP1 keeps gradients as they come, and FSDP2 in the type it reduces in.
        held.gradients_before = whole.learned * reduce_size if fsdp2 else rank.fresh(whole)
    return held


def _as_one_unit(held: Holdings, rank: Rank) -> None:
    """The root is gathered for the whole step, and its gradients are reduced when all are made."""
    gathered = rank.gathered(rank.whole)
    held.gathered_at_loss = held.gathered_in_layer = held.gathered_at_end = gathered
    held.keeps_gathered, held.keeps_end_gradients = False, True
    held.gradient_growth, held.buffers_in_backward = 1.0, 0.0
    held.buffers_at_end = rank.whole.learned * rank.choices.reduced


ENGINES: dict[Engine, Callable[[Rank], Holdings]] = {
    "ddp": ddp,
    "megatron": megatron,
    "deepspeed": deepspeed,
    "fsdp1": fsdp,
    "fsdp2": fsdp,
}
