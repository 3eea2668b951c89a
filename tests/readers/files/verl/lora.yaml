defaults: [ppo_trainer, _self_]
hydra: {searchpath: ["pkg://verl.trainer.config"]}
algorithm: {adv_estimator: rloo}
data: {train_batch_size: 64, max_prompt_length: 2048, max_response_length: 6144}
trainer: {n_gpus_per_node: 4}
actor_rollout_ref:
  model: {path: Qwen/Qwen3-8B, lora_rank: 32, target_modules: [q_proj, v_proj]}
  actor:
    strategy: fsdp2
    ppo_mini_batch_size: ${data.train_batch_size}
    use_dynamic_bsz: true
    ulysses_sequence_parallel_size: 2
    fsdp_config: {model_dtype: bf16}
  rollout: {name: sglang, n: 8, free_cache_engine: false, enforce_eager: true}
