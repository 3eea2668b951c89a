"""What torchtitan makes of a TOML file."""

import sys
from importlib.util import find_spec, module_from_spec

# The package's own start imports every model's dependencies.
sys.modules["torchtitan"] = module_from_spec(find_spec("torchtitan"))

from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.distributed import ParallelDims  # noqa: E402


def resolve(files, job):
    config = ConfigManager().parse_args(["--job.config_file", files[0]])
    training, parallelism, kept = config.training, config.parallelism, config.activation_checkpoint
    mesh = ParallelDims(
        dp_shard=parallelism.data_parallel_shard_degree,
        dp_replicate=parallelism.data_parallel_replicate_degree,
        cp=parallelism.context_parallel_degree,
        tp=parallelism.tensor_parallel_degree,
        pp=parallelism.pipeline_parallel_degree,
        ep=parallelism.expert_parallel_degree,
        etp=parallelism.expert_tensor_parallel_degree,
        world_size=job["hardware"]["gpus"],
    )
    dp, local = mesh.dp_replicate * mesh.dp_shard, training.local_batch_size
    total = local * dp if training.global_batch_size < 0 else training.global_batch_size
    assert total % (local * dp) == 0, "train.py refuses this global batch"
    micro = parallelism.pipeline_parallel_microbatch_size if mesh.pp > 1 else local
    by_layers = kept.mode == "selective" and kept.selective_ac_option != "op"
    return {
        "training.seq_len": training.seq_len,
        "training.micro_batch": micro,
        "training.global_batch": total,
        "training.recompute": "full" if by_layers else kept.mode,
        "training.compile": config.compile.enable and "model" in config.compile.components,
        "training.offload": ["optimizer", "params"] * training.enable_cpu_offload,
        "parallel.dp": dp,
        "parallel.tp": mesh.tp,
        "parallel.pp": mesh.pp,
        "parallel.cp": mesh.cp,
        "parallel.ep": mesh.ep,
    }
