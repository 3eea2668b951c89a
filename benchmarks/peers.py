"""perfmodel beside llm-analysis and DeepSpeed's estimator, on the real runs that each can express.

    pip install --no-deps -r benchmarks/requirements.txt
    python benchmarks/peers.py

Exits with 1 unless perfmodel has at most half of llm-analysis's error in memory and in speed.
perfmodel never saw the source that it is scored on. llm-analysis gets the options and the FLOPS
efficiency that do best on the scored runs themselves.
"""

import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import peer_tools
from unseen import predictor_without, print_table, public_run_table

from perfmodel.predictor import outlook
from perfmodel.predictor.run_table import FAILED, OK, OOM
from perfmodel.spec.job import Job, tokens_per_sample
from perfmodel.training.evaluation.holdout import predict_rows

TARGET = 0.5
EFFICIENCIES = np.arange(0.05, 1.001, 0.01)
OPTIONS = [peer_tools.Options(*each) for each in itertools.product((4, 2), *[(False, True)] * 2)]


class Said(NamedTuple):
    """By one tool, of each run: NaN where it says nothing."""

    bytes: np.ndarray
    seconds: np.ndarray
    verdict: np.ndarray


RUNS = public_run_table()
SOURCES = np.array([run.source for run in RUNS.runs])
ROWS = np.arange(len(RUNS))
# The peers count tensors, so each run is scored on the kind of its memory that is nearest to that.
KIND = np.isfinite(RUNS.bytes).argmax(axis=1)
BYTES = RUNS.bytes[ROWS, KIND]


def by_job(
    answer: Callable[[Job], tuple[float, float] | None], able: Callable[[Job], bool]
) -> Said:
    jobs = RUNS.table.jobs
    answers = {job: answer(job) for job in set(jobs) if able(job)}
    sizes, seconds = np.array([answers.get(job) or (np.nan, np.nan) for job in jobs]).T
    return Said(
        sizes, seconds, np.where(sizes > RUNS.table.memory.capacity, outlook.OOM, outlook.FITS)
    )


def llm_analysis() -> tuple[Said, str]:
    def said(options: peer_tools.Options) -> Said:
        def answer(job: Job) -> tuple[float, float] | None:
            return peer_tools.analyse(peer_tools.analysis_inputs(job, options))

        return by_job(answer, peer_tools.analysable)

    tried = {options: said(options) for options in OPTIONS}
    options = min(tried, key=lambda each: middle(errors(tried[each].bytes / BYTES)))
    # It takes every sample at the full length: unpacked data gets the time of the mean length.
    filled = [tokens_per_sample(job) / job.training.seq_len for job in RUNS.table.jobs]
    at_peak = tried[options].seconds * filled
    efficiency = min(EFFICIENCIES, key=lambda each: middle(errors(RUNS.seconds * each / at_peak)))
    settings = f"flops_efficiency {efficiency:.2f}, {options!r}"
    return tried[options]._replace(seconds=at_peak / efficiency), settings


def perfmodel_on(wanted: np.ndarray) -> Said:
    said = Said(*np.full((3, len(RUNS)), np.nan))
    labelled = RUNS.has_speed | RUNS.has_memory | np.isin(RUNS.outcome, (OK, OOM, FAILED))
    for source in sorted(set(SOURCES[wanted & labelled])):
        rows = ROWS[source == SOURCES]
        predictions = predict_rows(predictor_without(source), RUNS, rows)
        said.bytes[rows] = predictions.bytes["full"][np.arange(len(rows)), KIND[rows]]
        said.seconds[rows] = predictions.seconds["full"]
        said.verdict[rows] = predictions.verdict
    return said


def errors(ratio: np.ndarray, among: np.ndarray | bool = True) -> dict[str, float]:
    """Each source's median absolute error."""
    scored = np.isfinite(ratio) & among
    return {
        source: float(np.median(np.abs(ratio[scored & (source == SOURCES)] - 1)))
        for source in sorted(set(SOURCES[scored]))
    }


def middle(by_source: dict[str, float]) -> float:
    return float(np.median(list(by_source.values())))


def compare(name: str, peer: Said, ours: Said) -> list[float]:
    """Print the tables. Returns our median errors over the peer's."""
    able = np.isfinite(peer.bytes)
    columns = {
        "memory: perfmodel": errors(ours.bytes / BYTES, able),
        f"memory: {name}": errors(peer.bytes / BYTES),
    }
    if np.isfinite(peer.seconds).any():
        columns["speed: perfmodel"] = errors(RUNS.seconds / ours.seconds, able)
        columns[f"speed: {name}"] = errors(RUNS.seconds / peer.seconds)
    rows = [
        [source, (able & (source == SOURCES)).sum()]
        + [f"{column[source]:.1%}" if source in column else "" for column in columns.values()]
        for source in sorted({source for column in columns.values() for source in column})
    ]
    medians = [middle(column) for column in columns.values()]
    rows.append(["**median source**", "", *(f"**{error:.1%}**" for error in medians)])
    print_table(["source", "runs", *columns], rows)

    def share(said: Said, verdict: int, *outcomes: int) -> str:
        among = able & np.isin(RUNS.outcome, outcomes)
        count = (said.verdict[among] == verdict).sum()
        return f"{count / among.sum():.1%} ({count} of {among.sum()})" if among.any() else ""

    questions = {
        "`fits`, of OOMs": (outlook.FITS, OOM),
        "`oom`, of successes": (outlook.OOM, OK),
        "`fits`, of other failures": (outlook.FITS, FAILED),
        "`tight`, of all runs": (outlook.TIGHT, OK, OOM, FAILED),
    }
    verdicts = [[text, share(ours, *each), share(peer, *each)] for text, each in questions.items()]
    print_table(["verdict", "perfmodel", name], [each for each in verdicts if each[1]])
    return [own / other for own, other in zip(medians[::2], medians[1::2], strict=True)]


def main() -> int:
    analysis, settings = llm_analysis()
    deepspeed = by_job(
        lambda job: (peer_tools.deepspeed_bytes(job), np.nan), peer_tools.zero_sharded
    )
    ours = perfmodel_on(np.isfinite(analysis.bytes) | np.isfinite(deepspeed.bytes))
    print("### llm-analysis\n")
    memory, speed = compare("llm-analysis", analysis, ours)
    print(f"perfmodel has {memory:.2f} of its error in memory and {speed:.2f} in speed.")
    print(f"Its best settings: `{settings}`.\n\n### DeepSpeed's estimator\n")
    compare("DeepSpeed", deepspeed, ours)
    return int(max(memory, speed) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
