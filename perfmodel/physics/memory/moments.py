"""The moments of a step at which one rank can be fullest, as formulas in the batch's size."""

from typing import cast

from msgspec import Struct

from perfmodel.physics.choices import is_fsdp
from perfmodel.physics.memory import states
from perfmodel.physics.memory.engines import ENGINES, MIB, Holdings
from perfmodel.physics.memory.pipeline import hidden_states_at_edges
from perfmodel.physics.memory.places import Finished, StageLayers, stage_layers_of
from perfmodel.physics.memory.rank import Rank
from perfmodel.physics.memory.size import NOTHING, Size
from perfmodel.physics.operators.loss import Loss
from perfmodel.physics.operators.operator import Operator
from perfmodel.physics.optimizers import OPTIMIZERS
from perfmodel.physics.recompute import recompute_of
from perfmodel.physics.sharding import share_on_host, updates_on_host, weights_on_host
from perfmodel.spec.gpus import gpu_of

GRADIENTS = "gradients"
GATHERED = "gathered weights"
BUFFERS = "communication buffers"
CASTS = "cast weights"
EVALUATION, LOG_PROBABILITIES = "evaluation", "log-probabilities"

_BLAS_THREADS = 2  # PyTorch allocates a workspace for the forward pass's, and the backward's
_NO_LOSS = Loss()


class Formula(Struct, frozen=True, gc=False):
    phase: str
    state: dict[str, float]
    activations: Size = NOTHING  # the fixed part is in `state`
    logits: float = 0.0  # for each token
    working: tuple[Size, ...] = ()  # the largest counts


class RankFormulas(Struct, frozen=True, kw_only=True, gc=False):
    moments: list[Formula]
    host: Size
    resting: dict[str, float]  # the state between two steps
    evaluating: tuple[Size, ...]  # working space, of a pass without gradients
    short_lived: float  # state that is allocated and freed in every step, but for `side_streams`
    side_streams: float  # state in blocks that nothing else can use
    exchanged: float  # bytes of one token that tensor parallelism gathers
    spare_logits: float  # bytes of one token
    recorded: float  # of `side_streams`, freed late


class Step(Struct, frozen=True, kw_only=True, gc=False):
    """What all moments of one rank share."""

    rank: Rank
    held: Holdings
    resident: dict[str, float]
    layers: StageLayers
    kept_gathered: float  # the layers' weights, where they stay gathered between the passes
    waiting: Size  # saved by the embeddings, and by other micro-batches in the pipeline
    on_gpu: float  # 0 when saved tensors are offloaded
    head: Operator  # both are empty, but on the last stage
    loss: Loss

    def state(
        self, gradients: float, gathered: float = 0.0, casts: float = 0.0, buffers: float = 0.0
    ) -> dict[str, float]:
        state = self.resident.copy()
        if gradients:
            state[GRADIENTS] = gradients
        if gathered:
            state[GATHERED] = gathered
        if casts > 0:
            state[CASTS] = casts
        if buffers:
            state[BUFFERS] = state.get(BUFFERS, 0.0) + buffers
        return state


