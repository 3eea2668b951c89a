"""Log lines are made with the format strings of the frameworks, or by the real Trainer."""

import pytest

from perfmodel.runs.logs import read_log, steps_in
from perfmodel.spec.errors import BadInput
from perfmodel.spec.resolve import resolve
from perfmodel.spec.run import GIB, memory_bytes, memory_labels

JOB = {"model": "gpt2", "hardware.gpu": "H100", "hardware.gpus": 8, "training.seq_len": 1024}
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **changes):
        fields = JOB | {name.replace("__", "."): value for name, value in changes.items()}
        (tmp_path / "train.log").write_text(text, "utf-8")
        return read_log(tmp_path / "train.log", resolve(fields), fields)

    return read


def megatron(times, batch=8, start=1):
    return "".join(
        f" [2025-03-01 10:00:00] iteration {step:8d}/{100:8d} | consumed samples: {step * 8:12d} |"
        f" elapsed time per iteration (ms): {ms:.1f} | learning rate: 1.000000E-04 |"
        f" global batch size: {batch:5d} | lm loss: 9.1E+00 |\n"
        for step, ms in enumerate(times, start)
    )


def megatron_memory(rank, steps, mib):
    return (
        f"[Rank {rank}] (after {steps} iterations) memory (MB) | allocated: 900.00 | max allocated:"
        f" {mib:.2f} | reserved: 1000.00 | max reserved: {mib + 1024:.2f}\n"
    )


def titan(step, gib, rate, name="step"):
    return (
        f"[rank0]:[titan] 2025-03-01 10:00:00,000 - root - INFO - \x1b[31m{name}: {step:2}  "
        f"\x1b[32mloss:  7.12345  \x1b[38;2;180;60;0mgrad_norm:  1.2345  \x1b[36mmemory: "
        f"{gib:5.2f}GiB(50.00%)  \x1b[34mtps: {rate:,}  \x1b[36mtflops: 300.12\x1b[39m\n"
    )


def nanotron(step, ms, mib=2048):
    start = "08/31/2024 14:37:31 [INFO|DP=0|PP=0|TP=0]: "
    return (
        f"{start} Memory usage: 64.15MiB. Peak allocated {mib:.2f}MiB. Peak reserved: 4096.00MiB\n"
        f"{start}iteration: {step} / 15 | consumed_tokens: 1.02K | elapsed_time_per_iteration_ms: "
        f"{ms} | tokens_per_sec: 109 | tokens_per_sec_per_gpu: 109 | global_batch_size: 8 | lr: 1\n"
    )


def bar(*ticks):
    return "".join(f"{n:3}%|█   | {n}/100 [{clock}<02:00,  2.0s/it]\r" for n, clock in ticks)


def gib(run):
    return {kind: size / GIB for kind, size in memory_bytes(run).items()}


def test_megatron_gives_the_steady_step_and_the_fullest_rank(read):
    log = megatron([9000, 510, 500, 2000, 490, 500]) + megatron_memory(0, 2, 2048)
    run, warnings = read(log + megatron_memory(1, 2, 4096), framework="megatron")
    assert (run.measured.step_time_s, run.measured.tokens_per_s) == (0.5, 16384)
    assert gib(run) == {"allocated": 4, "reserved": 5}
    assert not warnings and not run.set_aside


def test_a_log_copied_from_a_web_page_reads_the_same(read):
    log = megatron([9000, 510, 500, 490]).replace(" ", "\N{NO-BREAK SPACE}")
    assert read(log, hardware__gpu="RTX\N{NO-BREAK SPACE}3090")[0].measured.step_time_s == 0.5


def test_megatron_memory_after_one_step_is_kept_but_is_no_label(read):
    run, _ = read(megatron([900, 500]) + megatron_memory(0, 1, 2048))
    assert memory_bytes(run) and not memory_labels(run)


def test_steps_of_a_batch_ramp_up_are_left_out(read):
    run, _ = read(megatron([900, 100, 100, 100], batch=4) + megatron([600, 500], start=5))
    assert run.measured.step_time_s == 0.5


def test_a_log_of_another_job_is_refused(read):
    with pytest.raises(BadInput, match=r"train\.log: the log has training\.global_batch 32"):
        read(megatron([900, 500], batch=32), training__grad_accum=1)
    with pytest.raises(BadInput, match=r"hardware\.gpus 16, but the job has 8"):
        read("  world_size ...................... 16\n" + megatron([900, 500]))


def test_a_job_that_states_no_accumulation_takes_the_logs(read):
    run, warnings = read(megatron([900, 500], batch=32))
    assert run.job.training.grad_accum == 4
    assert "grad_accum is taken as 4" in warnings[0]


