"""A bundle: everything that was fitted, stored as a folder of JSON and LightGBM text files."""

import hashlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType, field

from perfmodel.physics import speed
from perfmodel.physics.memory import allocator
from perfmodel.predictor.coverage import AXES, Coverage
from perfmodel.predictor.features import FEATURES
from perfmodel.predictor.forest import Forest
from perfmodel.predictor.trees import Trees
from perfmodel.spec.errors import BadInput
from perfmodel.spec.home import write_whole

BUNDLE_VERSION = 1
FORMULAS = 2  # raised whenever a release changes what the formulas give
QUANTITIES = ("memory", "speed")
MANIFEST = "bundle.json"
_OOM = "oom"
_TREES_NAME = re.compile(r"oom|(memory|speed)-[a-z0-9-]+")

Interval = tuple[float, float]  # of log(measured / predicted)


class Edge(Struct, frozen=True):
    """The logistic curve in the memory margin that the OOM trees start from."""

    middle: float = 0.0
    scale: float = 0.04


class Fitted(Struct, frozen=True, kw_only=True):
    """A bundle's numbers. All but the constants and the edge are by quantity."""

    time_constants: dict[str, float]
    allocator_constants: dict[str, float]
    decay: dict[str, tuple[float, ...]]  # of trust in the trees, by part of the distance
    intervals: dict[str, tuple[Interval, ...]]  # of the noise, by support level
    edge: Edge = Edge()
    cells: dict[str, list[list[int]]]
    # By `noise.TRAITS`. A bundle from before them has none, and keeps its id.
    widenings: dict[str, dict[str, float]] | UnsetType = UNSET

    def widenings_of(self, quantity: str) -> dict[str, float]:
        return {} if self.widenings is UNSET else self.widenings[quantity]


class _Manifest(Struct, frozen=True, kw_only=True):
    version: int
    formulas: int = 1
    inputs: str  # a digest of the names of everything that the numbers refer to
    trees: dict[str, str]  # sha256 by name
    about: dict[str, Any] = field(default_factory=dict)
    fitted: Fitted


class Bundle:
    """`about` says what it was trained on, and changes no answer."""

    def __init__(
        self,
        fitted: Fitted,
        forests: dict[str, Forest],
        oom: Trees,
        about: dict[str, Any] | None = None,
        formulas: int = FORMULAS,
    ) -> None:
        self.formulas = formulas
        self.fitted, self.forests, self.oom, self.about = fitted, forests, oom, about or {}
        # A constant that a later release added keeps its prior value.
        self.time_constants = speed.DEFAULT_CONSTANTS | fitted.time_constants
        self.allocator_constants = allocator.DEFAULT_CONSTANTS | fitted.allocator_constants
        self.coverage = {
            name: Coverage(np.array(cells, dtype=np.float64))
            for name, cells in fitted.cells.items()
        }

    @cached_property
    def trees(self) -> dict[str, Trees]:
        """Every LightGBM model, by the name of its file."""
        return {
            f"{quantity}-{group}": trees
            for quantity in QUANTITIES
            for group, trees in self.forests[quantity].groups.items()
        } | {_OOM: self.oom}

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: _digest(trees.text.encode()) for name, trees in self.trees.items()}

    @cached_property
    def id(self) -> str:
        return _digest(msgspec.json.encode([self.fitted, self.digests], order="deterministic"))[:12]


def shipped_folder() -> Path:
    package = Path(__file__).parent.parent
    in_wheel = package / "_models" / "default"
    return in_wheel if in_wheel.is_dir() else package.parent / "models" / "default"


def save(bundle: Bundle, folder: Path) -> None:
    replaced = _trees_in(folder)
    for name, trees in bundle.trees.items():
        write_whole(folder / f"{name}.txt", trees.text.encode())
    manifest = _Manifest(
        version=BUNDLE_VERSION,
        formulas=bundle.formulas,
        inputs=_inputs(bundle.fitted),
        trees=bundle.digests,
        about=bundle.about,
        fitted=bundle.fitted,
    )
    text = msgspec.json.encode(manifest).replace(b"],[", b"],\n[").replace(b',"', b',\n"')
    write_whole(folder / MANIFEST, text + b"\n")
    for name in replaced - bundle.trees.keys():
        (folder / f"{name}.txt").unlink(missing_ok=True)


@contextmanager
def copy_of(bundle: Bundle) -> Iterator[Path]:
    """A folder that holds the bundle and nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        save(bundle, Path(folder))
        yield Path(folder)


def load(folder: Path) -> Bundle:
    fix = "Make it again with `perfmodel train`."
    try:
        content = (folder / MANIFEST).read_bytes()
        version = msgspec.json.decode(content, type=dict[str, msgspec.Raw]).get("version")
        if version is None or bytes(version) != b"%d" % BUNDLE_VERSION:
            raise BadInput(f"{folder}: this is no bundle of version {BUNDLE_VERSION}. {fix}")
        manifest = msgspec.json.decode(content, type=_Manifest)
        names = filter(_TREES_NAME.fullmatch, [*manifest.trees, _OOM])
        trees = {name: Trees((folder / f"{name}.txt").read_text("utf-8")) for name in names}
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise BadInput(f"{folder}: the bundle cannot be read ({error}). {fix}") from None
    fitted = manifest.fitted
    if manifest.inputs != _inputs(fitted):
        raise BadInput(f"{folder}: the bundle was fitted on other features than these. {fix}")
    forests = {
        quantity: Forest(
            {name.partition("-")[2]: trees[name] for name in trees if name.startswith(quantity)}
        )
        for quantity in QUANTITIES
    }
    bundle = Bundle(fitted, forests, trees[_OOM], manifest.about, manifest.formulas)
    for name in trees:
        if bundle.digests.get(name) != manifest.trees.get(name):
            raise BadInput(f"{folder / name}.txt: the file has changed since it was saved. {fix}")
    return bundle


def _trees_in(folder: Path) -> set[str]:
    """The names of the LightGBM models of the bundle that is there, if one is."""
    try:
        manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Manifest)
    except (OSError, msgspec.DecodeError):
        return set()
    return set(filter(_TREES_NAME.fullmatch, manifest.trees))


def _inputs(fitted: Fitted) -> str:
    constants = sorted([*fitted.time_constants, *fitted.allocator_constants])
    return _digest(repr([FEATURES, AXES, speed.TRAINING_TERMS, constants]).encode())[:12]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
