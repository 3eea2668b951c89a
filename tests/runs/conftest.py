import json

import pytest

from perfmodel.runs import store


@pytest.fixture
def imported(main):
    """What `runs import` tells, and all the runs that are then stored."""

    def run(*args):
        result = main("runs", "import", *args, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), store.load()

    return run


@pytest.fixture
def refusal(main):
    def run(*args):
        before = store.load()
        result = main("runs", "import", *args)
        assert (result.returncode, store.load()) == (2, before), result.stderr
        return " ".join(result.stderr.split())

    return run


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
        return path

    return save
