"""The model in torchtitan's JSON, which lists the sizes of every layer's parts."""

from collections.abc import Iterator, Mapping
from typing import Any

from perfmodel.readers.config_keys import ConfigKeys
from perfmodel.readers.document_edits import entries
from perfmodel.readers.frameworks import choices
from perfmodel.readers.merge import PRECISION, names_a_model
from perfmodel.spec.models import find_model

_LAYERS, _ASSETS = "model.layers", "hf_assets_path"
# Each field is the first of these keys that a layer has.
_SIZES = {
    "heads": "attention.n_heads",
    "kv_heads": "attention.n_kv_heads",
    "head_dim": "attention.qkv_linear.head_dim attention.head_dim",
    "ffn": "feed_forward.w2.in_features",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "rope_head_dim": "attention.qk_rope_head_dim",
    "v_head_dim": "attention.v_head_dim",
    "experts": "feed_forward.num_experts moe.num_experts",
    "experts_per_token": "feed_forward.router.top_k moe.router.top_k",
    "expert_ffn": "feed_forward.routed_experts.w2.in_features "
    "moe.routed_experts.inner_experts.hidden_dim moe.experts.hidden_dim",
    "shared_expert_ffn": "feed_forward.shared_experts.w2.in_features "
    "moe.shared_experts.w2.in_features",
}


def read_shape(config: ConfigKeys) -> Mapping[str, Any]:
    """Returns the sizes that the layers have. The tokenizer's folder names the model, if the
    catalogue's model of that name has those."""
    listed = config.get(_LAYERS)
    layers = [dict(_flat(layer)) for layer in listed] if isinstance(listed, list) else []
    merged = {key: value for layer in reversed(layers) for key, value in layer.items()}
    sizes = {"layers": len(layers), "hidden": config.number("model.dim")}
    for field, keys in _SIZES.items():
        if found := [merged[key] for key in keys.split() if key in merged]:
            sizes[field] = found[0]
    _read_linears(config, merged)
    name = config.word(_ASSETS).rstrip("/").rpartition("/")[2]
    known = find_model(name) or {}
    compared = ("layers", "hidden", "heads", "experts")
    if known and all(known.get(field) == sizes.get(field) for field in compared):
        config.put("model.name", name, _ASSETS)
    elif layers and all("attention.n_heads" in layer for layer in layers):
        _put_sizes(config, sizes, layers, merged)
    elif not names_a_model(config.given):
        message = "this model's layers are not known. Give its shape with --model."
        raise config.refusal(_LAYERS, message, "model.name")
    return sizes


def _flat(layer: object) -> Iterator[tuple[str, Any]]:
    for place, value in entries(layer) if isinstance(layer, Mapping) else ():
        if value is not None:
            yield ".".join(place), value


def _put_sizes(
    config: ConfigKeys, sizes: dict[str, Any], layers: list[dict[str, Any]], merged: dict[str, Any]
) -> None:
    traits = {
        "family": "llama",
        "vocab": config.number("model.vocab_size"),
        "tied_embeddings": bool(config.flag("model.enable_weight_tying")),
        "qk_norm": "attention.qk_norm" in merged,
        "attention_gate": "attention.o_gate" in merged,
    }
    if norms := sum(key.count(".") == 1 and key.endswith(".normalized_shape") for key in merged):
        traits["norms_per_layer"] = norms
    if any("window" in key and isinstance(value, int) for key, value in merged.items()):
        config.unmodelled(_LAYERS, "sliding windows are taken as full attention", memory="none")
    if "experts" in sizes:
        traits["dense_layers"] = sum(_SIZES["ffn"] in layer for layer in layers)
        width = merged.get("feed_forward.routed_experts.w2.out_features")
        traits["expert_hidden"] = None if width == sizes["hidden"] else width
    plain = merged.get("attention.qk_nope_head_dim")
    if isinstance(plain, int) and isinstance(rotary := sizes.get("rope_head_dim"), int):
        traits["head_dim"] = plain + rotary
    for field, value in (sizes | traits).items():
        config.put(f"model.{field}", value, _LAYERS)
    if not names_a_model(config.given):
        config.draft.assumptions.append("the model is a Llama or a mixture with the layers' sizes")


def _read_linears(config: ConfigKeys, merged: dict[str, Any]) -> None:
    """Converters leave their fields in the linear layers that they replace."""
    if ranks := [value for key, value in merged.items() if key.endswith(".rank")]:
        choices.put_adapters(config, None, _LAYERS)
        config.put("training.lora_rank", ranks[0], _LAYERS)
        config.put(choices.TARGETS, "all-linear", _LAYERS)
    if any("format_for_backward" in key or "recipe_name" in key for key in merged):
        config.unmodelled(_LAYERS, "some layers compute in 8 or 4 bits", {PRECISION: "fp8"})
