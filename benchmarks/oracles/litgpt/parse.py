"""What litgpt makes of a config. `setup` runs its checks, with no checkpoint and no launch."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml
from jsonargparse import ArgumentParser
from litgpt import pretrain
from litgpt.finetune import full, lora

OUTSIDE = """L Config Tokenizer BitsandbytesPrecision ModelParallelStrategy FSDPStrategy main
auto_download_checkpoint check_valid_checkpoint_dir choose_logger capture_hparams"""
PRECISIONS = {"bf16-true": "bf16-pure", "bf16-mixed": "bf16-amp", "16-mixed": "fp16-amp"}


def resolve(files: list[str], job: dict[str, Any]) -> dict[str, Any]:
    written = yaml.safe_load(Path(files[0]).read_text())
    written.pop("data", None)  # its classes need packages of their own
    written["devices"] = job["hardware"]["gpus"] // written.get("num_nodes", 1)
    command = lora if "lora_r" in written else full if "checkpoint_dir" in written else pretrain
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(command.setup, skip={"data"})
    arguments = parser.instantiate_classes(parser.parse_object(written))
    with ExitStack() as stack:
        for name in OUTSIDE.split():
            stack.enter_context(patch.object(command, name, create=True))
        command.setup(**arguments)
    train, gpus = arguments.train, job["hardware"]["gpus"]
    adapters = "qlora" if arguments.get("quantize") else "lora"
    values = {
        "training.seq_len": train.max_seq_length,
        "training.micro_batch": train.micro_batch_size,
        "training.precision": PRECISIONS.get(arguments.precision),
        "training.method": adapters if command is lora else "full",
        "training.lora_rank": arguments.get("lora_r"),
        "training.lora_dropout": arguments.get("lora_dropout"),
    }
    if "4" in (arguments.get("quantize") or ""):
        values["training.double_quantization"] = arguments.quantize.endswith("-dq")
    if train.global_batch_size >= train.micro_batch_size * gpus:
        values["training.grad_accum"] = train.gradient_accumulation_iters(gpus)
    return {name: value for name, value in values.items() if value is not None}
