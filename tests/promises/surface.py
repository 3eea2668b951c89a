"""What the installed perfmodel offers to programs, as lists of names.

At a release, save its output beside the release's sample files:

    python tests/promises/surface.py > tests/promises/COMMIT.json
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import inspect as types

import perfmodel

ROOT = Path(__file__).parents[2]
SAMPLES = Path(__file__).with_name("0e6a9ef")
LIBAI = ROOT / "data" / "founding" / "libai.jsonl"
TOO_BIG = ROOT / "examples" / "llama-8b.yaml"
FOUNDING = ["--source", "libai", "--source", "pco16", "--source", "pilot"]
COMMANDS = [line.partition(":")[0] for line in (SAMPLES / "flags.txt").read_text().splitlines()]
# They run in this order, in one empty folder.
REPORTS = {
    "predict": ["predict", TOO_BIG],
    "check": ["check", SAMPLES / "job.json"],
    "plan": ["plan", TOO_BIG, "--tokens", "1e9", "--price", "2"],
    "runs import": ["runs", "import", SAMPLES / "runs.jsonl"],
    "runs list": ["runs", "list"],
    "calibrate": ["calibrate"],
    "calibrate --undo": ["calibrate", "--undo"],
    "runs export": ["runs", "export", "runs.csv"],
    "runs remove": ["runs", "remove", "made-up-0"],
    "collect --replay": ["collect", "--replay", LIBAI, "--budget", "3"],
    "collect --dry-run": ["collect", SAMPLES / "job.json", "--dry-run", "--out", "orders.jsonl"],
    "data list": ["data", "list"],
    "evaluate --runs": ["evaluate", "--runs", LIBAI],
    "evaluate": ["evaluate", *FOUNDING, "--hold-out", "source"],
    "train": ["train", *FOUNDING, "--out", "bundle"],
}
# The keys of these mappings are data, such as the parts of one job's memory.
KEYED_BY_DATA = {"breakdown_gib", "breakdown_s", "change", "own_keys", "set_aside", "outcomes"}


def output(*words, **options):
    command = [sys.executable, "-m", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def flags():
    programs = {name: ["perfmodel", *name.split()] for name in ("", *COMMANDS)}
    programs["worker"] = ["perfmodel_collectors"]
    return {
        name: sorted(set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", output(*words, "-h"), re.M)))
        for name, words in programs.items()
    }


def paths_in(value, path=""):
    """Every field of some JSON: `.memory.host_gib`, `.suggestions[].note`."""
    if path and isinstance(value, dict) and value.keys() & {"schema_version", "hardware"}:
        return {path, *(f"{path}.{key}" for key in value)}  # an answer or a job, listed elsewhere
    if isinstance(value, dict) and path.rpartition(".")[2] not in KEYED_BY_DATA:
        inner = (paths_in(item, f"{path}.{key}") for key, item in value.items())
        return {path}.union(*inner)
    if isinstance(value, list):
        return {path, *(line for item in value for line in paths_in(item, f"{path}[]"))}
    return {path}


def json_fields(reports=REPORTS):
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | {"PERFMODEL_HOME": f"{folder}/home"}}
        printed = {
            name: output("perfmodel", *REPORTS[name], "--json", **options) for name in reports
        }
    return {
        name: sorted(paths_in(json.loads(text.splitlines()[0]))) for name, text in printed.items()
    }


def attributes(kind, path=""):
    """The fields of a record and of those inside it, and the words that each takes."""
    if isinstance(kind, types.StructType):
        is_listed = path and issubclass(kind.cls, perfmodel.Answer | perfmodel.Job)
        for field in kind.fields:
            yield f"{path}.{field.name}"
            yield from () if is_listed else attributes(field.type, f"{path}.{field.name}")
    elif isinstance(kind, types.LiteralType):
        yield from (f"{path} = {value}" for value in kind.values)
    elif isinstance(kind, types.UnionType):
        yield from (line for option in kind.types for line in attributes(option, path))
    elif isinstance(kind, types.CollectionType):
        yield from attributes(kind.item_type, path)


def arguments(function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        optional = "" if argument.default is argument.empty else f" = {argument.default!r}"
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:
            yield f"argument {place}: {argument.name}{optional}"
        elif argument.kind is argument.KEYWORD_ONLY:
            yield f"keyword {argument.name}{optional}"
        else:
            yield argument.kind.description


def offered_by(thing):
    if inspect.isfunction(thing):
        yield from arguments(thing)
        return
    for name, member in inspect.getmembers(thing, inspect.isfunction):
        is_ours = member.__module__.startswith("perfmodel")
        if is_ours and not name.startswith(("_", "on_")):
            yield from (f"{name}({argument})" for argument in arguments(member))
    if issubclass(thing, msgspec.Struct):
        yield from attributes(types.type_info(thing))
    else:
        yield from arguments(thing.__init__)
        yield from (
            f"is a {base.__name__}" for base in thing.__mro__ if base.__module__ == "builtins"
        )


def python_names():
    names = [*perfmodel.__all__, "TrainerCallback", "LightningCallback"]
    found = {name: sorted(set(offered_by(getattr(perfmodel, name)))) for name in names}
    recording = type(perfmodel.record(SAMPLES / "job.json"))
    methods = {line for line in offered_by(recording) if "(" in line}
    return found | {"record()": sorted(methods), "__all__": sorted(perfmodel.__all__)}


if __name__ == "__main__":
    surface = {"flags": flags(), "json": json_fields(), "python": python_names()}
    print(json.dumps(surface, indent=0))
