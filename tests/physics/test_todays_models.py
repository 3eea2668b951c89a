"""Hybrids, experts, towers and newer settings, through `predict`."""

import pytest

from perfmodel import InvalidJob, predict_many

GIB = 1 << 30


def answer(model="llama-3.1-8b", gpu="H100", **fields):
    """A field's section and name are joined by two underscores."""
    dotted = {name.replace("__", "."): value for name, value in fields.items()}
    job = {"model": model, "hardware.gpu": gpu, "training.seq_len": 2048, **dotted}
    return predict_many([job])[0]


def gib(*arguments, **fields):
    return answer(*arguments, **fields).memory.allocated_gib.value


def rate(*arguments, **fields):
    return answer(*arguments, **fields).throughput.tokens_per_s.value


def term(name, *arguments, **fields):
    return answer(*arguments, **fields).memory.breakdown_gib[name]


LORA = {"training__method": "lora", "training__recompute": "full"}


def test_traffic_inside_a_node_stays_when_a_second_node_joins():
    one, two = (rate(gpu="L40S", hardware__gpus=n, parallel__zero=3, **LORA) for n in (8, 16))
    assert one < two <= 2 * one


def test_a_small_step_is_no_slower_on_a_newer_gpu():
    small = {"training__seq_len": 512, "training__grad_accum": 8, "training__recompute": "full"}
    rates = [rate("gpt2-medium", gpu, **small) for gpu in ("A100-80GB", "H100", "H200")]
    assert rates == sorted(rates)


def test_adapters_under_composer_cost_only_their_own_calls():
    def gain(length):
        job = {"framework": "composer", "hardware__gpus": 8, "parallel__zero": 2}
        job |= {"training__seq_len": length, "training__recompute": "full"}
        return rate("mistral-7b", **job, training__method="lora") / rate("mistral-7b", **job)

    assert gain(1024) > 0.75  # where the host sets the pace
    assert gain(4096) > 1


def test_transformers_groups_its_experts():
    job = {**LORA, "training__lora_targets": "attention", "training__seq_len": 4096}
    grouped = rate("qwen3-30b-a3b", **job)
    assert grouped > 5 * rate("qwen3-30b-a3b", **job, training__grouped_experts=False)
    assert rate("qwen3-30b-a3b", "B200", **job) > grouped


def test_adapters_on_the_shared_expert_are_on_no_other():
    def trained(*targets):
        job = {"training__lora_rank": 16, "training__lora_targets": list(targets)}
        return answer("qwen3-next-80b-a3b", **job).parameters.trained

    assert trained("shared_expert.up_proj") == 48 * 16 * (2048 + 512)
    assert trained("mlp.gate") == 48 * 16 * (2048 + 512)
    assert trained("experts.down_proj") == 48 * 512 * 16 * (2048 + 512)


def test_mxfp4_packs_only_the_experts():
    weights = term(
        "weights",
        "gpt-oss-120b",
        training__quantization="mxfp4",
        **LORA | {"training__method": "qlora"},
    )
    assert weights == pytest.approx(60.8, rel=0.03)  # the published checkpoint's size


def test_whether_experts_are_quantised_is_asked_where_it_decides():
    job = {**LORA, "training__method": "qlora", "training__lora_targets": "attention"}
    unsaid = answer("qwen3-30b-a3b", "L40S", **job)
    assert unsaid.verdict == "tight"
    assert unsaid.depends_on[0].field == "training.quantize_experts"
    said = [answer("qwen3-30b-a3b", "L40S", **job, training__quantize_experts=on) for on in (1, 0)]
    assert [each.verdict for each in said] == ["fits", "oom"]


def test_the_dispatcher_decides_the_experts_traffic_and_buffers():
    job = {"framework": "megatron", "hardware__gpus": 64, "parallel__ep": 64}
    by_kind = {
        kind: answer("qwen3-235b-a22b", **job, parallel__dispatcher=kind)
        for kind in ("deepep", "all-to-all", "all-gather")
    }
    traffic = [each.throughput.breakdown_s["expert traffic"] for each in by_kind.values()]
    assert traffic[0] < traffic[1] < 2 * traffic[2]
    buffers = [
        each.memory.breakdown_gib.get("communication buffers", 0) for each in by_kind.values()
    ]
    assert buffers[0] > buffers[1]


