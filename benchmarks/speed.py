"""How quickly perfmodel itself answers. Exits with 1 if a target is missed.

    pip install --no-deps -r benchmarks/requirements.txt
    python benchmarks/speed.py

Rivals take turns, and each figure is the median of its turns. Targets are judged by CPU time,
which other work on the machine disturbs less than it does the clock.
"""

import compileall
import itertools
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import peer_tools
from unseen import print_table

import perfmodel
from perfmodel.spec.resolve import resolve

EXAMPLES = Path(__file__).parent.parent / "examples"
TURNS, JOBS = 7, 3_000
SHORT, LONG = 10_000, 100_000
FLAT = 1.1
COMMAND = [sys.executable, "-m", "perfmodel"]
# Started by a small process of its own, since a child's peak RSS starts from its parent's.
MEASURE = """
import os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, used = os.wait4(child.pid, 0)
print(used.ru_utime + used.ru_stime, time.perf_counter() - began, used.ru_maxrss / 1024)
sys.exit(bool(status))
"""
AXES = {
    "seq_len": (512, 1024, 2048, 4096, 8192),
    "micro_batch": (1, 2, 4, 8),
    "recompute": ("none", "full"),
    "zero": (0, 1, 2, 3),
    "gpus": (1, 8, 64),
    "gpu": ("H100", "A100-80GB"),
    "model": ("llama-3.1-8b", "llama-3.3-70b", "qwen2.5-7b", "mistral-7b"),
}


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mib: float = 0.0


def process(*command: object) -> Cost:
    arguments = [sys.executable, "-S", "-c", MEASURE, *map(str, command)]
    return Cost(*map(float, subprocess.check_output(arguments).split()))


def call(work: Callable[[], object]) -> Cost:
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    return Cost(time.process_time() - cpu, time.perf_counter() - wall)


def in_turns(rivals: dict[str, Callable[[], Cost]]) -> dict[str, Cost]:
    turns = [[measure() for measure in rivals.values()] for _ in range(TURNS)]
    return {
        name: Cost(*map(median, zip(*costs, strict=True)))
        for name, costs in zip(rivals, zip(*turns, strict=True), strict=True)
    }


def jobs(start: int = 0) -> Iterator[dict[str, Any]]:
    """A sweep in the job file's form. Each round has other lengths, so no job comes twice."""
    for round_ in itertools.count(start):
        for values in itertools.product(*reversed(AXES.values())):
            job = dict(zip(reversed(AXES), values, strict=True))
            training = {name: job[name] for name in ("seq_len", "micro_batch", "recompute")}
            training["seq_len"] += 8 * round_
            yield {
                "model": job["model"],
                "hardware": {"gpu": job["gpu"], "gpus": job["gpus"]},
                "training": training,
                "parallel": {"zero": job["zero"]},
            }


def cold_starts() -> list[list[Any]]:
    small, large = EXAMPLES / "llama-8b.yaml", EXAMPLES / "llama-70b-megatron.yaml"
    own = [EXAMPLES / "configs" / "axolotl-lora.yaml", "--gpu", "L4"]
    wide = [large, "--gpus", 512, "--set", "training.global_batch=2048"]
    costs = in_turns(
        {
            "torch": lambda: process(sys.executable, "-c", "import torch"),
            "fits": lambda: process(*COMMAND, "predict", *wide),
            "oom": lambda: process(*COMMAND, "predict", small),
            "own": lambda: process(*COMMAND, "predict", *own),
            "plan": lambda: process(*COMMAND, "plan", *wide),
            "length": lambda: process(*COMMAND, "plan", *own, "--max", "seq_len"),
            "batch": lambda: process(*COMMAND, "plan", *wide, "--max", "micro_batch"),
        }
    )

    def line(text: str, name: str, rival: str, what: str, most: float) -> list[Any]:
        cost, ratio = costs[name], costs[name].cpu_s / costs[rival].cpu_s
        wall = cost.wall_s / costs[rival].wall_s
        against = f"{ratio:.2f} × {what} ({wall:.2f} by the clock)"
        return [text, f"{cost.cpu_s:.2f} s", against, f"≤ {most:.2g}", ratio <= most]

    torch = ("torch", "`import torch`", 0.2)
    return [
        line("cold `predict`, a job that fits", "fits", *torch),
        line("cold `predict`, an OOM and its ways out", "oom", *torch),
        line("cold `predict`, the same for an axolotl config", "own", *torch),
        line("`plan`, 70B on 512 GPUs", "plan", "fits", "its cold `predict`", 3),
        line("`plan --max seq_len`, an axolotl config", "length", "own", "its cold `predict`", 3),
        line("`plan --max micro_batch`, 70B on 512 GPUs", "batch", "fits", "its cold `predict`", 3),
    ]


