"""What `collect` was asked for, as a launcher and a pool of jobs."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from perfmodel.api import read_draft
from perfmodel.collect import replay
from perfmodel.collect.claims import ExclusiveLauncher
from perfmodel.collect.copies import ConfigCopies, without_evaluation
from perfmodel.collect.pool import Pool, key_of, pool_of
from perfmodel.collect.pool_builder import LauncherLimits, common_pool, layout_pool, pool_around
from perfmodel.launch.command import CONFIG, Command, places_in, words_of
from perfmodel.launch.command_launcher import CommandLauncher
from perfmodel.launch.launcher import Launcher
from perfmodel.launch.local import LocalLauncher
from perfmodel.launch.support import worker_refusal
from perfmodel.layouts.space import Change
from perfmodel.machine.gpus import card_fields, local_gpus
from perfmodel.predictor.predictor import Predictor, default_bundle
from perfmodel.readers.launch_commands import launch_command
from perfmodel.readers.merge import ACCUM, GLOBAL
from perfmodel.readers.overrides import as_fields
from perfmodel.readers.own_files import OwnFiles
from perfmodel.readers.read import load_all
from perfmodel.runs.files import read_runs
from perfmodel.spec import words
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import BadInput, shown
from perfmodel.spec.fields import coerce
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.site import read_site
from perfmodel.training.audit import audit

_ON_CPU = "so these runs measure the CPU. They change no answer about a GPU."
_IN_FLIGHT = 4
_FLAGS = {f"hardware.{name}": f"--{name}" for name in ("gpu", "gpus", "nodes")}


class Slurm(Struct, frozen=True):
    partition: str | None
    account: str | None
    in_flight: int | None
    options: list[str]
    setup: list[str]


class Request(Struct, frozen=True, kw_only=True):
    files: list[str]
    changes: dict[str, Any]
    goal: str
    budget: int
    seconds: float
    seed: int
    script: str | None
    python: str | None
    slurm: Slurm | None
    json: bool
    runs_here: bool = False  # then the site's GPU cannot stand in for this machine's

    @property
    def names_a_job(self) -> bool:
        return bool(self.files) or any(name.startswith("model") for name in as_fields(self.changes))


class Setup(Struct, frozen=True):
    """`job` is the user's own; `notes` are what they must know first."""

    pool: Pool
    notes: list[str]
    job: Job | None = None
    draft: Draft | None = None
    changes: dict[str, Change] = field(default_factory=dict)  # to `job`, by the pool's keys


def for_measuring(request: Request) -> tuple[Launcher, Setup]:
    request = replace(request, runs_here=not request.slurm)
    command, notes = (None, []) if request.script is None else _command(request, request.script)
    launcher: Launcher
    if request.slurm:
        launcher, cancelled = _slurm_launcher(request.slurm, request.python, command)
        if cancelled:
            notes.append(
                f"Cancelled what a killed collection left in Slurm: {', '.join(cancelled)}."
            )
    else:
        launcher = ExclusiveLauncher(
            CommandLauncher(command) if command else LocalLauncher(request.python)
        )
    if command:
        limits = LauncherLimits(launcher.refusal, command.fields, command.keeps_batch)
        setup = _setup(request, limits, local=False)
    else:
        setup = _for_worker(request, launcher.refusal, local=not request.slurm)
    return launcher, replace(setup, notes=setup.notes + notes)


def for_elsewhere(request: Request) -> Setup:
    return _for_worker(request, worker_refusal, local=False)


