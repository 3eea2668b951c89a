"""The arguments of a Python script's calls. TRL's reader takes them, once each has a value."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, Keys, Spelling, beside
from perfmodel.readers.frameworks import choices, trl, trl_keys
from perfmodel.readers.frameworks.choices import METHOD, QUANTIZATION, TARGETS
from perfmodel.readers.frameworks.grpo_config import REWARD_MODEL
from perfmodel.readers.frameworks.trl_keys import LOAD, MODULES, PARAMETERS
from perfmodel.readers.frameworks.trl_methods import ONLINE
from perfmodel.readers.merge import (
    ACCUM,
    COMPLETION,
    ENGINE,
    GPUS,
    MICRO,
    NODES,
    PP,
    PRECISION,
    RECOMPUTE,
    SEQ_LEN,
    whole_number,
)
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import GPUS_PER_NODE

RANK, OBJECTIVE = "training.lora_rank", "training.objective"
_BATCH, _REST = "per_device_train_batch_size", "**"
_IS_TRL, _HAS_OPTIMIZER = "script.method", "script.has_optimizer"
# Without these there is no answer. Any other unknown value counts as not modelled.
_NEEDED = {
    "model_name": "model.name",
    _BATCH: MICRO,
    "gradient_accumulation_steps": ACCUM,
    "gradient_checkpointing": RECOMPUTE,
    "max_completion_length": COMPLETION,
    "num_generations": "generation.samples_per_prompt",
    "lora_r": RANK,
    "optim": choices.OPTIMIZER,
    "dtype": LOAD,
    **dict.fromkeys(("bf16", "fp16"), PRECISION),
    **dict.fromkeys(("use_peft", "load_in_4bit", "load_in_8bit", "full_finetuning"), METHOD),
    **dict.fromkeys((*trl_keys.LENGTHS, "model_length"), SEQ_LEN),
}
# TRL's keys that have another name in a script.
_OWN_NAMES = {
    "model_name": "the model",
    "model_length": "max_seq_length",
    "model_max_length": "max_length",
    "use_peft": "peft_config",
    "lora_r": "r",
    MODULES: "target_modules",
    PARAMETERS: "target_parameters",
    "lora_modules_to_save": "modules_to_save",
}
HARMLESS = r"""token use_auth_token revision local_files_only force_download use_safetensors
subfolder device_map num_labels id2label label2id problem_type ignore_mismatched_sizes pad_token_id
bias init_lora_weights loftq_config inference_mode fan_in_fan_out ensure_weight_tying env
vllm_sampling_params rollout_func"""


def as_read(arguments: Keys, script: Mapping[str, object]) -> Keys:
    """Arguments as a suggestion names them, by the keys under which a script's are read."""
    names = {own: key for key, own in _OWN_NAMES.items() if not key.startswith("model_")}
    keys = {names.get(name, name): value for name, value in arguments.items()}
    if "peft_config" in arguments:
        keys["use_peft"] = bool(arguments["peft_config"])
        if keys["use_peft"] and "lora_dropout" not in script:
            keys.setdefault("lora_dropout", 0.0)  # PEFT's default, which is not TRL's
    if "max_seq_length" in keys and "model_length" in script:
        keys["model_length"] = keys["max_seq_length"]
    if "quantization_config" in keys:
        options = re.findall(r"(\w+)=['\"]?([\w.]+)", str(keys.pop("quantization_config")))
        keys |= {key: None for key in ("load_in_4bit", "load_in_8bit") if key in script}
        keys |= dict(options)
    return keys


def prepare(config: ConfigKeys) -> None:
    """Ask for what only the run knows, and leave keys that TRL's reader cannot mistake."""
    values = config.values
    config.written |= _OWN_NAMES
    _settle_unknown(config)
    config.draft.assumptions += config.get("script.assumed")
    config.draft.unmodelled += config.get("script.unmodelled")
    if others := config.get("script.others"):
        config.draft.unmodelled.append(text := f"{others}: only the last trainer is read")
        config.draft.effects[text] = "more"
    method = config.get(_IS_TRL)
    values["launcher.command"] = (method or "sft") + " vlm" * config.on("images")
    config.given = {OBJECTIVE: None, **config.given}  # the trainer's class has said it
    if method:
        values.setdefault("use_peft", False)
    else:
        values["use_lora"] = values.pop("use_peft", False)
    if method not in (None, "sft", "grpo", "rloo"):
        values.setdefault("beta", 0.1)  # marks a loss over pairs
    if method == "grpo":
        values.setdefault("use_vllm", False)
    if config.flag("script.classifies") and method is None:
        config.put(OBJECTIVE, "classification", "model_name")
    config.skip("script", "launcher", "upcast")


