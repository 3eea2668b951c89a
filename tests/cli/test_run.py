"""`perfmodel run` around real training scripts that know nothing of perfmodel."""

import json
import os
import sys
from pathlib import Path

import dill
import psutil
import pytest
import torch

from perfmodel.runs import store
from tests.stand_ins import nvml

BIN = Path(sys.executable).parent
SHAPE = {"layers": 2, "hidden": 32, "heads": 2, "ffn": 64, "vocab": 128}
LLAMA = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, hidden_size=32, intermediate_size=64,
                                     num_attention_heads=2, vocab_size=128))
"""
# As large as SHAPE, and quick to import.
PLAIN = """
import os, sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(128, 32), torch.nn.Linear(32, 150),
                            torch.nn.Linear(150, 128))
optimizer = torch.optim.AdamW(model.parameters())
"""


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    nvml(monkeypatch, [])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    job = {"model": {"family": "llama", **SHAPE}, "training": {"seq_len": 64, "micro_batch": 8}}
    Path("job.json").write_text(json.dumps(job))

    def run(script, *options, command=(sys.executable, "train.py"), status=0):
        Path("train.py").write_text(script)
        done = cli("run", *options, "--", *command, timeout=300)
        assert done.returncode == status, done.stderr
        assert not list(Path(os.environ["PERFMODEL_HOME"]).glob("run-*"))
        return done

    return run


def stored():
    (run,) = store.load()
    return run


def batch_of(run):
    training = run.job.training
    return training.micro_batch, training.grad_accum, training.seq_len


def test_a_plain_loop_s_steps_are_counted_through_accumulation_and_two_optimizers(run):
    loop = """
import sys
model.gradient_checkpointing_enable()
model.train()
weights = list(model.parameters())
optimizers = [torch.optim.AdamW(weights[:3]), torch.optim.AdamW(weights[3:])]
for step in range(1, 100):
    for _ in range(3):
        ids = torch.randint(128, (2, 16))
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
    print("step", step, sorted(sys.modules.keys() & {"perfmodel", "msgspec"}))
    for optimizer in optimizers:
        optimizer.step()
    if step == 2:
        with torch.no_grad():
            model.eval()(torch.randint(128, (7, 60)))
        model.train()
print("the rest of the script")
"""
    done = run(LLAMA + loop, "--steps", 6)
    assert done.stdout.splitlines() == [f"step {step} []" for step in range(1, 7)]
    assert "perfmodel: fits." in done.stderr and "Step time: measured" in done.stderr
    found = stored()
    assert (batch_of(found), found.metadata["steps"], found.set_aside) == ((2, 3, 16), 6, {})
    assert (found.job.training.precision, found.job.training.recompute) == ("bf16-amp", "full")
    assert (found.job.model.layers, found.job.hardware.gpu) == (2, "cpu")


def test_training_and_what_it_saves_are_the_same_with_and_without(run, cli):
    loop = """
import hashlib, io
for _ in range(5):
    model.forward(torch.randint(128, (2, 16))).square().mean().backward()
    optimizer.step()
torch.save(model, saved := io.BytesIO())
print(b"perfmodel" in saved.getvalue(), [weight.sum().item() for weight in model.parameters()])
print(torch.rand(1), sys.path[1:], os.environ.get("OMP_NUM_THREADS"))
sys.exit(3)
"""
    done = run(PLAIN + loop, "--job", "job.json", status=3)
    with os.popen(f"{sys.executable} train.py") as alone:
        assert done.stdout == alone.read()
    found = stored()  # what was seen wins over the job file
    assert (batch_of(found), found.measured.outcome) == ((2, 1, 16), "ok")


@pytest.mark.parametrize(
    ("compiled", "batch"),
    [
        ("model = torch.compile(model, backend='eager')", (2, 1, 16)),
        ("loss_of = torch.compile(loss_of, backend='eager', fullgraph=True)", (8, 1, 64)),
    ],
)
def test_a_compiled_model_is_measured_without_a_warning(run, compiled, batch):
    loop = f"""
loss_of = lambda ids: model(ids).square().mean()
{compiled}
while True:
    loss_of(torch.randint(128, {batch[::2]})).backward()
    optimizer.step()
"""
    done = run(PLAIN + loop, "--job", "job.json", "--steps", 4)
    found = stored()
    assert (batch_of(found), found.job.training.compile) == (batch, True)
    assert "hooks" not in done.stderr


def test_an_oom_is_stored_as_one_though_the_script_catches_it(run):
    loop = """
try:
    model(torch.randint(128, (4, 32)))
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
except RuntimeError as error:
    sys.exit(f"Error executing job: {error}")
