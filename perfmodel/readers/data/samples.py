"""The text that a row puts into a sample, in the shapes that frameworks take."""

import json
from functools import lru_cache
from typing import Any

from msgspec import Struct

# A row with one of these groups of columns is of a known shape, and its others are not trained on.
_PAIR, _PLAIN = ("chosen", "rejected"), ("text",)
_SHAPES: tuple[tuple[str, ...], ...] = (
    _PAIR,
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("query", "response"),
    _PLAIN,
)
_BESIDE = ("system", "history", "tools", "input", "context")  # of any shape but plain text
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "messages", "conversations")
_ANSWERS = (*_PAIR, "rejected_response")
_MEDIA = frozenset({"image", "images", "video", "videos", "audio", "audios", "image_url"})
_NOT_TEXT = frozenset({"role", "from", "type", "weight", *_MEDIA})
_AS_JSON = frozenset({"tools", "tool_calls"})  # a template writes their keys and marks too


class Sample(Struct, gc=False):
    text: str
    parts: int  # messages or fields that a template wraps: 0 in plain text, -1 if tokenised
    tokens: int = 0  # of a row that is tokenised already
    has_media: bool = False
    other: str = ""  # another text that the row may give, as the shorter half of a pair


def sample_of(row: Any, named: frozenset[str], prompt_only: bool) -> Sample:
    """`named` are columns that the config may point to. A pair is as long as its longer half."""
    if type(row) is not dict:
        row = {"messages" if type(row) is list else "text": row}
    if type(ids := row.get("input_ids")) is list:
        return Sample("", -1, len(ids))
    columns, answers, media = _columns(tuple(row), named, prompt_only)
    texts: list[str] = []
    has_media, is_plain = bool(media) and any(map(row.get, media)), not prompt_only
    for column in columns:
        if type(value := row[column]) is str:
            texts.append(value)
        elif value:
            has_media |= _gather({column: value} if column in _AS_JSON else value, texts)
            is_plain = False
    if answers:
        return _pair(texts, [row[column] for column in answers], has_media)
    if is_plain and len(texts) == 1:
        return Sample(texts[0], 0, 0, has_media)
    other = row.get("text")  # which some frameworks take before the other columns
    text = "\n".join(texts) if any(texts) else ""
    return Sample(text, len(texts), 0, has_media, other if type(other) is str else "")


def _pair(prompt: list[str], answers: list[Any], has_media: bool) -> Sample:
    halves = [prompt] if len(answers) == 1 else []  # the chosen answer ends the messages
    prompt = prompt[:-1] if halves else prompt
    for answer in answers:
        own: list[str] = []
        has_media |= _gather(answer, own)
        halves.append(own if prompt and prompt[-1] in own[:-1] else prompt + own)
    shorter, *_, longer = sorted(map("\n".join, halves), key=len)
    return Sample(longer, max(map(len, halves)), 0, has_media, shorter)


@lru_cache(maxsize=256)
def _columns(
    keys: tuple[str, ...], named: frozenset[str], prompt_only: bool
) -> tuple[list[str], list[str], list[str]]:
    """Those of every sample, those of a pair's halves, and media. All, in an unknown shape."""
    shape = next((shape for shape in _SHAPES if all(key in keys for key in shape)), None)
    prompt = tuple(key for key in _PROMPTS if key in keys)[:1]
    answers = [key for key in keys if key in _ANSWERS]
    if prompt_only:
        shape, answers = prompt or None, []
    elif shape == _PAIR:
        shape = prompt
    wanted = keys if shape is None else (*shape, *_BESIDE * (shape != _PLAIN), *named)
    columns = [key for key in keys if key in wanted and key not in (*answers, *_MEDIA)]
    return columns, answers, [key for key in keys if key in _MEDIA]


def _gather(value: Any, texts: list[str]) -> bool:
    """Add its strings. Whether it holds an image or the like."""
    kind, has_media = type(value), False
    if kind is dict:
        for key, item in value.items():
            if key in _NOT_TEXT:
                has_media |= key == "type" and type(item) is str and item in _MEDIA
            elif type(item) is str:
                texts.append(item)
            elif item and key in _AS_JSON:
                texts.append(json.dumps(item, ensure_ascii=False, default=str))
            elif item:
                has_media |= _gather(item, texts)
    elif kind is list:
        for item in value:
            has_media |= _gather(item, texts)
    elif kind is str:
        texts.append(value)
    return has_media
