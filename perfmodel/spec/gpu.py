"""What is known of one kind of GPU: a row of `catalogue/gpus.csv`."""

from typing import Literal

from msgspec import Struct


class Gpu(Struct, frozen=True, kw_only=True, cache_hash=True):
    name: str
    vendor: Literal["nvidia", "amd", "cpu", "other"]
    architecture: str  # volta, turing, ampere, ada, hopper, blackwell, cdna2, cdna3, cpu, ...
    memory_gib: float  # what the driver offers a process, its own context not yet taken off

    # The data sheet: dense peaks of matrix products, with fp32 accumulation.
    tflops: float  # fp16, and bf16 where there is any
    fp32_tflops: float
    tf32_tflops: float  # 0 where the GPU has no such units, as for fp8 and fp4
    fp8_tflops: float
    fp4_tflops: float
    bf16: bool  # PyTorch's flash kernel needs the same generations
    multiprocessors: int
    bandwidth_gbs: float
    cache_mb: float  # L2

    # What kernels reach. Power sets the best product's share of the peak more than design does.
    best_share: float
    best_fp32_share: float
    attention_share: float  # of the best product's rate: FlashAttention-2, or PyTorch's own kernel
    vendor_attention_share: float  # cuDNN's kernel, or FlashAttention-3
    cudnn_sdpa: bool  # PyTorch's sdpa picks cuDNN's kernel
    grouped_mm: bool  # PyTorch's grouped product is one kernel, and not a loop of them
    throttles: Literal["none", "hopper", "blackwell"]  # in a long run, as much as that chip does
    blas_workspace_mib: int  # parseChosenWorkspaceSize in PyTorch's CublasHandlePool.cpp

    # Links, one way.
    interconnect: Literal["nvlink", "pcie"]  # nvlink stands for AMD's Infinity Fabric too
    link_gbs: float  # to the other GPUs of its domain
    link_domain: int  # GPUs that the link can join: 8 in a node, 72 in an NVL72 rack
    mesh: bool  # each pair has its own wires, so a small group cannot use them all
    peer_access: bool  # False on cards whose PCIe traffic passes through host memory
    host_link_gbs: float
    own_host: bool  # a CPU beside each GPU or two, as with Grace, so the host link isn't shared
    network_gbps: float  # per GPU, in the usual cluster of this GPU
