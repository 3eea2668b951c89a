"""Megatron's models whose layers are not all alike: hybrids, and those found by a search."""

import json
import re
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from perfmodel.readers.arithmetic import worked_out
from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.source import load_named
from perfmodel.spec.pattern import ATTENTION, EXPERTS, MIXER, MLP, pattern_of

HYBRID = ("hybrid_layer_pattern", "hybrid_override_pattern")
_GATED_DELTA, _LATENT, _SPARSE = "G", "+", "D"  # Megatron's letters beside those of a job
_RATIOS = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
_VARIANTS = ("experimental_attention_variant", "linear_attention_type")
_SEARCHED = ("heterogeneous_layers_config_encoded_json", "heterogeneous_layers_config_path")
# The defaults of TransformerConfig, and what MambaMixer fixes.
_MAMBA = {"mamba_state_dim": 128, "mamba_head_dim": 64, "mamba_num_groups": 8}
_MAMBA_EXPANSION, _MAMBA_CHUNK = 2, 128
_DELTA = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SEARCHED_FFN_MULTIPLE = 256


class _Block(Struct):
    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: int | None = None
    num_query_groups: int | None = None
    ffn_mult: float | None = None
    ffn_hidden_size: int | None = None


class _SearchedLayer(Struct):
    attention: _Block
    ffn: _Block | None = None
    mlp: _Block | None = None


def layer_choice(config: ConfigKeys, key: str) -> int | list[int] | None:
    """Every so many layers, or a 0 or 1 for each."""
    if not config.key(key):
        return None
    pattern = worked_out(config.word(key).replace("'", "").replace("\\", ""))
    if not pattern or (isinstance(pattern, int) and pattern < 0):
        raise config.bad_value(key, "write a number, or a list of 0 and 1")
    return pattern


def hybrid_stages(config: ConfigKeys) -> list[str]:
    """The letters of each pipeline stage, or none for a model that has no pattern."""
    return _hybrid_parts(config)[0].split("|") if config.key(*HYBRID) else []


def _hybrid_parts(config: ConfigKeys) -> list[str]:
    """The model's layers, and then those of each further token's prediction."""
    pattern = config.word(*HYBRID).strip("'\"").upper()
    if not re.fullmatch(r"\|*[MG*D+E-][MG*D+E|-]{0,4095}(/[MG*D+E-]*)*", pattern):
        fix = "write M, G, *, D, +, - or E for each layer, with | between stages and / before MTP"
        raise config.bad_value(config.key(*HYBRID) or "", fix, "model.pattern")
    return pattern.split("/")


def has_latent_layers(config: ConfigKeys) -> bool:
    return not {_LATENT, _SPARSE}.isdisjoint("".join(hybrid_stages(config)))


def read_layers(config: ConfigKeys, layers: int, hidden: int, heads: int) -> None:
    config.skip(*_MAMBA, *_DELTA, *_RATIOS, "mamba_num_heads", "mtp_hybrid_override_pattern")
    config.take("model.mtp_layers", "mtp_num_layers")
    named = " ".join([config.word("launcher.command"), config.word("spec")])
    if not re.search(r"(mamba|hybrid)_stack_spec", config.word("spec") or "hybrid_stack_spec"):
        config.unmodelled("spec", "the layers are taken as the flags describe them")
    marks = [config.on(key) for key in ("is_hybrid_model", *HYBRID, *_RATIOS)]
    variant = config.word(*_VARIANTS)
    if any(marks) or re.search(r"pretrain_(mamba|hybrid)|(mamba|hybrid)_stack_spec", named):
        _read_hybrid(config, layers, hidden)
    elif variant in ("gdn", "gdn2", "gated_delta_net"):
        _read_linear_attention(config, layers)
    elif config.key(*_SEARCHED):
        _read_searched(config, layers, hidden, heads)
    if variant not in ("", "gdn", "gated_delta_net"):
        like = "Gated DeltaNet" if variant == "gdn2" else "the usual one"
        config.unmodelled(config.key(*_VARIANTS) or "", f"this attention is taken as {like}")
    if config.on("mtp_use_repeated_layer") and config.draft.fields.get("model.mtp_layers", 0) > 1:
        config.unmodelled(
            "mtp_use_repeated_layer", "each is taken to have weights of its own", memory="less"
        )


def _read_hybrid(config: ConfigKeys, layers: int, hidden: int) -> None:
    key = config.key(*HYBRID) or config.key(*_RATIOS, "is_hybrid_model") or "num_layers"
    letters = "".join(hybrid_stages(config)) or _by_ratios(config, layers)
    predictors = [part for part in _hybrid_parts(config)[1:] if part] if key in HYBRID else []
    config.put("model.mtp_layers", len(predictors) or None, key)
    usual = ATTENTION + (EXPERTS if EXPERTS in letters else MLP)
    if any(part.replace(_LATENT, ATTENTION) != usual for part in predictors):
        config.unmodelled(key, f"each further token's prediction is taken as {usual}")
    if _SPARSE in letters:
        config.unmodelled(key, "sparse attention is taken as the usual one")
    if MIXER in letters and _GATED_DELTA in letters:
        config.unmodelled(key, "Gated DeltaNet beside Mamba is taken as Mamba")
    if MIXER in letters:
        _put_mixer(config, _mamba(config, hidden), key)
    elif _GATED_DELTA in letters:
        _put_mixer(config, _gated_delta(config), key)
    ours = {_GATED_DELTA: MIXER, _LATENT: ATTENTION, _SPARSE: ATTENTION}
    config.put("model.pattern", pattern_of([ours.get(each, each) for each in letters]), key)


