"""Answers for the variants of a job, and each variant as a change to the user's files."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from perfmodel.layouts.space import MICRO, RECOMPUTE, SEQ_LEN, Change, Space, has_own_format
from perfmodel.predictor.duration import with_duration
from perfmodel.predictor.predictor import Predictor
from perfmodel.predictor.questions import answers_with
from perfmodel.readers.formats import LAUNCHERS
from perfmodel.readers.write_back import expressible, keys_to_write
from perfmodel.spec.amount import MEAN
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import OpenQuestion, Resolved
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import FIELDS, value_of
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_fields
from perfmodel.spec.revision import revise


class Variant(Struct, frozen=True):
    change: Change  # as the space takes it
    answer: Answer


class VariantPredictor:
    """Says of a space's variants what `predict` would, once the user had made the change."""

    def __init__(self, predictor: Predictor, space: Space, resolved: Resolved) -> None:
        self.predictor, self.space, self.resolved = predictor, space, resolved

    def variants(self, changes: Sequence[Change]) -> list[Variant | None]:
        """None where the changed job cannot run."""
        jobs = [self.space.variant(change) for change in changes]
        items = {place: replace(self.resolved, job=job) for place, job in enumerate(jobs) if job}
        if not items:
            return [None] * len(changes)
        answers = dict(zip(items, self.predictor.answers(list(items.values())), strict=True))
        unsettled = {
            place: (items[place], questions)
            for place, answer in answers.items()
            if answer.verdict != "oom" and (questions := self._still_open(changes[place]))
        }
        if unsettled:
            settled = answers_with(self.predictor.answers, list(unsettled.values()))
            answers.update(zip(unsettled, settled, strict=True))
        return [
            Variant(change, answers[place]) if place in answers else None
            for place, change in enumerate(changes)
        ]

    def as_change(
        self, variant: Variant, chosen: Sequence[str] = ()
    ) -> tuple[Answer, Change, Change]:
        """Its answer, every job field that differs, and the keys to write in the user's files.

        `chosen` are fields that were searched, and so are no assumptions even where unchanged.
        """
        space, after = self.space, variant.answer.job
        differs = differences(space.job, after)
        if space.draft.amount.sets_mean:  # it follows from the data, and no one writes it
            differs.pop(MEAN, None)
        if "parallel.tp" in differs and after.parallel.etp:  # it would follow tp unless restated
            differs["parallel.etp"] = after.parallel.etp
        asked = {name: new for name, new in space.whole(variant.change).items() if name in differs}
        if MICRO in asked:  # last, and so next to the accumulation that follows from it
            asked[MICRO] = asked.pop(MICRO)
        if "training.recompute_fraction" in differs:
            asked[RECOMPUTE] = after.training.recompute
        keys = keys_to_write(space.draft, space.job, asked)
        if SEQ_LEN in variant.change and SEQ_LEN not in differs:  # a guess, to be made the limit
            differs[SEQ_LEN] = length = after.training.seq_len
            keys |= keys_to_write(
                space.draft, revise(after, {SEQ_LEN: 2 * length}), {SEQ_LEN: length}
            )
        if (
            RECOMPUTE in variant.change
            and RECOMPUTE not in differs
            and space.leaves_open(RECOMPUTE)
        ):
            differs[RECOMPUTE] = kind = after.training.recompute  # a default, to be written out
            other = "full" if kind == "none" else "none"
            keys |= keys_to_write(space.draft, revise(after, {RECOMPUTE: other}), {RECOMPUTE: kind})
        keys.pop("hardware.gpus", None)  # the keys are for the variant's own hardware
        if has_own_format(space.draft):
            # A field that the format has no key for follows from the keys that it has.
            implied = {*asked} - expressible(space.draft)
            keys = {key: value for key, value in keys.items() if key not in implied}
        elif not {*space.draft.formats} & {*LAUNCHERS}:
            keys |= _left_over(space, keys, after)
            differs |= _left_over(space, differs, after)
        stale = tuple(f"{name}: " for name in (*differs, *keys, *chosen))
        assumptions = [text for text in variant.answer.assumptions if not text.startswith(stale)]
        answer = with_duration(replace(variant.answer, assumptions=assumptions), space.draft.amount)
        return answer, differs, _plain(keys)

    def _still_open(self, change: Mapping[str, object]) -> list[OpenQuestion]:
        return [
            question
            for question in self.space.draft.open_questions
            if next(iter(question.alternatives[0])) not in change
        ]


def _left_over(space: Space, keys: Change, after: Job) -> Change:
    """What a job file must say beside `keys`, where a default would otherwise go another way."""
    hardware = {"hardware.gpus": after.hardware.gpus, "hardware.nodes": after.hardware.nodes}
    fields, more = space.draft.fields, {}
    if "parallel.chunks" in fields and space.job.parallel.pp == 1 < after.parallel.pp:
        more["parallel.chunks"] = after.parallel.chunks  # the file's had no effect so far
    try:
        left = more | differences(resolve_fields(fields | keys | more | hardware).job, after)
        return {name: value for name, value in left.items() if name != MEAN}
    except InvalidJob:
        return {"parallel.dp": after.parallel.dp, "training.grad_accum": after.training.grad_accum}


def differences(job: Job, after: Job) -> Change:
    """By dotted field, followers included: it can be written over the whole job as it stands."""
    names = (
        f"{section}.{key}"
        for section in ("hardware", "training", "parallel", *["generation"] * bool(job.generation))
        for key, value in asdict(getattr(after, section)).items()
        if value != getattr(getattr(job, section), key)
    )
    return _plain({name: value_of(after, name) for name in names if name in FIELDS})


def _plain(change: Change) -> Change:
    return {key: list(value) if type(value) is tuple else value for key, value in change.items()}
