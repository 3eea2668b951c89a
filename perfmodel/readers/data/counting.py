"""A data set's lengths in tokens, from one pass in flat memory.

Every row gets a quick estimate from its bytes, and a tokenised sample scales the estimates. The
longest row is sought apart.
"""

import string
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from perfmodel.readers.data.longest import Longest
from perfmodel.readers.data.rows import BadRow, Rows, rows_of
from perfmodel.readers.data.samples import Sample, sample_of
from perfmodel.spec.amount import Lengths
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import opened

Progress = Callable[[Path, float], None]  # the share that has been read

# Tokens of a byte in usual text, in hundredths. Capitals, digits and marks seldom merge.
_RATES = np.full(256, 35, dtype=np.uint8)
_RATES[:128] = 80
_RATES[list((string.ascii_lowercase + " ").encode())] = 20
_RATES[list(string.ascii_uppercase.encode())] = 55
_FEWEST = 0.7  # of such an estimate: a large vocabulary takes fewer tokens
# What a template adds: for each message or field, and once, as for a default system prompt.
_USUAL_TEMPLATE, _MOST_TEMPLATE, _PLAIN_TEXT = (4, 8), (8, 96), 2
_CHUNK_ROWS, _CHUNK_CHARACTERS = 4096, 1 << 19
_SAMPLED, _SAMPLED_BYTES = 1000, 2000
_BINS_A_DOUBLING, _BINS = 32, 1 << 11
_BAD_NAMED = 3


def count_files(
    paths: list[Path],
    columns: frozenset[str],
    prompt_only: bool,
    tokenizer: Any,
    progress: Progress,
) -> Lengths:
    """Raises InvalidJob if a file cannot be read to its end."""
    scan, sizes = _Scan(tokenizer), [path.stat().st_size for path in paths]
    done, whole = 0, sum(sizes) + 1
    for path, size in zip(paths, sizes, strict=True):
        leave_out = partial(scan.leave_out, path.name)
        try:
            with opened(path) as raw:
                for chunk in _chunks(rows_of(path, raw), columns, prompt_only, leave_out):
                    scan.add(chunk)
                    progress(path, (done + (size if raw.closed else raw.tell())) / whole)
        except (BadRow, EOFError, zlib.error) as error:
            raise InvalidJob(f"{path}: {error}.") from None
        done += size
    lengths = scan.lengths()
    progress(paths[-1], 1.0)
    return lengths


def _chunks(
    rows: Rows, columns: frozenset[str], prompt_only: bool, leave_out: Callable[[int, object], None]
) -> Iterator[list[Sample]]:
    chunk, characters = [], 0
    for number, row in rows:
        if type(row) is BadRow:
            leave_out(number, row)
            continue
        try:
            sample = sample_of(row, columns, prompt_only)
        except RecursionError:
            leave_out(number, "it is nested too deeply")
            continue
        if not (sample.text or sample.tokens or sample.has_media):
            leave_out(number, "it holds no text")
            continue
        chunk.append(sample)
        characters += len(sample.text)
        if characters > _CHUNK_CHARACTERS or len(chunk) == _CHUNK_ROWS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


