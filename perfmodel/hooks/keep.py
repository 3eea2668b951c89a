"""Where a recorded run goes, and what is said of it."""

import os
from pathlib import Path

import msgspec

from perfmodel.hooks.guard import harmless, say
from perfmodel.hooks.report import comparison
from perfmodel.predictor.predictor import default_predictor
from perfmodel.runs.exchange import run_to_dict
from perfmodel.spec import words
from perfmodel.spec.draft import Resolved
from perfmodel.spec.home import home
from perfmodel.spec.run import Run

RECORD_TO = "PERFMODEL_RECORD_TO"  # a file of lines, for `run` and `collect` to take the run from


class Keeper:
    """Made before training: the script may change its folder, and a relative path would follow."""

    def __init__(self) -> None:
        self.home = home().absolute()
        lines = os.environ.get(RECORD_TO)
        self._lines = Path(lines).absolute() if lines else None

    def keep(self, run: Run) -> Run:
        if self._lines:
            with self._lines.open("ab") as stream:
                stream.write(msgspec.json.encode(run_to_dict(run)) + b"\n")
            return run
        from perfmodel.runs import store

        store.add([run], self.home)
        seconds = run.measured.step_time_s
        what = words.step_time(seconds) if seconds else words.outcome(run.measured.outcome)
        reasons = "".join(f" Set aside: {why}." for why in dict.fromkeys(run.set_aside.values()))
        use = reasons or " `perfmodel calibrate` learns from it."
        lines = [f"perfmodel: stored this run ({words.hardware(run.job)}, {what}).{use}"]
        with harmless("the run was stored, but not predicted"):
            lines += comparison(run, default_predictor().answers([Resolved(run.job)])[0])
        say("\n  ".join(map(words.printable, lines)))
        return run
