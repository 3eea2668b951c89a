"""Megatron's parallelism and recomputation, which LLaMA-Factory passes on by the same names."""

import re

from perfmodel.readers.config_keys import ConfigKeys, Unmodelled, is_on
from perfmodel.readers.frameworks import fsdp
from perfmodel.readers.frameworks.choices import GROUPED, TARGETS
from perfmodel.readers.frameworks.megatron_layers import HYBRID, hybrid_stages
from perfmodel.readers.merge import (
    CHUNKS,
    END_STAGES,
    PP,
    RECOMPUTE,
    STAGE_LAYERS,
    ZERO,
    whole_number,
)
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import coerce

MODULES, DISPATCHER = "training.recompute_modules", "parallel.dispatcher"
SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}
CHUNK_COUNTS = ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size")
LAYERS_PER_CHUNK = "num_layers_per_virtual_pipeline_stage"
LAYOUT = "pipeline_model_parallel_layout"
END_LAYERS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
COUNTED_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
OLD_RECOMPUTE = ("recompute_activations", "moe_layer_recompute")
DISPATCHERS = {"allgather": "all-gather", "alltoall": "all-to-all", "flex": "deepep"}
_STRATEGIES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_LINEARS = {
    "linear_qkv": ("q", "k", "v"),
    "linear_proj": ("o",),
    "linear_fc1": ("gate", "up"),
    "linear_fc2": ("down",),
}
# Arguments that hold only beside certain layouts, batches or recomputation.
_DEPENDENT = """checkpoint_activations distribute_saved_activations tp_comm_overlap deepspeed
overlap_param_gather overlap_param_gather_with_optimizer_step fp8_param_gather fp4_param_gather
use_precision_aware_optimizer use_megatron_fsdp use_custom_fsdp use_torch_fsdp2 cuda_graph_impl
enable_cuda_graph hierarchical_context_parallel_sizes no_overlap_p2p_communication
overlap_moe_expert_parallel_comm max_position_embeddings encoder_seq_length rampup_batch_size
step_batch_size_schedule eval_global_batch_size eval_micro_batch_size"""

_UNMODELLED: Unmodelled = {
    "more": {
        "no_gradient_accumulation_fusion": "gradients pass through a temporary",
        "no_rope_fusion no_bias_swiglu_fusion no_bias_gelu_fusion": "an unfused kernel",
        "no_bias_dropout_fusion no_persist_layer_norm": "an unfused kernel",
    },
    "less": {
        "use_precision_aware_optimizer": "optimizer state in fewer bits",
        "moe_expert_capacity_factor": "tokens over an expert's capacity are dropped",
        "distribute_saved_activations": "checkpoints are split over the tensor-parallel ranks",
        "fine_grained_activation_offloading": "some activations go to the host",
    },
    "none": {
        "overlap_moe_expert_parallel_comm": "the experts' traffic runs beside compute",
        "deterministic_mode": "deterministic kernels are slower",
    },
    None: {"use_checkpoint_args use_mp_args_from_checkpoint_args": "the checkpoint has its own"},
}


def canonical(key: str) -> str:
    key = re.sub(r"^(MODEL_ARGS|language_model|model_parallel)\.", "", key)
    return key if key.startswith("ENV_VARS") else key.lstrip("-").replace("-", "_")


def argument(draft: Draft, name: str) -> str:
    """The argument as a flag, unless the user's file has plain keys."""
    flags = any(
        origin.key.startswith("--") and origin.file == draft.name
        for origin in draft.origins.values()
    )
    return "--" + name.replace("_", "-") if flags else name


def read_layout(config: ConfigKeys) -> None:
    config.assume("parallel.engine", "megatron")
    for field, key in SIZES.items():
        config.take(f"parallel.{field}", key)
    config.take("parallel.etp", "expert_tensor_parallel_size")
    for field, key in (("sp", "sequence_parallel"), ("overlap", "overlap_grad_reduce")):
        config.put(f"parallel.{field}", config.on(key), key)
    config.put("parallel.tp_overlap", config.on("tp_comm_overlap") or None, "tp_comm_overlap")
    config.put(ZERO, int(config.on("use_distributed_optimizer")), "use_distributed_optimizer")
    if any([config.on("use_megatron_fsdp"), config.on("use_custom_fsdp")]):
        key = "data_parallel_sharding_strategy"
        stage = config.choice(_STRATEGIES, key)
        config.put(ZERO, 3 if stage is None else stage, key, "use_megatron_fsdp", "use_custom_fsdp")
    if config.on("use_torch_fsdp2"):
        config.put(ZERO, 3, "use_torch_fsdp2")
    if config.draft.fields[ZERO] > 1:
        config.assume("parallel.engine", "fsdp2")
    if "a2a" in config.words("cp_comm_type"):
        config.put("parallel.cp_mode", "all-to-all", "cp_comm_type")
    if config.key(key := "moe_grouped_gemm"):
        config.put(GROUPED, config.on(key), key)
    config.put(DISPATCHER, config.choice(DISPATCHERS, key := "moe_token_dispatcher_type"), key)
    config.skip("moe_enable_deepep")
    config.take(CHUNKS, *CHUNK_COUNTS)
    for name, key in zip(END_STAGES, END_LAYERS, strict=True):
        config.take(name, key)
    _read_stages(config)
    _read_recomputation(config)
    config.unmodelled_by_effect(_UNMODELLED)


