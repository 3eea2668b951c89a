"""Sources that were restated in the exchange form. A row may have `settings` and no job."""

from collections.abc import Callable, Mapping
from typing import Any

from perfmodel.runs.exchange import parse_run
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.importers.common import Fields
from perfmodel.runs.tables import parse_json
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.run import Run

_Row = Mapping[str, Any]
_PHI3_SQUARE = (336 // 14) ** 2 // 4  # tokens of one crop


def read(source: str, text: str, state: ImportState) -> list[Run]:
    runs = []
    for number, line in enumerate(text.splitlines(), 1):
        row = parse_json(line) if line.strip() else {}
        row.pop("text_only_job", None)  # a baseline, and no description of the run
        if row.get("settings") and source in _FROM_SETTINGS:
            row |= _FROM_SETTINGS[source](row)
        if row.get("job"):
            try:
                runs.append(parse_run({**row, "source": source}))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
        elif row:
            state.warnings[f"{source}: not imported: a row that has no job."] += 1
    return runs


def _phi3_vision(row: _Row) -> Fields:
    """An image is padded to all its crops, and the tower also sees it whole."""
    settings = row["settings"]
    same = ("seq_len", "micro_batch", "global_batch", "precision", "method", "attention")
    training = {key: settings.get(key) for key in (*same, "recompute", "lora_rank")}
    training |= {
        "images": settings["images_per_sample"],
        "image_tokens": min((settings["max_crops"] + 1) * _PHI3_SQUARE, settings["seq_len"]),
        "train_vision": settings["vision_tower"] != "frozen",
    }
    sharded = settings["sharding"] != "ddp"
    job = {
        "framework": "transformers",
        "model": "phi-3-vision",
        "hardware": {"gpu": settings["gpu"], "gpus": settings["gpus"]},
        "training": training,
        "parallel": {"zero": 2, "engine": "deepspeed"} if sharded else {},
    }
    assumed = ["training.image_tokens", *["training.lora_rank"] * ("lora_rank" in settings)]
    is_full = row["measured"]["memory_gib"] >= find_gpu(settings["gpu"])[0].memory_gib
    aside = {"memory": "the figure is the size of the card"} if is_full else {}
    return {"job": job, "assumed": assumed, "set_aside": aside}


_FROM_SETTINGS: dict[str, Callable[[_Row], Fields]] = {"phi3-vision": _phi3_vision}
