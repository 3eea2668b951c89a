NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo \
    --model Qwen/Qwen2.5-7B-Instruct --dataset sums.jsonl --reward_funcs accuracy \
    --use_vllm true --vllm_mode colocate --vllm_max_model_len 2048 \
    --max_length 1024 --max_completion_length 1024 \
    --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --steps_per_generation 4
