"""Corrections learned from a user's runs, each for one GPU, cluster and framework."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec
import numpy as np
from msgspec import Struct

from perfmodel.physics.speed import TIME_TERMS
from perfmodel.predictor.bundle import Bundle, Interval
from perfmodel.predictor.calibration import edge
from perfmodel.predictor.calibration.gaussian_process import Fit, GaussianProcess, Prior
from perfmodel.predictor.coverage import FAR, Coverage
from perfmodel.predictor.features import FEATURES, STACK
from perfmodel.predictor.forecast import MARGIN, SECONDS, Forecast, Forecasts, speed_rows
from perfmodel.predictor.open_choices import OPEN_CHOICES
from perfmodel.predictor.peaks import ALLOCATED, FACTORS, KINDS, factor_rows
from perfmodel.predictor.table import Index, Mask, distinct_rows, rows_by
from perfmodel.predictor.trees import Array, Trees
from perfmodel.spec.errors import either, shown
from perfmodel.spec.job import Job

Scope = tuple[str, str | None, str]

_OUTSIDE_WORDS = ("traffic", "waiting", "offload", "generation")
# Links, hosts and neighbours differ more between clusters, and between runs, than kernels do.
_OUTSIDE = np.array([any(word in term for word in _OUTSIDE_WORDS) for term in TIME_TERMS])
_TERMS = np.where(_OUTSIDE, 0.45, 0.18)
_TREES = 0.4  # what the trees learned elsewhere may not hold here

# The hidden factors of speed: an offset, one on each term of the step, and the share of the trees'
# correction that is added to it. Of memory: those of `peaks.FACTORS`, the trees' share, and an
# offset.
PRIORS = {
    "speed": Prior(
        constant=np.array([0.1, *_TERMS, _TREES]),
        varying=np.array([0.08, *(0.75 * _TERMS), _TREES / 2]),
        erratic=np.array([0.0, *(0.15 * _OUTSIDE), 0.0]),
        noise=0.04,
    ),
    # Where only reserved memory is seen, the cache must take the blame first: it moves no edge.
    "memory": Prior(
        constant=np.array([0.02, 0.08, 0.5, 0.4, _TREES, 0.04]),
        varying=np.array([0.02, 0.1, 0.6, 0.2, _TREES / 2, 0.0]),
        erratic=np.array([0.0, 0.06, 0.5, 0.1, 0.0, 0.0]),
        noise=0.01,
    ),
    "edge": edge.PRIOR,
}
_Z90 = 2.1  # the 95th percentile of Student's t at about 4 degrees of freedom
_UNSEEN_MARGIN_ERROR = 0.05  # the standard deviation that the OOM model was fitted for, roughly
_FRAGMENTATION_ERROR = 0.025  # what no memory figure can tell of the edge
_CORRECTED = (
    *("terms", "level", "shifts", "chances"),
    *("memory_noise", "margin_noise", "memory_error_scale", "speed_noise"),
)
_LEAST_HIGH = 0.25  # of an interval's upper side, where only outcomes narrow it
_FEW_SIZES, _UNLIKE = 2, 0.3
_FADES_BY = 2.0  # the distance in software at which a correction has faded to nothing


class ScopeCalibration(Struct, frozen=True, kw_only=True):
    """What one scope's runs taught. `fits`, `trees` and `noise` are by the keys of `PRIORS`."""

    scope: Scope
    cells: list[list[int]]
    flipped: list[str]  # the open choices that here go against the framework's habit
    chances: dict[str, float]  # that a choice goes the other way after all
    fits: dict[str, Fit] = {}
    trees: dict[str, str] = {}  # LightGBM's text
    noise: dict[str, Interval] = {}  # of held-out runs, where there were enough
    bounds: list[edge.Bound] = []


def scope_of(job: Job) -> Scope:
    return job.hardware.gpu, job.hardware.cluster, job.framework


def scaled_terms(terms: Array, learned: Array, factors: Array) -> Array:
    """The step's terms under the hidden factors of speed."""
    return terms * np.exp(factors[:, 1:-1] + (factors[:, 0] + factors[:, -1] * learned)[:, None])


