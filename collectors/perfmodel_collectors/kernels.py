"""Proof that a job's kernels ran. Where one is missing, transformers falls back and carries on."""

from typing import Any

from torch import Tensor, nn

from perfmodel_collectors.order import Job, Refused


def require_kernels(model: nn.Module, job: Job) -> None:
    """Refuse the job in its first pass, unless the autograd graph has a node of each kernel."""
    training = job.training
    asked = {
        "GroupedMm": training.grouped_experts and job.model.experts and "grouped_experts",
        "GatedDeltaRule": training.mixer_kernels and job.model.mixer and "mixer_kernels",
        "LigerRMSNorm": training.fused_kernels and "fused_kernels",
        "LinearCrossEntropy": training.loss == "chunked" and "loss",
    }

    def check(module: nn.Module, inputs: Any, loss: Tensor) -> None:
        hook.remove()
        names = _node_names(loss)
        for kernel, field in asked.items():
            if field and not any(kernel in name for name in names):
                raise Refused(f"training.{field} asks for a {kernel} kernel, but none ran here.")

    if any(asked.values()) and not training.compile:  # a compiled graph is one node
        hook = model.register_forward_hook(check)


def _node_names(loss: Tensor) -> set[str]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.name() for node in seen}
