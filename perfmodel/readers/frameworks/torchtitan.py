"""torchtitan's TOML, with the keys of 2024 and those after they moved."""

import re

from perfmodel.readers.config_keys import ConfigKeys, Format
from perfmodel.readers.frameworks import choices, fsdp
from perfmodel.readers.frameworks.torchtitan_keys import (
    COMPILE,
    COMPONENTS,
    MODE,
    OF_2024,
    OPTION,
    REMEMBERED,
    SPELLINGS,
    refusals,
)
from perfmodel.readers.frameworks.torchtitan_pipeline import (
    BATCH,
    LOOPED_CHUNKS,
    keys_of,
    read_pipeline,
    settle_stages,
)
from perfmodel.readers.merge import (
    DP,
    GLOBAL,
    MICRO,
    PRECISION,
    RECOMPUTE,
    ZERO,
    whole_number,
)
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import shown
from perfmodel.spec.models import find_model

_DISPATCHERS = {"standard": "all-to-all", "deepep": "deepep"}

# The flavors whose names aren't `NAME-FLAVOR` in the catalogue.
_FLAVORS = {
    "llama3-8b": "llama-3.1-8b",
    "llama3-70b": "llama-3.1-70b",
    "llama3-405b": "llama-3.1-405b",
    "llama4-17bx16e": "llama-4-scout-17b-16e",
    "llama4-17bx128e": "llama-4-maverick-17b-128e",
    "deepseek_v3-16b": "deepseek-v2-lite",
    "deepseek_v3-236b": "deepseek-v2",
    "deepseek_v3-671b": "deepseek-v3",
}
_DEBUG_LLAMA = {"family": "llama", "layers": 6, "hidden": 256, "heads": 16, "vocab": 2048}
_HARMLESS = r"""profiling metrics lr_scheduler checkpoint memory_estimation
job\.(config_file dump_folder description print_(args|config) save_config_file use_for_\w+_test)
comm\.(\w+_timeout_seconds trace_buf_size save_traces_\w+)
debug\.(seed deterministic_warn_only moe_force_load_balance)
validation\.(dataset(_path)? local_batch_size freq steps dataloader)
model\.(hf_assets_path|tokenizer_path|print_after_conversion)
(quantize\.(linear|grouped_mm)\.)?(float8|mx)\.(enable_fsdp_float8_all_gather recipe_name
precompute_float8_dynamic_scale_for_fsdp (filter_)?fqns moe_fqns_prototype \w+_kernel_choice)
compile\.backend optimizer\.(lr|beta\d|eps|weight_decay)
activation_checkpoint\.(early_stop|preserve_rng_state)
training\.(dataset(_path)?|max_norm|steps|warmup_steps|gc_(freq|debug)|seed|dataloader)
fault_tolerance\.(process_group(_timeout_ms)? replica_id group_size min_replica_size)
\w+\.context_parallel_(load_balancer|rotate_method)"""


def _read(config: ConfigKeys) -> None:
    _read_model(config)
    read_training(config)
    read_recomputation(config)


def read_training(config: ConfigKeys) -> None:
    config.take("training.seq_len", "training.seq_len", default=2048)
    _read_layout(config)
    _read_precision(config)
    choices.read_optimizer(config, "optimizer.name")
    config.take("training.optimizer_impl", "optimizer.implementation")
    if (fused := config.flag("optimizer.fused")) is not None:
        config.put("training.optimizer_impl", "fused" if fused else "foreach", "optimizer.fused")
    config.take("training.optimizer_in_backward", "optimizer.early_step_in_backward")
    if config.flag("training.enable_cpu_offload"):
        config.offload("training.enable_cpu_offload", "optimizer", "params")
    _read_compile(config)
    if config.flag("validation.enable", "validation.enabled"):
        config.take("training.eval_batch", "validation.local_batch_size", default=8)
        if (config.number("validation.seq_len") or 0) > (config.number("training.seq_len") or 2048):
            config.unmodelled("validation.seq_len", "taken as training's length", memory="more")
    config.skip("validation.seq_len")
    config.unmodelled_if_on({"debug.deterministic": "such kernels are slower"}, memory="none")
    config.draft.unchecked.append("saving a checkpoint")


def _read_compile(config: ConfigKeys) -> None:
    """The older key compiles no loss."""
    parts = config.words(COMPONENTS) or ["model", "loss"]
    config.take("training.compile", *COMPILE)
    if config.key(*COMPILE) != COMPILE[1]:
        config.put("training.compile_loss", "loss" in parts, COMPONENTS, COMPILE[0])
    if config.flag(*COMPILE) and "model" not in parts:
        config.put("training.compile", False, COMPONENTS)
        if "loss" in parts:  # compiled alone, it keeps one 16-bit copy of the logits all the same
            config.put("training.loss", "fused", COMPONENTS)


def _read_model(config: ConfigKeys) -> None:
    name, flavor = (
        config.word("model.name") or "llama3",
        config.word("model.flavor") or "debugmodel",
    )
    config.skip("model.norm_type")
    size = re.sub(r"_(flex\w*|varlen\w*|irope)$", "", flavor)
    known = _FLAVORS.get(f"{name}-{size}", f"{name}-{size}")
    if known == "llama3-debugmodel":
        for field, value in _DEBUG_LLAMA.items():
            config.put(f"model.{field}", value, "model.flavor")
    elif find_model(known):
        config.put("model.name", known, "model.flavor")
        if name == "llama4":
            config.put("model.extra_parameters", 0, "model.flavor")  # it has no vision tower here
    elif not any(field.startswith("model.") for field in config.given):
        raise config.refusal(
            "model.flavor",
            f"model.name {shown(name)} with model.flavor {shown(flavor)} is not known. "
            "Give its shape with --model NAME or a config.json.",
            "model.name",
        )


