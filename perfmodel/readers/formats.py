"""Which format a document is in, told by its keys. Imports no reader."""

from collections.abc import Mapping
from typing import Any

from perfmodel.spec.fields import SECTIONS

COMMAND_LINE = "the overrides"  # stands for the file in the origin of an override
JOB = "job"
FRAGMENT = "fragment"  # no format's marks: more keys for the file before it, or a misspelt job
MODEL_CONFIG = "config.json"
LAUNCHERS = ("deepspeed", "accelerate")  # they lay out a job that another file describes
DUMPS = ("megatron-bridge", "torchtitan-json")  # saved by their frameworks, with every default
TITLES = (
    "axolotl, LLaMA-Factory, ms-swift, TRL, torchtune, torchtitan, nanotron, litgpt, Megatron-LM, "
    "verl, DeepSpeed or accelerate"
)

_JOB_SECTIONS = frozenset({*SECTIONS, "framework", "version"})

# The first format that has one of its marks in the document wins, so the general ones come last.
_MARKS = {
    "accelerate": "distributed_type compute_environment num_processes deepspeed_config",
    "axolotl": "base_model base_model_config sequence_len sample_packing",
    "llama-factory-v1": "dist_config peft_config train_dataset model_class",
    "llama-factory": "finetuning_type cutoff_len lora_target template quantization_bit stage",
    "torchtune": "checkpointer enable_activation_checkpointing metric_logger",
    "deepspeed": "zero_optimization train_micro_batch_size_per_gpu",
    "trl": "model_name_or_path per_device_train_batch_size use_peft gradient_checkpointing "
    "num_generations max_completion_length",
    MODEL_CONFIG: "model_type architectures num_hidden_layers text_config n_layer",
}
_NESTED_MARKS = {
    "torchtune": (("model", "_component_"),),
    "torchtitan": (("model", "flavor"), ("job", "dump_folder"), ("training", "local_batch_size")),
    "nanotron": (("model", "model_config"), ("tokens", "sequence_length")),
    "litgpt": (("train", "micro_batch_size"), ("train", "global_batch_size")),
    "deepspeed": (("bf16", "enabled"), ("fp16", "enabled")),
}
_SWIFT_MODELS = ("model", "mcore_model", "load", "adapters")
_SWIFT_MARKS = """tuner_type train_type rlhf_type attn_impl split_dataset_ratio cached_dataset
dataset model_info infer_backend"""
_SWIFT_MEGATRON = "micro_batch_size global_batch_size tensor_model_parallel_size mcore_model lr"
_MEGATRON_NAMES = frozenset({"num_layers", "seq_length", "num_attention_heads"})


def format_of(document: Mapping[str, Any]) -> str:
    """The format's name. Doubt goes to the job file, whose errors name the nearest keys."""
    keys = {str(key) for key in document}
    sections = {key.partition(".")[0].lower() for key in keys}
    if sections & {"hardware", "parallel"} and "checkpointer" not in keys:
        return JOB
    if "actor_rollout_ref" in sections:
        return "verl"
    if "training" not in sections and _is_swift(document, keys):
        return "swift" if keys.isdisjoint(_SWIFT_MEGATRON.split()) else "swift-megatron"
    if str(document.get("_target_")).startswith(("megatron.bridge.", "megatron.hub.")):
        return "megatron-bridge"
    if {"hf_assets_path", "parallelism"} <= keys:
        return "torchtitan-json"
    for name, marks in _NESTED_MARKS.items():
        if any(key in section_of(document, section) for section, key in marks):
            return name
    if _is_megatron(document, keys):
        return "megatron"
    if "training" in sections and "model" in sections:
        return JOB
    if {"model", "cutoff_len"} <= keys:
        return "llama-factory-v1"
    if "model_type" in keys and keys & {"architectures", "hidden_size", "vocab_size"}:
        return MODEL_CONFIG  # its other keys could be anyone's
    for name, words in _MARKS.items():
        if not keys.isdisjoint(words.split()):
            return name
    if "train_batch_size" in keys:
        return "deepspeed"
    return JOB if sections & _JOB_SECTIONS else FRAGMENT


def section_of(document: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = document.get(name)
    return section if isinstance(section, Mapping) else {}


def _is_swift(document: Mapping[str, Any], keys: set[str]) -> bool:
    named = any(isinstance(document.get(key), str | list) for key in _SWIFT_MODELS)
    is_anothers = keys & {"model_name_or_path", "base_model", "cutoff_len"}
    is_marked = named and not keys.isdisjoint(_SWIFT_MARKS.split())
    return not is_anothers and (is_marked or keys >= {"stream", "max_new_tokens"})


def _is_megatron(document: Mapping[str, Any], keys: set[str]) -> bool:
    if "MODEL_ARGS" in keys or any(key.startswith("--") for key in keys):
        return True
    names = {key.replace("-", "_") for key in keys}
    return names >= _MEGATRON_NAMES or "num_layers" in section_of(document, "language_model")
