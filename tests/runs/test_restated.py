import json

import pytest

from perfmodel.runs import store
from perfmodel.runs.files import read_runs
from perfmodel.runs.import_state import ImportState
from perfmodel.runs.sources import public_sources

JOB = {"model": "gpt2", "hardware": {"gpu": "T4"}, "training": {"seq_len": 64}}
RUN = {"id": "a", "job": JOB, "measured": {"step_time_s": 0.2}}
NO_JOB = {"id": "b", "job": None, "measured": {"step_time_s": 9}, "settings": {"rollouts": 4}}
SETTINGS = {"gpu": "V100-32GB", "gpus": 4, "sharding": "deepspeed zero 2", "method": "full"}
SETTINGS |= {"images_per_sample": 1, "max_crops": 4, "vision_tower": "trained", "seq_len": 1000}
SETTINGS |= {"micro_batch": 1, "global_batch": 8, "precision": "fp16"}
SETTINGS |= {"attention": "eager", "recompute": "full"}


def phi3(memory_gib=20, **changes):
    settings = {key: value for key, value in (SETTINGS | changes).items() if value is not None}
    measured = {"step_time_s": 5, "memory_gib": memory_gib}
    return {"job": None, "measured": measured, "settings": settings, "text_only_job": JOB}


@pytest.fixture
def imported(main, tmp_path):
    """Import rows, or lines of text, from the file of a source."""

    def run(source, *rows, end="\n"):
        path = tmp_path / source / "runs.jsonl"
        path.parent.mkdir(exist_ok=True)
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        path.write_bytes("".join(line + end for line in lines).encode())
        return main("runs", "import", path)

    return run


def test_the_folder_names_the_source_and_a_row_without_a_job_is_left_out(imported):
    done = imported("prime-rl", RUN | {"source": "mine"}, NO_JOB)
    assert "prime-rl: not imported: a row that has no job" in done.stderr
    assert [(run.id, run.source) for run in store.load()] == [("a", "prime-rl")]


def test_in_any_other_folder_a_row_without_a_job_is_refused(imported):
    assert "line 2: job is" in imported("mine", RUN, NO_JOB).stderr


def test_a_source_may_have_no_job_yet_but_its_file_is_not_empty(imported):
    assert "Read 0 runs" in imported("prime-rl", NO_JOB).stdout
    assert "runs.jsonl: there are no runs in this file" in imported("prime-rl", "").stderr


def test_repeats_without_an_id_are_kept_apart(imported):
    imported("lambda-bert", *[{"job": JOB, "measured": {"step_time_s": 0.2}}] * 2)
    assert len({run.id for run in store.load()}) == 2


@pytest.mark.parametrize("end", ["\r\n", "\r", "\n\n"])
def test_only_a_line_end_ends_a_row(imported, end):
    noted = json.dumps(RUN | {"id": "b", "note": "x\N{LINE SEPARATOR}y"}, ensure_ascii=False)
    assert "Read 2 runs" in imported("lambda-bert", RUN, noted, end=end).stdout


def test_phi3_visions_settings_become_a_job_with_images(imported):
    adapters = {"method": "lora", "lora_rank": 8, "sharding": "ddp", "vision_tower": "frozen"}
    imported("phi3-vision", phi3(), phi3(32, max_crops=16, **adapters))
    full, lora = sorted(store.load(), key=lambda run: run.job.training.method)
    training = full.job.training
    assert (full.job.model.name, full.job.parallel.zero) == ("phi-3-vision", 2)
    assert (training.images, training.image_tokens, training.train_vision) == (1, 5 * 144, True)
    assert (full.set_aside, "text_only_job" in full.metadata) == ({}, False)
    training = lora.job.training
    assert (lora.job.parallel.zero, training.lora_rank) == (0, 8)
    assert (training.image_tokens, training.train_vision) == (1000, False)
    assert {"training.image_tokens", "training.lora_rank"} <= set(lora.assumed)
    assert set(lora.set_aside) == {"memory"}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (json.dumps(RUN)[:-9], "cut off"),
        ("[1, 2]", "Write one JSON object a line"),
        ('{"id": "a", "id": "b"}', "'id' is given twice"),
        ({"jobs": JOB, "measured": {"step_time_s": 1}}, "job is missing"),
        (RUN | {"job": JOB | {"hardware": {"gpu": "T44"}}}, "T44"),
        (phi3() | {"settings": "as above"}, "settings is 'as above'"),
        (phi3() | {"measured": None}, "measured is"),
        (phi3("lots"), "memory_gib is 'lots'"),
        (phi3(gpu=None), "gpu is missing"),
        (phi3(max_crops="many"), "max_crops is 'many'"),
        (phi3(sharding="fsdp"), "sharding is 'fsdp'"),
        (phi3(vision_tower="froze"), "vision_tower is 'froze'"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line_and_nothing_is_stored(imported, row, words):
    done = imported("phi3-vision", phi3(), row)
    assert done.returncode == 2
    assert "phi3-vision/runs.jsonl: line 2: " in done.stderr and words in done.stderr
    assert store.load() == []


def test_each_source_gives_the_runs_failures_and_rows_left_out_that_it_says(shared):
    def counts(name):
        state = ImportState()
        runs = read_runs(shared / "corpus" / name, state)
        return len(runs), sum(run.measured.outcome != "ok" for run in runs), state.warnings.total()

    assert {each.name: counts(each.name) for each in public_sources() if each.restated} == {
        "answerai-fsdp-qlora": (33, 0, 0),
        "axolotl-examples": (20, 0, 24),
        "bigscience-176b": (132, 6, 0),
        "dgxc-llama31": (34, 0, 0),
        "flagperf-paddle": (20, 0, 0),
        "lambda-bert": (333, 0, 0),
        "modalities-fsdp": (177, 0, 0),
        "ms-swift-examples": (32, 1, 114),
        "nemo-automodel": (25, 0, 18),
        "nemo-rl": (25, 0, 27),
        "oellm-moe": (36, 10, 0),
        "optimum-benchmark-llama": (49, 0, 0),
        "phi3-vision": (15, 0, 0),
        "prime-rl": (59, 7, 0),
        "torchao-float8": (12, 0, 0),
        "unsloth-notebooks": (46, 0, 65),
        "verl-logs": (18, 0, 0),
        "xtuner-megatron-moe": (11, 0, 0),
    }
