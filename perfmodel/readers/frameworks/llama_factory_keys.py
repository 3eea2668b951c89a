"""A job's fields in LLaMA-Factory's keys."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import Keys, Spelling, beside
from perfmodel.readers.frameworks import adapters, images, liger, trainer
from perfmodel.readers.frameworks.choices import METHOD, OPTIMIZER, QUANTIZATION, TARGETS
from perfmodel.readers.frameworks.llama_factory_trained import PIXELS, is_unpacked_on_loading
from perfmodel.readers.merge import LOSS, RECOMPUTE, SEQ_LEN
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

_OWN_OPTIMIZERS = "use_galore use_apollo use_badam"
_NOT_QUANTISED = "pissa_init resize_vocab create_new_adapter fp8"
_NOT_ZERO3 = "pissa_init pure_bf16 predict_with_generate use_kt"
OWN_LOSSES = "use_dft_loss use_eaft_loss"
REMEMBERED = f"""model_name_or_path adapter_name_or_path use_adam_mini {_OWN_OPTIMIZERS}
{_NOT_QUANTISED} {_NOT_ZERO3} {OWN_LOSSES} use_asft_loss double_quantization"""


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """hparams/{parser,finetuning_args}.py, and model/model_utils."""
    training = job.training
    if not trainer.has_loss(job):
        yield "a chunked loss over pairs"
    if not keeps_frozen_layers(job, draft):
        yield "adapters on frozen layers"
    if training.method != "full":
        yield from beside("adapters", draft, _OWN_OPTIMIZERS)
    if training.optimizer != draft.fields.get(OPTIMIZER):
        yield from beside("another optimizer", draft, f"{_OWN_OPTIMIZERS} use_adam_mini")
    if training.quantization:
        yield from beside("quantization", draft, _NOT_QUANTISED)
    resumed = not draft.written.get("create_new_adapter")
    if resumed and training.lora_rank != draft.fields.get("training.lora_rank"):
        yield from beside("another rank", draft, "adapter_name_or_path")
    if job.framework == "unsloth":
        return
    yield from trainer.refusals(job)
    if training.quantization and is_unpacked_on_loading(draft.written.get("model_name_or_path")):
        yield "quantization of weights that are unpacked on loading"
    if training.loss == "chunked" and not liger.patches(job.model, liger.IN_LLAMA_FACTORY):
        yield "Liger for a model that it skips"
    if training.loss == "chunked":
        yield from beside("a chunked loss", draft, f"{OWN_LOSSES} use_asft_loss")
    if "activations" in training.offload and training.recompute == "none":
        yield "use_unsloth_gc without checkpointing"
    if job.parallel.engine == "deepspeed":
        yield from beside("DeepSpeed", draft, "use_galore use_apollo")
    if trainer.is_zero3(job):
        yield from beside("ZeRO-3", draft, _NOT_ZERO3)


def launch_note(job: Job, after: Job) -> str | None:
    alone = after.hardware.gpus == 1 and job.parallel.engine == "ddp" != after.parallel.engine
    return "Launch it with FORCE_TORCHRUN=1." if alone else None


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


def _method_keys(job: Job, draft: Draft) -> Keys:
    training = job.training
    keys: Keys = {
        "finetuning_type": "full" if training.method == "full" else "lora",
        "quantization_bit": {"nf4": 4, "int8": 8}.get(training.quantization or ""),
    }
    if training.quantization == "nf4" and draft.written.get("double_quantization") is not None:
        keys["double_quantization"] = training.double_quantization
    return keys


def _target_keys(job: Job, _: Draft) -> Keys:
    everything = job.training.lora_targets == "all-linear"
    return {"lora_target": "all" if everything else ",".join(adapters.module_names(job))}


def _sharding_keys(job: Job, draft: Draft) -> Keys:
    keys = trainer.sharding_keys(job, draft)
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