def test_torchtitan_rates_are_per_gpu_and_validation_is_left_out(read):
    log = titan(1, 30, 400) + titan(10, 40, 6000) + titan(10, 70, 90000, "validate step")
    run, _ = read(log + titan(20, 39, 6200), framework="torchtitan", parallel__pp=2)
    assert run.measured.tokens_per_s == 6100 * 8
    assert (gib(run), run.measured.rank) == ({"reserved": 40}, "first")


def test_nanotron_gives_rounded_times_and_the_first_ranks_peaks(read):
    log = nanotron(1, "4.71K") + nanotron(2, "1.02K", 3072) + nanotron(3, "980")
    run, _ = read(log, framework="nanotron", parallel__pp=2)
    assert run.measured.step_time_s == pytest.approx(1)
    assert (gib(run), run.measured.rank) == ({"allocated": 3, "reserved": 4}, "first")


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("Loading the model", 0),
        (megatron([900, 500]) * 2 + " iteration 3/ 100 | consumed", 2),
        (titan(1, 30, 400) + titan(10, 40, 6000) + titan(10, 70, 900, "validate step"), 2),
        (nanotron(1, "4.71K") + nanotron(2, "11.8") + nanotron(3, "11.8"), 3),
        (bar((0, "00:00"), (1, "00:10"), (2, "00:20"), (3, "00:30")) + "{'loss': 2.0}", 3),
        (bar((1, "00:00"), (2, "00:01")) + "{'loss': 2.0}", 0),  # too short for whole seconds
    ],
)
def test_steps_that_can_be_timed_are_counted_once(text, steps):
    assert steps_in(text) == steps


def test_an_oom_counts_only_if_training_did_not_go_on(read):
    assert read(OOM)[0].measured.outcome == "oom"
    assert read(megatron([900, 500]) + OOM)[0].measured.outcome == "oom"
    assert read(OOM + megatron([900, 500]))[0].measured.outcome == "ok"


def test_a_crash_is_a_failure_and_a_log_without_steps_is_refused(read):
    assert read("Traceback (most recent call last):\nKeyError")[0].measured.outcome == "failed"
    with pytest.raises(BadInput, match="no training step"):
        read("Loading the model\n")
    with pytest.raises(BadInput, match="before a step after warm-up"):
        read(megatron([900]))


def test_the_trainers_table_gives_the_peak_and_the_time_without_evaluation(read):
    log = """{'eval_loss': 2.1, 'eval_runtime': 20.0, 'eval_samples_per_second': 9.0}
***** train metrics *****
  before_init_mem_gpu        =     1024MB
  init_mem_gpu_alloc_delta   =        0MB
  train_mem_gpu_alloc_delta  =     2048MB
  train_mem_gpu_peaked_delta =     3072MB
  train_runtime              = 0:01:40.00
  train_samples_per_second   =        3.2
  train_steps_per_second     =        0.4
"""
    run, warnings = read(log)
    assert (run.measured.step_time_s, gib(run)) == (2, {"allocated": 6})
    assert "every sample is taken to have 1024" in warnings[0]


def test_an_unfinished_trainer_run_is_timed_by_its_progress_bar(read):
    log = bar((0, "00:00"), (1, "00:30"), (21, "01:10"))
    assert read(log + "{'loss': 2.0, 'epoch': 0.1}\n")[0].measured.step_time_s == 2


def test_the_real_trainers_output_and_state_give_its_time_and_lengths(read, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=6,
        per_device_train_batch_size=2,
        include_num_input_tokens_seen="all",
        logging_steps=3,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    samples = [{"input_ids": [1] * 16, "labels": [1] * 16}] * 12
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    seconds = trainer.train().metrics["train_runtime"] / 6
    trainer.save_state()
    for text in (capsys.readouterr().out, (tmp_path / "trainer_state.json").read_text()):
        run, _ = read(text, hardware__gpus=1, training__micro_batch=2)
        assert run.measured.step_time_s == pytest.approx(seconds, rel=0.01)
        assert run.job.training.mean_seq_len == pytest.approx(16, rel=0.01)
        assert "outcome" in run.set_aside


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_torn_character_is_replaced_and_the_rest_of_the_log_is_kept(tmp_path, read, encoding):
    text = megatron([900, 500, 500, 500, 500, 500]) + " 50%|██"
    (tmp_path / "torn.log").write_bytes(f"{text}█".encode(encoding)[:-1])
    torn, _ = read_log(tmp_path / "torn.log", resolve(JOB), JOB)
    whole, _ = read(text + "\N{REPLACEMENT CHARACTER}")
    assert (torn.id, torn.measured) == (whole.id, whole.measured)
