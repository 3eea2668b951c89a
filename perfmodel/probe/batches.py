"""The size of a batch, whatever holds it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_TOKEN_KEYS = ("input_ids", "inputs_embeds")


class BatchSize(NamedTuple):
    rows: int
    length: int | None  # padding included; None for what is not tokens


def is_tensor(thing: object) -> bool:
    return hasattr(thing, "shape") and hasattr(thing, "requires_grad")


def first_tensor(batch: Any) -> Any:
    if is_tensor(batch):
        return batch
    items = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | list | tuple):
        return None
    return next((found for item in items if (found := first_tensor(item)) is not None), None)


def batch_size(batch: Any) -> BatchSize | None:
    """From shapes alone: reading a value would make the host wait for the GPU."""
    if isinstance(batch, Mapping):
        prompts, completions = batch.get("prompt_ids"), batch.get("completion_ids")  # GRPO's
        if prompts is not None and completions is not None and is_tensor(completions):
            return BatchSize(completions.shape[0], prompts.shape[1] + completions.shape[1])
        for key in _TOKEN_KEYS:
            tokens: Any = batch.get(key)
            if is_tensor(tokens) and len(tokens.shape) > 1:
                return BatchSize(tokens.shape[0], tokens.shape[1])
    tensor = first_tensor(batch)
    if tensor is None or not tensor.shape:
        return None
    is_tokens = len(tensor.shape) == 2 and not tensor.is_floating_point()
    unnamed = is_tokens and not (
        isinstance(batch, Mapping) and any("prompt" in str(k) for k in batch)
    )
    return BatchSize(tensor.shape[0], tensor.shape[1] if unnamed else None)
