"""What a script handed over, sorted by kind and read into a draft."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from perfmodel.hooks.guard import Unanswerable
from perfmodel.hooks.live_model import model_draft
from perfmodel.hooks.live_weights import PartlyFrozen
from perfmodel.hooks.versions import version_fields
from perfmodel.probe.batch_images import Images, images_in
from perfmodel.probe.batches import batch_size, first_tensor
from perfmodel.probe.meter import imported_versions
from perfmodel.probe.model_sketch import is_config, is_module
from perfmodel.probe.trainer_sketch import plain_arguments
from perfmodel.readers.arguments import arguments_source
from perfmodel.readers.frameworks.frozen import FROZEN
from perfmodel.readers.frameworks.images import IMAGES, TOKENS, TOWER, are_guessed, token_pixels
from perfmodel.readers.merge import GPUS, names_a_model, whole_number
from perfmodel.readers.model_choice import model_of
from perfmodel.readers.read import load_all, read
from perfmodel.readers.source import Source
from perfmodel.spec.draft import Draft, OpenQuestion
from perfmodel.spec.errors import InvalidJob, either, nearest, shown
from perfmodel.spec.fields import BARE_NAMES, FIELDS, SECTIONS, flatten
from perfmodel.spec.job import Job
from perfmodel.spec.model import Vision
from perfmodel.spec.spellings import spelled

PRECISION, LOAD = "training.precision", "training.load_dtype"
SEQ_LEN, MICRO = "training.seq_len", "training.micro_batch"


class Request(Struct, kw_only=True):
    files: list[Any] = field(default_factory=list)  # paths and mappings
    arguments: Source | None = None  # TrainingArguments
    model: Any = None  # a module, its sketch or its config
    model_as_it_ran: Draft | None = None  # what it said of the job, in place of what it says now
    example: Any = None
    images: Images | None = None  # those of the example
    is_first_batch: bool = False  # the example is one of many, and others may be larger
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted field; they win over all
    # Fields that hold unless a file says otherwise, and what is asked if one of them is used.
    defaults: dict[str, Any] = field(default_factory=dict)
    questions: dict[str, OpenQuestion] = field(default_factory=dict)
    unmodelled: list[str] = field(default_factory=list)
    versions: dict[str, str] | None = None  # of the libraries, if another process has them


def request_of(sources: Sequence[Any], settings: Mapping[str, Any]) -> Request:
    request = Request()
    settings = dict(settings)
    request.example = settings.pop("example_input", None)
    if is_module(settings.get("model")) or is_config(settings.get("model")):
        request.model = settings.pop("model")
    for source in (*sources, settings.pop("args", None)):
        if is_module(source) or is_config(source):
            request.model = source
        elif hasattr(source, "per_device_train_batch_size"):
            request.arguments = arguments_source(plain_arguments(source))
        elif isinstance(source, Job):
            request.files.append(source.to_dict())
        elif first_tensor(source) is not None:
            request.example = source
        elif isinstance(source, str | os.PathLike | Mapping):
            request.files.append(source)
        elif source is not None:
            raise InvalidJob(
                f"A job is a path, a mapping, TrainingArguments, a model or its config, not "
                f"{type(source).__name__}. An example input is made of torch tensors."
            )
    request.settings = _dotted(settings)
    request.images = images_in(request.example)
    if size := batch_size(request.example):
        request.defaults = {MICRO: size.rows} | ({SEQ_LEN: size.length} if size.length else {})
    return request


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`seq_len=4096` stands for `training.seq_len`; `hardware={"gpu": ...}` is a whole section."""
    named = {}
    for key, value in settings.items():
        if key not in BARE_NAMES and key not in FIELDS and key not in SECTIONS:
            close = nearest(key, BARE_NAMES)
            hint = f" Did you mean {either(close)}?" if close else ""
            raise InvalidJob(f"{shown(key)} is no field of a job.{hint}")
        named[BARE_NAMES.get(key, key)] = (
            os.fspath(value) if isinstance(value, os.PathLike) else value
        )
    return flatten(named)