def _read_layout(config: ConfigKeys) -> None:
    tp = config.take("parallel.tp", *keys_of("tensor_parallel_degree")) or 1
    config.take("parallel.cp", *keys_of("context_parallel_degree"))
    if (config.take("parallel.ep", *keys_of("expert_parallel_degree")) or 1) > 1:
        config.take("parallel.etp", *keys_of("expert_tensor_parallel_degree"), default=1)
    config.skip(*keys_of("expert_tensor_parallel_degree"))
    if config.flag(*keys_of("enable_async_tensor_parallel")) and tp > 1:
        config.put("parallel.tp_overlap", True, *keys_of("enable_async_tensor_parallel"))
    config.assume("parallel.sp", True)
    if config.flag(*(keys := keys_of("disable_loss_parallel"))):
        config.put("parallel.split_logits", False, *keys)
    keys = keys_of("expert_parallel_comm_backend")
    config.put("parallel.dispatcher", config.choice(_DISPATCHERS, *keys), *keys)
    shards = (
        config.number(*keys_of("data_parallel_shard_degree"), *keys_of("data_parallel_degree"))
        or -1
    )
    replicas = config.number(*keys_of("data_parallel_replicate_degree")) or 1
    if shards > 0:
        config.put(DP, shards * replicas, *keys_of("data_parallel_shard_degree"))

    local = config.take(MICRO, *BATCH, default=8)
    if (config.number("training.global_batch_size") or -1) > 0:
        config.take(GLOBAL, "training.global_batch_size")
    pp = config.take("parallel.pp", *keys_of("pipeline_parallel_degree")) or 1
    if pp > 1:
        read_pipeline(config, local, pp)
    config.skip(*(key for key in config.values if ".pipeline_parallel_" in key))

    # Under a pipeline, `default` keeps the weights gathered between micro-batches.
    policies = {"default": 3 if pp == 1 else 2, "always": 3, "never": 2}
    zero = config.choice(policies, *keys_of("fsdp_reshard_after_forward")) or policies["default"]
    if shards == 1 and replicas > 1:
        config.put(ZERO, 0, *keys_of("data_parallel_shard_degree"))
    else:
        config.put(ZERO, zero, *keys_of("fsdp_reshard_after_forward"))


def _read_precision(config: ConfigKeys) -> None:
    compute = config.word("training.mixed_precision_param")
    if config.word("training.dtype") == "bfloat16":
        config.put(PRECISION, "bf16-pure", "training.dtype")
    elif compute:
        config.put(
            PRECISION, "fp32" if compute == "float32" else "bf16", "training.mixed_precision_param"
        )
    else:
        config.assume(PRECISION, "bf16", "training.mixed_precision_param: bfloat16")
    config.take("parallel.reduce_dtype", "training.mixed_precision_reduce")
    converters = " ".join(config.words("model.converters"))
    if re.search("float8|mx", converters) or config.flag("float8.enable_float8_linear"):
        config.put(PRECISION, "fp8", "model.converters", "float8.enable_float8_linear")
        config.put("training.fp8_scaling", "mx" if "mx" in converters else None, "model.converters")
    elif converters:
        config.unmodelled("model.converters", "what these converters do")


def read_recomputation(config: ConfigKeys) -> None:
    modes = {mode: mode for mode in ("none", "selective", "full", "memory_budget")}
    mode = config.choice(modes, MODE)
    if mode == "memory_budget":
        config.put(RECOMPUTE, "selective", MODE)
        config.unmodelled(MODE, "taken as selective", {RECOMPUTE: "none"}, {RECOMPUTE: "full"})
    elif mode in ("none", "full"):
        config.put(RECOMPUTE, mode, MODE)
    elif config.word(OPTION) == "op":
        config.put(RECOMPUTE, "selective", MODE)
    else:
        every = config.number(OPTION)
        config.put(RECOMPUTE, "full", MODE)
        config.put("training.recompute_fraction", 1 / (every or 2), OPTION)
        if not every and RECOMPUTE not in config.given:
            config.draft.assumptions.append(
                "torchtitan's default: every second layer is recomputed"
            )
    config.skip(OPTION)


def _finish(config: ConfigKeys, draft: Draft) -> None:
    draft.written[COMPONENTS] = config.words(COMPONENTS) or ["model", "loss"]
    config.remember(draft, " ".join((REMEMBERED, *filter(OF_2024.fullmatch, config.values))))
    if model := model_of(draft):
        settle_stages(config, draft, model.layers)
        if (
            model.experts
            and config.word("model.name") != "qwen3"
            and choices.is_before_hopper(draft)
        ):
            draft.fields.setdefault(choices.GROUPED, False)
    if whole_number(draft.fields, ZERO):
        fsdp.settle_replicas(draft, config.number(*keys_of("data_parallel_replicate_degree")))
    fsdp.fewest_gpus_for_experts(draft)


FORMAT = Format(
    title="torchtitan",
    framework="torchtitan",
    read=_read,
    finish=_finish,
    harmless=_HARMLESS,
    spellings=SPELLINGS,
    refusals=refusals,
    choices={
        ZERO: (0, 2, 3),
        "parallel.engine": ("ddp", "fsdp2"),
        "parallel.chunks": (1, LOOPED_CHUNKS),
        "training.offload": ((), ("optimizer", "params")),
    },
)
