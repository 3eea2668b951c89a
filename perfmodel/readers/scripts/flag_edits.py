"""Flags written into the text of a launch script: in its command, its variables or its arrays."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from perfmodel.readers.config_keys import Keys
from perfmodel.readers.source import Source
from perfmodel.spec.errors import InvalidJob

_SWITCHED = ("megatron", "torchtitan")  # their flags take no `true` or `false`
_EXPANSION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\$\{(?:[^{}]|\{[^{}]*\})*\}|`[^`]*`"
# A quote that opens nothing within the word ends the string that holds the flag.
_PART = rf"""{_EXPANSION}|\\?"[^"\s]*"|'[^'\s]*'|[^\s"'();&|<>\\]"""
_WORD = rf"""(?:\\?"(?:{_EXPANSION}|[^"\n])*"|'[^'\n]*'|(?!--|#)(?:{_PART}))(?:{_PART})*"""
_GAP = r"(?:[ \t]|\\\n)+"
_COMMENT = r"(?<!\S)#.*"
_OWN_PATH = r"\$0\b|\$\{0\}|\$BASH_SOURCE\b|\$\{BASH_SOURCE(?:\[0\])?\}"
# Flags that only the trainer has, and beside which new ones go.
_ANCHORS = """micro_batch_size per_device_train_batch_size seq_length num_layers model_name_or_path
output_dir learning_rate dataset"""


def edited_script(text: str, script: Source, keys: Keys) -> str:
    """`script` holds the flags that the text was read as. A flag whose value is None goes."""
    given = {plain_name(key): value for key, value in script.data.items()}
    if script.format == "verl":
        return _with_overrides(text, given, keys)
    anchor = next((name for name in _ANCHORS.split() if name in given), None)
    for key, value in keys.items():
        name, words = plain_name(key), _words(value, script.format)
        if name in given:
            text = _replaced(text, name, given[name], words)
        elif words is not None:
            found = _outside_comments(_flag(anchor), text) if anchor else []
            if not found:
                raise InvalidJob(f"{script.name}: there is no place for {key}. Add that flag.")
            for start in reversed([match.start() for match in found]):
                flag = f"--{key.removeprefix('--')}"
                added = " ".join([flag, *_quoted(words, text[:start])])
                text = f"{text[:start]}{added} {text[start:]}"
    return text


def _with_overrides(text: str, given: Keys, keys: Keys) -> str:
    """Hydra's `key=value`. A new one goes before one of the policy's, outside its quotes."""
    anchor = _flag(next(name for name in given if name.startswith("actor_rollout_ref.")), "")
    for key, value in keys.items():
        word = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        if key in given:
            text = _replaced(text, key, "", [word])
            continue
        for match in reversed(_outside_comments(rf"""(?:(?<![^\s(])["'])?\+*{anchor}=""", text)):
            before, after = text[: match.start()], text[match.start() :]
            text = f"{before}{key}={_quoted([word], before)[0]} {after}"
    return text


def plain_name(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def with_file_replaced(text: str, reference: str, path: Path) -> str:
    """The script names `path` wherever it named the file, in whichever folder."""
    folder = r"""(?:"?\$\{?\w+\}?"(?=/)|\$\{\w+\}|\$\([^()\n]*\)|[\w$./~-])*/"""
    named = rf"(?<![\w./$~])(?<![\w.]-)(?!-)(?:{folder})?{re.escape(Path(reference).name)}(?![\w.])"
    for match in reversed(_outside_comments(named, text)):
        before = text[: match.start()]
        # The word may have begun with a quote that the match has closed, as in "$DIR"/a.yaml.
        closing = '"' * (match[0].count('"') % 2)
        text = f"{before}{_quoted([str(path)], before)[0]}{closing}{text[match.end() :]}"
    return text


def as_if_at(text: str, path: Path) -> str:
    """For a copy in another folder: `dirname $0` is still the folder of `path`."""
    for line in reversed(_outside_comments(r"\b(?:dirname|realpath|readlink)\b[^)`\n]*", text)):
        own = re.sub(rf'"?(?:{_OWN_PATH})"?', lambda _: shlex.quote(str(path)), line[0])
        text = text[: line.start()] + own + text[line.end() :]
    return text


def _words(value: object, format_name: str) -> list[str] | None:
    """What follows the flag. None if there is to be no flag."""
    if isinstance(value, bool) and format_name in _SWITCHED:
        return [] if value else None
    if isinstance(value, list | tuple):
        return [str(item) for item in value]
    if isinstance(value, bool | Mapping):
        return [json.dumps(value, separators=(",", ":"))]
    return None if value is None else [str(value)]


def _flag(name: str, dashes: str = "--") -> str:
    return rf"(?<![\w.$-]){dashes}{re.escape(name).replace('_', '[-_]')}(?![\w.-])"


def _replaced(text: str, name: str, old: object, words: list[str] | None) -> str:
    count = 0 if old is True else len(old) if isinstance(old, list) else 1
    values = rf"(?:(?P<equals>=)(?:{_WORD})?|(?:{_GAP}(?:{_WORD})){{0,{count}}})"
    found = _outside_comments(f"(?P<flag>{_flag(name)}){values}", text) or _outside_comments(
        f"(?P<flag>{_flag(name, '')})(?==){values}", text
    )
    for match in reversed(found):
        before, after = text[: match.start()], text[match.end() :]
        if words is not None:
            joined = " ".join(_quoted(words, before))
            sign = (match["equals"] or " ") * bool(words)
            text = f"{before}{match['flag']}{sign}{joined}{after}"
        elif re.search(r"\n[ \t]*\Z", before) and (rest := re.match(r"[ \t]*\\\n", after)):
            text = before.rstrip(" \t") + after[rest.end() :]
        else:
            text = before + after
    return text


def _outside_comments(pattern: str, text: str) -> list[re.Match[str]]:
    found = re.finditer(f"(?P<comment>{_COMMENT})|{pattern}", text)
    return [match for match in found if not match["comment"]]


def _quoted(words: list[str], before: str) -> list[str]:
    """Inside a string, a quote would become part of the value."""
    quotes = re.findall(r'(?<!\\)"', re.sub(_COMMENT, "", before))
    if len(quotes) % 2:
        return [re.sub(r'["$`\\]', r"\\\g<0>", word) for word in words]
    return [shlex.quote(word) for word in words]
