# LoRA on Llama 3.1 8B, over 20,000 made-up chats:
#   perfmodel predict examples/support-bot/axolotl.yaml --gpu A100-80GB --price 1.5
base_model: meta-llama/Llama-3.1-8B-Instruct
datasets:
  - path: examples/support-bot/tickets.jsonl.gz
    ds_type: json
    type: chat_template
output_dir: out/support-bot

sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 8
num_epochs: 4

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

attn_implementation: flash_attention_2
gradient_checkpointing: true
optimizer: adamw_torch_fused
learning_rate: 0.0001
