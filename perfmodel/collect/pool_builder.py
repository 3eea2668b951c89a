"""From the user's job and the place where runs happen to the pool that is chosen among."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from perfmodel.collect.candidates import USUAL, common_jobs, fields_to_vary, variations
from perfmodel.collect.pool import Pool, key_of, pool_of
from perfmodel.collect.shrink import moved, scaled_down
from perfmodel.launch.launcher import Refused
from perfmodel.launch.support import stand_in
from perfmodel.layouts.space import Change, Space
from perfmodel.predictor.outlook import oom_probability
from perfmodel.predictor.predictor import Predictor
from perfmodel.predictor.table import tabulate
from perfmodel.spec import words
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import BadInput, InvalidJob
from perfmodel.spec.fields import flatten, value_of
from perfmodel.spec.job import Job
from perfmodel.spec.layout import mesh_of
from perfmodel.spec.revision import revise

_DRAWS = 2000
_SAFE = 0.2  # the risk of OOM at which a scaled-down job is small enough
# The longest predicted step on a CPU: for a job that is written for one, and for our own choice.
_CPU_STEP_S, _QUICK_CPU_STEP_S = 10.0, 0.6
_ROOM = 8  # times the lightest variation's step, so that larger batches stay within the limit
_PLAIN = {
    "training.precision": "fp32",
    "training.compile": False,
    "training.offload": (),
    "training.expandable_segments": False,
}
_OWN_SCRIPT = "--command measures any job, through your own script."


class LauncherLimits(Struct, frozen=True):
    """What a launcher can run. `command_fields` are those that a command can vary: None for the
    worker. `hint` tells how to measure what the worker only stands in for."""

    refusal: Callable[[Job], str | None]
    command_fields: frozenset[str] | None = None
    keeps_batch: bool = False  # the script holds the global batch, whatever it is told
    hint: str = _OWN_SCRIPT

    def runnable(self, job: Job) -> Job:
        """The job, or the nearest one that can be run here. Raises Refused if there is none."""
        reason = self.refusal(job)
        if reason is None:
            return job
        other = stand_in(job) if self.command_fields is None else None
        # The job's own attention; then without what is not installed: flash-attn, transformers.
        kinds: list[Change] = [
            {"training.attention": kind} for kind in (job.training.attention, "sdpa")
        ]
        for change in (*kinds, {"framework": "pytorch"}):
            with contextlib.suppress(InvalidJob):
                other = other and revise(other, change)
                if other and not self.refusal(other):
                    return other
        hinted = self.command_fields is not None or (
            "--command" in reason and self.hint == _OWN_SCRIPT
        )
        raise Refused(reason if hinted else f"{reason} {self.hint}")

    def kept(self, jobs: Sequence[Job]) -> list[Job]:
        """Those that can be run here in their own framework, on the engine that is here."""
        found = []
        for job in jobs:
            with contextlib.suppress(Refused):
                other = self.runnable(job)
                found += [other] * (other.framework == job.framework)
        return found


def common_pool(predictor: Predictor, limits: LauncherLimits, given: Mapping[str, Any]) -> Pool:
    """Everyday jobs for the hardware in `given`. Its training and layout fields do not vary."""
    jobs, refusals = [], []
    for job in common_jobs(given):
        try:
            jobs.append(limits.runnable(job))
        except Refused as refusal:
            refusals.append(refusal)
    if not jobs:
        raise refusals[0]
    fields = USUAL - (given.keys() - {"hardware.gpus"})
    return pool_of(
        _quick(predictor, limits.kept(variations(jobs, fields, _DRAWS)), _QUICK_CPU_STEP_S)
    )


def pool_around(
    predictor: Predictor, limits: LauncherLimits, job: Job, hardware: Mapping[str, Any]
) -> tuple[Pool, list[str]]:
    """Variations of the job on `hardware`, and what the user must know of how they differ."""
    here, notes = moved(job, hardware) if hardware else job, []
    if mesh_of(here) != mesh_of(job):
        changes = _changes(job, here, "parallel.")
        notes.append(f"The job's layout needs more GPUs, so these runs have {changes}.")
    longest_s = _CPU_STEP_S
    if here.hardware.gpu == "cpu" != job.hardware.gpu:
        here, longest_s = revise(here, _PLAIN), _QUICK_CPU_STEP_S
    base, more = _runnable_with_note(limits, here, keep_framework=True)
    notes += more
    if limits.command_fields is None:
        small = scaled_down(base, lambda each: _is_light(predictor, each, longest_s))
        if small != base:
            base = limits.runnable(small)
            notes.append(f"The job is too large for here, so it is scaled down: {_shape(base)}.")
    jobs = limits.kept(
        variations([base], fields_to_vary(limits.command_fields), _DRAWS, limits.keeps_batch)
    )
    if limits.command_fields is None:
        jobs = _quick(predictor, jobs, longest_s)
    elif len(jobs) == 1:
        notes.append(
            "--command can run this one job only. Give it places: {config}, or {micro_batch}."
        )
    return pool_of(jobs, job if here.hardware.gpu == job.hardware.gpu else None), notes


def layout_pool(
    limits: LauncherLimits, job: Job, draft: Draft
) -> tuple[Pool, dict[str, Change], list[str]]:
    """The job's layouts that can be run here, and by key the change that makes each of it."""
    base, notes = _runnable_with_note(limits, job, keep_framework=False)
    jobs, changes = [base], {key_of(base): Change()}
    engines = set()
    for change, layout in Space(draft, job).layouts():
        with contextlib.suppress(Refused):
            other = limits.runnable(layout)
            if other.framework == base.framework and mesh_of(other) == mesh_of(layout):
                jobs.append(other)
                engines.add((layout.parallel.engine, other.parallel.engine))
                new = {
                    name: value for name, value in change.items() if value != value_of(job, name)
                }
                changes.setdefault(key_of(other), new)
    if len(changes) == 1 and limits.command_fields is not None:
        raise BadInput(
            "--command can run no other layout of this job. Give it places for what may change: "
            "{config}, or {micro_batch} with {grad_accum}, {recompute}, {zero}, {tp}, {pp}."
        )
    swaps = [f"{asked} as {ran}" for asked, ran in sorted(engines) if asked != ran]
    if swaps and base == job:
        notes.append(f"The worker runs {', '.join(swaps)}, and stores it as that. {limits.hint}")
    return pool_of(jobs), changes, notes


