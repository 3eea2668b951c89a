"""The loss, and the copies of the logits that each way of computing it makes."""

from typing import NamedTuple

from perfmodel.physics.choices import FP32, Choices
from perfmodel.physics.operators import kernels
from perfmodel.physics.operators.kernels import Kernel
from perfmodel.physics.operators.operator import Collective, Operator
from perfmodel.spec.model import Model

_CHUNKS = 8  # torchtune's num_output_chunks
_LIGER_ROUNDING = 0.75  # on average, of rounding up to a power of two
_ALIGNMENT = 16  # bytes of a row
_KERNELS = {
    "upcast": Kernel(9, 13, 8),
    "plain": Kernel(6, 9, 4),
    "in-place": Kernel(17, 7, 20),  # Megatron's tensor_parallel/cross_entropy.py
}
_FUSED = Kernel(2, 2, 8)


class Loss(Operator, kw_only=True):
    """More bytes for each token."""

    at_head: float = 0.0  # live while the head's own gradients are computed
    outliving: float = 0.0  # held by the training loop until the next batch's take their place
    spare: float = 0.0  # freed, and of no use, since what follows is larger
    evaluating: float = 0.0  # live in a pass that saves nothing

    def scale(self, tokens: float, at_once: float | None = None) -> Operator:
        self.at_head *= tokens
        self.outliving *= tokens
        self.spare *= tokens
        self.evaluating *= tokens
        return super().scale(tokens, at_once)


class _Logit(NamedTuple):
    """All the bytes of one logit that are live at each moment."""

    forward: float
    saved: float
    backward: float
    at_head: float


def chunks_of(model: Model, choices: Choices) -> float:
    """Liger makes a chunk's logits as large as the hidden states, then rounds its rows up."""
    if choices.loss != "chunked":
        return 1.0
    if choices.chunk_style == "discarded":
        return max(model.vocab / model.hidden * _LIGER_ROUNDING, 1.0)
    return _CHUNKS


def loss(model: Model, choices: Choices, logits: float) -> Loss:
    """`logits` are those of one token that this rank's head makes."""
    habits, size, each = choices.habits, choices.compute, _logit(model, choices)
    if choices.gathers_logits:
        logits *= choices.tp
    operator = Loss(
        saved=each.saved * logits,
        forward=(each.forward - each.saved) * logits,
        backward=(each.backward - each.saved) * logits,
        at_head=each.at_head * logits,
        evaluating=each.forward * logits,
    )
    if habits.transformers_models:  # the Trainer asks for whole logits, in fp32 under autocast
        operator.evaluating = max(operator.evaluating, (size + FP32 * choices.autocast) * logits)
    if habits.keeps_logits:
        operator.outliving = (FP32 if habits.slices_loss else size) * logits
    if habits.slices_loss or _widens_logits(choices):
        shifted = choices.loss == "fused" and choices.copies_logits  # a copy one token shorter
        operator.spare = (size * (size < FP32) + FP32 * shifted) * logits

    if choices.gathers_logits:
        operator.collectives = (Collective("all-gather", size * logits, 1, 0),)

    in_chunks = choices.loss == "chunked" and choices.chunk_style == "discarded"
    is_fused = choices.loss == "fused" or in_chunks or choices.compiles_loss
    chunks = chunks_of(model, choices)
    kernel = _FUSED if is_fused else _KERNELS[choices.loss_style]
    operator.stream(kernel, size * logits / chunks, chunks)
    if model.logit_softcap and not is_fused:
        operator.stream(kernels.SOFTCAP, size * logits)
    return operator


def _widens_logits(choices: Choices) -> bool:
    """Whether a whole copy in fp32 takes the place of the head's own output."""
    if choices.loss == "fused":
        return choices.copies_logits
    return choices.loss == "standard" and not choices.compiles_loss


def _logit(model: Model, choices: Choices) -> _Logit:
    if choices.habits.slices_loss:
        return _sliced(choices)
    if choices.loss == "chunked":
        return _chunked(model, choices)
    logit = _fused(choices) if choices.loss == "fused" else _standard(model, choices)
    if choices.reference_pass:  # it runs after the policy's
        logit = logit._replace(forward=logit.forward + logit.saved)
    if choices.habits.keeps_logits:
        return _Logit(logit.forward, *(size + choices.compute for size in logit[1:]))
    return logit


def _sliced(choices: Choices) -> _Logit:
    """litgpt's: beside the loop's logits, each slice's softmax gives way to its gradient."""
    size = choices.compute
    if choices.frozen:  # the head runs in slices too; the last batch's logits are still held
        piece = 2 * FP32 / _CHUNKS
        return _Logit(2 * FP32 + size * (size < FP32), 2 * FP32, 2 * FP32 + piece, FP32)
    return _Logit(3 * FP32, 2 * FP32, 3 * FP32, FP32 + size)


def _standard(model: Model, choices: Choices) -> _Logit:
    """log_softmax saves its output, and its backward holds two gradients of that size."""
    size = choices.compute
    unwidened = size if size < FP32 else 0
    if choices.compiles_loss:  # the softmax is recomputed from the logits
        # Inductor pads a product's operands to its alignment, in a copy (fx_passes/pad_mm.py).
        unaligned = model.vocab * size % _ALIGNMENT and choices.vocab_multiple == choices.tp
        return _Logit(size, size, size * (3 if unaligned else 2), size)
    if choices.loss_style == "in-place":  # Megatron's _VocabParallelCrossEntropy
        return _Logit(FP32 + unwidened + FP32 * choices.copies_logits, FP32, FP32 + unwidened, size)
    upcasts = choices.loss_style == "upcast" and choices.structure.causal
    if upcasts or size == FP32 or (choices.cpu and choices.autocast):
        capped = size * model.logit_softcap  # tanh saves its output
        return _Logit(2 * FP32 + unwidened + capped, FP32 + capped, 3 * FP32 + capped, size)
    if choices.autocast:  # CUDA's autocast widens nll_loss, but not the log_softmax before it
        return _Logit(2 * size + FP32, size + FP32, size + 2 * FP32, size)
    return _Logit(2 * size, size, 3 * size, size)


def _fused(choices: Choices) -> _Logit:
    """The kernel writes the gradient over the logits; a compiled loss writes it beside them."""
    size = choices.compute
    if choices.copies_logits:
        return _Logit(2 * FP32, FP32, 2 * FP32, size)
    return _Logit(size, size, size * (1 + (choices.loss_style == "upcast")), size)


def _chunked(model: Model, choices: Choices) -> _Logit:
    size, style = choices.compute, choices.chunk_style
    if style == "discarded":  # at the most that Liger's rounding makes of a chunk
        chunk = min(2 * model.hidden / max(model.vocab, 1), 1.0) * size
        return _Logit(chunk, 0.0, chunk, chunk)
    whole = _standard(model, choices)
    forward, saved, backward, at_head = (each / _CHUNKS for each in whole)
    if style == "recomputed":
        return _Logit(forward, 0.0, backward, at_head)
    # Every chunk's logits are made first, and held until the last has met the loss.
    others = whole.saved - saved
    unsaved = (size - size / _CHUNKS) * (whole.forward > whole.saved)
    return _Logit(others + unsaved + forward, whole.saved, others + backward, others + at_head)
