"""Configs whose authors said whether they ran."""

import json


def test_every_reported_config_is_answered_and_none_wrongly(shared, main, tmp_path):
    folder = shared / "cases" / "reported-configs"
    wrong = {}
    for case in map(json.loads, (folder / "cases.jsonl").read_text().splitlines()):
        files = [folder / file for file in case.get("files", ())]
        if "job" in case:
            files = [tmp_path / "job.json"]
            files[0].write_text(json.dumps(case["job"]))
        result = main("predict", *files, *case.get("flags", ()), "--json")
        verdict = json.loads(result.stdout or "{}").get("verdict")
        if verdict not in ("tight", "oom" if case["measured"]["outcome"] == "oom" else "fits"):
            wrong[case["id"]] = verdict or result.stderr
    assert wrong == {}
