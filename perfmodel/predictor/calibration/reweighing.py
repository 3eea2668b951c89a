"""Which way the open choices go on a user's stack: Bayes' rule over their joint cases.

In a case c, the runs' log errors less that case's shifts, r_c, should look like a draw from the
calibration's Gaussian process. Its scale is unknown too, which makes the likelihood Student's:

    log p(runs | c) = -(nu + n) / 2 log(1 + r_c' K^-1 r_c / nu)

An outcome is censored: it says only on which side of the capacity the job was.
"""

import numpy as np
from msgspec import Struct

from perfmodel.predictor.calibration.gaussian_process import GaussianProcess
from perfmodel.predictor.mixture import MOVES, cases_of, combined
from perfmodel.predictor.open_choices import OPEN_CHOICES
from perfmodel.predictor.trees import Array

_DEGREES = 4.0
_MOST_EVIDENCE = 12  # measurements: those of one stack share what the formulas get wrong
_MOST_CHOICES = 8
_EDGE_WIDTH = 0.035  # the scale of a logistic curve in the margin
_MISLABELLED = 0.02
_LEAST_CHANCE = 0.005


class Evidence(Struct, frozen=True):
    """Measurements of one quantity, under a process that has only its prior's variances."""

    process: GaussianProcess
    errors: Array
    shifts: Array  # [measurement, open choice]


class Outcomes(Struct, frozen=True):
    side: Array  # 1 for an OOM, -1 for a success
    margin: Array
    shifts: Array
    stack: Array
    loadings: Array  # of the memory that the job needs, on the memory process's factors


def reweigh(
    prior: Array, speed: Evidence | None, memory: Evidence | None, outcomes: Outcomes
) -> tuple[list[str], dict[str, float]]:
    """The fields that are flipped in the likeliest case, and the chance that each is not so."""
    measured = [each for each in (speed, memory) if each]
    shifts = np.vstack([outcomes.shifts, *(each.shifts for each in measured)])
    sizes = np.abs(shifts).max(axis=0, initial=0.0)
    places = np.argsort(-sizes, kind="stable")[: min((sizes > MOVES).sum(), _MOST_CHOICES)]
    if not len(places):
        return [], {}
    cases, chances = cases_of(len(places)), prior[places]
    log_weights = cases @ np.log(chances) + (1 - cases) @ np.log1p(-chances)
    margins = outcomes.margin[:, None] + combined(outcomes.shifts[:, places], cases)
    for evidence in measured:
        left = evidence.errors[:, None] - combined(evidence.shifts[:, places], cases)
        count = min(len(left), _MOST_EVIDENCE)
        surprise = evidence.process.surprise(left) * count / len(left)
        log_weights -= (_DEGREES + count) / 2 * np.log1p(surprise / _DEGREES)
        if evidence is memory:
            margins += evidence.process.explained(outcomes.stack, outcomes.loadings, left)
    agreement = (1 + np.tanh(outcomes.side[:, None] * margins / (2 * _EDGE_WIDTH))) / 2
    log_weights += np.log(_MISLABELLED + agreement).sum(axis=0)

    weights = np.exp(log_weights - log_weights.max())
    best = cases[weights.argmax()]
    otherwise = np.maximum(weights @ (cases != best) / weights.sum(), _LEAST_CHANCE)
    fields = [OPEN_CHOICES[place].field for place in places]
    flipped = [field for field, is_flipped in zip(fields, best, strict=True) if is_flipped]
    return flipped, dict(zip(fields, otherwise.tolist(), strict=True))
