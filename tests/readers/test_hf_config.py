import json
import re
from unittest import mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmodel.physics.parameters import count_parameters
from perfmodel.readers.hf.config import model_fields
from perfmodel.readers.hf.keys import ModelKeys
from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.model import Model
from perfmodel.spec.models import architecture_names
from perfmodel.spec.resolve import resolve

SMALL = {
    "model_type": "llama",
    "num_hidden_layers": 12,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 1024,
    "vocab_size": 1000,
}
NEMOTRON = {**SMALL, "model_type": "nemotron_h", "hybrid_override_pattern": "M*E-"}
NAS = {
    **SMALL,
    "model_type": "nemotron-nas",
    "intermediate_size": None,
    "block_configs": [
        {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 3.0}},
        {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1.0}},
        {"attention": {"no_op": True}, "ffn": {"no_op": True}},
        {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 3.0}},
    ],
}
PHI_3_VISION = {
    **SMALL,
    "model_type": "phi3_v",
    "img_processor": {"model_name": "openai/clip-vit-large-patch14-336"},
}


def with_tower(kind, **tower):
    return {"model_type": kind, "text_config": SMALL, "vision_config": tower}


def read(**changes):
    return model_fields({**SMALL, **changes}, "config.json")


def catalogued(name):
    job = {
        "model": name,
        "hardware": {"gpu": "H100"},
        "training": {"seq_len": 128, "micro_batch": 1},
    }
    return msgspec.structs.replace(resolve(job).model, name=None)


def test_published_configs_give_the_catalogues_shapes(shared):
    paths = sorted((shared / "configs" / "hf-model").glob("*/*/config.json"))
    assert paths
    for path in paths:
        model = msgspec.convert(model_fields(json.loads(path.read_text()), str(path)), Model)
        assert model == catalogued(path.parent.name), path


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen-7b", {"model_type": "qwen", "intermediate_size": 22016, "vocab_size": 151936}),
        (
            "baichuan2-7b",
            {"model_type": "baichuan", "intermediate_size": 11008, "vocab_size": 125696},
        ),
        (
            "chatglm3-6b",
            {
                "model_type": "chatglm",
                "num_hidden_layers": None,
                "num_layers": 28,
                "ffn_hidden_size": 13696,
                "padded_vocab_size": 65024,
                "multi_query_attention": True,
                "multi_query_group_num": 2,
                "add_bias_linear": False,
                "add_qkv_bias": True,
            },
        ),
    ],
)
def test_architectures_with_their_own_code_are_read(name, config):
    common = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
    assert msgspec.convert(model_fields(common | config, "c"), Model) == catalogued(name)


@pytest.mark.parametrize(
    ("changes", "window", "full"),
    [
        ({"model_type": "mistral"}, 4096, 0),
        ({"model_type": "mistral", "sliding_window": None}, 0, 0),
        ({"model_type": "qwen2", "sliding_window": 512}, 0, 0),
        (
            {
                "model_type": "qwen2",
                "sliding_window": 512,
                "use_sliding_window": True,
                "max_window_layers": 5,
            },
            512,
            5,
        ),
        ({"model_type": "gemma2"}, 4096, 6),
        ({"model_type": "gemma3_text", "sliding_window": 512}, 512, 2),
        ({"model_type": "exaone4", "sliding_window_pattern": "LLLG"}, 4096, 3),
        ({"sliding_window": 64, "layer_types": ["full_attention"] * 12}, 0, 0),
    ],
)
def test_the_sliding_window_follows_each_architecture(changes, window, full):
    fields = read(**changes)
    assert (fields.get("sliding_window", 0), fields.get("full_attention_layers", 0)) == (
        window,
        full,
    )


def test_an_older_nemotron_h_reads_as_a_newer_one():
    sizes = {"n_groups": 4, "ssm_state_size": 32, "conv_kernel": 3, "head_dim": 32}
    older = {"mamba_num_groups": 4, "mamba_state_dim": 32, "mamba_d_conv": 3}
    older |= {"attention_head_dim": 32, "num_hidden_layers": None}
    listed = {"layers_block_type": ["mamba", "attention", "moe", "mlp"]}
    fields = read(**NEMOTRON | older)
    assert fields == read(model_type="nemotron_h", **listed, **sizes)
    assert (fields["layers"], fields["pattern"], "warnings" in fields) == (4, "M*E-", False)


