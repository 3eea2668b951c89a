"""GRPO: generation is a phase of its own, in memory and in time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfmodel
from perfmodel.spec.resolve import resolve
from perfmodel.spec.revision import revise

GIB = 1 << 30
LENGTHS = {"prompt_len": 512, "completion_len": 1024}
LORA = {"method": "lora", "micro_batch": 4, "grad_accum": 4, "recompute": "full"}


def job(generation=(), training=(), model="qwen2.5-7b", gpus=1, **parallel):
    return {
        "model": model,
        "hardware": {"gpu": "H100", "gpus": gpus},
        "training": {"objective": "grpo", **LORA, **dict(training)},
        "parallel": parallel,
        "generation": LENGTHS | dict(generation),
    }


def answer(*args, **kwargs):
    return perfmodel.predict(job(*args, **kwargs))


def gib(found):
    return found.memory.allocated_gib.value


def test_a_sample_is_its_prompt_and_completion_and_the_job_reads_back():
    found = answer({"engine": "vllm"}).job
    assert (found.training.seq_len, found.generation.memory_fraction) == (1536, 0.3)
    assert resolve(found.to_dict()) == found
    assert revise(found, {"generation.completion_len": 2048}).training.seq_len == 2560
    shorter = revise(found, {"training.seq_len": 768}).generation
    assert (shorter.prompt_len, shorter.completion_len) == (256, 512)
    assert "generation" not in revise(found, {"training.objective": "lm"}).to_dict()


def test_an_awake_vllm_s_share_adds_to_training_and_a_sleeping_one_s_does_not():
    apart = answer({"colocated": False})
    awake, asleep = (answer({"memory_fraction": 0.3, "sleep": on}) for on in (False, True))
    pool = 0.3 * apart.memory.capacity_gib
    assert gib(awake) - gib(apart) == pytest.approx(pool)
    assert awake.memory.breakdown_gib["vLLM"] == pytest.approx(pool)
    assert awake.memory.peak_phase != "generation" == asleep.memory.peak_phase
    assert gib(apart) < gib(asleep) < gib(awake)
    assert sum(asleep.memory.breakdown_gib.values()) == pytest.approx(gib(asleep))


def test_generate_holds_the_keys_and_values_of_every_completion_of_the_round():
    found = answer({"engine": "transformers", "rollout_batch": 512, "prompt_len": 64})
    layers, kv_heads, head_dim = 28, 4, 128
    cache = 512 * 1088 * layers * 2 * kv_heads * head_dim * 2 / GIB
    assert found.memory.peak_phase == "generation"
    assert found.memory.breakdown_gib["KV cache"] == pytest.approx(cache, rel=0.05)


@pytest.mark.parametrize(
    ("share", "said", "way"),
    [(0.1, "its weights take 14.3", 1), (0.9, "the trainer's weights leave", -1)],
)
def test_vllm_refuses_too_small_a_share_and_too_large_a_one(share, said, way):
    found = answer({"memory_fraction": share, "sleep": True})
    assert (found.verdict, found.memory.peak_phase) == ("oom", "generation")
    assert any("vLLM would refuse to start" in text and said in text for text in found.warnings)
    mended = found.suggestions[0]
    assert way * (mended.change["generation.memory_fraction"] - share) > 0
    assert mended.answer.verdict == "fits"


def test_sleep_is_a_way_out():
    found = answer({"memory_fraction": 0.5}, {"micro_batch": 16})
    assert found.verdict == "oom"
    assert {"generation.sleep": True} in [each.change for each in found.suggestions]


def test_a_reference_model_is_a_second_copy_unless_there_are_adapters_or_it_is_offloaded():
    def reference(generation=(), **training):
        found = answer({"colocated": False, **dict(generation)}, training, "qwen2.5-1.5b")
        return "reference model" in found.memory.breakdown_gib

    assert reference(method="full")
    assert not (reference() or reference(method="full", reference_free=True))
    assert not reference({"offload": "reference"}, method="full")


def test_under_zero_3_generate_gathers_the_whole_model():
    found = answer({"engine": "transformers"}, {"micro_batch": 1}, "qwen2.5-72b", 8, zero=3)
    assert (found.verdict, found.memory.peak_phase) == ("oom", "generation")


def test_generation_takes_most_of_a_step_and_less_with_vllm():
    slow, quick = (answer({"engine": name}).throughput for name in ("transformers", "vllm"))
    assert slow.breakdown_s["generation"] > 2 * quick.breakdown_s["generation"]
    assert quick.breakdown_s["generation"] > quick.step_time_s.value / 2
    # Each of the 1,024 decoding steps reads 15 GB of weights, at 3.35 TB/s at the most.
    assert quick.breakdown_s["generation"] > 1024 * 15e9 / 3.35e12


@given(st.sampled_from(["vllm", "transformers"]), st.booleans(), st.integers(64, 4096))
def test_a_longer_completion_never_needs_less_memory_or_time(engine, sleep, length):
    jobs = [job({"engine": engine, "sleep": sleep, "completion_len": n * length}) for n in (1, 2)]
    short, long = perfmodel.predict_many(jobs)
    assert gib(short) <= gib(long)
    assert short.throughput.step_time_s.value < long.throughput.step_time_s.value


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (job({"tp": 3}), "generation.tp"),
        (job({"memory_fraction": 30}), "generation.memory_fraction"),
        (job({"prompt_len": None}), "generation.prompt_len"),
        (job(model="bert-base"), "training.objective"),
    ],
)
def test_an_impossible_setting_is_named(bad, field):
    with pytest.raises(perfmodel.InvalidJob, match=field):
        perfmodel.predict(bad)
