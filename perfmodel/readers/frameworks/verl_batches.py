"""verl's batches. Its large ones count prompts, and its micro-batches completions or tokens."""

from math import prod

from perfmodel.readers.config_keys import ConfigKeys, Keys, is_on
from perfmodel.readers.frameworks.verl_config import ACTOR, REF, ROLLOUT
from perfmodel.readers.merge import (
    ACCUM,
    COMPLETION,
    GLOBAL,
    GPUS,
    MICRO,
    PROMPT,
    SEQ_LEN,
    whole_number,
)
from perfmodel.spec.draft import Draft
from perfmodel.spec.fields import coerce
from perfmodel.spec.job import Job

GROUP, ROUND = "generation.samples_per_prompt", "generation.rollout_batch"
LOGPROB_BATCH, MEAN = "generation.logprob_batch", "training.mean_seq_len"
MINI, PROMPTS = f"{ACTOR}ppo_mini_batch_size", "data.train_batch_size"
_USUAL_MINI, _USUAL_PROMPTS, _USUAL_TOKENS = 256, 1024, 16384
_SHORT = 8  # the limit over the mean length, where completions end early

# A pass has keys for: whether it goes by tokens, its tokens, its samples, and those of all ranks.
Pass = tuple[str, str, str, str]
_SIZES = ("max_token_len_per_gpu", "micro_batch_size_per_gpu", "micro_batch_size")


def _pass(switch: str, prefix: str) -> Pass:
    tokens, samples, of_all = (prefix + size for size in _SIZES)
    return f"{switch}use_dynamic_bsz", tokens, samples, of_all


_UPDATE = _pass(ACTOR, f"{ACTOR}ppo_")
_SAMPLING, _REFERENCE = (_pass(f"{at}log_prob_", f"{at}log_prob_") for at in (ROLLOUT, REF))


def settle_batches(config: ConfigKeys, draft: Draft) -> None:
    """The sizes depend on the GPUs, the layout and the lengths, which overrides may change."""
    fields, keys = draft.fields, (*_UPDATE, *_SAMPLING, *_REFERENCE)
    config.remember(draft, " ".join(keys))
    config.skip(*keys)
    group = whole_number(fields, GROUP) or 1
    mini, prompts = config.number(MINI) or _USUAL_MINI, config.number(PROMPTS) or _USUAL_PROMPTS
    config.settle(draft, ROUND, prompts * group, PROMPTS)
    if ACCUM not in fields:
        config.settle(draft, GLOBAL, min(mini, prompts) * group, MINI)
    share = max((whole_number(fields, GLOBAL) or mini * group) // _replicas(draft), 1)

    by_tokens = _by_tokens(draft, _UPDATE) and MICRO not in fields
    micro = _samples(config, draft, _UPDATE)
    if by_tokens:
        micro = min(micro or _filling(draft, _USUAL_TOKENS), share)
        _settle_by_tokens(config, draft, micro, share)
    elif micro or MICRO in fields:
        config.settle(draft, MICRO, micro, config.key(*_UPDATE[2:]) or MINI)
    else:
        raise config.refusal(MINI, f"{_UPDATE[2]} is missing. Add it, or {_UPDATE[0]}=True.", MICRO)

    passes = _passes(bool(fields.get("training.reference_free")))
    if largest := max(_samples(config, draft, each) or 0 for each in passes):
        most = max(prompts * group // _replicas(draft), 1)
        config.settle(draft, LOGPROB_BATCH, min(largest, most), _SAMPLING[1 if by_tokens else 2])
    # Short samples fill a budget of tokens all the same, if a rank has enough of them.
    is_filled = by_tokens and share >= _SHORT * (micro or 1)
    if fields.get("generation.padding_free") and not is_filled:
        config.ask(
            f"The lengths are limits, and every sample is taken to reach them. Give the mean of a "
            f"prompt and its completion with --set {MEAN}=N.",
            {MEAN: max(_length(draft) // _SHORT, 1)},
        )


def _settle_by_tokens(config: ConfigKeys, draft: Draft, micro: int, share: int) -> None:
    """verl's micro-batches differ in size and a job's don't, so the update's size is rounded."""
    config.settle(draft, MICRO, micro, _UPDATE[1])
    accumulation = max(round(share / micro), 1)
    text = f"{_UPDATE[1]} is taken as {micro} sample{'s' * (micro > 1)} in a micro-batch"
    if share % micro and GLOBAL not in config.given and ACCUM not in draft.fields:
        draft.fields[GLOBAL] = micro * accumulation * _replicas(draft)
        text += f", and an update as {draft.fields[GLOBAL]:,} samples"
    draft.assumptions.append(text)
    tokens = (config.number(_UPDATE[1]) or _USUAL_TOKENS) * _split(draft)
    if micro > 1 and micro * _length(draft) > tokens and MEAN not in draft.fields:
        config.ask(
            f"{_UPDATE[1]} lies between {micro - 1} and {micro} samples of the full length.",
            {MICRO: micro - 1, ACCUM: accumulation},
        )


def _samples(config: ConfigKeys, draft: Draft, keys: Pass) -> int | None:
    if _by_tokens(draft, keys):
        tokens = config.number(keys[1])
        return tokens and _filling(draft, tokens)
    of_all = config.number(keys[3])
    return max(of_all // _replicas(draft), 1) if of_all else config.number(keys[2])


def _filling(draft: Draft, tokens: int) -> int:
    """The fewest samples that hold a GPU's tokens: one of the full length, and mean ones."""
    rest = max(tokens * _split(draft) - _length(draft), 0)
    mean = int(coerce(MEAN, draft.fields.get(MEAN) or _length(draft)))
    return 1 - (-rest // mean)


def _by_tokens(draft: Draft, keys: Pass) -> bool:
    own = draft.written.get(keys[0])
    return is_on(draft.written.get(_UPDATE[0]) if own is None else own)


def _passes(reference_free: bool) -> tuple[Pass, ...]:
    return (_SAMPLING,) if reference_free else (_SAMPLING, _REFERENCE)


def _length(draft: Draft) -> int:
    parts = (whole_number(draft.fields, name) or 1 for name in (PROMPT, COMPLETION))
    return whole_number(draft.fields, SEQ_LEN) or sum(parts)


def _split(draft: Draft) -> int:
    return whole_number(draft.fields, "parallel.cp") or 1


def _replicas(draft: Draft) -> int:
    each = prod(whole_number(draft.fields, f"parallel.{name}") or 1 for name in ("tp", "pp", "cp"))
    return max((whole_number(draft.fields, GPUS) or 1) // each, 1)


def micro_batch_keys(job: Job, draft: Draft) -> Keys:
    return _pass_keys(job, draft, _UPDATE, job.training.micro_batch)


def logprob_keys(job: Job, draft: Draft) -> Keys:
    keys: Keys = {}
    if job.generation and (samples := job.generation.logprob_batch):
        for each in _passes(job.training.reference_free):
            keys |= _pass_keys(job, draft, each, samples)
    return keys


def _pass_keys(job: Job, draft: Draft, keys: Pass, samples: int) -> Keys:
    """verl refuses a count for each GPU beside the older one for all."""
    training = job.training
    if _by_tokens(draft, keys):
        tokens = training.seq_len + (samples - 1) * int(training.mean_seq_len or training.seq_len)
        return {keys[1]: -(-tokens // job.parallel.cp)}
    return {keys[2]: samples} | ({keys[3]: None} if draft.written.get(keys[3]) else {})
