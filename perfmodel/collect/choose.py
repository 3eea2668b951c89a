"""Picks the next job to run from a pool."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.collect.acquire import GOALS, Targets
from perfmodel.collect.claims import keys_of
from perfmodel.collect.pool import Pool
from perfmodel.collect.posterior import Posterior, posterior_of, scopes_of
from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.corrections import Scope, scope_of
from perfmodel.predictor.forecast import Forecasts
from perfmodel.predictor.peaks import KINDS
from perfmodel.predictor.trees import Array
from perfmodel.spec.job import Job, tokens_per_step
from perfmodel.spec.run import Run

_TARGETS = 128
_SURE_OOM = 0.02  # the chance of ending well below which a job's error matters to nobody
_START_S, _STEPS = 1.0, 6  # of a run: two to warm up, and a few that are timed
_COSTLY = 8.0  # a run that takes this many times the median must teach twice as much


class Pick(Struct, frozen=True, kw_only=True):
    """A job to run, and what is predicted of it beforehand."""

    key: str
    job: Job
    step_s: float
    bytes: dict[str, float]  # by kind of memory
    oom_probability: float
    cost_s: float


class Chooser:
    """`seed` draws the jobs on which a run's worth is judged, and settles near-ties."""

    def __init__(self, bundle: Bundle, pool: Pool, goal: str, seed: int = 0) -> None:
        self._pool, self._goal = pool, GOALS[goal]
        self._rows = scopes_of(pool.table)
        self._forecasts = {
            scope: Forecasts(bundle, pool.table.take(rows)) for scope, rows in self._rows.items()
        }
        self._places = {
            pool.keys[row]: (scope, place)
            for scope, rows in self._rows.items()
            for place, row in enumerate(rows)
        }
        self._tokens = np.array([tokens_per_step(job) for job in pool.table.jobs])
        draw = np.random.default_rng(seed)
        self._sampling_keys = draw.random(len(pool.keys)) / pool.weight
        self._jitter = draw.lognormal(0.0, self._goal.jitter, len(pool.keys))
        self._posteriors: dict[Scope, Posterior] = {}
        self._basis: dict[Scope, tuple[list[Run], list[str]]] = {}
        self.learn([])

    def learn(self, runs: Sequence[Run], in_flight: Sequence[str] = ()) -> None:
        """Recalibrate on all the runs there are. `in_flight` are keys whose runs are to come."""
        for scope, forecasts in self._forecasts.items():
            own = [run for run in runs if scope_of(run.job) == scope]
            coming = [key for key in in_flight if self._places[key][0] == scope]
            known, expected = self._basis.get(scope, (None, []))
            if own != known or coming[: len(expected)] != expected:
                self._posteriors[scope], expected = posterior_of(forecasts, own), []
            for key in coming[len(expected) :]:
                self._posteriors[scope].expect(self._places[key][1])
            self._basis[scope] = own, coming

    def measured(self, runs: Sequence[Run]) -> set[str]:
        """The keys of the jobs that these runs have settled.

        Where no sample reached a job's length, any other that they fit in gives the same run.
        """
        jobs = dict(zip(self._pool.keys, self._pool.table.jobs, strict=True))
        keys = set().union(*map(keys_of, runs))
        for run in runs:
            longest = run.measured.max_seq_len or run.job.training.seq_len
            for asked in (jobs[key] for key in keys_of(run) & jobs.keys()):
                if longest < asked.training.seq_len:
                    keys |= {
                        key
                        for key, job in jobs.items()
                        if job.training.seq_len >= longest and _alike_but_for_length(job, asked)
                    }
        return keys

    def choose(
        self, excluded: Collection[str], longest_s: float = math.inf, share_s: float = math.inf
    ) -> Pick | None:
        """The best run that should take at most `longest_s`, when each has about `share_s`."""
        chance = self._gathered({scope: each.chance for scope, each in self._posteriors.items()})
        steps = {scope: each.forecast.seconds for scope, each in self._posteriors.items()}
        cost = _START_S + _STEPS * self._gathered(steps)
        open_ = self._pool.offered & (chance >= self._goal.least_chance) & (cost <= longest_s)
        open_ &= np.array([key not in excluded for key in self._pool.keys])
        if not open_.any():
            return None
        targets = self._targets(chance)
        worth = self._gathered(
            {
                scope: self._goal.worth(each, targets[scope])
                for scope, each in self._posteriors.items()
            }
        )
        allowance = min(_COSTLY * float(np.median(cost[open_])), share_s)
        worth *= self._jitter / (1 + self._goal.cost_weight * cost / allowance)
        row = int(np.where(open_, worth, -1.0).argmax())
        return self._pick(row, float(cost[row]))

    def _targets(self, chance: Array) -> dict[Scope, Targets]:
        sampling_keys = np.where(
            chance >= min(_SURE_OOM, chance.max()), self._sampling_keys, np.inf
        )
        drawn = np.argsort(sampling_keys)[: min(_TARGETS, np.isfinite(sampling_keys).sum())]
        # A job of weight 1 that is drawn stands for those that were not.
        weights = np.zeros(len(sampling_keys))
        weights[drawn] = np.maximum(
            self._pool.weight[drawn], np.isfinite(sampling_keys).sum() / len(drawn)
        )
        weights /= weights.sum()
        by_scope = {}
        for scope, rows in self._rows.items():
            targets = np.flatnonzero(weights[rows])
            is_own = self._pool.weight[rows][targets] > 1
            by_scope[scope] = Targets(targets, weights[rows][targets], is_own, self._tokens[rows])
        return by_scope

    def _gathered(self, by_scope: dict[Scope, Array]) -> Array:
        whole = np.zeros(len(self._pool.keys))
        for scope, values in by_scope.items():
            whole[self._rows[scope]] = values
        return whole

    def _pick(self, row: int, cost_s: float) -> Pick:
        key = self._pool.keys[row]
        scope, place = self._places[key]
        posterior = self._posteriors[scope]
        return Pick(
            key=key,
            job=self._pool.table.jobs[row],
            step_s=float(posterior.forecast.seconds[place]),
            bytes=dict(zip(KINDS, posterior.forecast.peaks.bytes[place].tolist(), strict=True)),
            oom_probability=float(posterior.oom_probability[place]),
            cost_s=cost_s,
        )


def _alike_but_for_length(job: Job, other: Job) -> bool:
    return replace(job, training=replace(job.training, seq_len=other.training.seq_len)) == other
