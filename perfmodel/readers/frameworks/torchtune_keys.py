"""A job's fields in torchtune's keys, and which of them each of its recipes reads."""

import re
from collections.abc import Iterator

from perfmodel.readers.config_keys import Keys, Spelling, beside, is_on
from perfmodel.readers.frameworks import choices, trainer
from perfmodel.readers.frameworks.choices import METHOD, OPTIMIZER, QUANTIZATION, TARGETS
from perfmodel.readers.merge import ACCUM, DP, LOSS, MICRO, OFFLOAD, RECOMPUTE, SEQ_LEN, ZERO
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job
from perfmodel.spec.spellings import LORA_ROLES

BUILDER, LOSS_CLASS = "model._component_", "loss._component_"
LENGTHS = ("tokenizer.max_seq_len", "dataset.max_seq_len")
_IN_BACKWARD, _PLAN = "training.optimizer_in_backward", "tensor_parallel_plan._component_"
_TEACHER, _QUANTIZER = "teacher_model._component_", "quantizer._component_"
_SHARDS, _REPLICAS = "data_parallel_shard_dim", "data_parallel_replicate_dim"
_PARTS = ("model.decoder_trainable", "model.encoder_trainable", "model.fusion_trainable")
REMEMBERED = f"""{BUILDER} {_PLAN} {_TEACHER} {_QUANTIZER} {" ".join(_PARTS)} {_SHARDS} {_REPLICAS}
clip_grad_norm ac_mode model.quantize_base {LOSS_CLASS} context_parallel_dim"""

# LinearCrossEntropyLoss is in no release up to 0.6.1, and nor is context parallelism.
_CHUNKED_LOSS = "torchtune.modules.loss.CEWithChunkedOutputLoss"
_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "adamw-8bit": "bitsandbytes.optim.AdamW8bit",
    "paged-adamw": "bitsandbytes.optim.PagedAdamW",
    "paged-adamw-8bit": "bitsandbytes.optim.PagedAdamW8bit",
    "adamw-4bit": "torchao.optim.AdamW4bit",
    "muon": "torch.optim.Muon",
    "adafactor": "torch.optim.Adafactor",
    "sgd": "torch.optim.SGD",
}
# Each of torchtune's builders but these has a `lora_` twin in its module. Only some have `qlora_`.
_ADAPTABLE = re.compile(r"torchtune\.models\.\w+\.(?!smol|llama4_maverick)\w+")
_PLANS = {
    "torchtune.models.llama3": "torchtune.models.llama3.base_llama_tp_plan",
    "torchtune.models.llama4": "torchtune.models.llama4.decoder_only_tp_plan",
}


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """What the recipes raise for, and the keys that the one for this job never reads."""
    training, builder = job.training, draft.written.get(BUILDER)
    if training.optimizer_in_backward:
        yield from beside("optimizer_in_bwd", draft, "clip_grad_norm")
        if training.grad_accum > 1:
            yield "optimizer_in_bwd with accumulation"
    if "activations" in training.offload and training.recompute == "none":
        yield "offloading activations without checkpointing"
    if not trainer.has_loss(job):
        yield "a chunked loss over pairs"
    if training.method != "full":
        if builder and not _ADAPTABLE.fullmatch(str(builder)):
            yield "adapters for a model with no LoRA builder"
        if training.optimizer_in_backward or training.precision.startswith("fp8"):
            yield "optimizer_in_bwd or fp8 in a LoRA recipe"
        if training.recompute_fraction < 1:
            yield "ac_mode in a LoRA recipe"
    if training.method == "qlora":
        yield from beside("QLoRA", draft, _QUANTIZER)
    yield from _layout_refusals(job, draft)


def _layout_refusals(job: Job, draft: Draft) -> Iterator[str]:
    training, parallel = job.training, job.parallel
    if {*training.offload} - {"activations"} and parallel.dp * parallel.cp == 1:
        yield "fsdp_cpu_offload where no FSDP runs"
    if parallel.dp > 1 and parallel.zero < 2:
        yield "several GPUs without FSDP"
    if parallel.tp * parallel.cp > 1:
        yield from beside("splitting the model", draft, _TEACHER)
        if training.objective == "dpo":
            yield "splitting the model in a DPO recipe"
    if parallel.tp > 1 and training.method != "full":
        yield "tensor parallelism in a LoRA recipe"
    if parallel.tp > 1 and draft.written.get(BUILDER) and not _plan(draft):
        yield "tensor parallelism for a model with no plan"
    newer = draft.written.get("context_parallel_dim") or "Linear" in str(
        draft.written.get(LOSS_CLASS)
    )
    if parallel.cp > 1 and draft.written.get(BUILDER) and not newer:
        yield "context parallelism in a config that may be for 0.6"
    if parallel.cp > 1 and training.precision.startswith("fp8"):
        yield "context parallelism with fp8"