def scattered_jobs(seed: int) -> Iterator[dict[str, Any]]:
    """Jobs drawn so widely that few share a layout, and so any cached work."""
    pick = random.Random(seed).choice
    while True:
        job = {name: pick(values) for name, values in AXES.items()}
        tp, pp = pick((1, 2, 4)), pick((1, 2, 4))
        training = {name: job[name] for name in ("seq_len", "micro_batch", "recompute")}
        yield {
            "model": job["model"],
            "framework": pick(("transformers", "megatron", "torchtitan")),
            "hardware": {"gpu": job["gpu"], "gpus": tp * pp * pick((1, 2, 4, 8, 16, 32))},
            "training": {**training, "grad_accum": pick((1, 2, 4, 16))},
            "parallel": {"tp": tp, "pp": pp, "zero": job["zero"]},
        }


def many_jobs(text: str, source: Callable[[int], Iterator[dict[str, Any]]]) -> list[Any]:
    """llm-analysis gets its arguments ready made; perfmodel's time includes reading them."""
    rounds = itertools.count()

    def batch() -> list[dict[str, Any]]:
        return list(itertools.islice(source(next(rounds)), JOBS))

    def theirs() -> Cost:
        inputs = [peer_tools.analysis_inputs(resolve(job), peer_tools.Options()) for job in batch()]
        return call(lambda: [peer_tools.analyse(each) for each in inputs])

    def ours() -> Cost:
        mappings = batch()
        return call(lambda: perfmodel.predict_many(mappings))

    own, peer = in_turns({"ours": ours, "theirs": theirs}).values()
    ratio = peer.cpu_s / own.cpu_s
    against = f"{ratio:.2f} × llm-analysis's {JOBS / peer.cpu_s:,.0f}"
    against += f" ({peer.wall_s / own.wall_s:.2f} by the clock)"
    return [
        f"`predict_many`, {text}",
        f"{JOBS / own.cpu_s:,.0f} jobs/s",
        against,
        "≥ 1",
        ratio >= 1,
    ]


def long_batch(folder: Path) -> list[list[Any]]:
    peaks = {}
    for count in (SHORT, LONG):
        with (path := folder / "jobs.jsonl").open("w") as file:
            file.writelines(json.dumps(job) + "\n" for job in itertools.islice(jobs(), count))
        peaks[count] = process(*COMMAND, "predict", path).peak_mib
    ratio = peaks[LONG] / peaks[SHORT]
    against = f"{ratio:.2f} × that of {SHORT:,} lines"
    text = f"peak memory, {LONG:,}-line batch"
    return [[text, f"{peaks[LONG]:.0f} MiB", against, f"≤ {FLAT}", ratio <= FLAT]]


def calibration(folder: Path) -> list[Any]:
    """The runs are made up, to be timed. Their last tenth is slower, so all is fitted twice."""
    draw, path = random.Random(0), folder / "runs.jsonl"
    on_one_gpu = (job for job in jobs() if job["hardware"]["gpu"] == "H100")
    answers = perfmodel.predict_many(itertools.islice(on_one_gpu, SHORT))
    with path.open("w") as file:
        for day, answer in enumerate(draw.sample(answers, SHORT)):
            slower = draw.lognormvariate(0.2 + 0.2 * (day > 0.9 * SHORT), 0.03)
            measured = {
                "step_time_s": answer.throughput.step_time_s.value * slower,
                "allocated_gib": answer.memory.allocated_gib.value * draw.lognormvariate(0.1, 0.01),
            }
            run = {"job": answer.job.to_dict(), "date": str(date(2000, 1, 1) + timedelta(day))}
            run["measured"] = {"outcome": "oom"} if answer.verdict != "fits" else measured
            print(json.dumps(run), file=file)
    subprocess.run([*COMMAND, "runs", "import", path], check=True, capture_output=True)
    cost = process(*COMMAND, "calibrate")
    text, clock = f"`calibrate`, {SHORT:,} runs", f"{cost.wall_s:.0f} s by the clock"
    return [text, f"{cost.cpu_s:.0f} s", clock, "≤ 60 s", cost.cpu_s <= 60]


def main() -> int:
    compileall.compile_dir(Path(perfmodel.__file__).parent, quiet=1)  # as an install does
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PERFMODEL_HOME"] = folder
        rows = [*cold_starts(), many_jobs("a sweep", jobs)]
        rows += [many_jobs("scattered jobs", scattered_jobs), *long_batch(Path(folder))]
        rows.append(calibration(Path(folder)))
    cells = [[*row[:-1], "yes" if row[-1] else "**no**"] for row in rows]
    print_table(("what", "measured", "against", "target", "met"), cells)
    print(f"Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores.")
    return int(not all(row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
