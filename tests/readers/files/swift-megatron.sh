NPROC_PER_NODE=8 megatron sft \
    --model Qwen/Qwen3-30B-A3B \
    --dataset chats.jsonl \
    --expert_model_parallel_size 8 \
    --micro_batch_size 2 \
    --packing true \
    --max_length 8192
