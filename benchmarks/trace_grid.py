"""Hold the memory formulas to traces of real transformers and peft models.

    python -m benchmarks.trace_grid --cache traces          # the whole grid
    python -m benchmarks.trace_grid --cache traces --show 7 # the tensors at one job's peak

Exits with 1 if a job's estimate is more than 2% from its trace.
"""

import argparse
import hashlib
import random
import re
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import msgspec

import perfmodel.trace
from perfmodel.spec.home import write_whole
from perfmodel.spec.job import Job
from perfmodel.spec.model import IMAGE_FAMILIES
from perfmodel.spec.models import find_model
from perfmodel.spec.resolve import resolve
from perfmodel.trace.recipe import recipe_of
from perfmodel.trace.result import Device, Trace

TOLERANCE = 0.02
MIB = 1 << 20
MODELS = """
    llama-3.2-1b gpt2 bert-base t5-base qwen2.5-0.5b vit-base llama-2-7b pythia-410m qwen3-1.7b
    mixtral-8x7b swin-tiny mistral-7b opt-1.3b gemma-2-2b flan-t5-base phi-3-mini llama-3.1-8b
    roberta-large qwen3-30b-a3b gemma-3-1b
""".split()  # noqa: SIM905


def grid(size: int = 120, seed: int = 0, device: Device = "cuda") -> list[Job]:
    """Real widths with a few layers. A longer grid begins with the shorter one."""
    chance = random.Random(seed)
    return [_job(MODELS[index % len(MODELS)], chance, device) for index in range(size)]


def _job(name: str, chance: random.Random, device: Device) -> Job:
    pick = chance.choice
    shape = find_model(name)
    assert shape, name
    family = shape["family"]
    layers = pick([2, 3, 4])
    model: dict[str, object] = {"name": name, "layers": layers}
    training: dict[str, object] = {
        "precision": pick(["bf16-amp", "bf16-amp", "bf16-pure", "bf16-pure", "fp16-amp", "fp32"]),
        "attention": pick(["sdpa", "sdpa", "flash", "eager"]),
        "recompute": pick(["none", "none", "full"]),
        "grad_accum": pick([1, 1, 4]),
        "optimizer": pick(["adamw"] * 4 + ["sgd", "adafactor"]),
    }
    if training["optimizer"] == "adamw":
        training["optimizer_impl"] = pick(["foreach", "fused", "for-loop"])
    if chance.random() < 0.4:
        training["method"] = "lora"
        training["lora_rank"] = pick([8, 16, 64])
        training["lora_targets"] = pick(["qv", "attention", "all-linear"])
        training["lora_dropout"] = pick([0.0, 0.05])

    if family in IMAGE_FAMILIES:
        training["micro_batch"] = pick([16, 64, 128])
    else:
        length = pick([128, 256, 512] if family == "bert" else [512, 1024, 2048, 4096])
        length = min(length, int(shape.get("positions") or length))
        training["seq_len"] = length
        training["micro_batch"] = pick([4096, 8192, 16384, 32768]) // length
        if vocab := pick([None, None, 4096, 32000]):  # a small one lets the layers set the peak
            model["vocab"] = vocab
    if family == "t5":
        model["decoder_layers"] = layers
        training["target_len"] = pick([128, training["seq_len"]])
    if family == "bert":
        training["objective"] = pick(["lm", "classification"])
    if family == "swin":
        model |= {"depths": [2, 2, 2, 2], "layers": 8}
    if shape.get("full_attention_layers"):
        model["full_attention_layers"] = 1

    # What transformers and the kernels cannot run.
    if shape.get("experts"):
        training["precision"] = "bf16-pure"
        training.pop("lora_dropout", None)
    if training["attention"] == "flash" and (training["precision"] == "fp32" or family == "t5"):
        training["attention"] = "sdpa"
    if family == "swin" or (shape.get("attention_softcap") and training["attention"] == "sdpa"):
        training["attention"] = "eager"
    if family == "swin" and "method" in training:
        training["recompute"] = "none"
    # The formulas allow for a batch short of a sliding window, which in fp32 needs more.
    if shape.get("sliding_window") and training["precision"] == "fp32":
        training["attention"] = "eager"
    gpu = "H100" if device == "cuda" else "cpu"
    return resolve({"model": model, "hardware": {"gpu": gpu}, "training": training})


