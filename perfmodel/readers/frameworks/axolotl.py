"""axolotl's YAML."""

from perfmodel.readers.config_keys import ConfigKeys, Format, Unmodelled
from perfmodel.readers.frameworks import (
    accelerate,
    axolotl_grpo,
    axolotl_keys,
    choices,
    fsdp,
    liger,
    trainer,
)
from perfmodel.readers.frameworks.axolotl_trained import read_adapters, settle_trained
from perfmodel.readers.frameworks.grpo_config import settle_grpo
from perfmodel.readers.merge import ACCUM, GPUS, LOSS, MICRO, PRECISION, RECOMPUTE, whole_number
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.gpu import Gpu
from perfmodel.spec.model import Model
from perfmodel.spec.spellings import items_in

_OLD_ATTENTION = {
    "flash_attention": "flash",
    "eager_attention": "eager",
    "sdp_attention": "sdpa",
    "xformers_attention": "sdpa",
}
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_KNOWN_PLUGINS = ("liger", "cutcrossentropy", "expertparallel", "swanlab", "lmeval")
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")

_UNMODELLED: Unmodelled = {
    "more": {
        "peft_use_dora": "DoRA's extra work and memory",
        "qat": "fake quantization adds work and memory",
        "selective_checkpointing": "some activations are kept through recomputation",
        "generate_samples do_causal_lm_eval dpo_generate_during_eval": "text is generated",
        "use_eaft": "this loss keeps more copies of the logits",
        "rl_adapter_ref_model": "a copy of the model is held as the reference",
        "bnb_config_kwargs.llm_int8_skip_modules": "these modules stay in 16 bits",
    },
    "less": {
        "tiled_mlp": "tiling the MLP saves activation memory",
        " ".join(_LORA_KERNELS): "fused adapter kernels are faster and save memory",
        "unsloth_lora_mlp unsloth_lora_qkv unsloth_lora_o use_kernels": "custom kernels",
        "layer_offloading": "frozen layers wait on the host",
        "auto_find_batch_size": "the batch is halved after an OOM",
        "gpu_memory_limit max_memory": "layers are spread over devices by size",
        "use_scattermoe use_sonicmoe fused_attn_kernel": "custom kernels",
        "device_map": "layers may be spread over the GPUs",
        "flash_attn_cross_entropy": "older releases fuse Llama's loss",
        "dpo_use_logits_to_keep": "older releases make no logits for the prompt",
    },
    "none": {
        "batch_flattening dpo_padding_free": "no time is spent on padding",
    },
    None: {
        "flex_attention sage_attention s2_attention": "this attention kernel is taken as sdpa",
        "deepcompile": "DeepSpeed's compiler",
    },
}
_HARMLESS = r"""strict model_type type_of_model revision_of_model (base|cls)_model_config
processor_config is_(falcon|llama|mistral|qwen)_derived_model (test_|pretraining_)?datasets?
special_tokens tokens eot_tokens added_tokens_overrides num_epochs default_system_message
train_on_inputs role_boundaries shuffle_(before_merging|merged)_datasets
sample_packing_(sequentially|mp_start_method|eff_est) sample_packing_(group|bin)_size
eval_sample_packing (evals|saves)_per_epoch
eval_(strategy|table_size|max_new_tokens|causal_lm_metrics) early_stopping_patience
loss_watchdog_(threshold|patience) cosine_(min|constant)_lr_ratio
lr_(quadratic_warmup|div_factor|groups) embedding_lr(_scale)? (hf_)?mlflow_\w+ comet_\w+ otel_\w+
gradio_\w+ hf_use_auth_token use_(tensorboard|wandb|mlflow|comet|swanlab|trackio|otel_metrics)
ray_(run_name|num_workers) resources_per_worker lora_(model_dir|fan_in_fan_out|on_cpu)
peft_(use_rslora|init_lora_weights) peft\.loftq_config auto_resume_from_checkpoints
dynamic_checkpoint resize_token_embeddings_to_32x mean_resizing_embeddings min_sample_len
max_prompt_len excess_length_strategy pad_to_multiple_of skip_prepare_dataset
num_dataset_shards_to_save flex_attn_compile_kwargs experimental_skip_move_to_device
fp8_enable_fsdp_float8_all_gather model_config\.output_router_logits rl_beta
(orpo|cpo|rpo|eaft|noisy_embedding)_alpha kto_(un)?desirable_weight
dpo_(beta|use_weighting|label_smoothing|norm_loss|loss_type|loss_weights) simpo_gamma
gc_(collect_)?steps bnb_config_kwargs\.bnb_4bit_(quant_type|quant_storage|compute_dtype)
embeddings_skip_upcast qlora_sharded_model_loading fsdp_final_state_dict_type heads_k_stride
ring_attn_func tiled_mlp_(num_shards|use_original_mlp) chunked_cross_entropy_num_chunks
liger_(rope|layer_norm|rms_norm_gated|use_token_scaling) model_quantization_config_kwargs
(streaming|pretrain)_multipack_buffer_size pretrain_multipack_attn num_labels
center_rewards_coefficient fix_untrained_tokens profiler_steps(_start)?
flash_attn_(rms_norm|fuse_qkv|fuse_mlp) reinit_weights curriculum_sampling
jagged_restart_(warmup_|anneal_)?steps relora(_prune_ratio|_prune_method|_cpu_offload)?
relora_(warmup_|anneal_)?steps dion_(lr|momentum) eaft_k quantization base_model_ignore_patterns
image_resize_algorithm lisa_(step_interval|layers_attribute) spectrum_model_name
llama4_linearized_experts
eta_min gptq_disable_exllama"""


