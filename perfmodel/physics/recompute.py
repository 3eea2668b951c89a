"""What recomputation runs again (Chen et al. 2016)."""

from typing import Literal, NamedTuple

from perfmodel.physics.operators.operator import Operator
from perfmodel.spec.job import Job
from perfmodel.spec.settled import settled_of


class Recompute(NamedTuple):
    layers: float  # the share of them
    part: Literal["all", "ops", "modules"] = "all"  # of each; `Selective` says what ops are
    modules: tuple[str, ...] = ()

    @property
    def of_streams(self) -> float:
        """The share of the model's norms, additions and collectives that run again."""
        return self.layers if self.part != "modules" else 0.0

    def shares(self, operator: Operator) -> tuple[float, float]:
        """Of an operator in a recomputed layer: its products and scores, and the rest of it."""
        if self.part == "ops":
            return (0.0, 0.0) if operator.scores else (0.5, 1.0)
        whole = self.part == "all" or any(name in self.modules for name in operator.modules)
        return float(whole), float(whole)


def recompute_of(job: Job) -> Recompute:
    training, selective = job.training, settled_of(job).selective
    share = 0.0 if training.recompute == "none" else training.recompute_fraction
    if training.recompute != "selective":
        return Recompute(share)
    if training.recompute_modules or selective == "attention":
        return Recompute(share, "modules", training.recompute_modules or ("attention",))
    return Recompute(share / 2) if selective == "layers" else Recompute(share, "ops")
