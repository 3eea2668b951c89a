"""The values of the fields that a job may leave to its framework."""

from functools import lru_cache

from msgspec import Struct

from perfmodel.spec.frameworks import FRAMEWORKS, Habits, OptimizerImpl
from perfmodel.spec.job import Dtype, Engine, Framework, Job, Precision


class Settled(Struct, frozen=True, kw_only=True, cache_hash=True):
    """The job's own values where it sets them, and else its framework's habits."""

    habits: Habits
    compute_dtype: Dtype  # of matrix products; fp8 and fp4 jobs do everything else in bf16
    autocast: bool
    tf32: bool
    grad_dtype: Dtype
    reduce_dtype: Dtype
    adapter_dtype: Dtype
    upcast_frozen: bool
    fused_kernels: bool
    fused_norm: bool
    grouped_experts: bool
    mixer_kernels: bool
    compile_loss: bool
    split_logits: bool
    optimizer_impl: OptimizerImpl
    overlap: bool
    unsharded_accumulation: bool


def settled_of(job: Job) -> Settled:
    training, parallel = job.training, job.parallel
    return _settle(
        job.framework,
        parallel.engine,
        training.precision,
        job.hardware.gpu == "cpu",
        training.autocast,
        training.tf32,
        training.grad_dtype,
        parallel.reduce_dtype,
        training.adapter_dtype,
        training.upcast_frozen,
        training.quantization in ("nf4", "int8"),
        training.fused_kernels,
        training.grouped_experts,
        training.mixer_kernels,
        training.compile_loss,
        parallel.split_logits,
        training.optimizer_impl,
        parallel.overlap,
        parallel.unsharded_accumulation,
    )


@lru_cache(maxsize=1024)
def _settle(
    framework: Framework,
    engine: Engine,
    precision: Precision,
    on_cpu: bool,
    autocast: bool | None,
    tf32: bool | None,
    grad_dtype: Dtype | None,
    reduce_dtype: Dtype | None,
    adapter_dtype: Dtype | None,
    upcast_frozen: bool | None,
    bitsandbytes: bool,
    fused_kernels: bool | None,
    grouped_experts: bool | None,
    mixer_kernels: bool | None,
    compile_loss: bool | None,
    split_logits: bool | None,
    optimizer_impl: OptimizerImpl | None,
    overlap: bool | None,
    unsharded_accumulation: bool | None,
) -> Settled:
    habits = FRAMEWORKS[framework]
    compute: Dtype = "fp32" if precision == "fp32" else "fp16" if "fp16" in precision else "bf16"
    amp, pure = precision.endswith("-amp"), precision.endswith("-pure")
    fsdp = engine in ("fsdp1", "fsdp2")
    deepspeed = engine == "deepspeed"
    weights: Dtype = "fp32" if amp else compute
    # Megatron turns fp32 accumulation on by itself for bf16 only (training/arguments.py).
    fp32_gradients = habits.fp32_gradients and compute == "bf16" and not (deepspeed or pure)
    gradients = grad_dtype or ("fp32" if fp32_gradients else weights)
    # FSDP's mixed precision reduces in the compute dtype, unless the framework says otherwise.
    reduced = ("fp32" if habits.fp32_reduce else compute) if fsdp else gradients
    # DeepSpeed casts the whole module to 16 bits, and runs it without autocast.
    own_dtypes = not deepspeed
    upcasts = habits.upcast_frozen and bitsandbytes and own_dtypes and not fsdp
    habitual_autocast = habits.always_autocast and not (deepspeed or on_cpu)
    return Settled(
        habits=habits,
        compute_dtype=compute,
        autocast=compute != "fp32" and _given(autocast, amp or habitual_autocast),
        tf32=_given(tf32, habits.tf32),
        grad_dtype=gradients,
        reduce_dtype=reduce_dtype or reduced,
        adapter_dtype=adapter_dtype or ("fp32" if habits.fp32_adapters and own_dtypes else weights),
        upcast_frozen=_given(upcast_frozen, upcasts),
        fused_kernels=_given(fused_kernels, habits.fused_kernels),
        fused_norm=habits.norm == "fused" or bool(fused_kernels),
        grouped_experts=_given(grouped_experts, habits.grouped_experts),
        mixer_kernels=_given(mixer_kernels, habits.mixer_kernels and not on_cpu),
        compile_loss=_given(compile_loss, habits.compiles_loss),
        split_logits=_given(split_logits, not habits.gathers_logits),
        optimizer_impl=optimizer_impl or ("for-loop" if on_cpu else habits.optimizer_impl),
        overlap=_given(overlap, habits.overlap),
        unsharded_accumulation=_given(
            unsharded_accumulation, habits.unsharded_accumulation and fsdp
        ),
    )


def _given(value: bool | None, default: bool) -> bool:
    return default if value is None else value
