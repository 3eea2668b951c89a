"""A job as numbers. One function builds them, for fitting and for predicting.

`STACK` holds nothing that moves with batch, length, depth or recomputation. Memory is corrected
from those features alone, so that more of any of the first three never needs less.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import get_args

import numpy as np

from perfmodel.predictor.trees import Array
from perfmodel.spec.gpu import Gpu
from perfmodel.spec.gpus import gpu_of, reference_gpu
from perfmodel.spec.job import Engine, Framework, Hardware, Job, Optimizer, Precision
from perfmodel.spec.model import Family, Model
from perfmodel.spec.settled import settled_of

_MODEL = (
    *("family", "log2_hidden", "log2_heads", "log2_kv_heads", "log2_ffn", "log2_vocab"),
    *("log2_experts", "tied_embeddings", "dropout"),
)
_HARDWARE = (
    *("log2_gpus", "log2_nodes", "log2_tflops", "log2_flops_per_byte", "log2_flops_per_link_byte"),
    *("log2_network_gbps", "log2_memory_gib", "vendor"),
)
_SOFTWARE = (
    *("framework", "engine", "precision", "optimizer", "attention", "method", "loss", "objective"),
    *("compile", "offload", "quantization", "log2_lora_rank", "lora_dropout", "unpacked"),
    *("autocast", "fused_kernels", "fp32_gradients", "overlap", "cuda_graphs", "block_scaling"),
    *("log2_dp", "log2_tp", "log2_pp", "log2_cp", "log2_ep", "sp", "zero", "log2_chunks"),
    "log2_bucket_mb",
)
STACK: tuple[str, ...] = (*_MODEL, *_HARDWARE, *_SOFTWARE)
SIZE: tuple[str, ...] = (
    *("log2_layers", "log2_seq_len", "log2_micro_batch", "log2_grad_accum", "log2_tokens"),
    "recompute",
)
FEATURES = (*STACK, *SIZE)
_HARDWARE_COLUMNS = slice(len(_MODEL), len(_MODEL) + len(_HARDWARE))
_LOGARITHMS = np.array([name.startswith("log2_") for name in FEATURES])

# A choice is numbered by its place in its list, so a new one goes at the end.
CHOICES: dict[str, tuple[str | None, ...]] = {
    "family": get_args(Family),
    "vendor": ("nvidia", "amd", "other", "cpu"),
    "framework": get_args(Framework),
    "engine": get_args(Engine),
    "precision": get_args(Precision),
    "optimizer": get_args(Optimizer),
    "attention": ("flash", "sdpa", "eager"),
    "method": ("full", "lora", "qlora"),
    "loss": ("standard", "fused", "chunked"),
    "objective": ("lm", "classification", "dpo", "grpo"),
    "quantization": (None, "nf4", "int8", "gptq4", "gptq8", "mxfp4", "nvfp4"),
    "recompute": ("none", "selective", "full"),
}
_CODE = {
    name: {choice: code for code, choice in enumerate(options)} for name, options in CHOICES.items()
}


def features_of(jobs: Sequence[Job]) -> Array:
    """A row a job, with the columns of `FEATURES`."""
    rows = np.array([_row(job) for job in jobs], dtype=np.float64).reshape(-1, len(FEATURES))
    np.log2(np.maximum(rows, 1.0), out=rows, where=_LOGARITHMS)
    return rows


def on_reference_gpus(features: Array, jobs: Sequence[Job]) -> Array:
    """The same rows, had each job run on its `reference_gpu`."""
    own = [_of_hardware(job.hardware, reference_gpu(job.hardware)) for job in jobs]
    hardware = np.array(own, dtype=np.float64).reshape(-1, len(_HARDWARE))
    np.log2(np.maximum(hardware, 1.0), out=hardware, where=_LOGARITHMS[_HARDWARE_COLUMNS])
    rows = features.copy()
    rows[:, _HARDWARE_COLUMNS] = hardware
    return rows


def columns(*names: str) -> list[int]:
    return [FEATURES.index(name) for name in names]


@lru_cache(maxsize=1024)
def _of_model(model: Model) -> tuple[float, ...]:
    return (
        _CODE["family"][model.family],
        model.hidden,
        model.heads,
        model.kv_heads,
        model.ffn,
        model.vocab,
        model.experts,
        model.tied_embeddings,
        model.dropout > 0,
    )


@lru_cache(maxsize=1024)
def _of_hardware(hardware: Hardware, gpu: Gpu) -> tuple[float, ...]:
    gigaflops = 1e3 * gpu.tflops
    return (
        hardware.gpus,
        hardware.nodes,
        gpu.tflops,
        gigaflops / gpu.bandwidth_gbs,
        gigaflops / gpu.link_gbs,
        gpu.network_gbps,
        gpu.memory_gib,
        _CODE["vendor"][gpu.vendor],
    )


def _row(job: Job) -> tuple[float, ...]:
    training, parallel, settled = job.training, job.parallel, settled_of(job)
    return (
        *_of_model(job.model),
        *_of_hardware(job.hardware, gpu_of(job.hardware)),
        _CODE["framework"][job.framework],
        _CODE["engine"][parallel.engine],
        _CODE["precision"][training.precision],
        _CODE["optimizer"][training.optimizer],
        _CODE["attention"][training.attention],
        _CODE["method"][training.method],
        _CODE["loss"][training.loss],
        _CODE["objective"][training.objective],
        training.compile,
        len(training.offload),
        _CODE["quantization"][training.quantization],
        training.lora_rank or 0,
        training.lora_dropout > 0,
        training.mean_seq_len is not None,
        settled.autocast,
        settled.fused_kernels,
        settled.grad_dtype == "fp32",
        settled.overlap,
        training.cuda_graphs,
        training.fp8_scaling in ("block", "mx"),
        parallel.dp,
        parallel.tp,
        parallel.pp,
        parallel.cp,
        parallel.ep,
        parallel.sp,
        parallel.zero,
        parallel.chunks,
        parallel.bucket_mb or 0,
        job.model.layers,
        training.seq_len,
        training.micro_batch,
        training.grad_accum,
        training.micro_batch * (training.mean_seq_len or training.seq_len),
        _CODE["recompute"][training.recompute],
    )
