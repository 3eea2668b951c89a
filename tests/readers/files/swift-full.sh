cards=4
CUDA_VISIBLE_DEVICES=0,1,2,3 NPROC_PER_NODE=$cards \
swift sft \
    --model Qwen/Qwen2.5-7B \
    --tuner_type full \
    --dataset chats.jsonl \
    --split_dataset_ratio 0.01 \
    --packing true \
    --attn_impl flash_attn \
    --max_length 8192 \
    --per_device_train_batch_size 2 \
    --deepspeed zero2
