"""The most tokens that any row has, from tokenising few of them.

A row has no more tokens than bytes, which rules most rows out. The others are rated by their runs
of four bytes: a run costs the tokens that it cost in the rows tokenised so far, and an unseen one a
whole token. So text of a new kind rates high wherever it stands, and is tokenised.
"""

from typing import Any

import numpy as np

_RUN, _TABLE_BITS, _HASH = 4, 22, np.uint32(2654435761)  # Knuth's multiplier
_TOKEN = 100  # rates are in hundredths
_DOUBT = 0.1  # the weight, in sightings, of the rate of an unseen run
_MARGIN, _SLACK = 1.15, 16  # on the rating of a row that is not tokenised, and in tokens
_ALL_UP_TO, _BUDGET = 1 << 20, 16 << 20  # bytes tokenised: of any row, and of those that rate high
_ROW_BYTES = 1 << 18  # the rest of a longer row is rated


class Longest:
    def __init__(self, tokenizer: Any) -> None:
        self.least = 0  # the tokens of the longest text that was tokenised
        self.most = 0  # with the template, and with a margin for the other rows
        self._counted = self._spent = 0  # the first is `least` with its template
        self._tokenizer = tokenizer
        self._rates = np.full(1 << _TABLE_BITS, _TOKEN, np.uint8)
        self._seen, self._tokens = np.zeros((2, 1 << _TABLE_BITS), np.float32)

    def add(self, texts: list[bytes], sizes: Any, templates: Any) -> None:
        rows, at_once = np.arange(len(texts)), 1
        while len(rows := rows[(sizes + templates)[rows] > self._counted]):
            rated = self._rated([texts[row] for row in rows.tolist()])
            is_due = (rated + templates[rows] > self._counted) | (self._spent < _ALL_UP_TO)
            is_due &= self._spent < _BUDGET
            self._bound(rated[~is_due], sizes[rows[~is_due]], templates[rows[~is_due]])
            rows = rows[is_due][np.argsort(-(rated + templates[rows])[is_due])]
            if len(first := rows[:at_once]):
                self._count([texts[row] for row in first.tolist()], templates[first].tolist())
            rows, at_once = rows[at_once:], at_once * 4

    def _bound(self, rated: Any, sizes: Any, templates: Any) -> None:
        bounds = np.minimum(rated * _MARGIN + _SLACK, sizes) + templates
        self.most = max(self.most, int(np.max(bounds, initial=0)))

    def _rated(self, texts: list[bytes]) -> Any:
        sizes = np.fromiter(map(len, texts), int) + 1
        rates = self._rates.take(_runs(b"\n".join(texts)))
        return np.add.reduceat(rates, np.cumsum(sizes) - sizes, dtype=np.int64) / _TOKEN

    def _count(self, texts: list[bytes], templates: list[int]) -> None:
        heads = [text[:_ROW_BYTES].decode(errors="ignore") for text in texts]
        encodings = self._tokenizer.encode_batch(heads, add_special_tokens=False)
        self._learn(heads, encodings)
        for text, template, encoding in zip(texts, templates, encodings, strict=True):
            self.least = max(self.least, len(encoding))
            self._counted = max(self._counted, len(encoding) + template)
            if rest := text[_ROW_BYTES:]:
                self._bound(self._rated([rest]), len(rest), len(encoding) + template)
        self.most = max(self.most, self._counted)

    def _learn(self, texts: list[str], encodings: list[Any]) -> None:
        """A token is charged to the first byte of the character at which it starts."""
        joined, starts, at = "\n".join(texts).encode(), [], 0
        for text, encoding in zip(texts, encodings, strict=True):
            starts += [at + start for start, _ in encoding.offsets]
            at += len(text) + 1
        characters = np.flatnonzero(np.frombuffer(joined + b"\n", np.uint8) >> 6 != 0b10)
        runs, places = np.unique(_runs(joined), return_inverse=True)
        self._seen[runs] += np.bincount(places)
        self._tokens[runs] += np.bincount(places[characters[starts]], minlength=len(runs))
        rates = (self._tokens[runs] + _DOUBT) / (self._seen[runs] + _DOUBT)
        self._rates[runs] = np.minimum(np.rint(rates * _TOKEN), np.iinfo(np.uint8).max)
        self._spent += len(joined)


def _runs(text: bytes) -> Any:
    """For each byte, and a line end after the last, the hash of the run that starts before it."""
    padded = b"\n" + text + b"\n" * (_RUN - 1)
    runs: Any = np.ndarray(len(text) + 1, np.uint32, padded, strides=(1,))
    return (runs * _HASH) >> (32 - _TABLE_BITS)
