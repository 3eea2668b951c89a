"""How a script makes the model that it trains: the call that loads it, and those that change it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from perfmodel.readers.scripts.python_values import (
    REST,
    Call,
    Scope,
    Symbol,
    Unknown,
    one_of,
    options_of,
    origin_of,
    truth_of,
)

_NO_MODELS = re.compile(
    r"(Tokenizer\w*|Processor|Config|Extractor|Kit|(?<!Auto)PeftModel\w*)\.\w+$"
)
_UNSLOTHS = re.compile(r"Fast\w*Model")
_ADAPTS = re.compile(
    r".*\b(get_peft_model|add_adapter|load_adapter|PeftModel\w*(\.from_pretrained)?)"
)
_NAMED_FOR_ADAPTERS = re.compile(r"(?<![a-z])(?i:q?lora|peft|adapter)|Lo[Rr][Aa]|Peft")
_LIGER = re.compile(r"AutoLigerKernel|apply_liger_kernel")
_PREPARES = ("prepare_model_for_kbit_training", "prepare_model_for_int8_training")
_CHECKPOINTS = {"gradient_checkpointing_enable": True, "gradient_checkpointing_disable": False}
_LIBRARIES = ("torch.", "transformers.", "trl.", "peft.", "unsloth", "accelerate.")
_PRINTS = ("print", "info", "debug")
_LONGEST_CHAIN = 50
_LORA_KEYS = {
    "r": "lora_r",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
    "task_type": "lora_task_type",
}
_PEFT_DEFAULTS = {"lora_r": 8, "lora_dropout": 0.0}
_NAMES = ("pretrained_model_name_or_path", "model_name")
_UNSLOTH_ORDER = ("model_name", "max_seq_length", "dtype", "load_in_4bit")


def keys_of_each(value: Any, keys_of: Callable[[Call], Scope], otherwise: Scope) -> Scope:
    """The keys of an object, or those that the objects of several branches agree on."""
    each = [
        keys_of(option) if isinstance(option, Call) else {} if option is None else otherwise
        for option in options_of(value)
    ]
    names = dict.fromkeys(key for keys in each for key in keys)
    return {key: one_of([keys.get(key) for keys in each], origin_of(value)) for key in names}


def _is_load(call: Call) -> bool:
    return call.name in ("from_pretrained", "from_config") and not _NO_MODELS.search(call.path)


def _lineage(value: Any) -> list[Call]:
    """The calls that a model has passed through, the last first, back to those that load it."""
    found: list[Call] = []
    waiting = [value]
    for _ in range(_LONGEST_CHAIN):
        item = waiting.pop() if waiting else None
        if isinstance(item, Unknown):
            waiting += item.options
        elif isinstance(item, Symbol):
            waiting.append(item.owner)
        elif isinstance(item, Call) and item not in found:
            found.append(item)
            if not _is_load(item):
                waiting.append(item.owner or item.argument(0, "model"))
    return found


class ModelCalls:
    def __init__(self, calls: Sequence[Call], trainer: Call) -> None:
        self._trainer = trainer
        self._given = trainer.argument(0, "model")
        self._chain = _lineage(self._given)
        before = calls[: calls.index(trainer)] if trainer in calls else calls
        self._loads = [call for call in self._chain if _is_load(call)]
        self._is_traced = bool(self._loads) or isinstance(self._given, str)
        if not self._is_traced:
            self._loads = [call for call in before if _is_load(call)][-1:]
        self._steps = [call for call in calls if self._is_about_it(call)]
        self._before = dict.fromkeys(before)
        self.kind = self._loads[0].path if self._loads else ""
        self.is_unsloth = bool(_UNSLOTHS.search(self.kind))

    def _is_about_it(self, call: Call) -> bool:
        changes = (*_PREPARES, *_CHECKPOINTS, "merge_and_unload", "compile", "half", "bfloat16")
        if not (call.name in (*changes, "to", "float") or _ADAPTS.fullmatch(call.path)):
            return False
        loads = [each for each in _lineage(call) if _is_load(each)]
        if loads or call.name in ("compile", "to", "half", "float", "bfloat16"):
            return any(each in self._loads for each in loads)
        return not self._is_traced

    def keys(self, arguments: Scope) -> Scope:
        """`arguments` are the trainer's, which load a model that is given by its name."""
        if self._loads:
            loads = one_of(self._loads, f"several calls of {origin_of(self._loads[0])}")
            keys = keys_of_each(loads, self._load_keys, {"model_name": loads})
        else:
            options = arguments.pop("model_init_kwargs", None) or {}
            options = options if isinstance(options, dict) else {REST: options}
            keys = self._load_keys(Call("", "", [self._given], options))
        keys |= _quantization_keys(self._trainer.keywords.get("quantization_config"))
        keys |= self._liger_keys()
        for call in self._steps:
            changes = self._changes(call, keys | arguments)
            if doubts := sorted({*call.doubts} - {*self._trainer.doubts}):
                changes = {
                    key: one_of([value, (keys | arguments).get(key)], doubts[0])
                    for key, value in changes.items()
                }
            keys |= changes
        if (config := self._trainer.keywords.get("peft_config")) is not None:
            keys |= _adapter_keys(config)
        if "use_peft" not in keys and (cause := self._may_adapt()):
            keys["use_peft"] = cause
        return keys

    def _liger_keys(self) -> Scope:
        """A script may call Liger itself, as the Trainer's switch does."""
        patch = next((call for call in self._before if _LIGER.search(call.path)), None)
        if patch is None:
            return {}
        options = patch.keywords if patch.name.startswith("apply") else {}
        kernels = {key: value for key, value in options.items() if key != "model"}
        is_sure = {*patch.doubts} <= {*self._trainer.doubts}
        return {
            "use_liger_kernel": is_sure or Unknown(patch.doubts[0]),
            "liger_kernel_config": kernels,
        }

    def _load_keys(self, call: Call) -> Scope:
        keys = dict(zip(_UNSLOTH_ORDER, call.arguments, strict=False)) if self.is_unsloth else {}
        keys |= call.keywords
        for name in _NAMES:
            keys.pop(name, None)
        keys["model_name"] = call.argument(0, *_NAMES) or Unknown("a call that names no model")
        if call.name == "from_config" and isinstance(config := call.argument(0, "config"), Call):
            changed = config.attributes or config.name != "from_pretrained"
            keys["model_name"] = config if changed else config.argument(0)
        keys["dtype"] = keys.pop("torch_dtype", keys.get("dtype"))
        if isinstance(keys.get("device_map"), dict):  # as {"": rank}, which splits nothing
            del keys["device_map"]
        if "max_seq_length" in keys:
            keys["model_length"] = keys.pop("max_seq_length")
        if REST in keys:
            keys[f"from_pretrained({REST})"] = keys.pop(REST)
        if "AutoPeftModel" in call.path:
            keys |= {"use_peft": True, "lora_r": call}
        quantization = _quantization_keys(keys.pop("quantization_config", None))
        return keys | quantization

    def _changes(self, call: Call, keys: Scope) -> Scope:
        if call.name in _CHECKPOINTS:
            asked = keys.get("gradient_checkpointing") is True  # the trainer turns it on again
            return {"gradient_checkpointing": _CHECKPOINTS[call.name] or asked}
        if call.name == "compile":
            return {"torch_compile": True}
        if call not in self._before:
            return {}
        if call.name == "merge_and_unload":
            return {"use_peft": False, "lora_r": None}
        if call.name in _PREPARES:
            wanted = call.keywords.get("use_gradient_checkpointing", True)
            is_quantised = any(keys.get(f"load_in_{bits}bit") for bits in (4, 8))
            return {"upcast": True} | (
                {"gradient_checkpointing": wanted} if wanted and is_quantised else {}
            )
        if not _ADAPTS.fullmatch(call.path):
            types = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}
            dtype = types.get(call.name) or call.argument(0, "dtype")
            is_type = call.name in types or (isinstance(dtype, Symbol) and "float" in dtype.path)
            return {"dtype": dtype} if is_type else {}
        if _UNSLOTHS.search(call.path):
            given = dict(zip(("model", "r", "target_modules"), call.arguments, strict=False))
            return _lora_keys(given | call.keywords)
        if call.name in ("from_pretrained", "load_adapter"):
            return {"use_peft": True, "lora_r": call}
        return _adapter_keys(
            call.argument(int(call.owner is None), "peft_config", "adapter_config")
        )

    def _may_adapt(self) -> Unknown | None:
        """Adapters that were not seen to reach the model must not leave it as trained whole."""
        if REST in self._trainer.keywords:
            return Unknown(origin_of(self._trainer.keywords[REST]))
        for call in self._before:
            given = (*call.arguments, *call.keywords.values())
            is_handed = any(isinstance(each, Call) and each.name == "LoraConfig" for each in given)
            if is_handed and call.name not in _PRINTS and not self._loads_another(call):
                return Unknown(origin_of(call))
            if call.name == "LoraConfig" and not self._is_traced:
                return Unknown(f"what becomes of {origin_of(call)}")
            if _NAMED_FOR_ADAPTERS.search(call.name) and self._is_handed_to(call):
                return Unknown(origin_of(call))
        if isinstance(self._given, Call) and not self._loads:
            return Unknown(origin_of(self._given))
        return None

    def _is_handed_to(self, call: Call) -> bool:
        given = (call.owner, *call.arguments, *call.keywords.values())
        return any(each in self._loads for item in given for each in _lineage(item))

    def _loads_another(self, call: Call) -> bool:
        return any(_is_load(each) and each not in self._loads for each in _lineage(call))

    def _foreign(self) -> list[Call]:
        """The calls of the user's other files that the model passes through."""
        return [
            call
            for call in self._chain
            if not (call.owner or _is_load(call) or call in self._steps)
            and not call.path.startswith(_LIBRARIES)
        ]

    def facts(self) -> Scope:
        frozen = [call for call in self._before if call.name == "requires_grad_"]
        helpers = [call for call in self._before if "freeze" in call.name.lower()]
        rewards = self._trainer.argument(1, "reward_funcs")
        return {
            "is_loaded": bool(self._loads),
            "classifies": "Classification" in self.kind,
            "freezes": any(truth_of(call.argument(0)) is not True for call in frozen)
            or any(map(self._is_handed_to, helpers)),
            "has_reward_model": any(
                isinstance(each, str) or any(map(_is_load, _lineage(each)[:1]))
                for each in (rewards if isinstance(rewards, list) else [rewards])
            ),
            "has_reference": self._trainer.keywords.get("ref_model") is not None,
        }

    def doubts(self) -> list[str]:
        return [f"{origin_of(call)}, which may change the model" for call in self._foreign()]