def _read(config: ConfigKeys) -> None:
    method = config.word("rl")
    if method and method not in (
        "dpo",
        "ipo",
        "orpo",
        "simpo",
        "kto",
        "false",
        *axolotl_grpo.METHODS,
    ):
        trainer.refuse_generation(config, "rl", "an online method other than GRPO")
    name = config.take("model.name", "base_model")
    if method in axolotl_grpo.METHODS:
        axolotl_grpo.read(config)
    else:
        config.take("training.seq_len", "sequence_len", default=512)
        if not any([config.flag("sample_packing"), config.flag("pad_to_sequence_len")]):
            trainer.note_unpacked(config, "sequence_len")
        _read_objective(config, method)
    _read_batch(config)
    _read_precision(config)
    _read_recomputation(config)
    _read_kernels(config)
    read_adapters(config, name)
    trainer.read_optim(config, "optimizer")
    if config.on("torch_empty_cache_steps"):
        config.put("training.empties_cache", True, "torch_empty_cache_steps")
    trainer.read_engine(config, fsdp_version=1)
    _read_mesh(config)
    config.unmodelled_by_effect(_UNMODELLED)
    config.draft.unchecked.append(trainer.UNCHECKED)


def _read_batch(config: ConfigKeys) -> None:
    config.take(MICRO, "micro_batch_size", default=1)
    config.take(ACCUM, "gradient_accumulation_steps", default=1)
    if config.number("batch_size") and not config.key("gradient_accumulation_steps"):
        config.draft.warnings.append(  # the schema's default of 1 is filled in before it is used
            "axolotl derives no accumulation from batch_size. "
            "Write gradient_accumulation_steps in its place."
        )
    if config.real("val_set_size") or config.on("test_datasets"):
        config.take("training.eval_batch", "eval_batch_size")
        config.unmodelled_if_on({"eval_sequence_len": "evaluation is taken at sequence_len"})
    config.skip("eval_batch_size", "eval_sequence_len")


def _read_objective(config: ConfigKeys, method: str) -> None:
    if config.on("rl"):
        config.put("training.objective", "dpo", "rl")
        if method in ("orpo", "simpo") or config.on("precompute_ref_log_probs"):
            config.put("training.reference_free", True, "rl")
        if method == "kto":
            config.unmodelled("rl", "KTO is taken as DPO")
    elif config.on("reward_model"):
        config.put("training.objective", "dpo", "reward_model")
        config.put("training.reference_free", True, "reward_model")
        config.unmodelled("reward_model", "taken as pairs with logits", {LOSS: "chunked"})
    elif config.on("process_reward_model"):
        config.put("training.objective", "classification", "process_reward_model")


