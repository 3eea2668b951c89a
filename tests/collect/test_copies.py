"""What a command finds at `{config}`: the candidate, and nothing that could harm the real run."""

import re
import shlex

import pytest
import yaml

from perfmodel.api import read_draft
from perfmodel.collect.copies import ConfigCopies
from perfmodel.launch.command import Command, words_of
from perfmodel.launch.launcher import Unwritable
from perfmodel.spec.errors import BadInput
from perfmodel.spec.resolve import resolve_draft
from perfmodel.spec.revision import revise

# Whatever holds `mine` must not reach a trial.
TRAINER = """
output_dir: mine
resume_from_checkpoint: mine
hub_model_id: mine
logging_dir: mine
"""
CONFIGS = {
    "trl.yaml": f"model_name_or_path: gpt2{TRAINER}report_to: [mine]\npush_to_hub: mine",
    "axolotl.yaml": f"""base_model: gpt2{TRAINER}sequence_len: 512
micro_batch_size: 2
dataset_prepared_path: mine
push_dataset_to_hub: mine
wandb_project: mine
mlflow_tracking_uri: mine
test_datasets: [mine]""",
    "factory.yaml": f"""model_name_or_path: gpt2{TRAINER}finetuning_type: full
dataset: chats
tokenized_path: mine
eval_dataset: mine
swanlab_project: mine""",
    "tune.yaml": """model: {_component_: torchtune.models.llama3_2.llama3_2_1b}
tokenizer: {max_seq_len: 512}
batch_size: 2
optimizer: {_component_: torch.optim.AdamW}
output_dir: mine
checkpointer: {output_dir: mine, recipe_checkpoint: mine}
metric_logger: {_component_: mine.WandBLogger, project: mine}""",
    "titan.toml": """job = {dump_folder = "mine"}
model = {name = "llama3", flavor = "8B"}
metrics = {enable_wandb = "mine"}
checkpoint = {enable = "mine"}""",
    "nanotron.yaml": """model:
  model_config: {is_llama_config: true, hidden_size: 256, num_hidden_layers: 2, vocab_size: 512,
    num_attention_heads: 4, intermediate_size: 512}
tokens: {sequence_length: 512, micro_batch_size: 2, batch_accumulation_per_replica: 1}
checkpoints: {checkpoints_path: mine, resume_checkpoint_path: mine}
s3_upload: {upload_s3_path: mine}""",
    "litgpt.yaml": """checkpoint_dir: checkpoints/meta-llama/Llama-3.2-1B
train: {micro_batch_size: 2, global_batch_size: 2, max_seq_length: 512}
out_dir: mine
resume: mine
logger_name: mine""",
    "megatron.sh": """torchrun pretrain_gpt.py --num-layers 2 --hidden-size 256 --seq-length 512 \\
  --num-attention-heads 4 --vocab-size 512 --micro-batch-size 2 --save mine --load mine \\
  --wandb-project mine --tensorboard-dir mine""",
}
CANDIDATE = {"training.micro_batch": 4, "training.grad_accum": 2, "training.seq_len": 256}
HARDWARE = {"hardware.gpu": "H100", "hardware.gpus": 1}


@pytest.fixture
def order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(files, command="train {config}", change=CANDIDATE, given=HARDWARE):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        draft = read_draft([*files], given)
        job = resolve_draft(draft).job
        copies = ConfigCopies([*files], given, draft, words_of(command), any_layout=False)
        copies.check(())
        (folder := tmp_path / "run").mkdir()
        return Command(command, job, copies=copies).order(revise(job, change), folder, 1)

    return make


@pytest.mark.parametrize("name", CONFIGS)
def test_a_copy_holds_the_candidate_and_none_of_the_real_run_s_places(order, tmp_path, name):
    made = order({name: CONFIGS[name]})
    copy = made.words[1]
    training = resolve_draft(read_draft([copy], HARDWARE)).job.training
    assert (training.micro_batch, training.grad_accum, training.seq_len) == (4, 2, 256)
    assert not re.search(r"\bmine\b", (tmp_path / copy).read_text())
    assert made.environment["WANDB_MODE"] == "disabled"


def test_an_override_is_written_into_the_copy(order, tmp_path):
    given = HARDWARE | {"training.optimizer": "adafactor"}
    copy = order({"a.yaml": CONFIGS["trl.yaml"]}, given=given).words[1]
    assert yaml.safe_load((tmp_path / copy).read_text())["optim"] == "adafactor"


ACCELERATE = "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {zero_stage: 2}\n"
SHARDED = {"change": {"parallel.zero": 3}, "given": {"hardware.gpu": "H100"}}


def test_the_command_gets_the_copy_of_a_launcher_s_file_that_changes(order, tmp_path):
    files = {"a.yaml": CONFIGS["trl.yaml"], "launch.yaml": ACCELERATE}
    words = order(files, "launch --config_file=./launch.yaml {config}", **SHARDED).words
    copy = tmp_path / words[1].removeprefix("--config_file=")
    assert copy.read_text() == ACCELERATE.replace("stage: 2", "stage: 3")


def test_a_candidate_is_refused_if_the_command_would_not_read_its_change(order):
    with pytest.raises(Unwritable, match=r"launch\.yaml must change too"):
        order({"a.yaml": CONFIGS["trl.yaml"], "launch.yaml": ACCELERATE}, **SHARDED)


def test_a_candidate_is_refused_if_its_copy_reads_as_another_job(order):
    files = {"a.yaml": CONFIGS["trl.yaml"], "job.yaml": "training: {seq_len: 512}"}
    with pytest.raises(Unwritable, match="seq_len 256 reads as 512"):
        order(files)


def test_nothing_runs_if_a_script_saves_by_a_flag_that_no_copy_reaches(order, tmp_path):
    (tmp_path / "common.sh").write_text('SAVING="--save mine"')
    script = "source common.sh\n" + CONFIGS["megatron.sh"].replace("--save mine", "$SAVING")
    with pytest.raises(BadInput, match="save cannot be changed in a copy"):
        order({"a.sh": script})


@pytest.mark.parametrize("flag", ["--output_dir mine", "--push-to-hub", "report_to=wandb"])
def test_nothing_runs_if_the_command_undoes_what_the_copy_ensures(order, flag):
    with pytest.raises(BadInput, match="--command sets"):
        order({"a.yaml": CONFIGS["trl.yaml"]}, f"train {{config}} --report_to none {flag}")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("trl.yaml", "trl sft --config {config}"),
        ("axolotl.yaml", "axolotl train {config}"),
        ("factory.yaml", "llamafactory-cli train {config}"),
        ("tune.yaml", "tune run full_finetune_single_device --config {config}"),
        ("titan.toml", "-m torchtitan.train --job.config_file {config}"),
        ("nanotron.yaml", "run_train.py --config-file {config}"),
        ("litgpt.yaml", "litgpt finetune_full --config {config}"),
        ("megatron.sh", "bash {config}"),
    ],
)
def test_the_worker_s_warning_gives_the_command_for_the_real_thing(main, tmp_path, name, command):
    (path := tmp_path / name).write_text(CONFIGS[name])
    asked = ["collect", str(path), "--budget", "1", "--gpu", "H200"]
    errors = main(*asked, "--dry-run", "--out", tmp_path / "jobs.jsonl").stderr
    *line, flag, real = shlex.split(re.findall("the real thing: (.*)", errors)[0])
    assert (line, flag) == (["perfmodel", *asked], "--command")
    assert real.endswith(command)
