"""The check stops a job only where its `oom` holds whatever perfmodel had to guess."""

import pytest
import torch
from transformers import TrainingArguments

import perfmodel
from perfmodel.hooks.guard import PerfmodelWarning
from tests.stand_ins import H100, nvidia_driver, rocm_smi

SMALL = {"model": "llama-3.2-1b", "training": {"seq_len": 1024, "micro_batch": 2}}  # 27 GiB
HUGE = {"model": "llama-3.2-1b", "training": {"seq_len": 4096, "micro_batch": 32}}
NEEDS_SHARDING = {"model": "llama-3.1-8b", "training": {"seq_len": 512}}
IDLE, FULL = (H100, 0, 81080), (H100, 80000, 1080)
RTX_3070, A100 = ("NVIDIA GeForce RTX 3070", 0, 7850), ("NVIDIA A100-SXM4-80GB", 0, 81150)


@pytest.fixture
def machine(monkeypatch):
    def build(*gpus, processes=(), **variables):
        nvidia_driver(monkeypatch, gpus, processes)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return build


def assert_warns_of(guess, answer):
    assert answer.verdict == "tight"
    assert answer.warnings[0].startswith("The verdict depends on this")
    assert guess in " ".join(answer.warnings)


def assert_stops(*sources, **settings):
    with pytest.raises(perfmodel.WillNotFit):
        perfmodel.check(*sources, **settings)


def test_of_unlike_gpus_cuda_takes_the_fastest_unless_told_to_go_by_the_bus(machine):
    machine(RTX_3070, A100)
    answer = perfmodel.check(SMALL)
    assert (answer.verdict, answer.job.hardware.gpu) == ("fits", "A100-80GB")
    machine(RTX_3070, A100, CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=0)
    assert_stops(SMALL)


def test_a_number_among_unlike_gpus_is_a_guess_and_a_uuid_is_not(machine):
    machine(RTX_3070, A100, CUDA_VISIBLE_DEVICES=1)
    assert_warns_of("RTX 3070", perfmodel.check(SMALL))
    machine(RTX_3070, A100, CUDA_VISIBLE_DEVICES="GPU-0c0")
    assert_stops(SMALL)


def test_a_full_gpu_stops_a_job_only_once_it_is_known_to_be_the_jobs(machine, request):
    machine(FULL, IDLE, processes=[(0, 1, 80000)])
    assert_warns_of("GPU 0", perfmodel.check(SMALL))
    cuda = request.getfixturevalue("cuda")
    machine(FULL, IDLE, processes=[(0, 1, 79500), (0, cuda.pid, 500)])
    assert_stops(SMALL)


def test_a_job_that_fits_on_none_of_the_gpus_is_stopped(machine):
    machine(RTX_3070, A100, FULL)
    assert_stops(HUGE)


def test_memory_that_may_be_the_jobs_own_stops_nothing(machine, cuda):
    machine(FULL, processes=[(0, 1, 40000), (0, 2, 40000)])  # a container hides whose is whose
    assert_warns_of("is the job's", perfmodel.check(SMALL))


@pytest.mark.parametrize("reading", [(0, 0), (0, 12), (None, None), (1 << 40, 5)])
def test_an_impossible_reading_stops_nothing_but_a_named_gpu_still_does(machine, reading):
    machine((H100, *reading))
    assert_warns_of("no believable size", perfmodel.check(HUGE))
    assert perfmodel.check(SMALL, gpu="H100").verdict != "oom"
    assert_stops(HUGE, gpu="H100")


def test_an_amd_gpu_that_uses_more_than_it_has_stops_nothing(tmp_path, monkeypatch):
    card = {"VRAM Total Memory (B)": "536870912", "VRAM Total Used Memory (B)": "9536870912"}
    rocm_smi(tmp_path, monkeypatch, {"card0": card | {"Card Series": "AMD Instinct MI300X"}})
    assert perfmodel.check(SMALL).verdict == "fits"


def test_a_name_that_leaves_the_cards_size_open_stops_only_what_fits_no_size(machine):
    job = {"model": "llama-3.2-1b", "training": {"seq_len": 1024, "micro_batch": 10}}
    assert_warns_of("A100-80GB", perfmodel.check(job, gpu="A100"))
    assert_stops(job, gpu="A100-40GB")
    assert_stops(HUGE, gpu="A100")


