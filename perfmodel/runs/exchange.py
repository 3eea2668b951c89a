"""A run in the exchange form: the JSON object that stands on each line of a `.jsonl` file."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, get_args

import msgspec

from perfmodel.readers.model_choice import NamedModels
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.measured import is_blank, measured_from
from perfmodel.spec.errors import either, shown
from perfmodel.spec.fields import FIELDS, flatten
from perfmodel.spec.job import Job, tokens_per_step
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.resolve import resolve_fields
from perfmodel.spec.revision import revise
from perfmodel.spec.run import Label, Measured, Run

RUN_VERSION = 1
OWN_KEYS = ("version", "id", "source", "job", "measured", "assumed", "set_aside", "metadata")
_RATES_APART = 1.25
_DISAGREE = (
    "step_time_s and tokens_per_s disagree with the job's batch, and step_time_s is "
    "used. Check that the rate is the whole job's, and that the step is an optimizer step."
)

# Left out of a run's job, these are guesses that would change what was measured.
_TELLING = (
    "training.micro_batch",
    "training.precision",
    "training.optimizer",
    "training.recompute",
    "training.attention",
    "framework",
)


def run_to_dict(run: Run) -> dict[str, Any]:
    """The exchange form. Metadata stands at the top, but for keys that the form itself uses."""
    plain: dict[str, Any] = {
        "version": RUN_VERSION,
        "id": run.id,
        "source": run.source,
        "job": run.job.to_dict(),
        "measured": msgspec.json.decode(msgspec.json.encode(run.measured)),
    }
    clashing = {key: value for key, value in run.metadata.items() if key in OWN_KEYS}
    optional = {"assumed": list(run.assumed), "set_aside": run.set_aside, "metadata": clashing}
    plain |= {key: value for key, value in optional.items() if value}
    return plain | {key: value for key, value in run.metadata.items() if key not in OWN_KEYS}


def parse_run(
    mapping: Mapping[str, Any], models: NamedModels | None = None, state: ImportState | None = None
) -> Run:
    """The run that a mapping describes. A missing id stays empty, and errors name no place."""
    metadata = {str(key): value for key, value in mapping.items() if key not in OWN_KEYS}
    _check_version(mapping.get("version"), metadata)
    for key, example in (("job", '{"model": "gpt2", ...}'), ("measured", '{"outcome": "ok"}')):
        if not isinstance(mapping.get(key), Mapping):
            found = shown(mapping[key]) if key in mapping else "missing"
            raise ValueError(f'{key} is {found}. Write "{key}": {example}')
    if isinstance(more := mapping.get("metadata"), Mapping):
        metadata |= more
    elif more is not None:
        metadata["metadata"] = more
    fields = flatten(mapping["job"])
    measured = measured_from(mapping["measured"], metadata)
    assumed = _assumed(mapping.get("assumed"), fields, metadata)
    resolved = resolve_fields((models or NamedModels()).settled(fields))
    job = as_it_ran(resolved.job, measured)
    if state:
        state.exported.update([job] * (str(mapping.get("version")) == str(RUN_VERSION)))
        state.warnings.update([*resolved.warnings, *[_DISAGREE] * _rates_disagree(job, measured)])
        state.defaults.update([*resolved.assumptions, *_defaults(mapping["measured"], measured)])
    return Run(
        id=_name("id", mapping.get("id")),
        job=job,
        measured=measured,
        source=_name("source", mapping.get("source")) or "user",
        assumed=assumed,
        set_aside=_set_aside(mapping.get("set_aside") or {}),
        metadata=plain_data(metadata),
    )


def _defaults(given: Mapping[str, Any], measured: Measured) -> Iterator[str]:
    stated = {str(key).strip().lower() for key, value in given.items() if not is_blank(value)}
    if "outcome" not in stated:
        yield "measured.outcome: ok"
    if measured.memory_kind and "memory_kind" not in stated:
        yield "measured.memory_kind: unknown"


def _rates_disagree(job: Job, measured: Measured) -> bool:
    if not (measured.step_time_s and measured.tokens_per_s):
        return False
    ratio = measured.step_time_s * measured.tokens_per_s / tokens_per_step(job)
    return not 1 / _RATES_APART < ratio < _RATES_APART


def as_it_ran(job: Job, measured: Measured) -> Job:
    """The job at the lengths that were seen: short batches under a long limit prove no fit."""
    training = job.training
    longest = measured.max_seq_len or training.seq_len
    mean = measured.mean_seq_len or training.mean_seq_len
    longest += -longest % job.parallel.cp
    if mean and mean >= longest and (measured.mean_seq_len or longest < training.seq_len):
        mean = None
    same = (longest, mean) == (training.seq_len, training.mean_seq_len)
    if same or job.model.family in IMAGE_FAMILIES:
        return job
    change = {"training.seq_len": longest, "training.mean_seq_len": mean}
    if job.generation and longest > training.seq_len:  # no completion outgrows its limit
        change["generation.prompt_len"] = longest - job.generation.completion_len
    return revise(job, change)


def unstated(given: Collection[str]) -> tuple[str, ...]:
    """The telling job fields that are not among those given."""
    return tuple(name for name in _TELLING if name not in given)


def plain_data(value: Any) -> Any:
    """The value as it reads back from JSON, so that storing a run doesn't change it."""
    if isinstance(value, Mapping):
        return {plain_data(str(key)): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and value.bit_length() < 64:
        return value
    return str(value).encode(errors="replace").decode()


def _check_version(version: object, metadata: dict[str, Any]) -> None:
    if str(version).isdecimal() and int(str(version)) > RUN_VERSION:
        raise ValueError(
            f"version is {shown(version)}, and this perfmodel reads runs of version "
            f"{RUN_VERSION}. Upgrade perfmodel, or rename the key if it is your own"
        )
    if version is not None and str(version) != str(RUN_VERSION):
        metadata["version"] = version


def _name(key: str, value: object) -> str:
    if value is not None and not isinstance(value, str | int | float):
        raise ValueError(f"{key} is {shown(value)}: write a short name")
    return "" if value is None else str(plain_data(value)).strip()


def _assumed(given: object, fields: dict[str, Any], metadata: dict[str, Any]) -> tuple[str, ...]:
    names = given.replace(",", " ").split() if isinstance(given, str) else given or []
    if not (isinstance(names, list | tuple) and all(str(name) in FIELDS for name in names)):
        metadata["assumed_note"], names = given, []
    return tuple(dict.fromkeys([*names, *unstated(fields)]))


def _set_aside(given: object) -> dict[Label, str]:
    labels = get_args(Label)
    if not isinstance(given, Mapping) or any(label not in labels for label in given):
        raise ValueError(f"set_aside is {shown(given)}: map {either(labels)} to a reason")
    return {label: plain_data(str(reason)) for label, reason in given.items()}
