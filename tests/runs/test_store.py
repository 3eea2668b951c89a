import json
import random
import shutil
import signal
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from perfmodel.runs import sealed_parquet, store
from perfmodel.runs.files import read_runs
from perfmodel.spec.errors import BadInput
from tests.runs_of import run_from_dict

JOB = {"model": "gpt2", "hardware": {"gpu": "T4"}, "training": {"seq_len": 64}}
VERSION_1 = Path(__file__).parents[1] / "promises/0e6a9ef/home/runs/runs.parquet"
WRITER = f"""
import os, resource, signal, sys
from perfmodel.runs import store
from tests.runs_of import run_from_dict
def add(name):
    store.add([run_from_dict({{"id": name, "job": {JOB}, "measured": {{"outcome": "ok"}}}})])
"""


def run(name, seconds=1.0):
    return run_from_dict({"id": name, "job": JOB, "measured": {"step_time_s": seconds}})


def writer(code):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER + code], stderr=subprocess.PIPE, text=True
    )


def ids():
    return [each.id for each in store.load()]


def rewrite(change):
    """As another release would write it."""
    changed = change(pl.read_parquet(store.location()))
    table = pa.table(changed.to_dict(as_series=False), pa.schema(map(field, changed.columns)))
    store.location().write_bytes(sealed_parquet.encode(table))


def field(name):
    schema = pq.read_schema(store.location())
    return schema.field(name) if name in schema.names else pa.field(name, pa.bool_())


def flipped(content, place, bit):
    return content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


def test_adding_twice_adds_nothing_but_repeats_are_kept():
    runs = [run("a"), run("b"), run("a", seconds=1.1)]
    assert (store.add(runs), store.add(runs)) == (3, 0)
    assert store.load() == runs == read_runs(store.location())


def test_processes_that_share_a_store_lose_no_run():
    writers = [writer(f"for n in range(10): add(f'{name}{{n}}')") for name in "ab"]
    assert [each.communicate()[1] for each in writers] == ["", ""]
    assert len(set(ids())) == len(ids()) == 20


def test_a_writer_killed_in_mid_write_loses_nothing_and_blocks_no_one():
    store.add([run("before")])
    killed = writer("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\nadd('lost')")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    store.add([run("after")])
    assert ids() == ["before", "after"]
    assert not list(store.location().parent.glob(".partial-*"))


def test_a_write_that_runs_out_of_room_leaves_the_store_as_it_was():
    store.add([run("before")])
    full = writer("resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))\nadd('lost')")
    assert "The runs stored before are safe" in full.communicate()[1]
    assert ids() == ["before"]


def test_runs_stored_before_a_field_existed_load_and_are_still_known():
    store.add([run("old")])
    text = pl.read_parquet(store.location())["run"][0]
    assert "optimizer_in_backward" not in json.loads(text)["job"]["training"]
    assert store.load()[0].job.training.optimizer_in_backward is False
    assert store.add([run("old")]) == 0


def test_a_field_from_a_later_release_survives_an_add():
    store.add([run("a")])
    later = pl.col("run").str.replace('"seq_len"', '"novelty":1,"seq_len"')
    rewrite(lambda table: table.with_columns(later, **{"training.novelty": True}))
    store.add([run("b")])
    assert ids() == ["a", "b"]
    table = pl.read_parquet(store.location())
    assert "novelty" in table["run"][0]
    assert table["training.novelty"].to_list() == [True, None]


def test_a_field_that_is_new_gets_its_column_for_the_earlier_runs_too():
    store.add([run("a")])
    rewrite(lambda table: table.drop("training.cuda_graphs"))
    store.add([run("b")])
    assert pl.read_parquet(store.location())["training.cuda_graphs"].to_list() == [False, False]


