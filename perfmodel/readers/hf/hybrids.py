"""Models that mix attention with other blocks."""

from collections.abc import Callable
from typing import Any

from perfmodel.readers.hf.keys import ModelKeys
from perfmodel.readers.hf.shape import Shape, routed_layers
from perfmodel.spec.pattern import ATTENTION, BESIDE, EXPERTS, MIXER, MLP, pattern_of

_LETTERS = {
    **dict.fromkeys(("full_attention", "attention", "sliding_attention"), ATTENTION),
    **dict.fromkeys(("linear_attention", "mamba", "conv"), MIXER),
    "mlp": MLP,
    "moe": EXPERTS,
}
_TYPES = ("layer_types", "layers_block_type")
_DT_RANK_DIVISOR = 16


def _listed_layers(keys: ModelKeys) -> list[str]:
    """A letter for each layer that the file lists."""
    kinds = keys.items(*_TYPES)
    for kind in kinds:
        if not isinstance(kind, str) or kind not in _LETTERS:
            raise keys.bad(keys.find(*_TYPES)[0], kind, f"kinds out of {', '.join(_LETTERS)}")
    return [_LETTERS[kind] for kind in kinds]


def _mix(
    keys: ModelKeys, shape: Shape, mixer: dict[str, Any], attends: Callable[[int], bool]
) -> None:
    """Each layer is attention or the mixer, as listed or by the rule, then an MLP or experts."""
    layers = shape["layers"]
    first = _listed_layers(keys)[:layers]
    if first and (len(first) < layers or not set(first) <= {ATTENTION, MIXER}):
        wanted = f"full_attention or linear_attention for each of the {layers} layers"
        raise keys.bad(*keys.find(*_TYPES), wanted)
    first = first or [ATTENTION if attends(index) else MIXER for index in range(layers)]
    if MIXER in first:
        routed = set(routed_layers(keys, layers)) if shape.get("experts") else ()
        letters = [first[i] + (EXPERTS if i in routed else MLP) for i in range(layers)]
        _set_pattern(shape, letters, mixer)


def _set_pattern(shape: Shape, letters: list[str], mixer: dict[str, Any]) -> None:
    shape.update(pattern=pattern_of(letters), dense_layers=None, dense_interleaved=None)
    if MIXER in shape["pattern"]:
        shape["mixer"] = mixer


def gated_delta_net(keys: ModelKeys, shape: Shape) -> None:
    heads, every = keys.needed("linear_num_value_heads"), keys.size("full_attention_interval") or 1
    mixer = {
        "kind": "gated-delta",
        "width": heads * keys.needed("linear_value_head_dim"),
        "heads": heads,
        "groups": keys.divisor(heads, "the number of value heads", "linear_num_key_heads"),
        "state": keys.needed("linear_key_head_dim"),
        "conv": keys.needed("linear_conv_kernel_dim"),
    }
    _mix(keys, shape, mixer, lambda index: (index + 1) % every == 0)


def _mamba2(keys: ModelKeys, width: int) -> dict[str, Any]:
    heads = keys.divisor(width, "the Mamba layers' width", "mamba_n_heads", "mamba_num_heads")
    groups = ("mamba_n_groups", "n_groups", "mamba_num_groups")
    return {
        "kind": "mamba2",
        "width": width,
        "heads": heads,
        "groups": keys.divisor(heads, "the number of Mamba heads", *groups),
        "state": keys.needed("mamba_d_state", "ssm_state_size", "mamba_state_dim"),
        "conv": keys.needed("mamba_d_conv", "conv_kernel"),
        "chunk": keys.needed("mamba_chunk_size", "chunk_size"),
    }


def _expanded(keys: ModelKeys, shape: Shape) -> int:
    return int(keys.number("mamba_expand", default=2) * shape["hidden"])


