import json

TABLE = """model,gpu,seq_len,n_gpus,step_time_s
gpt2,H100,1024,1,0.2
gpt2,H100,long,1,0.3
gpt2,H100,1024,many,0.4
gpt2,H100
gpt2,H100,512,2,0.5
"""


def test_good_rows_are_stored_and_are_known_again_once_the_rest_is_mended(imported, refusal, saved):
    assert "line 5" in refusal(saved("runs.csv", TABLE))
    told, runs = imported(saved("runs.csv", TABLE), "--skip-bad")
    assert [run.measured.step_time_s for run in runs] == [0.2, 0.5]
    assert sorted(line.split(": ")[1] for line in told["skipped"]) == ["line 3", "line 4", "line 5"]
    mended = TABLE.replace("long", "256").replace("many", "4").replace("gpt2,H100\n", "")
    assert imported(saved("runs.csv", mended))[0]["added"] == 2


def test_a_torn_line_of_json_is_listed(main, saved):
    job = {"model": "gpt2", "hardware": {"gpu": "H100"}, "training": {"seq_len": 512}}
    line = json.dumps({"job": job, "measured": {"step_time_s": 1}})
    result = main("runs", "import", saved("runs.jsonl", f"{line}\n{line[:30]}"), "--skip-bad")
    assert "Added 1" in result.stdout and "runs.jsonl: line 2" in result.stdout


def test_a_file_with_no_good_row_is_still_an_error(refusal, saved):
    assert "line 2" in refusal(saved("a.csv", "model,gpu,seq_len\ngpt2,H100,x\n"), "--skip-bad")


def test_a_question_about_a_column_is_not_skipped_past(refusal, saved):
    table = "model,gpu,seq_len,step_time_s,bs\ngpt2,H100,512,1,4\n"
    assert "--map" in refusal(saved("a.csv", table), "--skip-bad")
