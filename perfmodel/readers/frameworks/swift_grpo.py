"""GRPO under ms-swift: rlhf_trainers/{args_mixin,rollout_mixin}.py."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import ConfigKeys, Keys, Spelling, Unmodelled, is_on
from perfmodel.readers.frameworks.choices import key_in_file
from perfmodel.readers.frameworks.grpo_config import (
    COLOCATED,
    GATHERS,
    MODEL_LEN,
    ROLLOUT,
    GrpoKeys,
    read_grpo,
)
from perfmodel.readers.merge import COMPLETION, PROMPT, whole_number
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

STEPS, _CONTEXT = "steps_per_generation", "vllm_max_model_len"
_COMPLETIONS = ("response_length", "max_new_tokens", "max_completion_length")  # the first wins
_SPLITS = ("vllm_tensor_parallel_size", "tensor_parallel_size")
_OFFLOADS = {"offload_optimizer": "optimizer", "offload_model": "params"}
_USUAL_CONTEXT = 32768
_UNMODELLED: Unmodelled = {
    "more": {
        "multi_turn_scheduler multi_turn_func gym_env": "a completion is taken as one turn",
        "chord_sft_dataset": "each step also trains on supervised samples",
    },
    "none": {
        "async_generate": "generation runs beside training",
        "dynamic_sample": "some rounds are generated again",
        "use_lmdeploy": "LMDeploy is taken as vLLM, on GPUs of its own",
    },
}
HARMLESS = r"""reward_(model_(plugin|type|revision)|adapters|template) tau_(pos|neg)
real_tau kl_in_reward
cosine_(max_len|m(in|ax)_len_value_(wrong|correct)) repetition_(n_grams|max_penalty) use_gym_env
max_(turns|resample_times) overlong_filter completion_length_limit_scope soft_(max|cache)_length
advantage_(estimator|reweight) fipo_(decay_rate|clip_range|clip_high_only|safety_threshold)
off_policy_sequence_mask_delta rollout_importance_sampling_(mode|threshold) structured_outputs_regex
chord_(mu_\w+|enable_phi_function|sft_per_device_train_batch_size) enable_flattened_weight_sync
vllm_server_(group_port|pass_dataset) vllm_(disable_custom_all_reduce|disable_cascade_attn|device)
vllm_(limit_mm_per_prompt|max_num_seqs|enable_lora|max_lora_rank|mm_processor_cache_gb)
rollout\.gpus gc_collect_after_offload num_infer_workers offload_(bridge|teacher_model)
teacher_(kl_coef|tag_key|model_server|deepspeed) log_(entropy|rollout_offpolicy_metrics)"""


def read(config: ConfigKeys) -> None:
    renamed = {
        "use_vllm": "use_lmdeploy" if config.flag("use_lmdeploy") else "use_vllm",
        "max_prompt_length": "max_length",
        "max_completion_length": config.key(*_COMPLETIONS) or _COMPLETIONS[-1],
        "vllm_enable_sleep_mode": "sleep_level",
        "vllm_tensor_parallel_size": " ".join(_SPLITS),
        "vllm_max_model_length": _CONTEXT,
    }
    defaults = {"vllm_gpu_memory_utilization": 0.9, "beta": 0.04, "vllm_mode": _usual_mode(config)}
    config.values["sleep_level"] = bool(config.number("sleep_level"))  # both levels free it all
    read_grpo(config, GrpoKeys(renamed=renamed, defaults=defaults), "rlhf_type")
    config.take(ROLLOUT, "generation_batch_size")
    if any([config.flag("padding_free"), config.flag("packing")]):
        config.put("generation.padding_free", True, "padding_free", "packing")
    config.skip(STEPS, *_OFFLOADS, "move_model_batches", "vllm_enforce_eager", "use_vllm")
    config.unmodelled_by_effect(_UNMODELLED)


def _usual_mode(config: ConfigKeys) -> str:
    """Ray's configs have groups. Before 3.5, the engine took the GPUs that no process had."""
    cards, processes = (config.word(f"launcher.{name}") for name in ("visible", "per_node"))
    elsewhere = any(map(config.on, ("vllm_server_host", "vllm_server_base_url", "use_lmdeploy")))
    if config.key("rollout.gpus"):
        elsewhere = "rollout" not in config.word("colocate_groups")
    return "server" if elsewhere or (cards and processes and cards != processes) else "colocate"


def settle(config: ConfigKeys, draft: Draft, at_once: int | None) -> None:
    """`at_once` is the number of completions that each of `steps_per_generation` takes."""
    fields = draft.fields
    if "generation.engine" not in fields:
        return
    if (steps := config.number(STEPS)) and at_once:
        config.settle(draft, ROLLOUT, steps * at_once, STEPS)
    if fields["generation.engine"] != "vllm":
        return
    # ZeRO-3 gathers all the weights for vLLM, unless they are sent in batches.
    config.settle(draft, GATHERS, not config.on(key := "move_model_batches"), key)
    if not is_on(fields.get(COLOCATED)):
        return
    offload = tuple(kind for key, kind in _OFFLOADS.items() if config.flag(key))
    config.settle(draft, "generation.offload", offload or None, "offload_model")
    if config.flag(key := "vllm_enforce_eager"):
        config.settle(draft, "generation.cuda_graphs", False, key)
    context, prompt, completion = (
        whole_number(fields, name) for name in (MODEL_LEN, PROMPT, COMPLETION)
    )
    if context is None:
        text = f"Without {_CONTEXT}, vLLM needs room for the model's whole context. Set it."
        config.ask(text, {MODEL_LEN: _USUAL_CONTEXT})
    elif prompt and completion and prompt + completion > context:  # the completion is cut short
        fields[PROMPT] = prompt = max(context - completion, min(prompt, context // 2), 1)
        fields[COMPLETION] = max(min(completion, context - prompt), 1)


def refusals(job: Job, at_once: int) -> Iterator[str]:
    """`at_once` is the number of completions of which a round must be a multiple."""
    if generation := job.generation:
        completions = generation.rollout_batch or job.training.global_batch
        if completions % at_once or completions % generation.samples_per_prompt:
            yield "a round that the batches or the groups don't divide"
        if job.training.seq_len > (generation.max_model_len or job.training.seq_len):
            yield "a length over vllm_max_model_len"


def step_keys(job: Job, draft: Draft, at_once: int) -> Keys:
    """A round stays as large as it was."""
    completions = job.generation and job.generation.rollout_batch
    return {STEPS: completions // at_once} if completions and draft.written.get(STEPS) else {}


def length_keys(job: Job, draft: Draft) -> Keys:
    assert job.generation
    key = key_in_file(draft, COMPLETION, *reversed(_COMPLETIONS))
    return {"max_length": job.generation.prompt_len, key: job.generation.completion_len}


def _vllm_keys(job: Job, draft: Draft) -> Keys:
    if not (generation := job.generation):
        return {}
    split = key_in_file(draft, "generation.tp", *_SPLITS)
    return {
        "sleep_level": int(generation.sleep),
        "vllm_gpu_memory_utilization": generation.memory_fraction,
        split: generation.tp,
        **{key: kind in generation.offload for key, kind in _OFFLOADS.items()},
    }


SPELLINGS: dict[str, Spelling] = {
    f"generation.{name}": _vllm_keys for name in ("sleep", "memory_fraction", "tp", "offload")
}
