"""The steps from allocated to reserved and device memory, and the fit of their constants."""

import itertools

import pytest

from perfmodel.physics.memory import estimate_memory, peak_bytes
from perfmodel.physics.memory.allocator import DEFAULT_CONSTANTS, slack_of
from perfmodel.physics.parameters import count_parameters
from perfmodel.spec.resolve import resolve
from perfmodel.spec.run import GIB, Measured, Run
from perfmodel.training.fit_allocator import fit_allocator

BASE = {
    "model": "llama-3.2-1b",
    "hardware.gpu": "A100-80GB",
    "training.seq_len": 4096,
    "training.method": "lora",
    "training.recompute": "full",
}


LOGITS = 4096 * 128256
ONLY = dict.fromkeys(DEFAULT_CONSTANTS, 0.0)
FSDP = {"hardware.gpus": 8, "parallel.engine": "fsdp2", "training.method": "full"}


def slack(change, constants=DEFAULT_CONSTANTS):
    job = resolve(BASE | change)
    return slack_of(job, estimate_memory(job), constants)


def runs_with(constants, change):
    """Made from the formulas, to see whether the fit finds the constants again."""
    runs = []
    for source, batch, length in itertools.product("abc", (1, 2, 3), (512, 1024, 2048, 4096)):
        job = resolve(BASE | change | {"training.micro_batch": batch, "training.seq_len": length})
        estimate = estimate_memory(job)
        reserved = peak_bytes(estimate) + slack_of(job, estimate, constants).cached
        measured = Measured(outcome="ok", reserved_gib=reserved / GIB)
        runs.append(Run(id=str(len(runs)), job=job, measured=measured, source=source))
    return runs


def test_batches_of_varying_length_grow_the_cache_unless_it_is_emptied():
    varying = {"training.mean_seq_len": 1000}
    assert slack(varying).cached > 2 * slack({}).cached
    assert slack(varying | {"training.empties_cache": True}) == slack({})


def test_expandable_segments_waste_less():
    expandable, plain = slack({"training.expandable_segments": True}), slack({})
    assert 2 * LOGITS < expandable.cached < plain.cached  # the 16-bit logits leave a hole
    assert expandable.stranded < plain.stranded / 2


def test_a_loss_that_widens_no_logits_leaves_no_hole():
    holes = ONLY | {"spare_logits": 1.0}
    assert slack({}, holes).cached == 2 * LOGITS
    assert slack({"training.compile": True}, holes).cached == 0


def test_fsdp2s_gradients_leave_their_pool_idle_unless_they_accumulate_in_it():
    pools = ONLY | {"side_streams": 1.0}
    accumulating = {"training.grad_accum": 2, "parallel.unsharded_accumulation": False}
    idle = slack(FSDP, pools).cached - slack(FSDP | accumulating, pools).cached
    assert idle == pytest.approx(4 * count_parameters(resolve(BASE).model) / 8)
    assert slack(FSDP | {"training.expandable_segments": True}, pools) == slack(FSDP, pools)


def test_expert_parallelism_needs_room_for_uneven_routing():
    uneven = ONLY | {"uneven": 1.0, "stranded_uneven": 1.0}
    experts = {"hardware.gpus": 8, "model": "mixtral-8x7b", "framework": "megatron"}
    spread = experts | {"parallel.ep": 8}
    assert slack(experts, uneven).cached == 0
    assert slack(spread, uneven).stranded > 4096 * 2 * 14336 * 2
    assert slack(spread | {"training.expandable_segments": True}, uneven) == slack(spread, uneven)


def test_a_pipelines_ends_share_a_tied_table_through_a_communicator_of_their_own():
    pipeline = {"hardware.gpus": 2, "parallel.pp": 2, "framework": "megatron"}
    tied, untied = (slack(pipeline | {"model.tied_embeddings": each}) for each in (True, False))
    assert tied.context - untied.context == DEFAULT_CONSTANTS["communicator"]


def test_collectives_cost_device_memory_by_their_link_and_their_peers():
    many = {"hardware.gpus": 8, "model": "mixtral-8x7b", "framework": "megatron"}
    changes = ({}, many | {"hardware.gpu": "RTX 4090"}, many, many | {"parallel.ep": 8})
    contexts = [slack(change).context for change in changes]
    assert all(less < more for less, more in itertools.pairwise(contexts))


def test_the_fit_follows_runs_that_cache_more():
    truth = DEFAULT_CONSTANTS | {"spare_logits": 2.0}
    fitted = fit_allocator(runs_with(truth, {}))
    assert slack({}, fitted).cached == pytest.approx(slack({}, truth).cached, rel=0.05)


@pytest.mark.parametrize("change", [{"hardware.gpu": "cpu"}, {"framework": "oneflow"}], ids=str)
def test_runs_without_the_caching_allocator_move_no_constant(change):
    doubled = Measured(outcome="ok", device_gib=20.0)
    runs = [Run(id="a", job=resolve(BASE | change), measured=doubled)]
    assert fit_allocator(runs) == DEFAULT_CONSTANTS