def speed_loadings(terms: Array, learned: Array) -> Array:
    return np.column_stack([np.ones(len(terms)), terms / terms.sum(axis=1)[:, None], learned])


def memory_factors(learned: Array, factors: Array) -> Array:
    """What the hidden factors of memory add to the log factors that the trees gave."""
    return factors[:, :-2] + factors[:, -2:-1] * learned + factors[:, -1:]


def memory_loadings(shares: Array, learned: Array) -> Array:
    return np.column_stack([shares, (shares * learned).sum(axis=1), np.ones(len(shares))])


def margin_spread(result: Forecast) -> Array:
    """The standard deviation of each job's error in the margin, on the side that harms."""
    return result.margin_noise[:, 1] / _Z90


def flips_of(local: ScopeCalibration) -> Mask:
    return np.array([choice.field in local.flipped for choice in OPEN_CHOICES])


class Calibration:
    """`measured` are the scopes that had runs, whether or not those led to a correction."""

    def __init__(self, locals_: Sequence[ScopeCalibration], measured: Iterable[Scope] = ()) -> None:
        self.locals = {local.scope: local for local in locals_}
        self._measured = {*self.locals, *measured}
        self.processes = {
            local.scope: {
                name: GaussianProcess(PRIORS[name], fit) for name, fit in local.fits.items()
            }
            for local in locals_
        }
        self.trees = {
            local.scope: {name: Trees(text) for name, text in local.trees.items()}
            for local in locals_
        }
        self.coverage = {
            local.scope: Coverage(np.array(local.cells, dtype=np.float64)) for local in locals_
        }

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(msgspec.json.encode(list(self.locals.values()))).hexdigest()[:12]

    def check(self) -> None:
        """Raise ValueError or IndexError if what was read does not hang together."""
        for processes in self.processes.values():
            for name, process in processes.items():
                width = len(FEATURES if name == "speed" else STACK)
                if not np.isfinite(process.factors(np.zeros((1, width)))).all():
                    raise ValueError(f"its {name} correction is not a number")
                if any(len(row) != len(process.fit.errors) for row in process.fit.shifts.values()):
                    raise ValueError(f"its {name} correction is cut short")

    def name_for(self, job: Job) -> str | None:
        return self.id if self._nearest(scope_of(job)) in self.locals else None

    def warning_for(self, job: Job) -> str | None:
        """Where the job's cluster has no runs, and others of its GPU and framework have."""
        scope = gpu, cluster, framework = scope_of(job)
        if scope in self._measured:
            return None
        others = [other for other in self._beside(scope) if other in self.locals]
        if not others:
            return None
        lack = f"The job names {_cluster_name(cluster)}"
        if cluster:
            lack += f", which has no calibrated runs of {framework} on {gpu}"
        if (nearest := self._nearest(scope)) in others:
            return (
                f"{lack}, so the calibration of the runs that name {_cluster_name(nearest[1])} is "
                "used, with intervals no narrower than without it."
            )
        names = either(shown(other[1]) if other[1] else "nothing" for other in others)
        return f"{lack}, so no calibration is used. For one, set hardware.cluster to {names}."

    def _beside(self, scope: Scope) -> list[Scope]:
        """The measured scopes that differ from this one in their cluster alone."""
        return sorted((other for other in self._measured if other[::2] == scope[::2]), key=str)

    def _nearest(self, scope: Scope) -> Scope:
        """Runs or a job without a name may be of any cluster. Two names are two clusters."""
        if scope in self._measured:
            return scope
        others, name = self._beside(scope), (scope[1] or "").casefold()
        if name:
            same = [other for other in others if (other[1] or "").casefold() == name]
            others = same or [other for other in others if other[1] is None]
        return others[0] if len(others) == 1 else scope

    def applied(self, forecasts: Forecasts, values_only: bool = False) -> Forecast:
        """The forecast with the rows corrected that are in one of its scopes. `values_only` leaves
        its uncertainty and its edge as they were, which saves most of the time."""
        scopes = rows_by(map(scope_of, forecasts.table.jobs))
        members = [
            (nearest, rows, nearest == scope)
            for scope, rows in scopes.items()
            if (nearest := self._nearest(scope)) in self.locals
        ]
        flipped = np.zeros_like(forecasts.table.cases.flipped)
        for scope, rows, _ in members:
            flipped[rows] = flips_of(self.locals[scope])
        first = forecasts.with_flips(flipped)
        if not members:
            return first
        copies = {name: getattr(first, name).copy() for name in _CORRECTED}
        result = msgspec.structs.replace(first, **copies)
        log_factors, moves = np.zeros_like(result.log_factors), np.zeros(len(result.table))
        for scope, rows, is_own in members:
            correction = _Correction(self, scope, result, rows, is_own)
            correction.scale_time(forecasts.bundle)
            log_factors[rows] = correction.memory_factors()
            if not values_only:
                correction.reweigh()
                correction.narrow_speed()
                correction.narrow_memory(log_factors[rows])
                moves[rows] = correction.move_edge()
        result.scale_time(np.zeros(len(moves)))
        result.scale_memory(log_factors)
        if values_only:
            return result
        for scope, rows, _ in members:
            margin, bounds = result.margin[rows], self.locals[scope].bounds
            stack = result.table.stack[rows]
            result.margin[rows] = edge.bounded(bounds, stack, margin, margin + moves[rows])
        return result


