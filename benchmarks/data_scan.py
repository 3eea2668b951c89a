"""Counting a large data set: CPU time, memory, and the same answer again. Exits with 1 on a miss.

    python benchmarks/data_scan.py TOKENIZER.json [--gigabytes 1]

The rows are made of Python's own documentation, and each case runs the whole command.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

WORDS = " ".join(topics.values()).split()
LIMIT_S, DISTINCT_ROWS = 60, 20_000
MODEL = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257}


def text(draw: random.Random, words: int) -> str:
    start = draw.randrange(len(WORDS) - 2 * words)
    return " ".join(WORDS[start : start + draw.randint(words // 2, words * 3 // 2)])


def chat(draw: random.Random) -> dict[str, object]:
    roles = ("user", "assistant") * 2
    return {"messages": [{"role": role, "content": text(draw, 60)} for role in roles]}


CASES = {"chats": chat, "short texts": lambda draw: {"text": text(draw, 15)}}


def predict(folder: Path, data: Path) -> tuple[float, float]:
    """CPU seconds, and peak MiB."""
    job = ["--model", str(folder), "--gpu", "H100", "--set", "training.seq_len=1024"]
    command = [sys.executable, "-m", "perfmodel", "predict", *job, "--dataset", str(data)]
    environment = os.environ | {"PERFMODEL_HOME": str(folder / "home")}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("--gigabytes", type=float, default=1.0)
    options, slowest = parser.parse_args(), 0.0
    print("| rows | bytes a row | CPU time | peak memory | asked again |\n| --- |" + " ---: |" * 4)
    for name, row in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder, draw = Path(scratch), random.Random(0)
            shutil.copy(options.tokenizer, folder / "tokenizer.json")
            (folder / "config.json").write_text(json.dumps(MODEL))
            block = "".join(json.dumps(row(draw)) + "\n" for _ in range(DISTINCT_ROWS))
            with (data := folder / "data.jsonl").open("w") as file:
                file.writelines([block] * max(round(options.gigabytes * 1e9 / len(block)), 1))
            (first, peak), (again, _) = predict(folder, data), predict(folder, data)
            slowest = max(slowest, first * 1e9 / data.stat().st_size)
        size = len(block) // DISTINCT_ROWS
        print(f"| {name} | {size:,} | {first:.0f} s | {peak:.0f} MiB | {again:.1f} s |", flush=True)
    return int(slowest > LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