def _quantization_keys(config: Any) -> Scope:
    def keys_of(call: Call) -> Scope:
        if call.name == "BitsAndBytesConfig" and REST not in call.attributes:
            return {
                key: item for key, item in call.attributes.items() if "llm_int8" not in str(key)
            }
        if call.name == "Mxfp4Config" and call.keywords.get("dequantize") is True:
            return {}
        return {"load_in_4bit": call}

    if isinstance(config, dict):
        config = Call("BitsAndBytesConfig", "", [], config)
    return keys_of_each(config, keys_of, {"load_in_4bit": config})


def _adapter_keys(config: Any) -> Scope:
    def keys_of(call: Call) -> Scope:
        if call.name == "LoraConfig":
            return _PEFT_DEFAULTS | _lora_keys(call.attributes)
        if call.path.startswith("peft."):
            return {"use_peft": True, call.name: True, **_PEFT_DEFAULTS}
        return {"use_peft": call}

    return keys_of_each(config, keys_of, {"use_peft": config})


def _lora_keys(keywords: Scope) -> Scope:
    keys = {_LORA_KEYS.get(key, key): value for key, value in keywords.items()}
    if REST in keys:
        keys = dict.fromkeys(("lora_r", "lora_target_modules"), keys.pop(REST)) | keys
    for unused in ("model", "max_seq_length"):
        keys.pop(unused, None)
    return keys | {"use_peft": True}
