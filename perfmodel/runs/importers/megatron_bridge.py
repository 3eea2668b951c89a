"""NVIDIA's performance summaries of Megatron Bridge: tuned runs on DGX systems."""

import re

from perfmodel.runs.importers.common import Fields, Importer, make_run
from perfmodel.runs.tables import Row, each_row, markdown_rows
from perfmodel.spec.run import Run

SOURCE = "megatron-bridge-perf"

_RATE = "Tokens / sec / GPU"
_MODELS = {
    "LLAMA3_8B": "meta-llama/Meta-Llama-3-8B",
    "LLAMA3_70B": "meta-llama/Meta-Llama-3-70B",
    "LLAMA3.1_405B": "meta-llama/Llama-3.1-405B",
    "DeepSeekV3": "deepseek-ai/DeepSeek-V3",
    "GPT OSS 120B": "openai/gpt-oss-120b",
    "Qwen3_30B_a3B": "Qwen/Qwen3-30B-A3B",
    "Qwen3_235B_a22B": "Qwen/Qwen3-235B-A22B",
    "Kimi_K2": "moonshotai/Kimi-K2-Instruct",
}
_GPUS_PER_NODE = {"H100": 8, "B200": 8, "B300": 8, "GB200": 4, "GB300": 4}
_BY_TENSOR: Fields = {"precision": "fp8", "fp8_scaling": "tensor"}
_BY_BLOCK: Fields = {"precision": "mxfp8"}
_PRECISIONS: dict[str, Fields] = {
    "BF16": {"precision": "bf16-master"},
    "FP8": _BY_TENSOR,
    "FP8-CS": _BY_TENSOR,
    "MXFP8": _BY_BLOCK,
    "FP8-MX": _BY_BLOCK,
    "NVFP4": {"precision": "fp4"},
}
# A value in parentheses belongs to a second run, with another FP8 recipe. Only the first is read.
_ASIDES = re.compile(r" ?(\(.*|\[\^.*)")
_ASSUMED = (
    *("training.recompute", "training.attention", "training.loss", "training.optimizer"),
    *("parallel.sp", "parallel.overlap", "parallel.tp_overlap", "parallel.reduce_dtype"),
)
_UNSTATED = "the tables leave out each recipe's recomputation and offloading, which made it fit"


def _run(cells: Row) -> Run | None:
    row = Row((key, _ASIDES.sub("", cell)) for key, cell in cells.items() if cell != "n/a")
    kind, _, title = row.get("####", "").partition(": ")
    row.setdefault(kind, title)  # the heading names the model or the system
    if _RATE not in row or row["Model"] not in _MODELS:
        return None
    gpu, gpus = row["System"].removeprefix("DGX-"), row.whole("#-GPUs")
    per_node = Row(System=gpu).choice("System", _GPUS_PER_NODE)
    assumed = [*_ASSUMED, *["training.precision"] * ("Precision" not in row)]
    row.setdefault("Precision", "FP8")
    training = row.choice("Precision", _PRECISIONS) | {
        "seq_len": row["Sequence Length"],
        "micro_batch": row["MBS"],
        "global_batch": row["GBS"],
        "attention": "flash",
        "loss": "fused",
        "grad_dtype": "bf16",  # perf_recipes/_common.py turns grad_reduce_in_fp32 off
    }
    if "LoRA" in row.get("###", ""):
        training |= {"method": "lora", "lora_rank": 32, "lora_targets": ["q", "k", "v"]}
        assumed += ["training.lora_rank", "training.lora_targets"]
    parallel: Fields = {key: row.get(key.upper()) for key in ("tp", "pp", "cp", "ep")} | {
        "chunks": row.get("VP"),
        "engine": "megatron",
        "zero": 3 if row.optional("FSDP") else 1,
        "sp": True,
        "overlap": True,
        "tp_overlap": row.whole("TP") > 1,
        "reduce_dtype": "bf16",
    }
    if row.whole("TP") > 1 and (row.optional("EP") or 1) > 1:
        parallel["etp"] = 1
        assumed.append("parallel.etp")
    job = {
        "model": _MODELS[row["Model"]],
        "hardware": {"gpu": gpu, "gpus": gpus, "nodes": -(-gpus // per_node)},
        "framework": "megatron",
        "training": training,
        "parallel": parallel,
    }
    measured = {"outcome": "ok", "tokens_per_s": row.number(_RATE) * gpus}
    return make_run(SOURCE, job, measured, assumed, {"outcome": _UNSTATED}, stack=row.get("##"))


IMPORTER = Importer(
    SOURCE,
    (_RATE, "#-GPUs"),
    lambda text: each_row(markdown_rows(text), _run),
    "the Nemotron and DeepSeek V4 rows, whose layers are not those of any family here",
)
