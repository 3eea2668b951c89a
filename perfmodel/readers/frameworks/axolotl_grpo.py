"""axolotl's `rl: grpo`: what core/trainers/grpo hands to TRL out of `trl:` and `vllm:`."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks.grpo_config import GrpoKeys, grpo_refusals, read_grpo
from perfmodel.readers.merge import PROMPT, whole_number
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

METHODS = ("grpo", "gdpo")  # GDPO only combines the rewards in another order
LIGER_LOSS = "trl.use_liger_loss"
_NOT_PASSED_ON = "max_prompt_length steps_per_generation ds3_gather_for_generation"
KEYS = GrpoKeys(
    at="trl.",
    renamed={
        "beta": "trl.beta rl_beta",
        "vllm_gpu_memory_utilization": "vllm.gpu_memory_utilization",
        "vllm_tensor_parallel_size": "vllm.tensor_parallel_size",
        "vllm_max_model_length": "",
        **dict.fromkeys(_NOT_PASSED_ON.split(), ""),
    },
    defaults={"vllm_mode": "server", "vllm_gpu_memory_utilization": 0.9},
)
_HARMLESS = """reward_num_workers rollout_func vllm_(lora_sync|sync_interval) prefetch_depth
streaming_min_groups replay_recompute_logps reroll_(start_fraction|max_groups)
skip_zero_advantage_batches"""


def read(config: ConfigKeys) -> None:
    read_grpo(config, KEYS, "rl")
    config.skip("sequence_len", "pad_to_sequence_len")  # no prompt is cut or dropped for it
    config.skip("vllm")  # the rest is for `axolotl vllm-serve`
    config.pass_over(_HARMLESS, KEYS.at)
    keys = "trl.async_prefetch trl.use_data_producer trl.streaming_partial_batch"
    config.unmodelled_if_on({keys: "generation overlaps training"}, memory="none")
    config.unmodelled_if_on({"trl.replay_buffer_size": "old rounds are replayed"}, memory="none")


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """TRL's, and check_grpo_batch_size_divisibility, which counts one GPU's batch."""
    yield from grpo_refusals(job)
    if (generation := job.generation) is None:
        return
    batch = whole_number(draft.written, "trl.generation_batch_size")
    batch = batch or job.training.micro_batch * job.training.grad_accum
    group = whole_number(draft.written, "trl.num_generations")
    if group and (batch % group or batch < group * job.hardware.gpus):
        yield "a batch that doesn't hold a whole group for each GPU"
    if generation.prompt_len != (whole_number(draft.fields, PROMPT) or generation.prompt_len):
        yield "a limit on the prompts"
