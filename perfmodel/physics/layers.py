"""A layer as one list of operators: its blocks, with the norms and residuals around them."""

from functools import lru_cache

from msgspec.structs import replace

from perfmodel.physics.blocks import block_operators
from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.elementwise import dropout, norm, norm_output, norm_saves_input
from perfmodel.physics.operators.kernels import RESIDUAL
from perfmodel.physics.operators.operator import Collective, Operator, weights_of
from perfmodel.physics.weights import tensor
from perfmodel.spec.model import Model

BESIDE = "+"  # before the name of a block that shares the last one's norm


@lru_cache(maxsize=4096)
def layer_operators(model: Model, choices: Choices, blocks: tuple[str, ...]) -> list[Operator]:
    """The list is shared, so read it only."""
    width = model.hidden / choices.sp
    normed = norm_output(model, choices).size * width
    found: list[Operator] = []
    held = 0.0  # residuals and inputs that Python holds, and autograd does not
    for index, name in enumerate(blocks):
        block = block_operators(name.removeprefix(BESIDE), model, choices)
        unsaved_input = 0.0 if any(operator.saves_input for operator in block) else normed
        beside = name.startswith(BESIDE) or (choices.parallel_branches and index > 0)
        _mark_leading(block, leads=beside or not weights_of(found).learned)
        returned = sum(operator.returned_scores for operator in found)
        if choices.structure.post_norm:
            held, unsaved_input = held + unsaved_input, 0.0
            branch = _with_norm_last(model, choices, block)
        else:
            if not (beside or norm_saves_input(model, choices)):
                held += choices.stream * width
            # `norms_per_layer` counts those of two blocks, and the first has the odd one.
            norms = (model.norms_per_layer + (index % 2 == 0)) // 2
            norms *= not name.startswith(BESIDE)
            branch = _with_norm_first(model, choices, block, norms, beside)
        for operator in branch:
            operator.forward += held + unsaved_input
            operator.forward_scores += returned
        found += branch
    return found


@lru_cache(maxsize=4096)
def end_operators(model: Model, choices: Choices, block: str) -> list[Operator]:
    """Those of a block at either end of the model. Shared, too."""
    frozen = choices.frozen or not choices.trains_ends
    return block_operators(block, model, replace(choices, frozen=frozen))


def _mark_leading(block: list[Operator], leads: bool) -> None:
    """`leads`: nothing that learns lies between the layer's input and the block's. If the block
    learns nothing either, it needs no gradient anywhere."""
    learns_nothing = leads and not weights_of(block).learned
    for operator in block:
        operator.leads = learns_nothing or (operator.leads and leads)
        if learns_nothing:
            operator.for_input = operator.saved


def _with_norm_first(
    model: Model, choices: Choices, block: list[Operator], norms: int, beside: bool
) -> list[Operator]:
    width = model.hidden / choices.sp
    before = [norm(model, choices, width, choices.stream)] if norms else []
    for operator in before:
        operator.leads, operator.modules = block[0].leads, ("norms",)
        if beside and norm_saves_input(model, choices):  # the first block's norm has saved it
            operator.saved = operator.for_input = 0.0
    after = [norm(model, choices, width, choices.compute) for _ in range(norms - 1)]
    return [*before, *block, *after, *_residual(model, choices)]


def _with_norm_last(model: Model, choices: Choices, block: list[Operator]) -> list[Operator]:
    last = norm(model, choices, model.hidden / choices.sp, choices.stream)
    # The last linear map's output is still held, and so is its input if the map didn't save it.
    last.forward += block[-1].product + (block[-2].forward if choices.frozen else 0.0)
    return [*block, *_residual(model, choices), last]


def _residual(model: Model, choices: Choices) -> list[Operator]:
    """Tensor parallelism adds up the ranks' results each way (Shoeybi et al. 2019). Sequence
    parallelism sends the same bytes as a gather and a scatter, and splits what follows."""
    width = model.hidden / choices.sp
    addition = Operator()
    if choices.layer_scale:
        addition.weights = tensor(model.hidden, choices.frozen)
        addition.saved = 0.0 if choices.frozen else choices.compute * width
    if choices.tp > 1:
        addition.collectives = (Collective("all-reduce", choices.compute * model.hidden, 1, 1),)
    if not choices.compiled:
        addition.stream(RESIDUAL, choices.stream * width)
    return [*dropout(model, choices, width, choices.compute), addition]
