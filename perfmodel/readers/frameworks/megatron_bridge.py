"""The `run_config.yaml` that Megatron-Bridge saves, read as Megatron-LM's arguments.

Its `_target_` entries name classes and functions. They are compared as text, and never imported.
"""

import re

from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, Spelling, is_on
from perfmodel.readers.frameworks import choices, megatron
from perfmodel.readers.frameworks.megatron_keys import SPELLINGS
from perfmodel.readers.frameworks.megatron_layout import read_adapted

# A name that several sections have takes its value from the last of these, as at the launch.
_SECTIONS = ("tokenizer", "train", "dist", "ddp", "optimizer", "model", "comm_overlap")
_PRECISION = "mixed_precision"
_RENAMED = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "gated_linear_unit": "swiglu",
    "grad_reduce_in_fp32": "accumulate_allreduce_grads_in_fp32",
}
_OPPOSITES = {
    "add_bias_linear": "disable_bias_linear",
    "share_embeddings_and_output_weights": "untie_embeddings_and_output_weights",
    "accumulate_allreduce_grads_in_fp32": "grad_reduce_in_bf16",
    "gradient_accumulation_fusion": "no_gradient_accumulation_fusion",
}
_BACKENDS = {"1": "flash", "2": "fused", "3": "unfused", "4": "local"}  # AttnBackend's values
_WRITTEN = {
    "micro_batch_size": ("train.micro_batch_size",),
    "global_batch_size": ("train.global_batch_size",),
    "rampup_batch_size": ("train.rampup_batch_size",),
    "seq_length": ("model.seq_length", "dataset.seq_length"),
    "num_virtual_stages_per_pipeline_rank": ("model.virtual_pipeline_model_parallel_size",),
    "num_layers_per_virtual_pipeline_stage": (),
    "tp_comm_overlap": ("model.tp_comm_overlap", "comm_overlap.tp_comm_overlap"),
    **{ours: (f"model.{theirs}",) for theirs, ours in _RENAMED.items()},
}
_NOT_WRITTEN = ("training.attention", "training.dense_mask", "parallel.zero")


def _read(config: ConfigKeys) -> None:
    _as_arguments(config)
    megatron.FORMAT.read(config)
    config.assume("training.recompute", "none")
    if config.under("peft"):
        kind = config.word("peft._target_").rpartition(".")[2]
        choices.put_adapters(config, None, "peft.dim")
        config.take("training.lora_rank", "peft.dim")
        read_adapted(config, "peft.")
        if kind not in ("lora", "vlmlora"):
            config.unmodelled("peft._target_", "taken as plain LoRA", memory="more")
    if config.under("dpo"):
        config.put("training.objective", "dpo", *config.under("dpo"))
    if towers := [key for key in config.values if re.match(r"model\.vision\w*config\.", key)]:
        config.unmodelled(towers[0].rpartition(".")[0], "the image encoder", memory="more")
    config.unmodelled_if_on({"model.cpu_offloading": "activations go to the host"}, memory="less")


def _as_arguments(config: ConfigKeys) -> None:
    """Add each setting under the name of Megatron-LM's argument."""
    values = config.values
    for section in (*_SECTIONS, "model.transformer", _PRECISION):
        for key in config.under(section):
            name = key.removeprefix(f"{section}.")
            name = _RENAMED.get(name, name)
            # Several sections have a switch, and it is on if one of them says so.
            if "." not in name and (is_on(values[key]) or name not in values):
                _set(config, name, values[key], key)
    for key in ("dataset.sequence_length", "dataset.seq_length"):
        if key in values:
            _set(config, "seq_length", values[key], key)
    for name, opposite in _OPPOSITES.items():
        if name in values:
            _set(config, opposite, not is_on(values[name]), config.written[name])
    _read_objects(config)
    recipe = config.word(_PRECISION) if _PRECISION in values else ""  # before it is resolved
    for dtype in re.findall(r"bf16|fp16|fp8|fp4", recipe):
        _set(config, dtype, True, _PRECISION)
    if not is_on(values.get("num_moe_experts")):
        for name in [name for name in values if name.startswith(("moe_", "expert_tensor_"))]:
            del values[name]
    has_mask = config.flag("dataset.create_attention_mask")
    values["create_attention_mask_in_dataloader"] = bool(has_mask) and not config.flag(
        "dataset.skip_getting_attention_mask_from_dataset"
    )
    values["group_query_attention"] = "num_query_groups" in values
    if config.word("position_embedding_type") == "learned_absolute":
        values.setdefault("max_position_embeddings", config.get("seq_length"))


def _read_objects(config: ConfigKeys) -> None:
    """The settings that are saved as a function, an enum or a layout."""
    for key, value in list(config.values.items()):
        name = re.sub(r"^model\.(transformer\.)?", "", key)
        if name == "activation_func._target_":
            _set(config, "squared_relu", "squared_relu" in str(value), key)
        elif name == "attention_backend._args_":
            _set(config, "attention_backend", _BACKENDS.get(str(value).strip("[]"), "auto"), key)
        elif name == "pipeline_model_parallel_layout" and isinstance(value, list):
            stages = (re.findall(r"embedding|decoder|mtp|loss", str(stage)) for stage in value)
            layout = "|".join("".join(part[0] for part in stage) for stage in stages)
            _set(config, name, layout.replace("d", "t"), key)


def _set(config: ConfigKeys, name: str, value: object, key: str) -> None:
    config.values[name], config.homes[name], config.written[name] = value, config.home(key), key


def _in_sections(spelling: Spelling) -> Spelling:
    """Megatron-LM's arguments under the keys that Bridge's recipes take as overrides."""
    assert callable(spelling)
    return lambda job, draft: {
        key: value
        for name, value in spelling(job, draft).items()
        for key in _WRITTEN.get(name, (f"model.{name}",))
    }


FORMAT = replace(
    megatron.FORMAT,
    title="Megatron-Bridge",
    read=_read,
    canonical=str,
    harmless="",
    spellings={
        name: _in_sections(spelling)
        for name, spelling in SPELLINGS.items()
        if name not in _NOT_WRITTEN
    },
)
