"""Optimizers, kernels and quantised formats, by the names that the frameworks share."""

import re

from perfmodel.readers.config_keys import ConfigKeys, Keys
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.gpu import Gpu
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.job import Job
from perfmodel.spec.model import Model
from perfmodel.spec.spellings import target_roles

OPTIMIZER, METHOD, TARGETS = "training.optimizer", "training.method", "training.lora_targets"
QUANTIZATION, QUANTISED_EXPERTS = "training.quantization", "training.quantize_experts"
GROUPED, MIXER_KERNELS = "training.grouped_experts", "training.mixer_kernels"

# Jobs that bound the memory of a setting which isn't modelled.
LESS_STATE: Keys = {OPTIMIZER: "sgd"}
FEWER_TRAINED: Keys = {METHOD: "lora"}

_ADAMW = re.compile(
    r"(paged|ao)?(fused|cpu|deepspeedcpu)?adamw?(torch|bnb|hf|apex)?(fused|4bit|8bit|32bit)?"
)
_OTHER_OPTIMIZERS = {"adafactor": "adafactor", "sgd": "sgd", "muon": "muon", "distmuon": "muon"}
_QUANTISED_NAMES = (
    (r"gptq.*(int8|8-?bit)", "gptq8"),
    (r"nvfp4", "nvfp4"),
    (r"gptq|awq|w4a16", "gptq4"),
    (r"bnb-4bit|nf4", "nf4"),
    (r"bnb-8bit", "int8"),
)


def read_optimizer(config: ConfigKeys, *keys: str) -> str:
    """Read a name like `paged_adamw_8bit` or `torch.optim.AdamW`. Returns it in plain letters."""
    key = config.key(*keys)
    if key is None:
        return ""
    name = re.sub(r"[^a-z0-9]", "", config.word(key).rpartition(".")[2])
    small = "8bit" in name or "fp8" in name
    optimizer = "paged-" * name.startswith("paged") + "adamw" + "-8bit" * small
    if "4bit" in name:
        optimizer = "adamw-4bit"
    if name in _OTHER_OPTIMIZERS:
        optimizer = _OTHER_OPTIMIZERS[name]
    elif not _ADAMW.fullmatch(name):
        config.unmodelled(key, f"this optimizer is taken as {optimizer}", LESS_STATE)
    config.put(OPTIMIZER, optimizer, key)
    if "fused" in name:
        config.put("training.optimizer_impl", "fused", key)
    return name


def read_attention(config: ConfigKeys, *keys: str) -> bool:
    """Read transformers' `attn_implementation`. Returns whether there was one."""
    key = config.key(*keys)
    if key is None:
        return False
    name = config.word(key)
    kind = "sdpa"
    if name in ("eager", "disabled"):
        kind = "eager"
    elif "flash" in name or name in ("fa2", "fa3", "true"):
        kind = "flash"
    elif name not in ("sdpa", "auto", "xformers", "false"):
        config.unmodelled(key, "this attention kernel is taken as sdpa")
    config.put("training.attention", kind, key)
    if kind == "flash" and name[-1] in "34":
        config.put("training.flash_version", int(name[-1]), key)
    return True


def read_experts(config: ConfigKeys, key: str) -> None:
    """Read transformers' `experts_implementation`."""
    if name := config.word(key):
        config.put(GROUPED, name != "eager", key)
    if name not in ("", "auto", "grouped_mm", "eager"):
        config.unmodelled(key, "this kernel for the experts is taken as grouped_mm")


def gpu_in(draft: Draft) -> Gpu | None:
    """One that is not known is left for `resolve` to refuse."""
    try:
        return find_gpu(str(draft.fields.get("hardware.gpu", "")))[0]
    except InvalidJob:
        return None


def is_before_hopper(draft: Draft) -> bool:
    """torchtitan and torchtune loop over the experts below compute capability 9.0."""
    gpu = gpu_in(draft)
    return bool(gpu and gpu.vendor == "nvidia" and gpu.architecture not in ("hopper", "blackwell"))


def quantization_in(name: object) -> str | None:
    """How a checkpoint is quantised, where its name says."""
    last = str(name).lower().rstrip("/").rpartition("/")[2]
    return next((kind for mark, kind in _QUANTISED_NAMES if re.search(mark, last)), None)


def put_adapters(config: ConfigKeys, quantization: str | None, *keys: str) -> None:
    config.put(METHOD, "qlora" if quantization else "lora", *keys)
    config.put(QUANTIZATION, quantization, *keys)


def settle_quantization(config: ConfigKeys, draft: Draft, model: Model, *stacking: str) -> None:
    """`stacking` are keys that only work on experts which are bare parameters.

    bitsandbytes replaces linear modules, so it leaves such experts in 16 bits.
    """
    kind = config.draft.fields.get(QUANTIZATION)
    if kind != draft.fields.get(QUANTIZATION):
        return
    if kind == "nvfp4" and not model.experts:  # such a checkpoint has all its layers in 4 bits
        draft.fields[QUANTIZATION] = "gptq4"
    if kind in ("nf4", "int8") and model.experts:
        for key in filter(config.on, stacking):
            config.settle(draft, QUANTISED_EXPERTS, False, key)


def roles_of(job: Job) -> tuple[str, ...]:
    return target_roles(job.training.lora_targets or ())


def key_in_file(draft: Draft, name: str, *keys: str) -> str:
    """Of a key's spellings, the one that the user's file has for this field, or else the first."""
    origin = draft.origins.get(name)
    return origin.key if origin and origin.key in keys else keys[0]


def dropout_keys(job: Job, key: str) -> Keys:
    """For a format whose adapters get dropout unless told otherwise, which costs memory."""
    return {} if job.training.method == "full" else {key: job.training.lora_dropout}
