"""A transformer's shape from the keys that most architectures share."""

from typing import Any

from perfmodel.readers.hf.keys import FFN, HEADS, HIDDEN, LAYERS, VOCAB, ModelKeys

Shape = dict[str, Any]  # the fields of Model, and `warnings`

MLP_RATIO = 4
_PER_TOKEN = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    **dict.fromkeys(("gelu", "gelu_pytorch_tanh", "geglu"), "gelu"),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_python", "gelu_accurate", "quick_gelu"), "gelu-unfused"
    ),
    "relu": "relu",
    "relu2": "squared-relu",
}


def read_sizes(keys: ModelKeys, shape: Shape) -> None:
    hidden, heads = keys.needed(*HIDDEN), keys.needed(*HEADS)
    head_dim = keys.size("head_dim", "d_kv", "kv_channels", "attention_head_dim")
    if not head_dim and hidden < heads:
        raise keys.bad(keys.find(*HEADS)[0], heads, f"no more heads than the width of {hidden}")
    ratio = keys.number("mlp_ratio", "expansion_ratio", default=MLP_RATIO)
    if shape["gated_mlp"] and not keys.has(*FFN) and keys.has("moe_intermediate_size"):
        ffn = keys.needed("moe_intermediate_size")
    elif shape["gated_mlp"] or keys.find(*FFN)[1] is not None:
        ffn = keys.needed(*FFN)
    else:
        ffn = int(ratio * hidden)
    shape.update(
        layers=keys.needed(*LAYERS),
        hidden=hidden,
        heads=heads,
        kv_heads=keys.size("num_key_value_heads", "num_kv_heads", "n_kv_heads") or heads,
        head_dim=head_dim or hidden // heads,
        ffn=ffn,
    )


def read_habits(keys: ModelKeys, shape: Shape) -> None:
    """Activation, biases, dropout and soft caps."""
    name = keys.text(
        "hidden_activation", "mlp_hidden_act", "hidden_act", "activation_function", "activation"
    )
    shape["activation"] = ACTIVATIONS.get(name, shape["activation"])

    everywhere = ("use_bias", "enable_bias", "bias", "add_bias_linear")
    in_qkv = ("qkv_bias", "use_qkv_bias", "add_qkv_bias", "attention_bias")
    for field, names in (
        ("qkv_bias", in_qkv),
        ("out_bias", ("attention_out_bias", "attention_bias")),
        ("mlp_bias", ("mlp_bias",)),
    ):
        shape[field] = keys.flag(*names, *everywhere, default=shape[field])

    residual = ("resid_pdrop", "resid_dropout", "residual_dropout", "hidden_dropout_prob")
    attention = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
    for field, spellings in (
        ("dropout", (*residual, "hidden_dropout", "dropout", "dropout_rate")),
        ("attention_dropout", (*attention, "dropout_rate")),
    ):
        shape[field] = keys.number(*spellings, default=shape[field], below=1)

    if keys.flag("use_qk_norm", "qk_layernorm", "qk_norm"):
        shape["qk_norm"] = True
    for field, name in (
        ("logit_softcap", "final_logit_softcapping"),
        ("attention_softcap", "attn_logit_softcapping"),
    ):
        if name in keys.config:
            shape[field] = keys.number(name, default=0) > 0


def read_tokens(keys: ModelKeys, shape: Shape) -> None:
    shape["vocab"] = keys.needed(*VOCAB)
    shape["tied_embeddings"] = keys.flag("tie_word_embeddings", default=shape["tied_embeddings"])
    if shape["positions"]:
        names = ("max_position_embeddings", "n_positions")
        shape["positions"] = keys.size(*names, default=shape["positions"])
    width = keys.size("word_embed_proj_dim", "embedding_size")
    if width not in (0, shape["hidden"]) and shape["family"] != "llama":
        shape["embedding_width"] = width


def read_window(keys: ModelKeys, shape: Shape) -> None:
    if not keys.flag("use_sliding_window", default=True):
        return
    window = keys.size("sliding_window", "attention_chunk_size", "local_attention")
    layers = shape["layers"]
    if kinds := keys.items("layer_types"):
        full = kinds[:layers].count("full_attention")
    elif keys.has("max_window_layers"):
        full = keys.size("max_window_layers")
    elif every := keys.size("global_attn_every_n_layers"):
        starts_full = shape["architecture"] != "afmoe"
        full = -(-layers // every) if starts_full else layers // every
    elif isinstance(pattern := keys.find("sliding_window_pattern")[1], str) and pattern.isalpha():
        full = layers * pattern.count("G") // len(pattern)
    else:
        every = keys.size("sliding_window_pattern", "no_rope_layer_interval")
        full = layers // every if every else 0
    if window and full < layers:
        shape.update(sliding_window=window, full_attention_layers=full)


def routed_layers(keys: ModelKeys, layers: int) -> list[int]:
    if keys.has("moe_layers"):
        return [index for index in keys.sizes("moe_layers", least=0) if index < layers]
    if kinds := keys.items("mlp_layer_types"):
        return [index for index, kind in enumerate(kinds[:layers]) if kind != "dense"]
    if isinstance(keys.config.get("moe_layer_freq"), list):
        return [
            index for index, routed in enumerate(keys.items("moe_layer_freq")[:layers]) if routed
        ]
    if period := keys.size("expert_layer_period"):
        return list(range(keys.size("expert_layer_offset"), layers, period))
    first = keys.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    step = keys.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq") or 1
    plain = set(keys.sizes("mlp_only_layers", least=0))
    return [i for i in range(first, layers) if (i + 1) % step == 0 and i not in plain]


def read_experts(keys: ModelKeys, shape: Shape) -> None:
    experts = keys.size("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    if experts < 2 or not keys.flag("enable_moe_block", default=True):
        return
    routed = routed_layers(keys, shape["layers"])
    if not routed:
        return
    ffn = keys.size("moe_intermediate_size", "expert_intermediate_size") or shape["ffn"]
    shared = keys.size("shared_expert_intermediate_size", "shared_intermediate_size")
    copies = keys.size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    dense = shape["layers"] - len(routed)
    shape.update(
        experts=experts,
        experts_per_token=keys.needed(*_PER_TOKEN),
        expert_ffn=ffn,
        shared_expert_ffn=shared or copies * ffn,
        dense_layers=dense,
        dense_interleaved=min(routed) < dense,
    )


def read_latent_attention(keys: ModelKeys, shape: Shape) -> None:
    if rank := keys.size("kv_lora_rank"):
        rope = keys.size("qk_rope_head_dim")
        shape.update(
            kv_lora_rank=rank,
            q_lora_rank=keys.size("q_lora_rank"),
            rope_head_dim=rope,
            head_dim=keys.needed("qk_nope_head_dim") + rope,
            v_head_dim=keys.needed("v_head_dim"),
            kv_heads=shape["heads"],
        )
