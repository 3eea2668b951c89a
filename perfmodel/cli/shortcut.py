"""An ordinary `predict`, `check` or `plan` line, read without building the whole command line.

Importing typer, and pydantic through which it checks options, adds a third to a cold prediction.
Anything unusual is left to typer, which has the help and the errors.
"""

from collections.abc import Sequence
from typing import Any

# For each command, its options: switches, those that take a text, and those that collect texts.
_OPTIONS = {
    "predict": (
        "--json --verbose",
        "--gpu --gpus --nodes --model --dataset --tokens --price",
        "--set",
    ),
    "check": (
        "--json --strict --each --verbose",
        "--gpu --gpus --nodes --model --dataset",
        "--set",
    ),
    "plan": (
        "--json --tight --verbose",
        "--nodes --model --tokens --write --plot --dataset --max",
        "--set --gpu --gpus --price --fix",
    ),
}


def plain_arguments(words: Sequence[str]) -> dict[str, Any] | None:
    """The keyword arguments of the command that the first word names, or None."""
    if not words or words[0] not in _OPTIONS:
        return None
    switches, texts, lists = map(str.split, _OPTIONS[words[0]])
    arguments: dict[str, Any] = {}
    rest = iter(words[1:])
    for word in rest:
        name = "settings" if word == "--set" else word[2:]
        if word in switches:
            arguments[name] = True
        elif not word.startswith("-"):
            arguments.setdefault("files", []).append(word)
        elif word not in (*texts, *lists) or (value := next(rest, "-")).startswith("-"):
            return None
        elif word in texts:
            arguments[name] = value
        else:
            arguments.setdefault(name, []).append(value)
    return arguments
