import re

import pytest
from msgspec.structs import replace

from perfmodel.physics.parameters import count_parameters
from perfmodel.spec.catalogue import rows_of
from perfmodel.spec.models import find_model, model_names, nearest_models
from perfmodel.spec.resolve import resolve

SPELLINGS = {
    "llama-3.1-8b": [
        "meta-llama/Meta-Llama-3.1-8B-Instruct",
        "NousResearch/Meta-Llama-3.1-8B",
        "unsloth/Llama-3.1-8B-Instruct-unsloth-bnb-4bit",
        "LLAMA3.1_8B",
        "llama3_1_8b",
        "llama-3-1-8b",
        "Llama 3.1 8B",
    ],
    "llama-3-8b": ["llama3-8b", "TechxGenus/Meta-Llama-3-8B-Instruct-GPTQ"],
    "llama-2-7b": ["meta-llama/Llama-2-7b-chat-hf", "/data/Llama-2-7b-hf/", "llama2_7b"],
    "mistral-7b-v0.3": ["mistralai/Mistral-7B-Instruct-v0.3"],
    "mixtral-8x7b": ["TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ"],
    "qwen2.5-0.5b": ["qwen2_5_0_5b", "Qwen/Qwen2.5-0.5B-Instruct-GPTQ-Int4"],
    "qwen2-1.5b": ["qwen2_1_5b"],
    "qwen-1.8b": ["Qwen/Qwen-1_8B-Chat"],
    "qwen3-1.7b": ["qwen3_1_7b_base", "Qwen/Qwen3-1.7B-Base"],
    "qwen3-30b-a3b": ["Qwen/Qwen3-30B-A3B-Instruct-2507"],
    "gemma-2b": ["google/gemma-2b-it"],
    "gemma-2-2b": ["google/gemma-2-2b-it", "gemma2_2b"],
    "tinyllama-1.1b": ["TinyLlama/TinyLlama-1.1B-Chat-v1.0", "tiny-llama-1.1b"],
    "nemotron-3-nano-30b-a3b": ["nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-Base-BF16"],
    "llama-3.3-nemotron-super-49b": ["nvidia/Llama-3_3-Nemotron-Super-49B-v1_5"],
    "jamba-52b": ["ai21labs/Jamba-v0.1", "ai21labs/AI21-Jamba-1.5-Mini"],
    "internvl3.5-8b": ["OpenGVLab/InternVL3_5-8B-HF"],
    "internvl3-2b": ["OpenGVLab/InternVL3-2B-Pretrained"],
    "ministral-3-3b": ["mistralai/Ministral-3-3B-Instruct-2512"],
    "gemma-3-270m": ["unsloth/functiongemma-270m-it"],
    "mistral-small-22b": ["unsloth/Mistral-Small-Instruct-2409"],
    "llama-3.2-11b-vision": ["unsloth/Llama-3.2-11B-Vision-Instruct-unsloth-bnb-4bit"],
    "qwen3-8b": [
        "$HOME/models/Qwen3-8B",
        "RedHatAI/Qwen3-8B-FP8-dynamic",
        "RedHatAI/Qwen3-8B-quantized.w4a16",
        "/hub/models--Qwen--Qwen3-8B/snapshots/b968826d9c46dd6066d109eabc6255188de91218/",
    ],
    "qwen2.5-7b": ["~/.cache/modelscope/hub/Qwen/Qwen2___5-7B-Instruct"],
    "gpt2": ["openai-community/gpt2", "GPT-2"],
    "flan-t5-base": ["google/t5-v1_1-base"],
    "swin-tiny-patch4-window7-224": ["swin_tiny_patch4_window7_224"],
}


