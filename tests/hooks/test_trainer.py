import pyarrow
import pytest
import torch
from transformers import Trainer, TrainingArguments

import perfmodel
from perfmodel.hooks.guard import PerfmodelWarning
from perfmodel.runs import store
from perfmodel.spec.run import speed_label

LENGTHS = [8, 12, 8, 24] * 6
SAMPLES = [{"input_ids": [1] * length} for length in LENGTHS]


def padded(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": batch, "labels": batch}


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return SAMPLES[index]


@pytest.fixture
def trainer_of(tmp_path, tiny_llama):
    def build(callback, model=None, data=SAMPLES, **arguments):
        torch.manual_seed(0)
        usual = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "save_strategy": "no"}
        args = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **usual | arguments)
        callbacks = [callback] if callback else []
        model = model or tiny_llama()
        return Trainer(model, args, padded, data, eval_dataset=SAMPLES[:2], callbacks=callbacks)

    return build


def test_the_callback_checks_records_and_leaves_the_training_as_it_was(trainer_of):
    arguments = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    arguments |= {"gradient_checkpointing": True, "bf16": True}
    callback = perfmodel.TrainerCallback()
    trainer = trainer_of(callback, **arguments)
    assert trainer.train().training_loss == trainer_of(None, **arguments).train().training_loss
    assert "training_step" not in vars(trainer)
    answer = callback.watch.answer
    assert (answer.verdict, answer.job.training.seq_len, answer.warnings) == ("fits", 24, [])
    (row,) = store.load()
    training = row.job.training
    assert (row.job.hardware.gpu, row.set_aside, row.metadata["steps"]) == ("cpu", {}, 6)
    assert (training.global_batch, training.precision, training.recompute) == (
        4,
        "bf16-amp",
        "full",
    )
    assert (training.seq_len, training.eval_batch) == (24, None)
    assert 8 < training.mean_seq_len < 24
    assert speed_label(row) > 0


def test_a_job_that_will_not_fit_is_stopped_before_its_first_forward_pass(trainer_of):
    trainer = trainer_of(perfmodel.TrainerCallback(gpu="T4", seq_len="1024k", micro_batch=64))
    trainer.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(perfmodel.WillNotFit):
        trainer.train()
    assert store.load() == []


@pytest.mark.parametrize("phase", ["forward", "optimizer"])
def test_an_oom_inside_the_trainer_is_stored(trainer_of, phase):
    def exhaust(*_):
        torch.empty(1 << 60, dtype=torch.uint8)

    trainer = trainer_of(perfmodel.TrainerCallback())
    if phase == "forward":
        trainer.model.register_forward_pre_hook(exhaust)
    else:
        trainer.create_optimizer().register_step_pre_hook(exhaust)
    with pytest.raises(RuntimeError, match="allocate"):
        trainer.train()
    assert [row.measured.outcome for row in store.load()] == ["oom"]


def test_a_dataset_of_unknown_lengths_is_checked_up_to_the_models_limit(trainer_of):
    callback = perfmodel.TrainerCallback(record=False)
    trainer_of(callback, data=Samples(), max_steps=1).train()
    assert any("may reach 64" in line for line in callback.watch.answer.assumptions)
    assert store.load() == []


def test_an_arrow_table_gives_its_longest_sample(trainer_of):
    data = Samples()
    data._data = pyarrow.table({"input_ids": [[1] * 8, [1] * 60]})  # as datasets.Dataset holds it
    callback = perfmodel.TrainerCallback(record=False)
    trainer_of(callback, data=data, max_steps=1).train()
    assert callback.watch.answer.job.training.seq_len == 60


def test_a_module_of_the_users_own_is_traced_and_not_recorded(trainer_of):
    class Own(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids).square().mean()}

    callback = perfmodel.TrainerCallback()
    trainer_of(callback, model=Own(128, 16), max_steps=3, bf16=True).train()
    assert callback.watch.answer.job.model.name == "Own (traced)"
    assert store.load() == []


def test_a_wrong_setting_never_ends_the_training(trainer_of):
    trainer = trainer_of(perfmodel.TrainerCallback(optimizer="adamww"), max_steps=3)
    with pytest.warns(PerfmodelWarning, match="adamww"):
        assert trainer.train().global_step == 3


def test_a_file_that_is_edited_while_the_model_loads_is_recorded_as_launched(trainer_of, tmp_path):
    (tmp_path / "job.yaml").write_text("hardware: {cluster: first}")
    trainer = trainer_of(perfmodel.TrainerCallback(tmp_path / "job.yaml"), max_steps=4)
    (tmp_path / "job.yaml").write_text("hardware: {cluster: second}")
    trainer.train()
    assert [row.job.hardware.cluster for row in store.load()] == ["first"]


def test_grpo_is_checked_and_recorded_with_its_generation(tiny_llama, tmp_path):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6}
    args = GRPOConfig(tmp_path, **sizes, max_steps=4, bf16=False, report_to="none")
    callback = perfmodel.TrainerCallback()
    GRPOTrainer(
        tiny_llama(),
        lambda completions, **_: [float(len(text)) for text in completions],
        args,
        Dataset.from_dict({"prompt": ["w5 w6 w7"] * 16}),
        processing_class=tokenizer,
        callbacks=[callback],
    ).train()
    assert callback.watch.answer.throughput.breakdown_s["generation"] > 0
    run = callback.watch.stored
    assert (run.job.generation.engine, run.job.generation.samples_per_prompt) == ("transformers", 2)
    assert (run.job.training.seq_len, run.job.training.micro_batch, run.set_aside) == (9, 4, {})
