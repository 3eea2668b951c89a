"""How much is trained: a config's epochs or steps, and the lengths of its data."""

import math
from pathlib import Path

from msgspec import Struct, field

from perfmodel.spec.job import Job, tokens_per_step

MEAN = "training.mean_seq_len"
_PACKED_FULL = 0.98  # of a packed row; best-fit packing leaves about this little empty


class Lengths(Struct, frozen=True):
    """Of the samples of a data set, in tokens."""

    histogram: dict[int, int]  # rows by their likeliest length
    longest: int  # that any may have
    is_counted: bool  # with a tokenizer
    has_media: bool
    bad_rows: list[str] = []  # the first few

    @property
    def rows(self) -> int:
        return sum(self.histogram.values())

    def mean(self, limit: float | None = None, of: int = 1) -> float:
        """The expected length of the longest `of` samples, each cut at `limit`."""
        expected, below, rows = 0.0, 0, self.rows
        for length, count in sorted(self.histogram.items()):
            chance = ((below + count) / rows) ** of - (below / rows) ** of
            expected, below = expected + chance * min(length, limit or length), below + count
        return expected


class Amount(Struct, frozen=True, kw_only=True):
    files: dict[str, list[Path]] = field(default_factory=dict)  # by name; empty if it is not here
    columns: frozenset[str] = frozenset()  # words of the config that may name one
    epochs: float | None = None
    steps: float | None = None
    steps_only_cap: bool = False
    samples: float | None = None
    tokens: float | None = None  # or images
    price: float | None = None  # of one GPU for an hour

    packs: bool = False
    pads: bool = True  # a batch, to its longest sample
    pads_to_limit: bool = False
    held_out: float = 0.0  # below 1 a share of the rows, and else their number
    most_rows: float | None = None  # of each data set

    lengths: Lengths | None = None  # once the data is read
    limit: int | None = None  # at which the config cuts a sample
    sets_mean: bool = False  # the job's mean length is the data's, and follows its micro-batch

    def padded_mean(self, micro_batch: int, longest: int) -> float:
        assert self.lengths
        mean = self.lengths.mean(longest, micro_batch if self.pads else 1)
        return min(max(round(mean, 1), 1.0), longest)

    def of(self, job: Job, unit_per_step: float) -> tuple[int, int] | None:
        """The steps and the tokens of all training. `unit_per_step` is in the unit of `tokens`."""
        if self.tokens:
            return math.ceil(self.tokens / unit_per_step), round(self.tokens)
        if self.samples:
            steps = math.ceil(self.samples / job.training.global_batch)
            return steps, round(steps * tokens_per_step(job))
        if self.lengths is None:
            return (
                (round(self.steps), round(self.steps * tokens_per_step(job)))
                if self.steps
                else None
            )
        in_epoch, each = self._epoch(job, self.lengths)
        by_epochs = math.ceil(math.ceil(in_epoch) * (self.epochs or 1))
        if self.steps and not (self.steps_only_cap and by_epochs < self.steps):
            return round(self.steps), round(self.steps * each)
        return by_epochs, round(in_epoch * (self.epochs or 1) * each)

    def _epoch(self, job: Job, lengths: Lengths) -> tuple[float, float]:
        """Its steps, and the tokens of each without padding."""
        training, generation = job.training, job.generation
        rows = min(lengths.rows, (self.most_rows or math.inf) * len(self.files))
        rows = max(rows - (self.held_out * rows if self.held_out < 1 else self.held_out), 1)
        if generation:
            made = rows * generation.samples_per_prompt * generation.reuses
            return made / training.global_batch, tokens_per_step(job)
        mean = lengths.mean(training.seq_len) * (2 if training.objective == "dpo" else 1)
        each = tokens_per_step(job) * _PACKED_FULL if self.packs else mean * training.global_batch
        return rows * mean / each, each
