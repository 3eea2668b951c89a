"""Propose, run, store, recalibrate, repeat. It cannot tell one launcher from another."""

import math
import statistics
import time
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Literal

from msgspec import Struct

from perfmodel.collect.choose import Chooser, Pick
from perfmodel.collect.claims import Claims
from perfmodel.launch.launcher import Launcher, Refused, Unwritable, last_lines
from perfmodel.spec.errors import BadInput
from perfmodel.spec.run import Run

Ending = Literal["budget", "time", "candidates"]

_LEAST_TIMEOUT_S = 600.0  # a first run may compile kernels or read a model from disk
_TIMEOUT_COSTS = 10.0
# Crashes or refusals in a row that end a collection: before any run has worked, and after.
_PATIENCE = {False: 3, True: 8}
_WAKE_S = 0.1  # polars has waits restart after a signal, so an endless one would never see Ctrl-C


class Broken(BadInput):
    """Run after run crashes or is refused, so more of them would be wasted."""


class Step(Struct, frozen=True):
    number: int  # of the budget, counting runs from before an interruption
    pick: Pick
    run: Run


class Loop:
    """`steps` gives each run once it is stored; `ending` then says what ran out."""

    def __init__(
        self,
        chooser: Chooser,
        launcher: Launcher,
        claims: Claims,
        budget: int,
        seconds: float = math.inf,
    ) -> None:
        self._chooser, self._launcher, self._claims = chooser, launcher, claims
        self._budget, self._deadline = budget, time.monotonic() + seconds
        self._in_flight: dict[Future[Run], tuple[Pick, float]] = {}
        self._passed: set[str] = set()  # tried, refused, or claimed by another collector
        self._paces: list[float] = []  # how long runs took, over how long they should have
        self._faults: list[str] = []
        self._worked = False
        self.spent = len(claims.own())
        self.ending: Ending = "budget"

    def steps(self) -> Generator[Step, None, None]:
        threads = ThreadPoolExecutor(self._launcher.slots)
        try:
            while self._fill(threads):
                if not (done := self._wait()):
                    self.ending = "time"
                    return
                for future in done:
                    if step := self._finish(future):
                        yield step
                if len(self._faults) >= _PATIENCE[self._worked]:
                    break
            if self._faults and (not self._worked or len(self._faults) >= _PATIENCE[True]):
                raise Broken(self._faults[-1])
        finally:
            self._launcher.close()
            threads.shutdown()
            # A run that is cut short is no measurement; one that ended meanwhile is.
            for future, (pick, _) in self._in_flight.items():
                self._claims.settle(pick.key, None if future.exception() else future.result())

    @property
    def _left_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def _wait(self) -> set[Future[Run]]:
        """Wait for a run to end. Empty when the time is up."""
        while True:
            done = wait(self._in_flight, min(self._left_s, _WAKE_S), FIRST_COMPLETED).done
            if done or not self._left_s:
                return done

    def _fill(self, threads: ThreadPoolExecutor) -> bool:
        """Start runs in the free slots. False when none is in flight."""
        while len(self._in_flight) < min(self._launcher.slots, self._budget - self.spent):
            pick = self._next()
            if pick is None:
                break
            timeout_s = max(_LEAST_TIMEOUT_S, _TIMEOUT_COSTS * pick.cost_s)
            future = threads.submit(self._launcher.measure, pick.job, timeout_s)
            self._in_flight[future] = pick, time.monotonic()
        if self.spent >= self._budget:
            self.ending = "budget"
        return bool(self._in_flight)

    def _next(self) -> Pick | None:
        runs = self._claims.runs()
        self._chooser.learn(runs, [pick.key for pick, _ in self._in_flight.values()])
        had = self._chooser.measured(runs)
        while self._left_s:
            # The first run also pays for the worker's start, so it says little of the pace.
            left = self._left_s / statistics.median(self._paces[1:] or [1.0])
            share = left * self._launcher.slots / (self._budget - self.spent)
            longest = left if self._paces[1:] else math.inf
            pick = self._chooser.choose(had | self._passed, longest, share)
            if pick is None:
                slow = math.isfinite(longest) and self._chooser.choose(had | self._passed)
                self.ending = "time" if slow else "candidates"
                return None
            self._passed.add(pick.key)
            if self._claims.claim(pick.key):
                return pick
        self.ending = "time"
        return None

    def _finish(self, future: Future[Run]) -> Step | None:
        pick, started = self._in_flight[future]
        try:
            run = future.result()
        except Unwritable:
            run = None
        except Refused as refusal:
            run = None
            self._faults.append(str(refusal))
        self._claims.settle(pick.key, run)
        del self._in_flight[future]
        if run is None:
            return None
        self.spent += 1
        self._paces.append((time.monotonic() - started) / pick.cost_s)
        if run.measured.outcome != "failed":
            self._faults, self._worked = [], True
        elif run.metadata.get("cause") == "crash":
            self._faults.append("\n".join(["The runs crash. The last one said:", *last_lines(run)]))
        return Step(self.spent, pick, run)


def choose_ahead(
    chooser: Chooser, runs: Sequence[Run], budget: int, seconds: float = math.inf
) -> list[Pick]:
    """Jobs to run elsewhere, each chosen as if those before it had been measured."""
    had = chooser.measured(runs)
    picks: list[Pick] = []
    while len(picks) < budget:
        chooser.learn(runs, [pick.key for pick in picks])
        pick = chooser.choose(had, seconds, seconds / (budget - len(picks)))
        if pick is None:
            break
        picks.append(pick)
        had.add(pick.key)
        seconds -= pick.cost_s
    return picks
