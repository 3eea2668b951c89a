"""Megatron's and torchtitan's hybrids, experts, stages and recomputation."""

import json

import pytest

import perfmodel
from perfmodel.physics.parameters import count_parameters
from perfmodel.readers.read import read
from perfmodel.spec.errors import InvalidJob

MEGATRON = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, "seq_length": 512}
MEGATRON |= {"vocab_size": 32000}
MOE = MEGATRON | {"num_experts": 8}
SELECTIVE = MOE | {"recompute_granularity": "selective"}
PIPED = MEGATRON | {"pipeline_model_parallel_size": 2}
DELTA = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 4}
TITAN = {"model": {"name": "llama3", "flavor": "8B"}}
TITAN_MOE = {"model": {"name": "deepseek_v3", "flavor": "16B"}}
TUNE = {"model": {"_component_": "torchtune.models.llama4.llama4_scout_17b_16e"}}
TUNE |= {"optimizer": {"_component_": "torch.optim.AdamW"}}
EIGHT = {"hardware.gpus": 8}
# Nemotron 3 Super, as NVIDIA trains it on 64 GB200.
SUPER = """torchrun --nnodes 16 --nproc_per_node 4 pretrain_hybrid.py --hybrid-layer-pattern \\
"MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME/*E/*E" \\
--hidden-size 4096 --ffn-hidden-size 2688 --num-attention-heads 32 --group-query-attention \\
--num-query-groups 2 --kv-channels 128 --mamba-num-heads 128 --position-embedding-type none \\
--normalization RMSNorm --untie-embeddings-and-output-weights --disable-bias-linear \\
--squared-relu --num-experts 512 --moe-router-topk 22 --moe-latent-size 1024 --moe-grouped-gemm \\
--moe-shared-expert-intermediate-size 5376 --moe-token-dispatcher-type flex --vocab-size 131072 \\
--attention-dropout 0 --hidden-dropout 0 --bf16 --grad-reduce-in-bf16 --fp8-format e4m3 \\
--fp8-recipe mxfp8 --fp8-param-gather --seq-length 8192 --micro-batch-size 1 \\
--global-batch-size 512 --tensor-model-parallel-size 2 --sequence-parallel \\
--expert-model-parallel-size 64 --expert-tensor-parallel-size 1 --use-distributed-optimizer \\
--no-create-attention-mask-in-dataloader
"""


def piped(**keys):
    return TITAN | {"parallelism": {"pipeline_parallel_degree": 4, **keys}}


def test_nemotron_3_super_has_120b_parameters_and_fits_where_it_was_trained(saved):
    script = saved(SUPER, "train.sh")
    answer = perfmodel.predict(script, gpu="GB200")
    assert (answer.job.model.mtp_layers, answer.warnings) == (2, [])
    assert answer.oom_probability < 0.1
    alone = perfmodel.predict(script, gpu="GB200", overrides={"model.mtp_layers": 0})
    assert count_parameters(alone.job.model) == pytest.approx(120e9, rel=0.01)


