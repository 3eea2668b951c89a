"""What can be changed in a job to save memory, and what each change costs its owner."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from perfmodel.layouts.space import (
    AXES,
    MICRO,
    RECOMPUTE,
    RECOMPUTES,
    SEQ_LEN,
    ZERO,
    Change,
    Space,
)
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Generation, Job
from perfmodel.spec.layout import mesh_of
from perfmodel.spec.model import IMAGE_FAMILIES

OFFLOAD, METHOD, ATTENTION = "training.offload", "training.method", "training.attention"
FRACTION = "generation.memory_fraction"
# Tiers: the same training; other rounding; another thing trained.
_ROUNDING, _ADAPTERS, _QUANTISED, _SHORTER = 1, 2, 3, 4
_MUCH_TROUBLE = 0.2
_SHORTEST = 128
_MOST_SPLITS = 12
_SHARES = [parts / 20 for parts in range(2, 18)]  # of a GPU, for vLLM
_FULL_OFFLOAD = ("optimizer", "params")


class MemorySaver(Struct, frozen=True):
    settings: list[Change]
    # The bother of making the change, as the logarithm of a slow-down that would be as unwelcome.
    trouble: float = 0.02
    tier: int = 0
    loss: str | None = None  # what is given up
    ordered: bool = True  # the settings go from mild to strong

    @property
    def drastic(self) -> bool:
        return self.tier > 0 or self.trouble >= _MUCH_TROUBLE


def memory_savers_of(space: Space) -> list[MemorySaver]:
    """Those that the job's framework has, the least harmful first."""
    found = []
    for saver in (*_harmless(space), *_harmful(space)):
        settings = [change for change in saver.settings if _offered(space, change)]
        if settings:
            found.append(replace(saver, settings=settings))
    return found


def savings_of(space: Space, layouts: Sequence[Change]) -> list[Change]:
    """The ways out that cost only time and are no part of a layout: each with those before it.

    One that the framework runs with none of `layouts` is passed over.
    """
    found: list[Change] = [{}]
    for saver in memory_savers_of(space):
        name = next(iter(saver.settings[0]))
        if saver.tier or name in (*AXES, FRACTION):
            continue
        changes = [
            change
            for change in (joined(found[-1], setting) for setting in saver.settings)
            if {*change.get(OFFLOAD, ())} >= {*space.job.training.offload} or name != OFFLOAD
            if any(space.variant(layout | change) for layout in layouts)
        ]
        found += changes if name in (OFFLOAD, ATTENTION) else changes[-1:]
    return found[1:]


def vllm_shares(job: Job) -> list[Change]:
    """The nearest to its own first: too small a share is as fatal as too large a one."""
    generation = job.generation
    if not (generation and generation.engine == "vllm" and generation.colocated):
        return []
    own = generation.memory_fraction
    return [{FRACTION: share} for share in sorted({*_SHARES} - {own}, key=lambda s: abs(s - own))]


def joined(change: Change, setting: Change) -> Change:
    """Offloading the activations goes along with offloading anything else."""
    if OFFLOAD in change and OFFLOAD in setting:
        kept = {*change[OFFLOAD]} & {"activations"}
        return change | setting | {OFFLOAD: tuple(sorted({*setting[OFFLOAD], *kept}))}
    return change | setting


def note_on(used: Sequence[MemorySaver]) -> str | None:
    """What the owner must know before applying these."""
    tier = max(saver.tier for saver in used)
    what = "the arithmetic" if tier == _ROUNDING else "what is trained"
    losses = "; ".join(saver.loss for saver in used if saver.loss)
    return f"This changes {what}: {losses}." if tier else None


def _offered(space: Space, change: Change) -> bool:
    name = next(iter(change))  # the others follow from it
    return space.offers(name, change[name])


