"""A bundle and the user's calibration, ready to answer jobs."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from perfmodel.predictor import bundle as bundles
from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.calibration_file import active_path, read_calibration
from perfmodel.predictor.calibration.corrections import Calibration
from perfmodel.predictor.forecast import Forecast, forecast, oom_probability
from perfmodel.predictor.questions import answers_with, left_open
from perfmodel.predictor.summary import summarise
from perfmodel.predictor.table import Table, tabulate
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Resolved

# Each setting that is not modelled widens the intervals by this much, in log space.
_WIDENING = 0.1
_MOST_WIDENINGS = 3
_OTHER_FORMULAS = (
    "The bundle in PERFMODEL_BUNDLE was fitted to another release's formulas, so its corrections "
    "are a little off. Make it again with `perfmodel train`."
)


class Predictor:
    """`notices` are warnings about the predictor itself, repeated in every answer."""

    def __init__(
        self, bundle: Bundle, calibration: Calibration | None = None, notices: Sequence[str] = ()
    ) -> None:
        self.bundle, self.calibration, self.notices = bundle, calibration, notices

    def forecast(self, table: Table) -> Forecast:
        """Arrays for searches over many jobs."""
        result = forecast(self.bundle, table)
        return self.calibration.applied(result) if self.calibration else result

    def answers(self, resolved: Sequence[Resolved]) -> list[Answer]:
        """Answers without suggestions."""
        items = [(item, left_open(item.job)) for item in resolved]
        if any(questions for _, questions in items):
            return answers_with(self._answers, items)
        return self._answers(resolved)

    def _answers(self, resolved: Sequence[Resolved]) -> list[Answer]:
        jobs = [item.job for item in resolved]
        result = self.forecast(tabulate(jobs))
        unmodelled = [len(item.unmodelled) for item in resolved]
        if any(unmodelled):
            _widen(result, unmodelled)
        calibration = self.calibration
        names = [calibration.name_for(job) if calibration else None for job in jobs]
        probability = oom_probability(self.bundle, result)
        return summarise(resolved, result, probability, self.bundle.id, names, self.notices)


def default_bundle() -> Bundle:
    """The bundle in PERFMODEL_BUNDLE, or else the shipped one."""
    chosen = os.environ.get("PERFMODEL_BUNDLE")
    folder = Path(chosen).expanduser() if chosen else _shipped_folder()
    return _bundle(folder, _stamp(folder / bundles.MANIFEST))


def default_predictor() -> Predictor:
    """The default bundle with the calibration in force. Files are read again when they change."""
    path = active_path()
    return _predictor(default_bundle(), path, _stamp(path) if path else None)


_shipped_folder = lru_cache(maxsize=1)(bundles.shipped_folder)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


@lru_cache(maxsize=2)
def _bundle(folder: Path, stamp: object) -> Bundle:
    return bundles.load(folder)


@lru_cache(maxsize=2)
def _predictor(bundle: Bundle, path: Path | None, stamp: object) -> Predictor:
    calibration, notices = read_calibration(path, bundle) if path else (None, [])
    outdated = [_OTHER_FORMULAS] * (bundle.formulas != bundles.FORMULAS)
    return Predictor(bundle, calibration, [*outdated, *notices])


def _widen(result: Forecast, counts: Sequence[int]) -> None:
    steps = np.sqrt(np.minimum(counts, _MOST_WIDENINGS))
    extra = _WIDENING * steps[:, None] * np.array([-1.0, 1.0])
    result.memory_interval = result.memory_interval + extra
    result.speed_interval = result.speed_interval + extra
    result.memory_error_scale = result.memory_error_scale * (1 + steps / 2)