def _settle_unknown(config: ConfigKeys) -> None:
    unknown = dict(config.get("script.unknown"))
    if _REST in unknown and _BATCH not in config.values:
        unknown.setdefault(_BATCH, unknown[_REST])
    given = config.given
    if "model_name_or_path" in config.values or any(name.startswith("model.") for name in given):
        unknown.pop("model_name", None)
    missing: dict[str, str] = {}
    for key, origin in unknown.items():
        name = _NEEDED.get(key)
        if key in config.values or (not name and config.is_harmless(key)):
            continue  # a config that is given after the script has it
        if key == MODULES:  # usually found by a walk over the model's linear layers
            config.values[key] = "all-linear"
            config.unmodelled(key, f"a guess, as only the run knows {origin}", memory="less")
        elif name is None:
            setting = "more arguments" if key == _REST else config.spelling(key)
            config.draft.unmodelled.append(f"{setting} (from {origin}, which only the run knows)")
        elif name == METHOD and name in given:
            on = {"use_peft": ("lora", "qlora"), "load_in_4bit": ("qlora",)}.get(key, ())
            config.values[key] = str(given[METHOD]).lower() in on
        elif name not in given:
            missing.setdefault(name, f"{config.spelling(key)} comes from {origin}")
    if missing:
        raise _asking_for(config, missing)


def _asking_for(config: ConfigKeys, missing: Mapping[str, str]) -> InvalidJob:
    flags = ("--model NAME" if name == "model.name" else f"--set {name}=VALUE" for name in missing)
    return InvalidJob(
        f"{config.sources[0].name}: only the run knows what the job needs: "
        f"{'; '.join(missing.values())}. Give {' '.join(flags)}, or let "
        "`perfmodel run -- python SCRIPT` read the job as it starts.",
        next(iter(missing)),
    )


def _read(config: ConfigKeys) -> None:
    prepare(config)
    on_loading = config.flag("load_in_4bit") or config.flag("load_in_8bit")
    quantised = on_loading or choices.quantization_in(config.get("model_name"))
    if config.flag("upcast") and quantised:
        config.put("training.upcast_frozen", True, "upcast")
    elif config.flag("upcast"):  # with nothing quantised, it widens every weight
        config.values["dtype"] = "float32"
    elif quantised and not config.get(_IS_TRL):  # some releases of TRL call it themselves
        config.assume("training.upcast_frozen", False)
    if quantised and not config.flag("upcast"):
        in_fp16 = config.word("bnb_4bit_compute_dtype") == "float16" and not config.flag("bf16")
        config.values.setdefault("dtype", "float16" if in_fp16 else "bfloat16")
    read_as_trl(config)
    if config.get(_IS_TRL) and config.flag("script.is_loaded") and not config.key("dtype"):
        config.ask(
            "from_pretrained has no dtype: transformers 4 loads fp32, and 5 the checkpoint's own "
            "type. Write it out.",
            {LOAD: "bf16"},
        )


def read_as_trl(config: ConfigKeys) -> None:
    trl.FORMAT.read(config)
    is_full = config.draft.fields.get(METHOD, "full") == "full"
    if is_full and config.flag("script.freezes"):
        config.unmodelled("requires_grad", "the script freezes weights", choices.FEWER_TRAINED)
    if config.get(_IS_TRL) in ONLINE and config.flag("script.has_reward_model"):
        config.unmodelled("reward_funcs", REWARD_MODEL, memory="more")
    if not is_full and config.flag("script.has_reference"):
        config.unmodelled("ref_model", "a second model is held beside the adapters", memory="more")


