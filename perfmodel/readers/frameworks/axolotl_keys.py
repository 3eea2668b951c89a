"""A job's fields in axolotl's keys."""

import math

from perfmodel.readers.config_keys import Keys, Spelling
from perfmodel.readers.frameworks import adapters, images, trainer
from perfmodel.readers.frameworks.axolotl_trained import (
    LAYERS,
    MODULES,
    PARAMETERS,
    QUANTISES_EXPERTS,
    UNFROZEN,
)
from perfmodel.readers.frameworks.choices import (
    GROUPED,
    METHOD,
    QUANTISED_EXPERTS,
    QUANTIZATION,
    TARGETS,
)
from perfmodel.readers.frameworks.frozen import FROZEN
from perfmodel.readers.merge import ACCUM, GPUS, LOSS, MICRO, RECOMPUTE
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

_CUT_LOSS = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
_OTHER_LOSSES = ("liger_cross_entropy", "chunked_cross_entropy")
_SHIPPED: dict[object, str] = {
    (1,): "deepspeed_configs/zero1.json",
    (2, "optimizer"): "deepspeed_configs/zero2.json",
    (3,): "deepspeed_configs/zero3.json",
}


def runs(job: Job, draft: Draft) -> bool:
    """Tensor parallelism takes neither adapters, 8-bit optimizers nor DeepSpeed's third stage."""
    plain = job.training.method == "full" and "8bit" not in job.training.optimizer
    plain = plain and (job.parallel.engine, job.parallel.zero) != ("deepspeed", 3)
    pairs_fit = trainer.has_loss(job, draft) or draft.fields.get(LOSS) == job.training.loss
    if job.training.method != "full" and job.training.train_embeddings:
        return False  # beside adapters, it trains only a copy of them
    return pairs_fit and (job.parallel.tp == 1 or plain)


def _method_keys(job: Job, draft: Draft) -> Keys:
    training = job.training
    adapter = "qlora" if training.quantization in ("nf4", "gptq4") else "lora"
    keys: Keys = {"adapter": None if training.method == "full" else adapter}
    keys |= trainer.quantization_keys(job) | _frozen_keys(job, draft)
    if job.model.experts:
        keys |= {QUANTISES_EXPERTS: _quantises_experts(job, draft), **_target_keys(job, draft)}
    return keys


def _quantises_experts(job: Job, draft: Draft) -> bool:
    """A change to QLoRA was predicted with quantised experts, so the file must ask for them."""
    training = job.training
    if not job.model.experts or training.quantization not in ("nf4", "int8"):
        return False
    if training.quantize_experts is None:
        return training.quantization != draft.fields.get(QUANTIZATION)
    return training.quantize_experts


def _target_keys(job: Job, draft: Draft) -> Keys:
    """axolotl refuses `lora_target_linear` beside quantised experts."""
    if job.training.method == "full":
        return {}
    if job.training.lora_targets == "all-linear" and not _quantises_experts(job, draft):
        return {"lora_target_linear": True}
    return {
        "lora_target_linear": False,
        MODULES: adapters.module_names(job),
        PARAMETERS: adapters.parameter_names(job),
    }


def _frozen_keys(job: Job, _: Draft) -> Keys:
    training = job.training
    layers = list(range(training.frozen_layers, job.model.layers))
    if not training.frozen_layers or training.method != "full":
        return {UNFROZEN: None, LAYERS: layers if training.frozen_layers else None}
    inside = "model.language_model" if job.model.vision else "model"
    names = [f"{inside}.layers.{index}." for index in layers]
    names += [f"{inside}.embed_tokens", "lm_head"] * training.train_embeddings
    return {UNFROZEN: names, LAYERS: None}


def _image_keys(job: Job, _: Draft) -> Keys:
    pixels = images.pixels_of(job)
    return {"image_size": math.isqrt(pixels)} if pixels else {}


def _loss_keys(job: Job, draft: Draft) -> Keys:
    """axolotl takes one kind of loss at a time, so the file's own is turned off."""
    chunked, origin = job.training.loss == "chunked", draft.origins.get(LOSS)
    plugins = draft.written.get("plugins", [])
    names = {plugin.rpartition(".")[2].lower() for plugin in plugins}
    keys: Keys = {}
    if chunked and origin and origin.key in _OTHER_LOSSES:
        keys[origin.key] = False
    if "ligerplugin" in names and not (origin and origin.key == "plugins"):
        return keys | {"liger_fused_linear_cross_entropy": chunked}
    if chunked and "cutcrossentropyplugin" not in names:
        return keys | {"plugins": [*plugins, _CUT_LOSS]}
    return keys | {"cut_cross_entropy": chunked}


def _batch_keys(job: Job, draft: Draft) -> Keys:
    """Left out, the evaluation batch would grow with the micro-batch."""
    training = job.training
    keys: Keys = {"micro_batch_size": training.micro_batch}
    follows = training.eval_batch and "training.eval_batch" not in draft.origins
    if follows and (training.eval_batch or 0) < training.micro_batch:
        keys["eval_batch_size"] = training.eval_batch
    return keys


def _sharding_keys(job: Job, draft: Draft) -> Keys:
    keys = trainer.sharding_keys(job, draft, _SHIPPED)
    return keys | {"activation_offloading": "activations" in job.training.offload}


def _mesh_keys(job: Job, draft: Draft) -> Keys:
    parallel = job.parallel
    keys: Keys = {"tensor_parallel_size": parallel.tp, "context_parallel_size": parallel.cp}
    if GPUS in draft.origins and parallel.engine == "fsdp2":
        keys["dp_shard_size"] = (parallel.shard_group or 0) // parallel.cp or parallel.dp
        keys["dp_shard_size"] //= parallel.ep
    return keys


SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(trainer.SHARDING_FIELDS, _sharding_keys),
    **dict.fromkeys(("parallel.tp", "parallel.cp"), _mesh_keys),
    MICRO: _batch_keys,
    ACCUM: "gradient_accumulation_steps",
    "training.seq_len": "sequence_len",
    "training.eval_batch": "eval_batch_size",
    "training.compile": "torch_compile",
    "training.optimizer": lambda job, _: {"optimizer": trainer.optimizer_name(job)},
    RECOMPUTE: lambda job, draft: trainer.checkpointing_keys(job, draft, "gradient_checkpointing"),
    LOSS: _loss_keys,
    "training.attention": lambda job, _: {
        "attn_implementation": trainer.ATTENTION_NAMES[job.training.attention]
    },
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    QUANTISED_EXPERTS: _method_keys,
    FROZEN: _frozen_keys,
    GROUPED: lambda job, _: {
        "experts_implementation": "eager" if job.training.grouped_experts is False else "grouped_mm"
    },
    images.TOKENS: _image_keys,
    "training.lora_rank": "lora_r",
    TARGETS: _target_keys,
}
