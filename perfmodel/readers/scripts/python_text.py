"""A Python script or a notebook as syntax trees, with IPython's own lines set aside."""

import ast
import json
import re
import textwrap
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import read_text, with_plain_line_ends

MOST_CODE = 256 << 10  # characters
MOST_NOTEBOOK = 32 << 20  # with its outputs
MOST_CELLS = 2000
MOST_DEPTH = 100
TOO_DEEP = f"it is nested more than {MOST_DEPTH} levels deep"

_LINE_REST = r"(?:.*\\\n)*.*"
_ENVIRONMENT = re.compile(r"^( *)%(?:set_)?env +(\w+)[ =]+(.*)", re.MULTILINE)
_TIMED = re.compile(r"^( *)%time +", re.MULTILINE)
_MAGIC = re.compile(
    rf"^([ \t]*(?:\w+ *= *)?)(?:(?:!(?!=)|%%?[a-z]|pip3? install ){_LINE_REST}|[\w.]+\?\??$)",
    re.MULTILINE,
)
_CELL_MAGIC = re.compile(r"\s*%%(.*)")
_HOLDS_PYTHON = re.compile(r"(capture|time|prun)\b.*|(writefile|file) .*\.py\s*")
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_F_STRING, _FIELD = re.compile(r"\bf[\"'].*"), re.compile(r"\{[^{}]*\}")
_MAKES_A_JOB = re.compile(r"from_pretrained|peft|(Config|Arguments|Trainer)\(")


class Cell(NamedTuple):
    place: str  # what comes before a line's number in a message
    body: list[ast.stmt] | None  # None if it is not valid Python


def cells_in(path: Path, name: str) -> list[Cell]:
    """A script is one cell."""
    is_notebook = path.suffix.lower() == ".ipynb"
    if is_notebook:
        texts = _notebook_cells(read_text(path, MOST_NOTEBOOK), name)
    else:
        texts = {"": read_text(path, MOST_CODE)}
    cells = []
    for place, text in texts.items():
        try:
            cells.append(Cell(place, _parsed(text)))
        except (RecursionError, MemoryError):
            raise InvalidJob(f"{name}: {place}{TOO_DEEP}. Write the job as a job file.") from None
        except (SyntaxError, ValueError) as error:
            if not is_notebook or _MAKES_A_JOB.search(text):
                line, what = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
                raise InvalidJob(
                    f"{name}: {place}line {line}: {what}. Correct the Python there."
                ) from None
            cells.append(Cell(place, None))
    return cells


def _notebook_cells(text: str, name: str) -> dict[str, str]:
    try:
        cells = {
            f"cell {number}, ": with_plain_line_ends("".join(cell["source"]))
            for number, cell in enumerate(json.loads(text)["cells"], 1)
            if cell["cell_type"] == "code"
        }
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InvalidJob(
            f"{name}: this is not a whole notebook. Save it again, or export it as a script."
        ) from None
    if len(cells) > MOST_CELLS or sum(map(len, cells.values())) > MOST_CODE:
        raise InvalidJob(
            f"{name}: its code is over the limit of {MOST_CODE >> 10} KiB or {MOST_CELLS:,} cells. "
            "Give a copy with only the cells that set up training."
        )
    return {
        place: cell
        for place, cell in cells.items()
        if not (magic := _CELL_MAGIC.match(cell)) or _HOLDS_PYTHON.fullmatch(magic[1])
    }


def _parsed(text: str) -> list[ast.stmt]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the user's own escapes and literals
        with suppress(SyntaxError):
            return ast.parse(text).body
        with suppress(SyntaxError):
            return ast.parse(text := _without_magics(text)).body
        # Before Python 3.12, an f-string's fields cannot hold its own quotes.
        return ast.parse(_F_STRING.sub(lambda found: _FIELD.sub("{_}", found[0]), text)).body


def _without_magics(text: str) -> str:
    """Also without what copying from a page adds. Every line keeps its number."""
    text = textwrap.dedent(_FENCE.sub("", text.replace("\N{NO-BREAK SPACE}", " ")))
    text = _ENVIRONMENT.sub(
        lambda found: f"{found[1]}os.environ[{found[2]!r}] = {found[3].strip()!r}", text
    )
    return _MAGIC.sub(
        lambda found: f"{found[1]}get_ipython()" + "\n" * found[0].count("\n"),
        _TIMED.sub(r"\1", text),
    )
