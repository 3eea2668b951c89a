"""How a log ends: the error that killed the run, its figures, and where and when it came."""

import gzip
import io
import re
import zlib
from contextlib import suppress
from typing import BinaryIO, Literal

from msgspec import Struct

from perfmodel.readers.printed import plain_log
from perfmodel.spec.files import as_text
from perfmodel.spec.run import GIB

# device: PyTorch's allocator said so. driver: another library did, with no figures.
# cublas: it says the same of a bad index. killed: SIGKILL, the kernel's answer to full RAM.
Kind = Literal["device", "driver", "cublas", "vllm", "host", "killed"]
Place = Literal["loading", "evaluation", "generation", "loss", "backward", "optimizer", "forward"]

_HEAD_BYTES, _TAIL_BYTES = 1 << 20, 4 << 20
_KINDS: dict[Kind, str] = {
    "vllm": r"Free memory on device .{0,60} on startup is less|Available KV cache memory: -"
    r"|No available memory for the cache blocks|larger than the available KV cache memory"
    r"|larger than the maximum number of tokens that can be stored in KV cache",
    "device": r"(CUDA|HIP|NPU|XPU|MUSA) out of memory|OutOfMemoryError: Allocation on device",
    "driver": r"(CUDA|HIP)( driver)? [Ee]rror(:|\s\[CUDA\]:) out of memory"
    r"|cudaErrorMemoryAllocation"
    r"|Cuda failure( 2)? 'out of memory'|Triton Error \[\w+\]: out of memory|Failed to CUDA calloc",
    "host": r"can't allocate memory|Cannot allocate memory|^(\[rank\d+\]: )?MemoryError\b"
    r"|std::bad_alloc|[Oo]om[-_]kill|Out of memory: Kill|OOMKilled|running low on memory"
    r"|task \d+: Out Of Memory|DefaultCPUAllocator: not enough memory",
    "cublas": r"CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
    "killed": r"exitcode *: -9\b|Signal 9 \(SIGKILL\)|return code = -9\b|killed by signal: Killed"
    r"|signal SIGKILL|Signals\.SIGKILL|(^|\d )Killed\b",
}
_ENDED_BY_HAND = re.compile(r"CANCELLED AT|DUE TO (TIME LIMIT|PREEMPTION)|KeyboardInterrupt")
# By the functions and files of the traceback. The first that is found wins.
_PLACES: dict[Place, str] = {
    "evaluation": r"in (evaluate|evaluation_loop|prediction_step|validation_step|validate|do_eval"
    r"|evaluate_and_print_results|_run_evaluate|_evaluate)$",
    "generation": r"[/\\]vllm[/\\]|in (generate|_generate|generate_sequences|wake_up)$",
    "loading": r"in (from_pretrained|_load_pretrained_model|_load_state_dict_into_meta_model"
    r"|load_state_dict|load_checkpoint|_load_from_checkpoint|load_model|_move_model_to_device"
    r"|prepare_model_for_kbit_training|caching_allocator_warmup|_apply|prepare_model)$",
    "optimizer": r"[/\\]optim[/\\]|in (_init_group|init_state|initialize_optimizer_states)$",
    "loss": r"in \w*(cross_entropy|[Ll]oss|log_softmax)(?<!compute_loss)$|logits",
    "backward": r"in (backward|_engine_run_backward)$",
    "forward": r"in forward$",
}
_TRACEBACK, _LONGEST_TRACEBACK = "Traceback (most recent call last)", 40_000
_GZIP = b"\x1f\x8b"
_STEPS_OF_LIFE = 3
_RANK = re.compile(r"^(?:\[(?:rank|default)\d+\]: ?)+|^ *\d+: ")  # torchrun's, and srun's
# As rich and IPython print one.
_OTHER_FRAME = re.compile(r"^(?:│ |File )?(\S+\.py)(?::\d+,?)? in (?:\w+\.)*(\w+).*", re.MULTILINE)
_SIZE = r"(\d{1,12}(?:[.,]\d+)?) ?([KMG]i?B|bytes)"
_UNITS = {"b": 1, "K": 1 << 10, "M": 1 << 20, "G": GIB}
_FIGURES = {
    "tried": (rf"[Tt]ried to allocate {_SIZE}",),
    "total": (rf"total capaci?ty of {_SIZE}", rf"{_SIZE} total capacity", rf"/{_SIZE}\) on start"),
    "free": (rf"{_SIZE} (?:is )?free",),
    "allocated": (rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",),
    "unallocated": (rf"{_SIZE} is reserved by PyTorch but",),
    "reserved": (rf"{_SIZE} reserved in total",),
    "own": (rf"this process has {_SIZE}",),
}
_PROCESS = re.compile(rf"Process \w+ has {_SIZE}")
_MESSAGE_CHARACTERS = 1500  # a terminal may have wrapped it over several lines
_STEP = re.compile(
    r"^(?:\[rank\d+\]: ?)? *\d+%\|[^|\n]*\| *(\d{1,12})/\d+ \[|\biteration:? +(\d{1,12}) ?/"
    r"|\bstep: +(\d{1,12}) ",
    re.MULTILINE,
)


class Ending(Struct, frozen=True, kw_only=True):
    """Sizes are in bytes, and None where the message has none."""

    kind: Kind
    message: str
    place: Place | None
    step: int | None  # the last that the log shows as done
    tried: float | None = None
    total: float | None = None
    free: float | None = None
    allocated: float | None = None
    reserved: float | None = None
    process: float | None = None  # all that the process held, PyTorch's or not


def ends_of(raw: BinaryIO) -> str:
    """The start and the end of a log of any size. Even counts of bytes keep UTF-16 whole."""
    head, tail = raw.read(_HEAD_BYTES), b""
    if head.startswith(_GZIP) and raw.seekable():
        raw.seek(0)
        head, tail = _unpacked_ends(raw)
    elif raw.seekable():
        raw.seek(max(raw.seek(0, io.SEEK_END) - _TAIL_BYTES, len(head)) // 2 * 2)
        tail = raw.read() if len(head) == _HEAD_BYTES else b""
    else:
        while chunk := raw.read(_TAIL_BYTES):
            tail = tail[-_TAIL_BYTES:] + chunk
    with as_text(io.BufferedReader(io.BytesIO(head + tail)), errors="replace") as stream:
        return plain_log(stream.read())


def _unpacked_ends(raw: BinaryIO) -> tuple[bytes, bytes]:
    """A file that is cut off counts as far as it goes."""
    kept = bytearray()
    with suppress(EOFError, zlib.error, gzip.BadGzipFile), gzip.GzipFile(fileobj=raw) as unpacked:
        while chunk := unpacked.read1(_HEAD_BYTES):
            kept += chunk
            if len(kept) > _HEAD_BYTES + 2 * _TAIL_BYTES:
                del kept[_HEAD_BYTES : _HEAD_BYTES + _TAIL_BYTES]
    return bytes(kept[:_HEAD_BYTES]), bytes(kept[_HEAD_BYTES:])


def _steps(text: str) -> list[tuple[int, int]]:
    return [(match.start(), int(max(match.groups("")))) for match in _STEP.finditer(text)]


def _since_training(text: str) -> int:
    """Where training last went on. A closing progress bar, or another rank, may add a step."""
    steps = _steps(text)
    moved = [at for (at, step), (_, before) in zip(steps[1:], steps, strict=False) if step > before]
    return moved[-_STEPS_OF_LIFE] if len(moved) >= _STEPS_OF_LIFE else 0


def error_of(text: str) -> str | None:
    """Of the first traceback that training did not get past: a launcher's own comes later."""
    losses = [match.start() for match in re.finditer(r"\{'loss': ", text)][-_STEPS_OF_LIFE:]
    _, found, rest = text[max([_since_training(text), *losses[:1]]) :].partition(_TRACEBACK)
    lines = (_RANK.sub("", line) for line in rest.splitlines()[1:])
    return next((line[:300] for line in lines if line[:1].isalpha()), "") if found else None


def ending_of(text: str) -> Ending | None:
    """An error that training got past ended nothing. Of several ranks' errors, the first counts."""
    steps, start = _steps(text), _since_training(text)
    for kind, pattern in _KINDS.items():
        found = re.compile(pattern, re.MULTILINE).search(text, start)
        if found and not (kind == "killed" and _ENDED_BY_HAND.search(text, start)):
            at = found.start()
            said = " ".join(text[at : at + _MESSAGE_CHARACTERS].split(_TRACEBACK)[0].split())
            return Ending(
                kind=kind,
                message=text[text.rfind("\n", 0, at) + 1 : text.find("\n", at)].strip(),
                place=_place(text[max(at - _LONGEST_TRACEBACK, 0) : at]),
                step=next((step for where, step in reversed(steps) if where < at), None),
                **_figures(said),
            )
    return None


def _place(before: str) -> Place | None:
    if rank := _RANK.match(before.rpartition("\n")[2]):  # the ranks' lines come mixed
        before = "\n".join(line for line in before.splitlines() if line.startswith(rank[0]))
    frames = _OTHER_FRAME.sub(r'File "\1", in \2', before.rpartition(_TRACEBACK)[2])
    frames = "\n".join(map(str.rstrip, frames.splitlines()))
    if 'File "' not in frames:
        return None
    frames = frames[frames.index('File "') :]
    innermost = frames[frames.rindex('File "') :]
    for place, pattern in _PLACES.items():
        if re.search(pattern, innermost if place == "loss" else frames, re.MULTILINE):
            return place
    return None


def _figures(message: str) -> dict[str, float | None]:
    message = "out of memory".join(message.split("out of memory")[:2])  # not the next rank's
    sizes = {
        name: _bytes(*match.groups())
        for name, patterns in _FIGURES.items()
        for pattern in patterns
        if (match := re.search(pattern, message))
    }
    if "allocated" in sizes and "unallocated" in sizes:
        sizes["reserved"] = sizes["allocated"] + sizes["unallocated"]
    # In a container the process is listed among the others: it is the least that holds its cache.
    listed = [_bytes(*match) for match in _PROCESS.findall(message)]
    holding = [size for size in listed if size >= sizes.get("reserved", 0)]
    named = ("tried", "total", "free", "allocated", "reserved")
    return {name: sizes.get(name) for name in named} | {
        "process": sizes.get("own") or min(holding, default=None)
    }


def _bytes(number: str, unit: str) -> float:
    return float(number.replace(",", ".")) * _UNITS[unit[0]]
