"""`model.pattern`: a model's layers as letters, in Megatron's notation.

Each letter is a layer of one block. Brackets make one layer of several blocks, and `+` joins two
blocks that read the same input. The pattern repeats until the model has all its layers.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

ATTENTION, MIXER, MLP, EXPERTS, BESIDE = "*", "M", "-", "E", "+"

_LAYER = re.compile(r"([*ME-])|\(([*ME-](?:\+?[*ME-]){0,7})\)")


@lru_cache(maxsize=256)
def layers_in(pattern: str) -> tuple[str, ...]:
    """The letters of each layer, in one round of the pattern."""
    if _LAYER.sub("", pattern):
        raise ValueError(
            "write * for attention, M for the mixer, - for an MLP and E for experts, with "
            "brackets round the blocks of one layer, as in (M-)(M-)(*E)"
        )
    return tuple(alone or several for alone, several in _LAYER.findall(pattern))


def pattern_of(layers: Sequence[str]) -> str:
    """The shortest pattern that gives these layers."""
    period = next(
        size
        for size in range(1, len(layers) + 1)
        if all(layer == layers[index % size] for index, layer in enumerate(layers))
    )
    return "".join(layer if len(layer) == 1 else f"({layer})" for layer in layers[:period])
