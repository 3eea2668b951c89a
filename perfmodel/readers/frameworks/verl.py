"""verl's GRPO and its kin, under FSDP or Megatron. The defaults are those of verl 0.9.1."""

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, Format, Unmodelled
from perfmodel.readers.frameworks import adapters, choices, images
from perfmodel.readers.frameworks.megatron_layout import (
    DISPATCHER,
    read_adapted,
    read_layout,
    settle_layout,
)
from perfmodel.readers.frameworks.verl_batches import GROUP, settle_batches
from perfmodel.readers.frameworks.verl_config import (
    ACTOR,
    FSDP,
    MODEL,
    REF,
    ROLLOUT,
    STRATEGY,
    canonical,
    compose,
)
from perfmodel.readers.frameworks.verl_keys import (
    BETWEEN_PHASES,
    FSDP_SPELLINGS,
    LENGTHS,
    MEGATRON_SPELLINGS,
    MOVED,
    NODE_COUNT,
    OF_VLLM,
    PER_NODE,
    ULYSSES,
    megatron_companions,
    refusals,
)
from perfmodel.readers.merge import (
    ENGINE,
    GPUS,
    LOSS,
    NODES,
    PRECISION,
    RECOMPUTE,
    ZERO,
    names_a_model,
    whole_number,
)
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import NotModelled, shown
from perfmodel.spec.resolve import GPUS_PER_NODE

_ENGINES = {"dp": "fsdp1", "fsdp": "fsdp1", "fsdp2": "fsdp2", "megatron": "megatron"}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), "fp32"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "float16"), "fp16"),
}
_PATH, _ESTIMATOR = f"{MODEL}path", "algorithm.adv_estimator"
_USUAL_LENGTH, _USUAL_SEQUENCES = 512, 256

_UNMODELLED: Unmodelled = {
    "more": {
        "reward_model.enable reward.reward_model.enable": "a reward model",
        "distillation.enabled": "a teacher model",
        f"{MODEL}mtp.enable": "multi-token prediction",
        f"{ACTOR}entropy_coeff {ACTOR}calculate_entropy": "the entropy's copies of the logits",
        f"{FSDP}use_no_sync_for_gradient_accumulation": "gradients stay whole",
        f"{FSDP}wrap_policy.min_num_params": "modules are wrapped by their size",
    },
    "less": {
        f"{MODEL}tiled_mlp.enabled": "MLPs run in tiles",
        f"{ROLLOUT}quantization": "the rollout's weights are quantised",
        f"{ACTOR}use_prefix_grouper": "a group's prompt is computed once",
    },
    "none": {
        f"{ROLLOUT}multi_turn.enable": "the time of tools and of further turns",
        "algorithm.filter_groups.enable": "groups that are dropped are generated again",
    },
}
_HARMLESS = rf"""hydra ray_kwargs ray_init global_profiler transfer_queue critic
custom_reward_function sandbox_fusion reward reward_model distillation (.+\.)?_target_
algorithm\.(gamma lam norm_adv_by_std_in_grpo kl_penalty kl_ctrl use_pf_ppo pf_ppo filter_groups
rollout_correction) trainer\.(balance_batch total_epochs total_training_steps project_name
experiment_name logger log_val_generations (rollout|validation)_data_dir (save|test)_freq
resume_(mode|from_path) val_before_train critic_warmup default_(hdfs|local)_dir device
del_local_ckpt_after_load max_(actor|critic)_ckpt_to_keep ray_wait_register_center_timeout
use_legacy_worker_impl use_v1) data\.(tokenizer use_shm (train|val)_(files|max_samples) prompt_key
reward_fn_key val_batch_size return_(raw_chat|raw_input_ids|full_prompt|multi_modal_inputs) seed
(validation_)?shuffle dataloader_num_workers filter_overlong_prompts(_workers)? truncation sampler
trust_remote_code custom_cls apply_chat_template_kwargs (image|video|audio)_key)
actor_rollout_ref\.(nccl_timeout (actor|ref|rollout)\.profiler)
{MODEL}(tokenizer_path use_shm trust_remote_code custom_chat_template lora_alpha mtp tiled_mlp
fused_kernel_options override_config\.(model_config\.)?max_position_embeddings exclude_modules
lora\.(alpha lora_[AB]_init_method dropout_position))
{ACTOR}(clip_ratio(_low|_high|_c)? tau_(pos|neg) policy_loss loss_(agg_mode|scale_factor) shuffle
kl_loss_(coef|type) data_loader_seed checkpoint grad_clip use_torch_compile router_replay
entropy_(checkpointing from_logits_with_chunking from_logits_chunk_size)
optim\.(lr lr_(warmup|decay|wsd|scheduler)_\w+ min_lr(_ratio)? weight_decay betas clip_grad
warmup_style num_cycles total_training_steps) fsdp_config\.(seed use_orig_params forward_prefetch
strategy use_torch_compile mixed_precision\.buffer_dtype))
{REF}(strategy use_torch_compile entropy_(checkpointing from_logits_with_chunking)
fsdp_config\.(param_offload forward_prefetch) megatron\.(use_dist_checkpointing seed
dist_checkpointing_path)) {ROLLOUT}(mode temperature top_[kp] seed do_sample val_kwargs load_format
layered_summon max_num_batched_tokens enable_(chunked_prefill prefix_caching rollout_routing_replay)
cudagraph_capture_sizes disable_log_stats calculate_log_probs multi_stage_wake_up multi_turn agent
trace prometheus skip_tokenizer_init checkpoint_engine over_sample_rate server sglang_rollout_mode
engine_kwargs\.(vllm\.disable_mm_preprocessor_cache sglang\.attention_backend))
seed grad_offload (use|vanilla)_mbridge use_dist_checkpointing dist_checkpointing_path router_replay
(apply_rope bias_activation bias_dropout gradient_accumulation masked_softmax moe_permute)_fusion
moe_(router_dtype aux_loss_coeff z_loss_coeff shared_expert_overlap) persist_layer_norm
deallocate_pipeline_outputs overlap_cpu_optimizer_d2h_h2d"""