def _harmless(space: Space) -> Iterator[MemorySaver]:
    job, mesh = space.job, mesh_of(space.job)
    training, parallel = job.training, job.parallel
    if job.generation:
        yield from _of_generation(job, job.generation)
    if (training.eval_batch or 1) > 1:
        sizes = sorted({1, min(training.micro_batch, (training.eval_batch or 1) // 2)})
        yield MemorySaver([{"training.eval_batch": size} for size in reversed(sizes)], trouble=0.0)
    if not parallel.wraps_layers:
        yield MemorySaver([{"parallel.wraps_layers": True}], trouble=0.0)
    if training.attention == "eager" and not job.model.attention_softcap:
        kernels = ("sdpa", "flash") if gpu_of(job.hardware).bf16 else ("sdpa",)  # from Ampere on
        yield MemorySaver([{ATTENTION: kernel} for kernel in kernels])
    smaller = [size for size in space.micro_batches(mesh) if size < training.micro_batch]
    yield MemorySaver([{MICRO: size} for size in reversed(smaller)], trouble=0.0)
    yield MemorySaver(
        [{ZERO: zero} for zero in space.stages(mesh) if zero > parallel.zero], trouble=0.05
    )
    more = RECOMPUTES[RECOMPUTES.index(training.recompute) + (training.recompute_fraction == 1) :]
    yield MemorySaver([{RECOMPUTE: kind} for kind in more])
    if training.loss != "chunked" and job.model.family not in IMAGE_FAMILIES:
        yield MemorySaver([{"training.loss": "chunked"}], trouble=0.05)
    yield MemorySaver(
        _splits(space), trouble=0.3 if job.framework == "transformers" else 0.05, ordered=False
    )
    if job.hardware.gpu != "cpu":
        yield from _offloads(space)


def _of_generation(job: Job, generation: Generation) -> Iterator[MemorySaver]:
    if batch := generation.logprob_batch:
        halves = [batch >> halvings for halvings in range(1, batch.bit_length())]
        yield MemorySaver([{"generation.logprob_batch": size} for size in halves], trouble=0.0)
    if generation.engine != "vllm" or not generation.colocated:
        return
    if not generation.sleep:
        yield MemorySaver([{"generation.sleep": True}])
    yield MemorySaver(vllm_shares(job), trouble=0.0)
    splits = [tp for tp in (2, 4, 8) if tp > generation.tp]
    yield MemorySaver([{"generation.tp": tp} for tp in splits], trouble=0.05)
    if not {"params", "optimizer"} <= {*generation.offload}:
        moved = tuple(sorted({*generation.offload, "params", "optimizer"}))
        yield MemorySaver([{"generation.offload": moved}], trouble=0.1)


def _splits(space: Space) -> list[Change]:
    """Finer meshes: the nearest, and the finest."""
    own = mesh_of(space.job)
    finer = [
        mesh
        for mesh in space.meshes()
        if mesh[:4] != own[:4]
        and all(new >= old for new, old in zip(mesh[:4], own[:4], strict=True))
        and mesh.chunks == 1
    ]
    finer.sort(key=lambda mesh: (mesh.tp * mesh.pp * mesh.cp * mesh.ep, mesh.cp, mesh.pp))
    if len(finer) > _MOST_SPLITS:
        far = finer[_MOST_SPLITS - 4 :]
        finer = finer[: _MOST_SPLITS - 4] + far[:: -(-len(far) // 4)]
    return [space.split(mesh) for mesh in finer]


def _offloads(space: Space) -> Iterator[MemorySaver]:
    training, parallel = space.job.training, space.job.parallel
    now = {*training.offload}
    if "activations" not in now:
        yield MemorySaver([{OFFLOAD: tuple(sorted({*now, "activations"}))}], trouble=0.1)
    kept = ("activations",) * ("activations" in now)
    # Less offloading is a way out too, where it is the host that runs out.
    settings: list[Change] = [{OFFLOAD: kept}] * bool(now - {*kept})
    for kinds, stages in ((("optimizer",), (2, 3)), (_FULL_OFFLOAD, (3,))):
        if {*kinds, *kept} != now:
            settings += [
                {OFFLOAD: (*kept, *kinds), ZERO: zero}
                for zero in stages
                if zero >= parallel.zero and space.offers(ZERO, zero)
            ]
    yield MemorySaver(settings, trouble=_MUCH_TROUBLE)


def _harmful(space: Space) -> Iterator[MemorySaver]:
    job = space.job
    training, gpu = job.training, gpu_of(job.hardware)
    on_gpu, text = gpu.vendor != "cpu", job.model.family not in IMAGE_FAMILIES
    if training.precision == "fp32" and on_gpu:
        loss = "it computes in 16 bits"
        yield MemorySaver(
            [{"training.precision": "bf16" if gpu.bf16 else "fp16"}], 0, _ROUNDING, loss
        )
    if training.optimizer in ("adamw", "paged-adamw") and on_gpu:
        loss = "the optimizer's state is kept in 8 bits"
        yield MemorySaver(
            [{"training.optimizer": f"{training.optimizer}-8bit"}], 0, _ROUNDING, loss
        )
    if training.method == "full":
        loss = "only LoRA adapters, on frozen weights"
        yield MemorySaver([{METHOD: "lora"}], 0, _ADAPTERS, loss)
    if training.method != "qlora" and on_gpu:
        loss = "only LoRA adapters, on weights frozen in 4 bits"
        yield MemorySaver([{METHOD: "qlora"}], 0, _QUANTISED, loss)
    elif training.quantization == "int8":
        loss = "the frozen weights have 4 bits in place of 8"
        yield MemorySaver([{"training.quantization": "nf4"}], 0, _QUANTISED, loss)
    if text:
        guessed = space.leaves_open(SEQ_LEN)
        lengths = [training.seq_len >> halvings for halvings in range(not guessed, 6)]
        settings = [{SEQ_LEN: length} for length in lengths if length >= _SHORTEST]
        yield MemorySaver(settings, 0, _SHORTER, "longer samples are cut")
