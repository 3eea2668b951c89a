"""A job's fields in the keys of TRL, and of the scripts that are built on TrainingArguments."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import Keys, Spelling
from perfmodel.readers.frameworks import adapters, choices, liger, trainer
from perfmodel.readers.frameworks.choices import METHOD, QUANTIZATION, TARGETS, key_in_file
from perfmodel.readers.frameworks.grpo_config import grpo_refusals, grpo_spellings
from perfmodel.readers.frameworks.trl_methods import GRPO_KEYS
from perfmodel.readers.merge import COMPLETION, LOSS, PROMPT, RECOMPUTE, SEQ_LEN, whole_number
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

LOAD = "training.load_dtype"
SCRIPT_LENGTHS = ("block_size", "model_max_length", "max_source_length", "seq_length")
LENGTHS = ("max_length", "max_seq_length", "max_seq_len", *SCRIPT_LENGTHS)
ATTENTION = ("attn_implementation", "model_init_kwargs.attn_implementation")
MODULES, PARAMETERS = "lora_target_modules", "lora_target_parameters"
# The switch for adapters in TRL, and in the scripts of peft, Qwen and LLaVA.
ADAPTED = ("use_peft", "use_peft_lora", "use_lora", "lora_enable")
_PROMPT = "max_prompt_length"
NESTED = {"use_peft": "use_bnb_nested_quant", "use_peft_lora": "use_nested_quant"}
_LIMITS = (PROMPT, COMPLETION)
_STORAGE = {"use_peft": "bnb_4bit_quant_storage", "use_peft_lora": "bnb_4bit_quant_storage_dtype"}
REMEMBERED = " ".join((*ADAPTED, _PROMPT))


def refusals(job: Job, draft: Draft) -> Iterator[str]:
    training = job.training
    yield from trainer.refusals(job)
    yield from grpo_refusals(job)
    by_liger = any(_loss_keys(job, draft).get(key) for key in trainer.LIGER)
    if by_liger and training.objective == "lm" and not liger.patches(job.model):
        yield "Liger for a model that it skips"
    if training.loss != "chunked" and _is_chunked_by_trl(draft):
        yield "whole logits, which TRL no longer makes"
    if job.generation:
        if job.training.seq_len != sum(whole_number(draft.fields, name) or 0 for name in _LIMITS):
            yield "another length, which GRPO's data and rewards decide"
    elif training.reference_free and training.loss == "chunked":
        yield "Liger's loss outside plain DPO"
    if training.reference_free and "activations" in training.offload:
        yield "activation_offloading, which ORPO and CPO lack"


def script_refusals(job: Job, draft: Draft) -> Iterator[str]:
    """A script without TRL refuses any argument that it doesn't define."""
    yield from refusals(job, draft)
    if "activations" in job.training.offload:
        yield "activation_offloading, which is TRL's own key"
    in_a_file = ADAPTED[0] in draft.written  # in Python, the adapters are the caller's to add
    switched = any(draft.written.get(key) is not None for key in ADAPTED)
    if in_a_file and not switched and job.training.method != draft.fields.get(METHOD):
        yield "adapters, for which the script shows no switch"


def _method_keys(job: Job, draft: Draft) -> Keys:
    training, kind = job.training, job.training.quantization
    switch = next((key for key in ADAPTED if draft.written.get(key) is not None), ADAPTED[0])
    quantization: dict[str, Keys] = {
        "use_peft": trainer.quantization_keys(job),
        "use_peft_lora": {
            "use_4bit_quantization": kind == "nf4",
            "use_8bit_quantization": kind == "int8",
        },
        "use_lora": {"q_lora": kind == "nf4"},
        "lora_enable": {"bits": {"nf4": 4, "int8": 8}.get(kind or "", 16)},
    }
    keys = {switch: training.method != "full", **quantization[switch]}
    if kind == "nf4" and switch in NESTED:
        keys[NESTED[switch]] = training.double_quantization
    sharded = job.parallel.engine.startswith("fsdp") or trainer.is_zero3(job)
    if kind == "nf4" and sharded and switch in _STORAGE:  # as floats, like the other weights
        half = "float16" if "fp16" in training.precision else "bfloat16"
        keys[_STORAGE[switch]] = "float32" if training.load_dtype == "fp32" else half
    return keys | choices.dropout_keys(job, "lora_dropout")


def _target_keys(job: Job, _: Draft) -> Keys:
    everything = job.training.lora_targets == "all-linear"
    return {
        MODULES: "all-linear" if everything else adapters.module_names(job),
        PARAMETERS: adapters.parameter_names(job),
    }


def _offload_keys(job: Job, draft: Draft) -> Keys:
    keys = trainer.sharding_keys(job, draft)
    return keys | {"activation_offloading": "activations" in job.training.offload}


def _loss_keys(job: Job, draft: Draft) -> Keys:
    if _is_chunked_by_trl(draft):
        return {}
    return {key_in_file(draft, LOSS, *trainer.LIGER): job.training.loss == "chunked"}


def _is_chunked_by_trl(draft: Draft) -> bool:
    origin = draft.origins.get(LOSS)
    return draft.fields.get(LOSS) == "chunked" and (not origin or origin.key == "loss_type")


def _length_keys(job: Job, draft: Draft) -> Keys:
    """A prompt must leave room for its completion."""
    if job.generation:
        return {"max_completion_length": job.generation.completion_len}
    length = job.training.seq_len
    keys = {key_in_file(draft, SEQ_LEN, *LENGTHS): length}
    if (whole_number(draft.written, _PROMPT) or 0) >= length:
        keys[_PROMPT] = length // 2
    return keys


SPELLINGS: dict[str, Spelling] = {
    **trainer.SPELLINGS,
    **dict.fromkeys(trainer.SHARDING_FIELDS, _offload_keys),
    **grpo_spellings(GRPO_KEYS),
    SEQ_LEN: _length_keys,
    RECOMPUTE: lambda job, draft: trainer.checkpointing_keys(
        job, draft, key_in_file(draft, RECOMPUTE, *trainer.CHECKPOINTING)
    ),
    LOSS: _loss_keys,
    "training.attention": lambda job, draft: {
        key_in_file(draft, "training.attention", *ATTENTION): trainer.ATTENTION_NAMES[
            job.training.attention
        ]
    },
    METHOD: _method_keys,
    QUANTIZATION: _method_keys,
    "training.lora_rank": "lora_r lora_rank",
    TARGETS: _target_keys,
}
