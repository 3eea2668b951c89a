"""TRL's configs, and plain TrainingArguments with the keys of transformers' example scripts."""

import re

from perfmodel.readers.config_keys import ConfigKeys, Format, Unmodelled, is_on
from perfmodel.readers.frameworks import (
    accelerate,
    adapters,
    choices,
    images,
    liger,
    trainer,
    trl_keys,
    trl_methods,
)
from perfmodel.readers.frameworks.choices import METHOD, TARGETS
from perfmodel.readers.frameworks.frozen import trains_weights
from perfmodel.readers.frameworks.trainer import CHECKPOINTING
from perfmodel.readers.frameworks.trl_keys import (
    ADAPTED,
    ATTENTION,
    LENGTHS,
    LOAD,
    MODULES,
    PARAMETERS,
    SCRIPT_LENGTHS,
)
from perfmodel.readers.merge import LOSS, PRECISION, RECOMPUTE, SEQ_LEN
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.model import Model

_DTYPES = ("dtype", "torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype")
_EXPERTS = "model_init_kwargs.experts_implementation"
_NAMES = ("model_name_or_path", "model_name", "model_id")
_MASK, _DOUBLE = "training.packing_mask", "training.double_quantization"
_PIXELS = ("max_pixels", "image_max_pixels")
_DEFAULT_LENGTH = 1024
_CHUNKS = (
    "TRL 1.20 chunks the loss, and older versions hold all the logits at once. "
    f"Give --set {LOSS}=chunked or standard."
)
# TRL's own spellings first, then those of the scripts in peft, Qwen, FastChat and LLaVA.
_FLASH = ("use_flash_attention_2", "use_flash_attn")
_QUANTISED = {
    **dict.fromkeys(("load_in_4bit", "use_4bit_quantization", "q_lora", "use_qlora"), "nf4"),
    **dict.fromkeys(("load_in_8bit", "use_8bit_quantization"), "int8"),
}

_TRL_KEYS = r"max_length|packing|use_peft|dataset_mixture\..*|dataset_text_field|beta|loss_type"
_OF_ADAPTERS = re.compile(r"(?<![a-z])(q|ada)?(lora|peft)(?![a-z])")

_UNMODELLED: Unmodelled = {
    "more": {
        "use_dora": "DoRA's extra work and memory",
        "teacher_model_name_or_path": "a teacher model is held and run too",
    },
    "less": {
        "use_unsloth": "unsloth's kernels",
    },
}
_HARMLESS = r"""env assistant_only_loss completion_only_loss packing_strategy padding_free
pad_to_multiple_of truncation_mode shuffle_dataset lora_task_type use_bnb_nested_quant
bnb_4bit_(quant_type|quant_storage|quant_storage_dtype|compute_dtype|use_double_quant) loss_type
max_(prompt|completion|target)_length label_smoothing loss_weights ld_alpha f_divergence_type
f_alpha_divergence_coef (desirable|undesirable|sft)_weight gamma_beta_ratio router_aux_loss_coef
center_rewards_coefficient disable_dropout use_weighting discopop_tau sync_ref_model
ref_model_(mixup_alpha|sync_steps) precompute_ref_batch_size label_pad_token_id padding_value
system_prompt (train|validation|test)_file text_column auto_insert_empty_system_msg
validation_split_percentage model_init_kwargs\.(use_cache|revision|trust_remote_code)
gradient_checkpointing_use_reentrant config ignore_bias_buffers test_split_size num_of_sequences
chars_per_token task_name data_path use_fast_tokenizer pad_to_max_length use_flash_attention_2
use_flash_attn benchmarks callbacks overwrite_hub_revision max_new_tokens splits use_reentrant
use_nested_quant add_special_tokens append_concat_token lazy_preprocess eval_data_path
with_tracking checkpointing_steps keep_last_n_checkpoints use_slow_tokenizer add_bos num_epochs
min_pixels"""


