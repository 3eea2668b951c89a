"""Hybrids and towers against transformers, at sizes that nobody has published.

Published sizes often coincide (a head of `hidden / heads`, a mixer twice as wide as the model),
which hides a wrong key.
"""

import json
from random import Random

import msgspec
import pytest

from perfmodel.physics.parameters import count_parameters
from perfmodel.readers.hf.config import model_fields
from perfmodel.spec.model import Model
from perfmodel.spec.models import APPROXIMATIONS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SEEDS = range(3)


class Draw(Random):
    def size(self, least, most, step=8):
        return self.randrange(least, most + 1, step)

    def flag(self):
        return self.random() < 0.5

    def layers(self, count, *kinds):
        return self.choices(kinds, k=count)

    def indices(self, count):
        return sorted(self.sample(range(count), self.randint(1, count - 1)))


def decoder(draw):
    heads = draw.choice((4, 8, 12))
    return {
        "num_hidden_layers": draw.randint(4, 7),
        "hidden_size": heads * draw.size(32, 96, 16),
        "num_attention_heads": heads,
        "num_key_value_heads": heads // draw.choice((1, 2, 4)),
        "intermediate_size": draw.size(256, 1536),
        "vocab_size": draw.size(2000, 9000, 1),
        "tie_word_embeddings": draw.flag(),
        "pad_token_id": 0,
    }


def own_head(draw):
    return decoder(draw) | {"head_dim": draw.size(32, 128, 16)}


def experts(draw, key="num_experts"):
    sizes = {"num_experts_per_tok": draw.randint(1, 3), "moe_intermediate_size": draw.size(64, 400)}
    return {key: draw.randint(4, 9), **sizes}


def qwen3_5(draw):
    config, groups = own_head(draw), draw.choice((2, 4))
    kinds = draw.layers(config["num_hidden_layers"], "linear_attention", "full_attention")
    return config | {
        "linear_num_key_heads": groups,
        "linear_num_value_heads": groups * draw.randint(1, 3),
        "linear_key_head_dim": draw.size(16, 96),
        "linear_value_head_dim": draw.size(16, 96),
        "linear_conv_kernel_dim": draw.randint(2, 5),
        **({"layer_types": kinds} if draw.flag() else {"full_attention_interval": 3}),
    }


def qwen3_5_moe(draw):
    config = qwen3_5(draw) | experts(draw)
    del config["intermediate_size"]
    return config | {"shared_expert_intermediate_size": draw.size(64, 400)}


def qwen3_next(draw):
    dense = {"decoder_sparse_step": draw.randint(1, 2), "mlp_only_layers": [draw.randint(0, 3)]}
    return qwen3_5_moe(draw) | dense | {"intermediate_size": draw.size(256, 1536)}


def nemotron_h(draw, letters="M*-E"):
    config = own_head(draw) | experts(draw, "n_routed_experts")
    del config["num_hidden_layers"]
    return config | {
        "hybrid_override_pattern": letters + "".join(draw.layers(draw.randint(0, 5), *letters)),
        "mamba_num_heads": draw.size(4, 24, 4),
        "mamba_head_dim": draw.size(16, 80),
        draw.choice(("n_groups", "mamba_n_groups")): draw.choice((1, 2, 4)),
        draw.choice(("conv_kernel", "mamba_d_conv")): draw.randint(2, 5),
        "ssm_state_size": draw.size(16, 128),
        "moe_shared_expert_intermediate_size": draw.size(64, 400),
        "tie_word_embeddings": False,
    }


def mamba2(draw):
    return decoder(draw) | {
        "mamba_expand": draw.randint(1, 3),
        "mamba_n_heads": draw.choice((4, 8, 16)),
        "mamba_n_groups": draw.choice((1, 2, 4)),
        "mamba_d_state": draw.size(16, 128),
        "mamba_d_conv": draw.randint(2, 5),
    }


def falcon_h1(draw):
    return mamba2(draw) | {
        "head_dim": draw.size(32, 128, 16),
        "mamba_d_ssm": draw.choice((None, draw.size(128, 1024, 64))),
        "mamba_rms_norm": draw.flag(),
    }


def granite(draw, count, kinds=("mamba", "attention")):
    config = mamba2(draw)
    return config | {
        "layer_types": draw.layers(config["num_hidden_layers"], *kinds),
        "num_local_experts": count,
        "num_experts_per_tok": min(count, 2),
        "shared_intermediate_size": draw.size(128, 1024),
    }


def bamba(draw):
    config = mamba2(draw)
    return config | {"attn_layer_indices": draw.indices(config["num_hidden_layers"])}


