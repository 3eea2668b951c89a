"""`perfmodel diagnose`, on messages in the shapes that PyTorch, vLLM and Slurm print."""

import gzip
import json
from pathlib import Path

import pytest

from tests.stand_ins import nvml

CONFIG = """
base_model: Qwen/Qwen3-8B
load_in_4bit: true
adapter: qlora
sequence_len: {length}
pad_to_sequence_len: true
micro_batch_size: 2
gradient_checkpointing: true
"""
FULL = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {tried}. GPU 0 has a total "
    "capacity of 23.52 GiB of which {free} is free. {held} memory in use. Of the allocated memory "
    "{used} GiB is allocated by PyTorch, and {unused} is reserved by PyTorch but unallocated."
)
OWN = "Including non-PyTorch memory, this process has {} GiB"
LARGE = FULL.format(
    tried="9.27 GiB", free="5.10 GiB", held=OWN.format(18.4), used=16.9, unused="1.05 GiB"
)
SHARED = FULL.format(
    tried="148.00 MiB",
    free="0 bytes",
    held="Process 11 has 20.50 GiB memory in use. Process 12 has 3.02 GiB",
    used=2.5,
    unused="5.99 MiB",
)
IN_PIECES = FULL.format(
    tried="2.32 GiB", free="1.10 GiB", held=OWN.format(22.4), used=17.0, unused="4.90 GiB"
)
OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate 786.00 MiB (GPU 0; 23.52 GiB total "
    "capacity; 21.82 GiB already allocated; 277.12 MiB free; 22.17 GiB reserved in total)"
)
VLLM = (
    "ValueError: Free memory on device (8.44/23.52 GiB) on startup is less than desired GPU memory "
    "utilization (0.9, 21.17 GiB)."
)


def raised(message, *functions):
    frames = "".join(f'  File "code.py", line 7, in {name}\n    call()\n' for name in functions)
    return f"Traceback (most recent call last):\n{frames}{message}\n"


def steps(count, seconds):
    return "".join(
        f" iteration {n}/ 900 | elapsed time per iteration (ms): {seconds * 1000:.1f} |\n"
        for n in range(1, count + 1)
    )


