base_model: Qwen/Qwen2.5-1.5B-Instruct
rl: grpo
trl:
  use_vllm: true
  vllm_mode: colocate
  beta: 0.04
  num_generations: 4
  max_completion_length: 1024
  reward_funcs: [rewards.is_right]
vllm:
  gpu_memory_utilization: 0.6
adapter: lora
lora_r: 16
lora_target_linear: true
micro_batch_size: 8
gradient_accumulation_steps: 2
gradient_checkpointing: true
