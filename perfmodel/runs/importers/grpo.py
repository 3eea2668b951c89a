"""Jobs for the restated GRPO rows. Their step is a round of generation with all its updates, and
a job's is one update, so the time is divided among those."""

import re

from perfmodel.runs.importers.common import Fields, section_of
from perfmodel.runs.tables import Row

_NEMO_MODELS = {
    "LLAMA3.1_8B": "llama-3.1-8b",
    "DeepSeek V3": "deepseek-v3",
    "Qwen3-235B": "qwen3-235b-a22b",
    "Qwen3-30B3A": "qwen3-30b-a3b",
    "Qwen3-32B": "qwen3-32b",
}
_NEMO_ASSUMED = ("training.micro_batch", "training.recompute", "generation.memory_fraction")
_NEMO_PROMPT = 128  # its recipes train on short maths problems, and the table gives no length
_NEMO_FRACTION = 0.6  # its default
_GB200_NODE = 4


def verl(row: Row) -> Fields:
    """The policy's weights and optimizer are on the host between phases, in the FSDP rows."""
    settings = section_of(row, "settings")
    group, rank = settings.whole("responses_per_prompt"), settings.number("lora_rank")
    engine = str(settings["backend"]).split()[0]
    splits = {key: int(size) for key, size in re.findall(r"(tp|pp)(\d+)", settings["backend"])}
    is_fsdp = engine != "megatron"
    training = {
        "mean_seq_len": settings.number("mean_prompt") + settings.number("mean_response"),
        "micro_batch": settings.whole("micro_batch_per_gpu"),
        "global_batch": settings.whole("mini_batch_prompts") * group,
        "precision": "bf16-amp" if is_fsdp else "bf16",
        "lora_rank": int(rank) or None,
        "recompute": "full" if settings["checkpointing"] else "none",
        "attention": "flash",
        "loss": "fused",
    }
    generation = {
        "sleep": True,
        "memory_fraction": settings.number("rollout_memory_share"),
        "tp": settings.whole("rollout_tp"),
        "prompt_len": settings.whole("max_prompt"),
        "completion_len": settings.whole("max_response"),
        "mean_prompt_len": settings.number("mean_prompt"),
        "samples_per_prompt": group,
        "rollout_batch": settings.whole("prompts_per_step") * group,
        "offload": ["reference", *["params", "optimizer"] * is_fsdp],
        "cuda_graphs": not rank,
        "padding_free": True,
    }
    job = {
        "framework": "transformers" if is_fsdp else "megatron",
        "model": settings["model"],
        "hardware": {"gpu": settings["gpu"], "gpus": settings.whole("gpus")},
        "training": training,
        "parallel": {"engine": engine, "zero": 3 if is_fsdp else 1, **splits},
        "generation": generation,
    }
    updates = settings.whole("prompts_per_step") / settings.whole("mini_batch_prompts")
    unseen = {"outcome": "the log does not give the longest batch"}
    return {
        "job": job,
        "measured": _per_update(row, updates),
        "assumed": ["hardware.gpu", "training.precision"],
        "set_aside": unseen | dict(row.get("set_aside", {})),
    }


def nemo_rl(row: Row) -> Fields | None:
    """An off-policy row divides its GPUs between two jobs, and doesn't say how."""
    settings = section_of(row, "settings")
    if (settings["policy"], settings["algorithm"]) != ("On policy", "grpo"):
        return None
    tp, cp, ep, pp = map(int, re.findall(r"\d+", settings["training_tp_cp_ep_pp_vpp"])[:4])
    gpus, made = settings.whole("gpus"), settings.whole("samples_per_step")
    job = {
        "framework": "megatron",
        "model": settings.choice("model", _NEMO_MODELS),
        "hardware": {
            "gpu": settings["gpu"],
            "gpus": gpus,
            "nodes": gpus // _GB200_NODE if settings["gpu"] == "GB200" else None,
        },
        "training": {
            "seq_len": settings.whole("max_length"),
            "mean_seq_len": settings.number("mean_length"),
            "global_batch": settings.whole("training_batch"),
            "precision": settings["precision"],
        },
        "parallel": {"tp": tp, "cp": cp, "ep": ep, "pp": pp, "sp": True, "zero": 1},
        "generation": {
            "sleep": True,
            "memory_fraction": _NEMO_FRACTION,
            "tp": int(re.findall(r"\d+", settings["generation_tp_pp"])[0]),
            "prompt_len": _NEMO_PROMPT,
            "rollout_batch": made,
            "offload": ["params", "optimizer", "reference"],
            "padding_free": True,
        },
    }
    return {
        "job": job,
        "measured": _per_update(row, made / settings.whole("training_batch")),
        "assumed": [*_NEMO_ASSUMED, "generation.prompt_len"],
        "set_aside": {"outcome": "the micro-batch and the recomputation are not given"},
    }


def _per_update(row: Row, updates: float) -> Fields:
    measured = section_of(row, "measured")
    kept = {
        key: measured[key] for key in ("outcome", "memory_gib", "memory_kind") if key in measured
    }
    return kept | {"step_time_s": measured.number("step_time_s") / updates}
