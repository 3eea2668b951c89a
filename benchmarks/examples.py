"""How many of the training examples in some folders perfmodel reads, and answers offline.

    python -m benchmarks.examples FOLDER... [--list]

What counts as an example, and as a LoRA job, is told from a file's text by the patterns below,
with no help from the readers. An example is answered if it gets a verdict on H100s, with no
network and no cached model. It is read if it gets one as it stands or with a stand-in for its
model. Exits with 1 if the folders together miss a target.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from perfmodel.api import answer_batch
from perfmodel.spec.answer import Answer
from perfmodel.spec.errors import InvalidJob, first_line
from perfmodel.spec.files import read_text

READ_TARGET, ANSWERED_TARGET = 0.9, 0.7
STAND_INS = ("qwen3-vl-8b", "qwen3-vl-30b-a3b")  # dense and a mixture, both with a tower
GPU_COUNTS = (None, 8, 64)  # the file's own first; the others are for a layout that needs more
REASONS_SHOWN = 5

_CONFIG = r"^\s*\"?(learning_rate|lr|micro_batch_size|per_device_train_batch_size)\"?\s*[:=]"
_SCRIPT = (
    r"\b(swift|megatron) (sft|pt|rlhf)\b|\b(llamafactory-cli|axolotl) train\b"
    r"|--(learning.rate|lr)\b|adv_estimator=\W*(\w+:-)?grpo"
)
_PYTHON = r"Trainer\(|\b(sft|rlhf|pretrain)_main\("
TRAINS = {
    **dict.fromkeys((".yaml", ".yml", ".toml", ".json"), _CONFIG),
    **dict.fromkeys((".sh", ".slurm", ".sbatch"), _SCRIPT),
    **dict.fromkeys((".py", ".ipynb"), _PYTHON),
}
# Training that is not SFT, pre-training, preference tuning or GRPO of a language or
# vision-language model, and files that only lay a job out.
OTHER_WORK = {
    "a launcher's file": r"\"zero_optimization\"\s*:|^compute_environment:",
    "no training": r"^do_train: false|^do_predict: true",
    "PPO or distillation": r"(rlhf_type|stage)\W+(ppo|gkd)\b|adv_estimator=\W*gae|^kd_trainer: t",
    "a classifier, reward or embedding model": (
        r"task_type\W+(seq_cls|embedding|\w*reranker)|(rlhf_type|stage)\W+rm\b|--num_labels"
        r"|^(process_)?reward_model: true|SentenceTransformer|ForSequenceClassification"
    ),
    "speech or diffusion": r"(?i:(model|pretrained).*(tts|whisper|csm-|orpheus|llasa|diffusion))",
}
LORA = (
    r"(adapter|finetuning_type|tuner_type|train_type|name)\W+q?lora\b|\blora_r(ank)?\W+[1-9]"
    r"|get_peft_model\(|LoraConfig\(|use_peft|\bswift (sft|pt|rlhf) +\\?\s*--"
)
NOT_LORA = r"(finetuning|tuner|train)_type\W+(?!\w*lora)\w|^adapter:\s*$|full_finetuning\W+True"


class Outcome(Struct, frozen=True):
    path: Path
    is_answered: bool
    is_read: bool
    is_lora_as_full: bool
    reason: str  # why it is not read, or else why it is not answered


def code_of(path: Path) -> str:
    """Without comments, or a notebook's prose and output."""
    text = read_text(path, limit=path.stat().st_size)
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return re.sub(r"(^|[ \t])#.*", "", text, flags=re.MULTILINE)


def examples_in(folder: Path, left_out: Counter[str]) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.rglob("*")):
        if path.suffix not in TRAINS or not path.is_file():
            continue
        try:
            code = code_of(path)
        except (ValueError, KeyError):
            left_out["not a text or a notebook"] += 1
            continue
        if not _has(TRAINS[path.suffix], code):
            continue
        if work := next((name for name, marks in OTHER_WORK.items() if _has(marks, code)), None):
            left_out[work] += 1
        else:
            yield path, code


def outcome_of(path: Path, code: str) -> Outcome:
    is_lora = _has(LORA, code) and not _has(NOT_LORA, code)
    reasons: list[str] = []
    for model in (None, *STAND_INS):
        answer = _answer(path, model)
        if isinstance(answer, Answer):
            as_full = is_lora and answer.job.training.method == "full"
            return Outcome(path, not reasons, True, as_full, reasons[0] if reasons else "")
        reasons.append(first_line(answer).replace(f"{path}: ", ""))
    return Outcome(path, False, False, False, reasons[1])


def _answer(path: Path, model: str | None) -> Answer | InvalidJob:
    """Or the refusal of the file's own count of GPUs, if no count is answered."""
    refusals = []
    for gpus in GPU_COUNTS:
        given = {"hardware.gpu": "H100", "hardware.gpus": gpus, "model.name": model}
        (answer,) = answer_batch([path], {key: value for key, value in given.items() if value})
        if isinstance(answer, Answer):
            return answer
        refusals.append(answer)
        if not re.search(r"GPU|gpus", str(answer)):
            break
    return refusals[0]


def _kind(reason: str) -> str:
    """The first sentence, without what is particular to one file."""
    return re.sub(r"'[^']*'|\b\d+\b", "_", reason.partition(". ")[0])[:110]


def _has(pattern: str, code: str) -> bool:
    return re.search(pattern, code, re.MULTILINE) is not None


def _row(name: str, outcomes: Sequence[Outcome]) -> str:
    def share(count: int) -> str:
        return f"{count} ({count / max(len(outcomes), 1):.0%})"

    read = share(sum(each.is_read for each in outcomes))
    answered = share(sum(each.is_answered for each in outcomes))
    as_full = sum(each.is_lora_as_full for each in outcomes)
    return f"| {name} | {len(outcomes)} | {read} | {answered} | {as_full} |"


def _print_rest(outcomes: Sequence[Outcome], each_file: bool) -> None:
    for title, is_read in (("not read", False), ("read, not answered", True)):
        rest = [each for each in outcomes if each.is_read == is_read and not each.is_answered]
        for kind, count in Counter(_kind(each.reason) for each in rest).most_common(REASONS_SHOWN):
            print(f"  {title}: {count} x {kind}")
        for each in rest if each_file else ():
            print(f"    {each.path}: {each.reason}")
    for each in outcomes:
        if each.is_lora_as_full:
            print(f"  LoRA read as full training: {each.path}")


def report(folders: Sequence[Path], each_file: bool) -> bool:
    """Whether the targets are met."""
    rows, everything = [], []
    for folder in folders:
        left_out: Counter[str] = Counter()
        outcomes = [outcome_of(path, code) for path, code in examples_in(folder, left_out)]
        print(folder)
        for work, count in left_out.most_common():
            print(f"  left out: {count} x {work}")
        _print_rest(outcomes, each_file)
        rows.append(_row(str(folder), outcomes))
        everything += outcomes
    print("\n| folder | examples | read | answered offline | LoRA read as full |")
    print("| --- | ---: | ---: | ---: | ---: |", *rows, _row("all", everything), sep="\n")
    return (
        sum(each.is_read for each in everything) >= READ_TARGET * len(everything)
        and sum(each.is_answered for each in everything) >= ANSWERED_TARGET * len(everything)
        and not any(each.is_lora_as_full for each in everything)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--list", action="store_true", help="name each file that is not answered")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=empty)
        sys.exit(not report(arguments.folders, arguments.list))


if __name__ == "__main__":
    main()