def companions(job: Job, change: Keys) -> Keys:
    adapts = change.get(METHOD, "full") != "full"
    return {_IN_BACKWARD: False} if adapts and job.training.optimizer_in_backward else {}


def launch_note(job: Job, after: Job) -> str | None:
    if job.training.method != "full" or after.training.method == "full":
        return None
    task = "dpo" if after.training.objective == "dpo" else "finetune"
    place = "distributed" if after.hardware.gpus > 1 else "single_device"
    return f"Run it with the recipe lora_{task}_{place}."


def _plan(draft: Draft) -> object:
    builder = str(draft.written.get(BUILDER))
    known = (plan for start, plan in _PLANS.items() if builder.startswith(start))
    return draft.written.get(_PLAN) or (None if "vision" in builder else next(known, None))


def _method_keys(job: Job, draft: Draft) -> Keys:
    method = job.training.method
    module, dot, own = str(draft.written.get(BUILDER)).rpartition(".")
    if method == "qlora" and own.startswith("qlora_"):
        return {BUILDER: module + dot + own}
    name = "lora_" * (method != "full") + re.sub("^q?lora_", "", own)
    keys: Keys = {BUILDER: module + dot + name}
    if method == "qlora" or is_on(draft.written.get("model.quantize_base")):
        keys["model.quantize_base"] = method == "qlora" or None
    for part in _PARTS:  # true or false in a full builder, and a word in its twin
        if isinstance(trained := draft.written.get(part), bool) and method != "full":
            keys[part] = "lora" if trained else "frozen"
    if job.model.architecture == "llama4_text" and method != "full":
        keys["save_adapter_weights_only"] = True  # the recipes cannot merge its adapters
    return keys


def _target_keys(job: Job, _: Draft) -> Keys:
    roles = choices.roles_of(job)
    if not roles:
        return {}
    modules = [
        "output_proj" if role == "o" else f"{role}_proj" for role in LORA_ROLES[:4] if role in roles
    ]
    return {"model.lora_attn_modules": modules, "model.apply_lora_to_mlp": "up" in roles}


def _recompute_keys(job: Job, draft: Draft) -> Keys:
    """`ac_mode` counts wherever the switch is off."""
    training = job.training
    if training.recompute_fraction < 1:
        return {}
    keys: Keys = {"enable_activation_checkpointing": training.recompute != "none"}
    return keys | ({"ac_mode": None} if draft.written.get("ac_mode") else {})


def _offload_keys(job: Job, _: Draft) -> Keys:
    return {
        "enable_activation_offloading": "activations" in job.training.offload,
        "fsdp_cpu_offload": bool({"optimizer", "params"} & {*job.training.offload}),
    }


def _tensor_keys(job: Job, draft: Draft) -> Keys:
    size = job.parallel.tp
    return {"tensor_parallel_dim": size} | ({_PLAN: _plan(draft)} if size > 1 else {})


def _replica_keys(job: Job, draft: Draft) -> Keys:
    """The mesh must multiply to the GPUs, and a shard size of -1 takes those that are left."""
    parallel = job.parallel
    shards = (parallel.shard_group or 0) // parallel.cp or parallel.dp
    keys = {_SHARDS: shards, _REPLICAS: parallel.dp // shards}
    return {key: size for key, size in keys.items() if draft.written.get(key) not in (None, -1)}


SPELLINGS: dict[str, Spelling] = {
    MICRO: "batch_size",
    ACCUM: "gradient_accumulation_steps",
    SEQ_LEN: " ".join(LENGTHS),
    "training.eval_batch": "batch_size_val",
    "training.compile": "compile compile.model",
    _IN_BACKWARD: "optimizer_in_bwd",
    OPTIMIZER: lambda job, _: {
        "optimizer._component_": _OPTIMIZERS[job.training.optimizer],
        **({} if job.training.optimizer == "adamw" else {"optimizer.fused": None}),
    },
    RECOMPUTE: _recompute_keys,
    LOSS: lambda job, _: {
        LOSS_CLASS: _CHUNKED_LOSS if job.training.loss == "chunked" else "torch.nn.CrossEntropyLoss"
    },
    OFFLOAD: _offload_keys,
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    "training.lora_rank": "model.lora_rank",
    TARGETS: _target_keys,
    ZERO: lambda job, _: {"fsdp_reshard_after_forward": job.parallel.zero != 2},
    DP: _replica_keys,
    "parallel.tp": _tensor_keys,
    "parallel.cp": "context_parallel_dim",
}
