"""A mixture of experts: the shared ones, the router, and each token's copies on their way through
the routed ones. Routing is taken to be even."""

from msgspec.structs import replace

from perfmodel.physics.blocks.mlp import feed_forward
from perfmodel.physics.choices import FP32, INDEX, Choices, frozen_choices
from perfmodel.physics.operators.adapter import adapter_weights
from perfmodel.physics.operators.dispatch import dispatch
from perfmodel.physics.operators.elementwise import norm_output
from perfmodel.physics.operators.kernels import ADD_PASSES, Kernel
from perfmodel.physics.operators.linear import Matrix, linear, output_size
from perfmodel.physics.operators.operator import Operator, Tensor, as_module
from perfmodel.physics.weights import NO_WEIGHTS, tensor
from perfmodel.spec.model import Model

BUSIEST_EXPERT = 2  # times the mean load
ROUTE = Kernel(10, 14, 0)  # gather each token for its experts, weigh it and add it back
FUSED_ROUTE = Kernel(5, 6, 0)
_ROUTER_CALLS = 27
_EXPERT_CALLS = 14  # transformers' modeling_mixtral.py: find the tokens, wait, index, add back


def operators(model: Model, choices: Choices) -> list[Operator]:
    shared = _shared(model, choices)
    given = Tensor(norm_output(model, choices).size, any(op.saves_input for op in shared))
    narrow = replace(model, hidden=model.expert_hidden or model.hidden)
    slots = model.experts_per_token * choices.etp / choices.tp  # rows for each token
    held = model.experts / choices.ep
    at_once = slots if choices.experts == "grouped" else slots * min(BUSIEST_EXPERT / held, 1.0)
    routed = [
        dispatch(narrow, choices),
        *(op.scale(slots, at_once) for op in _routed(narrow, choices)),
        _combine(narrow, choices, slots, at_once),
    ]
    if model.expert_hidden:
        down = linear(choices, Matrix("", model.hidden, narrow.hidden), given)
        up = linear(choices, Matrix("", narrow.hidden, model.hidden), Tensor(choices.compute))
        routed = [down.scale(1 / choices.sp), *routed, up.scale(1 / choices.sp)]
    found = [*shared, _router(model, choices, given, slots), *routed]
    return as_module(found, "experts", choices.compute * model.hidden / choices.sp)


def _shared(model: Model, choices: Choices) -> list[Operator]:
    if not model.shared_expert_ffn:
        return []
    given = norm_output(model, choices)
    found = feed_forward(model, choices, model.shared_expert_ffn, given, "shared")
    if choices.gates_shared_expert:  # the gate's product saves the expert's output
        gate = tensor(model.hidden, choices.frozen)
        found.append(Operator(weights=gate, saved=choices.compute * model.hidden / choices.sp))
    return as_module(found, "shared-experts", choices.compute * model.hidden / choices.sp)


def _router(model: Model, choices: Choices, given: Tensor, slots: float) -> Operator:
    plain = replace(choices, narrow=0.0, caches_narrow=False, quantization=None)
    if choices.adapts_all and not choices.names_reach_experts:  # it is a bare parameter too
        plain = frozen_choices(plain)
    router = linear(plain, Matrix("router", model.hidden, model.experts), given)
    if choices.fp32_router and not choices.frozen:  # it multiplies a copy of its input
        router.saved, router.saves_input = FP32 * model.hidden, False
    router.saved += FP32 * model.experts
    router.scale(1 / choices.sp).call(_ROUTER_CALLS)
    router.saved += 3 * INDEX * slots
    return router


