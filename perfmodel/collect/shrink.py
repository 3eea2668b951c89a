"""A job cut down to hardware that cannot run it as it is."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from perfmodel.layouts.space import Change
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.job import Job
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.revision import revise

# The least layers, length, vocabulary and width: each is halved down to the first row's before
# any goes below it, so that the job stays like itself for as long as it can.
_FLOORS = ((4, 1024, 1 << 24, 1 << 20), (4, 256, 8192, 512), (2, 64, 2048, 128))
_LEAST_HEAD = 16
_MULTIPLE = 8  # of a matrix's side


def moved(job: Job, hardware: Mapping[str, Any]) -> Job:
    """The job on other hardware, with as much of its layout as still divides."""
    parallel, left = job.parallel, hardware.get("hardware.gpus", job.hardware.gpus)
    change: Change = {"training.grad_accum": job.training.grad_accum, **hardware}
    for name in ("tp", "pp", "cp"):
        change[f"parallel.{name}"] = size = math.gcd(getattr(parallel, name), left)
        left //= size
    change["parallel.ep"] = math.gcd(parallel.ep, left)
    if change["parallel.tp"] == 1:
        change["parallel.sp"] = False
    if change["parallel.pp"] == 1:
        change["parallel.chunks"] = 1
    if left == 1 and parallel.dp > 1:
        change |= {"parallel.zero": 0, "parallel.distributed_optimizer": False}
    return revise(job, change)


def scaled_down(job: Job, small_enough: Callable[[Job], bool]) -> Job:
    """The largest version of the job that is small enough, or else the smallest that there is."""
    for floors in _FLOORS:
        while not small_enough(job) and (smaller := _smaller(job, *floors)):
            job = smaller
    return job


def with_layers(job: Job, layers: int) -> Change:
    """The change to fewer layers, of the same kinds in the same proportions."""
    model = job.model
    layers = max(layers, job.parallel.pp * job.parallel.chunks)
    if layers >= model.layers or model.depths:
        return {}
    return {
        "model.layers": layers,
        "model.decoder_layers": -(-model.decoder_layers * layers // model.layers),
        "model.dense_layers": model.dense_layers * layers // model.layers,
        "model.full_attention_layers": model.full_attention_layers * layers // model.layers,
        "parallel.first_stage_layers": None,
        "parallel.last_stage_layers": None,
    }


def reshaped(job: Job, change: Change) -> Job:
    """As `revise`; a model of another shape loses its name."""
    if not any(name.startswith("model.") for name in change):
        return revise(job, change)
    nameless = msgspec.structs.replace(job.model, name=None)
    return revise(msgspec.structs.replace(job, model=nameless), change)


def _smaller(job: Job, layers: int, length: int, vocab: int, hidden: int) -> Job | None:
    for change in _halvings(job, layers, length, vocab, hidden):
        try:
            if change:
                return reshaped(job, change)
        except InvalidJob:
            continue
    return None


def _halvings(job: Job, layers: int, length: int, vocab: int, hidden: int) -> Iterator[Change]:
    model, seq_len = job.model, job.training.seq_len
    yield with_layers(job, max(model.layers // 2, layers))
    if seq_len > length and model.family not in IMAGE_FAMILIES:
        yield {"training.seq_len": max(seq_len // 2, length), "training.target_len": None}
    if model.vocab > vocab:
        yield {"model.vocab": max(_half(model.vocab), vocab)}
    if model.vision and model.vision.layers > layers:
        fewer = max(model.vision.layers // 2, layers)
        yield {"model.vision.layers": fewer, "model.vision.full_attention_layers": 0}
    if (mixer := model.mixer) and mixer.width > max(hidden, 2 * model.hidden) and mixer.heads > 1:
        heads = mixer.heads // 2
        sizes = {"width": mixer.width // mixer.heads * heads, "heads": heads}
        sizes["groups"] = math.gcd(heads, -(-mixer.groups // 2))
        yield {f"model.mixer.{name}": size for name, size in sizes.items()}
    if model.hidden > hidden and not model.depths:
        heads, kv_heads, head_dim = model.heads, model.kv_heads, model.head_dim
        if heads > 1:
            heads //= 2
            kv_heads = heads if kv_heads == model.heads else math.gcd(heads, -(-kv_heads // 2))
        else:
            head_dim = max(_half(head_dim), _LEAST_HEAD)
        square = model.hidden == model.heads * model.head_dim
        widths = ("ffn", "expert_ffn", "shared_expert_ffn")
        narrower = heads * head_dim if square else _half(model.hidden)
        if narrower < model.hidden:
            yield {
                "model.hidden": narrower,
                "model.heads": heads,
                "model.kv_heads": kv_heads,
                "model.head_dim": head_dim,
                **{f"model.{name}": _half(getattr(model, name)) for name in widths},
            }


def _half(size: int) -> int:
    return -(-size // (2 * _MULTIPLE)) * _MULTIPLE