@pytest.fixture
def diagnose(main, tmp_path, monkeypatch):
    nvml(monkeypatch, [])
    monkeypatch.chdir(tmp_path)

    def run(log, length=1024, encoding="utf-8", flags=("--gpu", "RTX 4090")):
        Path("my.yaml").write_text(CONFIG.format(length=length))
        Path("train.log").write_bytes(log.encode(encoding))
        done = main("diagnose", "my.yaml", "--log", "train.log", "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize(
    ("log", "cause", "said"),
    [
        (LARGE, "too-large", "the run differs from this job"),
        (OLD, "too-large", "21.8 GiB of 23.5 GiB allocated"),
        (SHARED, "other-process", "held 20.5 GiB"),
        (IN_PIECES, "fragmentation", "expandable_segments"),
        (raised(OLD, "main", "from_pretrained"), "loading", "before training"),
        (raised(LARGE, "train", "evaluate", "forward"), "evaluation", "eval_batch_size: 1"),
        (raised(VLLM, "init_device"), "generation", "Lower vLLM's"),
        ("Available KV cache memory: -2.77 GiB", "generation", "Raise vLLM's"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "host-memory", "RAM"),
        ("  exitcode  : -9 (pid: 71)", "host-memory", "most often"),
        ("JOB 7 CANCELLED AT 2026 DUE TO TIME LIMIT\n  exitcode  : -9", "unknown", "no lack"),
        ("torch.AcceleratorError: CUDA error: out of memory", "unknown", "no figures"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling", "unknown", "token id"),
        (raised("KeyError: 'text'", "main"), "unknown", "KeyError: 'text'"),
        (steps(5, 1) + raised("KeyError: 3", "compute_loss"), "unknown", "KeyError: 3"),
        (f" 1%|#| 4/900 [0:04]\n{LARGE}\n 1%|#| 5/900 [0:05]", "too-large", "after step 4"),
        (f"│ /a/trainer.py:9 in evaluate   │\n{LARGE}", "evaluation", "in an evaluation"),
        (
            '[rank1]:   File "a.py", line 1, in evaluate\n'
            f"[rank0]: Traceback (most recent call last):\n[rank1]: {LARGE}",
            "evaluation",
            "in an evaluation",
        ),
        ("", "unknown", "no timed steps"),
    ],
)
def test_each_kind_of_ending_is_told_from_the_others(diagnose, log, cause, said):
    found = diagnose(log)
    assert found["cause"] == cause
    assert said in found["explanation"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_tensor_is_named_and_the_fix_is_in_the_file_s_keys(diagnose, encoding):
    log = steps(3, 1) + "x" * 3_000_000 + "\n" + raised(LARGE, "forward", "ForCausalLMLoss")
    found = diagnose(log.replace("\n", "\r\n"), 8192, encoding, flags=())
    assert "9.27 GiB is 2 × 8,192 × 151,936 logits in fp32" in found["explanation"]
    assert "CutCrossEntropyPlugin" in found["fixes"][0]
    assert found["measured"].items() >= {"tried_gib": 9.27, "place": "loss", "step": 3}.items()
    assert found["answer"]["job"]["hardware"]["gpu"] == "RTX 4090"  # by its size


def test_a_living_run_is_normal_or_slow_and_an_oom_that_it_got_past_is_no_cause(diagnose):
    expected = diagnose("")["answer"]["throughput"]["step_time_s"]
    assert diagnose(f"{LARGE}\n{steps(5, expected['value'])}")["cause"] == "normal"
    slow = diagnose("NCCL INFO Using network Socket\n" + steps(5, 1.1 * expected["high"]))
    assert (slow["cause"], "TCP sockets" in slow["fixes"][0]) == ("slow", True)


def test_a_gzipped_log_is_read_and_a_log_is_no_config(diagnose, main):
    diagnose(raised(SHARED, "forward"))
    Path("log.gz").write_bytes(gzip.compress(b"line\n" * 10 + SHARED.encode()))
    assert main("diagnose", "my.yaml", "--log", "log.gz").stdout.startswith("OTHER PROCESS")
    done = main("predict", "my.yaml", Path("train.log").rename("oom.txt"))
    assert (done.returncode, "perfmodel diagnose CONFIG --log oom.txt" in done.stderr) == (2, True)


def test_a_pasted_message_is_read_though_the_terminal_wrapped_it(cli, tmp_path):
    (tmp_path / "my.yaml").write_text(CONFIG.format(length=1024))
    done = cli("diagnose", tmp_path / "my.yaml", input=SHARED.replace(". ", ".\n"))
    assert done.stdout.startswith("OTHER PROCESS")


@pytest.mark.parametrize(("tried", "verdict"), [("9.27 GiB", "oom"), ("5.55 GiB", "fits")])
def test_beside_short_data_the_log_decides_the_length_and_there_is_a_fix(
    diagnose, main, tried, verdict
):
    Path("chat.yaml").write_text(
        CONFIG.format(length=8192).replace("pad_to_sequence_len: true", "sample_packing: false")
        + "lora_r: 32\nlora_target_linear: true\nflash_attention: true\nbf16: auto\n"
        + "optimizer: adamw_bnb_8bit\ndatasets: [{path: chats.jsonl, type: chat_template}]"
    )
    chat = {"messages": [{"role": "user", "content": "How do I do it? " * 45}]}
    Path("chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 50)
    Path("oom.txt").write_text(LARGE.replace("9.27 GiB", tried))
    found = json.loads(main("diagnose", "chat.yaml", "--log", "oom.txt", "--json").stdout)
    assert (found["cause"], found["answer"]["verdict"]) == ("too-large", verdict)
    assert ("2 × 8,192 × 151,936 logits" in found["explanation"]) == (verdict == "oom")
    assert found["fixes"][0].startswith("Set ")
