import os
import subprocess
import sys
import threading

import pytest

from perfmodel.launch.launcher import Closed, Refused
from perfmodel.launch.local import LocalLauncher
from perfmodel.spec.revision import revise
from tests.collectors.jobs import LLAMA, eventually, is_alive, tiny

PAIR = tiny(hardware={"gpus": 2, "memory_gib": 0.5})


def test_a_run_holds_its_steps_rates_and_memory_and_memory_repeats(launcher):
    job = tiny(grad_accum=3)
    run, again = launcher.measure(job, 300), launcher.measure(job, 300)
    seen = run.measured
    assert (run.job, seen.outcome, run.metadata["backend"]) == (job, "ok", "pytorch")
    assert len(run.metadata["losses"]) == 2 + len(seen.step_times_s)  # the warm-up is not timed
    assert seen.tokens_per_s == pytest.approx(2 * 3 * 16 / seen.step_time_s)
    assert seen.allocated_gib == again.measured.allocated_gib > 0
    assert (seen.reserved_gib, seen.device_gib) == (None, None)
    assert run.id != again.id
    assert again.metadata["earlier_jobs"] == run.metadata["earlier_jobs"] + 1


def test_a_cap_gives_a_true_oom_below_the_peak_and_the_next_job_runs(launcher, measured):
    job = tiny(model={**LLAMA, "layers": 1, "vocab": 32000}, seq_len=256)
    peak = measured(job).measured.allocated_gib
    below = launcher.measure(revise(job, {"hardware.memory_gib": 0.8 * peak}), 300)
    above = launcher.measure(revise(job, {"hardware.memory_gib": 1.15 * peak}), 300)
    assert (below.measured.outcome, above.measured.outcome) == ("oom", "ok")
    assert below.measured.step_time_s is below.measured.allocated_gib is None
    assert above.measured.allocated_gib == peak


def test_the_cap_is_not_spent_on_counting_many_passes(launcher):
    model, cap = {**LLAMA, "layers": 1, "vocab": 32768}, {"memory_gib": 0.08}  # it needs 0.055
    job = tiny(model=model, hardware=cap, seq_len=64, micro_batch=1, grad_accum=16)
    assert launcher.measure(job, 300).measured.outcome == "ok"


@pytest.mark.parametrize(
    ("fault", "outcome", "cause", "words"),
    [
        ("hog", "oom", None, "can't allocate memory"),
        ("raise", "failed", "crash", "ZeroDivisionError"),
        ("abort", "failed", "crash", "Aborted"),
        ("kill", "failed", "killed", "killed by the host"),
        ("hang", "failed", "hang", "no rank finished a step"),
    ],
)
def test_one_rank_s_trouble_is_named_and_ends_them_all(
    launcher, faults, fault, outcome, cause, words
):
    faults.set(fault)
    run = launcher.measure(PAIR, 20 if fault == "hang" else 300)
    assert (run.measured.outcome, run.metadata.get("cause")) == (outcome, cause)
    assert words in run.metadata["error"].splitlines()[-1]  # the line that is shown
    assert [is_alive(pid) for pid in faults.pids()] == [False, False]


def test_a_job_that_takes_too_long_is_a_time_out(launcher):
    run = launcher.measure(tiny(grad_accum=100_000), 0.5)
    assert (run.measured.outcome, run.metadata["cause"]) == ("failed", "timeout")


def test_a_job_that_leaks_is_the_last_in_its_process(launcher, faults):
    faults.set("leak")
    assert launcher.measure(tiny(), 300).measured.outcome == "ok"
    faults.set(None)
    assert launcher.measure(tiny(), 300).metadata["earlier_jobs"] == 0


def test_a_gpu_job_is_never_measured_on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with LocalLauncher() as launcher, pytest.raises(Refused, match=r"hardware\.gpu .* no GPU"):
        launcher.measure(tiny(hardware={"gpu": "H100"}), 300)


def test_close_ends_a_run_in_flight(faults):
    faults.set("hang")
    launcher = LocalLauncher(faults.python)
    closer = threading.Thread(target=lambda: (eventually(faults.pids), launcher.close()))
    closer.start()
    with pytest.raises(Closed):
        launcher.measure(tiny(), 300)
    closer.join()
    assert [is_alive(pid) for pid in faults.pids()] == [False]


@pytest.mark.parametrize("victim", ["perfmodel", "worker"])
def test_kill_9_leaves_no_process(faults, victim, pytestconfig):
    import psutil

    faults.set("hang")
    script = (
        "from perfmodel.launch.local import LocalLauncher; from tests.collectors.jobs import tiny;"
        f"run = LocalLauncher({faults.python!r}).measure(tiny(hardware={{'gpus': 2}}), 300);"
        "print(run.metadata['cause'])"
    )
    command, options = [sys.executable, "-c", script], {"stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "TMPDIR": str(faults.folder)}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, env=environment, **options) as parent:
        assert eventually(lambda: len(faults.pids()) == 2)
        family = psutil.Process(parent.pid).children(recursive=True)
        (parent if victim == "perfmodel" else psutil.Process(parent.pid).children()[0]).kill()
        assert parent.stdout.read() == ("" if victim == "perfmodel" else "killed\n")
    assert set(faults.pids()) < {process.pid for process in family}
    assert eventually(lambda: not any(is_alive(process.pid) for process in family), 30)
