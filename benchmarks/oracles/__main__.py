"""Hold the readers to the frameworks' own parsers. Exits with 1 if they disagree.

    python -m benchmarks.oracles [NAME ...] [--configs FOLDER ...] [--record]

Each config goes through both. So does a copy of it with each suggestion, and with the winner of
`plan`: the framework must accept the copy, and resolve it to the job that was predicted.

A framework is a folder here, with:

    __init__.py    `ORACLE`, an `oracle.Oracle`: what to install, and the project's own cases
    parse.py       `resolve(files, job)`, which runs in the framework's environment. It takes the
                   paths of a case, and perfmodel's job as plain data for the count of GPUs and the
                   model's shape. It returns what the framework makes of the files, by dotted job
                   field, and raises where the framework refuses them
    recorded.json  those values for the project's own cases. `--record` writes it, and
                   tests/readers/test_oracles.py holds the readers to it

`--configs` adds every config of the framework's formats in a folder, such as its own examples.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import perfmodel
from benchmarks.oracles.environment import parse_all
from benchmarks.oracles.oracle import NAMES, Case, Oracle, disagreements, oracle_named, record_of
from perfmodel.readers.own_files import OwnFiles, path_of
from perfmodel.readers.read import load_all
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.job import Job

SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".sh")


class Trial(NamedTuple):
    case: Case
    files: list[Path]
    job: Job
    keys: dict[str, Any]  # that were written into the case's files


def found_in(folders: list[Path], oracle: Oracle) -> Iterator[Case]:
    for path in sorted(path for folder in folders for path in folder.absolute().rglob("*")):
        if path.suffix in SUFFIXES:
            case = Case(str(path), (path,), oracle.hardware)
            try:
                if case.draft().formats[0] in oracle.formats and case.job():
                    yield case
            except InvalidJob:
                continue


def trials_of(case: Case, scratch: Path) -> Iterator[Trial]:
    """The case as it is, and then with each change that perfmodel offers."""
    answer = perfmodel.predict(*case.files, overrides=case.overrides)
    yield Trial(case, [*case.files], answer.job, {})
    winners = perfmodel.plan(*case.files, overrides=case.overrides, top=1).candidates
    own = OwnFiles([load_all(file) for file in case.files], case.overrides)
    offers = [(each.own_keys, each.answer.job) for each in answer.suggestions]
    for keys, job in offers + [(each.own_keys, each.job) for each in winners]:
        if keys:
            out = Path(tempfile.mkdtemp(dir=scratch)) / path_of(own.main).name
            copies = own.write(keys, out)
            files = [copies.get(path_of(source), path_of(source)) for source in own.given]
            yield Trial(case, files, job, keys)


def run(name: str, folders: list[Path], record: bool) -> int:
    """Print each fault, and return how many there are."""
    oracle = oracle_named(name)
    with tempfile.TemporaryDirectory() as scratch:
        cases = (*oracle.cases, *found_in(folders, oracle))
        trials = [trial for case in cases for trial in trials_of(case, Path(scratch))]
        requests = [([*map(str, trial.files)], trial.job.to_dict()) for trial in trials]
        outcomes = parse_all(name, oracle, requests, Path(scratch))
    counts: Counter[str] = Counter()
    resolved = {}
    for trial, outcome in zip(trials, outcomes, strict=True):
        case, refused = trial.case, isinstance(outcome, str)
        if trial.keys and case.name not in resolved:
            continue
        if refused and not trial.keys and case not in oracle.cases:
            print(f"{case.name}: not for this version. {outcome}")
            counts["configs of other versions"] += 1
            continue
        if not trial.keys and not refused:
            resolved[case.name] = outcome
        faults = [f"refused. {outcome}"] if refused else disagreements(trial.job, outcome)
        for fault in faults:
            print(f"{case.name}{f' with {trial.keys}' if trial.keys else ''}: {fault}")
        counts["changes" if trial.keys else "configs"] += 1
        counts["values"] += 0 if refused else len(outcome)
        counts["faults"] += len(faults)
    print(f"{name}: {', '.join(f'{count} {what}' for what, count in counts.items())}")
    if record:
        own = {case.name: resolved[case.name] for case in oracle.cases if case.name in resolved}
        lines = (f"{json.dumps(case)}: {json.dumps(values)}" for case, values in own.items())
        record_of(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return counts["faults"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--configs", nargs="+", type=Path, default=[], metavar="FOLDER")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    faults = [run(name, arguments.configs, arguments.record) for name in arguments.names or NAMES]
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())
