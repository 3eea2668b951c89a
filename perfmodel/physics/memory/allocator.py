"""From allocated bytes to what the caching allocator reserves and the device must offer.

PyTorch keeps freed blocks for reuse, in a pool for each stream. A block serves only requests that
fit it, so the pools outgrow the peak by a share of whatever is allocated and freed in a step.
When the device is full, it returns the segments that are wholly free and tries again; what is
left over then is stranded inside segments that are partly in use.
"""

from collections.abc import Mapping
from operator import itemgetter, mul
from typing import NamedTuple

from perfmodel.physics.memory.estimate import Churn, MemoryEstimate
from perfmodel.spec.frameworks import FRAMEWORKS
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job

MIB = 1 << 20

# Round priors, which `training.fit_allocator` moves towards the measured runs.
# Bytes cached for each byte of `cache_drivers`.
CACHED = {
    "short_lived": 1 / 10,
    "side_streams": 1.0,  # nothing else can reuse them
    "recorded": 1 / 3,  # more, where the host allocates the next block before the last is free
    "activations": 1 / 10,
    "working": 1 / 4,
    "exchanged": 4.0,  # a layer's collectives, whose blocks are freed late
    "spare_logits": 1.0,
    "displaced": 1 / 2,  # the blocks of freed gradients are too small for logits
    "varying": 2.0,  # more for logits and working space, when batches differ in length
    "uneven": 1.0,  # more working space on the rank whose experts are the busiest
}
# Bytes that emptying the cache cannot give back, for each of `stranded_drivers`.
STRANDED = {"stranded_transient": 1 / 5, "stranded_lasting": 1 / 50, "stranded_uneven": 1.0}
# Bytes outside the allocator, for each of `context_drivers`.
CONTEXT = {
    "context": 600.0 * MIB,  # the driver's context and the libraries' kernels
    "communicator": 550.0 * MIB,  # NCCL's buffers, on an A100's NVLink
}
DEFAULT_CONSTANTS: dict[str, float] = CACHED | STRANDED | CONTEXT

EXPANDABLE_SHARE = 1 / 4  # of the waste is left when segments can grow and shrink by pages
CPU_OVERHEAD = 15 * MIB  # the interpreter's and the kernels' own allocations during a step

# NCCL's buffers follow its channels, and those the link's bandwidth, from 4 channels to 32.
_A100_LINK_GBS = 300
_FEWEST_CHANNELS, _MOST_CHANNELS = 4 / 24, 32 / 24
_PEER = 1 / 2  # of a communicator, for each rank that is sent to directly
_PIPELINE_PEERS, _MOST_PEERS = 2, 7  # peers beyond a node share a few channels

_cached, _stranded, _context = (itemgetter(*names) for names in (CACHED, STRANDED, CONTEXT))


class Slack(NamedTuple):
    """Bytes beyond the peak allocated. None falls as the batch, the length or the depth grows."""

    cached: float  # reserved less allocated, when memory is plentiful
    stranded: float  # the same, when the allocator has emptied its cache
    context: float  # device memory that the allocator never sees


def slack_of(job: Job, estimate: MemoryEstimate, constants: Mapping[str, float]) -> Slack:
    if job.hardware.gpu == "cpu":
        return Slack(0.0, CPU_OVERHEAD, 0.0)
    cached = stranded = 0.0
    for churn in estimate.churn:
        cached = max(cached, sum(map(mul, _cached(constants), cache_drivers(job, churn))))
        stranded = max(stranded, sum(map(mul, _stranded(constants), stranded_drivers(job, churn))))
    context = sum(map(mul, _context(constants), context_drivers(job)))
    return Slack(cached, min(stranded, cached), context)


def cache_drivers(job: Job, churn: Churn) -> tuple[float, ...]:
    # Each batch that is longer than all before it needs new segments, and the old ones stay.
    varies = job.training.mean_seq_len is not None and not job.training.empties_cache
    share = waste_share(job)
    # However segments grow, each stream has its own, and a hole between live tensors stays.
    caches = share > 0
    return (
        share * churn.short_lived,
        caches * churn.side_streams,
        share * churn.recorded,
        share * churn.activations,
        share * churn.working,
        share * churn.exchanged,
        caches * churn.spare_logits,
        share * min(churn.short_lived, churn.logits),
        share * (churn.logits + churn.working) * varies,
        _routed(job, churn),
    )


def stranded_drivers(job: Job, churn: Churn) -> tuple[float, ...]:
    """Large blocks that live for a moment are split by smaller tensors, which pin their segments.
    Blocks of the same few sizes in every step pack well."""
    share = waste_share(job)
    return (
        share * (churn.logits + churn.working),
        share * (churn.short_lived + churn.side_streams + churn.activations),
        _routed(job, churn),
    )


def _routed(job: Job, churn: Churn) -> float:
    """With expert parallelism a rank's tokens vary, and the pools grow to its worst layer and step:
    Megatron logs that as the overload factor. No allocator saves bytes that are in use."""
    return churn.working if job.parallel.ep > 1 and waste_share(job) else 0.0


def context_drivers(job: Job) -> tuple[float, float]:
    """A communicator for each kind of parallelism, and with several one for the whole world.

    A pipeline adds up the gradients' norm over all parts of the model, and a tied table's gradient
    over its two ends, each in a group of its own (Megatron's parallel_state.py).
    """
    p = job.parallel
    if job.hardware.gpus == 1 or (p.schedule == "sequential" and p.dp == 1):
        return 1.0, 0.0
    gpu = gpu_of(job.hardware)
    kinds = (p.dp > 1) + (p.tp > 1) + (p.pp > 1) + (p.cp > 1) + (p.ep > 1)
    groups = kinds + (p.tp * p.pp * p.cp > 1)
    if p.pp > 1:
        groups += (p.tp > 1) + job.model.tied_embeddings
    exchanging = max(p.ep, p.cp if p.cp_mode == "all-to-all" else 1)
    peers = min(exchanging - 1, _MOST_PEERS) + _PIPELINE_PEERS * (p.pp > 1)
    channels = min(max(gpu.link_gbs / _A100_LINK_GBS, _FEWEST_CHANNELS), _MOST_CHANNELS)
    return 1.0, channels * (groups + _PEER * peers)


def waste_share(job: Job) -> float:
    if FRAMEWORKS[job.framework].static_graph:
        return 0.0
    return EXPANDABLE_SHARE if job.training.expandable_segments else 1.0
