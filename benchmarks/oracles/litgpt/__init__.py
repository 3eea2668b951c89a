"""litgpt's command line, and its `setup` functions up to the launch."""

from benchmarks.oracles.oracle import Oracle, case_of

ORACLE = Oracle(
    formats=("litgpt",),
    packages=("jsonargparse[signatures]==4.41.0",),
    bare_packages=("litgpt==0.5.13",),
    cases=(case_of("litgpt-mixed.yaml", gpu="RTX 4090"),),
)
