"""Runs jobs on a Slurm cluster through submitit: a Slurm job for each, with a task on each node.

Each run gets a private folder on the shared file system, with a copy of the worker or of the
user's config. Replies are read as JSON; submitit's pickled result is never loaded.
"""

import contextlib
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from perfmodel.launch import node
from perfmodel.launch.command import Command
from perfmodel.launch.command_output import recorded_run, unrecorded_run
from perfmodel.launch.launcher import ERROR_CHARACTERS, Closed, Refused, failed_run
from perfmodel.launch.orders import order_of, run_from_reply
from perfmodel.launch.support import worker_folder, worker_refusal
from perfmodel.spec.errors import BadInput, shown
from perfmodel.spec.home import home, make_folder
from perfmodel.spec.job import Job
from perfmodel.spec.run import Run

START_MINUTES = 5  # of Slurm's time limit beyond the run's own, for imports and submitit's signal
LONGEST_S = 24 * 3600.0
CPUS_PER_GPU = 4
HOST_GIB_PER_GPU = 16
LOOK_S = 0.2  # between looks at the folder
ASK_S = (1.0, 30.0)  # between questions to the controller, at first and at most
LATE_REPLY_S = 60.0  # NFS may hide a new file for this long
CLIENT_TIMEOUT_S = 60.0
LAST_NODE_S = 60  # for the other nodes, once the command has ended on one
_IN_FLIGHT = "in-flight"  # a file in a run's folder, while a collector answers for its job
_KILLED = ("CANCELLED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE")
_ENDED = (*_KILLED, "COMPLETED", "FAILED", "TIMEOUT", "FORGOTTEN")
_HOPELESS = (
    "PartitionConfig",
    "PartitionNodeLimit",
    "PartitionTimeLimit",
    "BadConstraints",
    "Invalid",
)


