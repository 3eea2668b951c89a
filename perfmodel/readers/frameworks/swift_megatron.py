"""ms-swift's `megatron sft`, `pt` and `rlhf`: Megatron's layout under ms-swift's own defaults."""

from collections.abc import Iterator

from perfmodel.readers.config_keys import ConfigKeys, Format, Keys, Spelling
from perfmodel.readers.frameworks import (
    choices,
    megatron_keys,
    swift_common,
    swift_grpo,
    swift_keys,
    trainer,
)
from perfmodel.readers.frameworks.choices import GROUPED, METHOD
from perfmodel.readers.frameworks.megatron_layout import (
    CHUNK_COUNTS,
    DISPATCHER,
    read_layout,
    settle_layout,
)
from perfmodel.readers.frameworks.swift_trained import TUNERS, read_tuner, settle_trained
from perfmodel.readers.merge import (
    ACCUM,
    ENGINE,
    GLOBAL,
    MICRO,
    OFFLOAD,
    PRECISION,
    RECOMPUTE,
    ZERO,
    whole_number,
)
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

# Those of megatron/arguments/megatron_args.py that differ from Megatron-LM's.
_DEFAULTS: Keys = {
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "recompute_granularity": "selective",
    "use_distributed_optimizer": True,
}
_OF_EXPERTS = {GROUPED: True, DISPATCHER: "all-to-all", "parallel.etp": 1}
_ADAPTERS = ("adapters", "mcore_adapter", "ref_adapters", "mcore_ref_adapter")
_BEFORE_4 = "train_type load save save_interval max_epochs load_safetensors"
_SCALINGS = {"mxfp8": "mx", "blockwise": "block"}
_UNFUSED = ("gradient_accumulation_fusion", "bias_activation_fusion")
_HARMLESS = r"""mcore_(ref_)?(model|adapter) (ref_)?(adapter_)?load load_safetensors save merge_lora
finetune no_(save|load)_(optim|rng) async_save use_persistent_ckpt_worker dist_ckpt_\w+ train_iters
perform_initialization no_initialization use_cpu_initialization eval_(iters|interval) lr min_lr
lr_(warmup|decay|wsd_decay)_\w+ (start|end)_weight_decay weight_decay_incr_style clip_grad muon_\w+
sgd_momentum manual_gc(_steps|_eval|_interval)? data_sharding num_workers tensorboard_\w+
calculate_per_token_loss te_rng_tracker attention_softmax_in_fp32 apply_query_key_layer_scaling
(masked_softmax|bias_dropout|apply_rope|moe_permute|cross_entropy_loss)_fusion overlap_p2p_comm
batch_p2p_comm align_(param_gather|grad_reduce) overlap_param_gather(_with_optimizer_step)?
nccl_comm_warmup fp8_amax_(history_len|compute_algo) fp4_recipe moe_(aux|z)_loss_coeff
moe_router_(load_balancing_type|dtype) moe_shared_expert_overlap moe_token_drop_policy
mtp_(loss_scaling_factor|decoder_input_detach) bridge_backend apply_wd_to_qk_layernorm
linear_decoupled_in_proj dsa_indexer_(loss_coeff|use_sparse_loss) router_replay_mode
(main_params|exp_avg|exp_avg_sq)_dtype distributed_(backend|timeout_minutes) colocate_groups"""


def _read(config: ConfigKeys) -> None:
    _fill_defaults(config)
    swift_common.read_job(config, "model", "mcore_model", "load")
    read_tuner(config)
    config.take(MICRO, "micro_batch_size")
    config.take(GLOBAL, "global_batch_size")
    config.take("model.mtp_layers", "mtp_num_layers")
    _read_precision(config)
    _read_layout(config)
    _read_optimizer(config)
    backend = config.word(key := "attention_backend")
    if backend in ("unfused", "local"):
        config.put("training.attention", "eager", key)
    elif backend.startswith("flash_"):
        choices.read_attention(config, key)
    is_fused = config.flag("cross_entropy_loss_fusion") is not False
    if config.word(key := "cross_entropy_fusion_impl") == "te" and is_fused:
        config.put("training.loss", "fused", key)
    for key in _UNFUSED:
        if config.flag(key) is False:
            config.unmodelled(key, "an unfused kernel", memory="more")


def _fill_defaults(config: ConfigKeys) -> None:
    """Into the keys, since Megatron's reader takes one that is left out as off."""
    is_old = not config.values.keys().isdisjoint(_BEFORE_4.split())
    tuner = config.key(*TUNERS) or TUNERS[is_old]
    defaults = {tuner: "full", **({} if swift_common.is_dump(config) else _DEFAULTS)}
    if config.word("rlhf_type") == "grpo":
        defaults |= {"use_vllm": True, "padding_free": True}
    if config.on("use_megatron_fsdp"):
        defaults["data_parallel_sharding_strategy"] = "optim_grads_params"
    if any(map(config.on, _ADAPTERS)) and config.word(tuner) in ("", "full"):
        config.values[tuner] = "lora"
    missing = {key: value for key, value in defaults.items() if key not in config.values}
    config.values |= missing
    if listed := ", ".join(f"{key}: {value}".lower() for key, value in missing.items()):
        config.draft.assumptions.append(f"{config.title}'s defaults: {listed}")


