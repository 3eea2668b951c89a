"""What every importer needs: the record of a format, and a run made from a row's facts."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from perfmodel.runs.measured import in_plain_terms, measured_from
from perfmodel.runs.tables import Row
from perfmodel.spec.errors import shown
from perfmodel.spec.fields import flatten
from perfmodel.spec.resolve import resolve_fields
from perfmodel.spec.run import Label, Run

MIB_IN_GIB = 1 / 1024
MS = 1e-3
EVERY_LABEL: tuple[Label, ...] = ("speed", "memory", "outcome")

Fields = dict[str, Any]


class Importer(Struct, frozen=True):
    source: str
    marks: tuple[str, ...]  # words that all stand in a file of this format, and in no other
    read: Callable[[str], list[Run]]
    leaves_out: str = ""  # rows that no job can describe


def make_run(
    source: str,
    job: Fields,
    measured: Fields,
    assumed: Iterable[str] = (),
    set_aside: Mapping[Label, str] | None = None,
    **metadata: Any,
) -> Run:
    """A run without an id. `metadata["model"]`, by which models are held out, has a default."""
    resolved = resolve_fields(flatten(job)).job
    metadata.setdefault("model", resolved.model.name)
    return Run(
        id="",
        job=resolved,
        measured=in_plain_terms(measured_from(measured, metadata), resolved),
        source=source,
        assumed=tuple(dict.fromkeys(assumed)),
        set_aside=dict(set_aside or {}),
        metadata=msgspec.to_builtins({k: v for k, v in metadata.items() if v is not None}),
    )


def all_aside(reason: str) -> dict[Label, str]:
    return dict.fromkeys(EVERY_LABEL, reason)


def shape(
    name: str, family: str, layers: int, hidden: int, heads: int, ffn: int, vocab: int, **more: Any
) -> Fields:
    """The `model` section for a model that the catalogue need not hold."""
    sizes = {"layers": layers, "hidden": hidden, "heads": heads, "ffn": ffn, "vocab": vocab}
    return {"name": name, "family": family, **sizes, **more}


def gpt_shape(layers: int, hidden: int, heads: int, positions: int, **more: Any) -> Fields:
    """GPT-2's block and vocabulary at another size."""
    name = f"gpt-{layers}x{hidden}"
    return shape(name, "gpt", layers, hidden, heads, 4 * hidden, 50257, positions=positions, **more)


def section_of(row: Row, key: str) -> Row:
    section = row[key]
    if not isinstance(section, dict):
        raise ValueError(f"{key} is {shown(section)}. Write a JSON object")
    if twice := getattr(section, "key", None):
        raise ValueError(f"{shown(twice)} is given twice in {key}. Keep one")
    return Row(section)
