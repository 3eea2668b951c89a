model_name_or_path: Qwen/Qwen2.5-7B
dtype: bfloat16
beta: 0.1
max_length: 2048
per_device_train_batch_size: 4
fsdp: full_shard auto_wrap
fsdp_config: {offload_params: true}