def _read_precision(config: ConfigKeys) -> None:
    dtype = config.word("torch_dtype")
    if not trainer.read_half(config):
        config.assume(PRECISION, "fp16" if dtype in ("float16", "float32") else "bf16")
    for narrow in ("fp8", "fp4"):
        if config.on(key := f"{narrow}_format"):
            config.put(PRECISION, narrow, key)
            config.take("training.fp8_weights", f"{narrow}_param_gather")
    if config.on("fp8_format"):
        config.put("training.fp8_scaling", _SCALINGS.get(config.word("fp8_recipe")), "fp8_recipe")
    if config.word("main_grads_dtype") == "bf16":
        config.put("training.grad_dtype", "bf16", "main_grads_dtype")
    config.skip("fp8_recipe", "fp8_param_gather", "fp4_param_gather")


def _read_layout(config: ConfigKeys) -> None:
    if config.word(key := "recompute_granularity") == "none":
        config.put(RECOMPUTE, "none", key)
        del config.values[key]
    read_layout(config)
    config.skip("data_parallel_sharding_strategy")
    if config.draft.fields.get("parallel.tp", 1) == 1 and "parallel.tp" not in config.given:
        config.put("parallel.sp", False, "sequence_parallel")


def _read_optimizer(config: ConfigKeys) -> None:
    name = choices.read_optimizer(config, "optimizer")
    if "muon" in name:
        config.put(ZERO, int(name == "distmuon"), "optimizer")
    share = config.real(key := "optimizer_offload_fraction")
    if config.flag("optimizer_cpu_offload"):
        config.offload("optimizer_cpu_offload", "optimizer")
        if share is not None and share < 1:
            config.unmodelled(key, "all of the optimizer is taken as offloaded", {OFFLOAD: ()})


def _finish(config: ConfigKeys, draft: Draft) -> None:
    config.remember(draft, f"{swift_keys.REMEMBERED} {_BEFORE_4}")
    model = model_of(draft)
    if model and model.experts:
        draft.fields |= _OF_EXPERTS | draft.fields
    settle_layout(config, draft)
    tp, cp = (whole_number(draft.fields, f"parallel.{name}") or 1 for name in ("tp", "cp"))
    slices = (tp if config.on("sequence_parallel") else 1) * (2 * cp if cp > 1 else 1)
    swift_common.pad_for_splitting(draft, slices)
    if model:
        settle_trained(config, draft, model)
    swift_grpo.settle(config, draft, whole_number(draft.fields, GLOBAL))


def _refusals(job: Job, draft: Draft) -> Iterator[str]:
    training = job.training
    yield from megatron_keys.refusals(job, draft)
    yield from swift_keys.shared_refusals(job, draft)
    yield from swift_grpo.refusals(job, training.global_batch)
    if generation := job.generation:
        prompts = (
            generation.rollout_batch or training.global_batch
        ) // generation.samples_per_prompt
        if prompts % (training.micro_batch * job.parallel.dp):
            yield "a round whose prompts the micro-batches don't divide"
    if training.optimizer == "muon" and job.parallel.zero != draft.fields.get(ZERO):
        yield "another stage for Muon"


def _in_its_words(spelling: Spelling) -> Spelling:
    """Recomputation is turned off by a word, and since 4.0 the chunks have another key."""

    def keys(job: Job, draft: Draft) -> Keys:
        assert not isinstance(spelling, str)
        found = spelling(job, draft)
        if "recompute_granularity" in found:
            found["recompute_granularity"] = job.training.recompute
        if CHUNK_COUNTS[0] in found and not any(map(draft.written.get, _BEFORE_4.split())):
            found[CHUNK_COUNTS[1]] = found.pop(CHUNK_COUNTS[0])
        return found

    return keys


def _batch_keys(job: Job, draft: Draft) -> Keys:
    batch = job.training.global_batch
    return {"global_batch_size": batch} | swift_grpo.step_keys(job, draft, batch)


FORMAT = Format(
    title="Megatron-SWIFT",
    framework="megatron",
    read=_read,
    finish=_finish,
    canonical=swift_common.canonical,
    harmless=f"{trainer.HARMLESS} {swift_common.HARMLESS} {swift_grpo.HARMLESS} {_HARMLESS}",
    spellings={
        **{name: _in_its_words(keys) for name, keys in megatron_keys.LAYOUT_SPELLINGS.items()},
        **swift_keys.SHARED_SPELLINGS,
        MICRO: "micro_batch_size",
        ACCUM: _batch_keys,
        METHOD: swift_keys.tuner_keys,
    },
    choices={ZERO: (0, 1), ENGINE: ("megatron",), METHOD: ("full", "lora")},
    refusals=_refusals,
    launch_note=swift_keys.launch_note,
)
