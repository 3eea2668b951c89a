#!/bin/bash
set -x
MODEL=${MODEL:-Qwen/Qwen2.5-7B-Instruct}
prompt=1024
DATA=(data.train_files=train.parquet data.train_batch_size=512 data.max_prompt_length=$prompt
      data.max_response_length=$((prompt * 2)))
ACTOR=(
    "actor_rollout_ref.model.path=$MODEL"
    actor_rollout_ref.actor.ppo_mini_batch_size=128
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8
    actor_rollout_ref.actor.use_kl_loss=True
    actor_rollout_ref.actor.fsdp_config.optimizer_offload=True
    +actor_rollout_ref.model.override_config.attn_implementation=flash_attention_2
)
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo "${DATA[@]}" "${ACTOR[@]}" \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.9 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16 \
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32 \
    trainer.logger='["console","wandb"]' trainer.save_freq=20 trainer.n_gpus_per_node=8 "$@"
