"""`collect --command` with the real TRL, on a tiny model that is made here."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from perfmodel.runs import store

SLURM_CONF = Path("/run/perfmodel-slurm/slurm.conf")
TRL = shlex.join([str(Path(sys.executable).with_name("trl")), "sft", "--config"]) + " {config}"
WORDS = [f"w{number}" for number in range(60)]
CONFIG = """\
model_name_or_path: model
dataset_name: data
max_length: 64  # no sample is this long
per_device_train_batch_size: 2
use_cpu: true
bf16: false
output_dir: out
save_steps: 1
resume_from_checkpoint: out/checkpoint-7
eval_strategy: steps
push_to_hub: true
report_to: wandb
"""


def make_project(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<end>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = dict.fromkeys(("eos_token", "pad_token"), "<end>")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends).save_pretrained(folder / "model")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=64, num_attention_heads=2, **shape)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text(
        f"{json.dumps({'text': ' '.join(WORDS[:39])})}\n" * 256
    )
    (folder / "out/checkpoint-7").mkdir(parents=True)
    (folder / "out/checkpoint-7/weights").write_text("a week of training")
    (folder / "my.yaml").write_text(CONFIG)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("where", [[], ["--slurm"]], ids=["here", "slurm"])
def test_trl_is_measured_and_the_user_s_files_stay_as_they_were(main, tmp_path, monkeypatch, where):
    if where and not SLURM_CONF.exists():
        pytest.skip("needs the Slurm that .ci/slurm starts")
    make_project(project := tmp_path / "project")
    monkeypatch.chdir(project)
    monkeypatch.setenv("SLURM_CONF", str(SLURM_CONF))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = contents(project)
    done = main("collect", "my.yaml", "--budget", 1, "--command", TRL, *where)
    assert done.returncode == 0, done.stderr
    (run,) = store.load()
    assert run.measured.outcome == "ok"
    assert (run.job.model.hidden, run.job.hardware.gpu) == (32, "cpu")
    assert run.job.training.seq_len <= 40
    assert ("slurm_job" in run.metadata) == bool(where)
    assert contents(project) == before
