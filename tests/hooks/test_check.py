import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

import perfmodel
from perfmodel.hooks.guard import PerfmodelWarning
from perfmodel.physics.parameters import count_parameters
from tests.stand_ins import H100, nvidia_driver

SMALL = {"model": "llama-3.2-1b", "training": {"seq_len": 1024, "micro_batch": 2}}
TOO_BIG = {**SMALL, "hardware": {"gpu": "H100"}, "training": {"seq_len": 4096, "micro_batch": 16}}


def llama_7b(dtype=torch.bfloat16):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(LlamaConfig(), dtype=dtype)


def test_a_file_that_fits_is_reported_on_stderr_as_predict_answers_it(tmp_path, capsys):
    path = tmp_path / "job.yaml"
    path.write_text("model: gpt2\nhardware: {gpu: H100}\ntraining: {seq_len: 1024}\n")
    answer = perfmodel.check(path)
    assert answer.memory == perfmodel.predict(path).memory
    printed = capsys.readouterr()
    assert (printed.out, printed.err[:15]) == ("", "perfmodel: fits")


def test_an_oom_stops_the_job_and_says_what_to_change():
    with pytest.raises(perfmodel.WillNotFit) as raised:
        perfmodel.check(TOO_BIG)
    error = pickle.loads(pickle.dumps(raised.value))  # as a spawned rank hands it to its parent
    assert error.answer.verdict == "oom"
    assert "Fits with training." in str(error)
    assert "PERFMODEL_CHECK=warn" in str(error)


def test_warn_reports_an_oom_and_bad_input_without_stopping(monkeypatch, capsys):
    monkeypatch.setenv("PERFMODEL_CHECK", "Warn")
    assert perfmodel.check(TOO_BIG).verdict == "oom"
    assert "will not fit" in capsys.readouterr().err
    with pytest.warns(PerfmodelWarning, match="missing.yaml"):
        assert perfmodel.check("missing.yaml") is None


def test_off_does_nothing(monkeypatch, capsys):
    monkeypatch.setenv("PERFMODEL_CHECK", "off")
    assert perfmodel.check(TOO_BIG) is None
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        ([SMALL], {"seq_length": 5}, "seq_len"),
        ([SMALL], {"gpu": "H1000"}, "H1000"),
        ([42], {}, "not int"),
        ([LlamaConfig()], {"gpu": "H100"}, "seq_len is missing"),
    ],
)
def test_bad_input_raises_invalid_job(sources, settings, message):
    with pytest.raises(perfmodel.InvalidJob, match=message):
        perfmodel.check(*sources, **settings)


