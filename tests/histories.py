"""Made-up histories with known slow runs and a known shift. They are never data."""

import itertools
from datetime import datetime, timedelta, timezone

import numpy as np

import perfmodel
from perfmodel.spec.run import Measured, Run

FIRST = datetime(2026, 1, 1, tzinfo=timezone.utc)
MODELS = ("llama-3.2-1b", "llama-3.2-3b", "qwen2.5-1.5b", "llama-3.1-8b", "mistral-7b")
GPUS = ("H100", "A100-80GB", "L40S", "H200")


def date_at(place):
    return FIRST + timedelta(hours=12 * int(place))


def history(
    count=500,
    seed=0,
    *,
    jobs=200,
    gpus=1,
    clusters=1,
    noise=0.05,
    quirks=0.05,
    slow=10,
    shift=1.25,
    shift_from=0.88,
    shifted_cluster=None,
    in_turn=False,
    memory=False,
):
    """The runs, oldest first, and the ids of those that are three times slower.

    Each cluster, GPU and model is off the bundle by a factor of its own, and each job by `quirks`.
    With `in_turn`, a job's repeats follow each other.
    """
    draw = np.random.default_rng(seed)
    names = [f"c{number}" for number in range(clusters)]
    sizes = range(256, 4097, 128), (1, 2, 4), (1, 2, 4, 8), (1, 4, 16), ("lora", "qlora")
    space = list(itertools.product(MODELS, GPUS[:gpus], names, *sizes))
    chosen = [space[place] for place in draw.choice(len(space), jobs, replace=False)]
    answers = perfmodel.predict_many(
        [
            {
                "model": model,
                "hardware": {"gpu": gpu, "gpus": cards, "cluster": cluster},
                "training": {"seq_len": length, "micro_batch": batch, "grad_accum": steps}
                | {"method": method, "recompute": "full", "loss": "chunked"},
            }
            for model, gpu, cluster, length, batch, cards, steps, method in chosen
        ]
    )
    factors = {name: 1.1 * draw.lognormal(0, 0.1) for name in (*MODELS, *GPUS, *names)}
    own = [
        np.prod([factors[name] for name in job[:3]]) * draw.lognormal(0, quirks) for job in chosen
    ]
    places = draw.permutation(np.arange(count) % jobs)
    slowed, runs = set(draw.choice(count, slow, replace=False).tolist()), []
    for row, place in enumerate(np.sort(places) if in_turn else places):
        answer = answers[place]
        seconds = answer.throughput.step_time_s.value * own[place] * draw.lognormal(0, noise)
        if row >= shift_from * count and shifted_cluster in (None, answer.job.hardware.cluster):
            seconds *= shift
        size = answer.memory.allocated_gib.value * 1.05 * draw.lognormal(0, 0.01)
        measured = Measured(
            outcome="ok",
            step_time_s=float(seconds) * (3 if row in slowed else 1),
            allocated_gib=float(size) if memory else None,
        )
        metadata = {"date": date_at(row).isoformat()}
        runs.append(Run(id=f"run-{row}", job=answer.job, measured=measured, metadata=metadata))
    return runs, {f"run-{row}" for row in slowed}