class _Scan:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._longest = tokenizer, Longest(tokenizer) if tokenizer else None
        self._bins: Counter[int] = Counter()  # by estimate, and by the tokens beside it
        self._most_bytes = self._most_given = self._bad = 0
        self._most_estimated, self._has_media = 0.0, False
        self._bad_rows: list[str] = []
        # Rows arrive at random times, the longer the sooner, and the first make the sample.
        self._random, self._closes = np.random.default_rng(0), np.inf
        self._sample: list[tuple[float, float, bytes]] = []  # time, estimate and text

    def leave_out(self, name: str, number: int, why: object) -> None:
        self._bad += 1
        self._bad_rows += [f"{name}, row {number:,}: {why}"] * (self._bad <= _BAD_NAMED)

    def add(self, chunk: list[Sample]) -> None:
        texts = [sample.text.encode("utf-8", "replace") for sample in chunk]
        parts = np.array([sample.parts for sample in chunk])
        given = np.array([sample.tokens for sample in chunk])
        estimates, beside = _estimates(texts), given + _template(parts, _USUAL_TEMPLATE)
        bins, rows = np.unique(_binned(estimates) * _BINS + _binned(beside), return_counts=True)
        self._bins.update(dict(zip(bins.tolist(), rows.tolist(), strict=True)))
        self._has_media |= any(sample.has_media for sample in chunk)
        self._most_given = max(self._most_given, int(given.max()))
        self._most_estimated = max(self._most_estimated, estimates.max())
        self._draw(texts, estimates)

        pairs = [row for row, sample in enumerate(chunk) if sample.other]
        texts += [chunk[row].other.encode("utf-8", "replace") for row in pairs]
        sizes = np.fromiter(map(len, texts), int)
        templates = _template(np.concatenate([parts, parts[pairs]]), _MOST_TEMPLATE)
        self._most_bytes = max(self._most_bytes, int((sizes + templates).max()))
        if self._longest:
            self._longest.add(texts, sizes, templates)

    def _draw(self, texts: list[bytes], estimates: Any) -> None:
        rows = np.flatnonzero(estimates)
        times = self._random.exponential(1 / estimates[rows])
        for row, time in zip(rows[times < self._closes], times[times < self._closes], strict=True):
            self._sample.append((time, estimates[row], texts[row][:_SAMPLED_BYTES]))
        if len(self._sample) > _SAMPLED:
            self._sample.sort()
            self._closes, self._sample = self._sample[_SAMPLED][0], self._sample[:_SAMPLED]

    def _rate(self) -> float:
        """Tokens over estimates. A row weighs its estimate over its chance to be drawn."""
        _, wholes, texts = zip(*self._sample, strict=True)
        decoded = [text.decode(errors="ignore") for text in texts]
        counts = list(map(len, self._tokenizer.encode_batch(decoded, add_special_tokens=False)))
        weights = np.array(wholes) / -np.expm1(-self._closes * np.array(wholes))
        return float(np.average(counts / _estimates(list(texts)), weights=weights))

    def lengths(self) -> Lengths:
        rate, least, most = 1.0, int(_FEWEST * self._most_estimated), self._most_bytes
        if self._longest and self._sample:
            rate, least, most = self._rate(), self._longest.least, self._longest.most
        least, most = max(least, self._most_given), max(most, self._most_given)
        histogram: Counter[int] = Counter()
        for place, rows in self._bins.items():
            estimate, beside = map(_unbinned, divmod(place, _BINS))
            histogram[max(min(round(rate * estimate + beside), most), 1)] += rows
        return Lengths(
            histogram=dict(histogram),
            longest=most,
            reached=least,
            is_counted=bool(self._tokenizer) or not self._sample,
            has_media=self._has_media,
            bad=self._bad,
            bad_rows=self._bad_rows,
        )


def _estimates(texts: list[bytes]) -> Any:
    """Each text's tokens, were it in usual words."""
    sizes = np.fromiter(map(len, texts), int) + 1
    rates = np.frombuffer(b" ".join([*texts, b""]).translate(_RATES.tobytes()), np.uint8)
    sums = np.add.reduceat(rates, np.cumsum(sizes) - sizes, dtype=np.int64)
    return (sums - _RATES[ord(" ")]) / 100


def _template(parts: Any, tokens: tuple[int, int]) -> Any:
    return np.where(parts > 0, parts * tokens[0] + tokens[1], _PLAIN_TEXT * (parts == 0))


def _binned(values: Any) -> Any:
    return np.rint(np.log2(values + 1) * _BINS_A_DOUBLING).astype(int)


def _unbinned(place: int) -> float:
    return float(2 ** (place / _BINS_A_DOUBLING) - 1)
