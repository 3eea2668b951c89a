"""Follow a Python script's statements without running them, and list the calls that it makes.

Where only the run can choose a branch, each is followed, and what they set differently is unknown.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from perfmodel.readers.scripts.python_library import Library
from perfmodel.readers.scripts.python_text import MOST_DEPTH, TOO_DEEP, Cell
from perfmodel.readers.scripts.python_values import (
    MOST_ITEMS,
    OPERATORS,
    REST,
    Call,
    Class,
    Function,
    Scope,
    Symbol,
    Unknown,
    applied,
    one_of,
    size_of,
    truth_of,
)

MOST_STEPS = 100_000
_ABSENT = object()
_GLOBALS = "global names"  # in a function's scope, under a name that no variable can have
_RETURNED = "returned values"
_LONGEST_PATH, _LONGEST_QUOTE = 200, 60


class PastLimit(Exception):
    """The script is too much to follow."""


class Flow:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.library = Library(self)
        self.module: Scope = {"__name__": "__main__"}
        self.doubts: tuple[str, ...] = ()  # the conditions on which this place is reached
        self.place = ""
        self._scopes = [self.module]
        self._cell = ""
        self._steps = self._depth = 0
        self._active: list[ast.AST] = []
        self._entered: set[ast.AST] = set()
        self._journal: list[tuple[Scope, Any, Any]] = []  # what was overwritten

    def follow(self, cells: Sequence[Cell]) -> None:
        for cell in cells:
            self._cell = cell.place
            self._block(cell.body or [])

    def uncalled(self) -> list[Function]:
        """The script's functions that nothing has called, the last first."""
        functions = [each for each in self.module.values() if isinstance(each, Function)]
        return [each for each in reversed(functions) if each.node not in self._entered]

    def store(self, scope: Scope, key: Any, value: Any) -> None:
        self.spend(1)
        self._journal.append((scope, key, scope.get(key, _ABSENT)))
        scope[key] = value

    def update(self, scope: Scope, more: Any) -> None:
        """`more` may be a dict that only the run knows, and then any value may have changed."""
        if not isinstance(more, dict) or REST in more:
            for key in {*scope, REST}:
                self.store(scope, key, self.unknown("an update"))
        for key, value in list(more.items()) if isinstance(more, dict) else ():
            self.store(scope, key, value)

    def unknown(self, what: str) -> Unknown:
        return Unknown(f"{what} ({self.place})")

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise PastLimit(f"following it takes more than {MOST_STEPS:,} steps")

    def apply(self, function: Callable[..., Any], *values: Any) -> Any:
        self.spend(
            sum(size_of(each) or MOST_ITEMS for each in values if type(each) in (list, dict))
        )
        cause = next((each for each in values if isinstance(each, Unknown)), None)
        otherwise = Unknown(cause.origin) if cause else self.unknown("an expression")
        return applied(function, values, otherwise)

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self.spend(1)
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise PastLimit(TOO_DEEP)
        yield
        self._depth -= 1

    def _block(self, body: Sequence[ast.stmt]) -> bool:
        """Returns whether it ends its function."""
        with self._deeper():
            return any(map(self._statement, body))

    def _statement(self, node: ast.stmt) -> bool:
        self.spend(1)
        self.place = f"{self._cell}line {node.lineno}"
        match node:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value):
                self._assign(target, self._value(value) if value else self.unknown("no default"))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._operation(op, self._value(target), self._value(value)))
            case ast.Import(names):
                for alias in names:
                    top = alias.name.partition(".")[0]
                    self._bind(alias.asname or top, Symbol(alias.name if alias.asname else top))
            case ast.ImportFrom(module, names):
                for alias in names:
                    self._bind(alias.asname or alias.name, Symbol(f"{module}.{alias.name}"))
            case ast.FunctionDef(name):
                self._bind(name, self._function(node))
            case ast.ClassDef(name):
                self._bind(name, self._class(node))
            case ast.Global(names):
                self._scopes[0].setdefault(_GLOBALS, set()).update(names)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, self.unknown("del"))
            case ast.Return(value):
                self._scopes[0].setdefault(_RETURNED, []).append(value and self._value(value))
                return True
            case ast.Raise():  # one that is certain asks for an argument, and is passed over
                return bool(self.doubts)
            case _:
                return self._compound(node)
        return False

    def _compound(self, node: ast.stmt) -> bool:
        match node:
            case ast.If(test, body, orelse):
                if (truth := truth_of(self._value(test))) is not None:
                    return self._block(body if truth else orelse)
                return self._branches(self._condition(test), body, orelse)
            case ast.With(items, body):
                for item in items:
                    result = self._value(item.context_expr)
                    if item.optional_vars:
                        self._assign(item.optional_vars, result)
                return self._block(body)
            case ast.Try(body, handlers, orelse, finalbody):
                doubt, ends = f"an exception ({self.place})", self._block(body)
                self._branches(doubt, orelse, *(each.body for each in handlers))
                return self._block(finalbody) or ends
            case ast.Match(_, cases):
                self._branches(f"a match ({self.place})", [], *(each.body for each in cases))
            case ast.For(body=body) | ast.While(body=body):
                doubt, start = f"a loop ({self.place})", len(self._journal)
                if isinstance(node, ast.For):
                    self._assign(node.target, Unknown(doubt))
                self._branches(doubt, body, [], is_loop=True)
                self._branches(doubt, node.orelse, [])
                for scope, key, _ in self._journal[start:]:  # a second round may differ
                    if size_of(scope.get(key, _ABSENT)):
                        self.store(scope, key, Unknown(doubt))
        return False

    def _condition(self, test: ast.expr) -> str:
        self.spend(size := sum(1 for _ in ast.walk(test)))
        with suppress(ValueError):  # a number too long to print
            if size < _LONGEST_QUOTE:
                return f"the condition `{ast.unparse(test)[:_LONGEST_QUOTE]}` ({self.place})"
        return f"a condition ({self.place})"

    def _branches(self, doubt: str, *bodies: Sequence[ast.stmt], is_loop: bool = False) -> bool:
        outer, returns = self.doubts, len(self._scopes[0].get(_RETURNED, ()))
        places: dict[tuple[int, Any], Scope] = {}
        outcomes, endings = [], []
        for body in bodies:
            self.doubts = (*outer, doubt)
            start = len(self._journal)
            left: Scope = {}
            endings.append(self._block(body) and not is_loop)
            while len(self._journal) > start:
                scope, key, old = self._journal.pop()
                places[id(scope), key] = scope
                left.setdefault((id(scope), key), scope.pop(key, _ABSENT))
                if old is not _ABSENT:
                    scope[key] = old
            outcomes.append(left)
        may_have_left = len(self._scopes[0].get(_RETURNED, ())) > returns
        self.doubts = (*outer, doubt) if may_have_left else outer
        self.spend(len(outer))
        for at, scope in places.items():
            is_local = scope is self._scopes[0] and not all(endings)
            values = [
                left.get(at, scope.get(at[1], _ABSENT))
                for left, ends in zip(outcomes, endings, strict=True)
                if not (ends and is_local)
            ]
            self.spend(len(bodies) + sum(size_of(value) or 0 for value in values))
            if is_local or scope is self.module:  # a variable that is not set cannot be used
                values = [value for value in values if value is not _ABSENT]
            if values:
                values = [None if value is _ABSENT else value for value in values]
                self.store(scope, at[1], one_of(values, doubt))
        return all(endings)

    def _bind(self, name: str, value: Any) -> None:
        local = self._scopes[0]
        self.store(self.module if name in local.get(_GLOBALS, ()) else local, name, value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, value)
            case ast.Tuple(targets) | ast.List(targets):
                if not (isinstance(value, list) and len(value) == len(targets)):
                    # Loaders return the model first, and then its tokenizer.
                    first = value if isinstance(value, Call) else self.unknown("unpacking")
                    value = [first, *(self.unknown("unpacking") for _ in targets[1:])]
                for inner, item in zip(targets, value, strict=False):
                    self._assign(inner, item)
            case ast.Attribute(_, "requires_grad"):
                self.calls.append(Call("requires_grad_", self.place, [value]))
            case ast.Attribute(inner, name):
                self.set_item(self._value(inner), name, value)
            case ast.Subscript(inner, index):
                self.set_item(self._value(inner), self._value(index), value)

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, list):
            owner.append(self.unknown("a list that is changed"))
        elif (scope := self.library.contents(owner)) is not None:
            self.update(scope, {key: value} if isinstance(key, str | int) else None)

    def _function(self, node: ast.FunctionDef | ast.Lambda) -> Function:
        listed = node.args
        self.spend(len(listed.posonlyargs) + len(listed.args) + len(listed.kwonlyargs))
        pairs = [
            *zip([*listed.posonlyargs, *listed.args][::-1], listed.defaults[::-1], strict=False),
            *zip(listed.kwonlyargs, listed.kw_defaults, strict=True),
        ]
        defaults = {each.arg: self._value(default) for each, default in pairs if default}
        return Function(node, self._scopes, defaults, self._cell)

    def _class(self, node: ast.ClassDef) -> Class:
        made = Class(f"class {node.name}", {})
        for base in map(self._value, reversed(node.bases)):
            if isinstance(base, Class | Symbol):
                made.path = base.path
                self.update(made.members, base.members if isinstance(base, Class) else {})
        outer, self._scopes = self._scopes, [made.members, *self._scopes]
        self._block(node.body)
        self._scopes = outer
        for member in made.members.values():
            if isinstance(member, Function) and member.scopes[0] is made.members:
                member.scopes = outer
        return made

    def _value(self, node: ast.expr) -> Any:
        with self._deeper():
            return self._expression(node)

    def _expression(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return next((each[name] for each in self._scopes if name in each), Symbol(name))
            case ast.Attribute(inner, name):
                return self.attribute(self._value(inner), name)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return self._items(items)
            case ast.Dict(keys, values):
                found: Scope = {}
                for key, item in zip(keys, map(self._value, values), strict=True):
                    if key:
                        self.set_item(found, self._value(key), item)
                    else:
                        self.update(found, item)
                return self._settled(found)
            case ast.Subscript(inner, index):
                return self.library.item(self._value(inner), self._value(index))
            case ast.UnaryOp(ast.Not(), operand):
                truth = truth_of(self._value(operand))
                return Unknown(self._condition(operand)) if truth is None else not truth
            case ast.UnaryOp(op, operand):
                return self._operation(op, self._value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operation(op, self._value(left), self._value(right))
            case ast.BoolOp(op, values):
                return self._first_that_is(isinstance(op, ast.Or), values)
            case ast.IfExp(test, body, orelse):
                if (truth := truth_of(self._value(test))) is not None:
                    return self._value(body if truth else orelse)
                outer, self.doubts = self.doubts, (*self.doubts, self._condition(test))
                result = one_of([self._value(body), self._value(orelse)], self.doubts[-1])
                self.doubts = outer
                return result
            case ast.JoinedStr(values):
                return self.apply("".join, self._items(values))
            case ast.FormattedValue(inner, -1, spec):
                return self.apply(format, self._value(inner), self._value(spec) if spec else "")
            case ast.NamedExpr(target, inner):
                self._assign(target, result := self._value(inner))
                return result
            case ast.Lambda():
                return self._function(node)
            case ast.Call():
                return self._call(node)
        return self.unknown("an expression")

    def _settled(self, made: Scope) -> Scope:
        """A new dict holds its values whichever branch made it."""
        while self._journal and self._journal[-1][0] is made:
            self._journal.pop()
        return dict(made)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                more = self._value(node.value)
                items += more if isinstance(more, list) else [self.unknown("unpacking")]
                self.spend(len(items))
            else:
                items.append(self._value(node))
        return items

    def _first_that_is(self, wanted: bool, nodes: Sequence[ast.expr]) -> Any:
        possible = []
        for node in nodes:
            truth = truth_of(value := self._value(node))
            if truth is not (not wanted) or node is nodes[-1]:
                possible.append(value)
            if truth is wanted:
                if isinstance(value, bool):  # as a condition, it is settled whatever came before
                    return value
                break
        return one_of(possible, f"an expression ({self.place})")

    def _operation(self, op: ast.AST, *values: Any) -> Any:
        if isinstance(op, ast.BitOr) and isinstance(values[0], dict):
            self.update(merged := dict(values[0]), values[1])
            self.spend(len(merged))
            return self._settled(merged)
        if isinstance(op, ast.Is | ast.IsNot) and values[1] is None and truth_of(values[0]):
            return isinstance(op, ast.IsNot)
        if type(op) in OPERATORS:
            return self.apply(OPERATORS[type(op)], *values)
        return self.unknown("an expression")

    def attribute(self, owner: Any, name: str) -> Any:
        found = self.library.contents(owner) if isinstance(owner, Call | Class) else None
        if found and name in found:
            member = found[name]
            if not (isinstance(member, Function) and isinstance(member.node, ast.FunctionDef)):
                return member
            marks = {getattr(each, "id", "") for each in member.node.decorator_list}
            takes_owner = "classmethod" in marks or isinstance(owner, Call)
            bound = [owner] * (takes_owner and "staticmethod" not in marks)
            method = Function(member.node, member.scopes, member.defaults, member.cell, bound)
            return self.enter(method, [], {}) if "property" in marks else method
        if isinstance(owner, Symbol):
            return Symbol(f"{owner.path[-_LONGEST_PATH:]}.{name}", owner.owner)
        return Symbol(name, owner)

    def _call(self, node: ast.Call) -> Any:
        function, arguments = self._value(node.func), self._items(node.args)
        keywords: Scope = {}
        for keyword in node.keywords:
            value = self._value(keyword.value)
            if keyword.arg:
                keywords[keyword.arg] = value
            else:
                keywords |= value if isinstance(value, dict) else {REST: value}
                self.spend(len(keywords))
        self.place = f"{self._cell}line {node.lineno}"
        return self.call(function, arguments, keywords)

    def call(self, function: Any, arguments: list[Any], keywords: Scope) -> Any:
        if isinstance(function, Function):
            return self.enter(function, arguments, keywords)
        if isinstance(function, Symbol):
            return self.library.call(function, arguments, keywords)
        if not isinstance(function, Class):  # such as a tokenizer
            return self.record("__call__", arguments, keywords, function)
        self.spend(len(function.members))
        constructor = function.members.get("__init__")
        fields = {} if constructor else dict(zip(function.members, arguments, strict=False))
        if "Trainer" in function.path:
            fields = {}
        made = self.record(function.path, arguments, function.members | fields | keywords)
        made.own_class = function
        if constructor:
            self.call(self.attribute(made, "__init__"), arguments, keywords)
        elif "__post_init__" in function.members:
            self.call(self.attribute(made, "__post_init__"), [], {})
        return made

    def record(self, path: str, arguments: list[Any], keywords: Scope, owner: Any = None) -> Call:
        self.calls.append(Call(path, self.place, arguments, keywords, owner, self.doubts))
        return self.calls[-1]

    def enter(self, function: Function, arguments: list[Any], keywords: Scope) -> Any:
        node, listed = function.node, function.node.args
        if node in self._active:
            return self.unknown("a function that calls itself")
        names = [each.arg for each in (*listed.posonlyargs, *listed.args, *listed.kwonlyargs)]
        self.spend(len(names))
        local: Scope = {name: Unknown(f"the argument `{name}`") for name in names}
        if REST not in keywords:
            local |= function.defaults
        local |= dict(zip(names, [*function.bound, *arguments], strict=False))
        local |= {name: keywords[name] for name in names if name in keywords}
        if listed.kwarg:
            local[listed.kwarg.arg] = {key: keywords[key] for key in keywords.keys() - {*names}}
        outer = self._scopes, self._cell, self.place, self.doubts
        self._scopes, self._cell = [local, *function.scopes], function.cell
        self._active.append(node)
        self._entered.add(node)
        if isinstance(node, ast.Lambda):
            results = [self._value(node.body)]
        else:
            results = [None] * (not self._block(node.body)) + local.get(_RETURNED, [])
        self._active.pop()
        self._scopes, self._cell, self.place, self.doubts = outer
        return one_of(results or [None], f"the branches of a function ({self.place})")
