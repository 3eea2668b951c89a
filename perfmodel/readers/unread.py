"""Formats that have no reader, and whose files would pass for another format's."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from perfmodel.spec.errors import InvalidJob

_WRITE_A_JOB = (
    "which perfmodel doesn't read. Write the job as a job file, starting with `model: NAME`."
)
_TRACE_IT = (
    "and perfmodel has no formulas for diffusion models. Call "
    "perfmodel.check(model, example_input) in Python, which traces one."
)
_NO_TRAINING = "which trains nothing. Give the config of the training job."


class Unread(NamedTuple):
    """Any one of `marks` tells a config: a key, `section.key`, or several joined by `+`.
    `command` is a pattern that tells a launch script."""

    title: str
    marks: str = ""
    command: str = ""
    advice: str = _WRITE_A_JOB


_UNREAD = (
    Unread(
        "GPT-NeoX",
        "pipe_parallel_size pipe-parallel-size init_method+output_layer_init_method+data_impl",
        r"deepy\.py",
    ),
    Unread("OLMo", "model.d_model+model.block_type model.d_model+save_folder+data.paths"),
    Unread("LLM Foundry", "train_loader parameters.train_loader", r"composer \S*train\.py"),
    Unread("LLM Foundry or OLMo", "max_duration"),
    Unread("NeMo", "exp_manager", r"\bexp_manager\.\w+="),
    Unread(
        "NeMo AutoModel", "step_scheduler dist_env", r"\bautomodel (finetune|pretrain|\S+\.yaml)"
    ),
    Unread(
        "NeMo RL",
        "policy.model_name policy.dtensor_cfg policy.megatron_cfg defaults+policy defaults+cluster "
        "defaults+grpo generation.vllm_cfg",
        r"\bpolicy\.(model_name|dtensor_cfg|megatron_cfg)\b",
    ),
    Unread("OpenRLHF", command=r"\bopenrlhf\.cli\."),
    Unread("XTuner", command=r"\bxtuner(\.v1\.| train\b|/v1/|/tools/train)"),
    Unread("slime", command=r"--actor-num-nodes\b|--rollout-num-gpus"),
    Unread("ColossalAI", command=r"\bcolossalai run\b"),
    Unread(
        "MaxText",
        "base_emb_dim base_num_decoder_layers "
        "per_device_batch_size+base_config use_sft+base_config logical_axis_rules",
        r"\b[mM]ax[tT]ext[./](\w+[./]){0,3}train\b",
    ),
    Unread("prime-rl", "orchestrator max_steps+ckpt max_steps+model.name+data", r"\buv run \w+ @"),
    Unread("VeOmni", "data.train_path+train model.model_path+train model.config_path+train"),
    Unread("Lightning's CLI", "seed_everything model.class_path+trainer"),
    Unread(
        "kohya's sd-scripts",
        "cache_latents enable_bucket network_module bucket_reso_steps general+datasets",
        r"--(network_module|enable_bucket)\b",
        _TRACE_IT,
    ),
    Unread(
        "diffusers",
        "_diffusers_version instance_prompt pretrained_model_name_or_path+resolution",
        r"--(instance_prompt|snr_gamma)\b|\btrain_(text_to_image|dreambooth|controlnet)",
        _TRACE_IT,
    ),
    Unread("mergekit", "merge_method gate_mode+experts", r"\bmergekit-\w+ ", _NO_TRAINING),
    Unread(
        "an inference server",
        "served-model-name tensor-parallel-size gpu-memory-utilization max-model-len "
        "model+max_model_len model+gpu_memory_utilization mem-fraction-static",
        r"\bvllm serve\b|\bvllm\.entrypoints\.|\bsglang\.launch_server\b",
        _NO_TRAINING,
    ),
    Unread(
        "an evaluation harness",
        "doc_to_text metric_list model_args+tasks icl_tasks eval_gauntlet",
        r"\b(lm[_-]eval|lighteval) ",
        _NO_TRAINING,
    ),
)


def refuse_unread_config(name: str, document: Mapping[str, Any]) -> None:
    if isinstance(document.get("hardware"), Mapping):  # a job file; MaxText's is a word
        return
    for kind in _UNREAD:
        for mark in kind.marks.split():
            if all(_holds(document, key) for key in mark.split("+")):
                raise InvalidJob(f"{name}: this is a config of {kind.title}, {kind.advice}")


def refuse_unread_command(name: str, text: str) -> None:
    code = re.sub(r"(?m)^[ \t]*#.*", "", text)
    for kind in _UNREAD:
        if kind.command and re.search(kind.command, code):
            raise InvalidJob(f"{name}: this script launches {kind.title}, {kind.advice}")


def _holds(document: Mapping[str, Any], key: str) -> bool:
    section, _, last = key.rpartition(".")
    within = document.get(section) if section else document
    return isinstance(within, Mapping) and last in within