def test_megatrons_default_mask_takes_a_byte_for_each_pair_of_tokens(files, saved):
    script = files / "megatron-mask.sh"
    bare = script.read_text().rstrip() + " --no-create-attention-mask-in-dataloader"
    masked, plain = (perfmodel.predict(path, gpu="H100") for path in (script, saved(bare, "a.sh")))
    assert (masked.verdict != "fits", plain.verdict) == (True, "fits")
    more = masked.memory.allocated_gib.value - plain.memory.allocated_gib.value
    assert more == pytest.approx(36, rel=0.05)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (MEGATRON | {"dataloader_inter_document_masking": True}, {"dense_mask": None}),
        (MOE, {"dispatcher": "all-gather", "grouped_experts": False, "dense_mask": True}),
        (MOE | {"deepspeed": True}, {"dispatcher": None, "dense_mask": None}),
        (
            MOE | {"moe_token_dispatcher_type": "alltoall", "moe_grouped_gemm": True},
            {"dispatcher": "all-to-all", "grouped_experts": True},
        ),
        (
            SELECTIVE | {"recompute_modules": "[moe_act layernorm shared_experts]"},
            {"recompute_modules": ["activation", "norms", "shared-experts"]},
        ),
        (MOE | {"recompute_modules": ["moe"]}, {"recompute": "none", "recompute_modules": None}),
        (MOE | {"moe_layer_recompute": True}, {"recompute_modules": ["attention", "experts"]}),
        (
            MOE | {"recompute_granularity": "full", "recompute_activations": True},
            {"recompute": "selective"},
        ),
        (MEGATRON | {"fp8_format": "e4m3", "fp8_recipe": "mxfp8"}, {"fp8_scaling": "mx"}),
        (MEGATRON | {"fp4_format": "e2m1", "fp4_recipe": "nvfp4"}, {"precision": "fp4"}),
        (MEGATRON | {"optimizer": "dist_muon"}, {"optimizer": "muon", "zero": 1}),
        (
            MEGATRON | {"mtp_num_layers": 1, "attention_output_gate": True},
            {"mtp_layers": 1, "attention_gate": True},
        ),
        (
            PIPED | {"pipeline_model_parallel_layout": "Et|(t*3|)*2tL"},
            {"chunks": 2, "stage_layers": [1, 3, 3, 1]},
        ),
        (
            PIPED
            | {
                "num_layers": 7,
                "account_for_loss_in_pipeline_split": True,
                "num_layers_per_virtual_pipeline_stage": 2,
            },
            {"chunks": 2, "stage_layers": [2, 2, 2, 1]},
        ),
        (
            PIPED | {"hybrid_layer_pattern": "M-|M*-M-M*-/*-"},
            {"layers": 10, "pattern": "M-M*-", "stage_layers": [2, 8], "mtp_layers": 1},
        ),
        (
            MEGATRON | {"hybrid_override_pattern": "MM*-", "mamba_state_dim": 64},
            {"mixer_kind": "mamba2", "mixer_width": 2048, "mixer_heads": 32, "mixer_state": 64},
        ),
        (
            MEGATRON | {"hybrid_layer_pattern": "G-+-"},
            {"mixer_kind": "gated-delta", "kv_lora_rank": 512},
        ),
        (
            MEGATRON | {"num_layers": 10, "hybrid_attention_ratio": 0.2, "hybrid_mlp_ratio": 0.3},
            {"pattern": "MM-*M-*"},
        ),
        (MEGATRON | {"is_hybrid_model": True}, {"pattern": "M"}),
        (MOE | DELTA, {"pattern": "(ME)(ME)(ME)(*E)", "mixer_width": 4096, "mixer_groups": 16}),
        (
            MOE | DELTA | {"linear_attention_freq": "([1,0]*4)", "moe_layer_freq": 2},
            {"pattern": "(ME)(*-)"},
        ),
        (piped(), {"stage_layers": [8, 9, 8, 7]}),  # the embeddings and the head count as a layer
        (
            piped(
                pipeline_parallel_schedule="Interleaved1F1B", pipeline_parallel_layers_per_stage=3
            ),
            {"chunks": 3, "stage_layers": [2, *[3] * 9, 2, 1]},
        ),
        (
            piped(pipeline_parallel_schedule="DualPipeV"),
            {"schedule": "zero-bubble", "stage_layers": [7, 9, 8, 8]},
        ),
        (
            piped(
                module_fqns_per_model_part=[
                    ["tok_embeddings"],
                    [f"layers.{i}" for i in range(31)],
                    ["layers.31"],
                    ["output"],
                ]
            ),
            {"stage_layers": [0, 31, 1, 0]},
        ),
        (TITAN | {"compile": {"enable": True}}, {"compile": True, "compile_loss": True}),
        (TITAN | {"compile": {"enable": True, "components": ["model"]}}, {"compile_loss": False}),
        (TITAN | {"training": {"compile": True}}, {"compile": True, "compile_loss": None}),
        (TITAN | {"parallelism": {"disable_loss_parallel": True}}, {"split_logits": False}),
        (
            TITAN_MOE | {"parallelism": {"expert_parallel_comm_backend": "deepep"}},
            {"dispatcher": "deepep"},
        ),
        (
            {"model": TITAN["model"] | {"converters": ["quantize.linear.mx"]}},
            {"precision": "fp8", "fp8_scaling": "mx"},
        ),
    ],
)
def test_keys_and_defaults_are_the_frameworks_own(saved, understood, config, expected):
    assert understood(saved(config), overrides=EIGHT, **expected).unmodelled == []


