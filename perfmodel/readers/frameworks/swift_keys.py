"""A job's fields in ms-swift's arguments."""

import math
from collections.abc import Iterator

from perfmodel.readers.config_keys import Keys, Spelling, beside, is_on
from perfmodel.readers.frameworks import adapters, deepspeed, images, liger, swift_grpo, trainer
from perfmodel.readers.frameworks.choices import METHOD, OPTIMIZER, QUANTIZATION, TARGETS
from perfmodel.readers.frameworks.swift_trained import TUNERS
from perfmodel.readers.merge import (
    ACCUM,
    ENGINE,
    LOSS,
    OFFLOAD,
    RECOMPUTE,
    SEQ_LEN,
    ZERO,
    whole_number,
)
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

# The DeepSpeed configs in swift/config: each one's stage, and what it offloads.
PRESETS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"zero{stage}": (stage, ()) for stage in range(4)},
    "zero2_offload": (2, ("optimizer",)),
    "zero3_offload": (3, ("optimizer", "params")),
}
_OVERLAP, _FUSED = "parallel.overlap", "training.fused_kernels"
_PRESET_BUCKET_MB = 2e8 * 2 / 2**20  # of 16-bit gradients. At stage 3 it is `auto`.
ACCUMULATION = "gradient_accumulation_steps"
_DEFAULT_BATCH = 16
# With any of these, the trainer takes the loss from the logits, and Liger's is not used.
OWN_LOSS = "loss_type enable_dft_loss enable_channel_loss label_smoothing_factor"
_NOT_LIGER_GRPO = "delta padding_free packing log_entropy teacher_model teacher_model_server"
REMEMBERED = f"""{" ".join(TUNERS)} {OWN_LOSS} {_NOT_LIGER_GRPO} {ACCUMULATION} {swift_grpo.STEPS}
packing_length target_regex optimizer use_galore save_only_model rlhf_type ref_model lora_rank
lora_dropout quant_method"""


def preset_fields(stage: int) -> Keys:
    return {_OVERLAP: False, deepspeed.BUCKET: _PRESET_BUCKET_MB if stage < 3 else None}


def default_accumulation(micro_batch: int, processes: int, objective: object) -> int:
    return 1 if objective == "grpo" else math.ceil(_DEFAULT_BATCH / micro_batch / processes)


def _processes(job: Job) -> int:
    return job.hardware.gpus // job.parallel.pp


def _has_liger(job: Job) -> bool:
    return job.training.loss == "chunked" or bool(job.training.fused_kernels)


def _preset(job: Job) -> str | None:
    parallel, offload = job.parallel, tuple(sorted(job.training.offload))
    if parallel.engine == "deepspeed":
        return next(
            (name for name, its in PRESETS.items() if its == (parallel.zero, offload)), None
        )
    is_whole = (parallel.zero, offload, parallel.shard_group) == (3, (), None)
    return "fsdp2" if parallel.engine == "fsdp2" and is_whole else None


def _has_own_file(job: Job, draft: Draft) -> bool:
    """Whether the sharding is in a file of the user's own, where it can be changed."""
    origin = draft.origins.get(ENGINE)
    is_own = origin and (origin.key == deepspeed.STAGE or "accelerate" in draft.formats)
    return bool(is_own) and job.parallel.engine == draft.fields[ENGINE]


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """arguments/{sft,rlhf}_args.py, trainers/{arguments,seq2seq_trainer}.py."""
    training, parallel = job.training, job.parallel
    yield from trainer.refusals(job)
    yield from shared_refusals(job, draft)
    yield from swift_grpo.refusals(job, training.micro_batch * _processes(job))
    if parallel.engine != "ddp" and not _has_own_file(job, draft):
        if not _preset(job) or "accelerate" in draft.formats:
            yield f"{parallel.engine} at stage {parallel.zero}, offloading {training.offload}"
        if parallel.engine == "fsdp2":
            yield from beside("FSDP2's sharded checkpoints", draft, "save_only_model")
            yield from ["fsdp2 without recomputation"] * (training.recompute == "none")
    elif "activations" in training.offload:
        yield "offloaded activations"
    if parallel.pp > 1 and (parallel.engine != "ddp" or training.fused_kernels or parallel.cp > 1):
        yield "sharding, Liger or sequence parallelism beside device_map"
    if training.attention != "flash":
        yield from beside("attention other than flash", draft, "packing padding_free")
    if training.optimizer != draft.fields.get(OPTIMIZER):
        yield from beside("another optimizer", draft, "optimizer use_galore")
    if training.loss == "chunked" and job.framework != "unsloth":
        if (
            not (trainer.has_loss(job) and liger.patches(job.model))
            or parallel.cp * parallel.pp > 1
        ):
            yield "Liger's loss over pairs or split samples, or for a model that it skips"
        yield from beside("Liger's loss", draft, _NOT_LIGER_GRPO if job.generation else OWN_LOSS)
    if parallel.cp > 1:
        method = str(draft.written.get("rlhf_type") or "dpo").lower()
        if training.attention != "flash" or method not in ("dpo", "grpo"):
            yield "sequence parallelism without FlashAttention, or for this method"
        if job.model.kv_heads % parallel.cp or parallel.cp_mode != "all-to-all":
            yield "sequence parallelism in a ring"


def shared_refusals(job: Job, draft: Draft) -> Iterator[str]:
    training = job.training
    if training.method != "full":
        yield from beside("adapters", draft, "ref_model use_galore")
    if training.frozen_layers and training.method != draft.fields.get(METHOD):
        yield "another method on frozen layers"
    if (training.image_tokens or 0) > (whole_number(draft.fields, images.TOKENS) or math.inf):
        yield "larger images, which the environment's limits would overrule"


