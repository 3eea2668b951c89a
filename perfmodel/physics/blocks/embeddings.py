"""What comes before a text model's first layer. The first operator is the token table."""

from perfmodel.physics.choices import BYTE, FP32, INDEX, Choices
from perfmodel.physics.operators.elementwise import dropout, norm
from perfmodel.physics.operators.operator import Operator
from perfmodel.physics.weights import Weights, tensor
from perfmodel.spec.model import Model

_MODEL_CALLS = 60  # masks, positions, the training loop


def vocab_part(model: Model, choices: Choices) -> float:
    """One rank's rows of the table, padded as by Megatron's _vocab_size_with_padding."""
    step = choices.vocab_multiple
    return -(-model.vocab // step) * step / choices.tp


def operators(model: Model, choices: Choices) -> list[Operator]:
    width, structure = model.embedding_width or model.hidden, choices.structure
    rows = vocab_part(model, choices)
    table = Operator(weights=tensor(rows * width, not choices.trains_ends))
    if "embeddings" in choices.saved_modules:
        table.weights = tensor(rows * width, frozen=True).plus(tensor(rows * width, frozen=False))
    table.gradients = table.weights.gradients(choices)  # dense, whichever rows were looked up
    table.saved = 3 * INDEX  # ids, labels, and shifted labels
    if choices.batch.patches and _has_gradient(choices):
        table.saved += choices.weight * width  # a leaf, from before the images take their places
    # Every layer's own embedding is made and normed before the first layer runs.
    own = choices.stream + FP32 * (1 + (not choices.frozen))
    table.saved += own * model.layers * model.layer_embedding_width
    table.mask = BYTE * choices.dense_mask
    # Positions are added before a narrow table's norm, or else after its projection.
    positions = model.positions + structure.token_types
    others = positions * (width if structure.embedding_norm else model.hidden)
    if width != model.hidden:
        others += width * model.hidden
    return [table, *after_embedding(model, choices, others, width)]


def after_embedding(model: Model, choices: Choices, others: float, width: int) -> list[Operator]:
    """The smaller tables, a norm and dropout. Frozen, they save nothing, unless the layers are
    checkpointed: transformers then asks for the gradient of their output."""
    part, size, structure = model.hidden / choices.sp, choices.stream, choices.structure
    untouched = Weights(frozen=model.extra_parameters, idle=model.extra_parameters)
    first = Operator(weights=tensor(others, choices.frozen).plus(untouched))
    first.call(_MODEL_CALLS)
    found = [first]
    if structure.embedding_norm:
        found.append(norm(model, choices, part, size, width))
    found += dropout(model, choices, part, size)
    if _has_gradient(choices) and not (structure.reads_images or structure.causal):
        first.saved = choices.weight * part
    elif choices.frozen:
        for operator in found:
            operator.saved = operator.for_input = 0.0
    return found


def _has_gradient(choices: Choices) -> bool:
    """Whether frozen embeddings keep tensors on the GPU for the sake of the checkpoints."""
    return choices.frozen and choices.input_gradients and not choices.offloads_activations
