"""What a trace found. This file imports no torch."""

from typing import Literal

from msgspec import Struct

Device = Literal["cuda", "cpu"]


class Untraceable(Exception):
    """The job or the module needs something that fake tensors cannot show."""


class LiveTensor(Struct, frozen=True):
    """One storage that was alive at a peak."""

    bytes: int
    role: str  # weights, gradients, optimizer state, inputs, activations or temporaries
    op: str  # the operator that made it
    where: str  # the module, or in the backward pass the autograd node
    shape: tuple[int, ...]
    dtype: str


class Peak(Struct, frozen=True):
    """The fullest moment of one phase."""

    bytes: int
    op: str
    where: str
    by_role: dict[str, int]
    tensors: tuple[LiveTensor, ...]


class Work(Struct, frozen=True):
    """What one phase asks of the device, for one micro-batch."""

    flops: int  # of matrix products, convolutions and attention
    moved_bytes: int  # read and written by all other kernels
    kernels: int


class Trace(Struct, frozen=True, kw_only=True):
    """A steady training step: the second, when the optimizer's state exists.

    Bytes are those of tensors and of kernels' scratch space. cuBLAS's and cuDNN's workspaces are
    not among them.
    """

    peaks: dict[str, Peak]  # forward, backward, optimizer; and saved, the end of the forward pass
    work: dict[str, Work]  # forward, backward, optimizer
    trained: int  # of the parameters
    parameters: int
    guessed_values: int  # times that the module read a tensor's value, which a fake one lacks

    @property
    def peak_phase(self) -> str:
        return max(self.work, key=lambda phase: self.peaks[phase].bytes)

    @property
    def peak_bytes(self) -> int:
        return self.peaks[self.peak_phase].bytes

    @property
    def flops(self) -> int:
        """Of one micro-batch, recomputation included."""
        return sum(work.flops for work in self.work.values())