def rank_formulas(rank: Rank) -> RankFormulas:
    job, choices, stage = rank.job, rank.choices, rank.stage
    held = ENGINES[job.parallel.engine](rank)
    piles = held.gradient_growth >= 1 or is_fsdp(job)
    layers = stage_layers_of(job.model, choices, stage.order, stage.first, recompute_of(job), piles)
    held.buffers += layers.buffers
    resident, host = resident_states(rank, held)
    kept = layers.kept
    on_gpu = float(not choices.offloads_activations)
    head, loss = rank.stacks.exit[-2:] if stage.last else (_NO_LOSS, _NO_LOSS)
    entry = sum([op.saved for op in rank.stacks.entry]) * stage.first * stage.in_flight
    other_losses = (stage.losses_in_flight - 1) * loss.saved
    # The end stages are sent the batch, whose mask a checkpoint keeps until the backward pass.
    masks = rank.stacks.entry[0].mask * (stage.first or stage.last) * stage.in_flight
    edges = hidden_states_at_edges(job, stage) * choices.stream * job.model.hidden / choices.sp
    step = Step(
        rank=rank,
        held=held,
        resident=resident,
        layers=layers,
        kept_gathered=layers.finished.weights * held.keeps_gathered,
        waiting=Size(token=entry + other_losses + edges, pair=masks).plus(
            kept, (stage.in_flight - 1) * on_gpu
        ),
        on_gpu=on_gpu,
        head=head,
        loss=cast(Loss, loss),
    )

    moments = [*forward_moments(step), *loss_moments(step), *backward_moments(step)]
    at_step = step.state(held.gradients_at_step)
    if held.temporaries_at_step:
        at_step["optimizer temporaries"] = held.temporaries_at_step
    moments.append(Formula("optimizer", at_step))
    fullest = max([sum(moment.state.values()) for moment in moments])
    if job.training.eval_batch:
        moments += evaluation_moments(step, EVALUATION)
    if job.generation and choices.forward_passes > 1:
        moments += evaluation_moments(step, LOG_PROBABILITIES)
    offloaded = NOTHING.plus(kept, stage.in_flight * (1 - on_gpu))
    passing = fullest - sum(resident.values()) - held.gradients_at_rest
    return RankFormulas(
        moments=moments,
        resting=step.state(held.gradients_at_rest),
        evaluating=layers.evaluating,
        host=Size(host, offloaded.token, offloaded.pair, offloaded.square),
        short_lived=max(passing - held.on_side_streams, 0.0),
        side_streams=held.on_side_streams,
        exchanged=choices.compute * job.model.hidden * (choices.tp > 1),
        spare_logits=step.loss.spare,
        recorded=held.recorded,
    )


def resident_states(rank: Rank, held: Holdings) -> tuple[dict[str, float], float]:
    """What is on the GPU at every moment, and what offloading moves to the host."""
    job, choices, whole, sizes = rank.job, rank.choices, rank.whole, rank.sizes
    weights = states.weight_bytes(whole, sizes) * held.weight_share
    optimizer = states.optimizer_bytes(job, choices, whole, rank.outer, sizes)
    if rank.stage.first and choices.habits.transformers_models:
        optimizer += states.wide_table_bytes(job, rank.parts.entry)
    terms = {
        "weights": weights,
        "master weights": whole.learned * sizes.master * rank.share_from(1),
        "optimizer state": optimizer * rank.share_from(1),
        "reference model": weights * (choices.reference_pass and not choices.lora_rank),
    }
    moved: dict[str, float] = {}  # the share of each term
    if updates_on_host(job):
        moved |= dict.fromkeys(("master weights", "optimizer state"), share_on_host(job))
    elif OPTIMIZERS[job.training.optimizer].paged:
        moved["optimizer state"] = 1.0
    if weights_on_host(job) and held.gathered_in_layer:
        moved |= {"weights": 1.0, "reference model": 1.0}
    elif job.generation and "reference" in job.generation.offload:
        moved["reference model"] = 1.0
    host = held.host + sum([terms[name] * share for name, share in moved.items()])
    for name, share in moved.items():
        terms[name] *= 1 - share
    terms["weights"] += held.persistent
    blas = _BLAS_THREADS * gpu_of(job.hardware).blas_workspace_mib * MIB
    terms["workspaces"] = blas + held.workspace
    terms[BUFFERS] = held.buffers
    return {name: size for name, size in terms.items() if size}, host


