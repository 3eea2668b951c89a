"""Histories in a real MLflow store, and tables with the columns that the trackers export."""

import csv
import io

import pytest

MLFLOW = """Start Time,Duration,Run ID,Name,Source Type,Source Name,User,Status,model,gpu,seq_len,\
bs,version,torch_version,step_time_s,loss
2026-03-01 09:00:00,1.2min,a1,first,LOCAL,train.py,ana,FINISHED,gpt2,H100,1024,8,3,2.8.0,0.2,2.5
2026-03-02 09:00:00,3.0s,b2,second,LOCAL,train.py,bo,FAILED,gpt2,H100,1024,64,3,2.8.0,,
2026-03-03 09:00:00,,c3,third,LOCAL,train.py,bo,RUNNING,gpt2,H100,1024,4,3,2.8.0,0.1,2.9
"""
WANDB = {
    **{"Name": "calm-sun-1", "State": "finished", "Notes": "-", "User": "ana", "Tags": ""},
    **{"Created": "2026-03-01T09:00:00.000Z", "Runtime": "700", "Sweep": ""},
    **{"GPU Count": "8", "GPU Type": "NVIDIA H100 80GB HBM3"},
    **{"_name_or_path": "meta-llama/Llama-3.1-8B", "output_dir": "out", "max_length": "20"},
    **{"per_device_train_batch_size": "2", "gradient_accumulation_steps": "4", "bf16": "true"},
    **{"fsdp": "[]", "fsdp_config.xla": "false", "transformers_version": "4.55.0"},
    **{"peft_config.default.r": "32", "peft_config.default.target_modules": '["q_proj","v_proj"]'},
    **{"max_seq_length": "2048", "sample_packing": "true", "gradient_checkpointing": "true"},
    **{"train_runtime": "620", "train_samples_per_second": "2.58"},
    **{"train_steps_per_second": "0.161", "train/memory/max_allocated (GiB)": "24.5"},
}


def table(*rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def test_mlflows_export_keeps_ids_dates_users_and_versions(imported, refusal, saved):
    path = saved("runs.csv", MLFLOW)
    assert "--map" in refusal(path)
    told, [first, second] = imported(path, "--map", "bs=micro_batch")
    assert (first.id, first.measured.step_time_s) == ("mlflow-a1", 0.2)
    assert (second.measured.outcome, second.job.training.micro_batch) == ("failed", 64)
    kept = {"date": "2026-03-01T09:00:00+00:00", "user": "ana", "versions": {"torch": "2.8.0"}}
    assert kept.items() <= first.metadata.items()
    assert "A run that has not ended was left out." in told["warnings"]


def test_a_finished_run_that_measured_nothing_proves_no_fit(imported, saved):
    path = saved("runs.csv", MLFLOW.replace("FAILED", "FINISHED"))
    _, runs = imported(path, "--map", "bs=micro_batch")
    assert [list(run.set_aside) for run in runs] == [[], ["outcome"]]


def test_wandbs_export_of_axolotl_is_read_as_its_config(imported, saved):
    _, [run] = imported(saved("wandb_export.csv", table(WANDB)))
    training = run.job.training
    assert (training.method, training.lora_rank, training.seq_len) == ("lora", 32, 2048)
    assert (run.job.hardware.gpus, run.job.parallel.zero) == (2, 0)  # of the machine's 8
    assert (run.measured.memory_gib, run.measured.memory_kind) == (24.5, "allocated")
    assert run.measured.step_time_s == pytest.approx(6.2, rel=0.001)
    assert run.metadata["versions"] == {"transformers": "4.55.0"} and not run.set_aside
    again = table(WANDB | {"Notes": "the best", "train/memory/max_allocated (GiB)": ""})
    assert imported(saved("later.csv", again))[0]["added"] == 0


def test_a_tracked_run_that_lacks_its_length_or_denies_its_gpus_is_refused(refusal, saved):
    no_length = saved("a.csv", table(WANDB | {"max_seq_length": "", "sample_packing": ""}))
    assert "--set training.seq_len" in refusal(no_length)
    assert "global_batch 16, but the job has 64" in refusal(
        saved("b.csv", table(WANDB)), "--gpus", 8
    )


def test_no_store_is_asked_or_made_unless_the_user_names_one(refusal, monkeypatch, tmp_path):
    assert "set MLFLOW_TRACKING_URI" in refusal("mlflow:sft")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'slip.db'}")
    assert "no such file" in refusal("mlflow:sft") and not (tmp_path / "slip.db").exists()


def test_an_experiment_is_read_as_the_trainer_and_people_log_it(
    imported, refusal, monkeypatch, tmp_path
):
    mlflow, transformers = map(pytest.importorskip, ("mlflow", "transformers"))

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'team.db'}")
    monkeypatch.chdir(tmp_path)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        save_strategy="no",
        report_to=["mlflow"],
        use_cpu=True,
    )
    samples = [{"input_ids": [1] * 16, "labels": [1] * 16}] * 24
    model = transformers.GPT2LMHeadModel(config)
    metrics = transformers.Trainer(model, arguments, train_dataset=samples).train().metrics
    told, [run] = imported("mlflow:Default", "--set", "training.seq_len=16")
    assert (run.job.model.hidden, run.job.training.global_batch) == (8, 6)
    assert run.measured.step_time_s == pytest.approx(metrics["train_runtime"] / 4, rel=0.01)
    assert run.metadata["versions"] == {"transformers": transformers.__version__}
    assert any("log no adapters" in line for line in told["warnings"])
    assert "training.method" in run.assumed

    client = mlflow.MlflowClient()
    experiment = client.create_experiment("sweep")
    own = client.create_run(experiment, 1772355600000, {"mlflow.user": "ana", "gpu": "H100"})
    for key, value in {"model": "gpt2", "seq_len": 512, "bs": 4, "lora_r": None}.items():
        client.log_param(own.info.run_id, key, value)
    for step, (seconds, gib) in enumerate([(9, 3), (0.2, 5), (0.3, 4), (4, 4)]):
        client.log_metric(own.info.run_id, "step_time_s", seconds, step=step)
        client.log_metric(own.info.run_id, "allocated_gib", gib, step=step)
    client.set_terminated(own.info.run_id)
    _, [_, run] = imported("mlflow:sweep", "--map", "bs=micro_batch")
    assert (run.measured.step_time_s, run.measured.allocated_gib) == (0.3, 5)
    assert (run.metadata["date"], run.metadata["user"]) == ("2026-03-01T09:00:00+00:00", "ana")
    mlflow.search_runs([experiment]).to_csv("runs.csv", index=False)
    assert imported("runs.csv", "--map", "params.bs=micro_batch")[0]["added"] == 0
    assert "Did you mean 'sweep'?" in refusal("mlflow:swep")
