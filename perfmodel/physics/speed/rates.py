"""The rates that a GPU really reaches at a job's precision, from its row of the catalogue."""

import math
from functools import lru_cache
from typing import NamedTuple

from perfmodel.spec.gpu import Gpu
from perfmodel.spec.job import Precision

TERA = 1e12
GIGA = 1e9
MEGA = 1e6
_BITS = 8

_UNTHROTTLED = 0.9  # a GPU whose best product reaches this share of the peak has power to spare
# Of the 16-bit share. On an H100, Bekman measured 1403 of 1979 in fp8 against 795 of 989.
_BEST_TF32, _BEST_FP8, _BEST_FP4 = 0.9, 0.92, 0.7

# One tile of the result keeps a multiprocessor busy; on average half of them idle in the last wave.
# Faster units need a larger tile to keep them fed: 128 x 128 on an A100, 128 x 256 from Hopper on.
_SMALLEST_TILE, _LARGEST_TILE = 128 * 64, 128 * 256
_TILE_PER_TFLOPS = 128 * 128 / (312 / 108)  # of one multiprocessor
_FP32_TILE = 64 * 64
_CACHED_BYTES_PER_SM = 25 * GIGA
# An estimate: a product that loads one element at a time is bound by its loads, on any generation.
_UNALIGNED_FLOPS_PER_SM = 1.1 * TERA
# In fp32, SDPA runs its memory-efficient kernel: on the vector units, or as three TF32 products.
_FP32_ATTENTION = 0.55
_CPU_ATTENTION = 0.9
_TF32_PRODUCTS = 3
_FIRST_FLASH_OF_SECOND = 0.55  # as is PyTorch's memory-efficient kernel, which takes any mask


class Rates(NamedTuple):
    """Per second, on one GPU. These are all of a job's work that a faster GPU or link changes."""

    peak_flops: float  # the data sheet's
    matrix_flops: float  # the best large product
    linear_flops: float  # the same for the layers' own matrices, which alone run in fp8 or fp4
    fp32_flops: float
    unaligned_flops: float
    flash_flops: float
    masked_flops: float
    bandwidth: float
    cached_bandwidth: float
    multiprocessors: int
    cache_size: float  # bytes of L2
    idle_flops: float  # lost in the last wave of a product, for each unit of its inner dimension
    throttles_like_hopper: bool  # a long run heats it until it falls well below its best burst
    throttles_like_blackwell: bool
    link_bandwidth: float  # one way
    network_bandwidth: float
    pcie: bool
    through_host: bool


@lru_cache(maxsize=1024)
def rates_of(gpu: Gpu, precision: Precision, tf32: bool, flash_version: int) -> Rates:
    """bf16 without units of its own runs as fp32."""
    cpu, fp32 = gpu.vendor == "cpu", (gpu.fp32_tflops, gpu.best_fp32_share)
    wide = gpu.tflops, gpu.best_share
    if precision == "fp32" and tf32 and gpu.tf32_tflops:
        wide = gpu.tf32_tflops, gpu.best_share * _BEST_TF32
    elif precision == "fp32" or ("bf16" in precision and not gpu.bf16):
        wide = fp32
    linear = wide
    if precision == "fp4" and gpu.fp4_tflops:
        linear = gpu.fp4_tflops, gpu.best_share * _BEST_FP4
    elif precision in ("fp8", "fp4") and gpu.fp8_tflops:
        linear = gpu.fp8_tflops, gpu.best_share * _BEST_FP8
    matrix_flops, fp32_flops = math.prod(wide) * TERA, math.prod(fp32) * TERA

    older = gpu.attention_share * (_FIRST_FLASH_OF_SECOND if gpu.bf16 else 1)
    share = {1: older, 2: gpu.attention_share}.get(flash_version, gpu.vendor_attention_share)
    flash_flops, masked_flops = matrix_flops * share, matrix_flops * older
    if precision == "fp32":
        units = max(fp32_flops, gpu.tf32_tflops * TERA / _TF32_PRODUCTS)
        reached = _CPU_ATTENTION if cpu else _FP32_ATTENTION
        flash_flops = masked_flops = min(units * reached, matrix_flops)

    throttles = gpu.throttles if wide[1] < _UNTHROTTLED else "none"
    tile = _FP32_TILE if wide is fp32 else _tile(gpu)
    return Rates(
        peak_flops=linear[0] * TERA,
        matrix_flops=matrix_flops,
        linear_flops=math.prod(linear) * TERA,
        fp32_flops=matrix_flops if precision == "fp32" else fp32_flops,
        unaligned_flops=_UNALIGNED_FLOPS_PER_SM * gpu.multiprocessors,
        flash_flops=flash_flops,
        masked_flops=masked_flops,
        bandwidth=gpu.bandwidth_gbs * GIGA,
        cached_bandwidth=max(_CACHED_BYTES_PER_SM * gpu.multiprocessors, gpu.bandwidth_gbs * GIGA),
        multiprocessors=gpu.multiprocessors,
        cache_size=gpu.cache_mb * MEGA,
        idle_flops=0.0 if cpu else tile * gpu.multiprocessors,
        throttles_like_hopper=throttles == "hopper",
        throttles_like_blackwell=throttles == "blackwell",
        link_bandwidth=gpu.link_gbs * GIGA,
        network_bandwidth=gpu.network_gbps * GIGA / _BITS,
        pcie=gpu.interconnect == "pcie" and not cpu,
        through_host=not gpu.peer_access,
    )


def _tile(gpu: Gpu) -> float:
    fed = _TILE_PER_TFLOPS * gpu.tflops / gpu.multiprocessors
    return min(max(fed, _SMALLEST_TILE), _LARGEST_TILE)
