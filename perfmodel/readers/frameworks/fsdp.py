"""FSDP as accelerate, the Trainer and axolotl configure it: the same keys, in several spellings."""

import math

from perfmodel.readers import arguments
from perfmodel.readers.config_keys import ConfigKeys, Keys
from perfmodel.readers.frameworks.frozen import trains_weights
from perfmodel.readers.merge import ENGINE, GPUS, NODES, ZERO, whole_number
from perfmodel.spec.draft import Draft
from perfmodel.spec.job import Job

WRAPS = "parallel.wraps_layers"
_GPUS_PER_NODE = 8
# FSDP1's strategies, also by their numbers in accelerate, and FSDP2's reshard_after_forward.
_STAGES = {
    **dict.fromkeys(("full_shard", "1", "hybrid_shard", "4", "true"), 3),
    **dict.fromkeys(("shard_grad_op", "2", "hybrid_shard_zero2", "5", "false"), 2),
    **dict.fromkeys(("no_shard", "3"), 0),
}
_HYBRID = frozenset({"hybrid_shard", "4", "hybrid_shard_zero2", "5"})
_HARMLESS = """transformer_layer_cls_to_wrap state_dict_type final_state_dict_type use_orig_params
sync_module_states cpu_ram_efficient_loading backward_prefetch backward_prefetch_policy
forward_prefetch min_num_params cpu_offload_pin_memory mixed_precision_policy xla xla_fsdp_v2
xla_fsdp_grad_ckpt"""


def _keys(name: str) -> tuple[str, str]:
    return f"fsdp_config.{name}", f"fsdp_config.fsdp_{name}"


def read_fsdp(config: ConfigKeys, version: int, by_trainer: bool = False) -> None:
    """`version` is the one that this format takes when the file gives none.

    The Trainer passes over accelerate's names for the strategy and for offloading.
    """
    options = config.words("fsdp")
    versions = ("fsdp_version", *_keys("version"))
    engine = config.choice({"1": "fsdp1", "2": "fsdp2"}, *versions) or f"fsdp{version}"
    strategies: tuple[str, ...] = (*_keys("sharding_strategy"), *_keys("reshard_after_forward"))
    strategies = strategies[::-1] if engine == "fsdp2" else strategies
    offloads: tuple[str, ...] = (*_keys("offload_params"), *_keys("cpu_offload"))
    if by_trainer:
        config.skip(*_keys("sharding_strategy"))
        strategies, offloads = _keys("reshard_after_forward"), _keys("cpu_offload")
        if config.flag(*_keys("offload_params")) and not config.flag(*offloads):
            config.draft.warnings.append(
                "fsdp_config has offload_params, which the Trainer ignores. Write cpu_offload."
            )
    stage = config.choice(_STAGES, *strategies)
    if stage is None:
        stage = next((_STAGES[word] for word in options if "shard" in word and word in _STAGES), 3)
    usual = "fsdp" if any("shard" in word for word in options) else _usual_key(config, engine)
    where = config.key(*strategies) or usual
    config.put(ENGINE, engine, where)
    config.put(ZERO, stage, where)

    if config.flag(*offloads) or "offload" in options:
        config.offload(config.key(*offloads) or "fsdp", "optimizer", "params")
    if config.flag(*_keys("activation_checkpointing")):
        config.put("training.recompute", "full", *_keys("activation_checkpointing"))
    if config.flag(*(limits := _keys("limit_all_gathers"))) is False:
        config.unmodelled(
            config.key(*limits) or "", "more layers are gathered ahead", memory="more"
        )
    config.skip(*_keys("auto_wrap_policy"))
    if "sharded" not in config.word(*_keys("state_dict_type")):
        config.draft.unchecked.append("saving: FSDP gathers a full state dict on the host")
    config.skip(*(key for name in _HARMLESS.split() for key in _keys(name)))


def _usual_key(config: ConfigKeys, engine: str) -> str:
    prefixed = any(key.startswith("fsdp_config.fsdp_") for key in config.values)
    return _keys("reshard_after_forward" if engine == "fsdp2" else "sharding_strategy")[prefixed]


