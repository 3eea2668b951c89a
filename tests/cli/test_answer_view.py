import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = ("--model", "gpt2", "--gpu", "H100", "--set", "training.seq_len=512")


def rows(result):
    """The text beside each label, on one line."""
    found, label = {}, ""
    for line in result.stdout.splitlines()[1:]:
        label = line[:10].strip() or label
        found[label] = f"{found.get(label, '')} {line[10:].strip()}".strip()
    found.pop("", None)
    return found


@pytest.fixture
def chats(tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"text": "A short sample."}\n' * 50)
    return tmp_path / "chats.jsonl"


def test_the_readmes_example_leads_with_memory_time_and_cost(main, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = "examples/support-bot/axolotl.yaml"
    shown = rows(main("predict", config, "--gpu", "RTX 4090", "--price", 1))
    assert list(shown)[:6] == ["Memory", "Time", "Cost", "Speed", "To fit", "Data"]
    assert "hours" in shown["Time"]
    assert "hours" in shown["To fit"]
    assert "20,000 samples" in shown["Data"]
    assert "samples" not in shown["Assumed"]


def test_routine_defaults_are_for_verbose_and_json(main):
    assert "tp 1" not in rows(main("predict", *JOB))["Assumed"]
    assert "tp 1" in rows(main("predict", *JOB, "--verbose"))["Assumed"]
    assert "tp 1" in rows(main("check", *JOB, "--verbose"))["Assumed"]
    assert "parallel.tp: 1" in json.loads(main("predict", *JOB, "--json").stdout)["assumptions"]


def test_what_could_change_the_verdict_stays_in_sight(main):
    alone, several = (rows(main("predict", *JOB, "--gpus", count)) for count in (1, 8))
    assert "optimizer adamw" in alone["Assumed"]
    assert "recompute none" in alone["Job"]
    assert "loading" in alone["Unchecked"]
    assert "zero 0" not in alone["Assumed"]
    assert "zero 0" in several["Assumed"]


def test_data_that_is_not_here_is_named(main):
    config = ROOT / "examples" / "configs" / "axolotl-lora.yaml"
    assert "support-tickets.jsonl" in rows(main("predict", config, "--gpu", "H100"))["Data"]


@pytest.mark.parametrize("flags", [(), ("--each",)])
def test_check_says_what_data_it_read(main, chats, flags):
    config = ROOT / "examples" / "configs" / "axolotl-lora.yaml"
    result = main("check", config, "--gpu", "H100", "--dataset", chats, *flags)
    assert "50 samples" in rows(result)["Data"]