def _is_trl(config: ConfigKeys) -> bool:
    """TRL's defaults differ from the Trainer's, so the two must be told apart."""
    if trl_methods.online_mark(config) or any(
        re.fullmatch(_TRL_KEYS, key) for key in config.values
    ):
        return True
    keys = config.values.keys()
    return "model_name_or_path" in keys and keys.isdisjoint((*SCRIPT_LENGTHS, "task_name"))


def _read(config: ConfigKeys) -> None:
    trl = _is_trl(config)
    config.title = "TRL" if trl else "the Trainer"
    name = config.take("model.name", *_NAMES)
    method = trl_methods.read_method(config, trl)
    if method not in trl_methods.ONLINE:
        _read_length(config, trl, method != "sft")
    config.switch(RECOMPUTE, "full", "none", *CHECKPOINTING, default=trl)
    for key in CHECKPOINTING:
        every = config.number(f"{key}_kwargs.every_n_layers") or 1
        if every > 1:
            config.put("training.recompute_fraction", 1 / every, f"{key}_kwargs.every_n_layers")
        if config.flag(f"{key}_kwargs.offload"):
            config.offload(f"{key}_kwargs.offload", "activations")
    if config.flag("activation_offloading"):
        config.offload("activation_offloading", "activations")
    if not choices.read_attention(config, *ATTENTION) and config.flag(*_FLASH):
        config.put("training.attention", "flash", *_FLASH)
    if method == "sft":
        _read_packing(config)
    choices.read_experts(config, _EXPERTS)
    _read_precision(config, trl)
    _read_adapters(config, name, trl)
    if trl:
        _read_loss(config, method)
    trainer.read_trainer(config)
    accelerate.read_mesh(config)
    if "expandable_segments:true" in config.word("env.PYTORCH_CUDA_ALLOC_CONF"):
        config.put("training.expandable_segments", True, "env.PYTORCH_CUDA_ALLOC_CONF")
    config.unmodelled_by_effect(_UNMODELLED)
    config.draft.unchecked.append(trainer.UNCHECKED)


def _read_length(config: ConfigKeys, trl: bool, paired: bool) -> None:
    unlimited = any(source.data.get("max_length", 0) is None for source in config.sources)
    key = config.key(*LENGTHS)
    length = config.take(
        SEQ_LEN, *LENGTHS, default=_DEFAULT_LENGTH if trl and not unlimited else None
    )
    if not length:
        trainer.guess_length(config, "max_length" if trl else "the config")
    if key == "max_source_length":
        config.take("training.target_len", "max_target_length")
    if length and key != "block_size" and (paired or not config.flag("packing")):
        trainer.note_unpacked(config, key or LENGTHS[0])
    config.skip("packing")


def _read_packing(config: ConfigKeys) -> None:
    """Only flash attention keeps packed documents apart without a mask."""
    joined, strategy = config.flag("padding_free"), config.word("packing_strategy") or "bfd"
    packs = config.flag("packing") and strategy != "wrapped" and not config.key(*LENGTHS[1:])
    if not (joined or packs):
        return
    config.put(_MASK, "batch", "padding_free" if joined else "packing")
    if not joined and config.draft.fields.get("training.attention") != "flash":
        config.ask(
            "Packing without flash attention takes a dense mask: over the whole micro-batch in "
            "most versions of TRL, and over each sample in 1.20. "
            f"Give --set {_MASK}=batch or sample.",
            {_MASK: "sample"},
        )


def _read_precision(config: ConfigKeys, trl: bool) -> None:
    dtype = config.word(*_DTYPES)
    if dtype == "auto":
        config.put(LOAD, "bf16", *_DTYPES)
        config.draft.assumptions.append("dtype auto: the checkpoint holds 16-bit weights")
    elif dtype not in ("", "none"):
        config.take(LOAD, *_DTYPES)
    elif trl:
        config.assume(LOAD, "fp32", "dtype: float32")
    half = config.draft.fields.get(LOAD, "fp32") != "fp32"
    if trainer.read_half(config):
        return
    if trl and config.flag("bf16") is None:
        config.assume(PRECISION, "bf16", "bf16: true")
    elif half:
        config.put(PRECISION, config.draft.fields[LOAD], *_DTYPES)
        config.assume("training.autocast", False)
    else:
        config.assume(PRECISION, "fp32", "bf16: false" if config.flag("bf16") is None else None)


