"""A sample of IBM's LLMFineTuningBench: the Hugging Face Trainer, alone or under FSDP."""

from perfmodel.runs.importers import ibm_models
from perfmodel.runs.importers.common import MIB_IN_GIB, Fields, Importer, make_run
from perfmodel.runs.tables import Row, csv_rows, each_row
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.run import Run

SOURCE = "ibm-finetuning-sample"

_MODELS: dict[str, Fields | str] = {
    "llama-7b": "meta-llama/Llama-2-7b-hf",
    "llama3-8b": "meta-llama/Meta-Llama-3-8B",
    "llama3.1-8b": "meta-llama/Llama-3.1-8B",
    "llama3.1-70b": "meta-llama/Llama-3.1-70B",
    "llama3.2-1b": "meta-llama/Llama-3.2-1B",
    "llama3.2-3b": "meta-llama/Llama-3.2-3B",
    "mistral-7b-v0.1": "mistralai/Mistral-7B-v0.1",
    "mixtral-8x7b-instruct-v0.1": "mistralai/Mixtral-8x7B-v0.1",
    "granite-3.1-2b": ibm_models.GRANITE_2B,
    "granite-3.1-8b-instruct": ibm_models.GRANITE_8B,
    "granite-3.3-8b": ibm_models.GRANITE_8B,
    "granite-8b-code-base": ibm_models.GRANITE_8B_CODE,
    "granite-3.1-3b-a800m-instruct": ibm_models.GRANITE_3B_MOE,
    "granite-13b-v2": ibm_models.GRANITE_13B,
}
_TOTAL_MIB = {"NVIDIA-A100-SXM4-80GB": 81920, "NVIDIA-A100-80GB-PCIe": 81920, "L40S": 46068}
_METHODS: dict[str, Fields] = {
    "full": {"method": "full"},
    "lora": {"method": "lora"},
    "gptq-lora": {"method": "qlora", "quantization": "gptq4", "upcast_frozen": False},
}
_ACCUMULATION = 4
_ADAPTERS = {"lora_rank": 4, "lora_dropout": 0.05}  # the dropout is fms-hf-tuning's default


def _run(row: Row) -> Run:
    model, gpus = row.choice("model_name", _MODELS), row.whole("number_gpus")
    fast = row.flag("fast_kernels")
    training = row.choice("method", _METHODS) | {
        "seq_len": row["tokens_per_sample"],
        "micro_batch": row.whole("batch_size") / gpus,
        "grad_accum": _ACCUMULATION,
        "precision": row.choice("torch_dtype", {"bfloat16": "bf16-pure", "float16": "fp16-pure"}),
        "autocast": row["method"] == "gptq-lora",  # its kernels need fp16=True
        "optimizer_impl": "foreach",
        "recompute": "full",
        "attention": "flash",
        "loss": "fused" if fast else "standard",
        "fused_kernels": fast,
    }
    assumed = ["training.loss", "training.fused_kernels"] if fast else []
    if training["method"] != "full":
        # GPTBigCode's c_attn makes q, k and v, and c_proj names both of its output matrices.
        bigcode = model is ibm_models.GRANITE_13B
        training |= _ADAPTERS | {"lora_targets": ["q", "k", "v", "o", "down"] if bigcode else "qv"}
        assumed.append("training.lora_dropout")
    if model is ibm_models.GRANITE_3B_MOE or "Mixtral" in model:
        training["grouped_experts"] = False  # transformers 4 loops over them
    if model is ibm_models.GRANITE_13B:
        assumed += ["model.layers", "model.hidden", "model.ffn"]
    job = {
        "model": model,
        "hardware": {"gpu": row["gpu_model"], "gpus": gpus},
        "framework": "transformers",
        "training": training,
        "parallel": {"zero": 3, "engine": "fsdp1"} if gpus > 1 else {},
    }
    measured: Fields = {"outcome": "oom"}
    if row.flag("is_valid"):
        total = row.choice("gpu_model", _TOTAL_MIB) * MIB_IN_GIB
        used = row.optional("gpu_memory_utilization_peak", total / 100)
        # Full GPUs read 100%, so the figure counts what the driver keeps for itself.
        drivers = total - find_gpu(row["gpu_model"])[0].memory_gib
        measured = {
            "outcome": "ok",
            "tokens_per_s": row.optional("dataset_tokens_per_second"),
            "device_gib": used and used - drivers,
        }
    return make_run(
        SOURCE,
        job,
        measured,
        assumed,
        stack=row["fms_hf_tuning_version"],
        reentrant_checkpointing=row.flag("reentrant_checkpointing"),
    )


IMPORTER = Importer(
    SOURCE,
    ("fms_hf_tuning_version", "gpu_memory_utilization_peak", "near_char"),
    lambda text: each_row(csv_rows(text), _run),
)