def jamba(draw, count):
    return decoder(draw) | {
        "num_experts": count,
        "num_experts_per_tok": 1,
        "expert_layer_period": 3,
        "expert_layer_offset": draw.randint(0, 2),
        "attn_layer_period": draw.randint(3, 4),
        "attn_layer_offset": draw.randint(0, 2),
        "mamba_expand": draw.randint(1, 3),
        "mamba_d_state": draw.size(8, 32),
        "mamba_d_conv": draw.randint(2, 5),
        "mamba_dt_rank": draw.choice(("auto", draw.size(8, 64))),
    }


def lfm2(draw):
    config = decoder(draw)
    if draw.flag():
        config["block_ff_dim"] = config.pop("intermediate_size")
    return config | {
        "full_attn_idxs": draw.indices(config["num_hidden_layers"]),
        "conv_L_cache": draw.randint(2, 5),
        "block_auto_adjust_ff_dim": draw.flag(),
        "block_ffn_dim_multiplier": draw.choice((1.0, 1.3)),
        "block_multiple_of": draw.choice((32, 256)),
    }


def lfm2_moe(draw):
    config = decoder(draw) | experts(draw)
    kinds = draw.layers(config["num_hidden_layers"], "conv", "full_attention")
    return config | {"layer_types": kinds, "num_dense_layers": draw.randint(0, 2)}


def gemma4_unified(draw):
    config = own_head(draw)
    kinds = ["sliding_attention", "full_attention"]
    return config | {
        "layer_types": kinds + draw.layers(config["num_hidden_layers"] - 2, *kinds),
        "global_head_dim": draw.size(64, 256, 32),
        "num_global_key_value_heads": draw.choice((None, 1, 2)),
        "attention_k_eq_v": draw.flag(),
        "num_kv_shared_layers": draw.randint(0, 2),
        "use_double_wide_mlp": draw.flag(),
    }


def gemma4(draw):
    config = gemma4_unified(draw)
    width = {"hidden_size_per_layer_input": draw.size(16, 96)}
    return config | width | {"vocab_size_per_layer_input": config["vocab_size"]}


def gemma4_moe(draw):
    sizes = {"num_experts": draw.randint(4, 9), "moe_intermediate_size": draw.size(64, 400)}
    mixture = {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    return gemma4_unified(draw) | sizes | mixture


def gemma4_by_layer(draw):
    config, own = gemma4(draw), {"head_dim": draw.size(64, 256, 32), "num_key_value_heads": 1}
    config["layer_types"][-1] = "full_attention"
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    return config | {"per_layer_config": {f"{index:02}": own for index in full}}


def gpt_oss(draw):
    return own_head(draw) | {"num_local_experts": draw.randint(4, 9), "num_experts_per_tok": 2}


def deepseek(draw):
    config = decoder(draw) | experts(draw, "n_routed_experts")
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "n_shared_experts": draw.randint(1, 2),
        "first_k_dense_replace": draw.randint(0, 2),
        "q_lora_rank": draw.choice((None, draw.size(64, 256))),
        "kv_lora_rank": draw.size(32, 128),
        "qk_nope_head_dim": draw.size(32, 96),
        "qk_rope_head_dim": draw.size(16, 64, 16),
        "v_head_dim": draw.size(32, 96),
    }


def afmoe(draw):
    shared = {"num_shared_experts": draw.randint(1, 2), "num_dense_layers": draw.randint(0, 2)}
    return own_head(draw) | experts(draw) | shared


def dbrx(draw):
    mlp = {"ffn_hidden_size": draw.size(256, 1536), "moe_num_experts": 6, "moe_top_k": 2}
    sizes = {"d_model": draw.size(256, 768, 64), "n_heads": 8, "n_layers": 3, "vocab_size": 3000}
    attention = {"kv_n_heads": draw.choice((2, 4)), "rope_theta": 1e4}
    return sizes | {"attn_config": attention, "ffn_config": mlp}


