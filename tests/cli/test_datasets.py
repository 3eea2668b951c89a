"""How long, and how much: `predict` and `check` on a job whose data is here."""

import csv
import gzip
import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from perfmodel.cli import pipes
from perfmodel.readers.data import counting, counts, longest

PROSE = "the small boat drifted past the harbour while people watched from their windows"
SHORT, LONG = PROSE, " ".join([PROSE] * 40)
CHAT = {
    "base_model": "Qwen/Qwen3-8B",
    "load_in_4bit": True,
    "adapter": "qlora",
    "lora_r": 32,
    "lora_target_linear": True,
    "datasets": [{"path": "rows.jsonl", "type": "chat_template"}],
    "num_epochs": 3,
    "sequence_len": 8192,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "gradient_checkpointing": True,
    "flash_attention": True,
    "optimizer": "adamw_bnb_8bit",
    "bf16": "auto",
}
SMALL = "Qwen/Qwen2.5-0.5B"
BATCH = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "bf16": True}
TRL = {"model_name_or_path": SMALL, "dataset_name": "rows.jsonl", "max_length": 4096, **BATCH}
AXOLOTL = CHAT | {"base_model": SMALL}
FACTORY = {"model_name_or_path": SMALL, "stage": "sft", "cutoff_len": 4096, "dataset": "a", **BATCH}
SWIFT = {"model": SMALL, "tuner_type": "lora", "max_length": 4096, **BATCH}
TORCHTUNE = {
    "model": {"_component_": "torchtune.models.qwen2_5.qwen2_5_0_5b"},
    "tokenizer": {"max_seq_len": 4096},
    "dataset": {"source": "json", "data_files": "rows.jsonl"},
    "batch_size": 2,
    "gradient_accumulation_steps": 8,
    "epochs": 3,
}
LITGPT = {
    "checkpoint_dir": f"checkpoints/{SMALL}",
    "data": {"init_args": {"json_path": "rows.jsonl", "val_split_fraction": 0.1}},
    "train": {"micro_batch_size": 2, "global_batch_size": 16, "epochs": 3, "max_seq_length": 512},
}
GRPO = {
    "model_name_or_path": SMALL,
    "dataset_name": "rows.jsonl",
    "num_generations": 4,
    "max_completion_length": 512,
    "use_vllm": False,
    **BATCH,
}
VERL = {
    "data": {"train_files": "[rows.jsonl,rows.jsonl]", "train_batch_size": 64},
    "actor_rollout_ref": {
        "model": {"path": SMALL},
        "actor": {"ppo_mini_batch_size": 16, "ppo_micro_batch_size_per_gpu": 2},
        "rollout": {"n": 4, "tensor_model_parallel_size": 1},
    },
    "algorithm": {"adv_estimator": "grpo"},
    "trainer": {"total_epochs": 2, "n_gpus_per_node": 1},
}
SCRIPT = f"""
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer
data = load_dataset("json", data_files="rows.jsonl", split="train")
args = SFTConfig(max_length=8192, num_train_epochs=2, per_device_train_batch_size=4, bf16=True)
SFTTrainer("{SMALL}", args=args, train_dataset=data).train()
"""


