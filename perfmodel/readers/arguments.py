"""The arguments that a training script holds in memory, as a source of its job."""

from collections.abc import Mapping
from typing import Any

from perfmodel.readers.source import Source

NAME = "the training arguments"


def arguments_source(mapping: Mapping[str, Any]) -> Source:
    """From `TrainingArguments.to_dict()`, or that of a subclass such as SFTConfig."""
    return Source(NAME, "trl", mapping)
