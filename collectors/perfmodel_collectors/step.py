"""One optimizer step: accumulate, clip, update. And one pass of evaluation."""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from perfmodel_collectors.batch import Batch, make_batch
from perfmodel_collectors.groups import Groups
from perfmodel_collectors.layout import LaidOut
from perfmodel_collectors.order import Job, Refused
from perfmodel_collectors.weights import has_master_weights

# Large enough to move the loss visibly, and small enough to keep it finite in 16 bits.
LEARNING_RATES = {"adamw": 2e-5, "adafactor": 2e-5, "sgd": 2e-3, "adamw-8bit": 2e-5, "muon": 2e-4}
MOMENTUM = 0.9
FP16_EPSILON = 1e-4  # Adam's usual 1e-8 is zero in fp16
# A step that overflows is skipped and makes no optimizer state, so the scale starts low.
LOSS_SCALE = 128.0
TRAINER_MAX_GRAD_NORM = 1.0
_IMPLEMENTATIONS = {
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "for-loop": {"foreach": False},
}


def make_step(
    model: LaidOut, batch: Batch, job: Job, groups: Groups, device: torch.device
) -> Callable[[], float]:
    make: Any = _optimizer_kind(model.model, job)
    if has_master_weights(job) and job.parallel.zero < 2:
        make = functools.partial(MasterWeights, make=make)
    if job.parallel.zero == 1:
        optimizer = ZeroRedundancyOptimizer(model.parameters, make, groups.dp_mesh.get_group())
    else:
        optimizer = make(model.parameters)
    scaled = job.training.precision == "fp16-amp"
    scaler = torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE, enabled=scaled)

    def step() -> float:
        loss = model.accumulate(batch, scaler.scale)
        if job.framework == "transformers":
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters, TRAINER_MAX_GRAD_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        if scaled and scaler.get_scale() < LOSS_SCALE:
            raise FloatingPointError("the gradients overflowed fp16, so the step was skipped")
        return float(loss)

    return step


def evaluate(model: nn.Module, job: Job, device: torch.device) -> None:
    if size := job.training.eval_batch:
        with torch.no_grad():
            model.eval()(**make_batch(job, size, 0, device))
        model.train()


def _optimizer_kind(model: nn.Module, job: Job) -> Callable[..., torch.optim.Optimizer]:
    training = job.training
    options: dict[str, Any] = {"lr": LEARNING_RATES[training.optimizer]}
    if training.optimizer == "adafactor" and job.framework == "transformers":
        from transformers.optimization import Adafactor

        return functools.partial(Adafactor, scale_parameter=False, relative_step=False, **options)
    if training.optimizer == "adafactor":
        if not hasattr(torch.optim, "Adafactor"):
            raise Refused("training.optimizer is adafactor, which needs torch 2.5 or later.")
        return functools.partial(torch.optim.Adafactor, **options)
    if training.optimizer == "adamw-8bit":
        bnb = importlib.import_module("bitsandbytes.optim")
        # The Trainer keeps the state of embeddings in 32 bits (create_optimizer in trainer.py).
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        wide, narrow = (functools.partial(cls, **options) for cls in (bnb.AdamW, bnb.AdamW8bit))
        return functools.partial(Divided, chosen=tables, make=wide, make_rest=narrow)
    if training.optimizer == "muon":
        if not hasattr(torch.optim, "Muon"):
            raise Refused("training.optimizer is muon, which needs torch 2.9 or later.")
        matrices = {p for layer in model.layers() for p in layer.parameters() if p.dim() == 2}
        muon = functools.partial(torch.optim.Muon, **options)
        options.update(_IMPLEMENTATIONS.get(training.optimizer_impl, {}))
        adamw = functools.partial(torch.optim.AdamW, **options)
        return functools.partial(Divided, chosen=matrices, make=muon, make_rest=adamw)
    options.update(_IMPLEMENTATIONS.get(training.optimizer_impl, {}))
    if training.optimizer == "sgd":
        momentum = MOMENTUM if job.framework == "pytorch" else 0.0  # the Trainer's has none
        return functools.partial(torch.optim.SGD, momentum=momentum, **options)
    if training.precision == "fp16-pure":
        options["eps"] = FP16_EPSILON
    return functools.partial(torch.optim.AdamW, **options)


class Divided(torch.optim.Optimizer):
    """One optimizer for the chosen parameters, and another for the rest."""

    def __init__(
        self,
        params: list[Tensor],
        chosen: set[Tensor],
        make: Callable[..., torch.optim.Optimizer],
        make_rest: Callable[..., torch.optim.Optimizer],
    ) -> None:
        super().__init__(params, {})
        first, rest = [p for p in params if p in chosen], [p for p in params if p not in chosen]
        self._inner = [kind(part) for kind, part in ((make, first), (make_rest, rest)) if part]

    def step(self, closure: None = None) -> None:
        for optimizer in self._inner:
            optimizer.step()


class MasterWeights(torch.optim.Optimizer):
    """Updates an fp32 copy of 16-bit weights (Micikevicius et al. 2018)."""

    def __init__(self, params: Iterable[Any], make: Callable[..., torch.optim.Optimizer]) -> None:
        super().__init__(params, {})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self._pairs: list[tuple[Tensor, Tensor]] = [(w, w.detach().float()) for w in weights]
        self._inner = make([{"params": [master for _, master in self._pairs]}])

    def step(self, closure: None = None) -> None:
        for weight, master in self._pairs:
            master.grad = None if weight.grad is None else weight.grad.float()
            weight.grad = None
        self._inner.step()
        self._inner.zero_grad(set_to_none=True)
        for weight, master in self._pairs:
            weight.detach().copy_(master)
