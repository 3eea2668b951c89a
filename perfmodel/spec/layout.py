"""The rules for a valid layout.

`check_model_split` and `check_layout` refuse a job that breaks one, and say what would work.
`engine_accepts` and `fills_pipeline` only keep a search from offering a layout: the user's own job
may break them, on a stack that they know better than the rule does.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from perfmodel.spec.errors import InvalidJob, either
from perfmodel.spec.families import total_layers
from perfmodel.spec.job import Job

_MOST_OPTIONS = 8
_END_STAGES = 2  # a stage may hold only the embeddings, or only the head
_SPLITS_NEED_SHARDING = ("transformers", "torchtitan")  # their DDP takes no second dimension


class Mesh(NamedTuple):
    """How one copy of the model is split."""

    tp: int
    pp: int
    cp: int
    ep: int
    chunks: int = 1

    @property
    def fewest_gpus(self) -> int:
        """Experts are spread over the GPUs of a pipeline stage, whatever else those do."""
        return math.lcm(self.tp * self.cp, self.ep) * self.pp

    def dp(self, gpus: int) -> int:
        return gpus // (self.tp * self.pp * self.cp)

    def replicas(self, gpus: int) -> int:
        """The ranks that hold the same weights, over which ZeRO shards."""
        return self.dp(gpus) * self.cp

    def divides_gpus(self, gpus: int) -> bool:
        return gpus % self.fewest_gpus == 0

    def divides_batch(self, gpus: int, global_batch: int) -> bool:
        return self.divides_gpus(gpus) and global_batch % self.dp(gpus) == 0

    def has_whole_rounds(self, micro_batches: int) -> bool:
        """An interleaved pipeline takes its micro-batches a stage count at a time."""
        return self.chunks == 1 or micro_batches % self.pp == 0


def mesh_of(job: Job) -> Mesh:
    parallel = job.parallel
    return Mesh(parallel.tp, parallel.pp, parallel.cp, parallel.ep, parallel.chunks)


def refusal(
    field: str, value: int, reason: str, works: Callable[[int], bool], gpus: int = 0
) -> InvalidJob:
    """`field is 3, but REASON. Try 1, 2 or 4.` `gpus` are the fewest on which the value works."""
    options = [size for size in range(1, min(4 * value + 16, 4096)) if works(size)]
    options = sorted(sorted(options, key=lambda size: abs(size - value))[:_MOST_OPTIONS])
    fix = f"Try {either(options)}." if options else "Change one of them."
    more = f" The layout as it stands needs {gpus} GPUs, or a multiple." if gpus else ""
    return InvalidJob(f"{field} is {value}, but {reason}. {fix}{more}", field)


def check_model_split(heads: int, kv_heads: int, tp: int, gpus: int | None) -> None:
    def splits(size: int) -> bool:
        # With more ranks than key-value heads, each head is repeated.
        return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

    if not splits(tp):
        what = f"{heads} heads" if heads % tp else f"{kv_heads} key-value heads"
        reason = f"the model's {what} don't divide by {tp}"
        raise refusal(
            "parallel.tp", tp, reason, lambda size: splits(size) and (gpus or 8) % size == 0
        )


def check_layout(job: Job) -> None:
    model, parallel = job.model, job.parallel
    pp, cp, ep = parallel.pp, parallel.cp, parallel.ep
    if pp > 1:
        _check_stages(job, total_layers(model))
    if job.training.seq_len % cp:
        reason = f"{job.training.seq_len} tokens don't divide by {cp}"
        raise refusal("parallel.cp", cp, reason, lambda size: job.training.seq_len % size == 0)
    if ep > 1:
        _check_experts(model.experts, mesh_of(job), job.hardware.gpus)
    replicas = parallel.dp * cp
    if parallel.shard_group and replicas % parallel.shard_group:
        reason = f"the {replicas} data-parallel ranks don't divide by it"
        raise refusal(
            "parallel.shard_group", parallel.shard_group, reason, lambda size: replicas % size == 0
        )


def engine_accepts(job: Job) -> bool:
    """What the engines and the libraries under them refuse, whatever the framework."""
    training, parallel = job.training, job.parallel
    replicas, engine = parallel.dp * parallel.cp, parallel.engine
    weights_sharded = engine.startswith("fsdp") or parallel.zero == 3
    if training.quantization not in (None, "nf4") and weights_sharded and replicas > 1:
        return False  # only 4-bit bitsandbytes weights can be stored as floats, and so be sharded
    mixer = job.model.mixer
    if mixer and mixer.heads > 1 and mixer.groups % parallel.tp:
        return False  # a rank needs whole groups of a mixer's heads
    if training.optimizer.endswith("8bit") and "optimizer" in training.offload:
        return False  # its kernels run on the GPU alone
    if training.optimizer.endswith("8bit") and engine == "fsdp2" and replicas > 1:
        return False  # nor do they take FSDP2's sharded tensors
    if engine == "deepspeed" and parallel.pp > 1 and parallel.zero > 1:
        return False
    split = parallel.tp * parallel.pp * parallel.cp * parallel.ep > 1 and replicas > 1
    return not (engine == "ddp" and split and job.framework in _SPLITS_NEED_SHARDING)


def fills_pipeline(job: Job) -> bool:
    """torch's 1F1B needs a micro-batch for each stage."""
    parallel, count = job.parallel, job.training.grad_accum
    if parallel.chunks > 1:
        return mesh_of(job).has_whole_rounds(count)
    return count >= parallel.pp or job.framework not in ("torchtitan", "pytorch")


