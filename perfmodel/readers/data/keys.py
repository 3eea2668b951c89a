"""What a framework's config says of its data, and of the amount of training."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from perfmodel.readers.config_keys import ConfigKeys, is_on
from perfmodel.readers.data.parts import in_dataset_info, parts_of, positive
from perfmodel.spec.amount import Amount


class _Keys(Struct, frozen=True, kw_only=True):
    """Each is keys joined by spaces, of which the first that has a value counts."""

    usual: Amount = Amount()  # the framework's habits and defaults
    data: str = ""
    epochs: str = ""
    steps: str = ""
    samples: str = ""
    tokens: str = ""
    packs: str = ""
    pads_to_limit: str = ""
    needs_no_padding: str = "padding_free batch_flattening group_by_length"
    held_out: str = ""  # a share of the rows, or their number
    most_rows: str = ""  # of each data set


_IN_BLOCKS = Amount(packs=True, long_rows="split")  # pre-training joins its texts, and cuts blocks
_TRL = _Keys(
    usual=Amount(epochs=3),
    data="datasets dataset_mixture.datasets train_file data_path dataset_name",
    epochs="num_train_epochs num_epochs",
    steps="max_steps max_train_steps",
    packs="packing",
    pads_to_limit="pad_to_max_length",
    held_out="dataset_mixture.test_split_size test_split_size",
    most_rows="max_train_samples",
)
_SWIFT = replace(
    _TRL,
    usual=Amount(epochs=3, long_rows="dropped", held_out_rounds_up=False),
    data="dataset",
    held_out="split_dataset_ratio",
)
_TORCHTITAN = _Keys(usual=_IN_BLOCKS, steps="training.steps")
_BY_FORMAT = {
    **dict.fromkeys(("trl", "python", "unsloth"), _TRL),
    "trainer": replace(_TRL, usual=Amount(epochs=3, is_rewritten=True)),
    "axolotl": _Keys(
        usual=Amount(epochs=1, remainder="last step", long_rows="dropped", multiple=64),
        data="datasets",
        epochs="num_epochs",
        steps="max_steps",
        packs="sample_packing",
        pads_to_limit="pad_to_sequence_len reward_model",
        held_out="val_set_size",
    ),
    "llama-factory": replace(
        _TRL,
        usual=Amount(epochs=3, multiple=8),
        data="dataset",
        packs="packing neat_packing",
        held_out="val_size",
        most_rows="max_samples",
    ),
    "llama-factory-v1": replace(_TRL, data="train_dataset"),
    "swift": _SWIFT,
    "swift-megatron": replace(
        _SWIFT,
        usual=replace(_SWIFT.usual, epochs=None, remainder="last dropped"),
        epochs="num_train_epochs max_epochs",
        steps="train_iters",
    ),
    "torchtune": _Keys(
        usual=Amount(remainder="dropped"),
        data="dataset.data_files dataset.data_files.train dataset dataset.source",
        epochs="epochs",
        packs="dataset.packed",
    ),
    "litgpt": _Keys(
        usual=Amount(steps_only_cap=True, remainder="last dropped", held_out_rounds_up=False),
        data="data.init_args.json_path data.json_path",
        epochs="train.epochs",
        steps="train.max_steps",
        tokens="train.max_tokens",
        held_out="data.init_args.val_split_fraction data.val_split_fraction",
    ),
    # It settles its micro-batches by the limits, and may fill them with more of the short samples.
    "verl": _Keys(
        usual=Amount(epochs=30, steps_only_cap=True, steps_are_rounds=True, pads_to_limit=True),
        data="data.train_files",
        epochs="trainer.total_epochs",
        steps="trainer.total_training_steps",
        most_rows="data.train_max_samples",
    ),
    "megatron": _Keys(usual=_IN_BLOCKS, steps="train_iters", samples="train_samples"),
    "megatron-bridge": _Keys(
        usual=_IN_BLOCKS,
        steps="train_iters train.train_iters",
        samples="train_samples train.train_samples",
    ),
    "torchtitan": _TORCHTITAN,
    "torchtitan-json": _TORCHTITAN,
    "nanotron": _Keys(usual=_IN_BLOCKS, steps="tokens.train_steps"),
}
_SYSTEM = ("system", "default_system", "default_system_message", "dataset.new_system_prompt")


def amount_of(config: ConfigKeys) -> Amount:
    """A value that is no number is left for the framework to refuse."""
    home, values = config.sources[0], config.values
    keys = _BY_FORMAT.get(home.format, _Keys())

    def first(names: str) -> Any:
        return next((values[name] for name in names.split() if name in values), None)

    def on(names: str) -> bool:
        return any(is_on(values.get(name)) for name in names.split())

    usual, named = keys.usual, first(keys.data)
    if home.format == "llama-factory" and named:
        named = in_dataset_info(named, str(values.get("dataset_dir", "data")), home)
    elif home.format in ("python", "unsloth") and home.path:
        from perfmodel.readers.data.in_scripts import data_in

        named, usual = data_in(home.path, usual)
    elif split := values.get("dataset.split") or values.get("dataset_train_split"):
        named = {"path": named, "split": split} if isinstance(named, str) else named
    entries = named if isinstance(named, list) else []
    systems = [*map(values.get, _SYSTEM), *(_under(entries, "system_prompt"))]
    amount = replace(
        usual,
        parts=tuple(parts_of(named, home, positive(first(keys.most_rows)) or math.inf)),
        columns=frozenset(_words([entries, first("dataset_text_field dataset.column")])),
        system_bytes=max(len(str(text or "").encode(errors="replace")) for text in systems),
        held_out=positive(first(keys.held_out)) or 0.0,
        epochs=positive(first(keys.epochs)) or usual.epochs,
        steps=positive(first(keys.steps)),
        steps_an_epoch=positive(values.get("max_steps_per_epoch")) or math.inf,
        remainder="batch dropped" if on("dataloader_drop_last") else usual.remainder,
        samples=positive(first(keys.samples)),
        tokens=positive(first(keys.tokens)),
        packs=usual.packs or on(keys.packs) or any(map(is_on, _under(entries, "packed"))),
        pads=not on(keys.needs_no_padding),
        pads_to_limit=usual.pads_to_limit or on(keys.pads_to_limit),
        multiple=math.ceil(positive(values.get("pad_to_multiple_of")) or usual.multiple),
    )
    return _with_long_rows(amount, values, entries)


def _with_long_rows(amount: Amount, values: Mapping[str, Any], entries: list[Any]) -> Amount:
    """What becomes of a sample that is over the limit."""
    is_pretraining = values.get("stage") == "pt" and is_on(values.get("packing", True))
    is_wrapped = amount.packs and values.get("packing_strategy") == "wrapped"
    if is_pretraining or is_wrapped or "block_size" in values or "train.max_tokens" in values:
        return replace(amount, packs=True, long_rows="split")
    strategy = values.get("excess_length_strategy") or values.get("truncation_strategy")
    if strategy == "split" or "completion" in _under(entries, "type"):
        return replace(amount, long_rows="split")
    if strategy in ("truncate", "left", "right"):
        return replace(amount, long_rows="cut")
    filters = is_on(values.get("data.filter_overlong_prompts"))
    return replace(amount, long_rows="dropped") if filters else amount


def _under(entries: list[Any], key: str) -> Iterator[Any]:
    """The values of a key, in some mappings and in those that they hold."""
    for entry in entries:
        if isinstance(entry, Mapping):
            yield from [entry[key]] if key in entry else []
            yield from _under(list(entry.values()), key)


def _words(value: Any) -> Iterator[str]:
    """Any of them may name a column."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        yield from (word for item in items for word in _words(item))
    elif isinstance(value, str):
        yield value
