"""`perfmodel.check`: stop a job that will not fit before it has cost anything."""

import os
from typing import Any

import msgspec
from msgspec import Struct

from perfmodel.api import check_draft, with_data
from perfmodel.hooks.device import Seat, own_seat
from perfmodel.hooks.guard import Unanswerable, harmless, reason, say, warn
from perfmodel.hooks.live_job import live_draft
from perfmodel.hooks.placement import GPU
from perfmodel.hooks.ranks import Mailbox, call_name, mailbox
from perfmodel.hooks.report import report
from perfmodel.hooks.request import (
    SEQ_LEN,
    Request,
    as_it_runs,
    draft_of,
    request_of,
    with_files_read,
)
from perfmodel.predictor.traced import stand_in_fields
from perfmodel.probe.model_sketch import is_module
from perfmodel.probe.world import World, world
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob, NotModelled, shown

NOT_CHECKED = "the job was not checked"
_OFF = ("off", "0", "false", "no")
_RANKS_WAIT_S = 15  # rank 0 may be the only one that calls
_VERDICT_WAIT_S = 600  # rank 0 may be loading a checkpoint that the others skip


class WillNotFit(RuntimeError):
    """The job would run out of memory. `answer` says why, and what to change."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self.answer = answer

    def __str__(self) -> str:
        return (
            f"{report(self.answer, brief=True)}\n  To launch it anyway, set PERFMODEL_CHECK=warn."
        )


class _Finding(Struct, frozen=True):
    """What rank 0 tells the others."""

    answer: Answer | None = None
    stops: bool = False
    invalid: tuple[str, str | None] | None = None  # the message, and the field


def check(*sources: Any, **settings: Any) -> Answer | None:
    """Say whether a job fits, and raise `WillNotFit` if it surely doesn't.

    A source is a file, a mapping, `TrainingArguments`, a live model or its config, or an example
    input for that model. Settings are job fields by their short names, and win over the sources:

        perfmodel.check("config.yaml")
        perfmodel.check(model=model, seq_len=4096, micro_batch=2)
        perfmodel.check(resnet, images)

    Call it on every rank. It returns None if it is off or cannot answer, and raises `InvalidJob`
    for bad input. It stops no job on a guess of the GPU, its free memory or the layout. With
    PERFMODEL_CHECK=warn it raises nothing, and with `off` it does nothing.
    """
    mode = check_mode()
    if mode != "off":
        with harmless(NOT_CHECKED, but=(WillNotFit, InvalidJob) if mode == "stop" else ()):
            return check_request(request_of(sources, settings), may_stop=mode == "stop")
    return None


def check_mode() -> str:
    word = os.environ.get("PERFMODEL_CHECK", "").strip().lower()
    if word in ("", "on", "1", "true", "yes", "stop"):
        return "stop"
    if word not in (*_OFF, "warn"):
        warn(f"PERFMODEL_CHECK is {shown(word)}, and is taken as warn. Write warn or off.")
    return "off" if word in _OFF else "warn"


def check_request(request: Request, may_stop: bool) -> Answer | None:
    here = world()
    box = mailbox(here, f"check/{call_name()}")
    finding = _follow(here, box) if box and here.rank else _lead(request, here, box, may_stop)
    if finding.invalid:
        raise InvalidJob(*finding.invalid)
    if finding.answer and finding.stops:
        raise WillNotFit(finding.answer)
    return finding.answer


def _follow(here: World, box: Mailbox) -> _Finding:
    box.put(f"seat/{here.rank}", msgspec.json.encode(own_seat(here)))
    messages = box.collect(["finding"], _VERDICT_WAIT_S)
    box.put(f"read/{here.rank}")
    if not messages:
        raise Unanswerable("rank 0 gave no verdict. Call perfmodel.check on every rank")
    return msgspec.json.decode(messages[0], type=_Finding)


def _lead(request: Request, here: World, box: Mailbox | None, may_stop: bool) -> _Finding:
    finding = _Finding()
    others = range(1, here.size)
    try:
        answer, sure = _answer(request, here, _seats(here, box))
        finding = _Finding(answer, stops=may_stop and sure and answer.verdict == "oom")
        if here.rank == 0:
            say(report(answer))
    except Exception as error:
        if may_stop and isinstance(error, InvalidJob) and not isinstance(error, NotModelled):
            finding = _Finding(invalid=(str(error), error.field))
        elif here.rank == 0:
            warn(f"{NOT_CHECKED}: {reason(error)}")
    if box:
        box.put("finding", msgspec.json.encode(finding))
        if finding.stops or finding.invalid:  # the store may end with this process
            box.collect([f"read/{rank}" for rank in others], _RANKS_WAIT_S)
    return finding


def _seats(here: World, box: Mailbox | None) -> list[Seat]:
    if here.size > 1 and box is None:
        # Ranks that cannot talk agree only if none looks at the memory that happens to be free.
        seat = own_seat(World(), idle=True)
        return [seat] if seat else []
    seats = [own_seat(here)]
    if box:
        messages = box.collect([f"seat/{rank}" for rank in range(1, here.size)], _RANKS_WAIT_S)
        seats += [msgspec.json.decode(message, type=Seat | None) for message in messages]
    return [seat for seat in seats if seat]


def _answer(request: Request, here: World, seats: list[Seat]) -> tuple[Answer, bool]:
    """The answer, and whether it is for a GPU that was named or found."""
    request, traced = with_files_read(request), False
    try:
        request = as_it_runs(request)
    except Unanswerable as error:
        if request.example is None or not is_module(request.model):
            raise Unanswerable(f"{error}. To have it traced: check(model, example_input)") from None
        settings = request.settings | stand_in_fields("module", 0)
        request = msgspec.structs.replace(request, model_as_it_ran=Draft(), settings=settings)
        request.defaults = {SEQ_LEN: 1} | request.defaults  # without tokens, a sample counts as one
        traced = True
    try:
        draft = live_draft(request, here, seats)
    except InvalidJob as error:
        if traced and (error.field or "").startswith("parallel."):  # the stand-in has one head
            raise Unanswerable("a trace cannot show a model split over GPUs") from None
        raise
    sure = draft.fields[GPU] != "cpu" or GPU in draft_of(request).fields
    if not sure:
        draft.warnings.append("No GPU was found, so this is for the CPU. Name one: gpu='H100'.")
    if traced:
        from perfmodel.hooks.unknown_module import answer_module

        return answer_module(request.model, request.example, draft), sure
    # A length that the script gives, or a batch of its own, says more than the data on disk.
    is_told = SEQ_LEN in request.settings or request.example is not None
    return check_draft(draft if is_told else with_data(draft)), sure
