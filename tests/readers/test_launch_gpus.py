import pytest

import perfmodel

PROGRAM = "train.py --model_name_or_path gpt2 --bf16 True --max_seq_length 512"


@pytest.mark.parametrize(
    ("start", "gpus", "nodes"),
    [
        ("#SBATCH --gpus=4\nsrun python", 4, 1),
        ("#SBATCH -G 16 -N 2\nsrun python", 16, 2),
        ("#SBATCH -N2\n#SBATCH --gres=tmpfs:10G,gpu:4\nsrun python", 8, 2),
        ("#SBATCH --gres=gpu\npython", 1, 1),
        ("#SBATCH --ntasks=6 --gpus-per-task=1\nsrun python", 6, 1),
        ("#SBATCH --gres=gpu:8\n#SBATCH --ntasks-per-node=4\nsrun python", 4, 1),
        ("#SBATCH --gpus=8\ntorchrun --nproc_per_node 2", 2, 1),
        ("#SBATCH --gpus=8\ntorchrun --nproc_per_node=gpu", 8, 1),
        ("#SBATCH --gpus-per-node=4\ntorchrun --nproc_per_node $SLURM_GPUS_ON_NODE", 4, 1),
        ("#SBATCH --gpus=2\n##SBATCH --gpus=8\necho\n#SBATCH --gpus=8\npython", 2, 1),
        ("srun --nodes 2 --gres gpu:4 python", 8, 2),
        ("mpirun -np 4 python", 4, 1),
        ("mpirun --map-by ppr:4:node python", 4, 1),
        ("horovodrun -np 4 python", 4, 1),
        ("torchrun --nproc 4", 4, 1),
        ("#SBATCH --nodes=2\ntorchrun --standalone --nproc_per_node 4", 4, 1),
        ("#SBATCH --gres=gpu:8\nsrun --gpus=2 python", 2, 1),
        ("deepspeed --include localhost:0,1,2,3", 4, 1),
        ("deepspeed --include=a:0,1@b:2,3", 4, 2),
        ("CUDA_VISIBLE_DEVICES=0,1 deepspeed", 2, 1),
        ("CUDA_VISIBLE_DEVICES=0,1 echo\npython", 1, 1),
        ("accelerate launch --gpu_ids 0,1,2", 3, 1),
    ],
)
def test_the_gpus_are_counted(saved, understood, start, gpus, nodes):
    understood(saved(f"{start} {PROGRAM}", "run.sh"), gpus=gpus, nodes=nodes)


@pytest.mark.parametrize(
    "directive", ["--gres=gpu:h100:8", "--gpus=h100:8", "--gpus-per-node=8 --constraint=h100"]
)
def test_slurm_names_the_card_unless_the_user_does(saved, directive):
    script = saved(f"#SBATCH {directive}\nsrun python {PROGRAM}", "job.sbatch")
    hardware = perfmodel.predict(script).job.hardware
    assert (hardware.gpu, hardware.gpus) == ("H100", 8)
    assert perfmodel.predict(script, gpu="L40S").job.hardware.gpu == "L40S"


@pytest.mark.parametrize(
    "start",
    [
        "torchrun --nproc_per_node $(nvidia-smi -L | wc -l)",
        "torchrun --nproc_per_node 8 --nnodes $NODES",
        "torchrun --nproc_per_node 8 --nnodes 1:4",
        "torchrun --nproc_per_node auto",
        "#SBATCH --nodes=2-4 --gres=gpu:8\nsrun python",
        "deepspeed --hostfile hosts",
        "deepspeed --include localhost:$DEVICES",
        "[ -f big ] && N=8\ntorchrun --nproc_per_node ${N:-2}",
    ],
)
def test_a_count_that_only_the_launch_knows_is_asked_for(saved, understood, start):
    script = saved(f"{start} {PROGRAM}", "run.sh")
    with pytest.raises(perfmodel.InvalidJob, match=r"run\.sh: the number of GPUs .*--gpus N"):
        understood(script)
    understood(script, overrides={"hardware.gpus": 16}, gpus=16)


@pytest.mark.parametrize("start", ["deepspeed", "accelerate launch --multi_gpu"])
def test_a_launcher_that_takes_every_gpu_is_not_refused_for_one(saved, start):
    saved({"zero_optimization": {"stage": 3}}, "ds.json")
    flags = "--deepspeed ds.json --per_device_train_batch_size 1"
    script = saved(f"{start} {PROGRAM.replace('gpt2', 'llama-3.1-8b')} {flags}", "run.sh")
    answer = perfmodel.predict(script, gpu="H100")
    assert (answer.verdict, "--gpus N" in answer.warnings[0]) == ("tight", True)


@pytest.mark.parametrize(
    ("beside", "training"),
    [
        ("trl vllm-serve --model gpt2 --port 1 --dtype auto &", "trl grpo --config trl.yaml"),
        ("vllm serve gpt2 --port 1 --dtype auto --seed 1 &", "trl grpo --config trl.yaml"),
        ("hf download gpt2 --token a --local-dir b --quiet", "trl grpo --config trl.yaml"),
        ("axolotl vllm-serve axolotl.yaml &", "axolotl train axolotl.yaml"),
        ("axolotl preprocess axolotl.yaml --debug", "axolotl train axolotl.yaml"),
        ("conda activate a", "conda run -n a axolotl train axolotl.yaml"),
    ],
)
def test_the_gpus_are_the_trainers_and_not_a_servers(saved, understood, beside, training):
    saved({"model_name_or_path": "gpt2", "num_generations": 2}, "trl.yaml")
    saved({"base_model": "gpt2", "sequence_len": 64}, "axolotl.yaml")
    text = f"CUDA_VISIBLE_DEVICES=0 {beside}\nCUDA_VISIBLE_DEVICES=1,2,3 {training}"
    assert not understood(saved(text, "run.sh"), gpus=3).unmodelled
