"""ms-swift in a launch script: its commands (swift/cli), and what it takes from the environment."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfmodel.spec.files import parse_document

_TRAINING = ("sft", "pt", "rlhf")
_ACTION = "sft|pt|rlhf|infer|deploy|rollout|sample|export|eval|app|merge[-_]lora|web[-_]ui"
# `swift sft`, `megatron sft`, or their modules, as torchrun and accelerate are given them.
_COMMAND = re.compile(
    rf"(?:\S*/)?(?:(swift |megatron )|swift[./]cli[./](_megatron[./])?(?:main(?:\.py)? )?)"
    rf"({_ACTION})(?:\.py)?(?: .*)?",
    re.DOTALL,
)
_IMAGE_VARIABLES = ("MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM", "MAX_NUM", "MAX_SLICE_NUMS")
_JSON_FLAGS = ("deepspeed", "model_kwargs", "gradient_checkpointing_kwargs", "liger_kernel_config")


class SwiftCommand(NamedTuple):
    program: str
    action: str
    at: int  # the program's place among the words

    def __str__(self) -> str:
        return f"{self.program} {self.action}"

    @property
    def trains(self) -> bool:
        return self.action in _TRAINING

    @property
    def format(self) -> str:
        return "swift" if self.program == "swift" else "swift-megatron"


def swift_command(words: list[str]) -> SwiftCommand | None:
    for at, word in enumerate(words):
        is_named = "swift" in word or word.endswith("megatron")
        if is_named and (found := _COMMAND.fullmatch(" ".join(words[at : at + 2]))):
            program = "megatron" if found[2] or found[1] == "megatron " else "swift"
            return SwiftCommand(program, found[3], at)
    return None


def swift_arguments(
    name: str, flags: dict[str, Any], variables: Mapping[str, str]
) -> dict[str, Any]:
    """The flags and the variables, as its YAML would hold them."""
    arguments = dict(flags)
    for key in _JSON_FLAGS:
        text = " ".join(value) if isinstance(value := flags.get(key), list) else str(value)
        if text.startswith("{"):
            # The words have lost some of their quotes, and without any they are YAML.
            plain = re.sub(r'["\\]', "", text).replace(":", ": ")
            arguments[key] = parse_document(plain, f"{name}: --{key}", ".yaml")
    return arguments | {
        "ENV": {key: variables[key] for key in _IMAGE_VARIABLES if key in variables}
    }
