"""What the accuracy benchmarks share: the public runs, and bundles that never saw a source."""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

import perfmodel
from perfmodel.predictor import bundle as bundles
from perfmodel.predictor.predictor import Predictor
from perfmodel.predictor.run_table import RunTable, tabulate_runs
from perfmodel.runs.sources import how_to_get
from perfmodel.spec.home import home
from perfmodel.training.dataset import data_hash, lineage_of, missing_sources, public_runs
from perfmodel.training.fit import fit
from perfmodel.training.settings import Settings


@cache
def public_run_table() -> RunTable:
    if missing := missing_sources():
        sys.exit(f"This needs sources that are not here. {how_to_get(missing)}")
    return tabulate_runs([run for run in public_runs() if run.job.hardware.gpu != "cpu"])


def predictor_without(*sources: str) -> Predictor:
    """Fitted on every other lineage. Kept in PERFMODEL_HOME until the code or the data change."""
    left_out, everything = sorted(set(map(lineage_of, sources))), public_run_table()
    folder = home() / "unseen" / _version() / "+".join(left_out)
    if not (folder / bundles.MANIFEST).exists():
        print(f"fitting without {' and '.join(left_out)}", file=sys.stderr)
        lineages = {name: lineage_of(name) for name in {run.source for run in everything.runs}}
        others = np.array([lineages[run.source] not in left_out for run in everything.runs])
        bundles.save(fit(everything.take(others), Settings()), folder)
    return Predictor(bundles.load(folder))


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for cells in (heads, ["---", *["---:"] * (len(heads) - 1)], *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print()


@cache
def _version() -> str:
    digest = hashlib.sha256(data_hash(public_run_table().runs).encode())
    for part in ("spec", "physics", "predictor", "training"):
        for path in sorted((Path(perfmodel.__file__).parent / part).rglob("*")):
            if path.is_file() and path.suffix != ".pyc":
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
