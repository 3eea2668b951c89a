"""Other words for the job's values. Keys are lower case, with `-` for `_` and for spaces."""

import re

from perfmodel.spec.errors import either, nearest, shown

PLAIN_PRECISIONS = ("bf16", "fp16")
OTHER_PRECISIONS = (*PLAIN_PRECISIONS, "mxfp8")  # which resolving makes into a job's own


def _words(**meanings: str) -> dict[str, str]:
    return {
        word: meaning.replace("_", "-")
        for meaning, words in meanings.items()
        for word in words.split()
    }


_DTYPES = _words(
    fp32="float32 float 32 32-true torch.float32",
    bf16="bfloat16 torch.bfloat16",
    fp16="float16 half 16 torch.float16",
)

SPELLINGS: dict[str, dict[str, str]] = {
    "model.family": _words(llama="mistral qwen gemma phi3 phi-3", gpt="gpt2 gpt-2 neox opt mpt"),
    "hardware.interconnect": _words(nvlink="nvswitch xgmi infinity-fabric", pcie="pci-e pci"),
    "training.precision": _DTYPES
    | _words(
        bf16_amp="bf16-mixed amp-bf16",
        fp16_amp="fp16-mixed 16-mixed amp-fp16",
        bf16_pure="bf16-true pure-bf16",
        fp16_pure="fp16-true 16-true",
        fp8="float8",
        fp4="nvfp4",
    ),
    "training.optimizer": _words(
        adamw="adam adamw-torch adamw-torch-fused adamw-hf fused-adam",
        adamw_8bit="adamw8bit adam-8bit adam8bit adamw-bnb-8bit",
        adamw_4bit="adamw4bit adamw-torch-4bit",
        paged_adamw="paged-adamw-32bit",
    ),
    "training.recompute": _words(full="true yes on", none="false no off"),
    "training.attention": _words(
        flash="flash-attention flash-attention-2 flash-attention-3 flash-attn flash2 fa2 fa3"
    ),
    "training.method": _words(qlora="q-lora"),
    "training.loss": _words(chunked="liger cut-cross-entropy"),
    "training.objective": _words(lm="sft pretrain causal-lm mlm"),
    "training.offload": _words(
        params="param parameters weights", activations="activation", optimizer="optim optimiser"
    ),
    "training.recompute_modules": _words(
        attention="core-attn",
        norms="layernorm",
        latent="mla-up-proj",
        experts="moe",
        activation="moe-act",
    ),
    "training.saved_modules": _words(embeddings="embed-tokens wte", head="lm-head embed-out"),
    "parallel.dispatcher": _words(
        all_to_all="alltoall", all_gather="allgather", deepep="flex hybridep"
    ),
    "training.load_dtype": _DTYPES,
    "training.grad_dtype": _DTYPES,
    "training.adapter_dtype": _DTYPES,
    "parallel.reduce_dtype": _DTYPES,
    "parallel.engine": _words(fsdp1="fsdp fsdp-1", fsdp2="fsdp-2", megatron="megatron-lm"),
}

LORA_PRESETS = {
    "qv": ("q", "v"),
    "attention": ("q", "k", "v", "o"),
    "all-linear": ("q", "k", "v", "o", "gate", "up", "down", "mixer", "router"),
}
_MLP_ROLES = ("gate", "up", "down")  # in every MLP and expert, unless `shared.` or `experts.` leads
_IN_MIXTURES = tuple(f"{place}.{role}" for place in ("shared", "experts") for role in _MLP_ROLES)
LORA_ROLES = ("q", "k", "v", "o", *_MLP_ROLES, "head", "mixer", "router", *_IN_MIXTURES)
_PLACES = {"shared": "shared", "experts": "experts"} | dict.fromkeys(
    ("shared_expert", "shared_experts", "shared_mlp"), "shared"
)
_MIXERS = ("linear_attn", "mamba", "conv")
# The modules of transformers' models, by the matrices that each holds.
_MODULES = {
    "q": "q_proj query wq q_lin q_a_proj q_b_proj",
    "k": "k_proj key wk k_lin kv_a_proj_with_mqa",
    "v": "v_proj value wv v_lin kv_b_proj",
    "o": "o_proj out_proj output_proj wo out_lin dense proj",
    "gate": "gate_proj w1 wi_0",
    "up": "up_proj w3 fc1 fc_in c_fc dense_h_to_4h wi wi_1 lin1",
    "down": "down_proj w2 fc2 fc_out dense_4h_to_h lin2",
    "head": "lm_head embed_out",
    "mixer": "in_proj in_proj_qkvz in_proj_qkv in_proj_ba in_proj_z in_proj_a in_proj_b "
    "x_proj dt_proj",
    "q k v": "qkv_proj qkv c_attn query_key_value wqkv w_pack",
    "gate up": "gate_up_proj",
    "o down": "c_proj",
    "": "embed_tokens wte shared_expert_gate",  # their adapters are too small to count
}
_ROLES_OF = {role: [role] for role in LORA_ROLES} | {
    module: roles.split() for roles, modules in _MODULES.items() for module in modules.split()
}


def spelled(value: object) -> str:
    """A word in the form that the tables use."""
    return re.sub(r"[\s_]+", "-", str(value).strip().lower())


def items_in(value: object) -> list[object]:
    """The items of a list, or of text such as `a, b`."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        raise ValueError("write a list")
    return [word for word in re.split(r"[\s,;\[\]'\"]+", str(value)) if word]


def lora_targets(value: object) -> str | tuple[str, ...]:
    """A preset, or the roles of the named modules."""
    words = [spelled(item) for item in items_in(value)]
    if {"all", "all-linear"} & set(words):
        return "all-linear"
    if len(words) == 1 and words[0] in LORA_PRESETS:
        return words[0]
    roles: set[str] = set()
    for word in words:
        roles.update(_roles_of(word.replace("-", "_")))
    if not roles:
        raise ValueError(f"name a linear module, or write {either(LORA_PRESETS)}")
    return tuple(role for role in LORA_ROLES if role in roles)


def _roles_of(name: str) -> list[str]:
    *parents, module = name.split(".")
    if parents and parents[-1] in _MIXERS:
        return ["mixer"]
    if module == "gate" and parents[-1:] in (["mlp"], ["block_sparse_moe"]):
        return ["router"]
    if module in _PLACES:
        return [f"{_PLACES[module]}.{role}" for role in _MLP_ROLES]
    if module not in _ROLES_OF:
        names = [name for name in (*LORA_PRESETS, *_ROLES_OF) if len(name) > 1]
        close = nearest(module, names) or LORA_PRESETS
        raise ValueError(f"{shown(module)} is no module that we know; try {either(close)}")
    place = next((_PLACES[parent] for parent in parents if parent in _PLACES), None)
    return [
        f"{place}.{role}" if place and role in _MLP_ROLES else role for role in _ROLES_OF[module]
    ]


def target_roles(targets: str | tuple[str, ...]) -> tuple[str, ...]:
    return LORA_PRESETS[targets] if isinstance(targets, str) else targets
