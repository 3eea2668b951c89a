"""A small Gaussian process on log errors, which is what a calibration is made of.

Notation, for n measurements and m hidden log factors:

    x_i    `features`  the job of measurement i
    f(x)   `factors`   the m factors at job x, such as one on each term of the step time
    a_i    `loadings`  the share of measurement i that each factor scales
    y_i    `errors`    log(measured / predicted)
    c, v   `constant`, `varying`: the variances of each factor's two parts

The factors are independent. Each is a constant plus a part that varies smoothly from job to job:

    cov(f_j(x), f_j(x')) = c_j + v_j k(x, x')
    k(x, x') = (1 + r) exp(-r),  r = sqrt(3) |embed(x) - embed(x')| / length     (Matérn 3/2)
    y_i = a_i . f(x_i) + noise_i

The noise has the variance s_i = noisiness spread_i (noise^2 + a_i^2 . erratic^2). A `spread` for
each measurement makes it Student's t. With

    K_il = sum_j a_ij a_lj (c_j + v_j k(x_i, x_l)),   w = (K + diag(s))^-1 y

the posterior at a job x with loadings a, whose covariances with the measurements are k*, is

    mean of f_j(x)        = sum_i w_i a_ij (c_j + v_j k(x, x_i))
    variance of a . f(x)  = a^2 . (c + v) - k*' (K + diag(s))^-1 k*

A prediction is not linear in the factors, so the fit linearises it again in each round.
"""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
from msgspec import Struct

from perfmodel.predictor.features import CHOICES, FEATURES
from perfmodel.predictor.table import Index, distinct_rows
from perfmodel.predictor.trees import Array

_LENGTH = 6.0  # in doublings of a size
_CHOICE_DISTANCE = 1.5  # another value of a choice counts as about two doublings
_SWITCH_DISTANCE = 2.0
_MINOR = {"log2_lora_rank": 0.3, "log2_bucket_mb": 0.3}  # 0 stands for "none" in these
# Degrees of freedom of a run's noise. Accidents make a run slower or larger, seldom the opposite.
_TAIL_ABOVE, _TAIL_BELOW = 1.5, 3.0
_PRIOR_RUNS = 2.0  # a prior variance weighs as much as this many runs
_NEAR_POWER = 16  # of the kernel, which then halves within about one doubling
_ROUNDS = 8
_STEP = 0.6  # of each update, since the scales and the factors all move at once

# Given each run's hidden factors: its loadings, and its log error as a linear model would see it.
Linearise = Callable[[Array], tuple[Array, Array]]


class Prior(Struct, frozen=True):
    """Standard deviations: of each hidden factor's parts, and of a measurement itself."""

    constant: Array
    varying: Array
    erratic: Array  # from one run to the next
    noise: float
    largest: float = 3.0  # that a factor may be

    def bounded(self, factors: Array) -> Array:
        return np.clip(factors, -self.largest, self.largest)

    def noise_of(self, loadings: Array) -> Array:
        return self.noise**2 + loadings**2 @ self.erratic**2


class Fit(Struct, frozen=True):
    """What is stored of a process: four rows a measurement, then the factors' variances."""

    features: list[list[float]]
    loadings: list[list[float]]
    errors: list[float]
    spreads: list[float]  # how much noisier than usual each one is taken to be
    constant: list[float]
    varying: list[float]
    noisiness: float  # against the prior's
    shifts: dict[str, list[float]] = {}  # of each measurement, by the open choice that moves it


class GaussianProcess:
    def __init__(self, prior: Prior, fit: Fit) -> None:
        self.prior, self.fit = prior, fit
        self._constant, self._varying = np.array(fit.constant), np.array(fit.varying)
        self._points = embed(np.array(fit.features))
        self._loadings = np.array(fit.loadings)
        self._jobs = len(distinct_rows(self._points)[0])

    def factors(self, features: Array) -> Array:
        """The most likely log factors at each job."""
        weighted_loadings = self._loadings * (self._inverse @ np.array(self.fit.errors))[:, None]
        kernel = matern_kernel(embed(features), self._points)
        mean = weighted_loadings.sum(axis=0) * self._constant
        mean = mean + kernel @ weighted_loadings * self._varying
        # One job may be a freak, so what n jobs show carries to others by n^2 / (n^2 + 1).
        unshared = 1 / (self._jobs**2 + 1)
        apart = 1 - kernel.max(axis=1, keepdims=True) ** _NEAR_POWER
        return self.prior.bounded(mean * (1 - unshared * apart))

    def noise(self, loadings: Array) -> Array:
        """The variance of measuring each job once."""
        return self.prior.noise_of(loadings) * self.fit.noisiness * np.mean(self.fit.spreads)

    def variance(self, features: Array, loadings: Array) -> Array:
        """Of each job's log error, without the noise of measuring it."""
        cross = self._prior_covariance(embed(features), loadings, self._points, self._loadings)
        own = loadings**2 @ (self._constant + self._varying)
        return np.asarray(np.maximum(own - ((cross @ self._inverse) * cross).sum(axis=1), 0.0))

    def explained(self, features: Array, loadings: Array, errors: Array) -> Array:
        """Each job's log error, had the measurements given another column of `errors`."""
        cross = self._prior_covariance(embed(features), loadings, self._points, self._loadings)
        return np.asarray(cross @ (self._inverse @ errors))

    def surprise(self, errors: Array) -> Array:
        """y' (K + diag(s))^-1 y, for each column y of `errors`."""
        return np.asarray((errors * (self._inverse @ errors)).sum(axis=0))

    def covariance(self, features: Array, loadings: Array) -> Callable[[Index], Array]:
        """Between the log errors of these jobs and some rows of them, given what was measured."""
        points = embed(features)
        cross = self._prior_covariance(points, loadings, self._points, self._loadings)

        def with_rows(rows: Index) -> Array:
            before = self._prior_covariance(points, loadings, points[rows], loadings[rows])
            return np.asarray(before - cross @ (self._inverse @ cross[rows].T))

        return with_rows

    @cached_property
    def _inverse(self) -> Array:
        own = self._prior_covariance(self._points, self._loadings, self._points, self._loadings)
        noises = self.prior.noise_of(self._loadings) * self.fit.noisiness * self.fit.spreads
        return np.asarray(np.linalg.inv(own + np.diag(noises)))

    def _prior_covariance(self, a: Array, a_loadings: Array, b: Array, b_loadings: Array) -> Array:
        varying = a_loadings @ (b_loadings * self._varying).T
        return np.asarray(
            a_loadings @ (b_loadings * self._constant).T + matern_kernel(a, b) * varying
        )


