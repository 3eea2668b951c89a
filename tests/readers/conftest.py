import json
from pathlib import Path

import pytest

from perfmodel.readers.read import read
from perfmodel.spec.fields import flatten
from perfmodel.spec.resolve import resolve_draft


@pytest.fixture
def files():
    return Path(__file__).parent / "files"


@pytest.fixture
def saved(tmp_path):
    """Write a mapping or a text to a file."""

    def save(content, name="config.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return save


@pytest.fixture
def understood():
    """Read files on an H100, assert some of the job's fields by their last names, and return the
    draft. Keywords are the expected values; `overrides` are by dotted field."""

    def check(*files, overrides=(), **expected):
        draft = read(files, {"hardware.gpu": "H100", **dict(overrides)})
        fields = flatten(resolve_draft(draft).job.to_dict())
        parts = ("model.mixer.", "model.vision.")  # their fields are asked for as `mixer_heads`
        values = {
            name.partition(".")[2].replace(".", "_")
            if name.startswith(parts)
            else name.rpartition(".")[2]: value
            for name, value in fields.items()
        }
        assert {key: values.get(key) for key in expected} == expected
        return draft

    return check
