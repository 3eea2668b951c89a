"""A job with some fields changed, and those that only followed from them derived again."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from perfmodel.spec.fields import FIELDS, PARTS, coerce
from perfmodel.spec.frameworks import find_framework, settle_precision
from perfmodel.spec.job import Job
from perfmodel.spec.model import Model
from perfmodel.spec.resolve import ADAPTER_KEYS, GPUS_PER_NODE, Section, complete, empty_sections
from perfmodel.spec.resolve_model import dotted_shape, resolve_model

_CARD_KEYS = ("memory_gib", "tflops", "bandwidth_gbs", "link_gbs", "interconnect")


def revise(job: Job, change: Mapping[str, Any]) -> Job:
    """The job with some dotted fields changed, at the same global batch. `None` clears one."""
    new = empty_sections()
    for name, value in change.items():
        name = "model.name" if name == "model" else name
        if name in PARTS and value is None:
            new["model"] |= {
                field.key: None for each, field in FIELDS.items() if each.startswith(name)
            }
            continue
        checked = None if value is None and name in FIELDS else coerce(name, value)
        new[FIELDS[name].section][FIELDS[name].key] = checked
    hardware, training, parallel = _set(job.hardware), _set(job.training), _set(job.parallel)
    _forget_hardware(job, hardware, parallel, new["hardware"], new["parallel"])
    _forget_training(job, training, new["training"])
    _forget_parallel(job, training, parallel, new["training"], new["parallel"])
    return complete(
        _model(job, new["model"]) if new["model"] else job.model,
        find_framework(new[""].get("framework") or job.framework)[0],
        _overlaid(hardware, new["hardware"]),
        _overlaid(training, new["training"]),
        _overlaid(parallel, new["parallel"]),
        _generation(job, training, new),
        [],
        [],
    )


def _set(record: Struct) -> Section:
    return {key: value for key, value in asdict(record).items() if value is not None}


def _overlaid(section: Section, new: Section) -> Section:
    for key, value in new.items():
        if value is None:
            section.pop(key, None)
        else:
            section[key] = value
    return section


def _forget(section: Section, *keys: str) -> None:
    for key in keys:
        section.pop(key, None)


def _model(job: Job, new: Section) -> Model:
    shape = {} if "name" in new else dotted_shape(job.model)
    if {"hidden", "heads"} & new.keys():
        _forget(shape, "head_dim", *(["kv_heads"] * (job.model.kv_heads == job.model.heads)))
    return resolve_model(tuple(_overlaid(shape, new).items()), job.training.seq_len, job.framework)[
        0
    ]


def _generation(job: Job, training: Section, new: dict[str, Section]) -> Section:
    """The prompt and the completion follow a new `seq_len`, and it follows them."""
    old, lengths = job.generation, new["generation"].keys() & {"prompt_len", "completion_len"}
    if old is None or new["training"].get("objective", "grpo") != "grpo":
        return _overlaid({}, new["generation"])
    section = _set(old)
    if lengths and "seq_len" not in new["training"]:
        _forget(training, "seq_len", "mean_seq_len")
    elif not lengths and (new["training"].get("seq_len") or 0) > job.training.seq_len:
        _forget(section, "completion_len")
    return _overlaid(section, new["generation"])


def _forget_hardware(
    job: Job, hardware: Section, parallel: Section, new: Section, new_parallel: Section
) -> None:
    old = job.hardware
    if new.get("gpu", old.gpu) != old.gpu:
        _forget(hardware, *_CARD_KEYS)
    del parallel["dp"]
    gpus = new.get("gpus") or old.gpus
    if new_parallel.get("dp") and "gpus" not in new:
        gpus = new_parallel["dp"]
        for key in ("tp", "pp", "cp"):
            gpus *= new_parallel.get(key) or parallel[key]
        hardware["gpus"] = gpus
    if gpus != old.gpus:
        per_node = old.gpus // old.nodes if old.nodes > 1 else GPUS_PER_NODE
        del hardware["nodes"]
        if gpus % per_node == 0:
            hardware["nodes"] = gpus // per_node
        _forget(parallel, "shard_group")


def _forget_training(job: Job, training: Section, new: Section) -> None:
    old = job.training
    del training["global_batch" if new.get("grad_accum") else "grad_accum"]
    if new.get("method", "qlora") != "qlora":
        _forget(training, "quantization", "upcast_frozen", "quantize_experts")
        _forget(training, "double_quantization")
    if new.get("method") == "full":
        _forget(training, *ADAPTER_KEYS, *["train_embeddings"] * (old.method != "full"))
    if "recompute" in new:
        _forget(training, "recompute_fraction", "recompute_modules")
    if new.get("seq_len") and old.images * (old.image_tokens or 0) > new["seq_len"]:
        training["image_tokens"] = max(int(new["seq_len"] // old.images), 1)
    if new.get("precision", old.precision) != old.precision and old.fp8_scaling == "mx":
        _forget(training, "fp8_scaling")
    if new.get("seq_len") and (old.mean_seq_len or 0) > new["seq_len"]:
        _forget(training, "mean_seq_len")


def _forget_parallel(
    job: Job, training: Section, parallel: Section, new_training: Section, new: Section
) -> None:
    old = job.parallel
    if new.get("pp", old.pp) != old.pp:
        _forget(parallel, "first_stage_layers", "last_stage_layers", "stage_layers")
    if new.get("chunks", old.chunks) != old.chunks and len(old.stage_layers) != old.pp:
        _forget(parallel, "stage_layers")
    if new.get("tp", old.tp) != old.tp:
        _forget(parallel, "etp")
    if new.get("zero", old.zero) != old.zero or new_training.get("offload"):
        zero = new.get("zero", old.zero) or 0
        suits = {"deepspeed": True, "megatron": zero < 2, "ddp": False}.get(old.engine, zero >= 2)
        if not suits:
            del parallel["engine"]
    # A precision that only followed from the engine and the method follows the new ones.
    was = job.training
    dtype = was.precision.partition("-")[0]
    usual = settle_precision(dtype, job.framework, old.engine, was.method, was.load_dtype)
    if dtype != was.precision and (usual == was.precision or new.get("engine") == "deepspeed"):
        training["precision"] = dtype
