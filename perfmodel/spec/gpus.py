"""The catalogue of GPUs, found by any usual spelling."""

import re
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from perfmodel.spec.catalogue import rows_of
from perfmodel.spec.errors import InvalidJob, either, nearest, shown
from perfmodel.spec.gpu import Gpu
from perfmodel.spec.job import Hardware

_FIELD = "hardware.gpu"
_LONGEST_NAME = 200
_TWO_DIES = frozenset({"MI250", "MI250X"})
_REUSED_NUMBERS = frozenset({"5000", "6000"})

# Words that tell no two cards apart.
_FILLER = re.compile(
    r"nvidia|tesla|geforce|amd|instinct|radeon|[dh]gx|gpus?|tensor|core|generation|edition|oam"
    r"|hbm\d?e?|gddr\dx?|with|design"
)
# lspci and rocm-smi put the card in brackets after its chip: `Arcturus GL-XL [AMD Instinct MI100]`.
_AFTER_CHIP = re.compile(
    r"\b(?:arcturus|aldebaran|vanjaram|navi|(?:tu|ad|g[pvahb])\d\d)[^\[\]]*\[([a-z][^\[\]]*)\]"
)
_LAPTOP = "laptop"
_LAPTOP_WORDS = re.compile(r"laptop|mobile|notebook")
_MAX_Q = re.compile(r"max[\W_]?q")  # a laptop's card, except for the RTX PRO 6000
_GLUED = re.compile(r"(nvidia|tesla|geforce|rtx|gtx|pcie|sxm\d?(?!\dg)|nvl(?:72|ink)?|super)")
_SIZE = re.compile(r"(?<![a-z\d])(\d{1,3}) ?g(?:i?b)?\b")
_SUFFIXES = ("ti", "super", "ada", "d", "xtx")
_SYNONYMS = {"nvlink": "sxm", "spark": "gb10", **{f"sxm{version}": "sxm" for version in range(10)}}

_TEMPLATE = "L40S"  # a GPU that the user describes has its links, and its ratios between rates
_UNKNOWN_KERNELS = {"best_share": 0.8, "attention_share": 0.6, "vendor_attention_share": 0.6}
_FASTEST_PCIE = "H100-PCIe"
_USUAL_NVLINK = "A100-80GB"


class _Row(Struct, frozen=True):
    gpu: Gpu
    chip: str
    size_gb: int  # as sold
    words: frozenset[str]  # what else its name may hold


def _row(cells: dict[str, str]) -> _Row:
    words = frozenset({*cells["words"].split(), f"{cells['size_gb']}gb"})
    gpu = msgspec.convert(cells, Gpu, strict=False)
    return _Row(gpu, cells["chip"], int(cells["size_gb"]), words)


@cache
def _rows() -> dict[str, _Row]:
    return {cells["name"]: _row(cells) for cells in rows_of("gpus.csv")}


def all_gpus() -> tuple[Gpu, ...]:
    return tuple(row.gpu for row in _rows().values())


def _words(name: str) -> list[str]:
    """`NVIDIA GeForce RTX3090 Ti 24 GB` gives rtx, 3090ti, 24gb."""
    text = re.sub(r"\((?:r|tm)\)|[®™]", "", name.lower())
    if bracketed := _AFTER_CHIP.search(text):
        text = bracketed[1]
    text, laptop = _LAPTOP_WORDS.subn(" ", text if "pro" in text else _MAX_Q.sub(_LAPTOP, text))
    text = re.sub(r"mi250x ?/ ?mi250", "mi250", text).replace("pci-e", "pcie")
    text = _SIZE.sub(r"\1gb", re.sub(r"[\W_]+", " ", _GLUED.sub(r" \1 ", text)))
    text = re.sub(r"\b([ahv]\d00)(\d\d)gb?\b", r"\1 \2gb", text)
    text = re.sub(r"\b(pro|mi|gh|gb|[abhltv]) (?=\d)", r"\1", text)
    text = re.sub(r"titan +rtx|rtx +titan", "titanrtx", text)
    text = re.sub(r"\ba(\d+ ada)", r"\1", text)
    words: list[str] = []
    for word in text.split():
        if words and word in _SUFFIXES:
            words[-1] += word
        elif not _FILLER.fullmatch(word):
            words.append(_SYNONYMS.get(word, word))
    return [*words, _LAPTOP] if laptop else words


def _unknown(name: str, same_chip: list[_Row]) -> InvalidJob:
    close = [row.gpu.name for row in same_chip] or nearest(" ".join(_words(name)), _rows())
    hint = f" Did you mean {either(close)}?" if close else ""
    return InvalidJob(
        f"{_FIELD} is {shown(name)}, which is not in the catalogue.{hint} To describe another GPU,"
        " give hardware.memory_gib, hardware.tflops and hardware.bandwidth_gbs.",
        _FIELD,
    )


