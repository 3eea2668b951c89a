"""Unsloth's calls in a script. It patches TRL's trainers, and changes their defaults.

From models/{loader,llama,vision,rl}.py of unsloth 2026.10, and vllm_utils.py of unsloth_zoo.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, Keys, Spelling, Unmodelled
from perfmodel.readers.frameworks import choices, python_arguments, trl_keys
from perfmodel.readers.frameworks.choices import METHOD, QUANTIZATION, TARGETS
from perfmodel.readers.frameworks.frozen import trains_weights
from perfmodel.readers.frameworks.python_arguments import RANK
from perfmodel.readers.frameworks.trl_keys import LOAD, MODULES
from perfmodel.readers.merge import (
    ACCUM,
    COMPLETION,
    GPUS,
    LOSS,
    MICRO,
    PRECISION,
    PROMPT,
    SEQ_LEN,
    whole_number,
)
from perfmodel.readers.model_choice import model_of
from perfmodel.readers.module_names import end_named
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

_SHARE, _SLEEP = "generation.memory_fraction", "generation.sleep"
_STANDBY, _CHECKPOINTING = "UNSLOTH_VLLM_STANDBY", "use_gradient_checkpointing"
_LENGTH, _TRL_LENGTH, _SHORTEST = 2048, 1024, 64
_SHORT_DATA = 512  # tokens of a set of instructions
_IMAGE_SIDE = 512  # where the model's config has none
_OF_TRL = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "optim": "adamw_8bit",
}
_ATTENTION, _MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
# In standby it sets vLLM's share itself, by the least GiB of the card.
_STANDBY_SHARES = {40: 0.925, 25: 0.9, 20: 0.825, 14: 0.8, 10: 0.775, 0: 0.75}
_STANDBY_MARGIN = 0.95
_UNMODELLED: Unmodelled = {
    "more": {"qat_scheme": "the weights are quantised again in each pass"},
    "less": {
        "load_in_fp8": "weights in fp8 are taken as 16-bit",
        "unsloth_tiled_mlp": "the MLP runs in tiles",
        "offload_embedding": "the embeddings stay on the host",
        "offload_layers": "some layers stay on the host",
        "float8_kv_cache": "vLLM's cache is in fp8",
        "text_only": "the tower is not loaded",
    },
}
_HARMLESS = """random_state fix_tokenizer use_exact_model_name disable_log_stats max_lora_rank
auto_model unsloth_force_compile fullgraph temporary_location embedding_learning_rate rope_scaling
device_map_planner_kwargs finetune_(vision|audio)_layers unsloth_num_chunks load_in_16bit
fast_inference gpu_memory_utilization unsloth_vllm_standby float32_mixed_precision"""


def _read(config: ConfigKeys) -> None:
    values, method = config.values, config.get("script.method")
    defaults: Keys = {}

    def fill(keys: Keys) -> None:
        for key in [key for key in keys if key not in values]:
            values[key] = defaults[config.spelling(key)] = keys[key]

    limits = ("max_prompt_length", "max_completion_length") * (method == "grpo")
    unknown = config.get("script.unknown")
    from_data = [key for key, _ in unknown if key in limits]
    values["script.unknown"] = [entry for entry in unknown if entry[0] not in limits]
    python_arguments.prepare(config)
    if method is None and "use_lora" in values:
        values["use_peft"] = values.pop("use_lora")
    fill({"model_length": _LENGTH, _CHECKPOINTING: "unsloth"})
    fill(_OF_TRL if method else {})
    _read_images(config)
    _read_weights(config, defaults)
    if method == "grpo":
        _read_generation(config, from_data)
    else:
        _read_length(config, method)
    _read_checkpointing(config)
    # It loads in 16 bits, and has a loss of its own whatever TRL's is.
    values.setdefault("dtype", "bfloat16")
    if config.flag("float32_mixed_precision") and not config.flag("use_peft"):
        values["dtype"] = "float32"
    if not config.flag("fp16"):
        values["bf16"] = True
    pairs = method not in (None, "sft", "grpo")
    config.given = {LOSS: None, **config.given}
    python_arguments.read_as_trl(config)
    config.draft.fields.pop(LOSS, None)
    config.draft.origins.pop(LOSS, None)
    config.assume(LOSS, "standard" if pairs else "chunked")
    config.defaults.pop("training.adapter_dtype", None)
    if method == "grpo":  # it makes the logits of part of a sample at a time
        config.assume("generation.logprob_batch", 1)
    config.unmodelled_by_effect(_UNMODELLED)
    listed = ", ".join(f"{key}: {str(value).lower()}" for key, value in defaults.items())
    config.draft.assumptions[:0] = [f"Unsloth's defaults: {listed}"] * bool(listed)


def _read_weights(config: ConfigKeys, defaults: Keys) -> None:
    values, name = config.values, config.word("model_name")
    is_full = config.flag("full_finetuning") and not config.flag("use_peft")
    wider = ("full_finetuning", "load_in_8bit", "load_in_16bit", "load_in_fp8")
    if any(map(config.on, wider)) or name.endswith("-bf16"):
        values["load_in_4bit"] = False
    elif "load_in_4bit" not in values:
        values["load_in_4bit"] = defaults["load_in_4bit"] = True
    if config.flag("load_in_4bit"):
        values.setdefault("bnb_4bit_use_double_quant", True)
        text = "the layers that Unsloth's dynamic 4-bit checkpoints keep in 16 bits"
        config.draft.unmodelled.append(text)
        config.draft.effects[text] = "more"
    elif name.startswith("unsloth/"):  # it turns to the 16-bit twin of its own checkpoints
        values["model_name"] = re.sub("(-unsloth)?-bnb-4bit$", "", str(values["model_name"]))
    if is_full:
        values["load_in_8bit"] = False
        return
    if not config.flag("use_peft"):
        config.unmodelled(
            "get_peft_model", "it is not called, so a checkpoint's adapters are taken"
        )
    values["use_peft"] = True
    if "lora_r" not in values:
        values["lora_r"] = defaults["r"] = 16
    values.setdefault("lora_dropout", 0.0)
    _read_targets(config)


def _read_targets(config: ConfigKeys) -> None:
    """It trains a copy of an embedding or a head that is named as a target."""
    values, named = config.values, config.get(MODULES)
    attention, mlp, language = (
        config.flag(f"finetune_{part}") is not False
        for part in ("attention_modules", "mlp_modules", "language_layers")
    )
    if isinstance(named, list):
        ends = [name for name in named if end_named(str(name))]
        values[MODULES] = [name for name in named if name not in ends]
        values["lora_modules_to_save"] = [*ends, *config.words("lora_modules_to_save")]
    elif named is None:
        values[MODULES] = "all-linear" if attention == mlp else _MLP if mlp else _ATTENTION
    if not language and named != "all-linear":
        config.unmodelled("finetune_language_layers", "they are taken as adapted", memory="less")


def _read_length(config: ConfigKeys, method: str | None) -> None:
    """The model's length is the limit. SFT takes TRL's default for no choice of the user's."""
    keys = ("max_seq_length", "max_length", "model_length")
    lengths = {key: length for key in keys if (length := config.number(key))}
    if method in (None, "sft") and lengths.get("max_length") == _TRL_LENGTH:
        del lengths["max_length"]
    elif method not in (None, "sft") and "max_length" not in lengths:
        lengths["max_length"] = _TRL_LENGTH
    key = min(lengths, key=lengths.__getitem__, default="model_length")
    for other in keys:
        config.values.pop(other, None)
    config.values[config.spelling(key)] = length = lengths.get(key, _LENGTH)
    if length == lengths.get("model_length") and length > _SHORT_DATA and not config.on("packing"):
        config.ask(
            "max_seq_length is the model's ceiling, which the data may be far below. "
            f"Give the longest sample with --set {SEQ_LEN}=N.",
            {SEQ_LEN: _SHORT_DATA},
        )


