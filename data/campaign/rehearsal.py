"""The campaign at a size for one CPU core: one job of each kind."""

import sys
from typing import Any

from perfmodel.launch.support import table_refusal
from perfmodel.spec.job import Job
from perfmodel.spec.revision import revise

TEXT = {"hidden": 64, "heads": 4, "head_dim": 16, "ffn": 128, "vocab": 512}
EXPERTS = {"experts": 4, "experts_per_token": 2, "expert_ffn": 32}
TOWER = {"layers": 4, "hidden": 32, "heads": 2, "ffn": 64}
MIXER = {"width": 64, "heads": 4, "groups": 2, "state": 16}
IMAGE_TOKENS, SQUARE_PATCHES = 4, 8  # Gemma's tower makes a token of 4 x 4 patches
TOKENS = 32
CAP_GIB = 0.125
TOO_MUCH = {"model.vocab": 65536, "training.seq_len": 256}


def miniature(job: Job, runs_out: bool = False) -> Job:
    """The same architecture and settings, with the same outcome."""
    model, training = job.model, job.training
    shape: dict[str, Any] = {**TEXT, "layers": 4 if model.mixer else 2}
    shape["kv_heads"] = TEXT["heads"] // (1 if model.kv_heads == model.heads else 2)
    shape["full_attention_layers"] = min(model.full_attention_layers, 1)
    shape |= EXPERTS if model.experts else {}
    shape |= {"shared_expert_ffn": TEXT["ffn"]} if model.shared_expert_ffn else {}
    shape |= {f"mixer.{key}": size for key, size in MIXER.items() if model.mixer}
    if model.vision:
        shape |= {f"vision.{key}": size for key, size in TOWER.items()}
        if model.vision.image_size:
            side = SQUARE_PATCHES * model.vision.patch_size
            shape |= {"vision.image_size": side, "vision.positions": SQUARE_PATCHES**2}
    change = {f"model.{key}": value for key, value in shape.items()}
    length = model.mixer.chunk if model.mixer else TOKENS  # a scan pads to whole chunks
    change |= {"training.seq_len": length, "training.micro_batch": 2, "training.grad_accum": 1}
    change |= {"training.image_tokens": IMAGE_TOKENS} if training.images else {}
    change |= {"hardware.gpu": "cpu", "hardware.memory_gib": job.hardware.memory_gib and CAP_GIB}
    return revise(job, change | (TOO_MUCH if runs_out else {}))


def rehearsal(jobs: list[tuple[str, Job, bool]]) -> list[tuple[str, Job]]:
    """From each job's part, the job, and whether it should run out of memory."""
    kinds: dict[object, tuple[str, Job]] = {}
    left_out = set()
    for part, job, runs_out in jobs:
        small = miniature(job, runs_out)
        if reason := table_refusal(small):
            left_out.add(reason)
        elif not (part == "edges" and small.training.compile):  # a cap would bind the C++ compiler
            # Compiling for a CPU takes a minute, so one job stands for each way of it.
            way = small.training.compile_loss if small.training.compile else small
            kinds.setdefault(way, (part, small))
    for reason in sorted(left_out):
        print(f"not rehearsed: {reason}", file=sys.stderr)
    return list(kinds.values())
