"""What people, trainers and trackers call a run's fields, and which names deserve a question."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from perfmodel.readers.merge import GLOBAL, GPUS, MICRO, NODES
from perfmodel.runs.exchange import OWN_KEYS
from perfmodel.runs.measured import MEASURED_KEYS
from perfmodel.spec.fields import BARE_NAMES, SECTIONS
from perfmodel.spec.values import as_bool, as_float

OUTCOME = "measured.outcome"
WHOLE_JOB = "version"  # a field that only a job which perfmodel has written is likely to have
SPEEDS = tuple(f"measured.{key}" for key in MEASURED_KEYS if key.endswith("_s"))
MEMORIES = tuple(f"measured.{key}" for key in MEASURED_KEYS if key.endswith("_gib"))


class Meaning(Struct, frozen=True):
    """`field` is a dotted job field, or `measured.KEY`. `convert` gives None for no value."""

    field: str
    convert: Callable[[Any], Any] = lambda cell: cell
    times: str | None = None  # the cell is for one of these: a GPU, or a node
    otherwise: str | None = None  # where this gives no value, and no other column does
    remark: str | None = None


class Topic(Struct, frozen=True):
    """A column with one of `words` is asked about, unless its run has a field of each group."""

    what: str
    words: str
    groups: tuple[tuple[str, ...], ...]
    offer: str


# Columns that are a field's own name. A run's key wins over a job's field of the same name.
OWN_NAMES = {
    **{key: name for key, name in BARE_NAMES.items() if key != "name" and key not in OWN_KEYS},
    **{key: f"measured.{key}" for key in MEASURED_KEYS},
    "model": "model.name",
    "num_gpus": GPUS,
    "num_nodes": NODES,
    "seq_length": "training.seq_len",
    "sequence_length": "training.seq_len",
    "micro_batch_size": MICRO,
    "global_batch_size": GLOBAL,
    "gradient_accumulation_steps": "training.grad_accum",
    "gradient_checkpointing": "training.recompute",
    "zero_stage": "parallel.zero",
}
_SPLITS = {"dp": "data", "tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
_OTHER_NAMES = {
    "model.name": "model_name|model_name_or_path|model_id|base_model",
    "hardware.gpu": "(gpu|device)_(type|name|model)|accelerator_type",
    GPUS: "world_size|(n|nb|num|number|number_of|total)_?gpus?|gpus?_(count|num)|num_processes"
    "|(n|num)_devices|device_count",
    NODES: "(n|num|number|number_of)_?(nodes|machines)|node_count",
    MICRO: "mbs|micro_?(bs|bsz|batch_size)|local_batch(_size)?|device_train_microbatch_size"
    "|(train_)?(micro_)?batch(_size)?_per_(gpu|device)|per_(gpu|device)_(train_)?batch(_size)?",
    GLOBAL: "gbs|global_bs|(global|total|effective)_(train_)?batch(_size)?",
    "training.grad_accum": "gas|(grad(ient)?_)?acc(um|umulation)(_steps)?|grad_acc(_steps)?"
    "|accumulate_grad_batches",
    "training.seq_len": "seqlen|sequence_len|max_seq_length|(model_)?max_length|cutoff_len"
    "|block_size|context_length",
    "training.precision": "dtype|mixed_precision",
    "training.load_dtype": "torch_dtype",
    "training.optimizer": "optim",
    "training.recompute": "(activation|grad)_checkpointing|recompute_granularity",
    "training.attention": "attn_implementation",
    "training.compile": "torch_compile",
    "training.method": "finetuning_type|adapter",
    "training.lora_rank": "lora_r",
    **{
        f"parallel.{short}": f"({short}|{long}(_model)?_parallel(ism)?)(_size|_degree)?"
        for short, long in _SPLITS.items()
    },
    "parallel.sp": "sequence_parallel",
    "parallel.chunks": "vpp|virtual_pipeline_model_parallel_size",
    "parallel.zero": "(deepspeed|ds)_(zero_)?stage|zero_optimization_stage",
}
_SECOND = "(s|sec|secs|second|seconds)"
_STEP_TIME = "(step|iter|iteration)_time|(elapsed_)?time_per_(step|iter|iteration)"
_A_GPU = "(_per)?_(gpu|device)"
_RATES = {
    "measured.tokens_per_s": f"(train_|throughput_)?(tokens?|toks?)(_per)?_{_SECOND}",
    "measured.samples_per_s": f"(train_|throughput_)?(samples|images|seqs)(_per)?_{_SECOND}",
}
_MEMORY_WORDS = {"peak", "max", "gpu", "cuda", "torch", "mem", "memory", "vram", "used", "usage"}
_MEMORY_KINDS = {"allocated": "allocated", "alloc": "allocated", "reserved": "reserved"}
_MEMORY_KINDS |= {"device": "device", "smi": "device", "nvidia": "device"}
_IN_GIB = {"gib": 1, "gb": 1, "mib": 2**-10, "mb": 2**-10, "bytes": 2**-30}
UNFINISHED = re.compile("running|pending|queued|scheduled", re.IGNORECASE)
_TRACKERS = re.compile(r"^((params?|config|metrics?|summary|args|train|perf)[./])+")

_TOPICS = (
    Topic(
        "the outcome",
        r"status|state|result|outcome|ooms?|ok|succe\w+|fail\w*|err|errors?|exception|exit\w*|rc"
        r"|returncode|crash\w*|finished|completed?|done|fits?|valid|passed|killed|verdict",
        ((OUTCOME,),),
        "outcome, oom (true or false) or success (true or false)",
    ),
    Topic(
        "the memory",
        r"\w*mem|mem\w*|vram|hbm|alloc\w*|reserved|[gm]i?b|smi|footprint",
        (MEMORIES,),
        "allocated_gib, reserved_gib, device_gib or memory_gib, or the same in _mib or _bytes",
    ),
    Topic(
        "the speed",
        r"throughput|speed|tps|wps|tgs|latency|(step|iter\w*|it)_time|(sec|s|ms)_(per_)?(step|it\w*)"
        r"|per_sec\w*",
        (SPEEDS,),
        "step_time_s, step_time_ms, tokens_per_s, tokens_per_s_per_gpu or samples_per_s",
    ),
    Topic(
        "the batch",
        r"\w*batch\w*|bs|bsz|mbs|gbs|gas?|accum\w*",
        ((MICRO,), (GLOBAL, "training.grad_accum")),
        "micro_batch or global_batch, or grad_accum",
    ),
    Topic(
        "the layout",
        r"\w*parallel\w*|[tpdcesm]p\d*|vpp|zero\d?|[fh]sdp\d?|ddp|deepspeed|ds|shard\w*|strategy"
        r"|stages?|pipe\w*|tensor|layout|offload\w*|mesh|distributed|ulysses",
        ((WHOLE_JOB,),),
        "tp, pp, cp, ep, dp, zero, engine or offload",
    ),
    Topic("the nodes", r"n?nodes|machines|hosts|instances", ((NODES,),), "nodes or gpus_per_node"),
    Topic(
        "the number of GPUs",
        r"n?gpus?|devices?|world\w*|n?procs?|processes|ranks|n?tasks|workers|cards|chips"
        r"|accel\w*|replicas",
        ((GPUS,),),
        "gpus or gpus_per_node",
    ),
    Topic(
        "the precision", r"dtype|precision|[bf][fp]\d+|amp", (("training.precision",),), "precision"
    ),
    Topic(
        "the method",
        r"q?lora|peft|adapters?|rank",
        (("training.method", "training.lora_rank"),),
        "method or lora_rank",
    ),
    Topic(
        "the quantisation",
        r"quant\w*|[48]bit",
        (("training.quantization", WHOLE_JOB),),
        "quantization or load_in_4bit",
    ),
    Topic(
        "the recomputation",
        r"checkpointing|recomput\w*|remat\w*|(grad|act)\w*_ckpt",
        (("training.recompute",),),
        "recompute",
    ),
)
# A column with one of these is about something else than the training steps.
_ASIDE = (
    r"eval\w*|save|log|logging|hub|dataloader|cpu_mem\w*|util[a-z]*(?!_[gm]i?b)|power|temp\w*"
    r"|loss|lr"
)


def spelled(column: str) -> str:
    """`train/Peak Mem (GB)` gives peak_mem_gb."""
    name = _TRACKERS.sub("", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", column.strip()).lower())
    return re.sub(r"[\W_]+", "_", name.replace("#", "num_")).strip("_")


def own_field(column: str) -> str | None:
    """The field that a column names outright."""
    name = re.sub(r"[\s-]+", "_", column.strip().lower())
    part, _, rest = name.partition(".")
    if part == "job" and rest:
        return "model.name" if rest == "model" else rest
    return name if rest and part in (*SECTIONS, "measured") else OWN_NAMES.get(name)


def meaning_of(column: str) -> Meaning | None:
    """What a column that is no field's own name is known to hold."""
    name = spelled(column)
    field = OWN_NAMES.get(name)
    if name == "loss" or (field and field.startswith("model.") and field != "model.name"):
        return None  # the training loss; a model's name gives its sizes
    field = field or next(
        (field for field, names in _OTHER_NAMES.items() if re.fullmatch(names, name)), None
    )
    return _switch(name) or (Meaning(field) if field else _speed(name) or _memory(name))


