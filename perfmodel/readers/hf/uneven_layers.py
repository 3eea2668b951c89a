"""Models whose layers differ in size."""

from statistics import mode

from perfmodel.readers.hf.keys import HEADS, HIDDEN, ModelKeys
from perfmodel.readers.hf.shape import Shape
from perfmodel.spec.errors import shown
from perfmodel.spec.pattern import ATTENTION, BESIDE, EXPERTS, MLP, pattern_of

Sizes = dict[str, int]  # the fields of LayerSizes

# A key of `per_layer_config`, and its field.
_PER_LAYER = {
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "intermediate_size": "ffn",
    "moe_intermediate_size": "expert_ffn",
    "num_experts_per_tok": "experts_per_token",
}
_GEMMA4_MIXTURE_NORMS = 7
_FFN_MULTIPLE = 256


def read_layer_sizes(keys: ModelKeys, shape: Shape) -> None:
    """transformers' `per_layer_config`."""
    layers = _per_layer_config(keys, shape["layers"])
    _set_layer_sizes(shape, [_sizes_in(layer) for layer in layers])
    if unread := {str(key) for layer in layers for key in layer.config} - _PER_LAYER.keys():
        shape["warnings"].append(
            f"{keys.where}: per_layer_config sets {shown(min(unread))} for some layers, "
            "which is not modelled."
        )


def _per_layer_config(keys: ModelKeys, count: int) -> list[ModelKeys]:
    """One for each layer. Like a list of layer types, it may go on past the last."""
    layers = [ModelKeys({}, keys.where)] * count
    if not keys.has("per_layer_config"):
        return layers
    section, wanted = keys.section("per_layer_config"), "a mapping for each layer's number"
    if section is None:
        raise keys.bad(*keys.find("per_layer_config"), wanted)
    for key in section.config:
        layer, number = section.section(key), str(key)
        if not (layer and number.isdecimal()):
            raise section.bad(number[:20], section.config[key], wanted)
        if float(number) < count:
            layers[int(float(number))] = layer
    return layers


def _sizes_in(layer: ModelKeys) -> Sizes:
    return {field: layer.needed(key) for key, field in _PER_LAYER.items() if layer.has(key)}


def _set_layer_sizes(shape: Shape, by_layer: list[Sizes]) -> None:
    alike: dict[tuple[tuple[str, int], ...], list[int]] = {}
    for index, sizes in enumerate(by_layer):
        if own := tuple((key, size) for key, size in sizes.items() if size != shape.get(key)):
            alike.setdefault(own, []).append(index)
    listed = [{"layers": layers, **dict(sizes)} for sizes, layers in alike.items()]
    shape["layer_sizes"] = listed or None


def gemma4(keys: ModelKeys, shape: Shape) -> None:
    """Its full layers have wider heads, and its last ones may reuse earlier keys and values."""
    layers = shape["layers"]
    shape["layer_embedding_width"] = keys.size("hidden_size_per_layer_input")
    by_layer = [_sizes_in(layer) for layer in _per_layer_config(keys, layers)]

    every = keys.needed("sliding_window_pattern")
    if kinds := keys.items("layer_types")[:layers]:
        full = {index for index, kind in enumerate(kinds) if kind == "full_attention"}
    else:
        full = set(range(every - 1, layers, every))
    full.add(layers - 1)
    if shape.get("sliding_window"):
        shape["full_attention_layers"] = len(full)
    for index in full:
        by_layer[index] |= _gemma4_full_layer(keys)

    sharing = keys.size("num_kv_shared_layers")
    if sharing > layers:
        raise keys.bad("num_kv_shared_layers", sharing, f"no more than the {layers} layers")
    for own in by_layer[layers - sharing :]:
        own["kv_projections"] = 0
        if keys.flag("use_double_wide_mlp"):
            own["ffn"] = 2 * shape["ffn"]
    if shape.get("experts"):
        shape["norms_per_layer"] = _GEMMA4_MIXTURE_NORMS
        if any("ffn" in own for own in by_layer):  # a shared expert has one size in all layers
            shape["pattern"] = pattern_of([ATTENTION + MLP + BESIDE + EXPERTS])
        else:
            shape["shared_expert_ffn"] = shape["ffn"]
    _set_layer_sizes(shape, by_layer)


def _gemma4_full_layer(keys: ModelKeys) -> Sizes:
    """Files from before `per_layer_config` have these layers' sizes under keys of their own."""
    sizes, keys_are_values = {}, keys.flag("attention_k_eq_v")
    if not keys.has("per_layer_config"):
        sizes["head_dim"] = keys.needed("global_head_dim")
        if keys_are_values and keys.has("num_global_key_value_heads"):
            sizes["kv_heads"] = keys.needed("num_global_key_value_heads")
    if keys_are_values:
        sizes["kv_projections"] = 1
    return sizes


def _block(layer: ModelKeys, name: str) -> ModelKeys | None:
    block = layer.section(name)
    if block is None:
        raise layer.bad(*layer.find(name), "a mapping, as in the model's own config.json")
    if block.flag("replace_with_linear"):
        raise block.bad(
            "replace_with_linear", True, "the model to perfmodel.check, which traces such a layer"
        )
    return None if block.flag("no_op") else block


def _nas_layers(keys: ModelKeys) -> list[Sizes]:
    """Llama-Nemotron's `block_configs`, read as its modeling_decilm.py does. A layer has `kv_heads`
    if it attends and `ffn` if it has an MLP. One with neither is left out."""
    hidden, heads, found = keys.needed(*HIDDEN), keys.needed(*HEADS), []
    for index, config in enumerate(keys.items("block_configs")):
        name = f"block_configs[{index}]"
        layer = ModelKeys({name: config}, keys.where, keys.prefix).section(name)
        if layer is None:
            raise keys.bad(name, config, "a mapping with attention and ffn")
        sizes = {}
        if attention := _block(layer, "attention"):
            sizes["kv_heads"] = heads // attention.divisor(heads, "the heads", "n_heads_in_group")
        if mlp := _block(layer, "ffn"):
            ffn = int(2 * mlp.number("ffn_mult", default=0) * hidden / 3)
            sizes["ffn"] = -(-ffn // _FFN_MULTIPLE) * _FFN_MULTIPLE
        found += [sizes] if sizes else []
    if not any("ffn" in sizes for sizes in found):
        raise keys.bad(*keys.find("block_configs"), "a list of layers, some with an ffn")
    return found


def nemotron_nas_keys(keys: ModelKeys) -> dict[str, object]:
    """The model's own sizes are those of most layers."""
    layers = _nas_layers(keys)
    kv_heads = [sizes["kv_heads"] for sizes in layers if "kv_heads" in sizes]
    return {
        "num_hidden_layers": len(layers),
        "intermediate_size": mode(sizes["ffn"] for sizes in layers if "ffn" in sizes),
        "num_key_value_heads": mode(kv_heads) if kv_heads else None,
    }


def nemotron_nas(keys: ModelKeys, shape: Shape) -> None:
    layers = _nas_layers(keys)
    letters = [ATTENTION * ("kv_heads" in sizes) + MLP * ("ffn" in sizes) for sizes in layers]
    shape["pattern"] = pattern_of(letters)
    _set_layer_sizes(shape, layers)
