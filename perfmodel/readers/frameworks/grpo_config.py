"""TRL's GRPOConfig and RLOOConfig, which other trainers pass on under a prefix or other names."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from perfmodel.readers.config_keys import ConfigKeys, Keys, Spelling, is_on
from perfmodel.readers.frameworks.choices import key_in_file
from perfmodel.readers.frameworks.frozen import trains_weights
from perfmodel.readers.merge import (
    ACCUM,
    COMPLETION,
    DP,
    ENGINE,
    GLOBAL,
    GPUS,
    MICRO,
    PROMPT,
    SEQ_LEN,
    whole_number,
)
from perfmodel.spec.draft import Draft
from perfmodel.spec.fields import value_of
from perfmodel.spec.job import Job

COLOCATED, MODEL_LEN = "generation.colocated", "generation.max_model_len"
ROLLOUT, GATHERS = "generation.rollout_batch", "generation.gathers_weights"
_GUESSED_PROMPT, _PROMPT_RANGE = 512, (64, 2048)  # a sum to work out, and a document to read
_SHORT_COMPLETION = 4  # a batch's longest may be this many times under the limit
_OF_VLLM = {
    "generation.sleep": "vllm_enable_sleep_mode",
    "generation.memory_fraction": "vllm_gpu_memory_utilization",
    "generation.tp": "vllm_tensor_parallel_size",
}
# Of TRL 1.20.
_DEFAULTS = {
    "use_vllm": False,
    "vllm_mode": "colocate",
    "vllm_enable_sleep_mode": False,
    "vllm_gpu_memory_utilization": 0.3,
    "vllm_tensor_parallel_size": 1,
    "num_generations": 8,
    "max_completion_length": 512,
    "beta": 0.0,
}
REWARD_MODEL = "a reward model is held and run too"
_UNMODELLED = {
    "reward_model_name_or_path": REWARD_MODEL,
    "cast_lm_head_to_fp32": "the head is held and run in fp32",
}
HARMLESS = """temperature top_p top_k min_p repetition_penalty generation_kwargs
chat_template_kwargs epsilon epsilon_high delta sapo_temperature_(neg|pos)
vespo_(k|lambda)_(neg|pos) importance_sampling_level reward_funcs reward_weights scale_rewards
multi_objective_aggregation loss_type mask_truncated_completions top_entropy_quantile
entropy_(coef|coef_min|coef_max|coef_delta|target) use_adaptive_entropy off_policy_mask_threshold
use_bias_correction_kl normalize_advantages reward_clip_range num_generations_eval
max_tool_calling_iterations vllm_importance_sampling_(correction|mode|clip_max|clip_min|cap)
vllm_server_(base_url|host|port|timeout) vllm_group_port vllm_model_impl vllm_enable_prefix_caching
vllm_(structured_outputs|guided_decoding)_regex log_(completions|multimodal|unique_prompts)
log_completions_hub_repo num_completions_to_print wandb_log_unique_prompts sync_ref_model
ref_model_(mixup_alpha|sync_steps) shuffle_dataset disable_dropout log_rollout_offpolicy_metrics"""


class GrpoKeys(Struct, frozen=True, kw_only=True):
    """How a format departs from TRL. `renamed` and `defaults` go by TRL's names."""

    at: str = ""  # the prefix of its keys
    renamed: Mapping[str, str] = {}  # whole keys, joined by spaces and newest first
    defaults: Mapping[str, Any] = {}

    def keys(self, name: str) -> list[str]:
        return self.renamed.get(name, self.at + name).split()

    def default(self, name: str) -> Any:
        return {**_DEFAULTS, **self.defaults}.get(name)

    def take(self, config: ConfigKeys, field: str, name: str) -> Any:
        return config.take(field, *self.keys(name), default=self.default(name))


def read_grpo(config: ConfigKeys, own: GrpoKeys, key: str) -> None:
    """`key` is the one that shows the job to be GRPO. The loss is left to the caller."""
    config.put("training.objective", "grpo", key)
    own.take(config, "generation.samples_per_prompt", "num_generations")
    own.take(config, "generation.reuses", "num_iterations")
    beta = config.real(*own.keys("beta"))
    if beta is None:
        beta = own.default("beta")
        config.assume("training.reference_free", not beta, f"{own.keys('beta')[0]}: {beta}")
    else:
        config.put("training.reference_free", not beta, *own.keys("beta"))
    _read_lengths(config, own)
    _read_engine(config, own)
    for name, what in _UNMODELLED.items():
        config.unmodelled_if_on({" ".join(own.keys(name)): what}, memory="more")
    if "/" in config.word(rewards := own.at + "reward_funcs"):
        config.unmodelled(rewards, REWARD_MODEL, memory="more")  # a checkpoint, and no function
    config.pass_over(HARMLESS, own.at)


