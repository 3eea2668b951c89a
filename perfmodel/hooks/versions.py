"""The open choices that the versions of a script's own libraries settle."""

import re
from collections.abc import Mapping
from typing import Any

from perfmodel.readers.frameworks.choices import GROUPED
from perfmodel.readers.model_choice import model_of
from perfmodel.spec.draft import Draft
from perfmodel.spec.frameworks import find_framework

_WHOLE_GRADIENTS_FROM = (1, 11)  # accelerate's no_sync reaches FSDP2 (its pull request 3762)
_GROUPED_FROM = (5, 0)


def version_fields(draft: Draft, versions: Mapping[str, str]) -> dict[str, Any]:
    if find_framework(str(draft.fields.get("framework", "transformers")))[0] != "transformers":
        return {}
    fields = {}
    if draft.fields.get("parallel.engine") == "fsdp2" and (version := _of(versions, "accelerate")):
        fields["parallel.unsharded_accumulation"] = version >= _WHOLE_GRADIENTS_FROM
    if (version := _of(versions, "transformers")) and (model := model_of(draft)) and model.experts:
        fields[GROUPED] = version >= _GROUPED_FROM
    return fields


def _of(versions: Mapping[str, str], library: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", versions.get(library, ""))[:2]))
