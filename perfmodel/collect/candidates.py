"""Jobs worth measuring: variations of the user's job, or of common ones."""

import contextlib
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from perfmodel.collect.shrink import reshaped, with_layers
from perfmodel.layouts.space import Change
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import FIELDS
from perfmodel.spec.frameworks import FRAMEWORKS
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.resolve import resolve
from perfmodel.spec.revision import revise

_BATCH = ("training.micro_batch", "training.grad_accum", "training.global_batch")
_LAYOUT = ("parallel.zero", "parallel.tp", "parallel.pp")
# What people change between launches of one job.
USUAL = frozenset({*_BATCH, *_LAYOUT, "training.seq_len", "training.recompute", "hardware.gpus"})

_KEPT = 0.5  # the chance that a draw keeps the job's own layout, or its GPUs
_LARGEST_BATCH = 16  # or four times the job's own
_SHORTEST = 32
_GPU_MODELS = (
    *("gpt2", "gpt2-large", "qwen2.5-0.5b", "llama-3.2-1b", "qwen2.5-1.5b", "llama-3.2-3b"),
    *("qwen2.5-7b", "llama-3.1-8b", "qwen2.5-14b", "qwen2.5-32b", "llama-3.3-70b"),
)
_GPU_LENGTH = 2048
_CPU_SHAPES = [
    {"family": family, "layers": layers, "hidden": hidden, "heads": hidden // 32, "vocab": vocab}
    for family in ("llama", "gpt")
    for layers, vocab in ((2, 2048), (2, 8192), (4, 4096), (6, 2048))
    for hidden in (128, 192, 256, 384)
]
_CPU_LENGTH = 128


def common_jobs(given: Mapping[str, Any]) -> list[Job]:
    """Everyday jobs on the hardware that `given` names, with its other fields applied."""
    if str(given["hardware.gpu"]).lower() == "cpu":
        # 16-bit matrix products are a hundred times slower on some CPUs than on others.
        small = {"training.seq_len": _CPU_LENGTH, "training.precision": "fp32", **given}
        return [resolve({"model": shape, **small}) for shape in _CPU_SHAPES]
    jobs = []
    for name in _GPU_MODELS:
        for method in ("full", "lora"):
            fields = {"model": name, "training.method": method, "training.seq_len": _GPU_LENGTH}
            if name.startswith("gpt2"):
                fields["training.seq_len"] = _GPU_LENGTH // 2
            job = resolve({**fields, **given})
            if not gpu_of(job.hardware).bf16 and "training.precision" not in given:
                job = revise(job, {"training.precision": "fp16"})
            jobs.append(job)
    return jobs


def variations(
    jobs: Sequence[Job], fields: Collection[str], count: int, same_batch: bool = False
) -> list[Job]:
    """The jobs themselves, and up to `count` that differ from one of them in `fields` alone.

    With `same_batch`, the accumulation follows, so that the global batch stays.
    """
    draw, seen = random.Random(0), set()
    found = list(jobs)
    for index in range(count):
        job = jobs[index % len(jobs)]
        change = _drawn(job, fields, draw)
        if same_batch:
            del change["training.grad_accum"]
            change["training.global_batch"] = job.training.global_batch
        if (mark := (job, *change.items())) not in seen:
            seen.add(mark)
            with contextlib.suppress(InvalidJob):
                found.append(reshaped(job, change))
    return list(dict.fromkeys(found))


def _drawn(job: Job, fields: Collection[str], draw: random.Random) -> Change:
    change = {name: draw.choice(values) for name, values in _axes(job) if name in fields}
    if draw.random() < _KEPT:
        change.pop("hardware.gpus", None)
    gpus = change.get("hardware.gpus", job.hardware.gpus)
    if gpus != job.hardware.gpus or (gpus > 1 and draw.random() >= _KEPT):
        change |= {name: value for name, value in _layout(job, gpus, draw) if name in fields}
    if layers := change.pop("model.layers", None):
        change |= with_layers(job, layers)
    # Accumulation repeats the same work, so a little of it teaches as much as a lot.
    told = [name for name in _BATCH if name in fields]
    stages = change.get("parallel.pp", job.parallel.pp)
    if told in ([], ["training.micro_batch"]):
        return change | {"training.grad_accum": job.training.grad_accum}
    return change | {"training.grad_accum": stages * draw.choice((1, 1, 2, 4))}


def _axes(job: Job) -> Iterator[tuple[str, Sequence[Any]]]:
    """A value that stands twice is drawn twice as often."""
    model, training = job.model, job.training
    batches = _doublings(max(_LARGEST_BATCH, 4 * training.micro_batch))
    yield "training.micro_batch", [training.micro_batch, *batches]
    if model.family not in IMAGE_FAMILIES:
        lengths = [int(training.seq_len * scale) for scale in (0.25, 0.5, 1, 1, 2)]
        longest = max(model.positions or lengths[-1], training.seq_len)
        shortest = min(_SHORTEST, training.seq_len)
        yield "training.seq_len", [size for size in lengths if shortest <= size <= longest]
    selective = ["selective"] * (not FRAMEWORKS[job.framework].transformers_models)
    yield "training.recompute", [training.recompute, "none", "full", *selective]
    yield "hardware.gpus", _even_shares(job.hardware.gpus)
    yield "model.layers", [model.layers, model.layers, -(-model.layers // 2), -(-model.layers // 4)]
    # Not among the usual ones: these vary only where a command has a place for them.
    yield "training.attention", [training.attention, "sdpa", "eager"]
    if training.lora_rank:
        yield "training.lora_rank", [training.lora_rank, 8, 64]
    for name in ("hidden", "ffn"):
        yield f"model.{name}", [getattr(model, name), -(-getattr(model, name) // 2)]


def _layout(job: Job, gpus: int, draw: random.Random) -> Iterator[tuple[str, Any]]:
    splits = not FRAMEWORKS[job.framework].transformers_models
    tp = (
        draw.choice(_even_shares(min(gpus, job.hardware.gpus // job.hardware.nodes)))
        if splits
        else 1
    )
    pp = draw.choice(_even_shares(max(gpus // tp, 1))[:3]) if splits else 1
    yield "parallel.tp", tp
    yield "parallel.pp", pp
    yield "parallel.zero", draw.randrange(4) if gpus > tp * pp else 0


def _doublings(largest: int) -> list[int]:
    return [1 << power for power in range(largest.bit_length())]


def _even_shares(number: int) -> list[int]:
    """The powers of two that divide it, and itself. `revise` refuses what is no valid layout."""
    return [size for size in _doublings(number - 1) if number % size == 0] + [number]


def fields_to_vary(command_fields: Collection[str] | None) -> frozenset[str]:
    """Those that a command has places for. The worker, with None, can build any model."""
    if command_fields is None:
        return USUAL | {"model.layers"}
    return USUAL if set(command_fields) == set(FIELDS) else frozenset(command_fields)
