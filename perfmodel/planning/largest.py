"""The largest length or micro-batch that fits: as the job stands, and with savings."""

import math
from collections.abc import Sequence

from perfmodel.layouts.space import MICRO, RECOMPUTE, SEQ_LEN, ZERO, Change, Space
from perfmodel.planning.memory_savers import savings_of
from perfmodel.planning.plan import Planner
from perfmodel.planning.plan_request import Request
from perfmodel.planning.rescue import fits
from perfmodel.planning.targets import Reader, target
from perfmodel.planning.variants import Variant, VariantPredictor
from perfmodel.predictor.predictor import Predictor
from perfmodel.readers.merge import COMPLETION, GLOBAL
from perfmodel.readers.write_back import refusals
from perfmodel.spec.errors import InvalidJob, shown
from perfmodel.spec.fields import BARE_NAMES
from perfmodel.spec.layout import mesh_of
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.plan import Plan
from perfmodel.spec.revision import revise

_MOST = {SEQ_LEN: 1 << 22, MICRO: 1 << 14}
_DIGITS = 6  # leading binary digits of a size that is tried: neighbours are within 1/32
_SHORTEST, _ROUND_LENGTH = 64, 8
_AT_ONCE = 4  # sizes of each search in one call of the predictor


class LargestPlanner(Planner):
    """On each choice of hardware the job as it stands comes first, even if it fits at no size.

    Each candidate after it reaches further, with more savings.
    """

    def __init__(self, predictor: Predictor, read: Reader, request: Request) -> None:
        self._name = BARE_NAMES.get(str(request.largest), str(request.largest))
        if self._name not in _MOST:
            raise InvalidJob(f"--max is {shown(request.largest)}. Use seq_len or micro_batch.")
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
            warnings=self._warnings(),
        )

    def _variants(self, variant_predictor: VariantPredictor) -> list[Variant]:
        space = variant_predictor.space
        if self._name in self._fixed:
            raise InvalidJob(f"--max looks for {self._name}, and --fix keeps it. Leave one out.")
        tried = self._lengths(space) if self._name == SEQ_LEN else self._batches(space)
        sizes = [size for size in tried if space.variant(size)]
        if not sizes:
            return []
        tables = [[setting | size for size in sizes] for setting in self._settings(space, sizes[0])]
        own, *others = _last_that_fit(variant_predictor, tables)
        found = [each for each in ([own] if own else variant_predictor.variants(sizes[:1])) if each]
        reached = own.change[self._name] if own else 0
        for variant in filter(None, others):
            if variant.change[self._name] > reached:
                found.append(variant)
                reached = variant.change[self._name]
        if reached == sizes[-1][self._name]:
            limit = self._limit(space, tried[tried.index(sizes[-1]) + 1 :])
            self._notices.append(f"Memory may allow more than {reached:,}, but {limit}.")
        return found

    def _lengths(self, space: Space) -> list[Change]:
        """They stay round, hold a sample's images, and divide among the ranks that split it."""
        job, training = space.job, space.job.training
        if job.model.family in IMAGE_FAMILIES:
            raise InvalidJob("--max is seq_len, but an image model has none. Use micro_batch.")
        unit = math.lcm(2 * job.parallel.tp * job.parallel.cp, _ROUND_LENGTH)
        lengths = _round_sizes(_SHORTEST, job.model.positions or _MOST[SEQ_LEN], unit)
        if generation := job.generation:  # the prompts are the data's, and the completions grow
            space.waive({COMPLETION: max(generation.completion_len // 2, 1)})
            prompt = generation.prompt_len
            return [{SEQ_LEN: each, COMPLETION: each - prompt} for each in lengths if each > prompt]
        if not training.images:
            return [{SEQ_LEN: length} for length in lengths]
        # Images that the file's own length cuts short grow with it.
        uncut = target(
            lambda change: self._read({**change, SEQ_LEN: lengths[-1]}), job.hardware.gpu, None
        )
        each = uncut.resolved.job.training.image_tokens or 1
        shortest = training.images * each if each == training.image_tokens else 0
        return [
            {SEQ_LEN: length, "training.image_tokens": min(each, int(length // training.images))}
            for length in lengths
            if length >= shortest
        ]

    def _batches(self, space: Space) -> list[Change]:
        """The accumulation stays and the global batch follows, where that can run."""
        if GLOBAL in self._fixed:
            return [{MICRO: size} for size in range(1, min(space.global_batch, _MOST[MICRO]) + 1)]
        training = space.job.training
        steps = training.grad_accum * mesh_of(space.job).dp(space.gpus)
        found = [{MICRO: size, GLOBAL: size * steps} for size in _round_sizes(1, _MOST[MICRO], 1)]
        return [
            each
            if each[MICRO] >= training.micro_batch or space.variant(each)
            else {MICRO: each[MICRO]}
            for each in found
        ]

    def _settings(self, space: Space, size: Change) -> list[Change]:
        """No change, then more and more of the savings that cost only time."""
        job, settings = space.job, [Change()]
        steps: list[list[Change]] = [
            [{MICRO: 1}] if self._name == SEQ_LEN and job.training.micro_batch > 1 else [],
            [{RECOMPUTE: "full"}],
            [{ZERO: zero} for zero in space.stages(mesh_of(job))[::-1] if zero > job.parallel.zero],
        ]
        for options in steps:
            settings += [
                settings[-1] | option
                for option in options
                if all(space.offers(name, value) for name, value in option.items())
                and space.variant(settings[-1] | option | size)
            ][:1]
        layout = settings[-1]
        return [*settings, *(layout | each for each in savings_of(space, [layout | size]))]

    def _limit(self, space: Space, beyond: Sequence[Change]) -> str:
        """Why the sizes end where they do. `beyond` are those that cannot run."""
        job = space.job
        if self._name == MICRO and GLOBAL in self._fixed:
            return "the global batch is fixed"
        if beyond:
            refused = {*refusals(space.draft, revise(job, space.whole(beyond[0])))}
            new = refused - {*refusals(space.draft, job)}
            return f"the framework refuses {min(new, default='it')}"
        if self._name == SEQ_LEN and job.model.positions:
            return f"the model's context ends at its {job.model.positions:,} learned positions"
        return "no more is tried"


def _round_sizes(least: int, most: int, unit: int) -> list[int]:
    sizes, size = [], least
    while size < most:
        sizes.append(size)
        size += 1 << max(size.bit_length() - _DIGITS, 0)
    return sorted({size - size % unit for size in (*sizes, most)} - {0})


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