def test_llama_nemotrons_blocks_are_a_pattern_and_sizes():
    fields = read(**NAS)
    assert (fields["layers"], fields["kv_heads"], fields["ffn"]) == (3, 2, 1024)
    assert (fields["pattern"], fields["layer_sizes"]) == ("(*-)-", [{"layers": [1], "ffn": 512}])


def test_phi_3_visions_tower_is_known_by_its_name():
    assert msgspec.convert(read(**PHI_3_VISION), Model).vision == catalogued("phi-3-vision").vision


def test_a_text_model_may_tie_what_llava_does_not():
    config = {"tie_word_embeddings": False, "text_config": SMALL | {"tie_word_embeddings": True}}
    assert model_fields({**config, "model_type": "llava_onevision"}, "c")["tied_embeddings"]
    assert not model_fields({**config, "model_type": "qwen3_vl"}, "c")["tied_embeddings"]


def test_a_nested_config_takes_its_defaults_in_silence():
    fields = model_fields({"model_type": "llava", "text_config": {"model_type": "llama"}}, "c")
    assert count_parameters(msgspec.convert(fields, Model)) == count_parameters(
        catalogued("llama-7b")
    )
    assert "warnings" not in fields


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "brand_new", "rms_norm_eps": 1e-6}, "'brand_new' is not known.*llama"),
        ({"model_type": "brand_new", "type_vocab_size": 2}, "plain bert"),
        ({"per_layer_config": {"3": {"skip": ["mlp"]}}}, "'skip' for some layers"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
    ],
)
def test_approximations_warn(changes, words):
    (warning,) = read(**changes)["warnings"]
    assert re.search(words, warning)


def test_a_size_that_was_deleted_warns():
    config = {key: value for key, value in SMALL.items() if key != "vocab_size"}
    assert "no vocab_size" in model_fields(config, "config.json")["warnings"][0]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "resnet", "hidden_sizes": [256, 512]}, "'resnet' has convolutions"),
        ({**SMALL, "model_type": "zamba", "mamba_d_state": 16}, "state-space"),
        ({"model_type": "clip", "text_config": SMALL, "vision_config": {}}, "two encoders"),
        ({"_class_name": "UNet2DConditionModel"}, "no transformer.*example_input"),
        ({**SMALL, "model_type": "new", "router_experts": 64}, "router_experts"),
        ({"peft_type": "LORA", "base_model_name_or_path": "gpt2"}, "adapter.*gpt2"),
        ({"model_type": "gpt2", "n_layer": 2, "n_embd": 64}, "num_attention_heads is missing"),
        ({**SMALL, "hidden_size": -4}, "hidden_size is -4"),
        ({**SMALL, "hidden_size": 1 << 22}, "hidden is out of range"),
        ({**SMALL, "num_hidden_layers": 10**6}, "at most 4096 layers"),
        ({"text_config": {**SMALL, "vocab_size": "many"}}, "text_config.vocab_size is 'many'"),
        ({**SMALL, "attention_dropout": 1}, "attention_dropout is 1"),
        ({**SMALL, "model_type": "bamba", "mamba_n_heads": 3}, "mamba_n_heads is 3.*divides"),
        ({**SMALL, "model_type": "lfm2", "layer_types": ["conv"]}, "each of the 12 layers"),
        ({**SMALL, "model_type": "lfm2", "layer_types": ["rnn"] * 12}, "layer_types is 'rnn'"),
        ({**SMALL, "model_type": "nemotron_h"}, "hybrid_override_pattern.*layers_block_type"),
        ({**NEMOTRON, "hybrid_override_pattern": "M?"}, "hybrid_override_pattern is"),
        ({**NEMOTRON, "n_routed_experts": 0}, "n_routed_experts is 0"),
        ({**SMALL, "per_layer_config": {"first": {}}}, "per_layer_config.first"),
        ({**SMALL, "model_type": "gemma4_text", "num_kv_shared_layers": 13}, "the 12 layers"),
        ({**NAS, "block_configs": [3]}, r"block_configs\[0\] is 3"),
        (
            {**NAS, "block_configs": [{"attention": {"replace_with_linear": True}}]},
            "replace_with_linear",
        ),
        (with_tower("llava", num_attention_heads=7), "vision_config.num_attention_heads is 7"),
        (with_tower("llava", image_size=8), "image_size is 8.*patch_size"),
        (with_tower("internvl") | {"downsample_ratio": 0}, "downsample_ratio is 0"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(config, words):
    with pytest.raises(InvalidJob, match=f"^config.json: .*{words}"):
        model_fields(config, "config.json")


def test_quoted_values_read_as_meant():
    assert read(hidden_size="512", model_type="Llama", tie_word_embeddings="false") == read()


KEYS = [*SMALL, "num_experts", "num_experts_per_tok", "layer_types", "moe_layer_freq", "depths"]
KEYS += ["kv_lora_rank", "patch_size", "vision_config", "text_config", "id2label", "architectures"]
SCALARS = st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=3,
)


