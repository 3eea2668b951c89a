"""The campaign's jobs, most valuable first. Each part is a function from a GPU to its jobs."""

import itertools
from typing import Any

import perfmodel
from perfmodel.launch.support import table_refusal
from perfmodel.spec.job import Job
from perfmodel.spec.resolve import resolve
from perfmodel.spec.revision import revise

EDGE = 0.05  # a pair's caps lie this share either side of the one with an even risk of OOM
CAPS_GIB = [4 * 1.01**step for step in range(290)]  # up to 71, which both cards have
FEW = {"model.layers": 4}
AMP = {"precision": "bf16-amp"}
LORA = {"method": "lora"}
RECOMPUTE = {"recompute": "full"}
QLORA = {"method": "qlora", "upcast_frozen": False, **RECOMPUTE}
LIGER = {"fused_kernels": True, "loss": "chunked"}


def job_of(gpu: str, model: str, **changes: Any) -> Job:
    """A name without a dot is a field of `training`."""
    given = {"precision": "bf16-pure", "seq_len": 2048, "micro_batch": 2, **changes}
    fields = {key if "." in key else f"training.{key}": value for key, value in given.items()}
    shape = {key: fields.pop(key) for key in list(fields) if key.startswith("model.")}
    job = resolve({"model": model, "framework": "transformers", "hardware.gpu": gpu, **fields})
    return revise(job, shape)


def smoke(gpu: str) -> list[Job]:
    small = job_of(gpu, "smollm2-135m", seq_len=512, **AMP)
    return [
        revise(small, {"framework": "pytorch"}),
        small,
        job_of(gpu, "qwen2.5-0.5b", micro_batch=16, **{"hardware.memory_gib": 4}),  # far too much
        revise(small, {"training.method": "lora"}),
    ]


def compiled(gpu: str) -> list[Job]:
    """Plain, with the layers compiled, and with the loss too. Compiling takes time by the layer."""
    plain = [
        job_of(gpu, "llama-3.2-1b", micro_batch=4, **FEW, **AMP),  # the logits fill memory
        job_of(gpu, "llama-2-7b", micro_batch=4, **FEW, **LORA),  # the layers do
        job_of(gpu, "qwen3-1.7b", micro_batch=4, **FEW, **RECOMPUTE),
        job_of(gpu, "gpt2", seq_len=1024, micro_batch=8, **FEW, **AMP),
        job_of(gpu, "bert-base-uncased", seq_len=512, micro_batch=32, **FEW, **AMP),
    ]
    ways = [{"training.compile": True, "training.compile_loss": flag} for flag in (False, True)]
    jobs = [revise(job, way) for job in plain for way in ({}, *ways)]
    return [job for job in jobs if not table_refusal(job)]  # layers alone, under recomputation


def experts(gpu: str) -> list[Job]:
    two = {"model.layers": 2}
    models = [("qwen3-30b-a3b", 4096), ("mixtral-8x7b", 4096), ("qwen1.5-moe-a2.7b", 2048)]
    methods = ({"optimizer_impl": "fused"}, LORA)  # a fused update leaves the peak to the experts
    return [
        job_of(gpu, model, seq_len=length, grouped_experts=grouped, **method, **two)
        for (model, length), method, grouped in itertools.product(models, methods, (True, False))
    ]


def towers(gpu: str) -> list[Job]:
    """Whole towers, before few layers of text."""
    images = [("qwen3-vl-2b", tokens) for tokens in (64, 1024, 4096)]
    images += [("qwen2.5-vl-3b", 256), ("qwen2.5-vl-3b", 1024), ("gemma-3-4b", 256)]
    jobs = [
        job_of(gpu, model, seq_len=tokens + 512, image_tokens=tokens, train_vision=trained, **FEW)
        for (model, tokens), trained in itertools.product(images, (False, True))
    ]
    return jobs + [
        job_of(gpu, "qwen3-vl-2b", image_tokens=1024, train_vision=trained, **LORA, **RECOMPUTE)
        for trained in (False, True)
    ]


def hybrids(gpu: str) -> list[Job]:
    """A change of kernels takes a new process, so those that have them stand together."""
    text = {"model.vision": None, **FEW}
    settings = ({}, {"seq_len": 8192, "micro_batch": 1}, LORA, RECOMPUTE)
    return [
        job_of(gpu, "falcon-h1-0.5b", seq_len=1024, micro_batch=1, mixer_kernels=False, **FEW),
        *(
            job_of(gpu, "qwen3.5-4b", mixer_kernels=kernels, **text, **each)
            for kernels, each in itertools.product((False, True), settings)
        ),
    ]


def methods(gpu: str) -> list[Job]:
    """In two rounds, so that a deadline leaves every method a run. Liger needs its own process."""
    small, middle, large = "llama-3.2-1b", "qwen3-1.7b", "llama-3.1-8b"
    short = {"seq_len": 512, "micro_batch": 1}  # the optimizer fills memory
    offload = {"offload": ["activations"]}
    jobs: list[tuple[str, dict[str, Any]]] = [
        (large, QLORA),
        (small, {"optimizer": "adamw-8bit", **short}),
        (small, {"objective": "dpo", "seq_len": 1024}),
        (small, {"optimizer": "muon", **short, **AMP}),
        (small, {"precision": "fp16-amp"}),
        (small, {**offload, **LORA}),
        (small, {"eval_batch": 8, "micro_batch": 1, **LORA, **RECOMPUTE}),
        (large, {**QLORA, "upcast_frozen": True}),
        (middle, {**QLORA, "recompute": "none", "optimizer": "adamw-8bit"}),
        (middle, {"optimizer": "adamw-8bit", **short, **AMP}),
        (middle, {"objective": "dpo", "seq_len": 1024, **LORA, **RECOMPUTE}),
        (middle, {"optimizer": "muon", **short}),
        (middle, {"precision": "fp16-pure", **LORA}),
        (middle, {"seq_len": 8192, "micro_batch": 1, **offload, **RECOMPUTE}),
        (middle, {"eval_batch": 16, "seq_len": 1024, "micro_batch": 1, **AMP}),
        (small, {**LIGER, **AMP}),
        (small, {**LIGER, **LORA, **RECOMPUTE, "seq_len": 8192}),
        (small, {"fused_kernels": True}),
    ]
    return [job_of(gpu, model, **settings) for model, settings in jobs]


def edges(gpu: str) -> list[Job]:
    """Jobs from above, whose kernels are compiled already, each under two caps."""
    chosen = [
        compiled(gpu)[2],
        experts(gpu)[0],
        towers(gpu)[3],
        hybrids(gpu)[1],
        *methods(gpu)[:3],
        methods(gpu)[-2],
    ]
    pairs = []
    for expandable, job in itertools.product((False, True), chosen):
        plain = revise(job, {"training.expandable_segments": expandable})
        answers = perfmodel.predict_many(_capped(plain, cap) for cap in CAPS_GIB)
        even = min(answers, key=lambda answer: abs(answer.oom_probability - 0.5))
        pairs += [_capped(plain, even.job.hardware.memory_gib * (1 + by)) for by in (-EDGE, EDGE)]
    return pairs


def _capped(job: Job, cap_gib: float) -> Job:
    return revise(job, {"hardware.memory_gib": round(cap_gib, 2)})


PARTS = (smoke, compiled, experts, towers, hybrids, methods, edges)