def settle_wrapping(config: ConfigKeys, draft: Draft, default: str = "") -> None:
    """`default` is the policy of a file that names none. Under FSDP1, peft brings its own."""
    policy, engine = config.word(*_keys("auto_wrap_policy")) or default, draft.fields.get(ENGINE)
    sizeless = policy == "size_based_wrap" and not config.number(*_keys("min_num_params"))
    by_peft = engine == "fsdp1" and not trains_weights(draft)
    if (policy == "no_wrap" or sizeless) and str(engine).startswith("fsdp") and not by_peft:
        config.settle(draft, WRAPS, False, config.key(*_keys("auto_wrap_policy")) or "fsdp_config")
        if draft.fields[WRAPS] is False:
            draft.warnings.append(
                f"{config.home('fsdp_config').name} wraps no layer, so FSDP gathers the whole "
                "model at once. Set its auto_wrap_policy to TRANSFORMER_BASED_WRAP."
            )


def default_version(config: ConfigKeys) -> int:
    """The Trainer's. Today's turns a list of options into FSDP2's settings, if it has them."""
    options = config.words("fsdp")
    if options == ["true"] or config.key("fsdp_version", *_keys("version")):
        return 2
    is_live = config.home("fsdp").name == arguments.NAME  # and so left as a list by an older one
    if is_live or {*options} & {*_HYBRID, "no_shard"}:
        return 1
    config.ask(
        "fsdp lists options: that is FSDP2 in transformers 5.27, and FSDP1 in older versions. "
        "Write fsdp_config.version.",
        {ENGINE: "fsdp1"},
    )
    return 2


def settle_hybrid(config: ConfigKeys, draft: Draft) -> None:
    """FSDP1's hybrid strategies shard inside each node."""
    strategies = (*_keys("sharding_strategy"), *_keys("reshard_after_forward"))
    if _HYBRID & {config.word(*strategies), *config.words("fsdp")}:
        shard_inside_nodes(draft)


def shard_inside_nodes(draft: Draft) -> None:
    gpus, nodes = whole_number(draft.fields, GPUS), whole_number(draft.fields, NODES)
    per_node = gpus // nodes if gpus and nodes else _GPUS_PER_NODE
    if (gpus or (nodes or 1) * per_node) > per_node > 0 and (gpus or 0) % per_node == 0:
        draft.fields.setdefault("parallel.shard_group", per_node)


def settle_replicas(draft: Draft, replicas: int | None) -> None:
    """Hybrid sharding given as a count of replicas: each shards over its share of the GPUs."""
    gpus = whole_number(draft.fields, GPUS)
    if gpus and replicas and replicas > 1:
        apart = replicas
        for name in ("parallel.tp", "parallel.pp"):
            apart *= whole_number(draft.fields, name) or 1
        if gpus % apart == 0:
            draft.fields.setdefault("parallel.shard_group", gpus // apart)


def fewest_gpus_for_experts(draft: Draft) -> None:
    """With no count of GPUs, take the fewest over which the experts can be spread."""
    fields = draft.fields
    tp, pp, cp, ep, etp = (
        whole_number(fields, f"parallel.{name}") for name in ("tp", "pp", "cp", "ep", "etp")
    )
    if ep and ep > 1 and not fields.keys() & {GPUS, NODES, "parallel.dp"}:
        fields[GPUS] = math.lcm((tp or 1) * (cp or 1), ep * (etp or tp or 1)) * (pp or 1)
        draft.assumptions.append(f"{GPUS}: {fields[GPUS]}, the fewest that this layout runs on")


def sharding_keys(job: Job, draft: Draft, key: str) -> Keys:
    """`key` is where the file chose its strategy."""
    zero, offload = job.parallel.zero, bool({"optimizer", "params"} & {*job.training.offload})
    strategy = {3: "full_shard", 2: "shard_grad_op"}.get(zero, "no_shard")
    if job.parallel.engine == "fsdp1" and job.parallel.shard_group:
        strategy = {3: "hybrid_shard", 2: "hybrid_shard_zero2"}.get(zero, strategy)
    options = [strategy, "auto_wrap", *["offload"] * offload]
    if key == "fsdp":
        return {key: options}
    keys: Keys = {key: zero == 3 if job.parallel.engine == "fsdp2" else strategy.upper()}
    by_trainer = draft.origins[ENGINE].file == draft.name and draft.formats[0] != "accelerate"
    if by_trainer and job.parallel.engine == "fsdp1":  # it ignores `sharding_strategy`
        keys["fsdp"] = options
    if offload != ("params" in str(draft.fields.get("training.offload"))):
        name = "cpu_offload" if by_trainer and draft.formats[0] != "axolotl" else "offload_params"
        keys[_keys(name)[".fsdp_" in key]] = offload
    return keys
