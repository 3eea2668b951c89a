"""One rank's part of a job: its parameters, and its share of the sharded states."""

from msgspec import Struct

from perfmodel.physics.choices import Choices
from perfmodel.physics.memory import states
from perfmodel.physics.memory.pipeline import Stage
from perfmodel.physics.memory.states import Sizes
from perfmodel.physics.parameters import Parts, parts_of
from perfmodel.physics.sharding import among_experts, replicas_of, shards_of, zero_stage
from perfmodel.physics.stacks import Stacks, stacks_of
from perfmodel.physics.weights import NO_WEIGHTS, Weights
from perfmodel.spec.job import Job


class Rank(Struct, frozen=True, kw_only=True, gc=False):
    job: Job
    choices: Choices
    stacks: Stacks
    parts: Parts
    stage: Stage
    sizes: Sizes
    whole: Weights
    layer: Weights  # its largest
    experts: Weights  # the part of that in routed experts
    outer: Weights  # the embeddings and the head, if it has them
    zero: int
    share: float  # of a sharded state

    @property
    def accumulates(self) -> bool:
        return self.job.training.grad_accum > 1

    @property
    def replicated(self) -> bool:
        return replicas_of(self.job) > 1

    def share_from(self, zero: int) -> float:
        """Its part of a state that this ZeRO stage is the first to shard."""
        return self.share if self.zero >= zero else 1.0

    def gathered(self, weights: Weights) -> float:
        return weights.gathered(self.choices)

    def fresh(self, weights: Weights) -> float:
        return weights.gradients(self.choices)

    def in_tensors_up_to(self, count: float) -> Weights:
        """The weights of the operators whose tensors are no larger."""
        stacks, stage, found = self.stacks, self.stage, NO_WEIGHTS
        lists = [stacks.entry, stacks.exit, *(layer.operators for layer in stacks.kinds)]
        for operators, times in zip(lists, (stage.first, stage.last, *stage.counts), strict=True):
            for operator in operators:
                if operator.weights.total <= count:
                    found = found.plus(operator.weights, times)
        return found

    def temporaries(self, stepped: float, largest: float) -> float:
        sizes = self.sizes
        size = sizes.master or (sizes.trained if self.whole.trained else sizes.adapter)
        return states.optimizer_temporaries(self.job, self.choices, stepped, largest, size)


def rank_of(job: Job, choices: Choices, stage: Stage) -> Rank:
    parts = parts_of(job.model, choices)
    outer = parts.entry if stage.first else NO_WEIGHTS
    if stage.last:
        outer = outer.plus(parts.exit)
    whole, layer, experts, routed = outer, NO_WEIGHTS, NO_WEIGHTS, 0.0
    for count, weights, its_experts in zip(stage.counts, parts.layers, parts.experts, strict=True):
        if count:
            whole = whole.plus(weights, count)
            routed += count * its_experts.total
            if weights.total > layer.total:
                layer, experts = weights, its_experts
    # Experts have fewer replicas to share their states.
    shards, routed = shards_of(job), routed / max(whole.total, 1)
    return Rank(
        job=job,
        choices=choices,
        stacks=stacks_of(job.model, choices),
        parts=parts,
        stage=stage,
        sizes=states.sizes_of(job, choices),
        whole=whole,
        layer=layer,
        experts=experts,
        outer=outer,
        zero=zero_stage(job),
        share=(1 - routed) / shards + routed / among_experts(shards, choices),
    )
