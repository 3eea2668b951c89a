"""A bundle applied to a table of jobs: the prior, the trees' share, and how far off it may be."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from perfmodel.physics.speed import TRAINING_TERMS, step_terms
from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.coverage import FAR, Nearness, trust
from perfmodel.predictor.features import FEATURES, columns
from perfmodel.predictor.forest import Forest
from perfmodel.predictor.mixture import Mixture, mixture_of
from perfmodel.predictor.noise import job_traits, memory_traits, speed_traits, widening
from perfmodel.predictor.peaks import (
    ALLOCATED,
    DEVICE,
    FACTORS,
    KINDS,
    USUAL_EXCESS,
    Peaks,
    allocator_of,
    factor_rows,
    peaks_of,
    plausible_excess,
)
from perfmodel.predictor.table import Index, Mask, Table, distinct_rows, tabulate
from perfmodel.predictor.trees import Array
from perfmodel.spec.run import GIB

SPEED_FEATURES = (
    *FEATURES,
    *(f"share_{term}" for term in TRAINING_TERMS),
    "log2_pass_s",
    "fullness",
)
# What an open choice can shift: each of `peaks.KINDS`, then these.
MARGIN, SECONDS = len(KINDS), len(KINDS) + 1

_GRAD_ACCUM, _MEMORY, _FRAMEWORK = columns("log2_grad_accum", "log2_memory_gib", "framework")
_CLUSTERS = 100  # beyond every framework's number


class Forecast(Struct, kw_only=True):
    """A row a job, in its likeliest case. A noise is the error that is left once the case is known:
    the logs of the two ends of its 90% interval, over the value."""

    table: Table
    allocator: Array
    log_factors: Array
    peaks: Peaks
    memory_noise: Array  # [job, kind, end]
    margin: Array  # log(needed / capacity)
    margin_noise: Array
    memory_error_scale: Array  # the likely error, over that of a usual job from an unseen source
    terms: Array  # seconds by TIME_TERMS, which add up to the step time
    speed_noise: Array
    level: Index  # of support
    learned: Array  # the log factor that the trees put on the step time
    shifts: Array  # [job, open choice, quantity]: the log change if the choice goes the other way
    chances: Array  # [job, open choice]: that it does

    @property
    def seconds(self) -> Array:
        total: Array = self.terms.sum(axis=1)
        return total

    def mixture(self, quantity: int) -> Mixture:
        return mixture_of(self.shifts[:, :, quantity], self.chances)

    def scale_time(self, log_factor: Array) -> None:
        """Never to below the time that the work takes at the GPUs' peak rate."""
        factor = np.maximum(np.exp(log_factor), self.table.fastest / self.seconds)
        self.terms = self.terms * factor[:, None]

    def scale_memory(self, log_factors: Array) -> None:
        self.log_factors = self.log_factors + log_factors
        self.peaks = peaks_of(self.table.memory, self.allocator, self.log_factors)
        self.margin = np.log(self.peaks.needed / self.table.memory.capacity)


class Forecasts:
    """A bundle's forecasts of one table, in whichever cases calibrations ask for. Read only."""

    def __init__(self, bundle: Bundle, table: Table) -> None:
        self.bundle, self.table = bundle, table
        self._made: dict[bytes, Forecast] = {}

    @property
    def by_habit(self) -> Forecast:
        return self.with_flips(self.table.cases.flipped)

    def with_flips(self, flipped: Mask) -> Forecast:
        table = self.table
        flipped = flipped & (table.cases.chances > 0)
        key = flipped.tobytes()
        if key not in self._made:
            if (flipped != table.cases.flipped).any():
                table = tabulate(table.jobs, table.ranks, flipped)
            self._made[key] = forecast(self.bundle, table)
        return self._made[key]


def speed_rows(table: Table, constants: Mapping[str, float]) -> Array:
    """The speed trees' input, with the columns of `SPEED_FEATURES`."""
    features, terms = table.reference_features, step_terms(table.reference_work, constants)
    total = terms.sum(axis=1)
    return np.column_stack(
        [
            features,
            terms[:, : len(TRAINING_TERMS)] / total[:, None],
            np.log2(total) - features[:, _GRAD_ACCUM],
            (table.memory.state + table.memory.batch).max(axis=1)
            / (2 ** features[:, _MEMORY] * GIB),
        ]
    )


