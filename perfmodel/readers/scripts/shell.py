"""The commands that a shell script would run when launched with no arguments. Nothing is run.

A variable has the value that the shell would give it, or else a mark (see `shell_words`). Whatever
is not followed marks every variable that it may change: a branch that depends on the launch, a
loop, a function, `read`.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from perfmodel.readers.scripts.shell_conditions import sum_holds, test_holds
from perfmodel.readers.scripts.shell_syntax import (
    TRUE,
    Block,
    Command,
    Function,
    If,
    Loop,
    Node,
    parse,
)
from perfmodel.readers.scripts.shell_words import (
    ANY_MAY_BE_SET,
    Variables,
    assign,
    expanded,
    one_of,
)

Status = bool | None  # whether a command succeeds; None if only the launch can tell

FOLDER = "the folder"  # a key of the variables: where the script has moved to
_ARGUMENTS = ("#", "@", *"123456789")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.DOTALL)
_PREFIXES = ("env", "exec", "nohup", "command", "builtin")
_DECLARING = ("export", "local", "readonly", "declare", "typeset")
_READING = re.compile(r"(read|mapfile|readarray|getopts|printf -v) .*")
_SUCCEEDING = (":", "true", "echo", "printf", "mkdir", "module", "conda", "trap", "set", "shift")
_WRITING = re.compile(r"(cp|mv|tee) .*|(sed|yq|perl) (.* )?-\w*i.*")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
# What sets up Python or the cluster's tools is taken to leave the script's variables alone.
_SETS_UP = re.compile(
    r"(eval .*\b(conda|(micro)?mamba|pyenv|module)\b.*)|(source|\.) (/etc/.*|(.*/)?"
    r"(activate|conda\.sh|mamba\.sh|setup-env\.sh|\.(ba|z)shrc|\.(bash_)?profile)( .*)?)"
)
_SET_BY_BASH = ("HOSTNAME", "OSTYPE", "UID", "EUID", "RANDOM", "PWD", "BASH_VERSION")
_MOST_TEXT = 4_000_000
_MOST_COMMANDS = 50_000


class Launch(NamedTuple):
    """A program that the script starts."""

    words: list[str]
    variables: Variables
    is_sure: bool = True
    written: frozenset[str] = frozenset()  # files that the script has changed by then


class Script:
    """`sourced` gives the text of a file that is sourced, or None."""

    def __init__(
        self, environment: Mapping[str, str], sourced: Callable[[str], str | None], exits: bool
    ) -> None:
        self.launches: list[Launch] = []
        self.variables: Variables = {"#": "0", "@": ""} | {n: f"$({n})" for n in _SET_BY_BASH}
        self.inherited: set[str] = set()  # the environment's variables that the script names
        self.unset: set[str] = set()  # those that a condition took as empty
        self.is_running = True  # false after `exit`, `return`, `break` or `continue`
        self._environment, self._sourced, self._exits = environment, sourced, exits
        self._left: list[Variables] = []  # at each `return`, `break` or `continue`
        self._open_branches = 0
        self._functions: dict[str, list[Node]] = {}
        self._special: set[str] = set()  # integers, references and constants: never followed
        self._exported: set[str] = set()
        self._written: set[str] = set()
        self._starter: list[str] = []  # of the `bash -c` that is being followed, such as srun
        self._text = self._commands = 0

    def follow(self, text: str) -> Status:
        """Raises ValueError for a script that cannot be followed."""
        for name in self._environment.keys() & set(re.findall(r"\w+", text)) - self.inherited:
            self.inherited.add(name)
            self.variables.setdefault(name, self._environment[name])
        return self._run(parse(text))

    def _run(self, node: Node) -> Status:
        if not self.is_running:
            return None
        if isinstance(node, Command):
            return self._command(node)
        if isinstance(node, Block) and node.apart:
            return self._apart(lambda: self._run(Block(node.body)))
        if isinstance(node, Block):
            return [True, *map(self._run, node.body)][-1]
        if isinstance(node, If):
            truth = self._run(node.condition)
            if truth is None:
                return self._either(node.then, node.otherwise)
            return self._run(node.then if truth else node.otherwise)
        if isinstance(node, Function):
            earlier = self._functions.get(node.name, []) if self._open_branches else []
            self._functions[node.name] = [*earlier, node.body]
            return True
        self._loop(node)
        return None

    def _apart(self, run: Callable[[], Status]) -> Status:
        before, left, self._left = dict(self.variables), self._left, []
        status = run()
        self.variables, self._left, self.is_running = before, left, True
        return status

    def _either(self, *branches: Node) -> Status:
        if not self.is_running:
            return None
        before, ends, statuses = self.variables, [], set()
        self._open_branches += 1
        for branch in branches:
            self.variables, self.is_running = dict(before), True
            status = self._run(branch)
            if self.is_running:
                ends.append(self.variables)
                statuses.add(status)
        self._open_branches -= 1
        self._join(ends)
        return statuses.pop() if len(statuses) == 1 else None

    def _until_left(self, run: Callable[[], Status]) -> None:
        """Run a loop's turn, a function or a sourced file, and go on from wherever it is left."""
        first = len(self._left)
        run()
        self._join([*self._left[first:], *[self.variables] * self.is_running])

    def _join(self, ends: list[Variables]) -> None:
        self.is_running = bool(ends)
        if ends:
            names = {name for end in ends for name in end}
            self.variables = {name: one_of(name, [end.get(name) for end in ends]) for name in names}

    def _loop(self, loop: Loop) -> None:
        """The first turn of a `for` is followed. What any other turn changes is marked."""
        if loop.name:
            values = " ".join(map(self._expanded, loop.values)).split()
            if values and not re.search(r"[$*?{]", values[0]):
                assign(self.variables, loop.name, values.pop(0))
                self._until_left(lambda: self._run(loop.body))
            if not values:
                return
            self._mark([loop.name])
        elif self._run(loop.condition) is False:
            return
        before = None
        while self.is_running and before != self.variables:
            before = dict(self.variables)
            self._until_left(lambda: self._either(Block([loop.body, loop.condition]), TRUE))

    def _command(self, command: Command) -> Status:
        self._commands += 1
        if self._commands > _MOST_COMMANDS:
            raise ValueError(f"it runs past the limit of {_MOST_COMMANDS:,} commands")
        self._written.update(os.path.normpath(self._expanded(path)) for path in command.writes)
        words, assignments = list(command.words), []
        while words and (words[0] in _PREFIXES or _ASSIGNMENT.match(words[0])):
            if (word := words.pop(0)) not in _PREFIXES:
                assignments.append(word)
        if not words:
            for assignment in assignments if "env" not in command.words else ():
                self._assign(assignment, self.variables)
            return None if re.search(r"\$\((?!\()|`", " ".join(assignments)) else True
        if words[0] in ("[", "[[", "test"):
            return test_holds(words, self.variables, self.unset)
        if words[0].startswith("(("):
            return sum_holds(words[0][2:-2], self.variables)
        if words[0] in _DECLARING:
            return self._declare(words)
        texts = [self._expanded(word) for word in words]  # before the command's own assignments
        outside = {name: self.variables.get(name) for name in map(_assigned, assignments)}
        for assignment in assignments:
            self._assign(assignment, self.variables)
        exported, self._exported = self._exported, self._exported | outside.keys()
        lines = (" ".join(words).replace('"', ""), " ".join(texts))
        status = self._program(texts, any(map(_SETS_UP.fullmatch, lines)))
        self._exported = exported | (self._exported - outside.keys())
        self._restore(outside)
        self.is_running &= command.words[0] != "exec"
        return status

    def _program(self, texts: list[str], sets_up: bool) -> Status:
        words = [item.strip("'\"") for text in texts for item in text.split() if item != "\\"]
        name, *arguments = words or ["true"]
        line = " ".join(words)
        if name in self._functions:
            self._call(self._functions[name], texts[1:] if texts[0] == name else arguments)
        elif name == "eval":
            return self._evaluate(" ".join(texts[1:]), sets_up)
        elif name in ("source", ".") and arguments and not sets_up:
            text = self._sourced(arguments[0])
            self._until_left(lambda: self._mark_all() if text is None else self.follow(text))
        elif name in ("return", "break", "continue") or (name == "exit" and self._exits):
            self._left += [dict(self.variables)] * (name != "exit")
            self.is_running = False
        elif name == "let":
            return [None, *(sum_holds(text, self.variables) for text in texts[1:])][-1]
        elif name == "unset" and "-f" not in arguments:
            self._restore(dict.fromkeys(arguments))
            self._mark(word.partition("[")[0] for word in arguments if "[" in word)
        elif name in ("cd", "pushd"):
            self.variables[FOLDER] = "/".join([self.variables.get(FOLDER, "."), *arguments[-1:]])
        elif re.match(r"set (--|[^-+])", line) or (name == "shift" and self.variables["#"] != "0"):
            self._mark(_ARGUMENTS)
        elif name == "false" or (name == "getopts" and self.variables["#"] == "0"):
            return False
        elif _READING.fullmatch(line):
            self._mark([*filter(str.isidentifier, arguments), "REPLY", "OPTARG"])
            return None
        elif name not in (*_SUCCEEDING, "source", ".", "exit") or line.startswith("conda run "):
            return self._launch(texts, words)
        return None if name in self._functions else True

    def _launch(self, texts: list[str], words: list[str]) -> Status:
        if _WRITING.fullmatch(" ".join(words)):
            self._written.add(os.path.normpath(words[-1]))
            return None
        for at, text in enumerate(texts[:-1]):
            if re.fullmatch(r"-\w*c", text) and any(map(_SHELL.fullmatch, texts[:at])):
                starter = self._starter
                self._starter = [*starter, *" ".join(texts[: at - 1]).split()]
                self._apart(functools.partial(self._in_a_new_shell, texts[at + 1]))
                self._starter = starter
                return None
        is_sure, written = not self._open_branches, frozenset(self._written)
        self.launches.append(
            Launch([*self._starter, *words], dict(self.variables), is_sure, written)
        )
        return None

    def _in_a_new_shell(self, text: str) -> Status:
        """It is sure to have only the variables that were exported."""
        named = self.variables.keys() & set(re.findall(r"\$\{?(\w+)", text))
        self._mark(named - self._exported - self.inherited)
        return self._evaluate(text, sets_up=True)

    def _evaluate(self, text: str, sets_up: bool) -> Status:
        if re.search(r"(^|[;\n])\s*\$\([\w.?]+\)\s*($|[;\n])", text) and not sets_up:
            self._mark_all()
        return self.follow(re.sub(r"\n\s*(?=-)", " ", text))

    def _call(self, bodies: list[Node], arguments: list[str]) -> None:
        """`local` is not followed, so afterwards all that the function has changed is marked."""
        before, first = dict(self.variables), len(self._left)
        given = [str(len(arguments)), " ".join(arguments), *arguments]
        self._restore(dict.fromkeys(_ARGUMENTS) | dict(zip(_ARGUMENTS, given, strict=False)))
        self._until_left(lambda: self._either(*bodies) if bodies[1:] else self._run(bodies[0]))
        del self._left[first:]
        self._join([before, self.variables] * self.is_running)
        self._restore({name: before.get(name) for name in _ARGUMENTS})

    def _declare(self, words: list[str]) -> Status:
        options = {letter for word in words if word.startswith("-") for letter in word[1:]}
        before = dict(self.variables)  # all its words are written out before any is assigned
        for word in (word for word in words[1:] if not word.startswith("-")):
            name = _assigned(word)
            if words[0] == "export" or "x" in options:
                self._exported.add(name)
            if name != word:
                self._assign(word, before)
            elif not name.isidentifier():
                self._mark_all()
            elif words[0] == "local":
                self._restore({name: None})
            if options - set("axgr"):
                names = re.findall(r"[A-Za-z_]\w*", word)  # with what a reference refers to
                self._special.update(names)
                self._mark(names)
            elif words[0] == "readonly" or "r" in options:
                self._special.add(name)
        return True

    def _assign(self, word: str, variables: Variables) -> None:
        name, index, appends, value = _ASSIGNMENT.findall(word)[0]
        value = self._expanded(value, variables)
        if index or name in self._special:
            self._mark([name])
        else:
            assign(self.variables, name, self.variables.get(name, "") + value if appends else value)

    def _expanded(self, word: str, variables: Variables | None = None) -> str:
        text = expanded(word, variables or self.variables)
        self._text += len(text)
        if self._text > _MOST_TEXT:
            raise ValueError(f"its variables grow past the limit of {_MOST_TEXT:,} characters")
        return text

    def _restore(self, values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                self.variables.pop(name, None)
            else:
                self.variables[name] = value

    def _mark(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.variables[name] = one_of(name, [self.variables.get(name), None])

    def _mark_all(self) -> None:
        self._mark(name for name in self.variables if re.fullmatch(r"(?!SLURM_)[A-Za-z_]\w*", name))
        self.variables[ANY_MAY_BE_SET] = ""


def _assigned(word: str) -> str:
    return found[1] if (found := _ASSIGNMENT.match(word)) else word