"""
    done = run(PLAIN + loop, "--job", "job.json", status=1)
    found = stored()
    assert (found.measured.outcome, batch_of(found), found.set_aside) == ("oom", (4, 1, 32), {})
    assert "Measured: out of memory. Predicted: fits" in done.stderr


def test_a_module_that_is_not_the_job_s_model_is_timed_and_not_stored(run):
    loop = "for _ in range(3): model(torch.randint(128, (2, 8))).sum().backward(); optimizer.step()"
    done = run(PLAIN + loop, "--job", "job.json", "--model", "gpt2")
    assert "s a step" in done.stderr and "and the job's model 124,439,808" in done.stderr
    assert not store.load()


def test_two_ranks_under_scripts_store_one_run_and_leave_no_process(run):
    loop = """
import subprocess
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, os.getpid(), flush=True)
while True:
    model(torch.randint(128, (2, 16))).sum().backward()
    optimizer.step()
"""
    launch = f"{BIN}/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"
    Path("launch.py").write_text(f"import os; os.system('{launch}'); open('uploaded', 'w')")
    Path("launch.sh").write_text(f"{sys.executable} launch.py\ntouch uploaded\n")
    done = run(PLAIN + loop, "--job", "job.json", "--steps", 4, command=("bash", "launch.sh"))
    found = stored()
    assert (found.job.hardware.gpus, found.metadata["ranks_heard"]) == (2, 2)
    assert found.job.training.global_batch == 4
    started = [int(word) for word in done.stdout.split()]
    assert len(started) == 4 and not any(map(psutil.pid_exists, started))
    assert not Path("uploaded").exists()


@pytest.mark.parametrize("callbacks", ["[]", "[__import__('perfmodel').TrainerCallback()]"])
def test_the_trainer_is_stored_once_whether_or_not_it_records_itself(run, callbacks):
    script = f"""
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments
model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
rows = [{{"input_ids": ids, "labels": ids}} for ids in torch.randint(128, (600, 16))]
args = TrainingArguments("out", per_device_train_batch_size=3, gradient_accumulation_steps=2,
                         optim="adafactor", report_to="none")
Trainer(model, args, train_dataset=rows, callbacks={callbacks}).train()
"""
    done = run(LLAMA + script, "--steps", 5)
    training = stored().job.training
    assert (batch_of(stored()), stored().set_aside) == ((3, 2, 16), {})
    assert (training.method, training.lora_rank, training.optimizer) == ("lora", 4, "adafactor")
    assert done.stderr.count("stored this run") == 1


def test_lightning(run):
    script = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model.train()
    def training_step(self, batch, index):
        return self.model(batch, labels=batch).loss
    def validation_step(self, batch, index):
        self.model(batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
def loader(rows):
    return torch.utils.data.DataLoader(torch.randint(128, (400, 16)), batch_size=rows)
lightning.Trainer(accumulate_grad_batches=2, logger=False, enable_checkpointing=False).fit(
    Module(), loader(4), loader(9))
"""
    run(LLAMA + script, "--steps", 4)
    found = stored()
    assert (batch_of(found), found.job.training.optimizer, found.set_aside) == (
        (4, 2, 16),
        "sgd",
        {},
    )


def test_stray_passes_and_a_compiled_optimizer_change_nothing_and_the_model_still_pickles(run):
    script = """
import cloudpickle, dill
class Net(torch.nn.Module):
    def forward(self, ids):
        return self.inner(ids)
net = Net()
net.inner = model
net(torch.randint(128, (9, 50)))
update = torch.compile(lambda: optimizer.step(), backend="eager")
for _ in range(5):
    net(torch.randint(128, (2, 16))).sum().backward()
    update()
net(torch.randint(128, (30, 200)))
torch.compile(lambda ids: net(ids), backend="eager", fullgraph=True)(torch.randint(128, (2, 16)))
for name, library in (("a", cloudpickle), ("b", dill)):
    open(name, "wb").write(library.dumps(net))
"""
    run(PLAIN + script, "--job", "job.json")
    assert (batch_of(stored()), stored().set_aside) == ((2, 1, 16), {})
    for name in "ab":
        net = dill.loads(Path(name).read_bytes())
        assert net(torch.zeros(1).long()).shape == (1, 128)


def test_an_oom_of_another_model_after_training_is_not_the_job_s(run):
    script = """
for _ in range(4):
    model(torch.randint(128, (2, 16))).sum().backward()
    optimizer.step()
torch.nn.Linear(1 << 24, 1 << 24)
"""
    run(PLAIN + script, "--job", "job.json", status=1)
    assert stored().measured.outcome == "ok"