def draft_of(request: Request, found: Mapping[str, Any] | None = None) -> Draft:
    """The files, under the live model, under the settings, under what was `found` out."""
    live, found = _live_draft(request), dict(found or {})
    draft, seen = _layered(request, live, found), request.images
    vision = (shape := model_of(draft)) and shape.vision
    said = IMAGES in request.settings or (
        draft.fields.keys() & {IMAGES, TOKENS} and not are_guessed(draft)
    )
    if vision and seen and seen.number and not said:
        length = whole_number(draft.fields, SEQ_LEN) or 1
        fields = image_fields(seen, vision, seen.rows, length)
        draft = _layered(request, live, fields | found)
        if request.is_first_batch and not vision.image_size:
            text = "A later batch may have larger images. Give the largest: image_tokens=N."
            most = {TOKENS: max(int(length // fields[IMAGES]), 1)}
            draft.open_questions.append(OpenQuestion(text, (most,)))
    if vision and seen and not seen.exact and not said:
        draft.unmodelled.append("the batch's images, whose sizes its shapes don't tell")
    # A tower that meets no image gets no gradients, and so no optimizer states.
    has_images = draft.fields.get(IMAGES, TOKENS in draft.fields)
    if not has_images and TOWER in live.fields.keys() - request.settings.keys():
        del draft.fields[TOWER]
    return draft


def image_fields(seen: Images, vision: Vision, samples: int, length: int) -> dict[str, Any]:
    if not seen.number:
        return {IMAGES: 0}
    images = seen.number / samples
    tokens = seen.pixels / token_pixels(vision) + seen.patches / vision.merge
    each = min(round(tokens / seen.number), int(length // images))
    return {IMAGES: min(images, length), TOKENS: max(each, 1)}


def _layered(request: Request, live: Draft, found: Mapping[str, Any]) -> Draft:
    overrides = {**live.fields, **request.settings, **found}
    if request.arguments is None:
        draft = read(request.files, overrides)
        stated = set(draft.fields)
    else:
        if request.files:
            overrides = {**read(request.files, overrides).fields, **overrides}
        stated = set(read([request.arguments], overrides).origins)
        # What was seen of the job is better than what the reader would guess.
        seen = {name: value for name, value in request.defaults.items() if name not in stated}
        draft = read([request.arguments], {**seen, **overrides})
    draft.open_questions += [
        asked for name, asked in request.questions.items() if name not in stated
    ]
    draft.open_questions += [
        asked
        for asked in live.open_questions
        if request.settings.keys().isdisjoint(asked.alternatives[0])
    ]
    versions = imported_versions() if request.versions is None else request.versions
    draft.fields = {**request.defaults, **version_fields(draft, versions), **draft.fields}
    draft.unmodelled += live.unmodelled + request.unmodelled
    draft.effects |= live.effects
    if LOAD in live.fields and PRECISION not in request.settings:
        _follow_weights(draft, live.fields[LOAD])
    return draft


def is_callers(request: Request, name: str) -> bool:
    """Whether a field is the caller's to get right, and not what was read off their objects."""
    seen = request.defaults.keys() if not request.files else set()
    return name in request.settings or name not in {*seen, *_live_draft(request).fields}


def with_files_read(request: Request) -> Request:
    """The request with its files and mappings as they are now, whatever becomes of them."""
    files = [part for source in request.files for part in load_all(_copied(source))]
    return replace(request, files=files, settings=_copied(request.settings))


def as_launched(request: Request, gpus: int) -> Request:
    """As `with_files_read`, and with the files that those name and the model's shape too."""
    request = with_files_read(request)
    try:
        draft = draft_of(request)
    except InvalidJob as error:
        if error.field != GPUS:  # which a launch script may leave to the launch
            raise
        draft = draft_of(request, {GPUS: gpus})
    if _live_draft(request).fields:
        return request
    shape = {name: value for name, value in draft.fields.items() if name.startswith("model.")}
    return replace(request, settings=request.settings | shape, unmodelled=draft.unmodelled)


def as_it_runs(request: Request) -> Request:
    """The request with its model as it is now. A script may merge or convert it afterwards."""
    return replace(request, model_as_it_ran=_live_draft(request))


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _live_draft(request: Request) -> Draft:
    """A module that the formulas don't know will do, if the user says which model it is."""
    if request.model_as_it_ran:
        return request.model_as_it_ran
    if request.model is None:
        return Draft()
    try:
        return model_draft(request.model)
    except Unanswerable as error:
        fields = read(request.files, request.settings).fields
        if not names_a_model(fields):
            raise
        unsaid = isinstance(error, PartlyFrozen) and fields.get("training.method", "full") == "full"
        unmodelled = [str(error)] * (unsaid and FROZEN not in fields)
        return Draft(unmodelled=unmodelled, effects=dict.fromkeys(unmodelled, "less"))


def _follow_weights(draft: Draft, dtype: str) -> None:
    """Weights in 16 bits train in 16 bits, even where no setting asks for it."""
    stated = spelled(draft.fields.get(PRECISION, ""))
    if dtype != "fp32" and stated in ("", "fp32"):
        draft.fields[PRECISION] = f"{dtype}-pure" if dtype == "fp16" else dtype
        draft.fields.setdefault("training.autocast", False)
    elif not stated:
        text = "The weights are in fp32, and autocast is assumed. Without it, say precision='fp32'."
        draft.open_questions.append(OpenQuestion(text, ({PRECISION: "fp32"},)))