def _by_ratios(config: ConfigKeys, layers: int) -> str:
    """Attention parts the Mamba layers into even runs, and MLPs are then spread over the rest."""
    shares = [config.real(key) or 0.0 for key in _RATIOS]
    attending, feeding = (round(layers * share) for share in shares)
    if min(shares) < 0 or sum(shares) > 1:
        key = config.key(*_RATIOS) or ""
        raise config.bad_value(key, "write ratios from 0 that add up to 1 at most")
    letters = [MIXER] * layers
    _spread(letters, ATTENTION, (layers - attending) / (attending + 1))
    if feeding:
        _spread(letters, MLP, (layers - attending - feeding) / feeding)
    return "".join(letters)


def _spread(letters: list[str], letter: str, run: float) -> None:
    """Put the letter in a Mamba layer's place after each `run` of them."""
    owed = run
    for index in [index for index, each in enumerate(letters) if each == MIXER]:
        if owed < 0.5:
            letters[index], owed = letter, owed + run
        else:
            owed -= 1


def _read_linear_attention(config: ConfigKeys, layers: int) -> None:
    key = "linear_attention_freq"
    linear = layer_choice(config, key)
    if linear is None:
        variant = config.key(*_VARIANTS) or ""
        message = f"{config.spelling(variant)} needs --linear-attention-freq. Add it."
        raise config.refusal(variant, message, "model.pattern")
    if isinstance(linear, int):
        linear = [(index + 1) % linear > 0 for index in range(layers)]
    routed = layer_choice(config, "moe_layer_freq") or 1
    if isinstance(routed, int):
        routed = [index % routed == 0 for index in range(layers)]
    for name, chosen in ((key, linear), ("moe_layer_freq", routed)):
        if len(chosen) != layers:
            raise config.bad_value(name, f"write a 0 or 1 for each of the {layers} layers")
    experts = "model.experts" in config.draft.fields
    letters = [
        (MIXER if mixes else ATTENTION) + (EXPERTS if routes and experts else MLP)
        for mixes, routes in zip(linear, routed, strict=True)
    ]
    config.put("model.pattern", pattern_of(letters), key)
    if any(linear):
        _put_mixer(config, _gated_delta(config), key)


def _sizes(config: ConfigKeys, defaults: dict[str, int]) -> list[int]:
    sizes = {key: config.number(key) for key in defaults}
    for key, size in sizes.items():
        if size is not None and size < 1:
            raise config.bad_value(key, "write a number from 1")
    return [sizes[key] or usual for key, usual in defaults.items()]


def _mamba(config: ConfigKeys, hidden: int) -> dict[str, Any]:
    state, head, groups = _sizes(config, _MAMBA)
    (heads,) = _sizes(config, {"mamba_num_heads": _MAMBA_EXPANSION * hidden // head})
    sizes = {"width": heads * head, "heads": heads, "groups": groups, "state": state}
    return {"kind": "mamba2", **sizes, "chunk": _MAMBA_CHUNK}


def _gated_delta(config: ConfigKeys) -> dict[str, Any]:
    conv, state, head, groups, heads = _sizes(config, _DELTA)
    sizes = {"width": heads * head, "heads": heads, "groups": groups, "state": state}
    return {"kind": "gated-delta", **sizes, "conv": conv}


def _put_mixer(config: ConfigKeys, mixer: dict[str, Any], key: str) -> None:
    for field, value in mixer.items():
        config.put(f"model.mixer.{field}", value, key)


def _read_searched(config: ConfigKeys, layers: int, hidden: int, heads: int) -> None:
    """Llama-Nemotron's `block_configs`, as heterogeneous_config.py reads them."""
    key = config.key(*_SEARCHED) or ""
    found = _searched_layers(config, key)
    if found is None:
        config.unmodelled(key, "this file was not found, so all layers are taken as alike")
        return
    if len(found) != layers:
        raise config.bad_value(key, f"give block_configs for each of the {layers} layers")
    letters, alike, linear = [], defaultdict(list), False
    for index, layer in enumerate(found):
        attention, mlp = layer.attention, layer.mlp or layer.ffn or _Block()
        linear |= attention.replace_with_linear or mlp.replace_with_linear
        group = attention.n_heads_in_group
        kv_heads = attention.num_query_groups or (heads // group if group else None)
        ffn = mlp.ffn_hidden_size or _searched_ffn(mlp.ffn_mult, hidden)
        blocks = ATTENTION * (not attention.no_op) + MLP * (not mlp.no_op)
        letters.append(blocks or MLP)  # a layer that does nothing has the narrowest MLP
        alike[kv_heads, ffn if blocks else 1].append(index)
    sizes = [{"layers": own, "kv_heads": kv, "ffn": ffn} for (kv, ffn), own in alike.items()]
    config.put("model.pattern", pattern_of(letters), key)
    config.put("model.layer_sizes", sizes, key)
    if linear:
        config.unmodelled(
            key, "a block that is replaced with a linear map is taken as whole", memory="less"
        )


def _searched_layers(config: ConfigKeys, key: str) -> list[_SearchedLayer] | None:
    text = str(config.values[key]).strip()
    source = None if key == _SEARCHED[0] else load_named(text, config.home(key))
    if source is None and key != _SEARCHED[0]:
        return None
    try:
        document = source.data if source else json.loads(text)
        return msgspec.convert(document["block_configs"], list[_SearchedLayer])
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
        raise config.bad_value(key, "give a config.json that has block_configs") from None


def _searched_ffn(multiplier: float | None, hidden: int) -> int | None:
    if not multiplier or not 0 < multiplier < hidden:
        return None
    return -(-int(2 * multiplier * hidden / 3) // _SEARCHED_FFN_MULTIPLE) * _SEARCHED_FFN_MULTIPLE
