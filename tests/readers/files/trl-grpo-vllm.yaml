model_name_or_path: Qwen/Qwen2.5-7B
dtype: bfloat16
use_peft: true
use_vllm: true
vllm_gpu_memory_utilization: 0.85
vllm_max_model_length: 4096
steps_per_generation: 4
