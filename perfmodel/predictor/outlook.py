"""From a forecast to what an answer says: the intervals, the risk of OOM and the verdict."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perfmodel.predictor.bundle import Bundle, Edge
from perfmodel.predictor.forecast import MARGIN, SECONDS, Forecast
from perfmodel.predictor.mixture import Mixture, noise_below
from perfmodel.predictor.open_choices import OPEN_CHOICES
from perfmodel.predictor.peaks import ALLOCATED, KINDS
from perfmodel.predictor.table import Index
from perfmodel.predictor.trees import Array
from perfmodel.spec.answer import Verdict

VERDICTS: tuple[Verdict, ...] = ("fits", "tight", "oom")
FITS, TIGHT, OOM = range(3)

# `fits` and `oom` are said only beyond these probabilities of running out of memory.
FITS_BELOW, OOM_ABOVE = 0.05, 0.9
PLAUSIBLE = 0.03  # the least chance of a case that a verdict must hold in
DECIDES = 0.02  # the least shift of the margin that is worth a question
_CERTAIN = 12.0  # a logit
_LEAST_RISK = 0.001  # a few hundred OOMs cannot tell smaller ones apart


class Outlook(Struct, frozen=True, kw_only=True):
    """A row a job. An interval is the logs of its low and high ends over the value."""

    memory_interval: Array  # [job, kind, end]
    speed_interval: Array  # of the step time
    probability: Array  # of running out of memory
    verdict: Index  # a place in `VERDICTS`


def outlook(bundle: Bundle, result: Forecast) -> Outlook:
    """`fits` and `oom` must also hold in the case that tells most against them."""
    kinds = range(len(KINDS))
    memory = np.stack([result.mixture(k).interval(result.memory_noise[:, k]) for k in kinds], 1)
    probability = oom_probability(bundle, result)
    verdict = _verdict(result, probability, memory[:, ALLOCATED, 1])

    against = np.select([verdict == FITS, verdict == OOM], [1.0, -1.0])[:, None]
    harms = against * result.shifts[:, :, MARGIN] * (result.chances >= PLAUSIBLE)
    harms = harms[:, : len(OPEN_CHOICES)]
    if len(rows := np.flatnonzero(harms.max(axis=1) >= DECIDES)):
        worst = replace(result, chances=result.chances.copy())
        worst.chances[rows, harms[rows].argmax(axis=1)] = 1.0
        high = worst.mixture(ALLOCATED).interval(result.memory_noise[:, ALLOCATED])[:, 1]
        verdict[_verdict(worst, oom_probability(bundle, worst), high) != verdict] = TIGHT
    return Outlook(
        memory_interval=memory,
        speed_interval=result.mixture(SECONDS).interval(result.speed_noise),
        probability=probability,
        verdict=verdict,
    )


def _verdict(result: Forecast, probability: Array, high: Array) -> Index:
    margins = result.margin[:, None] + result.shifts[:, :, MARGIN] * (result.chances >= PLAUSIBLE)
    allocated, reserved, device = result.peaks.bytes.T
    within = allocated * np.exp(high) <= result.table.memory.capacity - (device - reserved)
    verdict = np.full(len(probability), TIGHT, dtype=np.intp)
    verdict[(probability <= FITS_BELOW) & within & (margins < 0).all(axis=1)] = FITS
    verdict[(probability >= OOM_ABOVE) & (margins > 0).all(axis=1)] = OOM
    return verdict


def scaled_margins(result: Forecast) -> Mixture:
    """The margin in each case, over the size of its likely error: what the OOM model reads."""
    cases = result.mixture(MARGIN)
    margins = result.margin[:, None] + cases.shifts
    return Mixture(margins / result.memory_error_scale[:, None], cases.weights)


def edge_logit(edge: Edge, margin: Array) -> Array:
    return np.clip((margin - edge.middle) / edge.scale, -_CERTAIN, _CERTAIN)


def oom_probability(bundle: Bundle, result: Forecast) -> Array:
    """Over the cases, the mean of two opinions: the OOM model's, and that of memory's noise.

    Few sources report their OOMs, and those agree with each other more than a new one will. Many
    more report memory, and the noise holds their errors.
    """
    cases = scaled_margins(result)
    scaled, possible = cases.shifts, cases.weights > 0
    logit = edge_logit(bundle.fitted.edge, scaled)
    logit[possible] += bundle.oom.predict(scaled[possible][:, None])
    margins = scaled * result.memory_error_scale[:, None]
    by_noise = 1 - noise_below(-margins, result.margin_noise)
    probability = (cases.weights * (1 / (1 + np.exp(-logit)) + by_noise) / 2).sum(axis=1)
    return np.asarray(np.clip(probability, _LEAST_RISK, 1 - _LEAST_RISK))
