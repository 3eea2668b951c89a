"""The tensor of a job whose size is that of a failed allocation."""

import math
from collections.abc import Iterator

from perfmodel.physics.parameters import parameters_of
from perfmodel.spec.job import Job
from perfmodel.spec.run import GIB

_TYPES = {4: "fp32", 2: "16 bits"}
_BLOCK = 2 << 20  # the allocator rounds a large request up to this
_PRINTED = 0.005  # of the unit: the message has two decimals
_SHIFTED = 0.001  # a loss may drop each sample's last token


def tensor_of(job: Job, size: float, is_in_loss: bool) -> str | None:
    """In words, such as `2 × 8,192 × 151,936 logits in fp32`."""
    printed = _PRINTED * (GIB if size >= GIB else 1 << 20)
    for shape, name in _shapes(job):
        for element, dtype in _TYPES.items():
            exact = math.prod(shape) * element
            if -printed - _SHIFTED * exact <= size - exact <= printed + _BLOCK:
                sides = " × ".join(f"{side:,}" for side in shape if side > 1)
                return f"{sides} {name} in {dtype}"
    if is_in_loss and job.model.vocab:  # of a batch that is shorter than the limit, or longer
        tokens = round(size / job.model.vocab / 4)
        return f"the logits of about {tokens:,} tokens in fp32, or of twice as many in 16 bits"
    return None


def _shapes(job: Job) -> Iterator[tuple[tuple[int, ...], str]]:
    """The likeliest first."""
    model, training, parallel = job.model, job.training, job.parallel
    pairs = 2 if training.objective == "dpo" else 1
    batches = {"": training.micro_batch, " of an evaluation batch": training.eval_batch}
    length = training.seq_len // parallel.cp
    for whose, samples in batches.items():
        if not samples:
            continue
        rows = samples * pairs
        for vocab in dict.fromkeys((model.vocab, model.vocab // parallel.tp)):
            yield (rows, length, vocab), f"logits{whose}"
            if job.generation:
                yield (rows, job.generation.completion_len, vocab), f"logits{whose}"
        yield (rows, model.heads // parallel.tp, length, length), f"attention scores{whose}"
        for width in (model.ffn, 2 * model.ffn):
            yield (rows, length, width // parallel.tp), f"MLP activations{whose}"
        yield (rows, length, model.hidden), f"hidden states{whose}"
        yield (rows, length, length), f"entries of an attention mask{whose}"
    yield (model.vocab // parallel.tp, model.hidden), "values of the embeddings or the head"
    yield (model.hidden, model.ffn // parallel.tp), "values of one MLP matrix"
    if model.experts:
        for width in (model.expert_ffn, 2 * model.expert_ffn):
            yield (model.experts // parallel.ep, model.hidden, width), "values of a layer's experts"
    counts = parameters_of(job)
    for count in dict.fromkeys((counts.total, counts.trained)):
        for ranks in dict.fromkeys((1, parallel.dp)):
            yield (count // ranks,), "parameters in one flat buffer"
