"""Tracked runs whose parameters are all the settings of a framework, which its reader then reads.

The Trainer's callbacks log `TrainingArguments.to_dict()` over the model's `config.to_dict()`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.formats import JOB, format_of, section_of
from perfmodel.readers.frameworks.trainer import is_unpacked
from perfmodel.readers.hf.config import model_fields
from perfmodel.readers.merge import ACCUM, GLOBAL, GPUS, MICRO, SEQ_LEN, whole_number
from perfmodel.readers.model_choice import NAME, shape_draft
from perfmodel.readers.printed import dump_sources, printed_value
from perfmodel.readers.read import read
from perfmodel.readers.source import Source
from perfmodel.runs.column_names import SPEEDS
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.logs import trainer
from perfmodel.runs.logs.agreement import agreed, batch_fields
from perfmodel.runs.logs.figures import figures_of, run_of
from perfmodel.runs.logs.reading import Reading
from perfmodel.spec.draft import Draft
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.fields import flatten
from perfmodel.spec.models import find_model
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.run import Run

_WHERE = "its parameters"
_METHOD = "training.method"
_BATCH = "per_device_train_batch_size"
_TRL_MARKS = {"packing", "dataset_text_field", "loss_type"}
_GENERATION_LENGTH = 20  # `max_length` in every model's config before transformers 5
# What axolotl's YAML calls the arguments that it hands to the Trainer.
_AXOLOTL_KEYS = {
    _BATCH: "micro_batch_size",
    "max_length": "sequence_len",
    "max_seq_length": "sequence_len",
    "optim": "optimizer",
}
_PEFT_KEYS = {
    "r": "lora_r",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
}


def dump_format(cells: Mapping[str, str]) -> str | None:
    """None for parameters that were chosen by hand: they are read as columns."""
    if _BATCH in cells and cells.keys() & {"output_dir", "_name_or_path"}:
        return "axolotl" if "sample_packing" in cells else "trl"
    is_megatron = {"make_vocab_size_divisible_by", "seq_length"} <= cells.keys()
    return format_of(dict.fromkeys(cells)) if is_megatron else None


def run_of_dump(
    kind: str, cells: Mapping[str, str], told: Mapping[str, Any], gpus: str, state: ImportState
) -> Run:
    """`told` is what other columns and the flags give, as a run in the exchange form.

    `gpus` is the count to use if nothing else tells.
    """
    settings, hints = _nested(cells), flatten(told["job"])
    reading = trainer.of_metrics(lambda key: _values(cells, key))
    model = _model(settings, hints)
    sources = dump_sources(_WHERE, kind, _as_config(kind, settings))
    draft = read([Source("the job", JOB, hints), *sources], model)
    if SEQ_LEN not in draft.origins and SEQ_LEN not in hints:
        raise ValueError(f"no length was logged. Give it with --set {SEQ_LEN}=N")
    if GPUS not in draft.fields and (count := _replicas(reading, draft) or gpus):
        draft.fields[GPUS] = count
    resolved = resolve_draft(draft)
    warnings = [*resolved.warnings, *resolved.unmodelled]
    job = agreed(resolved.job, batch_fields(reading, resolved.job), [GLOBAL], warnings)
    figures = dict(told["measured"])
    if figures.get("outcome", "ok") == "ok":
        if not any(f"measured.{key}" in SPEEDS for key in figures):
            figures = figures_of(reading, job, is_unpacked(draft), warnings) | figures
        if figures.keys() <= {"outcome"}:  # MLflow also marks a script that raised as finished
            raise ValueError("it logged no speed and no memory. Name their columns with --map")
    run = run_of(figures, reading, job, draft.fields, is_unpacked(draft))
    if _BATCH in cells and job.training.method == "full" and _METHOD not in hints:
        run = replace(run, assumed=(*run.assumed, _METHOD))
        warnings.append(
            "Runs that log no adapters are taken to train all weights, and the Trainer logs none "
            f"to MLflow. If they had some, add --set {_METHOD}=lora --set training.lora_rank=N."
        )
    state.warnings.update(warnings)
    state.defaults.update(resolved.assumptions)
    return run


def _nested(cells: Mapping[str, str]) -> dict[str, Any]:
    """W&B, and MLflow if asked to, joins nested keys with dots."""
    settings: dict[str, Any] = {}
    for column, cell in cells.items():
        *sections, key = column.split(".")
        section = settings
        for name in sections:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[key] = printed_value(cell)
    return settings


def _values(cells: Mapping[str, str], key: str) -> list[float]:
    """W&B's callback puts `train/` before a metric's name."""
    found = (cell for name, cell in cells.items() if re.fullmatch(f"(train/)?{key}", name))
    return [value for value in map(printed_value, found) if isinstance(value, int | float)]


def _model(settings: Mapping[str, Any], hints: Mapping[str, Any]) -> dict[str, Any]:
    """The catalogue's model of that name, or else the logged shape: a path means nothing here."""
    name = str(settings.get("_name_or_path") or "")
    if not find_model(name):
        with suppress(InvalidJob):
            shape = shape_draft(model_fields(settings, _WHERE)).fields
            return shape | ({NAME: name} if name else {})
    return {NAME: name} if name and (find_model(name) or NAME not in hints) else {}


def _as_config(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    config = dict(settings)
    if config.get("max_length") == _GENERATION_LENGTH and not _TRL_MARKS & config.keys():
        del config["max_length"]
    adapters = section_of(section_of(config, "peft_config"), "default")
    config |= {ours: adapters[key] for key, ours in _PEFT_KEYS.items() if key in adapters}
    quantization = section_of(config, "quantization_config")
    bits = {key: True for key in ("load_in_4bit", "load_in_8bit") if quantization.get(key)}
    bits |= {"load_in_4bit": True} if config.get("qlora") else {}  # axolotl's mark
    if adapters or bits:  # quantised weights train only through adapters
        config |= {
            "use_peft": True,
            "adapter": "qlora" if "load_in_4bit" in bits else "lora",
            **bits,
        }
    if kind == "axolotl":
        config |= {ours: config[key] for key, ours in _AXOLOTL_KEYS.items() if key in config}
    if not config.get("fsdp"):  # its defaults are logged all the same
        config.pop("fsdp_config", None)
    return config


def _replicas(reading: Reading, draft: Draft) -> int | None:
    """The Trainer logs no count of GPUs, but its two rates give the samples of a step."""
    if not reading.samples_per_step:
        return None
    each = (whole_number(draft.fields, MICRO) or 1) * (whole_number(draft.fields, ACCUM) or 1)
    return max(round(sum(reading.samples_per_step) / 2 / each), 1)
