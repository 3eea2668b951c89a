"""The data that a Python script loads with `datasets`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from perfmodel.readers.data.parts import NOT_TRAINED
from perfmodel.readers.scripts.python_flow import Flow, PastLimit
from perfmodel.readers.scripts.python_text import cells_in
from perfmodel.readers.scripts.python_values import Call
from perfmodel.spec.amount import Amount

_REWRITING = frozenset({"map", "filter", "select", "set_transform", "with_transform"})
_REWRITING_KEYS = frozenset({"formatting_func", "data_collator"})


def data_in(script: Path, usual: Amount) -> tuple[list[Any], Amount]:
    """Entries as a config would have them, and what the script does to their rows."""
    flow = Flow()
    if script.is_file():  # a pipe is read only once
        with suppress(PastLimit):
            flow.follow(cells_in(script, script.name))
    entries = [_entry(call) for call in flow.calls if call.name == "load_dataset"]
    trained = [each for each in entries if not NOT_TRAINED.match(str(each["split"]))]
    return trained, replace(
        usual,
        is_rewritten=any(
            call.name in _REWRITING or _REWRITING_KEYS & call.keywords.keys() for call in flow.calls
        ),
        pads_to_limit=any(call.keywords.get("padding") == "max_length" for call in flow.calls),
    )


def _entry(call: Call) -> dict[str, Any]:
    entry = {key: call.keywords.get(key) for key in ("data_files", "split")}
    entry["path"] = call.arguments[0] if call.arguments else call.keywords.get("path")
    if not isinstance(entry["data_files"] or entry["path"], str | list | dict):
        return {"split": entry["split"]}  # only the run knows it
    return entry
