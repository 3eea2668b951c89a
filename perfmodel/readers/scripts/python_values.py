"""What a Python expression stands for when its script is read and not run.

Numbers, text, lists and dicts stand for themselves. Operators work on small ones only.
"""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

REST = "**"  # among keywords or a dict's keys: others that only the run knows
MOST_ITEMS = 1000
_LONGEST_TEXT = 10_000
_LARGEST = 1 << 63
_HIGHEST_POWER = 64
_MOST_OPTIONS = 8
_SHORT_FORMAT = re.compile(r"\D*(\d{1,2}(\D+\d{1,2})?\D*)?")

Scope = dict[Any, Any]


@dataclass(eq=False)
class Unknown:
    """A value that only the run knows."""

    origin: str  # where it comes from, for messages
    options: Sequence[Any] = ()  # it is one of these, where branches differ


@dataclass(eq=False)
class Symbol:
    """Something imported, or an attribute of what is not followed."""

    path: str
    owner: Any = None


@dataclass(eq=False)
class Call:
    """A call of code that is not in the script, and the object that it returns."""

    path: str
    place: str
    arguments: Sequence[Any] = ()
    keywords: Scope = field(default_factory=dict)
    owner: Any = None  # whose method it is
    doubts: tuple[str, ...] = ()  # the conditions on which it is made
    own_class: "Class | None" = None
    attributes: Scope = field(init=False)  # the keywords, and what was assigned since

    def __post_init__(self) -> None:
        self.attributes = dict(self.keywords)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def argument(self, position: int, *names: str) -> Any:
        given = [self.keywords[name] for name in names if name in self.keywords]
        return next(iter([*given, *self.arguments[position:]]), None)


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.Lambda
    scopes: list[Scope]
    defaults: Scope
    cell: str
    bound: Sequence[Any] = ()  # `self`


@dataclass(eq=False)
class Class:
    path: str  # that of its imported base, if it has one
    members: Scope


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
BUILTINS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (int, float, str, bool, len, min, max, abs)},
    **dict.fromkeys(("list", "tuple", "set"), list),
    "round": lambda number: round(number),
    "pathlib.Path": str,
    "os.path.join": lambda *parts: "/".join(parts),
}
TEXT_METHODS = frozenset({"lower", "upper", "strip", "split", "startswith", "endswith"})


def size_of(value: object) -> int | None:
    """How many items plain data holds. None if it holds anything else, or too much."""
    waiting, count = [value], 0
    while waiting:
        item, count = waiting.pop(), count + 1
        if isinstance(item, list | dict):
            if count + len(waiting) + len(item) > MOST_ITEMS:
                return None
            waiting += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str):
            if len(item) > _LONGEST_TEXT:
                return None
        elif item is not None and not (isinstance(item, int | float) and abs(item) < _LARGEST):
            return None
    return count


def applied(function: Callable[..., Any], values: Sequence[Any], otherwise: Unknown) -> Any:
    """The result of one of the functions above, if it and its arguments are small and plain."""
    if size_of(list(values)) is None or _would_be_huge(function, values):
        return otherwise
    try:
        result = function(*values)
    except (TypeError, ValueError, ArithmeticError, LookupError):
        return otherwise
    return otherwise if size_of(result) is None else result


def _would_be_huge(function: Callable[..., Any], values: Sequence[Any]) -> bool:
    numbers = [abs(value) for value in values if isinstance(value, int | float)]
    if function in (operator.pow, operator.lshift):
        return len(numbers) < len(values) or numbers[1] > _HIGHEST_POWER
    if function is operator.mul and len(numbers) == 1:
        return numbers[0] > MOST_ITEMS
    if function is format:
        return not _SHORT_FORMAT.fullmatch(str(values[1])[:_HIGHEST_POWER])
    return function is operator.mod and isinstance(values[0], str)


def truth_of(value: object) -> bool | None:
    """None if only the run can tell. A config object is true, as most objects are."""
    if isinstance(value, Call):
        return True if value.own_class or value.name.endswith(("Config", "Arguments")) else None
    if isinstance(value, Unknown | Symbol) or (isinstance(value, dict) and REST in value):
        return None
    return bool(value)


def one_of(values: Sequence[Any], origin: str) -> Any:
    """What a name holds after branches that gave it these values."""
    first = values[0]
    if all(_same(first, other) for other in values[1:]):
        return first
    options = [option for value in values for option in options_of(value)]
    return Unknown(origin, options if len(options) <= _MOST_OPTIONS else ())


def options_of(value: object) -> Sequence[Any]:
    return (isinstance(value, Unknown) and value.options) or [value]


def _same(first: object, second: object) -> bool:
    if isinstance(first, Symbol) and isinstance(second, Symbol):
        return first.path == second.path and first.owner is second.owner
    return first is second or (size_of([first, second]) is not None and first == second)


def origin_of(value: object) -> str:
    """Where a value that is not plain comes from."""
    if isinstance(value, list):
        value = next((item for item in value if size_of(item) is None), None)
    if isinstance(value, Call):
        return f"`{value.name}(...)` ({value.place})"
    if isinstance(value, Symbol):
        return f"`{'.'.join(value.path.split('.')[-2:])}`"
    return value.origin if isinstance(value, Unknown) else "a value that is not followed"
