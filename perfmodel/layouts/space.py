"""The layouts that a job's framework can run on its GPUs, all at one global batch."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.formats import JOB, LAUNCHERS, MODEL_CONFIG
from perfmodel.readers.write_back import allowed_values, companions, expressible, refusals
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.families import total_layers
from perfmodel.spec.fields import value_of
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job
from perfmodel.spec.layout import Mesh, fills_pipeline, mesh_of
from perfmodel.spec.revision import revise

Change = dict[str, Any]  # by dotted job field

MICRO, RECOMPUTE, ZERO = "training.micro_batch", "training.recompute", "parallel.zero"
SEQ_LEN = "training.seq_len"
RECOMPUTES = ("none", "selective", "full")

# What frameworks lack whose own configs perfmodel does not read.
_LACKS = {
    "composer": ("parallel.pp", "parallel.cp", "parallel.ep"),
    "oneflow": ("parallel.cp", "parallel.ep", "parallel.chunks", "parallel.sp"),
    "unsloth": ("parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep"),
}
_ALWAYS_SP = ("torchtitan", "torchtune")  # their tensor-parallel plans split the sequence too
_DECODERS = ("llama", "gpt")
_SHORTEST_SLICE = 2048  # tokens of a sample on one context-parallel rank
_SHORTEST_SPLIT = 8192  # tokens of a sample that anyone splits
_MOST_STAGES = 32
_MOST_CHUNKS = 8
_BATCH_STEP = 1.3  # the least ratio between two micro-batches that are both worth trying

AXES = (MICRO, RECOMPUTE, ZERO, *(f"parallel.{name}" for name in Mesh._fields))


def has_own_format(draft: Draft) -> bool:
    """Whether the job came from a framework's own config."""
    return bool({*draft.formats} - {JOB, MODEL_CONFIG, *LAUNCHERS})


def splits_context(job: Job) -> bool:
    """Whether context parallelism can run for this job, and is worth a thought."""
    model, training = job.model, job.training
    if model.sliding_window and job.parallel.cp_mode == "ring":
        return False  # a ring has no kernel for one
    is_plain_decoder = model.family in _DECODERS and not model.mixer
    return (
        is_plain_decoder and training.attention != "eager" and training.seq_len >= _SHORTEST_SPLIT
    )


