"""A candidate as a copy of the user's own files, for the `{config}` of their command."""

import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perfmodel.collect.candidates import USUAL
from perfmodel.launch.command import Copy
from perfmodel.launch.launcher import Unwritable
from perfmodel.readers.config_keys import Keys
from perfmodel.readers.formats import JOB
from perfmodel.readers.frameworks.megatron_layout import argument
from perfmodel.readers.merge import ACCUM, DP, ENGINE, GLOBAL, GPUS
from perfmodel.readers.overrides import told_apart
from perfmodel.readers.own_files import OwnFiles, path_of, with_named
from perfmodel.readers.read import load_all, with_fragments_placed
from perfmodel.readers.scripts.flag_edits import plain_name
from perfmodel.readers.trial_keys import trial_environment, trial_keys
from perfmodel.readers.write_back import allowed_values, can_run, expressible, keys_to_write
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import BadInput, InvalidJob
from perfmodel.spec.fields import FIELDS, value_of
from perfmodel.spec.files import read_text
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_draft

EVAL_BATCH = "training.eval_batch"
_HARDWARE = frozenset(name for name in FIELDS if name.startswith("hardware."))
_MODEL = frozenset(name for name in FIELDS if name.startswith("model."))
_ALWAYS_COMPARED = {DP, GLOBAL, GPUS, *_MODEL - {"model.name"}}
_ONLY_STEPS = ("max_steps", "save_strategy")  # a command may overrule these, and harm nothing
_SRUN = re.compile(r"^[^#\n]*\bsrun\b", re.MULTILINE)


