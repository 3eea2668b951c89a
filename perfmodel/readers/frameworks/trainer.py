"""Hugging Face's TrainingArguments, which TRL, LLaMA-Factory and axolotl build on."""

import re
from collections.abc import Iterator

from perfmodel.readers.config_keys import ConfigKeys, Keys, Spelling, Unmodelled
from perfmodel.readers.formats import COMMAND_LINE
from perfmodel.readers.frameworks import accelerate, deepspeed, fsdp
from perfmodel.readers.frameworks.choices import read_optimizer
from perfmodel.readers.merge import ACCUM, GPUS, MICRO, PRECISION, RECOMPUTE, SEQ_LEN, whole_number
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import NotModelled
from perfmodel.spec.gpus import gpu_of
from perfmodel.spec.job import Job

CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
LIGER = ("use_liger_kernel", "use_liger")
SHARDING_FIELDS = ("parallel.zero", "parallel.engine", "training.offload")
DEFAULT_BATCH = 8
_GUESSED_LENGTH, _LENGTH_RANGE = 2048, (512, 8192)  # short instructions, and long chats
UNPACKED = "samples are not packed"
UNCHECKED = "loading the checkpoint, and saving one"

# Only the trackers' keys go by their prefix alone.
HARMLESS = r"""output_dir overwrite_output_dir do_train do_predict num_train_epochs max_steps
learning_rate lr_scheduler lr_scheduler_(type|kwargs) warmup_(steps|ratio) weight_decay
adam_(beta[123]|eps|epsilon2?) max_grad_norm optim_args seed data_seed report_to run_name project
log_(level|level_replica|on_each_node|completions|interval) disable_tqdm debug
logging_(dir|strategy|steps|first_step|nan_inf_filter) trackio_\w+ wandb_\w+ swanlab_\w+
save_(strategy|steps|total_limit|only_model|on_each_node|safetensors|first_step|dir)
push_to_hub push_to_hub_(model_id|organization|token) push_dataset_to_hub
hub_(model_id|strategy|token|private_repo|always_push|revision) (bos|eos|pad|unk)_token
(hf_hub|ms_hub|om_hub|use_auth|hf_use_auth)_token prediction_loss_only batch_eval_metrics
eval_(steps|delay|on_start|accumulation_steps|packing|do_concat_batches|use_gather_object)
include_(for_metrics|inputs_for_metrics|num_input_tokens_seen|tkps|tokens_per_second
effective_tokens_per_second) (bf16|fp16)_full_eval load_best_model_at_end metric_for_best_model
greater_is_better resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint
enable_jit_checkpoint dataloader_(drop_last|in_order|multiprocessing_context|num_workers
persistent_workers|pin_memory|prefetch_factor) datasets? dataset_(name|config|config_name|configs
dir|splits|train_split|test_split|streaming|kwargs|num_proc|batch_size|processes|text_field
prompt_column|mixer|mixture|shuffle|prepared_path|exact_deduplication|keep_in_memory|shard_idx
shard_num) remove_unused_columns label_names length_column_name group_by_length local_rank
train_sampling_strategy ddp_(backend|timeout|broadcast_buffers|find_unused_parameters|static_graph)
accelerator_config\.(dispatch_batches|even_batches|use_seedable_sampler|non_blocking
use_configured_state|gradient_accumulation_kwargs) skip_memory_metrics neftune_noise_alpha
average_tokens_across_devices trust_remote_code model_revision cache_dir
(gradient|activation)_checkpointing_kwargs\.(use_reentrant|preserve_rng_state|determinism_check)
torch_compile_(backend|mode|options) chat_template chat_template_(path|jinja|kwargs) tokenizer
tokenizer_(name|name_or_path|revision|config|type|legacy|use_fast|use_mistral_common
save_jinja_files) preprocessing_(num_workers|batch_size) overwrite_cache max_samples
max_(train|eval|predict)_samples lora_alpha use_rslora loraplus_lr_(ratio|embedding) _n_gpu
liger_kernel_config\.(cross_entropy|fused_linear_cross_entropy) half_precision_backend
fp16_(backend|opt_level) past_index ray_scope fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap
use_cache low_cpu_mem_usage streaming"""

