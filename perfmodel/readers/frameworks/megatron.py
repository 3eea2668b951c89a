"""Megatron-LM's arguments: as flags in a script, or as keys in a YAML file."""

import re

from perfmodel.readers.config_keys import ConfigKeys, Format
from perfmodel.readers.frameworks import choices, deepspeed, trainer
from perfmodel.readers.frameworks.megatron_keys import SPELLINGS, launch_note, refusals
from perfmodel.readers.frameworks.megatron_layout import canonical, read_layout, settle_layout
from perfmodel.readers.frameworks.megatron_model import read_model
from perfmodel.readers.merge import GLOBAL, MICRO, PRECISION, ZERO
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft

_GENERATING = ("num_tokens_to_generate", "out_seq_length", "temperature", "top_p")
_FLASH = ("use_flash_attn", *(f"use_flash_attn_{kind}" for kind in ("v1", "v2", "triton")))
# Flags from before Transformer Engine's attention was the default, and of DeepSpeed's fork.
_LEGACY = ("use_legacy_models", "deepspeed", "DDP_impl", "data_impl", "checkpoint_activations")
_SCALINGS = {"mxfp8": "mx", "blockwise": "block"}
_BF16_LAYERS = ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")

_HARMLESS = r"""ENV_VARS TEST_\w+ LAUNCHER METRICS MODE \w+_SCRIPT (no_)?log_\w+ logging_level
(tensorboard|wandb|timing_log)_\w+ \w+_log_interval lr lr_(decay|warmup|wsd)_\w+ (decoupled_)?min_lr
decoupled_lr adam_(beta\d|eps) weight_decay clip_grad seed init_method\w*
init_model_with_meta_device
(no_|async_|dist_|auto_detect_|non_persistent_(local_|global_)?)?ckpt_\w+ use_dist_ckpt load save
use_persistent_ckpt_worker pretrained_checkpoint use_checkpoint_opt_param_scheduler finetune
save_(retain_)?interval async_(save|strategy) no_(load|save)_(optim|rng) mock_data split num_workers
(train_|valid_|test_|per_split_)?data_(args_|cache_)?path (vocab|merge)_file tiktoken_\w+
dataloader_(type fast_cache_load defer_npy_index_mmap) tokenizer_\w+ vocab_extra_ids
train_(iters|samples|tokens) eval_(iters|interval) exit_\w+ distributed_(backend|timeout_minutes)
use_mcore_models manual_gc(_eval|_interval)? no_mmap_bin_files high_priority_stream_groups
no_check_for_nan_in_loss_and_grad check_(for|weight_hash)_\w+ rerun_mode mscale(_all_dim)?
rotary_(base percent interleaved scaling_factor seq_len_interpolation_factor) norm_epsilon
use_rope_scaling rope_scaling_factor apply_layernorm_1p attention_softmax_in_fp32
apply_query_key_layer_scaling calculate_per_token_loss eod_mask_loss
reset_(attention_mask|position_ids) profile(_ranks|_step_start|_step_end)?
moe_router_(bias_update_rate dtype enable_expert_bias force_load_balancing fusion group_topk
load_balancing_type num_groups pre_softmax score_function topk_(limited_devices|scaling_factor)
padding_for_(fp8|quantization)) moe_(aux_loss_coeff z_loss_coeff permute_fusion per_layer_logging
(deepep|hybridep|flex_dispatcher)_num_sms flex_dispatcher_backend shared_expert_(gate|overlap))
mtp_loss_scaling_factor enable_experimental te_rng_tracker
overlap_param_gather(_with_optimizer_step)? ddp_(average_in_collective bucket_size num_buckets
pad_buckets_for_high_nccl_busbw) fp8_(amax_compute_algo amax_history_len margin)
(initial_|min_)?loss_scale(_window)? hysteresis override_(opt_param|lr)_scheduler
(bias_activation|apply_rope)_fusion cross_entropy_fusion_impl empty_unused_memory_level
disable_gloo_process_groups use_tp_pp_dp_mapping trust_remote_code max_position_embeddings
verify_integrity muon_(momentum nesterov scale_mode extra_scale_factor coefficient_type num_ns_steps
no_split_qkv) fim_\w+ straggler_\w+ no_masked_softmax_fusion bert_no_binary_head mask_prob
short_seq_prob data_impl inference_max_seq_length nproc_per_node nnodes node_rank master_\w+
no_pipeline_parallel no_query_key_layer_scaling no_data_sharding rope_type
moe_(loss_coeff|min_capacity|eval_capacity_factor) create_moe_param_group epochs (train|valid)_data
apply_wd_to_qk_layernorm tp_comm_overlap_cfg repeated_dataloader
cuda_graph_(modules|scope|warmup_steps) use_fused_weighted_squared_relu fp4_recipe
reuse_grad_buf_for_mxfp8_param_ag"""


