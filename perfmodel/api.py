"""Read a job, then predict and attach suggestions, or plan."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perfmodel.predictor.duration import with_duration
from perfmodel.predictor.predictor import default_predictor
from perfmodel.predictor.questions import answer_with, unless_guessed
from perfmodel.readers.model_choice import is_path
from perfmodel.readers.overrides import dotted
from perfmodel.readers.read import load_all, read
from perfmodel.readers.source import Source as Loaded
from perfmodel.spec.amount import Amount, Part
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Draft, Guess, Resolved
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.fields import flatten
from perfmodel.spec.gpus import cards_meant, find_gpu
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve_draft, resolve_fields
from perfmodel.spec.site import GPU, Site, read_site

if TYPE_CHECKING:
    from perfmodel.planning.diagnosis.record import Diagnosis
    from perfmodel.planning.plan import Planner
    from perfmodel.planning.plan_request import Request
    from perfmodel.readers.data.counting import Progress
    from perfmodel.spec.plan import Plan

Source = str | os.PathLike[str] | Mapping[str, Any] | Job

BATCH = 512  # jobs that are answered at once
TOP = 10  # layouts in a plan, for each choice of hardware


def predict(
    source: Source,
    *more: Source,
    gpu: str | None = None,
    gpus: int | None = None,
    nodes: int | None = None,
    model: str | None = None,
    overrides: Mapping[str, object] | None = None,
    dataset: str | os.PathLike[str] | None = None,
    tokens: float | str | None = None,
    price: float | str | None = None,
) -> Answer:
    """Whether a job fits, and how fast it runs.

    A source is a job file, a framework's own config, a mapping or a Job; several are merged left
    to right. The other arguments win over them, `overrides` as with `--set`. `dataset` is
    read in place of the data that the config names, `tokens` is the amount of training, and `price`
    that of one GPU for an hour. Raises InvalidJob.
    """
    changes = overrides_of(gpu, gpus, nodes, model) | dict(overrides or {})
    return answer_draft(priced(read_with_data([source, *more], changes, dataset), tokens, price))


def predict_many(jobs: Iterable[Source]) -> list[Answer]:
    """An answer for each job, in order and without suggestions. Raises InvalidJob."""
    if isinstance(jobs, str | os.PathLike | Mapping | Job):
        raise InvalidJob("predict_many takes a list of jobs. For one job, call predict.")
    answers: list[Answer] = []
    remaining = iter(jobs)
    while batch := list(itertools.islice(remaining, BATCH)):
        for outcome in answer_batch(batch):
            if isinstance(outcome, InvalidJob):
                raise InvalidJob(f"jobs[{len(answers)}]: {outcome}", outcome.field)
            answers.append(outcome)
    return answers


def plan(
    source: Source,
    *more: Source,
    gpu: str | Iterable[str] | None = None,
    gpus: int | str | Iterable[int] | None = None,
    nodes: int | None = None,
    model: str | None = None,
    overrides: Mapping[str, object] | None = None,
    tokens: float | str | None = None,
    price: float | str | Sequence[float] | Mapping[str, float] | None = None,
    top: int | None = TOP,
    tight: bool = False,
    dataset: str | os.PathLike[str] | None = None,
    fix: str | Iterable[str] = (),
    max: str | None = None,
) -> "Plan":
    """The layouts of a job that fit, fastest first, at the same global batch.

    The job is given as to `predict`, but `gpu` and `gpus` may be lists. `tokens` adds the days
    that they take, and `price`, of one GPU for an hour, their cost. Of each choice of hardware the
    `top` layouts are kept, or all for None; `tight` keeps risky ones too. `fix` names fields that
    stay as they are. With `max`, `seq_len` or `micro_batch`, it finds the largest that fits
    instead. Raises InvalidJob.
    """
    from perfmodel.planning.plan_request import Request

    if top is not None and (type(top) is not int or top < 1):
        raise InvalidJob(f"top is {shown(top)}: write a whole number from 1, or None for all.")
    changes = overrides_of(None, None, nodes, model) | dict(overrides or {})
    request = Request(gpu=gpu, gpus=gpus, tokens=tokens, price=price, fix=fix, largest=max)
    return planner([source, *more], changes, request, dataset).plan(top, tight)


def planner(
    sources: Sequence[Source | Loaded],
    overrides: Mapping[str, object],
    request: "Request",
    dataset: str | os.PathLike[str] | None = None,
    progress: "Progress" = lambda *_: None,
) -> "Planner":
    from perfmodel.planning.largest import LargestPlanner
    from perfmodel.planning.plan import Planner

    fixed = dotted(overrides)
    gpu, gpus = fixed.pop("hardware.gpu", request.gpu), fixed.pop("hardware.gpus", request.gpus)

    def read_on(hardware: Mapping[str, object]) -> Draft:
        return read_for_plan(sources, {**fixed, **hardware}, request, dataset, progress)

    kind = Planner if request.largest is None else LargestPlanner
    return kind(default_predictor(), read_on, replace(request, gpu=gpu, gpus=gpus))


def read_for_plan(
    sources: Sequence[Source | Loaded],
    overrides: Mapping[str, object],
    request: "Request",
    dataset: str | os.PathLike[str] | None = None,
    progress: "Progress" = lambda *_: None,
) -> Draft:
    if str(request.largest).endswith("seq_len"):  # whatever lengths the data has
        return read_draft(sources, overrides)
    return read_with_data(sources, overrides, dataset, progress)


def diagnose(
    sources: Sequence[Source], overrides: Mapping[str, object], log: str, name: str
) -> "Diagnosis":
    """What the text of a log says of the job's run. `name` is the log's, for messages."""
    from perfmodel.planning.diagnosis.reading import diagnose_log

    def read_with(change: Mapping[str, object]) -> Draft:
        return read_with_data(sources, {**overrides, **change})

    def read_at_limit(change: Mapping[str, object]) -> Draft:
        return read_draft(sources, {**overrides, **change})

    return diagnose_log(log, name, read_with, read_at_limit, answer_draft)


@contextlib.contextmanager
def _no_cycle_search() -> Iterator[None]:
    """Answers hold no cycles, and beside a large heap the search takes 40% of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_no_cycle_search()