def _ambiguity(name: str, words: set[str], chosen: _Row, others: list[_Row]) -> str | None:
    if chosen.gpu.name in _TWO_DIES and "128gb" in words:
        return (
            f"An {chosen.gpu.name} is two GPUs of {chosen.size_gb} GB to PyTorch:"
            " count both in hardware.gpus."
        )
    if "quadro" in chosen.words - words and chosen.chip in _REUSED_NUMBERS:
        return (
            f"{_FIELD} {shown(name)} is taken as the smallest card, {chosen.gpu.name}."
            f" Say RTX A{chosen.chip}, RTX {chosen.chip} Ada or RTX PRO {chosen.chip}"
            " if that is what you have."
        )
    form = chosen.gpu.interconnect
    larger = [
        r.gpu.name for r in others if r.size_gb > chosen.size_gb and r.gpu.interconnect == form
    ]
    if not larger or set(_words(chosen.gpu.name)) <= words:
        return None
    return (
        f"{_FIELD} {shown(name)} is taken as the smaller card, {chosen.gpu.name}."
        f" Say {either(larger)} if that is what you have."
    )


@lru_cache(maxsize=1024)
def find_gpu(name: str) -> tuple[Gpu, str | None]:
    """The GPU that `name` means, and a warning if it could have meant another."""
    if name in _rows():
        return _rows()[name].gpu, None
    words = set(_words(name[:_LONGEST_NAME]))
    matches = _matches(words)
    if not matches:
        raise _unknown(name[:_LONGEST_NAME], [row for row in _rows().values() if row.chip in words])
    return matches[0].gpu, _ambiguity(name, words, matches[0], matches[1:])


def cards_meant(name: str) -> list[Gpu]:
    """Every card that people call by this name: `A100` has two sizes, and `H100` three forms."""
    return [row.gpu for row in _matches(set(_words(name[:_LONGEST_NAME])))]


def _matches(words: set[str]) -> list[_Row]:
    """A laptop's card shares only a number with the desktop's, so neither means the other."""
    return [
        row
        for row in _rows().values()
        if row.chip in words
        and words - {row.chip} <= row.words
        and (_LAPTOP in words) == (_LAPTOP in row.words)
    ]


def is_described(hardware: Hardware) -> bool:
    """Whether the user gave enough figures to do without the catalogue."""
    return None not in (hardware.memory_gib, hardware.tflops, hardware.bandwidth_gbs)


def _base(hardware: Hardware) -> Gpu:
    try:
        return find_gpu(hardware.gpu)[0]
    except InvalidJob:
        if not is_described(hardware):
            raise
    template = _rows()[_TEMPLATE].gpu
    return msgspec.structs.replace(
        template, name=hardware.gpu, vendor="other", architecture="other", **_UNKNOWN_KERNELS
    )


def _link(gpu: Gpu, hardware: Hardware) -> dict[str, Any]:
    if hardware.interconnect in (None, gpu.interconnect):
        return {}
    if hardware.interconnect == "pcie":
        pcie = _rows()[_FASTEST_PCIE].gpu
        speed = min(gpu.host_link_gbs, pcie.link_gbs)
        return {"interconnect": "pcie", "link_gbs": speed, "link_domain": pcie.link_domain}
    speed = _rows()[_USUAL_NVLINK].gpu.link_gbs
    return {"interconnect": "nvlink", "link_gbs": speed, "peer_access": True}


@lru_cache(maxsize=4096)
def gpu_of(hardware: Hardware) -> Gpu:
    """The catalogue's figures with the user's in their place."""
    gpu = _base(hardware)
    changes = _link(gpu, hardware)
    if hardware.tflops is not None:
        scale = hardware.tflops / gpu.tflops
        for rate in ("fp32_tflops", "tf32_tflops", "fp8_tflops", "fp4_tflops"):
            changes[rate] = getattr(gpu, rate) * scale
    for field in ("memory_gib", "tflops", "bandwidth_gbs", "link_gbs"):
        if (value := getattr(hardware, field)) is not None:
            changes[field] = value
    if hardware.network_gbps is not None:  # given for a node, kept for a GPU
        changes["network_gbps"] = hardware.network_gbps * hardware.nodes / hardware.gpus
    return msgspec.structs.replace(gpu, **changes)


@lru_cache(maxsize=4096)
def reference_gpu(hardware: Hardware) -> Gpu:
    """The catalogue's first card with this one's chip, as it is sold: the H100 for an H200."""
    gpu = _base(hardware)
    chip = gpu.architecture, gpu.tflops
    return next((other for other in all_gpus() if (other.architecture, other.tflops) == chip), gpu)
