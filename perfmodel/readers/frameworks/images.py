"""The images of a vision job. A config limits their size at most, and the data has the rest."""

import re

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.merge import PROMPT, SEQ_LEN, whole_number
from perfmodel.spec.draft import Draft, Guess
from perfmodel.spec.job import Job
from perfmodel.spec.model import Model, Vision

IMAGES, TOKENS, TOWER = "training.images", "training.image_tokens", "training.train_vision"
_GUESSED = "a sample is taken to have"
_VISION_NAME = re.compile(r"(?<![a-z])(vlm?|vision|mllm)(?![a-z])|llava|pixtral|paligemma|internvl")


def is_named_for_vision(config: ConfigKeys, *keys: str) -> bool:
    """Whether a model, a data set or a script has such a name. Its folders say nothing."""
    names = (word.rstrip("/").rpartition("/")[2] for key in keys for word in config.words(key))
    return any(map(_VISION_NAME.search, names))


def token_pixels(vision: Vision) -> int:
    return vision.patch_size**2 * vision.merge


def settle_images(
    config: ConfigKeys,
    draft: Draft,
    model: Model,
    *,
    sign: str | None,
    trained: bool,
    limit: tuple[str, int] | None = None,
) -> None:
    """`sign` is the key that shows a vision job, and `limit` one that caps an image's pixels."""
    fields, vision = draft.fields, model.vision
    stated = fields.get(IMAGES, int(TOKENS in fields) or None)
    if vision is None or str(stated) in ("0", "0.0") or (stated is None and sign is None):
        return  # a tower that is not modelled has a warning of its own
    key = sign or next(iter(config.values))
    config.settle(draft, TOWER, trained, key)
    if TOKENS in fields:
        return
    config.settle(draft, IMAGES, 1, key)
    length = whole_number(fields, PROMPT) or whole_number(fields, SEQ_LEN) or 1
    room = max(length // (whole_number(fields, IMAGES) or 1), 1)
    square = vision.image_size**2 // token_pixels(vision)
    tokens = square or (limit and max(limit[1] // token_pixels(vision), 1))
    size = ""
    if tokens:
        config.settle(draft, TOKENS, min(tokens, room), limit[0] if limit else key)
        size = f" of {min(tokens, room):,} tokens"
    else:
        text = f"Nothing limits an image's size. Give the largest with --set {TOKENS}=N."
        config.ask(text, {TOKENS: room})
    if tokens and tokens > room:
        source = "This model's square" if square or not limit else config.spelling(limit[0])
        draft.warnings.append(
            f"{source} allows {tokens:,} tokens for an image, but a sample has {length:,}. "
            f"Each image is taken as {room:,} tokens."
        )
    if stated is None:
        _guess(draft, f"one image{size}", IMAGES, 0)
    elif not square:
        _guess(draft, f"images{size or ' of a usual size'}", TOKENS, 1)


def _guess(draft: Draft, what: str, name: str, least: int) -> None:
    text = f"{_GUESSED} {what}; the data decides ({IMAGES}, {TOKENS})"
    draft.assumptions.append(text)
    draft.guesses.append(Guess(text, {name: least}))


def are_guessed(draft: Draft) -> bool:
    return any(guess.text.startswith(_GUESSED) for guess in draft.guesses)


def pixels_of(job: Job) -> int | None:
    """Of one image, where the job has images whose size can be chosen."""
    vision, tokens = job.model.vision, job.training.image_tokens
    if vision and job.training.images and tokens and not vision.image_size:
        return tokens * token_pixels(vision)
    return None
