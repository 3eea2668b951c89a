"""A calibration as one JSON file, which carries its runs so that it can be fitted again."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.corrections import (
    Calibration,
    Scope,
    ScopeCalibration,
    scope_of,
)
from perfmodel.spec.errors import BadInput
from perfmodel.spec.files import read_text
from perfmodel.spec.home import home, read_at_home, unwritable, write_whole
from perfmodel.spec.run import DATE, Run, date_of

CALIBRATION_VERSION = 2  # the first had no open choices, and is fitted again from its runs
SHARED = "PERFMODEL_CALIBRATION"
_LARGEST_FILE = 256 << 20


class _Stored(Struct, frozen=True, kw_only=True):
    calibration_version: int
    bundle: str = ""
    digest: str = ""  # of `locals`: LightGBM may crash on damaged trees
    locals: Raw = Raw(b"[]")  # decoded only for the bundle that they were fitted to
    runs: Raw = Raw(b"[]")  # and these only for another
    scopes: list[Scope] = []  # of the runs


def own_path() -> Path:
    return home() / "calibration.json"


def active_path() -> Path | None:
    """The team's file if one is named, else the user's own if there is one."""
    if shared := os.environ.get(SHARED):
        return Path(shared).expanduser()
    path = own_path()
    return path if os.path.isfile(path) else None  # noqa: PTH113 (it never raises)


def encode(calibration: Calibration, bundle: Bundle, runs: Sequence[Run]) -> bytes:
    """Runs keep only the date of their metadata, which may name hosts and paths."""
    bare = [
        msgspec.structs.replace(run, metadata={DATE: run.metadata[DATE]} if date_of(run) else {})
        for run in runs
    ]
    fitted = msgspec.json.encode(list(calibration.locals.values()))
    stored = _Stored(
        calibration_version=CALIBRATION_VERSION,
        bundle=bundle.id,
        digest=hashlib.sha256(fitted).hexdigest(),
        locals=Raw(fitted),
        runs=Raw(msgspec.json.encode(bare)),
        scopes=list(dict.fromkeys(scope_of(run.job) for run in runs)),
    )
    return msgspec.json.encode(stored) + b"\n"


def install(content: bytes) -> None:
    """Make this the user's calibration, and keep the one before it for `undo`."""
    with _changing() as path:
        old = path.read_bytes() if path.is_file() else b""
        if old != content:
            write_whole(_previous(), old, shared=True)
            write_whole(path, content, shared=True)


def undo() -> bool:
    """Go back one step: to the calibration before, or to none. False if there is none to undo."""
    with _changing() as path:
        if _previous().is_file() and _previous().stat().st_size:
            _previous().replace(path)
            return True
        if existed := path.is_file():
            path.unlink()
        return existed


def remove() -> bool:
    """Go back to the bundle alone; `undo` brings the calibration back."""
    with _changing() as path:
        if existed := path.is_file():
            path.replace(_previous())
        return existed


def read_calibration(path: Path, bundle: Bundle) -> tuple[Calibration | None, list[str]]:
    """The calibration, and warnings about it."""
    try:
        return _read(path, bundle)
    except BadInput as error:
        if os.environ.get(SHARED):
            raise BadInput(f"{error} ({SHARED} names this file.)") from None
        return None, [f"No calibration was used. {error}"]


@contextmanager
def _changing() -> Iterator[Path]:
    try:
        yield own_path()
    except OSError as error:
        raise unwritable(own_path(), error, "Your runs are safe. ") from None


def _previous() -> Path:
    return home() / "calibration.previous.json"


def _read(path: Path, bundle: Bundle) -> tuple[Calibration, list[str]]:
    text = (
        read_at_home(path, _LARGEST_FILE) if path == own_path() else read_text(path, _LARGEST_FILE)
    )
    try:
        stored = msgspec.json.decode(text, type=_Stored)
        if not 0 < stored.calibration_version <= CALIBRATION_VERSION:
            raise BadInput(
                f"{path}: calibration_version is {stored.calibration_version}, and this perfmodel "
                f"reads {CALIBRATION_VERSION}. Upgrade perfmodel."
            )
        if (stored.calibration_version, stored.bundle) == (CALIBRATION_VERSION, bundle.id):
            locals_ = msgspec.json.decode(stored.locals, type=list[ScopeCalibration])
            if stored.digest != hashlib.sha256(msgspec.json.encode(locals_)).hexdigest():
                raise ValueError("it has changed since it was saved")
            calibration = Calibration(locals_, stored.scopes)
            calibration.check()
            return calibration, []
        runs = msgspec.json.decode(stored.runs, type=list[Run])
    except BadInput:
        raise
    except (ValueError, KeyError, IndexError, RecursionError, msgspec.DecodeError) as error:
        raise BadInput(
            f"{path}: this is no whole calibration ({error}). Make it again with "
            "`perfmodel calibrate`."
        ) from None
    from perfmodel.predictor.calibration.fit import calibrate

    refitted = calibrate(bundle, runs)[0].locals.values()
    return Calibration(list(refitted), (scope_of(run.job) for run in runs)), [
        f"{path} is stale: it was made for another version of the model, and was refitted for "
        "this answer. Run `perfmodel calibrate` again to save that time."
    ]