def covered_features(quantity: str, forest: Forest, table: Table) -> Array:
    """What a job's distance from the measured runs is taken in. A named cluster's speed counts as
    another framework's, since the framework's own trees have not seen it."""
    if quantity == "memory":
        return table.features
    features = table.reference_features.copy()
    features[forest.of_a_cluster(table.jobs), _FRAMEWORK] += _CLUSTERS
    return features


def memory_correction(forest: Forest, table: Table) -> Array:
    """The trees' log factors, before any shrinking. Jobs on one stack share one look-up."""
    stack = table.stack
    distinct, stack_of = distinct_rows(stack)
    rows = factor_rows(stack[distinct]).reshape(-1, len(FACTORS), stack.shape[1] + len(FACTORS))
    return forest.predict([table.jobs[row] for row in distinct], rows)[stack_of]


def speed_correction(forest: Forest, table: Table, constants: Mapping[str, float]) -> Array:
    return forest.predict(table.jobs, speed_rows(table, constants))


def interval_level(nearness: Nearness, forest: Forest, table: Table) -> Index:
    """Whose residuals a job's error is like. Across stacks, `near` is no surer than `far`."""
    return np.where(nearness.same_stack & forest.knows(table.jobs), nearness.level, FAR)


def forecast(bundle: Bundle, table: Table) -> Forecast:
    fitted, forests, on_cpu = bundle.fitted, bundle.forests, table.on_cpu
    share, noise, level = {}, {}, {}
    for name, coverage in bundle.coverage.items():
        nearness = coverage.nearness(covered_features(name, forests[name], table))
        # The trees saw only GPUs.
        share[name] = trust(nearness.distances, np.array(fitted.decay[name])) * ~on_cpu
        level[name] = nearness.level
        noise[name] = np.array(fitted.intervals[name])[
            interval_level(nearness, forests[name], table)
        ]

    allocator = allocator_of(table.memory, bundle.allocator_constants)
    log_factors = memory_correction(forests["memory"], table) * share["memory"][:, None]
    peaks = peaks_of(table.memory, allocator, log_factors)
    traits, widenings = job_traits(table.jobs), fitted.widenings_of("memory")
    excess = plausible_excess(table, allocator, log_factors, peaks)
    by_kind = [
        excess * widening("memory", memory_traits(traits, kind != ALLOCATED), widenings)
        for kind in range(len(KINDS))
    ]
    # Widened in bytes and not in logs, so that a smaller job's interval never ends higher.
    shares = noise["memory"][:, None, :] * np.column_stack(by_kind)[:, :, None]
    memory_noise = np.sign(shares) * np.log1p(np.abs(shares))

    cases = table.cases
    rows, places = np.nonzero(cases.chances)
    others = cases.rows[rows, places]
    memory = cases.memory.take(others)
    other = peaks_of(memory, allocator_of(memory, bundle.allocator_constants), log_factors[rows])
    both = step_terms(np.vstack([table.work, cases.work[others]]), bundle.time_constants)
    terms, other_terms = both[: len(table)], both[len(table) :]
    shifts = np.zeros((*cases.chances.shape, SECONDS + 1))
    shifts[rows, places] = np.log(_shifted(other, other_terms) / _shifted(peaks, terms)[rows])
    speed_scale = widening("speed", speed_traits(traits, terms), fitted.widenings_of("speed"))

    result = Forecast(
        table=table,
        allocator=allocator,
        log_factors=log_factors,
        peaks=peaks,
        memory_noise=memory_noise,
        # What a job needs lies between what it allocates and what the device shows.
        margin_noise=memory_noise[:, [ALLOCATED, DEVICE]].mean(axis=1),
        margin=np.log(peaks.needed / table.memory.capacity),
        memory_error_scale=np.log1p(USUAL_EXCESS * by_kind[ALLOCATED]) / np.log1p(USUAL_EXCESS),
        terms=terms,
        speed_noise=noise["speed"] * speed_scale[:, None],
        level=np.maximum(level["memory"], level["speed"]),
        learned=np.zeros(len(table)),
        shifts=shifts,
        chances=cases.chances,
    )
    result.scale_time(
        speed_correction(forests["speed"], table, bundle.time_constants) * share["speed"]
    )
    result.learned = np.log(result.seconds / terms.sum(axis=1))
    return result


def _shifted(peaks: Peaks, terms: Array) -> Array:
    return np.column_stack([peaks.bytes, peaks.needed, terms.sum(axis=1)])
