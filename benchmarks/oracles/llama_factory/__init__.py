"""LLaMA-Factory's two parsers: `hparams.get_train_args`, and v1's `get_args`."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("llama-factory", "llama-factory-v1"),
    packages=(
        "transformers==5.6.0",
        "accelerate==1.11.0",
        "peft==0.18.1",
        "trl==0.24.0",
        "datasets==4.0.0",
        "kernels==0.12.3",
        "omegaconf==2.3.0",
    ),
    bare_packages=("llamafactory==0.9.5",),
    cases=(
        case_of("lf-liger-qwen3vl.yaml", gpu="RTX 4090"),
        case_of("lf-resize-vocab.yaml", gpu="RTX 4090"),
        case_of("unsloth-lf.yaml", gpu="T4"),
        case_of("vlm.yaml", gpu="RTX 4090"),
        case_of("lf-v1-liger.yaml", gpu="A100-40GB", gpus=8),
    ),
)
