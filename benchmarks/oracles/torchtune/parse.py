"""What torchtune makes of a config: it has no schema, so each recipe's source says what is read."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torchtune import config

RECIPES = Path(find_spec("torchtune").origin).parents[1] / "recipes"
CHECKED = ("model", "optimizer", "loss", "tensor_parallel_plan")


def resolve(files: list[str], job: dict[str, Any]) -> dict[str, Any]:
    cfg = OmegaConf.load(files[0])
    parts = {key: cfg[key] for key in CHECKED if key in cfg}
    if cfg.optimizer._component_.startswith("bitsandbytes"):  # it needs a GPU
        del parts["optimizer"]
    if "Linear" in cfg.loss._component_:  # the repository's own configs are ahead of the release
        del parts["loss"]
    config.validate(OmegaConf.create(parts))
    builder = cfg.model._component_.rpartition(".")[2]
    adapted, quantised = "lora_" in builder, "qlora_" in builder or cfg.model.get("quantize_base")
    task = "dpo" if "rlhf" in cfg.loss._component_ else "finetune"
    place = "distributed" if job["hardware"]["gpus"] > 1 else "single_device"
    source = (RECIPES / f"{'lora' if adapted else 'full'}_{task}_{place}.py").read_text()

    def read(key: str, default: object = False) -> Any:
        is_read = re.search(rf'cfg\.(get\(\s*")?{key}\b', source)
        return cfg.get(key, default) if is_read else default

    offload = ["activations"] * read("enable_activation_offloading")
    offload += ["optimizer", "params"] * read("fsdp_cpu_offload")
    recomputes = read("enable_activation_checkpointing") or read("ac_mode")
    values = {
        "training.seq_len": cfg.tokenizer.get("max_seq_len"),
        "training.micro_batch": read("batch_size"),
        "training.grad_accum": read("gradient_accumulation_steps", 1),
        "training.method": "qlora" if quantised else "lora" if adapted else "full",
        "training.lora_rank": cfg.model.get("lora_rank"),
        "training.recompute": "full" if recomputes else "none",
        "training.offload": offload,
        "training.optimizer_in_backward": read("optimizer_in_bwd"),
        "parallel.tp": read("tensor_parallel_dim", 1),
        "parallel.cp": read("context_parallel_dim", 1),
    }
    if place == "distributed":
        values["parallel.zero"] = 3 if read("fsdp_reshard_after_forward", True) else 2
    return {name: value for name, value in values.items() if value is not None}
