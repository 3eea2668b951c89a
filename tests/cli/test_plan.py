import json
from pathlib import Path

import pytest
import typer

import perfmodel
from perfmodel.cli import plan_files
from perfmodel.cli.shortcut import plain_arguments
from perfmodel.cli.typer_app import build
from perfmodel.spec.errors import BadInput

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = EXAMPLES / "llama-8b.yaml"


def test_json_holds_answers_and_the_written_file_is_the_first(cli, tmp_path):
    done = cli("plan", SMALL, "--json", "--top", 3, "--write", tmp_path / "best.yaml")
    candidates = json.loads(done.stdout)["candidates"]
    again = perfmodel.predict(tmp_path / "best.yaml").to_dict()
    assert len(candidates) == 3
    assert again.keys() <= candidates[0].keys()
    assert (again["job"], again["verdict"]) == (candidates[0]["job"], "fits")


def test_the_text_compares_hardware_and_ends_in_the_users_keys(cli, tmp_path):
    flags = ("--gpu", "T4,H100", "--gpus", "2,8", "--tokens", "1e9", "--price", "0.5,3")
    done = cli("plan", EXAMPLES / "configs" / "trl-sft.yaml", *flags, "--plot", tmp_path / "a.svg")
    lines = done.stdout.splitlines()
    assert {"risk", "hours", "cost", "ZeRO"} <= {*lines[2].split()}
    assert any(line.startswith("2 × T4") and "does not fit" in line for line in lines)
    assert "deepspeed: " in done.stdout.partition("Fastest")[2]
    assert "8 × H100" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_the_fastest_and_the_cheapest_are_marked_among_cards_that_may_lack_a_price(main):
    flags = ("--gpu", "all", "--tokens", "1e11", "--price", "H100=1,B200=50")
    lines = main("plan", EXAMPLES / "qlora-one-gpu.yaml", *flags).stdout.splitlines()
    rows = {line.split()[2]: line.split() for line in lines if line.startswith("1 × ")}
    assert {"days", "cost"} <= {*lines[2].split()}
    assert "cheapest" in rows["H100"]
    assert "-" in rows["H200"]
    assert sum("fastest" in row for row in rows.values()) == 1


@pytest.mark.parametrize(
    ("gpu", "texts"),
    [
        ("B200", ["LARGEST", "as it stands", "chunked loss", "At most", "max_position_embeddings"]),
        ("H100", ["LARGEST", "It fits at no seq_len", "At most"]),
        ("T4", ["NOTHING FITS", "It fits at no seq_len", "No saving is enough"]),
    ],
)
def test_max_shows_the_job_as_it_stands_and_then_the_savings(main, gpu, texts):
    shown = main("plan", SMALL, "--gpu", gpu, "--gpus", 1, "--max", "seq_len").stdout
    places = [shown.index(text) for text in texts]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ([], "frontier, with 90% intervals"),
        (["--gpu", "H100,B200"], "hours for a billion tokens"),
        (["--gpu", "H100,B200", "--price", "3,5"], "cheapest"),
        (["--max", "micro_batch"], "as it stands"),
    ],
)
def test_the_plot_suits_the_question(main, tmp_path, flags, text):
    main("plan", SMALL, *flags, "--plot", tmp_path / "a.svg")
    assert text in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_when_nothing_fits_it_says_what_would_and_writes_nothing(cli, tmp_path):
    done = cli("plan", SMALL, "--gpu", "T4", "--gpus", 1, "--write", tmp_path / "best.yaml")
    assert done.returncode == 0
    assert done.stdout.startswith("NOTHING FITS")
    assert "More GPUs" in done.stdout
    assert "not written" in done.stderr
    assert not (tmp_path / "best.yaml").exists()


@pytest.mark.parametrize("name", ["job.json", "job.TOML", "job.yml"])
def test_a_job_file_is_written_in_the_format_of_its_name(tmp_path, name):
    changes = {"training.lora_targets": ["q", "down"], "hardware.cluster": 'é "$x"'}
    job = perfmodel.predict(SMALL, overrides=changes).job
    plan_files.write_job(plan_files.job_path(str(tmp_path / name), []), job)
    assert perfmodel.predict(tmp_path / name).job == job


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine.yaml", "overwrite"), ("no/job.yaml", "no folder"), ("job.txt", "end the name")],
)
def test_a_bad_place_to_write_is_refused(tmp_path, name, message):
    (tmp_path / "mine.yaml").write_text("model: gpt2")
    with pytest.raises(BadInput, match=message):
        plan_files.job_path(str(tmp_path / name), [str(tmp_path / "." / "mine.yaml")])


@pytest.mark.parametrize(
    "line",
    [
        "predict a --gpu A --json b --gpu B --set x=1 --set y=2 --gpus 2 --nodes 1 --model m",
        "check --strict a --json --gpu A --gpus 2 --nodes 1 --model m --set x=1",
        "plan a --gpu A --gpu B --gpus 1 --price 2 --tokens 1 --write w --plot p --tight --json",
    ],
)
def test_the_shortcut_reads_a_line_as_typer_does(line):
    words = line.split()
    command = typer.main.get_command(build(words)).commands[words[0]]
    parsed = command.make_context(words[0], words[1:]).params
    given = {name: list(value) if type(value) is tuple else value for name, value in parsed.items()}
    assert plain_arguments(words) == {k: v for k, v in given.items() if v and k != "top"}


@pytest.mark.parametrize(
    "line", ["predict --help", "predict --gpu", "predict --strict", "check --gpus=2", "train"]
)
def test_the_shortcut_leaves_the_rest_to_typer(line):
    assert plain_arguments(line.split()) is None
