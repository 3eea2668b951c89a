"""The speed prior. `work_of` counts what a job does, and `step_terms` turns that into seconds."""

from perfmodel.physics.speed.rates import Rates
from perfmodel.physics.speed.step_time import (
    DEFAULT_CONSTANTS,
    PRIORS,
    TIME_TERMS,
    TRAINING_TERMS,
    Array,
    Prior,
    step_terms,
)
from perfmodel.physics.speed.work import WORK, model_flops, peak_flops, rates_on, work_of

__all__ = [
    "DEFAULT_CONSTANTS",
    "PRIORS",
    "TIME_TERMS",
    "TRAINING_TERMS",
    "WORK",
    "Array",
    "Prior",
    "Rates",
    "model_flops",
    "peak_flops",
    "rates_on",
    "step_terms",
    "work_of",
]