def _routed(model: Model, choices: Choices) -> list[Operator]:
    """For each row. Stacked experts have the gate and the up matrix in one tensor."""
    stacked = choices.experts != "modules"
    inside = replace(choices, tp=choices.etp, sp=1, quantization=choices.expert_quantization)
    given = norm_output(model, choices)
    if stacked:
        inside = replace(inside, merged=choices.merges_adapters)
        given = Tensor(choices.compute)
    if not choices.names_reach_experts:
        inside = replace(inside, lora_roles=choices.lora_roles - {"gate", "up", "down"})
    one = replace(model, fused_gate_up=stacked)
    found = feed_forward(one, inside, model.expert_ffn, given, "experts")
    if inside.merged and inside.lora_roles >= {"gate", "up"} and model.gated_mlp:
        # In place of their two adapters, peft makes one of twice the rank.
        second = adapter_weights(inside, model.hidden, 2 * model.expert_ffn / choices.etp)
        found[0].weights = found[0].weights.plus(replace(second, tensors=0, learned_tensors=0))
        found[0].gradients += second.gradients(choices)
    if stacked and model.mlp_bias:  # each row is given its expert's bias, as a tensor of its own
        found[-2].forward += found[0].product + choices.compute * model.hidden
    # Megatron's moe_act discards the activation's output, which the last matrix would save.
    found[-2].modules += ("activation",)
    found[-1].freed += (("activation", found[-1].saved),)
    return [_for_each_expert(operator, model, choices) for operator in found]


def _for_each_expert(operator: Operator, model: Model, choices: Choices) -> Operator:
    """One expert's operator, as that of all the experts on the rank."""
    held = model.experts / choices.ep
    looped = choices.experts == "modules" or (choices.experts == "slices" and operator.product)
    launches = held if looped else 1
    weights, stacked = operator.weights, held if choices.experts != "modules" else 1
    operator.weights = replace(
        NO_WEIGHTS.plus(weights, held),
        idle=weights.total * held * (1 - model.experts_per_token / model.experts),
        tensors=weights.tensors * held / stacked,
        learned_tensors=weights.learned_tensors * held / stacked,
        largest=weights.largest * stacked,
    )
    operator.routed, operator.leads, operator.saves_input = True, False, False
    operator.casts *= held
    operator.gradients *= held
    operator.scratch *= stacked
    for work in (operator.forward_work, operator.backward_work):
        work.fixed_operands *= held
        work.fixed_streamed *= held
        work.dequantised *= held
        work.fixed_depth *= launches
        work.depth *= launches / held
        work.calls *= launches
    if operator.product and choices.loops_grouped_product:
        operator.call(held)
    if choices.experts == "slices":
        # A slice's gradient is written into zeros of the whole's size, and added to the others'.
        moved = (1 + ADD_PASSES) * held * choices.compute
        operator.backward_work.fixed_streamed += moved * operator.weights.trained
    return operator


def _combine(model: Model, choices: Choices, slots: float, at_once: float) -> Operator:
    """The outputs are saved before and after they are put back in order, unless a fused activation
    has applied the routing weights, as Megatron's does."""
    outputs = output_size(choices, norm_output(model, choices).size) * model.hidden
    if choices.experts == "grouped" and choices.habits.transformers_models:
        # Going back, the weighted sum makes a product for each of its factors, in their type.
        weighted = FP32 * model.hidden if choices.fp32_routing else outputs
        summed = outputs if choices.autocast else 0.0  # autocast's sum is in fp32, and is cast back
        combine = Operator(saved=2 * outputs, forward=weighted, backward=2 * weighted + summed)
    elif choices.weighs_in_activation:
        combine = Operator(forward=2 * outputs, backward=2 * outputs)
    else:
        combine = Operator(saved=2 * outputs, backward=outputs)
    row, held = choices.compute * model.hidden, model.experts / choices.ep
    # Only a framework's own kernels permute in one pass: `compile` keeps each gather and scatter.
    one_kernel = choices.fused and choices.habits.fused_kernels and choices.experts == "grouped"
    combine.stream(FUSED_ROUTE if one_kernel else ROUTE, row)
    combine.scale(slots, at_once).call(
        _EXPERT_CALLS * (held if choices.experts == "modules" else 1)
    )
    if choices.experts == "modules":  # each takes a part of the tokens, as a slice does of weights
        combine.backward_work.streamed += (1 + ADD_PASSES) * held * row
    return combine
