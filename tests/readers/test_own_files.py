"""A copy of the user's files holds the keys that were written, and all else as it was."""

import json
import subprocess

import pytest
import yaml

from perfmodel.readers.own_files import OwnFiles
from perfmodel.readers.read import load_all
from perfmodel.spec.errors import InvalidJob

TRL = """\
# The model
model_name_or_path: gpt2  # small
learning_rate: 2.0e-05
report_to:
  - wandb

# The batch
per_device_train_batch_size: 2
resume_from_checkpoint: old

# The rest
bf16: True
seed: null
"""
MEGATRON = """\
#!/bin/bash
# --micro-batch-size 1 was too small
MBS=2
MODEL="--num-layers 4 --hidden-size 256 --num-attention-heads 4 --bf16 --load $HOME/old"
TRAINING=(
    --micro-batch-size $((MBS * (1 + 1)))
    --sequence-parallel
    --seq-length=512
)
./show pretrain_gpt.py $MODEL ${TRAINING[@]} \\
    --wandb-project "my project" \\
    --save "$(dirname "$0")"/checkpoints \\
    --data-path $(dirname "$0")/data
"""


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Save the files, the main one first, and write their copies elsewhere."""
    own = tmp_path / "own"
    own.mkdir()
    monkeypatch.chdir(tmp_path)

    def write(files, keys, **saving):
        for name, text in files.items():
            (own / name).parent.mkdir(exist_ok=True)
            (own / name).write_text(text, **saving)
        main = next(iter(files))
        OwnFiles([load_all(own / main)], {"hardware.gpus": 2}).write(keys, tmp_path / main)
        assert {name: (own / name).read_text(saving.get("encoding")) for name in files} == files
        return (tmp_path / main).read_text()

    return write


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-16", "newline": "\r\n"}])
def test_yaml_keeps_its_comments_and_spellings(copy, saving):
    keys = {"per_device_train_batch_size": 4, "resume_from_checkpoint": None, "report_to": None}
    text = copy({"a.yaml": TRL}, keys | {"save_strategy": "no"}, **saving)
    expected = TRL.replace("size: 2", "size: 4").replace("resume_from_checkpoint: old\n", "")
    assert text == expected.replace("report_to:\n  - wandb\n", "") + 'save_strategy: "no"\n'


def test_of_a_key_that_is_given_twice_the_last_value_stays(copy):
    text = copy({"a.yaml": TRL + "seed: 1\nseed: 2\n"}, {"bf16": False})
    assert yaml.safe_load(text)["seed"] == 2


def test_toml_keeps_its_comments_and_gets_new_tables(copy):
    toml = '[model]\nname = "llama3"\nflavor = "8B"\n\n[training]\nseq_len = 8192 # tokens\n'
    text = copy({"a.toml": toml}, {"training.seq_len": 64, "job.dump_folder": "x"})
    assert text == toml.replace("8192", "64") + '\n[job]\ndump_folder = "x"\n'


def test_a_job_file_is_changed_where_it_has_the_field(copy):
    job = "model: gpt2\ntraining.micro_batch: 2\ntraining: {seq_len: 64}\n"
    text = copy({"a.yaml": job}, {"training.micro_batch": 4, "training.seq_len": 32})
    assert text == job.replace("batch: 2", "batch: 4").replace("64", "32")


def test_a_named_file_is_copied_if_it_changes_and_is_still_found_if_not(copy, tmp_path):
    files = {"a.yaml": TRL + "deepspeed: ds/z.json\n"}
    files["ds/z.json"] = '{"zero_optimization": {"stage": 2}}'
    assert yaml.safe_load(copy(files, {}))["deepspeed"] == str(tmp_path / "own/ds/z.json")
    named = yaml.safe_load(copy(files, {"ds/z.json: zero_optimization.stage": 3}))["deepspeed"]
    assert json.loads((tmp_path / named).read_text()) == {"zero_optimization": {"stage": 3}}


def test_a_value_in_the_way_of_a_key_is_not_overwritten(copy):
    with pytest.raises(InvalidJob, match="bf16 is no mapping"):
        copy({"a.yaml": TRL}, {"bf16.enabled": True})


def test_the_shell_gives_a_script_s_program_the_written_flags(copy, tmp_path):
    keys = {"--micro-batch-size": 8, "--seq-length": 64, "--save": "scratch", "--layout": "t*2|t"}
    keys |= {
        "--sequence-parallel": False,
        "--load": None,
        "--wandb-project": None,
        "--swiglu": True,
    }
    (tmp_path / "show").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "show").chmod(0o755)
    assert "# --micro-batch-size 1 was" in copy({"a.sh": MEGATRON}, keys)
    assert subprocess.check_output(["bash", "a.sh"], text=True).split() == [
        *("pretrain_gpt.py", "--num-layers", "4", "--hidden-size", "256"),
        *("--num-attention-heads", "4", "--bf16", "--layout", "t*2|t", "--swiglu"),
        *("--micro-batch-size", "8", "--seq-length=64", "--save", "scratch"),
        *("--data-path", f"{tmp_path}/own/data"),
    ]


@pytest.mark.parametrize("named", ["a.yaml", '"$HERE"/a.yaml', '"${HERE}/a.yaml"', "${C:-a.yaml}"])
def test_a_script_launches_the_copy_of_its_config_and_its_own_flag_follows(copy, tmp_path, named):
    script = f"HERE=.\n./trl sft --config {named} --per_device_train_batch_size 1\n"
    (tmp_path / "trl").write_text('#!/bin/sh\necho "$5"; cat "$3"\n')
    (tmp_path / "trl").chmod(0o755)
    copy({"a.sh": script, "a.yaml": TRL}, {"per_device_train_batch_size": 4})
    seen = subprocess.check_output(["bash", "a.sh"], text=True)
    assert seen == "4\n" + TRL.replace("size: 2", "size: 4")
