"""What a framework's folder declares, and how its values are compared with a job's."""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from perfmodel.readers.read import read
from perfmodel.spec.draft import Draft
from perfmodel.spec.fields import value_of
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_draft

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FILES = ROOT / "tests/readers/files"
NAMES = sorted(path.parent.name for path in HERE.glob("*/parse.py"))


class Case(NamedTuple):
    name: str
    files: tuple[Path, ...]
    overrides: Mapping[str, object]  # by dotted job field: the hardware, at least

    def draft(self) -> Draft:
        return read(self.files, self.overrides)

    def job(self) -> Job:
        return resolve_draft(self.draft()).job


class Oracle(NamedTuple):
    formats: tuple[str, ...]  # as a draft names them
    cases: tuple[Case, ...]
    packages: tuple[str, ...] = ()  # pinned, and installed with what they require
    bare_packages: tuple[str, ...] = ()  # pinned, and installed without
    variables: Mapping[str, str] = {}  # for the installation and the parser
    hardware: Mapping[str, object] = {"hardware.gpu": "A100-40GB", "hardware.gpus": 8}  # --configs


def case_of(*files: str, gpu: str, gpus: int = 1, model: str | None = None) -> Case:
    """A case of the files that the readers' tests have."""
    overrides = {"hardware.gpu": gpu, "hardware.gpus": gpus}
    named = {"model.name": model} if model else {}
    return Case(" ".join(files), tuple(FILES / file for file in files), overrides | named)


def oracle_named(name: str) -> Oracle:
    return import_module(f"benchmarks.oracles.{name}").ORACLE


def record_of(name: str) -> Path:
    return HERE / name / "recorded.json"


def disagreements(job: Job, resolved: Mapping[str, Any]) -> list[str]:
    """A value of the form `{"any": [...]}` is met by each of those in its list."""
    found = []
    for name, theirs in resolved.items():
        ours = json.loads(json.dumps(value_of(job, name)))
        if ours not in (theirs["any"] if isinstance(theirs, dict) else [theirs]):
            found.append(f"{name} is {theirs} for the framework, and {ours} for perfmodel")
    return found
