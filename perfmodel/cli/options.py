"""The options that several commands share, and all those of `predict`, `check` and `plan`.

Those three name this module only in their annotations, so that they can run without typer.
"""

from typing import Annotated

import typer

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE",
        help="A training config, a launch or Python script, or a job file. "
        "Several are merged left to right.",
        show_default=False,
    ),
]
Gpu = Annotated[
    str | None,
    typer.Option("--gpu", metavar="NAME", help="The kind of GPU. Default: this machine's."),
]
Gpus = Annotated[str | None, typer.Option("--gpus", metavar="N", help="GPUs in all.")]
Nodes = Annotated[
    str | None, typer.Option("--nodes", metavar="N", help="Nodes that the GPUs are spread over.")
]
Model = Annotated[
    str | None,
    typer.Option("--model", metavar="M", help="A name, a Hugging Face id or a config.json."),
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key of your file, or a job field: micro_batch=4. May be repeated.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Seed = Annotated[
    int, typer.Option(min=0, max=1 << 30, metavar="N", help="The seed of the folds and the trees.")
]
Sources = Annotated[
    list[str] | None,
    typer.Option("--source", metavar="NAME", help="Use only this public source; may be repeated."),
]
Each = Annotated[
    bool, typer.Option("--each", help="Judge each file as a job of its own, and merge none.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 for a tight job too.")]


def _several(flag: str, metavar: str, text: str) -> object:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


GpuKinds = Annotated[
    list[str] | None,
    _several(
        "--gpu",
        "NAME,...",
        "Kinds of GPU to compare, or all. Default: the file's, or this machine's.",
    ),
]
GpuCounts = Annotated[
    list[str] | None, _several("--gpus", "N,...", "Counts of GPUs to compare: 4,8,16 or 8-64.")
]
Tokens = Annotated[
    str | None,
    typer.Option(metavar="N", help="The amount of training, in tokens or images: 1e9, 15T."),
]
Price = Annotated[
    list[str] | None,
    _several(
        "--price", "P,...", "Add the cost, at this price of a GPU-hour: 2.5, or H100=2.5,L4=1."
    ),
]
Dataset = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="A local data set, in place of the one that the config names."
    ),
]
OnePrice = Annotated[
    str | None,
    typer.Option("--price", metavar="P", help="Add the cost, at this price of a GPU-hour."),
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show all, routine defaults included.")]
Fix = Annotated[
    list[str] | None, _several("--fix", "FIELD,...", "Keep a field as it is: parallel.cp.")
]
Max = Annotated[
    str | None,
    typer.Option(
        "--max", metavar="FIELD", help="Find the largest seq_len or micro_batch that fits."
    ),
]
WriteConfig = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Save a copy of your own file with the winner's changes."),
]
Top = Annotated[
    int, typer.Option(min=0, metavar="N", help="Layouts to keep for each hardware; 0 keeps all.")
]
Tight = Annotated[bool, typer.Option("--tight", help="List layouts that may not fit too.")]
Write = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="Save the first layout as a job file: .yaml, .json or .toml."
    ),
]
Plot = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="Draw speed against memory, or time against cost: .png, .svg or .pdf."
    ),
]
