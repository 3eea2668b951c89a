"""verl: Hydra's `compose` of its trainer's config, and then `validate_config`."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("verl",),
    cases=(
        case_of("verl/fsdp.sh", gpu="A100-40GB", gpus=8),
        case_of("verl/megatron.sh", gpu="H100", gpus=16),
        case_of("verl/lora.yaml", gpu="A100-40GB", gpus=4),
    ),
    packages=("hydra-core==1.3.2", "tensordict==0.10.0", "codetiming==1.4.0", "ray==2.61.0"),
    bare_packages=("verl==0.9.1",),
    hardware={"hardware.gpu": "A100-40GB"},
)
