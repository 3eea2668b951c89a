"""TRL, and what it stands on: the Trainer's arguments, accelerate's launcher, and DeepSpeed."""

from benchmarks.oracles.oracle import Oracle, case_of

_LAUNCHERS = (
    "ds-ratio.json",
    "ds-persistence.json",
    "ds-bf16-states.json",
    "accelerate-fsdp-nowrap.yaml",
)

ORACLE = Oracle(
    formats=("trl",),
    packages=("trl==1.20.0", "transformers==5.27.1", "accelerate==1.16.0", "deepspeed==0.20.3"),
    variables={"DS_ACCELERATOR": "cpu"},
    cases=(
        case_of("trl-full-8b.yaml", gpu="A100-40GB", gpus=8),
        *(case_of("trl-full-8b.yaml", file, gpu="A100-40GB", gpus=2) for file in _LAUNCHERS),
        case_of("trl-qlora-70b.yaml", gpu="RTX A6000"),
        case_of("trl-packing-sdpa.yaml", gpu="L4"),
        case_of("trl-gemma-modules-to-save.yaml", gpu="RTX 5090"),
        case_of("trl-dpo-fsdp.yaml", gpu="A100-40GB", gpus=4),
        case_of("trl-grpo-vllm.yaml", gpu="H100", gpus=2),
        case_of("trl-rloo.yaml", gpu="RTX 4090"),
    ),
)