def forward_moments(step: Step) -> list[Formula]:
    """A layer's first pass matters where it has no other, and in the last layer while autocast's
    cache outweighs what is saved."""
    layers, held, moments = step.layers, step.held, []
    gathered = step.kept_gathered + held.gathered_in_layer
    for index, place in enumerate(layers.places):
        caches = index == 0 and layers.cached_casts > layers.kept.fixed
        if caches or not place.cost.training:
            casts = layers.cached_casts - place.cost.saved.fixed if caches else place.before.fixed
            saved = step.waiting.plus(place.before, step.on_gpu)
            state = step.state(held.gradients_before, gathered, casts)
            moments.append(Formula("forward", state, saved, 0.0, place.cost.forward))
    return moments


def loss_moments(step: Step) -> list[Formula]:
    """The loss going forward, the loss coming back, and the head's own backward."""
    rank, held, head, loss = step.rank, step.held, step.head, step.loss
    if not rank.stage.last:
        return []
    choices, ending = rank.choices, rank.stacks.exit[:-1]
    final = Size(token=sum([op.saved for op in ending]))
    saved = step.waiting.plus(step.layers.kept, step.on_gpu).plus(final)
    gathered = step.kept_gathered + held.gathered_at_loss
    own_casts = sum([op.casts for op in ending]) + head.scratch
    casts = step.layers.kept.fixed + own_casts
    # A chunked loss sums the head's gradient over its chunks, beside each chunk's own.
    summed = held.gradients_before + head.gradients * (choices.loss == "chunked")
    moments = [
        Formula("loss", step.state(summed, gathered, casts), saved, loss.saved + loss.backward),
        Formula(
            "backward", step.state(summed + head.gradients, gathered, casts), saved, loss.at_head
        ),
    ]
    cached = step.layers.cached_casts + own_casts
    if loss.forward > loss.backward or cached > casts:
        early = summed if choices.chunk_style == "discarded" else held.gradients_before
        state = step.state(early, gathered, cached)
        moments.insert(0, Formula("loss", state, saved, loss.saved + loss.forward))
    return moments


def backward_moments(step: Step) -> list[Formula]:
    """At each place, the later layers have made their gradients and the earlier ones still keep
    what they saved."""
    rank, held = step.rank, step.held
    choices = rank.choices
    tied = choices.shares_head and not (choices.classifies or choices.saved_modules)
    stays = 1 if tied or held.keeps_end_gradients else held.gradient_growth
    at_start = held.gradients_before + step.head.gradients * stays
    waiting = step.waiting.plus(Size(token=step.loss.outliving))

    def after(finished: Finished) -> tuple[float, Size]:
        live = waiting.plus(finished.inputs, held.kept_inputs) if held.kept_inputs else waiting
        return at_start + finished.gradients * held.gradient_growth, live

    moments = []
    for _, weights, before, rerun_input, working, finished in step.layers.places:
        if not working:
            continue
        gradients, live = after(finished)
        gathered = (
            max(step.kept_gathered - finished.weights - weights, 0.0) + held.gathered_in_layer
        )
        state = step.state(gradients, gathered, before.fixed, held.buffers_in_backward)
        live = live.plus(before.plus(rerun_input), step.on_gpu)
        moments.append(Formula("backward", state, live, 0.0, working))

    gradients, live = after(step.layers.finished)
    if rank.stage.first:  # a tied table's gradient is then added to the head's, out of place
        gradients += rank.stacks.entry[0].gradients * (1 + tied)
    state = step.state(gradients, held.gathered_at_end, 0.0, held.buffers_at_end)
    return [*moments, Formula("backward", state, live)]


def evaluation_moments(step: Step, phase: str) -> list[Formula]:
    """Nothing is saved."""
    held = step.held
    gathered = max(held.gathered_at_loss, held.gathered_in_layer)
    state = step.state(held.gradients_at_rest, gathered, step.layers.cached_casts)
    logits = step.loss.evaluating
    if phase == LOG_PROBABILITIES and step.rank.choices.loss == "chunked":
        logits = step.loss.saved + step.loss.forward
    return [
        Formula(phase, state, working=step.layers.evaluating),
        Formula(phase, state, logits=logits),
    ]
