"""What Megatron-LM makes of a launch script's flags, or of a recipe's `MODEL_ARGS`."""

import os
import re
import shlex
import sys
import typing
from pathlib import Path

import torch
import typing_extensions
import yaml

typing.override = typing_extensions.override  # of Python 3.12

from megatron.training import arguments  # noqa: E402

arguments.get_device_arch_version = lambda: 9  # these ask the GPU
torch.cuda.get_device_capability = lambda *_: (9, 0)
BY_LAYER = "use_layer_wise_distributed_optimizer"  # set only for Muon
STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
# A script that is cut down to what decides its memory may leave these out.
NEEDED = "--max-position-embeddings 16777216 --tokenizer-type NullTokenizer"


def _words(path):
    if path.suffix == ".sh":
        return shlex.split(path.read_text().partition(".py")[2].replace("\\\n", " "), comments=True)
    words = []
    for flag, value in yaml.safe_load(path.read_text())["MODEL_ARGS"].items():
        text = "" if value is True else re.sub(r"^\[|\]$", "", str(value))
        if isinstance(value, list):
            text = " ".join(map(str, value))
        words += [] if value is False else [flag, *text.split()]
    return words


def resolve(files, job):
    os.environ["WORLD_SIZE"] = str(job["hardware"]["gpus"])
    words = _words(Path(files[0]))
    shards = {"--use-megatron-fsdp", "--use-torch-fsdp2"} & {*words}
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if shards else "1"
    sys.argv = ["pretrain_gpt.py", *NEEDED.split(), *words]
    args = arguments.validate_args(arguments.parse_args())
    zero = int(args.use_distributed_optimizer or vars(args).get(BY_LAYER, False))
    if args.use_megatron_fsdp:
        zero = STAGES[args.data_parallel_sharding_strategy]
    return {
        "model.layers": args.num_layers,
        "model.hidden": args.hidden_size,
        "model.ffn": args.ffn_hidden_size,
        "model.tied_embeddings": not args.untie_embeddings_and_output_weights,
        "model.experts": args.num_experts or 0,
        "training.seq_len": args.seq_length,
        "training.micro_batch": args.micro_batch_size,
        "training.global_batch": args.global_batch_size,
        "training.recompute": args.recompute_granularity or "none",
        "parallel.dp": args.data_parallel_size,
        "parallel.tp": args.tensor_model_parallel_size,
        "parallel.pp": args.pipeline_model_parallel_size,
        "parallel.cp": args.context_parallel_size,
        "parallel.ep": args.expert_model_parallel_size,
        "parallel.chunks": args.virtual_pipeline_model_parallel_size or 1,
        "parallel.sp": args.sequence_parallel,
        "parallel.zero": 3 if args.use_torch_fsdp2 else zero,
    }