_UNMODELLED: Unmodelled = {
    "more": {
        "label_smoothing_factor": "smoothing keeps another copy of the logits",
        "predict_with_generate": "evaluation generates text",
    },
    "less": {
        "auto_find_batch_size": "the Trainer halves the batch after an OOM",
        "accelerator_config.split_batches": "the GPUs split the batch between them",
    },
    "none": {
        "torch_empty_cache_steps": "emptying the allocator's cache costs time",
        "full_determinism": "deterministic kernels are slower",
    },
}

_OPTIMIZER_NAMES = {
    "adamw": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "adamw-4bit": "adamw_torch_4bit",
    "paged-adamw": "paged_adamw_32bit",
    "paged-adamw-8bit": "paged_adamw_8bit",
}
ATTENTION_NAMES = {"flash": "flash_attention_2", "sdpa": "sdpa", "eager": "eager"}
CHOICES: dict[str, tuple[object, ...]] = {
    RECOMPUTE: ("none", "full"),
    "training.loss": ("standard", "chunked"),
}
# axolotl and LLaMA-Factory bring a Muon of their own.
WITHOUT_MUON = {**CHOICES, "training.optimizer": (*_OPTIMIZER_NAMES, "adafactor", "sgd")}


def read_trainer(config: ConfigKeys, evaluates: bool = False) -> None:
    """The keys that mean the same wherever TrainingArguments are written."""
    config.take(MICRO, "per_device_train_batch_size", default=DEFAULT_BATCH)
    config.take(ACCUM, "gradient_accumulation_steps", default=1)
    strategy = config.word("eval_strategy", "evaluation_strategy")
    if config.flag("do_eval") or strategy not in ("", "no", "false") or evaluates:
        config.take("training.eval_batch", "per_device_eval_batch_size", default=DEFAULT_BATCH)
    config.skip("per_device_eval_batch_size")
    read_optim(config, "optim")
    config.take("training.tf32", "tf32")
    config.take("training.compile", "torch_compile")
    for key in filter(config.on, ("torch_compile_backend", "torch_compile_mode")):
        config.put("training.compile", True, key)  # either turns it on
    if config.word("torch_compile_mode") in ("reduce-overhead", "max-autotune"):
        config.put("training.cuda_graphs", True, "torch_compile_mode")
    if config.flag("use_cpu", "no_cuda"):
        config.put("hardware.gpu", "cpu", "use_cpu", "no_cuda")
    if config.flag(*LIGER):
        put_liger(config, config.key(*LIGER) or "")
    if config.on("torch_empty_cache_steps"):
        config.put("training.empties_cache", True, "torch_empty_cache_steps")
    if config.on(key := "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"):
        config.put("parallel.unsharded_accumulation", False, key)
    read_engine(config)
    config.unmodelled_by_effect(_UNMODELLED)


def read_optim(config: ConfigKeys, key: str) -> None:
    name = read_optimizer(config, key)
    if name == "adamwtorch":
        config.put("training.optimizer_impl", "foreach", key)
    elif not name:
        config.assume("training.optimizer", "adamw", f"{key}: adamw_torch_fused")
        config.assume("training.optimizer_impl", "fused")


def read_engine(config: ConfigKeys, fsdp_version: int | None = None) -> None:
    config.take("parallel.bucket_mb", "ddp_bucket_cap_mb")
    sharded = config.on("fsdp") or (fsdp_version and config.under("fsdp_config"))
    if deepspeed.read_named(config, "deepspeed") or not sharded:
        config.skip("fsdp", "fsdp_config", "fsdp_version")
        return
    if isinstance(config.values.get("fsdp_config"), str):
        config.used.add("fsdp_config")
        if not config.include("fsdp_config"):
            config.unmodelled("fsdp_config", "this file was not found")
    fsdp.read_fsdp(config, fsdp_version or fsdp.default_version(config), not fsdp_version)


