"""`plan --write-config`, and the job files of `--write`."""

import json
import shutil
from pathlib import Path

import pytest

import perfmodel

CHAT = """# My run
base_model: Qwen/Qwen3-1.7B
sequence_len: 8192  # the limit
micro_batch_size: 1
gradient_accumulation_steps: 8
gradient_checkpointing: true
deepspeed: ds.json
datasets:
  - path: chats.jsonl
"""


@pytest.fixture
def plan(main, tmp_path, monkeypatch, request):
    shutil.copytree(request.config.rootpath / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(CHAT)
    Path("ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    Path("chats.jsonl").write_text('{"text": "A short sample."}\n' * 40)
    return lambda *words: main("plan", *words, "--json", "--gpu", "H100")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("my.yaml", "--gpus 2 --set optimizer=adamw_bnb_8bit --set learning_rate=0.001"),
        ("my.yaml", "--gpus 2 --max micro_batch"),
        ("my.yaml", "--gpus 2 --max seq_len --set micro_batch=2"),
        ("llama-8b.yaml", "--gpus 4 --set seq_len=1024 --set model.layers=8"),
        ("configs/megatron-launch.sh", "--set --seq-length=2048 --fix tp,pp,cp"),
    ],
)
def test_the_copy_is_the_winner_and_keeps_its_comments(plan, name, flags):
    original, out = Path(name).read_text(), Path("best" + Path(name).suffix)
    done = plan(name, *flags.split(), "--write-config", out)
    assert done.returncode == 0, done.stderr
    winner = json.loads(done.stdout)["candidates"][0]["job"]
    if "--max seq_len" in flags:
        Path("chats.jsonl").unlink()
    elif name == "my.yaml":
        assert "sequence_len: 8192  # the limit" in out.read_text()
    found = perfmodel.predict(out, gpu="H100", gpus=winner["hardware"]["gpus"]).to_dict()["job"]
    for job in (found, winner):
        job["training"].pop("mean_seq_len", None)
    assert found["model"] == winner["model"]
    assert found["training"] == winner["training"]
    assert found["parallel"]["zero"] == winner["parallel"]["zero"]
    assert Path(name).read_text() == original
    assert all(line in out.read_text() for line in original.splitlines() if line[:1] == "#")
    assert ("learning_rate: 0.001" in out.read_text()) == ("learning_rate" in flags)


@pytest.mark.parametrize("target", ["my.yaml", "ds.json", "chats.jsonl"])
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_no_file_of_the_job_is_overwritten(plan, target, link):
    link(Path("out.yaml"), target)
    done = plan("my.yaml", "--write-config", "out.yaml")
    assert (done.returncode, done.stdout, "would overwrite" in done.stderr) == (2, "", True)


def test_python_and_saved_answers_are_refused_before_the_search(plan):
    Path("saved.json").write_text(perfmodel.predict("llama-8b.yaml").to_json())
    Path("a.py").write_text('from trl import SFTTrainer\nSFTTrainer(model="gpt2").train()')
    for name, said in {"a.py": "never rewrites", "saved.json": "no file to launch"}.items():
        done = plan(name, "--write-config", "out.json")
        assert (done.returncode, done.stdout, said in done.stderr) == (2, "", True)


def test_a_toml_job_file_holds_a_model_s_nested_parts(plan):
    flags = "--model Qwen/Qwen2.5-VL-3B-Instruct --set seq_len=512 --write job.toml"
    winner = json.loads(plan(*flags.split()).stdout)["candidates"][0]["job"]
    assert winner["model"]["vision"]
    assert perfmodel.predict("job.toml").to_dict()["job"] == winner
