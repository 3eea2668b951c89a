"""One operator: its weights, its memory, its work and what it sends, declared in one place.

Every cost is a coefficient, for each token or each pair of tokens, so one list of operators serves
every batch and length.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, field

from perfmodel.physics.operators.kernels import Kernel
from perfmodel.physics.weights import NO_WEIGHTS, Weights

FLOPS_PER_WEIGHT = 2  # a multiply and an add
LINEAR_CALLS = 3


class Tensor(NamedTuple):
    """What one operator hands the next."""

    size: int  # bytes of one element
    is_saved: bool = False


class Work(Struct, gc=False):
    """What one pass through some operators does."""

    # For each token
    flops: float = 0.0
    narrow_flops: float = 0.0  # in fp8 or fp4
    operands: float = 0.0  # bytes that matrix products read and write
    depth: float = 0.0  # the sum of the products' inner dimensions
    streamed: float = 0.0  # bytes that memory-bound kernels move
    # For each micro-batch
    fixed_operands: float = 0.0
    fixed_depth: float = 0.0
    fixed_streamed: float = 0.0
    dequantised: float = 0.0  # bytes moved to unpack weights
    calls: float = 0.0
    # In a loop over the sequence: the same as `streamed` and `calls`, for each of its tokens
    streamed_by_length: float = 0.0
    calls_by_length: float = 0.0

    def add(self, other: "Work", times: float = 1, tokens: float = 1) -> None:
        """Add that work so many times, with so many of its tokens for each of ours."""
        each = times * tokens
        self.flops += other.flops * each
        self.narrow_flops += other.narrow_flops * each
        self.operands += other.operands * each
        self.depth += other.depth * each
        self.streamed += other.streamed * each
        self.fixed_operands += other.fixed_operands * times
        self.fixed_depth += other.fixed_depth * times
        self.fixed_streamed += other.fixed_streamed * times
        self.dequantised += other.dequantised * times
        self.calls += other.calls * times
        self.streamed_by_length += other.streamed_by_length * each
        self.calls_by_length += other.calls_by_length * times


class Scores(NamedTuple):
    """Attention's work, which is for each pair of a query and a key."""

    # flash skips the scores that are masked out. math is sdpa's fallback: eager, in fp32.
    kernel: Literal["flash", "masked", "eager", "math"]
    heads: float
    key_width: int  # of one head
    value_width: int
    keys: float  # for each query
    causal: bool
    window: int  # 0: none
    size: int  # bytes of one score
    passes: Kernel  # over each score, where they are written out
    joined: int = 1  # a query meets the masked keys of so many samples


class Collective(NamedTuple):
    # Tensor parallelism's sum and its gather; context parallelism's two ways; the dispatchers'.
    kind: Literal[
        "all-reduce",
        "all-gather",
        "ring",
        "all-to-all",
        "dispatch",
        "gather-tokens",
        "to-ranks",
        "to-nodes",
    ]
    size: float  # bytes of one token, in one call
    forward: float  # calls
    backward: float


class Operator(Struct, kw_only=True):
    """Saved tensors are those that PyTorch's autograd keeps."""

    weights: Weights = NO_WEIGHTS
    routed: bool = False  # its weights belong to routed experts

    # Bytes for each token. `forward` and `backward` are what is live beside the saved tensors.
    saved: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    for_input: float = 0.0  # the part of `saved` that only the input's gradient needs
    product: float = 0.0  # a matrix product's result, which selective recomputation may keep
    attended: float = 0.0  # fused attention's result, which it always keeps
    saves_input: bool = False  # the block's input, as it is
    leads: bool = False  # its input has no gradient unless the layer's has
    cached: float = 0.0  # elements, not bytes: the keys and values that generation keeps
    # Bytes for each pair of a query and a key.
    saved_scores: float = 0.0
    forward_scores: float = 0.0
    backward_scores: float = 0.0
    returned_scores: float = 0.0  # held to the layer's end
    mask: float = 0.0  # what every layer of its kind is given, and a checkpoint keeps
    # Bytes for each pair of positions, whatever the batch.
    saved_bias: float = 0.0
    backward_bias: float = 0.0
    given_bias: float = 0.0  # as `mask`
    # Bytes for its weights.
    casts: float = 0.0  # autocast's 16-bit copies, which are saved too
    gradients: float = 0.0
    scratch: float = 0.0  # a dequantised matrix
    buffers: float = 0.0  # always there, once for the whole model

    # For `training.recompute_modules`: which run it again, and which free some of `saved`.
    modules: tuple[str, ...] = ()
    freed: tuple[tuple[str, float], ...] = ()

    # Time
    forward_work: Work = field(default_factory=Work)
    backward_work: Work = field(default_factory=Work)
    useful_flops: float = 0.0  # of its forward pass, for each token
    is_trained: bool = False  # its matrix
    scores: Scores | None = None
    collectives: tuple[Collective, ...] = ()

    def stream(self, kernel: Kernel, size: float, times: float = 1) -> None:
        """An element-wise kernel over `size` bytes a token."""
        self.forward_work.streamed += kernel.forward * size * times
        self.backward_work.streamed += kernel.backward * size * times
        self.call(kernel.calls * times)

    def call(self, calls: float) -> None:
        """Host work. The backward pass launches twice the kernels, but from C++."""
        self.forward_work.calls += calls
        self.backward_work.calls += calls

    def multiply(
        self, inputs: float, outputs: float, size: int, *, trained: bool, narrow: bool = False
    ) -> None:
        """Each token times a matrix. The backward pass takes one product for the input's gradient
        and, if the matrix is trained, one for its own."""
        flops = FLOPS_PER_WEIGHT * inputs * outputs
        self.useful_flops, self.is_trained = self.useful_flops + flops, trained
        for work, products in ((self.forward_work, 1), (self.backward_work, 1 + trained)):
            if narrow:
                work.narrow_flops += flops * products
            else:
                work.flops += flops * products
            work.operands += (inputs + outputs) * size * products
            work.fixed_operands += inputs * outputs * size * products
        self.forward_work.fixed_depth += inputs
        self.backward_work.fixed_depth += outputs
        self.backward_work.depth += trained
        self.call(LINEAR_CALLS)

    def scale(self, tokens: float, at_once: float | None = None) -> "Operator":
        """It meets this many tokens for each of the layer's, `at_once` of them at a time."""
        at_once = tokens if at_once is None else at_once
        self.saved *= tokens
        self.for_input *= tokens
        self.product *= tokens
        self.freed = tuple((module, size * tokens) for module, size in self.freed)
        self.forward *= at_once
        self.backward *= at_once
        self.useful_flops *= tokens
        forward, backward = self.forward_work, self.backward_work
        self.forward_work, self.backward_work = Work(), Work()
        self.forward_work.add(forward, tokens=tokens)
        self.backward_work.add(backward, tokens=tokens)
        return self

    def drop_backward(self) -> None:
        """No gradient passes through it."""
        self.saved = self.for_input = self.backward = 0.0
        self.backward_work = Work()


def as_module(operators: list[Operator], module: str, input_bytes: float) -> list[Operator]:
    """Mark them as a module that a checkpoint can wrap. Only its input then stays saved."""
    for operator in operators:
        operator.modules += (module,)
        kept = min(operator.saved, input_bytes)
        operator.freed += ((module, operator.saved - kept),)
        input_bytes -= kept
    return operators


def weights_of(operators: Iterable[Operator]) -> Weights:
    total = NO_WEIGHTS
    for operator in operators:
        if operator.weights is not NO_WEIGHTS:
            total = total.plus(operator.weights)
    return total