def answer_batch(
    sources: Sequence[Source | InvalidJob], overrides: Mapping[str, object] | None = None
) -> list[Answer | InvalidJob]:
    """For each source its answer, or what is wrong with it."""
    predictor, site = default_predictor(), read_site()
    items: list[Resolved | Answer | InvalidJob] = []
    amounts: dict[int, Amount] = {}
    for source in sources:
        if isinstance(source, InvalidJob):
            items.append(source)
        elif not overrides and (plain := _plain(source, site)):
            items.append(plain)
        else:
            try:
                draft = read_with_data([source], overrides or {})
                resolved, questions = resolve_draft(draft), draft.open_questions
                amounts[len(items)] = draft.amount
                items.append(
                    answer_with(predictor.answers, resolved, questions) if questions else resolved
                )
            except InvalidJob as error:
                items.append(error)
    answers = iter(predictor.answers([item for item in items if isinstance(item, Resolved)]))
    found = [next(answers) if isinstance(item, Resolved) else item for item in items]
    for place, amount in amounts.items():
        if isinstance(answer := found[place], Answer):
            found[place] = with_duration(answer, amount)
    return found


def answer_draft(draft: Draft) -> Answer:
    """The whole answer to what some files say."""
    predictor, resolved = default_predictor(), resolve_draft(draft)
    answer = answer_with(predictor.answers, resolved, draft.open_questions)
    answer = with_duration(answer, draft.amount)
    if answer.verdict == "fits":
        return answer
    from perfmodel.layouts.space import Space
    from perfmodel.planning.suggest import suggestions
    from perfmodel.planning.variants import VariantPredictor

    judge = VariantPredictor(predictor, Space(draft, resolved.job), resolved)
    return replace(answer, suggestions=suggestions(judge))


def check_draft(draft: Draft) -> Answer:
    """As `answer_draft`, for an answer that may stop a job: no `oom` rests on a guess."""
    resolved = resolve_draft(draft)

    def answer_of(job: Job) -> Answer:
        return answer_with(
            default_predictor().answers, replace(resolved, job=job), draft.open_questions
        )

    return unless_guessed(answer_draft(draft), guesses_in(draft), answer_of)


def guesses_in(draft: Draft) -> list[Guess]:
    """The draft's own, and the size of a card whose name gives none."""
    name = str(draft.fields["hardware.gpu"])
    cards = cards_meant(name)
    caveat = cards and find_gpu(name)[1]
    if not caveat or "hardware.memory_gib" in draft.fields:
        return draft.guesses
    largest = max(card.memory_gib for card in cards)
    return [Guess(caveat, {"hardware.memory_gib": largest}), *draft.guesses]


def read_with_data(
    sources: Sequence[Source | Loaded],
    overrides: Mapping[str, object],
    dataset: str | os.PathLike[str] | None = None,
    progress: "Progress" = lambda *_: None,
) -> Draft:
    """As `read_draft`, at the lengths of the job's data if all of that is on this machine."""
    draft = read_draft(sources, overrides)
    if dataset is not None:
        from perfmodel.readers.data.parts import files_of

        if not (files := files_of(name := os.fspath(dataset), None)):
            raise InvalidJob(
                f"--dataset {name}: there is no such data here, and none is downloaded. Give a "
                "JSONL, JSON, CSV or Parquet file, or a folder of them."
            )
        draft.amount = replace(draft.amount, parts=(Part(name, files),), is_rewritten=False)
    return with_data(draft, progress)


