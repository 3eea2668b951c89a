"""What comes after the last layer. The last two operators are the output matrix and the loss."""

from msgspec.structs import replace

from perfmodel.physics.blocks.embeddings import vocab_part
from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.elementwise import activation, dropout, norm
from perfmodel.physics.operators.linear import Matrix, add_gradient_traffic, linear
from perfmodel.physics.operators.loss import Loss, chunks_of, loss
from perfmodel.physics.operators.operator import LINEAR_CALLS, Operator, Tensor
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import MERGED_PATCHES, Model

DEFAULT_CLASSES = 2
POSITION_BUCKETS = 32


def operators(model: Model, choices: Choices) -> list[Operator]:
    structure = choices.structure
    plain = replace(choices, narrow=0.0, caches_narrow=False, quantization=None)
    tokens = choices.batch.target_share
    if structure.staged:
        merges = len(model.depths) - 1
        model, tokens = replace(model, hidden=model.hidden * 2**merges), MERGED_PATCHES**-merges
    if choices.classifies:
        ending = _classifier(model, plain)
    else:
        ending = _language_head(model, plain, choices.quantization)
        for operator in ending[-2:]:  # each further prediction meets the same head and loss
            operator.scale(1 + model.mtp_layers, at_once=1)
    found = [operator.scale(tokens) for operator in (*_stack_end(model, choices), *ending)]
    if not structure.has_decoder:
        return found
    encoder = _stack_end(model, choices)  # every layer of the decoder reads its output
    encoder[-1].saved += choices.stream * model.hidden / choices.sp
    decoder_start = dropout(model, choices, model.hidden / choices.sp, choices.stream)
    return [*encoder, *(operator.scale(tokens) for operator in decoder_start), *found]


def _stack_end(model: Model, choices: Choices) -> list[Operator]:
    structure, part = choices.structure, model.hidden / choices.sp
    if structure.post_norm:
        return []
    found = [norm(model, choices, part, choices.stream)]
    if structure.position_bias == "buckets":
        biases = tensor(POSITION_BUCKETS * model.heads, choices.frozen)
        found.append(Operator(weights=biases))
    if structure.inner_dropout:
        found += dropout(model, choices, part, choices.stream)
    return found


def _classifier(model: Model, choices: Choices) -> list[Operator]:
    """It meets one token of each sample, which is as good as none."""
    structure, hidden, given = choices.structure, model.hidden, Tensor(choices.compute)
    found = _narrowing(model, choices)
    if structure.transforms_output or structure.has_decoder:
        found = [linear(choices, Matrix("", hidden, hidden, True), given).scale(0)]
    width, classes = model.embedding_width or hidden, model.classes or DEFAULT_CLASSES
    output = Matrix("", width, classes, bias=not structure.causal)
    own = replace(choices, frozen=not choices.trains_ends)
    return [*found, linear(own, output, given).scale(0), Loss()]


def _narrowing(model: Model, choices: Choices) -> list[Operator]:
    """From `hidden` to the width of the token table."""
    width, given = model.embedding_width or model.hidden, Tensor(choices.compute)
    if choices.structure.transforms_output:  # BertPredictionHeadTransform
        ungated = replace(model, gated_mlp=False)
        found = [
            linear(choices, Matrix("", model.hidden, width, True), given),
            activation(ungated, choices, width, choices.compute)[0],
            norm(model, choices, width, choices.compute, width),
        ]
        return [operator.scale(1 / choices.sp) for operator in found]
    if width == model.hidden:
        return []
    return [linear(choices, Matrix("", model.hidden, width), given)]


def _language_head(model: Model, choices: Choices, quantization: str | None) -> list[Operator]:
    width, logits = model.embedding_width or model.hidden, vocab_part(model, choices)
    copied = "head" in choices.saved_modules
    trained, count = choices.trains_ends or copied, width * logits
    quantised = choices.habits.quantises_head and not trained
    own = replace(choices, frozen=not trained, quantization=quantization if quantised else None)
    matrix = Matrix("head", width, logits, choices.structure.transforms_output)
    head = linear(own, matrix, Tensor(choices.compute), saved_share=1 / choices.sp)
    head.weights = replace(head.weights, by_side=0.0)
    if copied:
        head.weights = head.weights.plus(tensor(count, frozen=True))
    if choices.shares_head:
        head.weights = head.weights.plus(tensor(count, copied or not trained), -1)
    if trained:  # the token table's gradient is as large, and is zeroed and added to like it
        add_gradient_traffic(head, choices, count)

    # Each further chunk reads the whole matrix again, and adds to its whole gradient.
    further = chunks_of(model, choices) - 1
    head.forward_work.fixed_operands += further * count * choices.compute
    head.backward_work.fixed_operands += further * count * choices.compute * (1 + 2 * trained)
    head.call(further * LINEAR_CALLS)
    ending = [head, loss(model, choices, logits)]
    if further and choices.chunk_style == "recomputed":
        for operator in ending:
            operator.backward_work.add(operator.forward_work)
    return [*_narrowing(model, choices), *ending]
