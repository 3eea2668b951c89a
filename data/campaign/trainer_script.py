"""An ordinary Trainer script that knows nothing of perfmodel, for `perfmodel run` to measure."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

on_gpu = torch.cuda.is_available()
hidden, layers, vocab, length = (1024, 8, 32000, 1024) if on_gpu else (64, 2, 512, 32)
config = LlamaConfig(
    hidden_size=hidden,
    intermediate_size=4 * hidden,
    num_hidden_layers=layers,
    num_attention_heads=8,
    vocab_size=vocab,
)
samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(vocab, (256, length))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        bf16=on_gpu,
        save_strategy="no",
        report_to="none",
    )
    Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples).train()