def topic_of(column: str) -> Topic | None:
    def has(words: str) -> bool:
        return re.search(f"(^|_)({words})(_|$)", spelled(column)) is not None

    return None if has(_ASIDE) else next((topic for topic in _TOPICS if has(topic.words)), None)


def _switch(name: str) -> Meaning | None:
    def either(field: str, on: str, off: str) -> Meaning:
        return Meaning(field, lambda cell: on if as_bool(cell) else None, otherwise=off)

    if re.fullmatch("(run_|job_)?(status|state|result)|outcome", name):
        return Meaning(OUTCOME, lambda cell: None if UNFINISHED.fullmatch(str(cell)) else cell)
    if bits := re.fullmatch("load_in_([48])_?bit", name):
        kind = "nf4" if bits[1] == "4" else "int8"
        return Meaning("training.quantization", lambda cell: kind if as_bool(cell) else None)
    if re.fullmatch("(is_)?(oom|out_of_memory)", name):
        return either(OUTCOME, "oom", "ok")
    if re.fullmatch("(is_)?(success|succeeded)", name):
        return Meaning(OUTCOME, lambda cell: "ok" if as_bool(cell) else "failed")
    if name in ("bf16", "fp16"):
        return either("training.precision", name, "fp32")
    if re.fullmatch("(use_)?(lora|peft)", name):
        return either("training.method", "lora", "full")
    if re.fullmatch("(num_)?gpus_per_node|nproc_per_node", name):
        return Meaning(GPUS, times=NODES)
    return None