def test_multi_token_prediction_adds_a_layer_and_its_logits():
    plain, more = (answer({"name": "deepseek-v3", "mtp_layers": count}) for count in (0, 1))
    # DeepSeek's card: 11.5B of its own, beside the shared embeddings and head.
    assert more.parameters.total - plain.parameters.total == pytest.approx(11.6e9, rel=0.01)
    small = {"name": "llama-3.2-1b", "mtp_layers": 1}
    job = {"training__seq_len": 16384, "training__recompute": "full"}
    assert term("logits", small, **job) > 1.25 * term("logits", "llama-3.2-1b", **job)


def test_a_hybrid_trains_its_mixers_and_their_kernels_save_memory_and_time():
    job = {"training__seq_len": 8192, "training__precision": "bf16-pure"}
    fallback, kernels = (answer("qwen3.5-9b", **job, training__mixer_kernels=on) for on in (0, 1))
    assert fallback.parameters.trained == fallback.parameters.active == pytest.approx(8.95e9, 0.002)
    assert kernels.memory.allocated_gib.value < fallback.memory.allocated_gib.value - 20
    assert kernels.throughput.tokens_per_s.value > 2 * fallback.throughput.tokens_per_s.value


def test_an_oom_that_the_kernels_would_lift_is_a_question():
    job = {"training__method": "lora", "training__seq_len": 5120, "training__loss": "chunked"}
    asked = answer("qwen3.5-9b", **job)
    assert (asked.verdict, asked.depends_on[0].field) == ("tight", "training.mixer_kernels")


def test_pixels_and_a_trained_tower_cost_memory_and_time():
    def with_image(tokens, trained):
        image = {"training__image_tokens": tokens, "training__train_vision": trained}
        return answer("qwen2.5-vl-7b", training__method="lora", **image)

    answers = [with_image(64, False), with_image(2000, False), with_image(2000, True)]
    memory = [each.memory.allocated_gib.value for each in answers]
    seconds = [each.throughput.step_time_s.value for each in answers]
    assert memory[0] < memory[1] < memory[2] - 10
    assert seconds[0] < seconds[1] < seconds[2]
    assert answers[1].parameters.trained < answers[2].parameters.trained


def test_muon_keeps_one_moment_for_the_layers_and_two_for_the_ends():
    job = {"training__precision": "bf16-pure", "training__optimizer": "muon"}
    ends, layers = 2 * 128256 * 4096, 6.98e9
    state = term("optimizer state", gpu="MI355X", framework="torchtitan", **job)
    assert state == pytest.approx(2 * (layers + 2 * ends) / GIB, rel=0.01)


def test_frozen_layers_have_no_state_and_no_backward_pass():
    job = {"training__precision": "bf16-pure", "training__frozen_layers": 79}
    frozen = answer("llama-3.1-70b", "B200", **job)
    assert frozen.parameters.trained == pytest.approx(855.7e6, rel=0.001)
    assert frozen.verdict == "fits"
    lora = rate("llama-3.1-70b", "B200", training__method="lora")
    assert frozen.throughput.tokens_per_s.value > 1.8 * lora


def test_peft_keeps_the_originals_of_the_modules_that_it_saves():
    plain = answer("gemma-2-9b", **LORA).parameters
    saved = answer("gemma-2-9b", **LORA, training__saved_modules=["embed_tokens", "lm_head"])
    copies = 2 * 256000 * 3584
    assert (
        saved.parameters.total - plain.total == saved.parameters.trained - plain.trained == copies
    )


DEEPSEEK = {
    **{"framework": "megatron", "hardware__gpus": 2048, "training__global_batch": 15360},
    **{"training__seq_len": 4096, "training__precision": "fp8", "training__fp8_scaling": "block"},
    **{"parallel__pp": 16, "parallel__ep": 64, "parallel__zero": 1},
}