class SlurmLauncher:
    """`folder` must be visible from the nodes, and `python` there must have torch and submitit.

    `setup` holds shell lines to run first, such as `module load cuda`. `options` are sbatch's own,
    without their dashes; they replace the launcher's. An empty value makes a flag.

    With a `command`, that is measured in place of the worker, and `python` must have perfmodel.
    """

    def __init__(
        self,
        partition: str | None = None,
        account: str | None = None,
        slots: int = 4,
        folder: Path | None = None,
        python: str | None = None,
        setup: Sequence[str] = (),
        options: Mapping[str, object] | None = None,
        command: Command | None = None,
    ) -> None:
        try:
            import submitit
        except ImportError:
            raise BadInput(
                "Slurm needs submitit. Install it, or perfmodel's `slurm` extra."
            ) from None
        if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
            raise BadInput(f"{missing[0]} is not on PATH. Run this on the cluster's login node.")
        if slots < 1:
            raise BadInput(f"--in-flight is {slots}. Use 1 or more.")
        self.slots = slots
        self._submitit, self._command = submitit, command
        self._folder = (folder or home() / "slurm").resolve()
        self._python = python or sys.executable
        self._setup = list(setup)
        self._options = _checked({"partition": partition, "account": account, **(options or {})})
        self._in_flight: set[str] = set()
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def refusal(self, job: Job) -> str | None:
        return self._command.refusal(job) if self._command else worker_refusal(job)

    def measure(self, job: Job, timeout_s: float) -> Run:
        """The time-out starts when the job does: waiting in the queue doesn't count."""
        slurm_id = state = None
        folder, owner = self._new_folder()
        try:
            words, timeout_s = self._prepare(job, folder, min(timeout_s, LONGEST_S))
            with self._lock:  # or a job submitted during `close` would be left in the queue
                if self._closed.is_set():
                    raise Closed
                slurm_id = self._submit(job, folder, words, timeout_s)
                self._in_flight.add(slurm_id)
            state = self._wait(slurm_id, folder / ("end-0" if self._command else "reply.json"))
            run = self._outcome(job, folder, slurm_id, state)
        finally:
            if slurm_id and state is None:
                _client("scancel", slurm_id)
            with self._lock:
                self._in_flight -= {slurm_id}
            (folder / _IN_FLIGHT).unlink(missing_ok=True)
            owner.release()
            if state in (None, "REPLIED"):  # else its logs are all there is to go on
                shutil.rmtree(folder, ignore_errors=True)
        run.metadata["slurm_job"] = slurm_id
        return run

    def cancel_orphans(self) -> list[str]:
        """Cancel the jobs of collectors that were killed. Returns their ids.

        A job is known by its script, which lies in its folder: an id may have been given out again.
        """
        orphans = []
        for marker in self._folder.glob(f"run-*/{_IN_FLIGHT}"):
            with contextlib.suppress(Timeout, OSError), _owner(marker.parent).acquire(timeout=0):
                orphans += [marker.parent] * marker.exists()
        if not orphans:
            return []
        queue = _client("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %o")
        jobs = [line.partition(" ") for line in queue.stdout.splitlines()]
        slurm_ids = [each for each, _, script in jobs if Path(script).parent.parent in orphans]
        if queue.returncode or (slurm_ids and _client("scancel", *slurm_ids).returncode):
            return []  # the next start tries again
        for folder in orphans:
            shutil.rmtree(folder, ignore_errors=True)
        return slurm_ids

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            slurm_ids = list(self._in_flight)
        if slurm_ids:
            _client("scancel", *slurm_ids)

    def _new_folder(self) -> tuple[Path, BaseFileLock]:
        """With a lock that ends when this process does."""
        with self._writing():
            make_folder(self._folder)
            folder = Path(tempfile.mkdtemp(prefix="run-", dir=self._folder))
            (owner := _owner(folder)).acquire()
            (folder / _IN_FLIGHT).touch()
        return folder, owner

    def _prepare(self, job: Job, folder: Path, timeout_s: float) -> tuple[list[object], float]:
        """The arguments of each node's Python, and how long it may take."""
        path = folder / "order.json"
        with self._writing():
            if self._command:
                order = self._command.order(job, folder, timeout_s)
                path.write_bytes(msgspec.json.encode(order))
                per_node = 0 if self._command.has_srun else job.hardware.gpus // job.hardware.nodes
                return ["-m", node.__name__, path, per_node], order.timeout_s
            path.write_text(json.dumps(order_of(job)))
            worker = worker_folder()
            shutil.copytree(worker, folder / worker.name, ignore=shutil.ignore_patterns("__*__"))
        words = [folder / worker.name, path, "--meet", folder, "--timeout", f"{timeout_s:f}"]
        return words, timeout_s

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInput(
                f"{self._folder}: cannot be written ({error}). Choose another."
            ) from None

    def _submit(self, job: Job, folder: Path, words: Sequence[object], timeout_s: float) -> str:
        request = resources(job, timeout_s, self._options)
        # srun doesn't inherit this from sbatch in Slurm 22.05.
        srun = [f"--cpus-per-task={request['cpus_per_task']}"]
        executor = self._submitit.SlurmExecutor(folder / "logs", python=shlex.quote(self._python))
        executor.update_parameters(
            nodes=job.hardware.nodes,
            ntasks_per_node=1,
            stderr_to_stdout=True,
            setup=self._setup,
            srun_args=[*srun, f"--wait={LAST_NODE_S}"] if self._command else srun,
            use_srun=not (self._command and self._command.has_srun),
            additional_parameters=request,
        )
        try:
            function = self._submitit.helpers.CommandFunction([self._python, *map(str, words)])
            return str(executor.submit(function).job_id)
        except RuntimeError as error:
            raise Refused(f"Slurm refused the job: {' '.join(str(error).split())}") from None

    def _outcome(self, job: Job, folder: Path, slurm_id: str, state: str) -> Run:
        if not self._command:
            if state == "REPLIED":
                return run_from_reply(job, json.loads((folder / "reply.json").read_bytes()))
            return _unanswered(job, folder, slurm_id, state, "submitit")
        first = next(iter(node.endings(folder)), None)
        if run := recorded_run(folder, first.node if first else 0):
            return run
        if first is None or state in _KILLED:
            return _unanswered(job, folder, slurm_id, state, "perfmodel and submitit")
        if first.refused:
            raise Refused(first.refused)
        return unrecorded_run(job, folder, first.status, first.node)

    def _wait(self, slurm_id: str, reply: Path) -> str:
        """Until Slurm has let go of the job, so that `slots` bounds what is in the queue."""
        pause, ask_at, give_up_at = ASK_S[0], time.monotonic() + ASK_S[0], math.inf
        state, replied = "", False
        while not self._closed.wait(LOOK_S):
            now = time.monotonic()
            if not replied and reply.name in [path.name for path in reply.parent.iterdir()]:
                replied, pause, ask_at = True, LOOK_S, now
            if now >= ask_at and state not in _ENDED:
                state, pause = _state(slurm_id), min(pause * 1.5, ASK_S[1])
                ask_at = now + pause
                if state in _ENDED:
                    give_up_at = now + LATE_REPLY_S * (state in ("COMPLETED", "FORGOTTEN"))
            elif state in _ENDED and (replied or now >= give_up_at):
                return "REPLIED" if replied else state
        raise Closed


