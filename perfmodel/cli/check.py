"""`perfmodel check`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from perfmodel.cli.job_arguments import merged, need_a_job, overrides
from perfmodel.cli.pipes import drop_output, echo, print_json
from perfmodel.spec.answer import Answer
from perfmodel.spec.errors import BadInput, InvalidJob
from perfmodel.spec.words import printable

if TYPE_CHECKING:
    from perfmodel.cli import options

REFUSED, BAD_INPUT = 1, 2


def command(
    files: options.Files = None,
    gpu: options.Gpu = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
    dataset: options.Dataset = None,
    each: options.Each = False,
    strict: options.Strict = False,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> None:
    """Exit with 1 if a job will run out of memory.

    Example: perfmodel check config.yaml && torchrun train.py
    """
    from perfmodel.api import check_draft

    changes = overrides(gpu, gpus, nodes, model, settings)
    refused = ("oom", "tight") if strict else ("oom",)
    if each:
        if not files:
            raise BadInput("--each judges files. Name some: perfmodel check --each configs/*.yaml")
        verdicts = [_judge(file, changes, dataset, verbose, json) for file in files]
    else:
        with merged(need_a_job(files, changes), changes, dataset) as draft:
            answer = check_draft(draft)
        _print(lambda: print_json(answer) if json else _show(answer, verbose))
        verdicts = [answer.verdict]
    if any(verdict in refused for verdict in verdicts):
        sys.exit(REFUSED)
    if None in verdicts:
        sys.exit(BAD_INPUT)


def _judge(
    file: str, changes: Mapping[str, object], dataset: str | None, verbose: bool, json: bool
) -> str | None:
    """Print one file's answer, and give its verdict: None if the file is bad."""
    from perfmodel.api import check_draft, read_with_data

    try:
        answer = check_draft(read_with_data([file], changes, dataset))
    except InvalidJob as error:
        message = str(error) if file in str(error) else f"{file}: {error}"
        echo(printable(message), err=True)
        if json:
            _print(lambda: print_json({"file": file, "error": message}))
        return None
    if json:
        _print(lambda: print_json({"file": file, **answer.to_dict()}))
    else:
        _print(lambda: echo(f"{printable(file)}:"))
        _print(lambda: _show(answer, verbose))
        _print(echo)
    return answer.verdict


def _show(answer: Answer, verbose: bool) -> None:
    from perfmodel.cli.views import answer_view  # JSON needs no rich

    if verbose:
        answer_view.show(answer, verbose)
    else:
        answer_view.show_briefly(answer)


def _print(show: Callable[[], None]) -> None:
    try:
        show()
    except BrokenPipeError:  # the exit status is still the verdict
        drop_output()