def _read(config: ConfigKeys) -> None:
    compose(config)
    _refuse_critic(config)
    config.put("training.objective", "grpo", _ESTIMATOR)
    if not config.take("model.name", _PATH) and not names_a_model(config.given):
        raise config.refusal(_PATH, f"{_PATH} is missing. Add it, or give --model.", "model.name")
    if "$" in config.word(_PATH).rpartition("/")[2] and not names_a_model(config.given):
        raise config.bad_value(_PATH, "", "model.name")
    _read_gpus(config)
    kl = (f"{ACTOR}use_kl_loss", "algorithm.use_kl_in_reward")
    config.put("training.reference_free", not list(filter(config.flag, kl)), *kl)
    config.put(LOSS, "chunked" if config.flag(key := f"{MODEL}use_fused_kernels") else "fused", key)
    choices.read_optimizer(config, f"{ACTOR}optim.optimizer")
    config.assume("training.attention", "flash")
    config.assume("training.copies_logits", False)  # `logprobs_from_logits` works in place
    engine = config.choice(_ENGINES, STRATEGY, "model_engine") or "fsdp1"
    if engine == "megatron":
        _read_megatron(config)
    else:
        _read_fsdp(config, engine)
    _read_rollout(config)
    config.unmodelled_by_effect(_UNMODELLED)
    config.draft.unchecked.append("sending the weights to the rollout, and saving a checkpoint")


def _refuse_critic(config: ConfigKeys) -> None:
    """`need_critic` in trainer/ppo/utils.py."""
    estimator, enabled = config.word(_ESTIMATOR) or "gae", config.flag("critic.enable")
    if enabled or (enabled is None and estimator == "gae"):
        cause = "critic.enable is true" if enabled else f"{_ESTIMATOR} is gae, verl's default"
        raise NotModelled(
            f"{config.home(_ESTIMATOR).name}: {cause}. This is PPO with a critic, which is not "
            f"modelled. {_ESTIMATOR}=grpo, and others without a critic, are."
        )
    if estimator == "remax":
        config.unmodelled(_ESTIMATOR, "a second, greedy round of generation", memory="none")