def read_half(config: ConfigKeys) -> str | None:
    """`bf16` or `fp16`, if the file turns one on."""
    on = [dtype for dtype in ("bf16", "fp16") if config.flag(dtype)]
    if len(on) > 1:
        raise config.refusal("fp16", "bf16 and fp16 are both true. Keep one.", PRECISION)
    for dtype in on:
        config.put(PRECISION, dtype, dtype)
    return on[0] if on else None


def put_liger(config: ConfigKeys, key: str) -> None:
    config.put("training.fused_kernels", True, key)
    for kernel in config.under("liger_kernel_config"):
        if "cross_entropy" not in kernel and config.flag(kernel) is False:
            config.unmodelled(kernel, "this kernel is taken as fused too", memory="more")
    whole_logits = config.flag("liger_kernel_config.fused_linear_cross_entropy") is False
    config.put("training.loss", "standard" if whole_logits else "chunked", key)


def note_unpacked(config: ConfigKeys, key: str) -> None:
    if "training.mean_seq_len" not in config.given:
        config.draft.assumptions.append(
            f"{UNPACKED}: memory and speed are for the longest batch that {key} allows"
        )


def is_unpacked(draft: Draft) -> bool:
    """Whether the length is only a limit on the data. A job file's length counts the padding."""
    return any(line.startswith(UNPACKED) for line in draft.assumptions)


def guess_length(config: ConfigKeys, key: str) -> None:
    """For a config that sets no limit, so that the data's longest sample decides."""
    config.assume(SEQ_LEN, _GUESSED_LENGTH)
    config.ask(
        f"{key} sets no limit, so the longest sample decides: memory is for a batch of "
        f"{_GUESSED_LENGTH} tokens each, a guess. Set a limit, or give --set {SEQ_LEN}=N.",
        *({SEQ_LEN: length} for length in _LENGTH_RANGE),
    )


def question_sharding(config: ConfigKeys, draft: Draft, text: str) -> None:
    """For a job on several GPUs whose sharding may be in a launcher's file that was not given."""
    fields = draft.fields
    launched = "accelerate" in draft.formats or fields.keys() & {"parallel.zero", "parallel.engine"}
    if (whole_number(fields, GPUS) or 1) > 1 and not launched and config.sources[0].path:
        half = "fp16" if "fp16" in str(fields.get(PRECISION)) else "bf16"
        config.ask(
            f"{text}, and none was given, so plain DDP is assumed. "
            "Give that file as a further argument.",
            {"parallel.zero": 3, "parallel.engine": "deepspeed", PRECISION: half},
        )


def question_sharding_by_name(config: ConfigKeys, draft: Draft) -> None:
    """Where DDP is the framework's default, only a file's name hints at `accelerate launch`."""
    path = config.sources[0].path
    if path and (hint := re.search("fsdp|deepspeed|zero[-_]?[1-3]", path.name.lower())):
        text = f"This config is named for {hint[0]}, which only accelerate's file would turn on"
        question_sharding(config, draft, text)


def refuse_generation(config: ConfigKeys, key: str, method: str) -> None:
    raise NotModelled(
        f"{config.home(key).name}: {key}: this is {method}, which generates text while it trains, "
        "and its generation is not modelled. To size the training step, write it as a job file."
    )


def in_file(draft: Draft, name: str, keys: Keys) -> Keys:
    """Keys for the file that gave field `name`, with its name if it isn't the main one."""
    file = draft.origins[name].file
    return keys if file == draft.name else {f"{file}: {key}": item for key, item in keys.items()}


