ENV:
  NPROC_PER_NODE: 2
model: Qwen/Qwen2.5-7B-Instruct
rlhf_type: dpo
dataset: pairs.jsonl
target_modules: [q_proj, v_proj]
lora_rank: 16
max_length: 4096
per_device_train_batch_size: 4
