"""fms-acceleration's reference benchmarks: the Hugging Face Trainer, alone or under FSDP."""

from perfmodel.runs.importers import ibm_models
from perfmodel.runs.importers.common import MIB_IN_GIB, Fields, Importer, all_aside, make_run
from perfmodel.runs.tables import Row, csv_rows, each_row
from perfmodel.spec.run import GIB, Label, Run

SOURCE = "fms-acceleration"

_MISTRAL = "mistralai/Mistral-7B-v0.1"
_MIXTRAL = "mistralai/Mixtral-8x7B-v0.1"
_LLAMA_70B = "meta-llama/Llama-2-70b-hf"
_MODELS: dict[str, Fields | str] = {
    "gpt_bigcode-santacoder": ibm_models.SANTACODER,
    "Mistral-7B-v0.1": _MISTRAL,
    "Mixtral-8x7B-Instruct-v0.1": _MIXTRAL,
    "Llama-2-70b-hf": _LLAMA_70B,
    "Llama-2-70B": _LLAMA_70B,
    "Nous-Hermes-Llama2-70B": _LLAMA_70B,
    "Meta-Llama-3-8B": "meta-llama/Meta-Llama-3-8B",
    "PowerLM-3b": ibm_models.POWERLM_3B,
    "granite-3.0-3b-a800m-instruct": ibm_models.GRANITE_3B_MOE,
    "moe-7b-1b-active-shared-experts": ibm_models.GRANITE_7B_MOE,
    "granite-4.0-tiny-preview": ibm_models.GRANITE_7B_MOE,
}
_LENGTH = 4096
_UNPACKED_ACCUMULATION = 2  # scenarios-orca.yaml
_UNPACKED = "unpacked data: the longest batch is unknown"


def _run(row: Row) -> Run:
    name = row.get("model_name_or_path", _MISTRAL).rpartition("/")[2].removesuffix("-GPTQ")
    model = Row(model_name_or_path=name).choice("model_name_or_path", _MODELS)
    config, gpus = row["framework_config"], row.whole("num_gpus")
    # The files are told apart by their columns, since a user's copy may have any name.
    on_l40 = "mem_nvidia_mem_reserved" not in row
    unpacked = "epoch" not in row or "learning_rate" not in row
    training = _training(row, model is ibm_models.SANTACODER)
    assumed = ["hardware.gpu", "training.optimizer", *["training.precision"] * on_l40]
    set_aside: dict[Label, str] = {}
    if unpacked:
        training["grad_accum"] = row.get("gradient_accumulation_steps", _UNPACKED_ACCUMULATION)
        if row.has("train_runtime"):  # the Trainer counts padding among the tokens
            tokens = row.number("train_tokens_per_second") * gpus
            training["mean_seq_len"] = round(tokens / row.number("train_samples_per_second"), 1)
        assumed.append("training.seq_len")
        set_aside = {"memory": _UNPACKED, "outcome": _UNPACKED}
    if model is ibm_models.GRANITE_7B_MOE:
        assumed += ["model.layers", "model.hidden", "model.experts"]
        set_aside = all_aside("the source does not give this model's shape")
    parallel: Fields = {"zero": 3, "engine": "fsdp1"} if gpus > 1 else {}
    if model in (_MIXTRAL, ibm_models.GRANITE_3B_MOE, ibm_models.GRANITE_7B_MOE):
        training["grouped_experts"] = False  # transformers 4 loops over them
    if "scattermoe" in config:
        training["grouped_experts"] = True
        parallel["ep"] = config.partition("-ep")[2].partition("-")[0]
        if model == _MIXTRAL:  # accelerator-config.json has sync_each_batch
            parallel["unsharded_accumulation"] = False
    job = {
        "model": model,
        "hardware": {"gpu": "L40" if on_l40 else "A100-SXM4-80GB", "gpus": gpus},
        "framework": "transformers",
        "training": training,
        "parallel": parallel,
    }
    finished = row.has("train_runtime")
    last_sample = None if finished else row.optional("mem_nvidia_mem_reserved")
    measured = _measured(row, gpus) if finished else {"outcome": "oom"}
    return make_run(
        SOURCE, job, measured, assumed, set_aside, stack=config, last_sampled_mib=last_sample
    )


def _training(row: Row, santacoder: bool) -> Fields:
    config = row["framework_config"]
    autocast = row.flag("bf16") or row.flag("fp16")
    adapters = row.get("peft_method") == "lora"
    sharded = row.whole("num_gpus") > 1
    dtype = "bf16" if row.get("torch_dtype") == "bfloat16" else "fp16"
    # With mixed precision asked for, accelerate upcasts the trained FSDP shards to fp32.
    kind = "amp" if autocast and sharded and not adapters else "pure"
    fast = "foak" in config
    training: Fields = {
        "seq_len": ibm_models.SANTACODER["positions"] if santacoder else _LENGTH,
        "micro_batch": row["per_device_train_batch_size"],
        "precision": f"{dtype}-{kind}",
        "autocast": autocast,
        "optimizer_impl": "foreach",
        "recompute": "full",
        "attention": "flash",
        "loss": "chunked" if "liger" in config else "fused" if fast else "standard",
        "fused_kernels": fast and not santacoder,  # it has no RMSNorm or rotary positions to fuse
    }
    if adapters:
        training |= {
            "method": "lora",
            "lora_rank": row["r"],
            "lora_dropout": row["lora_dropout"],
            "lora_targets": ["q", "k", "v"] if santacoder else "attention",
        }
    if "bnb" in config or "gptq" in config:
        training["quantization"] = "nf4" if "bnb" in config else "gptq4"
        training["upcast_frozen"] = config.startswith("baseline") and not sharded
    return training


def _measured(row: Row, gpus: int) -> Fields:
    return {
        "outcome": "ok",
        "tokens_per_s": row.number("train_tokens_per_second") * gpus,
        "allocated_gib": row.optional("mem_peak_torch_mem_alloc_in_bytes", 1 / GIB),
        "device_gib": row.optional("mem_nvidia_mem_reserved", MIB_IN_GIB),  # despite its name
    }


IMPORTER = Importer(
    SOURCE,
    ("framework_config", "per_device_train_batch_size", "train_tokens_per_second"),
    lambda text: each_row(csv_rows(text), _run),
)
