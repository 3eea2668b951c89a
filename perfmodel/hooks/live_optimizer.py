"""What a live optimizer says of the job."""

from collections.abc import Sequence
from typing import Any

from perfmodel.hooks.request import Request
from perfmodel.readers.frameworks.choices import OPTIMIZER


def optimizer_fields(request: Request, optimizers: Sequence[Any]) -> dict[str, Any]:
    """Empty for an optimizer that the job has no word for, which the request then names."""
    inner = [_unwrapped(optimizer) for optimizer in optimizers]
    found = [_fields(optimizer) for optimizer in inner]
    if sorted(fields.get(OPTIMIZER, "") for fields in found) == ["adamw", "muon"]:
        return {OPTIMIZER: "muon"}  # which leaves the embeddings and the head to AdamW
    if len(found) == 1 and found[0]:
        return found[0]
    names = " and ".join(type(optimizer).__name__ for optimizer in inner)
    request.unmodelled.append(f"the optimizer ({names or 'none'}) is taken for AdamW")
    return {}


def _unwrapped(optimizer: Any) -> Any:
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    return optimizer


def _fields(optimizer: Any) -> dict[str, Any]:
    name = type(optimizer).__name__.lower()
    for kind in ("muon", "adafactor"):
        if kind in name:
            return {OPTIMIZER: kind}
    if "adam" not in name:
        return {OPTIMIZER: "sgd"} if name == "sgd" else {}
    if "4bit" in name:
        return {OPTIMIZER: "adamw-4bit"}
    paged = "paged-" if "paged" in name or getattr(optimizer, "is_paged", False) else ""
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", 32)
    small = "8bit" in name or "fp8" in name or bits == 8
    fields = {OPTIMIZER: f"{paged}adamw{'-8bit' if small else ''}"}
    defaults = getattr(optimizer, "defaults", {})
    if defaults.get("fused") or "fused" in name:
        fields["training.optimizer_impl"] = "fused"
    elif defaults.get("foreach") is not None:
        fields["training.optimizer_impl"] = "foreach" if defaults["foreach"] else "for-loop"
    return fields
