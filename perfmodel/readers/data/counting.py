"""A data file's lengths in tokens, from one pass in flat memory.

Every row gets a quick estimate from its bytes. A tokenizer then counts the rows with the largest
estimates, which gives the longest, and a sample of the others, which scales the estimates.
"""

import heapq
import itertools
import os
import string
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from perfmodel.readers.data.rows import BadRow, Rows, rows_of
from perfmodel.readers.data.samples import Sample, sample_of
from perfmodel.spec.amount import Lengths
from perfmodel.spec.files import opened

Progress = Callable[[Path, float], None]  # the share that has been read

# Tokens of a byte in usual text, in hundredths. Capitals, digits and marks seldom merge.
_RATES = np.full(256, 35, dtype=np.uint8)
_RATES[:128] = 80
_RATES[list((string.ascii_lowercase + " ").encode())] = 20
_RATES[list(string.ascii_uppercase.encode())] = 55
# What a template adds: for each message or field, and once, as for a default system prompt.
_USUAL_TEMPLATE, _MOST_TEMPLATE, _PLAIN_TEXT = (4, 8), (6, 48), 2
_CHUNK_ROWS, _CHUNK_CHARACTERS = 4096, 1 << 20
_LONGEST_KEPT = 4 << 20  # characters of the longest rows, which take a few seconds to tokenise
_SAMPLED, _SAMPLED_CHARACTERS = 1000, 2000
_EXACT_UP_TO = 1 << 18  # characters of a row: the rest of a longer one is taken to be alike
_TELLING = 50  # tokens: the rate of a shorter row says little of a long one
_BINS_A_DOUBLING = 32
_BAD_NAMED = 3


def count_file(
    path: Path, columns: frozenset[str], prompt_only: bool, tokenizer: Any, progress: Progress
) -> Lengths:
    """Raises `BadRow` if the file cannot be read to its end."""
    scan, bad = _Scan(), list[str]()
    with opened(path) as raw:
        size = max(os.fstat(raw.fileno()).st_size, 1)
        for chunk in _chunks(_samples(rows_of(path, raw), columns, prompt_only, bad)):
            scan.add(chunk)
            progress(path, 1.0 if raw.closed else raw.tell() / size)
    return scan.lengths(tokenizer, bad)


def _samples(
    rows: Rows, columns: frozenset[str], prompt_only: bool, bad: list[str]
) -> Iterator[Sample]:
    for number, row in rows:
        try:
            sample = None if type(row) is BadRow else sample_of(row, columns, prompt_only)
        except RecursionError:
            row, sample = BadRow("it is nested too deeply"), None
        if sample and (sample.text or sample.tokens):
            yield sample
        elif len(bad) < _BAD_NAMED:
            bad.append(f"row {number:,}: {row if type(row) is BadRow else 'it holds no text'}")


def _chunks(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    chunk, characters = [], 0
    for sample in samples:
        chunk.append(sample)
        characters += len(sample.text)
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _estimates(texts: list[str]) -> tuple[Any, Any]:
    """Each text's tokens in usual words, and its bytes, which no tokenizer's tokens exceed."""
    encoded = [text.encode(errors="replace") + b"\n" for text in texts]
    sizes = np.array(list(map(len, encoded)))
    rates = _RATES[np.frombuffer(b"".join(encoded), np.uint8)]
    return np.add.reduceat(rates, np.cumsum(sizes) - sizes, dtype=np.int64) / 100, sizes


def _template(parts: Any, tokens: tuple[int, int]) -> Any:
    return np.where(parts > 1, parts * tokens[0] + tokens[1], _PLAIN_TEXT * (parts > 0))


class _Scan:
    def __init__(self) -> None:
        self._rows, self._has_media = 0, False
        self._bins: Counter[tuple[int, int]] = Counter()  # by estimate, and by tokens beside it
        self._most_bytes = self._most_tokenised = 0
        self._longest: list[tuple[float, int, str]] = []  # a heap, of estimate, template and text
        self._kept, self._most_dropped = 0, 0.0
        self._sample: list[str] = []
        self._stride = 1

    def add(self, chunk: list[Sample]) -> None:
        texts, parts, tokens, media = zip(*chunk, strict=True)
        estimates, sizes = _estimates(list(texts))
        given, most = np.array(tokens), _template(np.array(parts), _MOST_TEMPLATE)
        beside = given + _template(np.array(parts), _USUAL_TEMPLATE)
        self._bins.update(zip(_binned(estimates), _binned(beside), strict=True))
        self._has_media |= any(media)
        self._most_bytes = max(self._most_bytes, int((sizes + most + given).max()))
        self._most_tokenised = max(self._most_tokenised, int(given.max()))
        for row in np.flatnonzero(estimates > self._most_dropped).tolist():
            self._keep(float(estimates[row]), int(most[row]), texts[row])
        sampled = texts[-self._rows % self._stride :: self._stride]
        self._sample += [text[:_SAMPLED_CHARACTERS] for text in sampled if text]
        self._rows += len(chunk)
        while len(self._sample) > 2 * _SAMPLED:
            self._sample, self._stride = self._sample[::2], 2 * self._stride

    def _keep(self, estimate: float, template: int, text: str) -> None:
        heapq.heappush(self._longest, (estimate, template, text[:_EXACT_UP_TO]))
        self._kept += min(len(text), _EXACT_UP_TO)
        while self._kept > _LONGEST_KEPT:
            self._most_dropped, _, dropped = heapq.heappop(self._longest)
            self._kept -= len(dropped)

    def lengths(self, tokenizer: Any, bad: list[str]) -> Lengths:
        rate, longest = 1.0, self._most_bytes
        if tokenizer and self._sample:
            counts, estimates = _counted(tokenizer, self._sample)
            rate = counts.sum() / estimates.sum()
            longest = self._longest_by(tokenizer, (counts / estimates)[counts >= _TELLING].tolist())
        histogram: Counter[int] = Counter()
        for (estimate, beside), rows in self._bins.items():
            histogram[min(round(rate * _unbinned(estimate) + _unbinned(beside)), longest)] += rows
        is_counted = bool(tokenizer) or not self._sample
        return Lengths(dict(histogram), longest, is_counted, self._has_media, bad)

    def _longest_by(self, tokenizer: Any, rates: list[float]) -> int:
        """A row that was not counted is given the highest rate of any that was."""
        longest, rows = float(self._most_tokenised), iter(sorted(self._longest, reverse=True))
        while batch := list(itertools.islice(rows, 64)):
            wholes, templates, texts = zip(*batch, strict=True)
            counts, estimates = _counted(tokenizer, list(texts))
            longest = max(longest, (counts / estimates * wholes + templates).max())
            rates += (counts / estimates)[counts >= _TELLING].tolist()
        most_template = max(template for _, template, _ in self._longest)
        others = self._most_dropped and self._most_dropped * max(rates, default=1.0) + most_template
        return min(round(max(longest, others)), self._most_bytes)


def _counted(tokenizer: Any, texts: list[str]) -> tuple[Any, Any]:
    clean = [text.encode(errors="replace").decode() for text in texts]
    encodings = tokenizer.encode_batch(clean, add_special_tokens=False)
    return np.array(list(map(len, encodings))), _estimates(clean)[0]


def _binned(values: Any) -> list[int]:
    bins: list[int] = np.rint(np.log2(values + 1) * _BINS_A_DOUBLING).astype(int).tolist()
    return bins


def _unbinned(place: int) -> float:
    return float(2 ** (place / _BINS_A_DOUBLING) - 1)
