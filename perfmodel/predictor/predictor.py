"""A bundle and the user's calibration, ready to answer jobs."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from perfmodel.predictor import bundle as bundles
from perfmodel.predictor.advice import with_dependencies
from perfmodel.predictor.bundle import Bundle
from perfmodel.predictor.calibration.calibration_file import active_path, read_calibration
from perfmodel.predictor.calibration.corrections import Calibration
from perfmodel.predictor.forecast import Forecast, Forecasts, forecast
from perfmodel.predictor.summary import summarise
from perfmodel.predictor.table import Table, tabulate
from perfmodel.predictor.unmodelled import with_unmodelled
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Resolved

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
        if self.calibration:
            return self.calibration.applied(Forecasts(self.bundle, table))
        return forecast(self.bundle, table)

    def answers(self, resolved: Sequence[Resolved]) -> list[Answer]:
        """Answers without suggestions."""
        answers, result = self._answers(resolved)
        return with_dependencies(answers, resolved, result, lambda cases: self._answers(cases)[0])

    def _answers(self, resolved: Sequence[Resolved]) -> tuple[list[Answer], Forecast]:
        jobs, calibration = [item.job for item in resolved], self.calibration
        result = with_unmodelled(self.forecast(tabulate(jobs)), resolved)
        names = [calibration.name_for(job) if calibration else None for job in jobs]
        if calibration:
            resolved = [_warned(item, calibration.warning_for(item.job)) for item in resolved]
        return summarise(resolved, result, self.bundle, names, self.notices), result


def _warned(item: Resolved, warning: str | None) -> Resolved:
    return replace(item, warnings=(warning, *item.warnings)) if warning else item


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