def _read_precision(config: ConfigKeys) -> None:
    """axolotl loads the weights in the dtype that it computes in."""
    bf16 = config.word("bf16")
    fp16 = config.word("fp16") != "auto" and config.flag("fp16", "float16")
    if bf16 == "full" or (bf16 != "auto" and config.flag("bf16", "bfloat16")):
        config.put(PRECISION, "bf16", "bf16")
    elif fp16:
        config.put(PRECISION, "fp16", "fp16")
    elif bf16 in ("", "auto") and not config.flag("float32"):
        config.assume(PRECISION, "bf16", None if bf16 else "bf16: auto")
    else:
        config.put(PRECISION, "fp32", "bf16")
    if config.flag("fp8"):
        config.put(PRECISION, "fp8", "fp8")
    config.assume("training.load_dtype", "bf16")
    if config.word("tf32") in ("", "auto"):
        config.assume("training.tf32", True)
    else:
        config.take("training.tf32", "tf32")
    if config.word("torch_compile") == "auto":
        config.put("training.compile", True, "torch_compile")
    else:
        config.take("training.compile", "torch_compile")


def _read_recomputation(config: ConfigKeys) -> None:
    key = "gradient_checkpointing"
    if config.word(key) in (*axolotl_keys.OLD_OFFLOADING, "unsloth"):
        config.put(RECOMPUTE, "full", key)
        config.offload(key, "activations")
    else:
        config.switch(RECOMPUTE, "full", "none", key)
    if config.on("activation_offloading"):
        config.offload("activation_offloading", "activations")
    # core/builders/base.py: beside adapters, all activations go to the host and none is recomputed.
    mode = key if config.word(key) in axolotl_keys.OLD_OFFLOADING else "activation_offloading"
    if config.on("adapter") and config.on(mode) and config.word(mode) != "hidden_states":
        config.put(RECOMPUTE, "none", mode)
    for name in (key, "activation_offloading"):
        if "disk" in config.word(name):
            config.unmodelled(
                name, "offloading to disk is taken as offloading to the host", memory="none"
            )


def _read_kernels(config: ConfigKeys) -> None:
    for key, kind in _OLD_ATTENTION.items():
        if config.flag(key):
            config.put("training.attention", kind, key)
    choices.read_attention(config, "attn_implementation")

    plugins = [plugin.rpartition(".")[2] for plugin in config.words("plugins")]
    if "kernelsplugin" in plugins and not any(map(config.on, ("use_scattermoe", "use_sonicmoe"))):
        config.put(choices.GROUPED, False, "plugins")  # its default is eager
    choices.read_experts(config, "experts_implementation")
    if "expertparallelplugin" in plugins:
        config.put("parallel.dispatcher", "deepep", "plugins")
    for plugin in plugins:
        if not plugin.startswith(_KNOWN_PLUGINS):
            config.draft.unmodelled.append(f"plugins: {plugin[:60]!r} (what this plugin does)")
    config.skip("liger_rms_norm", "liger_glu_activation", "liger_swiglu", "liger_cross_entropy")
    if "ligerplugin" in plugins:
        if config.flag("liger_rms_norm") and config.flag("liger_glu_activation", "liger_swiglu"):
            config.put("training.fused_kernels", True, "liger_rms_norm")
        if config.flag("liger_cross_entropy"):
            config.put(LOSS, "fused", "liger_cross_entropy")
        if config.flag("liger_fused_linear_cross_entropy"):
            config.put(LOSS, "chunked", "liger_fused_linear_cross_entropy")
    elif config.flag("liger_fused_linear_cross_entropy"):
        config.draft.warnings.append(f"The liger keys have no effect without the plugin {_LIGER}.")
    if config.flag("chunked_cross_entropy"):  # slices of logits that are still held whole
        config.put(LOSS, "fused", "chunked_cross_entropy")
    if config.flag("cut_cross_entropy") is not False and "cutcrossentropyplugin" in plugins:
        config.put(LOSS, "chunked", "plugins")
    if config.on("rl"):  # these trainers ask the model for its logits
        generates = config.word("rl") in axolotl_grpo.METHODS
        key = axolotl_grpo.LIGER_LOSS if generates else "dpo_use_liger_kernel"
        config.put(LOSS, "chunked" if config.flag(key) else "standard", key)


