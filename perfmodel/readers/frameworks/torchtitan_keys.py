"""A job's fields in torchtitan's keys."""

import re
from collections.abc import Iterator

from perfmodel.readers.config_keys import Keys, Spelling, beside
from perfmodel.readers.frameworks import choices
from perfmodel.readers.frameworks.torchtitan_pipeline import BATCH, keys_of, stage_keys
from perfmodel.readers.merge import ACCUM, DP, GLOBAL, GPUS, MICRO, RECOMPUTE
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

MODE, OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
COMPILE = ("compile.enable", "training.compile")
COMPONENTS = "compile.components"
_ASYNC = " ".join(keys_of("enable_async_tensor_parallel"))
REMEMBERED = f"model.name model.flavor {BATCH[1]} {_ASYNC}"
OF_2024 = re.compile(r"(training|experimental)\.\w+_degree")
# The models whose attention takes no context parallelism (models/*/model/args.py).
_WITHOUT_CP = re.compile(r"gpt_oss|deepseek_v3|llama4.*irope|qwen3.*flex|varlen")


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    """train.py, and each model's infra/parallelize.py."""
    training, parallel = job.training, job.parallel
    name = f"{draft.written.get('model.name')}-{draft.written.get('model.flavor')}"
    if parallel.cp > 1 and _WITHOUT_CP.search(name):
        yield "context parallelism with this model's attention"
    if training.seq_len % (parallel.tp * parallel.cp * (2 if parallel.cp > 1 else 1)):
        yield "a length that the ranks don't divide"
    if parallel.tp > 1 and not training.compile:
        yield from beside("tensor parallelism without compile", draft, _ASYNC)
    if parallel.dispatcher == "deepep" and parallel.ep == 1:
        yield "DeepEP without expert parallelism"
    if parallel.pp == 1 and training.grad_accum > 1:
        yield from beside("accumulation, which came later,", draft, BATCH[1])
    if _is_of_2024(draft) and (parallel.pp * parallel.ep > 1 or parallel.zero == 2):
        yield "a layout whose keys came after 2024"


def _is_of_2024(draft: Draft) -> bool:
    """Such a file has no `parallelism` section, and its torchtitan would refuse one."""
    return any(map(OF_2024.fullmatch, draft.written))


def _key(draft: Draft, field: str, name: str) -> str:
    """The key in the section that the file's version uses."""
    newest, training, experimental = keys_of(name)
    oldest = training if name.startswith(("data", "tensor")) else experimental
    return choices.key_in_file(
        draft, field, oldest if _is_of_2024(draft) else newest, *keys_of(name)
    )


def _batch_keys(job: Job, draft: Draft) -> Keys:
    training, origin = job.training, draft.origins.get(MICRO) or draft.origins.get(ACCUM)
    local = origin.key if origin and origin.key in BATCH else BATCH[0]
    piped = job.parallel.pp > 1
    accumulates = not piped and training.grad_accum > 1
    return {
        local: training.micro_batch * (training.grad_accum if piped else 1),
        "parallelism.pipeline_parallel_microbatch_size": training.micro_batch if piped else 1,
        "training.global_batch_size": training.global_batch
        if accumulates or GLOBAL in draft.fields
        else -1,
    }


def _layout_keys(job: Job, draft: Draft) -> Keys:
    parallel = job.parallel
    keys: Keys = {
        _key(draft, f"parallel.{field}", f"{name}_parallel_degree"): getattr(parallel, field)
        for field, name in (
            ("tp", "tensor"),
            ("pp", "pipeline"),
            ("cp", "context"),
            ("ep", "expert"),
        )
    }
    shards = (parallel.shard_group or 0) // parallel.cp or parallel.dp if parallel.zero else 1
    free = shards == parallel.dp and (DP not in draft.fields or GPUS in draft.origins)
    keys[_key(draft, DP, "data_parallel_shard_degree")] = -1 if free else shards
    keys[_key(draft, DP, "data_parallel_replicate_degree")] = parallel.dp // shards
    usual = parallel.zero in (0, 3 if parallel.pp == 1 else 2)
    policy = "default" if usual else "always" if parallel.zero == 3 else "never"
    keys["parallelism.fsdp_reshard_after_forward"] = policy
    keys["parallelism.pipeline_parallel_schedule"] = (
        "Interleaved1F1B" if parallel.chunks > 1 else "1F1B"
    )
    return keys | _batch_keys(job, draft) | stage_keys(job, draft)


def _recompute_keys(job: Job, _: Draft) -> Keys:
    training = job.training
    if training.recompute == "full" and training.recompute_fraction < 1:
        return {MODE: "selective", OPTION: str(round(1 / training.recompute_fraction))}
    return {MODE: training.recompute} | (
        {OPTION: "op"} if training.recompute == "selective" else {}
    )


def _compile_keys(job: Job, draft: Draft) -> Keys:
    training, key = job.training, choices.key_in_file(draft, "training.compile", *COMPILE)
    if key == COMPILE[1]:
        return {key: training.compile}
    with_loss = training.loss == "fused" or training.compile_loss
    if training.compile or training.loss == "fused":
        return {key: True, COMPONENTS: ["model"] * training.compile + ["loss"] * bool(with_loss)}
    return {key: False}


SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys((MICRO, ACCUM), _batch_keys),
    **{
        f"parallel.{name}": _layout_keys
        for name in ("dp", "tp", "pp", "cp", "ep", "zero", "chunks")
    },
    **dict.fromkeys((RECOMPUTE, "training.recompute_fraction"), _recompute_keys),
    "training.seq_len": "training.seq_len",
    "training.eval_batch": "validation.local_batch_size",
    **dict.fromkeys(("training.compile", "training.compile_loss"), _compile_keys),
    "parallel.split_logits": lambda job, _: {
        "parallelism.disable_loss_parallel": job.parallel.split_logits is False
    },
    "training.offload": lambda job, _: {"training.enable_cpu_offload": bool(job.training.offload)},
}
