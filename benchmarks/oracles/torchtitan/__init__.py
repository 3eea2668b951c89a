"""torchtitan while it took TOML: `ConfigManager`, and then `ParallelDims`."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("torchtitan",),
    cases=(case_of("torchtitan.toml", gpu="A100-40GB", gpus=8),),
    packages=("tyro==1.0.17",),
    bare_packages=("torchtitan==0.2.2",),
)
