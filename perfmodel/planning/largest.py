"""The largest length or micro-batch that fits: as the job stands, and with savings."""

import math
from collections.abc import Sequence

from perfmodel.layouts.space import MICRO, RECOMPUTE, SEQ_LEN, ZERO, Change, Space
from perfmodel.planning.memory_savers import savings_of
from perfmodel.planning.plan import Planner, fits
from perfmodel.planning.plan_request import Request
from perfmodel.planning.targets import Reader
from perfmodel.planning.variants import Variant, VariantPredictor
from perfmodel.predictor.predictor import Predictor
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.fields import BARE_NAMES
from perfmodel.spec.layout import mesh_of
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.plan import Plan

_STEP = 1.04  # between two sizes that are tried
_MOST = {SEQ_LEN: 1 << 22, MICRO: 1 << 14}
_ROUND_LENGTH = 64
_AT_ONCE = 5  # sizes of each search in one call of the predictor


class LargestPlanner(Planner):
    """`candidates[0]` is the job as it stands. Each of the rest reaches further with savings."""

    def __init__(self, predictor: Predictor, read: Reader, request: Request) -> None:
        self._name = BARE_NAMES.get(str(request.largest), str(request.largest))
        if self._name not in _MOST:
            raise InvalidJob(f"--max is {shown(request.largest)}. Use seq_len or micro_batch.")
        self._warned: list[str] = []
        super().__init__(predictor, read, request)

    def plan(self, top: int | None, tight: bool = False) -> Plan:
        found = [self._candidate(each, one) for each in self.searches for one in each.variants]
        return Plan(
            global_batch=self._global_batch,
            tokens=self._tokens,
            largest=self._name,
            candidates=found,
            hardware=[self._choice(search) for search in self.searches],
            fewest_gpus=None,
            cheapest=None,
            more_gpus=None,
            suggestions=[],
            warnings=list(dict.fromkeys([*self._warned, *(w for c in found for w in c.warnings)])),
        )

    def _variants(self, variant_predictor: VariantPredictor) -> list[Variant]:
        space = variant_predictor.space
        if self._name == SEQ_LEN and space.job.model.family in IMAGE_FAMILIES:
            raise InvalidJob("--max is seq_len, but an image model has none. Use micro_batch.")
        sizes, settings = self._sizes(space), self._settings(space)
        tables = [[setting | self._at(space, size) for size in sizes] for setting in settings]
        own, *others = _last_that_fit(variant_predictor, tables)
        if own is None:
            self._warned.append(f"As it stands, the job fits at no {self._name}.")
            found = [each for each in variant_predictor.variants(tables[0][:1]) if each]
        else:
            found = [own]
        for variant in filter(None, others):
            if not found or not fits(found[-1]) or self._size(variant) > self._size(found[-1]):
                found.append(variant)
        return found

    def _size(self, variant: Variant) -> int:
        return int(variant.change[self._name])

    def _sizes(self, space: Space) -> list[int]:
        """Lengths stay round, and divide among the ranks that split a sample."""
        job, most = space.job, _MOST[self._name]
        unit, least = 1, 1.0
        if self._name == SEQ_LEN:
            unit = 2 * math.lcm(job.parallel.tp * job.parallel.cp, 4)
            least = max(job.training.images * (job.training.image_tokens or 0), _ROUND_LENGTH)
            most = job.model.positions or most
        sizes = {most - most % unit}
        while least < most:
            step = max(unit, 1 << max(int(least).bit_length() - 7, 0))
            sizes.add(math.ceil(least / math.lcm(step, unit)) * math.lcm(step, unit))
            least *= _STEP
        return sorted(size for size in sizes if 0 < size <= most)

    def _at(self, space: Space, size: int) -> Change:
        """A larger micro-batch keeps the accumulation, and so the global batch grows."""
        if self._name == SEQ_LEN:
            return {SEQ_LEN: size}
        job = space.job
        whole = size * job.training.grad_accum * mesh_of(job).dp(space.gpus)
        return {MICRO: size, "training.global_batch": whole}

    def _settings(self, space: Space) -> list[Change]:
        """No change, then more and more of the savings that cost only time."""
        job, light = space.job, Change()
        if self._name == SEQ_LEN and space.offers(MICRO, 1):
            light[MICRO] = 1
        if space.offers(RECOMPUTE, "full"):
            light[RECOMPUTE] = "full"
        stages = [zero for zero in space.stages(mesh_of(job)) if zero > job.parallel.zero]
        sharded = [light | {ZERO: zero} for zero in stages[-1:]]
        usable = next((each for each in sharded if space.variant(each)), light)
        return [
            {},
            light,
            *sharded,
            *(each | usable | _zero_of(each) for each in savings_of(space)),
        ]


def _zero_of(saving: Change) -> Change:
    return {ZERO: 3} if "params" in saving.get("training.offload", ()) else {}


def _last_that_fit(
    variant_predictor: VariantPredictor, tables: Sequence[list[Change]]
) -> list[Variant | None]:
    """Of each table, whose changes need more and more memory. All are searched side by side."""
    spans = {place: (0, len(table)) for place, table in enumerate(tables)}
    best: list[Variant | None] = [None] * len(tables)
    while spans:
        tried = [(place, row) for place, span in spans.items() for row in _spread(*span)]
        variants = variant_predictor.variants([tables[place][row] for place, row in tried])
        for (place, row), variant in zip(tried, variants, strict=True):
            low, high = spans[place]
            if row < high and variant and fits(variant):
                spans[place], best[place] = (row + 1, high), variant
            elif row < high:
                spans[place] = (low, row)
        spans = {place: (low, high) for place, (low, high) in spans.items() if low < high}
    return best


def _spread(low: int, high: int) -> list[int]:
    return sorted({low + (high - low) * part // (_AT_ONCE + 1) for part in range(1, _AT_ONCE + 1)})
