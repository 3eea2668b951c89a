"""The layouts of a job that fit, fastest first, on one kind and count of GPUs or on several."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict, replace

from perfmodel.layouts.space import AXES, Space
from perfmodel.planning import plan_request
from perfmodel.planning.layout_search import search_layouts
from perfmodel.planning.plan_request import Request
from perfmodel.planning.ranking import ranked, speed
from perfmodel.planning.rescue import fits, rescued
from perfmodel.planning.suggest import suggestions
from perfmodel.planning.targets import Reader, Target, able_targets, target, targets
from perfmodel.planning.variants import Variant, VariantPredictor
from perfmodel.predictor.duration import with_duration
from perfmodel.predictor.predictor import Predictor
from perfmodel.predictor.questions import answer_with
from perfmodel.readers.merge import GLOBAL, GPUS
from perfmodel.readers.write_back import launch_note
from perfmodel.spec.answer import Answer, Suggestion
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.layout import mesh_of
from perfmodel.spec.plan import Candidate, Choice, Plan
from perfmodel.spec.words import speed_of

PRICED_TOKENS = 1e9  # what a cost is for, where no count is given
_SEARCHED = (*AXES, "parallel.sp", "training.grad_accum")
_DAY_S, _HOUR_S = 86_400, 3_600
_MOST_GPUS = 16_384
_MOST_DOUBLINGS = 7
_WORTH_A_RISK = 1.03  # how much faster a tight layout must be to be mentioned


class Search(Struct, frozen=True):
    """One kind and count of GPUs, with every layout that was tried on it, the best first."""

    variant_predictor: VariantPredictor
    variants: list[Variant]

    def having(self, *verdicts: str) -> list[Variant]:
        return [variant for variant in self.variants if variant.answer.verdict in verdicts]


class Planner:
    """Searches when it is made. `plan` then tells what was found."""

    def __init__(self, predictor: Predictor, read: Reader, request: Request) -> None:
        names, counts = plan_request.gpu_names(request.gpu), plan_request.gpu_counts(request.gpus)
        if (asked := max(len(names), 1) * max(len(counts), 1)) > plan_request.MOST_CHOICES:
            raise InvalidJob(
                f"--gpu and --gpus make {asked} choices of hardware, and the limit is "
                f"{plan_request.MOST_CHOICES}. Shorten the lists."
            )
        self._predictor, self._read, self._names = predictor, read, names
        self._tokens = plan_request.token_count(request.tokens)
        places, self._global_batch = targets(read, names, counts)
        self._fixed = plan_request.fixed_fields(request.fix, places[0].draft.origins)
        self._notices: list[str] = []
        if is_all := plan_request.is_all(request.gpu):
            places, self._notices = able_targets(places)
        kinds = list(dict.fromkeys(place.resolved.job.hardware.gpu for place in places))
        self._prices: Mapping[str, float] = plan_request.prices(request.price, kinds, is_all)
        self.searches = [self._search(place, self._global_batch) for place in places]

    def plan(self, top: int | None, tight: bool = False) -> Plan:
        """`top` layouts for each choice of hardware, or all. With `tight`, risky ones too."""
        verdicts = ("fits", "tight") if tight else ("fits",)
        candidates = [
            self._candidate(search, variant)
            for search in self.searches
            for variant in sorted(search.having(*verdicts), key=_slowness)[:top]
        ]
        choices = [self._choice(search) for search in self.searches]
        best = sorted((choice.best for choice in choices if choice.best), key=speed, reverse=True)
        largest = max(self.searches, key=_total_memory)
        return Plan(
            global_batch=self._global_batch,
            tokens=self._tokens,
            candidates=sorted(candidates, key=speed, reverse=True),
            hardware=choices,
            fewest_gpus=min(best, key=lambda each: each.job.hardware.gpus, default=None),
            cheapest=min(filter(self._price, best), key=self._price, default=None),
            more_gpus=None if best else self._on_more_gpus(largest),
            suggestions=[] if best else _ways_out(largest),
            warnings=self._warnings(),
        )

    def _search(self, place: Target, batch: int) -> Search:
        gpu = place.resolved.job.hardware.gpu
        amount = replace(place.draft.amount, price=self._prices.get(gpu))
        draft = replace(place.draft, amount=replace(amount, tokens=self._tokens or amount.tokens))
        # These two are the plan's own, whatever the file gives on this count of GPUs.
        space = Space(draft, place.resolved.job, place.gpus, batch, self._fixed - {GLOBAL, GPUS})
        variant_predictor = VariantPredictor(self._predictor, space, place.resolved)
        return Search(variant_predictor, self._variants(variant_predictor))

    def _variants(self, variant_predictor: VariantPredictor) -> list[Variant]:
        """No card is ruled out before the ways out that cost only time have been tried on it."""
        found = search_layouts(variant_predictor)
        found += filter(None, variant_predictor.variants([{}]))  # the search may pass it by
        if not any(map(fits, found)):
            found += rescued(variant_predictor, found)
        return _in_order(found, variant_predictor.space)

    def _price(self, answer: Answer) -> float:
        """Of a sample. 0 for a GPU that has none."""
        hardware = answer.job.hardware
        return self._prices.get(hardware.gpu, 0.0) * hardware.gpus / speed(answer)

    def _choice(self, search: Search) -> Choice:
        space, fitting, tight = (
            search.variant_predictor.space,
            search.having("fits"),
            search.having("tight"),
        )
        if fitting:
            worth = _slowness(fitting[0]) / _WORTH_A_RISK
            tight = [variant for variant in tight if _slowness(variant) < worth]
        current, job = None, space.job
        if (job.hardware.gpus, job.training.global_batch) == (space.gpus, space.global_batch):
            questions = space.draft.open_questions
            current = answer_with(
                self._predictor.answers, search.variant_predictor.resolved, questions
            )
            current = with_duration(current, space.draft.amount)
        leanest = None if fitting else _leanest(search)
        return Choice(
            gpu=job.hardware.gpu,
            gpus=space.gpus,
            tried=len(search.variants),
            fitting=len(fitting),
            current=current,
            best=self._candidate(search, fitting[0]) if fitting else None,
            tight=self._candidate(search, tight[0]) if tight else None,
            closest=search.variant_predictor.as_change(leanest, _SEARCHED)[0] if leanest else None,
        )

    def _candidate(self, search: Search, variant: Variant) -> Candidate:
        answer, change, keys = search.variant_predictor.as_change(variant, _SEARCHED)
        space = search.variant_predictor.space
        hardware, price = answer.job.hardware, self._prices.get(answer.job.hardware.gpu)
        seconds = (self._tokens or PRICED_TOKENS) / speed_of(answer).value
        return Candidate(
            **asdict(answer),
            change=change,
            own_keys=keys,
            note=launch_note(space.draft, space.job, answer.job) if change else None,
            days=seconds / _DAY_S if self._tokens else None,
            cost=seconds / _HOUR_S * hardware.gpus * price if price else None,
        )

    def _on_more_gpus(self, search: Search) -> Candidate | None:
        """At the plan's global batch, or else at the one that the file gives on that many."""
        space = search.variant_predictor.space
        gpu = space.job.hardware.gpu
        if gpu == "cpu":
            return None
        for doublings in range(1, _MOST_DOUBLINGS + 1):
            if (count := space.gpus << doublings) > _MOST_GPUS:
                break
            try:
                place = target(self._read, gpu if self._names else None, count)
            except InvalidJob:
                break  # the nodes that the user fixed don't hold that many
            batches = [self._global_batch]
            if self._global_batch < count:  # too few samples for every GPU to have one
                batches.append(max(place.resolved.job.training.global_batch, batches[0]))
            for batch in dict.fromkeys(batches):
                larger = self._search(place, batch)
                if fitting := larger.having("fits"):
                    return self._candidate(larger, fitting[0])
        return None

    def _warnings(self) -> list[str]:
        found = [*self._notices]
        for search in self.searches:
            found += [text for variant in search.variants[:1] for text in variant.answer.warnings]
            if not search.variants:
                space = search.variant_predictor.space
                whole = -(-space.global_batch // space.gpus) * space.gpus
                fix = f"Give another, with --set {GLOBAL}={whole}"
                if space.fixed:
                    fix = (
                        f"--fix keeps {', '.join(sorted(space.fixed))}: set other values, or fewer"
                    )
                found.append(
                    f"No layout that {space.job.framework} runs spreads a global batch of "
                    f"{space.global_batch:,} over {space.gpus:,} GPUs. {fix}."
                )
        return list(dict.fromkeys(found))


def _in_order(variants: list[Variant], space: Space) -> list[Variant]:
    """Each job once, by the change that first gave it."""
    by_job = {variant.answer.job: variant for variant in reversed(variants)}
    answers = ranked([variant.answer for variant in by_job.values()], mesh_of(space.job))
    return [by_job[answer.job] for answer in answers]


def _ways_out(search: Search) -> list[Suggestion]:
    """They start from the job as written, so there are none where that cannot run here."""
    return (
        suggestions(search.variant_predictor) if search.variant_predictor.space.variant({}) else []
    )


def _slowness(variant: Variant) -> float:
    return 1 / speed(variant.answer)


def _leanest(search: Search) -> Variant | None:
    return min(
        search.variants, key=lambda each: each.answer.memory.allocated_gib.value, default=None
    )


def _total_memory(search: Search) -> float:
    first = search.variants[:1]
    return (
        sum(each.answer.memory.capacity_gib for each in first) * search.variant_predictor.space.gpus
    )