def _runnable_with_note(
    limits: LauncherLimits, job: Job, keep_framework: bool
) -> tuple[Job, list[str]]:
    """A calibration holds for one framework, so to keep that is worth giving up a fused loss."""
    other = limits.runnable(job)
    if other == job:
        return job, []
    if keep_framework and other.framework != job.framework:
        with contextlib.suppress(Refused):
            plainer = limits.runnable(revise(job, {"training.loss": "standard"}))
            other = plainer if plainer.framework == job.framework else other
    why = str(limits.refusal(job)).partition(". ")[0].rstrip(".")
    note = f"The job itself cannot be run: {why}. "
    note += f"These runs have {_changes(job, other)}, and are stored as that."
    if other.framework != job.framework:
        note += f" They do not calibrate {job.framework} jobs."
    return other, [f"{note} {limits.hint}"]


def _changes(job: Job, other: Job, section: str = "") -> str:
    was, now = flatten(job.to_dict()), flatten(other.to_dict())
    names = [
        name for name in was | now if name.startswith(section) and was.get(name) != now.get(name)
    ]
    return ", ".join(f"{name} {now.get(name, 'unset')}" for name in names)


def _is_light(predictor: Predictor, job: Job, longest_s: float) -> bool:
    """Whether the lightest of the job's usual variations fits, and on a CPU is quick."""
    parallel = job.parallel
    change: Change = {"training.micro_batch": 1, "training.grad_accum": parallel.pp}
    change |= {"training.recompute": "full"}
    if parallel.dp > 1:
        change |= {"parallel.zero": 3, "parallel.engine": "fsdp2"}
    result = predictor.forecast(tabulate([revise(job, change)]))
    slow = result.table.on_cpu[0] and result.seconds[0] * _ROOM > longest_s
    return bool(oom_probability(predictor.bundle, result)[0] <= _SAFE and not slow)


def _quick(predictor: Predictor, jobs: list[Job], longest_s: float) -> list[Job]:
    """On a CPU, without the slow ones, unless all are."""
    if jobs[0].hardware.gpu != "cpu":
        return jobs
    seconds = predictor.forecast(tabulate(jobs)).seconds
    limit = max(longest_s, _ROOM * seconds.min())
    return [job for job, step in zip(jobs, seconds, strict=True) if step <= limit]


def _shape(job: Job) -> str:
    facts = ", ".join(words.facts(job, ("model", "seq_len")))
    return f"{facts}, a vocabulary of {job.model.vocab:,}"