def _check_experts(experts: int, mesh: Mesh, gpus: int) -> None:
    def works(size: int) -> bool:
        return experts % size == 0 and mesh._replace(ep=size).divides_gpus(gpus)

    if not experts:
        raise refusal("parallel.ep", mesh.ep, "the model has no experts", lambda size: size == 1)
    if experts % mesh.ep:
        reason = f"the model's {experts} experts don't divide by {mesh.ep}"
        raise refusal("parallel.ep", mesh.ep, reason, works)
    if not mesh.divides_gpus(gpus):
        reason = f"the {gpus // mesh.pp} GPUs of a pipeline stage don't divide by {mesh.ep}"
        raise refusal("parallel.ep", mesh.ep, reason, works, mesh.fewest_gpus)


def _check_stages(job: Job, layers: int) -> None:
    parallel = job.parallel
    most = layers + _END_STAGES
    if parallel.pp > most:
        raise InvalidJob(
            f"parallel.pp is {parallel.pp}, but the model has only {layers} layers. "
            f"Use at most {layers} stages.",
            "parallel.pp",
        )
    if parallel.pp * parallel.chunks > most:
        reason = f"the model's {layers} layers can't fill that many on {parallel.pp} stages"
        raise refusal(
            "parallel.chunks", parallel.chunks, reason, lambda size: parallel.pp * size <= layers
        )
    listed = parallel.stage_layers
    if listed and (
        len(listed) not in (parallel.pp, parallel.pp * parallel.chunks) or sum(listed) != layers
    ):
        raise InvalidJob(
            f"parallel.stage_layers lists {sum(listed)} layers in {len(listed)} parts, but the "
            f"model has {layers}, on {parallel.pp} stages. Give a count for each stage, or for "
            "each chunk, and make them add up.",
            "parallel.stage_layers",
        )
    if parallel.schedule == "dualpipe" and parallel.pp % 2:
        reason = "DualPipe pairs the stages off"
        raise refusal("parallel.pp", parallel.pp, reason, lambda size: size % 2 == 0)
    ends = (parallel.first_stage_layers or 0) + (parallel.last_stage_layers or 0)
    if ends > layers:
        raise InvalidJob(
            f"parallel.first_stage_layers and last_stage_layers add up to {ends}, but the model "
            f"has only {layers} layers. Lower them.",
            "parallel.first_stage_layers",
        )
