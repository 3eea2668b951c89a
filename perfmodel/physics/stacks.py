"""A model as stacks of layers, derived from the job file's flat fields."""

from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from perfmodel.physics.blocks import block_operators
from perfmodel.physics.choices import Choices, frozen_choices, tower_choices
from perfmodel.physics.layers import BESIDE, end_operators, layer_operators
from perfmodel.physics.operators.operator import Operator, weights_of
from perfmodel.spec import pattern
from perfmodel.spec.model import FAMILY_DEFAULTS, MERGED_PATCHES, Model, Vision, image_tokens

_TOWER_FIELDS = (
    "layers",
    "hidden",
    "heads",
    "ffn",
    "gated_mlp",
    "activation",
    "norms_per_layer",
    "qk_norm",
    "norm",
    "rotary",
    "fused_qkv",
)


class Layer(Struct, frozen=True, cache_hash=True):
    """One kind of layer. Its `model` has its own sizes, and its `choices` are its stack's."""

    model: Model
    choices: Choices
    blocks: tuple[str, ...]  # files in `blocks/`
    tokens: float = 1.0  # that it meets, for each of the job's
    keys: float = 1.0  # the length within which it attends, over the job's
    backward: bool = True  # false where nothing before it, nor in it, needs a gradient

    @property
    def operators(self) -> list[Operator]:
        return layer_operators(self.model, self.choices, self.blocks)


class Stacks(NamedTuple):
    """The whole model, from input to output. Each layer is a place in `kinds`.

    A pipeline shares out `order`. What comes before it is on the first stage, and the rest on the
    last.
    """

    kinds: tuple[Layer, ...]
    entry: list[Operator]
    tower: tuple[int, ...]
    order: tuple[int, ...]
    predictors: tuple[int, ...]  # of multi-token prediction
    exit: list[Operator]

    @property
    def counts(self) -> tuple[int, ...]:
        """Of the layers of each kind."""
        layers = self.tower + self.order + self.predictors
        return tuple(map(layers.count, range(len(self.kinds))))


@lru_cache(maxsize=4096)
def stacks_of(model: Model, choices: Choices) -> Stacks:
    structure = choices.structure
    entry = end_operators(model, choices, "patches" if structure.reads_images else "embeddings")
    layers = _stages(model, choices) if structure.staged else _stack(model, choices)
    if structure.has_decoder:
        layers += _decoder(model, choices)
    if choices.frozen_layers:
        count, frozen = choices.frozen_layers, frozen_choices(choices)
        layers[:count] = [replace(layer, choices=frozen) for layer in layers[:count]]
    tower: list[Layer] = []
    if model.vision:
        own = tower_choices(model.vision, choices)
        tower = _tower(model.vision, own)
        tower = _with_backward(tower, not own.frozen or choices.input_gradients)
        entry = [*entry, *_tower_ends(model, own, tower[-1])]
    from_images = bool(tower) and tower[-1].backward and choices.batch.patches > 0
    layers = _with_backward(layers, choices.trains_ends or choices.input_gradients or from_images)
    last = ("attention", "experts" if model.experts else "mlp")
    predictors = [_layer(model, choices, ("next_token", *last))] * model.mtp_layers

    kinds = {layer: kind for kind, layer in enumerate(dict.fromkeys(tower + layers + predictors))}
    tower_order, order, predictor_order = (
        tuple([kinds[layer] for layer in stack]) for stack in (tower, layers, predictors)
    )
    exit_ = end_operators(model, choices, "head")
    return Stacks(tuple(kinds), entry, tower_order, order, predictor_order, exit_)


def _with_backward(layers: list[Layer], from_input: bool) -> list[Layer]:
    """The backward pass ends at the first layer that learns, unless the input needs a gradient."""
    for index, layer in enumerate(layers):
        if from_input or weights_of(layer.operators).learned:
            break
        layers[index] = replace(layer, backward=False)
    return layers


def _is_among(index: int, count: int, layers: int) -> bool:
    """Whether a layer is one of `count` that are spread evenly, each ending its period."""
    return count * (index + 1) // layers > count * index // layers