class ConfigCopies:
    """`draft` is what the files and the overrides say, and `words` are the command's.

    With `any_layout`, a candidate may have another engine, which needs more than the user's stack.
    """

    def __init__(
        self,
        files: Sequence[str],
        overrides: Mapping[str, Any],
        draft: Draft,
        words: Sequence[str],
        any_layout: bool,
    ) -> None:
        self._writable = expressible(draft) - _HARDWARE - _MODEL - {DP, GLOBAL, EVAL_BATCH}
        self.fields = self._writable if any_layout else self._writable & USUAL
        # An override that the file has a key for is written into each copy.
        self._overrides = {name: draft.fields[name] for name in _HARDWARE & draft.fields.keys()}
        loaded = [load_all(file) for file in files]
        sources = with_fragments_placed([source for parts in loaded for source in parts])
        fields, self._set_keys = told_apart(sources, overrides)
        self._overrides |= {name: fields[name] for name in fields if name not in self._writable}
        self._files = OwnFiles(loaded, self._set_keys | self._overrides)
        self._draft, self._own = draft, resolve_draft(draft).job
        self._as_written = resolve_draft(self._files.draft).job
        self._words = words
        self._named = {
            text: path_of(source)
            for source in self._files.given
            for text in (word.rpartition("=")[2] for word in words)
            if _is_file_at(text, path_of(source))
        }
        launched = [each for each in self._files.given if path_of(each) in self._named.values()]
        self._launched = {
            path_of(each) for top in (self._files.main, *launched) for each in with_named(top)
        }
        self.is_script = self._files.main.is_script
        self.has_srun = self.is_script and bool(_SRUN.search(read_text(path_of(self._files.main))))

    def check(self, placed: Collection[str]) -> None:
        """Raises BadInput unless the user's own job can be run from a copy, and do no harm."""
        with tempfile.TemporaryDirectory(prefix="perfmodel-") as folder:
            self._check_words(Path(folder))
            self.write(self._own, Path(folder), placed)

    def refusal(self, job: Job) -> str | None:
        """What is known without writing anything."""
        own = self._own
        if ENGINE not in self.fields and job.parallel.engine != own.parallel.engine:
            return f"{ENGINE} is {job.parallel.engine}, but these runs keep the file's own."
        for name, values in allowed_values(self._draft).items():
            if (value := value_of(job, name)) not in (*values, value_of(own, name)):
                return f"{name} is {value}, which the framework doesn't have."
        if can_run(self._draft, own) and not can_run(self._draft, job):
            return "The framework cannot combine these settings."
        return None

    def write(self, job: Job, folder: Path, placed: Collection[str]) -> Copy:
        """The command itself gives the `placed` fields. Raises Unwritable."""
        out, scratch = folder / "config" / path_of(self._files.main).name, folder / "output"
        out.parent.mkdir()
        overrides = self._overrides | {name: value_of(job, name) for name in (GPUS, *placed)}
        try:
            keys = self._keys(job)
            # Apart from the trial's keys, as a reader takes hints from the names that they change.
            found = self._job_in(job, self._files.write(keys, out), overrides)
            trial = self._trial_keys(scratch)
            copies = self._files.write(keys | trial, out)
            self._check_trial(copies, overrides, scratch)
        except InvalidJob as error:
            raise Unwritable(str(error)) from None
        named = {text: copies[path] for text, path in self._named.items() if path in copies}
        return Copy(
            job=without_evaluation(found),
            path=out,
            named=named,
            environment=trial_environment(scratch),
        )

    def _keys(self, job: Job) -> Keys:
        was, draft = self._as_written, self._files.draft
        change = {
            name: value_of(job, name)
            for name in FIELDS
            if name in (*self._writable, GPUS)
            and (name == ACCUM or value_of(job, name) != value_of(was, name))
        }
        keys = self._set_keys | keys_to_write(draft, was, change)
        if draft.formats[0] != JOB:
            keys.pop(GPUS, None)  # the command has a place for it
        return keys

    def _trial_keys(self, scratch: Path) -> Keys:
        draft = self._files.draft
        keys = trial_keys(draft.formats[0], self._files.values(), scratch)
        if draft.formats[0] != "megatron":
            return keys
        return {key if ": " in key else argument(draft, key): item for key, item in keys.items()}

    def _job_in(self, job: Job, copies: Mapping[Path, Path], overrides: Keys) -> Job:
        """`job`, with what the framework then does by itself, as DeepSpeed overlaps at stage 3."""
        if unused := sorted(copies.keys() - self._launched):
            raise InvalidJob(f"{unused[0]} must change too, but --command doesn't name it.")
        found = resolve_draft(OwnFiles(self._files.read_back(copies), overrides).draft).job
        for name in sorted(self._writable | _ALWAYS_COMPARED):
            if value_of(found, name) != value_of(job, name):
                raise InvalidJob(
                    f"{self._files.main.name}: a copy for {name} {value_of(job, name)} reads as "
                    f"{value_of(found, name)}. Write that value in the file itself."
                )
        return found

    def _check_trial(self, copies: Mapping[Path, Path], overrides: Keys, scratch: Path) -> None:
        """A script may take a flag from a file that it sources, where no copy reaches."""
        values = OwnFiles(self._files.read_back(copies), overrides).values()
        for key, wanted in trial_keys(self._files.draft.formats[0], values, scratch).items():
            if not _same(values.get(key), wanted):
                raise InvalidJob(
                    f"{self._files.main.name}: {key} cannot be changed in a copy, so a trial might "
                    "harm your own run. Write it out in this file, or leave it out."
                )

    def _check_words(self, scratch: Path) -> None:
        flags: Keys = {}
        for word, following in zip(self._words, [*self._words[1:], "--"], strict=True):
            name, equals, value = word.partition("=")
            if equals or name.startswith("--"):
                flags[plain_name(name)] = value or following.startswith("--") or following
        for key, wanted in trial_keys(self._files.draft.formats[0], flags, scratch).items():
            if key in flags and key not in _ONLY_STEPS and not _same(flags[key], wanted):
                raise BadInput(
                    f"--command sets {key}, which would overrule the copy that keeps a trial from "
                    "saving, resuming and reporting. Leave it out."
                )


def without_evaluation(job: Job) -> Job:
    """The job as a copy runs it."""
    return replace(job, training=replace(job.training, eval_batch=None))


def _same(found: object, wanted: object) -> bool:
    """A flag's value is text, and a switch that is off may be left out."""
    if wanted is None or wanted is False:
        return str(found).lower() in ("none", "false")
    return str(found).lower() == str(wanted).lower()


def _is_file_at(text: str, path: Path) -> bool:
    try:
        return path.samefile(text)
    except OSError:
        return False
