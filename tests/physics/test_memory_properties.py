"""What holds of the memory prior for every job, the allocator's slack included."""

import math

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from perfmodel.physics.memory import estimate_memory, peak_bytes
from perfmodel.physics.memory.allocator import DEFAULT_CONSTANTS, slack_of
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.resolve import resolve
from tests.jobs import CHOICES, images_for, is_lengthened_by_recomputing, is_rearranged_by_depth

ROUNDING = 1 + 1e-9
RARER = {
    "model": [*CHOICES["model"], "gemma-2-2b", "deepseek-v3", "pythia-410m", "flan-t5-base"],
    "training.loss": ["standard", "fused", "chunked"],
    "training.compile": [False, False, True],
    "training.eval_batch": [None, None, 4],
    "training.mean_seq_len": [None, None, 100],
    "training.grouped_experts": [None, False],
    "training.recompute_fraction": [None, None, 0.5],
    "training.optimizer_in_backward": [False, False, True],
    "training.offload": [*CHOICES["training.offload"], ["optimizer", "params"]],
    "parallel.engine": [None, None, "fsdp1", "fsdp2", "deepspeed"],
    "training.mixer_kernels": [None, True],
    "training.dense_mask": [False, False, True],
    "parallel.schedule": [None, None, "gpipe", "dualpipe"],
    "parallel.sp": [False, True],
    "parallel.chunks": [1, 2],
}
EXAMPLES = settings(max_examples=300, derandomize=True, deadline=None)


@st.composite
def jobs(draw):
    fields = {name: draw(st.sampled_from(each)) for name, each in (CHOICES | RARER).items()}
    fields["hardware.gpus"] *= fields["parallel.tp"] * fields["parallel.pp"]
    return changed(fields, images_for(fields["model"]))


def changed(fields, change):
    try:
        return fields | change, resolve(fields | change)
    except InvalidJob:
        assume(False)


def sizes(job):
    """Allocated, reserved, and the least with which the job survives."""
    estimate = estimate_memory(job)
    allocated, slack = peak_bytes(estimate), slack_of(job, estimate, DEFAULT_CONSTANTS)
    return allocated, allocated + slack.cached, allocated + slack.stranded + slack.context


def at_most(smaller, larger):
    return all(a <= b * ROUNDING for a, b in zip(sizes(smaller), sizes(larger), strict=True))


@EXAMPLES
@given(jobs())
def test_every_term_is_a_size(drawn):
    estimate = estimate_memory(drawn[1])
    for moment in estimate.moments:
        assert all(0 <= size < math.inf for size in (moment.state | moment.batch).values())
    assert estimate.host_bytes >= 0


@EXAMPLES
@given(jobs())
def test_more_batch_length_or_depth_never_needs_less(drawn):
    fields, job = drawn
    deeper = {"model.layers": job.model.layers + 1}
    if isinstance(fields["model"], dict):
        deeper = {"model": fields["model"] | {"layers": job.model.layers + 1}}
    for change in (
        {"training.micro_batch": job.training.micro_batch + 1},
        {"training.seq_len": 2 * fields["training.seq_len"]},
        {} if is_rearranged_by_depth(job) else deeper,
    ):
        assert at_most(job, changed(fields, change)[1]), change


@EXAMPLES
@given(jobs(), st.sampled_from(["selective", "full"]))
def test_recomputation_never_needs_more(drawn, recompute):
    assume(not is_lengthened_by_recomputing(drawn[1]))
    _, plain = changed(drawn[0], {"training.recompute": "none"})
    assert at_most(changed(drawn[0], {"training.recompute": recompute})[1], plain)
