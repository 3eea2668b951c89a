"""Which question a log raises: why it died, or how fast it runs."""

from collections.abc import Callable
from pathlib import Path

from perfmodel.planning.diagnosis.death import diagnose_death
from perfmodel.planning.diagnosis.record import Diagnosis, diagnosis
from perfmodel.planning.diagnosis.speed import diagnose_speed
from perfmodel.planning.diagnosis.tensors import tensor_of
from perfmodel.planning.targets import Reader
from perfmodel.readers.frameworks.trainer import is_unpacked
from perfmodel.runs.logs import NothingTimed, run_in
from perfmodel.runs.logs.ending import ending_of, error_of
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Draft
from perfmodel.spec.fields import value_of
from perfmodel.spec.gpus import all_gpus
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.run import GIB, step_seconds

_GPU = "hardware.gpu"
_FROM_THE_LOG = ("training.global_batch", "training.mean_seq_len")
_AT_LIMIT = (
    "The batch that failed was as long as the config allows, though no sample here is. The run "
    "pads or packs to that length, or read other data."
)


def diagnose_log(
    text: str, name: str, read: Reader, read_at_limit: Reader, answer_of: Callable[[Draft], Answer]
) -> Diagnosis:
    """`read` gives the job at the lengths of its data, and `read_at_limit` at its config's."""
    ending, draft = ending_of(text), read({})
    if ending:
        card = _card(ending.total) if ending.total and _GPU not in draft.fields else {}
        if card:
            draft = read(card)
        if ending.tried and draft.amount.lengths:
            at_limit = read_at_limit(card)
            if _has_tensor(at_limit, ending.tried) and not _has_tensor(draft, ending.tried):
                read, draft = read_at_limit, at_limit
                draft.warnings.append(_AT_LIMIT)
        if card:
            draft.warnings.append(f"The GPU is taken as {card[_GPU]}, by its size. Give --gpu.")
        return diagnose_death(
            ending, draft, answer_of(draft), lambda change: answer_of(read({**card, **change}))
        )
    job, said = resolve_draft(draft).job, "The log shows no lack of memory, and no timed steps."
    if (error := error_of(text)) is not None:
        said = f"The run ended in an error that is no lack of memory: {error}"
        return diagnosis("unknown", [said], [], {"outcome": "failed"}, answer_of(draft))
    try:
        run, warnings = run_in(text, Path(name), job, draft.fields, is_unpacked(draft))
    except NothingTimed:
        return diagnosis("unknown", [said], [], {}, answer_of(draft))
    seen = {each: value_of(run.job, each) for each in _FROM_THE_LOG}
    draft = read({each: value for each, value in seen.items() if value != value_of(job, each)})
    draft.warnings += warnings
    if (seconds := step_seconds(run)) is None:
        return diagnosis("unknown", [said], [], {}, answer_of(draft))
    return diagnose_speed(run, seconds, text, answer_of(draft))


def _has_tensor(draft: Draft, size: float) -> bool:
    return tensor_of(resolve_draft(draft).job, size, is_in_loss=False) is not None


def _card(size: float) -> dict[str, object]:
    cards = [gpu for gpu in all_gpus() if gpu.vendor != "cpu"]
    nearest = min(cards, key=lambda gpu: abs(gpu.memory_gib - size / GIB))
    return {_GPU: nearest.name, "hardware.memory_gib": size / GIB}
