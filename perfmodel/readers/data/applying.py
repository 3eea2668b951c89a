"""A draft at the lengths of its data: memory for the longest batch, speed for the usual one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from perfmodel.readers.data.counting import Progress
from perfmodel.readers.data.counts import TOKENIZER, lengths_of, tokenizer_of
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
_NO_LIMIT = 1 << 24
_BYTES_A_TOKEN = 4  # in usual text
_PACKED = ("training.document_len", "training.packing_mask")
_CUT = 0.005  # the share of the samples from which their cutting is worth a word


def apply_data(draft: Draft, progress: Progress) -> None:
    """Change the draft in place. Data that cannot be read leaves it as it is, with a warning."""
    fields, amount = draft.fields, draft.amount
    is_grpo = COMPLETION in fields or fields.get("training.objective") == "grpo"
    if (read := _read(draft, is_grpo, progress)) is None:
        return
    lengths, is_whole = read
    name = PROMPT if is_grpo else SEQ_LEN
    is_guessed = name not in draft.origins and any(_asks(q, name) for q in draft.open_questions)
    limit = (not is_guessed and whole_number(fields, name)) or _NO_LIMIT
    draft.assumptions.insert(0, _summary(amount, lengths, limit))
    within = {size: rows for size, rows in lengths.histogram.items() if size <= limit}
    if amount.long_rows == "dropped" and within and within != lengths.histogram:
        lengths, is_whole = replace(lengths, histogram=within), False
    is_packed = amount.packs or (amount.pads and any(key in fields for key in _PACKED))
    amount = draft.amount = replace(amount, lengths=lengths, packs=is_packed)
    if not (amount.epochs or amount.steps or amount.samples or amount.tokens):
        draft.assumptions.insert(1, "No epochs or steps are given, so training is one epoch")
    if lengths.has_media or fields.get("training.images"):
        draft.assumptions.insert(1, "The samples have images, so their lengths stay at the limit")
    elif not (is_packed or amount.pads_to_limit or (is_grpo and SEQ_LEN in draft.origins)):
        _drop_guesses(draft, name)
        _set_lengths(draft, name, lengths, limit)
        _ask(draft, name, lengths, limit, is_whole)


def _read(draft: Draft, is_grpo: bool, progress: Progress) -> tuple[Lengths, bool] | None:
    """The lengths of all the parts together, and whether every row of them is trained on."""
    beside = Source("", JOB, {}, Path(draft.name).absolute()) if draft.name else None
    tokenizer = tokenizer_of(str(draft.fields.get("model.name", "")), beside)
    shares: list[tuple[Lengths, float]] = []
    for part in draft.amount.parts:
        try:
            lengths = lengths_of(part.files, draft.amount.columns, is_grpo, tokenizer, progress)
        except (InvalidJob, OSError) as error:
            draft.warnings.append(f"{str(error).rstrip('.')}. The data was not used.")
            return None
        if lengths.bad:
            named = "; ".join(lengths.bad_rows)
            draft.warnings.append(f"{named}. The count leaves out {counted(lengths.bad, 'row')}.")
        if (rows := lengths.rows) <= lengths.bad:
            holds = "too few good rows" if rows else "no sample"
            draft.warnings.append(f"{part.name} holds {holds}. The data was not used.")
            return None
        taken = max(min(part.rows or round(rows * part.share), part.most_rows), 1)
        shares.append((lengths, taken / rows))
    return _joined(shares, draft.amount.system_bytes), all(share >= 1 for _, share in shares)


def _joined(shares: Sequence[tuple[Lengths, float]], system_bytes: int) -> Lengths:
    histogram: dict[int, float] = defaultdict(float)
    for lengths, share in shares:
        for size, rows in lengths.histogram.items():
            histogram[size + system_bytes // _BYTES_A_TOKEN] += rows * share
    return Lengths(
        histogram=dict(histogram),
        longest=max(each.longest for each, _ in shares) + system_bytes,
        reached=max(each.reached for each, _ in shares),
        is_counted=all(each.is_counted for each, _ in shares),
        has_media=any(each.has_media for each, _ in shares),
    )


def _summary(amount: Amount, lengths: Lengths, limit: int) -> str:
    how = "counted with the model's tokenizer"
    if not lengths.is_counted:
        how = f"estimated from their bytes, without the model's {TOKENIZER}"
    over = sum(rows for size, rows in lengths.histogram.items() if size > limit) / lengths.rows
    return (
        f"{', '.join(part.name for part in amount.parts)}: {counted(lengths.rows, 'sample')} of "
        f"{lengths.mean():,.0f} tokens on average and {lengths.longest:,} at most, {how}"
    ) + (f"; {over:.0%} are over the limit, and are {amount.long_rows}" if over >= _CUT else "")


def _asks(question: OpenQuestion, name: str) -> bool:
    return any(next(iter(change), None) == name for change in question.alternatives)


def _drop_guesses(draft: Draft, name: str) -> None:
    """What the files left open of this length, the data tells. Completions stay open."""
    draft.assumptions = [line for line in draft.assumptions if not line.startswith(UNPACKED)]
    questions = []
    for question in draft.open_questions:
        rest = ({k: v for k, v in each.items() if k != name} for each in question.alternatives)
        text = question.text
        if _asks(question, name):
            text = (
                "Memory is for completions that reach their limit. Give the longest that you "
                f"expect with --set {COMPLETION}=N."
            )
        if changes := tuple(filter(None, rest)):
            questions.append(OpenQuestion(text, changes))
    draft.open_questions = questions


def _padded(length: float, limit: int, multiple: int) -> int:
    return min(math.ceil(max(length, 1) / multiple) * multiple, limit)


def _set_lengths(draft: Draft, name: str, lengths: Lengths, limit: int) -> None:
    fields, amount = draft.fields, draft.amount
    fields[name] = _padded(lengths.longest, limit, math.lcm(_MULTIPLE, amount.multiple))
    if name == PROMPT:
        if COMPLETION in fields:  # the two then give the whole
            fields.pop(SEQ_LEN, None)
    elif MEAN not in fields:
        draft.amount = replace(amount, sets_mean=True)
        fields[MEAN] = draft.amount.padded_mean(whole_number(fields, MICRO) or 1, fields[name])
    elif coerce(MEAN, fields[MEAN]) > fields[name]:
        del fields[MEAN]


def _ask(draft: Draft, name: str, lengths: Lengths, limit: int, is_whole: bool) -> None:
    """The length is a bound. No job is called `oom` for tokens that it may never meet."""
    amount, longest = draft.amount, draft.fields[name]
    least: float = lengths.reached
    why = "allows for a template, and for the rows that were not tokenised"
    if not lengths.is_counted:
        why = f"is a token a byte, which holds in any language. The model's {TOKENIZER} would tell"
    if not is_whole or (amount.long_rows == "dropped" and lengths.longest > limit):
        least = min(least, lengths.mean(limit, min(lengths.rows, _MULTIPLE)))
        why = "allows for rows that the config may leave out"
    elif not amount.pads and (micro := whole_number(draft.fields, MICRO) or 1) > 1:
        least = min(least, (least + (micro - 1) * lengths.mean(limit)) / micro)
        why = "allows for a batch of none but the longest rows"
    least = _padded(least, limit, math.lcm(_MULTIPLE, amount.multiple))
    if least < longest:
        text = f"The longest batch may have as few as {least:,} tokens a sample: {longest:,} {why}."
        draft.open_questions.append(OpenQuestion(text, ({name: least},)))
    if amount.is_rewritten and longest < limit < _NO_LIMIT:
        text = (
            f"The script's own code prepares the rows, and may lengthen them up to {limit:,} "
            "tokens. Give the prepared rows with --dataset."
        )
        draft.open_questions.append(OpenQuestion(text, ({name: limit},)))