def granite_hybrid(keys: ModelKeys, shape: Shape) -> None:
    if not shape.get("experts"):
        shape["ffn"] = keys.needed("shared_intermediate_size")
    shape["rotary"] = keys.text("position_embedding_type") == "rope"
    _mix(keys, shape, _mamba2(keys, _expanded(keys, shape)), lambda index: False)


def bamba(keys: ModelKeys, shape: Shape) -> None:
    attending = keys.sizes("attn_layer_indices", least=0)
    _mix(keys, shape, _mamba2(keys, _expanded(keys, shape)), attending.__contains__)


def falcon_h1(keys: ModelKeys, shape: Shape) -> None:
    mixer = _mamba2(keys, keys.size("mamba_d_ssm") or _expanded(keys, shape))
    mixer["normed"] = keys.flag("mamba_rms_norm")
    _set_pattern(shape, [MIXER + BESIDE + ATTENTION + MLP], mixer)


def _nemotron_layers(keys: ModelKeys) -> list[str]:
    """Older files have the letters themselves."""
    if letters := _listed_layers(keys):
        return letters
    name, text = "hybrid_override_pattern", keys.text("hybrid_override_pattern").upper()
    if not text or not set(text) <= set(_LETTERS.values()):
        raise keys.bad(*keys.find(name), "M, *, - or E for each layer, or layers_block_type")
    return list(text)


def nemotron_h_keys(keys: ModelKeys) -> dict[str, object]:
    """transformers counts the listed layers, whatever num_hidden_layers says."""
    letters = _nemotron_layers(keys)
    experts = keys.size("n_routed_experts", "num_local_experts") if EXPERTS in letters else 0
    return {"num_hidden_layers": len(letters), "num_local_experts": experts}


def nemotron_h(keys: ModelKeys, shape: Shape) -> None:
    letters = _nemotron_layers(keys)
    shape.update(qkv_bias=False, out_bias=False)  # whatever attention_bias says
    if EXPERTS in letters:
        if not shape.get("experts"):
            wanted = "2 or more, and no key that makes every layer dense"
            raise keys.bad(*keys.find("n_routed_experts"), wanted)
        shape["shared_expert_ffn"] = keys.needed("moe_shared_expert_intermediate_size")
        shape["expert_hidden"] = keys.size("moe_latent_size")
    width = keys.needed("mamba_num_heads") * keys.needed("mamba_head_dim")
    _set_pattern(shape, letters, _mamba2(keys, width))


def jamba(keys: ModelKeys, shape: Shape) -> None:
    automatic = keys.find("mamba_dt_rank")[1] in (None, "auto")
    mixer = {
        "kind": "mamba1",
        "width": _expanded(keys, shape),
        "state": keys.needed("mamba_d_state"),
        "conv": keys.needed("mamba_d_conv"),
        "rank": -(-shape["hidden"] // _DT_RANK_DIVISOR)
        if automatic
        else keys.needed("mamba_dt_rank"),
    }
    period, offset = keys.needed("attn_layer_period"), keys.size("attn_layer_offset")
    _mix(keys, shape, mixer, lambda index: index % period == offset)


def lfm2(keys: ModelKeys, shape: Shape) -> None:
    ffn = keys.size("block_ff_dim") or shape["ffn"]
    if keys.flag("block_auto_adjust_ff_dim"):
        ffn = 2 * ffn // 3
        if multiplier := keys.number("block_ffn_dim_multiplier", default=0):
            step = keys.needed("block_multiple_of")
            ffn = -(-int(multiplier * ffn) // step) * step
    shape["ffn"] = ffn
    shape["tied_embeddings"] = keys.flag("tie_embedding", default=shape["tied_embeddings"])
    mixer = {"kind": "short-conv", "width": shape["hidden"], "conv": keys.needed("conv_L_cache")}
    listed = keys.has("full_attn_idxs")
    attending = keys.sizes("full_attn_idxs", least=0) if listed else range(shape["layers"])
    _mix(keys, shape, mixer, attending.__contains__)
