"""A job's work: everything about its speed that needs no fitted constant, as one row."""

import math
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import astuple

from perfmodel.physics.choices import FP32, Batch, Choices, at_any_size, batch_of, choices_of
from perfmodel.physics.operators.operator import Work
from perfmodel.physics.recompute import recompute_of
from perfmodel.physics.speed import communication, compute, update
from perfmodel.physics.speed.compute import Tally
from perfmodel.physics.speed.decoding import NO_DECODING, Decoding, decoding_of
from perfmodel.physics.speed.held import Held, held_of
from perfmodel.physics.speed.links import Fabric, Traffic, fabric_of
from perfmodel.physics.speed.offload import offload_seconds
from perfmodel.physics.speed.rates import Rates, rates_of
from perfmodel.physics.speed.routing import Routing, routing_of
from perfmodel.physics.speed.scores import ScoreWork
from perfmodel.physics.stages import stage_layers
from perfmodel.spec.gpu import Gpu
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job, tokens_per_step
from perfmodel.spec.settled import settled_of

# Of 1F1B's: ZB-H1 (Qi et al. 2023), and DualPipe (DeepSeek-V3's report, table 2).
_BUBBLES = {"zero-bubble": 1 / 3, "dualpipe": 1 / 3}
_LENGTH_SPREAD = 0.5  # of unpacked samples: the standard deviation over the mean
_ALIGNED_BYTES = 16  # cuBLAS's fast kernels load so many at a time
_READ_OPERANDS = 2 / 3  # a product reads two matrices, and writes one in 16 bits
_COMPILED_CALLS = 0.4
_GRAPH_CALLS = 0.1  # CUDA graphs, and a static graph


class _OfLayout(NamedTuple):
    """The single columns that no batch size changes."""

    call_share: float  # of the operators' calls that the host still makes
    hook_calls: float
    fsdp_units: float
    copied: float  # bytes that sharding moves on the GPU
    hidden_bytes: float  # of one token
    logits_at_once: float  # that the head's product can load; 0: as many as its fast kernel needs
    casts_scores: bool  # eager attention takes its softmax in a wider type than its products
    operand_share: float  # of the layers' operands, that is left when they are narrow
    optimizer_bytes: float
    optimizer_flops: float
    optimizer_calls: float
    stages: int
    fullest_share: float  # of the layers, on one stage
    last_share: float
    gpus: int
    gpus_per_node: float
    overlap: bool
    tp_overlap: bool
    ring_attention: bool
    expert_overlap: bool
    cpu: bool


class _OfBatch(NamedTuple):
    tokens: float  # of a micro-batch, on one GPU of the context-parallel group
    length: float
    micro_batches: int
    bubble: float  # how many times a step waits for one micro-batch to pass all other stages
    uneven_lengths: float  # by how much the rank with the longest samples exceeds the mean
    doublings: float  # of the GPUs, each counted by how much jitter it adds
    offload_s: float


def _columns(groups: str, kinds: tuple[str, ...]) -> list[str]:
    return [f"{group}.{kind}" for group in groups.split() for kind in kinds]


# The operators' work and the layers' traffic are for each token.
WORK = (
    *Rates._fields,
    *_columns("layers redone head", Work.__struct_fields__),
    *Routing._fields,
    *_OfLayout._fields,
    *_columns("tensor context expert each last after pipeline", Traffic._fields),
    *_columns("layers redone", ScoreWork._fields),
    *_OfBatch._fields,
    *Decoding._fields,
)


def _places() -> dict[str, int | slice]:
    found: dict[str, list[int]] = {}
    for index, name in enumerate(WORK):
        found.setdefault(name.rpartition(".")[2], []).append(index)
    return {
        kind: slice(first, others[-1] + 1, others[0] - first) if others else first
        for kind, (first, *others) in found.items()
    }


# Where each kind of column is: `flops` gives those of the layers, their recomputation and the head.
PLACES = _places()


class _Layout(NamedTuple):
    choices: Choices
    fabric: Fabric
    held: Held
    tally: Tally
    columns: tuple[float, ...]


def work_of(job: Job) -> tuple[float, ...]:
    """One row, whose columns `WORK` names. Time follows the mean length."""
    training, (length, document) = job.training, _lengths(job)
    choices, fabric, held, tally, columns = _layout(at_any_size(job), batch_of(job, length))
    samples = training.micro_batch * (2 if training.objective == "dpo" else 1)
    tokens = samples * length / job.parallel.cp
    return (
        *columns,
        *communication.pipeline_traffic(job, choices, fabric, tokens),
        *compute.scores_at(tally.scores, length, document, choices.cpu),
        *_OfBatch(
            tokens=tokens,
            length=length,
            micro_batches=training.grad_accum,
            bubble=_bubble(job),
            uneven_lengths=_uneven_lengths(job),
            doublings=_doublings(job),
            offload_s=offload_seconds(job, choices, held, tokens),
        ),
        *(decoding_of(job, job.generation) if job.generation else NO_DECODING),
    )


def rates_on(job: Job, gpu: Gpu) -> Rates:
    training, settled = job.training, settled_of(job)
    vendors = settled.habits.vendor_attention or (training.attention == "sdpa" and gpu.cudnn_sdpa)
    return rates_of(gpu, training.precision, settled.tf32, training.flash_version or 2 + vendors)


