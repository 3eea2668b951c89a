"""DeepSeek-V2's attention: down to a narrow latent, a norm, and up to the heads."""

from perfmodel.physics.blocks.attention import attend
from perfmodel.physics.choices import Choices
from perfmodel.physics.operators.attention_core import heads_of
from perfmodel.physics.operators.elementwise import norm, norm_output
from perfmodel.physics.operators.linear import Matrix, column_parallel
from perfmodel.physics.operators.operator import Operator
from perfmodel.spec.model import Model


def operators(model: Model, choices: Choices) -> list[Operator]:
    """`k` stands for the shared down-projection, and `v` for the up-projection."""
    heads, normed = heads_of(model, choices), norm_output(model, choices)
    queries = model.heads * model.head_dim
    unrotated = max(model.head_dim - model.rope_head_dim, 0)
    keys_values = model.heads * (unrotated + (model.v_head_dim or model.head_dim))
    downs = [
        Matrix("q", model.hidden, model.q_lora_rank or queries),
        Matrix("k", model.hidden, model.kv_lora_rank + model.rope_head_dim),
    ]
    found = column_parallel(choices, downs, normed)
    for up in (
        Matrix("q", model.q_lora_rank, queries),
        Matrix("v", model.kv_lora_rank, keys_values),
    ):
        if up.inputs:
            (widening,) = column_parallel(choices, [up], normed)
            widening.saves_input, widening.modules, widening.freed = False, ("latent",), ()
            latent = norm(model, choices, up.inputs / choices.sp, choices.compute, up.inputs)
            found += [latent, widening]
    *found, core, out = attend(model, choices, heads, found)
    # The values are a view, which keeps the keys' unrotated part alive.
    core.saved += choices.compute * heads.number * unrotated
    core.freed = (("latent", core.saved - core.attended),)  # the queries, keys and values
    return [*found, core, out]
