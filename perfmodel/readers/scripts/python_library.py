"""What the few library calls that carry a script's settings would return, with no arguments given.

Any other call is only recorded.
"""

import os
import re
from collections.abc import Callable
from typing import Any, Protocol

from perfmodel.readers.scripts.python_values import (
    BUILTINS,
    REST,
    TEXT_METHODS,
    Call,
    Class,
    Function,
    Scope,
    Symbol,
    Unknown,
)

COMMAND_LINE = "the command line"
# On a card without bf16, the reader turns the answer into fp16.
ASKS_FOR_BF16 = ("is_bf16_supported", "is_bfloat16_supported", "is_torch_bf16_gpu_available")
_ASKS_FOR_A_GPU = ("torch.cuda.is_available", "is_available")  # or of a device that is looked up
_CALLS_ITS_ARGUMENT = frozenset({"Fire", "run", "notebook_launcher", "map"})
_GROUPS = ("add_argument_group", "add_mutually_exclusive_group")
_ANY_DATACLASSES = ("parse_args_into_dataclasses", "parse_args_and_config")
_CHANGES_A_LIST = frozenset({"append", "extend", "insert", "remove", "pop", "clear"})
_SWITCHES = {"store_true": False, "store_false": True}
_SECRET = re.compile("TOKEN|KEY|SECRET|PASS", re.IGNORECASE)


class Follower(Protocol):
    """What is needed of `Flow`."""

    doubts: tuple[str, ...]

    def store(self, scope: Scope, key: Any, value: Any) -> None: ...
    def update(self, scope: Scope, more: Any) -> None: ...
    def set_item(self, owner: Any, key: Any, value: Any) -> None: ...
    def attribute(self, owner: Any, name: str) -> Any: ...
    def unknown(self, what: str) -> Unknown: ...
    def spend(self, steps: int) -> None: ...
    def apply(self, function: Callable[..., Any], *values: Any) -> Any: ...
    def call(self, function: Any, arguments: list[Any], keywords: Scope) -> Any: ...
    def record(self, path: str, arguments: list[Any], keywords: Scope, owner: Any) -> Call: ...