def _read_lengths(config: ConfigKeys, own: GrpoKeys) -> None:
    completion = own.take(config, COMPLETION, "max_completion_length")
    prompt = own.take(config, PROMPT, "max_prompt_length")
    if SEQ_LEN in config.given:
        return
    least, most = _PROMPT_RANGE
    short = {COMPLETION: max(completion // _SHORT_COMPLETION, 1)}
    if not prompt:
        config.assume(PROMPT, _GUESSED_PROMPT)
        config.ask(
            f"Nothing limits the prompts: memory is for {_GUESSED_PROMPT} tokens each, a guess. "
            f"Give the longest with --set {PROMPT}=N.",
            {PROMPT: least, **({} if COMPLETION in config.given else short)},
            {PROMPT: most},
        )
    elif PROMPT not in config.given:
        short[PROMPT] = min(prompt, least)
    if prompt or PROMPT in config.given:
        config.ask(
            f"Memory is for completions that reach their limit of {completion:,} tokens. Give the "
            f"longest that you expect with --set {COMPLETION}=N.",
            short,
        )


def _read_engine(config: ConfigKeys, own: GrpoKeys) -> None:
    engine, modes = "generation.engine", own.keys("vllm_mode")
    default = own.default("use_vllm")
    if not config.switch(engine, "vllm", "transformers", *own.keys("use_vllm"), default=default):
        config.pass_over(r"vllm_\w+", own.at)
        if config.flag(*(gather := own.keys("ds3_gather_for_generation"))) is False:
            config.put(GATHERS, False, *gather)
        for name in ("use_transformers_continuous_batching", "use_transformers_paged"):
            paged = "its paged cache takes the memory that is free, and is taken as generate's"
            config.unmodelled_if_on({" ".join(own.keys(name)): paged})
        return
    config.skip(*own.keys("ds3_gather_for_generation"))
    colocated = config.choice({"colocate": True, "server": False}, *modes)
    if colocated is None:
        colocated = own.default("vllm_mode") == "colocate"
        config.assume(COLOCATED, colocated, f"{modes[0]}: {own.default('vllm_mode')}")
    else:
        config.put(COLOCATED, colocated, *modes)
    for field, name in {**_OF_VLLM, MODEL_LEN: "vllm_max_model_length"}.items():
        if colocated or COLOCATED in config.given:
            own.take(config, field, name)
        else:  # the server has flags of its own
            config.skip(*own.keys(name))


def settle_grpo(config: ConfigKeys, draft: Draft, own: GrpoKeys) -> None:
    """What depends on the batch, the GPUs and the adapters."""
    fields = draft.fields
    sizes, counts = own.keys("generation_batch_size"), own.keys("steps_per_generation")
    size, steps = config.number(*sizes), config.number(*counts)
    ranks = whole_number(fields, DP) or whole_number(fields, GPUS) or 1
    batch = (whole_number(fields, MICRO) or 1) * ranks
    whole = whole_number(fields, GLOBAL) or batch * (whole_number(fields, ACCUM) or 1)
    rollout = steps * batch if steps else size
    if rollout != whole:
        config.settle(draft, ROLLOUT, rollout, config.key(*counts, *sizes) or "")
    config.remember(draft, " ".join(counts))
    # Adapters are merged into the whole model before vLLM gets it (generation/vllm_generation.py).
    merges = fields.get("generation.engine") == "vllm" and not trains_weights(draft)
    if merges and not str(fields.get(ENGINE)).startswith("fsdp"):
        fields.setdefault(GATHERS, True)


def grpo_spellings(own: GrpoKeys) -> dict[str, Spelling]:
    """They write nothing for a job that is not GRPO."""

    def of_vllm(field: str, name: str) -> Spelling:
        def keys(job: Job, draft: Draft) -> Keys:
            key = key_in_file(draft, field, *own.keys(name))
            return {key: value_of(job, field)} if job.generation else {}

        return keys

    def steps(job: Job, draft: Draft) -> Keys:
        """Counted in micro-batches, so it follows their size."""
        written = [key for key in own.keys("steps_per_generation") if is_on(draft.written.get(key))]
        return dict.fromkeys(written, _rollout(job) // _at_once(job))

    return {ROLLOUT: steps} | {field: of_vllm(field, name) for field, name in _OF_VLLM.items()}


def grpo_refusals(job: Job) -> Iterator[str]:
    if job.generation is None:
        return
    if _rollout(job) % _at_once(job) or _rollout(job) % job.generation.samples_per_prompt:
        yield "a round that doesn't divide into micro-batches and prompts"
    if job.parallel.cp > 1:
        yield "context parallelism with GRPO"
    if "activations" in job.training.offload:
        yield "activation_offloading, which GRPOConfig lacks"


def _rollout(job: Job) -> int:
    return (job.generation and job.generation.rollout_batch) or job.training.global_batch


def _at_once(job: Job) -> int:
    return job.training.micro_batch * job.parallel.dp