def read_adapted(config: ConfigKeys, section: str) -> None:
    """The fields of Megatron-Bridge's `LoRA`."""
    config.take("training.lora_dropout", f"{section}dropout")
    names = config.words(key := f"{section}target_modules")
    if names and {*names} < _LINEARS.keys():
        config.put(TARGETS, [role for name in names for role in _LINEARS[name]], key)
    else:
        config.put(TARGETS, "all-linear", key)


def _read_recomputation(config: ConfigKeys) -> None:
    key = "recompute_granularity"
    config.put(RECOMPUTE, config.choice({"full": "full", "selective": "selective"}, key), key)
    for key in filter(config.on, OLD_RECOMPUTE):  # each sets the granularity anew
        config.put(RECOMPUTE, "selective", key)
    if config.on("checkpoint_activations"):
        config.put(RECOMPUTE, "full", "checkpoint_activations")
    names = config.words(key := "recompute_modules") or ["core_attn"]
    names += ["moe"] * config.on("moe_layer_recompute")
    if config.draft.fields.get(RECOMPUTE) != "selective" or set(names) == {"core_attn"}:
        return
    known = [name for name in names if _is_module(name)]
    config.put(MODULES, tuple(known) or None, key, "moe_layer_recompute")
    if unknown := ", ".join(name[:40] for name in names if name not in known):
        config.draft.unmodelled.append(f"{config.spelling(key)} (recomputing {unknown[:200]!r})")


def _is_module(name: str) -> bool:
    try:
        return bool(coerce(MODULES, name))
    except InvalidJob:
        return False


def _read_stages(config: ConfigKeys) -> None:
    hybrid = [len(stage) for stage in hybrid_stages(config)]
    key = config.key(*HYBRID) if len(hybrid) > 1 else config.key(LAYOUT)
    if key is None:
        return
    pp = config.draft.fields.get(PP, 1)
    stages = hybrid if key != LAYOUT else _listed_stages(config, pp)
    if not stages or len(stages) % pp:
        config.unmodelled(key, "the layers are taken as spread evenly")
    elif pp > 1:
        config.put(CHUNKS, len(stages) // pp, key)
        config.put(STAGE_LAYERS, tuple(stages), key)


def _listed_stages(config: ConfigKeys, pp: int) -> list[int]:
    """A layout such as `Et*2|(tt|)*5tL`: `|` ends a stage, `t` is a layer, and `*` repeats."""
    layout = re.sub(r"[\s,'\"\\]", "", config.word(LAYOUT))
    for pattern in (r"\(([^()]{1,200})\)\*(\d{1,3})", r"([a-z])\*(\d{1,3})"):
        layout = re.sub(pattern, lambda found: found[1] * int(found[2]), layout[:10_000])
    if not re.fullmatch(r"[etml|]+", layout):
        return []
    stages = layout.split("|")
    if any("m" in stage and (index + 1) % pp for index, stage in enumerate(stages)):
        config.unmodelled(LAYOUT, "multi-token prediction is taken to be on the last stage")
    return [stage.count("t") for stage in stages]


def settle_layout(config: ConfigKeys, draft: Draft) -> None:
    fields, model = draft.fields, model_of(draft)
    layers, pp = model.layers if model else 0, whole_number(fields, PP) or 1
    first, last = map(config.on, COUNTED_ENDS)
    per_chunk = config.number(LAYERS_PER_CHUNK)
    if per_chunk and layers and pp > 1:
        fields.setdefault(CHUNKS, max(round((layers + first + last) / pp / per_chunk), 1))
    stages = pp * (whole_number(fields, CHUNKS) or 1)
    if (first or last) and layers and pp > 1 and fields.keys().isdisjoint(END_STAGES):
        key = COUNTED_ENDS[not first]
        each, left = divmod(layers + first + last, stages)
        if left:
            config.unmodelled(key, "the layers don't divide so, and are taken as spread evenly")
        else:
            counts = (each - first, *[each] * (stages - 2), each - last)
            config.settle(draft, STAGE_LAYERS, counts, key)
    count, block = config.number("recompute_num_layers"), config.word("recompute_method") == "block"
    if block and count and layers and RECOMPUTE not in config.given:
        fields.setdefault("training.recompute_fraction", min(count * stages / layers, 1.0))
    elif (count or 1) > 1 and fields.get(RECOMPUTE) == "full":
        config.unmodelled("recompute_num_layers", "layers are taken as recomputed one at a time")
    fsdp.fewest_gpus_for_experts(draft)
    fsdp.settle_replicas(draft, config.number("num_distributed_optimizer_instances"))
    _note_written(config, draft)


def _note_written(config: ConfigKeys, draft: Draft) -> None:
    """The arguments that a change must rewrite, take out or agree with."""
    keys = list(filter(config.on, (*HYBRID, LAYOUT, *COUNTED_ENDS, *OLD_RECOMPUTE)))
    keys += [key for key in _DEPENDENT.split() if is_on(config.values.get(key))]
    keys += ["recompute_granularity"] * any(key in keys for key in OLD_RECOMPUTE)
    written = {key: config.values.get(key) for key in keys}
    written["recompute_modules"] = config.words("recompute_modules") or None
    draft.written |= {argument(draft, key): value for key, value in written.items()}