def _settle_liger(config: ConfigKeys, draft: Draft, model: Model) -> None:
    """integrations/liger/plugin.py. To a model that Liger doesn't list, it tries a generic loss."""
    kind, key = liger.kind_of(model), "liger_fused_linear_cross_entropy"
    if kind in axolotl_keys.LIGER_WITHOUT_LOSS:
        liger.take_back(config, draft, key)
    elif not liger.patches(model, axolotl_keys.LIGER_MODELS):
        liger.take_back(config, draft, "liger_rms_norm", "liger_cross_entropy")
        if model.vision:
            liger.take_back(config, draft, key)
        elif (origin := draft.origins.get(LOSS)) and origin.key == key:
            text = f"Liger doesn't list {kind}, and axolotl's own patch for {key} is experimental."
            config.ask(text, {LOSS: "standard"})


def _settle_packing(config: ConfigKeys, draft: Draft, model: Model) -> None:
    """sdpa runs packed documents without a mask where it can (loaders/patch_manager.py)."""
    masks = config.flag("sdpa_varlen") is False or bool(model.sliding_window)
    if config.flag("sample_packing") and (
        masks or draft.fields.get("training.attention") == "eager"
    ):
        config.settle(draft, "training.packing_mask", "sample", "sample_packing")


def _read_mesh(config: ConfigKeys) -> None:
    if config.flag("use_ray") and (workers := config.number("ray_num_workers")):
        config.put(GPUS, workers, "ray_num_workers")
    ranks = config.take("parallel.tp", "tensor_parallel_size") or 1
    ranks *= config.take("parallel.cp", "context_parallel_size", "sequence_parallel_degree") or 1
    ranks *= config.take("parallel.ep", "expert_parallel_size") or 1  # an axis of its own here
    shards, replicas = config.number("dp_shard_size"), config.number("dp_replicate_size")
    if shards or replicas:
        config.put(
            GPUS, ranks * (shards or 1) * (replicas or 1), "dp_shard_size", "dp_replicate_size"
        )


def _finish(config: ConfigKeys, draft: Draft) -> None:
    fields = draft.fields
    draft.written["plugins"] = [str(item) for item in items_in(config.get("plugins") or [])]
    config.remember(draft, axolotl_keys.REMEMBERED)
    if config.key("batch_size"):  # once it goes, axolotl wants both of these written out
        config.remember(draft, "micro_batch_size gradient_accumulation_steps")
    accelerate.finish(config, draft)
    trainer.question_sharding_by_name(config, draft)
    fsdp.fewest_gpus_for_experts(draft)
    fsdp.settle_replicas(draft, config.number("dp_replicate_size"))
    if config.real("val_set_size") or config.on("test_datasets"):
        fields.setdefault("training.eval_batch", whole_number(fields, MICRO) or 1)
    if config.word("rl") in axolotl_grpo.METHODS:
        settle_grpo(config, draft, axolotl_grpo.KEYS)
    gpu = choices.gpu_in(draft)
    if model := model_of(draft):
        settle_trained(config, draft, model)
        _settle_liger(config, draft, model)
        _settle_packing(config, draft, model)
        # axolotl requires flash-linear-attention, except on Arm hosts. mamba_ssm is an extra.
        if model.mixer and model.mixer.kind == "gated-delta" and not _has_arm_host(gpu):
            fields.setdefault(choices.MIXER_KERNELS, True)
    if PRECISION not in draft.origins and PRECISION not in config.given and gpu and not gpu.bf16:
        fields[PRECISION] = "fp16"
    # axolotl's own FSDP2 set-up leaves out accelerate's upcast of the weights to fp32.
    if fields.get("parallel.engine") == "fsdp2" and fields[PRECISION] == "bf16":
        fields[PRECISION] = "bf16-pure"


def _has_arm_host(gpu: Gpu | None) -> bool:
    return gpu is not None and gpu.name.startswith(("GH", "GB"))


FORMAT = Format(
    title="axolotl",
    framework="transformers",
    read=_read,
    finish=_finish,
    harmless=f"{trainer.HARMLESS} {_HARMLESS}",
    spellings=axolotl_keys.SPELLINGS,
    choices=trainer.CHOICES,
    refusals=axolotl_keys.refusals,
    companions=axolotl_keys.companions,
    launch_note=axolotl_keys.launch_note,
)
