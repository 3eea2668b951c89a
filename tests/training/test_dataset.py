import pytest
from msgspec.structs import replace

from perfmodel.spec.errors import BadInput
from perfmodel.spec.run import speed_label
from perfmodel.training.dataset import data_hash, lineage_of, missing_sources, public_runs


@pytest.fixture
def founding(monkeypatch):
    monkeypatch.delenv("PERFMODEL_CORPUS", raising=False)
    return public_runs()


def test_with_nothing_fetched_there_are_the_founding_runs(founding):
    assert {run.source for run in founding} >= {"pilot", "libai", "pco16"}
    assert "vtrain" in missing_sources()


def test_the_hash_follows_the_labels_and_not_the_order(founding):
    assert data_hash(founding) == data_hash(reversed(founding))
    changed = replace(founding[-1], set_aside={"speed": "cold"})
    assert data_hash([*founding[:-1], changed]) != data_hash(founding)


def test_sources_of_one_trainer_share_a_lineage():
    assert lineage_of("fms-acceleration") == lineage_of("ibm-finetuning-sample")
    assert lineage_of("pilot") == lineage_of("microllm-mi300x") != lineage_of("vtrain")


def test_no_public_run_counts_twice(shared, monkeypatch):
    monkeypatch.setenv("PERFMODEL_CORPUS", str(shared / "corpus"))
    runs = public_runs()
    assert not missing_sources()
    assert len({run.id for run in runs}) == len(runs) > 7000
    pilot = next(r for r in runs if r.source == "pilot" and r.job.framework == "transformers")
    assert [r for r in runs if speed_label(r) == speed_label(pilot)] == [pilot]


def test_a_corpus_folder_without_sources_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFMODEL_CORPUS", str(tmp_path))
    with pytest.raises(BadInput, match="PERFMODEL_CORPUS"):
        public_runs()
