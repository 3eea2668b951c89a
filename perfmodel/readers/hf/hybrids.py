"""Models that mix attention with other blocks, or whose layers differ in size."""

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
# A key of `per_layer_config`, and the field of `LayerSizes`.
_PER_LAYER = {
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "intermediate_size": "ffn",
    "moe_intermediate_size": "expert_ffn",
    "num_experts_per_tok": "experts_per_token",
}


def listed_layers(keys: ModelKeys) -> list[str]:
    """A letter for each layer that the file lists."""
    if text := keys.text("hybrid_override_pattern").upper():
        if not set(text) <= set(_LETTERS.values()):
            raise keys.bad("hybrid_override_pattern", text, "a letter of M, *, - or E a layer")
        return list(text)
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
    first = listed_layers(keys) or [ATTENTION if attends(i) else MIXER for i in range(layers)]
    routed = set(routed_layers(keys, layers)) if shape.get("experts") else ()
    letters = [first[i % len(first)] + (EXPERTS if i in routed else MLP) for i in range(layers)]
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
        "groups": keys.needed("linear_num_key_heads"),
        "state": keys.needed("linear_key_head_dim"),
        "conv": keys.needed("linear_conv_kernel_dim"),
    }
    _mix(keys, shape, mixer, lambda index: (index + 1) % every == 0)


def _mamba2(keys: ModelKeys, width: int) -> dict[str, Any]:
    return {
        "kind": "mamba2",
        "width": width,
        "heads": keys.needed("mamba_n_heads", "mamba_num_heads"),
        "groups": keys.needed("mamba_n_groups", "n_groups", "mamba_num_groups"),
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


def nemotron_h(keys: ModelKeys, shape: Shape) -> None:
    letters = listed_layers(keys)
    if not letters:
        raise keys.bad("layers_block_type", None, "the kind of each layer")
    if EXPERTS in letters:
        shape["shared_expert_ffn"] = keys.needed("moe_shared_expert_intermediate_size")
        shape["expert_hidden"] = keys.size("moe_latent_size")
    else:
        shape.update(experts=None, experts_per_token=None, expert_ffn=None, shared_expert_ffn=None)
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
    attending = keys.sizes("full_attn_idxs", least=0) or range(shape["layers"])
    _mix(keys, shape, mixer, attending.__contains__)


def sizes_by_layer(keys: ModelKeys) -> dict[int, dict[str, int]]:
    """transformers' `per_layer_config`."""
    found, section = {}, keys.section("per_layer_config")
    for index in section.config if section else ():
        layer = section and section.section(index)
        if not (layer and str(index).isdecimal()):
            raise keys.bad("per_layer_config", index, "a mapping for each layer's number")
        found[int(index)] = {
            field: layer.needed(key) for key, field in _PER_LAYER.items() if layer.has(key)
        }
    return found


def set_layer_sizes(shape: Shape, by_layer: dict[int, dict[str, int]]) -> None:
    alike: dict[tuple[tuple[str, int], ...], list[int]] = {}
    for index, sizes in sorted(by_layer.items()):
        if own := tuple((key, size) for key, size in sizes.items() if size != shape.get(key)):
            alike.setdefault(own, []).append(index)
    listed = [{"layers": layers, **dict(sizes)} for sizes, layers in alike.items()]
    shape["layer_sizes"] = listed or None


def gemma4(keys: ModelKeys, shape: Shape) -> None:
    """Its full layers have wider heads, and its last ones may reuse earlier keys and values."""
    layers, by_layer = shape["layers"], sizes_by_layer(keys)
    if shape.get("experts"):
        shape.update(shared_expert_ffn=shape["ffn"], norms_per_layer=7)
    shape["layer_embedding_width"] = keys.size("hidden_size_per_layer_input")
    kinds, every = keys.items("layer_types"), keys.needed("sliding_window_pattern")
    one_matrix, first_sharing = (
        keys.flag("attention_k_eq_v"),
        layers - keys.size("num_kv_shared_layers"),
    )
    for index in range(layers):
        own = by_layer.setdefault(index, {})
        full = kinds[index : index + 1] == ["full_attention"] if kinds else (index + 1) % every == 0
        if full or index == layers - 1:
            if not keys.has("per_layer_config"):
                own["head_dim"] = keys.needed("global_head_dim")
                if one_matrix and keys.has("num_global_key_value_heads"):
                    own["kv_heads"] = keys.needed("num_global_key_value_heads")
            if one_matrix:
                own["kv_projections"] = 1
        if index >= first_sharing > 0:
            own["kv_projections"] = 0
            if keys.flag("use_double_wide_mlp"):
                own["ffn"] = 2 * shape["ffn"]
    set_layer_sizes(shape, by_layer)
