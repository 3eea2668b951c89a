"""Which of TRL's trainers a config is for. The script decides, and the file only hints at it."""

import re

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks import trainer
from perfmodel.readers.frameworks.grpo_config import (
    COLOCATED,
    MODEL_LEN,
    GrpoKeys,
    read_grpo,
    settle_grpo,
)
from perfmodel.spec.draft import Draft

ONLINE = ("grpo", "rloo")
GRPO_KEYS = GrpoKeys(renamed={"vllm_max_model_length": "vllm_max_model_length vllm_max_model_len"})
_LONG_CONTEXT = 131_072
_METHODS = r"(?<![a-z])(sft|online.?dpo|dpo|orpo|cpo|simpo|kto|reward|grpo|gspo|rloo)(?![a-z])"
_NOT_MODELLED = {
    "num_ppo_epochs reward_model_path rloo_k": "PPO or one of its kin",
    "missing_eos_penalty judge": "online DPO or one of its kin",
    "lmbda": "on-policy distillation",
}
_OF_ONLINE = """num_generations use_vllm vllm_mode reward_funcs generation_batch_size
steps_per_generation num_iterations scale_rewards epsilon_high"""
_PAIRED = "beta max_prompt_length precompute_ref_log_probs rpo_alpha simpo_gamma cpo_alpha"
_SUPERVISED = ("packing", "dataset_text_field", "max_seq_length")
_DPO_LOSSES = ("sigmoid", "hinge", "ipo", "apo_zero", "apo_down", "robust")
_GRPO_LOSSES = ("grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo")
_DROPPED = ("torch_dtype", "max_seq_length", "max_seq_len", "max_prompt_length", "use_liger_loss")


def is_older(config: ConfigKeys) -> bool:
    """Whether it has keys that TRL 1.0 had dropped."""
    return not config.values.keys().isdisjoint((*_DROPPED, "vllm_device"))


def _named(config: ConfigKeys) -> str | None:
    path = config.sources[0].path
    places = [config.word("launcher.command"), config.word("output_dir").rpartition("/")[2]]
    places += [config.word("hub_model_id"), *(path.absolute().parts[:-3:-1] if path else ())]
    named = (found[-1] for place in places if (found := re.findall(_METHODS, place.lower())))
    return next(named, None)


def online_mark(config: ConfigKeys) -> str | None:
    """The key that shows a trainer which generates."""
    values, named = config.values, _named(config)
    marks = [key for key in _OF_ONLINE.split() if key in values]
    marks += ["loss_type"] * (str(values.get("loss_type")) in _GRPO_LOSSES)
    if values.keys().isdisjoint(("max_length", *_SUPERVISED)):
        marks += ["max_completion_length"] * ("max_completion_length" in values and not named)
        marks += ["output_dir"] * (named in (*ONLINE, "gspo"))
    return next(iter(marks), None)


def read_method(config: ConfigKeys, trl: bool) -> str:
    for keys, method in _NOT_MODELLED.items():
        for sign in filter(config.on, keys.split()):
            trainer.refuse_generation(config, sign, method)
    named, key = _named(config), online_mark(config)
    if named and named.startswith("online"):
        trainer.refuse_generation(config, key or "output_dir", "online DPO")
    if key is None:
        return _read_offline(config, trl, None if named in (*ONLINE, "gspo") else named)
    if config.on(teacher := "teacher_model_name_or_path"):
        trainer.refuse_generation(config, teacher, "on-policy distillation")
    method = "rloo" if named == "rloo" or "normalize_advantages" in config.values else "grpo"
    _read_online(config, method, key)
    return method


def _read_online(config: ConfigKeys, method: str, key: str) -> None:
    older = is_older(config)
    defaults = {"vllm_mode": "server", "max_completion_length": 256} if older else {}
    defaults |= {"num_generations": 2, "beta": 0.05} if method == "rloo" else {}
    read_grpo(config, GrpoKeys(renamed=GRPO_KEYS.renamed, defaults=defaults), key)
    config.skip("vllm_device", "vllm_dtype")
    if COLOCATED in config.defaults:
        config.ask(
            "vllm_mode is left out: today's TRL runs vLLM on the training GPUs, and older "
            "versions call a server. Write colocate or server.",
            {COLOCATED: older},
        )
    if older and method == "grpo" and "beta" not in config.values:
        config.ask(
            "beta is left out: TRL before 0.18 had a KL term, and so a reference. Write it out.",
            {"training.reference_free": False},
        )


def settle_online(config: ConfigKeys, draft: Draft) -> None:
    """Given no limit, vLLM must have room for the longest sequence that the model takes."""
    settle_grpo(config, draft, GRPO_KEYS)
    if draft.fields.get(COLOCATED) and MODEL_LEN not in draft.fields and not is_older(config):
        config.ask(
            "vllm_max_model_length is left out, so vLLM needs room for the longest sequence that "
            f"the model takes, which may be {_LONG_CONTEXT:,} tokens. Write it out.",
            {MODEL_LEN: _LONG_CONTEXT},
        )


def _read_offline(config: ConfigKeys, trl: bool, named: str | None) -> str:
    marks = [key for key in _PAIRED.split() if config.key(key)]
    marks += ["loss_type"] * any(word in _DPO_LOSSES for word in config.words("loss_type"))
    method = named or ("dpo" if marks else "sft")
    if marks and method == "sft":
        method = "dpo"
    elif not marks and (not trl or any(map(config.key, _SUPERVISED))):
        method = "sft"
    if "desirable_weight" in config.values:
        method = "kto"
    if "simpo_gamma" in config.values or "cpo_alpha" in config.values:
        method = "cpo"
    if method == "sft":
        return method
    key = marks[0] if marks else "output_dir"
    config.put("training.objective", "dpo", key)
    precomputed = config.flag("precompute_ref_log_probs")
    if method in ("orpo", "cpo", "simpo", "reward") or precomputed or config.on("reference_free"):
        config.put("training.reference_free", True, key)
    if method in ("kto", "reward"):
        config.unmodelled(
            key, f"{method} training is taken as DPO, which needs more", memory="less"
        )
    reason = f"it sets {key}" if marks and method == "dpo" else "of its names"
    if "training.objective" not in config.given:
        config.draft.assumptions.append(
            f"the config is taken as {method.upper()}, because {reason}"
        )
    if marks and method == named and method in ("orpo", "cpo", "simpo") and not precomputed:
        config.ask(
            f"Only its names say that this config is for {method.upper()}, and so has no reference "
            "model. A script that builds on DPOTrainer holds one all the same.",
            {"training.reference_free": False},
        )
    if not marks:
        question = f"Only its names say that this config is for {method.upper()}."
        config.ask(question, {"training.objective": "lm"})
    return method
