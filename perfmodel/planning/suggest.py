"""Ways out of an OOM: the least that has to change for a job to fit.

Savers are applied, the least harmful first, until the job fits. Then each is undone again as far
as the others allow. Barring one of those that remain gives another way.
"""

import math
from collections.abc import Generator, Iterator
from itertools import accumulate, zip_longest
from typing import NamedTuple, TypeVar

from perfmodel.layouts.space import Change
from perfmodel.planning.memory_savers import MemorySaver, joined, memory_savers_of, note_on
from perfmodel.planning.variants import Variant, VariantPredictor
from perfmodel.predictor.vllm_start import STARVED
from perfmodel.readers.write_back import launch_note
from perfmodel.spec.answer import Answer, Suggestion

MOST = 3
_MOST_SEARCHES = 8
# Where a node's RAM is not given, no way out counts on more than this: GiB, or times its GPUs'.
_USUAL_HOST_GIB, _USUAL_HOST_RATIO = 128, 3
_NOTICEABLE = 1.01  # a smaller difference in memory decides nothing

Applied = frozenset[tuple[int, int]]  # the places of savers, each with that of its setting
_Result = TypeVar("_Result")
# A search pauses to name the variants that it needs predicted, and in the end returns its result.
_Search = Generator[list[Applied], None, _Result]


class _Way(NamedTuple):
    applied: Applied
    variant: Variant

    @property
    def savers(self) -> frozenset[int]:
        return frozenset(place for place, _ in self.applied)


def suggestions(variant_predictor: VariantPredictor) -> list[Suggestion]:
    """Up to three changes that fit at the same global batch, the least harmful first."""
    space = variant_predictor.space
    savers = memory_savers_of(space)

    def harm(way: _Way) -> tuple[int, float]:
        used = [savers[place] for place in way.savers]
        seconds = way.variant.answer.throughput.step_time_s.value
        trouble = sum(saver.trouble for saver in used)
        return max(saver.tier for saver in used), math.log(seconds) + trouble

    ways = {way.savers: way for way in _GreedySearch(variant_predictor, savers).ways()}
    least = [way for used, way in ways.items() if not any(other < used for other in ways)]
    found: list[Suggestion] = []
    taken: list[set[int]] = []
    for way in sorted(least, key=harm):
        # A way that takes every drastic step of an earlier one is not worth a place.
        steps = {place for place in way.savers if savers[place].drastic}
        if len(found) < MOST and not any(other and other <= steps for other in taken):
            answer, change, keys = variant_predictor.as_change(way.variant)
            losses = note_on([savers[place] for place in sorted(way.savers)])
            notes = (losses, launch_note(space.draft, space.job, answer.job))
            note = " ".join(filter(None, notes)) or None
            found.append(Suggestion(change=change, answer=answer, own_keys=keys, note=note))
            taken.append(steps)
    return found


class _GreedySearch:
    def __init__(self, variant_predictor: VariantPredictor, savers: list[MemorySaver]) -> None:
        self.variant_predictor, self.savers = variant_predictor, savers
        self._seen: dict[Applied, Variant | None] = {}

    def ways(self) -> Iterator[_Way]:
        """Breadth first: each round bars one more saver of each way that the last one found."""
        bars: list[frozenset[int]] = [frozenset()]
        searches_left = _MOST_SEARCHES
        harmless: set[frozenset[int]] = set()
        while bars := bars[:searches_left]:
            searches_left -= len(bars)
            found = self._side_by_side([self._search(barred) for barred in bars])
            further = []
            for barred, way in zip(bars, found, strict=True):
                if way is None:
                    continue
                yield way
                if not any(self.savers[place].drastic for place in way.savers):
                    harmless.add(way.savers)
                if len(harmless) == MOST:
                    return
                further += [barred | {place} for place in sorted(way.savers, reverse=True)]
            bars = list(dict.fromkeys(further))

    def _side_by_side(self, searches: list[_Search[_Way | None]]) -> list[_Way | None]:
        """Their results. A call of the predictor costs as much as several jobs in it."""
        results: dict[_Search[_Way | None], _Way | None] = {}
        while going := [search for search in searches if search not in results]:
            wanted: dict[Applied, Change] = {}
            for search in going:
                try:
                    wanted |= {applied: self._change(applied) for applied in next(search)}
                except StopIteration as end:
                    results[search] = end.value
            variants = self.variant_predictor.variants(list(wanted.values()))
            self._seen.update(zip(wanted, variants, strict=True))
        return [results[search] for search in searches]

    def _search(self, barred: frozenset[int]) -> _Search[_Way | None]:
        applied: Applied = frozenset()
        least = math.inf
        places = [place for place in range(len(self.savers)) if place not in barred]
        for place, following in zip_longest(places, places[1:]):
            wanted = self._settings(applied, place)
            # Mostly a saver is kept at its strongest, and the search goes on.
            likely = [] if following is None else self._settings(wanted[-1], following)
            options = yield from self._predicted(wanted, likely)
            if way := self._mildest(options, place):
                return (yield from self._eased(way, place))
            # On a plateau a saver is still applied: it may lower the peak that the next uncovers.
            for option in options:
                if (need := _need(option.variant.answer)) <= least * _NOTICEABLE:
                    applied, least = option.applied, min(need, least)
        return None

    def _eased(self, way: _Way, last: int) -> _Search[_Way]:
        places = sorted(way.savers - {last}, reverse=True)
        for turn, place in enumerate(places):
            rest = _without(way.applied, place)
            likely = list(accumulate(places[turn + 1 :], _without, initial=rest))
            for milder in ([rest], self._settings(rest, place)):
                options = yield from self._predicted(milder, likely)
                if eased := self._mildest(options, place):
                    way = eased
                    break
        return way

    def _settings(self, applied: Applied, place: int) -> list[Applied]:
        count = len(self.savers[place].settings)
        return [applied | {(place, setting)} for setting in range(count)]

    def _mildest(self, options: list[_Way], place: int) -> _Way | None:
        fitting = [
            way
            for way in options
            if way.variant.answer.verdict == "fits" and host_suffices(way.variant.answer)
        ]
        if not self.savers[place].ordered:
            fitting.sort(key=lambda way: way.variant.answer.throughput.step_time_s.value)
        return fitting[0] if fitting else None

    def _predicted(self, wanted: list[Applied], likely: list[Applied]) -> _Search[list[_Way]]:
        """Those that are `likely` to be wanted next go along, which may spare a call."""
        if any(applied not in self._seen for applied in wanted):
            yield [applied for applied in (*wanted, *likely) if applied not in self._seen]
        return [_Way(applied, found) for applied in wanted if (found := self._seen[applied])]

    def _change(self, applied: Applied) -> Change:
        change: Change = {}
        for place, setting in sorted(applied):
            change = joined(change, self.savers[place].settings[setting])
        return change


def _without(applied: Applied, place: int) -> Applied:
    return frozenset(pair for pair in applied if pair[0] != place)


def _need(answer: Answer) -> float:
    """A share that starves vLLM saves memory, and leads nowhere."""
    is_starved = any(STARVED in warning for warning in answer.warnings)
    return (
        math.inf if is_starved or not host_suffices(answer) else answer.memory.allocated_gib.value
    )


def host_suffices(answer: Answer) -> bool:
    hardware, memory = answer.job.hardware, answer.memory
    on_node = memory.capacity_gib * hardware.gpus / hardware.nodes
    usual = max(_USUAL_HOST_GIB, _USUAL_HOST_RATIO * on_node)
    return not answer.job.training.offload or memory.host_gib <= (hardware.host_memory_gib or usual)
