"""The script's own CUDA, asked nothing that would start it."""

import sys
from typing import Any


def running_cuda() -> Any:
    """torch.cuda if the script has started it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def used_devices() -> list[int]:
    """The devices on which this process has held tensors, the fullest first."""
    cuda = running_cuda()
    if cuda is None:
        return []
    peaks = {index: cuda.max_memory_reserved(index) for index in range(cuda.device_count())}
    return sorted(filter(peaks.get, peaks), key=lambda index: -peaks[index])


def uuid_of(device: int) -> str:
    """The end of the driver's UUID. Not every torch gives one."""
    return str(getattr(running_cuda().get_device_properties(device), "uuid", None))


def uses_another_accelerator() -> bool:
    torch = sys.modules.get("torch")
    on_apple = torch and torch.backends.mps.is_available() and torch.mps.current_allocated_memory()
    on_intel = torch and hasattr(torch, "xpu") and torch.xpu.is_initialized()
    others = sys.modules.keys() & {"torch_xla", "torch_npu", "habana_frameworks"}
    return bool(on_apple or on_intel or others)
