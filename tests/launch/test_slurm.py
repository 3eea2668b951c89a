"""Against the real Slurm that .ci/slurm starts, and never against any other."""

import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from perfmodel.launch.command import Command
from perfmodel.launch.launcher import Closed, Refused, last_lines
from perfmodel.launch.slurm import SlurmLauncher, resources
from perfmodel.spec.errors import BadInput
from tests.collectors.jobs import LLAMA, eventually, tiny
from tests.conftest import ROOT

CONF = Path("/run/perfmodel-slurm/slurm.conf")
LOOPBACK = ["export GLOO_SOCKET_IFNAME=lo"]


@pytest.fixture
def slurm(monkeypatch, tmp_path, request):
    if not CONF.exists():
        pytest.skip("needs the Slurm that .ci/slurm starts")
    monkeypatch.setenv("SLURM_CONF", str(CONF))
    name = f"{tmp_path.parent.name}-{tmp_path.name}"

    def make(options=(), setup=LOOPBACK, **settings):
        options = {"job-name": name, **dict(options)}
        launcher = SlurmLauncher(
            folder=tmp_path / "a folder", setup=setup, options=options, **settings
        )
        request.addfinalizer(launcher.close)
        return launcher

    def queued(*more):
        command = ["squeue", "--noheader", "--format=%i", "--name", name, *more]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    make.queued, make.name = queued, name
    return make


def test_runs_are_in_flight_together_span_nodes_and_end_on_one_node_s_oom(slurm, tmp_path):
    two_nodes = {"gpus": 2, "nodes": 2}
    huge_head = {"model": {**LLAMA, "vocab": 64000}, "seq_len": 1024, "grad_accum": 2}
    jobs = [
        tiny(micro_batch=4),
        tiny(micro_batch=2, hardware=two_nodes),
        tiny(hardware={**two_nodes, "memory_gib": 0.25}, parallel={"pp": 2}, **huge_head),
    ]
    launcher = slurm(slots=3)
    with ThreadPoolExecutor(launcher.slots) as pool:
        futures = [pool.submit(launcher.measure, job, 300) for job in jobs]
        assert eventually(lambda: len(slurm.queued("--states=running")) > 1)
        alone, spread, too_big = runs = [future.result() for future in futures]
    assert [run.job for run in runs] == jobs
    assert [run.measured.outcome for run in runs] == ["ok", "ok", "oom"], too_big.metadata
    assert spread.metadata["losses"][:3] == pytest.approx(alone.metadata["losses"][:3], abs=3e-6)
    assert len(spread.metadata["allocated_gib_by_rank"]) == 2
    assert slurm.queued() == list((tmp_path / "a folder").iterdir()) == []


def test_each_node_runs_the_command_and_the_first_to_fail_is_shown(slurm, tmp_path):
    (tmp_path / "train.sh").write_text(
        f'echo $1 $2 $PET_NNODES $PET_NODE_RANK $PET_MASTER_ADDR >"{tmp_path}/saw-$NODE_RANK"\n'
        'if [ $1 = 1 ]; then echo "no data here"; exit 3; fi\n'
    )
    job = tiny(hardware={"gpus": 2, "nodes": 2})
    command = Command(f"sh {tmp_path}/train.sh {{node_rank}} {{master_addr}}", job)
    run = slurm(command=command).measure(job, 300)
    assert [(tmp_path / f"saw-{rank}").read_text().split() for rank in "01"] == [
        [rank, "127.0.0.1", "2", rank, "127.0.0.1"] for rank in "01"
    ]
    assert run.measured.outcome == "failed"
    assert any("no data here" in line for line in last_lines(run))


def test_a_command_with_its_own_srun_is_started_once(slurm, tmp_path):
    job = tiny(hardware={"gpus": 2, "nodes": 2})
    task = shlex.quote(f"echo $SLURM_NODEID >>{tmp_path}/tasks; sleep 1; exit 3")
    slurm(command=Command(f"srun sh -c {task}", job)).measure(job, 300)
    assert sorted((tmp_path / "tasks").read_text().split()) == ["0", "1"]


def test_a_killed_collector_s_job_is_cancelled_and_a_living_one_s_is_not(slurm, tmp_path):
    living = slurm({"hold": ""})
    source = (
        "import pathlib; from tests.launch.test_slurm import SlurmLauncher, tiny;"
        f"SlurmLauncher(folder=pathlib.Path({str(tmp_path / 'a folder')!r}),"
        f"options={{'hold': '', 'job-name': {slurm.name!r}}}).measure(tiny(), 300)"
    )
    with subprocess.Popen([sys.executable, "-c", source], cwd=ROOT) as killed:
        orphans = eventually(slurm.queued)
        killed.kill()
    with ThreadPoolExecutor() as pool:
        pool.submit(living.measure, tiny(), 300)
        both = eventually(lambda: len(ids := slurm.queued()) == 2 and ids)
        cancelled, left = slurm().cancel_orphans(), slurm.queued()
        living.close()
    assert cancelled == orphans
    assert {*left} == {*both} - {*orphans}
    assert list((tmp_path / "a folder").iterdir()) == []


def test_close_takes_waiting_jobs_out_of_the_queue(slurm):
    launcher = slurm({"hold": ""})
    threading.Thread(target=lambda: (eventually(slurm.queued), launcher.close())).start()
    with pytest.raises(Closed):
        launcher.measure(tiny(), 300)
    assert slurm.queued() == []


def test_a_job_that_someone_cancels_is_failed_and_no_oom(slurm):
    threading.Thread(
        target=lambda: subprocess.run(["scancel", *eventually(slurm.queued)], check=True)
    ).start()
    run = slurm({"hold": ""}).measure(tiny(), 300)
    assert (run.measured.outcome, run.metadata["cause"]) == ("failed", "killed")


@pytest.mark.parametrize(
    ("settings", "hardware", "words"),
    [
        ({"partition": "nowhere"}, {}, "Slurm refused the job: .*nowhere"),
        ({}, {"gpu": "H100"}, "Slurm refused the job"),
        ({}, {"gpus": 3, "nodes": 3}, "Slurm (refused|will never start)"),
        ({"setup": ["echo no module cuda; exit 1"]}, {}, "didn't start.*no module cuda"),
    ],
)
def test_a_fault_of_the_set_up_is_told_and_is_no_run(slurm, settings, hardware, words):
    with pytest.raises(Refused, match=words):
        slurm(**settings).measure(tiny(hardware=hardware), 300)
    assert slurm.queued() == []


@pytest.mark.parametrize("options", [{"qos": "a\ntouch x"}, {"a b": 1}, {"nodes": 2}])
def test_an_option_cannot_become_a_command_or_change_the_layout(slurm, options):
    with pytest.raises(BadInput, match="sbatch"):
        slurm(options)


def test_gpus_are_asked_for_by_node_unless_the_user_says_how():
    job = tiny(hardware={"gpu": "H100", "gpus": 16, "nodes": 4})
    assert resources(job, 600, {})["gpus_per_node"] == 4
    own = resources(job, 600, {"gres": "gpu:h100:{gpus}", "mem_per_gpu": "9G"})
    assert own["gres"] == "gpu:h100:4"
    assert not own.keys() & {"gpus_per_node", "mem"}
