"""A callback for Lightning, under either of its package names."""

import functools
import sys
from typing import Any

import torch

from perfmodel.hooks.live_trainer import optimizer_fields
from perfmodel.hooks.request import MICRO, PRECISION, Request
from perfmodel.hooks.watch import Watch, describe_device, describe_lengths
from perfmodel.probe.batches import batch_size
from perfmodel.probe.model_sketch import is_config
from perfmodel.probe.trainer_sketch import sketch_optimizer
from perfmodel.spec.fields import coerce

# Each package refuses the other's callbacks, so this follows the one that the script imported.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback  # type: ignore[no-redef,unused-ignore]


class LightningCallback(Callback):
    """Checks the job before its first forward pass, and then records the run.

        Trainer(..., callbacks=[perfmodel.LightningCallback()])

    Sources and settings are those of `perfmodel.check`. A module that holds no transformers model
    is traced, and is recorded only if they name its model. `watch.answer` and `watch.stored` hold
    the results.
    """

    def __init__(self, *sources: Any, check: bool = True, record: bool = True, **settings: Any):
        self.watch = Watch(sources, settings, check, record)
        self._optimizer_steps = 0

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self.watch.begun:
            tuning = any(type(c).__name__ == "BatchSizeFinder" for c in trainer.callbacks)
            describe = functools.partial(_describe, trainer, pl_module, batch)
            self.watch.begin(describe, may_stop=not tuning, may_record=not tuning)
        self._optimizer_steps = trainer.global_step
        self.watch.see(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._optimizer_steps:
            self.watch.step()

    def on_validation_start(self, *_: Any) -> None:
        self.watch.pause()

    def on_save_checkpoint(self, *_: Any) -> None:
        self.watch.pause()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.watch.pause()

    def on_train_end(self, *_: Any) -> None:
        self.watch.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.watch.end(exception)


class _TrainingStep(torch.nn.Module):
    """A LightningModule's training step as a forward pass, for the tracer."""

    def __init__(self, module: Any, wrapped: Any) -> None:
        super().__init__()
        self.module = wrapped if type(wrapped).__name__ != "DistributedDataParallel" else module
        self.traced_name = type(module).__name__

    def forward(self, batch: Any) -> Any:
        return self.module.training_step(batch, 0)


def _describe(trainer: Any, module: Any, batch: Any, request: Request) -> None:
    describe_device(request, module.device.type)
    request.model = _TrainingStep(module, trainer.strategy.model)
    request.example = (batch,)
    precision = coerce(PRECISION, trainer.precision)
    request.defaults |= {
        PRECISION: precision,
        "training.autocast": precision.endswith("-amp"),
        "training.grad_accum": trainer.accumulate_grad_batches,
    }
    strategy = type(trainer.strategy).__name__
    if strategy == "DeepSpeedStrategy":
        request.files.insert(0, trainer.strategy.config)
        request.defaults[PRECISION] = precision.partition("-")[0]
    elif strategy == "ModelParallelStrategy":
        request.unmodelled.append("ModelParallelStrategy's layout, unless tp and zero are given")
    elif strategy != "FSDPStrategy":
        request.defaults["parallel.zero"] = 0
    if size := batch_size(batch):
        request.defaults[MICRO] = size.rows
    request.defaults |= optimizer_fields(request, list(map(sketch_optimizer, trainer.optimizers)))
    configs = [part.config for part in module.modules() if is_config(vars(part).get("config"))]
    limits = [getattr(config, "max_position_embeddings", None) for config in configs[:1]]
    describe_lengths(request, batch, getattr(trainer.train_dataloader, "dataset", None), limits)
