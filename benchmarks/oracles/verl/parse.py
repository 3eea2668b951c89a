"""What verl makes of a launch script's overrides, or of a config."""

import subprocess
from pathlib import Path

import verl
from hydra import compose, initialize_config_dir
from omegaconf import open_dict
from verl.utils.config import validate_config

CONFIGS = Path(verl.__file__).parent / "trainer/config"
# A restricted shell without a PATH starts no program, and writes no file.
SHELL = """python3() { [[ $2 == verl.* ]] && printf '\\0%s' "${@:3}" && exit; }
python() { python3 "$@"; }; text=$1; shift; eval "$text" """


def _composed(path):
    folder, name, words = path.parent, path.name, []
    if path.suffix == ".sh":
        command = ["/bin/bash", "-r", "-c", SHELL, "launch", path.read_text()]
        variables = {"PATH": "/nonexistent", "HOME": str(Path.home())}
        printed = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=9)
        words = printed.stdout.split("\0")[1:]
        names = [word.partition("=")[2] for word in words if word.startswith("--config-name=")]
        folder, name = CONFIGS, names[0] if names else "ppo_trainer"
    with initialize_config_dir(str(folder), version_base=None):
        return compose(name, [word for word in words if not word.startswith("--")])


def resolve(files, job):
    config = _composed(Path(files[0]))
    data, own = config.data, config.actor_rollout_ref
    actor, rollout, model = own.actor, own.rollout, own.model
    has_reference = actor.use_kl_loss or config.algorithm.use_kl_in_reward
    with open_dict(config):
        rollout.name = "sglang"  # the check of vLLM's ranks imports vLLM
    validate_config(config, has_reference, use_critic=False)
    is_megatron = actor.strategy == "megatron"
    engine = actor.megatron if is_megatron else actor.fsdp_config
    moved = {
        "optimizer": engine.optimizer_offload,
        "params": engine.param_offload,
        "reference": not is_megatron or own.ref.megatron.param_offload,
    }
    kinds = [kind for kind, is_moved in moved.items() if is_moved]
    found = {
        "hardware.gpus": config.trainer.n_gpus_per_node * config.trainer.nnodes,
        "hardware.nodes": config.trainer.nnodes,
        "training.reference_free": not has_reference,
        "training.lora_rank": (model.lora.rank if is_megatron else model.lora_rank) or None,
        "training.loss": "chunked" if model.use_fused_kernels else "fused",
        "generation.prompt_len": data.max_prompt_length,
        "generation.completion_len": data.max_response_length,
        "generation.samples_per_prompt": rollout.n,
        "generation.rollout_batch": data.train_batch_size * rollout.n,
        "generation.memory_fraction": rollout.gpu_memory_utilization,
        "generation.tp": rollout.tensor_model_parallel_size,
        "generation.sleep": rollout.free_cache_engine,
        "generation.cuda_graphs": not rollout.enforce_eager,
        "generation.padding_free": model.use_remove_padding,
        "generation.offload": {"any": [kinds, [*kinds[1::-1], *kinds[2:]]]},
    }
    found |= _megatron(engine) if is_megatron else _fsdp(actor, model)
    if model.lora_adapter_path:  # the rank is in that file
        del found["training.lora_rank"]
    if not actor.use_dynamic_bsz:
        found["training.global_batch"] = actor.ppo_mini_batch_size * rollout.n
        if actor.ppo_micro_batch_size_per_gpu:
            found["training.micro_batch"] = actor.ppo_micro_batch_size_per_gpu
    return found


def _fsdp(actor, model):
    fsdp = actor.fsdp_config
    offload = ["activations"] * model.enable_activation_offload
    offload += ["optimizer", "params"] * (fsdp.offload_policy and actor.strategy == "fsdp2")
    return {
        "parallel.engine": {"fsdp": "fsdp1"}.get(actor.strategy, actor.strategy),
        "parallel.zero": 3 if fsdp.reshard_after_forward else 2,
        "parallel.cp": max(
            actor.ulysses_sequence_parallel_size, fsdp.ulysses_sequence_parallel_size
        ),
        "training.recompute": "full" if model.enable_gradient_checkpointing else "none",
        "training.offload": {"any": [offload, [*offload[1:], *offload[:1]]]},
    }


def _megatron(engine):
    return {
        "parallel.tp": engine.tensor_model_parallel_size,
        "parallel.pp": engine.pipeline_model_parallel_size,
        "parallel.cp": engine.context_parallel_size,
        "parallel.ep": engine.expert_model_parallel_size,
        "parallel.chunks": engine.virtual_pipeline_model_parallel_size or 1,
        "parallel.sp": engine.sequence_parallel and engine.tensor_model_parallel_size > 1,
        "parallel.zero": int(engine.use_distributed_optimizer),
        "training.recompute": engine.override_transformer_config.recompute_granularity or "none",
    }