def traced(job: Job, device: Device, cache: Path | None) -> Trace:
    def trace() -> Trace:
        from benchmarks.traced_job import trace_job

        return trace_job(job, device)

    return cached(cache, [job, recipe_of(job, device)], trace)


def cached(cache: Path | None, inputs: list[object], trace: Callable[[], Trace]) -> Trace:
    """A trace, kept under a name that changes with its inputs, the tracer or its libraries."""
    sources = sorted(Path(perfmodel.trace.__file__).parent.glob("*.py"))
    sources.append(Path(__file__).with_name("traced_job.py"))
    libraries = [version(name) for name in ("torch", "transformers", "peft")]
    key = msgspec.json.encode([inputs, libraries, [path.read_text() for path in sources]])
    path = cache / f"{hashlib.sha256(key).hexdigest()[:16]}.json" if cache else None
    if path and path.exists():
        return msgspec.json.decode(path.read_bytes(), type=Trace)
    result = trace()
    if path:
        write_whole(path, msgspec.json.encode(result))
    return result


def estimated_bytes(job: Job) -> float:
    """The formulas' peak, less the libraries' workspaces, which no trace can see."""
    from perfmodel.physics.memory import estimate_memory

    return max(
        sum(size for term, size in (*m.state.items(), *m.batch.items()) if "workspace" not in term)
        for m in estimate_memory(job).moments
    )


def describe(job: Job) -> str:
    model, training = job.model, job.training
    words = [
        f"{model.architecture} L{model.layers} H{model.hidden} V{model.vocab}",
        f"{training.micro_batch}x{training.seq_len}x{training.grad_accum}",
        training.precision,
        training.attention,
        f"{training.optimizer}/{training.optimizer_impl or ''}".rstrip("/"),
        f"recompute/{training.recompute}" * (training.recompute != "none"),
        "classification" * (training.objective == "classification"),
    ]
    if training.images:
        words.append(
            f"image/{training.image_tokens}/{'trained' if training.train_vision else 'frozen'}"
        )
    if training.autocast is False:
        words.append("no-autocast")
    if training.method == "lora":
        words.append(f"lora/{training.lora_targets}/{training.lora_rank}/{training.lora_dropout}")
    return " ".join(filter(None, words))


def show(trace: Trace, phase: str | None) -> None:
    """The live tensors at a peak, with those that differ only by layer on one line."""
    for name, peak in trace.peaks.items():
        roles = ", ".join(f"{role} {size / MIB:.1f}" for role, size in peak.by_role.items())
        print(f"{name:9} {peak.bytes / MIB:9.1f} MiB at {peak.op} in {peak.where}: {roles}")
    peak = trace.peaks[phase or trace.peak_phase]
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for tensor in peak.tensors:
        if tensor.role in ("activations", "temporaries"):
            where = re.sub(r"\.\d+", ".N", tensor.where).removeprefix("base_model.model.")
            line = f"{tensor.role[:4]} {where} {tensor.op} {tensor.dtype}{list(tensor.shape)}"
            sizes[line] += tensor.bytes
            counts[line] += 1
    for line, size in sizes.items():
        if size > peak.bytes / 5000:
            print(f"{size / MIB:9.1f} MiB {counts[line]:3}x {line}")


def report(errors: list[float], tolerance: float) -> int:
    """Print the summary, and give the exit status."""
    sizes = [abs(error) for error in errors]
    within = sum(size <= tolerance for size in sizes)
    print(
        f"{within} of {len(errors)} jobs within {tolerance:.0%}; median error "
        f"{statistics.median(sizes):.2%}, from {min(errors):+.2%} to {max(errors):+.2%}"
    )
    return int(within < len(errors))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cache", type=Path, help="a folder to keep traces in")
    parser.add_argument("--show", type=int, metavar="N", help="list the live tensors of job N")
    parser.add_argument("--phase", choices=["forward", "saved", "backward", "optimizer"])
    options = parser.parse_args()
    jobs = grid(options.jobs, options.seed, options.device)
    if options.show is not None:
        print(describe(jobs[options.show]))
        show(traced(jobs[options.show], options.device, options.cache), options.phase)
        return 0

    errors = []
    for index, job in enumerate(jobs):
        trace = traced(job, options.device, options.cache)
        errors.append(estimated_bytes(job) / trace.peak_bytes - 1)
        peak = f"{trace.peak_bytes / MIB:8.0f} MiB {trace.peak_phase:9}"
        print(f"{index:3} {errors[-1]:+7.2%} {peak} {describe(job)}", flush=True)
    return report(errors, TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
