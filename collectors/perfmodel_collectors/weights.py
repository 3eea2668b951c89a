"""Random weights, made on the device after the layout has said which part each rank holds."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from perfmodel_collectors.order import Job

BOUND = 0.02 * math.sqrt(3)  # uniform, with the usual standard deviation of 0.02
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Slice:
    """The part of a whole weight that a rank holds."""

    whole: tuple[int, ...]
    dim: int
    start: int


def compute_dtype(job: Job) -> torch.dtype:
    """An fp8 job does all but its matrix products in bf16."""
    return DTYPES.get(job.training.precision.partition("-")[0], torch.bfloat16)


def has_master_weights(job: Job) -> bool:
    return bool(job.training.precision.endswith(("-master", "fp8")))


@contextlib.contextmanager
def without_storage() -> Iterator[None]:
    """Parameters made inside take no memory. Buffers are real, as nothing could refill them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        handle.remove()


def cast(model: nn.Module, job: Job) -> None:
    """Give each parameter the dtype that it is stored in. Buffers keep theirs."""
    training = job.training
    lora = training.method == "lora"
    # Under FSDP the fp32 shards are the master copy, and 16-bit weights are gathered from them.
    sharded_master = has_master_weights(job) and job.parallel.zero > 1
    stored = torch.float32 if training.precision.endswith("-amp") else compute_dtype(job)
    if training.method == "qlora":
        stored = torch.float32 if training.upcast_frozen else compute_dtype(job)
    for name, parameter in model.named_parameters():
        dtype = stored
        if lora and "lora_" in name and training.adapter_dtype:
            dtype = DTYPES[training.adapter_dtype]
        if sharded_master and parameter.requires_grad:
            dtype = torch.float32
        parameter.data = parameter.data.to(dtype)


def materialize(
    model: nn.Module, device: torch.device, slices: dict[str, Slice], seeds: dict[str, str]
) -> None:
    """Allocate and fill the parameters. `seeds` gives tied ones the name that they share."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    first_names: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    ties = {name: first_names.setdefault(id(parameter), name) for name, parameter in named}
    model.to_empty(device=device)
    for name, buffer in buffers.items():
        _assign(model, name, buffer.to(device))
    for name, first in ties.items():
        if model.get_parameter(name) is not model.get_parameter(first):
            _assign(model, name, model.get_parameter(first))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            _fill(parameter, seeds.get(name, name), slices.get(name))


def _assign(model: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def _fill(parameter: torch.Tensor, name: str, part: Slice | None) -> None:
    """Seeded by name and cut from the whole, so that every layout trains the same model."""
    sharded = hasattr(parameter, "to_local")
    local = parameter.to_local() if sharded else parameter
    if parameter.dim() == 1:
        local.fill_(0.0 if "bias" in name else 1.0)
        return
    random = torch.Generator(local.device).manual_seed(zlib.crc32(name.encode()))
    if not sharded and part is None:
        local.uniform_(-BOUND, BOUND, generator=random)
        return
    whole = local.new_empty(part.whole if part else parameter.shape)
    whole.uniform_(-BOUND, BOUND, generator=random)
    if part:
        whole = whole.narrow(part.dim, part.start, parameter.shape[part.dim])
    if sharded:  # FSDP cuts the rows as torch.chunk does, over its mesh's last dimension
        mesh = parameter.device_mesh
        first = mesh.get_coordinate()[-1] * math.ceil(len(whole) / mesh.shape[-1])
        whole = whole[first : first + len(local)]
    local.copy_(whole)
