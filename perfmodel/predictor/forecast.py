"""A bundle applied to a table of jobs: the prior, the trees' share, intervals and the OOM risk."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from perfmodel.physics.speed import TIME_TERMS, step_terms
from perfmodel.predictor.bundle import Bundle, Edge
from perfmodel.predictor.coverage import FAR, Nearness, trust
from perfmodel.predictor.features import FEATURES, columns
from perfmodel.predictor.forest import Forest
from perfmodel.predictor.peaks import (
    FACTORS,
    Peaks,
    allocator_of,
    factor_rows,
    memory_error_scale_of,
    peaks_of,
)
from perfmodel.predictor.table import Index, Table
from perfmodel.predictor.trees import Array
from perfmodel.spec.answer import Verdict
from perfmodel.spec.run import GIB

VERDICTS: tuple[Verdict, ...] = ("fits", "tight", "oom")
FITS, TIGHT, OOM = range(3)
SPEED_FEATURES = (*FEATURES, *(f"share_{term}" for term in TIME_TERMS), "log2_pass_s", "fullness")

# `fits` and `oom` are said only beyond these probabilities of running out of memory.
FITS_BELOW, OOM_ABOVE = 0.05, 0.9
_CERTAIN = 12.0  # a logit
_OUTSIDE = 0.1  # the share of runs outside an interval
_LEAST_RISK = 0.001  # a few hundred OOMs cannot tell smaller ones apart
_NARROWEST = 0.01
_GRAD_ACCUM, _MEMORY, _FRAMEWORK = columns("log2_grad_accum", "log2_memory_gib", "framework")
_CLUSTERS = 100  # beyond every framework's number


class Forecast(Struct, kw_only=True):
    """A row a job. An interval is two columns: the logs of low and high over the value."""

    table: Table
    allocator: Array
    log_factors: Array
    peaks: Peaks
    memory_interval: Array
    margin: Array  # log(needed / capacity)
    memory_error_scale: Array  # the likely error, over that of a usual job from an unseen source
    terms: Array  # seconds by TIME_TERMS, which add up to the step time
    speed_interval: Array
    level: Index  # of support
    learned: Array | float = 0.0  # the log factor that the trees put on the step time

    @property
    def seconds(self) -> Array:
        total: Array = self.terms.sum(axis=1)
        return total

    def scale_time(self, log_factor: Array) -> None:
        """Never to below the time that the work takes at the GPUs' peak rate."""
        factor = np.maximum(np.exp(log_factor), self.table.fastest / self.seconds)
        self.terms = self.terms * factor[:, None]

    def scale_memory(self, log_factors: Array) -> None:
        self.log_factors = self.log_factors + log_factors
        self.peaks = peaks_of(self.table, self.allocator, self.log_factors)
        self.margin = np.log(self.peaks.needed / self.table.capacity)


def speed_rows(table: Table, constants: Mapping[str, float]) -> Array:
    """The speed trees' input, with the columns of `SPEED_FEATURES`."""
    features, terms = table.reference_features, step_terms(table.reference_work, constants)
    total = terms.sum(axis=1)
    return np.column_stack(
        [
            features,
            terms / total[:, None],
            np.log2(total) - features[:, _GRAD_ACCUM],
            (table.state + table.batch).max(axis=1) / (2 ** features[:, _MEMORY] * GIB),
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
    first: dict[bytes, int] = {}
    firsts = [first.setdefault(row.tobytes(), index) for index, row in enumerate(stack)]
    distinct = list(first.values())
    rows = factor_rows(stack[distinct]).reshape(-1, len(FACTORS), stack.shape[1] + len(FACTORS))
    factors = np.zeros((len(table), len(FACTORS)))
    factors[distinct] = forest.predict([table.jobs[row] for row in distinct], rows)
    return factors[firsts]


def speed_correction(forest: Forest, table: Table, constants: Mapping[str, float]) -> Array:
    return forest.predict(table.jobs, speed_rows(table, constants))


def interval_level(nearness: Nearness, forest: Forest, table: Table) -> Index:
    """Whose residuals a job's error is like. Across stacks, `near` is no surer than `far`."""
    return np.where(nearness.same_stack & forest.knows(table.jobs), nearness.level, FAR)


def forecast(bundle: Bundle, table: Table) -> Forecast:
    fitted, forests, on_cpu = bundle.fitted, bundle.forests, table.on_cpu
    share, interval, level = {}, {}, {}
    for name, coverage in bundle.coverage.items():
        nearness = coverage.nearness(covered_features(name, forests[name], table))
        # The trees saw only GPUs.
        share[name] = trust(nearness.distances, np.array(fitted.decay[name])) * ~on_cpu
        level[name] = nearness.level
        interval[name] = np.array(fitted.intervals[name])[
            interval_level(nearness, forests[name], table)
        ]

    allocator = allocator_of(table, fitted.allocator_constants)
    log_factors = memory_correction(forests["memory"], table) * share["memory"][:, None]
    peaks = peaks_of(table, allocator, log_factors)
    error_scale = memory_error_scale_of(table, allocator, log_factors, peaks)
    terms = step_terms(table.work, fitted.time_constants)
    result = Forecast(
        table=table,
        allocator=allocator,
        log_factors=log_factors,
        peaks=peaks,
        memory_interval=interval["memory"] * error_scale[:, None],
        margin=np.log(peaks.needed / table.capacity),
        memory_error_scale=error_scale,
        terms=terms,
        speed_interval=interval["speed"],
        level=np.maximum(level["memory"], level["speed"]),
    )
    result.scale_time(
        speed_correction(forests["speed"], table, fitted.time_constants) * share["speed"]
    )
    result.learned = np.log(result.seconds / terms.sum(axis=1))
    return result


def edge_logit(edge: Edge, margin: Array) -> Array:
    return np.clip((margin - edge.middle) / edge.scale, -_CERTAIN, _CERTAIN)


def oom_probability(bundle: Bundle, result: Forecast) -> Array:
    """The mean of two opinions: the OOM model's, and that of the memory interval.

    Few sources report their OOMs, and those agree with each other more than a new one will. Many
    more report memory, and the interval holds their errors, taken here as Laplace-distributed.
    """
    margin = result.margin / result.memory_error_scale
    logit = edge_logit(bundle.fitted.edge, margin) + bundle.oom.predict(margin[:, None])
    widths = np.abs(result.margin) / np.maximum(result.memory_interval[:, 1], _NARROWEST)
    beyond = _OUTSIDE**widths / 2
    by_interval = np.where(result.margin < 0, beyond, 1 - beyond)
    probability: Array = (1 / (1 + np.exp(-logit)) + by_interval) / 2
    return np.clip(probability, _LEAST_RISK, 1 - _LEAST_RISK)


def verdicts(result: Forecast, probability: Array) -> Index:
    """Places in `VERDICTS`. A job whose interval reaches over the edge is never said to fit."""
    allocated, reserved, device = result.peaks.bytes.T
    room = result.table.capacity - (device - reserved)
    within = allocated * np.exp(result.memory_interval[:, 1]) <= room
    verdict = np.full(len(probability), TIGHT, dtype=np.intp)
    verdict[(probability <= FITS_BELOW) & within & (result.margin < 0)] = FITS
    verdict[(probability >= OOM_ABOVE) & (result.margin > 0)] = OOM
    return verdict
