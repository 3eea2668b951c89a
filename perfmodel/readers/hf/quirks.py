"""Where an architecture reads its config.json in a way of its own.

Each function follows that architecture's modeling file in transformers, or its own remote code.
"""

from collections.abc import Callable, Mapping

from perfmodel.readers.hf import hybrids, uneven_layers
from perfmodel.readers.hf.keys import ModelKeys
from perfmodel.readers.hf.shape import Shape
from perfmodel.spec.models import APPROXIMATIONS

_POSITION_OFFSET = 2  # OPT and BART keep two unused rows
_BAICHUAN_ALIBI_WIDTH = 5120  # only the 13B model has no rotary positions


def _gemma(keys: ModelKeys, shape: Shape) -> None:
    shape["activation"] = "gelu"


def _llama4(keys: ModelKeys, shape: Shape) -> None:
    if shape.get("experts"):
        shape["shared_expert_ffn"] = shape["expert_ffn"]
    shape.update(ffn=keys.needed("intermediate_size_mlp"), qk_norm=False)  # its norm has no weights


def _qwen1(keys: ModelKeys, shape: Shape) -> None:
    shape["ffn"] //= 2  # the gate and the up-projection are counted together


def _qwen2(keys: ModelKeys, shape: Shape) -> None:
    shape.update(qkv_bias=True, out_bias=False)  # whatever attention_bias says


def _no_output_bias(keys: ModelKeys, shape: Shape) -> None:
    shape["out_bias"] = False


def _chatglm(keys: ModelKeys, shape: Shape) -> None:
    if keys.flag("multi_query_attention"):
        shape["kv_heads"] = keys.needed("multi_query_group_num")


def _baichuan(keys: ModelKeys, shape: Shape) -> None:
    shape["rotary"] = shape["hidden"] != _BAICHUAN_ALIBI_WIDTH


def _opt(keys: ModelKeys, shape: Shape) -> None:
    if keys.has("max_position_embeddings"):
        shape["positions"] += _POSITION_OFFSET


def _bigcode(keys: ModelKeys, shape: Shape) -> None:
    shape["kv_heads"] = 1 if keys.flag("multi_query") else shape["heads"]


def _falcon(keys: ModelKeys, shape: Shape) -> None:
    grouped = keys.flag("new_decoder_architecture") or keys.has("n_head_kv")
    if grouped:
        shape["kv_heads"] = keys.size("num_kv_heads", "n_head_kv") or shape["heads"]
        shape["norms_per_layer"] = keys.size("num_ln_in_parallel_attn") or 2
    else:
        _bigcode(keys, shape)
        shape["norms_per_layer"] = 1 if keys.flag("parallel_attn") else 2
    shape["rotary"] = not keys.flag("alibi")


def _mpt(keys: ModelKeys, shape: Shape) -> None:
    attention = keys.section("attn_config") or ModelKeys({}, keys.where)
    grouped = attention.size("kv_n_heads") or shape["heads"]
    shape["kv_heads"] = 1 if attention.text("attn_type") == "multiquery_attention" else grouped
    shape["attention_dropout"] = attention.number("attn_pdrop", default=0, below=1)


def _deberta(keys: ModelKeys, shape: Shape) -> None:
    learned = shape["positions"]
    buckets = 0 if keys.config.get("position_buckets") == -1 else keys.size("position_buckets")
    relative = 2 * (buckets or learned) * keys.flag("relative_attention")
    shape["positions"] = relative + learned * keys.flag("position_biased_input", default=True)
    shape["warnings"].append(APPROXIMATIONS["deberta"])


def _t5(keys: ModelKeys, shape: Shape) -> None:
    shape["decoder_layers"] = keys.size("num_decoder_layers") or shape["layers"]
    if kind := keys.text("feed_forward_proj"):
        gelu = "gelu-unfused" if kind == "gated-gelu" else "gelu"
        activation = next((name for name in ("relu", "silu") if name in kind), gelu)
        shape.update(gated_mlp=kind.startswith("gated"), activation=activation)


def _bart(keys: ModelKeys, shape: Shape) -> None:
    shape["decoder_layers"] = keys.needed("decoder_layers")
    shape["positions"] = 2 * (keys.needed("max_position_embeddings") + _POSITION_OFFSET)
    if (ffn := keys.needed("decoder_ffn_dim")) != shape["ffn"]:
        shape["ffn"] = max(shape["ffn"], ffn)
        shape["warnings"].append(APPROXIMATIONS["uneven-stacks"])


def _dbrx_keys(keys: ModelKeys) -> dict[str, object]:
    attention, mlp = (
        keys.section(name) or ModelKeys({}, keys.where, f"{name}.")
        for name in ("attn_config", "ffn_config")
    )
    return {
        "num_key_value_heads": attention.size("kv_n_heads", default=1),
        "attention_dropout": attention.number("attn_pdrop", default=0, below=1),
        "intermediate_size": mlp.needed("ffn_hidden_size"),
        "num_experts": mlp.needed("moe_num_experts"),
        "num_experts_per_tok": mlp.needed("moe_top_k"),
    }


# Sizes that a file gives in a form of its own, under the keys that the others use.
USUAL_KEYS: dict[str, Callable[[ModelKeys], Mapping[str, object]]] = {
    "dbrx": _dbrx_keys,
    "nemotron_h": hybrids.nemotron_h_keys,
    "nemotron-nas": uneven_layers.nemotron_nas_keys,
}
# Changes to the shape that the usual keys gave.
QUIRKS: dict[str, Callable[[ModelKeys, Shape], None]] = {
    "gemma": _gemma,
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), uneven_layers.gemma4),
    "nemotron-nas": uneven_layers.nemotron_nas,
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), hybrids.gated_delta_net),
    "granitemoehybrid": hybrids.granite_hybrid,
    "bamba": hybrids.bamba,
    "falcon_h1": hybrids.falcon_h1,
    "nemotron_h": hybrids.nemotron_h,
    "jamba": hybrids.jamba,
    **dict.fromkeys(("lfm2", "lfm2_moe"), hybrids.lfm2),
    "llama4_text": _llama4,
    "qwen": _qwen1,
    **dict.fromkeys(("glm", "glm4", "glm4_moe"), _no_output_bias),
    "qwen2": _qwen2,
    "chatglm": _chatglm,
    "baichuan": _baichuan,
    "opt": _opt,
    "gpt_bigcode": _bigcode,
    "falcon": _falcon,
    "mpt": _mpt,
    "deberta-v2": _deberta,
    **dict.fromkeys(("t5", "mt5", "umt5"), _t5),
    **dict.fromkeys(("bart", "mbart"), _bart),
}
