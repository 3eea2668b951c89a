"""`runs report` on made-up histories: what it finds in 500 runs, and its time on 10,000.

python -m benchmarks.report [--seeds N]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from perfmodel.predictor.history.report import report_of
from perfmodel.predictor.predictor import default_bundle
from perfmodel.runs import store
from perfmodel.training.audit import audit
from tests.histories import date_at, history

MIXES = {
    "200 jobs, noise 5%": {},
    "500 jobs, noise 15%, shift halfway": {"jobs": 500, "noise": 0.15, "shift_from": 0.5},
    "12 jobs, each 15% off": {"jobs": 12, "quirks": 0.15},
    "4 GPUs on 3 clusters, noise 10%": {"gpus": 4, "clusters": 3, "noise": 0.1},
    "one cluster of 3 shifts": {"clusters": 3, "shifted_cluster": "c1", "shift_from": 0.7},
    "50 jobs, one after another": {"jobs": 50, "in_turn": True, "shift_from": 0.6},
    "the same with no shift": {"jobs": 50, "in_turn": True, "shift": 1.0},
}
NEAR = date_at(25) - date_at(0)


def findings(seeds: int) -> None:
    print("| history | slow runs found | most false flags | shift found | false shifts |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, mix in MIXES.items():
        found, false_flags, shifts, false_shifts = 0, 0, 0, 0
        start, has_shift = date_at(500 * mix.get("shift_from", 0.88)), "shift" not in mix
        for seed in range(seeds):
            runs, slow = history(seed=seed, **mix)
            report = report_of(default_bundle(), audit(runs))
            flagged = {row.id for row in report.runs if row.flags}
            found += len(flagged & slow)
            false_flags = max(false_flags, len(flagged - slow))
            is_found = has_shift and any(abs(s.since - start) < NEAR for s in report.shifts)
            shifts += is_found
            false_shifts += len(report.shifts) - is_found
        cells = f"{found} of {10 * seeds}", false_flags, f"{shifts} of {seeds * has_shift}"
        print(f"| {name} | {' | '.join(map(str, cells))} | {false_shifts} |", flush=True)


def timing(folder: Path) -> None:
    runs, slow = history(10_000, jobs=10_000, gpus=4, clusters=3, slow=200, memory=True)
    store.add(runs, folder)
    command = [sys.executable, "-m", "perfmodel", "runs", "report", "--top", "1"]
    command += ["--html", str(folder / "report.html")]
    subprocess.run(command, env=os.environ | {"PERFMODEL_HOME": str(folder)}, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"\n10,000 jobs, {len(slow)} slow: {used.ru_utime + used.ru_stime:.0f} CPU seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    findings(parser.parse_args().seeds)
    with tempfile.TemporaryDirectory() as scratch:
        timing(Path(scratch))
