"""What a live Trainer, and any optimizer, say of the job."""

from collections.abc import Sequence
from typing import Any

from perfmodel.hooks.request import MICRO, Request
from perfmodel.probe.trainer_sketch import OptimizerSketch, TrainerSketch
from perfmodel.readers.arguments import arguments_source
from perfmodel.readers.frameworks.choices import OPTIMIZER
from perfmodel.readers.merge import GPUS


def describe_trainer(
    request: Request, trainer: TrainerSketch, optimizers: Sequence[OptimizerSketch]
) -> None:
    arguments = dict(trainer.arguments)
    if trainer.gpus > 1:
        request.settings.setdefault(GPUS, trainer.gpus)
        request.unmodelled.append("DataParallel, which gathers every output on the first GPU")
    elif trainer.found_batch:
        request.settings.setdefault(MICRO, trainer.found_batch)
        arguments["auto_find_batch_size"] = False
    request.arguments = arguments_source(arguments)
    # The script may have handed the Trainer an optimizer other than the one that `optim` names.
    deepspeed = arguments.get("deepspeed")
    deepspeeds_own = isinstance(deepspeed, dict) and "optimizer" in deepspeed
    if optimizers and OPTIMIZER not in request.settings and not deepspeeds_own:
        request.settings = optimizer_fields(request, optimizers) | request.settings
    if trainer.offloads:
        request.settings.setdefault("training.offload", ("optimizer", "params"))


def optimizer_fields(request: Request, optimizers: Sequence[OptimizerSketch]) -> dict[str, Any]:
    """Empty for an optimizer that the job has no word for, which the request then names."""
    found = [_fields(optimizer) for optimizer in optimizers]
    if sorted(fields.get(OPTIMIZER, "") for fields in found) == ["adamw", "muon"]:
        return {OPTIMIZER: "muon"}  # which leaves the embeddings and the head to AdamW
    if found and found[0] and all(fields == found[0] for fields in found):
        return found[0]
    names = " and ".join(optimizer.name for optimizer in optimizers)
    request.unmodelled.append(f"the optimizer ({names or 'none'}) is taken for AdamW")
    return {}


def _fields(optimizer: OptimizerSketch) -> dict[str, Any]:
    name = optimizer.name.lower()
    for kind in ("muon", "adafactor"):
        if kind in name:
            return {OPTIMIZER: kind}
    if "adam" not in name:
        return {OPTIMIZER: "sgd"} if name == "sgd" else {}
    if "4bit" in name:
        return {OPTIMIZER: "adamw-4bit"}
    paged = "paged-" if "paged" in name or optimizer.is_paged else ""
    small = "8bit" in name or "fp8" in name or optimizer.bits == 8
    fields = {OPTIMIZER: f"{paged}adamw{'-8bit' if small else ''}"}
    if optimizer.fused or "fused" in name:
        fields["training.optimizer_impl"] = "fused"
    elif optimizer.foreach is not None:
        fields["training.optimizer_impl"] = "foreach" if optimizer.foreach else "for-loop"
    return fields