# The weights in their checkpoints.
PUBLISHED_COUNTS = {
    "falcon-h1-0.5b": 521_411_104,
    "falcon-h1-34b": 33_642_516_224,
    "gemma-4-12b": 11_959_730_224,
    "glm-4.5v": 107_710_933_120,
    "granite-4.0-350m": 352_379_904,
    "granite-4.0-h-micro": 3_191_396_096,
    "granite-4.0-h-tiny": 6_939_037_248,
    "internvl3-8b": 7_944_373_760,
    "jamba-1.5-large": 398_555_145_696,
    "lfm2-8b-a1b": 8_339_929_856,
    "lfm2.5-vl-1.6b": 1_596_625_904,
    "llama-3.1-tulu-3-8b": 8_030_326_784,
    "llama-3.3-nemotron-super-49b": 49_867_145_216,
    "llava-1.5-7b": 7_063_427_072,
    "mistral-small-4-119b": 119_401_317_952,
    "nemotron-3-nano-30b-a3b": 31_577_937_344,
    "nemotron-nano-9b-v2": 8_888_227_328,
    "olmo-3-32b": 32_233_522_176,
    "pixtral-12b": 12_682_739_712,
    "qwen2.5-vl-72b": 73_410_777_344,
    "solar-10.7b": 10_731_524_096,
    "trinity-nano": 6_120_003_328,
}
PUBLISHED_WITH_ONE_MTP_LAYER = {
    "qwen3.5-0.8b": 873_438_784,
    "qwen3.5-4b": 4_659_865_088,
    "qwen3.5-27b": 27_781_427_952,
    "qwen3.5-122b-a10b": 125_086_497_008,
    "nemotron-3-super-120b-a12b": 123_611_012_096,
}


def model_of(name):
    training = {"seq_len": 128, "micro_batch": 1}
    return resolve({"model": name, "hardware": {"gpu": "H100"}, "training": training}).model


@pytest.mark.parametrize("name", SPELLINGS)
def test_usual_spellings_find_the_model(name):
    for spelling in SPELLINGS[name]:
        assert find_model(spelling)["name"] == name, spelling


@pytest.mark.parametrize(
    "name",
    [
        *("llama-3.1-7b", "llama-31-8b", "llama-3-1.8b", "llama-3.2-8b", "llama-3", "llama-8b"),
        *("qwen2.5-5b", "qwen25-7b", "qwen3-3b", "gemma-22b", "mistral-7b-v0.4", "llama3-8b-pro"),
        *("t5", "bert", "roberta", "vit", "sshleifer/tiny-gpt2", "instruct", "", "1-" * 5000),
    ],
)
def test_a_near_miss_matches_nothing(name):
    assert find_model(name) is None


def test_a_near_miss_is_offered_its_neighbours():
    assert "llama-3.1-8b" in nearest_models("meta-llama/Meta-Lama-3.1-8B-Instruct")


def test_no_name_or_alias_is_shadowed_by_another():
    assert len(model_names()) >= 120
    for row in rows_of("models.csv"):
        for name in (row["name"], *row["aliases"].split()):
            assert find_model(name)["name"] == row["name"]


def test_every_model_is_about_the_size_that_its_name_says():
    misnamed = {"qwen1.5-moe-a2.7b", "olmoe-1b-7b", "olmo-2-1b", "falcon3-1b"}
    misnamed |= {"qwen2.5-omni-3b", "voxtral-mini-3b", "granite-4.0-h-1b"}
    for name in model_names():
        count = count_parameters(model_of(name))
        size = re.search(r"-([\d.]+)([bm])(?!\d|-\d+e)", name)
        if size and name not in misnamed:
            stated = float(size[1]) * {"b": 1e9, "m": 1e6}[size[2]]
            assert 0.88 < count / stated < 1.35, name


@pytest.mark.parametrize("name", [*PUBLISHED_COUNTS, *PUBLISHED_WITH_ONE_MTP_LAYER])
def test_a_hybrid_or_a_tower_has_its_checkpoints_weights(name):
    model = replace(model_of(name), mtp_layers=int(name in PUBLISHED_WITH_ONE_MTP_LAYER))
    expected = (PUBLISHED_COUNTS | PUBLISHED_WITH_ONE_MTP_LAYER)[name]
    assert count_parameters(model) == pytest.approx(expected, rel=2e-5)


def test_an_approximated_model_says_so():
    assert "audio encoder" in find_model("mistralai/Voxtral-Mini-3B-2507")["warnings"][0]
    assert "warnings" not in find_model("ibm-granite/granite-4.0-tiny-preview")
    assert "warnings" not in find_model("gpt2")


def test_changing_what_was_found_leaves_the_catalogue_alone():
    find_model("gpt2")["layers"] = 1
    assert find_model("gpt2")["layers"] == 12
    find_model("llava-1.5-7b")["vision"]["layers"] = 1
    assert find_model("llava-1.5-7b")["vision"]["layers"] == 24