def _read_adapters(config: ConfigKeys, name: object, trl: bool) -> None:
    kinds = {**_QUANTISED, "bits": {4: "nf4", 8: "int8"}.get(config.number("bits") or 0)}
    quantised = [key for key in _QUANTISED if config.flag(key)] + ["bits"] * bool(kinds["bits"])
    quantization = kinds[quantised[0]] if quantised else choices.quantization_in(name)
    adapted, rank = config.flag(*ADAPTED), config.key("lora_r", "lora_rank")
    implied = rank and (quantised or "lora" in config.word("launcher.command"))
    if not (adapted or (adapted is None and implied)):
        if quantised and "training.method" not in config.given:
            message = f"{quantised[0]} freezes the weights, but use_peft is not set. Set it."
            raise config.refusal(quantised[0], message, METHOD)
        signs = (key for key, on in config.values.items() if _OF_ADAPTERS.search(key) and is_on(on))
        if adapted is None and (sign := rank or next(signs, None)):
            text = f"{sign} is set and use_peft is not, so all weights are taken as trained."
            config.ask(f"{text} Write use_peft.", choices.FEWER_TRAINED)
        elif adapted is None and (program := config.get("launcher.adapts")):
            text = f"{program} makes a LoraConfig, and no flag says whether it is used."
            config.ask(f"{text} Give --set {METHOD}=lora or full.", choices.FEWER_TRAINED)
        config.assume(
            METHOD, "full", None if config.key("use_peft") or not trl else "use_peft: false"
        )
        config.skip(*(key for key in config.values if key.startswith("lora_")))
        frozen = {"spectrum_config_path": "most weights are frozen"}
        config.unmodelled_if_on(frozen, choices.FEWER_TRAINED)
        return
    choices.put_adapters(config, quantization, *ADAPTED)
    if quantization == "nf4" and config.word(key := "bnb_4bit_compute_dtype").endswith("32"):
        config.unmodelled(key, "the quantised layers are taken to compute in 16 bits")
    if quantization == "nf4":
        _read_4bit(config, quantised)
    config.take("training.lora_rank", "lora_r", "lora_rank", default=16)
    config.take("training.lora_dropout", "lora_dropout", default=0.05)
    if not adapters.read_targets(config, MODULES, PARAMETERS):
        config.assume(TARGETS, "qv", "lora_target_modules: q_proj and v_proj")
    adapters.read_saved_modules(config, "lora_modules_to_save")


def _read_4bit(config: ConfigKeys, switches: list[str]) -> None:
    """TRL's own keys leave the other layers as they were loaded, and hold adapters in bf16."""
    nested = (*trl_keys.NESTED.values(), "double_quant", "bnb_4bit_use_double_quant")
    if config.key(*nested) or {*switches} & {"load_in_4bit", "use_4bit_quantization"}:
        config.switch(_DOUBLE, True, False, *nested)
    if config.flag("use_peft") and not trl_methods.is_older(config):
        config.assume("training.upcast_frozen", config.draft.fields.get(LOAD, "fp32") == "fp32")
        if config.flag("bf16") is not False and not config.flag("fp16"):
            config.assume("training.adapter_dtype", "bf16")


def _read_loss(config: ConfigKeys, method: str) -> None:
    """TRL 1.20 chunks the loss of every trainer that is not experimental, whatever `loss_type`."""
    kind = config.word("loss_type")
    if config.flag(*trainer.LIGER, "use_liger_loss"):
        config.assume(LOSS, "chunked")
    elif "chunked" in kind:
        config.put(LOSS, "chunked", "loss_type")
    elif method in ("sft", "dpo", "kto", "grpo", "rloo") and not trl_methods.is_older(config):
        config.assume(LOSS, "chunked", "a chunked loss")
        config.ask(_CHUNKS, {LOSS: "standard"})


