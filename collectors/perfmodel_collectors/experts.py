"""Experts as modules in a Python loop, which is what `grouped_experts: false` describes.

transformers 4 has them so. Version 5 stacks their weights, and its own loop takes slices of the
stack, each with a gradient as large as the whole.
"""

import torch
from torch import Tensor, nn


class Expert(nn.Module):
    def __init__(self, hidden: int, ffn: int, activation: nn.Module) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, ffn, bias=False)
        self.up_proj = nn.Linear(hidden, ffn, bias=False)
        self.down_proj = nn.Linear(ffn, hidden, bias=False)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LoopedExperts(nn.ModuleList):
    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(tokens)
        for index in chosen.unique().tolist():
            rows, slots = torch.where(chosen == index)
            output = self[index](tokens[rows]) * weights[rows, slots, None]
            total.index_add_(0, rows, output.to(total.dtype))
        return total


def stacked_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(getattr(module, "gate_up_proj", None), nn.Parameter)
    }


def unstack(model: nn.Module) -> None:
    for name, stacked in stacked_experts(model).items():
        count, hidden, ffn = stacked.down_proj.shape
        with torch.device("meta"):
            looped = LoopedExperts(Expert(hidden, ffn, stacked.act_fn) for _ in range(count))
        model.set_submodule(name, looped)
