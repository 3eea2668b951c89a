"""The process of one rank. It imports torch only once it is sure to die with its parent."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from typing import Any

from perfmodel_collectors.order import Job
from perfmodel_collectors.place import Place
from perfmodel_collectors.report import Report

FIRST_TO_BE_KILLED = "1000"  # when the host runs out of RAM, it takes this process and no other
MIXER_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


def serve_orders(connection: Any, place: Place, log: Path) -> None:
    _die_with_parent()
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(FIRST_TO_BE_KILLED)
    while True:
        order, timeout_s = connection.recv()
        _set_environment(order.job)
        try:
            from perfmodel_collectors.run_job import run_job
        except ImportError as error:
            reason = f"the worker needs torch 2.4 or later in {sys.executable}: {error}"
            connection.send(Report(outcome="refused", error=reason))
            continue
        connection.send(run_job(order, place, timeout_s, connection.send))


def _die_with_parent() -> None:
    """Have the kernel signal this process group when the parent's end of a pipe closes.

    Unlike a watching thread, that works while the process is stuck in a driver call.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    os.setpgid(0, 0)
    pipe = parent.sentinel
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)


def _set_environment(job: Job) -> None:
    # The allocator's settings come from the job alone, or the run would be of another job.
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        os.environ.pop(name, None)
    if job.training.expandable_segments:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if not job.training.mixer_kernels:  # transformers uses them if it can import them
        sys.modules.update(dict.fromkeys(MIXER_PACKAGES))  # type: ignore[arg-type]
    if job.hardware.nodes == 1:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