class Library:
    def __init__(self, flow: Follower) -> None:
        self._flow = flow
        self.environment: Scope = {}  # what the script sets
        self.variables: set[str] = set()  # what it reads besides
        self.parses_arguments = False

    def contents(self, owner: Any) -> Scope | None:
        if isinstance(owner, Call):
            return owner.attributes
        if isinstance(owner, Class):
            return owner.members
        if isinstance(owner, Symbol) and owner.path == "os.environ":
            return self.environment
        return owner if isinstance(owner, dict) else None

    def item(self, owner: Any, key: Any, *default: Any) -> Any:
        missing = self._flow.unknown("an expression")
        if isinstance(owner, list) and isinstance(key, int) and -len(owner) <= key < len(owner):
            return missing if isinstance(owner[-1], Unknown) else owner[key]
        if isinstance(owner, Call) and key == 0:  # a loader's model
            return owner
        scope = self.contents(owner)
        if scope is None or not isinstance(key, str | int):
            return missing
        if scope is self.environment and key not in scope and not _SECRET.search(str(key)):
            self.variables.add(key := str(key))
            scope = {key: os.environ[key]} if key.isidentifier() and key in os.environ else {}
            missing = self._flow.unknown(f"the environment variable {key[:60]!r}")
        return scope.get(key, default[0] if default and REST not in scope else missing)

    def call(self, function: Symbol, arguments: list[Any], keywords: Scope) -> Any:
        flow, path, owner = self._flow, function.path, function.owner
        name, first = path.rpartition(".")[2], next(iter(arguments), None)
        if path.startswith("os.environ.") or path == "os.getenv":
            return self._dict_method(self.environment, name, arguments, keywords)
        if isinstance(owner, dict):
            return self._dict_method(owner, name, arguments, keywords)
        if isinstance(owner, list) and name in _CHANGES_A_LIST:
            more = {"append": arguments, "extend": first}.get(name)
            is_plain = isinstance(more, list) and not flow.doubts
            owner += more if more and is_plain else [flow.unknown("a list that is changed")]
            flow.spend(len(owner))
            return flow.unknown("a list")
        if isinstance(owner, str) and name in TEXT_METHODS:
            return flow.apply(getattr(str, name), owner, *arguments)
        if isinstance(owner, Call) and owner.name.endswith("Parser"):
            return self._parser_method(owner, name, arguments, keywords)
        if owner is None and path in BUILTINS and not keywords:
            return flow.apply(BUILTINS[path], *arguments)
        if path in ("dict", "vars", "dataclasses.asdict", "copy.copy", "copy.deepcopy"):
            contents = self.contents(first) if arguments else {}
            is_data = not isinstance(first, Call) or first.own_class or first.name == "Namespace"
            if contents is not None and is_data and (isinstance(first, dict) or "copy" not in path):
                flow.spend(len(contents))
                return contents if path == "vars" else contents | keywords
        if path in ("dataclasses.field", "pydantic.Field", "typer.Option"):
            if "default_factory" in keywords:
                return flow.call(keywords["default_factory"], [], {})
            return keywords.get("default", first if arguments else Unknown(COMMAND_LINE))
        if path == "setattr" and len(arguments) == 3:
            flow.set_item(*arguments)
        if path == "getattr" and arguments[1:] and isinstance(arguments[1], str):
            return flow.attribute(first, arguments[1])
        if name in _CALLS_ITS_ARGUMENT and isinstance(first, Function):
            self.parses_arguments |= name in ("Fire", "run")
            given = keywords.get("args", keywords.get("fn_kwargs"))
            flow.call(first, given if type(given) is list else [], self.contents(given) or {})
        made = flow.record(path, arguments, keywords, owner)
        return True if name in ASKS_FOR_BF16 or path in _ASKS_FOR_A_GPU else made

    def _dict_method(self, scope: Scope, name: str, arguments: list[Any], keywords: Scope) -> Any:
        flow = self._flow
        key, default = [*arguments, None, keywords.get("default")][:2]
        if name in ("get", "getenv", "setdefault", "pop"):
            value = self.item(scope, key, default)
            if name in ("setdefault", "pop"):
                flow.set_item(scope, key, value if name == "setdefault" else None)
            return value
        if name == "copy":
            flow.spend(len(scope))
            return dict(scope)
        if name in ("update", "clear"):
            flow.update(scope, key if arguments or name == "clear" else {})
            flow.update(scope, keywords)
        return flow.unknown(f"`{name}()`")

    def _parser_method(self, parser: Call, name: str, arguments: list[Any], keywords: Scope) -> Any:
        """argparse's, and those that transformers' and TRL's parsers add to it."""
        flow = self._flow
        if name in _GROUPS:
            return parser
        if name == "set_defaults":
            flow.update(parser.attributes, keywords)
        elif name == "add_argument" and arguments and all(type(each) is str for each in arguments):
            flag = next((each for each in arguments if each.startswith("--")), arguments[0])
            key = str(keywords.get("dest") or flag.lstrip("-").replace("-", "_"))
            if key not in parser.attributes or "default" in keywords:
                flow.store(parser.attributes, key, self._default(flag, keywords))
        elif name in _ANY_DATACLASSES:
            self.parses_arguments = True
            kinds = parser.argument(0, "dataclass_types")
            return [
                flow.call(kind, [], {} if _is_own(kind) else {REST: Unknown(COMMAND_LINE)})
                for kind in (kinds if isinstance(kinds, list) else [kinds])
            ]
        elif name in ("parse_args", "parse_known_args"):
            self.parses_arguments = True
            flow.spend(len(parser.attributes))
            values = dict(parser.attributes)
            if any(arguments):
                values = dict.fromkeys(values, flow.unknown("a list of arguments"))
            parsed = flow.record("argparse.Namespace", [], values, None)
            return parsed if name == "parse_args" else [parsed, []]
        return flow.unknown(f"`{name}()`")

    def _default(self, flag: str, keywords: Scope) -> Any:
        if "default" in keywords:
            default, kind = keywords["default"], keywords.get("type")
            is_converted = isinstance(default, str) and kind
            return self._flow.call(kind, [default], {}) if is_converted else default
        if keywords.get("required") or not flag.startswith("-"):
            return Unknown(f"the argument {flag[:60]!r}")
        action = keywords.get("action")
        return _SWITCHES.get(action) if isinstance(action, str) else None


def _is_own(kind: object) -> bool:
    return isinstance(kind, Class) and kind.path.startswith("class ")