# Each name starts with a model_type.
TEXT_MODELS = {
    "qwen3_next": qwen3_next,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
    "nemotron_h": nemotron_h,
    "nemotron_h dense": lambda draw: nemotron_h(draw, "M*-"),
    "nemotron_h latent": lambda draw: nemotron_h(draw) | {"moe_latent_size": draw.size(32, 120)},
    "falcon_h1": falcon_h1,
    "jamba": lambda draw: jamba(draw, 4),
    "jamba dense": lambda draw: jamba(draw, 1),
    "granitemoehybrid": lambda draw: granite(draw, 5),
    "granitemoehybrid dense": lambda draw: granite(draw, 0),
    "granitemoehybrid plain": lambda draw: granite(draw, 0, kinds=["attention"]),
    "bamba": bamba,
    "lfm2": lfm2,
    "lfm2_moe": lfm2_moe,
    "gemma4_text": gemma4,
    "gemma4_text mixture": gemma4_moe,
    "gemma4_text by layer": gemma4_by_layer,
    "gemma4_unified_text": gemma4_unified,
    "gpt_oss": gpt_oss,
    "deepseek_v2": deepseek,
    "deepseek_v3": deepseek,
    "mistral4": deepseek,
    "afmoe": afmoe,
    "dbrx": dbrx,
}


def vit(draw, kind):
    heads, patch = draw.choice((4, 6)), draw.choice((8, 14, 16))
    return {
        "model_type": kind,
        "num_hidden_layers": draw.randint(2, 4),
        "hidden_size": heads * draw.size(32, 80, 16),
        "num_attention_heads": heads,
        "intermediate_size": draw.size(256, 1024),
        "patch_size": patch,
        "image_size": patch * draw.choice((8, 16)),
    }


def with_tower(text_kind, text, tower_kind, **outer):
    def drawn(draw):
        text_config = text(draw) | {"model_type": text_kind}
        tied = {"tie_word_embeddings": text_config["tie_word_embeddings"]}
        return {"text_config": text_config, "vision_config": vit(draw, tower_kind), **tied, **outer}

    return drawn


def with_qwen_tower(text_kind, text):
    def drawn(draw):
        config = with_tower(text_kind, text, "")(draw)
        sizes, hidden = config["vision_config"], config["text_config"]["hidden_size"]
        tower = {
            "depth": sizes["num_hidden_layers"],
            "num_heads": sizes["num_attention_heads"],
            "patch_size": sizes["patch_size"],
            "spatial_merge_size": draw.randint(1, 3),
            "temporal_patch_size": draw.randint(1, 2),
        }
        if text_kind == "qwen2_vl_text":
            tower |= {"embed_dim": sizes["hidden_size"], "hidden_size": hidden, "mlp_ratio": 3}
        else:
            tower |= {key: sizes[key] for key in ("hidden_size", "intermediate_size")}
            tower["out_hidden_size"] = hidden
        if text_kind.startswith("qwen3"):
            tower["num_position_embeddings"] = draw.randint(8, 40) ** 2
        if text_kind.startswith(("qwen3_vl", "qwen3_omni")):
            tower["deepstack_visual_indexes"] = draw.indices(tower["depth"])
        return config | {"vision_config": tower}

    return drawn


def qwen3_moe(draw):
    return own_head(draw) | experts(draw)


def gemma4_with_tower(draw):
    config = with_tower("gemma4_text", gemma4, "gemma4_vision")(draw)
    tower = config["vision_config"]
    tower["num_key_value_heads"] = tower["num_attention_heads"]
    tower["head_dim"] = tower["hidden_size"] // tower["num_attention_heads"]
    tower["position_embedding_size"] = draw.size(64, 2048)
    return config


def lfm2_vl(draw):
    config = with_tower("lfm2", lfm2, "siglip2_vision_model", downsample_factor=3)(draw)
    return config | {"projector_hidden_size": config["text_config"]["hidden_size"]}


MODELLED_TOWERS = {
    "qwen2_vl": with_qwen_tower("qwen2_vl_text", decoder),
    "qwen2_5_vl": with_qwen_tower("qwen2_5_vl_text", decoder),
    "qwen3_vl": with_qwen_tower("qwen3_vl_text", own_head),
    "qwen3_vl_moe": with_qwen_tower("qwen3_vl_moe_text", qwen3_moe),
    "qwen3_5": with_qwen_tower("qwen3_5_text", qwen3_5),
    "qwen3_5_moe": with_qwen_tower("qwen3_5_moe_text", qwen3_5_moe),
    "gemma3": with_tower("gemma3_text", own_head, "siglip_vision_model", mm_tokens_per_image=16),
    "gemma4": gemma4_with_tower,
    "llava": with_tower("llama", decoder, "clip_vision_model"),
    "llava pixtral": with_tower("mistral", own_head, "pixtral"),
    "llava_next": with_tower("mistral", own_head, "clip_vision_model"),
    "llava_onevision": with_tower("qwen2", decoder, "siglip_vision_model"),
    "mistral3": with_tower("ministral3", own_head, "pixtral", spatial_merge_size=3),
    "internvl": with_tower("qwen2", decoder, "internvl_vision"),
    "lfm2_vl": lfm2_vl,
}
COUNTED_TOWERS = {
    "llava of two layers": with_tower(
        "llama", decoder, "siglip_vision_model", vision_feature_layer=[-2, -1]
    ),
    "lfm2_vl": with_tower("lfm2", lfm2, "siglip2_vision_model", projector_hidden_size=200),
    "smolvlm": with_tower("llama", decoder, "smolvlm_vision", scale_factor=3),
    "idefics3": with_tower("llama", decoder, "idefics3_vision", scale_factor=4),
}


