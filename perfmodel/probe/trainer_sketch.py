"""A live optimizer, and a Hugging Face Trainer, as plain data."""

from typing import Any, NamedTuple

from .plain import plain


class OptimizerSketch(NamedTuple):
    name: str
    bits: int
    is_paged: bool
    fused: bool
    foreach: bool | None


class TrainerSketch(NamedTuple):
    arguments: dict[str, Any]
    gpus: int  # that this one process uses
    found_batch: int | None  # where it searches for one
    offloads: bool  # under FSDP


def sketch_optimizer(optimizer: Any) -> OptimizerSketch:
    optimizer = innermost(optimizer)
    defaults = getattr(optimizer, "defaults", {})
    return OptimizerSketch(
        name=type(optimizer).__name__,
        bits=getattr(getattr(optimizer, "args", None), "optim_bits", 32),
        is_paged=bool(getattr(optimizer, "is_paged", False)),
        fused=bool(defaults.get("fused")),
        foreach=defaults.get("foreach"),
    )


def innermost(optimizer: Any) -> Any:
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    return optimizer


def sketch_trainer(trainer: Any) -> TrainerSketch:
    args, accelerator = trainer.args, trainer.accelerator
    offload = getattr(getattr(accelerator.state, "fsdp_plugin", None), "cpu_offload", None)
    in_fsdp2 = type(offload).__name__ == "CPUOffloadPolicy"
    return TrainerSketch(
        arguments=plain_arguments(args) | _launch_settings(accelerator),
        gpus=args.n_gpu,
        found_batch=trainer._train_batch_size if args.auto_find_batch_size else None,
        offloads=bool(getattr(offload, "offload_params", in_fsdp2)),
    )


def plain_arguments(arguments: Any) -> dict[str, Any]:
    """The reader tells DPO and its kin by a config's names. Here the class is the one to trust."""
    kind = type(arguments).__name__.removesuffix("Config")
    return {**plain(arguments.to_dict()), "output_dir": kind, "hub_model_id": None}


def _launch_settings(accelerator: Any) -> dict[str, Any]:
    """What `accelerate launch` has set, and the arguments don't show."""
    settings: dict[str, Any] = {}
    if accelerator.mixed_precision in ("bf16", "fp16"):
        settings[str(accelerator.mixed_precision)] = True
    if plugin := getattr(accelerator.state, "deepspeed_plugin", None):
        settings["deepspeed"] = plain(plugin.deepspeed_config)
    return settings
