"""The time prior, with the constants that are believed before any run is seen."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from msgspec.structs import replace

from perfmodel.physics.parameters import count_parameters
from perfmodel.physics.speed import (
    DEFAULT_CONSTANTS,
    PRIORS,
    TIME_TERMS,
    WORK,
    model_flops,
    peak_flops,
    step_terms,
    work_of,
)
from perfmodel.spec.gpus import all_gpus
from perfmodel.spec.resolve import resolve
from tests.jobs import jobs

seeded = settings(max_examples=100, suppress_health_check=list(HealthCheck))

SECTIONS = {
    "hardware": "gpu gpus nodes interconnect network_gbps tflops bandwidth_gbs link_gbs",
    "parallel": "tp pp cp ep sp zero engine chunks schedule overlap tp_overlap shard_group "
    "cp_mode reduce_dtype unsharded_accumulation bucket_mb last_stage_layers",
}
HOMES = {name: section for section, names in SECTIONS.items() for name in names.split()}
MEGATRON = {"framework": "megatron", "gpus": 32, "grad_accum": 8}
TWO_NODES = {"gpus": 16, "zero": 3}


def job_with(model="llama-3.1-8b", framework="transformers", **fields):
    fields = {"gpu": "A100-80GB", "seq_len": 2048, "micro_batch": 2} | fields
    dotted = {f"{HOMES.get(name, 'training')}.{name}": value for name, value in fields.items()}
    return resolve({"model": model, "framework": framework, **dotted})


def terms_of(job, constants=DEFAULT_CONSTANTS):
    return dict(zip(TIME_TERMS, step_terms(np.array([work_of(job)]), constants)[0], strict=True))


def step(job, constants=DEFAULT_CONSTANTS):
    return sum(terms_of(job, constants).values())


def seconds(**fields):
    return step(job_with(**fields))


def term(name, **fields):
    return terms_of(job_with(**fields))[name]


def mfu(job, constants=DEFAULT_CONSTANTS):
    return model_flops(job) / peak_flops(job) / step(job, constants)


def training_changed(job, **fields):
    return replace(job, training=replace(job.training, **fields))


@seeded
@given(jobs())
def test_every_term_is_a_finite_time(job):
    assert len(work_of(job)) == len(WORK)
    assert all(0 <= value < math.inf for value in terms_of(job).values())


@seeded
@given(jobs())
def test_no_job_beats_the_peak_even_with_every_efficiency_at_its_bound(job):
    bounded = {name: prior.most for name, prior in PRIORS.items() if math.isfinite(prior.most)}
    exposed = {"overlap_exposed": 0.0, "tp_overlap_exposed": 0.0}
    assert mfu(job, DEFAULT_CONSTANTS | bounded | exposed) < 1


@seeded
@given(jobs())
def test_more_work_never_takes_less_time(job):
    training = job.training
    for more in (
        {"micro_batch": training.micro_batch * 2},
        {"seq_len": training.seq_len * 2},
        {"grad_accum": training.grad_accum * 2},
    ):
        assert step(training_changed(job, **more)) > step(job)


@seeded
@given(jobs())
def test_recomputation_costs_time(job):
    plain = training_changed(job, recompute="none", offload=())
    kinds = [step(training_changed(plain, recompute=kind)) for kind in ("selective", "full")]
    assert step(plain) < kinds[0] < kinds[1]


def test_a_batch_gives_what_each_job_gives_alone():
    batch = [job_with(), job_with(**MEGATRON, tp=2, pp=4), job_with(gpu="cpu", model="gpt2")]
    together = step_terms(np.array([work_of(job) for job in batch]), DEFAULT_CONSTANTS)
    assert together.sum(axis=1) == pytest.approx([step(job) for job in batch])
    assert step_terms(np.zeros((0, len(WORK))), DEFAULT_CONSTANTS).shape == (0, len(TIME_TERMS))


def test_useful_flops_are_six_a_weight_and_the_causal_half_of_attention():
    job = job_with()
    multiplying = count_parameters(job.model) - 128256 * 4096
    expected = (6 * multiplying + 6 * 32 * 4096 * 2048) * 2 * 2048
    assert model_flops(job) == pytest.approx(expected, rel=1e-3)
    assert model_flops(job_with(recompute="full")) == model_flops(job)
    assert model_flops(job_with(method="lora")) == pytest.approx(expected * 2 / 3, rel=0.03)


@pytest.mark.parametrize("gpu", [gpu.name for gpu in all_gpus() if gpu.vendor != "cpu"])
def test_every_gpu_reaches_a_believable_share_of_its_peak(gpu):
    job = job_with(framework="megatron", gpu=gpu, precision="fp16", grad_accum=16)
    assert 0.25 < mfu(job) < 0.9


# Each row: a job, a change to it, and the bounds of the step's time after over before.
@pytest.mark.parametrize(
    ("base", "change", "low", "high"),
    [
        ({}, {"precision": "fp32"}, 6, 16),
        ({"precision": "fp32"}, {"tf32": True}, 0.1, 0.3),
        ({"gpu": "V100-32GB", "precision": "fp32"}, {"tf32": True}, 1, 1),
        ({"gpu": "T4", "precision": "fp16"}, {"precision": "bf16"}, 2, 8),
        (MEGATRON | {"gpu": "H100"}, {"precision": "fp8"}, 0.6, 0.85),
        (MEGATRON | {"gpu": "B200", "precision": "fp8"}, {"precision": "fp4"}, 0.7, 0.95),
        ({"gpu": "H100", "seq_len": 32768, "attention": "flash"}, {"flash_version": 3}, 0.7, 0.9),
        ({"gpu": "H100", "seq_len": 32768, "attention": "flash"}, {"attention": "sdpa"}, 0.7, 0.9),
        ({"seq_len": 8192}, {"attention": "eager"}, 1.5, 4),
        ({"seq_len": 32768, "attention": "flash"}, {"document_len": 1000}, 0.5, 0.75),
        ({"attention": "flash", "grad_accum": 16}, {"mean_seq_len": 512}, 0.25, 0.4),
        ({"grad_accum": 16}, {"recompute": "full"}, 1.22, 1.36),
        ({"recompute": "full"}, {"recompute_fraction": 0.5}, 0.85, 0.95),
        ({"grad_accum": 16}, {"compile": True}, 0.75, 0.95),
        ({}, {"fused_kernels": True}, 0.85, 0.98),
        ({"model": "gpt2", "seq_len": 32}, {"cuda_graphs": True}, 0.3, 0.9),
        ({"grad_accum": 16}, {"method": "lora", "lora_targets": "qv"}, 0.55, 0.75),
        ({"method": "lora", "lora_targets": "qv"}, {"lora_targets": "all-linear"}, 1.05, 1.4),
        ({"method": "lora"}, {"lora_dropout": 0.1}, 1.001, 1.15),
        ({"method": "lora"}, {"train_embeddings": True}, 1.02, 1.2),
        ({"method": "lora"}, {"method": "qlora", "upcast_frozen": True}, 1.05, 1.5),
        ({"method": "qlora"}, {"quantization": "int8"}, 1.02, 1.6),
        ({"grad_accum": 16}, {"objective": "dpo"}, 2.3, 2.8),
        ({"objective": "dpo", "grad_accum": 16}, {"reference_free": True}, 0.7, 0.82),
        ({"model": "qwen2.5-0.5b"}, {"objective": "classification"}, 0.5, 0.85),
        ({"model": "t5-base", "seq_len": 512, "micro_batch": 32}, {"target_len": 64}, 0.35, 0.7),
        ({}, {"optimizer_impl": "fused"}, 0.7, 0.95),
        ({}, {"optimizer": "sgd"}, 0.7, 0.95),
        ({"zero": 2}, {"offload": ["optimizer"]}, 4, 15),
        ({"gpus": 8, "zero": 3, "method": "lora"}, {"offload": ["params"]}, 1.05, 2),
        ({"recompute": "full"}, {"offload": ["activations"]}, 1.001, 1.05),
        ({"gpus": 8, "zero": 3}, {"interconnect": "pcie"}, 3, 12),
        (TWO_NODES, {"network_gbps": 25}, 8, 25),
        (TWO_NODES | {"network_gbps": 25}, {"shard_group": 8}, 0.1, 0.7),
        (TWO_NODES | {"network_gbps": 400}, {"overlap": False}, 1.2, 2),
        ({"gpus": 8, "zero": 3, "interconnect": "pcie"}, {"link_gbs": 8}, 2, 5),
        (MEGATRON | {"network_gbps": 100, "grad_accum": 1}, {"reduce_dtype": "bf16"}, 0.5, 0.7),
        (MEGATRON | {"tp": 8}, {"tp_overlap": True}, 0.8, 0.97),
        (MEGATRON | {"tp": 8, "sp": False}, {"sp": True}, 0.85, 0.999),
        (MEGATRON | {"pp": 8}, {"chunks": 4}, 0.65, 0.9),
        (MEGATRON | {"pp": 8}, {"schedule": "zero-bubble"}, 0.65, 0.9),
        (MEGATRON | {"pp": 4, "grad_accum": 64}, {"last_stage_layers": 6}, 0.85, 0.99),
        ({}, {"tflops": 624, "bandwidth_gbs": 4078}, 0.48, 0.6),
    ],
    ids=lambda value: ",".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_a_setting_changes_the_step_by_a_believable_factor(base, change, low, high):
    assert low <= seconds(**base | change) / seconds(**base) <= high


def test_a_small_step_waits_for_the_host_on_any_gpu():
    small = {"model": "qwen2.5-0.5b", "seq_len": 16, "micro_batch": 1, "grad_accum": 16}
    assert term("waiting for the host", **small, gpu="H100") > seconds(**small, gpu="H100") / 2
    assert seconds(**small, gpu="B200") == pytest.approx(seconds(**small, gpu="H100"), rel=0.05)
    assert term("waiting for the host", micro_batch=8) < seconds(micro_batch=8) / 100


def test_one_gpu_sends_nothing():
    terms = terms_of(job_with(model="mixtral-8x7b", zero=3))
    assert not any(value for name, value in terms.items() if "traffic" in name or "bubble" in name)


def test_the_bubble_of_even_stages_is_the_stages_less_one_over_the_micro_batches():
    headless = MEGATRON | {"objective": "classification", "gpus": 8, "pp": 8, "micro_batch": 8}
    terms = terms_of(job_with(**headless))
    busy = sum(terms[name] for name in TIME_TERMS[:5])
    assert terms["pipeline bubble"] / busy == pytest.approx(7 / 8, rel=0.05)


def test_gpus_that_take_turns_are_no_faster_than_one():
    lora = {"method": "lora", "grad_accum": 8}
    spread = seconds(**lora, gpus=4, pp=4, schedule="sequential")
    assert spread == pytest.approx(seconds(**lora), rel=0.06)


def test_an_all_reduce_sends_the_gradients_twice_over_the_network():
    job = job_with(framework="megatron", gpus=16, network_gbps=8, zero=0)
    on_the_wire = 2 * 15 / 16 * 4 * count_parameters(job.model) / 1e9
    expected = on_the_wire / DEFAULT_CONSTANTS["network_efficiency"]
    assert terms_of(job)["data-parallel traffic"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("name", "base", "group"),
    [
        ("tensor-parallel traffic", {"model": "llama-3.1-70b", "grad_accum": 1}, {"tp": 8}),
        ("context-parallel traffic", {"seq_len": 32768}, {"cp": 8}),
        ("context-parallel traffic", {"seq_len": 32768, "cp_mode": "all-to-all"}, {"cp": 8}),
        ("expert traffic", {"model": "qwen3-30b-a3b"}, {"ep": 8}),
    ],
)
def test_a_group_that_leaves_its_node_pays_for_the_network(name, base, group):
    base = MEGATRON | base | {"network_gbps": 200}
    split = term(name, **base | group | {"nodes": 8})
    assert split > 3 * term(name, **base | group) > 0


def test_accumulation_spreads_ddps_traffic_but_not_zero_3s():
    def growth(zero):
        slow = {"gpus": 16, "network_gbps": 10, "zero": zero}
        once, often = (term("data-parallel traffic", **slow, grad_accum=n) for n in (1, 8))
        return often / once

    assert growth(0) == pytest.approx(1, rel=0.05)
    assert growth(3) == pytest.approx(8, rel=0.05)


def test_nanotrons_zero_1_hides_none_of_its_traffic():
    base = {"framework": "nanotron", "gpus": 64, "zero": 1}
    assert seconds(**base) == seconds(**base, overlap=False) > seconds(**base, overlap=True)


def test_a_token_pays_only_for_its_own_experts():
    routed = {"framework": "megatron", "micro_batch": 8, "grad_accum": 64}
    ratio = seconds(model="mixtral-8x7b", **routed) / seconds(model="mistral-7b", **routed)
    assert 1.6 < ratio < 2.1  # 12.9 billion active parameters against 7.2


def test_a_loop_over_many_experts_is_bound_by_the_host():
    looped = {
        "model": "qwen3-30b-a3b",
        "micro_batch": 1,
        "grad_accum": 16,
        "grouped_experts": False,
    }
    assert term("waiting for the host", **looped) > seconds(**looped) / 2
    assert seconds(**looped | {"grouped_experts": None}) < seconds(**looped) / 3


def test_an_odd_vocabulary_slows_the_head_unless_it_is_padded():
    def slowdown(**fields):
        shape = {"family": "gpt", "layers": 12, "hidden": 768, "heads": 12}
        base = {"seq_len": 1024, "micro_batch": 16} | fields
        odd, even = (seconds(model=shape | {"vocab": size}, **base) for size in (50257, 50304))
        return odd / even

    assert 1.08 < slowdown() < 1.35
    assert slowdown(compile=True) == pytest.approx(1, abs=0.01)
    assert slowdown(framework="megatron") == pytest.approx(1, abs=0.01)


def test_torchtune_dequantises_slowly_until_it_is_compiled():
    def slowdown(**fields):
        base = {"framework": "torchtune", "seq_len": 1024} | fields
        return seconds(**base, method="qlora") / seconds(**base, method="lora")

    assert slowdown(compile=True) < 1.3 < 1.5 < slowdown()


def test_a_paged_optimizer_costs_time_only_when_its_state_does_not_fit():
    paged = {"optimizer": "paged-adamw-8bit", "precision": "bf16-pure"}
    assert term("offloading", **paged) == 0
    state_over_pcie_4 = 16e9 / 31.5e9
    assert 1 < term("offloading", **paged, gpu="RTX 4090") / state_over_pcie_4 < 2


def test_fsdp_offloads_weights_and_optimizer_together():
    def offloading(part):
        return term("offloading", gpus=8, zero=3, engine="fsdp2", offload=[part])

    assert offloading("params") == offloading("optimizer") > 1


@pytest.mark.parametrize("model", ["google/vit-base-patch16-224", "swin-base"])
def test_an_image_model_trains_hundreds_of_images_a_second_on_an_rtx_3090(model):
    fields = {"hardware.gpu": "RTX 3090", "training.micro_batch": 128, "training.precision": "fp16"}
    assert 200 < 128 / step(resolve({"model": model, **fields})) < 600


def cost_of(constant, without, **fields):
    """The step over what it would be with that constant at a value that costs nothing."""
    job = job_with(**fields)
    return step(job) / step(job, DEFAULT_CONSTANTS | {constant: without})


def test_faster_memory_does_less_for_eager_scores_than_for_other_streams():
    def gain(attention):
        fields = {"model": "qwen2.5-0.5b", "gpu": "H200", "seq_len": 8192, "attention": attention}
        slow, fast = (term(TIME_TERMS[2], **fields, bandwidth_gbs=gbs) for gbs in (2400, 4800))
        return slow / fast

    assert 1 < gain("eager") < 1.6 < gain("flash")
    assert cost_of("score_visits_per_s", math.inf, attention="eager", precision="fp32") == 1


def test_faster_multiprocessors_idle_through_a_larger_tile():
    def tile(gpu):
        work = dict(zip(WORK, work_of(job_with(gpu=gpu)), strict=True))
        return work["idle_flops"] / work["multiprocessors"]

    assert [tile(gpu) for gpu in ("RTX 4090", "A100-80GB", "H100")] == pytest.approx(
        [128 * 64, 128 * 128, 128 * 256]
    )


def test_a_product_bound_by_its_operands_reads_fewer_bytes_in_fp8():
    starved = {"framework": "megatron", "gpu": "H100", "bandwidth_gbs": 10, "seq_len": 64}
    ratio = term(TIME_TERMS[0], **starved, precision="fp8") / term(TIME_TERMS[0], **starved)
    assert 0.65 < ratio < 0.75


def test_traffic_that_waits_for_the_network_takes_less_from_the_kernels():
    def exposed_share(**fields):
        fields |= {"zero": 3, "micro_batch": 32, "engine": "fsdp2"}
        hidden, whole = (term(TIME_TERMS[6], **fields, overlap=on) for on in (True, False))
        return hidden / whole

    assert exposed_share(gpus=16, network_gbps=200) < exposed_share(gpus=8) / 2


def test_accumulation_averages_jitter_out_unless_ranks_meet_in_every_layer():
    def kept(zero):
        once, often = (cost_of("jitter", 0, gpus=64, zero=zero, grad_accum=n) for n in (1, 64))
        return (often - 1) / (once - 1)

    assert kept(0) < 0.25 < 0.9 < kept(3)


def test_uneven_lengths_cost_little_while_the_host_sets_the_pace():
    def late_share(model):
        job = job_with(model, gpus=8, gpu="H100", micro_batch=1, seq_len=4096, mean_seq_len=1024)
        terms = terms_of(job, DEFAULT_CONSTANTS | {"jitter": 0})
        return terms["waiting for other GPUs"] / sum(terms[name] for name in TIME_TERMS[:5])

    assert late_share("smollm2-135m") < 0.02 < 0.5 < late_share("llama-3.1-70b")


def test_fsdp1_pays_the_host_for_each_adapter_that_it_wraps():
    small = {"gpus": 8, "zero": 3, "engine": "fsdp1", "seq_len": 64, "precision": "bf16-pure"}
    whole, wrapped = (cost_of("fsdp_unit_s", 0, **small, method=way) for way in ("full", "lora"))
    assert 1 < whole < wrapped


EXPERTS = MEGATRON | {"model": "qwen3-30b-a3b", "gpu": "H100", "gpus": 8}


def test_compiling_does_not_fuse_the_routing():
    def routing_bytes(**fields):
        def streamed(chosen):
            model = {"name": "qwen3-30b-a3b", "experts_per_token": chosen, "expert_ffn": 8}
            return work_of(job_with(model, **fields))[WORK.index("layers.streamed")]

        return streamed(8) - streamed(4)

    assert routing_bytes(compile=True) > 2 * routing_bytes(framework="megatron")


def test_only_grouped_experts_run_below_the_dense_rate():
    assert cost_of("grouped_efficiency", 1, **EXPERTS) > 1.01
    assert cost_of("grouped_efficiency", 1, **EXPERTS, grouped_experts=False) == 1


def test_each_expert_pads_its_rows_to_a_tile():
    def padding(**fields):
        return work_of(job_with(**EXPERTS | fields))[WORK.index("padding_tokens")]

    assert padding(ep=1) == 128 * 64 / 8  # experts, half a tile, and rows for each token
    assert padding(ep=8) == padding(ep=1) / 8
    assert padding(model="llama-3.1-8b") == 0


def test_uneven_routing_costs_more_the_fewer_experts_a_rank_holds():
    rack = EXPERTS | {"gpu": "GB200", "gpus": 64}
    one, few, many = (cost_of("expert_spread", 0, **rack, ep=ep) for ep in (1, 4, 64))
    assert 1 == one < few < many


def test_reading_the_token_counts_keeps_the_host_from_running_ahead():
    assert cost_of("sync_exposed", 0, **EXPERTS, ep=1) == 1
    graphed = cost_of("sync_exposed", 0, **EXPERTS, ep=8, cuda_graphs=True)
    assert 1 < graphed < 1.03 < cost_of("sync_exposed", 0, **EXPERTS, ep=8)
