"""The answer for a module that only the tracer knows. No run has tested it, so it is `far`."""

from collections import defaultdict
from typing import Any

import numpy as np
from msgspec.structs import replace

from perfmodel.physics.memory import Churn, MemoryEstimate, Moment, estimate_memory
from perfmodel.physics.speed import TIME_TERMS, peak_flops
from perfmodel.predictor.coverage import FAR
from perfmodel.predictor.forecast import SECONDS, Forecast
from perfmodel.predictor.peaks import FACTORS, KINDS, allocator_of, peaks_of
from perfmodel.predictor.predictor import default_bundle
from perfmodel.predictor.summary import summarise
from perfmodel.predictor.table import memories_of, tabulate
from perfmodel.spec.answer import Answer, Parameters, Suggestion
from perfmodel.spec.draft import Resolved
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job
from perfmodel.spec.revision import revise
from perfmodel.trace.result import Trace

# Rough shares of the peak rates, for kernels of unknown shape. No run was fitted.
_MATRIX_EFFICIENCY = 0.5
_STREAM_EFFICIENCY = 0.7
_LINK_EFFICIENCY = 0.6
_CALL_S = 10e-6  # for the host to launch a kernel
# The intervals of an unseen source, widened by these logarithms. cuDNN's workspaces and the real
# loss can only add memory.
_MEMORY_WIDENING = (0.0, 0.15)
_SPEED_WIDENING = (-0.5, 0.7)
_MEMORY_ERROR_SCALE = 2.0
_PASSING = {"activations": "activations", "inputs": "activations", "temporaries": "working space"}
_GIGA = 1e9
_BITS = 8


def stand_in_fields(name: str, parameters: int) -> dict[str, Any]:
    """An answer carries a job. This model has the module's name and size, and no shape."""
    shape = {"name": f"{name} (traced)", "family": "llama", "extra_parameters": parameters}
    shape |= dict.fromkeys(("layers", "hidden", "heads", "ffn", "vocab"), 1)
    return {f"model.{key}": value for key, value in shape.items()}


def traced_answer(resolved: Resolved, trace: Trace) -> Answer:
    """`trace` is of the job's own micro-batch."""
    warnings = ["The module was traced on fake tensors; no measured run backs this answer."]
    if trace.guessed_values:
        warnings.append("The module reads its tensors' values, which the trace had to guess.")
    resolved = replace(
        resolved,
        assumptions=tuple(line for line in resolved.assumptions if _applies(line)),
        warnings=(*resolved.warnings, *warnings),
        unchecked=("cuDNN's workspaces, a loss computed outside the module, and evaluation",),
    )
    answer = _answer(resolved, trace)
    if answer.verdict == "fits":
        return answer
    return replace(answer, suggestions=_smaller_batch(resolved, trace))


def _applies(assumption: str) -> bool:
    return not assumption.startswith(("model.", "training.attention", "training.loss"))