def _read_gpus(config: ConfigKeys) -> None:
    """Ray starts as many workers as the keys say, whatever the launch has."""
    if GPUS in config.given:
        config.answered.update((PER_NODE, NODE_COUNT))
        config.skip(PER_NODE, NODE_COUNT)
        if not all(config.word(key).isdecimal() for key in (PER_NODE, NODE_COUNT)):
            return
    if "$" in config.word(PER_NODE):
        raise config.bad_value(PER_NODE, "", GPUS)
    written = config.take(NODES, NODE_COUNT)
    nodes = whole_number(config.given, NODES) or written or 1
    config.put(NODES, nodes, NODE_COUNT)
    config.put(GPUS, (config.number(PER_NODE) or GPUS_PER_NODE) * nodes, PER_NODE)


def _read_fsdp(config: ConfigKeys, engine: str) -> None:
    """workers/engine/fsdp/transformer_impl.py. The reference model is always on the host."""
    config.put(ENGINE, engine, STRATEGY)
    config.put(ZERO, 2 if config.flag(key := f"{FSDP}reshard_after_forward") is False else 3, key)
    held = config.choice(_DTYPES, f"{FSDP}model_dtype") or "fp32"
    compute = config.choice(_DTYPES, f"{FSDP}mixed_precision.param_dtype", f"{FSDP}dtype") or "bf16"
    style = "" if compute == "fp32" else "-amp" if held == "fp32" else "-pure"
    config.put(PRECISION, compute + style, f"{FSDP}model_dtype")
    key = f"{FSDP}mixed_precision.reduce_dtype"
    config.put("parallel.reduce_dtype", config.choice(_DTYPES, key), key)
    config.switch(RECOMPUTE, "full", "none", f"{MODEL}enable_gradient_checkpointing", default=True)
    choices.read_attention(config, f"{MODEL}override_config.attn_implementation")
    config.put("training.fused_kernels", config.flag(key := f"{MODEL}use_liger") or None, key)
    config.skip(*ULYSSES, f"{REF}ulysses_sequence_parallel_size")
    if key := next((key for key in ULYSSES if (config.number(key) or 1) > 1), ""):
        config.take("parallel.cp", key)
    config.assume("parallel.cp_mode", "all-to-all")
    if config.flag(key := f"{FSDP}offload_policy") and engine == "fsdp2":
        config.offload(key, "optimizer", "params")
    if config.flag(key := f"{MODEL}enable_activation_offload"):
        config.offload(key, "activations")
    _read_between_phases(config, FSDP, reference=True)
    if _read_rank(config, f"{MODEL}lora_rank", f"{MODEL}lora_adapter_path"):
        adapters.read_targets(config, f"{MODEL}target_modules")
    config.skip(f"{MODEL}target_modules")


def _read_megatron(config: ConfigKeys) -> None:
    config.put("framework", "megatron", STRATEGY)
    for key in ("sequence_parallel", "use_distributed_optimizer"):
        config.values.setdefault(key, True)
    read_layout(config)
    if config.draft.fields.get("parallel.tp", 1) == 1:
        config.put("parallel.sp", False, "sequence_parallel")
    config.put(PRECISION, config.choice(_DTYPES, "dtype") or "bf16", "dtype")
    config.assume(RECOMPUTE, "none", "recompute_granularity: null")
    if config.word("attention_backend") in ("unfused", "local"):
        config.put("training.attention", "eager", "attention_backend")
    if config.flag("optimizer_cpu_offload"):
        config.offload("optimizer_cpu_offload", "optimizer")
        if (config.real(key := "optimizer_offload_fraction") or 1) < 1:
            config.unmodelled(key, "all of the optimizer is taken as offloaded", memory="more")
    reference = config.flag(f"{REF}megatron.param_offload", "param_offload")
    _read_between_phases(config, "", reference=bool(reference))
    for key in config.under(f"{REF}megatron"):
        if str(config.values[key]) == str(config.values.get(key.rpartition(".")[2], 1)):
            config.skip(key)  # the reference is laid out as the policy is
    config.skip(f"{MODEL}enable_gradient_checkpointing", "optimizer_offload_fraction")
    if _read_rank(config, f"{MODEL}lora.rank", f"{MODEL}lora.adapter_path"):
        read_adapted(config, f"{MODEL}lora.")
        if config.word(key := f"{MODEL}lora.type") not in ("", "lora", "vlm_lora"):
            config.unmodelled(key, "taken as plain LoRA", memory="more")


