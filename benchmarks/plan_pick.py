"""How good `plan`'s first pick is among a real sweep's layouts. Exits with 1 below its targets.

    python benchmarks/plan_pick.py

A sweep is the runs of one source that differ only in layout. Its layouts are ranked as `plan`
ranks them, by a bundle that never saw the source's lineage. The pick scores its measured
throughput over the sweep's best, and nothing if it failed. A sweep has no layout of its own, so
every kind of parallelism must pay for itself.
"""

import sys
from collections import defaultdict
from statistics import mean, median
from typing import NamedTuple

from msgspec.structs import replace
from unseen import predictor_without, print_table, public_run_table

from perfmodel.planning.ranking import ranked
from perfmodel.predictor.predictor import Predictor
from perfmodel.spec.draft import Resolved
from perfmodel.spec.job import Job, tokens_per_step
from perfmodel.spec.run import Run, speed_label

FEWEST_LAYOUTS = 5
NOISY = "nanotron-ultrascale"
RUNS_TARGET, TARGET, NOISY_TARGET = 0.95, 0.9, 0.8

Sweep = dict[Job, list[float]]  # each layout's tokens a second in each run of it; 0 if it failed


class Pick(NamedTuple):
    layouts: int
    share: float
    ran: float  # the share of its repeats that did
    best_of_three: float
    by_chance: float
    at_best: float  # the share if a layout that ran in any of its repeats counts as having run


def sweeps_by_source(runs: list[Run]) -> dict[str, list[Sweep]]:
    groups: dict[tuple[str, object], Sweep] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        seconds = speed_label(run)
        if seconds or (run.measured.outcome != "ok" and "outcome" not in run.set_aside):
            rate = tokens_per_step(run.job) / seconds if seconds else 0.0
            groups[run.source, without_layout(run.job)][run.job].append(rate)
    found = defaultdict(list)
    for (source, _), sweep in groups.items():
        if len(sweep) >= FEWEST_LAYOUTS and sum(any(rates) for rates in sweep.values()) > 1:
            found[source].append(sweep)
    return found


def without_layout(job: Job) -> object:
    """The engine decides where 16-bit training keeps its fp32 weights, so that goes too."""
    training = replace(
        job.training,
        micro_batch=1,
        grad_accum=1,
        recompute="none",
        recompute_fraction=1.0,
        precision=job.training.precision.partition("-")[0],
    )
    return job.model, job.hardware, job.framework, training


def pick(predictor: Predictor, sweep: Sweep) -> Pick:
    best = max(median(filter(None, rates)) for rates in sweep.values() if any(rates))
    shares = {
        job: median(filter(None, rates)) / best * mean(map(bool, rates)) if any(rates) else 0.0
        for job, rates in sweep.items()
    }
    order = [answer.job for answer in ranked(predictor.answers([Resolved(job) for job in sweep]))]
    first, ran = shares[order[0]], mean(map(bool, sweep[order[0]]))
    of_three = max(shares[job] for job in order[:3])
    return Pick(len(sweep), first, ran, of_three, mean(shares.values()), ran and first / ran)


def line(name: str, picks: list[Pick]) -> list[object]:
    return [
        name,
        len(picks),
        f"{median(each.layouts for each in picks):.0f}",
        f"{mean(each.ran for each in picks):.1%}",
        f"{mean(each.share for each in picks):.1%}",
        f"{mean(each.best_of_three for each in picks):.1%}",
        f"{mean(each.by_chance for each in picks):.1%}",
    ]


def main() -> int:
    picks = {}
    for source, sweeps in sorted(sweeps_by_source(list(public_run_table().runs)).items()):
        predictor = predictor_without(source)
        picks[source] = [pick(predictor, sweep) for sweep in sweeps]
    noisy = picks.pop(NOISY)
    others = [each for found in picks.values() for each in found]
    heads = ("source", "sweeps", "layouts (median)", "first pick runs", "its share of the best")
    rows = [line(source, found) for source, found in picks.items()]
    rows += [line("**all these sweeps**", others), line(f"**{NOISY}**", noisy)]
    print_table((*heads, "best of the first three", "a random layout"), rows)
    by_source = mean(mean(each.share for each in found) for found in picks.values())
    print(f"With each source but {NOISY} weighing the same, the first pick gets {by_source:.1%}.")
    mixed = sum(each.share < each.at_best for each in noisy)
    print(
        f"{mixed} of nanotron's picks ran in one repeat and failed in another, and score in "
        "proportion. Counted as having run, they would make it "
        f"{mean(each.at_best for each in noisy):.1%}."
    )
    return int(
        mean(each.ran for each in others) < RUNS_TARGET
        or mean(each.share for each in others) < TARGET
        or mean(each.share for each in noisy) < NOISY_TARGET
    )


if __name__ == "__main__":
    sys.exit(main())
