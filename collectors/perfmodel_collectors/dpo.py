"""Direct preference optimisation (Rafailov et al. 2023), over whole logits."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

BETA = 0.1


def preference_loss(policy: nn.Module, reference: nn.Module | None, ids: Tensor) -> Tensor:
    """The chosen sequences come first. Without a reference, it is the policy less its adapters."""
    gain = _log_likelihoods(policy, ids)
    with torch.no_grad(), _without_adapters(policy):
        usual = _log_likelihoods(reference or policy, ids)
    chosen, rejected = (gain - usual).chunk(2)
    return -functional.logsigmoid(BETA * (chosen - rejected)).mean()


def _log_likelihoods(model: nn.Module, ids: Tensor) -> Tensor:
    logits = model(input_ids=ids).logits
    following = ids.roll(-1, dims=1).flatten()
    losses = functional.cross_entropy(logits.float().flatten(0, 1), following, reduction="none")
    return -losses.view_as(ids)[:, :-1].sum(dim=1)


@contextlib.contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    adapted = [module for module in model.modules() if hasattr(module, "lora_A")]
    for module in adapted:
        module.enable_adapters(False)
    yield
    for module in adapted:
        module.enable_adapters(True)