def test_the_columns_are_typed():
    training = {"seq_len": 64, "lora_targets": ["q", "down"], "offload": ["activations"]}
    tuned = {"id": "b", "job": JOB | {"training": training}, "measured": {"outcome": "oom"}}
    store.add([run("a", 2.5), run_from_dict(tuned | {"date": "2026-11-01T12:00+02:00"})])
    expected = {
        "outcome": ["ok", "oom"],
        "date": [None, datetime(2026, 11, 1, 10, tzinfo=timezone.utc)],
        "hardware.gpu": ["T4", "T4"],
        "training.lora_rank": [None, 16],
        "training.lora_targets": [None, '["q","down"]'],
        "training.offload": [[], ["activations"]],
        "measured.step_time_s": [2.5, None],
    }
    assert pq.read_table(store.location(), columns=list(expected)).to_pydict() == expected


def test_a_flipped_bit_is_refused_wherever_it_is():
    store.add([run("a"), run("b")])
    whole, draw = store.location().read_bytes(), random.Random(0)
    seal = whole.rindex(b"perfmodel-sha256")
    for place in [*draw.sample(range(len(whole)), 100), *range(seal - 8, seal + 24), -2]:
        store.location().write_bytes(flipped(whole, place, draw.randrange(8)))
        with pytest.raises(BadInput, match="is damaged"):
            store.load()


def test_a_damaged_page_is_refused_by_other_readers_and_by_an_import():
    store.add([run("a")])
    whole = store.location().read_bytes()
    chunk = pq.read_metadata(store.location()).row_group(0).column(0)
    last = chunk.dictionary_page_offset + chunk.total_compressed_size - 1
    store.location().write_bytes(flipped(whole, last, 0))
    with pytest.raises(OSError, match="CRC"):
        pq.ParquetFile(store.location(), page_checksum_verification=True).read()
    store.location().write_bytes(whole.replace(b"parquet-cpp", b"parquet-cpq"))
    with pytest.raises(BadInput, match="is damaged"):
        read_runs(store.location())


def test_version_1_is_read_as_it_is_and_migrated_by_the_first_change():
    store.location().parent.mkdir(parents=True)
    shutil.copyfile(VERSION_1, store.location())
    runs, old = store.load(), pl.read_parquet(VERSION_1)
    assert store.add(runs) == 0
    assert store.location().read_bytes() == VERSION_1.read_bytes()
    store.add([run("new")])
    assert store.load() == [*runs, run("new")]
    new = pl.read_parquet(store.location())
    assert set(new["store_version"]) == {2}
    assert new["key", "run"][:-1].equals(old["key", "run"])
    assert new["training.seq_len"][:-1].to_list() == [each.job.training.seq_len for each in runs]


def test_a_run_that_has_changed_in_a_version_1_store_is_noticed():
    store.location().parent.mkdir(parents=True)
    changed = pl.col("run").str.replace('"gpus":', '"gpus":1')
    pl.read_parquet(VERSION_1).with_columns(changed).write_parquet(store.location())
    with pytest.raises(BadInput, match="is damaged"):
        store.load()


def test_a_run_can_be_stored_while_the_interpreter_ends():
    script = "import atexit, threading\natexit.register(exec, {!r}, {{}})"
    done = subprocess.run([sys.executable, "-c", script.format(WRITER + "add('last')")], check=True)
    assert (done.returncode, ids()) == (0, ["last"])


def test_a_newer_store_is_refused():
    store.add([run("a")])
    rewrite(lambda table: table.with_columns(pl.col("store_version") + 1))
    for use in (store.load, lambda: store.add([run("b")])):
        with pytest.raises(BadInput, match="Upgrade perfmodel"):
            use()


def test_a_damaged_store_is_named_and_not_overwritten():
    store.add([run("a")])
    damaged = store.location().read_bytes()[:-9]
    store.location().write_bytes(damaged)
    with pytest.raises(BadInput, match=r"runs\.parquet: the store of runs is damaged"):
        store.add([run("b")])
    assert store.location().read_bytes() == damaged


def test_a_run_that_would_not_read_back_is_not_stored():
    good = run("a")
    bad = replace(good, job=replace(good.job, training=replace(good.job.training, seq_len=0)))
    with pytest.raises(BadInput, match="cannot be stored"):
        store.add([good, bad])
    assert ids() == []
