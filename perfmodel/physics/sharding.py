"""Over how many ranks ZeRO spreads the model states, and which of them are on the host."""

from perfmodel.physics.choices import Choices, is_fsdp
from perfmodel.spec.job import Job


def zero_stage(job: Job) -> int:
    return job.parallel.zero or int(job.parallel.distributed_optimizer)


def replicas_of(job: Job) -> int:
    return job.parallel.dp * job.parallel.cp


def shards_of(job: Job) -> int:
    """The ranks that share one copy of a sharded state."""
    replicas = replicas_of(job)
    return min(job.parallel.shard_group or replicas, replicas)


def among_experts(ranks: float, choices: Choices) -> float:
    """How many of a data-parallel group's ranks hold the same experts."""
    return max(ranks * choices.tp / (choices.ep * choices.etp), 1)


def updates_on_host(job: Job) -> bool:
    """FSDP has one switch, which moves weights, gradients and the optimizer together."""
    offload = job.training.offload
    return "optimizer" in offload or ("params" in offload and is_fsdp(job))


def share_on_host(job: Job) -> float:
    """Of the optimizer's state and work. ZeRO-3 can leave some of its groups on the GPU."""
    in_groups = (job.parallel.engine, job.parallel.zero) == ("deepspeed", 3)
    return updates_on_host(job) * (job.training.offload_fraction if in_groups else 1.0)


def weights_on_host(job: Job) -> bool:
    return "params" in job.training.offload or (is_fsdp(job) and updates_on_host(job))


def syncs_by_tensor(job: Job, choices: Choices) -> bool:
    """With ZeRO-1, nanotron's trainer.py leaves DDP out (optim/zero.py)."""
    return choices.habits.syncs_by_tensor and zero_stage(job) == 1
