"""DeepSpeed's JSON config, alone or inside another file."""

import re
from typing import Any

from perfmodel.readers.config_keys import ConfigKeys, Format, Keys
from perfmodel.readers.frameworks.choices import read_optimizer
from perfmodel.readers.merge import ACCUM, DP, ENGINE, GLOBAL, MICRO, OFFLOAD, ZERO, merge
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft, Origin
from perfmodel.spec.errors import shown
from perfmodel.spec.job import Job

STAGE = "zero_optimization.stage"
BUCKET = "parallel.bucket_mb"
_PERSISTENCE = "parallel.persistence_threshold"
_DEFAULT_BUCKET = 5e8  # elements
_BUCKET_BYTES_PER_ELEMENT = 2
_MIB = 1 << 20
_USUAL_LIVE_PARAMETERS = 1e9  # stage3_max_live_parameters, and the two other limits
_USUAL_PERSISTENCE = 1e6  # up to here, only norms and biases stay gathered

# Its `activation_checkpointing` is only for models that call deepspeed.checkpointing.
_HARMLESS = r"""_.* gradient_clipping scheduler steps_per_print dump_state wall_clock_breakdown
optimizer\.params\.(lr|betas|eps|weight_decay|adam_w_mode|bias_correction|momentum|warmup)
zero_allow_untested_optimizer zero_force_ds_cpu_optimizer flops_profiler tensorboard wandb comet
csv_monitor comms_logger checkpoint prescale_gradients memory_breakdown aio activation_checkpointing
gradient_predivide_factor seq_parallel_communication_data_type
(fp16|bf16|bfloat16)\.(auto_cast|loss_scale|initial_scale_power|loss_scale_window|hysteresis
consecutive_hysteresis|min_loss_scale|check_grad_overflow|immediate_grad_update)
zero_optimization\.(allgather_partitions|allgather_bucket_size|contiguous_gradients|reduce_scatter
round_robin_gradients|ignore_unused_parameters|elastic_checkpoint|load_from_fp32_weights
(stage3_)?gather_(16bit|fp16)_weights_on_model_save|(stage3_)?prefetch_bucket_size
offload_(optimizer|param)\.(pin_memory|nvme_path|buffer_count|buffer_size|max_in_cpu|fast_init
pipeline_read|pipeline_write))"""


def read(config: ConfigKeys, at: str = "") -> None:
    """`at` is the prefix of the keys in a file that holds this config."""
    zero = f"{at}zero_optimization."
    config.put(ENGINE, "deepspeed", at + STAGE)
    stage = config.take(ZERO, at + STAGE) if _set(config, at + STAGE) else None
    if stage is None:
        config.put(ZERO, 0, at + STAGE)
    read_offload(config, f"{zero}offload_optimizer.device", f"{zero}offload_param.device", stage)
    if config.flag(f"{zero}cpu_offload"):
        config.offload(f"{zero}cpu_offload", "optimizer")
    if config.flag(f"{zero}cpu_offload_param") and stage == 3:
        config.offload(f"{zero}cpu_offload_param", "params")
    config.take("training.offload_fraction", f"{zero}offload_optimizer.ratio")
    _read_persistence(config, zero)
    if _set(config, f"{zero}overlap_comm"):
        config.take("parallel.overlap", f"{zero}overlap_comm")
    else:
        assume_overlap(config, stage)
    if _set(config, bucket := f"{zero}reduce_bucket_size") and (size := config.real(bucket)):
        config.put(BUCKET, _bucket_mb(size), bucket)
    elif not config.word(bucket):
        assume_bucket(config)
    for limit in ("max_live_parameters", "max_reuse_distance", "sub_group_size"):
        for key in (f"{zero}stage3_{limit}", zero + limit):
            if _set(config, key) and (config.real(key) or 0) > _USUAL_LIVE_PARAMETERS:
                config.unmodelled(
                    key, "more parameters are held at once than by default", memory="more"
                )

    for dtype in ("fp16", "bfloat16", "bf16"):
        if _set(config, key := f"{at}{dtype}.enabled") and config.flag(key):
            config.put("training.precision", "fp16" if dtype == "fp16" else "bf16", key)
        # 16-bit master weights beside fp32 moments are only allowed on the host.
        config.skip(f"{at}{dtype}.{dtype.replace('float', 'f')}_master_weights_and_grads")
        if config.flag(key := f"{at}{dtype}.bf16_optimizer_states"):
            config.put("training.half_states", True, key)
    config.take("training.grad_dtype", f"{at}data_types.grad_accum_dtype")
    config.take("parallel.reduce_dtype", f"{at}communication_data_type")
    if read_optimizer(config, f"{at}optimizer.type"):
        torch_adam = config.on(f"{at}optimizer.params.torch_adam")
        impl = "foreach" if torch_adam else "fused"
        config.put("training.optimizer_impl", impl, f"{at}optimizer.type")
    if config.number(f"{at}tensor_parallel.autotp_size"):
        config.take("parallel.tp", f"{at}tensor_parallel.autotp_size")
    _read_batch(config, at)
    if stage == 3:
        config.draft.unchecked.append("saving: ZeRO-3 gathers the weights of a checkpoint")
    config.pass_over(_HARMLESS, at)


