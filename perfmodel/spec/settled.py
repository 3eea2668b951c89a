"""The values of the fields that a job may leave to its framework."""

from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Struct

from perfmodel.spec.frameworks import FRAMEWORKS, Habits, OptimizerImpl
from perfmodel.spec.job import (
    ChunkStyle,
    Dispatcher,
    Dtype,
    Engine,
    Framework,
    Job,
    LossStyle,
    Precision,
    Selective,
)

_Value = TypeVar("_Value")


class Settled(Struct, frozen=True, kw_only=True, cache_hash=True):
    """The job's own values where it sets them, and else its framework's habits."""

    habits: Habits
    compute_dtype: Dtype  # of matrix products; fp8 and fp4 jobs do everything else in bf16
    autocast: bool
    tf32: bool
    grad_dtype: Dtype
    adapter_dtype: Dtype
    upcast_frozen: bool
    fused_kernels: bool
    fused_norm: bool
    loss_style: LossStyle
    chunk_style: ChunkStyle
    copies_logits: bool
    selective: Selective
    grouped_experts: bool
    quantize_experts: bool
    mixer_kernels: bool
    compile_loss: bool
    optimizer_impl: OptimizerImpl
    reduce_dtype: Dtype
    split_logits: bool
    dispatcher: Dispatcher
    overlap: bool
    unsharded_accumulation: bool


_KEYS = Settled.__struct_fields__[2:]
_FIRST_PARALLEL = _KEYS.index("reduce_dtype")
_stated = attrgetter(
    *(f"training.{key}" for key in _KEYS[:_FIRST_PARALLEL]),
    *(f"parallel.{key}" for key in _KEYS[_FIRST_PARALLEL:]),
)


def settled_of(job: Job) -> Settled:
    return _settle(
        job.framework,
        job.parallel.engine,
        job.training.precision,
        job.hardware.gpu == "cpu",
        _stated(job),
    )


@lru_cache(maxsize=1024)
def _settle(
    framework: Framework,
    engine: Engine,
    precision: Precision,
    on_cpu: bool,
    stated: tuple[Any, ...],
) -> Settled:
    values = dict(zip(_KEYS, stated, strict=True))

    def given(key: str, default: _Value) -> _Value:
        value: _Value | None = values[key]
        return default if value is None else value

    habits = FRAMEWORKS[framework]
    compute: Dtype = "fp32" if precision == "fp32" else "fp16" if "fp16" in precision else "bf16"
    amp, pure = precision.endswith("-amp"), precision.endswith("-pure")
    fsdp = engine in ("fsdp1", "fsdp2")
    deepspeed = engine == "deepspeed"
    weights: Dtype = "fp32" if amp else compute
    # Megatron turns fp32 accumulation on by itself for bf16 only (training/arguments.py).
    fp32_gradients = habits.fp32_gradients and compute == "bf16" and not (deepspeed or pure)
    gradients: Dtype = given("grad_dtype", "fp32" if fp32_gradients else weights)
    # FSDP's mixed precision reduces in the compute dtype, unless the framework says otherwise.
    reduced = ("fp32" if habits.fp32_reduce else compute) if fsdp else gradients
    # DeepSpeed casts the whole module to 16 bits, and runs it without autocast.
    adapters: Dtype = "fp32" if habits.fp32_adapters and not deepspeed else weights
    habitual_autocast = habits.always_autocast and not (deepspeed or on_cpu)
    fused_kernels = given("fused_kernels", habits.fused_kernels)
    # The norms go with the other kernels where a job departs from its framework in those.
    fused_norm = habits.norm == "fused" if fused_kernels == habits.fused_kernels else fused_kernels
    return Settled(
        habits=habits,
        compute_dtype=compute,
        autocast=compute != "fp32" and given("autocast", amp or habitual_autocast),
        tf32=given("tf32", habits.tf32),
        grad_dtype=gradients,
        adapter_dtype=given("adapter_dtype", adapters),
        # Only a script that calls peft's prepare_model_for_kbit_training leaves them in fp32.
        upcast_frozen=given("upcast_frozen", False),
        fused_kernels=fused_kernels,
        fused_norm=given("fused_norm", fused_norm),
        loss_style=given("loss_style", habits.loss_style),
        chunk_style=given("chunk_style", habits.chunk_style),
        copies_logits=given("copies_logits", habits.copies_logits),
        selective=given("selective", habits.selective),
        grouped_experts=given("grouped_experts", habits.grouped_experts),
        quantize_experts=given("quantize_experts", True),
        mixer_kernels=given("mixer_kernels", habits.mixer_kernels and not on_cpu),
        compile_loss=given("compile_loss", habits.compiles_loss),
        optimizer_impl=given("optimizer_impl", "for-loop" if on_cpu else habits.optimizer_impl),
        reduce_dtype=given("reduce_dtype", reduced),
        split_logits=given("split_logits", not habits.gathers_logits),
        dispatcher=given("dispatcher", "all-to-all"),
        overlap=given("overlap", habits.overlap),
        unsharded_accumulation=given(
            "unsharded_accumulation", habits.unsharded_accumulation and fsdp
        ),
    )
