"""The text that a row puts into a sample, in the shapes that frameworks take."""

from functools import lru_cache
from typing import Any, NamedTuple

# A row with one of these groups of columns is of a known shape, and its others are not trained on.
_SHAPES: tuple[tuple[str, ...], ...] = (
    ("chosen", "rejected"),
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("query", "response"),
    ("text",),
)
_BESIDE = ("system", "history", "tools", "input", "context")  # of any shape but plain text
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "messages", "conversations")
_ANSWERS = ("chosen", "rejected", "rejected_response")
_MEDIA = frozenset({"image", "images", "video", "videos", "audio", "audios", "image_url"})
_NOT_TEXT = frozenset({"role", "from", "type", "weight", *_MEDIA})


class Sample(NamedTuple):
    text: str
    parts: int  # messages or fields, to each of which a template adds a few tokens
    tokens: int = 0  # of a row that is tokenised already
    has_media: bool = False


def sample_of(row: Any, named: frozenset[str], prompt_only: bool) -> Sample:
    """`named` are columns that the config may point to. A pair is as long as its longer half."""
    if not isinstance(row, dict):
        row = {"text": row}
    if isinstance(ids := row.get("input_ids"), list):
        return Sample("", 0, len(ids))
    columns, answers = _columns(tuple(row), named, prompt_only)
    texts: list[str] = []
    has_media = _gather([row[column] for column in columns], texts)
    halves: list[list[str]] = [[] for _ in answers]
    for column, half in zip(answers, halves, strict=True):
        _gather(row[column], half)
    if halves:
        texts += max(halves, key=lambda half: sum(map(len, half)))
    has_media = has_media or any(map(row.get, _MEDIA.intersection(row)))
    return Sample("\n".join(texts), len(texts), 0, has_media)


@lru_cache(maxsize=256)
def _columns(
    keys: tuple[str, ...], named: frozenset[str], prompt_only: bool
) -> tuple[list[str], list[str]]:
    """Those of every sample, and those of which a sample has one. All, in an unknown shape."""
    answers = [] if prompt_only else [key for key in keys if key in _ANSWERS]
    shape = next((shape for shape in _SHAPES if all(key in keys for key in shape)), None)
    if prompt_only:
        shape = tuple(key for key in _PROMPTS if key in keys)[:1] or None
    elif shape == _SHAPES[0]:
        shape = tuple(key for key in _PROMPTS if key in keys)[:1]
    wanted = keys if shape is None else (*shape, *_BESIDE * (shape != ("text",)), *named)
    return [key for key in keys if key in wanted and key not in (*answers, *_MEDIA)], answers


def _gather(value: Any, texts: list[str]) -> bool:
    """Add its strings. Whether it holds an image or the like."""
    kind = type(value)
    if kind is str:
        if value:
            texts.append(value)
        return False
    has_media = False
    if kind is list:
        for item in value:
            has_media |= _gather(item, texts)
    elif kind is dict:
        for key, item in value.items():
            if key not in _NOT_TEXT:
                has_media |= _gather(item, texts)
            elif key == "type" and type(item) is str and item in _MEDIA:
                has_media = True
    return has_media