def test_torchtune_compiles_the_model_unless_its_mapping_says_otherwise(saved, understood):
    understood(saved(TUNE | {"compile": {"loss": False}}), compile=True, compile_loss=False)


@pytest.mark.parametrize(("config", "on_hopper"), [(TITAN_MOE, None), (TUNE, True)])
def test_pytorchs_trainers_group_their_experts_from_hopper_on(saved, understood, config, on_hopper):
    understood(saved(config), grouped_experts=on_hopper)
    looped = False if on_hopper is None else None
    understood(saved(config), overrides={"hardware.gpu": "A100-80GB"}, grouped_experts=looped)


def test_searched_layers_have_their_own_blocks_and_sizes(saved, understood):
    whole = {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 5.25}}
    bare = {"attention": {"no_op": True, "n_heads_in_group": None}, "ffn": {"ffn_mult": 1.0}}
    blocks = {"block_configs": [whole, bare] * 4}
    saved(blocks, "searched.json")
    sizes = [
        {"layers": [0, 2, 4, 6], "kv_heads": 4, "ffn": 3584},
        {"layers": [1, 3, 5, 7], "ffn": 768},
    ]
    for key, value in (("path", "searched.json"), ("encoded_json", json.dumps(blocks))):
        config = saved(MEGATRON | {f"heterogeneous_layers_config_{key}": value})
        understood(config, pattern="(*-)-", layer_sizes=sizes)


@pytest.mark.parametrize(
    "change", [{"parallel.pp": 4}, {"model.layers": 12}, {"parallel.first_stage_layers": 5}]
)
def test_listed_stages_give_way_to_an_override(saved, understood, change):
    config = saved(PIPED | {"pipeline_model_parallel_layout": "Et*3|t*5L"})
    understood(config, overrides=change, stage_layers=None)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (SELECTIVE | {"recompute_modules": ["moe", "gdn_norm_out"]}, "recomputing 'gdn_norm_out'"),
        (MEGATRON | {"hybrid_layer_pattern": "MG*-"}, "beside Mamba"),
        (MEGATRON | {"hybrid_layer_pattern": "M-*-/MM"}, "prediction is taken as *-"),
        (MEGATRON | {"heterogeneous_layers_config_path": "gone.json"}, "not found"),
        (piped(module_fqns_per_model_part=[["layers.0"], ["layers.1"]]), "does not deal 32 layers"),
    ],
)
def test_what_a_job_cannot_hold_is_named(saved, config, words):
    assert words in " ".join(read([saved(config)]).unmodelled)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MEGATRON | {"hybrid_layer_pattern": "MXM"}, "hybrid_layer_pattern is 'MXM': write M"),
        (MEGATRON | {"hybrid_attention_ratio": 1.5}, "hybrid_attention_ratio is 1.5: write ratios"),
        (MEGATRON | {"is_hybrid_model": True, "mamba_head_dim": 0}, "mamba_head_dim is 0: write"),
        (MEGATRON | DELTA | {"linear_attention_freq": "[1,0]"}, "each of the 8 layers"),
        (MEGATRON | DELTA | {"linear_attention_freq": None}, "needs --linear-attention-freq"),
        (MEGATRON | {"heterogeneous_layers_config_encoded_json": "{"}, "has block_configs"),
        (MOE | {"moe_token_dispatcher_type": "fast"}, "write allgather, alltoall or flex"),
        (piped(module_fqns_per_model_part="layers.0"), "a list of module names for each stage"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(saved, config, message):
    with pytest.raises(InvalidJob, match=rf"config\.yaml: .*{message}"):
        read([saved(config)])
