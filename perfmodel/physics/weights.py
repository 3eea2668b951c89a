"""Parameters by what becomes of them in training."""

from msgspec import Struct
from msgspec.structs import replace

from perfmodel.physics.choices import Choices


class Weights(Struct, frozen=True, gc=False):
    """Counts of what one tensor- and expert-parallel rank holds, before any ZeRO sharding."""

    trained: float = 0.0  # in the model's own precision
    adapters: float = 0.0
    frozen: float = 0.0
    quantised: float = 0.0
    packed: float = 0.0  # the bytes of the quantised ones, with their scales
    idle: float = 0.0  # how many a token does not meet
    tensors: float = 0.0
    learned_tensors: float = 0.0
    by_side: float = 0.0  # those in learned matrices, each times its matrix's shorter side
    largest: float = 0.0  # the largest tensor that is learned

    @property
    def learned(self) -> float:
        return self.trained + self.adapters

    @property
    def total(self) -> float:
        return self.trained + self.adapters + self.frozen + self.quantised

    def plus(self, other: "Weights", times: float = 1) -> "Weights":
        return Weights(
            self.trained + times * other.trained,
            self.adapters + times * other.adapters,
            self.frozen + times * other.frozen,
            self.quantised + times * other.quantised,
            self.packed + times * other.packed,
            self.idle + times * other.idle,
            self.tensors + times * other.tensors,
            self.learned_tensors + times * other.learned_tensors,
            self.by_side + times * other.by_side,
            max(self.largest, other.largest),
        )

    def gathered(self, choices: Choices) -> float:
        """Their bytes as the forward pass meets them."""
        plain = (self.trained + self.frozen) * choices.weight
        return plain + self.adapters * choices.adapter + self.packed

    def gradients(self, choices: Choices) -> float:
        """Their gradients' bytes as autograd makes them."""
        return self.trained * choices.weight + self.adapters * choices.adapter


NO_WEIGHTS = Weights()


def tensor(count: float, frozen: bool) -> Weights:
    """One tensor that is never quantised."""
    if not count:
        return NO_WEIGHTS
    if frozen:
        return Weights(frozen=count, tensors=1)
    return Weights(trained=count, tensors=1, learned_tensors=1, largest=count)


def matrix_weights(inputs: float, outputs: float, frozen: bool) -> Weights:
    weights = tensor(inputs * outputs, frozen)
    return replace(weights, by_side=weights.trained * min(inputs, outputs))