def with_data(draft: Draft, progress: "Progress" = lambda *_: None) -> Draft:
    if absent := [part.name for part in draft.amount.parts if not part.files]:
        text = f"{shown(absent[0], 100)} is not here. For its lengths and hours, give --dataset"
        draft.assumptions.append(text)
    elif draft.amount.parts:
        from perfmodel.readers.data.applying import apply_data

        apply_data(draft, progress)
    return draft


def priced(draft: Draft, tokens: object, price: object) -> Draft:
    if tokens is not None or price is not None:
        from perfmodel.planning.plan_request import prices, token_count

        each = prices(price, [resolve_draft(draft).job.hardware.gpu]).values()
        amount = token_count(tokens) or draft.amount.tokens
        draft.amount = replace(draft.amount, tokens=amount, price=next(iter(each), None))
        if not (amount or draft.amount.lengths or draft.amount.steps or draft.amount.samples):
            draft.warnings.append(
                "A cost needs the amount of training. Give --dataset or --tokens."
            )
    return draft


def read_draft(
    sources: Sequence[Source | Loaded], overrides: Mapping[str, object], site_gpu: bool = True
) -> Draft:
    """What the sources say, over the site's defaults. A Job is whole, and takes none of those.

    Where they name no GPU, this machine's are used, or else, with `site_gpu`, the site's.
    """
    given = (source.to_dict() if isinstance(source, Job) else source for source in sources)
    plain = [part for source in given for part in load_all(source)]  # a pipe is read only once
    site = Site() if any(isinstance(source, Job) for source in sources) else read_site()
    draft = _on_this_machine(plain, overrides)
    if GPU not in draft.fields and GPU in site.fields:
        if not site_gpu:
            return draft
        draft = read(plain, {GPU: site.fields[GPU], **overrides})  # some defaults follow the GPU
        del draft.fields[GPU], draft.origins[GPU]
    site.fill(draft)
    return draft


def _on_this_machine(plain: Sequence[Any], overrides: Mapping[str, object]) -> Draft:
    draft = read(plain, overrides)
    if "hardware.gpu" in draft.fields or not any(key.startswith("model.") for key in draft.fields):
        return draft
    from perfmodel.machine.gpus import card_fields, installed_gpus, local_gpus, size_guess
    from perfmodel.machine.host import host_memory_bytes

    installed = installed_gpus()
    gpus = local_gpus(installed)
    if not gpus:
        return draft
    smallest = min(gpus, key=lambda gpu: gpu.total_bytes or 0)
    found = card_fields(smallest)
    if not draft.fields.keys() & {"hardware.gpus", "parallel.dp"}:
        found["hardware.gpus"] = len(gpus) * _nodes(draft)
    if host := host_memory_bytes():
        found["hardware.host_memory_gib"] = round(host / (1 << 30), 1)
    found = {name: value for name, value in found.items() if name not in draft.fields}
    sized = "hardware.memory_gib" in draft.fields
    draft = read(plain, {**found, **overrides})
    draft.assumptions.insert(0, f"This machine's GPUs: {len(gpus)} × {smallest.name}.")
    if not sized:
        draft.guesses += size_guess(smallest, installed)
    return draft


def overrides_of(
    gpu: str | None, gpus: int | str | None, nodes: int | str | None, model: str | None
) -> dict[str, object]:
    given = {"hardware.gpu": gpu, "hardware.gpus": gpus, "hardware.nodes": nodes, "model": model}
    return {name: value for name, value in given.items() if value is not None}


def _nodes(draft: Draft) -> int:
    nodes = draft.fields.get("hardware.nodes")
    return nodes if isinstance(nodes, int) and nodes > 0 else 1


def _plain(source: Source, site: Site) -> Resolved | None:
    """The short way for a whole, valid job in the job file's own form."""
    if isinstance(source, Job):
        return Resolved(source) if _adds_up(source) else None
    if isinstance(source, dict) and "hardware" in source:
        try:
            fields = flatten(source)
            if GPU not in fields or is_path(fields.get("model.name")):
                return None
            if site == Site():
                return resolve_fields(fields)
            site.fill(draft := Draft(fields=fields))
            return resolve_draft(draft)
        except InvalidJob:
            pass  # the readers know more forms, and word the error
    return None


def _adds_up(job: Job) -> bool:
    """A Job that was changed by hand may not."""
    training, parallel = job.training, job.parallel
    batch = training.micro_batch * training.grad_accum * parallel.dp
    gpus = parallel.dp * parallel.tp * parallel.pp * parallel.cp
    return (batch, gpus) == (training.global_batch, job.hardware.gpus)
