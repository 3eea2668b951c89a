import math
from collections import Counter

import polars as pl
import pytest

from perfmodel.physics.parameters import count_parameters
from perfmodel.runs.files import read_runs
from perfmodel.runs.sources import data_folder, public_sources
from perfmodel.spec.errors import BadInput
from perfmodel.spec.run import GIB, memory_bytes, memory_labels, speed_label

FOUNDING = {"pilot": "pilot.txt", "libai": "libai-report.txt", "pco16": "pco16-table.txt"}
RESTATED = {source.name for source in public_sources() if source.restated}  # in test_restated.py


@pytest.fixture(scope="module")
def corpus(shared):
    by_source = {}
    for run in read_runs(shared / "corpus"):
        by_source.setdefault(run.source, []).append(run)
    return by_source


def gib(run):
    return {kind: round(size / GIB, 2) for kind, size in memory_bytes(run).items()}


@pytest.mark.parametrize("source", FOUNDING)
def test_the_founding_runs_in_data_are_what_the_importers_give(shared, source):
    ours = read_runs(data_folder() / "founding" / f"{source}.jsonl")
    assert ours == read_runs(shared / "founding-data" / FOUNDING[source])


@pytest.mark.parametrize("source", FOUNDING)
def test_a_founding_file_reads_the_same_renamed_and_saved_on_windows(shared, tmp_path, source):
    original = shared / "founding-data" / FOUNDING[source]
    copy = tmp_path / "notes"
    copy.write_bytes(original.read_text("utf-8").replace("\n", "\r\n").encode("utf-16"))
    assert read_runs(copy) == read_runs(original)


def test_the_pilot_gives_the_time_of_one_step_in_each_framework(shared):
    engine, pytorch = read_runs(shared / "founding-data/pilot.txt")
    assert pytorch.measured.step_time_s == pytest.approx(0.06155, rel=1e-3)
    assert memory_bytes(pytorch)["allocated"] == 10_227_678_208
    assert count_parameters(pytorch.job.model) == 494_032_768
    assert engine.job.framework != pytorch.job.framework
    assert engine.measured.step_time_s == pytest.approx(0.7433, rel=1e-3)


def test_libai_names_become_jobs_and_a_run_of_zeros_has_failed(shared):
    runs = read_runs(shared / "founding-data/libai-report.txt")
    assert list(Counter(run.metadata["report"] for run in runs).values()) == [47, 47, 41, 47]
    assert Counter(run.measured.outcome for run in runs) == {"ok": 181, "failed": 1}
    assert any(run.measured.samples_per_s == 57.92 for run in runs)
    job = runs[4].job
    assert (job.parallel.dp, job.parallel.tp, job.parallel.pp, job.parallel.zero) == (2, 2, 2, 2)
    assert (job.training.seq_len, job.training.global_batch) == (512, 512)
    swin = next(run.job.model for run in runs if run.job.model.family == "swin")
    assert count_parameters(swin, "classification") == pytest.approx(28.29e6, rel=0.001)


def test_a_cut_off_libai_line_is_named(shared, tmp_path):
    lines = (shared / "founding-data/libai-report.txt").read_text("utf-8").split("\n")
    path = tmp_path / "report.txt"
    path.write_text("\n".join([*lines[:11], lines[11][:-14]]))
    with pytest.raises(BadInput, match=r"report\.txt: line 12"):
        read_runs(path)


def test_pco16_drops_the_warm_up_and_keeps_no_column_that_gives_the_label_away(shared):
    runs = read_runs(shared / "founding-data/pco16-table.txt")
    assert Counter(run.measured.outcome for run in runs) == {"ok": 10, "oom": 9}
    first = runs[0]
    assert (first.job.training.micro_batch, first.job.parallel.bucket_mb) == (4, 256)
    assert first.measured.step_time_s == pytest.approx(1 / 0.1451)
    assert all(6.8 < seconds < 7 for seconds in first.measured.step_times_s)
    assert {"hardware.gpu", "model.vocab", "training.precision", "framework"} <= set(first.assumed)
    assert set(first.metadata) == {"model", "sp_size"}


def test_a_full_pco_table_is_read_from_parquet(tmp_path):
    sizes = {"num_layers": 40, "num_attention_heads": 40, "hidden_size": 5120}
    sizes |= {"ffn_hidden_size": 17408, "batch_size": 512, "seq_length": 8192, "zero_stage": 2}
    logs = {"num_gpus": 5, "num_hosts": 3, "dp_size": 1, "tp_size": 2, "pp_size": 1, "cp_size": 1}
    logs |= {"sp_size": 2, "dp_bucket_size_mb": 6, "num_model_chunks": 1, "grad_accum_steps": 7}
    layout = sizes | {f"log2_{name}": value for name, value in logs.items()}
    ok = {"ran_successfully": True, "throughput_mean": 0.025, "all_time_steps": "[90.0, 40.5]"}
    oom = {"ran_successfully": False, "throughput_mean": math.nan, "all_time_steps": "[nan]"}
    rows = [layout | ok | {"peak_mem": 61.0}, layout | oom | {"peak_mem": math.inf}]
    pl.DataFrame(rows).write_parquet(tmp_path / "train.parquet")
    done, died = read_runs(tmp_path / "train.parquet")
    parallel = done.job.parallel
    assert (parallel.dp, parallel.tp, parallel.pp, parallel.cp, parallel.chunks) == (2, 4, 2, 2, 2)
    assert (done.source, done.job.hardware.nodes, done.job.training.micro_batch) == ("pco32", 8, 2)
    assert (done.measured.step_time_s, done.measured.step_times_s) == (40, (40.5,))
    assert died.measured.outcome == "oom"