def _read(config: ConfigKeys) -> None:
    for key in ("perform_rl_step", "grpo_group_size"):
        if config.on(key):
            trainer.refuse_generation(config, key, "GRPO")
    if config.word("MODE") == "inference" or config.key(*_GENERATING):
        raise config.refusal("MODE", "these arguments are for inference. Give a training job's.")
    read_model(config)
    config.take("training.seq_len", "seq_length", "encoder_seq_length")
    config.take("training.target_len", "decoder_seq_length")
    config.take(MICRO, "micro_batch_size")
    config.take(GLOBAL, "global_batch_size")
    steps = re.findall(r":(\d{1,9})", config.word("step_batch_size_schedule"))
    if steps:
        config.put(GLOBAL, int(steps[-1]), "step_batch_size_schedule")
    if steps or config.on("rampup_batch_size"):
        config.draft.assumptions.append("the global batch grows; the speed is for its last size")
    _read_precision(config)
    choices.read_optimizer(config, "optimizer")
    for key in filter(config.on, ("optimizer_cpu_offload", "cpu_optimizer")):
        config.offload(key, "optimizer")
    _read_kernels(config)
    read_layout(config)
    if config.word("optimizer") == "dist_muon" and not config.draft.fields[ZERO]:
        config.put(ZERO, 1, "optimizer")
    if config.on("deepspeed") and not deepspeed.read_named(config, "deepspeed_config"):
        config.put("parallel.engine", "deepspeed", "deepspeed")
    config.take(ZERO, "zero_stage")
    if (config.number("ds_sequence_parallel_size") or 1) > 1:  # Ulysses
        config.take("parallel.cp", "ds_sequence_parallel_size")
        config.put("parallel.cp_mode", "all-to-all", "ds_sequence_parallel_size")
    config.take("parallel.ep", "moe_expert_parallel_size")
    config.draft.unchecked.append("loading a checkpoint, and saving one")


def _read_precision(config: ConfigKeys) -> None:
    half = [dtype for dtype in ("bf16", "fp16") if config.on(dtype)]
    if half:
        config.put(PRECISION, half[0], half[0])
    else:
        config.assume(PRECISION, "fp32", "fp32, as neither --bf16 nor --fp16 is set")
    for dtype in ("fp8", "fp4"):
        if config.on(f"{dtype}_format") or config.on(dtype):
            config.put(PRECISION, dtype, f"{dtype}_format", dtype)
    narrow, scaling = config.draft.fields.get(PRECISION), _SCALINGS.get(config.word("fp8_recipe"))
    if narrow == "fp8":
        config.put("training.fp8_scaling", scaling, "fp8_recipe")
    if narrow in ("fp8", "fp4"):
        key = f"{narrow}_param_gather"
        config.put("training.fp8_weights", config.on(key) or None, key)
        config.unmodelled_if_on({"first_last_layers_bf16": f"all layers are taken as {narrow}"})
    config.skip("fp8_param_gather", "fp4_param_gather", "first_last_layers_bf16", *_BF16_LAYERS)
    if config.on("grad_reduce_in_bf16"):
        config.put("training.grad_dtype", "bf16", "grad_reduce_in_bf16")
    if config.on("accumulate_allreduce_grads_in_fp32"):
        config.put("training.grad_dtype", "fp32", "accumulate_allreduce_grads_in_fp32")


def _read_kernels(config: ConfigKeys) -> None:
    flash, backend = [key for key in _FLASH if config.on(key)], config.word("attention_backend")
    legacy = [key for key in _LEGACY if config.on(key)]
    kernels = config.word("transformer_impl")
    local = kernels == "local" or (legacy and not kernels)
    if backend in ("unfused", "local") or (local and not flash):
        config.put("training.attention", "eager", "attention_backend", "transformer_impl", *legacy)
    else:
        config.assume("training.attention", "flash")
    if config.on("cross_entropy_loss_fusion") and config.word("cross_entropy_fusion_impl") == "te":
        config.put("training.loss", "fused", "cross_entropy_fusion_impl")
    if any([config.on("cuda_graph_impl"), config.on("enable_cuda_graph")]):
        config.put("training.cuda_graphs", True, "cuda_graph_impl", "enable_cuda_graph")
    if "expandable_segments:true" in config.word(key := "ENV_VARS.PYTORCH_CUDA_ALLOC_CONF"):
        config.put("training.expandable_segments", True, key)


def _finish(config: ConfigKeys, draft: Draft) -> None:
    settle_layout(config, draft)
    model, fork = model_of(draft), config.on("deepspeed")
    if model and model.experts:
        config.settle(draft, choices.GROUPED, False, "moe_grouped_gemm")
        if not fork and "parallel.dispatcher" not in draft.fields:
            draft.fields["parallel.dispatcher"] = "all-gather"
            draft.assumptions.append("Megatron-LM's default: --moe-token-dispatcher-type allgather")
    if _has_mask(config) and model and model.family in ("gpt", "llama"):
        if "training.dense_mask" not in draft.fields:
            draft.assumptions.append(
                "Megatron-LM's default: each sample has a mask of seq-length² bytes, which "
                "--no-create-attention-mask-in-dataloader leaves out"
            )
        draft.fields.setdefault("training.dense_mask", True)


def _has_mask(config: ConfigKeys) -> bool:
    """GPTDataset's. Before it, and in DeepSpeed's fork, one mask served a whole batch."""
    key = "create_attention_mask_in_dataloader"
    without = [f"no_{key}", "dataloader_inter_document_masking", *_LEGACY[1:]]
    return not any([config.flag(key) is False, *map(config.on, without)])


FORMAT = Format(
    title="Megatron-LM",
    framework="megatron",
    read=_read,
    finish=_finish,
    canonical=canonical,
    harmless=_HARMLESS,
    spellings=SPELLINGS,
    choices={ZERO: (0, 1), "parallel.engine": ("megatron",)},
    refusals=refusals,
    launch_note=launch_note,
)
