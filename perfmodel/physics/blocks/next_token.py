"""What starts a layer of multi-token prediction (DeepSeek-V3): the normed hidden state and the next
token's normed embedding, joined and narrowed."""

from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.elementwise import norm, norm_output
from perfmodel.physics.operators.linear import Matrix, column_parallel
from perfmodel.physics.operators.operator import Operator
from perfmodel.spec.model import Model


def operators(model: Model, choices: Choices) -> list[Operator]:
    """The second norm is the one between the layer and the shared head."""
    norms = [norm(model, choices, model.hidden / choices.sp, choices.stream) for _ in range(2)]
    joined = Matrix("", 2 * model.hidden, model.hidden)
    return [*norms, *column_parallel(choices, [joined], norm_output(model, choices))]
