"""axolotl's schema and validators, and the arguments that it builds for the Trainer."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("axolotl",),
    packages=(
        "transformers==5.16.1",
        "huggingface_hub==1.17.0",
        "accelerate==1.13.0",
        "peft==0.20.0",
        "trl==1.9.0",
        "datasets==4.8.4",
        "kernels==0.16.0",
        "addict==2.4.0",
        "colorama==0.4.6",
    ),
    bare_packages=("axolotl==0.19.0",),
    variables={"AXOLOTL_DO_NOT_TRACK": "1"},
    cases=(
        case_of("axolotl-batch-size.yaml", gpu="RTX 4090"),
        case_of("axolotl-cp-sdpa.yaml", gpu="A100-40GB", gpus=8),
        case_of("axolotl-eager-flag.yaml", gpu="A100-40GB"),
        case_of("axolotl-fsdp2-dpo.yaml", gpu="A100-40GB", gpus=4),
        case_of("axolotl-offload-lora.yaml", gpu="RTX 4090"),
        case_of("axolotl-grpo.yaml", gpu="RTX 4090"),
        case_of("muon.yaml", gpu="RTX 4090"),
    ),
)
