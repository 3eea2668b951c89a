"""The optimizers, one row each: their state, and what an update needs and moves."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from perfmodel.physics.choices import BYTE, FP32
from perfmodel.spec.frameworks import OptimizerImpl
from perfmodel.spec.job import Optimizer

_EIGHT_BIT = BYTE + FP32 / 256  # bitsandbytes keeps an fp32 scale for each block of 256


class Update(NamedTuple):
    passes: float  # reads and writes of a tensor as large as the parameters
    calls: float  # from the host, for each tensor
    all_at_once: float = 0.0  # temporaries, in copies of all that is updated
    one_at_a_time: float = 0.0  # and in copies of the largest tensor


class OptimizerRow(Struct, frozen=True, kw_only=True):
    moments: int  # state tensors as large as the parameters
    moment_size: float = 0.0  # bytes of one element; 0: those of the tensor that is updated
    optional_momentum: bool = False  # the framework decides whether it has any
    factored: bool = False  # it keeps a row and a column of each matrix, in fp32
    # Above 0: matrices are orthogonalised in so many Newton-Schulz steps, and keep one moment.
    newton_steps: int = 0
    paged: bool = False  # its state is in unified memory, which gives way when the GPU fills
    update: Update
    by_impl: Mapping[OptimizerImpl, Update] = {}  # where `training.optimizer_impl` matters

    def update_with(self, impl: OptimizerImpl) -> Update:
        return self.by_impl.get(impl, self.update)


# Counted from torch/optim's adam.py and sgd.py, and transformers' Adafactor. bitsandbytes runs one
# kernel for each tensor, and then synchronises.
OPTIMIZERS: dict[Optimizer, OptimizerRow] = {
    "adamw": OptimizerRow(
        moments=2,
        update=Update(20, 12, one_at_a_time=2),  # the second moment's root, and its quotient
        by_impl={"foreach": Update(20, 2, all_at_once=1), "fused": Update(7, 0.3)},
    ),
    "adamw-8bit": OptimizerRow(moments=2, moment_size=_EIGHT_BIT, update=Update(8, 8)),
    "paged-adamw": OptimizerRow(moments=2, moment_size=FP32, paged=True, update=Update(14, 12)),
    "paged-adamw-8bit": OptimizerRow(
        moments=2, moment_size=_EIGHT_BIT, paged=True, update=Update(8, 12)
    ),
    # torchao's: an fp32 scale for each block of 128, and a compiled update of each tensor.
    "adamw-4bit": OptimizerRow(moments=2, moment_size=BYTE / 2 + FP32 / 128, update=Update(6, 8)),
    # torch/optim/_muon.py. The embeddings and the head are left to AdamW.
    "muon": OptimizerRow(moments=2, newton_steps=5, update=Update(14, 30, one_at_a_time=3)),
    "adafactor": OptimizerRow(moments=0, factored=True, update=Update(30, 35, one_at_a_time=1)),
    "sgd": OptimizerRow(
        moments=1,
        optional_momentum=True,
        update=Update(8, 4),
        by_impl={"foreach": Update(8, 1), "fused": Update(5, 0.3)},
    ),
}