def _read_persistence(config: ConfigKeys, zero: str) -> None:
    """Tensors up to a size stay gathered, until they reach a total (zero/parameter_offload.py)."""
    each, total = (
        config.key(f"{zero}stage3_{name}", zero + name) or ""
        for name in ("param_persistence_threshold", "model_persistence_threshold")
    )
    if _set(config, each) and (size := config.real(each) or 0) > _USUAL_PERSISTENCE:
        config.put(_PERSISTENCE, size, each)
        if total:
            config.unmodelled(total, "fewer weights may stay gathered", {_PERSISTENCE: 0})


def assume_overlap(config: ConfigKeys, stage: int | None) -> None:
    """`overlap_comm` is on by default at stage 3 only (DeepSpeed's zero/config.py)."""
    if str(config.given.get(ZERO, stage)) != "3":
        config.assume("parallel.overlap", False, "overlap_comm: false")


def assume_bucket(config: ConfigKeys) -> None:
    config.assume(BUCKET, _bucket_mb(_DEFAULT_BUCKET))


def settle_bucket(config: ConfigKeys, draft: Draft, at: str = "") -> None:
    """The Trainer fills an `auto` bucket with the square of the hidden size."""
    automatic = config.word(f"{at}zero_optimization.reduce_bucket_size") == "auto"
    if automatic and (model := model_of(draft)):
        draft.fields.setdefault(BUCKET, _bucket_mb(model.hidden**2))


def _bucket_mb(elements: float) -> float:
    return max(elements * _BUCKET_BYTES_PER_ELEMENT / _MIB, 1.0)


def read_offload(config: ConfigKeys, optimizer: str, params: str, stage: int | None) -> None:
    """Keys whose value is `cpu`, `nvme` or `none`. Only stage 3 offloads parameters."""
    for key, kind, least in ((optimizer, "optimizer", 1), (params, "params", 3)):
        if config.on(key) and (stage or 0) >= least:
            config.offload(key, kind)
            if config.word(key) == "nvme":
                config.unmodelled(
                    key, "offloading to disk is taken as offloading to the host", memory="none"
                )


