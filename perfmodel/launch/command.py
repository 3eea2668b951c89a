"""The user's own command: which jobs it can run, and its words for each."""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from perfmodel.launch.launcher import Refused
from perfmodel.spec.errors import BadInput, either, nearest
from perfmodel.spec.fields import BARE_NAMES, FIELDS, value_of
from perfmodel.spec.job import Job

JOB_FILE = "job"  # {job} stands for the path of the whole job, as JSON
CONFIG = "config"  # {config} for that of a copy of the user's file, with the job written into it
OF_THE_NODE = ("node_rank", "master_addr", "master_port")  # filled in where the command starts
# Braces around anything but a name stay as they are, so that JSON and ${VAR} can be arguments.
_PLACE = re.compile(r"\{\{([A-Za-z_][\w.]*)\}\}|(?<!\$)\{([A-Za-z_][\w.]*)\}")
_SHELL_WORDS = {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1", "&>"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_BATCH = {"training.micro_batch", "training.grad_accum", "training.global_batch"}
_PREPARING_S = 3000.0  # a framework may first fetch a model, and tokenise a whole data set


class Copy(Struct, frozen=True, kw_only=True):
    job: Job  # as the copy reads
    path: Path
    named: dict[str, Path]  # copies of the user's other files, by the command's word for each
    environment: dict[str, str]


class Copies(Protocol):
    """Writes jobs into copies of the user's own file."""

    fields: frozenset[str]
    has_srun: bool

    def refusal(self, job: Job) -> str | None: ...

    def write(self, job: Job, folder: Path, placed: Collection[str]) -> Copy: ...


class Order(Struct, frozen=True, kw_only=True):
    """One run of the command. Its job, its output and what was measured lie in `folder`."""

    words: list[str]
    environment: dict[str, str]
    folder: str
    timeout_s: float


class Command:
    """`base` is the job that the command runs when nothing is changed.

    `fields` are the job fields that the command can vary. A job that differs from `base` in any
    other is refused: the script would run something else than its label says. With
    `fixes_batch`, the script's own config states the global batch, and it derives the accumulation.
    """

    def __init__(
        self, text: str, base: Job, fixes_batch: bool = False, copies: Copies | None = None
    ) -> None:
        self._words, self._base, self._copies = words_of(text), base, copies
        names = places_in(text)
        self._places = {name: _field(name) for name in names - {JOB_FILE, CONFIG, *OF_THE_NODE}}
        self.placed = frozenset(self._places.values())
        self.fields = frozenset(FIELDS) if JOB_FILE in names else self.placed
        if copies:
            self.fields = copies.fields | self.placed
        self.keeps_batch = fixes_batch and not self.fields & (_BATCH - {"training.micro_batch"})
        # The batch size that the script works out by itself, given at most one of the three.
        knows_batch = self.keeps_batch or "training.global_batch" in self.fields
        self._derived = "training.grad_accum" if knows_batch else "training.global_batch"
        self.has_srun = "srun" in self._words or bool(copies and copies.has_srun)

    def refusal(self, job: Job) -> str | None:
        if reason := self._copies.refusal(job) if self._copies else self._untold(job):
            return reason
        unset = [name for name in self._places.values() if value_of(job, name) is None]
        return f"{unset[0]} is not set, but the command has a place for it." if unset else None

    def order(self, job: Job, folder: Path, timeout_s: float) -> Order:
        """Write what the command reads into `folder`. Raises Refused."""
        if reason := self.refusal(job):
            raise Refused(reason)
        values = {place: _text(value_of(job, name)) for place, name in self._places.items()}
        values[JOB_FILE] = str(job_file(folder))
        words, environment = self._words, {}
        if self._copies:
            copy = self._copies.write(job, folder, self.placed)
            values[CONFIG], environment = str(copy.path), dict(copy.environment)
            words = [_with_copy(word, copy.named) for word in words]
            job, timeout_s = copy.job, timeout_s + _PREPARING_S
        job_file(folder).write_text(json.dumps(job.to_dict()))
        words = [_filled(word, values) for word in words]
        while _ASSIGNMENT.match(words[0]):
            name, _, environment[name] = words.pop(0).partition("=")
        return Order(words=words, environment=environment, folder=str(folder), timeout_s=timeout_s)

    def _untold(self, job: Job) -> str | None:
        # dp follows from the GPUs, and any two of the batch's sizes settle the third.
        told = self.fields | {"parallel.dp"}
        if "parallel.dp" in self.fields:
            told |= {"hardware.gpus"}
        told |= _BATCH if len(told & _BATCH) > 1 else {self._derived}
        if self.fields & {"model.hidden", "model.heads"}:
            told |= {"model.head_dim"}
        if "model.name" in self.fields and job.model.name != self._base.model.name:
            told |= {name for name in FIELDS if name.startswith("model.")}
        for name in FIELDS:
            if name not in told and (value := value_of(job, name)) != value_of(self._base, name):
                return f"{name} is {_text(value)}, but the command has no {{{name}}} to say so."
        return None


def job_file(folder: Path) -> Path:
    return folder / "job.json"


def places_in(command: str) -> set[str]:
    return {match[2] for word in words_of(command) for match in _PLACE.finditer(word) if match[2]}


def _filled(word: str, values: Mapping[str, str]) -> str:
    """A value fills its place inside one argument, whatever it holds."""
    return _PLACE.sub(
        lambda match: f"{{{match[1]}}}" if match[1] else values.get(match[2], match[0]), word
    )


def _with_copy(word: str, copies: Mapping[str, Path]) -> str:
    flag, equals, value = word.rpartition("=")
    return f"{flag}{equals}{copies.get(value, value)}"


def words_of(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(f"--command cannot be split into arguments: {str(error).lower()}.") from None
    if all(_ASSIGNMENT.match(word) for word in words) or "\0" in command:
        raise BadInput('--command names no program. Try "python train.py --batch {micro_batch}".')
    if operator := next((word for word in words if word in _SHELL_WORDS), None):
        raise BadInput(f"--command holds {operator}, but no shell runs it. Put that in a script.")
    return [os.path.expanduser(word) for word in words]  # noqa: PTH111 (a word may be no path)


def _field(place: str) -> str:
    name = "model.name" if place == "model" else place
    if name in FIELDS or name in BARE_NAMES:
        return BARE_NAMES.get(name, name)
    hints = either(f"{{{hint}}}" for hint in nearest(name.rpartition(".")[2], BARE_NAMES))
    raise BadInput(
        f"--command: {{{place[:60]}}} is not a job field. "
        + (f"Did you mean {hints}? " if hints else "")
        + "Double the braces to keep them as they are."
    )


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
