"""`plan --write-config`: a copy of the user's own file, with the winner written into it."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from perfmodel.api import read_draft
from perfmodel.cli.plan_files import checked
from perfmodel.planning.variants import differences
from perfmodel.readers.config_keys import Keys
from perfmodel.readers.formats import JOB, LAUNCHERS, MODEL_CONFIG
from perfmodel.readers.merge import ACCUM, DP, GLOBAL, GPUS, NODES
from perfmodel.readers.overrides import REMOVED, told_apart
from perfmodel.readers.own_files import OwnFiles
from perfmodel.readers.read import load_all, with_fragments_placed
from perfmodel.readers.source import Source, python_at
from perfmodel.readers.write_back import expressible, keys_to_write
from perfmodel.spec.amount import MEAN
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import BadInput, InvalidJob
from perfmodel.spec.fields import coerce, value_of
from perfmodel.spec.job import Job
from perfmodel.spec.plan import Candidate
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.site import GPU

_FLAG = "--write-config"
_YAML = (".yaml", ".yml")


class ConfigCopy:
    """Made before the search, so that what cannot be written is refused at once."""

    def __init__(self, name: str, files: Sequence[str], overrides: Mapping[str, object]) -> None:
        if not files or not all(Path(file).expanduser().exists() for file in files):
            raise BadInput(f"{_FLAG} copies your own file: give its path, or use --write.")
        self._loaded = [load_all(file) for file in files]
        self._sources = [source for parts in self._loaded for source in parts]
        for source in self._sources:
            _refuse_unwritable(source)
        self._fields, self._keys = told_apart(with_fragments_placed(self._sources), overrides)
        self._files = OwnFiles(self._loaded, overrides)
        main = self._files.main
        if main.format in (MODEL_CONFIG, *LAUNCHERS):
            raise BadInput(f"{_FLAG}: {main.name} describes no training. Use --write.")
        suffix = Path(main.name).suffix.lower()
        self.path = checked(_FLAG, name, _YAML if suffix in _YAML else (suffix,), files)
        self._files.refuse_own(self.path)

    def write(
        self, winner: Candidate, read: Callable[[Sequence[Source], Keys], Draft]
    ) -> tuple[list[Path], list[str]]:
        """The files written, and the fields given that they have no key for. `read` is as the
        search read the job, and checks the copy before anything is replaced."""
        job = winner.job
        hardware = {name: value_of(job, name) for name in (GPU, GPUS, NODES)}
        if self._files.main.format == JOB:
            keys, kept = self._of_job_file(hardware), {}
        else:
            keys = self._of_config(job, hardware)
            kept = {
                name: value
                for name, value in self._fields.items()
                if name.startswith("hardware.") or name not in expressible(self._files.draft)
            }
        keys = self._keys | keys | winner.own_keys
        with tempfile.TemporaryDirectory(prefix="perfmodel-") as folder:
            copies = self._files.read_back(self._files.write(keys, Path(folder) / self.path.name))
            draft = read([source for parts in copies for source in parts], kept | hardware)
        found = resolve_draft(draft).job
        for name in differences(found, job).keys() & expressible(draft) - {MEAN}:
            raise BadInput(
                f"{_FLAG}: a copy for {name} {value_of(job, name)} reads as "
                f"{value_of(found, name)}, so none was saved. Make the changes by hand."
            )
        try:
            written = self._files.write(keys, self.path).values()
        except OSError as error:
            raise BadInput(
                f"{_FLAG} {self.path}: it cannot be written ({error.strerror})."
            ) from None
        left = [name for name in kept if not name.startswith("hardware.")]
        return sorted(written, key=lambda path: path != self.path), left

    def _of_config(self, job: Job, hardware: Keys) -> Keys:
        """The keys that turn the files into the job that the search started from."""
        started = job
        with suppress(InvalidJob):  # the layout as written may not suit the winner's GPUs
            started = resolve_draft(self._read(self._fields | hardware)).job
        counted = self._read(self._fields_of_model()).fields.keys() & {GPUS, DP}
        own_count = {GPU: hardware[GPU]} if counted else hardware
        draft = self._read(self._fields_of_model() | own_count)
        was = resolve_draft(draft).job
        writable = expressible(draft) - {GPU, DP, GLOBAL}
        change = {name: new for name, new in differences(was, started).items() if name in writable}
        keys = keys_to_write(draft, was, change | {ACCUM: started.training.grad_accum})
        return {key: value for key, value in keys.items() if not key.startswith("hardware.")}

    def _of_job_file(self, hardware: Keys) -> Keys:
        """What only followed from the old values goes, as it does under an override."""
        given = {name: item for name, item in self._fields.items() if item != REMOVED}
        old, new = self._read({}).fields, self._read(self._fields | hardware).fields
        keys: Keys = dict.fromkeys(name for name in old if name not in new)
        keys |= {name: coerce(name, value) for name, value in given.items()}
        keys |= {name: item for name, item in hardware.items() if old.get(name, 1) != item}
        if not isinstance(named := self._files.config.data.get("model"), Mapping):
            named = keys.pop("model.name", named)
            is_changed = any(name.startswith("model.") for name in keys)
            keys = {"model": {"name": named} if is_changed else named} | keys
        return keys

    def _fields_of_model(self) -> Keys:
        """Those that no key can say, and without which the files may not be a whole job."""
        writable = expressible(self._files.draft)
        return {name: item for name, item in self._fields.items() if name not in writable}

    def _read(self, fields: Keys) -> Draft:
        return read_draft(self._sources, self._keys | fields)


def _refuse_unwritable(source: Source) -> None:
    if python_at(source.name):
        raise BadInput(
            f"{_FLAG}: {source.name} is Python, which perfmodel never rewrites. Leave the flag "
            "out, and plan names the arguments to change."
        )
    if source.is_dump:
        raise BadInput(
            f"{_FLAG}: {source.name} is what a run printed or saved, and no file to launch. Give "
            "the config that it was launched with, or use --write for a job file."
        )
