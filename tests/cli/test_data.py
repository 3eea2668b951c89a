import functools
import http.server
import json
import re
import threading
from pathlib import Path

import pytest

from benchmarks import unseen
from perfmodel.runs.sources import how_to_get, public_sources
from perfmodel.training.dataset import missing_sources, public_runs

EXTRACTED = {source.name for source in public_sources() if source.extracted}
FETCHABLE = {source.name for source in public_sources()} - EXTRACTED


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.asked.append(self.path)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(shared, tmp_path, monkeypatch):
    """A loopback server that holds the pinned files under GitHub's paths."""
    monkeypatch.delenv("PERFMODEL_CORPUS", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    root = tmp_path / "served"
    for source in public_sources():
        for file in () if source.extracted else source.files:
            path = root / source.repository / file.commit / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes((shared / "corpus" / source.name / file.name).read_bytes())
    handler = functools.partial(Quiet, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as served:
        served.asked, served.root = [], root
        monkeypatch.setenv("PERFMODEL_MIRROR", f"http://127.0.0.1:{served.server_port}")
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_fetch_gets_each_pinned_file_once_and_training_finds_them(cli, server):
    assert cli("data", "fetch").returncode == 0
    asked = len(server.asked)
    states = json.loads(cli("data", "fetch", "--json").stdout)["sources"]
    assert len(server.asked) == asked
    assert {each["state"] for each in states} == {"here", "extracted"}
    assert missing_sources() == [each.name for each in public_sources() if each.extracted]
    assert sum(run.source == "vtrain" for run in public_runs()) == 1549


def test_a_changed_or_missing_file_is_not_kept_and_the_others_are(cli, server, home):
    next(server.root.rglob("ground_truth_single.csv")).write_text("something else")
    next(server.root.rglob("banner.html")).unlink()
    done = cli("data", "fetch", "vtrain", "nanotron-ultrascale")
    assert done.returncode == 2
    assert "sha256" in done.stderr and "1 more failed" in done.stderr
    assert [path.name for path in home.rglob("*.*")] == ["ground_truth_multi.csv"]


def test_a_server_that_is_down_gives_one_message(cli, server):
    server.shutdown()
    server.server_close()
    done = cli("data", "fetch")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "no answer" in done.stderr


def test_a_corpus_folder_is_checked_against_the_pins_in_place_of_fetching(
    cli, server, shared, monkeypatch
):
    monkeypatch.setenv("PERFMODEL_CORPUS", str(shared / "corpus"))
    states = json.loads(cli("data", "fetch", "--json").stdout)["sources"]
    assert {each["state"] for each in states} == {"here"}
    assert not server.asked


def test_the_list_says_which_sources_can_be_fetched_even_when_all_are_here(
    main, shared, monkeypatch
):
    monkeypatch.setenv("PERFMODEL_CORPUS", str(shared / "corpus"))
    listed = main("data", "list").stdout
    assert set(re.findall(r"(?m)^(\S+) +here +no ", listed)) == EXTRACTED
    assert set(re.findall(r"(?m)^(\S+) +here +yes ", listed)) == FETCHABLE


def test_fetching_an_extracted_source_asks_for_nothing_and_says_why(main, server):
    assert "cannot be fetched" in main("data", "fetch", "lambda-bert").stdout
    assert not server.asked


def test_no_one_is_told_to_fetch_what_cannot_be_fetched(main, monkeypatch):
    monkeypatch.delenv("PERFMODEL_CORPUS", raising=False)
    monkeypatch.setattr("perfmodel.cli.training_data.public_runs", list)
    with pytest.raises(SystemExit) as stop:
        unseen.public_run_table.__wrapped__()
    for message in (main("train").stderr, main("evaluate").stderr, str(stop.value)):
        to_fetch = re.search(r"For (.*): run `perfmodel data fetch`", message)[1]
        others = re.search(r"cannot be fetched.*?: (.*?)\. ", message)[1]
        assert (set(to_fetch.split(", ")), set(others.split(", "))) == (FETCHABLE, EXTRACTED)
    assert "data fetch" not in how_to_get(EXTRACTED)
    assert "cannot" not in how_to_get(FETCHABLE)


def test_the_manual_lists_every_source_and_marks_only_those_to_fetch_that_can_be():
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text("utf-8")
    assert set(re.findall(r"(?m)^\| (\S+) \|", page)) >= EXTRACTED
    assert set(re.findall(r"(?m)^\| (\S+) \|.*\| fetch \|$", page)) == FETCHABLE
