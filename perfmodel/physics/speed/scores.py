"""How many of attention's scores each kernel computes at a given length."""

from typing import NamedTuple

from perfmodel.physics.operators.operator import FLOPS_PER_WEIGHT, Scores

# FlashAttention's backward pass recomputes the scores: five products against two (Dao 2023).
FLASH_BACKWARD = 2.5
PLAIN_BACKWARD = 2.0
_PRODUCT_PASSES = 2  # over the written-out scores, by the two forward products themselves
# Starting and finishing a block of queries costs as much as this many more keys.
_FLASH_OVERHEAD_KEYS = 192
_FLASH_FULL_WIDTH = 128  # narrower heads spend more of their time in the softmax
_FLASH_SOFTMAX_WIDTH = 24


class ScoreWork(NamedTuple):
    """For each token of the job: FLOPs by the kernel that runs them, and then bytes."""

    flash: float = 0.0
    masked: float = 0.0
    masked_as_flash: float = 0.0  # no mask makes the kernel faster than flash
    eager: float = 0.0
    math: float = 0.0
    product_bytes: float = 0.0
    score_bytes: float = 0.0
    score_visits: float = 0.0  # the same reads and writes, counted in scores


def useful_flops(scores: Scores, length: float, document: float) -> float:
    """Forward: the query with each key in view, and the probability with the value."""
    keys, window = min(document, length) * scores.keys, scores.window
    if not window or window >= keys:
        in_view = keys / 2 if scores.causal else keys
    else:
        in_view = window * (1 - window / keys / 2) if scores.causal else window
    return _flops_per_key(scores) * in_view


def score_work(
    scores: Scores, length: float, document: float, forward: float, backward: float, cpu: bool
) -> ScoreWork:
    """The work of so many forward and backward passes."""
    keys = length * scores.keys * scores.joined
    every = _flops_per_key(scores) * keys
    if scores.kernel in ("eager", "math"):
        passes, size = forward + PLAIN_BACKWARD * backward, scores.heads * keys * scores.size
        visits = forward * scores.passes.forward + backward * scores.passes.backward
        return ScoreWork(
            **{scores.kernel: every * passes},
            product_bytes=size * _PRODUCT_PASSES * passes,
            score_bytes=size * visits,
            score_visits=scores.heads * keys * visits,
        )
    width = min(scores.key_width, _FLASH_FULL_WIDTH)
    softmax = (1 + _FLASH_SOFTMAX_WIDTH / width) / (1 + _FLASH_SOFTMAX_WIDTH / _FLASH_FULL_WIDTH)
    overhead = _flops_per_key(scores) * _FLASH_OVERHEAD_KEYS
    flash = (useful_flops(scores, length, document) + overhead) * softmax
    if cpu:  # it has no blocks of threads to start, so short rows cost it only their scores
        flash = min(flash, every)
    passes = forward + FLASH_BACKWARD * backward
    if scores.kernel == "masked":
        return ScoreWork(masked=every * passes, masked_as_flash=flash * passes)
    return ScoreWork(flash=flash * passes)


def _flops_per_key(scores: Scores) -> float:
    return scores.heads * FLOPS_PER_WEIGHT * (scores.key_width + scores.value_width)
