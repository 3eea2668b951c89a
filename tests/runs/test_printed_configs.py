"""Logs that print their config, alone and in folders."""

import json
from pathlib import Path

import pytest

from perfmodel.runs.logs import read_log

FILES = Path(__file__).parent / "files"
MEGATRON, AXOLOTL = ((FILES / f"{name}.log").read_text() for name in ("megatron-args", "axolotl"))
CONFIG = {
    "base_model": "gpt2",
    "sequence_len": 1024,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "batch_size": 16,
    "world_size": 2,
    "bf16": True,
    "device_map": {"": 0},
    "env_capabilities": {"torch_version": "2.8.0"},
}
PRINTED = f"[2026-03-01 09:00:00,123] [INFO] [axolotl] config:\n{json.dumps(CONFIG, indent=2)}\n"
NANOTRON = """Config:
Config(general=GeneralArgs(project='debug', step=None),
       parallelism=ParallelismArgs(dp=2, pp=2, tp=2,
                                   pp_engine=<nanotron.parallel.OneForwardOneBackwardPipelineEngine object at 0x7f>,
                                   tp_mode=<TensorParallelLinearMode.REDUCE_SCATTER: 2>),
       model=ModelArgs(model_config=LlamaConfig(hidden_size=2048, num_hidden_layers=16, is_llama_config=True),
                       dtype=torch.bfloat16),
       checkpoints=CheckpointsArgs(checkpoints_path=PosixPath('checkpoints')),
       tokens=TokensArgs(sequence_length=4096, micro_batch_size=2, batch_accumulation_per_replica=8))
Model Config:
iteration: 1 / 9 | consumed_tokens: 131K | elapsed_time_per_iteration_ms: 4.71K | global_batch_size: 32 |
iteration: 2 / 9 | consumed_tokens: 262K | elapsed_time_per_iteration_ms: 1.5K | global_batch_size: 32 |
"""  # noqa: E501


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def with_arguments(**more):
    lines = "".join(f"  {key} {'.' * (48 - len(key))} {value}\n" for key, value in more.items())
    return MEGATRON.replace("  swiglu", lines + "  swiglu")


def job_file(saved, training, cp):
    return saved(
        "job.yaml",
        "model: llama-3.1-8b\nframework: megatron\nhardware: {gpu: H100, gpus: 8}\n"
        f"training: {{seq_len: 8192, {training}}}\nparallel: {{cp: {cp}}}\n",
    )


@pytest.mark.parametrize("rank", ["", " 0: ", "[default0]:"])
def test_megatrons_log_gives_its_own_job_and_date(imported, saved, rank):
    log = saved("train.log", prefixed(MEGATRON, rank))
    _, [run] = imported(log, "--gpu", "H100")
    job = run.job
    assert (job.hardware.gpus, job.parallel.cp, job.parallel.zero) == (8, 2, 1)
    assert (job.model.kv_heads, job.model.vocab, job.training.recompute) == (8, 128256, "full")
    assert (job.training.global_batch, run.metadata["date"]) == (128, "2026-11-06T10:07:00+00:00")
    assert run.measured.step_time_s == pytest.approx(17.0045)
    assert read_log(log, overrides={"hardware.gpu": "H100"})[0] == run
    assert imported(log, "--gpu", "H100")[0]["added"] == 0


def test_a_log_is_a_config_whose_defaults_ask_for_nothing(main, saved):
    log = with_arguments(
        add_bias_linear=False,
        attention_backend="AttnBackend.unfused",
        grpo_group_size=2,
        dino_teacher_temp=0.07,
        moe_token_dispatcher_type="allgather",
        num_experts=None,
    )
    result = main("predict", saved("train.log", log), "--gpu", "H100", "--json")
    job = json.loads(result.stdout)["job"]
    assert job["training"]["attention"] == "eager" and not job["model"].get("mlp_bias")
    assert "dino" not in result.stdout


