"""What a reading measures of its job, and which of those labels cannot be used."""

from collections.abc import Collection, Mapping
from typing import Any

from perfmodel.runs.exchange import as_it_ran, unstated
from perfmodel.runs.logs.reading import Reading
from perfmodel.runs.measured import in_plain_terms, measured_from
from perfmodel.spec.job import Job, tokens_per_step
from perfmodel.spec.run import Label, Run

_FULL_LENGTH = 0.95  # a mean length above this share of the limit is packed or padded to it
_UNPACKED = "unpacked data: the log does not give the longest batch"
_UNSEEN = "unpacked data: the log does not give the lengths of the samples"
_LABELS_ONLY = "axolotl's rate leaves out masked prompts and padding"
_GIVE_LENGTH = "Give their mean length with --set training.mean_seq_len=N."


def figures_of(reading: Reading, job: Job, unpacked: bool, warnings: list[str]) -> dict[str, Any]:
    """By their keys in `measured`. Empty if no step was timed."""
    figures = _speed(reading, job, unpacked, warnings)
    if not figures:
        return {}
    figures |= {f"{kind}_gib": size or None for kind, size in reading.memory_gib.items()}
    if job.parallel.pp > 1 and len(reading.ranks) < 2 and reading.memory_gib:
        figures["rank"] = "last" if any(reading.ranks) else "first"
    return figures


def run_of(
    figures: Mapping[str, Any],
    reading: Reading | None,
    job: Job,
    given: Collection[str],
    unpacked: bool,
) -> Run:
    """A run that has no id yet."""
    measured = measured_from(figures, {})
    job = as_it_ran(job, measured)
    counts_tokens = reading and (
        reading.tokens_per_step or (reading.labels_per_s_per_gpu and reading.step_time_s)
    )
    set_aside: dict[Label, str] = {}
    if reading and reading.memory_set_aside:
        set_aside["memory"] = reading.memory_set_aside
    if job.training.mean_seq_len and measured.outcome == "ok":
        set_aside |= {"memory": _UNPACKED, "outcome": _UNPACKED}
    elif unpacked and measured.outcome == "ok" and not counts_tokens:
        set_aside |= {"speed": _UNSEEN, "memory": _UNSEEN, "outcome": _UNSEEN}
    return Run(
        id="",
        job=job,
        measured=in_plain_terms(measured, job),
        assumed=unstated(given),
        set_aside=set_aside,
    )


def _speed(reading: Reading, job: Job, unpacked: bool, warnings: list[str]) -> dict[str, Any]:
    if reading.tokens_per_s_per_gpu:
        return {"tokens_per_s": reading.tokens_per_s_per_gpu * job.hardware.gpus}
    batch, seconds = job.training.global_batch, reading.step_time_s
    least, most = reading.samples_per_step or (batch, batch)
    if reading.samples_per_s and least <= batch <= most:  # the same rate, with more digits
        seconds = batch / reading.samples_per_s
    tokens, rate = reading.tokens_per_step, reading.labels_per_s_per_gpu
    if rate and not seconds:
        warnings.append(f"{_LABELS_ONLY}, so the steps may be faster than it shows.")
        return {"tokens_per_s": rate * job.hardware.gpus}
    if not seconds:
        return {}
    if reading.framework == "transformers" and not (tokens or job.training.mean_seq_len):
        if not rate:
            warnings.append(
                "the log counts no tokens, so every sample is taken to have "
                f"{job.training.seq_len}. {_GIVE_LENGTH}"
            )
        elif unpacked:
            tokens = rate * job.hardware.gpus * seconds
            warnings.append(f"{_LABELS_ONLY}, so the samples may be longer. {_GIVE_LENGTH}")
    figures: dict[str, Any] = {"step_time_s": seconds}
    if tokens and tokens < tokens_per_step(job) * _FULL_LENGTH:
        pairs = 2 if job.training.objective == "dpo" else 1
        figures["mean_seq_len"] = round(tokens / batch / pairs, 1)
    return figures
