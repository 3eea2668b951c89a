"""Two training steps of any module, on a fake copy of it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from perfmodel.trace import cuda
from perfmodel.trace.counter import StorageCounter, tensors_in
from perfmodel.trace.recipe import Recipe
from perfmodel.trace.result import Trace, Untraceable

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PHASES = ("forward", "backward", "optimizer")
MOMENTUM = 0.9


def trace_module(module: Any, example: Any, recipe: Recipe) -> Trace:
    """Trace training on `example`: a tensor, a tuple of arguments or a mapping of keywords.

    The loss is the module's own if it returns one, and otherwise the mean of its outputs. Its code
    runs in this process, so a user's module goes through `isolation.trace_apart`.
    """
    as_cuda = recipe.device == "cuda"
    counter = StorageCounter(cuda.GRANULE, cuda.scratch_bytes) if as_cuda else StorageCounter()
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    like = partial(_fake_like, fake_mode, DTYPES.get(recipe.weights or ""))
    with ExitStack() as stack:
        stack.enter_context(quiet())
        stack.enter_context(torch.inference_mode(False))
        twin = _fake_copy(module, like).train()
        inputs = tree_map_only(torch.Tensor, like, plain_example(example))
        _name_modules(twin, counter)
        if as_cuda:
            stack.enter_context(cuda.cuda_rules())
        for context in (torch.enable_grad(), fake_mode, counter):
            stack.enter_context(context)
        for name, tensor in (*twin.named_parameters(), *twin.named_buffers()):
            counter.mark("weights", [tensor], name)
        counter.mark("inputs", tensors_in(inputs))
        _train(twin, inputs, recipe, counter)
    return Trace(
        peaks=counter.peaks(),
        work={phase: counter.work(phase) for phase in PHASES},
        parameters=sum(parameter.numel() for parameter in twin.parameters()),
        trained=sum(p.numel() for p in twin.parameters() if p.requires_grad),
        guessed_values=counter.guessed_values,
    )


@contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _train(module: Any, inputs: Any, recipe: Recipe, counter: StorageCounter) -> None:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trained:
        raise Untraceable("the module has no parameter to train")

    def update(optimizer: Any) -> None:
        optimizer.step()
        counter.mark("optimizer state", tensors_in(list(optimizer.state.values())))
        optimizer.zero_grad()

    optimizers = [] if recipe.optimizer_in_backward else [_optimizer(trained, recipe)]
    for parameter in trained:
        parameter.register_post_accumulate_grad_hook(lambda p: counter.mark("gradients", [p.grad]))
        if recipe.optimizer_in_backward:
            own = _optimizer([parameter], recipe)
            parameter.register_post_accumulate_grad_hook(lambda _, own=own: update(own))

    for micro_batches in (1, 2 if recipe.accumulates else 1):
        counter.restart()
        for _ in range(micro_batches):
            counter.restart(keep_peaks=True)
            counter.phase = "forward"
            dtype = DTYPES.get(recipe.autocast or "")
            with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
                loss = _loss(_call(module, inputs))
            counter.note("saved")
            counter.phase = "backward"
            loss.backward()
            del loss
        counter.phase = "optimizer"
        counter.note("optimizer")
        for optimizer in optimizers:
            update(optimizer)


def _optimizer(parameters: list[Any], recipe: Recipe) -> Any:
    impl = {"fused": True} if recipe.optimizer_impl == "fused" else {}
    impl = impl or {"foreach": recipe.optimizer_impl == "foreach"}
    if recipe.optimizer in ("adamw", "paged-adamw"):
        return torch.optim.AdamW(parameters, **impl)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=MOMENTUM * recipe.sgd_momentum, foreach=True)
    if recipe.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(parameters, lr=1.0, scale_parameter=False, relative_step=False)
    raise Untraceable(f"the optimizer {recipe.optimizer} has kernels of its own")


def plain_example(example: Any) -> Any:
    """A tokenizer's batch is a Mapping but no dict, so torch would not look inside it."""
    if type(example) is tuple:
        return tuple(map(plain_example, example))
    return dict(example) if isinstance(example, Mapping) else example


def _call(module: Any, inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return module(**inputs)
    return module(*inputs) if isinstance(inputs, tuple) else module(inputs)


def _loss(output: Any) -> Any:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if own is not None:
        return own.mean() if own.dim() else own
    outputs = tensors_in(output) or tensors_in(getattr(output, "__dict__", {}))
    means = [tensor.mean() for tensor in outputs if tensor.requires_grad]
    if not means:
        raise Untraceable("no output of the module depends on a parameter that is trained")
    return sum(means)


def _fake_like(fake_mode: Any, dtype: Any, tensor: Any) -> Any:
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    with fake_mode:
        fake = torch.empty(tuple(tensor.shape), dtype=dtype, device="cpu")
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(fake, tensor.requires_grad)
        return fake


def _fake_copy(module: Any, like: Callable[[Any], Any]) -> Any:
    """A deep copy in which no tensor is copied: each is replaced by a fake one of its shape."""
    held = [tensor for part in module.modules() for tensor in tensors_in(vars(part))]
    return copy.deepcopy(module, {id(tensor): like(tensor) for tensor in held})


def _name_modules(module: Any, counter: StorageCounter) -> None:
    def leave(*_: Any) -> None:
        counter.modules.pop()

    for name, part in module.named_modules():
        part.register_forward_pre_hook(lambda *_, name=name: counter.modules.append(name))
        part.register_forward_hook(leave, always_call=True)