def test_a_fault_is_a_warning_even_where_warnings_are_errors(monkeypatch, capsys):
    monkeypatch.setattr("perfmodel.hooks.check.check_draft", lambda draft: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert perfmodel.check(TOO_BIG) is None
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_damaged_bundle_never_ends_the_training(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFMODEL_BUNDLE", str(tmp_path))
    with pytest.warns(PerfmodelWarning, match="bundle"):
        assert perfmodel.check(TOO_BIG) is None


def test_memory_that_another_process_holds_is_not_free(monkeypatch):
    nvidia_driver(monkeypatch, [(H100, 75000, 6000)], processes=[(0, 1, 75000)])
    with pytest.raises(perfmodel.WillNotFit) as raised:
        perfmodel.check(SMALL)
    answer = raised.value.answer
    assert answer.memory.capacity_gib == pytest.approx(6000 / 1024, abs=0.01)
    assert any("Other processes hold 73.2 GiB" in warning for warning in answer.warnings)


def test_memory_that_the_caller_holds_counts_as_free(monkeypatch):
    nvidia_driver(monkeypatch, [(H100, 75000, 6000)], processes=[(0, os.getpid(), 75000)])
    assert perfmodel.check(SMALL).memory.capacity_gib > 78


def test_in_a_container_torch_says_what_the_caller_holds(monkeypatch, cuda):
    nvidia_driver(monkeypatch, [(H100, 75000, 6000)])
    cuda.held = 74500 << 20
    assert perfmodel.check(SMALL).memory.capacity_gib > 78


def test_a_named_gpu_stands_and_the_difference_is_told(monkeypatch):
    nvidia_driver(monkeypatch, [("Tesla T4", 0, 14900)])
    answer = perfmodel.check(SMALL, gpu="H100")
    assert answer.memory.capacity_gib > 78
    assert any("here is a Tesla T4" in warning for warning in answer.warnings)


def test_one_process_has_one_gpu_unless_the_job_is_sharded(monkeypatch):
    nvidia_driver(monkeypatch, [(H100, 0, 81080)] * 4)
    assert perfmodel.check(SMALL).job.hardware.gpus == 1
    assert perfmodel.check(SMALL, zero=3).job.hardware.gpus == 4


def test_without_a_gpu_it_answers_for_the_cpu_and_stops_nothing():
    answer = perfmodel.check(model="llama-3.1-405b", seq_len=4096)
    assert (answer.verdict, answer.job.hardware.gpu) == ("oom", "cpu")
    assert any("No GPU was found" in warning for warning in answer.warnings)


def test_an_unknown_local_gpu_is_a_warning(monkeypatch):
    nvidia_driver(monkeypatch, [("NVIDIA Z9000", 0, 9000)])
    with pytest.warns(PerfmodelWarning, match="Z9000"):
        assert perfmodel.check(SMALL) is None


def test_a_later_rank_prints_nothing(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert perfmodel.check(SMALL, gpu="H100").job.hardware.gpus == 4
    assert capsys.readouterr().err == ""


def test_a_live_model_gives_its_shape_dtype_adapters_and_recomputation():
    from peft import LoraConfig, get_peft_model

    model = llama_7b()
    parameters = model.num_parameters()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.gradient_checkpointing_enable()
    with torch.device("meta"):
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    job = perfmodel.check(model=model, seq_len=4096, micro_batch=2, gpu="H100").job
    training = job.training
    assert count_parameters(job.model) == parameters
    assert (training.method, training.lora_rank, training.lora_targets) == (
        "lora",
        4,
        ("q", "down"),
    )
    assert (training.precision, training.recompute) == ("bf16-pure", "full")


def test_a_config_will_do_and_an_example_gives_the_batch():
    batch = {"input_ids": torch.zeros(3, 512, dtype=torch.long)}
    training = perfmodel.check(LlamaConfig(num_hidden_layers=2), batch, gpu="H100").job.training
    assert (training.micro_batch, training.seq_len) == (3, 512)


def test_a_mostly_frozen_model_is_not_taken_for_full_training():
    model = llama_7b(torch.float32)
    model.model.requires_grad_(False)
    with pytest.warns(PerfmodelWarning, match="frozen.*example_input"):
        assert perfmodel.check(model, seq_len=512, gpu="A100-40GB") is None


def test_training_arguments_are_read_and_answered_in_their_own_keys(tmp_path):
    args = TrainingArguments(tmp_path, per_device_train_batch_size=8, gradient_accumulation_steps=2)
    with pytest.raises(perfmodel.WillNotFit) as raised:
        perfmodel.check(args, llama_7b(), seq_len=4096, gpu="H100")
    training = raised.value.answer.job.training
    assert (training.global_batch, training.precision) == (16, "bf16-pure")
    assert "per_device_train_batch_size" in str(raised.value)
    assert not any("unknown" in warning for warning in raised.value.answer.warnings)


def test_checking_a_file_imports_no_heavy_library():
    heavy = {"torch", "transformers", "polars", "pandas", "pyarrow", "sklearn", "scipy", "lightgbm"}
    code = f"import sys, perfmodel; perfmodel.check({SMALL}, gpu='H100'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "perfmodel: fits" in done.stderr
    assert not heavy & set(done.stdout.split())


def test_a_limit_that_no_sample_of_the_config_s_data_reaches_stops_nothing(tmp_path, main):
    config = tmp_path / "my.yaml"
    config.write_text(
        "base_model: Qwen/Qwen3-8B\nadapter: qlora\nload_in_4bit: true\nsequence_len: 16384\n"
        "micro_batch_size: 2\ngradient_checkpointing: true\ndatasets: [{path: rows.jsonl}]\n"
    )
    with pytest.raises(perfmodel.WillNotFit):
        perfmodel.check(config, gpu="RTX 4090")
    (tmp_path / "rows.jsonl").write_text('{"text": "a short sample"}\n' * 20)
    assert perfmodel.check(config, gpu="RTX 4090").verdict == "fits"
    assert main("run", "--job", config, "--gpu", "RTX 4090", "--", "true").returncode == 0
