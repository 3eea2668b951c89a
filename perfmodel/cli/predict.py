"""`perfmodel predict`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from perfmodel.cli.job_arguments import merged, need_a_job, overrides
from perfmodel.cli.pipes import print_json
from perfmodel.spec.errors import BadInput

if TYPE_CHECKING:
    from perfmodel.cli import options


def command(
    files: options.Files = None,
    gpu: options.Gpu = None,
    gpus: options.Gpus = None,
    nodes: options.Nodes = None,
    model: options.Model = None,
    settings: options.Set = None,
    dataset: options.Dataset = None,
    tokens: options.Tokens = None,
    price: options.OnePrice = None,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> None:
    """Say whether a job fits, and how long it takes.

    Ranges are 90% intervals. A .jsonl file holds one job a line, and gives one answer a line.

    Example: perfmodel predict config.yaml --gpu A100-80GB --gpus 4
    """
    from perfmodel.api import answer_draft, priced

    changes = overrides(gpu, gpus, nodes, model, settings)
    files = need_a_job(files, changes)
    if any(file.lower().endswith((".jsonl", ".ndjson")) for file in files):
        from perfmodel.cli.batch import answer_lines

        if len(files) > 1:
            raise BadInput("A .jsonl file cannot be merged with others. Give it alone.")
        if dataset or tokens or price:
            raise BadInput(
                "--dataset, --tokens and --price are for one job, not for a .jsonl file."
            )
        answer_lines(files[0], changes)
        return
    with merged(files, changes, dataset) as draft:
        answer = answer_draft(priced(draft, tokens, price))
    if json:
        print_json(answer)
    else:
        from perfmodel.cli.views import answer_view

        answer_view.show(answer, verbose)
