"""ms-swift's arguments classes, with their checks. What needs a GPU or a server is replaced.

A script runs in a restricted bash, whose only programs are `expr` and stand-ins for ms-swift's.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

_ABSENT = """megatron megatron.core megatron.core.transformer.enums mcore_bridge mcore_bridge.model
swift.megatron.init swift.megatron.utils apex"""
sys.modules |= {name: mock.MagicMock(__version__="0.16.1") for name in _ABSENT.split()}
sys.modules["megatron"].core = sys.modules["megatron.core"]

from swift import arguments  # noqa: E402
from swift.cli.main import parse_yaml_args  # noqa: E402
from swift.megatron import arguments as megatron  # noqa: E402
from swift.trainers import TrainerFactory  # noqa: E402
from swift.utils import is_mp, parse_args  # noqa: E402

CLASSES = {
    "swift sft": arguments.SftArguments,
    "swift pt": arguments.PretrainArguments,
    "swift rlhf": arguments.RLHFArguments,
    "megatron sft": megatron.MegatronSftArguments,
    "megatron pt": megatron.MegatronPretrainArguments,
    "megatron rlhf": megatron.MegatronRLHFArguments,
}
VARIABLES = ("NPROC_PER_NODE", "NNODES", "CUDA_VISIBLE_DEVICES")
HOME = Path(tempfile.mkdtemp(dir=".")).absolute()
BASH = shutil.which("bash")
(HOME / "expr").symlink_to(shutil.which("expr"))
for program in ("swift", "megatron"):
    words = " ".join(f'"${name}"' for name in VARIABLES)
    (HOME / program).write_text(f"#!{BASH}\nprintf '%s\\0' @call {words} {program} \"$@\" @end\n")
    (HOME / program).chmod(0o755)
MODEL = {"model_type": "qwen2", "torch_dtype": "bfloat16", "max_position_embeddings": 32768}
(HOME / "config.json").write_text(json.dumps(MODEL))


def _world(*_):
    return int(os.environ["_PATCH_WORLD_SIZE"])


def _training_arguments(args, make=TrainerFactory.get_training_args):
    with mock.patch.object(args, "deepspeed", None):  # its plugin needs DeepSpeed itself
        return make(args)


_MEGATRON = "swift.megatron.arguments"
for target, stand_in in {
    "swift.model.model_meta.safe_snapshot_download": lambda *_, **__: str(HOME),
    "swift.utils.get_device_count": lambda: int(os.environ["CARDS"]),
    "swift.trainers.TrainerFactory.get_training_args": _training_arguments,
    "transformers.training_args.is_torch_bf16_gpu_available": lambda: True,
    "transformers.TrainingArguments.world_size": property(_world),
    f"{_MEGATRON}.megatron_args.initialize_megatron": lambda a: setattr(a, "world_size", _world()),
    f"{_MEGATRON}.megatron_args.AttnBackend": {n: n for n in ("flash", "fused", "unfused", "auto")},
    f"{_MEGATRON}.MegatronArguments._check_bridge_backend": mock.Mock(),
    f"{_MEGATRON}.sft_args.init_process_group": mock.Mock(),
    "swift.arguments.sft_args.require_version": mock.Mock(),
    "swift.arguments.rlhf_args.set_default_ddp_config": mock.Mock(),
    "swift.arguments.RLHFArguments._init_external_vllm": mock.Mock(),
    "swift.arguments.BaseArguments._import_external_plugins": mock.Mock(),
    "swift.arguments.SftArguments._init_swanlab": mock.Mock(),
}.items():
    mock.patch(target, stand_in).start()


def _command(path, job):
    if not path.endswith(".sh"):
        program = "megatron" if job["framework"] == "megatron" else "swift"
        return [program, "rlhf" if job["training"]["objective"] in ("dpo", "grpo") else "sft", path]
    done = subprocess.run(
        [BASH, "-r", path], env={"PATH": str(HOME)}, capture_output=True, text=True, timeout=10
    )
    for call in done.stdout.split("@call\0")[1:]:
        words = call.partition("\0@end")[0].split("\0")
        if " ".join(words[len(VARIABLES) :][:2]) in CLASSES:
            os.environ |= {name: word for name, word in zip(VARIABLES, words, strict=False) if word}
            return words[len(VARIABLES) :]
    raise ValueError("the script runs neither `swift` nor `megatron`")


def resolve(files, job):
    program, action, *words = _command(files[0], job)
    parse_yaml_args(words)
    hardware, is_spread = job["hardware"], job["parallel"].get("schedule") == "sequential"
    cards = hardware["gpus"] // hardware["nodes"]
    processes = int(os.environ.get("NPROC_PER_NODE", 1)) if is_spread else cards
    os.environ["CARDS"], os.environ["LOCAL_WORLD_SIZE"] = str(cards), str(processes)
    os.environ["_PATCH_WORLD_SIZE"] = str(processes * hardware["nodes"])
    words += ["--output_dir", str(HOME / "out"), "--add_version", "false"]
    args, left = parse_args(CLASSES[f"{program} {action}"], [*map(str, words)])
    if left:
        raise ValueError(f"remaining_argv: {left}")
    own = _of_megatron(args) if program == "megatron" else _of_the_trainer(args)
    return _of_both(args, "--max_length" in words) | own


def _of_both(args, is_limited):
    method = getattr(args, "rlhf_type", None)
    adapted = "lora" if args.quant_method is None else "qlora"
    values = {"training.method": "full" if args.tuner_type == "full" else adapted}
    if args.tuner_type != "full":
        values["training.lora_rank"] = args.lora_rank
        values["training.lora_dropout"] = args.lora_dropout
    if method:
        values["training.objective"] = "grpo" if method == "grpo" else "dpo"
    if method != "grpo":
        is_padded = args.sequence_parallel_size > 1
        length = args.packing_length if args.packing else args.max_length
        return values | ({"training.seq_len": length} if is_limited and not is_padded else {})
    values["training.reference_free"] = args.beta == 0
    values["generation.samples_per_prompt"] = args.num_generations
    values["generation.engine"] = "vllm" if args.use_vllm else "transformers"
    if (
        not args.vllm_max_model_len
        or args.max_length + args.max_completion_length <= args.vllm_max_model_len
    ):
        values["generation.completion_len"] = args.max_completion_length
        values |= {"generation.prompt_len": args.max_length} if is_limited else {}
    if args.use_vllm:
        values["generation.colocated"] = args.vllm_mode == "colocate"
    if args.vllm_mode == "colocate":
        values["generation.sleep"] = args.sleep_level > 0
        values["generation.memory_fraction"] = args.vllm_gpu_memory_utilization
        values["generation.tp"] = args.vllm_tensor_parallel_size
        offload = ["optimizer"] * args.offload_optimizer + ["params"] * args.offload_model
        values["generation.offload"] = {"any": [offload, offload[::-1]]}
    return values


def _rollout(completions, batch):
    return {"generation.rollout_batch": {"any": [completions, *[None] * (completions == batch)]}}


def _of_the_trainer(args):
    made, zero = args.training_args, (args.deepspeed or {}).get("zero_optimization", {})
    kinds = {"offload_optimizer": "optimizer", "offload_param": "params"}
    recomputes = made.gradient_checkpointing or (made.fsdp_config or {}).get(
        "activation_checkpointing"
    )
    attention = "flash" if "flash" in (args.attn_impl or "") else args.attn_impl or "sdpa"
    evaluates = made.eval_strategy != "no"
    values = {
        "training.micro_batch": made.per_device_train_batch_size,
        "training.grad_accum": made.gradient_accumulation_steps,
        "training.eval_batch": made.per_device_eval_batch_size if evaluates else None,
        "training.recompute": "full" if recomputes else "none",
        "training.attention": attention,
        "training.fused_kernels": {"any": [True] if made.use_liger_kernel else [None, False]},
        "training.offload": [
            kind for key, kind in kinds.items() if zero.get(key, {}).get("device") == "cpu"
        ],
        "parallel.engine": "deepspeed" if zero else "fsdp2" if args.fsdp else "ddp",
        "parallel.zero": zero.get("stage", 3 if args.fsdp else 0),
        "parallel.cp": args.sequence_parallel_size,
        "parallel.schedule": "sequential" if is_mp() else "1f1b",
    }
    if zero:
        values["parallel.overlap"] = zero["overlap_comm"]
    if "8bit" in made.optim:
        values["training.optimizer"] = "paged-" * ("paged" in made.optim) + "adamw-8bit"
    if getattr(args, "rlhf_type", None) == "grpo":
        batch = made.per_device_train_batch_size * made.gradient_accumulation_steps * _world()
        values |= _rollout(made.generation_batch_size, batch)
    return values


def _of_megatron(args):
    values = {
        "training.micro_batch": args.micro_batch_size,
        "training.global_batch": args.global_batch_size,
        "training.recompute": args.recompute_granularity or "none",
        "parallel.dp": args.data_parallel_size,
        "parallel.tp": args.tensor_model_parallel_size,
        "parallel.pp": args.pipeline_model_parallel_size,
        "parallel.cp": args.context_parallel_size,
        "parallel.ep": args.expert_model_parallel_size,
        "parallel.sp": args.sequence_parallel,
        "parallel.chunks": args.virtual_pipeline_model_parallel_size or 1,
        "parallel.zero": int(args.use_distributed_optimizer or args.optimizer == "dist_muon"),
    }
    if args.rlhf_type == "grpo":
        values |= _rollout(args.generation_batch_size, args.global_batch_size)
    return values