def resources(job: Job, timeout_s: float, options: Mapping[str, object]) -> dict[str, object]:
    """sbatch's options for one run."""
    per_node = job.hardware.gpus // job.hardware.nodes
    request: dict[str, object] = {
        "job_name": "perfmodel",
        "time": math.ceil(timeout_s / 60) + START_MINUTES,
        "cpus_per_task": per_node,
        "no_requeue": True,  # a second start would find the first one's files
    }
    if job.hardware.gpu != "cpu":
        request["cpus_per_task"] = per_node * CPUS_PER_GPU
        if not any(name.startswith(("gres", "gpus")) for name in options):
            request["gpus_per_node"] = per_node
        if not any(name.startswith("mem") for name in options):
            request["mem"] = f"{per_node * HOST_GIB_PER_GPU}G"
    # {gpus} stands for a node's share, as in gres=gpu:a100:{gpus}.
    for name, value in options.items():
        request[name] = value is True or str(value).replace("{gpus}", str(per_node)) or True
    return request


def _checked(options: Mapping[str, object]) -> dict[str, object]:
    """They become comment lines of a shell script, which a line break would leave."""
    checked = {}
    for name, value in options.items():
        key = name.lstrip("-").replace("-", "_")
        if not key.isidentifier() or not str(value).isprintable():
            raise BadInput(f"{shown(f'{name}={value}')} is no sbatch option. Write NAME=VALUE.")
        if key in ("nodes", "ntasks", "ntasks_per_node", "array", "output", "error"):
            raise BadInput(f"The launcher sets sbatch's --{name.lstrip('-')} itself. Leave it out.")
        if value is not None:
            checked[key] = value
    return checked


def _state(slurm_id: str) -> str:
    """From squeue, since sacct needs an accounting database. Empty if Slurm didn't answer."""
    answer = _client("squeue", "--noheader", "--states=all", "--format=%T %r", "--jobs", slurm_id)
    if answer.returncode:
        return "FORGOTTEN" if "Invalid job id" in answer.stderr else ""
    state, _, reason = answer.stdout.strip().partition(" ")
    if state == "PENDING" and (reason.startswith(_HOPELESS) or "PerJob" in reason):
        raise Refused(f"Slurm will never start the job ({reason}). Try another partition or size.")
    return state or "FORGOTTEN"


def _client(*command: str) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=False, timeout=CLIENT_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", "")


def _owner(folder: Path) -> BaseFileLock:
    return FileLock(folder / "owner.lock")


def _unanswered(job: Job, folder: Path, slurm_id: str, state: str, needs: str) -> Run:
    logs = sorted(folder.glob("*.log")) or sorted((folder / "logs").glob("*.out"))
    log = "\n".join(path.read_text(errors="replace")[-ERROR_CHARACTERS:] for path in logs[:1])
    ending = f"Slurm job {slurm_id} ended as {state}; its logs are in {folder}."
    if state in _KILLED or state == "TIMEOUT":
        return failed_run(job, "timeout" if state == "TIMEOUT" else "killed", f"{log}\n{ending}")
    # A node replies whatever a job does, so this is the set-up's fault and not the job's.
    last_lines = " ".join(log.splitlines()[-3:])
    raise Refused(
        f"The run didn't start. {ending} The nodes must see that folder, and their Python "
        f"must have {needs}. {last_lines}".strip()
    )