class Space:
    """Variants of `job`, which `draft` describes. Each is named by a change to that job.

    `gpus` and `global_batch` are for variants on another count, or at another batch, than its own.
    `fixed` are fields that no variant changes.
    """

    def __init__(
        self,
        draft: Draft,
        job: Job,
        gpus: int | None = None,
        global_batch: int | None = None,
        fixed: Collection[str] = (),
    ) -> None:
        self.fixed = fixed
        self.draft, self.job = draft, job
        self.gpus = gpus or job.hardware.gpus
        self.global_batch = global_batch or job.training.global_batch
        self._layers = total_layers(job.model)
        self._fields = expressible(draft) - {*_LACKS.get(job.framework, ()), *fixed}
        # Most trainers built on transformers split no model, and a job file names none.
        plain = job.framework == "transformers" and not has_own_format(draft)
        if plain and job.parallel.dp == job.hardware.gpus and self.global_batch % self.gpus == 0:
            self._fields -= {"parallel.tp", "parallel.cp"}
        self._values = allowed_values(draft)
        self._waived = {*refusals(draft, job)}  # as in `can_run`, but found once
        self._always: Change = {}
        if self.gpus != job.hardware.gpus:
            self._always["hardware.gpus"] = self.gpus
        if self.global_batch != job.training.global_batch:
            self._always["training.global_batch"] = self.global_batch
        if "-" in str(draft.fields.get("training.precision")):  # else it follows the engine
            self._always["training.precision"] = job.training.precision

    def offers(self, name: str, value: object) -> bool:
        """Whether the job has this value, or its framework has a way to ask for it."""
        if value == value_of(self.job, name):
            return True
        return name in self._fields and value in self._values.get(name, (value,))

    def leaves_open(self, name: str) -> bool:
        """Whether the job's value of this field is a guess, which stating it would settle."""
        return any(name in question.alternatives[0] for question in self.draft.open_questions)

    def waive(self, change: Mapping[str, Any]) -> None:
        """From now on, let pass what is held against this change: the user has asked for it."""
        self._waived |= {*refusals(self.draft, revise(self.job, change))}

    def whole(self, change: Mapping[str, Any]) -> Change:
        """The change as `revise` takes it."""
        whole = {**self._always, **change}
        return whole | companions(self.draft, self.job, whole)

    def variant(self, change: Mapping[str, Any]) -> Job | None:
        """The changed job, or None if it cannot run."""
        try:
            job = self._padded(revise(self.job, self.whole(change)))
        except InvalidJob:
            return None
        if any(value_of(job, name) != value_of(self.job, name) for name in self.fixed):
            return None
        engine = job.parallel.engine
        known = engine == self.job.parallel.engine or engine in self._values.get(
            "parallel.engine", (engine,)
        )
        runs = known and self._waived.issuperset(refusals(self.draft, job))
        return job if runs and (job == self.job or fills_pipeline(job)) else None

    def layouts(self) -> Iterator[tuple[Change, Job]]:
        """Every layout, whether or not it fits."""
        for mesh in self.meshes():
            split = self.split(mesh)
            axes = (self.stages(mesh), self.recomputes(), self.micro_batches(mesh))
            for zero, recompute, micro_batch in itertools.product(*axes):
                change = {**split, ZERO: zero, **recompute, MICRO: micro_batch}
                if job := self.variant(change):
                    yield change, job

    def meshes(self) -> list[Mesh]:
        """Those that divide the model, the GPUs and the global batch."""
        found = []
        experts = self._offered("ep", _divisors(self.job.model.experts or 1))
        sizes = (self._tensor_sizes(), self._pipeline_sizes(), self._context_sizes())
        for tp, pp, cp in itertools.product(*sizes):
            if tp > 1 and self.job.training.seq_len % (tp * cp):
                continue
            for ep, chunks in itertools.product(experts, self._chunks(pp)):
                mesh = Mesh(tp, pp, cp, ep, chunks)
                if mesh.divides_batch(self.gpus, self.global_batch) and self._spreads_experts(mesh):
                    found.append(mesh)
        own = mesh_of(self.job)
        if own not in found and own.divides_batch(self.gpus, self.global_batch):
            found.append(own)
        return found

    def split(self, mesh: Mesh) -> Change:
        """The change that gives this mesh, with what its framework needs beside it."""
        job, own = self.job, mesh_of(self.job)
        change: Change = {f"parallel.{name}": size for name, size in mesh._asdict().items()}
        if mesh.tp != own.tp and mesh.tp > 1:
            change["parallel.sp"] = job.framework in _ALWAYS_SP or self.offers("parallel.sp", True)
        if mesh.tp == 1 and job.parallel.tp_overlap:
            change["parallel.tp_overlap"] = False
        if (mesh.tp, mesh.ep) != (own.tp, own.ep) and job.model.experts and self._whole_experts:
            change["parallel.etp"] = 1 if mesh.ep > 1 and mesh.tp > 1 else None
        if (mesh.pp, mesh.chunks) != (own.pp, own.chunks) and job.framework == "megatron":
            first, last = _end_stages(self._layers, mesh.pp) or (None, None)
            change |= {"parallel.first_stage_layers": first, "parallel.last_stage_layers": last}
        if (group := job.parallel.shard_group) and mesh.replicas(self.gpus) % group:
            change["parallel.shard_group"] = None
        return change

    def stages(self, mesh: Mesh) -> list[int]:
        """ZeRO stages, the least sharded first."""
        if mesh.replicas(self.gpus) == 1:
            return [self.job.parallel.zero]
        return [zero for zero in range(4) if self.offers(ZERO, zero)]

    def recomputes(self) -> list[Change]:
        """The least recomputation first. The job's own is no change, so that it stays partial."""
        training = self.job.training
        found: list[Change] = []
        for kind in RECOMPUTES:
            if kind == training.recompute:
                is_guess = self.leaves_open(RECOMPUTE) and training.recompute_fraction == 1
                found.append({RECOMPUTE: kind} if is_guess else {})
                if training.recompute_fraction == 1:
                    continue
            if self.offers(RECOMPUTE, kind):
                found.append({RECOMPUTE: kind})
        return found

    def micro_batches(self, mesh: Mesh) -> list[int]:
        """The smallest first."""
        per_rank, own = self.global_batch // mesh.dp(self.gpus), self.job.training.micro_batch
        sizes: list[int] = []
        for size in _divisors(per_rank):
            usual = size in (own, per_rank) or size & (size - 1) == 0
            if (usual or size >= _BATCH_STEP * sizes[-1]) and self.offers(MICRO, size):
                sizes.append(size)
        return [size for size in sizes if mesh.has_whole_rounds(per_rank // size)]

    def _padded(self, job: Job) -> Job:
        """A larger micro-batch is padded to a longer sample."""
        if not self.draft.amount.sets_mean:
            return job
        mean = self.draft.amount.padded_mean(job.training.micro_batch, job.training.seq_len)
        return replace(job, training=replace(job.training, mean_seq_len=mean))

    @property
    def _whole_experts(self) -> bool:
        """Whether experts can be left unsplit inside a tensor-parallel group."""
        return "parallel.etp" in self._fields

    def _offered(self, axis: str, sizes: list[int]) -> list[int]:
        if f"parallel.{axis}" not in self._fields:
            return [getattr(self.job.parallel, axis)]
        return [size for size in sizes if size == 1 or self.offers(f"parallel.{axis}", size)]

    def _tensor_sizes(self) -> list[int]:
        """Never across the slow links between nodes."""
        model, hardware = self.job.model, self.job.hardware
        joined = gpu_of(hardware).link_domain
        if hardware.nodes > 1 and joined <= 8:
            joined = -(-hardware.gpus // hardware.nodes)
        common = math.gcd(self.gpus, model.kv_heads, model.ffn, model.expert_ffn)
        return self._offered("tp", [size for size in _divisors(common) if size <= joined])

    def _pipeline_sizes(self) -> list[int]:
        layers = self._layers
        sizes = [size for size in _divisors(self.gpus) if size <= min(layers, _MOST_STAGES)]
        if self.job.framework == "megatron":
            sizes = [size for size in sizes if layers % size == 0 or _end_stages(layers, size)]
        return self._offered("pp", sizes)

    def _context_sizes(self) -> list[int]:
        model, training = self.job.model, self.job.training
        sizes = [
            size
            for size in _divisors(self.gpus)[1:] * splits_context(self.job)
            # A ring gives each rank two slices, to balance causal attention.
            if training.seq_len % (2 * size) == 0
            and training.seq_len // size >= _SHORTEST_SLICE
            and (self.job.parallel.cp_mode == "ring" or model.kv_heads % size == 0)
        ]
        return self._offered("cp", [1, *sizes])

    def _spreads_experts(self, mesh: Mesh) -> bool:
        if mesh.ep == 1 or self._whole_experts:
            return True
        return mesh.ep % mesh.cp == 0 and mesh.replicas(self.gpus) % mesh.ep == 0

    def _chunks(self, pp: int) -> list[int]:
        """None, the fewest and the most: the bubble and the traffic change steadily between."""
        if pp == 1 or self._layers % pp:
            return [1]
        even = _divisors(self._layers // pp)
        offered = self._offered("chunks", [size for size in even if size <= _MOST_CHUNKS])
        sizes = [size for size in offered if size in even]
        return sorted({*sizes[:2], *sizes[-1:]})


def _end_stages(layers: int, pp: int) -> tuple[int, int] | None:
    """Where layers don't divide: lighter first and last stages, as Megatron's must be given."""
    if layers % pp == 0:
        return None
    ends = layers - (pp - 2) * -(-layers // pp)
    return (ends - ends // 2, ends // 2) if ends >= 2 else None


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
