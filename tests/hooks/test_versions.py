import sys
from types import SimpleNamespace

import pytest

import perfmodel

JOB = {"model": "qwen3-30b-a3b", "gpu": "H200", "gpus": 64, "seq_len": 512, "grad_accum": 2}


@pytest.mark.parametrize(
    ("accelerate", "transformers", "newer"),
    [("1.10.1", "4.57.0", False), ("1.11.0", "5.0.0rc1", True)],
)
def test_the_scripts_own_libraries_settle_what_their_versions_differ_in(
    monkeypatch, accelerate, transformers, newer
):
    monkeypatch.setenv("PERFMODEL_CHECK", "warn")
    for name, version in (("accelerate", accelerate), ("transformers", transformers)):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=version))
    job = perfmodel.check(**JOB, engine="fsdp2").job
    assert (job.parallel.unsharded_accumulation, job.training.grouped_experts) == (newer, newer)
    stated = perfmodel.check(**JOB, engine="fsdp2", unsharded_accumulation=not newer).job
    assert stated.parallel.unsharded_accumulation is not newer