def for_replay(request: Request, path: Path) -> tuple[replay.ReplayLauncher, Setup]:
    runs, notes, job, draft = audit(read_runs(path)), [], None, None
    if request.files:
        draft, job, _ = _own_job(request)
        if request.goal == "fastest":
            runs = replay.layouts_in(runs, job)
    elif request.changes:
        runs = replay.matching(runs, as_fields(request.changes))
    if not runs:
        raise BadInput(
            f"{path}: no run there is of the job that you gave. Leave the job out, or choose runs "
            "with --model, --gpu, --gpus and --set."
        )
    if request.goal == "fastest" and job is None:
        found = replay.sweeps(runs)
        if len({run.job for run in found[0]}) == 1:  # a sweep of the batch itself
            found = replay.sweeps(runs, any_batch=True)
        runs = found[0]
        if len(found) > 1:
            notes.append(
                f"{path} holds {len(found)} sweeps, and this is the largest. Choose another with a "
                "job file, or with --model, --gpu, --gpus and --set."
            )
    launcher = replay.ReplayLauncher(runs, request.seed)
    own = job if request.goal == "accuracy" else None
    jobs = [run.job for run in launcher.runs]
    changes = {key_of(other): replay.layout_change(job, other) for other in jobs} if job else {}
    return launcher, Setup(pool_of(jobs, own), notes, job, draft, changes)


def _command(request: Request, text: str) -> tuple[Command, list[str]]:
    if not (request.files if _has_config(request) else request.names_a_job):
        raise BadInput("--command needs a job file that says what the script trains. Give one.")
    draft, job, _ = _own_job(request)
    if not _has_config(request):
        return Command(text, job, GLOBAL in draft.fields and ACCUM not in draft.fields), []
    copies = ConfigCopies(
        request.files, request.changes, draft, words_of(text), request.goal == "fastest"
    )
    command = Command(text, job, copies=copies)
    copies.check(command.placed)
    note = "Only the training command changes in a copy of the script. Its other lines run as well."
    return command, [note] * copies.is_script


def _has_config(request: Request) -> bool:
    return request.script is not None and CONFIG in places_in(request.script)


def _for_worker(request: Request, refusal: Callable[[Job], str | None], local: bool) -> Setup:
    are_files = request.files and all(Path(file).is_file() for file in request.files)
    real = _real_thing(request) if are_files else None
    if real is None:
        return _setup(request, LauncherLimits(refusal), local)
    hint = f"To measure the real thing: {real}"
    setup = _setup(request, LauncherLimits(refusal, hint=hint), local)
    if not any(hint in note for note in setup.notes):
        setup.notes.append(f"The worker stands in for your framework's own trainer. {hint}")
    return setup


def _real_thing(request: Request) -> str | None:
    """This request again, with the framework's own command."""
    draft, job, _ = _own_job(request)
    hardware = {name: item for name, item in draft.fields.items() if name.startswith("hardware.")}
    files = OwnFiles([load_all(file) for file in request.files], hardware | request.changes)
    if (command := launch_command(files, job)) is None:
        return None
    line = ["perfmodel", "collect", *request.files, "--budget", str(request.budget)]
    line += ["--goal", request.goal] * (request.goal != "accuracy")
    for name, value in request.changes.items():
        line += [_FLAGS[name], str(value)] if name in _FLAGS else ["--set", f"{name}={value}"]
    if slurm := request.slurm:
        given = [("--partition", slurm.partition), ("--account", slurm.account)]
        given += [("--sbatch", option) for option in slurm.options]
        given += [("--setup", text) for text in slurm.setup]
        line += [word for flag, value in given if value for word in (flag, value)]
    line += ["--slurm"] * bool(request.slurm or job.hardware.nodes > 1)
    quoted = shlex.quote(command) if re.search(r'["$`\\!]', command) else f'"{command}"'
    return f"{shlex.join(line)} --command {quoted}"


def _setup(request: Request, limits: LauncherLimits, local: bool) -> Setup:
    """With `local`, the runs are on this machine's hardware, whatever the job says."""
    predictor = Predictor(default_bundle())
    if not request.names_a_job:
        if request.goal == "fastest":
            raise BadInput("--goal fastest searches the layouts of one job. Give its file.")
        given, notes = _common_hardware(request, local)
        return Setup(common_pool(predictor, limits, given), notes)
    draft, job, notes = _own_job(request)
    hardware, more = _here(job.hardware.gpu, job.hardware.gpus) if local else ({}, [])
    if local and job.hardware.nodes > 1:
        hardware |= {"hardware.nodes": 1}
    if request.goal == "accuracy":
        pool, last = pool_around(predictor, limits, job, hardware)
        return Setup(pool, notes + more + last, job, draft)
    if hardware:
        raise BadInput(
            f"--goal fastest must run on the job's own hardware, {words.hardware(job)}, which this "
            "machine doesn't have. Use --slurm or --dry-run, or name the hardware here with --gpu "
            "and --gpus."
        )
    pool, changes, last = layout_pool(limits, job, draft)
    return Setup(pool, notes + last, job, draft, changes)


