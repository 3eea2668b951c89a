import json
import os

import pytest

import perfmodel
from perfmodel.runs import store
from tests.stand_ins import H100, nvidia_driver

JOB = {"model": "gpt2", "training": {"seq_len": 512}}
SITE = """\
version: 1
hardware: {gpu: L4, cluster: north, network_gbps: 25, interconnect: pcie, host_memory_gib: 40}
"""
TOO_LARGE = ("--model", "llama-3.1-8b", "--set", "training.seq_len=512")


@pytest.fixture(autouse=True)
def site(home):
    home.mkdir()
    (home / "site.yaml").write_text(SITE)
    return home / "site.yaml"


def hardware(answer):
    return {key: value for key, value in answer.job.to_dict()["hardware"].items() if key != "nodes"}


def test_the_defaults_fill_what_is_left_out_and_are_named():
    answer = perfmodel.predict(JOB, overrides={"hardware.network_gbps": 400})
    assert hardware(answer) == {
        **{"gpu": "L4", "gpus": 1, "cluster": "north", "network_gbps": 400},
        **{"interconnect": "pcie", "host_memory_gib": 40},
    }
    assert "hardware.gpu: L4 (from site.yaml)" in answer.assumptions
    assert not [line for line in answer.assumptions if "network" in line]
    assert perfmodel.plan(JOB, top=1).candidates[0].job.hardware.cluster == "north"


def test_another_gpu_takes_only_the_name_and_the_network():
    job = JOB | {"hardware": {"gpu": "H100"}}
    for answer in (perfmodel.predict(job), *perfmodel.predict_many([job])):
        assert hardware(answer) == {
            "gpu": "H100",
            "gpus": 1,
            "cluster": "north",
            "network_gbps": 25,
        }


def test_the_gpu_that_is_there_wins(monkeypatch):
    nvidia_driver(monkeypatch, [(H100, 0, 81000)])
    found = perfmodel.predict(JOB).job.hardware
    assert (found.gpu[:4], found.cluster, found.interconnect) == ("H100", "north", None)


def test_a_job_in_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, json.dumps(JOB).encode())
    os.close(writing)
    assert perfmodel.predict(f"/dev/fd/{reading}").job.hardware.gpu == "L4"
    os.close(reading)


def test_a_whole_job_is_left_as_it_is(site):
    site.unlink()
    job = perfmodel.predict(JOB, gpu="L4").job
    site.write_text(SITE)
    assert perfmodel.predict(job).job == perfmodel.predict_many([job])[0].job == job


def test_a_default_gpu_stops_no_job(main):
    assert json.loads(main("predict", *TOO_LARGE, "--json").stdout)["verdict"] == "oom"
    done = main("check", *TOO_LARGE)
    assert (done.returncode, "site's default" in done.stdout + done.stderr) == (0, True)
    assert main("check", *TOO_LARGE, "--gpu", "L4").returncode == 1
    assert main("check", *TOO_LARGE, "--set", "model.layers=320").returncode == 1


def test_a_default_of_ram_stops_no_job(main):
    job = (*TOO_LARGE, "--gpu", "L4", "--set", "training.offload=optimizer,params")
    job += ("--set", "training.recompute=full")
    assert main("check", *job).returncode == 0
    assert main("check", *job, "--set", "hardware.host_memory_gib=40").returncode == 1


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("version: 2\ncluster: north", "Upgrade perfmodel"),
        ("hardware: {gpus: 8}", "'hardware.gpus' is no site default"),
        ("network_gbps: fast", "hardware.network_gbps is 'fast'"),
        ("gpu: Z9000", "Z9000"),
        ("hardware: {gpu: [", "line"),
    ],
)
def test_a_faulty_file_is_named_and_stops_no_one(site, text, told):
    site.write_text(text)
    answer = perfmodel.predict(JOB, gpu="T4")
    (warning,) = answer.warnings
    assert (str(site) in warning, told in warning) == (True, True), warning
    assert hardware(answer) == {"gpu": "T4", "gpus": 1}


def test_a_faulty_file_is_named_where_its_gpu_is_missed(site):
    site.write_text("gpu: L4\ngpus: 8")
    with pytest.raises(perfmodel.InvalidJob, match=r"gpu is missing.*site\.yaml"):
        perfmodel.predict(JOB)


def test_a_scripts_check_takes_them_and_is_not_stopped():
    answer = perfmodel.check(model="llama-3.1-8b", seq_len=512)
    assert (answer.verdict, answer.job.hardware.gpu) == ("tight", "L4")
    assert "hardware.cluster: north (from site.yaml)" in answer.assumptions


def test_a_recorded_run_keeps_the_hardware_that_it_ran_on():
    with perfmodel.record(JOB) as run:
        for _ in range(3):
            run.step(tokens=512)
    ran_on = run.stored.job.hardware
    assert (ran_on.gpu, ran_on.cluster, ran_on.interconnect) == ("cpu", "north", None)


def test_collect_orders_runs_for_the_site_and_measures_what_is_here(main, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = ("--model", "gpt2", "--set", "training.seq_len=64", "--budget", "1")
    ordered = main("collect", *job, "--dry-run", "--json").stdout
    assert ('"L4"' in ordered, '"north"' in ordered) == (True, True)
    assert "measure the CPU" in main("collect", *job, "--command", "true {micro_batch}").stderr


def test_an_import_relabels_no_run_from_elsewhere(main, tmp_path):
    rows = ["here,L4,", "unnamed,,", "card,T4,", "south,L4,south"]
    table = ["model,seq_len,outcome,id,gpu,cluster", *(f"gpt2,64,ok,{row}" for row in rows)]
    (tmp_path / "runs.csv").write_text("\n".join(table))
    assert "cluster: north (from site.yaml)" in " ".join(
        main("runs", "import", tmp_path / "runs.csv").stderr.split()
    )
    found = [run.job.hardware for run in store.load()]
    assert [(each.gpu, each.cluster, each.network_gbps) for each in found] == [
        *[("L4", "north", 25)] * 2,
        ("T4", None, None),
        ("L4", "south", None),
    ]


def test_runs_from_before_the_defaults_are_still_known_and_exports_stay_whole(main, site, tmp_path):
    table, export = tmp_path / "runs.csv", tmp_path / "export.csv"
    table.write_text("model,seq_len,outcome,gpu\ngpt2,64,ok,L4\n")
    site.unlink()
    main("runs", "import", table), main("runs", "export", export)
    before = store.load()
    site.write_text(SITE)
    assert "Added 0" in main("runs", "import", table).stdout
    store.location().unlink()
    main("runs", "import", export)
    assert store.load() == before
