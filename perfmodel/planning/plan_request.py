"""What a plan is asked for, as people type it: lists of hardware, tokens and prices."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from perfmodel.spec.draft import Origin
from perfmodel.spec.errors import InvalidJob, either, nearest, shown
from perfmodel.spec.fields import BARE_NAMES, FIELDS, coerce
from perfmodel.spec.gpus import find_gpu
from perfmodel.spec.values import as_float

MOST_CHOICES = 128
# Counts of tokens are decimal, unlike lengths.
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MOST_TOKENS, _MOST_PRICE = 1e18, 1e9
_RANGE = re.compile(r"(\w+) ?(?:-|–|\.\.) ?(\w+)")
_THOUSANDS = re.compile(r"\b(\d{1,3}),(0\d\d)\b")  # no count starts with 0, so 1,024 is one

# Of each maker's cards of the last few years, the usual ones to own or rent.
CURRENT_GPUS = (
    *("T4", "L4", "A10", "RTX 3090", "RTX 4090", "RTX 5090", "RTX A6000", "RTX 6000 Ada", "L40S"),
    *("RTX PRO 6000", "A100-40GB", "A100-80GB", "H100-PCIe", "H100", "H200", "B200", "B300"),
    *("MI300X", "MI325X", "MI355X"),
)


class Request(Struct, frozen=True, kw_only=True):
    """Each as the user gave it."""

    gpu: object = None
    gpus: object = None
    tokens: object = None
    price: object = None
    fix: object = None
    largest: object = None


def is_all(given: object) -> bool:
    return any(str(name).lower() == "all" for name in _items(given, "--gpu"))


def gpu_names(given: object) -> list[str]:
    names = [name for name in _items(given, "--gpu") if str(name).lower() != "all"]
    names += CURRENT_GPUS * is_all(given)
    return list(dict.fromkeys(coerce("hardware.gpu", name) for name in names))


def fixed_fields(given: object, origins: Mapping[str, Origin]) -> frozenset[str]:
    """Each is named in full, by its last name, or by its key in the user's file."""
    found: set[str] = set()
    for name in map(str, _items(given, "--fix")):
        if (field := BARE_NAMES.get(name, name)) in FIELDS:
            found.add(field)
        elif own := {field for field, origin in origins.items() if origin.key == name}:
            found |= own & FIELDS.keys()
        else:
            close = nearest(name.rpartition(".")[2], BARE_NAMES)
            hint = f"Did you mean {either(close)}?" if close else "Name one, like parallel.cp."
            if "=" in name:
                hint = "Give the value with --set, and the name alone with --fix."
            raise InvalidJob(f"--fix is {shown(name)}, which is no field of a job. {hint}")
    return frozenset(found)


def gpu_counts(given: object) -> list[int]:
    """In rising order. `8-64` stands for 8, 16, 32 and 64."""
    counts = set()
    for item in _items(given, "--gpus"):
        span = _RANGE.fullmatch(str(item))
        try:
            ends = [coerce("hardware.gpus", end) for end in (span.groups() if span else [item])]
        except InvalidJob as error:
            problem = str(error).rpartition(": ")[2].rstrip(".")
            raise InvalidJob(
                f"--gpus is {shown(item)}: {problem}, or a list like 4,8,16 or 8-64.", error.field
            ) from None
        least, most = min(ends), max(ends)
        counts |= {most, *(least << step for step in range((most // least).bit_length()))}
    return sorted(counts)


def token_count(given: object) -> float | None:
    if given is None:
        return None
    text = str(given).strip().lower()
    multiple = _MULTIPLES.get(text[-1:])
    try:
        count = as_float(text[:-1] if multiple else text) * (multiple or 1)
    except ValueError:
        count = 0
    if not 1 <= count <= _MOST_TOKENS:
        raise InvalidJob(f"--tokens is {shown(given)}: write a count like 1e9, 500M or 15T.")
    return count


def prices(given: object, gpus: list[str], may_lack: bool = False) -> dict[str, float]:
    """An hour of each of `gpus`, from one price, a list in their order, or prices by name."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif len(gpus) == 1 and re.fullmatch(r"\d+,\d+", str(given).strip()):
        pairs = [("", given)]  # a decimal comma
    else:
        pairs = [str(item).rpartition("=")[::2] for item in _items(given, "--price", False)]
    amounts = [_price(amount) for _, amount in pairs]
    if not any(name for name, _ in pairs) and len(pairs) in (1, len(gpus)):
        return dict(zip(gpus, amounts * len(gpus), strict=False))
    found = {
        _canonical(str(name).strip(), gpus): amount
        for (name, _), amount in zip(pairs, amounts, strict=True)
        if name
    }
    if (missing := [gpu for gpu in gpus if gpu not in found]) and not (may_lack and found):
        example = ",".join(f"{gpu}=2.5" for gpu in gpus)
        raise InvalidJob(
            f"--price doesn't say what {either(missing)} costs. Give one price for all GPUs, or "
            f"one for each: --price {shown(example, 200)}."
        )
    return found


def _canonical(name: str, gpus: list[str]) -> str:
    return name if name in gpus else find_gpu(name)[0].name


def _price(given: object) -> float:
    try:
        price = as_float(str(given).strip().strip("$€£"))
    except ValueError:
        price = 0
    if not 0 < price <= _MOST_PRICE:
        raise InvalidJob(f"--price is {shown(given)}: write what one GPU costs an hour, like 2.5.")
    return price


def _items(given: object, flag: str, thousands: bool = True) -> list[Any]:
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    items: list[Any] = []
    for each in given if several and isinstance(given, Iterable) else [given]:
        if not isinstance(each, str):
            items.append(each)
            continue
        text = _THOUSANDS.sub(r"\1\2", each) if thousands else each
        parts = [part.strip() for part in re.split("[,;]", text) if part.strip()]
        if not parts:
            raise InvalidJob(f"{flag} is empty. Give a value, or several joined by commas.")
        items += parts
    return items
