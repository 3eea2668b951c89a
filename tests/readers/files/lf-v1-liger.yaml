model: Qwen/Qwen3-4B
template: qwen3_nothink
kernel_config: {name: liger_kernel}
dist_config: {name: fsdp2}
flash_attn: flash_attention_2
train_dataset: chats.yaml
micro_batch_size: 1
cutoff_len: 32768
bf16: true
enable_activation_checkpointing: true
