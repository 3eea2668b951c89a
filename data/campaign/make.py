"""Writes the campaign for 25 minutes on one H100 or H200, and scores the runs that come back.

python data/campaign/make.py                      # orders.jsonl, with today's predictions
python data/campaign/make.py --gpu cpu --out F    # each kind of job in miniature, to rehearse
python data/campaign/make.py --score runs.jsonl   # the error of the predictions made beforehand
"""

import argparse
import itertools
import statistics
from pathlib import Path
from typing import Any

from parts import PARTS
from rehearsal import rehearsal

import perfmodel
from perfmodel.launch.orders import write_orders
from perfmodel.runs.files import read_runs
from perfmodel.spec.answer import Answer
from perfmodel.spec.job import Job
from perfmodel.spec.revision import revise
from perfmodel.spec.run import Run

HERE = Path(__file__).parent
GPUS = ("H100", "H200")
MEMORY = ("allocated_gib", "reserved_gib", "device_gib")


def unmeasured(gpu: str) -> list[tuple[str, Job]]:
    """Each job with its part. The smoke tests the machine, and is always run."""
    runs = [run for path in (HERE.parent / "measured").glob("*.jsonl") for run in read_runs(path)]
    measured = {_anywhere(run.job) for run in runs if run.measured.outcome != "failed"}
    jobs = [(part.__name__, job) for part in PARTS for job in part(gpu)]
    return [(part, job) for part, job in jobs if part == "smoke" or _anywhere(job) not in measured]


def _anywhere(job: Job) -> object:
    return job.model, job.framework, job.training, job.parallel, job.hardware.memory_gib


def write_campaign(gpu: str, out: Path) -> None:
    jobs = unmeasured(GPUS[0] if gpu == "cpu" else gpu)
    if gpu == "cpu":
        jobs = rehearsal(
            [(part, job, perfmodel.predict(job).oom_probability > 0.5) for part, job in jobs]
        )
    notes = [
        {"part": part, "predicted": _predictions(job, GPUS if gpu in GPUS else (gpu,))}
        for part, job in jobs
    ]
    write_orders((job for _, job in jobs), out, notes)
    print(f"{out}: {len(jobs)} jobs")


def _predictions(job: Job, gpus: tuple[str, ...]) -> list[dict[str, Any]]:
    """One for each card that the orders may meet."""
    answers: list[Answer] = perfmodel.predict_many(revise(job, {"hardware.gpu": g}) for g in gpus)
    return [
        {
            "bundle": answer.bundle,
            "gpu": answer.job.hardware.gpu,
            "verdict": answer.verdict,
            "step_time_s": float(f"{answer.throughput.step_time_s.value:.4g}"),
            **{kind: float(f"{getattr(answer.memory, kind).value:.4g}") for kind in MEMORY},
        }
        for answer in answers
    ]


def score(path: Path) -> None:
    runs = [run for run in read_runs(path) if "predicted" in run.metadata]
    usable = [run for run in runs if _predicted(run) and not run.measured.shared_gpu]
    print(f"{len(usable)} of {len(runs)} runs had a GPU that was predicted, to themselves")
    parts = {"all": usable}
    for run in usable:
        parts.setdefault(run.metadata["part"], []).append(run)
    for part, members in parts.items():
        print(f"\n{part}")
        for name in ("step_time_s", *MEMORY):
            pairs = [(_predicted(run)[name], getattr(run.measured, name)) for run in members]
            if errors := [predicted / seen - 1 for predicted, seen in pairs if seen]:
                middle, worst = statistics.median(map(abs, errors)), max(errors, key=abs)
                print(
                    f"  {name}: median error {middle:.1%}, worst {worst:+.1%}, {len(errors)} runs"
                )
        outcomes = sorted((_predicted(run)["verdict"], run.measured.outcome) for run in members)
        for (verdict, outcome), alike in itertools.groupby(outcomes):
            print(f"  predicted {verdict}, was {outcome}: {len(list(alike))}")


def _predicted(run: Run) -> dict[str, Any]:
    """For the card that the run had. The first campaign's orders were for one card."""
    given = run.metadata["predicted"]
    cards = given if isinstance(given, list) else [given]
    return next((each for each in cards if each["gpu"] == run.job.hardware.gpu), {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--gpu", default=GPUS[0])
    parser.add_argument("--out", type=Path, default=HERE / "orders.jsonl")
    parser.add_argument("--score", type=Path, metavar="RUNS")
    arguments = parser.parse_args()
    if arguments.score:
        score(arguments.score)
    else:
        write_campaign(arguments.gpu, arguments.out)
