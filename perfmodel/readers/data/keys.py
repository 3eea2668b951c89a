"""What a framework's config says of its data, and of the amount of training."""

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from perfmodel.readers.config_keys import ConfigKeys, is_on
from perfmodel.readers.source import Source, find_named
from perfmodel.spec.amount import Amount
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import read_text
from perfmodel.spec.values import as_float

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
_NOT_ROWS = ("dataset_info", "dataset_dict", "state.json", "readme", "license")
_NOT_TRAINED = ("test", "valid", "val.", "val-", "val_", "dev.", "eval")


class _Keys(Struct, frozen=True, kw_only=True):
    """Each is keys joined by spaces, of which the first that has a value counts."""

    data: str = ""
    epochs: str = ""
    usual_epochs: float | None = None
    steps: str = ""
    steps_only_cap: bool = False  # the epochs end it if they end first
    samples: str = ""
    tokens: str = ""
    packs: str = ""
    pads: str = ""  # every sample, to the limit
    needs_no_padding: str = ""
    held_out: str = ""  # a share of the rows, or their number
    most_rows: str = ""


_TRAINER = _Keys(
    data="datasets dataset_name train_file data_path",
    epochs="num_train_epochs",
    usual_epochs=3,
    steps="max_steps",
    packs="packing",
    pads="pad_to_max_length",
    needs_no_padding="padding_free group_by_length",
)
_BY_FORMAT = {
    "trl": _TRAINER,
    "trainer": _TRAINER,
    "axolotl": _Keys(
        data="datasets",
        epochs="num_epochs",
        usual_epochs=1,
        steps="max_steps",
        steps_only_cap=True,
        packs="sample_packing",
        pads="pad_to_sequence_len",
        needs_no_padding="batch_flattening group_by_length",
        held_out="val_set_size",
    ),
    "llama-factory": _Keys(
        data="dataset",
        epochs="num_train_epochs",
        usual_epochs=3,
        steps="max_steps",
        packs="packing neat_packing",
        needs_no_padding="group_by_length",
        held_out="val_size",
        most_rows="max_samples",
    ),
    "swift": _Keys(
        data="dataset",
        epochs="num_train_epochs",
        usual_epochs=3,
        steps="max_steps train_iters",
        packs="packing",
        needs_no_padding="padding_free group_by_length",
        held_out="split_dataset_ratio",
    ),
    "torchtune": _Keys(data="dataset.data_files", epochs="epochs", packs="dataset.packed"),
    "litgpt": _Keys(
        data="data.init_args.json_path",
        epochs="train.epochs",
        steps="train.max_steps",
        steps_only_cap=True,
        tokens="train.max_tokens",
    ),
    "megatron": _Keys(steps="train_iters", samples="train_samples"),
    "torchtitan": _Keys(steps="training.steps"),
    "nanotron": _Keys(steps="tokens.train_steps"),
}


def amount_of(config: ConfigKeys) -> Amount:
    """A value that is no number is left for the framework to refuse."""
    keys, values = _BY_FORMAT.get(config.sources[0].format, _Keys()), config.values

    def first(names: str) -> Any:
        return next((values[name] for name in names.split() if name in values), None)

    def number(names: str) -> float | None:
        with suppress(ValueError):
            return found if 0 < (found := as_float(first(names))) < 1e18 else None
        return None

    def on(names: str) -> bool:
        return any(is_on(values.get(name)) for name in names.split())

    named, home = first(keys.data), config.sources[0]
    if home.format == "llama-factory" and named:
        named = _in_dataset_info(str(named), str(values.get("dataset_dir", "data")), home)
    names = list(_names(named))
    return Amount(
        files={name: files_of(name, home) for name in names},
        columns=frozenset(_words([named, first("dataset_text_field dataset.column")])),
        epochs=number(keys.epochs) or keys.usual_epochs,
        steps=number(keys.steps),
        steps_only_cap=keys.steps_only_cap,
        samples=number(keys.samples),
        tokens=number(keys.tokens),
        packs=on(keys.packs),
        pads_to_limit=on(keys.pads),
        pads=not on(keys.needs_no_padding),
        held_out=number(keys.held_out) or 0.0,
        most_rows=number(keys.most_rows),
    )


def files_of(name: str, home: Source | None) -> list[Path]:
    """A file, a pattern, or a folder's training split. Empty if the data is not here."""
    if path := find_named(name, home):
        return [path]
    for root in dict.fromkeys([Path(), (home and home.folder) or Path()]):
        place = root / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
        pattern = f"{glob.escape(str(place))}/**/*" if os.path.isdir(place) else str(place)  # noqa: PTH112
        with suppress(ValueError, OSError):
            found = [Path(each) for each in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
            if files := [each.absolute() for each in found if _is_training_data(each, place)]:
                return files
    return []


def _is_training_data(path: Path, folder: Path) -> bool:
    parts = path.relative_to(folder).parts if path.is_relative_to(folder) else path.parts[-1:]
    is_other = any(part.lower().startswith((*_NOT_ROWS, *_NOT_TRAINED)) for part in parts)
    return path.name.lower().removesuffix(".gz").endswith(SUFFIXES) and not is_other


def _names(named: Any) -> Iterator[str]:
    """From a name, a list of them, or entries such as axolotl's."""
    if isinstance(named, Mapping):
        keys = ("data_files", "train", "file_name", "path")
        yield from _names(next((named[key] for key in keys if named.get(key)), "a data set"))
    elif isinstance(named, list):
        yield from (name for item in named for name in _names(item))
    elif isinstance(named, str):
        yield named


def _words(value: Any) -> Iterator[str]:
    """Any of them may name a column."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        yield from (word for item in items for word in _words(item))
    elif isinstance(value, str):
        yield value


def _in_dataset_info(names: str, folder: str, home: Source) -> list[Any]:
    """LLaMA-Factory's names stand for entries of a file in its data folder."""
    path, entries = find_named(f"{folder}/dataset_info.json", home), {}
    with suppress(InvalidJob, ValueError, TypeError):
        entries = dict(json.loads(read_text(path))) if path else {}
    found: list[Any] = []
    for name in map(str.strip, names.split(",")):
        entry = entries.get(name)
        if path and isinstance(entry, dict) and "file_name" in entry:
            found.append(entry | {"file_name": str(path.parent / str(entry["file_name"]))})
        else:
            found.append(name)
    return found
