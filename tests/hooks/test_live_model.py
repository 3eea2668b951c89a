"""What `check` and `record` read off live models, optimizers and batches."""

import sys
from types import ModuleType

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import perfmodel
from perfmodel.hooks.guard import PerfmodelWarning
from perfmodel.runs import store

TEXT = {"num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 128}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 64}
STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def mixture(**options):
    config = transformers.Qwen3MoeConfig(**TEXT, **EXPERTS)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def vision_model():
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT, vision_config=TOWER | {"out_hidden_size": 32}
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def batch(images=2, tokens=16, length=64):
    """Of two samples. A token is four patches."""
    return {
        "input_ids": torch.zeros(2, length, dtype=torch.long),
        "pixel_values": torch.zeros(images * tokens * 4, 1176),
        "image_grid_thw": torch.ones(images, 3, dtype=torch.long),
    }


def checked(*sources, **settings):
    return perfmodel.check(*sources, **{"gpu": "H100", "seq_len": 64} | settings)


def recorded(model, batches, *sources, **settings):
    with perfmodel.record(model, *sources, **{"seq_len": 64, "micro_batch": 2} | settings) as run:
        for each in batches * 3:
            if each is not None:
                run.see(each)
            run.step(tokens=128)
    (row,) = store.load()
    return row


def with_last_layer_trained(model):
    model.requires_grad_(False)
    model.model.layers[-1].requires_grad_(True)
    return model


def test_frozen_first_layers_are_counted_and_left_as_they_were(tiny_llama):
    model = with_last_layer_trained(tiny_llama(num_hidden_layers=4))
    before, modules = [p.requires_grad for p in model.parameters()], set(sys.modules)
    training = checked(model).job.training
    assert (training.frozen_layers, training.train_embeddings) == (3, False)
    assert [p.requires_grad for p in model.parameters()] == before
    assert not {name for name in sys.modules.keys() - modules if name.startswith(("peft", "fla"))}
    assert recorded(model, [None]).set_aside == {}


def test_a_trained_head_alone_is_overstated_and_stores_no_label(tiny_llama):
    model = with_last_layer_trained(tiny_llama())
    model.lm_head.requires_grad_(True)
    row = recorded(model, [None])
    assert row.job.training.train_embeddings
    assert "embeddings and the head" in row.set_aside["speed"]


def test_a_model_frozen_in_another_way_is_not_stored_as_the_full_training_of_its_name(tiny_llama):
    model = tiny_llama()
    model.model.layers[-1].requires_grad_(False)
    with pytest.warns(PerfmodelWarning, match="frozen"):
        assert checked(model) is None
    assert "is frozen" in recorded(model, [None], {"model": "gpt2"}).set_aside["speed"]


def test_adapted_layers_and_saved_modules_are_read(tiny_llama):
    config = LoraConfig(
        target_modules=["q_proj"], layers_to_transform=[2, 3], modules_to_save=["lm_head"]
    )
    answer = checked(get_peft_model(tiny_llama(num_hidden_layers=4), config))
    training = answer.job.training
    assert (training.frozen_layers, training.saved_modules) == (2, ("head",))
    assert (training.train_embeddings, answer.warnings) == (False, [])


def test_adapters_on_stacked_experts_are_read():
    config = LoraConfig(target_modules=["q_proj"], target_parameters=[*STACKED, "mlp.gate.weight"])
    targets = checked(get_peft_model(mixture(), config)).job.training.lora_targets
    assert targets == ("q", "router", "experts.gate", "experts.up", "experts.down")


@pytest.mark.parametrize(("kernel", "grouped"), [(None, True), ("eager", False)])
def test_the_experts_kernel_is_the_models_own(kernel, grouped):
    assert checked(mixture(experts_implementation=kernel)).job.training.grouped_experts is grouped


@pytest.mark.parametrize("packed", [False, True])
def test_experts_count_as_quantised_only_if_they_are(packed):
    model = mixture()
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    for layer in model.model.layers if packed else ():
        layer.mlp.experts.down_proj = torch.nn.Parameter(torch.zeros(8, dtype=torch.uint8), False)
    assert checked(adapted).job.training.quantize_experts is packed


def test_a_mixer_has_its_kernels_if_their_package_was_imported_and_never_on_a_cpu(monkeypatch):
    config = transformers.Qwen3NextConfig(**TEXT, **EXPERTS, shared_expert_intermediate_size=16)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert checked(model).job.training.mixer_kernels is False
    monkeypatch.setitem(sys.modules, "fla.ops", ModuleType("fla.ops"))
    assert checked(model).job.training.mixer_kernels is True
    assert not recorded(model, [None]).job.training.mixer_kernels


def test_an_example_gives_the_images_and_the_model_says_whether_its_tower_learns():
    model = vision_model()
    training = checked(model, batch(images=6, tokens=10)).job.training
    assert (training.images, training.image_tokens, training.train_vision) == (3, 10, True)
    assert checked(model, batch(), images=1, image_tokens=5).job.training.image_tokens == 5
    assert checked(model).job.training.train_vision is None  # it meets no image
    model.model.visual.requires_grad_(False)
    assert checked(model, batch()).job.training.train_vision is False


@pytest.mark.parametrize(("targets", "adapted"), [(["q_proj"], False), (["q_proj", "qkv"], True)])
def test_a_tower_is_adapted_only_if_it_has_adapters(targets, adapted):
    model = get_peft_model(vision_model(), LoraConfig(target_modules=targets))
    training = checked(model, batch()).job.training
    assert (training.train_vision, training.lora_targets) == (adapted, ("q",))


def test_whole_images_are_counted_in_the_towers_tokens():
    example = {"input_ids": torch.zeros(2, 600, dtype=torch.long)}
    example["pixel_values"] = torch.zeros(4, 3, 896, 896, device="meta")
    training = perfmodel.check(example, model="gemma-3-4b", gpu="H200").job.training
    assert (training.images, training.image_tokens) == (2, 256)


def test_the_images_that_ran_are_stored_whatever_the_job_says():
    row = recorded(vision_model(), [batch(images=4, tokens=20)], images=1, image_tokens=3)
    training = row.job.training
    assert (training.images, training.image_tokens, training.train_vision) == (2, 20, True)
    assert row.set_aside == {}


def test_a_vision_model_that_saw_only_text_is_stored_without_images():
    row = recorded(vision_model(), [{"input_ids": batch()["input_ids"]}])
    assert (row.job.training.images, row.job.training.train_vision, row.set_aside) == (0, None, {})


@pytest.mark.parametrize(
    ("batches", "labels", "why"),
    [
        ([None], 3, "no batch was seen"),
        ([batch()["input_ids"]], 3, "no batch was seen"),
        ([batch() | {"pixel_values_videos": torch.zeros(8, 1176)}], 3, "video"),
        ([batch(tokens=4), batch(tokens=16, length=32)], 3, "not the one with most pixels"),
        ([batch(tokens=4), batch(tokens=32)], 1, "varied"),
    ],
)
def test_images_that_are_unknown_or_uneven_set_labels_aside(batches, labels, why):
    set_aside = recorded(vision_model(), batches).set_aside
    assert (len(set_aside), why in set_aside["speed"]) == (labels, True)


def test_the_trainers_first_batch_gives_the_images_and_its_optimizer_is_the_live_one(tmp_path):
    model = vision_model()
    model.forward = lambda **_: {"loss": model.lm_head.weight.sum()}
    optimizer = torch.optim.Muon(p for p in model.parameters() if p.ndim == 2)
    args = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=4, per_device_train_batch_size=2, save_strategy="no"
    )
    callback = perfmodel.TrainerCallback(seq_len=64)
    transformers.Trainer(
        model, args, lambda _: batch(), [{}] * 8, callbacks=[callback], optimizers=(optimizer, None)
    ).train()
    answer, row = callback.watch.answer, callback.watch.stored
    assert "A later batch may have larger images" in " ".join(answer.assumptions)
    for training in (answer.job.training, row.job.training):
        assert (training.optimizer, training.images, training.image_tokens) == ("muon", 1, 16)
