"""Megatron-LM: `parse_args` and `validate_args`, which megatron-core holds from Python 3.12 on."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("megatron",),
    cases=(
        case_of("megatron-fsdp-default.sh", gpu="A100-40GB", gpus=8),
        case_of("megatron-mask.sh", gpu="H100", gpus=8),
        case_of("megatron-recompute-activations.sh", gpu="A100-40GB", gpus=8),
    ),
    bare_packages=("megatron-core==0.21.0", "triton==3.9.0", "einops==0.8.2"),
    variables={"PIP_IGNORE_REQUIRES_PYTHON": "1"},
)
