"""The model that Megatron-LM's arguments describe."""

import re

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.frameworks.megatron_layers import (
    HYBRID,
    has_latent_layers,
    hybrid_stages,
    layer_choice,
    read_layers,
)
from perfmodel.readers.merge import names_a_model
from perfmodel.spec.models import find_model

VOCAB = "model.vocab"
_TOKENIZERS = {
    "gpt2bpetokenizer": 50257,
    "bertwordpiecelowercase": 30522,
    "bertwordpiececase": 28996,
}
_USUAL_VOCAB, _VOCAB_RANGE = 131072, (32000, 262144)  # Llama 2's, and Gemma 3's
_POSITIONS = ("learned_absolute", "rope", "yarn", "mrope", "relative", "alibi", "none")
_SWIGLU_MULTIPLE = 64
_LATENT = {"kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128}


def read_model(config: ConfigKeys) -> None:
    if layers := len("".join(hybrid_stages(config))):  # the pattern overrules --num-layers
        config.put("model.layers", layers, *HYBRID)
        config.skip("num_layers")
    else:
        layers = config.take("model.layers", "num_layers", "encoder_num_layers")
    hidden = config.take("model.hidden", "hidden_size")
    heads = config.take("model.heads", "num_attention_heads")
    if not (layers and hidden and heads):
        if any(name.startswith("model.") for name in config.given):
            return
        flag = (
            "--num-layers" if not layers else "--num-attention-heads" if hidden else "--hidden-size"
        )
        message = f"{flag} is missing. Add it, or give the model with --model NAME."
        raise config.refusal("num_layers", message, "model.name")
    gated = any([config.on("swiglu"), config.on("quick_geglu")])
    family = _family(config, gated)
    usual = int(8 * hidden / 3 / _SWIGLU_MULTIPLE) * _SWIGLU_MULTIPLE if gated else 4 * hidden
    if not config.take("model.ffn", "ffn_hidden_size"):
        config.put("model.ffn", usual, "hidden_size")
    config.take("model.head_dim", "kv_channels")
    if config.on("group_query_attention"):
        config.put("model.kv_heads", config.number("num_query_groups") or 1, "num_query_groups")
    config.skip("num_query_groups")
    config.take("model.kv_heads", "num_key_value_heads")  # in DeepSpeed's fork
    _read_window(config, layers)

    position = config.choice({kind: kind for kind in _POSITIONS}, "position_embedding_type") or ""
    rotary = position in ("rope", "yarn", "mrope") or config.on("use_rotary_position_embeddings")
    learned = position in ("", "learned_absolute") and not (
        rotary or config.on("no_position_embedding")
    )
    bias = not config.on("disable_bias_linear")
    traits = {
        "family": family,
        "gated_mlp": gated,
        "activation": "silu" if gated else "squared-relu" if config.on("squared_relu") else "gelu",
        "norm": "rms" if config.word("normalization") == "rmsnorm" else "layer",
        "rotary": rotary,
        "positions": (config.number("max_position_embeddings") or 0) * learned,
        "tied_embeddings": not config.on("untie_embeddings_and_output_weights"),
        "qkv_bias": config.on("add_qkv_bias") or bias,
        "out_bias": bias,
        "mlp_bias": bias,
        "fused_qkv": True,
        "fused_gate_up": gated,
        "qk_norm": config.on("qk_layernorm"),
        "attention_gate": config.on("attention_output_gate"),
    }
    for field, value in traits.items():
        config.put(f"model.{field}", value, "num_layers", "hidden_size")
    config.take("model.dropout", "hidden_dropout", default=0.1)
    config.take("model.attention_dropout", "attention_dropout", default=0.1)
    if family == "t5":
        config.take("model.decoder_layers", "decoder_num_layers")
    _read_vocabulary(config)
    _read_experts(config, layers)
    _read_latent_attention(config)
    read_layers(config, layers, hidden, heads)
    config.unmodelled_if_on({"vision_model_type": "the image encoder"}, memory="more")


def _family(config: ConfigKeys, gated: bool) -> str:
    program, tokenizer = config.word("launcher.command"), config.word("tokenizer_type")
    if "t5" in program or config.key("decoder_num_layers"):
        return "t5"
    if "bert" in program or tokenizer.startswith("bert") or "bert" in config.word("vocab_file"):
        return "bert"
    return "llama" if gated else "gpt"


def _read_window(config: ConfigKeys, layers: int) -> None:
    """`--window-size` gives the tokens seen to the left and to the right, -1 for all."""
    if not (left := re.search(r"-?\d{1,7}", config.word("window_size"))) or int(left[0]) < 1:
        return
    config.put("model.sliding_window", int(left[0]), "window_size")
    key = "window_attn_skip_freq"
    if pattern := layer_choice(config, key):
        full = pattern.count(0) if isinstance(pattern, list) else layers // pattern
        config.put("model.full_attention_layers", min(full, layers), key)


def _read_vocabulary(config: ConfigKeys) -> None:
    """Megatron takes the vocabulary from the tokenizer, so the flags seldom give it."""
    vocab = config.take(VOCAB, "padded_vocab_size", "vocab_size")
    if not vocab:
        tokenizer = str(config.get("tokenizer_model") or "")
        known = (find_model(tokenizer) or {}).get("vocab")
        vocab = known or _TOKENIZERS.get(config.word("tokenizer_type"))
        if config.key("merge_file") and not vocab and not config.key("tokenizer_type"):
            vocab = _TOKENIZERS["gpt2bpetokenizer"]
        if names_a_model(config.given):
            vocab = vocab or _USUAL_VOCAB
        elif not vocab:
            size = re.search(r"(?<![\d.])(\d{2,3})k(?![a-z])", tokenizer.lower().rpartition("/")[2])
            vocab = int(size[1]) * 1000 if size else _USUAL_VOCAB
            config.ask(
                f"The vocabulary is in the tokenizer's file, and {vocab:,} is a guess. "
                f"Give it with --set {VOCAB}=N.",
                *({VOCAB: bound} for bound in _VOCAB_RANGE),
            )
        elif VOCAB not in config.given:
            config.draft.assumptions.append(f"{VOCAB}: {vocab}, the tokenizer's")
    multiple = config.number("make_vocab_size_divisible_by") or 1
    if multiple != 128:  # the usual padding is the memory model's
        vocab = -(-vocab // multiple) * multiple
    config.put(VOCAB, vocab, "padded_vocab_size", "vocab_size", "tokenizer_model")


def _read_experts(config: ConfigKeys, layers: int) -> None:
    # DeepSpeed's fork writes a dense model as one expert, and has its own defaults.
    if (config.number("num_experts", "num_moe_experts") or 1) == 1:
        config.skip(*(key for key in config.values if key.startswith("moe_")))
        config.skip("topk", "expert_interval")
        return
    config.take("model.experts", "num_experts", "num_moe_experts")
    fork = config.on("deepspeed")
    config.take("model.experts_per_token", "moe_router_topk", "topk", default=1 if fork else 2)
    config.take("model.expert_ffn", "moe_ffn_hidden_size")
    config.take("model.shared_expert_ffn", "moe_shared_expert_intermediate_size")
    config.take("model.expert_hidden", "moe_latent_size")
    key = "expert_interval" if fork else "moe_layer_freq"
    if pattern := layer_choice(config, key) or 2 * fork:
        sparse = sum(pattern) if isinstance(pattern, list) else -(-layers // pattern)
        config.put("model.dense_layers", max(layers - sparse, 0), key)


def _read_latent_attention(config: ConfigKeys) -> None:
    sizes = {key: config.number(key) or usual for key, usual in _LATENT.items()}
    rank = config.number("q_lora_rank")
    if config.on("multi_latent_attention") or has_latent_layers(config):
        fields = {
            "q_lora_rank": rank,
            "kv_lora_rank": sizes["kv_lora_rank"],
            "rope_head_dim": sizes["qk_pos_emb_head_dim"],
            "head_dim": sizes["qk_head_dim"] + sizes["qk_pos_emb_head_dim"],
            "v_head_dim": sizes["v_head_dim"],
            "fused_qkv": False,
            "qk_norm": False,  # here the flag norms the latents, as latent attention always does
            "rotary": True,
            "positions": 0,
        }
        for field, value in fields.items():
            config.put(f"model.{field}", value, "multi_latent_attention")
