"""A draft at the lengths of its data: memory for the longest batch, speed for the usual one."""

import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from perfmodel.readers.data.counting import Progress
from perfmodel.readers.data.counts import TOKENIZER, lengths_of, tokenizer_of
from perfmodel.readers.data.rows import BadRow
from perfmodel.readers.formats import JOB
from perfmodel.readers.frameworks.trainer import UNPACKED
from perfmodel.readers.merge import COMPLETION, MICRO, PROMPT, SEQ_LEN, whole_number
from perfmodel.readers.source import Source
from perfmodel.spec.amount import MEAN, Amount, Lengths
from perfmodel.spec.draft import Draft, OpenQuestion
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import coerce
from perfmodel.spec.words import counted

_MULTIPLE = 64  # to which several frameworks pad a batch
_DOCUMENT = "training.document_len"
_CUT = 0.005  # the share of the samples from which their cutting is worth a word


def apply_data(draft: Draft, progress: Progress = lambda *_: None) -> None:
    """Change the draft in place. Data that cannot be read leaves it as it is, with a warning."""
    is_grpo = COMPLETION in draft.fields or draft.fields.get("training.objective") == "grpo"
    beside = Source("", JOB, {}, Path(draft.name).absolute()) if draft.name else None
    tokenizer = tokenizer_of(str(draft.fields.get("model.name", "")), beside)
    counts = []
    for path in (path for paths in draft.amount.files.values() for path in paths):
        try:
            counts.append(lengths_of(path, draft.amount.columns, is_grpo, tokenizer, progress))
        except (BadRow, InvalidJob, OSError, EOFError, zlib.error) as error:
            draft.warnings.append(f"{path}: {error}. The data was not used.")
            return
        draft.warnings += [f"{path}: {text}. It is left out." for text in counts[-1].bad_rows]
    lengths = _joined(counts)
    if not lengths.rows:
        draft.warnings.append("The data set holds no sample, so it was not used.")
        return
    name = PROMPT if is_grpo else SEQ_LEN
    guesses = [each for each in draft.open_questions if name == next(iter(each.alternatives[0]))]
    limit = None if guesses else whole_number(draft.fields, name)
    amount = draft.amount = replace(draft.amount, lengths=lengths, limit=limit)
    draft.assumptions.insert(0, _summary(amount, lengths))
    if amount.packs or _DOCUMENT in draft.fields:
        draft.amount = replace(amount, packs=True)
    elif lengths.has_media or draft.fields.get("training.images"):
        draft.assumptions.insert(1, "The samples have images, so their lengths stay at the limit")
    elif not amount.pads_to_limit:
        draft.open_questions = [each for each in draft.open_questions if each not in guesses]
        draft.assumptions = [line for line in draft.assumptions if not line.startswith(UNPACKED)]
        _set_lengths(draft, name, lengths)


def _joined(counts: Sequence[Lengths]) -> Lengths:
    return Lengths(
        histogram=dict(sum((Counter(each.histogram) for each in counts), Counter())),
        longest=max(each.longest for each in counts),
        is_counted=all(each.is_counted for each in counts),
        has_media=any(each.has_media for each in counts),
    )


def _summary(amount: Amount, lengths: Lengths) -> str:
    how = "counted with the model's tokenizer"
    if not lengths.is_counted:
        how = f"estimated from their bytes, as the model's {TOKENIZER} is not here"
    cut = sum(rows for size, rows in lengths.histogram.items() if size > (amount.limit or size))
    share = cut / lengths.rows
    return (
        f"{', '.join(amount.files)}: {counted(lengths.rows, 'sample')} of {lengths.mean():,.0f} "
        f"tokens on average and {lengths.longest:,} at most, {how}"
        + f"; {share:.0%} are over the limit, and are taken as cut"
        * (share >= _CUT)
    )


def _set_lengths(draft: Draft, name: str, lengths: Lengths) -> None:
    def padded(length: int) -> int:
        return min(length + -length % _MULTIPLE, draft.amount.limit or 1 << 24)

    fields, amount = draft.fields, draft.amount
    fields[name], likely = padded(lengths.longest), padded(max(lengths.histogram))
    if not lengths.is_counted and likely < fields[name]:
        text = (
            f"Without the model's {TOKENIZER}, the longest sample is taken at a token a byte, "
            f"which holds in any language. In English it would have about {likely:,}."
        )
        change: dict[str, object] = {name: likely}
        draft.open_questions.append(OpenQuestion(text, (change,)))
    if name == PROMPT:
        if COMPLETION in fields:  # the two then give the whole
            fields.pop(SEQ_LEN, None)
    elif MEAN not in fields:
        draft.amount = replace(amount, sets_mean=True)
        fields[MEAN] = draft.amount.padded_mean(whole_number(fields, MICRO) or 1, fields[name])
    elif coerce(MEAN, fields[MEAN]) > fields[name]:
        del fields[MEAN]
