"""A job's fields in axolotl's keys."""

import math
from collections.abc import Iterator

from perfmodel.readers.config_keys import Keys, Spelling, beside, is_on
from perfmodel.readers.frameworks import adapters, axolotl_grpo, images, liger, trainer
from perfmodel.readers.frameworks.axolotl_trained import (
    LAYERS,
    MODULES,
    PARAMETERS,
    PIXELS,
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
from perfmodel.readers.frameworks.grpo_config import grpo_spellings
from perfmodel.readers.merge import ACCUM, GPUS, LOSS, MICRO, RECOMPUTE
from perfmodel.spec.draft import Draft
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job

_CUT_LOSS = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
_OTHER_LOSSES = ("liger_cross_entropy", "chunked_cross_entropy")
_ATTENTION_FLAGS = """flash_attention eager_attention sdp_attention xformers_attention
sage_attention flex_attention"""
_LORA_KERNELS = "lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel"
_FSDP_KEYS = "fsdp_version dp_shard_size dp_replicate_size"
_LIGER_LOSS, _DROPOUT = "liger_fused_linear_cross_entropy", "training.lora_dropout"
OLD_OFFLOADING = ("offload", "offload_disk")  # as values of gradient_checkpointing
LIGER_MODELS = f"{liger.IN_LIGER} jamba granitemoe"
LIGER_WITHOUT_LOSS = ("mistral3", "ministral3", "gemma4_unified", "cohere_compass", "muse_glimmer")
REMEMBERED = f"""{_ATTENTION_FLAGS} {_LORA_KERNELS} {_FSDP_KEYS} batch_size sample_packing rl
selective_checkpointing lora_alpha flash_attn_fuse_mlp model_quantization_config qat.weight_dtype
liger_rms_norm fp32_norms fp8_enable_fsdp_float8_all_gather batch_flattening base_model
gemma4_hybrid_attn_impl gradient_checkpointing lora_model_dir use_eaft
trl.generation_batch_size trl.num_generations"""


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """The first hold for a job file too, which names no trainer."""
    training = job.training
    yield from trainer.refusals(job)
    if not trainer.has_loss(job) and draft.fields.get(LOSS) != training.loss:
        yield "a chunked loss over pairs"
    if training.method != "full" and training.train_embeddings:
        yield "embeddings beside adapters, where only a copy of them is trained"
    if job.parallel.tp > 1 and (training.method != "full" or "8bit" in training.optimizer):
        yield "tensor parallelism with adapters or an 8-bit optimizer"
    if draft.formats[:1] == ["axolotl"]:
        yield from _layout_refusals(job, draft)
        yield from _training_refusals(job, draft)
        yield from axolotl_grpo.refusals(job, draft)


def _layout_refusals(job: Job, draft: Draft) -> Iterator[str]:
    """utils/schemas/validation.py, and the Liger plugin's args.py."""
    training, parallel, engine = job.training, job.parallel, job.parallel.engine
    if parallel.cp > 1 and training.attention != "flash":
        yield "context parallelism without FlashAttention"
    if parallel.cp > 1 and training.objective == "dpo":  # train.py gathers no logits for it
        yield "context parallelism over pairs"
    if parallel.cp > 1 and training.micro_batch > 1:
        yield from beside("context parallelism over several samples", draft, "sample_packing")
    if parallel.tp > 1:
        yield from beside("tensor parallelism", draft, "liger_rms_norm")
        if _loss_keys(job, draft).get(_LIGER_LOSS):
            yield "tensor parallelism with Liger's loss"
        if engine == "deepspeed" and draft.fields.get("parallel.engine") != engine:
            yield "tensor parallelism with a DeepSpeed config that is no file"
    if engine != "fsdp2":
        yield from beside("leaving FSDP2", draft, "fp32_norms fp8_enable_fsdp_float8_all_gather")
    elif training.quantization in ("nf4", "int8") and draft.written.get("rl") != "simpo":
        yield from beside("quantised weights under FSDP2", draft, "rl")
    if engine == "fsdp1":
        yield from beside("FSDP1", draft, _LORA_KERNELS)
    if training.optimizer == "muon" and engine in ("deepspeed", "fsdp1"):
        yield "Muon under DeepSpeed or FSDP1"


def _training_refusals(job: Job, draft: Draft) -> Iterator[str]:
    """utils/schemas/{validation,config,peft}.py, and the loss plugins' args.py."""
    training, name = job.training, str(draft.written.get("base_model")).lower()
    if not _recompute_keys(job, draft).get("gradient_checkpointing"):
        yield from beside("no gradient_checkpointing", draft, "selective_checkpointing")
        if "activations" in training.offload:
            yield "activation_offloading without gradient_checkpointing"
    elif "mpt" in name or ("nemotron-h" in name and not is_on(draft.written.get("sample_packing"))):
        yield "gradient_checkpointing of this model"
    if training.lora_rank != draft.fields.get("training.lora_rank"):
        yield from beside("another rank", draft, "lora_model_dir")
    if training.attention != "flash":
        yield from beside("another attention", draft, "gemma4_hybrid_attn_impl batch_flattening")
    if training.quantization in ("nf4", "int8"):
        yield from beside("bitsandbytes", draft, "model_quantization_config qat.weight_dtype")
    if _quantises_experts(job, draft) and gpu_of(job.hardware).vendor != "nvidia":
        yield "quantised experts without CUDA"
    if training.loss == "chunked" and not job.generation:
        by_liger = _loss_keys(job, draft).get(_LIGER_LOSS)
        yield from beside("a chunked loss", draft, "use_eaft")
        skipped = liger.kind_of(job.model) in LIGER_WITHOUT_LOSS
        if by_liger and (skipped or not liger.patches(job.model, LIGER_MODELS)):
            yield "Liger's loss for a model that it skips"
        if not by_liger and training.precision == "fp32":
            yield "cut cross-entropy in fp32"


def companions(job: Job, change: Keys) -> Keys:
    more: Keys = {}
    if change.get("parallel.cp", 1) > job.parallel.cp:
        more["training.attention"] = "flash"
    if change.get(METHOD) == "qlora" and job.model.experts and job.training.lora_dropout:
        more[_DROPOUT] = 0.0  # peft has no dropout for lora_target_parameters
    return more


def launch_note(job: Job, after: Job) -> str | None:
    return "It needs ring-flash-attn." if after.parallel.cp > job.parallel.cp == 1 else None


def _method_keys(job: Job, draft: Draft) -> Keys:
    training = job.training
    adapter = "qlora" if training.quantization in ("nf4", "gptq4") else "lora"
    keys: Keys = {"adapter": None if training.method == "full" else adapter}
    keys |= trainer.quantization_keys(job) | _frozen_keys(job, draft)
    if training.lora_rank:  # axolotl has no default for alpha, and cannot adapt a fused MLP
        keys["lora_alpha"] = draft.written.get("lora_alpha") or 2 * training.lora_rank
        keys |= _without(draft, "flash_attn_fuse_mlp")
    if job.model.experts:
        keys |= {QUANTISES_EXPERTS: _quantises_experts(job, draft), **_target_keys(job, draft)}
    return keys


def _without(draft: Draft, keys: str) -> Keys:
    return {key: None for key in keys.split() if is_on(draft.written.get(key))}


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


def _image_keys(job: Job, draft: Draft) -> Keys:
    pixels, origin = images.pixels_of(job), draft.origins.get(images.TOKENS)
    if pixels and origin and origin.key == PIXELS:
        return {PIXELS: pixels}
    return {"image_size": math.isqrt(pixels)} if pixels else {}


def _loss_keys(job: Job, draft: Draft) -> Keys:
    """axolotl takes one kind of loss at a time, so the file's own is turned off."""
    chunked, origin = job.training.loss == "chunked", draft.origins.get(LOSS)
    if job.generation:
        return {axolotl_grpo.LIGER_LOSS: chunked}
    plugins = draft.written.get("plugins", [])
    names = {plugin.rpartition(".")[2].lower() for plugin in plugins}
    keys: Keys = {}
    if chunked and origin and origin.key in _OTHER_LOSSES:
        keys[origin.key] = False
    if "ligerplugin" in names and not (origin and origin.key == "plugins"):
        return keys | {_LIGER_LOSS: chunked}
    if chunked and "cutcrossentropyplugin" not in names:
        return keys | {"plugins": [*plugins, _CUT_LOSS]}
    return keys | {"cut_cross_entropy": chunked}


def _length_keys(job: Job, _: Draft) -> Keys:
    if job.generation:
        return {"trl.max_completion_length": job.generation.completion_len}
    return {"sequence_len": job.training.seq_len}


def _batch_keys(job: Job, draft: Draft) -> Keys:
    """Left out, the evaluation batch would grow with the micro-batch."""
    training = job.training
    keys: Keys = {"micro_batch_size": training.micro_batch}
    follows = training.eval_batch and "training.eval_batch" not in draft.origins
    if follows and (training.eval_batch or 0) < training.micro_batch:
        keys["eval_batch_size"] = training.eval_batch
    return keys | _accumulation_keys(job, draft)


def _accumulation_keys(job: Job, draft: Draft) -> Keys:
    """axolotl refuses the accumulation beside `batch_size`."""
    return {"gradient_accumulation_steps": job.training.grad_accum} | _without(draft, "batch_size")


def _attention_keys(job: Job, draft: Draft) -> Keys:
    """axolotl refuses `attn_implementation` beside the flags that came before it."""
    name = trainer.ATTENTION_NAMES[job.training.attention]
    return {"attn_implementation": name} | _without(draft, _ATTENTION_FLAGS)


def _offloads_everything(job: Job) -> bool:
    """Beside adapters, `activation_offloading: true` takes the place of recomputation."""
    training = job.training
    unsaved = training.method != "full" and training.recompute == "none"
    return unsaved and "activations" in training.offload


def _recompute_keys(job: Job, draft: Draft) -> Keys:
    if _offloads_everything(job):  # axolotl asks for the switch all the same
        return {"gradient_checkpointing": True}
    return trainer.checkpointing_keys(job, draft, "gradient_checkpointing")


def _sharding_keys(job: Job, draft: Draft) -> Keys:
    keys = trainer.sharding_keys(job, draft)
    if "fsdp_config" in keys:
        keys = _without(draft, _FSDP_KEYS) | keys
    plain = job.training.method == "full" and not draft.written.get("selective_checkpointing")
    kind = True if plain or _offloads_everything(job) else "hidden_states"
    mode = "activations" in job.training.offload and kind
    if mode is not True and draft.written.get("gradient_checkpointing") in OLD_OFFLOADING:
        keys |= _recompute_keys(job, draft)  # the old value would overrule the mode
    return keys | {"activation_offloading": mode}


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
    "parallel.wraps_layers": trainer.wrapping_keys,
    MICRO: _batch_keys,
    ACCUM: _accumulation_keys,
    **grpo_spellings(axolotl_grpo.KEYS),
    "training.seq_len": _length_keys,
    "training.eval_batch": "eval_batch_size",
    "training.compile": "torch_compile",
    "training.optimizer": lambda job, _: {"optimizer": trainer.optimizer_name(job)},
    RECOMPUTE: _recompute_keys,
    LOSS: _loss_keys,
    "training.attention": _attention_keys,
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    QUANTISED_EXPERTS: _method_keys,
    FROZEN: _frozen_keys,
    GROUPED: lambda job, _: {
        "experts_implementation": "eager" if job.training.grouped_experts is False else "grouped_mm"
    },
    images.TOKENS: _image_keys,
    "training.lora_rank": "lora_r",
    _DROPOUT: lambda job, _: {"lora_dropout": job.training.lora_dropout or 0.0},
    TARGETS: _target_keys,
}
