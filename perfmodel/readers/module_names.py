"""Which parts of a transformers model a module's name, or a regular expression for one, picks out.

An expression is spelled out into its alternatives, which are then read as names. So it needs no
list of the model's modules, and can be run on nothing longer than a layer's number.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from perfmodel.spec.model import Vision

End = Literal["embeddings", "head"]

_TOWER = re.compile(r"vis(ion|ual)|projector|merger|audio")
_LANGUAGE_MODEL = re.compile(r"language_model|text_model|^model\.layers")
_ENDS: dict[End, re.Pattern[str]] = {
    "head": re.compile(r"lm_head|embed_out|output_layer|^output$"),
    "embeddings": re.compile(
        r"embed_(tokens|in)|wte|shared\.weight|(word_|tok_|(?<!\w))embeddings?(?!\w)"
    ),
}
_ONLY_IN_TOWERS = ("linear_fc1", "linear_fc2", "linear_1", "linear_2")

_LONGEST, _MOST_ALTERNATIVES = 2000, 4096
_REFUSAL = re.compile(r"\(\?<?!((?:[^()]|\([^()]*\))*)\)")  # as in (?!.*visual)
# An innermost group, or a set of single letters or digits.
_CHOICE = re.compile(r"\((?:\?:)?([^()]*)\)(\??)|\[([a-z0-9]+)\](?![+*{?])")
_NUMBER = r"(?:(?:\d|\\d|\[[-\d\\d]{1,12}\])(?:[+*?]|\{[\d,]{1,3}\})?){1,4}"
_LAYER = re.compile(rf"(?:^|\.)({_NUMBER})(?:\.|(?=\$?$))")
_NOT_WORDS = re.compile(r"\\\w|\[[^\]]*\]")


class Part(NamedTuple):
    path: str
    words: tuple[str, ...]  # those after the layer's number, as in ("mlp", "up_proj")
    layer: str | None  # an expression for that number
    spares_tower: bool = False

    @property
    def in_tower(self) -> bool:
        return is_in_tower(self.path) or not set(self.words).isdisjoint(_ONLY_IN_TOWERS)

    def reaches(self, tower: Vision) -> bool:
        """A bare name picks out the tower's modules too, if it has some of that name."""
        if self.in_tower or self.spares_tower or _LANGUAGE_MODEL.search(self.path):
            return self.in_tower
        attention = "qkv proj" if tower.fused_qkv else "q_proj k_proj v_proj o_proj out_proj"
        mlp = "gate_proj up_proj down_proj" if tower.gated_mlp else "fc1 fc2"
        names = {*attention.split(), *mlp.split()}
        return bool(self.words) and self.words[-1] in names and "expert" not in self.path

    def layers(self, count: int, as_prefix: bool = False) -> set[int]:
        if self.layer is None:
            return set(range(count))
        try:
            number = re.compile(self.layer)
        except re.error:
            raise ValueError("write a name or a regular expression") from None
        matches = number.match if as_prefix else number.fullmatch
        return {index for index in range(count) if matches(str(index))}


def parts_in(names: Iterable[object]) -> list[Part]:
    """Raises ValueError for an expression that cannot be spelled out."""
    parts = []
    for name in names:
        text = str(name).strip().lower().replace("\\.", ".")
        if len(text) > _LONGEST:
            raise ValueError("write a shorter expression")
        spares_tower = any(map(is_in_tower, _REFUSAL.findall(text)))
        for path in _alternatives(_REFUSAL.sub("", text)):
            layer = _LAYER.search(path)
            rest = _NOT_WORDS.sub(" ", path[layer.end() :] if layer else path)
            words = tuple(re.findall(r"[a-z_]\w*", rest))
            parts.append(Part(path, words, layer[1] if layer else None, spares_tower))
    return parts


def is_in_tower(name: str) -> bool:
    """Whether this is of an image or audio encoder, or of its projector."""
    return _TOWER.search(name) is not None


def end_named(name: str) -> End | None:
    if is_in_tower(name):
        return None
    return next((end for end, names in _ENDS.items() if names.search(name)), None)


def _alternatives(expression: str) -> list[str]:
    waiting, done, seen = [expression], [], {expression}
    while waiting:
        text = waiting.pop()
        if choice := _CHOICE.search(text):
            options = list(choice[3] or choice[1].split("|")) + [""] * bool(choice[2])
            found = [text[: choice.start()] + option + text[choice.end() :] for option in options]
        elif "(" in text or ")" in text:
            raise ValueError("close each bracket")
        else:
            done += [path.removeprefix("^") for path in text.split("|") if path]
            continue
        waiting += [each for each in dict.fromkeys(found) if each not in seen]
        seen.update(found)
        if len(seen) > _MOST_ALTERNATIVES:
            raise ValueError("write fewer alternatives")
    return list(dict.fromkeys(done))
