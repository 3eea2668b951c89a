"""The config that a framework prints at the start of its log."""

import ast
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perfmodel.readers.formats import JOB
from perfmodel.readers.source import Source
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import as_text, opened, with_plain_line_ends

MAX_BYTES = 256 << 20

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPARSED = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
# `_print_args` in Megatron-LM's arguments.py. A launcher may put a rank before each line.
_ARGUMENT = re.compile(r"(?:^|:) *([A-Za-z]\w*)(?: \.+|(?<=\w{48}) ) (.*)", re.MULTILINE)
_PADDED_VOCAB = re.compile(r"padded vocab \(size: \d+\) .{0,40}?\(new size: (\d{1,9})\)")
# The flags that are printed as their opposites.
_NEGATIONS = {
    "add_bias_linear": "disable_bias_linear",
    "add_position_embedding": "no_position_embedding",
    "gradient_accumulation_fusion": "no_gradient_accumulation_fusion",
}
_RECOMPUTING = ("recompute_granularity", "checkpoint_activations", "moe_layer_recompute")
_ENUM = re.compile(r"[A-Z][a-z]+[A-Z]\w+\.(\w+)")
# `load_cfg` in axolotl's cli/config.py, and `DistributedTrainer` in nanotron's trainer.py.
_AXOLOTL = re.compile(r"\bconfig:\n(?P<rank>.{0,40})\{\n")
_NANOTRON = re.compile(r"\]: (?P<line>Config\(general=.*| {7,}\S.*)")
# `pprint` in verl's trainer/main_ppo.py. Ray puts its worker's name before each line.
_VERL = "{'actor_rollout_ref':"
_OTHER_WORKER = re.compile(r"\([^()]{0,80}pid=\d+.*")  # its line may follow without a break
_OBJECT = re.compile(r"<(?:\w+\.)*(\w+)[^<>]*>")
_ENGINES = {
    "OneForwardOneBackwardPipelineEngine": "1f1b",
    "AllForwardAllBackwardPipelineEngine": "afab",
}


def log_text(path: Path) -> str:
    """Logs hold colours, backspaces and the torn lines of several ranks, so little is refused."""
    with opened(path) as raw, as_text(raw, errors="replace") as stream:
        text = stream.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InvalidJob(
            f"{path}: the log is over the limit of {MAX_BYTES >> 20} MiB. Its start is enough."
        )
    return plain_log(text)


def plain_log(text: str) -> str:
    text = with_plain_line_ends(text).replace("\N{NO-BREAK SPACE}", " ")
    return _COLOUR.sub("", text).strip() + "\n"


def printed_sources(text: str, path: Path) -> list[Source]:
    """The last config in a log, if it has one."""
    parsers = {"megatron": _megatron, "axolotl": _axolotl, "nanotron": _nanotron, "verl": _verl}
    for kind, parse in parsers.items():
        try:
            data = parse(text)
        except _UNPARSED:  # torn by another rank's output
            continue
        if data:
            return dump_sources(str(path), kind, data, path.absolute())
    return []


def dump_sources(
    name: str, kind: str, data: Mapping[str, Any], path: Path | None = None
) -> list[Source]:
    """A framework's settings with all its defaults, and then what only its launch settled."""
    launch = {"hardware.gpus": data["world_size"]} if data.get("world_size") else {}
    if kind == "megatron":
        data = _as_flags(data)
        if _RECOMPUTING[0] in data and not any(map(data.get, _RECOMPUTING)):
            launch["training.recompute"] = "none"
    elif kind == "axolotl":
        data = {key: value for key, value in data.items() if key != "device_map"}  # always set
    return [Source(name, kind, data, path, is_dump=True), Source(name, JOB, launch, path)]


def printed_value(text: str) -> Any:
    """What `str` or JSON has made text of."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except _UNPARSED:
            continue
    return member[1] if (member := _ENUM.fullmatch(text)) else text


def _as_flags(data: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron-LM's arguments, less the defaults of the features that are off."""
    unused = ["grpo_group_size"] * (not data.get("perform_rl_step"))
    unused += ["zero_stage"] * (not data.get("deepspeed"))
    if not data.get("num_experts"):
        unused += [key for key in data if key.startswith(("moe_", "expert_tensor_"))]
    flags = {key: value for key, value in data.items() if key not in unused}
    if isinstance(experts := data.get("num_experts"), list):  # in DeepSpeed's fork
        flags["num_experts"] = next(iter(experts), None)
    return flags | {flag: True for key, flag in _NEGATIONS.items() if data.get(key) is False}


def _megatron(text: str) -> dict[str, Any]:
    before, end, after = text.rpartition("- end of arguments -")
    block = before.rpartition("- arguments -")[2] if end else ""
    data = {key: printed_value(value.strip()) for key, value in _ARGUMENT.findall(block)}
    if data and (vocab := _PADDED_VOCAB.search(after)):  # known once the tokenizer is built
        data["padded_vocab_size"] = int(vocab[1])
    return data


def _axolotl(text: str) -> dict[str, Any]:
    for start in reversed(list(_AXOLOTL.finditer(text))):
        rest = text[start.end("rank") :].replace("\n" + start["rank"], "\n")
        data: dict[str, Any] = json.JSONDecoder().raw_decode(rest)[0]
        if "base_model" in data:
            return data
    return {}


def _nanotron(text: str) -> dict[str, Any]:
    start = text.rfind("]: Config(general=")
    if start < 0:
        return {}
    printed = "\n".join(_NANOTRON.findall(text[start:].partition("Model Config:")[0]))
    printed = _OBJECT.sub(lambda found: repr(_ENGINES.get(found[1], found[1])), printed)
    return dict(_plain(ast.parse(printed, mode="eval").body))


def _verl(text: str) -> dict[str, Any]:
    before, start, after = text.rpartition(_VERL)
    worker = re.escape(before.rpartition("\n")[2][-200:])
    printed, depth = [], 0
    for line in re.finditer(rf"\A.*|(?<=\n{worker}) +[^\sA-Za-z].*", start and start + after):
        printed.append(own := _OTHER_WORKER.sub("", line[0]))
        if not (depth := depth + own.count("{") - own.count("}")):
            break
    return dict(ast.literal_eval("\n".join(printed))) if start else {}


def _plain(node: ast.expr) -> Any:
    """A printed dataclass as data. It is parsed, and never run."""
    if isinstance(node, ast.Call):
        return {keyword.arg: _plain(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Attribute):  # torch.bfloat16
        return node.attr
    return printed_value(ast.unparse(node))
