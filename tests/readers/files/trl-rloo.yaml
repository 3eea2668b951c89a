model_name_or_path: Qwen/Qwen2.5-1.5B
generation_batch_size: 32