def _read_batch(config: ConfigKeys, at: str) -> None:
    keys = {
        MICRO: f"{at}train_micro_batch_size_per_gpu",
        ACCUM: f"{at}gradient_accumulation_steps",
        GLOBAL: f"{at}train_batch_size",
    }
    sizes = {name: config.take(name, key) for name, key in keys.items() if _set(config, key)}
    if len(sizes) == len(keys) and sizes[GLOBAL] % (sizes[MICRO] * sizes[ACCUM]) == 0:
        config.put(DP, sizes[GLOBAL] // (sizes[MICRO] * sizes[ACCUM]), keys[GLOBAL])


def _set(config: ConfigKeys, key: str) -> bool:
    """`auto` leaves a value to the Trainer's arguments."""
    return config.word(key) not in ("", "auto")


def read_named(config: ConfigKeys, key: str) -> bool:
    """A key that holds a DeepSpeed config, or its path. Returns whether it does."""
    if config.under(key):
        read(config, key + ".")
    elif config.on(key):
        config.named.append(("deepspeed", str(config.values[key]).strip(), key))
    else:
        return False
    return True


def guess_missing(config: ConfigKeys, draft: Draft, kind: str, reference: str, key: str) -> None:
    """Stand in for a launcher's file that a config names and that isn't there."""
    missing = f"{key} names {shown(reference, 100)}, which was not found"
    fix = "Give that file as a further argument."
    if kind != "deepspeed":
        config.draft.warnings.append(f"{missing}, so its settings are left out. {fix}")
        return
    name = reference.lower().rpartition("/")[2]
    digit = re.search(r"(?:zero|stage|(?<![a-z])z)[-_]?([0-3])", name)
    stage = int(digit[1]) if digit else 2
    everything = ("optimizer", "params") if stage == 3 else ("optimizer",)
    offload = everything if "offload" in name and stage else ()
    own = ("activations",) * ("activations" in str(draft.fields.get(OFFLOAD)))
    fields: dict[str, Any] = {ENGINE: "deepspeed", ZERO: stage, OFFLOAD: own + offload}
    merge(draft, Draft(fields=fields, origins=dict.fromkeys(fields, Origin(reference, STAGE))))
    guess = f"ZeRO-{stage}{' with offloading' * bool(offload)}"
    config.draft.warnings.append(f"{missing}. It is taken as {guess}. {fix}")
    least, most = (stage, stage) if digit else (int(bool(offload)), 3)
    offloading = ("optimizer", "params") if most == 3 else ("optimizer",) * bool(most)
    config.ask(
        f"{missing}, so its stage and offloading are a guess ({guess}). {fix}",
        {ZERO: least, OFFLOAD: own + offload[:1]},
        {ZERO: most, OFFLOAD: own + offloading},
    )


def sharding_keys(job: Job, draft: Draft, at: str = "") -> Keys:
    keys: Keys = {at + STAGE: job.parallel.zero}
    for kind, section in (("optimizer", "offload_optimizer"), ("params", "offload_param")):
        wanted = kind in job.training.offload
        if wanted != (kind in str(draft.fields.get(OFFLOAD))):
            keys[f"{at}zero_optimization.{section}.device"] = "cpu" if wanted else "none"
    return keys


def whole_config(job: Job) -> Keys:
    """The least config that the Trainer takes for this job."""
    zero: Keys = {"stage": job.parallel.zero}
    if job.parallel.zero in (1, 2) and job.parallel.overlap is not False:
        zero["overlap_comm"] = True  # as the job was predicted
    if megabytes := job.parallel.bucket_mb:
        zero["reduce_bucket_size"] = round(megabytes * _MIB / _BUCKET_BYTES_PER_ELEMENT)
    elif job.parallel.zero == 3:
        zero["reduce_bucket_size"] = "auto"
    if job.parallel.zero == 3:  # or else only the shards are saved
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    for kind, section in (("optimizer", "offload_optimizer"), ("params", "offload_param")):
        if kind in job.training.offload:
            zero[section] = {"device": "cpu"}
    return {
        "zero_optimization": zero,
        "fp16" if "fp16" in job.training.precision else "bf16": {"enabled": "auto"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",  # or else max_grad_norm is ignored
    }


def _finish(config: ConfigKeys, draft: Draft) -> None:
    settle_bucket(config, draft)
    if "training.precision" not in draft.fields and not any(
        config.word(f"{dtype}.enabled") == "auto" for dtype in ("bf16", "fp16")
    ):
        draft.fields["training.precision"] = "fp32"
        draft.assumptions.append("DeepSpeed's default: fp32, as neither bf16 nor fp16 is enabled")


FORMAT = Format(title="DeepSpeed", framework=None, read=read, finish=_finish, harmless=_HARMLESS)
