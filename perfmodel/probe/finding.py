"""Finds the model, the batch and the optimizers of a script that has named none of them."""

import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from .batches import batch_size, is_tensor
from .model_sketch import is_from_transformers, is_module, unwrapped
from .trainer_sketch import innermost


def owners(frame: FrameType | None) -> Iterator[Any]:
    """The objects whose methods are running, from the innermost out."""
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def keywords_of_call(frame: FrameType | None) -> dict[str, Any]:
    """A global hook is not given them, but the frame that calls it holds them."""
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return dict(frame.f_locals.get("kwargs", {})) if frame else {}


def batch_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if not args:
        return kwargs
    if isinstance(args[0], Mapping):
        return args[0]
    size = batch_size(args[0]) if is_tensor(args[0]) else None
    return {**kwargs, "input_ids": args[0]} if size and size.length else args


def is_trainer(thing: object) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer")
        for kind in type(thing).__mro__
    )


def can_learn(module: Any) -> bool:
    learning = next((weight for weight in module.parameters() if weight.requires_grad), None)
    return learning is not None and _is_real(learning)


def has_real_weights(optimizer: Any) -> bool:
    return any(_is_real(weight) for group in optimizer.param_groups for weight in group["params"])


def share_weights(model: Any, other: Any) -> bool:
    return not {*map(id, model.parameters())}.isdisjoint(map(id, other.parameters()))


def optimizers_of(model: Any) -> list[Any]:
    """Those that hold its weights, or else all: DeepSpeed's and Megatron's hold flat copies."""
    torch = sys.modules["torch"]
    every = {id(each): each for each in map(innermost, _instances(torch.optim.Optimizer))}.values()
    return [each for each in every if trains(each, model)] or list(every)


def trains(optimizer: Any, model: Any) -> bool:
    return not _held_by(optimizer).isdisjoint(map(id, model.parameters()))


def model_trained_by(optimizer: Any) -> Any:
    """The outermost module that has its weights, or None."""
    held = _held_by(optimizer)
    modules = [
        each for each in _instances(sys.modules["torch"].nn.Module) if "_modules" in vars(each)
    ]
    inner = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in inner]
    shares = {id(root): len(held.intersection(map(id, root.parameters()))) for root in roots}
    best = max(roots, key=lambda root: shares[id(root)], default=None)
    return best if best is not None and shares[id(best)] else None


def outermost_module(things: Iterable[Any]) -> Any:
    return [thing for thing in things if is_module(thing)][-1]


def inside_wrappers(model: Any) -> list[Any]:
    core = next(filter(is_from_transformers, model.modules()), None)
    found = {id(each): each for each in (unwrapped(model), core) if each is not None}
    return [each for each in found.values() if each is not model]


def autocast_dtype() -> str | None:
    """accelerate turns autocast on inside the model's `forward`, where no hook sees it."""
    torch = sys.modules["torch"]
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            return "fp16" if torch.get_autocast_dtype(device) == torch.float16 else "bf16"
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    mixed = state and state._shared_state.get("_mixed_precision")
    return str(mixed) if mixed in ("bf16", "fp16") else None


def _is_real(weight: Any) -> bool:
    """A trace on fake tensors is no training."""
    return not (weight.is_meta or "Fake" in type(weight).__name__)


def _held_by(optimizer: Any) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(weight) for group in groups for weight in group["params"]}


def _instances(kind: type) -> list[Any]:
    # `isinstance` would ask each object for its class, which wakes lazy proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