def _letters(model: Model, index: int) -> str:
    if model.pattern:
        period = pattern.layers_in(model.pattern)
        return period[index % len(period)]
    if model.dense_interleaved:
        dense = _is_among(index, model.dense_layers, model.layers)
    else:
        dense = index < model.dense_layers
    return pattern.ATTENTION + (pattern.EXPERTS if model.experts and not dense else pattern.MLP)


@lru_cache(maxsize=256)
def _shapes(model: Model) -> list[tuple[Model, tuple[str, ...]]]:
    """Each layer's own sizes, and its blocks."""
    mixer = model.mixer.kind.replace("-", "_") if model.mixer else ""
    names = {
        pattern.ATTENTION: " attention",
        pattern.MIXER: f" {mixer}",
        pattern.MLP: " mlp",
        pattern.EXPERTS: " experts",
    }
    shapes = []
    for index in range(model.layers):
        sizes = {}
        if _is_among(index, model.full_attention_layers, model.layers):
            sizes["sliding_window"] = 0
        for own in model.layer_sizes:
            if index in own.layers:
                given = {key: size for key, size in asdict(own).items() if size is not None}
                sizes |= {key: size for key, size in given.items() if key != "layers"}
        words = "".join(names.get(letter, f" {BESIDE}") for letter in _letters(model, index))
        blocks = words.replace(f"{BESIDE} ", BESIDE).split()
        blocks += ["layer_embedding"] * (model.layer_embedding_width > 0)
        shapes.append((replace(model, **sizes) if sizes else model, tuple(blocks)))
    return shapes


def _layer(model: Model, choices: Choices, blocks: tuple[str, ...]) -> Layer:
    if model.kv_lora_rank:
        blocks = tuple(name.replace("attention", "latent_attention") for name in blocks)
    return Layer(model, choices, blocks)


def _stack(model: Model, choices: Choices) -> list[Layer]:
    shapes = _shapes(model)
    kinds = {shape: _layer(shape[0], choices, shape[1]) for shape in set(shapes)}
    return [kinds[shape] for shape in shapes]


def _decoder(model: Model, choices: Choices) -> list[Layer]:
    causal = replace(choices, structure=replace(choices.structure, causal=True))
    blocks = ("attention", "cross_attention", "experts" if model.experts else "mlp")
    share = choices.batch.target_share
    return [Layer(model, causal, blocks, share, share)] * model.decoder_layers


def _stages(model: Model, choices: Choices) -> list[Layer]:
    """Each of Swin's stages has twice the width of the last, and a quarter of the patches."""
    layers = []
    for stage, depth in enumerate(model.depths or (model.layers,)):
        sizes = ("hidden", "heads", "kv_heads", "ffn")
        wider = replace(model, **{size: getattr(model, size) << stage for size in sizes})
        tokens = MERGED_PATCHES**-stage
        keys = min(model.window**2 / image_tokens(model), tokens)
        layers += [Layer(wider, choices, ("attention", "mlp"), tokens, keys)] * depth
    return layers


def _tower(vision: Vision, choices: Choices) -> list[Layer]:
    """A patch attends within its image, or its square of it, or its window."""
    shared = {key: size for key, size in asdict(vision).items() if key in _TOWER_FIELDS}
    shape = Model(
        **FAMILY_DEFAULTS["vit"] | shared,  # type: ignore[arg-type]
        family="vit",
        kv_heads=vision.heads,
        head_dim=vision.hidden // vision.heads,
    )
    shape = replace(shape, qkv_bias=vision.bias, out_bias=vision.bias, mlp_bias=vision.bias)
    batch = choices.batch
    whole = Layer(shape, choices, ("attention", "mlp"), batch.patches, batch.image)
    windowed = replace(whole, keys=batch.image_window)
    full = vision.full_attention_layers
    return [whole if _is_among(i, full, vision.layers) else windowed for i in range(vision.layers)]


def _tower_ends(model: Model, choices: Choices, last: Layer) -> list[Operator]:
    images, *others = block_operators("vision_projector", model, choices)
    for operator in others:
        if not last.backward:
            operator.drop_backward()
    return [operator.scale(last.tokens) for operator in (images, *others)]
