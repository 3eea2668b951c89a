"""A framework's config while it is read: which keys were used, and the fields made of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from msgspec import Struct, field

from perfmodel.readers.shell_marks import why_unknown
from perfmodel.readers.source import Source, load_named
from perfmodel.spec.draft import Draft, Effect, OpenQuestion, Origin
from perfmodel.spec.errors import InvalidJob, either, shown
from perfmodel.spec.fields import coerce
from perfmodel.spec.job import Job
from perfmodel.spec.parsed import Repeating
from perfmodel.spec.spellings import items_in
from perfmodel.spec.values import as_bool, as_float, as_int

T = TypeVar("T")
Unmodelled = Mapping[Effect | None, Mapping[str, str]]  # settings, by their effect on memory
Keys = dict[str, Any]
# How a job field is written in a format: a function, or a key that takes the field's value (its
# spellings joined by spaces, newest first).
Spelling = str | Callable[[Job, Draft], Keys]

_OFF = frozenset({"false", "no", "off", "none", "null", "0", "0.0", "[]", "()"})
_AFTER_PLAIN_START = re.compile(r"(\w[?*{]|\W).*")  # a letter that may be absent is not plain


class Format(Struct, frozen=True, kw_only=True):
    """All that perfmodel knows of one kind of config."""

    title: str
    framework: str | None  # None for a launcher's file, which serves any framework
    read: Callable[["ConfigKeys"], None]
    # Runs on the merged draft, for what depends on the model, the other files and the overrides.
    finish: Callable[["ConfigKeys", Draft], None] | None = None
    canonical: Callable[[str], str] = str  # one spelling for all of a key's
    harmless: str = ""  # patterns of the keys that change neither memory nor speed
    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    choices: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    # What the framework would reject or ignore in a job, were it written into these files.
    refusals: Callable[[Job, Draft], Iterable[str]] = lambda *_: ()
    # The fields that must go along with a change to a job.
    companions: Callable[[Job, Keys], Keys] = lambda *_: {}
    # What the launch needs beside the keys, when the first job becomes the second.
    launch_note: Callable[[Job, Job], str | None] = lambda *_: None
    # The format's spellings and choices when a config runs on another framework than its own.
    backends: Mapping[str, "Format"] = field(default_factory=dict)


class ConfigKeys:
    """The keys of one or more files of a format, nested ones joined by dots.

    A getter takes a key's spellings, newest first, and marks them all as understood. A blank
    value counts as left out.
    """

    def __init__(self, kind: Format, sources: Sequence[Source], given: Mapping[str, Any]) -> None:
        self.format = kind
        self.title = kind.title
        self.sources = sources
        self.given = given  # fields from job files and overrides
        self.draft = Draft()
        self.values: dict[str, Any] = {}
        self.homes: dict[str, Source] = {}
        self.written: dict[str, str] = {}  # each key as the file spells it
        self.used: set[str] = set()
        self.answered: set[str] = set()  # keys with no usable value, whose fields are given
        self.defaults: dict[str, tuple[Any, str | None]] = {}
        self.named: list[tuple[str, str, str]] = []  # format, path, and the key that names it
        for source in sources:
            self._add(source, source.data, "")

    def _add(self, source: Source, mapping: Mapping[Any, Any], prefix: str) -> None:
        if isinstance(mapping, Repeating):
            self.draft.warnings.append(
                f"{source.name}: {_printable(prefix + str(mapping.key))} is given twice. "
                "The last value is used."
            )
        for name, value in mapping.items():
            written = prefix + str(name).strip()
            key = self.format.canonical(written)
            if isinstance(value, Mapping):
                self._add(source, value, written + ".")
            elif value is None or (isinstance(value, str) and value.strip() in ("", "null")):
                self.values.pop(key, None)
            else:
                self.values[key], self.homes[key] = value, source
                self.written[key] = written.removeprefix("MODEL_ARGS.")

    def include(self, key: str) -> bool:
        """Put the file that a key names in that key's place. Returns whether it was found."""
        found = load_named(str(self.values[key]), self.home(key))
        if found:
            self._add(self.home(key), found.data, key + ".")
        return found is not None

    def key(self, *keys: str) -> str | None:
        """The first of these keys that has a value."""
        self.used.update(keys)
        found = next((key for key in keys if key in self.values), None)
        if found is None and (nested := next(filter(self.under, keys), None)):
            raise self.refusal(nested, f"{nested} is a mapping. Write a single value.")
        return found

    def under(self, section: str) -> list[str]:
        return [key for key in self.values if key.startswith(section + ".")]

    def skip(self, *sections: str) -> None:
        """Mark these keys, and all below them, as understood."""
        for section in sections:
            self.used.update((section, *self.under(section)))

    def pass_over(self, harmless: str, at: str = "") -> None:
        """Mark the keys that match another format's harmless patterns after the prefix `at`."""
        self.used.update(
            key for key in self.values if key.startswith(at) and _matches(harmless, key[len(at) :])
        )

    def get(self, *keys: str) -> Any:
        return self.values.get(self.key(*keys) or "")

    def on(self, key: str) -> bool:
        """Whether a key of any type, or a section, asks for something."""
        self.skip(key)
        return any(is_on(self.values.get(name)) for name in (key, *self.under(key)))

    def word(self, *keys: str) -> str:
        value = self.get(*keys)
        return "" if value is None else str(value).strip().lower()

    def words(self, *keys: str) -> list[str]:
        value = self.get(*keys)
        return [] if value is None else [str(item).strip().lower() for item in items_in(value)]

    def number(self, *keys: str) -> int | None:
        return self._converted(as_int, keys)

    def real(self, *keys: str) -> float | None:
        return self._converted(as_float, keys)

    def flag(self, *keys: str) -> bool | None:
        return self._converted(as_bool, keys)

    def _converted(self, convert: Callable[[Any], T], keys: Sequence[str]) -> T | None:
        key = self.key(*keys)
        try:
            return None if key is None else convert(self.values[key])
        except ValueError as error:
            raise self.bad_value(key or "", str(error)) from None

    def choice(self, meanings: Mapping[str, T], *keys: str) -> T | None:
        word = self.word(*keys)
        if word and word not in meanings:
            raise self.bad_value(self.key(*keys) or "", f"write {either(meanings)}")
        return meanings.get(word)

    def put(self, name: str, value: object, *keys: str) -> None:
        """Set a job field to what follows from the first of `keys` that is there."""
        if value is not None:
            key = next((key for key in keys if key in self.values), keys[0])
            self.draft.fields[name] = value
            self.draft.origins[name] = Origin(self.home(key).name, self.spelling(key))

    def take(self, name: str, *keys: str, default: object = None) -> Any:
        """Copy a key to a job field, or note the framework's default. Returns the value."""
        key = self.key(*keys)
        if key is None:
            if default is not None:
                self.assume(name, default, f"{keys[0]}: {str(default).lower()}")
            return default
        try:
            value = coerce(name, self.values[key])
        except InvalidJob as error:
            if name in self.given:
                self.answered.add(key)
                return coerce(name, self.given[name])
            raise self.bad_value(key, str(error).rpartition(": ")[2].rstrip("."), name) from None
        self.put(name, value, key)
        return value

    def settle(self, draft: Draft, name: str, value: object, key: str) -> None:
        """As `put`, for `finish`: on the merged draft, unless it has the field already."""
        if value is not None and name not in draft.fields:
            draft.fields[name] = value
            draft.origins[name] = Origin(self.home(key).name, self.spelling(key))

    def remember(self, draft: Draft, keys: str) -> None:
        """Keep the values of keys, joined by spaces, that a change must rewrite or agree with."""
        draft.written |= {key: self.values.get(key) for key in keys.split()}

    def assume(self, name: str, value: object, text: str | None = None) -> None:
        """A field's value unless any file gives one. `text` is listed among the defaults used."""
        self.defaults[name] = (value, text)

    def switch(self, name: str, on: object, off: object, *keys: str, default: bool = False) -> bool:
        """Set a field from a key that is true or false. Returns which it is."""
        state = self.flag(*keys)
        if state is None:
            self.assume(name, on if default else off, f"{keys[0]}: {str(default).lower()}")
            return default
        self.put(name, on if state else off, *keys)
        return state

    def offload(self, key: str, *kinds: str) -> None:
        so_far = self.draft.fields.get("training.offload", ())
        self.put("training.offload", tuple(sorted({*so_far, *kinds})), key)

    def unmodelled(
        self, key: str, what: str, *might_be: Keys, memory: Effect | None = None
    ) -> None:
        """Name a setting that the job cannot hold. `might_be` are jobs that bound its effect, and
        `memory` is the way in which it goes, where there are none."""
        value = self.values.get(key, True)
        setting = self.spelling(key)
        if value is not True and not isinstance(value, list):
            setting += f": {shown(value)}"
        self.draft.unmodelled.append(text := f"{setting} ({what})")
        if might_be:
            self.ask(f"{setting} is not modelled ({what}).", *might_be)
        if might_be or memory:
            self.draft.effects[text] = memory or "none"

    def unmodelled_if_on(
        self, table: Mapping[str, str], *might_be: Keys, memory: Effect | None = None
    ) -> None:
        """`table` gives, for keys joined by spaces, what they do."""
        for keys, what in table.items():
            for key in keys.split():
                if self.on(key):
                    self.unmodelled(key, what, *might_be, memory=memory)

    def unmodelled_by_effect(self, tables: Unmodelled) -> None:
        for effect, table in tables.items():
            self.unmodelled_if_on(table, memory=effect)

    def ask(self, text: str, *alternatives: Keys) -> None:
        """An open question, unless a job file or an override has answered it.

        The first field of the first alternative is the one in question.
        """
        if next(iter(alternatives[0])) not in self.given:
            self.draft.open_questions.append(OpenQuestion(text, alternatives))

    def spelling(self, key: str) -> str:
        return _printable(self.written.get(key, key))

    def home(self, key: str) -> Source:
        return self.homes.get(next(iter(self.under(key)), key), self.sources[0])

    def refusal(self, key: str, message: str, name: str | None = None) -> InvalidJob:
        return InvalidJob(f"{self.home(key).name}: {message}", name)

    def bad_value(self, key: str, fix: str, name: str | None = None) -> InvalidJob:
        value = self.values[key]
        if isinstance(value, str) and re.search(r"[$`]", value):
            instead = f", or give --set {name}=VALUE" if name else ""
            fix = f"its value is only known at launch. Write it out{instead}"
            if self.home(key).is_script:
                return self.refusal(
                    key, f"{self.spelling(key)} {why_unknown(value)}{instead}.", name
                )
        return self.refusal(key, f"{self.spelling(key)} is {shown(value)}: {fix}.", name)

    def is_harmless(self, key: str) -> bool:
        return _matches(self.format.harmless, key)

    def unknown_keys(self) -> list[str]:
        """Keys that ask for something, and that no reader took."""
        return [
            key
            for key, value in self.values.items()
            if key not in self.used and is_on(value) and not self.is_harmless(key)
        ]


def _matches(harmless: str, key: str) -> bool:
    """Only patterns that begin as the key does are compiled: all of a format's take 20 ms."""
    return any(
        key.startswith(start) and re.fullmatch(rf"(?:{pattern})(?:\..*)?", key)
        for start, pattern in _patterns(harmless)
    )


@cache
def _patterns(harmless: str) -> list[tuple[str, str]]:
    """Each after the plain text that it starts with. Inside brackets, a space stands for `|`."""
    patterns: list[str] = []
    for word in harmless.split():
        if patterns and patterns[-1].count("(") > patterns[-1].count(")"):
            patterns[-1] += f"|{word}"
        else:
            patterns.append(word)
    return [(_AFTER_PLAIN_START.sub("", pattern), pattern) for pattern in patterns]


def is_on(value: object) -> bool:
    return bool(value) and str(value).strip().lower() not in _OFF


def beside(what: str, draft: Draft, keys: str) -> Iterator[str]:
    """A refusal of `what` for each of these remembered keys that the file turns on."""
    return (f"{what} beside {key}" for key in keys.split() if is_on(draft.written.get(key)))


def _printable(key: str) -> str:
    return key if key.isprintable() and len(key) < 80 else shown(key)