def gives_a_model_or_one_message(config):
    try:
        fields = model_fields(config, "config.json")
    except InvalidJob as error:
        return str(error).startswith("config.json: ")
    return count_parameters(msgspec.convert(fields, Model)) > 0


@given(
    st.sampled_from(architecture_names()),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3),
)
def test_any_values_give_a_model_or_one_message(architecture, changes):
    assert gives_a_model_or_one_message({**SMALL, "model_type": architecture, **changes})


HYBRIDS = "qwen3_next qwen3_5_text qwen3_5_moe_text falcon_h1 jamba granitemoehybrid bamba lfm2"
HYBRIDS += " lfm2_moe gemma4_text gemma4_unified_text afmoe mistral4"
TOWERS = "qwen2_vl qwen2_5_vl qwen3_vl gemma3 gemma4 gemma4_unified llava mistral3 internvl_chat"
TOWERS += " lfm2_vl smolvlm glm4v llama4"
DBRX_MLP = {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}
SOUND = [
    *({**SMALL, "model_type": kind} for kind in HYBRIDS.split()),
    *(with_tower(kind) | {"audio_config": {}} for kind in TOWERS.split()),
    with_tower("lfm2_vl") | {"projector_hidden_size": 512},
    {**SMALL, "model_type": "gemma4_text", "per_layer_config": {"5": {"head_dim": 32}}},
    {**SMALL, "model_type": "dbrx", "attn_config": {}, "ffn_config": DBRX_MLP},
    NEMOTRON,
    NAS,
    PHI_3_VISION,
]
ODD = [None, True, -1, 0, 1, 7, 1 << 24, 1e-320, float("nan"), "x", [], [0], [[]], {}, {"1": {}}]


def changed(config, path, value):
    if not path:
        return value
    key, *rest = path
    if isinstance(config, list):
        return [
            changed(item, rest, value) if str(i) == key else item for i, item in enumerate(config)
        ]
    return {**config, key: changed(config.get(key, {}), rest, value)}


def keys_read(config):
    """Seen as they are asked for, so that a key that a reader gains is tried too."""
    with mock.patch.object(ModelKeys, "find", autospec=True, side_effect=ModelKeys.find) as find:
        model_fields(config, "config.json")
    names = {
        keys.prefix + name for (keys, *spellings), _ in find.call_args_list for name in spellings
    }
    return {tuple(re.findall(r"\w+", name)) for name in names}


@pytest.mark.parametrize("config", SOUND, ids=lambda config: config["model_type"])
def test_an_odd_value_of_any_key_of_a_hybrid_or_a_tower_gives_a_model_or_one_message(config):
    for path in sorted(keys_read(config) - keys_read(SMALL) - keys_read({"text_config": SMALL})):
        for value in ODD:
            assert gives_a_model_or_one_message(changed(config, path, value)), (path, value)
