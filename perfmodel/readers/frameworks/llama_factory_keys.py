"""A job's fields in LLaMA-Factory's keys."""

from perfmodel.readers.config_keys import Keys, Spelling
from perfmodel.readers.frameworks import adapters, images, trainer
from perfmodel.readers.frameworks.choices import METHOD, OPTIMIZER, QUANTIZATION, TARGETS
from perfmodel.readers.frameworks.llama_factory_trained import PIXELS, is_unpacked_on_loading
from perfmodel.readers.merge import LOSS, RECOMPUTE, SEQ_LEN
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

_SHIPPED: dict[object, str] = {
    (0,): "examples/deepspeed/ds_z0_config.json",
    (2,): "examples/deepspeed/ds_z2_config.json",
    (2, "optimizer"): "examples/deepspeed/ds_z2_offload_config.json",
    (3,): "examples/deepspeed/ds_z3_config.json",
    (3, "optimizer", "params"): "examples/deepspeed/ds_z3_offload_config.json",
}


def runs(job: Job, draft: Draft) -> bool:
    training = job.training
    name = draft.written.get("model_name_or_path")
    if training.quantization and job.framework != "unsloth" and is_unpacked_on_loading(name):
        return False
    return trainer.has_loss(job, draft) and keeps_frozen_layers(job, draft)


def keeps_frozen_layers(job: Job, draft: Draft) -> bool:
    """Freeze tuning is a method of its own, so adapters would be on every layer."""
    same = (job.training.method == "full") == (draft.fields.get(METHOD) == "full")
    return same or not job.training.frozen_layers


def _image_keys(job: Job, _: Draft) -> Keys:
    pixels = images.pixels_of(job)
    return {PIXELS: pixels} if pixels else {}


def _optimizer_keys(job: Job, _: Draft) -> Keys:
    muon = job.training.optimizer == "muon"
    return {"use_muon": muon} | ({} if muon else {"optim": trainer.optimizer_name(job)})


def _method_keys(job: Job, _: Draft) -> Keys:
    training = job.training
    return {
        "finetuning_type": "full" if training.method == "full" else "lora",
        "quantization_bit": {"nf4": 4, "int8": 8}.get(training.quantization or ""),
    }


def _target_keys(job: Job, _: Draft) -> Keys:
    everything = job.training.lora_targets == "all-linear"
    return {"lora_target": "all" if everything else ",".join(adapters.module_names(job))}


def _sharding_keys(job: Job, draft: Draft) -> Keys:
    keys = trainer.sharding_keys(job, draft, _SHIPPED)
    return keys | {"use_unsloth_gc": "activations" in job.training.offload}


def _recompute_keys(job: Job, draft: Draft) -> Keys:
    return trainer.checkpointing_keys(job, draft, "disable_gradient_checkpointing", inverted=True)


_ATTENTION_NAMES = {"flash": "fa2", "sdpa": "sdpa", "eager": "disabled"}
SPELLINGS: dict[str, Spelling] = {
    **trainer.SPELLINGS,
    **dict.fromkeys(trainer.SHARDING_FIELDS, _sharding_keys),
    SEQ_LEN: lambda job, draft: {"cutoff_len": job.training.seq_len, **_image_keys(job, draft)},
    OPTIMIZER: _optimizer_keys,
    images.TOKENS: _image_keys,
    images.TOWER: lambda job, _: {"freeze_vision_tower": not job.training.train_vision},
    RECOMPUTE: _recompute_keys,
    LOSS: lambda job, _: {"enable_liger_kernel": job.training.loss == "chunked"},
    "training.attention": lambda job, _: {"flash_attn": _ATTENTION_NAMES[job.training.attention]},
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    "training.lora_rank": "lora_rank",
    TARGETS: _target_keys,
}
# Unsloth chooses the kernels, the loss and the checkpointing, and shards nothing.
_UNSLOTHS = (*trainer.SHARDING_FIELDS, RECOMPUTE, LOSS, "training.attention", "training.compile")
UNSLOTH_SPELLINGS = {name: keys for name, keys in SPELLINGS.items() if name not in _UNSLOTHS}
