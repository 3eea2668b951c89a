"""The command by which each framework trains from its config, as `collect --command` takes it."""

import shlex

from perfmodel.readers.own_files import OwnFiles
from perfmodel.spec.job import Job

_YOURS = "YOUR_SCRIPT"


def launch_command(files: OwnFiles, job: Job) -> str | None:
    """None for a job file, which no framework reads."""
    per_node = job.hardware.gpus // job.hardware.nodes
    torchrun = f"torchrun --nproc_per_node {per_node}"
    if files.main.is_script:
        only_flags = not files.main.data["launcher"]["command"]
        if only_flags and files.config.format == "megatron":
            return f"xargs -a {{config}} {torchrun} pretrain_gpt.py"
        return "bash {config}"
    accelerate = [shlex.quote(each.name) for each in files.given if each.format == "accelerate"]
    method = job.training.objective if job.training.objective in ("dpo", "grpo") else "sft"
    trl = f"trl {method} --config {{config}}"
    if accelerate:
        trl += f" --accelerate_config {accelerate[0]}"
        if job.hardware.nodes > 1:
            trl += " --machine_rank {node_rank} --main_process_ip {master_addr}"
            trl += " --main_process_port {master_port}"
    elif job.hardware.gpus > 1:
        trl += f" --nproc_per_node {per_node}"
    # Only torchrun finds the other nodes by itself.
    axolotl = "axolotl train {config}" + " --launcher torchrun" * (job.hardware.nodes > 1)
    is_yaml_cfg = "language_model" in files.config.data
    commands = {
        "axolotl": axolotl,
        "llama-factory": "USE_MCA=1 " * (job.framework == "megatron")
        + "llamafactory-cli train {config}",
        "llama-factory-v1": "USE_V1=1 llamafactory-cli train {config}",
        "swift": _swift("swift", job),
        "swift-megatron": _swift("megatron", job),
        "trl": trl,
        "trainer": f"{torchrun} {_YOURS} {{config}}",
        "torchtune": f"tune run {_torchtune_recipe(job)} --config {{config}}",
        "torchtitan": f"{torchrun} -m torchtitan.train --job.config_file {{config}}",
        "nanotron": f"{torchrun} run_train.py --config-file {{config}}",
        "litgpt": f"litgpt {_litgpt_recipe(files, job)} --config {{config}}",
        # Hydra takes a config by its folder and its name.
        "verl": 'sh -c \'python3 -m verl.trainer.main_ppo --config-path "$(dirname "$0")" '
        '--config-name "$(basename "$0")"\' {config}',
        "megatron": f"{torchrun} pretrain_gpt.py --yaml-cfg {{config}}"
        if is_yaml_cfg
        else f"{_YOURS} {{config}}",
    }
    return commands.get(files.draft.formats[0])


def _swift(program: str, job: Job) -> str:
    nodes = job.hardware.nodes
    others = f"NNODES={nodes} NODE_RANK={{node_rank}} MASTER_ADDR={{master_addr}} "
    others += "MASTER_PORT={master_port} "
    method = "rlhf" if job.training.objective in ("dpo", "grpo") else "sft"
    processes = f"NPROC_PER_NODE={job.hardware.gpus // nodes}"
    return f"{others * (nodes > 1)}{processes} {program} {method} {{config}}"


def _torchtune_recipe(job: Job) -> str:
    weights = "full" if job.training.method == "full" else "lora"
    recipe = f"{weights}_{'dpo' if job.training.objective == 'dpo' else 'finetune'}"
    if job.hardware.gpus == 1:
        return f"{recipe}_single_device"
    nodes = job.hardware.nodes
    return f"--nnodes {nodes} --nproc_per_node {job.hardware.gpus // nodes} {recipe}_distributed"


def _litgpt_recipe(files: OwnFiles, job: Job) -> str:
    if "checkpoint_dir" not in files.config.data:
        return "pretrain"
    return "finetune_full" if job.training.method == "full" else "finetune_lora"
