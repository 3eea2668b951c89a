"""What both backends of ms-swift share: the kind of job, its GPUs, its length and its data."""

import re

from perfmodel.readers.config_keys import ConfigKeys, Unmodelled
from perfmodel.readers.frameworks import swift_grpo, trainer
from perfmodel.readers.frameworks.grpo_config import REWARD_MODEL
from perfmodel.readers.merge import GPUS, NODES, SEQ_LEN, whole_number
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import NotModelled

OBJECTIVE = "training.objective"
LENGTHS = ("packing_length", "max_length")
_METHODS = ("dpo", "orpo", "simpo", "cpo", "kto", "rm", "grpo", "ppo", "gkd")
_REFUSED = {"ppo": "PPO, with a critic", "gkd": "distillation, with a teacher"}
_TASKS = {
    "causal_lm": "lm",
    "generative_reranker": "lm",
    **dict.fromkeys(("seq_cls", "embedding", "reranker", "decision"), "classification"),
}
_TOOLS = {
    **dict.fromkeys(("infer_backend", "stream"), "swift infer"),
    **dict.fromkeys(("sampler_type", "sampler_engine"), "swift sample"),
    "eval_backend": "swift eval",
    **dict.fromkeys(("to_hf", "to_mcore", "to_cached_dataset", "quant_n_samples"), "swift export"),
}
_OF_VERSION_2 = {
    "sft_type": "tuner_type",
    "model_id_or_path": "model",
    "batch_size": "per_device_train_batch_size",
    "quantization_bit": "quant_bits",
}
_UNMODELLED: Unmodelled = {
    "more": {
        "teacher_model": "a teacher model is held and run too",
        "reward_model": REWARD_MODEL,
    },
}
HARMLESS = r"""model_type model_revision local_repo_path use_hf hub_token check_model init_strategy
external_plugins custom_register_path custom_dataset_info load_args load_data_args add_version
ignore_args_error create_checkpoint_symlink new_special_tokens num_labels problem_type rope_scaling
max_model_len max_shard_size safe_serialization (ref_)?adapters ref_model(_type|_revision)?
(cached_)?(val_)?dataset dataset_(num_proc|shuffle) val_dataset_shuffle split_dataset_ratio
load_from_cache_file streaming interleave_prob stopping_strategy shuffle_buffer_size download_mode
columns strict disable_auto_column_mapping model_(name|author) lazy_tokenize max_epochs
packing_(num_proc|strategy) train_dataloader_shuffle template(_backend|_mode)? system norm_bbox
truncation_strategy agent_template use_chat_template padding_side (is_binary_)?loss_scale
response_prefix (enable|preserve)_thinking add_non_thinking_prefix disable_ignore_empty_think
(vit|aligner)_lr lora_bias enable_(dft|channel)_loss mrl_dims callbacks use_ray ray_exp_name
device_groups temperature top_[kp] min_p repetition_penalty stop_words max_new_tokens beta
loss_(type|weights) label_smoothing (rpo|ld|cpo)_alpha simpo_gamma discopop_tau f_divergence_type
(un)?desirable_weight center_rewards_coefficient calculate_KL model_kwargs ENV vit_attn_impl
vit_gradient_checkpointing_kwargs enable_npu_model_patch"""


def canonical(key: str) -> str:
    """The keys of an FSDP file, and those under a Ray job's roles, count as the file's own."""
    return re.sub(r"^(fsdp\.(?=fsdp)|train\.|rollout\.(?!gpus))", "", key.replace("-", "_"))


def is_dump(config: ConfigKeys) -> bool:
    """`args.json` has every argument, and what ms-swift derived from them."""
    return "model_info" in config.values