def fit_gaussian_process(prior: Prior, features: Array, linearise: Linearise) -> GaussianProcess:
    """Gauss-Newton on the factors, while MacKay's updates fit the variances.

    Each variance has a heavy-tailed prior, so one term of the model may prove far off, and one run
    spoilt, without dragging the others.
    """
    points = embed(features)
    kernel = matern_kernel(points, points)
    factors = np.zeros((len(points), len(prior.constant)))
    scales, spreads = np.ones(len(prior.constant)), np.ones(len(points))
    roughness = noisiness = np.ones(())
    for done in range(_ROUNDS):
        loadings, errors = linearise(factors)
        constant, varying = prior.constant**2 * scales, prior.varying**2 * scales * roughness
        noises = prior.noise_of(loadings) * noisiness * spreads
        signal = loadings * constant @ loadings.T + kernel * (loadings * varying @ loadings.T)
        inverse = np.linalg.inv(signal + np.diag(noises))
        weights = inverse @ errors
        weighted_loadings = loadings * weights[:, None]
        whole, local = weighted_loadings.sum(axis=0), kernel @ weighted_loadings
        factors += (prior.bounded(whole * constant + local * varying) - factors) * (
            _STEP if done else 1
        )
        # For each part of the variance: the errors' pull on it, and what it would be by chance.
        seen = constant * whole**2, varying * (local * weighted_loadings).sum(axis=0)
        expected = (
            constant * (inverse @ loadings * loadings).sum(axis=0),
            varying * ((kernel * inverse) @ loadings * loadings).sum(axis=0),
        )
        scales = _updated(scales, seen[0] + seen[1], expected[0] + expected[1])
        roughness = _updated(roughness, seen[1].sum(), expected[1].sum())
        noise_seen, noise_expected = noises * weights**2, noises * np.diag(inverse)
        noisiness = _updated(noisiness, noise_seen.sum(), noise_expected.sum())
        tails = np.where(weights > 0, _TAIL_ABOVE, _TAIL_BELOW)
        spreads = (tails + spreads * noise_seen) / (tails + noise_expected)
    loadings, errors = linearise(factors)
    fit = Fit(
        features.tolist(),
        loadings.tolist(),
        errors.tolist(),
        spreads.tolist(),
        (prior.constant**2 * scales).tolist(),
        (prior.varying**2 * scales * roughness).tolist(),
        float(noisiness),
    )
    return GaussianProcess(prior, fit)


def prior_process(prior: Prior, features: Array, loadings: Array) -> GaussianProcess:
    """At these measurements, with nothing learnt from their values."""
    constant, varying = (prior.constant**2).tolist(), (prior.varying**2).tolist()
    errors, spreads = [0.0] * len(features), [1.0] * len(features)
    fit = Fit(features.tolist(), loadings.tolist(), errors, spreads, constant, varying, 1.0)
    return GaussianProcess(prior, fit)


def unfitted_process(prior: Prior, width: int) -> GaussianProcess:
    """Before any measurement: it has one that sees no factor."""
    return prior_process(prior, np.zeros((1, width)), np.zeros((1, len(prior.constant))))


def embed(features: Array) -> Array:
    """Points whose distances mean something: a choice becomes a column for each of its values."""
    sizes, units, choices, codes = _columns(features.shape[1])
    chosen = _CHOICE_DISTANCE * (features[:, choices] == codes)
    return np.hstack([features[:, sizes] * units, chosen])


def matern_kernel(a: Array, b: Array, length: float = _LENGTH) -> Array:
    """Matérn's kernel of order 3/2, between two sets of points. In place, since it can be large."""
    a, b = (points * (np.sqrt(3.0) / length) for points in (a, b))
    distances: Array = a @ (-2 * b.T)
    distances += (a * a).sum(axis=1)[:, None]
    distances += (b * b).sum(axis=1)
    np.sqrt(np.maximum(distances, 0.0, out=distances), out=distances)
    fall = np.exp(distances)
    distances += 1
    distances /= fall
    return distances


@cache
def _columns(width: int) -> tuple[Index, Array, Index, Index]:
    """The features that are sizes, with their units; then each choice with each of its codes."""
    names = FEATURES[:width]
    sizes = [index for index, name in enumerate(names) if name not in CHOICES]
    pairs = [
        (i, code) for i, name in enumerate(names) for code in range(len(CHOICES.get(name, ())))
    ]
    choices, codes = np.array(pairs).T
    return np.array(sizes), np.array([_unit(names[index]) for index in sizes]), choices, codes


def _unit(name: str) -> float:
    return _MINOR.get(name, 1.0) if name.startswith("log2_") else _SWITCH_DISTANCE


def _updated(scale: Array, seen: Array, expected: Array) -> Array:
    return np.asarray(scale * ((_PRIOR_RUNS / scale + seen) / (_PRIOR_RUNS + expected)) ** _STEP)
