"""A model's shape in the keys of a transformers config. support.json says what each can vary."""

from collections.abc import Callable
from typing import Any

from perfmodel_collectors.batch import DEFAULT_CLASSES
from perfmodel_collectors.order import Job

SOFTCAP = 30.0  # whether there is one changes the work; its size doesn't
OPT_SPARE_POSITIONS = 2
MIXER_CHUNK = 64  # where a job names none
_ACTIVATIONS = {"gelu-unfused": "gelu_new", "squared-relu": "relu2"}

Keys = dict[str, Any]


def config_keys(job: Job) -> Keys:
    model = job.model
    own = _BY_ARCHITECTURE.get(model.architecture) or _BY_FAMILY[model.family]
    keys = {"use_cache": False, "tie_word_embeddings": model.tied_embeddings, **own(job)}
    if model.vocab:
        keys.update(vocab_size=model.vocab, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    if job.training.objective == "classification":
        keys["num_labels"] = model.classes or DEFAULT_CLASSES
    return keys


def _activation(job: Job) -> str:
    return _ACTIVATIONS.get(job.model.activation) or job.model.activation


def _sizes(job: Job) -> Keys:
    model = job.model
    return {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "intermediate_size": model.ffn,
        "hidden_act": _activation(job),
        "max_position_embeddings": model.positions or job.training.seq_len,
    }


def _llama(job: Job) -> Keys:
    model = job.model
    return {
        **_sizes(job),
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "attention_bias": model.out_bias,
        "mlp_bias": model.mlp_bias,
        "attention_dropout": model.attention_dropout,
        "sliding_window": model.sliding_window or None,
    }


def spread(count: int, layers: int) -> list[bool]:
    """Which layers are the `count` that end equal groups."""
    return [(i + 1) * count // layers > i * count // layers for i in range(layers)]


def _gemma(job: Job) -> Keys:
    model = job.model
    full = min(model.full_attention_layers, model.layers) if model.sliding_window else model.layers
    is_full = spread(full, model.layers)
    return {
        **_llama(job),
        "hidden_activation": _activation(job),
        "sliding_window": model.sliding_window or job.training.seq_len,
        "layer_types": ["full_attention" if flag else "sliding_attention" for flag in is_full],
        "final_logit_softcapping": SOFTCAP if model.logit_softcap else None,
        "attn_logit_softcapping": SOFTCAP if model.attention_softcap else None,
    }


def _mixtral(job: Job) -> Keys:
    model = job.model
    return {
        **_llama(job),
        "intermediate_size": model.expert_ffn,
        "num_local_experts": model.experts,
        "num_experts_per_tok": model.experts_per_token,
    }


def _qwen_moe(job: Job) -> Keys:
    model = job.model
    return {
        **_llama(job),
        "num_experts": model.experts,
        "num_experts_per_tok": model.experts_per_token,
        "moe_intermediate_size": model.expert_ffn,
        "shared_expert_intermediate_size": model.shared_expert_ffn,
        "mlp_only_layers": list(range(model.dense_layers)),
    }


def _qwen3_5(job: Job) -> Keys:
    mixer = job.model.mixer
    heads = mixer.get("heads", 1)
    return {
        **_llama(job),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": mixer["width"] // heads,
        "linear_num_key_heads": mixer.get("groups", 1),
        "linear_key_head_dim": mixer["state"],
    }


def _falcon_h1(job: Job) -> Keys:
    mixer = job.model.mixer
    heads = mixer.get("heads", 1)
    return {
        **_llama(job),
        "mamba_d_ssm": mixer["width"],
        "mamba_n_heads": heads,
        "mamba_d_head": mixer["width"] // heads,
        "mamba_n_groups": mixer.get("groups", 1),
        "mamba_d_state": mixer["state"],
        "mamba_chunk_size": mixer.get("chunk", MIXER_CHUNK),
        "mamba_rms_norm": mixer.get("normed", True),
    }


def _gpt2(job: Job) -> Keys:
    model = job.model
    return {
        "n_layer": model.layers,
        "n_embd": model.hidden,
        "n_head": model.heads,
        "n_inner": model.ffn,
        "n_positions": model.positions,
        "activation_function": _activation(job),
        "attn_pdrop": model.attention_dropout,
        "embd_pdrop": model.dropout,
        "resid_pdrop": model.dropout,
    }


def _neox(job: Job) -> Keys:
    model = job.model
    dropouts = {"hidden_dropout": model.dropout, "attention_dropout": model.attention_dropout}
    return {**_sizes(job), **dropouts}


def _opt(job: Job) -> Keys:
    model = job.model
    return {
        **_sizes(job),
        "max_position_embeddings": model.positions - OPT_SPARE_POSITIONS,
        "word_embed_proj_dim": model.embedding_width or model.hidden,
        "ffn_dim": model.ffn,
        "activation_function": _activation(job),
        "dropout": model.dropout,
        "attention_dropout": model.attention_dropout,
    }


def _bert(job: Job) -> Keys:
    return {
        **_sizes(job),
        "hidden_dropout_prob": job.model.dropout,
        "attention_probs_dropout_prob": job.model.attention_dropout,
    }


def _t5(job: Job) -> Keys:
    model = job.model
    return {
        "num_layers": model.layers,
        "num_decoder_layers": model.decoder_layers or model.layers,
        "d_model": model.hidden,
        "num_heads": model.heads,
        "d_kv": model.head_dim,
        "d_ff": model.ffn,
        "feed_forward_proj": "gated-" * model.gated_mlp + _activation(job),
        "dropout_rate": model.dropout,
        "decoder_start_token_id": 0,
    }


def _vit(job: Job) -> Keys:
    model = job.model
    image = {"image_size": model.image_size, "patch_size": model.patch_size}
    return {**_bert(job), **image, "qkv_bias": model.qkv_bias}


def _swin(job: Job) -> Keys:
    model = job.model
    derived = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    return {
        **{key: value for key, value in _vit(job).items() if key not in derived},
        "embed_dim": model.hidden,
        "depths": list(model.depths),
        "num_heads": [model.heads * 2**stage for stage in range(len(model.depths))],
        "window_size": model.window,
        "mlp_ratio": model.ffn / model.hidden,
    }


_BY_FAMILY: dict[str, Callable[[Job], Keys]] = {
    "llama": _llama,
    "gpt": _gpt2,
    "bert": _bert,
    "t5": _t5,
    "vit": _vit,
    "swin": _swin,
}
_BY_ARCHITECTURE: dict[str, Callable[[Job], Keys]] = {
    "gemma2": _gemma,
    "gemma3_text": _gemma,
    "mixtral": _mixtral,
    "qwen2_moe": _qwen_moe,
    "qwen3_moe": _qwen_moe,
    "qwen3_5_text": _qwen3_5,
    "falcon_h1": _falcon_h1,
    "gpt_neox": _neox,
    "opt": _opt,
}
