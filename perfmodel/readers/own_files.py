"""Copies of the user's own files, with keys written into them. The files are only read."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.config_keys import Keys
from perfmodel.readers.document_edits import edited_document, entries
from perfmodel.readers.formats import FRAGMENT, JOB, LAUNCHERS
from perfmodel.readers.framework_files import MODULES, format_named
from perfmodel.readers.read import read
from perfmodel.readers.scripts import flag_edits
from perfmodel.readers.scripts.launch_script import script_sources
from perfmodel.readers.source import Source, find_named, load, python_at
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import read_text
from perfmodel.spec.home import write_whole


class OwnFiles:
    """The files of one job and those that they name, as they are now.

    `loaded` holds what `load_all` gives for each. `main` is the one that is launched: the main
    config, or the script that names it.
    """

    def __init__(self, loaded: Sequence[list[Source]], overrides: Mapping[str, object]) -> None:
        self.sources = [source for parts in loaded for source in parts]
        self.draft = read(self.sources, overrides)
        self.given = [parts[-1] for parts in loaded]
        self.config = next(source for source in self.sources if source.name == self.draft.name)
        self.main = next(parts[-1] for parts in loaded if self.config in parts)
        paths = [path_of(source) for source in self._all()]
        self._texts = {path: read_text(path) for path in paths if not python_at(path)}

    def values(self) -> Keys:
        """The keys of the main format and of the launchers' files, as `write` takes them."""
        self._refuse_python()
        found: Keys = {}
        for source in self._all():
            if source in self._configs():
                found |= _values(source, self._canonical(source))
            elif source.format in LAUNCHERS:
                found |= {f"{source.name}: {key}": item for key, item in _values(source).items()}
        return found

    def write(self, keys: Keys, out: Path) -> dict[Path, Path]:
        """Write `main` to `out`, with `keys` as `keys_to_write` gives them.

        Any other file that changes is written beside it, and is named by the copies in place of
        its original. Returns the copies by their originals.
        """
        self._refuse_python()
        edits: dict[Path, Keys] = {path_of(self.main): {}}
        for key, value in keys.items():
            file, _, name = key.rpartition(": ")
            for source in self._holders(file, name):
                edits.setdefault(path_of(source), {})[name] = value
        sources = {path_of(source): source for source in self._all()}
        changed = [
            path
            for path, source in sources.items()
            if any(path_of(each) in edits for each in with_named(source))
        ]
        copies = {
            path: out.with_name(f"{out.stem}.{number}.{path.name}")
            for number, path in enumerate(changed, 1)
        }
        copies[path_of(self.main)] = out
        texts = {path: self._edited(sources[path], edits.get(path, {}), copies) for path in copies}
        for copy in copies.values():
            self.refuse_own(copy)
        for path, copy in copies.items():
            write_whole(copy.resolve(), texts[path].encode())
            if os.access(path, os.X_OK):
                shutil.copymode(path, copy)
        return copies

    def refuse_own(self, out: Path) -> None:
        """Raises if `out` is one of the files, or any that they name, under whatever name."""
        if not out.exists():
            return
        own = [path for part in self.draft.amount.parts for path in part.files]
        for source in self._all():
            texts = (value for value in _values(source).values() if isinstance(value, str))
            named = (find_named(text, source) for text in texts if text.isprintable())
            own += [path_of(source), *filter(None, named)]
        if clash := next((path for path in own if out.samefile(path)), None):
            raise InvalidJob(f"{out}: that would overwrite your {clash.name}. Choose another name.")

    def read_back(self, copies: Mapping[Path, Path]) -> list[list[Source]]:
        """The given files' copies. Each counts as lying where its original does, since a reader
        takes hints from folders' names."""
        sources = []
        for source in self.given:
            path = path_of(source)
            copy = copies.get(path, path)
            if source.is_script:
                sources.append(script_sources(read_text(copy), source.name, path))
            else:
                sources.append([replace(load(copy), name=source.name, path=path)])
        return sources

    def _refuse_python(self) -> None:
        if python_at(self.main.name):
            raise InvalidJob(
                f"{self.main.name}: perfmodel never rewrites Python. `perfmodel plan` names the "
                "arguments to change, and `perfmodel run -- python SCRIPT` measures it as it is."
            )

    def _all(self) -> list[Source]:
        """Each file once, under the name by which a draft knows it."""
        found: dict[Path, Source] = {}
        for source in (*self.sources, *(each for top in self.given for each in with_named(top))):
            found.setdefault(path_of(source), source)
        return list(found.values())

    def _configs(self) -> list[Source]:
        """The main config, and the files and flags that are laid over it."""
        kinds = (self.config.format, FRAGMENT, *["trl"] * (self.config.format != JOB))
        return [source for source in self.sources if source.format in kinds]

    def _holders(self, file: str, key: str) -> list[Source]:
        if file:
            if found := [source for source in self._all() if source.name == file]:
                return found
            raise InvalidJob(f"{self.main.name}: {key} belongs in {file}, which was not found.")
        return [
            source
            for source in self._configs()
            if source is self.config
            or (canonical := self._canonical(source))(key) in _values(source, canonical)
        ]

    def _canonical(self, source: Source) -> Callable[[str], str]:
        if source.is_script:
            return flag_edits.plain_name
        if self.config.format in MODULES and source.format != JOB:
            return format_named(self.config.format).canonical
        return lambda key: key.lower().replace("-", "_")

    def _edited(self, source: Source, keys: Keys, copies: Mapping[Path, Path]) -> str:
        path = path_of(source)
        text, elsewhere = self._texts[path], copies[path].absolute().parent != path.parent
        renamed = {
            reference: copies[path_of(named)].absolute()
            for reference, named in source.named.items()
            if named and path_of(named) in copies
        }
        if source.is_script:
            for reference, copy in renamed.items():
                text = flag_edits.with_file_replaced(text, reference, copy)
            text = flag_edits.edited_script(text, source, keys)
            return flag_edits.as_if_at(text, path) if elsewhere else text
        paths = {
            key: str(found)
            for key, value in _values(source).items()
            if isinstance(value, str)
            and (found := renamed.get(value) or (elsewhere and _only_beside(value, source)))
        }
        return edited_document(text, path, paths | keys, self._canonical(source))


def path_of(source: Source) -> Path:
    assert source.path
    return Path(os.path.normpath(source.path))


def with_named(source: Source) -> Iterator[Source]:
    """The file, and those that it names."""
    yield source
    for reference, named in source.named.items():
        if named:
            yield from with_named(replace(named, name=reference))


def _values(source: Source, canonical: Callable[[str], str] = str) -> dict[str, Any]:
    return {canonical(".".join(place)): value for place, value in entries(source.data)}


def _only_beside(value: str, source: Source) -> Path | None:
    """A file or a model that is found from the config's folder, and not from the working one."""
    if not value.isprintable() or os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return None
    if model := find_named(f"{value}/config.json", source) if value else None:
        return model.parent
    return find_named(value, source) if "." in value else None
