"""Lines, labelled paragraphs and tables, laid out and coloured by rich.

All text is literal: it may be the user's, so it is never read as markup. Only paragraphs wrap, and
nothing is cut short.
"""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console, detect_legacy_windows
from rich.table import Table
from rich.text import Text

from perfmodel.cli.pipes import echo
from perfmodel.spec.words import printable

Block = str | Text | Table

_LABEL = 10
_NARROWEST, _WIDEST = 60, 100  # columns of a paragraph, with its label
_UNLIMITED = 1 << 30
_LONG = 60
_GLUE = "\ue000"  # a space at which no line breaks; rich breaks at U+00A0


def say(*blocks: Block, err: bool = False) -> None:
    shows_styles = (sys.stderr if err else sys.stdout).isatty() and not detect_legacy_windows()
    # Under NO_COLOR, rich by itself would still write bold.
    plain = not shows_styles or bool(os.environ.get("NO_COLOR"))
    console = Console(
        stderr=err, width=_UNLIMITED, color_system=None if plain else "auto", force_jupyter=False
    )
    # Captured, since rich answers a closed pipe with status 1, which here means a refused job.
    with console.capture() as captured:
        for block in blocks:
            console.print(styled(block) if isinstance(block, str) else block)
    lines = captured.get().replace(_GLUE, " ").splitlines()
    echo("\n".join(line.rstrip() for line in lines), err=err)


def warn(warnings: Iterable[str]) -> None:
    """In a log each stays on one line, where a search finds it."""
    for warning in warnings:
        paragraph = row("Warning", warning, style="yellow")
        say(paragraph if sys.stderr.isatty() else f"Warning: {warning}", err=True)


def styled(text: str, style: str = "") -> Text:
    return Text(_GLUE.join(map(printable, text.split(_GLUE))), style)


def listed(items: Iterable[str]) -> str:
    """No line breaks inside an item, unless it is long."""
    return ", ".join(item if len(item) > _LONG else item.replace(" ", _GLUE) for item in items)


def row(label: str, text: str | Text, marker: str = "", style: str = "") -> Table:
    """A paragraph beside its label. It hangs from `marker`, such as a list's number."""
    body = styled(text) if isinstance(text, str) else text
    columns = shutil.get_terminal_size((_WIDEST, 0)).columns
    room = min(max(columns, _NARROWEST), _WIDEST) - _LABEL - len(marker)
    longest_word = max((word.cell_len for word in body.split(" ")), default=0)
    grid = Table.grid()
    grid.add_column(width=_LABEL - 1)
    grid.add_column(width=1 + len(marker))
    grid.add_column(width=max(room, longest_word))
    grid.add_row(Text(label), Text(f" {marker}"), body, style=style)
    return grid


def table(
    head: Sequence[str] | None,
    rows: Iterable[Sequence[str]],
    right: Collection[int] = (),
    least_widths: Sequence[int] = (),
) -> Table:
    """`right` are the columns that hold figures. `least_widths` line up several tables."""
    result = Table(box=None, pad_edge=False, show_header=bool(head))
    for name in head or ():
        result.add_column(styled(name))
    for cells in rows:
        result.add_row(*map(styled, cells))
    for place, column in enumerate(result.columns):
        column.justify = "right" if place in right else "left"
    for column, width in zip(result.columns, least_widths, strict=False):
        column.min_width = width
    return result
