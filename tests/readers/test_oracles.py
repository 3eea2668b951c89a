"""The readers agree with what `make oracles` recorded of the frameworks' own parsers."""

import json

from benchmarks.oracles.oracle import NAMES, case_of, disagreements, oracle_named, record_of


def test_every_case_is_read_as_its_framework_resolved_it():
    found = {}
    for name in NAMES:
        recorded, cases = json.loads(record_of(name).read_text()), oracle_named(name).cases
        assert [*recorded] == [case.name for case in cases], f"record {name} again"
        assert all(recorded.values())
        found |= {case.name: disagreements(case.job(), recorded[case.name]) for case in cases}
    assert {case: faults for case, faults in found.items() if faults} == {}


def test_a_value_that_differs_is_a_disagreement():
    job = case_of("litgpt-mixed.yaml", gpu="H100").job()
    agreed = {"hardware.gpus": 1, "training.offload": [], "parallel.tp": {"any": [1, 2]}}
    assert disagreements(job, agreed | {"parallel.pp": 2}) == [
        "parallel.pp is 2 for the framework, and 1 for perfmodel"
    ]