def _speed(name: str) -> Meaning | None:
    seconds = "measured.step_time_s"
    if re.fullmatch(f"({_STEP_TIME})_{_SECOND}|{_SECOND}(_per)?_(step|it|iter)", name):
        return Meaning(seconds)
    if re.fullmatch(f"({_STEP_TIME})_ms|ms(_per)?_(step|it|iter)", name):
        return Meaning(seconds, lambda cell: as_float(cell) / 1000)
    if re.fullmatch(_STEP_TIME, name):
        return Meaning(seconds, remark="is taken as seconds")
    if re.fullmatch(f"(train_)?(steps|it)(_per)?_{_SECOND}", name):
        return Meaning(seconds, lambda cell: 1 / rate if (rate := as_float(cell)) else None)
    for field, rate in _RATES.items():
        if re.fullmatch(rate, name):
            return Meaning(field, remark="is taken as the rate of all GPUs together")
        if re.fullmatch(rate + _A_GPU, name):
            return Meaning(field, times=GPUS)
    return None


def _memory(name: str) -> Meaning | None:
    """A peak with its unit. `gpu_memory_gb` is as often the size of the card."""
    *words, unit = name.split("_")
    kinds = {_MEMORY_KINDS[word] for word in words if word in _MEMORY_KINDS}
    others = set(words) - _MEMORY_KINDS.keys()
    is_use = (
        kinds - {"device"}
        or others & {"peak", "max", "used", "usage"}
        or not others & {"gpu", "vram"}
    )
    if unit not in _IN_GIB or not words or len(kinds) > 1 or others - _MEMORY_WORDS or not is_use:
        return None
    return Meaning(
        f"measured.{kinds.pop() if kinds else 'memory'}_gib",
        lambda cell: as_float(cell) * _IN_GIB[unit],
        remark=f"is taken as {unit[0].upper()}iB" if unit in ("gb", "mb") else None,
    )