def test_a_log_that_contradicts_its_job_is_refused(refusal, saved):
    log = FILES / "megatron-args.log"
    said = refusal(log, "--job", job_file(saved, "precision: fp16", cp=1))
    assert "parallel.cp 2, but the job has 1" in said and "training.precision bf16" in said
    job = job_file(saved, "precision: bf16", cp=2)
    assert "model.layers 32" in refusal(log, "--job", job, "--model", "qwen2.5-7b")
    assert "hardware.gpus 8, but the job has 16" in refusal(log, "--gpu", "H100", "--gpus", 16)
    assert "--gpu" in refusal(log)


def test_deepspeeds_own_world_size_is_not_the_jobs(imported, saved):
    log = saved("train.log", MEGATRON + "[INFO] [config.py]   world_size ................... 4\n")
    assert imported(log, "--gpu", "H100")[1][0].job.hardware.gpus == 8


def test_what_a_job_leaves_out_is_the_logs(imported, saved):
    _, [run] = imported(FILES / "megatron-args.log", "--job", job_file(saved, "", cp=2))
    assert (run.job.training.recompute, run.job.training.global_batch) == ("full", 128)
    assert "training.recompute" not in run.assumed


def test_axolotls_own_keys_are_read(imported, saved):
    told, [run] = imported(saved("debug.log", PRINTED + AXOLOTL), "--gpu", "H100")
    assert (run.measured.memory_gib, run.measured.reserved_gib) == (14.2, 17)
    assert run.measured.step_time_s == pytest.approx(6.2, rel=0.001)
    assert run.measured.tokens_per_s == pytest.approx(2 * 1199, rel=0.001)
    assert run.metadata["versions"] == {"torch": "2.8.0"} and "speed" not in run.set_aside
    assert not any("counts no tokens" in line or "device_map" in line for line in told["warnings"])


def test_a_packed_job_keeps_its_length_whatever_is_masked(imported, saved):
    packed = PRINTED.replace('"bf16"', '"sample_packing": true, "bf16"')
    _, [run] = imported(saved("debug.log", prefixed(packed, "0: ") + AXOLOTL), "--gpu", "H100")
    assert run.job.training.mean_seq_len is None and not run.set_aside


def test_axolotls_rate_times_a_log_that_has_no_progress_bar(imported, saved):
    lines = "".join(line for line in AXOLOTL.splitlines(keepends=True) if "'loss'" in line)
    _, [run] = imported(saved("debug.log", PRINTED + lines), "--gpu", "H100")
    assert run.measured.tokens_per_s == 2 * 1199 and "speed" in run.set_aside  # unpacked


def test_nanotrons_log_gives_its_own_job(imported, saved):
    log = prefixed(NANOTRON, "[default0]:08/31/2024 14:37:22 [INFO|DP=0|PP=0|TP=0]: ")
    _, [run] = imported(saved("log.out", log), "--gpu", "H100")
    job = run.job
    assert (job.hardware.gpus, job.parallel.sp, job.parallel.schedule) == (8, True, "1f1b")
    assert (job.model.layers, run.measured.step_time_s) == (16, 1.5)
    assert run.metadata["date"] == "2024-08-31T14:37:22+00:00"


def test_a_folder_of_logs_is_read_and_its_bad_ones_are_listed(imported, refusal, saved, tmp_path):
    saved("logs/slurm-1.out", MEGATRON)
    saved("logs/sft/debug.log", PRINTED + AXOLOTL)
    saved("logs/notes.txt", "Try a larger batch.")
    saved("logs/bare.log", AXOLOTL)
    assert "bare.log" in (said := refusal(tmp_path / "logs", "--gpu", "H100")) and "--job" in said
    told, runs = imported(tmp_path / "logs", "--gpu", "H100", "--skip-bad")
    assert {run.metadata["log"] for run in runs} == {"slurm-1.out", "debug.log"}
    assert ["bare.log" in line for line in told["skipped"]] == [True]