def test_nodes_of_unlike_sizes_get_an_answer(machine):
    machine(WORLD_SIZE=7, LOCAL_WORLD_SIZE=4, RANK=0)
    assert perfmodel.check(model="gpt2", gpu="H100", seq_len=512).job.hardware.gpus == 7


@pytest.mark.parametrize(
    ("world", "layout"),
    [(7, {"tp": 2}), (3, {"global_batch": 64}), (7, {"nodes": 2}), (1, {"shard_group": 4})],
)
def test_a_layout_that_does_not_suit_the_ranks_is_a_warning(machine, world, layout):
    machine(WORLD_SIZE=world, RANK=0)
    answer = perfmodel.check(HUGE, gpu="T4", **layout)
    assert_warns_of("doesn't suit those that were found", answer)


@pytest.mark.parametrize("layout", [{"tp": 3}, {"tp": 2, "gpus": 7}, {"global_batch": 3}])
def test_a_layout_that_the_caller_got_wrong_is_invalid(machine, layout):
    machine(WORLD_SIZE=7, RANK=0)
    with pytest.raises(perfmodel.InvalidJob):
        perfmodel.check(SMALL, gpu="H100", **layout)


@pytest.mark.parametrize("launch", [{}, {"WORLD_SIZE": 8, "RANK": 0}])
def test_a_job_that_sharding_would_save_is_stopped_only_if_it_rules_that_out(machine, launch):
    machine(*[IDLE] * 8, **launch)
    assert_warns_of("zero=", perfmodel.check(NEEDS_SHARDING))
    assert_stops(NEEDS_SHARDING, zero=0)


def test_accelerate_may_shard_what_the_arguments_do_not(machine, tmp_path):
    args = TrainingArguments(tmp_path, per_device_train_batch_size=1)
    job = {"model": "llama-3.1-8b", "seq_len": 512, "gpu": "H100", "load_dtype": "bf16"}
    machine(WORLD_SIZE=8, RANK=0)
    assert_stops(args, **job, precision="bf16-amp")
    machine(ACCELERATE_USE_FSDP="true")
    assert_warns_of("zero=", perfmodel.check(args, **job, precision="bf16-amp"))


def test_a_sharded_job_may_have_more_gpus_than_this_machine_shows(machine):
    machine(IDLE, IDLE)
    job = {"model": "llama-3.1-70b", "seq_len": 512, "zero": 3}
    assert_warns_of("gpus=N", perfmodel.check(**job))
    assert_stops(**job, gpus=2)


def test_a_traced_module_on_several_gpus_is_not_stopped_before_it_is_wrapped(machine):
    machine(IDLE, IDLE)
    module, batch = torch.nn.Linear(1024, 1024), torch.empty(1 << 16, 1024, 1024, device="meta")
    assert_warns_of("2 GPUs", perfmodel.check(module, batch))
    assert_stops(module, batch, gpus=1)
    with pytest.warns(PerfmodelWarning, match="split over GPUs"):
        assert perfmodel.check(module, batch, tp=2) is None


def test_what_a_live_model_holds_is_never_invalid_input(tiny_llama):
    model = tiny_llama()
    model.config.name_or_path = "a name\non two lines"
    with pytest.warns(PerfmodelWarning, match="not checked"):
        assert perfmodel.check(model, seq_len=8, gpu="H100") is None


def test_a_method_that_is_not_modelled_is_no_reason_to_stop():
    with pytest.warns(PerfmodelWarning, match="PPO.*not modelled"):
        assert perfmodel.check({"model_name_or_path": "gpt2", "stage": "ppo"}) is None


def test_the_command_refuses_no_job_on_a_guess_either(machine, main):
    job = ("check", "--model", "llama-3.2-1b", "--set", "training.seq_len=1024")
    for gpus, status in (([RTX_3070, A100], 0), ([(H100, 0, 0)], 0), ([RTX_3070] * 2, 1)):
        machine(*gpus)
        assert main(*job).returncode == status
