"""The campaign's kinds of job, in the miniatures that its rehearsal runs."""

import functools
import importlib
import json
import math
from pathlib import Path

import pytest
from perfmodel_collectors.order import Refused, read_order

from perfmodel.launch.orders import order_of
from perfmodel.launch.support import stand_in, worker_refusal
from perfmodel.physics.parameters import count_parameters, job_weights
from perfmodel.spec.revision import revise
from tests.collectors.jobs import LLAMA, tiny
from tests.collectors.test_backends import DEEP, built

ROOT = Path(__file__).parents[2]
IMAGE = {"image_tokens": 256}


@pytest.fixture
def make(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "data/campaign")
    return importlib.import_module("make")


@pytest.fixture
def small(make):
    parts, rehearsal = map(importlib.import_module, ("parts", "rehearsal"))
    return lambda model, **changes: rehearsal.miniature(parts.job_of("H100", model, **changes))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        *[
            (model, {"grouped_experts": grouped})
            for model in ("qwen3-30b-a3b", "mixtral-8x7b", "qwen1.5-moe-a2.7b")
            for grouped in (True, False)
        ],
        *[
            (model, {**IMAGE, "train_vision": trained})
            for model in ("qwen3-vl-2b", "qwen2.5-vl-3b", "gemma-3-4b", "qwen3.5-4b")
            for trained in (True, False)
        ],
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_model_holds_and_trains_what_its_job_says(small, model, changes, method):
    job = small(model, method=method, **changes)
    parameters, weights = list(built(job).parameters()), job_weights(job)
    trained = sum(each.numel() for each in parameters if each.requires_grad)
    assert trained == pytest.approx(weights.learned, rel=3e-3)
    assert sum(each.numel() for each in parameters) == pytest.approx(weights.total, rel=3e-3)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("qwen3-30b-a3b", {"grouped_experts": True, "method": "lora"}),
        ("qwen3-30b-a3b", {"grouped_experts": False}),
        ("qwen3.5-4b", IMAGE),
        ("falcon-h1-0.5b", {}),
    ],
    ids=str,
)
def test_experts_towers_and_hybrids_learn(measured, small, model, changes):
    losses = measured(small(model, precision="fp32", **changes)).metadata["losses"]
    assert losses[-1] < losses[0] == pytest.approx(math.log(512), rel=0.1)


def test_dpo_starts_at_its_reference_and_counts_both_sequences(measured):
    run = measured(tiny("transformers", objective="dpo"))
    assert run.metadata["losses"][-1] < run.metadata["losses"][0] == pytest.approx(math.log(2))
    assert run.measured.tokens_per_s == pytest.approx(2 * 16 * run.measured.samples_per_s)


def test_muon_keeps_one_moment_of_each_matrix(measured):
    job = tiny("transformers", {**DEEP, "layers": 4}, seq_len=2, micro_batch=1, optimizer="muon")
    assert 12 <= measured(job).measured.allocated_gib * 2**30 / count_parameters(job.model) < 14


def test_an_evaluation_counts_for_memory_and_leaves_training_alone(measured):
    plain = tiny("transformers", {**LLAMA, "layers": 1, "vocab": 1000})
    before, after = measured(plain), measured(revise(plain, {"training.eval_batch": 64}))
    assert after.measured.allocated_gib * 2**30 > 2 * 4 * 64 * 16 * 1000  # logits and softmax
    assert after.metadata["losses"] == before.metadata["losses"]


def test_layers_are_compiled_without_the_loss_and_share_one_graph(monkeypatch):
    import torch
    from perfmodel_collectors import batch, groups, hf_model, layout
    from perfmodel_collectors.place import Place

    graphs, cpu = [], torch.device("cpu")
    tracing = functools.partial(torch.compile, backend=lambda g, _: graphs.append(g.code) or g)
    monkeypatch.setattr(torch, "compile", tracing)
    job = tiny("transformers", compile=True, compile_loss=False)
    job = read_order(order_of(job)).job
    alone = groups.join_groups(job, Place(rank=0, local_rank=0, store=None), cpu)
    model = layout.apply_layout(hf_model.build(job), job, alone, cpu)
    model.accumulate(batch.make_batch(job, 1, 0, cpu), lambda loss: loss)
    torch.compiler.reset()
    assert len(graphs) == 1
    assert "scaled_dot_product_attention" in graphs[0]
    assert "cross_entropy" not in graphs[0]


def test_a_kernel_that_did_not_run_refuses_the_job():
    import torch
    from perfmodel_collectors.kernels import require_kernels

    job = tiny(
        "transformers", {**LLAMA, "architecture": "llama"}, {"gpu": "H100"}, fused_kernels=True
    )
    model = torch.nn.Linear(1, 1)
    require_kernels(model, read_order(order_of(job)).job)
    with pytest.raises(Refused, match="fused_kernels asks for a LigerRMSNorm kernel"):
        model(torch.ones(1))


def test_without_its_package_a_job_is_collected_through_a_stand_in(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    job = tiny("transformers", method="qlora")
    assert "bitsandbytes is not installed" in worker_refusal(job)
    assert stand_in(job).training.method == "lora"


def test_a_measured_job_is_left_out_and_scored_for_its_own_card(
    make, monkeypatch, tmp_path, capsys
):
    order = json.loads((ROOT / "data/campaign/orders.jsonl").read_text().splitlines()[4])
    order["job"]["hardware"]["gpu"] = "NVIDIA H200"
    seconds = order["metadata"]["predicted"][1]["step_time_s"] * 2
    run = {
        "id": "a",
        "job": order["job"],
        "measured": {"step_time_s": seconds},
        **order["metadata"],
    }
    (tmp_path / "measured").mkdir()
    (tmp_path / "measured/new.jsonl").write_text(json.dumps(run))
    monkeypatch.setattr(make, "HERE", tmp_path / "campaign")
    monkeypatch.setattr(make, "PARTS", make.PARTS[1:2])
    assert [job for _, job in make.unmeasured("H100")] == make.PARTS[0]("H100")[1:]
    make.score(tmp_path / "measured/new.jsonl")
    assert "step_time_s: median error 50.0%, worst -50.0%" in capsys.readouterr().out
