"""A site's defaults: the hardware of jobs that don't state theirs, from a file in the home."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from perfmodel.spec.draft import Draft, Guess
from perfmodel.spec.errors import BadInput, InvalidJob, either, shown
from perfmodel.spec.fields import BARE_NAMES, coerce, flatten
from perfmodel.spec.files import parse_document
from perfmodel.spec.gpus import all_gpus, find_gpu
from perfmodel.spec.home import home, read_at_home

SITE_VERSION = 1
SITE_FILE = "site.yaml"
FROM_SITE = "site_defaults"  # in a run's metadata: the hardware keys that an import filled

GPU, CLUSTER, HOST = "hardware.gpu", "hardware.cluster", "hardware.host_memory_gib"
_OF_ANY_NODE = (CLUSTER, "hardware.network_gbps")
_ALLOWED = (GPU, *_OF_ANY_NODE, "hardware.interconnect", "hardware.link_gbs", HOST)


class Site(Struct, frozen=True):
    fields: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()

    def defaults(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """What these fields leave out. A node with another GPU has only the name and network."""
        names = _ALLOWED if self._has_gpu(stated.get(GPU)) else _OF_ANY_NODE
        return {
            name: value
            for name, value in self.fields.items()
            if name in names and name not in stated
        }

    def for_history(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults of an imported run: none, if it may have been measured somewhere else."""
        is_named_so = CLUSTER not in stated or str(stated[CLUSTER]) == self.fields.get(CLUSTER)
        return self.defaults(stated) if is_named_so and self._has_gpu(stated.get(GPU)) else {}

    def fill(self, draft: Draft) -> None:
        """Change `draft` in place. No default is known to be true of this job."""
        defaults = self.defaults(draft.fields)
        draft.fields |= defaults
        draft.assumptions[:0] = notes_on(defaults)
        draft.warnings += self.warnings
        if GPU in defaults:
            text = f"The GPU is the site's default, {defaults[GPU]}. Name the job's own to be sure."
            largest = max(all_gpus(), key=lambda gpu: gpu.memory_gib)
            draft.guesses.append(Guess(text, {GPU: largest.name}))
        if HOST in defaults:
            text = f"A node's RAM is the site's default. Give {HOST} to be sure."
            draft.guesses.append(Guess(text, {HOST: None}))

    def _has_gpu(self, name: object) -> bool:
        if name is None:
            return True
        with suppress(InvalidJob):
            card = find_gpu(str(name))[0]
            own = self.fields.get(GPU)
            return card == find_gpu(own)[0] if own else card.vendor != "cpu"
        return GPU not in self.fields


def read_site() -> Site:
    """A faulty file is a warning, since one person's slip must not stop everyone's launches."""
    path = home() / SITE_FILE
    if not os.path.lexists(path):
        return Site()
    try:
        return Site(_fields_in(path, read_at_home(path)))
    except BadInput as error:
        return Site(warnings=(f"No site defaults were used. {error}",))


def notes_on(defaults: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}: {value:{'g' * isinstance(value, float)}} (from {SITE_FILE})"
        for name, value in defaults.items()
    ]


@lru_cache(maxsize=1)
def _fields_in(path: Path, text: str) -> dict[str, Any]:
    if all(line.lstrip()[:1] in ("", "#") for line in text.splitlines()):
        return {}
    document = parse_document(text, str(path))
    try:
        given = {BARE_NAMES.get(name, name): value for name, value in flatten(document).items()}
        if (version := coerce("version", given.pop("version", SITE_VERSION))) != SITE_VERSION:
            raise InvalidJob(
                f"version is {version}, and this perfmodel reads version {SITE_VERSION}. "
                "Upgrade perfmodel."
            )
        if others := [name for name in given if name not in _ALLOWED]:
            keys = either(name.partition(".")[2] for name in _ALLOWED)
            raise InvalidJob(f"{shown(others[0])} is no site default. Under hardware, give {keys}.")
        fields = {name: coerce(name, value) for name, value in given.items()}
        if GPU in fields:
            find_gpu(fields[GPU])
    except InvalidJob as error:
        raise InvalidJob(f"{path}: {error}") from None
    return fields