def drawn(table, name, seed):
    return {"model_type": name.split()[0], **table[name](Draw(f"{name} {seed}"))}


def read(config):
    fields = model_fields(config, "config.json")
    return msgspec.convert(fields, Model), fields.get("warnings", ())


def checked(written, head, rel=1e-3):
    """The model, once its count is right both as written here and as transformers saves it."""
    copy = json.loads(json.dumps(written))  # transformers changes what it is given
    config = transformers.CONFIG_MAPPING[copy.pop("model_type")](**copy)
    with torch.device("meta"):
        expected = head(config).num_parameters()
    model, warnings = read(written)
    assert count_parameters(model) == pytest.approx(expected, rel=rel)
    assert read(json.loads(config.to_json_string())) == (model, warnings)
    return model, warnings


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_text_model_is_counted_without_a_warning(name, seed):
    config = drawn(TEXT_MODELS, name, seed)
    head = transformers.AutoModelForCausalLM.from_config
    assert (
        checked(config, transformers.Mistral4ForCausalLM if name == "mistral4" else head)[1] == ()
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MODELLED_TOWERS)
def test_a_tower_is_modelled(name, seed):
    config = drawn(MODELLED_TOWERS, name, seed)
    model, warnings = checked(config, transformers.AutoModelForImageTextToText.from_config)
    assert model.vision
    assert APPROXIMATIONS["towers"] not in warnings


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", COUNTED_TOWERS)
def test_a_tower_that_cannot_be_modelled_is_counted_and_warned_of(name, seed):
    """Only its matrices are counted, and at these sizes its biases and norms show."""
    config = drawn(COUNTED_TOWERS, name, seed)
    head = transformers.AutoModelForImageTextToText.from_config
    model, warnings = checked(config, head, rel=3e-3)
    assert (model.vision, warnings) == (None, (APPROXIMATIONS["towers"],))


@pytest.mark.parametrize("seed", SEEDS)
def test_internvls_own_form_reads_as_transformers_does(seed):
    config = drawn(MODELLED_TOWERS, "internvl", seed)
    tower = config["vision_config"] | {"model_type": "intern_vit_6b", "qkv_bias": True}
    own = {"llm_config": config["text_config"], "vision_config": tower, "downsample_ratio": 0.5}
    model = read({"model_type": "internvl_chat", **own})[0]
    assert count_parameters(model) == count_parameters(read(config)[0])
    assert (model.vision.merge, model.vision.fused_qkv) == (4, True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "text", "head"),
    [
        ("qwen2_5_omni", decoder, "Qwen2_5OmniThinkerForConditionalGeneration"),
        ("qwen3_omni_moe", qwen3_moe, "Qwen3OmniMoeThinkerForConditionalGeneration"),
    ],
)
def test_an_omni_model_is_its_thinker(kind, text, head, seed):
    name, draw = f"{kind}_thinker", Draw(seed)
    thinker = {"model_type": name, **with_qwen_tower(f"{kind}_text", text)(draw)}
    thinker["tie_word_embeddings"] = thinker["text_config"]["tie_word_embeddings"] = False
    thinker["audio_config"] = {
        "model_type": f"{kind}_audio_encoder",
        "d_model": draw.size(160, 400, 40),
        "encoder_layers": 2,
        "encoder_ffn_dim": draw.size(256, 1024),
        "output_dim": thinker["text_config"]["hidden_size"],
        **({"downsample_hidden_size": draw.size(32, 128)} if "moe" in kind else {}),
    }
    config = getattr(transformers, head).config_class(**json.loads(json.dumps(thinker)))
    with torch.device("meta"):
        expected = getattr(transformers, head)(config).num_parameters()
    model, warnings = read({"model_type": kind, "thinker_config": thinker})
    assert count_parameters(model) == pytest.approx(expected, rel=3e-3)
    assert model.vision
    assert set(warnings) == {APPROXIMATIONS["talker"], APPROXIMATIONS["towers"]}
