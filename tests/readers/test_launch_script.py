import pytest

from perfmodel.readers.read import read
from perfmodel.spec.errors import InvalidJob

FLAGS = "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --vocab-size 512 --bf16"
LAUNCH = f"python pretrain_gpt.py {FLAGS}"


@pytest.mark.parametrize(
    "script",
    [
        f"{LAUNCH} \\\n  --seq-length=256 2>&1 | tee log # --seq-length 1",
        f"N=128\nexport LEN=$((N * 2))\n{LAUNCH} --seq-length $LEN > out.txt",
        f'LEN=${{1:-"256"}}; {LAUNCH} --seq-length "${{LEN}}" "$@"',
        f'A=(\n --seq-length 1 # old\n)\nA+=("--seq-length 256")\n{LAUNCH} "${{A[@]}}"',
        f'OPTS=" \\\n {FLAGS} \\\n --seq-length 256"\nCMD="python a.py $OPTS"\n'
        "echo $CMD --x\neval $CMD",
        f'S=b\nif [ "$S" = a ]; then L=1\nelif [[ $S == b ]]; then L=256\nelse L=2; fi\n'
        f"{LAUNCH} --seq-length $L",
        f"S=7b\ncase $S in\n 1b) L=1;;\n 3b|7b)\n L=256\n ;;\n *) L=2;;\nesac\n"
        f"{LAUNCH} --seq-length $L",
        f'L=1\n[ -z "$UNSET" ] && L=256\ncat <<EOF > notes\nit\'s L=3\nEOF\n'
        f"{LAUNCH} --seq-length $L",
        f"python a.py > out.txt {FLAGS} 2>&1 --seq-length 256",
        f'MODEL_ARGS="{FLAGS} --seq-length 256"',
        f'CMD="{LAUNCH} --seq-length 256"\nsbatch <<EOF\nsrun $CMD\nEOF\n',
        FLAGS.replace(" --", "\n--") + "\n--seq-length 256\n",
    ],
)
def test_flags_are_read_through_the_shells_usual_forms(saved, understood, script):
    draft = understood(saved(script, "run.sh"), seq_len=256, layers=4, precision="bf16-master")
    assert not draft.unmodelled


def test_a_script_is_never_run(saved, tmp_path, understood):
    marker = tmp_path / "ran"
    script = f"touch {marker}\nX=$(touch {marker})\n{LAUNCH} --seq-length 8 --save `touch {marker}`"
    understood(saved(script, "run.sh"), seq_len=8)
    assert not marker.exists()


def test_the_gpus_come_from_slurm_and_the_launcher(saved, understood):
    script = saved(
        "#!/bin/bash\n#SBATCH --nodes=4\n"
        f"srun torchrun --nnodes $SLURM_NNODES --nproc-per-node 4 a.py {FLAGS} --seq-length 8",
        "job",
    )
    understood(script, gpus=16, nodes=4)
    understood(script, overrides={"hardware.nodes": 2}, gpus=8, nodes=2)


def test_a_value_that_only_the_launch_knows_is_asked_for(saved, understood):
    script = saved(f"{LAUNCH} --seq-length $LEN", "run.sh")
    with pytest.raises(InvalidJob, match=r"run\.sh: --seq-length .*LEN.*--set training\.seq_len"):
        read([script])
    understood(script, overrides={"training.seq_len": 32}, seq_len=32)


def test_a_variable_that_may_hold_more_flags_is_named(saved):
    script = f"MORE=$(cat flags)\n{LAUNCH} $EXTRA --seq-length 8 $MORE"
    assert "EXTRA, MORE" in read([saved(script, "run.sh")]).unmodelled[0]


def test_the_trainers_flags_and_the_files_that_they_name_are_followed(saved, understood):
    saved({"zero_optimization": {"stage": 3}}, "ds.json")
    flags = "--model_name_or_path gpt2 --model_max_length 64 --per_device_train_batch_size 2"
    script = f"deepspeed --num_gpus 4 train.py {flags} --bf16 True --deepspeed ds.json"
    understood(saved(script, "run.sh"), gpus=4, zero=3, seq_len=64, global_batch=8)


def test_a_script_named_for_lora_needs_no_flag_to_turn_it_on(saved, understood):
    flags = "--model_name_or_path gpt2 --model_max_length 64 --bf16 True --lora_r 4"
    understood(saved(f"python train_lora.py {flags}", "run.sh"), method="lora", lora_rank=4)
    understood(saved(f"python train.py {flags}", "run.sh"), method="full")


def test_a_launched_config_is_read_and_the_scripts_flags_change_it(saved, understood):
    saved({"distributed_type": "FSDP", "num_processes": 2}, "fsdp.yaml")
    saved({"model_name_or_path": "gpt2", "max_length": 64, "packing": True}, "sft.yaml")
    script = "accelerate launch --config_file fsdp.yaml sft.py --config sft.yaml --max_length 32"
    understood(saved(script, "run.sh"), seq_len=32, gpus=2, engine="fsdp1")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("ls -l\n", "no training command"),
        ("python merge.py --model_name_or_path gpt2 --output_dir out", "no training command"),
        (f"{LAUNCH} --seq-length 8 --temperature 1.0", "for inference"),
        (f'A="{FLAGS}\n', 'line 1: this " is never closed'),
        ("A=xxxxxxxx\n" + "A=$A$A$A$A\n" * 30, "past the limit"),
        ("axolotl train gone.yml", r"gone\.yml.*not found"),
    ],
)
def test_a_script_that_cannot_be_followed_gets_one_message(saved, script, message):
    with pytest.raises(InvalidJob, match=rf"run\.sh: .*{message}"):
        read([saved(script, "run.sh")])


@pytest.mark.parametrize(("code", "is_open"), [("", True), ("if args.use_lora: ", False)])
def test_adapters_in_the_launched_file_leave_the_method_open(saved, understood, code, is_open):
    saved(f"{code}model = get_peft_model(model, LoraConfig())", "train.py")
    script = saved("python train.py --model_name_or_path gpt2 --bf16", "run.sh")
    questions = understood(script, method="full").open_questions
    assert any("train.py makes a LoraConfig" in each.text for each in questions) == is_open
