"""Sources that were restated in the exchange form. A row may have `settings` and no job."""

from collections.abc import Callable

from perfmodel.runs.exchange import parse_run
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.importers import grpo
from perfmodel.runs.importers.common import Fields, section_of
from perfmodel.runs.tables import Row, each_row, json_rows
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.run import Run

_PHI3_SQUARE = (336 // 14) ** 2 // 4  # tokens of one crop
_PHI3_TRAINS_TOWER = {"trained": True, "adapters": True, "frozen": False}
_PHI3_SHARDINGS: dict[str, Fields] = {
    "ddp": {},
    "deepspeed zero 2": {"zero": 2, "engine": "deepspeed"},
}


def read(source: str, text: str, state: ImportState) -> list[Run]:
    def run_of(row: Row) -> Run | None:
        row.pop("text_only_job", None)  # a baseline, and no description of the run
        if row.get("job") is None and "settings" in row:
            mapped = _FROM_SETTINGS.get(source, lambda _: None)(row)
            if mapped is None:
                state.warnings[f"{source}: not imported: a row that has no job."] += 1
                return None
            row.update(mapped)
        return parse_run({**row, "source": source})

    rows = list(json_rows(text))
    if not rows:
        raise ValueError("there are no runs in this file. Check that it is the right one")
    return each_row(rows, run_of)


def _phi3_vision(row: Row) -> Fields:
    """An image is padded to all its crops, and the tower also sees it whole."""
    settings = section_of(row, "settings")
    same = ("seq_len", "micro_batch", "global_batch", "precision", "method", "attention")
    training = {key: settings[key] for key in (*same, "recompute")}
    padded = (settings.whole("max_crops") + 1) * _PHI3_SQUARE
    training |= {
        "lora_rank": settings.get("lora_rank"),
        "images": settings.number("images_per_sample"),
        "image_tokens": min(padded, settings.whole("seq_len")),
        "train_vision": settings.choice("vision_tower", _PHI3_TRAINS_TOWER),
    }
    job = {
        "framework": "transformers",
        "model": "phi-3-vision",
        "hardware": {"gpu": settings["gpu"], "gpus": settings.whole("gpus")},
        "training": training,
        "parallel": settings.choice("sharding", _PHI3_SHARDINGS),
    }
    assumed = ["training.image_tokens", *["training.lora_rank"] * ("lora_rank" in settings)]
    used_gib = section_of(row, "measured").optional("memory_gib") or 0
    is_full = used_gib >= find_gpu(str(settings["gpu"]))[0].memory_gib
    aside = {"memory": "the figure is the size of the card"} if is_full else {}
    return {"job": job, "assumed": assumed, "set_aside": aside}


_FROM_SETTINGS: dict[str, Callable[[Row], Fields | None]] = {
    "phi3-vision": _phi3_vision,
    "verl-logs": grpo.verl,
    "nemo-rl": grpo.nemo_rl,
}
