"""Vision jobs: what a config says of its images and its tower, and what stays a guess."""

import pytest

import perfmodel
from perfmodel.api import check_draft
from perfmodel.readers.read import read
from perfmodel.spec.errors import InvalidJob

FACTORY = {"model_name_or_path": "qwen2.5-vl-7b", "template": "qwen2_vl", "bf16": True}
AXOLOTL = {"base_model": "qwen2.5-vl-7b", "sequence_len": 4096, "processor_type": "AutoProcessor"}
LORA = {"adapter": "lora", "lora_r": 8}
TRL = {"model_name_or_path": "qwen2.5-vl-7b", "max_length": 2048}
GEMMA = {"model_name_or_path": "gemma-3-4b"}
TUNE = {"optimizer": {"_component_": "torch.optim.AdamW"}, "tokenizer": {"max_seq_len": 2048}}
TUNE |= {"dataset": {"_component_": "torchtune.datasets.multimodal.the_cauldron_dataset"}}
TUNE |= {"model": {"_component_": "torchtune.models.llama3_2_vision.llama3_2_vision_11b"}}
LANGUAGE_ONLY = r"model.language_model.layers.[\d]+.(mlp|self_attn).(up|down|gate|q|k|v|o)_proj"


def test_larger_images_and_a_trained_tower_need_more_memory_and_time(files):
    large, small = (
        perfmodel.predict(files / name, gpu="RTX 5090") for name in ("vlm.yaml", "vlm-small.yaml")
    )
    assert (large.job.training.image_tokens, small.job.training.image_tokens) == (2048, 83)
    assert large.memory.allocated_gib.value > small.memory.allocated_gib.value + 0.5
    assert large.throughput.tokens_per_s.value < small.throughput.tokens_per_s.value
    assert "image_max_pixels allows 16,384 tokens" in large.warnings[0]
    assert small.warnings == []
    assert "one image of 83 tokens" in " ".join(small.assumptions)


@pytest.mark.parametrize(
    ("config", "images", "tokens", "trained"),
    [
        (FACTORY, 1, 752, False),  # 768 x 768 pixels, at 28 x 28 a token
        (FACTORY | {"freeze_vision_tower": False}, 1, 752, True),
        (FACTORY | {"freeze_vision_tower": False, "lora_target": "q_proj,v_proj"}, 1, 752, False),
        (FACTORY | GEMMA, None, None, None),
        (FACTORY | GEMMA | {"dataset": "identity,mllm_demo"}, 1, 256, False),
        (AXOLOTL | {"image_size": 560}, 1, 400, True),
        (AXOLOTL | {"image_size": [280, 560], "freeze_mm_modules": True}, 1, 200, False),
        (AXOLOTL | {"processor_type": None}, None, None, None),
        (AXOLOTL | LORA | {"lora_target_linear": True}, 1, 1024, True),
        (AXOLOTL | LORA | {"lora_target_modules": LANGUAGE_ONLY}, 1, 1024, False),
        (AXOLOTL | LORA | {"lora_target_modules": ["up_proj"]}, 1, 1024, True),
        (AXOLOTL | LORA | {"lora_target_modules": "^(?!.*visual).*(up|o)_proj"}, 1, 1024, False),
        (AXOLOTL | {"unfrozen_parameters": ["^model.language_model.*", "lm_head"]}, 1, 1024, False),
        (TRL, 1, 1024, True),
        (TRL | {"use_peft": True}, 1, 1024, False),  # its tower has no q_proj
        (TRL | GEMMA, None, None, None),
        (TRL | GEMMA | {"use_peft": True, "dataset_name": "a/llava-instruct-mix"}, 1, 256, True),
    ],
)
def test_images_and_the_tower_follow_each_frameworks_keys(
    saved, understood, config, images, tokens, trained
):
    draft = understood(saved(config), images=images, image_tokens=tokens, train_vision=trained)
    assert draft.unmodelled == []


def test_what_the_user_gives_wins_and_the_config_fills_in_the_rest(saved, understood):
    config = saved(FACTORY | {"image_max_pixels": 1024 * 784})
    understood(config, overrides={"training.images": 4}, image_tokens=512, train_vision=False)
    assert not understood(config, overrides={"training.images": 0}, image_tokens=None).guesses
    assert not understood(config, overrides={"training.image_tokens": 9}, images=1).guesses


def test_check_stops_no_job_for_an_image_that_is_a_guess(saved):
    config = FACTORY | {"cutoff_len": 8192, "image_max_pixels": 8192 * 784}
    config |= {"freeze_vision_tower": False, "disable_gradient_checkpointing": True}
    config |= {"per_device_train_batch_size": 1, "model_name_or_path": "qwen2-vl-2b"}
    guessed = check_draft(read([saved(config)], {"hardware.gpu": "H100"}))
    assert (guessed.verdict, "one image of" in guessed.warnings[0]) == ("tight", True)
    stated = {"hardware.gpu": "H100", "training.image_tokens": 8192}
    assert check_draft(read([saved(config)], stated)).verdict == "oom"


def test_an_image_without_a_limit_may_fill_the_sample(saved):
    (question,) = read([saved(AXOLOTL)]).open_questions
    assert question.alternatives == ({"training.image_tokens": 4096},)


def test_a_frozen_language_model_leaves_only_the_tower_to_train(saved, understood):
    config = FACTORY | {"finetuning_type": "full", "freeze_language_model": True}
    config = saved(config | {"freeze_vision_tower": False})
    understood(config, frozen_layers=28, train_vision=True, train_embeddings=None)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (FACTORY | {"dataset": "mllm_video_demo"}, "video is taken as one image"),
        (FACTORY | GEMMA | {"image_do_pan_and_scan": True}, "taken as one square"),
        (
            FACTORY | {"finetuning_type": "full", "freeze_multi_modal_projector": False},
            "the projector is trained",
        ),
        (AXOLOTL | {"base_model": "llama-3.2-1b"}, "processor_type"),
        (TUNE, "the frozen decoder is taken as trained"),
    ],
)
def test_what_a_job_cannot_say_of_images_is_named(saved, config, words):
    assert words in " ".join(read([saved(config)]).unmodelled)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (FACTORY | {"image_max_pixels": -1}, "image_max_pixels"),
        (AXOLOTL | {"image_size": "big"}, "image_size"),
    ],
)
def test_a_bad_limit_is_refused_by_its_key(saved, config, key):
    with pytest.raises(InvalidJob, match=rf"config\.yaml: {key} is .*write a"):
        read([saved(config)])