def _settle_liger(config: ConfigKeys, draft: Draft, model: Model) -> None:
    """Where Liger skips the model, TRL's own loss is left."""
    loss = draft.fields.get(LOSS)
    liger.settle_trainers(config, draft, model)
    if draft.fields.get(LOSS) != loss and _is_trl(config) and not trl_methods.is_older(config):
        draft.fields[LOSS] = "chunked"
        del draft.origins[LOSS]
        config.ask(_CHUNKS, {LOSS: "standard"})


def _settle_trained(config: ConfigKeys, draft: Draft, model: Model) -> None:
    """TRL freezes no tower, and leaves an image's size to the processor. Qwen's scripts don't."""
    whole = trains_weights(draft)
    if not whole:
        adapters.settle_layers(config, draft, model, MODULES, PARAMETERS)
        choices.settle_quantization(config, draft, model, PARAMETERS, _EXPERTS)
    named = (*_NAMES, "dataset_name", "launcher.command")
    sign = next((key for key in named if images.is_named_for_vision(config, key)), None)
    trained = whole or adapters.adapts_tower(config, draft, model, MODULES)
    pixels = config.number(*_PIXELS)
    limit = (config.key(*_PIXELS) or "", pixels) if pixels else None
    tuned, frozen = config.flag("tune_mm_vision"), config.flag("freeze_vision_tower")
    trained = trained and not frozen if tuned is None else tuned
    sign = sign or config.key(*_PIXELS, "tune_mm_vision", "freeze_vision_tower", "image_folder")
    images.settle_images(config, draft, model, sign=sign, trained=trained, limit=limit)


def _finish(config: ConfigKeys, draft: Draft) -> None:
    accelerate.finish(config, draft)
    if config.sources[0].path:
        config.remember(draft, trl_keys.REMEMBERED)
    fields, half = draft.fields, "fp16" if "fp16" in str(draft.fields.get(PRECISION)) else "bf16"
    if not any(name.startswith("model.") for name in fields):
        how = "--model NAME" if config.sources[0].path else "model=..."
        message = f"these arguments of {config.title} name no model. Give one with {how}."
        raise config.refusal("model_name_or_path", message, "model.name")
    if model := model_of(draft):
        _settle_trained(config, draft, model)
        _settle_liger(config, draft, model)
    if config.draft.fields.get("training.objective") == "grpo":
        trl_methods.settle_online(config, draft)
    trainer.question_sharding(config, draft, "Sharding is set in the accelerate or DeepSpeed file")
    trl = _is_trl(config)
    if not trl:
        draft.formats[0] = "trainer"
    elif RECOMPUTE not in draft.origins and RECOMPUTE not in config.given:
        config.ask(
            "gradient_checkpointing is left out: TRL turns it on since August 2025, and "
            "older versions and the plain Trainer don't. Write it out.",
            {RECOMPUTE: "none", **({LOSS: "standard"} if LOSS in config.defaults else {})},
        )
    loads_itself = not trl or config.key(*ADAPTED[1:])  # and not through TRL's ModelConfig
    is_open = LOAD not in fields or (LOAD in config.defaults and LOAD not in draft.origins)
    if loads_itself and is_open and fields.get(PRECISION) in ("bf16", "fp16", "fp32"):
        config.ask(
            "The script decides in which dtype the weights are loaded. "
            f"Give it with --set {LOAD}=bf16 or fp32.",
            {LOAD: "bf16", PRECISION: half},
            {LOAD: "fp32", PRECISION: fields[PRECISION]},
        )


FORMAT = Format(
    title="TRL",
    framework="transformers",
    read=_read,
    finish=_finish,
    harmless=f"{trainer.HARMLESS} {_HARMLESS}",
    spellings=trl_keys.SPELLINGS,
    choices=trainer.WITHOUT_MUON,
    refusals=trl_keys.refusals,
)