def read_job(config: ConfigKeys, *names: str) -> None:
    """`names` are the keys that may name the model."""
    for key, tool in _TOOLS.items():
        if config.on(key) and not config.key("launcher.swift"):
            message = f"{key} is an argument of `{tool}`, which trains nothing."
            raise config.refusal(key, f"{message} Give a training config.")
    if old := config.key(*_OF_VERSION_2):
        renamed = ", ".join(f"{key} as {new}" for key, new in _OF_VERSION_2.items())
        message = f"{old} is an argument of ms-swift 2, which is not read. Write {renamed}."
        raise config.refusal(old, message)
    config.take("model.name", *names)
    _read_gpus(config)
    # Where no limit was set, `args.json` has the model's whole context in its place.
    if f"max_model_len={config.get('max_length')}," in config.word("model_info"):
        del config.values["max_length"]
    if _read_objective(config) == "grpo":
        swift_grpo.read(config)
    else:
        _read_length(config)
    if "expandable_segments:true" in config.word(key := "ENV.PYTORCH_CUDA_ALLOC_CONF"):
        config.put("training.expandable_segments", True, key)
    config.unmodelled_by_effect(_UNMODELLED)
    config.draft.unchecked.append(trainer.UNCHECKED)
    if is_dump(config):
        config.used.update(config.values)


def pad_for_splitting(draft: Draft, multiple: int) -> None:
    """ms-swift pads a batch so that the GPUs which share it get equal parts."""
    if (length := whole_number(draft.fields, SEQ_LEN)) and length % multiple:
        draft.fields[SEQ_LEN] = length + -length % multiple


def evaluates(config: ConfigKeys) -> bool:
    has_data = any(map(config.on, ("val_dataset", "cached_val_dataset", "split_dataset_ratio")))
    return has_data and config.word("eval_strategy", "save_strategy") not in ("no", "false")


def _read_gpus(config: ConfigKeys) -> None:
    """A config's `ENV` yields to the launch. `args.json` and Ray's configs count the processes."""
    each = ("ENV.NPROC_PER_NODE", "local_world_size", "device_groups.nproc_per_node")
    per_node, total = config.number(*each), config.number("global_world_size", "gpus")
    if config.key("launcher.per_node", "launcher.processes"):
        return
    nodes = config.number("launcher.nodes", "ENV.NNODES")
    if total and per_node:
        nodes = max(total // per_node, 1)
    config.put(NODES, nodes, "launcher.nodes", "ENV.NNODES", *each)
    gpus = total or (per_node and per_node * (nodes or 1))
    config.put(GPUS, gpus, "global_world_size", "gpus", *each)


def _read_objective(config: ConfigKeys) -> str | None:
    command, key = config.word("launcher.swift"), "rlhf_type"
    method = config.choice({name: name for name in _METHODS}, key)
    if not method and (command.endswith("rlhf") or (not command and config.key("beta"))):
        config.assume(OBJECTIVE, "dpo", "rlhf_type: dpo")
    elif not method:
        config.put(OBJECTIVE, config.choice(_TASKS, "task_type"), "task_type")
        if re.search("embedding|reranker", config.word("task_type")):
            config.unmodelled("task_type", "a sample's texts are taken as one", memory="more")
    elif method in _REFUSED:
        raise NotModelled(
            f"{config.home(key).name}: {key}: this is {_REFUSED[method]}, which is not modelled. "
            "To size one model's training step, write it as a job file."
        )
    else:
        config.put(OBJECTIVE, "grpo" if method == "grpo" else "dpo", key)
    if method in ("orpo", "simpo", "cpo", "rm") or config.flag("reference_free"):
        config.put("training.reference_free", True, key)
    if method in ("kto", "rm"):
        config.unmodelled(key, "this method is taken as DPO, which needs more", memory="less")
    config.skip("task_type")
    return method


def _read_length(config: ConfigKeys) -> None:
    packs = config.flag("packing")
    config.skip("padding_free", *LENGTHS)
    if packs and config.take(SEQ_LEN, *LENGTHS):
        return
    if not config.take(SEQ_LEN, "max_length"):
        trainer.guess_length(config, "max_length")
    else:
        trainer.note_unpacked(config, "max_length")
