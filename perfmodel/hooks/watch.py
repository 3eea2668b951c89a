"""What the callbacks share: check at the first batch, then record."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from perfmodel.hooks.check import NOT_CHECKED, WillNotFit, check_mode, check_request
from perfmodel.hooks.guard import Unanswerable, harmless, say
from perfmodel.hooks.placement import GPU
from perfmodel.hooks.record import NOT_RECORDED, Recording, readable
from perfmodel.hooks.request import SEQ_LEN, Request, request_of, with_files_read
from perfmodel.probe.batch_images import images_in
from perfmodel.probe.batches import batch_size
from perfmodel.probe.world import world
from perfmodel.readers.read import read
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import OpenQuestion
from perfmodel.spec.run import Run

_NO_LIMIT = 1 << 24  # tokenizers without a limit give a huge number


class Watch:
    """One callback's state. Only `WillNotFit` ever leaves it."""

    def __init__(
        self, sources: Sequence[Any], settings: Mapping[str, Any], check: bool, record: bool
    ) -> None:
        self.answer: Answer | None = None
        self.stored: Run | None = None
        self.begun = False
        self._sources, self._settings = sources, settings
        self._checks, self._records = check, record
        self._recording: Recording | None = None
        # Loading a model takes minutes, in which a file may be edited for the next job.
        self._launched: Request | None = None
        with suppress(Exception):  # `begin` meets any error again, and tells of it
            self._launched = with_files_read(request_of(sources, settings))
            read(self._launched.files, self._launched.settings)  # and the files that they name

    def begin(self, describe: Callable[[Request], None], may_stop: bool, may_record: bool) -> None:
        """`describe` adds what the framework knows to what the user gave."""
        self.begun = True
        request = None
        with harmless("the job was neither checked nor recorded"):
            launched, self._launched = self._launched, None
            described = launched or request_of(self._sources, self._settings)
            describe(described)
            request = described
        if request is None:
            return
        if self._checks and (mode := check_mode()) != "off":
            with harmless(NOT_CHECKED, but=(WillNotFit,)):
                self.answer = check_request(request, may_stop and mode == "stop")
        if self._records and may_record:
            with harmless(NOT_RECORDED):
                self._record(request)

    def see(self, batch: Any) -> None:
        if self._recording:
            self._recording.see(batch)

    def step(self) -> None:
        if self._recording:
            self._recording.step()

    def pause(self) -> None:
        if self._recording:
            self._recording.pause()

    def resume(self) -> None:
        if self._recording:
            self._recording.resume()

    def end(self, error: BaseException | None = None) -> None:
        recording, self._recording, self.begun = self._recording, None, False
        if recording:
            recording.__exit__(None, error, None)
            self.stored = recording.stored

    def _record(self, request: Request) -> None:
        request.example = None  # holding the first batch would add to the memory measured
        request.images = None  # the recording sees them all
        try:
            self._recording = Recording(readable(request)).__enter__()
        except Unanswerable as error:
            if world().rank == 0:
                say(f"perfmodel: this run will not be recorded: {error}.")


def describe_device(request: Request, kind: str) -> None:
    if kind == "cpu":
        request.defaults[GPU] = "cpu"
    elif kind != "cuda":
        raise Unanswerable(f"perfmodel knows CUDA, ROCm and the CPU, and this job runs on {kind}")


def describe_lengths(
    request: Request, batch: Any, dataset: Any, limits: Sequence[Any], samples: int = 1
) -> None:
    """The dataset's longest sample if it can be had for nothing, and else the first batch's."""
    size = batch_size(batch)
    if size is None or size.length is None:
        return
    if images := images_in(batch):
        request.images = images._replace(rows=samples if size.rows == 1 else size.rows)
        request.is_first_batch = True
    length = -(-size.length // samples) if size.rows == 1 else size.length  # one row: no padding
    if longest := _longest_sample(dataset):
        cut = (request.arguments and request.arguments.data.get("max_length")) or longest
        request.settings.setdefault(SEQ_LEN, max(min(longest, cut), length))
        return
    request.defaults[SEQ_LEN] = length
    limit = min((n for n in limits if isinstance(n, int) and 0 < n < _NO_LIMIT), default=0)
    if limit > length:
        text = (
            f"The first batch is {length} tokens long, and a later one may reach {limit}. "
            "Give the callback the longest: seq_len=N."
        )
        request.questions[SEQ_LEN] = OpenQuestion(text, ({SEQ_LEN: limit},))


def _longest_sample(dataset: Any) -> int | None:
    """Only data that lies ready: a dataset's own code may be slow, or draw random numbers."""
    if isinstance(dataset, list | tuple):
        tokenised = all(isinstance(row, Mapping) and "input_ids" in row for row in dataset)
        return max(len(row["input_ids"]) for row in dataset) if tokenised and dataset else None
    table = vars(dataset).get("_data") if hasattr(dataset, "__dict__") else None
    if "input_ids" not in getattr(table, "column_names", ()):  # the Arrow table of `datasets`
        return None
    chunks = [chunk for chunk in table.column("input_ids").chunks if len(chunk)]  # type: ignore[union-attr]
    return max((int(chunk.value_lengths().to_numpy().max()) for chunk in chunks), default=None)
