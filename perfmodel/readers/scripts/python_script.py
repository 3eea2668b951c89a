"""The job of a Python script or a notebook: its trainer's calls, as the keys of a TRL config."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perfmodel.readers.scripts.python_flow import Flow, PastLimit
from perfmodel.readers.scripts.python_library import ASKS_FOR_BF16
from perfmodel.readers.scripts.python_model import ModelCalls, keys_of_each
from perfmodel.readers.scripts.python_text import Cell, cells_in
from perfmodel.readers.scripts.python_values import (
    REST,
    Call,
    Class,
    Function,
    Scope,
    Symbol,
    Unknown,
    options_of,
    origin_of,
    size_of,
)
from perfmodel.readers.source import Source
from perfmodel.spec.errors import InvalidJob, NotModelled

_GIVE_IT = "and give perfmodel that file"
_JOB_FILE = "Write the job as a job file, starting with `model: NAME`"
# Frameworks whose configs are Python, by the modules that those import.
_OTHER_KINDS = {
    r"torchtitan\w*": (
        "torchtitan",
        f"Save it with --debug.save_config_file FILE.json, {_GIVE_IT}",
    ),
    r"megatron\.bridge": (
        "Megatron-Bridge",
        f"Save it with logger.save_config_filepath=FILE.yaml, or take a checkpoint's "
        f"run_config.yaml, {_GIVE_IT}",
    ),
    r"megatron\.training": ("Megatron-LM", "Give its launch script, or the start of its log"),
    "olmo_core": ("OLMo-core", f"Its --dry-run prints the settings. {_JOB_FILE}"),
    "nemo|nemo_run": ("NeMo", f"NeMo-Run's --dryrun prints the settings. {_JOB_FILE}"),
    "mmengine|xtuner": ("XTuner or MMEngine", _JOB_FILE),
    "swift": ("ms-swift", "Give the args.json that it saves in its output folder"),
}
_METHOD = re.compile("SFT|DPO|ORPO|CPO|KTO|Reward|GRPO|RLOO")
_NOT_MODELLED = re.compile("PPO|OnlineDPO|NashMD|XPO|GKD|GOLD|Distill|SentenceTransformer")
_ARGUMENTS = re.compile(rf"\w*TrainingArguments|({_METHOD.pattern}|{_NOT_MODELLED.pattern})Config")
_OTHER_TRAINERS = re.compile("lightning|composer|^ray|tokenizers")
_KNOWN_TRAINERS = ("transformers.", "trl.", "unsloth.")
_OPTIMIZERS = ("torch.optim.", "bitsandbytes.", "transformers.")
_TOKENISING = re.compile("__call__|tokenizer|processor|encode|apply_chat_template")
_FOR_IMAGES = re.compile("Vision|ImageText|VL|Llava|Mllama|PaliGemma")
_MEMBER = re.compile(r".*\b(?:torch|[A-Z]\w+(?:Strategy|Names|Type|Option))\.(\w+)")
_NO_SETTINGS = """model args train_dataset eval_dataset tokenizer processing_class data_collator
callbacks formatting_func compute_metrics preprocess_logits_for_metrics peft_config ref_model
reward_funcs reward_processing_classes quantization_config model_init optimizers"""
# A script's own fields for its model count only through the calls that it gives them to.
_OF_MODEL = re.compile(r"bits|model_(?!init)\w+|\w*(lora|peft|load_in|dtype|target_modules)\w*")
_MOST_LISTED = 8


def python_source(path: Path, name: str) -> Source:
    """What the keys cannot say is under `script`, for `frameworks/python_arguments.py`."""
    cells = cells_in(path, name)
    flow = Flow()
    try:
        flow.follow(cells)
        seen = 0
        for function in flow.uncalled():  # as under a decorator that calls it
            if _trainers(flow.calls[seen:]):
                break
            seen, flow.library.parses_arguments = len(flow.calls), True
            flow.enter(function, [], {})
    except PastLimit as error:
        raise InvalidJob(f"{name}: {error}. {_JOB_FILE}.") from None
    trainers = _trainers(flow.calls) or _bare_arguments(flow.calls)
    if not trainers:
        raise _no_job(cells, name)
    trainer = trainers[-1]
    configs = [each for each in options_of(_arguments_of(trainer)) if isinstance(each, Call)]
    names = " ".join(each.name for each in (trainer, *configs))
    if found := _NOT_MODELLED.search(names):
        raise NotModelled(f"{name}: {trainer.place}: {found[0]} training is not modelled.")
    method = found[0].lower() if (found := _METHOD.search(names)) else None

    model = ModelCalls(flow.calls, trainer)
    keys = keys_of_each(_arguments_of(trainer), _settings, {REST: _arguments_of(trainer)})
    keys |= _settings(trainer)
    keys |= model.keys(keys)
    if optimizer := _own_optimizer(trainer):
        keys["optim"] = "adamw_torch" if optimizer.name == "AdamW" else optimizer.name
    if method is None and not model.is_unsloth:
        keys |= _data_length(flow)
    keys |= _image_keys(flow.calls, trainer, model)
    keys |= {f"env.{key}": value for key, value in flow.library.environment.items()}
    unknown: list[list[str]] = []
    data = _plain(keys, "", unknown)
    data["script"] = {
        "method": method,
        "unknown": unknown,
        "assumed": _assumed(flow),
        "unmodelled": _doubts(cells, trainer, model),
        "others": ", ".join(f"{each.name} ({each.place})" for each in trainers[-_MOST_LISTED:-1]),
        "has_optimizer": bool(optimizer),
        "asks_for_bf16": any(call.name in ASKS_FOR_BF16 for call in flow.calls),
        **model.facts(),
    }
    return Source(name, "unsloth" if model.is_unsloth else "python", data, path)


def _trainers(calls: Sequence[Call]) -> list[Call]:
    """Those that are told to train, if any is."""
    made = [
        call
        for call in calls
        if re.fullmatch(r"(?!Patch)(\w*Trainer)", call.name)
        and not _OTHER_TRAINERS.search(call.path)
        and (call.path.startswith(_KNOWN_TRAINERS) or {"args", "train_dataset"} & {*call.keywords})
    ]
    trained = {
        id(each) for call in calls if call.name == "train" for each in options_of(call.owner)
    }
    return [call for call in made if id(call) in trained] or made


def _bare_arguments(calls: Sequence[Call]) -> list[Call]:
    """A stand-in for a trainer that the script leaves to other code."""
    configs = [call for call in calls if _ARGUMENTS.fullmatch(call.name)]
    return [Call("transformers.Trainer", call.place, [], {"args": call}) for call in configs[-1:]]


def _arguments_of(trainer: Call) -> Any:
    positional = [each for each in trainer.arguments[1:] if isinstance(each, Call)]
    found = (each for each in positional if _ARGUMENTS.fullmatch(each.name))
    given = trainer.attributes.get("args") or next(found, None)
    if given is None and trainer.arguments[1:]:
        return Unknown(f"the trainer's arguments ({trainer.place})")
    if given is None:
        return Call("TrainingArguments", trainer.place, [], {})
    return given


def _own_optimizer(trainer: Call) -> Call | None:
    """The one that the script makes from a library's class, in place of `optim`. A job's SGD has
    no momentum."""
    given = trainer.keywords.get("optimizers")
    first = given[0] if isinstance(given, list) and given else None
    is_known = isinstance(first, Call) and first.path.startswith(_OPTIMIZERS)
    return first if first and is_known and "momentum" not in first.keywords else None


def _settings(call: Call) -> Scope:
    if not (call.name.endswith("Trainer") or _ARGUMENTS.fullmatch(call.name)):
        return {REST: call}
    members = call.own_class.members if call.own_class else {}
    own = (
        key
        for key in members
        if "Trainer" in call.name or isinstance(members[key], Function) or _OF_MODEL.fullmatch(key)
    )
    left_out = {*_NO_SETTINGS.split(), *own}
    return {key: value for key, value in call.attributes.items() if key not in left_out}


def _no_job(cells: Sequence[Cell], name: str) -> InvalidJob:
    modules = [
        f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".")
        for cell in cells
        for node in ast.walk(ast.Module(cell.body or [], []))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    for pattern, (framework, fix) in _OTHER_KINDS.items():
        if any(re.match(rf"({pattern})\b", module) for module in modules):
            return InvalidJob(f"{name}: this is Python for {framework}, which is never run. {fix}.")
    return InvalidJob(
        f"{name}: no trainer of transformers, TRL or Unsloth was found in it, and a script is "
        "never run. Measure a loop of your own with `perfmodel run -- python SCRIPT`, call "
        "perfmodel.check from it, or write its settings as a job file."
    )


def _data_length(flow: Flow) -> Scope:
    """The Trainer has no length of its own: the script cuts the data."""
    for key, calls in (("max_length", _TOKENISING), ("model_max_length", "from_pretrained")):
        lengths = [
            call.keywords[key]
            for call in flow.calls
            if re.fullmatch(calls, call.name) and call.keywords.get(key) is not None
        ]
        if lengths:
            unknown = [length for length in lengths if not isinstance(length, int)]
            return {"model_max_length": unknown[0] if unknown else max(lengths)}
    return {"block_size": flow.module.get("block_size")}


def _image_keys(calls: Sequence[Call], trainer: Call, model: ModelCalls) -> Scope:
    """A model with a tower may train on text alone: a collator or a processor shows images."""
    keys: Scope = {}
    collator = trainer.keywords.get("data_collator")
    if isinstance(collator, Call) and collator.name == "UnslothVisionDataCollator":
        keys["resize"] = collator.keywords.get("resize", "min")
    processors = [call for call in calls if "Processor.from_pretrained" in call.path]
    for call in processors:
        keys["max_pixels"] = call.keywords.get("max_pixels", keys.get("max_pixels"))
    is_fed = collator or processors or "GRPO" in trainer.name or not model.is_unsloth
    if "resize" in keys or (processors and collator) or (is_fed and _FOR_IMAGES.search(model.kind)):
        keys["images"] = True
    return keys


def _plain(keys: Scope, at: str, unknown: list[list[str]], depth: int = 3) -> dict[str, Any]:
    """The known values by dotted key. The others go to `unknown`, each with its origin."""
    data: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, dict) and depth and (not at or size_of(list(value))):
            data |= _plain(value, f"{at}{key}.", unknown, depth - 1)
            continue
        items = [_named(each) for each in value] if isinstance(value, list) else _named(value)
        if size_of(items) is None or isinstance(items, dict):
            unknown.append([f"{at}{key}", origin_of(value)])
        else:
            data[f"{at}{key}"] = items
    return data


def _named(value: Any) -> Any:
    """A dtype, or a member of an enumeration, by its name. Both 16-bit types take the same room."""
    options = [
        found[1].lower()
        if isinstance(each, Symbol) and (found := _MEMBER.fullmatch(each.path))
        else each
        for each in options_of(value)
    ]
    if len(options) > 1:
        return "bfloat16" if all(each in ("bfloat16", "float16") for each in options) else value
    return options[0]


def _assumed(flow: Flow) -> list[str]:
    names = [name for name in sorted(flow.library.variables) if name.isidentifier()]
    lines = ["the script is read as if launched with no arguments"] * flow.library.parses_arguments
    return lines + [f"As in this environment: {', '.join(names[:_MOST_LISTED])}"] * bool(names)


def _doubts(cells: Sequence[Cell], trainer: Call, model: ModelCalls) -> list[str]:
    doubts = [f"{cell.place}which is not valid Python" for cell in cells if cell.body is None]
    own = trainer.own_class or Class("", {})
    if changed := sorted(
        own.members.keys() & {"compute_loss", "training_step", "create_optimizer"}
    ):
        doubts.append(f"the trainer's own {', '.join(changed)} (taken as {trainer.name}'s)")
    elif "." in trainer.path and not trainer.path.startswith(_KNOWN_TRAINERS):
        doubts.append(f"{trainer.name} (its code is not in this file)")
    given = trainer.keywords.get("optimizers")
    if isinstance(given, list) and any(given[:1]) and not _own_optimizer(trainer):
        doubts.append("optimizers (the script makes its own)")
    return doubts[-_MOST_LISTED:] + model.doubts()
