"""torchtune's validation, its builders' signatures, and the keys that each recipe reads."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("torchtune",),
    packages=("omegaconf==2.3.0", "tiktoken==0.12.0", "sentencepiece==0.2.1"),
    bare_packages=("torchtune==0.6.1", "torchao==0.10.0", "torchdata==0.11.0"),
    cases=(
        case_of("torchtune-14b-lora-single-device.yaml", gpu="RTX 4090"),
        case_of("torchtune-llama31-full.yaml", gpu="RTX 4090"),
    ),
)