def finish(config: ConfigKeys, draft: Draft) -> None:
    kind, fields = draft.formats[0], draft.fields
    _settle_device_map(config, draft)
    assert trl.FORMAT.finish
    trl.FORMAT.finish(config, draft)
    draft.formats[0] = kind
    config.remember(draft, f"{_IS_TRL} {_HAS_OPTIMIZER}")
    gpu = choices.gpu_in(draft)
    follows_card = config.flag("script.asks_for_bf16") and PRECISION not in config.given
    if follows_card and gpu and not gpu.bf16 and fields.get(PRECISION) == "bf16":
        fields[PRECISION] = "fp16"
        if "fp16" not in config.values and config.format.framework != "unsloth":
            text = "The script asks for bf16, which this GPU lacks, and may then use fp32."
            config.ask(text, {PRECISION: "fp32", LOAD: "fp32"})


def _settle_device_map(config: ConfigKeys, draft: Draft) -> None:
    """One process spreads the layers over its GPUs, and they take turns."""
    fields, spread = draft.fields, config.word("device_map")
    gpus = whole_number(fields, GPUS) or 1
    if gpus == 1 or not spread.startswith(("auto", "balanced", "sequential", "unsloth")):
        return
    is_laid_out = any(name.startswith("parallel.") for name in fields)
    is_one_node = gpus <= GPUS_PER_NODE and (whole_number(fields, NODES) or 1) == 1
    is_plain = config.format.framework != "unsloth" and fields.get(OBJECTIVE) != "grpo"
    if spread in ("auto", "balanced") and is_plain and is_one_node and not is_laid_out:
        fields |= {PP: gpus, "parallel.schedule": "sequential", ENGINE: "ddp"}
        draft.assumptions.append(f"device_map: one process has {gpus} GPUs, which take turns")
    else:
        config.unmodelled("device_map", "one copy is spread over the GPUs", memory="less")


def _method_keys(job: Job, _: Draft) -> Keys:
    """The objects to pass. None takes one away."""
    training = job.training
    bits = {"nf4": 4, "int8": 8}.get(training.quantization or "")
    half = "float16" if "fp16" in training.precision else "bfloat16"
    options = [f"load_in_{bits}bit=True"]
    if bits == 4:
        options += ["bnb_4bit_quant_type='nf4'", f"bnb_4bit_compute_dtype='{half}'"]
        options += ["bnb_4bit_use_double_quant=True"] * bool(training.double_quantization)
        if job.parallel.zero > 1:  # as floats, like the other weights
            storage = "float32" if training.load_dtype == "fp32" else half
            options.append(f"bnb_4bit_quant_storage='{storage}'")
    return {
        "peft_config": None if training.method == "full" else "LoraConfig(...)",
        "quantization_config": f"BitsAndBytesConfig({', '.join(options)})" if bits else None,
    } | ({"lora_dropout": training.lora_dropout} if training.lora_dropout else {})


def _target_keys(job: Job, draft: Draft) -> Keys:
    spelling = trl_keys.SPELLINGS[TARGETS]
    assert callable(spelling)
    return {_OWN_NAMES[key]: value for key, value in spelling(job, draft).items()}


def _refusals(job: Job, draft: Draft) -> Iterator[str]:
    yield from trl_keys.refusals(job, draft)
    if "activations" in job.training.offload and not draft.written.get(_IS_TRL):
        yield "activation_offloading, which is TRL's own key"
    if job.parallel.pp > 1 and (job.parallel.engine != "ddp" or job.parallel.dp > 1):
        yield "sharding or more processes beside device_map"
    if job.training.optimizer != draft.fields.get(choices.OPTIMIZER):
        yield from beside("another optim", draft, _HAS_OPTIMIZER)


def _launch_note(job: Job, after: Job) -> str | None:
    was, now = job.training, after.training
    notes = {
        "Give the LoraConfig to get_peft_model.": was.method == "full" != now.method,
        "quantization_config goes to from_pretrained.": was.quantization != now.quantization,
        "attn_implementation goes to from_pretrained.": was.attention != now.attention,
    }
    return " ".join(note for note, applies in notes.items() if applies) or None


SPELLINGS: dict[str, Spelling] = {
    **trl_keys.SPELLINGS,
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    RANK: "r",
    TARGETS: _target_keys,
}
FORMAT = replace(
    trl.FORMAT,
    title="a Python script",
    read=_read,
    finish=finish,
    harmless=f"{trl.FORMAT.harmless} {HARMLESS}",
    spellings=SPELLINGS,
    refusals=_refusals,
    launch_note=_launch_note,
)
