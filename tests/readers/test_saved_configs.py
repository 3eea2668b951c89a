"""The configs that Megatron-Bridge and torchtitan save, cut down to a few of their keys."""

import json

import pytest

import perfmodel
from perfmodel.readers.write_back import keys_to_write
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.resolve import resolve_draft

EIGHT = {"hardware.gpus": 8}
BRIDGE = {
    "_target_": "megatron.bridge.training.config.ConfigContainer",
    "train": {"micro_batch_size": 2, "global_batch_size": 64},
    "dataset": {"seq_length": 4096, "create_attention_mask": False},
    "ddp": {"use_distributed_optimizer": True, "grad_reduce_in_fp32": False},
    "optimizer": {"optimizer": "adam", "use_distributed_optimizer": False},
    "mixed_precision": "bf16_with_fp8_current_scaling_mixed",
    "model": {
        "num_layers": 8,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_query_groups": 4,
        "vocab_size": 32000,
        "seq_length": 131072,
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "share_embeddings_and_output_weights": False,
        "position_embedding_type": "rope",
        "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 2,
        "expert_tensor_parallel_size": 2,
        "moe_router_topk": 2,
        "attention_backend": {"_args_": [3], "_call_": True, "_target_": "os.abort"},
    },
}
DENSE = {
    "attention": {"n_heads": 16, "n_kv_heads": 4, "qkv_linear": {"head_dim": 64}},
    "feed_forward": {"w2": {"in_features": 3072}},
}
EXPERTS = {"num_experts": 8, "router": {"top_k": 2}, "routed_experts": {"w2": {"in_features": 512}}}
TITAN = {
    "hf_assets_path": "./assets/hf/Llama-3.1-8B",
    "model": {"dim": 1024, "vocab_size": 32000, "layers": [DENSE] * 4},
    "training": {
        "num_tokens_per_microbatch_per_dp_rank": 8192,
        "num_tokens_per_train_step": 131072,
        "max_context_length": 2048,
    },
    "parallelism": {"data_parallel_shard_degree": -1},
    "activation_remat": {"save_regions": [], "recompute_regions": []},
    "loss": {"num_chunks": 8},
    "checkpointer": None,
}


def test_bridges_sections_are_read_as_megatrons_arguments(saved, understood):
    draft = understood(
        saved(BRIDGE),
        overrides=EIGHT,
        seq_len=4096,
        grad_accum=16,
        kv_heads=4,
        gated_mlp=True,
        tied_embeddings=False,
        experts=None,
        zero=1,
        precision="fp8",
        grad_dtype="bf16",
        attention="eager",
    )
    assert not draft.unmodelled
    change = {"training.micro_batch": 1, "parallel.tp": 4}
    assert keys_to_write(draft, resolve_draft(draft).job, change) == {
        "train.micro_batch_size": 1,
        "model.tensor_model_parallel_size": 4,
    }


def test_bridges_adapters_and_listed_stages_are_read(saved, understood):
    layout = [["embedding", *["decoder"] * 5], [*["decoder"] * 3, "loss"]]
    peft = {
        "_target_": "megatron.bridge.peft.lora.LoRA",
        "dim": 8,
        "target_modules": ["linear_qkv"],
    }
    model = BRIDGE["model"] | {"pipeline_model_parallel_layout": layout}
    path = saved(BRIDGE | {"peft": peft, "model": model, "mixed_precision": "bf16_mixed"})
    understood(path, lora_rank=8, lora_targets=["q", "k", "v"], stage_layers=[5, 3])


def test_a_python_tag_is_refused_and_not_run(saved, tmp_path):
    text = f"_target_: {BRIDGE['_target_']}\nx: !!python/object/apply:os.mkdir [{tmp_path}/made]"
    with pytest.raises(InvalidJob, match="Tags are never run"):
        perfmodel.predict(saved(text))
    assert not (tmp_path / "made").exists()


def test_torchtitans_tokens_become_samples_and_its_layers_overrule_the_name(saved, understood):
    draft = understood(
        saved(TITAN, "job.json"),
        overrides=EIGHT,
        layers=4,
        ffn=3072,
        micro_batch=4,
        grad_accum=2,
        recompute="full",
        loss="chunked",
    )
    assert not draft.unmodelled
    assert keys_to_write(draft, resolve_draft(draft).job, {"training.micro_batch": 1}) == {
        "training.num_tokens_per_microbatch_per_dp_rank": 2048
    }


def test_a_mixture_is_read_from_a_file_larger_than_other_configs_may_be(saved, understood):
    layers = [DENSE, *[DENSE | {"feed_forward": EXPERTS, "param_init": "x" * 400_000}] * 3]
    text = json.dumps(TITAN | {"model": TITAN["model"] | {"layers": layers}})
    understood(saved(text, "job.json"), experts=8, expert_ffn=512, dense_layers=1)


def test_the_release_before_kept_its_model_in_a_spec(saved, understood):
    older = {key: TITAN[key] for key in ("hf_assets_path", "training", "parallelism")}
    older["model_spec"] = {"name": "llama3", "flavor": "mine", "model": TITAN["model"]}
    older["activation_checkpoint"] = {"force_recompute_mm_shapes_by_fqns": ["moe.router.gate"]}
    understood(saved(older, "job.json"), hidden=1024, recompute="selective")


def test_layers_without_attention_ask_for_the_model(saved, understood):
    with pytest.raises(InvalidJob, match="--model"):
        understood(saved(TITAN | {"model": {"layers": [{"mixer": {}}]}}, "job.json"))


@pytest.mark.parametrize(
    "flag", ["--logits-load-dir d", "--te-precision-config-file f", "--checkpoint-in-cpu"]
)
def test_a_flag_that_only_sounds_harmless_is_named(files, saved, understood, flag):
    script = saved(f"{(files / 'megatron-fsdp-default.sh').read_text().strip()} {flag}", "run.sh")
    assert flag.split()[0] in understood(script, zero=3).unmodelled[0]