def _own_job(request: Request) -> tuple[Draft, Job, list[str]]:
    draft, notes = read_draft(request.files, request.changes, not request.runs_here), []
    if "hardware.gpu" not in draft.fields:
        draft = read_draft(request.files, {"hardware.gpu": "cpu", **request.changes})
        notes.append(f"The job names no GPU and this machine has none, {_ON_CPU}")
    resolved = resolve_draft(draft)
    job = without_evaluation(resolved.job) if _has_config(request) else resolved.job
    return draft, job, [*notes, *resolved.warnings]


def _common_hardware(request: Request, local: bool) -> tuple[dict[str, Any], list[str]]:
    given = {name: coerce(name, value) for name, value in as_fields(request.changes).items()}
    site = read_site()
    given |= {} if local else site.defaults(given)
    if "hardware.gpu" in given and not local:
        return given, []
    gpu = find_gpu(given["hardware.gpu"])[0].name if "hardware.gpu" in given else None
    if local and given.get("hardware.nodes", 1) > 1:
        raise BadInput("--nodes is more than 1, but this is one machine. Add --slurm.")
    hardware, notes = _here(gpu, given.get("hardware.gpus"))
    if notes and not local:
        notes[-1] += " For GPUs elsewhere, name them with --gpu and --gpus."
    if gpu is None:
        hardware |= {name: given[name] for name in hardware if name in given and not local}
        hardware |= {name: given[name] for name in ("hardware.memory_gib",) if name in given}
    return site.defaults(given | hardware) | given | hardware, notes


def _here(gpu: str | None, count: int | None) -> tuple[dict[str, Any], list[str]]:
    """The change to this machine's hardware from the one that was asked for, and its note."""
    if gpu == "cpu":
        return {}, []
    found = local_gpus()
    if not found:
        processes = 1 if gpu else count or 1
        hardware = {"hardware.gpu": "cpu", "hardware.gpus": processes, "hardware.nodes": 1}
        return hardware, [f"This machine has no GPU, {_ON_CPU}"]
    card = card_fields(found[0])
    # The worker takes the first GPUs, and a run on two kinds would describe neither.
    alike = next((i for i, each in enumerate(found) if each.name != found[0].name), len(found))
    size = {"hardware.gpus": min(count or alike, alike), "hardware.nodes": 1}
    name = card["hardware.gpu"]
    if gpu not in (None, name):
        return card | size, [f"This machine has {name}, so these runs say nothing of {gpu}."]
    if count and count > alike:
        has = words.gpus(alike, name)
        return card | size, [f"This machine has {has}, so no run has {count} GPUs."]
    return (card | size if gpu is None or count is None else {}), []


def _slurm_launcher(
    slurm: Slurm, python: str | None, command: Command | None
) -> tuple[Launcher, list[str]]:
    """With the ids of the jobs that a killed collection had left, and that are now cancelled."""
    from perfmodel.launch.slurm import SlurmLauncher

    options = {}
    for option in slurm.options:
        name, _, value = option.partition("=")
        if not name.strip("- "):
            raise BadInput(f"--sbatch {shown(option)}: write OPTION=VALUE, like qos=debug.")
        options[name.strip("- ")] = value
    slots = _IN_FLIGHT if slurm.in_flight is None else slurm.in_flight
    launcher = SlurmLauncher(
        slurm.partition,
        slurm.account,
        slots,
        python=python,
        setup=slurm.setup,
        options=options,
        command=command,
    )
    return launcher, launcher.cancel_orphans()