def chat(text):
    turns = (("user", SHORT), ("assistant", text))
    return {"messages": [{"role": role, "content": said} for role, said in turns]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


@pytest.fixture
def write(folder):
    def rows(rows, name="rows.jsonl"):
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif path.suffix == ".csv":
            with path.open("w", newline="", encoding="utf-8-sig") as file:
                csv.writer(file, delimiter=";").writerows([rows[0], *map(dict.values, rows)])
        elif path.suffix == ".gz":
            path.write_bytes(gzip.compress(lines.encode()))
        else:
            path.write_text(json.dumps(rows, indent=1) if path.suffix == ".json" else lines)
        return path

    return rows


@pytest.fixture
def predict(main, folder):
    def run(config, *flags, gpu="H100"):
        path = folder / ("train.py" if isinstance(config, str) else "config.yaml")
        path.write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        result = main("predict", path.name, "--gpu", gpu, "--json", *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def tokens(folder):
    """Puts a tokenizer into the Hugging Face cache, and counts with it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([LONG], trainer)
    snapshot = folder / "hub" / f"models--{SMALL.replace('/', '--')}" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    tokenizer.save(str(snapshot / "tokenizer.json"))
    return lambda text: len(tokenizer.encode(text))


def length(answer):
    return answer["job"]["training"]["seq_len"]


def said(answer):
    return " ".join(answer["assumptions"] + answer["warnings"])


def test_short_chats_fit_under_a_cap_that_would_not(write, predict, main):
    absent = predict(CHAT, gpu="RTX4090")
    assert (absent["verdict"], absent["duration"]) == ("oom", None)
    assert "is not here" in said(absent)

    write([chat(SHORT)] * 1000)
    answer = predict(CHAT, "--price", "0.5", gpu="RTX4090")
    duration, step = answer["duration"], answer["throughput"]["step_time_s"]["value"]
    assert (answer["verdict"], duration["steps"]) == ("fits", 188)
    assert duration["hours"]["value"] == pytest.approx(188 * step / 3600, rel=0.01)
    assert duration["cost"]["value"] == pytest.approx(duration["hours"]["value"] / 2, rel=0.01)
    assert "estimated from their bytes" in said(answer)
    assert main("check", "config.yaml", "--gpu", "RTX4090").returncode == 0


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.txt.jsonl.gz"])
def test_every_file_format_gives_the_same_lengths(write, predict, tokens, name):
    write([{"text": SHORT}] * 31 + [{"text": LONG}], name)
    answer = predict(TRL, "--dataset", name)
    assert tokens(LONG) <= length(answer) < tokens(LONG) + 66
    assert answer["duration"]["steps"] == 6
    expected = 3 * (31 * (tokens(SHORT) + 2) + tokens(LONG))
    assert answer["duration"]["tokens"] == pytest.approx(expected, rel=0.05)
    assert "counted with the model's tokenizer" in said(answer)


@pytest.mark.parametrize(
    "row",
    [
        chat(LONG) | {"notes": LONG},
        {"conversations": [{"from": "human", "value": SHORT}, {"from": "gpt", "value": LONG}]},
        {"instruction": SHORT, "input": LONG, "output": SHORT},
        {"prompt": SHORT, "chosen": LONG, "rejected": LONG},
        {"prompt": LONG, "chosen": [LONG, SHORT], "rejected": [LONG, SHORT]},
        chat(LONG) | {"rejected_response": LONG},
        {"frage": SHORT, "antwort": LONG},
        {"input_ids": [1] * 530},
    ],
)
def test_each_shape_of_row_counts_its_text_once(write, predict, tokens, row):
    write([row])
    assert tokens(LONG) <= length(predict(TRL)) < 1.5 * tokens(LONG)


def test_the_half_of_a_pair_with_fewer_characters_may_have_more_tokens(write, predict, tokens):
    write([{"prompt": SHORT, "chosen": LONG, "rejected": "龘" * 600}])
    assert length(predict(TRL)) >= 1800


@pytest.mark.parametrize("place", [0, 1500, 3000])
@pytest.mark.parametrize("letters", ["acgt", "xqzkj ", "ᚠᚢᚦ"])
def test_the_longest_row_in_tokens_is_found_among_longer_ones_in_bytes(
    write, tokens, monkeypatch, folder, place, letters
):
    monkeypatch.setattr(longest, "_ALL_UP_TO", 5000)  # as in a file that is far larger
    draw = random.Random(0)
    odd = "".join(draw.choices(letters, k=300 // len(letters[0].encode())))
    texts = [" ".join(draw.choices(PROSE.split(), k=60)) for _ in range(30)] * 100
    texts.insert(place, odd)
    path = write([{"text": text} for text in texts])
    found = counts.lengths_of([path], frozenset(), False, counts.tokenizer_of(SMALL, None), print)
    assert tokens(odd) <= found.longest <= 1.2 * tokens(odd)
    assert found.mean() == pytest.approx(62, rel=0.03)


def test_without_a_tokenizer_no_script_is_underrated_and_no_job_is_stopped(write, predict, main):
    write([chat("ᚠ" * 2500)])
    answer = predict(CHAT, gpu="RTX4090")
    assert length(answer) >= 7500
    assert answer["verdict"] == "tight"
    assert answer["depends_on"][0]["field"] == "training.seq_len"


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        (TRL, 21),  # 100 rows are 6.25 steps
        (TRL | {"num_train_epochs": 0.5}, 4),
        (TRL | {"max_steps": 500}, 500),
        (TRL | {"max_steps": -1, "per_device_train_batch_size": 6, "dataloader_drop_last": 1}, 6),
        (AXOLOTL, 19),
        (AXOLOTL | {"max_steps": 500}, 500),
        (AXOLOTL | {"val_set_size": 0.2}, 15),
        (AXOLOTL | {"datasets": [{"path": "rows.jsonl", "split": "train[:32%]"}]}, 6),
        (AXOLOTL | {"datasets": [{"path": "json", "data_files": ["rows.jsonl"] * 2}]}, 38),
        (AXOLOTL | {"datasets": [{"path": "data"}]}, 3),
        (FACTORY, 21),
        (FACTORY | {"dataset": "a, b", "max_samples": 48}, 15),
        (SWIFT | {"dataset": ["rows.jsonl#20", "rows.jsonl#300"], "num_train_epochs": 1}, 20),
        (TORCHTUNE, 18),
        (TORCHTUNE | {"max_steps_per_epoch": 2}, 6),
        (LITGPT, 16),
        (GRPO, 75),
        (VERL, 6),
        (SCRIPT, 50),
    ],
)
def test_the_steps_are_those_that_the_framework_runs(write, predict, folder, config, steps):
    write([chat(SHORT)] * 100)
    for name in ("testimonials", "test"):
        write([chat(SHORT)] * 16, f"data/{name}.jsonl")
    entry = {"file_name": "../rows.jsonl"}
    listed = {"a": entry, "b": entry | {"num_samples": 32}}
    (folder / "data/dataset_info.json").write_text(json.dumps(listed))
    assert predict(config)["duration"]["steps"] == steps


def test_a_step_of_verl_takes_all_its_updates(write, predict):
    write([chat(SHORT)] * 100)
    answer = predict(VERL)
    seconds = 6 * 4 * answer["throughput"]["step_time_s"]["value"]
    assert answer["duration"]["hours"]["value"] == pytest.approx(seconds / 3600, rel=0.01)


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        (TRL | {"packing": True}, 3),
        (FACTORY | {"stage": "pt"}, 3),
        (AXOLOTL | {"sequence_len": 4096, "pad_to_sequence_len": True}, 19),
    ],
)
def test_packed_or_padded_rows_are_as_long_as_the_limit(write, predict, tokens, config, steps):
    write([{"text": LONG}] * 100)
    answer = predict(config, "--dataset", "rows.jsonl")
    assert (length(answer), answer["duration"]["steps"]) == (4096, steps)


def test_images_keep_the_limit(write, predict):
    write([chat(SHORT) | {"images": ["a.png"]}])
    assert length(predict(TRL)) == 4096


def test_the_data_settles_the_prompts_of_grpo_and_not_its_completions(write, predict, tokens):
    write([{"prompt": LONG, "solution": LONG}] * 8)
    answer = predict(GRPO)
    assert tokens(LONG) <= answer["job"]["generation"]["prompt_len"] < 1.5 * tokens(LONG)
    assert "completions that reach their limit" in said(answer)
    assert "Nothing limits" not in said(answer)


def test_a_row_that_the_framework_drops_stops_no_job(write, predict, main):
    write([chat(SHORT)] * 160 + [chat(LONG * 30)])
    assert predict(CHAT, gpu="RTX4090")["duration"]["steps"] == 30
    assert main("check", "config.yaml", "--gpu", "RTX4090").returncode == 0
    assert predict(CHAT | {"excess_length_strategy": "truncate"}, gpu="RTX4090")["verdict"] == "oom"


def test_rows_that_a_script_rewrites_promise_no_fit(write, predict):
    write([chat(SHORT)] * 10)
    mapped = SCRIPT.replace("=data)", "=data.map(render))").replace("size=4", "size=64")
    assert predict(mapped, gpu="RTX4090")["verdict"] != "fits"
    assert "may lengthen them" in said(predict(mapped))
    assert "may lengthen them" not in said(predict(mapped, "--dataset", "rows.jsonl"))


def test_a_system_prompt_in_the_config_lengthens_every_sample(write, predict):
    write([chat(SHORT)])
    assert length(predict(SWIFT | {"dataset": "rows.jsonl", "system": LONG})) > len(LONG)


def test_tokens_or_steps_give_a_duration_without_data(predict):
    packed = TRL | {"packing": True}
    duration = predict(packed, "--tokens", "1B", "--price", "2", "--gpus", "4")["duration"]
    assert (duration["steps"], duration["tokens"]) == (3815, 10**9)
    assert duration["cost"]["value"] == pytest.approx(8 * duration["hours"]["value"], rel=0.01)
    assert predict(packed | {"max_steps": 10})["duration"]["tokens"] == 10 * 16 * 4096
    assert "A cost needs" in said(predict(packed, "--price", "2"))


def test_a_bad_row_is_named_and_the_others_are_counted(write, predict):
    path = write([chat(SHORT)] * 16)
    path.write_text(path.read_text() + '{"messages": [\n{}\n')
    answer = predict(TRL)
    assert "row 17: it is not valid JSON; rows.jsonl, row 18: it holds no text" in said(answer)
    assert answer["duration"]["steps"] == 3


def test_a_title_above_a_table_hides_no_column(folder, predict):
    (folder / "a.csv").write_text(f"Export,,\nid,input,output\n1,{LONG},{SHORT}\n")
    assert length(predict(TRL, "--dataset", "a.csv")) > len(LONG)
    (folder / "a.csv").write_text(f"Export\nid,input,output\n1,{LONG},{SHORT}\n")
    assert "The data was not used" in said(predict(TRL, "--dataset", "a.csv"))


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.jsonl.gz"])
def test_a_file_that_is_cut_off_is_not_used(write, predict, name):
    path = write([chat(SHORT)] * 16, name)
    path.write_bytes(path.read_bytes()[:-20])
    answer = predict(TRL, "--dataset", name)
    assert (length(answer), answer["duration"]) == (4096, None)
    assert "The data was not used" in said(answer)


def test_a_dataset_flag_that_names_nothing_is_an_error(predict, main):
    predict(TRL)
    result = main("predict", "config.yaml", "--gpu", "H100", "--dataset", "tatsu-lab/alpaca")
    assert result.returncode == 2
    assert "none is downloaded" in result.stderr


def test_a_file_is_counted_with_progress_and_again_only_once_it_changes(
    write, predict, main, monkeypatch, home
):
    def shows_progress():
        return "100%" in main("predict", "config.yaml", "--gpu", "H100").stderr

    monkeypatch.setattr(pipes.Progress, "_QUIET_S", 0)
    monkeypatch.setattr(counting, "_CHUNK_ROWS", 4)
    predict(TRL)
    write([chat(SHORT)] * 16)
    assert [shows_progress(), shows_progress()] == [True, False]
    write([chat(SHORT.upper())] * 16)
    assert shows_progress()
    (kept,) = (home / "counts").iterdir()
    kept.write_text(kept.read_text().replace('"version":1', '"version":99'))
    assert shows_progress()


def test_an_answer_without_data_imports_no_library_for_data(folder):
    (folder / "config.yaml").write_text(yaml.safe_dump(CHAT))
    code = (
        "import sys, perfmodel; perfmodel.predict('config.yaml', gpu='H100');"
        "print({'tokenizers', 'pyarrow', 'huggingface_hub', 'ijson'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
