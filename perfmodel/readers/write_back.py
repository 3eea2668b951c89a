"""A change to a job, written in the keys of the user's own file."""

from collections.abc import Iterator, Mapping
from typing import Any

from perfmodel.readers.config_keys import Format, Keys
from perfmodel.readers.formats import LAUNCHERS
from perfmodel.readers.framework_files import MODULES, format_named
from perfmodel.readers.merge import ACCUM, DP, GLOBAL, GPUS, MICRO, NODES
from perfmodel.spec.draft import Draft, Origin
from perfmodel.spec.fields import FIELDS, value_of
from perfmodel.spec.frameworks import find_framework
from perfmodel.spec.job import Job
from perfmodel.spec.layout import engine_accepts, fills_pipeline
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.revision import revise

# For a job file, the format that shows what its framework can do.
_FORMAT_OF = {"transformers": "axolotl", "pytorch": "torchtitan", "unsloth": "llama-factory"}
_ANYWHERE = frozenset({DP, *(name for name in FIELDS if name.startswith("hardware."))})
_OF_GENERATION = ("generation.sleep", "generation.memory_fraction", "generation.tp")
# Fields that a change moves along with it, and that a job file may have written out.
_FOLLOWERS = (ACCUM, GLOBAL, DP, NODES, "parallel.engine", "training.precision")
_LAUNCHER_KEYS = {
    "train_micro_batch_size_per_gpu": MICRO,
    "gradient_accumulation_steps": ACCUM,
    "train_batch_size": GLOBAL,
    "num_processes": GPUS,
    "num_machines": NODES,
}


def keys_to_write(draft: Draft, job: Job, change: Mapping[str, Any]) -> Keys:
    """The keys to write so that the files describe `revise(job, change)`.

    Nested keys are dotted. A key of a file other than the main one is `FILE: KEY`, and None
    means that the key goes. A field that the format has no key for keeps its own name.
    """
    after = revise(job, change)
    kind = _main_format(draft)
    if kind is None:
        followers = [name for name in _FOLLOWERS if _is_stale(draft, job, after, name)]
        return {
            **change,
            **{name: value_of(after, name) for name in followers if name not in change},
        }

    names = [*change, *(name for name in kind.spellings if name not in change)]
    keys: Keys = {}
    for name in names:
        same = name in FIELDS and value_of(job, name) == value_of(after, name)
        if name in kind.spellings:
            # A field that stays may still need other keys beside those that change.
            was = _spelled(kind, name, job, draft) | ({} if same else draft.written)
            new = _spelled(kind, name, after, draft)
            keys |= {key: item for key, item in new.items() if key not in was or was[key] != item}
        elif not (same or name in (DP, GLOBAL) or _launcher_key(draft, name)):
            keys[name] = change[name]
    for name in _LAUNCHER_KEYS.values():
        if (key := _launcher_key(draft, name)) and value_of(job, name) != value_of(after, name):
            keys[key] = value_of(after, name)
    origin = draft.origins.get("training.optimizer")
    overruled = origin and origin.key.endswith("optimizer.type")  # DeepSpeed builds its own
    if origin and overruled and job.training.optimizer != after.training.optimizer:
        keys[_placed(draft, origin).removesuffix(".type")] = None
    return keys


def expressible(draft: Draft) -> frozenset[str]:
    """The job fields that this draft's framework can change."""
    kind = _capable_format(draft)
    if kind is None:
        return frozenset(FIELDS)
    of_a_job_file = () if _main_format(draft) else _OF_GENERATION
    return _ANYWHERE | {*kind.spellings, ACCUM, *of_a_job_file}


def allowed_values(draft: Draft) -> Mapping[str, tuple[object, ...]]:
    """For those fields of which the framework runs only some values: these values."""
    kind = _capable_format(draft)
    return kind.choices if kind else {}


def can_run(draft: Draft, job: Job) -> bool:
    """Whether the framework can combine this job's values, each of which it has a key for.

    Where the user's own job breaks a rule, they know their stack better than the rule does.
    """
    found = {*refusals(draft, job)}
    return not found or found.issubset(refusals(draft, resolve_draft(draft).job))


def refusals(draft: Draft, job: Job) -> Iterator[str]:
    """What the framework would reject or ignore, were this job written into the files."""
    parallel, offload = job.parallel, {*job.training.offload} - {"activations"}
    if parallel.engine.startswith("fsdp"):
        # FSDP has one switch, which sends weights, gradients and the optimizer to the host.
        if len(offload) == 1 or parallel.zero == 1:
            yield "FSDP with part of its sharding or offloading"
    elif parallel.engine == "deepspeed":
        if parallel.zero < (3 if "params" in offload else len(offload)):
            yield "offloading what this ZeRO stage doesn't shard"
    elif parallel.engine == "ddp" and (offload or (parallel.zero and _main_format(draft))):
        yield "DDP with sharding or offloading"
    if not engine_accepts(job):
        yield "what the engine or its libraries lack"
    if not fills_pipeline(job):
        yield "too few micro-batches for the pipeline"
    if kind := _capable_format(draft):
        yield from kind.refusals(job, draft)


def companions(draft: Draft, job: Job, change: Mapping[str, Any]) -> Keys:
    """The fields that the framework needs changed along with these."""
    kind = _main_format(draft)
    return kind.companions(job, {**change}) if kind else {}


def launch_note(draft: Draft, job: Job, after: Job) -> str | None:
    """What the changed job's launch needs that no key can say."""
    kind = _main_format(draft)
    return kind.launch_note(job, after) if kind else None


def _main_format(draft: Draft) -> Format | None:
    name = draft.formats[0] if draft.formats else None
    if name not in MODULES or name in LAUNCHERS:
        return None
    return _for_framework(name, draft)


def _framework(draft: Draft) -> str:
    return find_framework(str(draft.fields.get("framework", "transformers")))[0]


def _for_framework(name: str, draft: Draft) -> Format:
    kind = format_named(name)
    return kind.backends.get(_framework(draft), kind)


def _capable_format(draft: Draft) -> Format | None:
    framework, own = _framework(draft), _main_format(draft)
    if own and own.framework == framework:
        return own
    name = _FORMAT_OF.get(framework, framework)
    return _for_framework(name, draft) if name in MODULES else None


def _spelled(kind: Format, name: str, job: Job, draft: Draft) -> Keys:
    spelling = kind.spellings[name]
    if not isinstance(spelling, str):
        return spelling(job, draft)
    origin, keys = draft.origins.get(name), spelling.split()
    return {origin.key if origin and origin.key in keys else keys[0]: value_of(job, name)}


def _launcher_key(draft: Draft, name: str) -> str | None:
    origin = draft.origins.get(name)
    if origin is None or _LAUNCHER_KEYS.get(origin.key.rpartition(".")[2]) != name:
        return None
    return _placed(draft, origin)


def _placed(draft: Draft, origin: Origin) -> str:
    return origin.key if origin.file == draft.name else f"{origin.file}: {origin.key}"


def _is_stale(draft: Draft, job: Job, after: Job, name: str) -> bool:
    """Whether a job file needs this field written anew."""
    if value_of(job, name) == value_of(after, name):
        return False
    if name == ACCUM:
        return ACCUM in draft.fields or GLOBAL not in draft.fields
    return name in draft.fields and draft.fields[name] not in ("bf16", "fp16")
