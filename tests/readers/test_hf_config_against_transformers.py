"""transformers builds each model on the meta device, and is the oracle for what it holds."""

import json

import msgspec
import pytest

from perfmodel.physics.parameters import count_parameters, job_weights
from perfmodel.readers.hf.config import model_fields
from perfmodel.spec.model import Model
from perfmodel.spec.models import APPROXIMATIONS, architecture_names
from perfmodel.spec.resolve import resolve

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# These come with their checkpoints' own code, which transformers does not have.
REMOTE = {"qwen", "deepseek", "chatglm", "baichuan", "internlm", "internlm2", "internlm3"}
REMOTE |= {"nemotron-nas"}
HEADLESS = {"muse_glimmer_text"}  # built only with its tower
HEADS = {
    "llama": "AutoModelForCausalLM",
    "gpt": "AutoModelForCausalLM",
    "bert": "AutoModelForMaskedLM",
    "t5": "AutoModelForSeq2SeqLM",
    "vit": "AutoModelForImageClassification",
    "swin": "AutoModelForImageClassification",
}
NO_AUTO_CLASS = {"mllama_text_model": "MllamaForCausalLM", "mistral4": "Mistral4ForCausalLM"}
# What an architecture's defaults lack to make a model of a realistic size.
NEEDED = {
    "bloom": {"hidden_size": 1024},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [3]},
}
LAYERS = 6
VARIANTS = [
    ("llama", {"head_dim": 64, "num_key_value_heads": 4, "tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("qwen2_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 1}),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
    ("granitemoeshared", {"shared_intermediate_size": 1024}),
    ("gemma4_text", {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
    ("opt", {"hidden_size": 1024, "num_attention_heads": 16, "word_embed_proj_dim": 512}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 1}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True, "alibi": True}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gpt2", {"n_inner": 1024, "n_positions": 8192}),
    (
        "deberta-v2",
        {"relative_attention": True, "position_buckets": 256, "position_biased_input": False},
    ),
    ("t5", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 2, "d_kv": 32}),
    ("vit", {"image_size": 384, "patch_size": 32, "num_labels": 1000}),
    ("dinov2", {"use_swiglu_ffn": True, "hidden_size": 1536}),
    ("swin", {"window_size": 12, "image_size": 384, "depths": [2, 2, 18, 2], "num_labels": 1000}),
]
BUILT_IN = [name for name in architecture_names() if name not in REMOTE | HEADLESS]


def config_of(architecture, **changes):
    kind = transformers.CONFIG_MAPPING[architecture]
    layers = kind.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    sizes = {"swin": {}, "gpt_neo": {}}.get(architecture, {layers: LAYERS})
    return kind(**{**sizes, **NEEDED.get(architecture, {}), **changes})


def saved(config):
    return json.loads(config.to_json_string())


def ours(config):
    return msgspec.convert(model_fields(config, "config.json"), Model)


def theirs(config, head):
    with torch.device("meta"):
        if config.model_type in NO_AUTO_CLASS:
            return getattr(transformers, NO_AUTO_CLASS[config.model_type])(config)
        return getattr(transformers, head).from_config(config)


@pytest.mark.parametrize(("architecture", "changes"), [(name, {}) for name in BUILT_IN] + VARIANTS)
def test_parameters_match_transformers(architecture, changes):
    config = config_of(architecture, **changes)
    model = ours(saved(config))
    expected = theirs(config, HEADS[model.family]).num_parameters()
    assert count_parameters(model) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bert", "roberta", "distilbert"])
def test_a_classifier_has_no_language_head(architecture):
    config = config_of(architecture, num_labels=300, architectures=["XForSequenceClassification"])
    expected = theirs(config, "AutoModelForSequenceClassification").num_parameters()
    counted = count_parameters(ours(saved(config)), "classification")
    assert counted == pytest.approx(expected, rel=1e-4)


QWEN_VL = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": LAYERS}
MULTIMODAL = {
    "gemma3": {},
    "llava": {},
    "paligemma": {},
    "mistral3": {"tie_word_embeddings": False},
    "llama4": {"text_config": {"num_hidden_layers": LAYERS}},
    "qwen2_vl": {"text_config": QWEN_VL, "vision_config": {"hidden_size": 1536}},
    "qwen2_5_vl": {
        "text_config": QWEN_VL,
        "vision_config": {"hidden_size": 1280, "out_hidden_size": 1536},
    },
    "qwen3_vl": {"vision_config": {"out_hidden_size": 4096}},
    "mllama": {},
    "muse_glimmer": {},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
    "glm4v": {"text_config": {"num_hidden_layers": LAYERS}},
    "voxtral": {},
    "qwen2_audio": {},
}
ONLY_COUNTED = {"llama4", "mllama", "gemma4", "gemma4_unified", "glm4v", "voxtral", "qwen2_audio"}
ONLY_COUNTED |= {"muse_glimmer"}


@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_encoders_are_counted_and_those_not_modelled_are_warned_of(architecture):
    config = transformers.CONFIG_MAPPING[architecture](**MULTIMODAL[architecture])
    expected = theirs(config, "AutoModelForMultimodalLM").num_parameters()
    assert count_parameters(ours(saved(config))) == pytest.approx(expected, rel=1e-3)
    warnings = model_fields(saved(config), "config.json").get("warnings", ())
    assert (APPROXIMATIONS["towers"] in warnings) == (architecture in ONLY_COUNTED)


OPTIONAL = [
    "tie_word_embeddings",
    "head_dim",
    "num_key_value_heads",
    "sliding_window",
    "use_sliding_window",
    "layer_types",
    "attention_bias",
    "multi_query",
    "hidden_act",
    "activation_function",
    "attention_dropout",
    "resid_pdrop",
    "final_logit_softcapping",
]


@pytest.mark.parametrize("architecture", BUILT_IN)
def test_a_key_that_is_left_out_has_transformers_default(architecture):
    whole = saved(config_of(architecture))
    kept = NEEDED.get(architecture, {})
    short = {key: value for key, value in whole.items() if key not in OPTIONAL or key in kept}
    assert ours(short) == ours(whole)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("architecture", "modules", "targets"),
    [
        ("mistral", ["q_proj", "v_proj"], "qv"),
        ("qwen3", "all-linear", "all-linear"),
        ("llama", ["down_proj", "lm_head"], ("down", "head")),
        ("phi3", "all-linear", "all-linear"),
        ("gpt2", ["c_attn"], "qv"),
        ("t5", ["q", "v"], "qv"),
    ],
)
def test_adapter_parameters_match_peft(architecture, modules, targets):
    peft = pytest.importorskip("peft")
    config = config_of(architecture)
    model = ours(saved(config))
    adapters = peft.LoraConfig(r=16, target_modules=modules)
    adapted = peft.get_peft_model(theirs(config, HEADS[model.family]), adapters)
    training = {"seq_len": 8, "lora_rank": 16, "lora_targets": targets}
    job = resolve(
        {"model": msgspec.to_builtins(model), "hardware.gpu": "H100", "training": training}
    )
    assert job_weights(job).adapters == adapted.get_nb_trainable_parameters()[0]
