"""What each kind of parallelism sends."""

from perfmodel.physics.choices import Choices, is_fsdp
from perfmodel.physics.sharding import (
    among_experts,
    replicas_of,
    shards_of,
    syncs_by_tensor,
    zero_stage,
)
from perfmodel.physics.speed.compute import Sent
from perfmodel.physics.speed.held import Held
from perfmodel.physics.speed.links import (
    NO_TRAFFIC,
    Fabric,
    Traffic,
    all_reduce,
    all_to_all,
    gather,
    relayed,
    send,
)
from perfmodel.physics.weights import Weights
from perfmodel.spec.job import Job
from perfmodel.spec.settled import settled_of

_MIB = 1 << 20
# PyTorch DDP's bucket_cap_mb, Megatron's 40 million parameters, DeepSpeed's 500 million.
_BUCKET_BYTES = {"ddp": 25 * _MIB, "megatron": 160e6, "deepspeed": 1e9}


def layer_traffic(
    job: Job, choices: Choices, fabric: Fabric, sent: dict[str, Sent]
) -> tuple[Traffic, Traffic, Traffic]:
    """The operators' collectives, for each token: tensor, context and expert parallelism's."""
    tensor = context = expert = NO_TRAFFIC
    tp, cp = choices.tp, job.parallel.cp
    ep, etp = choices.ep, choices.etp
    for kind, (size, calls) in sent.items():
        if kind == "all-reduce":
            tensor = tensor.plus(all_reduce(fabric, size, tp, 1, calls))
        elif kind == "all-gather":
            tensor = tensor.plus(gather(fabric, size, tp, 1, calls))
        elif kind == "ring":
            context = context.plus(send(fabric, size, cp, tp, calls), cp - 1)
        elif kind == "all-to-all":
            context = context.plus(all_to_all(fabric, size, cp, tp, calls))
        elif kind == "dispatch":
            expert = all_to_all(fabric, size, ep, etp, calls)
        elif kind == "gather-tokens":
            expert = gather(fabric, size, ep * etp, 1, calls)
        elif kind == "to-ranks":
            expert = relayed(fabric, size, sent["to-nodes"].size, ep, etp, calls)
    return tensor, context, expert


def pipeline_traffic(job: Job, choices: Choices, fabric: Fabric, tokens: float) -> Traffic:
    """A step: activations forward and gradients back, along the path that sets the pace."""
    parallel, model = job.parallel, job.model
    if parallel.pp == 1:
        return NO_TRAFFIC
    sends = 2 * (job.training.grad_accum * parallel.chunks + parallel.pp - 1)
    width = model.hidden / (2 if choices.structure.staged else 1)  # which halve it, each in turn
    size = sends * tokens * width * choices.compute
    if model.tied_embeddings and choices.trains_ends:  # both end stages add up its two gradients
        size += model.vocab * model.hidden * choices.reduced
    return send(fabric, size / choices.tp, parallel.pp, job.hardware.gpus / parallel.pp, sends)


def overlaps(job: Job, choices: Choices) -> bool:
    """Whether data-parallel traffic runs beside the kernels."""
    unstated = job.parallel.overlap is None
    return settled_of(job).overlap and not (unstated and syncs_by_tensor(job, choices))


def data_traffic(
    job: Job, choices: Choices, fabric: Fabric, held: Held
) -> tuple[Traffic, Traffic, Traffic]:
    """Gradients and weights (Rajbhandari et al. 2020): with each micro-batch, with the last one
    only, and after the optimizer step, where nothing can hide it."""
    ranks, shards = replicas_of(job), shards_of(job)
    if ranks == 1:
        return NO_TRAFFIC, NO_TRAFFIC, NO_TRAFFIC
    group = ranks, shards, choices.tp
    each, last, after = _sharded_traffic(job, choices, fabric, held.shared, group, held.layers)
    if not held.experts.total:
        return each, last, after
    fewer = among_experts(ranks, choices), among_experts(shards, choices), choices.ep * choices.etp
    more = _sharded_traffic(job, choices, fabric, held.experts, fewer, held.layers)
    return each.plus(more[0]), last.plus(more[1]), after.plus(more[2])


def _sharded_traffic(
    job: Job,
    choices: Choices,
    fabric: Fabric,
    weights: Weights,
    group: tuple[float, float, float],
    layers: float,
) -> tuple[Traffic, Traffic, Traffic]:
    """`group` is the ranks that hold these weights, those that share one copy, and their stride."""
    ranks, shards, stride = group
    parallel, zero, engine = job.parallel, zero_stage(job), job.parallel.engine
    gradients, gathered = weights.learned * choices.reduced, weights.gathered(choices)
    bucket = parallel.bucket_mb * _MIB if parallel.bucket_mb else _BUCKET_BYTES.get(engine)
    calls = 1 + gradients / bucket if bucket else layers
    if syncs_by_tensor(job, choices):
        calls = weights.learned_tensors
    if zero == 0:
        return NO_TRAFFIC, all_reduce(fabric, gradients, ranks, stride, calls), NO_TRAFFIC

    each = after = NO_TRAFFIC
    last = all_reduce(fabric, gradients / shards, ranks / shards, stride * shards, calls)
    # Below stage 3, DeepSpeed and ZeroRedundancyOptimizer all-reduce and keep their own part.
    whole = zero < 3 and engine in ("ddp", "deepspeed")
    reduce = (all_reduce if whole else gather)(fabric, gradients, shards, stride, calls)
    once_a_step = settled_of(job).unsharded_accumulation or parallel.pp > 1
    if zero == 1 or once_a_step:
        last = last.plus(reduce)
    else:
        each = reduce
    if zero == 3 and parallel.pp == 1:
        units = weights.tensors if engine == "deepspeed" else layers  # it gathers module by module
        each = each.plus(
            gather(fabric, gathered, shards, stride, units), choices.forward_passes + 1
        )
    elif is_fsdp(job) or zero == 3:
        fetch = gather(fabric, gathered, shards, stride, layers)
        each, last = (each, last.plus(fetch)) if once_a_step else (each.plus(fetch), last)
    else:
        after = gather(fabric, weights.gradients(choices), shards, stride, calls)
        if engine == "megatron":  # --overlap-param-gather goes with --overlap-grad-reduce
            last, after = last.plus(after), NO_TRAFFIC
    return each, last, after
