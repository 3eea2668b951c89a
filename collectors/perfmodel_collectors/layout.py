"""Lays a model without storage out over the ranks, then gives this rank its weights.

Data parallelism works on any model that lists its `layers()`. Tensor and pipeline parallelism
cut the plain backend's decoder.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from perfmodel_collectors import pipeline, tensor_parallel
from perfmodel_collectors.batch import Batch
from perfmodel_collectors.float8 import use_fp8
from perfmodel_collectors.groups import Groups
from perfmodel_collectors.order import Job, Refused
from perfmodel_collectors.weights import DTYPES, cast, compute_dtype, materialize

try:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
except ImportError:  # before torch 2.6
    from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard

FIRST_WITH_CPU_FSDP = "2.6"
Scale = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class LaidOut:
    model: nn.Module  # as it was built
    parameters: list[nn.Parameter]  # those that this rank trains
    # Every forward and backward pass of one optimizer step; gives the mean loss.
    accumulate: Callable[[Batch, Scale], torch.Tensor]


def apply_layout(model: nn.Module, job: Job, groups: Groups, device: torch.device) -> LaidOut:
    parallel = job.parallel
    first_names: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    seeds = {  # DPO's reference starts as the model does
        name: first_names.setdefault(id(parameter), name.removeprefix("reference."))
        for name, parameter in named
    }
    cast(model, job)
    if job.training.precision == "fp8":
        use_fp8(model.layers(), device)
    slices = tensor_parallel.split(model, job, groups) if groups.tp else {}
    stages = pipeline.split(model, job, groups) if groups.pp else [model]
    for stage in stages:
        _add_autocast(stage, job, device)
        if parallel.zero > 1:
            _shard(stage, job, groups)
        materialize(stage, device, slices, seeds)
    if job.training.method == "qlora":
        model.quantize(device)
    runnable = [_wrap(stage, job, groups, device) for stage in stages]
    # Gradients of which each rank of a group has only a part.
    partial = [(p, groups.ends) for p in pipeline.tied_weights(stages, groups)]
    if groups.tp:
        partial += [(p, groups.tp) for s in stages for p in tensor_parallel.partial(s, job, slices)]
    run = pipeline.schedule(runnable, job, groups, device) if groups.pp else _loop(runnable[0], job)

    def accumulate(batch: Batch, scale: Scale) -> torch.Tensor:
        loss = run(batch, scale)
        for parameter, group in partial:
            gradient = parameter.grad
            dist.all_reduce(gradient.to_local() if parallel.zero > 1 else gradient, group=group)
        return loss

    trained = [p for stage in stages for p in stage.parameters() if p.requires_grad]
    return LaidOut(model, trained, accumulate)


def _add_autocast(model: nn.Module, job: Job, device: torch.device) -> None:
    """Around the forward pass only, wherever that is called from."""
    training = job.training
    wanted = training.precision.endswith("-amp") if training.autocast is None else training.autocast
    if (wanted or training.upcast_frozen) and training.precision != "fp32":
        model.forward = torch.autocast(device.type, compute_dtype(job))(model.forward)


def _shard(model: nn.Module, job: Job, groups: Groups) -> None:
    """FSDP2. Keeping the gathered weights until the backward pass makes it ZeRO-2."""
    if groups.device.type == "cpu" and torch.__version__ < FIRST_WITH_CPU_FSDP:
        raise Refused(
            f"parallel.zero is {job.parallel.zero}, which on a CPU needs torch "
            f"{FIRST_WITH_CPU_FSDP} or later."
        )
    policy = MixedPrecisionPolicy(
        param_dtype=compute_dtype(job), reduce_dtype=DTYPES.get(job.parallel.reduce_dtype)
    )
    for layer in model.layers():
        reshard = job.parallel.zero == 3
        fully_shard(layer, mesh=groups.dp_mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=groups.dp_mesh, mp_policy=policy, reshard_after_forward=False)


def _wrap(model: nn.Module, job: Job, groups: Groups, device: torch.device) -> Any:
    parallel, training = job.parallel, job.training
    layers = model.layers()
    if parallel.dp > 1 and parallel.zero < 2:
        model = DistributedDataParallel(
            model,
            device_ids=None if device.type == "cpu" else [device.index],
            process_group=groups.dp_mesh.get_group(),
            find_unused_parameters=job.model.experts > 0,  # an expert may get no token
            **({"bucket_cap_mb": parallel.bucket_mb} if parallel.bucket_mb else {}),
        )
        # A schedule asks for the reduction itself, and its trial pass must not start one.
        model.require_backward_grad_sync = groups.pp is None
    if training.compile:
        for part in layers if training.compile_loss is False else [model]:
            part.compile()
    return model


def _loop(model: Any, job: Job) -> Callable[[Batch, Scale], torch.Tensor]:
    passes = job.training.grad_accum
    offloading = model.offloading() if job.training.offload else contextlib.nullcontext()

    def run(batch: Batch, scale: Scale) -> torch.Tensor:
        total = 0.0
        for index in range(passes):
            with _reducing(model, job, last=index == passes - 1), offloading:
                loss = model(**batch).sum() / passes
                scale(loss).backward()
            total = total + loss.detach()
        return total

    return run


@contextlib.contextmanager
def _reducing(model: Any, job: Job, last: bool) -> Iterator[None]:
    """Ranks exchange gradients in the last pass; FSDP, unless told otherwise, in every one."""
    if job.parallel.zero > 1:
        model.set_requires_gradient_sync(last or not job.parallel.unsharded_accumulation)
    waits = isinstance(model, DistributedDataParallel) and not last
    with model.no_sync() if waits else contextlib.nullcontext():
        yield
