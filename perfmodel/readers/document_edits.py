"""Keys written into the text of a YAML, TOML or JSON file. All else stays, comments too."""

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from perfmodel.readers.config_keys import Keys
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import parse_document

Place = tuple[str, ...]  # the keys that lead to a value
_UNFOLDED = 1 << 20  # a width at which no line is broken
# ruamel.yaml keeps a key's comments in four slots.
_NO_COMMENTS: tuple[Any, ...] = (None,) * 4
_BEFORE_KEY, _AFTER_VALUE = 1, 2


def edited_document(text: str, path: Path, keys: Keys, canonical: Callable[[str], str]) -> str:
    """`canonical` gives one spelling for all of a dotted key's. A key whose value is None goes."""
    wanted = parse_document(text, str(path), path.suffix)
    changes = put_keys(wanted, keys, canonical, str(path))
    if not changes:
        return text
    if path.suffix.lower() == ".toml":
        edited = _toml(text, changes)
    elif path.suffix.lower() == ".json":
        indent = re.search(r'\n([ \t]+)"', text)
        edited = json.dumps(wanted, indent=indent and indent[1], ensure_ascii=False) + "\n"
    else:
        edited = _yaml(text, changes)
    if not edited or parse_document(edited, str(path), path.suffix) != wanted:
        raise InvalidJob(
            f"{path}: {', '.join(keys)} cannot be written without changing other values. "
            "Keep the file to plain keys and values, with nothing merged in by `<<`."
        )
    return edited


def put_keys(
    document: Keys, keys: Keys, canonical: Callable[[str], str], name: str
) -> list[tuple[Place, Any]]:
    """Change a parsed document in place. Returns what was put where."""
    changes = []
    for key, value in keys.items():
        for place in _places_of(key, document, canonical):
            if not _put(document, place, plain := json.loads(json.dumps(value, default=str))):
                raise InvalidJob(f"{name}: {key} cannot be written, as {place[0]} is no mapping.")
            changes.append((place, plain))
    return changes


def entries(mapping: Mapping[Any, Any], above: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every key with its value, sections and what is in them alike."""
    for key, value in mapping.items():
        if isinstance(key, str):
            yield (*above, key), value
            if isinstance(value, Mapping):
                yield from entries(value, (*above, key))


def _places_of(key: str, document: Keys, canonical: Callable[[str], str]) -> list[Place]:
    found = [at for at, _ in entries(document) if canonical(".".join(at)) == canonical(key)]
    section = ("MODEL_ARGS",) if "MODEL_ARGS" in document else ()  # in Megatron's recipes
    return found or [(*section, *key.split("."))]


def _put(section: Any, place: Place, value: object) -> bool:
    """False if something other than a mapping is in the way."""
    for key in place[:-1]:
        if section.get(key) is None:
            if value is None:
                return True
            section[key] = {}
        section = section[key]
        if not isinstance(section, Mapping):
            return value is None
    if value is None:
        section.pop(place[-1], None)
    else:
        section[place[-1]] = value
    return True


def _toml(text: str, changes: list[tuple[Place, Any]]) -> str:
    import tomlkit

    document = tomlkit.parse(text.replace("\xa0", " "))
    for place, value in changes:
        _put(document, place, value)
    return tomlkit.dumps(document)


def _yaml(text: str, changes: list[tuple[Place, Any]]) -> str:
    """Empty if ruamel.yaml cannot read it."""
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import RoundTripConstructor
    from ruamel.yaml.error import YAMLError
    from ruamel.yaml.representer import RoundTripRepresenter

    class LastKeyWins(RoundTripConstructor):  # as with PyYAML, which the frameworks use
        def check_mapping_key(self, *_: Any, **__: Any) -> bool:
            return True

    class Spelled(RoundTripRepresenter):
        """ruamel.yaml has one spelling of `null` and of `true` for a file: take the file's own."""

    def spell(kind: type, tag: str, word: Callable[[Any], str]) -> None:
        Spelled.add_representer(
            kind, lambda to, value: to.represent_scalar(f"tag:yaml.org,2002:{tag}", word(value))
        )

    if ": null" in text:
        spell(type(None), "null", lambda _: "null")
    if re.search(r": (True|False)\b", text):
        spell(bool, "bool", str)
    yaml, out = YAML(), io.StringIO()
    yaml.Representer = Spelled
    yaml.Constructor, yaml.preserve_quotes, yaml.width = LastKeyWins, True, _UNFOLDED
    if re.search(r"^( *)\w+:.*\n\1 +- ", text, re.MULTILINE):
        yaml.indent(sequence=4, offset=2)
    try:
        document = yaml.load(text.replace("\xa0", " "))
    except YAMLError:
        return ""
    for place, value in changes:
        if value is None:
            _pass_comments_on(document, place)
        _put(document, place, _quoted(value))
    yaml.dump(document, out)
    return out.getvalue()


def _quoted(value: object) -> object:
    """ruamel.yaml writes YAML 1.2, in which `no` is a word. PyYAML would read it as false."""
    from ruamel.yaml.scalarstring import DoubleQuotedScalarString

    if isinstance(value, dict):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, str) and value.lower() in ("yes", "no", "on", "off"):
        return DoubleQuotedScalarString(value)
    return value


def _pass_comments_on(document: Any, place: Place) -> None:
    """The lines below a key that goes are about the next one, but ruamel.yaml drops them too."""
    section = dict(entries(document)).get(place[:-1], document)
    if not hasattr(section, "ca") or place[-1] not in section:
        return
    names = list(section)
    following = names[names.index(place[-1]) + 1 :]
    holder = section
    key: str | int = place[-1]
    while isinstance(holder[key], dict | list) and holder[key] and hasattr(holder[key], "ca"):
        holder = holder[key]
        key = list(holder)[-1] if isinstance(holder, dict) else len(holder) - 1
    slot = _AFTER_VALUE if isinstance(holder, dict) else 0
    comments = list(section.ca.items.get(place[-1], _NO_COMMENTS)[_BEFORE_KEY] or ())
    after = holder.ca.items.get(key, _NO_COMMENTS)[slot]
    if after and (below := after.value.partition("\n")[2]):
        after.value, after.start_mark.column = below, 0
        comments.append(after)
    if comments and following:
        slots = section.ca.items.setdefault(following[0], list(_NO_COMMENTS))
        slots[_BEFORE_KEY] = [*comments, *(slots[_BEFORE_KEY] or ())]
