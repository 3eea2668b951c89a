"""Settings that are not modelled, as two more open choices: one that adds memory, one that saves.

Each rules out the verdict that it could overturn, and no other. The sizes are beliefs.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from perfmodel.predictor.forecast import SECONDS, Forecast
from perfmodel.spec.draft import Effect, Resolved

# The factors on memory that each effect makes plausible: at the most, and at the least.
_FACTORS: dict[Effect | None, tuple[float, float]] = {
    "more": (1.5, 1.0),
    "less": (1.0, 0.6),
    "none": (1.0, 1.0),
    None: (1.15, 0.87),
}
_CHANCE = 0.2
_SPEED_WIDENING = 0.1  # in log space, times the root of the number of settings
_MOST_WIDENINGS = 3


def with_unmodelled(result: Forecast, resolved: Sequence[Resolved]) -> Forecast:
    counts = [len(item.unmodelled) for item in resolved]
    if not any(counts):
        return result
    shifts = np.zeros((len(resolved), 2, SECONDS + 1))
    for row, item in enumerate(resolved):
        effects = dict(item.effects)
        if factors := [_FACTORS[effects.get(text)] for text in item.unmodelled]:
            most, least = zip(*factors, strict=True)
            shifts[row, :, :SECONDS] = np.log([[max(most)], [min(least)]])
    wider = _SPEED_WIDENING * np.sqrt(np.minimum(counts, _MOST_WIDENINGS))
    return replace(
        result,
        shifts=np.concatenate([result.shifts, shifts], axis=1),
        chances=np.hstack([result.chances, np.full((len(resolved), 2), _CHANCE)]),
        speed_noise=result.speed_noise + wider[:, None] * np.array([-1.0, 1.0]),
    )
