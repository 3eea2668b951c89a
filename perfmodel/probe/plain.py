"""A script's settings as data that JSON can hold."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

_DEEPEST = 8


def plain(value: Any, depth: int = _DEEPEST) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth - 1) for key, item in value.items()} if depth else None
    if isinstance(value, list | tuple | set):
        return [plain(item, depth - 1) for item in value] if depth else None
    return value if isinstance(value, str | int | float | None) else str(value)