class _Correction:
    """One scope's calibration at work on its rows of a forecast, which it changes in place.

    Rows that are not its own, but another cluster's, count as far from its runs.
    """

    def __init__(
        self, calibration: Calibration, scope: Scope, result: Forecast, rows: Index, is_own: bool
    ) -> None:
        self._local, self._processes = calibration.locals[scope], calibration.processes[scope]
        self._trees, self._result, self._rows = calibration.trees[scope], result, rows
        self._features, self._stack = result.table.features[rows], result.table.stack[rows]
        distinct, stack_of = distinct_rows(self._stack)
        self._distinct_stacks = self._stack[distinct], stack_of
        nearness = calibration.coverage[scope].nearness(self._features)
        self._share = np.clip(_FADES_BY - nearness.distances[:, :1], 0.0, 1.0)
        self._covered = (nearness.level < FAR) & is_own
        if is_own:
            result.level[rows] = np.minimum(result.level[rows], nearness.level)

    def reweigh(self) -> None:
        chances = self._result.chances[self._rows]
        for place, choice in enumerate(OPEN_CHOICES):
            if choice.field in self._local.chances:
                chances[:, place] = (chances[:, place] > 0) * self._local.chances[choice.field]
        self._result.chances[self._rows] = chances

    def scale_time(self, bundle: Bundle) -> None:
        result, rows = self._result, self._rows
        if process := self._processes.get("speed"):
            factors = process.factors(self._features) * self._share
            result.terms[rows] = scaled_terms(result.terms[rows], result.learned[rows], factors)
        if trees := self._trees.get("speed"):
            inputs = speed_rows(result.table.take(rows), bundle.time_constants)
            result.terms[rows] *= np.exp(trees.predict(inputs)[:, None] * self._share)

    def memory_factors(self) -> Array:
        learned = self._result.log_factors[self._rows]
        factors, (stacks, stack_of) = np.zeros_like(learned), self._distinct_stacks
        if process := self._processes.get("memory"):
            factors += memory_factors(learned, process.factors(stacks)[stack_of])
        if trees := self._trees.get("memory"):
            factors += trees.predict(factor_rows(stacks)).reshape(-1, len(FACTORS))[stack_of]
        return factors * self._share

    def narrow_speed(self) -> None:
        result, rows = self._result, self._rows
        if process := self._processes.get("speed"):
            loadings = speed_loadings(result.terms[rows], result.learned[rows])
            result.shifts[rows, :, SECONDS] -= self._absorbed(process, self._features, loadings)
            own = _noise(process, self._features, loadings)
            result.speed_noise[rows] = self._narrowed("speed", own, result.speed_noise[rows])

    def narrow_memory(self, log_factors: Array) -> None:
        result, rows, stack = self._result, self._rows, self._stack
        process = self._processes.get("memory")
        if process is None:
            return
        for kind in range(len(KINDS)):
            loadings = memory_loadings(result.peaks.shares[rows, kind], result.log_factors[rows])
            absorbed = self._absorbed(process, stack, loadings)
            result.shifts[rows, :, kind] -= absorbed
            if kind == ALLOCATED:
                result.shifts[rows, :, MARGIN] -= absorbed
            own, before = _noise(process, stack, loadings), result.memory_noise[rows, kind]
            # One or two jobs cannot say which term is off. For a job made up otherwise, the
            # interval still reaches the figure that it had without them.
            undone = -(loadings[:, : len(FACTORS)] * log_factors).sum(axis=1)
            undone *= _unlike(process, loadings)
            own = np.column_stack(
                [own[:, 0] + np.minimum(undone, 0), own[:, 1] + np.maximum(undone, 0)]
            )
            result.memory_noise[rows, kind] = self._narrowed("memory", own, before)
        own = np.hypot(result.memory_noise[rows, ALLOCATED], _Z90 * _FRAGMENTATION_ERROR)
        result.margin_noise[rows] = self._narrowed("edge", own * [-1, 1], result.margin_noise[rows])
        scale = np.where(self._covered, own.max(axis=1) / _Z90 / _UNSEEN_MARGIN_ERROR, np.inf)
        result.memory_error_scale[rows] = np.minimum(scale, result.memory_error_scale[rows])

    def move_edge(self) -> Array:
        """What the outcomes add to the margin. Successes near the edge also cap the memory."""
        result, rows, process = self._result, self._rows, self._processes.get("edge")
        if process is None:
            return np.zeros(len(rows))
        (stacks, stack_of), share = self._distinct_stacks, self._share[:, 0]
        move = process.factors(stacks)[stack_of, 0] * margin_spread(result)[rows] * share
        left = np.where(self._covered, edge.narrowing(process, stacks)[stack_of], 1.0)
        move = np.where(self._covered, move, np.maximum(move, 0.0))
        result.margin_noise[rows] *= left[:, None]
        result.memory_error_scale[rows] *= left
        if "memory" not in self._processes:
            high = result.memory_noise[rows, ALLOCATED, 1]
            result.memory_noise[rows, ALLOCATED, 1] = np.maximum(
                high * left + move, _LEAST_HIGH * high
            )
        return np.asarray(move)

    def _absorbed(self, process: GaussianProcess, features: Array, loadings: Array) -> Array:
        """Of each open choice's shift: what the process would take back in that case, since the
        runs measured what they did whichever way the choice goes."""
        unmoved = [0.0] * len(process.fit.errors)
        shifts = [process.fit.shifts.get(choice.field, unmoved) for choice in OPEN_CHOICES]
        return process.explained(features, loadings, np.array(shifts).T) * self._share

    def _narrowed(self, quantity: str, own: Array, before: Array) -> Array:
        """Away from the user's runs, an interval never narrows."""
        if quantity in self._local.noise:
            own = np.broadcast_to(self._local.noise[quantity], own.shape)
        wider = np.where(np.abs(own) > np.abs(before), own, before)
        return np.where(self._covered[:, None], own, wider)


def _cluster_name(cluster: str | None) -> str:
    return f"cluster {shown(cluster)}" if cluster else "no cluster"


def _unlike(process: GaussianProcess, loadings: Array) -> Array:
    """From 0 to 1: how far the batch's part of each job's memory is from that of a few runs."""
    state, batch = np.array(process.fit.loadings)[:, :2].T
    seen = np.unique(np.round(batch / (state + batch), 2))
    if len(seen) > _FEW_SIZES:
        return np.zeros(len(loadings))
    own = loadings[:, 1] / (loadings[:, 0] + loadings[:, 1])
    return np.asarray(np.minimum(np.abs(own[:, None] - seen).min(axis=1) / _UNLIKE, 1.0))


def _noise(process: GaussianProcess, features: Array, loadings: Array) -> Array:
    """The 90% interval of the log error of a new run."""
    error = np.sqrt(process.variance(features, loadings) + process.noise(loadings))
    return np.outer(error, [-_Z90, _Z90])