def test_recomputing_more_modules_keeps_less_and_takes_longer():
    lists = (
        "core_attn",
        "core_attn layernorm mla_up_proj moe_act",
        "core_attn mla_up_proj moe mlp",
    )
    answers = [
        answer("deepseek-v3", "H800", **DEEPSEEK, training__recompute_modules=m) for m in lists
    ]
    memory = [each.memory.allocated_gib.value for each in answers]
    redone = [each.throughput.breakdown_s["recomputation"] for each in answers]
    assert memory[0] > memory[1] > memory[2]
    assert redone[0] < redone[1] < redone[2]
    assert answers[0].oom_probability > 0.9 > 0.25 > answers[2].oom_probability


def test_dualpipe_doubles_the_weights_and_hides_the_experts_traffic():
    plain = answer("deepseek-v3", "H800", **DEEPSEEK)
    dual = answer("deepseek-v3", "H800", **DEEPSEEK, parallel__schedule="dualpipe")
    dense = {"framework": "megatron", "hardware__gpus": 4, "parallel__pp": 4}
    both = term("weights", **dense, parallel__schedule="dualpipe")
    assert both == pytest.approx(2 * term("weights", **dense), rel=0.01)
    for name in ("expert traffic", "pipeline bubble"):
        assert dual.throughput.breakdown_s[name] < plain.throughput.breakdown_s[name]


SPLIT = {"framework": "torchtitan", "hardware__gpus": 8, "parallel__tp": 8, **LORA}


def test_gathered_logits_are_whole_on_every_rank():
    gathered = term("logits", **SPLIT, parallel__split_logits=False)
    assert gathered == pytest.approx(8 * term("logits", **SPLIT), rel=0.01)


def test_compile_covers_the_loss_only_where_it_is_said_to():
    job = {**SPLIT, "training__compile": True, "parallel__split_logits": False}
    assert term("logits", **job, training__compile_loss=True) < term("logits", **job) / 2


def test_a_dense_mask_takes_the_square_of_the_length():
    job = {**SPLIT, "training__seq_len": 196608}
    assert gib(**job, training__dense_mask=True) - gib(**job) == pytest.approx(36, rel=0.01)


def test_unsloth_fits_an_8b_model_where_transformers_does_not():
    job = {"gpu": "RTX 3060", "training__method": "qlora", "training__recompute": "full"}
    job["training__micro_batch"] = 2
    assert answer(**job, framework="unsloth").verdict == "fits"
    assert answer(**job).verdict == "oom"


SHAPE = {"layers": 4, "hidden": 512, "heads": 8, "vocab": 1000}


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        (SHAPE | {"pattern": "MX"}, {}, "model.pattern is 'MX': write"),
        (SHAPE | {"pattern": "M*"}, {}, "model.mixer is missing"),
        (SHAPE | {"pattern": "*E"}, {}, "model.experts is missing"),
        (SHAPE | {"mixer": {"kind": "short-conv"}}, {}, "no layer has it"),
        (SHAPE | {"pattern": "M", "mixer": {"kind": "mamba2"}}, {}, "model.mixer.width is missing"),
        (SHAPE | {"vision": {"layers": 2}}, {}, "model.vision.hidden is missing"),
        (SHAPE | {"vision": {"layer": 2}}, {}, "Did you mean model.vision.layers"),
        (SHAPE | {"vision": "siglip"}, {}, "write a mapping"),
        (SHAPE | {"layer_sizes": [{"ffn": 8}]}, {}, "model.layer_sizes"),
        (SHAPE, {"training__images": 1}, "no vision tower"),
        ("gemma-3-4b", {"training__images": 9}, "9 × 256"),
        (SHAPE, {"training__frozen_layers": 5}, "only 4"),
        (SHAPE, {"parallel__pp": 2, "parallel__stage_layers": [1, 2]}, "make them add up"),
        (SHAPE, {"parallel__pp": 3, "parallel__schedule": "dualpipe"}, "Try 2, 4"),
    ],
)
def test_a_model_that_cannot_be_is_refused_with_the_fix(model, fields, words):
    with pytest.raises(InvalidJob, match=words):
        answer(model, **fields)


@pytest.mark.parametrize(
    "model", ["qwen3.5-9b", SHAPE | {"layer_sizes": [{"layers": [1], "ffn": 8}]}]
)
def test_an_answers_job_reads_back_as_itself(model):
    job = answer(model).job
    assert predict_many([job.to_dict()])[0].job == job