def test_each_source_gives_the_runs_and_failures_that_it_says_it_has(corpus):
    counted = {
        source: (len(runs), sum(run.measured.outcome != "ok" for run in runs))
        for source, runs in corpus.items()
        if source not in RESTATED
    }
    assert counted == {
        "dlperf-gpt": (36, 0),
        "fms-acceleration": (497, 128),
        "ibm-finetuning-sample": (382, 165),
        "internevo": (70, 0),
        "llm-foundry": (300, 0),
        "megatron-bridge-perf": (223, 0),
        "megatron-lm-golden": (239, 0),
        "microllm-mi300x": (138, 0),
        "ms-swift": (96, 2),
        "nanotron-ultrascale": (3306, 1578),
        "neusight": (48, 0),
        "peft-metamath": (5, 0),
        "simumax-b200": (43, 0),
        "timm-train": (171, 0),
        "vtrain": (1549, 0),
    }


def test_fms_rates_are_per_gpu_and_its_reserved_column_is_device_memory(corpus):
    run = corpus["fms-acceleration"][1]
    assert (run.job.hardware.gpus, run.job.training.seq_len) == (2, 2048)
    assert run.measured.step_time_s == pytest.approx(31.1888 / 100, rel=1e-3)
    assert gib(run) == {"allocated": 5.32, "device": 10.1}


def test_fms_gives_no_memory_label_for_a_failure_or_for_unpacked_data(corpus):
    runs = corpus["fms-acceleration"]
    assert not any(memory_bytes(run) for run in runs if run.measured.outcome == "oom")
    unpacked = [run for run in runs if run.job.training.mean_seq_len]
    assert len(unpacked) == 41 + 40 + 24
    assert not any(map(memory_labels, unpacked))


def test_ibm_batches_are_summed_over_gpus_and_memory_is_a_share_of_the_card(corpus):
    runs = corpus["ibm-finetuning-sample"]
    assert (runs[0].job.training.micro_batch, runs[0].job.training.global_batch) == (4, 32)
    on_l40s = [gib(run).get("device", 0) for run in runs if run.job.hardware.gpu == "L40S"]
    assert 44 < max(on_l40s) < 45


def test_nanotron_failures_are_not_ooms_and_its_odd_shapes_are_told_apart(corpus):
    runs = corpus["nanotron-ultrascale"]
    assert {run.measured.outcome for run in runs} == {"ok", "failed"}
    assert runs[0].measured.rank == "first"
    assert sum(run.job.model.kv_heads == 8 for run in runs) == 14
    sizes = {round(count_parameters(run.job.model) / 1e9, 2) for run in runs[:3]}
    assert sizes == {1.34, 3.57, 8.86}


def test_simumax_counts_each_memory_measurement_once(corpus):
    assert sum(bool(memory_labels(run)) for run in corpus["simumax-b200"]) == 19
    assert corpus["simumax-b200"][0].measured.step_time_s == 0.843


def test_timm_shapes_have_the_parameters_that_the_files_give(corpus):
    for run in corpus["timm-train"]:
        millions = count_parameters(run.job.model, "classification") / 1e6
        # A distilled model's second head adds up to 0.8 million.
        assert millions == pytest.approx(run.metadata["parameters_m"], rel=0.005, abs=0.8)


def test_per_gpu_rates_become_the_whole_jobs(corpus):
    assert corpus["internevo"][0].measured.tokens_per_s == 4062 * 8
    assert corpus["megatron-bridge-perf"][0].measured.tokens_per_s == 6288 * 256


def test_labels_that_a_source_warns_of_are_set_aside(corpus):
    assert not any(map(memory_labels, corpus["megatron-lm-golden"]))
    assert {run.job.training.seq_len for run in corpus["ms-swift"] if speed_label(run)} == {512}


def test_a_bad_cell_in_a_source_is_named_by_line_and_column(shared, tmp_path):
    lines = (shared / "corpus/vtrain/ground_truth_single.csv").read_text("utf-8").split("\n")
    path = tmp_path / "mine.csv"
    path.write_text("\n".join([*lines[:2], lines[2].replace(",1024,", ",wide,", 1)]), "utf-8")
    with pytest.raises(BadInput, match=r"mine\.csv: line 3: hidden size is 'wide'"):
        read_runs(path)