def _read_images(config: ConfigKeys) -> None:
    """The collator narrows an image to a width, which is taken for its height too."""
    size = config.get("resize")
    sides = size if isinstance(size, list) else [_IMAGE_SIDE if size == "min" else size] * 2
    if len(sides) == 2 and all(isinstance(side, int) and side > 0 for side in sides):
        config.values["max_pixels"], config.written["max_pixels"] = sides[0] * sides[1], "resize"
    if config.on("images") and config.flag("finetune_vision_layers") is False:
        config.values["freeze_vision_tower"] = config.get(MODULES) != "all-linear"


def _read_checkpointing(config: ConfigKeys) -> None:
    config.values["gradient_checkpointing"] = config.on(_CHECKPOINTING)
    config.written["gradient_checkpointing"] = _CHECKPOINTING
    if config.word(_CHECKPOINTING) == "true":
        config.unmodelled(_CHECKPOINTING, "the checkpoints stay on the GPU", memory="more")


def _read_generation(config: ConfigKeys, from_data: list[str]) -> None:
    """`from_data` are the limits that the script works out as it runs."""
    values, length = config.values, config.number("model_length") or _LENGTH
    if config.flag("fast_inference"):
        values |= {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_max_model_length": length,
            "vllm_gpu_memory_utilization": config.real("gpu_memory_utilization") or 0.5,
            "vllm_enable_sleep_mode": config.on(f"env.{_STANDBY}"),
        }
        config.written["vllm_gpu_memory_utilization"] = "gpu_memory_utilization"
        config.written["vllm_enable_sleep_mode"] = _STANDBY
    values.setdefault("vllm_mode", "colocate")
    values.setdefault("beta", 0.0 if config.word("loss_type") in ("", "dapo", "dr_grpo") else 0.001)
    if "max_completion_length" in from_data:
        prompt = config.number("max_prompt_length") or max(length // 4, 1)
        prompt = whole_number(config.given, PROMPT) or prompt
        values |= {"max_prompt_length": prompt, "max_completion_length": max(length - prompt, 1)}
        if COMPLETION not in config.given:
            config.draft.assumptions.append(
                f"only the run knows {' and '.join(from_data)}: a prompt of {prompt:,} tokens and "
                f"its completion are taken to fill max_seq_length ({PROMPT}, {COMPLETION})"
            )
    elif from_data:
        room = length - (config.number("max_completion_length") or 0)
        values["max_prompt_length"] = max(room, _SHORTEST)
        config.draft.assumptions.append(
            f"only the run knows max_prompt_length: it is taken to fill max_seq_length ({PROMPT})"
        )


def _finish(config: ConfigKeys, draft: Draft) -> None:
    fields, model, gpu = draft.fields, model_of(draft), choices.gpu_in(draft)
    if gpu and not gpu.bf16 and PRECISION not in config.given:
        fields[PRECISION] = "fp16"
        if trains_weights(draft) and LOAD not in config.given:  # fp16 weights cannot learn alone
            fields[LOAD] = "fp32"
    python_arguments.finish(config, draft)
    if "vllm_enable_sleep_mode" in config.values and _SLEEP not in config.given:
        if model and model.vision and config.flag("images"):  # it turns standby off
            fields[_SLEEP] = False
        elif gpu and fields.get(_SLEEP) and _SHARE not in config.given:
            share = next(item for gib, item in _STANDBY_SHARES.items() if gpu.memory_gib >= gib)
            fields[_SHARE] = round(share * _STANDBY_MARGIN, 2)
            draft.assumptions.append(f"in standby, Unsloth gives vLLM {fields[_SHARE]} of this GPU")
    if fields.get("training.objective") == "grpo":
        _fill_a_group(config, draft)


def _fill_a_group(config: ConfigKeys, draft: Draft) -> None:
    """Where a step doesn't hold whole groups, it makes the batch one group."""
    micro, accum, gpus, group = (
        whole_number(draft.fields, name) or 1
        for name in (MICRO, ACCUM, GPUS, "generation.samples_per_prompt")
    )
    is_stated = config.key("generation_batch_size", "steps_per_generation")
    if micro * accum * gpus % group and not is_stated:
        draft.fields[MICRO] = group
        draft.assumptions.append(f"Unsloth raises the batch to num_generations, {group}")


def _method_keys(job: Job, _: Draft) -> Keys:
    kind = job.training.quantization
    return {
        "full_finetuning": job.training.method == "full",
        "load_in_4bit": kind == "nf4",
        "load_in_8bit": kind == "int8",
    }


def _refusals(job: Job, draft: Draft) -> Iterator[str]:
    yield from trl_keys.refusals(job, draft)
    generation, share = job.generation, draft.fields.get(_SHARE)
    if generation and generation.engine == "vllm":
        if job.training.method == "full":
            yield "fast_inference with full_finetuning"
        if generation.sleep and generation.memory_fraction != share:
            yield "a share for vLLM in standby, where Unsloth sets its own"
        if generation.sleep and job.training.images:
            yield "standby for a vision model"


def _length_keys(job: Job, draft: Draft) -> Keys:
    return {
        choices.key_in_file(draft, SEQ_LEN, "max_seq_length", "max_length"): job.training.seq_len
    }


def _launch_note(job: Job, after: Job) -> str | None:
    if job.training.method == "full" != after.training.method:
        return "Call get_peft_model after from_pretrained."
    if job.generation and after.generation and after.generation.sleep > job.generation.sleep:
        return f"Set {_STANDBY} in the environment before unsloth is imported."
    return None


# It chooses the kernels, the loss and the checkpointing, and shards nothing.
_AS_IN_TRL = (MICRO, ACCUM, "training.eval_batch", choices.OPTIMIZER, RANK, TARGETS)
_SPELLINGS: dict[str, Spelling] = {
    **{name: python_arguments.SPELLINGS[name] for name in _AS_IN_TRL},
    SEQ_LEN: _length_keys,
    "training.recompute": lambda job, _: {
        _CHECKPOINTING: job.training.recompute != "none" and "unsloth"
    },
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    _SHARE: lambda job, _: (
        {"gpu_memory_utilization": job.generation.memory_fraction} if job.generation else {}
    ),
    _SLEEP: lambda job, _: {_STANDBY: int(job.generation.sleep)} if job.generation else {},
}
FORMAT = replace(
    python_arguments.FORMAT,
    title="Unsloth",
    framework="unsloth",
    read=_read,
    finish=_finish,
    harmless=f"{python_arguments.FORMAT.harmless} {_HARMLESS}",
    spellings=_SPELLINGS,
    refusals=_refusals,
    launch_note=_launch_note,
)
