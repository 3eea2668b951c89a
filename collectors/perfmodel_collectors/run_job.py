"""One job on one rank: build the model, apply the layout, measure, and clean up."""

import functools
import gc
import importlib
import itertools
import platform
import sys
import traceback
from collections.abc import Callable
from importlib import metadata

import torch
import torch._dynamo

from perfmodel_collectors.batch import make_batch
from perfmodel_collectors.cpu_meter import CpuMeter
from perfmodel_collectors.gpu_meter import GpuMeter
from perfmodel_collectors.groups import join_groups
from perfmodel_collectors.layout import apply_layout
from perfmodel_collectors.measure import Meter, measure
from perfmodel_collectors.order import Order, Refused, on_cpu
from perfmodel_collectors.place import Place
from perfmodel_collectors.report import Report
from perfmodel_collectors.step import evaluate, make_step

OLDEST_TORCH = "2.4"
ERROR_CHARACTERS = 600
ERROR_FRAMES = 3
_BACKENDS = {"pytorch": "plain_model", "transformers": "hf_model"}
_RELEASED_AS = {"fla": ["fla-core", "causal-conv1d", "triton"]}
_FLA_REFUSAL = "install tilelang"  # on Hopper, with Triton 3.4 to 3.7.0
_jobs_run = itertools.count()


def run_job(
    order: Order, place: Place, timeout_s: float, stepped: Callable[[float], None]
) -> Report:
    job, report = order.job, Report(outcome="ok", rank=place.rank)
    meter: Meter = CpuMeter(job) if on_cpu(job) else GpuMeter(job, place.local_rank)
    try:
        _train(order, place, meter, timeout_s, stepped, report)
    except Refused as refusal:
        report.outcome, report.error = "refused", str(refusal)
    except Exception as error:
        _blame(error, meter, report)
    report.facts = {"versions": _versions(order), "earlier_jobs": next(_jobs_run)}
    meter.describe(report)
    if job.training.compile:
        torch._dynamo.reset()
    gc.collect()
    report.clean = report.outcome != "failed" and meter.is_clean()
    return report


def _train(
    order: Order,
    place: Place,
    meter: Meter,
    timeout_s: float,
    stepped: Callable[[float], None],
    report: Report,
) -> None:
    if torch.__version__ < OLDEST_TORCH:
        raise Refused(f"the worker needs torch {OLDEST_TORCH} or later, not {torch.__version__}")
    job, device = order.job, meter.open()
    try:
        backend = importlib.import_module(f"perfmodel_collectors.{_BACKENDS[job.framework]}")
    except ImportError as error:
        raise Refused(
            f"framework is {job.framework}, but {sys.executable} cannot import it ({error}). "
            "Install it, or set framework: pytorch."
        ) from None
    for package, setting in order.packages.items():
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise Refused(f"{setting}, but {package} cannot be imported ({error}).") from None
    groups = join_groups(job, place, device)
    torch.manual_seed(groups.dp_rank)
    gc.freeze()  # what was imported stays; walking it would cost a second a job
    model = backend.build(job)
    with meter.watching():
        laid_out = apply_layout(model, job, groups, device)
        batch = make_batch(job, job.training.micro_batch, groups.dp_rank, device)
        step = make_step(laid_out, batch, job, groups, device)
        evaluation = functools.partial(evaluate, model, job, device)
        timing = measure(
            step, meter, groups.slowest, stepped, timeout_s, order.most_steps, evaluation
        )
        report.peaks = meter.peaks()
    report.step_times_s, report.steady = timing.step_times_s, timing.steady
    report.losses = groups.mean_losses(timing.losses)


def _blame(error: Exception, meter: Meter, report: Report) -> None:
    links = _chain(error)
    oom = next(filter(meter.is_oom, links), None)
    root = oom or links[-1]
    report.error = f"{type(root).__name__}: {root}"[:ERROR_CHARACTERS]
    report.outcome = "oom" if oom else "failed"
    if not oom and _FLA_REFUSAL in report.error:
        report.outcome = "refused"
    elif not oom:
        report.cause = "crash"
        frames = traceback.format_tb(root.__traceback__)[-ERROR_FRAMES:]
        report.error = "".join(frames) + " ".join(report.error.split())  # last, as it is shown


def _chain(error: BaseException | None) -> list[BaseException]:
    """An error and its causes: pipelines and the compiler wrap an OOM in errors of their own."""
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def _versions(order: Order) -> dict[str, str]:
    job = order.job
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if job.framework == "transformers":
        names = ["transformers"] + ["peft"] * (job.training.method != "full")
        names += [
            name for package in order.packages for name in _RELEASED_AS.get(package, [package])
        ]
        names += ["flash_attn"] * (job.training.attention == "flash")
        versions.update({name: found for name in names if (found := _installed(name))})
    return versions


@functools.cache
def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
