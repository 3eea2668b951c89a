"""accelerate's launch config: how many processes, and which engine."""

from perfmodel.readers.config_keys import ConfigKeys, Format, Keys
from perfmodel.readers.frameworks import deepspeed
from perfmodel.readers.frameworks.fsdp import (
    read_fsdp,
    settle_hybrid,
    settle_replicas,
    settle_wrapping,
)
from perfmodel.readers.merge import ACCUM, GPUS, NODES
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

STAGE = "deepspeed_config.zero_stage"
_DEVICES = {
    "optimizer": "deepspeed_config.offload_optimizer_device",
    "params": "deepspeed_config.offload_param_device",
}
_KINDS = ("no", "false", "multi_gpu", "fsdp", "deepspeed")

_HARMLESS = r"""compute_environment debug downcast_bf16 machine_rank main_process_(ip|port)
main_training_function rdzv_(backend|conf) same_network tpu_(env|name|zone|use_cluster|use_sudo|vm)
gpu_ids enable_cpu_affinity commands? command_file ipex_config mpirun_config
fp8_config\.(backend|amax_compute_algo|amax_history_len|amax_history_length|fp8_format|interval
margin|use_autocast_during_eval) dynamo_config\.dynamo_(backend|mode|use_dynamic|use_fullgraph
use_regional_compilation) deepspeed_config\.(deepspeed_(multinode_launcher|hostfile|exclusion_filter
inclusion_filter|moe_layer_cls_names)|gradient_clipping|zero3_(init_flag|save_16bit_model)
offload_(optimizer|param)_nvme_path) parallelism_config\.(parallelism_config_)?(cp_comm_strategy
(cp|sp)_backend|sp_seq_length|sp_seq_length_is_variable|sp_attn_implementation)"""


def _mesh(name: str) -> tuple[str, str]:
    return f"parallelism_config.parallelism_config_{name}", f"parallelism_config.{name}"


def _read(config: ConfigKeys) -> None:
    kind = config.word("distributed_type")
    if kind and kind not in _KINDS:
        raise config.bad_value(
            "distributed_type", "only NO, MULTI_GPU, FSDP and DEEPSPEED are modelled"
        )
    if config.word("num_processes") not in ("auto", "-1"):
        config.take(GPUS, "num_processes")
    config.take(NODES, "num_machines")
    if config.flag("use_cpu"):
        config.put("hardware.gpu", "cpu", "use_cpu")
    # The Trainer's own bf16 or fp16 overrides this `no`, which YAML may have read as false.
    if config.word("mixed_precision") in ("no", "false"):
        config.assume("training.precision", "fp32", "mixed_precision: no")
    else:
        config.take("training.precision", "mixed_precision")
    if config.on("dynamo_config.dynamo_backend"):
        config.put("training.compile", True, "dynamo_config.dynamo_backend")

    if kind == "fsdp":
        read_fsdp(config, version=1)
    elif kind == "deepspeed" or (not kind and config.under("deepspeed_config")):
        _read_deepspeed(config)
    else:
        config.skip("fsdp_config", "deepspeed_config")
    read_mesh(config)


def _read_deepspeed(config: ConfigKeys) -> None:
    if deepspeed.read_named(config, "deepspeed_config.deepspeed_config_file"):
        return
    config.put("parallel.engine", "deepspeed", STAGE)
    stage = config.take("parallel.zero", STAGE, default=2)
    deepspeed.assume_bucket(config)
    deepspeed.assume_overlap(config, stage)
    deepspeed.read_offload(config, _DEVICES["optimizer"], _DEVICES["params"], stage)
    if config.word(key := "deepspeed_config.gradient_accumulation_steps") != "auto":
        config.take(ACCUM, key)
    if stage == 3 and not config.flag("deepspeed_config.zero3_init_flag"):
        config.draft.unchecked.append("loading: without zero3_init_flag each rank builds the model")


def read_mesh(config: ConfigKeys) -> None:
    """`parallelism_config`, which the Trainer's arguments hold too."""
    config.take("parallel.tp", *_mesh("tp_size"))
    config.take("parallel.cp", *_mesh("cp_size"))
    if (config.number(*_mesh("sp_size")) or 1) > 1:  # DeepSpeed's Ulysses
        config.take("parallel.cp", *_mesh("sp_size"))
        config.put("parallel.cp_mode", "all-to-all", *_mesh("sp_size"))
    config.skip(*_mesh("dp_shard_size"), *_mesh("dp_replicate_size"))


def finish(config: ConfigKeys, draft: Draft) -> None:
    deepspeed.settle_bucket(config, draft, "deepspeed.")
    settle_hybrid(config, draft)
    settle_wrapping(config, draft, "no_wrap" * (config.word("distributed_type") == "fsdp"))
    settle_replicas(draft, config.number(*_mesh("dp_replicate_size")))


def sharding_keys(job: Job, draft: Draft) -> Keys:
    keys: Keys = {STAGE: job.parallel.zero}
    for kind, key in _DEVICES.items():
        wanted = kind in job.training.offload
        if wanted != (kind in str(draft.fields.get("training.offload"))):
            keys[key] = "cpu" if wanted else "none"
    return keys


FORMAT = Format(title="accelerate", framework=None, read=_read, finish=finish, harmless=_HARMLESS)