def sharding_keys(job: Job, draft: Draft) -> Keys:
    """Change the engine's config where it stands, or else write one out in the main file.

    The DeepSpeed files that frameworks ship are not named: they are not installed with them.
    """
    engine, origin = job.parallel.engine, draft.origins.get("parallel.engine")
    was = draft.fields.get("parallel.engine")
    keys: Keys = {}
    if origin and origin.file != COMMAND_LINE and origin.key != "parallel.engine":
        if engine == was:
            if origin.key == accelerate.STAGE:
                keys = accelerate.sharding_keys(job, draft)
            elif was == "deepspeed":
                keys = deepspeed.sharding_keys(job, draft, origin.key.removesuffix(deepspeed.STAGE))
            else:
                keys = fsdp.sharding_keys(job, draft, origin.key)
            return in_file(draft, "parallel.engine", keys)
        if origin.file == draft.name or origin.key == deepspeed.STAGE:
            keys = dict.fromkeys(("deepspeed",) if was == "deepspeed" else ("fsdp", "fsdp_config"))
        else:
            keys = in_file(draft, "parallel.engine", {"distributed_type": "MULTI_GPU"})
    if engine == "deepspeed":
        keys["deepspeed"] = deepspeed.whole_config(job)
    elif engine != "ddp":
        keys |= fsdp.sharding_keys(job, draft, "fsdp")
        version = "fsdp_version" if draft.formats[0] == "axolotl" else "fsdp_config.version"
        keys |= {version: int(engine[-1]), "fsdp_config.auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    return keys


def wrapping_keys(job: Job, draft: Draft) -> Keys:
    """For a file that wraps no layer. Only accelerate's does so without a key."""
    origin = draft.origins.get(fsdp.WRAPS)
    if origin is None or origin.key == fsdp.WRAPS:
        return {fsdp.WRAPS: job.parallel.wraps_layers}
    key = "fsdp_config.fsdp_auto_wrap_policy" if origin.key == "fsdp_config" else origin.key
    policy = "TRANSFORMER_BASED_WRAP" if job.parallel.wraps_layers else "NO_WRAP"
    return in_file(draft, fsdp.WRAPS, {key: policy})


def has_loss(job: Job) -> bool:
    """A loss over pairs needs the logits, which a chunked loss never makes."""
    return job.training.objective != "dpo" or job.training.loss == "standard"


def is_zero3(job: Job) -> bool:
    return (job.parallel.engine, job.parallel.zero) == ("deepspeed", 3)


def refusals(job: Job) -> Iterator[str]:
    """Of the libraries under every trainer that is built on transformers."""
    gpu = gpu_of(job.hardware)
    if job.training.attention == "flash" and gpu.vendor == "nvidia" and not gpu.bf16:
        yield "FlashAttention before Ampere"
    if job.parallel.tp > 1 and is_zero3(job):
        yield "tensor parallelism under ZeRO-3"
    if job.training.offload_fraction < 1 and not is_zero3(job):
        yield "an offloading ratio outside ZeRO-3"
    if job.training.half_states and not (job.parallel.engine == "deepspeed" and job.parallel.zero):
        yield "16-bit optimizer states outside ZeRO"


def quantization_keys(job: Job) -> Keys:
    kind = job.training.quantization
    return {"load_in_4bit": kind == "nf4", "load_in_8bit": kind == "int8"}


def optimizer_name(job: Job) -> str:
    return _OPTIMIZER_NAMES.get(job.training.optimizer, job.training.optimizer)


def checkpointing_keys(job: Job, draft: Draft, key: str, inverted: bool = False) -> Keys:
    on, origin = job.training.recompute != "none", draft.origins.get(RECOMPUTE)
    if origin and origin.key.startswith("fsdp_config.") and job.parallel.engine.startswith("fsdp"):
        return in_file(draft, RECOMPUTE, {origin.key: on}) | ({} if on else {key: inverted})
    keys = {origin.key: on} if origin and origin.key in CHECKPOINTING else {}
    return keys | {key: on != inverted}


SPELLINGS: dict[str, Spelling] = {
    MICRO: "per_device_train_batch_size",
    ACCUM: "gradient_accumulation_steps",
    "training.eval_batch": "per_device_eval_batch_size",
    "training.compile": "torch_compile",
    fsdp.WRAPS: wrapping_keys,
    "training.optimizer": lambda job, _: {"optim": optimizer_name(job)},
}
