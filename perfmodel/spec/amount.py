"""How much is trained: a config's epochs or steps, and the lengths of its data."""

import math
from pathlib import Path
from typing import Literal

from msgspec import Struct

from perfmodel.spec.job import Job, tokens_per_step

MEAN = "training.mean_seq_len"
_PACKED_FULL = 0.98  # of a packed row; best-fit packing leaves about this little empty

# What becomes of the rows that don't fill a step. They make a step of their own in each epoch, or
# once at the end; or they are dropped in each epoch, or at the end, or if short of a micro-batch.
Remainder = Literal["step", "last step", "dropped", "last dropped", "batch dropped"]


class Lengths(Struct, frozen=True, kw_only=True):
    """Of the samples of a data set, in tokens."""

    histogram: dict[int, float]  # rows by their likeliest length
    longest: int  # that any may have
    reached: int  # by one at least
    is_counted: bool  # with a tokenizer
    has_media: bool
    bad: int = 0  # rows that were left out
    bad_rows: list[str] = []  # the first few

    @property
    def rows(self) -> int:
        return round(sum(self.histogram.values()))

    def mean(self, limit: float = math.inf, of: int = 1, multiple: int = 1) -> float:
        """The expected length of the longest `of` samples, padded, and each cut at `limit`."""
        expected, below, rows = 0.0, 0.0, sum(self.histogram.values())
        for length, count in sorted(self.histogram.items()):
            chance = ((below + count) / rows) ** of - (below / rows) ** of
            expected += chance * min(length + -length % multiple, limit)
            below += count
        return expected


class Part(Struct, frozen=True):
    """One of the data sets that a config names."""

    name: str
    files: list[Path]  # empty if it is not here
    share: float = 1.0  # of its rows, which is trained on
    rows: float | None = None  # drawn from it, some of them twice if it has fewer
    most_rows: float = math.inf


class Amount(Struct, frozen=True, kw_only=True):
    parts: tuple[Part, ...] = ()
    columns: frozenset[str] = frozenset()  # words of the config that may name one
    system_bytes: int = 0  # of a system prompt that the config adds to each sample
    is_rewritten: bool = False  # by the user's own code, on its way to the trainer
    held_out: float = 0.0  # below 1 a share of the rows, and else their number
    held_out_rounds_up: bool = True

    epochs: float | None = None
    steps: float | None = None
    steps_only_cap: bool = False  # the epochs end it if they end first
    steps_an_epoch: float = math.inf  # at most
    steps_are_rounds: bool = False  # of generation, each with all its updates
    remainder: Remainder = "step"
    samples: float | None = None
    tokens: float | None = None  # or images
    price: float | None = None  # of one GPU for an hour

    packs: bool = False
    long_rows: Literal["cut", "dropped", "split"] = "cut"
    pads: bool = True  # a batch, to its longest sample
    pads_to_limit: bool = False
    multiple: int = 1  # to which a batch is padded

    lengths: Lengths | None = None  # of the rows that are trained on, once they are read
    sets_mean: bool = False  # the job's mean length is the data's, and follows its micro-batch

    def padded_mean(self, micro_batch: int, longest: int) -> float:
        assert self.lengths
        of, multiple = (micro_batch, self.multiple) if self.pads else (1, 1)
        return min(max(round(self.lengths.mean(longest, of, multiple), 1), 1.0), longest)

    def updates_a_step(self, job: Job) -> float:
        """The job's steps in one of the framework's."""
        return _updates_a_round(job) if self.steps_are_rounds else 1.0

    def of(self, job: Job, unit_per_step: float) -> tuple[int, int] | None:
        """The steps and the tokens of all training. `unit_per_step` is in the unit of `tokens`."""
        each = (self._tokens_a_step(job) or unit_per_step) * self.updates_a_step(job)
        if self.tokens:
            return math.ceil(self.tokens / each), round(self.tokens)
        steps = self.steps or (self.samples and max(self.samples // job.training.global_batch, 1))
        if self.lengths and (self.steps_only_cap or not steps):
            in_epoch = self._steps_an_epoch(job, self.lengths)
            by_epochs = max(self._rounded(in_epoch, job), 1)
            if not steps or by_epochs < steps:
                return by_epochs, round(min(in_epoch * (self.epochs or 1), by_epochs) * each)
        if not steps:
            return None
        return round(steps), round(steps * (each if self.lengths else self._at_limit(job)))

    def _at_limit(self, job: Job) -> float:
        return tokens_per_step(job) * self.updates_a_step(job)

    def _tokens_a_step(self, job: Job) -> float | None:
        """Without padding, where the data tells."""
        if self.lengths is None:
            return None
        if job.generation or self.lengths.has_media:
            return tokens_per_step(job)
        if self.packs:
            return tokens_per_step(job) * (1 if self.long_rows == "split" else _PACKED_FULL)
        return self._tokens_a_row(job, self.lengths) * job.training.global_batch

    def _tokens_a_row(self, job: Job, lengths: Lengths) -> float:
        mean = lengths.mean(math.inf if self.long_rows == "split" else job.training.seq_len)
        return mean * (2 if job.training.objective == "dpo" else 1)

    def _steps_an_epoch(self, job: Job, lengths: Lengths) -> float:
        held, batch = self.held_out, job.training.global_batch
        if held < 1:
            held = (math.ceil if self.held_out_rounds_up else math.floor)(held * lengths.rows)
        rows = max(lengths.rows - held, 1)
        if generation := job.generation:  # the prompts that don't fill a round are dropped
            rounds = rows * generation.samples_per_prompt // (generation.rollout_batch or batch)
            return rounds * _updates_a_round(job) / self.updates_a_step(job)
        if self.packs:
            return rows * self._tokens_a_row(job, lengths) / (self._tokens_a_step(job) or 1)
        return rows / batch

    def _rounded(self, in_epoch: float, job: Job) -> int:
        accumulation = job.training.grad_accum
        whole = {
            "step": math.ceil(in_epoch),
            "dropped": math.floor(in_epoch),
            "batch dropped": math.ceil(
                math.floor(round(in_epoch * accumulation, 9)) / accumulation
            ),
        }.get(self.remainder, in_epoch)
        steps = round(min(whole, self.steps_an_epoch) * (self.epochs or 1), 9)
        return math.floor(steps) if self.remainder == "last dropped" else math.ceil(steps)


def _updates_a_round(job: Job) -> float:
    batch, generation = job.training.global_batch, job.generation
    return (generation.rollout_batch or batch) * generation.reuses / batch if generation else 1.0
