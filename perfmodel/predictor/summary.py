"""A forecast's rows as answers."""

from collections.abc import Sequence

import numpy as np

from perfmodel.physics.memory.generating import VLLM
from perfmodel.physics.speed import TIME_TERMS, WORK
from perfmodel.predictor.advice import to_narrow
from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.coverage import LEVELS
from perfmodel.predictor.forecast import Forecast
from perfmodel.predictor.outlook import VERDICTS, outlook
from perfmodel.predictor.trees import Array
from perfmodel.predictor.vllm_start import with_vllm_start
from perfmodel.spec.answer import Answer, Memory, Range, Throughput, Verdict
from perfmodel.spec.draft import Resolved
from perfmodel.spec.job import Job, tokens_per_sample
from perfmodel.spec.run import GIB

_LOADING = "loading the model, and saving checkpoints"
_EVALUATION = "evaluation and generation (give training.eval_batch to have evaluation modelled)"
_REWARDS = "evaluation, and the time and memory of the rewards"
_SERVER = "the memory of the vLLM server, on its own GPUs"
_PEAK, _TERA = WORK.index("peak_flops"), 1e12
_HOST_TIGHT = 0.85  # of a node's RAM: the system and the data loaders need the rest
_USUAL_HOST_GIB = 32.0  # below this, a job's need of RAM is not worth a line


def summarise(
    resolved: Sequence[Resolved],
    result: Forecast,
    bundle: Bundle,
    calibrations: Sequence[str | None],
    notices: Sequence[str],
) -> list[Answer]:
    table, seconds, seen = result.table, result.seconds, outlook(bundle, result)
    memory = _ranges(result.peaks.bytes / GIB, seen.memory_interval).tolist()
    times = _ranges(seconds, seen.speed_interval)
    times[:, 1] = np.maximum(times[:, 1], np.minimum(table.fastest, seconds))
    rows = zip(
        resolved,
        table.memory.estimates,
        seen.verdict.tolist(),
        seen.probability.tolist(),
        memory,
        (table.memory.capacity / GIB).tolist(),
        result.peaks.moment.tolist(),
        (np.exp(result.log_factors[:, :2]) / GIB).tolist(),
        times.tolist(),
        table.fastest.tolist(),
        (table.fastest * table.work[:, _PEAK] / _TERA).tolist(),
        result.terms.tolist(),
        result.level.tolist(),
        calibrations,
        table.parameters,
        to_narrow(result, seen, calibrations),
        strict=True,
    )
    answers = []
    for row in rows:
        item, estimate, place, risk, kinds, capacity, peak, scales, step, *rest = row
        fastest, teraflops, terms, level, calibration, counts, advice = rest
        job, moment = item.job, estimate.moments[peak]
        breakdown = {name: size * scales[0] for name, size in moment.state.items() if size}
        if VLLM in breakdown:
            breakdown[VLLM] = moment.state[VLLM] / GIB
        for name, size in moment.batch.items():
            if size:
                breakdown[name] = breakdown.get(name, 0.0) + size * scales[1]
        warnings = [
            *notices,
            *item.warnings,
            *(f"Not modelled: {text}" for text in item.unmodelled),
        ]
        unchecked = list(item.unchecked) or _unchecked(job)
        verdict, host_gib = VERDICTS[place], estimate.host_bytes / GIB
        phase = moment.phase
        if estimate.pool:
            verdict, risk, decides = with_vllm_start(
                estimate.pool, capacity * GIB, verdict, risk, warnings
            )
            phase = "generation" if decides else phase
        if host_gib:
            verdict, risk = _with_host(item, host_gib, verdict, risk, warnings, unchecked)
        samples = job.training.global_batch
        tokens = samples * tokens_per_sample(job)
        answers.append(
            Answer(
                bundle=bundle.id,
                calibration=calibration,
                job=job,
                parameters=counts,
                verdict=verdict,
                oom_probability=risk,
                to_narrow=advice,
                memory=Memory(
                    allocated_gib=Range(*kinds[0]),
                    reserved_gib=Range(*kinds[1]),
                    device_gib=Range(*kinds[2]),
                    capacity_gib=capacity,
                    breakdown_gib=breakdown,
                    peak_phase=phase,
                    host_gib=host_gib,
                ),
                throughput=Throughput(
                    tokens_per_s=_rate(tokens, step),
                    samples_per_s=_rate(samples, step),
                    step_time_s=Range(*step),
                    mfu=min(fastest / step[0], 1.0),
                    tokens_per_s_per_gpu=_rate(tokens / job.hardware.gpus, step),
                    tflops_per_gpu=_rate(teraflops, step),
                    breakdown_s={
                        name: time for name, time in zip(TIME_TERMS, terms, strict=True) if time
                    },
                ),
                support=LEVELS[level],
                unchecked=unchecked,
                assumptions=list(item.assumptions),
                warnings=warnings,
                suggestions=[],
            )
        )
    return answers


def _unchecked(job: Job) -> list[str]:
    if job.generation:
        return [_LOADING, _REWARDS] + [_SERVER] * (not job.generation.colocated)
    return [_LOADING] if job.training.eval_batch else [_LOADING, _EVALUATION]


def _rate(amount: float, seconds: Sequence[float]) -> Range:
    value, shortest, longest = seconds
    return Range(amount / value, amount / longest, amount / shortest)


def _ranges(values: Array, interval: Array) -> Array:
    """Value, low and high along a new last axis."""
    low, high = values * np.exp(interval[..., 0]), values * np.exp(interval[..., 1])
    return np.stack([values, low, high], axis=-1)


def _with_host(
    item: Resolved,
    needed_gib: float,
    verdict: Verdict,
    risk: float,
    warnings: list[str],
    unchecked: list[str],
) -> tuple[Verdict, float]:
    """The verdict and the risk once the node's RAM is counted too."""
    has_gib = item.job.hardware.host_memory_gib
    if has_gib is None:
        if needed_gib > _USUAL_HOST_GIB:
            unchecked.append(
                f"host RAM: a node needs {needed_gib:,.0f} GiB (give hardware.host_memory_gib)"
            )
    elif needed_gib > _HOST_TIGHT * has_gib:
        warnings.append(
            f"Offloading needs {needed_gib:,.0f} GiB of host RAM on a node that has {has_gib:,.0f}."
        )
        if needed_gib > has_gib:
            return "oom", 1.0
        if verdict == "fits":
            return "tight", 0.5
    return verdict, risk