def companions(job: Job, change: Keys) -> Keys:
    """A preset brings its buckets, and Liger all its kernels. Splitting samples is Ulysses."""
    parallel = job.parallel
    fields: Keys = {}
    was_preset = parallel.engine == "deepspeed" and all(
        getattr(parallel, name.partition(".")[2]) == value
        for name, value in preset_fields(parallel.zero).items()
    )
    starts = parallel.engine == "ddp" and change.get(ZERO)
    engine = change.get(ENGINE, "deepspeed" if starts else parallel.engine)
    to_preset = was_preset or parallel.engine != "deepspeed"
    if change.keys() & {ZERO, ENGINE, OFFLOAD} and engine == "deepspeed" and to_preset:
        fields |= preset_fields(change.get(ZERO, parallel.zero))
    if change.get(LOSS, job.training.loss) != job.training.loss:
        fields[_FUSED] = change[LOSS] == "chunked" or None
    if change.get("parallel.cp", 1) > 1:
        fields |= {"parallel.cp_mode": "all-to-all", "training.attention": "flash"}
    return fields


def launch_note(job: Job, after: Job) -> str | None:
    """Without the variable, there is one process, which spreads its layers over all the GPUs."""
    starts_alone = job.hardware.gpus == 1 and job.parallel.engine != after.parallel.engine
    if job.hardware.gpus == after.hardware.gpus and not starts_alone:
        return None
    nodes = after.hardware.nodes
    cards = after.hardware.gpus // nodes
    processes = cards // after.parallel.pp if after.parallel.schedule == "sequential" else cards
    several = f"NNODES={nodes} and " * (nodes > 1)
    return f"Launch it with {several}NPROC_PER_NODE={processes}, and {cards} visible GPUs."


def _sharding_keys(job: Job, draft: Draft) -> Keys:
    if _has_own_file(job, draft):
        return trainer.sharding_keys(job, draft)
    keys: Keys = dict.fromkeys(("deepspeed", "fsdp"))
    return keys | {"deepspeed" if job.parallel.engine == "deepspeed" else "fsdp": _preset(job)}


def _accumulation_keys(job: Job, draft: Draft) -> Keys:
    """Left out, it follows from the batch and the GPUs."""
    training = job.training
    default = default_accumulation(training.micro_batch, _processes(job), training.objective)
    is_implied = draft.written.get(ACCUMULATION) is None and training.grad_accum == default
    keys = swift_grpo.step_keys(job, draft, training.micro_batch * _processes(job))
    return keys | {ACCUMULATION: None if is_implied else training.grad_accum}


def tuner_keys(job: Job, draft: Draft) -> Keys:
    key = next((key for key in TUNERS if is_on(draft.written.get(key))), TUNERS[0])
    if job.training.method == "full":
        return {key: "full"}
    keys: Keys = {key: "lora"}
    for name, default in (("lora_rank", 8), ("lora_dropout", 0.05)):
        value = getattr(job.training, name)
        keys[name] = None if draft.written.get(name) is None and value == default else value
    return keys


def _method_keys(job: Job, draft: Draft) -> Keys:
    bits = {"nf4": 4, "int8": 8}.get(job.training.quantization or "")
    return tuner_keys(job, draft) | {"quant_method": "bnb" if bits else None, "quant_bits": bits}


def _target_keys(job: Job, _: Draft) -> Keys:
    everything = job.training.lora_targets in ("all-linear", None)
    return {
        "target_modules": "all-linear" if everything else adapters.module_names(job),
        "target_parameters": None if everything else adapters.parameter_names(job),
        "target_regex": None,
    }


def _image_keys(job: Job, _: Draft) -> Keys:
    return {"max_pixels": images.pixels_of(job)}


def _length_keys(job: Job, draft: Draft) -> Keys:
    if job.generation:
        return swift_grpo.length_keys(job, draft) | _image_keys(job, draft)
    keys = ["max_length", *["packing_length"] * is_on(draft.written.get("packing_length"))]
    return dict.fromkeys(keys, job.training.seq_len) | _image_keys(job, draft)


SHARED_SPELLINGS: dict[str, Spelling] = {
    **swift_grpo.SPELLINGS,
    SEQ_LEN: _length_keys,
    images.TOKENS: _image_keys,
    images.TOWER: lambda job, _: {"freeze_vit": not job.training.train_vision},
    "training.lora_rank": tuner_keys,
}
_ATTENTION_NAMES = trainer.ATTENTION_NAMES | {"flash": "flash_attn"}
SPELLINGS: dict[str, Spelling] = {
    **trainer.SPELLINGS,
    **SHARED_SPELLINGS,
    **dict.fromkeys((*trainer.SHARDING_FIELDS, *preset_fields(0)), _sharding_keys),
    **dict.fromkeys(
        ("parallel.cp", "parallel.cp_mode"),
        lambda job, _: {"sequence_parallel_size": job.parallel.cp},
    ),
    ACCUM: _accumulation_keys,
    RECOMPUTE: lambda job, _: {"gradient_checkpointing": job.training.recompute != "none"},
    **dict.fromkeys((LOSS, _FUSED), lambda job, _: {"use_liger_kernel": _has_liger(job)}),
    "training.attention": lambda job, _: {"attn_impl": _ATTENTION_NAMES[job.training.attention]},
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    TARGETS: _target_keys,
}
