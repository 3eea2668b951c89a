from benchmarks import examples

LORA = "adapter: lora\nlora_r: 8\nsequence_len: 512\nmicro_batch_size: 1\n"
FILES = {
    "answered.yaml": f"base_model: gpt2\n{LORA}",
    "unknown_model.yaml": f"base_model: /models/mine\n{LORA}",
    "unread.sh": "deepspeed --module openrlhf.cli.train_sft --learning_rate 1e-5",
    # The patterns take it for LoRA, and without --use_peft TRL trains it in full.
    "lora_as_full.sh": "trl sft --model_name_or_path gpt2 --learning_rate 1e-4 --lora_r 8",
    "reward.yaml": f"base_model: gpt2\nreward_model: true\n{LORA}",
    "serve.sh": "# swift sft --learning_rate 1e-4\nvllm serve gpt2",
}


def test_each_kind_of_file_is_counted_as_what_it_is(tmp_path, capsys):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    assert not examples.report([tmp_path], each_file=False)
    printed = capsys.readouterr().out
    assert "| all | 4 | 3 (75%) | 2 (50%) | 1 |" in printed
    assert "left out: 1 x a classifier" in printed
    assert "not read: 1 x this script launches OpenRLHF" in printed
