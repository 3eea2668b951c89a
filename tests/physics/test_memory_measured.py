"""The prior alone, beside runs that were really measured."""

import pytest

from perfmodel.launch.local import LocalLauncher
from perfmodel.physics.memory import estimate_memory, peak_bytes
from perfmodel.runs.files import read_runs
from perfmodel.runs.sources import data_folder
from perfmodel.spec.resolve import resolve
from perfmodel.spec.run import memory_bytes

SHAPE = {"layers": 3, "hidden": 128, "heads": 4, "ffn": 384, "vocab": 2048}
ON_CPU = [
    ("llama", {"precision": "fp32", "grad_accum": 2}),
    ("llama", {"precision": "bf16-amp", "recompute": "full"}),
    ("llama", {"precision": "fp32", "method": "lora", "attention": "eager"}),
    ("gpt", {"precision": "fp32"}),
]


def error_of(run):
    estimate = estimate_memory(run.job, run.measured.rank)
    return peak_bytes(estimate) / memory_bytes(run)["allocated"] - 1


def founding(name):
    return [run for run in read_runs(data_folder() / f"founding/{name}.jsonl") if memory_bytes(run)]


def test_the_pytorch_pilot_run_is_matched():
    (run,) = (run for run in founding("pilot") if run.metadata["stack"] == "pytorch")
    assert abs(error_of(run)) < 0.02


@pytest.fixture(scope="module")
def launcher():
    with LocalLauncher(most_steps=2) as launcher:
        yield launcher


@pytest.mark.parametrize("framework", ["pytorch", "transformers"])
@pytest.mark.parametrize(("family", "training"), ON_CPU, ids=str)
def test_a_real_run_on_the_cpu_is_matched(launcher, framework, family, training):
    job = resolve(
        {
            "model": SHAPE | {"family": family},
            "framework": framework,
            "hardware": {"gpu": "cpu"},
            "training": {"seq_len": 128, "micro_batch": 4} | training,
        }
    )
    assert abs(error_of(launcher.measure(job, 120))) < 0.03