def _read_between_phases(config: ConfigKeys, section: str, *, reference: bool) -> None:
    moved = [kind for kind, key in BETWEEN_PHASES.items() if config.flag(section + key)]
    config.put(MOVED, moved + ["reference"] * reference, f"{section}param_offload")


def _read_rank(config: ConfigKeys, rank: str, path: str) -> bool:
    """Returns whether there are adapters."""
    has_rank, is_saved = (config.number(rank) or 0) > 0, config.on(path)
    if has_rank:
        config.take("training.lora_rank", rank)
    elif is_saved:
        config.unmodelled(path, "the rank is in the adapter's own file")
    if has_rank or is_saved:
        choices.put_adapters(config, None, rank, path)
        config.assume(choices.TARGETS, "all-linear")
    return has_rank or is_saved


def _read_rollout(config: ConfigKeys) -> None:
    name = config.word(key := f"{ROLLOUT}name") or "vllm"
    config.put("generation.engine", "transformers" if name == "hf" else "vllm", key)
    if name not in ("vllm", "hf"):
        config.draft.assumptions.append(
            f"{key}: {shown(name)} is taken as vLLM, with the same share of memory"
        )
    for field, (key, default) in OF_VLLM.items():
        config.take(field, key, default=default)
    for field, key in LENGTHS.items():
        config.take(field, key, default=_USUAL_LENGTH)
    config.take(GROUP, f"{ROLLOUT}n", default=1)
    config.take("generation.reuses", f"{ACTOR}ppo_epochs")
    config.take("generation.colocated", "actor_rollout_ref.hybrid_engine")
    config.assume("generation.colocated", True)
    config.take("generation.padding_free", f"{MODEL}use_remove_padding", default=True)
    config.put("generation.cuda_graphs", not config.flag(key := f"{ROLLOUT}enforce_eager"), key)
    if not config.take("generation.max_model_len", key := f"{ROLLOUT}max_model_len"):
        config.draft.unchecked.append(
            f"vLLM's room for one sequence of the model's whole context, as {key} is not set"
        )
    for split in ("data_parallel_size", "expert_parallel_size", "pipeline_model_parallel_size"):
        if (config.number(key := ROLLOUT + split) or 1) > 1:
            config.unmodelled(key, "the rollout is split by tensor parallelism only", memory="less")
    if (config.number(key := f"{ROLLOUT}max_num_seqs") or _USUAL_SEQUENCES) < _USUAL_SEQUENCES:
        config.unmodelled(key, "fewer completions are made at once", memory="none")


def _finish(config: ConfigKeys, draft: Draft) -> None:
    fields, model = draft.fields, model_of(draft)
    size = config.number(key := f"{FSDP}fsdp_size") or 0
    if fields.get("framework") == "megatron":
        settle_layout(config, draft)
        if model and model.experts:  # as Megatron-Bridge builds a mixture
            fields.setdefault(choices.GROUPED, True)
            fields.setdefault(DISPATCHER, "all-to-all")
    elif 0 < size < (whole_number(fields, GPUS) or 0):
        config.settle(draft, "parallel.shard_group", size, key)
    settle_batches(config, draft)
    frozen = config.flag(f"{ACTOR}freeze_vision_tower") or (
        fields.get(choices.METHOD) == "lora" and "visual" in config.word(f"{MODEL}exclude_modules")
    )
    has_key = config.key("data.image_key") and not config.sources[0].is_dump
    sign = _PATH if has_key or images.is_named_for_vision(config, _PATH) else None
    if model:
        images.settle_images(config, draft, model, sign=sign, trained=not frozen)


_FSDP = Format(
    title="verl",
    framework="transformers",
    read=_read,
    finish=_finish,
    canonical=canonical,
    harmless=_HARMLESS,
    spellings=FSDP_SPELLINGS,
    choices={
        ENGINE: ("fsdp1", "fsdp2"),
        ZERO: (2, 3),
        LOSS: ("fused", "chunked"),
        RECOMPUTE: ("none", "full"),
        choices.METHOD: ("full", "lora"),
    },
    refusals=refusals,
)
_MEGATRON = replace(
    _FSDP,
    framework="megatron",
    spellings=MEGATRON_SPELLINGS,
    companions=megatron_companions,
    choices={ENGINE: ("megatron",), LOSS: ("fused", "chunked")},
)
FORMAT = replace(_FSDP, backends={"megatron": _MEGATRON})
