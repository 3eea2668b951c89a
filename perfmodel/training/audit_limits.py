"""What a single run says against itself: figures that its hardware or its model rule out."""

from collections.abc import Iterator

from perfmodel.physics.parameters import count_parameters
from perfmodel.physics.speed import model_flops, peak_flops
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.run import GIB, Label, Run, memory_labels, speed_label

_FEWEST_BYTES_A_WEIGHT = {
    "nf4": 0.5,
    "mxfp4": 0.5,
    "nvfp4": 0.5,
    "gptq4": 0.5,
    "int8": 1,
    "gptq8": 1,
    "fp8": 1,
    "fp4": 0.5,
}
_HALF_PRECISION_BYTES = 2
_CAPACITY_SLACK = 1.1  # a figure in GB, taken for GiB, is 7% too large
_SHARED = "shared GPU: another process used it during the run"


def beyond_limits(run: Run) -> Iterator[tuple[Label, str]]:
    if run.measured.shared_gpu:
        yield from _spoiled_by_sharing(run)
    if run.job.hardware.gpu == "cpu":  # the catalogue's one row bounds no real CPU
        return
    if (share := share_of_peak(run)) > 1:
        yield "speed", f"above the peak: {share:.0%} of what the hardware can do"
    capacity = gpu_of(run.job.hardware).memory_gib
    for size in memory_labels(run).values():
        if size < (least := _least_weight_bytes(run)):
            yield "memory", f"below the weights: {size / GIB:.3g} GiB against {least / GIB:.3g}"
        elif size / GIB > capacity * _CAPACITY_SLACK:
            yield "memory", f"above the capacity: {size / GIB:.3g} GiB on a GPU of {capacity:.3g}"


def share_of_peak(run: Run) -> float:
    """The measured rate over the most that the GPUs can do; 0 without a usable rate."""
    job, seconds = run.job, speed_label(run)
    if not seconds or job.hardware.gpu == "cpu":
        return 0.0
    waiting = job.parallel.pp if job.parallel.schedule == "sequential" else 1
    return model_flops(job) * waiting / seconds / peak_flops(job)


def _spoiled_by_sharing(run: Run) -> Iterator[tuple[Label, str]]:
    yield "speed", _SHARED
    if {"device", "unknown"} & memory_labels(run).keys():  # PyTorch's own counts are not touched
        yield "memory", _SHARED
    if run.measured.outcome != "ok":
        yield "outcome", _SHARED


def _least_weight_bytes(run: Run) -> float:
    """The weights of one GPU, if they were split as evenly as the layout could allow."""
    job = run.job
    training, parallel = job.training, job.parallel
    if "params" in training.offload or (parallel.pp > 1 and run.measured.rank != "fullest"):
        return 0.0
    each = _FEWEST_BYTES_A_WEIGHT.get(
        training.quantization or training.precision, _HALF_PRECISION_BYTES
    )
    holders = max(parallel.tp, parallel.etp or 1) * parallel.pp * parallel.ep
    if parallel.zero == 3 or holders > job.hardware.gpus:
        holders = job.hardware.gpus
    return count_parameters(job.model, training.objective) * each / holders
