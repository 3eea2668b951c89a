"""Times steps until their time is steady."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from perfmodel_collectors.report import Report

# The first step makes the optimizer's state, so the second is the first to hold all of memory.
WARMUP_STEPS = 2
FEWEST_STEPS = 3
STEADY_SPREAD = 0.03  # between the medians of the earlier and the later half of the steps
SHORTEST_S = 0.3  # quick steps are timed for this long, to see past a hiccup of the host
LONGEST_S = 2.0  # after which more steps are not worth their cost
SAFE_SHARE = 0.8  # of the time-out, which also has to cover the start


class Meter(Protocol):
    """A kind of device: how to wait for it, cap its memory and read its peaks."""

    def open(self) -> torch.device: ...
    def watching(self) -> AbstractContextManager[None]: ...
    def synchronize(self) -> None: ...
    def begin_steps(self) -> None: ...
    def after_step(self, warm: bool) -> None: ...
    def peaks(self) -> dict[str, int]: ...
    def is_oom(self, error: BaseException) -> bool: ...
    def describe(self, report: Report) -> None: ...
    def is_clean(self) -> bool: ...


@dataclass(frozen=True)
class Timing:
    step_times_s: list[float]
    losses: list[float]  # of every step, warm-up included
    steady: bool


def measure(
    step: Callable[[], float],
    meter: Meter,
    slowest: Callable[[float], float],
    stepped: Callable[[float], None],
    timeout_s: float,
    most_steps: int,
    evaluate: Callable[[], None] = lambda: None,
) -> Timing:
    """`slowest` gives every rank the same times, so that all stop at the same step.

    `evaluate` runs once, after the warm-up: it counts for memory, and not for time.
    """
    times: list[float] = []
    losses: list[float] = []
    gc.collect()
    meter.begin_steps()
    while True:
        meter.synchronize()
        slowest(0.0)  # the ranks start together
        start = time.perf_counter()
        losses.append(step())
        meter.synchronize()
        times.append(slowest(time.perf_counter() - start))
        if not math.isfinite(losses[-1]):
            raise FloatingPointError(f"the loss is {losses[-1]} at step {len(losses)}")
        if len(times) == WARMUP_STEPS:
            evaluate()
        meter.after_step(warm=len(times) >= WARMUP_STEPS)
        stepped(times[-1])
        timed = times[WARMUP_STEPS:]
        out_of_time = sum(times) + times[-1] > SAFE_SHARE * timeout_s
        if timed and (out_of_time or len(timed) >= most_steps or is_enough(timed)):
            return Timing(timed, losses, is_steady(timed))


def is_enough(times: list[float]) -> bool:
    if len(times) < FEWEST_STEPS:
        return False
    spent = sum(times)
    return spent > LONGEST_S or (spent > SHORTEST_S and is_steady(times))


def is_steady(times: list[float]) -> bool:
    if len(times) < FEWEST_STEPS:
        return False
    half = len(times) // 2
    drift = statistics.median(times[:half]) - statistics.median(times[half:])
    return abs(drift) <= STEADY_SPREAD * statistics.median(times)