def _smaller_batch(resolved: Resolved, trace: Trace) -> list[Suggestion]:
    training = resolved.job.training
    per_rank = training.micro_batch * training.grad_accum
    for size in range(training.micro_batch - 1, 0, -1):
        if per_rank % size == 0:
            change = {"training.micro_batch": size, "training.grad_accum": per_rank // size}
            job = revise(resolved.job, change)
            answer = _answer(Resolved(job), trace, size / training.micro_batch, accumulates=True)
            if answer.verdict == "fits":
                return [Suggestion(change=change, answer=answer, own_keys=change)]
    return []


def _answer(
    resolved: Resolved, trace: Trace, scale: float = 1.0, accumulates: bool = False
) -> Answer:
    job, bundle = resolved.job, default_bundle()
    moments = _moments(job, trace, scale, accumulates)
    flops = trace.flops * scale * job.training.grad_accum * job.parallel.dp
    table = replace(
        tabulate([job]),
        parameters=[
            Parameters(total=trace.parameters, active=trace.parameters, trained=trace.trained)
        ],
        memory=memories_of([job], [MemoryEstimate(moments, 0.0, (_churn(moments),))]),
        fastest=np.array([flops / peak_flops(job)]),
    )
    seconds = _seconds(job, trace, scale, float(table.fastest[0]))
    allocator = allocator_of(table.memory, bundle.allocator_constants)
    log_factors = np.zeros((1, len(FACTORS)))
    peaks = peaks_of(table.memory, allocator, log_factors)
    intervals = bundle.fitted.intervals
    noise = np.array([intervals["memory"][FAR]]) * _MEMORY_ERROR_SCALE + _MEMORY_WIDENING
    result = Forecast(
        table=table,
        allocator=allocator,
        log_factors=log_factors,
        peaks=peaks,
        memory_noise=np.stack([noise] * len(KINDS), axis=1),
        margin_noise=noise,
        margin=np.log(peaks.needed / table.memory.capacity),
        memory_error_scale=np.array([_MEMORY_ERROR_SCALE]),
        terms=np.array([[seconds.get(term, 0.0) for term in TIME_TERMS]]),
        speed_noise=np.array([intervals["speed"][FAR]]) + _SPEED_WIDENING,
        level=np.array([FAR]),
        learned=np.zeros(1),
        shifts=np.zeros((*table.cases.chances.shape, SECONDS + 1)),  # the trace saw what runs
        chances=np.zeros(table.cases.chances.shape),
    )
    return summarise([resolved], result, bundle, [None], ())[0]


def _gradient_bytes(trace: Trace) -> int:
    return trace.peaks["optimizer"].by_role.get("gradients", 0)


def _moments(job: Job, trace: Trace, scale: float, accumulates: bool) -> tuple[Moment, ...]:
    """A tensor of a weight's shape is a cast or a gradient, and the rest follow the batch."""
    usual = estimate_memory(job).moments[0].state
    fixed = {name: size for name, size in usual.items() if "workspace" in name}
    if job.parallel.dp > 1:  # DDP's buckets are a second copy of the gradients
        fixed["communication buffers"] = _gradient_bytes(trace)
    moments = []
    for phase in trace.work:
        tensors = trace.peaks[phase].tensors
        weights = [tensor.shape for tensor in tensors if tensor.role == "weights"]
        shapes = {*weights, *(shape[::-1] for shape in weights)}
        state: defaultdict[str, float] = defaultdict(float, fixed)
        batch: defaultdict[str, float] = defaultdict(float)
        for tensor in tensors:
            if tensor.role not in _PASSING:
                state[tensor.role] += tensor.bytes
            elif phase == "optimizer" and tensor.role == "temporaries":
                state["optimizer temporaries"] += tensor.bytes
            else:
                batch[_PASSING[tensor.role]] += tensor.bytes * (
                    1 if tensor.shape in shapes else scale
                )
        if accumulates:
            state["gradients"] = _gradient_bytes(trace)
        moments.append(Moment(phase, dict(state), dict(batch)))
    return tuple(moments)


def _churn(moments: tuple[Moment, ...]) -> Churn:
    def most(term: str) -> float:
        return max((moment.state | moment.batch).get(term, 0.0) for moment in moments)

    return Churn(
        short_lived=most("gradients") + most("optimizer temporaries"),
        side_streams=0.0,
        activations=most("activations"),
        logits=0.0,
        working=most("working space"),
        exchanged=0.0,
    )


def _seconds(job: Job, trace: Trace, scale: float, at_peak_s: float) -> dict[str, float]:
    """A roofline: products at a share of the peak rate, all else at the memory's bandwidth."""
    gpu, passes, ranks = gpu_of(job.hardware), job.training.grad_accum, job.parallel.dp
    forward, backward, update = (
        trace.work[phase] for phase in ("forward", "backward", "optimizer")
    )
    stream = gpu.bandwidth_gbs * _GIGA * _STREAM_EFFICIENCY
    products = at_peak_s / _MATRIX_EFFICIENCY
    moving = passes * scale * (forward.moved_bytes + backward.moved_bytes) / stream
    launching = passes * (forward.kernels + backward.kernels) * _CALL_S
    link_gbs = gpu.link_gbs if job.hardware.nodes == 1 else gpu.network_gbps / _BITS
    all_reduce = 2 * (ranks - 1) / ranks * _gradient_bytes(trace)
    return {
        "matrix products": products,
        "memory-bound kernels": moving,
        "waiting for the host": max(launching - products - moving, 0.0),
        "optimizer": update.moved_bytes / stream,
        "data-parallel traffic": all_reduce / (link_gbs * _GIGA * _LINK_EFFICIENCY),
    }
