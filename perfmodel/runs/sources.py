"""The list of public sources, and where their files are on this machine."""

import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from perfmodel.spec.errors import BadInput
from perfmodel.spec.home import home

SOURCES_VERSION = 1


class SourceFile(Struct, frozen=True):
    name: str  # in the source's folder
    path: str  # in its repository
    commit: str
    sha256: str


class Source(Struct, frozen=True):
    name: str
    lineage: str  # sources that share a trainer or a harness are held out together
    repository: str  # on GitHub
    licence: str
    credit: str
    extracted: bool  # no upstream file has the same bytes, so it cannot be fetched
    files: tuple[SourceFile, ...]
    restated: bool = False  # a language model transcribed it into the exchange form


class _Listing(Struct):
    version: int
    sources: tuple[Source, ...]


def data_folder() -> Path:
    """`data/` of the checkout, which a wheel carries inside the package."""
    package = Path(__file__).parent.parent
    return package / "_data" if (package / "_data").is_dir() else package.parent / "data"


@cache
def public_sources() -> tuple[Source, ...]:
    path = data_folder() / "sources.json"
    listing = msgspec.json.decode(path.read_bytes(), type=_Listing)
    if listing.version > SOURCES_VERSION:
        raise BadInput(f"{path}: a newer perfmodel wrote this list. Upgrade perfmodel.")
    return listing.sources


def fetched_folder() -> Path:
    return home() / "corpus"


def corpus_folder() -> Path:
    """The folder that holds a folder for each public source."""
    chosen = os.environ.get("PERFMODEL_CORPUS")
    if not chosen:
        return fetched_folder()
    folder = Path(chosen).expanduser()
    if not any((folder / source.name).is_dir() for source in public_sources()):
        raise BadInput(
            f"PERFMODEL_CORPUS is {chosen}, which holds no folder of a public source (such as "
            "vtrain). Correct it, or unset it and run `perfmodel data fetch`."
        )
    return folder


def present_files(source: Source) -> list[Path]:
    folder = corpus_folder() / source.name
    return [folder / file.name for file in source.files if (folder / file.name).is_file()]


def how_to_get(names: Collection[str]) -> str:
    """What to do about sources that are not here. Only some can be fetched."""
    wanted = [source for source in public_sources() if source.name in names]
    advice = []
    if fetchable := ", ".join(source.name for source in wanted if not source.extracted):
        advice.append(
            f"For {fetchable}: run `perfmodel data fetch`, or name a folder of them in "
            "PERFMODEL_CORPUS."
        )
    if extracted := ", ".join(source.name for source in wanted if source.extracted):
        advice.append(
            f"These cannot be fetched, since no upstream file has their bytes: {extracted}. "
            "If you have a copy, name its folder in PERFMODEL_CORPUS; see docs/data.md."
        )
    return " ".join(advice)


def restated_source(path: Path) -> str | None:
    """The name of the restated source whose file this is. Only its folder can tell."""
    place = path.absolute().parent.name, path.name
    restated = (each for each in public_sources() if each.restated)
    return next((each.name for each in restated if place == (each.name, each.files[0].name)), None)