def peak_flops(job: Job) -> float:
    """FLOP/s of all the job's GPUs at its precision, by the data sheet."""
    return rates_on(job, gpu_of(job.hardware)).peak_flops * job.hardware.gpus


def model_flops(job: Job) -> float:
    """Useful FLOPs of one optimizer step, over the whole job. No job reaches the peak rate."""
    length, document = _lengths(job)
    choices = choices_of(at_any_size(job), batch_of(job, length))
    return compute.useful_flops(job.model, choices, length, document) * tokens_per_step(job)


def _lengths(job: Job) -> tuple[float, float]:
    """Of the mean sample, and of the mean document in it."""
    length = job.training.mean_seq_len or job.training.seq_len
    return length, job.training.document_len or length


@lru_cache(maxsize=4096)
def _layout(job: Job, batch: Batch) -> _Layout:
    model, hardware, parallel = job.model, job.hardware, job.parallel
    choices, gpu = choices_of(job, batch), gpu_of(hardware)
    fabric, held = fabric_of(gpu, hardware), held_of(model, choices, parallel.pp)
    tally = compute.tally_of(model, choices, recompute_of(job))
    traffic = (
        *communication.layer_traffic(job, choices, fabric, tally.sent),
        *communication.data_traffic(job, choices, fabric, held),
    )
    optimizer_bytes, optimizer_calls = update.optimizer_work(job, choices, held)
    layers = stage_layers(job)
    single = _OfLayout(
        call_share=_call_share(job, choices),
        hook_calls=update.hook_calls(job, choices, held) * parallel.pp,
        fsdp_units=update.fsdp_units(job, choices, held) * parallel.pp,
        copied=update.copied_bytes(job, choices, held),
        hidden_bytes=model.hidden * choices.compute,
        logits_at_once=_logits_at_once(job, choices),
        casts_scores=_casts_scores(choices),
        operand_share=_operand_share(choices),
        optimizer_bytes=optimizer_bytes,
        optimizer_flops=update.optimizer_flops(job, choices, held),
        optimizer_calls=optimizer_calls,
        stages=parallel.pp,
        fullest_share=max(layers) / sum(layers),
        last_share=layers[-1] / sum(layers),
        gpus=hardware.gpus,
        gpus_per_node=hardware.gpus / hardware.nodes,
        overlap=communication.overlaps(job, choices) and not choices.cpu,
        tp_overlap=parallel.tp_overlap,
        ring_attention=parallel.cp_mode == "ring",
        expert_overlap=parallel.schedule == "dualpipe" and parallel.pp > 1,
        cpu=choices.cpu,
    )
    routing = routing_of(model, choices, tally)
    parts = (rates_on(job, gpu), *map(astuple, tally[:3]), routing, single, *traffic)
    return _Layout(choices, fabric, held, tally, sum(parts, ()))


def _call_share(job: Job, choices: Choices) -> float:
    if job.training.cuda_graphs or choices.habits.static_graph:
        return _GRAPH_CALLS
    return _COMPILED_CALLS if choices.compiled else 1.0


def _casts_scores(choices: Choices) -> bool:
    softmax = FP32 if choices.fp32_softmax else choices.widened(choices.compute)
    return softmax > choices.compute and not choices.fused_softmax


def _operand_share(choices: Choices) -> float:
    saved = 1 - choices.narrow / choices.compute if choices.narrow else 0.0
    return 1 - _READ_OPERANDS * saved


def _logits_at_once(job: Job, choices: Choices) -> int:
    """A vocabulary such as GPT-2's 50,257 leaves the rows of the logits unaligned, unless the
    framework or the compiler pads it."""
    most = _ALIGNED_BYTES // choices.compute
    at_once = math.gcd(job.model.vocab, most)
    padded = choices.compiled or choices.habits.vocab_multiple > 1
    return 0 if at_once == most or padded else at_once


def _bubble(job: Job) -> float:
    """Narayanan et al. 2021."""
    parallel = job.parallel
    if parallel.pp == 1:
        return 0.0
    if parallel.schedule == "sequential":
        return job.training.grad_accum
    return _BUBBLES.get(parallel.schedule, 1) / parallel.chunks


def _doublings(job: Job) -> float:
    """Ranks that meet in every layer wait for each hiccup. For those that meet once a step, the
    hiccups of its micro-batches average out."""
    parallel, gpus = job.parallel, job.hardware.gpus
    if parallel.zero == 3 and parallel.pp == 1:
        return math.log2(gpus)
    in_step = max(parallel.tp * parallel.cp, parallel.ep)
    return math.log2(in_step) + math.log2(gpus / in_step) / math.sqrt(job.training.grad_accum)


def _uneven_lengths(job: Job) -> float:
    training, parallel = job.training, job.parallel
    if not training.mean_seq_len or parallel.dp == 1:
        return 0.0
    draws = training.micro_batch * (1 if parallel.zero == 3 else training.grad_accum)
    longest = _LENGTH_SPREAD * math.sqrt(math.log(parallel.dp) / draws)
    return max(min(longest, training.seq_len / training.mean_seq_len - 1), 0.0)
