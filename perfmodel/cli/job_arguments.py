"""The job that a command's files and flags describe."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from perfmodel.cli.pipes import Progress
from perfmodel.spec.errors import BadInput, InvalidJob, shown

if TYPE_CHECKING:
    from perfmodel.spec.draft import Draft

# `KEY=VALUE`, or a line of a suggestion: `KEY: VALUE`. A launcher's key follows `FILE: `.
_SETTING = re.compile(
    r"(?P<key>(?:[^=:]+\.(?i:json|ya?ml): )?[^\s=:]+)\s*(?:=|: )\s*(?P<value>\S.*)", re.DOTALL
)


def overrides(
    gpu: str | None,
    gpus: str | None,
    nodes: str | None,
    model: str | None,
    settings: Sequence[str] | None,
) -> dict[str, object]:
    """The flags by field or key. Values stay text: the readers know how to read them."""
    from perfmodel.api import overrides_of
    from perfmodel.readers.overrides import REMOVED

    changes = overrides_of(gpu, gpus, nodes, model)
    for setting in settings or ():
        if removal := re.fullmatch(r"\s*remove +([^=]+?)\s*", setting):
            changes[removal[1]] = REMOVED
        elif found := _SETTING.fullmatch(setting.strip()):
            changes[found["key"]] = found["value"]
        else:
            raise BadInput(
                f"--set {shown(setting)}: write KEY=VALUE, like --set training.micro_batch=4."
            )
    return changes


def need_a_job(files: Sequence[str] | None, changes: dict[str, object]) -> list[str]:
    if not files and not changes:
        raise BadInput(
            "Give a job file or a training config, or flags: "
            "--model llama-3.1-8b --gpu H100 --set training.seq_len=4096."
        )
    return list(files or ())


@contextmanager
def merged(
    files: Sequence[str], changes: Mapping[str, object], dataset: str | None = None
) -> Iterator["Draft"]:
    """The files as one job. If several are whole jobs, a warning or the error inside says so."""
    from perfmodel.api import read_with_data

    jobs = [file for file in files if _is_a_whole_job(file)] if files[1:] else []
    hint = (
        f"{' and '.join(jobs[:2])} each describe a whole job, and were merged into one. "
        "To judge them apart, use `perfmodel check --each`."
    )
    try:
        draft = read_with_data(files, changes, dataset, Progress())
        draft.warnings[:0] = [hint] if jobs[1:] else []
        yield draft
    except InvalidJob as error:
        raise InvalidJob(f"{error} {hint}" if jobs[1:] else str(error), error.field) from None


def _is_a_whole_job(file: str) -> bool:
    from perfmodel.readers.merge import names_a_model
    from perfmodel.readers.read import read

    try:
        fields = read([file]).fields if Path(file).is_file() else {}  # a pipe is read only once
    except (InvalidJob, OSError):
        return False
    return names_a_model(fields) and any(name.startswith("training.") for name in fields)
