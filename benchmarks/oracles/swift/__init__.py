"""ms-swift, with its Megatron backend."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("swift", "swift-megatron"),
    cases=(
        case_of("swift.sh", gpu="RTX 4080"),
        case_of("swift-full.sh", gpu="A100-40GB", gpus=4),
        case_of("swift-dpo.yaml", gpu="A100-40GB", gpus=2),
        case_of("swift-grpo.sh", gpu="A100-80GB", gpus=4),
        case_of("swift-megatron.sh", gpu="H200", gpus=8),
    ),
    packages=("ms-swift==4.6.0",),
    bare_packages=("liger-kernel==0.8.7",),
    hardware={"hardware.gpu": "A100-40GB"},
)
