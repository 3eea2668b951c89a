"""The GPUs of a launch script: from `#SBATCH`, `srun`, `mpirun` and PyTorch's launchers."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.merge import ACCUM, GPUS, NODES, whole_number
from perfmodel.readers.shell_marks import BRANCH, MARK
from perfmodel.spec.errors import shown
from perfmodel.spec.gpus import cards_meant
from perfmodel.spec.resolve import GPUS_PER_NODE

GPU = "hardware.gpu"
_SLURM = {
    "nodes": "--nodes|-N",
    "allocated": "--gpus|-G",
    "allocated_per_node": "--gpus-per-node|--gres",
    "allocated_per_task": "--gpus-per-task",
    "tasks": "--ntasks|--np|-np|-n",
    "tasks_per_node": "--ntasks-per-node|--tasks-per-node|-ppn|--?npernode|--map-by ppr:",
    "card": "--constraint|-C",
}
_SLURM_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "allocated": ("SLURM_GPUS",),
    "allocated_per_node": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
    "tasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "tasks_per_node": ("SLURM_NTASKS_PER_NODE",),
}
# What PyTorch's launchers call the processes on a node, the nodes, and the processes in all.
_LAUNCHERS = {
    "per_node": ("nproc_per_node", "nproc", "num_gpus", "gpus_per_node"),
    "nodes": ("nnodes", "num_nodes", "num_machines", "nodes"),
    "processes": ("num_processes",),
}
_VARIABLES = {"per_node": "NPROC_PER_NODE", "nodes": "NNODES"}  # LLaMA-Factory's and ms-swift's
_STARTS_TASKS = re.compile(r"\b(srun|mpirun|mpiexec|horovodrun)((?: +(?:-\S+(?: +[^-\s]\S*)?))*)")
_STARTS_PROCESSES = re.compile(r"torchrun|torch\.distributed|deepspeed|accelerate|swift$|megatron$")


def sbatch_counts(text: str) -> dict[str, str]:
    """Slurm reads the directives that come before the first command."""
    header = re.match(r"(?:[ \t]*(?:#.*)?\n)*", text + "\n")
    lines = re.findall(r"^#SBATCH([^#\n]*)", header[0] if header else "", re.MULTILINE)
    return _slurm_counts(" ".join(lines))


def slurm_variables(counts: Mapping[str, str]) -> dict[str, str]:
    """Those that Slurm sets for a job with these directives."""
    known = dict(counts)
    nodes = known.get("nodes", "")
    for each, total in (("tasks_per_node", "tasks"), ("allocated_per_node", "allocated")):
        if nodes.isdecimal() and known.get(each, "").isdecimal():
            known.setdefault(total, str(int(nodes) * int(known[each])))
        if nodes.isdecimal() and int(nodes) and known.get(total, "").isdecimal():
            known.setdefault(each, str(int(known[total]) // int(nodes)))
    return {
        variable: known[name]
        for name, variables in _SLURM_VARIABLES.items()
        for variable in variables
        if known.get(name, "").isdecimal()
    }


def launch_counts(
    sbatch: Mapping[str, str],
    before: list[str],
    options: dict[str, Any],
    flags: dict[str, Any],
    variables: Mapping[str, str],
) -> dict[str, Any]:
    """What `read_gpus` needs. The launcher's words and `options` come `before` the program.

    Some programs take them among their own `flags`, from which they are removed.
    """
    counts: dict[str, Any] = dict(sbatch)
    starter = " ".join(before)
    tasks = _STARTS_TASKS.search(starter)
    if tasks:
        own = _slurm_counts(tasks[2])
        if any(name.startswith("allocated") for name in own):  # a step may take part of the job's
            counts = {name: item for name, item in counts.items() if "allocated" not in name}
        counts |= own
        if tasks[1] != "srun":  # its -N is the tasks on a node, and hosts are given by name
            counts["nodes"] = sbatch.get("nodes")
    elif re.search(r"torchrun|torch\.distributed", starter):  # on this node alone, but for --nnodes
        counts["nodes"] = None
    if re.search(r"\bdeepspeed |--multi.gpu", starter) and "config_file" not in options:
        counts["takes_all"] = True
    if not tasks or _STARTS_PROCESSES.search(starter):
        counts["tasks_are_not_ranks"] = True
    if re.search(r"llamafactory-cli|\blmf\b|\b(swift|megatron|cli[./]main(\.py)?)$", starter):
        counts |= {name: variables[key] for name, key in _VARIABLES.items() if key in variables}
    if devices := options.get("gpu_ids") or variables.get("CUDA_VISIBLE_DEVICES"):
        counts["visible"] = _listed(str(devices))
    for name, keys in _LAUNCHERS.items():
        for key in keys:
            value = options.get(key) or (flags.pop(key, None) if key != "num_nodes" else None)
            if value and not (tasks and key in ("nodes", "gpus_per_node")):  # srun's are read
                counts[name] = value[0] if isinstance(value, list) else value
    if chosen := re.search(r"deepspeed.* (?:--include|-i)[= ](\S+)", starter):
        hosts = [_listed(host.partition(":")[2]) for host in chosen[1].split("@")]
        counts["nodes"] = len(hosts)
        known = all(map(str.isdecimal, hosts))
        counts["processes"] = sum(map(int, hosts)) if known else f"--include {chosen[1]}"
    elif other := re.search(r"deepspeed.* (--exclude|-e|--hostfile|-H)\b", starter):
        counts.setdefault("nodes" if "per_node" in counts else "processes", other[1])
    return counts


def read_gpus(config: ConfigKeys) -> None:
    """Put the counts of `launch_counts` into the job, or ask for what only the launch knows."""
    unknown = []

    def count(name: str) -> int | None:
        word = config.word(f"launcher.{name}")
        if word.isdecimal() and len(word) < 10:
            return int(word) or None
        if word and word not in ("gpu", "auto", "all", "-1"):  # those mean all that are visible
            unknown.append(str(config.get(f"launcher.{name}")))
        return None

    nodes = whole_number(config.given, NODES) or count("nodes")
    if gpus := count("processes"):
        unknown.clear()
    elif per_node := count("per_node"):
        gpus = per_node * (nodes or 1)
    else:
        gpus = _from_slurm(count, nodes or 1, not config.get("launcher.tasks_are_not_ranks"))
    if card := config.get("launcher.card"):
        config.put(GPU, card, "launcher.card")
    is_named = card or GPU in config.given  # else this machine's GPUs are taken, and counted
    if gpus and not unknown:
        config.put(GPUS, gpus, "launcher.processes", "launcher.per_node", "launcher.visible")
    elif (unknown or config.get("launcher.per_node")) and GPUS not in config.given and is_named:
        marks = MARK.findall(" ".join(unknown))
        cause = f"${marks[0]}" if marks else shown(unknown[0]) if unknown else "the machine"
        cause = "a branch" if BRANCH in marks else cause
        message = f"the number of GPUs depends on {cause}, which only the launch knows."
        raise config.refusal("launcher", f"{message} Give it with --gpus N.", GPUS)
    elif config.get("launcher.takes_all"):
        text = "The launcher takes every GPU of its machine, and one is assumed. Give --gpus N."
        config.ask(text, {GPUS: GPUS_PER_NODE, ACCUM: 1})
    config.put(NODES, nodes, "launcher.nodes")


def _from_slurm(
    count: Callable[[str], int | None], nodes: int, tasks_are_ranks: bool
) -> int | None:
    """Each GPU that the job has, or one for each of its tasks if a node has several."""
    tasks = count("tasks") or (count("tasks_per_node") or 1) * nodes
    per_node = count("visible") or count("allocated_per_node")
    gpus = per_node * nodes if per_node else count("allocated")
    gpus = gpus or (count("allocated_per_task") or 0) * tasks
    if tasks_are_ranks and tasks > nodes:
        return min(tasks, gpus or tasks)
    return gpus or None


def _slurm_counts(options: str) -> dict[str, str]:
    counts: dict[str, str] = {}
    for name, flags in _SLURM.items():
        pattern = rf"(?<!\S)(?:{flags})(?:[= ] *|(?<= -\w)|(?=\d))([^-\s]\S*)"
        for value in re.findall(pattern, " " + options.replace("\t", " ")):
            value = value.strip("'\"").removesuffix(":node")
            if name.startswith("allocated"):
                value, card = _resource(value)
                counts |= {"card": card} if card else {}
            if value and (name != "card" or (cards_meant(value) and "card" not in counts)):
                counts[name] = value
    return counts


def _resource(text: str) -> tuple[str, str]:
    """The count and the card in `8`, `h100:8` or `gpu:h100:8,tmpfs:10G`."""
    ours = [item for item in text.split(",") if re.match("(gres[:/])?gpu", item)]
    if not ours and (text.count(":") > 1 or re.search(r"\d[KMGT]$", text)):
        return "", ""
    parts = (ours[0] if ours else text).split(":")
    card = next((part for part in parts if not part.isdecimal() and cards_meant(part)), "")
    return parts[-1] if re.match(r"\d+$|\$", parts[-1]) else "1" * bool(ours or card), card


def _listed(devices: str) -> str:
    """How many there are in `0,1,2`. Anything else stays as it is."""
    is_list = re.fullmatch(r"(\d+|(GPU|MIG)-[\w-]+)(, ?(\d+|(GPU|MIG)-[\w-]+))*,?", devices)
    return str(len(devices.rstrip(",").split(","))) if is_list else devices or "all"
